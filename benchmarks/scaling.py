"""Actors, Ray and GPUs: `python benchmarks/scaling.py SECTION...`.

The sections `ray`, `caller` and `cluster` start Ray, and so run themselves again under tests/loopback.py.
"""

import argparse
import gc
import multiprocessing
import subprocess
import sys
import time
import warnings
from collections import defaultdict
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import psutil
from collection import CHEETAH, PONG, Race, share
from timing import machine, rate, table

import briskrl
from briskrl import specs
from briskrl.diagnostics.limit import STEPS, random_actions
from briskrl.diagnostics.speed import rollouts
from briskrl.envs.sources import factories
from briskrl.machine import usable_cores

CORES = usable_cores()
ATARI = {"wrappers": [briskrl.wrappers.atari]}
PENDULUMS = {"steps": 4_000_000, "rollout_steps": 25, "minibatch_size": 1024, "epochs": 1}
PENDULUMS |= {"lr": 5e-3, "gamma": 0.95, "hidden": (32, 32)}


def parallel(race, name, env, policy, **options):
    options = {"actors": CORES, "seed": 0, "copy": False} | options
    collector = race.own(briskrl.ParallelCollector(env, policy, **options))

    if collector.sync:
        return race.add(name, rollouts(collector))

    def turn():
        # Each actor is timed from its first rollout, which it had made beforehand and which does not count.
        arrivals, end = defaultdict(list), time.perf_counter() + race.args.seconds
        while time.perf_counter() < end or min(map(len, arrivals.values())) < 2:
            arrivals[tuple(next(collector).env_ids)].append(time.perf_counter())
        collector.get_attr("render_mode")  # until all are idle, so that none works in another's turn
        return sum(
            collector.steps * len(ids) * (len(at) - 1) / (at[-1] - at[0]) for ids, at in arrivals.items()
        )

    for _ in range(2):  # until every block has been written to
        turn()
    race.contenders[name] = turn


def drawn(env):
    """A plain function that returns random actions, drawn beforehand."""
    actions = random_actions(specs.of(factories(env)[0]().action_space), 64)[0]
    calls = [0]

    def policy(obs):
        calls[0] += 1
        return actions[calls[0] % STEPS, : len(obs)]

    return policy


def limit(args):
    rows = []
    for env in (PONG, CHEETAH):
        with Race(args) as race:
            for sync in (True, False):
                parallel(race, sync, env, drawn(env), steps=STEPS, num_envs=4 * CORES, sync=sync)
            race.limit("limit", env, 4 * CORES)
            *ours, best = race.run().values()
        rows.append([env, f"{best:,.0f}", *(share(x, best) for x in ours)])
    return table(["Random actions, steps/s", "limit", "`sync=True`", "`sync=False`"], rows)


def small_cnn():
    import torch
    from torch import nn

    class SmallCNN(nn.Module):
        """That of Mnih et al. (2013)."""

        def __init__(self):
            super().__init__()
            convolutions = nn.Conv2d(4, 16, 8, 4), nn.ReLU(), nn.Conv2d(16, 32, 4, 2), nn.ReLU()
            self.layers = nn.Sequential(
                *convolutions, nn.Flatten(), nn.Linear(2592, 256), nn.ReLU(), nn.Linear(256, 6)
            )

        def forward(self, obs):
            return self.layers(obs.reshape(-1, 4, 84, 84) / 255).argmax(1).reshape(obs.shape[:-3])

    torch.set_num_threads(1)
    return SmallCNN()


def torchrl_pong(num_envs):
    from torchrl import envs

    def make():
        return envs.GymWrapper(factories(PONG, **ATARI)[0](), categorical_action_encoding=True)

    return make() if num_envs == 1 else envs.SerialEnv(num_envs, make)


def torchrl(race, network, sync, workers, num_envs, steps):
    from tensordict.nn import TensorDictModule
    from torchrl.collectors import MultiAsyncCollector, MultiSyncCollector

    collector = (MultiSyncCollector if sync else MultiAsyncCollector)(
        [partial(torchrl_pong, num_envs)] * workers,
        TensorDictModule(network, in_keys=["observation"], out_keys=["action"]),
        frames_per_batch=steps * num_envs * (workers if sync else 1),
        num_threads=1,
    )
    batches, processes = iter(collector), [psutil.Process(worker.pid) for worker in collector.procs]

    def work():
        return sum(next(batches).numel() for _ in range(1 if sync else workers))

    def signal_all(method):
        for process in processes:
            getattr(process, method)()

    def turn():
        """Its workers are stopped between turns, as they would go on in another contender's time."""
        signal_all("resume")
        if not sync:
            work()  # what was waiting in its queue
        speed = rate(work, race.args.seconds)
        signal_all("suspend")
        return speed

    race.callback(collector.shutdown)
    race.callback(signal_all, "resume")
    turn()
    race.contenders[f"TorchRL `{type(collector).__name__}`, {workers} x {num_envs}"] = turn


