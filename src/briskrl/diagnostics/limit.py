"""The limit: how fast this machine steps some environments when nothing else is asked of it."""

import pickle
from collections.abc import Sequence
from time import perf_counter
from typing import Any

import numpy as np

from briskrl import machine, specs, tree
from briskrl.collect.policy import RandomActions
from briskrl.envs import placement, transport
from briskrl.envs.block import action_reader, writer
from briskrl.envs.process import Link, Process
from briskrl.envs.sources import Factory
from briskrl.errors import EnvError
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
