"""The base of batched environments that are written as pure functions of tensors."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from torch import Tensor

from briskrl import devices, errors, tree
from briskrl.errors import EnvError
from briskrl.tree import Tree


class TorchEnv(VectorEnv[Any, Any, Any]):
    """The base class of an environment that is written in torch, and steps `num_envs` copies at once on `device`.

    A subclass sets `single_observation_space`, `single_action_space` and `max_episode_steps`. It defines `start`,
    `advance`, `observe` and optionally `info`, whose tensors have one row for each environment. Keep everything that
    changes in the state, and draw every random number from `generator`. A collector can then compile those methods
    together with its policy.

    Attributes:
        state: The state that `start` or `advance` last returned. You can assign it between steps.
        age: The number of steps that each environment has taken in its current episode.
    """

    max_episode_steps: int | None = None
    _last_reset: object = None  # another object after each reset, by which a collector notices one

    def __init__(self, num_envs: int, device: str | torch.device = "cpu") -> None:
        self.metadata = {**self.metadata, "torch": True, "autoreset_mode": AutoresetMode.SAME_STEP}
        self.num_envs, self.device = errors.count("num_envs", num_envs, most=10**8), devices.resolve(device)
        self.generator = torch.Generator(self.device)
        self.generator.seed()
        self._episodes: dict[str, Tree] | None = None

    def start(self, n: int, generator: torch.Generator) -> Tree:
        """Returns the first states of `n` episodes: a tensor with `n` rows, or a dict or tuple of such tensors."""
        raise NotImplementedError(f"{type(self).__name__} needs a method start(n, generator).")

    def advance(self, state: Tree, action: Tree, generator: torch.Generator) -> tuple[Tree, Tensor, Tensor]:
        """Takes one step. Returns the next state, the reward, and whether the episode has terminated."""
        raise NotImplementedError(f"{type(self).__name__} needs a method advance(state, action, generator).")

    def observe(self, state: Tree) -> Tree:
        """Returns the observation of each state."""
        raise NotImplementedError(f"{type(self).__name__} needs a method observe(state).")

    def info(self, state: Tree) -> dict[str, Tree]:
        """Returns a dict of tensors that describe the state after a step, such as "is_success"."""
        return {}

    @cached_property
    def observation_space(self) -> spaces.Space[Any]:  # type: ignore[override]
        return batch_space(self.single_observation_space, self.num_envs)

    @cached_property
    def action_space(self) -> spaces.Space[Any]:  # type: ignore[override]
        return batch_space(self.single_action_space, self.num_envs)

    @property
    def state(self) -> Tree:
        return self._present()["state"]

    @state.setter
    def state(self, value: Tree) -> None:
        self._present()["state"] = value

    @property
    def age(self) -> Tensor:
        return self._present()["age"]

    @age.setter
    def age(self, value: Tensor) -> None:
        self._present()["age"] = value

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Tree, dict[str, Any]]:
        if self.max_episode_steps is not None:
            errors.count("max_episode_steps", self.max_episode_steps)
        if seed is not None:
            self.generator.manual_seed(seed)
        state, self._last_reset = self._rows(self.start(self.num_envs, self.generator), "start"), object()
        if hasattr(state, "_fields"):
            raise self._blame("start returned a named tuple, whose names would be lost. Return a dict")
        age = torch.zeros(self.num_envs, dtype=torch.int64, device=self.device)
        self._episodes = {"state": tree.map(_copy, state), "age": age}
        return tree.map(_copy, self._rows(self.observe(state), "observe")), self._info(state)

    def step(self, actions: Tree) -> tuple[Tree, Tensor, Tensor, Tensor, dict[str, Any]]:
        actions = tree.map(lambda leaf: torch.as_tensor(leaf, device=self.device), actions)
        for leaf in tree.leaves(actions):
            if leaf.shape[:1] != (self.num_envs,):  # Torch would give a lone row to every environment.
                raise ValueError(
                    f"{type(self).__name__}.step got actions with shape {tuple(leaf.shape)}. Pass a row for each of "
                    f"the {self.num_envs} environments."
                )
        with self._stepping() as episodes:
            after, outcome = self._transition(episodes, actions)
            episodes.update(after)
        return outcome

    def state_dict(self) -> dict[str, Any]:
        """Returns the state of the episodes and of the generator, for a checkpoint.

        Extend it, and `load_state_dict`, if your subclass has another attribute that changes during a run.
        """
        return {"episodes": tree.map(_copy, self._present()), "generator": self.generator.get_state()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores what `state_dict` returned."""
        self.generator.set_state(state["generator"].cpu())
        self._episodes = tree.map(lambda leaf: _copy(leaf.to(self.device)), state["episodes"])

    def _present(self) -> dict[str, Tree]:
        if self._episodes is None:
            raise AttributeError(
                f"{type(self).__name__} has no state before its first reset, or in the middle of a step. Call reset "
                "first. In start, advance, observe and info, use only the state that they are given."
            )
        return self._episodes

    @contextmanager
    def _stepping(self) -> Iterator[dict[str, Tree]]:
        """Gives the episodes to update. `state` is hidden meanwhile, since a compiled rollout would leave it stale."""
        episodes, self._episodes = self._present(), None
        try:
            yield episodes
        finally:
            self._episodes = episodes

    def _transition(self, episodes: dict[str, Tree], action: Tree) -> tuple[dict[str, Tree], Any]:
        """The episodes after one step, and what `step` returns. It changes nothing but the generator."""
        result = self.advance(tree.map(_copy, episodes["state"]), tree.map(_copy, action), self.generator)
        if not isinstance(result, tuple) or len(result) != 3:
            raise self._blame("advance must return three things: the state, the reward and terminated")
        state, reward, terminated = tree.map(_copy, self._rows(result, "advance"))
        for name, value in {"reward": reward, "terminated": terminated}.items():
            if not isinstance(value, Tensor) or value.ndim != 1:
                raise self._blame(f"advance must return {name} as one tensor of shape ({self.num_envs},)")
        if reward.dtype is torch.bool and terminated.is_floating_point():
            raise self._blame(
                "advance must return the reward before terminated, and seems to have swapped them"
            )
        terminated, age, limit = terminated.bool(), episodes["age"] + 1, self.max_episode_steps
        truncated = torch.zeros_like(terminated) if limit is None else age >= limit
        done = terminated | truncated
        info = self._info(state) | {"final_obs": tree.map(_copy, self._rows(self.observe(state), "observe"))}
        # Every row draws a new start and those that ended take it: `if done.any()` would wait for the device.
        fresh = self._rows(self.start(self.num_envs, self.generator), "start")
        if (first := _shapes(fresh)) != (later := _shapes(state)):
            raise self._blame(f"advance must return a state with the shapes of start's, {first}, not {later}")
        state = tree.map(lambda new, old: _where_rows(done, new, old), fresh, state)
        outcome = tree.map(_copy, self.observe(state)), reward, terminated, truncated, info
        return {"state": state, "age": age.masked_fill(done, 0)}, outcome

    def _info(self, state: Tree) -> dict[str, Tree]:
        if not isinstance(info := self.info(state), dict):
            raise self._blame(f"info must return a dict of tensors, not a {type(info).__name__}")
        return tree.map(_copy, self._rows(info, "info"))

    def _rows(self, data: Tree, method: str) -> Tree:
        for leaf in tree.leaves(data):
            if not isinstance(leaf, Tensor) or leaf.shape[:1] != (self.num_envs,):
                found = (
                    f"shape {tuple(leaf.shape)}" if isinstance(leaf, Tensor) else f"a {type(leaf).__name__}"
                )
                raise self._blame(
                    f"{method} returned {found}. It must return tensors with a row for each of the {self.num_envs} "
                    "environments, which may be in dicts and tuples"
                )
        return data

    def _blame(self, fault: str) -> EnvError:
        return EnvError(f"{type(self).__name__}.{fault}.", range(self.num_envs))

    def _is_pure(self) -> bool:
        """False if `step` was replaced. It must then be called, and may keep a state of its own."""
        return getattr(self.step, "__func__", None) is TorchEnv.step

    def _copies(self, num_envs: int) -> Self:
        """An independent one of `num_envs` environments, or of as many as here if it holds anything of that size."""
        made: dict[int, Any] = {id(self.generator): torch.Generator(self.device), id(self._episodes): None}
        made |= {id(x): copy.deepcopy(x) for x in vars(self).values() if isinstance(x, spaces.Space)}
        twin = copy.deepcopy(
            self, made
        )  # which adds to `made` each object that it copies, however deep that lies
        del made[id(made)]  # its list of the originals
        held = [*made.values(), *(x for name, x in vars(twin).items() if name != "num_envs")]
        if not any(self.num_envs in _sizes(x) for x in held):
            twin.num_envs = num_envs
            for name in ("observation_space", "action_space"):
                vars(twin).pop(name, None)
        return twin


def _sizes(value: Any) -> tuple[int, ...]:
    if isinstance(value, Tensor | np.ndarray):
        return tuple(value.shape)
    return (len(value),) if type(value) is list else (value,) if type(value) is int else ()


def _copy(leaf: Tensor) -> Tensor:
    return leaf.clone(memory_format=torch.contiguous_format)


def _shapes(state: Tree) -> Tree:
    return tree.map(lambda leaf: list(leaf.shape), state)


def _where_rows(rows: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    return torch.where(rows.view(-1, *[1] * (other.ndim - 1)), chosen, other)
