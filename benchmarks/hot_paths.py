"""The workloads of `benchmarks.compare`, served by whichever briskrl is first on the path.

They use only the public interface, so that every commit can run them.
"""

import itertools
import json
import os
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import perf_counter

import numpy as np

import briskrl
from benchmarks.trainers import with_briskrl, workloads
from benchmarks.trainers.entry import advance

ENVS, STEPS = 8, 32


def version(env=None):
    import briskrl

    return os.path.dirname(briskrl.__file__)


def actions():
    return itertools.cycle(list(np.random.default_rng(0).integers(2, size=(STEPS, ENVS))))


def open_collector(stack, steps=STEPS, num_envs=ENVS, **options):
    collector = stack.enter_context(
        briskrl.Collector("CartPole-v1", steps=steps, num_envs=num_envs, seed=0, **options)
    )
    if set(collector.call(version)) != {version()}:
        raise RuntimeError(f"The workers loaded {set(collector.call(version))}, and not {version()}.")
    return collector


def collecting(stack, **options):
    drawn = actions()
    return partial(next, open_collector(stack, policy=lambda obs: next(drawn), copy=False, **options))


def stepping(stack):
    envs, drawn = stack.enter_context(briskrl.make_vec("CartPole-v1", ENVS)), actions()
    envs.reset(seed=0)
    return lambda: envs.step(next(drawn))


def adding(stack):
    buffer, rollout = briskrl.ReplayBuffer(10_000), next(open_collector(stack, steps=1, workers=0))

    def add():
        buffer.add(rollout)
        rollout.start_step += 1

    return add


def sampling(stack, sampler):
    buffer = briskrl.ReplayBuffer(20_000, sampler=sampler, seed=0)
    buffer.add(next(open_collector(stack, steps=2500, workers=0)))
    if sampler == "uniform":
        return partial(buffer.sample, 256)
    priority = np.random.default_rng(0).random(256) + 0.01
    return lambda: buffer.update_priorities(buffer.sample(256).index, priority)


def gae(stack):
    rng = np.random.default_rng(0)
    arrays = *rng.random((3, 512, 32), np.float32), *(rng.random((2, 512, 32)) < 0.005)
    return partial(briskrl.returns.gae, *arrays, gamma=0.99, lam=0.95)


def training(workload, stack):
    work = with_briskrl.training(stack, replace(workload, turn_steps=1), workers=0, threads=1)
    advance(work, workload.warmup_steps)
    return work


WORKLOADS = {
    "Collector, in one process": partial(collecting, workers=0),
    "Collector, pooled": partial(collecting, workers="auto"),
    "make_vec, a step": stepping,
    "Replay, add a step": adding,
    "Replay, sample": partial(sampling, sampler="uniform"),
    "Replay, prioritized": partial(sampling, sampler="prioritized"),
    "GAE, 512 x 32": gae,
    "Workload P": partial(training, workloads.P),
    "Workload D": partial(training, workloads.D),
    "Workload S": partial(training, workloads.S),
}
# These run only when named, which keeps the usual comparison short.
ON_REQUEST = {
    "Workload T": partial(training, workloads.T),
    "Workload S64": partial(training, workloads.S64),
    "Recurrent PPO": partial(training, workloads.RECURRENT),
    # Each version trains its own copy of the example, which may use what an older one lacks.
    "Soft Q-learning": partial(training, workloads.soft_q(Path(version()).parents[1] / "examples")),
}


@contextmanager
def on_one_core():
    """Cores drift apart in speed, so both versions use the same. Workers that exist stay free."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def serve():
    """Answers each line `[workload, calls]` with the seconds of a unit and the units of a call, or with an error."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    print(json.dumps({"value": version()}), file=answers)
    current = None
    with ExitStack() as stack:
        for name, calls in map(json.loads, sys.stdin):
            try:
                if name != current:
                    stack.close()
                    current, work = name, (WORKLOADS | ON_REQUEST)[name](stack)
                    work()
                    if sys.platform == "linux":
                        stack.enter_context(on_one_core())
                start = perf_counter()
                # Training returns its steps, as the length of a round may differ between versions.
                results = (work() for _ in range(calls))
                units = sum(result if type(result) is int else 1 for result in results)
                answer = {"value": [(perf_counter() - start) / units, units / calls]}
            except Exception as error:
                answer = {"error": f"{name!r} fails with {error!r}."}
            print(json.dumps(answer), file=answers)


if __name__ == "__main__":
    serve()
