"""Speeds of the same work, measured in turns so that a busy moment hurts every contender alike."""

import itertools
import operator
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from time import perf_counter
from typing import Any

import gymnasium as gym

from briskrl import specs
from briskrl.collect.collector import Collector
from briskrl.diagnostics.limit import STEPS, Limit, first_allowed, random_actions
from briskrl.envs import placement, transport
from briskrl.envs.block import batch_action_reader
from briskrl.envs.sources import Factory
from briskrl.envs.vector import make_vec
from briskrl.spaces import observes_mask
from briskrl.tree import Tree

Work = Callable[[], float]


def rate(work: Work, seconds: float) -> float:
    """Units per second of `work()`, which returns how many units it did."""
    units, start = 0.0, perf_counter()
    while (elapsed := perf_counter() - start) < seconds or not units:
        units += work()
    return units / elapsed


def rounds(contenders: Mapping[str, Callable[[], float]], repeats: int) -> dict[str, list[float]]:
    """The figures of each contender. Every other round runs backwards, so that no place in the order is the best."""
    figures: dict[str, list[float]] = {name: [] for name in contenders}
    for repeat in range(repeats):
        for name in list(contenders)[:: -1 if repeat % 2 else 1]:
            placement.forget_load()
            figures[name].append(contenders[name]())
    return figures


def interleave(
    contenders: Mapping[str, Callable[[], float]], repeats: int, against: str | None = None
) -> dict[str, float]:
    """Calls each of `contenders`, functions that return a figure, in turn. Returns the medians.

    With `against`, each is the median of its ratio to that contender in the same round, times that one's median.
    This cancels the drift of a shared machine.
    """
    figures = rounds(contenders, repeats)
    base = figures[against] if against else [1.0] * repeats
    return {
        name: statistics.median(base) * statistics.median(map(operator.truediv, own, base))
        for name, own in figures.items()
    }


def drawn_actions(space: gym.Space[Any], num_envs: int) -> Iterator[Tree]:
    """Batches of random actions, drawn beforehand, round and round."""
    spec = specs.of(space)
    return itertools.cycle(list(map(batch_action_reader(spec, random_actions(spec, num_envs)), range(STEPS))))


def stepping(envs: Any, action_space: gym.Space[Any] | None = None) -> Work:
    """The bare stepping of a vector environment. Filler steps count, to its advantage."""
    envs.reset()
    actions, step = drawn_actions(action_space or envs.single_action_space, envs.num_envs), envs.step

    def work() -> float:
        for action in itertools.islice(actions, 16):
            step(action)
        return 16 * envs.num_envs

    return work


def collecting(collector: Collector) -> Work:
    """A loop over rollouts, with a plain function as the policy, called at every step."""
    if groups := collector.groups:
        spaces: Any = collector.observation_space, collector.action_space
        collector.policy = {
            group: _plain_policy(spaces[0][group], spaces[1][group], collector.num_envs * len(agents))
            for group, agents in groups.items()
        }
        return rollouts(collector)
    actions = drawn_actions(collector.action_space, collector.num_envs)
    collector.policy = lambda obs: next(actions)
    return rollouts(collector)


def _plain_policy(
    obs_space: gym.Space[Any], action_space: gym.Space[Any], rows: int
) -> Callable[[Tree], Tree]:
    """For a group of agents, the same choices as in the limit."""
    if observes_mask(obs_space):
        return lambda obs: first_allowed(action_space, obs["action_mask"])
    actions = drawn_actions(action_space, rows)
    return lambda obs: next(actions)


def rollouts(collector: Collector) -> Work:
    """Each rollout is held while the next is made, as it is in a `for` loop."""
    held = [next(collector)]

    def work() -> float:
        held[0] = next(collector)
        return collector.steps * collector.num_envs

    work()
    return work


class _PortableFactory:
    """A factory that also works where Gymnasium spawns its processes, and a file's module is unknown to them."""

    def __init__(self, factory: Factory, surroundings: bytes) -> None:
        self.factory, self.surroundings = factory, surroundings

    def __call__(self) -> gym.Env[Any, Any]:
        return self.factory()

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack_factory, (self.surroundings, transport.pack(self.factory))


def _unpack_factory(surroundings: bytes, factory: bytes) -> Factory:
    transport.unpack(surroundings).install()
    return transport.unpack(factory)


def compare(factories: Sequence[Factory], seconds: float, repeats: int) -> dict[str, Any]:
    """The limit, Gymnasium and briskrl on these environments."""
    with ExitStack() as stack:
        # Ours first, as it explains a faulty environment best.
        collector = stack.enter_context(Collector(factories, steps=STEPS, seed=0, copy=False))
        works, failures = {"briskrl Collector": collecting(collector)}, {}
        if alone := collector.groups is None:  # A vector environment has no place for several agents.
            works["briskrl make_vec"] = stepping(stack.enter_context(make_vec(factories)))
        surroundings = transport.pack(transport.Surroundings())
        portable = [_PortableFactory(factory, surroundings) for factory in factories]
        for peer in (gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv) if alone else ():
            name = f"Gymnasium {peer.__name__}"
            try:
                work = stepping(stack.enter_context(closing(peer(portable))))
                work()
                works[name] = work
            except Exception as error:
                failures[name] = f"{type(error).__name__}: {error}"
        limit = stack.enter_context(closing(Limit(factories)))
        limit.rate(0)
        timed = {name: partial(rate, work, seconds) for name, work in works.items()}
        speeds = interleave({"limit": partial(limit.rate, seconds), **timed}, repeats, "limit")
    return {
        "num_envs": len(factories),
        "processes": len(limit.processes),
        "steps_per_s": speeds,
        "share_of_limit": {name: speed / speeds["limit"] for name, speed in speeds.items()},
        "reset_share": limit.reset_share,
        "failures": failures,
    }