def cnn(args):
    network, steps, n = small_cnn(), 16, args.envs_each
    with Race(args) as race:
        multiprocessing.set_start_method("fork")  # for TorchRL, whose workers then start at once
        torchrl_pong(1).close()  # and import nothing
        for sync, workers, each in [
            (True, CORES, n),
            (False, CORES, n),
            (False, 2 * CORES, n // 2),
            (False, CORES, 1),
        ]:
            torchrl(race, network, sync, workers, each, steps * n // each)
        peers = list(race.contenders)
        for sync in (True, False):
            name = f"`ParallelCollector(sync={sync})`, {CORES} x {n}"
            parallel(race, name, PONG, network, steps=steps, num_envs=n * CORES, sync=sync, **ATARI)
        race.collector("one", PONG, rollouts, policy=network, steps=steps, num_envs=n, workers=0, **ATARI)
        speeds = race.run()
    one, best = speeds.pop("one"), max(speeds[name] for name in peers)
    rows = [[name, f"{x:,.0f}", f"{x / CORES / one:.0%}", f"{x / best:.2f}x"] for name, x in speeds.items()]
    header = ["Preprocessed Pong, processes x environments", "steps/s", f"of {CORES} x one", "to TorchRL"]
    return table(header, [*rows, [f"`Collector(workers=0)`, 1 x {n}", f"{one:,.0f}", "", ""]])


def ray(args):
    options, rows = {"steps": STEPS, "num_envs": 4 * CORES}, []
    for env, sync in [(CHEETAH, True), (CHEETAH, False), (PONG, False)]:
        with Race(args) as race:
            for backend in ("ray", "process"):
                parallel(race, backend, env, drawn(env), sync=sync, backend=backend, **options)
            on_ray, local = race.run().values()
        rows.append([f"{env}, `sync={sync}`", f"{local:,.0f}", share(on_ray, local)])
    return table(["Random actions, steps/s", "processes", "Ray"], rows)


def caller(args):
    rows = []
    for backend in ("process", "ray"):
        with briskrl.ParallelCollector("CartPole-v1", steps=1, actors=1, sync=False, backend=backend) as many:
            next(many)
            start = time.process_time()
            for _ in range(300):
                next(many)
            rows.append([backend, f"{(time.process_time() - start) / 300 * 1e3:.2f}"])
    return table(["Back end", "the caller's CPU time for each rollout, ms"], rows)


def on_two_nodes(seed, kill):
    import ray
    from ray.cluster_utils import Cluster

    def node_of(env):
        return ray.get_runtime_context().get_node_id()

    nodes = Cluster(initialize_head=True, head_node_args={"num_cpus": 2, "include_dashboard": False})
    try:
        second = nodes.add_node(num_cpus=2)
        nodes.wait_for_nodes()
        options = {
            "actors": 2,
            "backend": "ray",
            "address": nodes.address,
            "eval_every_steps": 0,
        }
        used = None
        for run in briskrl.train_iter(
            "ppo", "CartPole-v1", steps=100_000, seed=seed, progress=False, **options
        ):
            used = used or len(set(run.envs.call(node_of)))
            if kill and run.agent.steps >= 50_000:
                nodes.remove_node(second, allow_graceful=False)
                kill = False
    finally:
        nodes.shutdown()
    score = briskrl.evaluate(run.agent, "CartPole-v1", workers=0).mean
    return f"{score:.0f} ({used} nodes, {run.envs.restarts} replaced)"


def cluster(args):
    rows = [
        [name, *(on_two_nodes(seed, kill) for seed in args.seeds)]
        for name, kill in {"both stay": False, "one is killed midway": True}.items()
    ]
    return table(["PPO, CartPole, two nodes", *(f"seed {seed}" for seed in args.seeds)], rows)


def pendulums(args):
    rows = []
    for seed in args.seeds:
        start, env = time.perf_counter(), briskrl.TorchPendulum(4096, args.device)
        agent = briskrl.train(
            "ppo", env, seed=seed, progress=False, eval_every_steps=0, cuda_graphs=True, **PENDULUMS
        )
        seconds = time.perf_counter() - start
        rows.append([seed, f"{briskrl.evaluate(agent, 'Pendulum-v1', workers=0).mean:.0f}", f"{seconds:.1f}"])
    return table(
        [f"PPO, 4,096 torch Pendulums on {args.device}: seed", "return on Pendulum-v1", "seconds"], rows
    )


def training(race, name, algo, env, work="advance", **settings):
    from briskrl.training.run import Run

    run = race.own(Run(algo, env, **settings | {"steps": 10**12}))

    def one_round():
        before = run.agent.steps
        getattr(run, work)()
        if work == "advance":
            run.metrics  # noqa: B018 (waits for the device)
        return run.agent.steps - before

    while run.agent.steps <= settings.get("warmup_steps", 0) or (
        work == "advance" and run.agent.updates < 10
    ):
        one_round()
    race.add(name, one_round)
    return run


def model(args):
    """The costs of a step are measured in one process, and predict the other layouts."""
    import torch

    torch.set_num_threads(1)
    costs, rows, block = [], [], np.ones((2, 16_000_000), np.uint8)
    for env, work, settings in [(CHEETAH, "advance", {}), (PONG, "collect", {"rollout_steps": 16})]:
        layouts = {"workers": {"workers": "auto"}, "actors": {"actors": CORES}}
        if work == "advance":
            layouts["async"] = {"actors": CORES - 1, "sync": False}
        with Race(args) as race:
            start = partial(training, race, algo="ppo", env=env, work=work, device="cpu", **settings)
            race.add("copy", lambda: np.copyto(*block) or block[0].nbytes)
            for name, layout in layouts.items():
                start(name, num_envs=8 * CORES, **layout)
            run = start("one", num_envs=8, workers=0)
            before = run.seconds
            speeds = race.run()
        spent = [max(now - before[part], 0) for part, now in run.seconds.items()]
        sim, act, learn = (part / sum(spent) / speeds["one"] for part in spent)
        nbytes = specs.of(run.envs.observation_space).nbytes
        collect = sim + act + nbytes / speeds["copy"]
        predicted = {
            "workers": sim / CORES + act + learn,
            "actors": collect / CORES + learn,
            "async": max(collect / (CORES - 1), learn),
        }
        costs.append(
            [env, *(f"{x * 1e6:.0f}" for x in (sim, act, learn)), nbytes, f"{speeds['copy'] / 1e9:.1f}"]
        )
        rows += [
            [env, layouts[k], f"{1 / predicted[k]:,.0f}", share(speeds[k], 1 / predicted[k])] for k in layouts
        ]
    header = ["PPO", "simulate, us", "act, us", "learn, us", "bytes", "copying, GB/s"]
    return table(header, costs) + "\n\n" + table(["PPO", "layout", "predicted", "measured"], rows)


def graphs(args):
    off_policy = {"workers": 0, "warmup_steps": 256, "update_every_steps": 16, "updates_per_round": 16}
    workloads = {
        "PPO, 4,096 torch Pendulums": ("ppo", partial(briskrl.TorchPendulum, 4096, "cuda"), PENDULUMS),
        "PPO, Pong, 8 x 128": ("ppo", PONG, {}),
        "SAC, Pendulum, 256x256, an update a step": ("sac", "Pendulum-v1", off_policy),
        "DQN, Pong, batch 32, an update a step": ("dqn", PONG, off_policy | {"buffer_size": 10_000}),
    }
    rows = []
    for name, (algo, env, settings) in workloads.items():
        with Race(args) as race:
            for on in (True, False):
                training(
                    race, on, algo, env() if callable(env) else env, device="cuda", cuda_graphs=on, **settings
                )
            speeds = race.run()
        rows.append(
            [name, f"{speeds[False]:,.0f}", f"{speeds[True]:,.0f}", f"{speeds[True] / speeds[False]:.2f}x"]
        )
    return table(["Training on CUDA, steps/s", "eager", "`cuda_graphs=True`", "gain"], rows)


def overlap(args):
    rows = []
    for num_envs in (4 * (CORES - 1), 16 * (CORES - 1)):
        with Race(args) as race:
            for on, turns in product((False, True), repeat=2):
                settings = {
                    "cuda_graphs": on,
                    "overlap": turns,
                    "num_envs": num_envs,
                    "rollout_steps": 16,
                }
                training(race, f"{on}{turns}", "ppo", PONG, "collect", device="cuda", **settings)
            rows.append([num_envs, *(f"{x:,.0f}" for x in race.run().values())])
    return table(["Collecting Pong on CUDA: environments", "plain", "overlap", "graphs", "both"], rows)


SECTIONS = {
    section.__name__: section
    for section in (limit, cnn, ray, caller, cluster, model, pendulums, graphs, overlap)
}


def only_loopback():
    up = {name for name, interface in psutil.net_if_stats().items() if interface.isup}
    return up == {"lo"} and Path("~/ray_bootstrap_config.yaml").expanduser().exists()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="+", choices=SECTIONS)
    parser.add_argument("--seconds", type=float, default=0.3, help="of each turn")
    parser.add_argument("--repeats", type=int, default=11)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--envs-each", type=int, default=8, help="for `cnn`: environments of each process")
    parser.add_argument("--device", default="cpu", help="for `pendulums`")
    args = parser.parse_args()
    if {"ray", "caller", "cluster"} & {*args.sections} and not only_loopback():
        loopback = Path(__file__).parents[1] / "tests" / "loopback.py"
        sys.exit(subprocess.run([sys.executable, loopback, sys.executable, *sys.argv]).returncode)
    warnings.simplefilter("ignore")
    for section in args.sections:
        print(SECTIONS[section](args), end="\n\n", flush=True)
        gc.collect()  # a TorchRL collector that is freed as the interpreter ends hangs it
    print(machine("torch", "gymnasium"))
