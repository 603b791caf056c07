"""Actors, Ray, and the check of the cost model."""

import time
from contextlib import ExitStack
from functools import partial

import numpy as np

import briskrl
from benchmarks import actors, steppers
from benchmarks.rounds import open_run, rounds
from benchmarks.steppers import CARTPOLE, CHEETAH, PONG, Case
from benchmarks.tables import Row, Table, Turn, bound, ours, peer
from benchmarks.timing import interleave, rate
from briskrl import specs
from briskrl.diagnostics.speed import rollouts
from briskrl.machine import usable_cores

CORES = usable_cores()


def both_modes(case, **options):
    return [
        ours(f"`sync={sync}`", partial(actors.parallel, case, sync=sync, **options)) for sync in (False, True)
    ]


def torchrl(case, variant="", **options):
    kind = "MultiSync" if options["sync"] else "MultiAsync"
    return peer("TorchRL", partial(actors.torchrl, case, **options), kind + variant)


def with_actors(case, count):
    peers = [torchrl(case, sync=sync, actors=count, steps=32) for sync in (True, False)]
    contenders = [*both_modes(case, actors=count), steppers.limit(case), *peers]
    return Row(f"{case.name}, {count} actors", contenders, quick=(case.env, count) == (CHEETAH, 2))


def small_cnn(case):
    import torch
    from torch import nn

    class SmallCNN(nn.Sequential):
        """That of Mnih et al. (2013)."""

        def forward(self, obs):
            return super().forward(obs.reshape(-1, 4, 84, 84) / 255).argmax(1).reshape(obs.shape[:-3])

    torch.set_num_threads(1)
    convolutions = nn.Conv2d(4, 16, 8, 4), nn.ReLU(), nn.Conv2d(16, 32, 4, 2), nn.ReLU()
    return SmallCNN(*convolutions, nn.Flatten(), nn.Linear(2592, 256), nn.ReLU(), nn.Linear(256, 6))


def with_cnn():
    case, one = (Case(PONG, n, (briskrl.wrappers.atari,)) for n in (8 * CORES, 8))

    def alone(stack):
        options = {"policy": small_cnn(one), "steps": 16, "workers": 0}
        work = rollouts(steppers.open_collector(one.factories(), stack, **options))
        return Turn(lambda seconds: CORES * rate(work, seconds))

    layouts = [(True, CORES, 16), (False, CORES, 16), (False, 2 * CORES, 32)]
    contenders = [
        *both_modes(case, actors=CORES, policy=small_cnn, steps=16),
        bound("cores x one process", alone),
        *(
            torchrl(case, f" x {n}", sync=sync, actors=n, steps=t, network=small_cnn)
            for sync, n, t in layouts
        ),
    ]
    return Row("Preprocessed Pong", contenders, quick=False)


def on_ray(env, sync):
    build = partial(actors.parallel, Case(env, 4 * CORES), actors=CORES, sync=sync)
    return Row(
        f"{env}, `sync={sync}`", [ours("Ray", partial(build, backend="ray")), bound("processes", build)]
    )


def callers_time(quick):
    figures = {}
    for backend in ("process", "ray"):
        with briskrl.ParallelCollector(CARTPOLE, steps=1, actors=1, sync=False, backend=backend) as many:
            next(many)
            start = time.process_time()
            for _ in range(300):
                next(many)
            figures[f'`backend="{backend}"`'] = (time.process_time() - start) / 300 * 1e3
    return figures


def on_two_nodes(seed, kill):
    import ray
    from ray.cluster_utils import Cluster

    def node_of(env):
        return ray.get_runtime_context().get_node_id()

    nodes = Cluster(initialize_head=True, head_node_args={"num_cpus": 2, "include_dashboard": False})
    try:
        second = nodes.add_node(num_cpus=2)
        nodes.wait_for_nodes()
        options = {"actors": 2, "backend": "ray", "address": nodes.address, "eval_every_steps": 0}
        used = None
        for run in briskrl.train_iter("ppo", CARTPOLE, steps=100_000, seed=seed, progress=False, **options):
            used = used or len(set(run.envs.call(node_of)))
            if kill and run.agent.steps >= 50_000:
                nodes.remove_node(second, allow_graceful=False)
                kill = False
    finally:
        nodes.shutdown()
    score = briskrl.evaluate(run.agent, CARTPOLE, workers=0).mean
    return f"{score:.0f} ({used} nodes, {run.envs.restarts} replaced)"


