"""The limit: how fast this machine steps some environments when nothing else is asked of it."""

import itertools
import pickle
from collections.abc import Iterator, Sequence
from time import perf_counter
from typing import Any

import numpy as np
from gymnasium import spaces

from briskrl import machine, specs, tree
from briskrl.collect.policy import RandomActions
from briskrl.envs import placement, transport
from briskrl.envs.block import action_reader, writer
from briskrl.envs.multi_agent import Adapter
from briskrl.envs.process import Link, Process
from briskrl.envs.sources import Factory
from briskrl.errors import EnvError
from briskrl.spaces import allowed_actions
from briskrl.tree import Tree

STEPS = 128


def random_actions(spec: Tree, num_envs: int, seed: int = 0) -> list[np.ndarray]:
    """`[STEPS, num_envs, ...]` for each leaf."""
    arrays = [np.empty((STEPS, num_envs, *leaf.shape), leaf.dtype) for leaf in tree.leaves(spec)]
    RandomActions(spec, STEPS, num_envs).fill(arrays, np.random.default_rng(seed))
    return arrays


class Limit:
    """The environments split evenly over one process per core, in bare loops with no synchronisation.

    Actions are drawn beforehand, resets are included, and each observation is written once into an array that
    exists. The slowest process sets the time.
    """

    def __init__(self, factories: Sequence[Factory]) -> None:
        self.num_envs, self.reset_share = len(factories), 0.0
        groups = placement.even_ranges(self.num_envs, min(machine.usable_cores(), self.num_envs))
        self.processes = [Process(_serve) for _ in groups]
        surroundings = transport.pack(transport.Surroundings())
        for process, ids in zip(self.processes, groups, strict=True):
            process.link.pipe.send_bytes(surroundings)
            process.link.pipe.send_bytes(transport.pack({i: factories[i] for i in ids}))

    def rate(self, seconds: float) -> float:
        """Steps per second. Also sets `reset_share`, the part of the time that went into resets."""
        try:
            for process in self.processes:
                process.link.pipe.send(seconds)
            round_s, self.reset_share = max(pickle.loads(p.link.pipe.recv_bytes()) for p in self.processes)
        except (EOFError, ConnectionError):
            raise EnvError("An environment failed in a bare loop. Run `briskrl check` on it.") from None
        return STEPS * self.num_envs / round_s

    def close(self) -> None:
        for process in self.processes:
            process.interrupt()
            process.link.pipe.close()
        for process in self.processes:
            process.reap(1)


def _serve(link: Link) -> None:
    transport.unpack(link.pipe.recv_bytes()).install()
    factories = transport.unpack(link.pipe.recv_bytes())
    envs = [factory() for factory in factories.values()]
    try:
        for seed, env in zip(factories, envs, strict=True):
            env.reset(seed=seed)
        if isinstance(envs[0], Adapter):
            return _serve_agents(link, dict(zip(factories, envs, strict=True)))
        turns, rows = _prepare(envs, seed)
        while True:
            seconds, rounds, reset_s, start = link.pipe.recv(), 0, 0.0, perf_counter()
            while (elapsed := perf_counter() - start) < seconds or not rounds:
                rounds += 1
                for cell, env, action in turns:
                    obs, _, terminated, truncated, _ = env.step(action)
                    if terminated or truncated:
                        reset_s -= perf_counter()
                        obs, _ = env.reset()
                        reset_s += perf_counter()
                    rows[cell] = obs
            link.pipe.send((elapsed / rounds, reset_s / elapsed))
    finally:
        for env in envs:
            env.close()


def _serve_agents(link: Link, adapters: dict[int, Any]) -> None:
    """The same for PettingZoo environments, which are stepped without their adapters."""
    reset_s = [0.0]
    players = [_play_agents(adapter.env, seed, reset_s) for seed, adapter in adapters.items()]
    while True:
        seconds, rounds, reset_s[0], start = link.pipe.recv(), 0, 0.0, perf_counter()
        while (elapsed := perf_counter() - start) < seconds or not rounds:
            rounds += 1
            for player in players * STEPS:
                next(player)
        link.pipe.send((elapsed / rounds, reset_s[0] / elapsed))


def _play_agents(env: Any, seed: int, reset_s: list[float]) -> Iterator[None]:
    """Takes a step each time. An agent that has a mask takes the first action that it allows."""
    drawn, put = {}, {}
    for name in env.possible_agents:
        obs_spec, action_spec = specs.of(env.observation_space(name)), specs.of(env.action_space(name))
        drawn[name] = list(
            map(action_reader(action_spec, random_actions(action_spec, 1, seed)), range(STEPS))
        )
        put[name] = writer(
            obs_spec, [np.ones((STEPS, *x.shape), x.dtype) for x in tree.leaves(obs_spec)], "obs"
        )

    def action(name: Any, obs: Any, info: Any, t: int) -> Any:
        put[name](t, obs)
        holder = obs if type(obs) is dict and "action_mask" in obs else info
        if not holder or "action_mask" not in holder:
            return drawn[name][t]
        return first_allowed(env.action_space(name), np.asarray(holder["action_mask"])[None])[0]

    turn_based, result = hasattr(env, "agent_iter"), env.reset(seed=seed)
    for t in itertools.cycle(range(STEPS)):
        while turn_based and env.agents and any((result := env.last())[2:4]):
            env.step(None)
        if not env.agents:
            reset_s[0] -= perf_counter()
            result = env.reset() or env.last()
            reset_s[0] += perf_counter()
        if turn_based:
            env.step(action(env.agent_selection, result[0], result[-1], t))
        else:
            result = env.step(
                {name: action(name, result[0][name], result[-1].get(name), t) for name in env.agents}
            )
            if env.agents and all(result[2].get(name) or result[3].get(name) for name in env.agents):
                result = env.reset()  # It has left them in its list.
        yield


def first_allowed(space: Any, masks: np.ndarray) -> np.ndarray:
    """An allowed action for each row of `masks`, at next to no cost if the space is Discrete."""
    if isinstance(space, spaces.Discrete):
        return masks.argmax(1) + space.start
    return allowed_actions(space, masks, np.random.default_rng(0))


def _prepare(envs: list[Any], seed: int) -> tuple[list[tuple[int, Any, Any]], Any]:
    """Every `(cell, env, action)` of a round, and what its observations are assigned to."""
    obs_spec, action_spec = specs.of(envs[0].observation_space), specs.of(envs[0].action_space)
    cells = STEPS * len(envs)
    actions = map(action_reader(action_spec, random_actions(action_spec, len(envs), seed)), range(cells))
    arrays = [np.ones((cells, *leaf.shape), leaf.dtype) for leaf in tree.leaves(obs_spec)]
    rows = arrays[0] if isinstance(obs_spec, specs.Leaf) else _NestedRows(writer(obs_spec, arrays, "obs"))
    return list(zip(range(cells), envs * STEPS, actions, strict=True)), rows


class _NestedRows:
    def __init__(self, write: Any) -> None:
        self.write = write

    def __setitem__(self, cell: int, obs: Tree) -> None:
        self.write(cell, obs)
