"""Collectors whose policy runs in several processes: ours and TorchRL's."""

from dataclasses import replace
from functools import partial
from time import perf_counter

import psutil

import briskrl
from benchmarks import steppers
from benchmarks.tables import Turn
from benchmarks.timing import rate
from briskrl import specs
from briskrl.diagnostics.limit import STEPS, random_actions
from briskrl.diagnostics.speed import rollouts


def drawn(case):
    """A plain function that returns random actions, drawn beforehand."""
    space = replace(case, num_envs=1).for_peers()[0]().action_space
    actions, calls = random_actions(specs.of(space), case.num_envs)[0], [0]

    def policy(obs):
        calls[0] += 1
        return actions[calls[0] % STEPS, : len(obs)]

    return policy


def parallel(case, stack, policy=drawn, **options):
    options = {"steps": STEPS, "seed": 0, "copy": False} | options
    collector = steppers.own(stack, briskrl.ParallelCollector(case.factories(), policy(case), **options))
    if collector.sync:
        return rollouts(collector)

    def turn(seconds):
        # The clock starts while all are idle with a rollout made, and stops when they are so again.
        start, steps = perf_counter(), 0
        while perf_counter() - start < seconds or steps < 2 * collector.steps * collector.num_envs:
            steps += next(collector).reward.size
        collector.get_attr("render_mode")  # waits for every actor
        return steps / (perf_counter() - start)

    turn(0)  # writes to every block
    return Turn(turn)


def torchrl(case, stack, sync, actors, steps, network=None):
    """With no `network`, its own random policy."""
    steppers.forking()
    from tensordict.nn import TensorDictModule
    from torchrl.collectors import MultiAsyncCollector, MultiSyncCollector

    each = replace(case, num_envs=case.num_envs // actors)
    each.for_peers()  # for the forks to inherit
    make = partial(steppers.torchrl_envs, "over Sync" if each.num_envs > 1 else "Serial", each)

    collector = (MultiSyncCollector if sync else MultiAsyncCollector)(
        [make] * actors,
        network and TensorDictModule(network(case), in_keys=["observation"], out_keys=["action"]),
        frames_per_batch=steps * (case if sync else each).num_envs,
        num_threads=1,
    )
    batches, processes = iter(collector), [psutil.Process(worker.pid) for worker in collector.procs]

    def work():
        return sum(next(batches).numel() for _ in range(1 if sync else actors))

    def signal_all(method):
        for process in processes:
            getattr(process, method)()

    def turn(seconds):
        """Its workers are stopped between turns, as they would go on in another contender's time."""
        signal_all("resume")
        if not sync:
            work()  # what was waiting in its queue
        speed = rate(work, seconds)
        signal_all("suspend")
        return speed

    stack.callback(collector.shutdown)
    stack.callback(signal_all, "resume")
    turn(0)
    return Turn(turn)