def cluster(kill, quick):
    return {f"seed {seed}": on_two_nodes(seed, kill) for seed in range(3)}


def model(env, learning, settings, quick):
    import torch

    torch.set_num_threads(1)
    layouts = {"workers": {"workers": "auto"}, "actors": {"actors": CORES}}
    if learning:
        layouts["`sync=False`"] = {"actors": CORES - 1, "sync": False}
    with ExitStack() as stack:
        start = partial(open_run, stack, "ppo", env, device="cpu", **settings)
        one, block = start(num_envs=8, workers=0), np.ones((2, 16_000_000), np.uint8)
        works = {
            name: rounds(start(num_envs=8 * CORES, **layout), learning) for name, layout in layouts.items()
        }
        works |= {"copy": lambda: np.copyto(*block) or block[0].nbytes, "one": rounds(one, learning)}
        for work in works.values():
            work()
        before = one.seconds
        speeds = interleave({name: partial(rate, work, 0.3) for name, work in works.items()}, 7, "one")
    spent = [max(now - before[part], 0) for part, now in one.seconds.items()]
    sim, act, learn = (part / sum(spent) / speeds["one"] for part in spent)
    nbytes = specs.of(one.envs.observation_space).nbytes
    collect = sim + act + nbytes / speeds["copy"]
    predicted = {
        "workers": sim / CORES + act + learn,
        "actors": collect / CORES + learn,
        "`sync=False`": max(collect / (CORES - 1), learn),
    }
    costs = {"`s`, µs": sim * 1e6, "`p`, µs": act * 1e6, "`l`, µs": learn * 1e6}
    costs |= {"`b`, bytes": nbytes, "`B`, GB/s": speeds["copy"] / 1e9}
    return costs | {name: f"{speeds[name]:,.0f} ({speeds[name] * predicted[name]:.0%})" for name in layouts}


TABLES = [
    Table(
        "actors",
        "2, 4 and 8 actor processes",
        """`ParallelCollector` collects with random actions. When there are more actor processes than cores, they
share the cores. The time of `sync=False` includes the wait for its last rollouts. Each of TorchRL's processes runs
Gymnasium's `SyncVectorEnv`.""",
        [*(with_actors(Case(CHEETAH), count) for count in (2, 4, 8)), with_actors(Case(PONG), 2)],
        repeats=5,
    ),
    Table(
        "cnn",
        "Actor processes with a CNN",
        """There is one actor process for each core, with 8 environments each. TorchRL gets the same network and
wrappers. The baseline is the speed of one such process, multiplied by the number of cores.""",
        [with_cnn()],
        seconds=0.2,
        repeats=5,
    ),
    Table(
        "ray",
        "Ray on one machine",
        "There is one actor process for each core, with 4 environments each and random actions.",
        [on_ray(CHEETAH, True), on_ray(CHEETAH, False)],
        seconds=0.3,
        repeats=11,
        default=False,
        loopback=True,
    ),
    Table(
        "caller",
        "The cost of receiving a rollout",
        "The CPU time that the training process spends on receiving one rollout from an actor process.",
        [Row("CPU time for each rollout, ms", measure=callers_time)],
        default=False,
        loopback=True,
    ),
    Table(
        "cluster",
        "Two Ray nodes",
        """The return of PPO on CartPole after 100,000 steps, with an actor process on each of two local nodes.""",
        [
            Row("Both stay", measure=partial(cluster, False)),
            Row("One is killed midway", measure=partial(cluster, True)),
        ],
        patience_s=600,
        default=False,
        loopback=True,
    ),
    Table(
        "model",
        "The cost model",
        """The first columns are the costs in the cost model of `docs/scaling.md`, measured on PPO with 8
environments in one process. The other columns are the steps a second measured with 8 environments for each core,
and in brackets their share of the model's prediction. With `sync=False`, one core is left for learning.""",
        [
            Row("HalfCheetah", measure=partial(model, CHEETAH, True, {})),
            Row("Preprocessed Pong, collecting", measure=partial(model, PONG, False, {"rollout_steps": 16})),
        ],
        patience_s=180,
        default=False,
    ),
]
