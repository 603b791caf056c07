"""A trained policy, which acts on observations and can be saved as one file."""

import copy
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from operator import itemgetter
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from briskrl import devices, specs, tree
from briskrl import wrappers as built_in
from briskrl.collect.policy import Policy
from briskrl.envs.sources import Wrapper, wrapper_list
from briskrl.nn import Trunk
from briskrl.nn.optim import optimizer_keys
from briskrl.runs import agent_file
from briskrl.runs.record import Record
from briskrl.spaces import bounds, observes_mask, without_keys
from briskrl.tree import Tree

_MOST_ROWS = 1024  # in one pass of `act_batch`


class Agent:
    """A trained policy that turns observations into actions. `train`, `resume`, `load` and `from_sb3` return one.

    Pass it observations as the environment gives them, after any wrappers. The agent normalises them itself, and scales
    its actions to the action space.

    Attributes:
        policy: The `Policy`, which you can give to a `Collector`. For a built-in algorithm, `policy.module` is the
            network.
        observation_space: The observation space that it was trained on.
        action_space: The action space that it was trained on.
        steps: The number of environment steps that it was trained on.
        updates: The number of calls of the algorithm's `update`.
        atari: Whether it was trained with the standard Atari preprocessing.
        critic_keys: The keys of the observation that only the critics saw. The agent does not need them.
    """

    # The algorithm that `policy` is part of, and what is needed to build that again. One made by hand has neither.
    _algo: Any = None
    _record: Callable[[], Record] | None = None
    _fresh_critic = False  # True if the algorithm's critics have learned nothing, as after some conversions.

    def __init__(
        self,
        policy: Policy,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        *,
        atari: bool = False,
        seed: int = 0,
    ) -> None:
        self.policy, self.atari = policy, atari
        self.observation_space, self.action_space = observation_space, action_space
        self.steps = self.updates = 0
        trunk = getattr(getattr(policy, "module", None), "trunk", None)
        self.critic_keys = tuple(trunk.ignored) if isinstance(trunk, Trunk) else ()
        self._leaves = specs.of(without_keys(observation_space, self.critic_keys))
        self._rng = np.random.default_rng(seed)

    def act(self, obs: Tree, deterministic: bool = True) -> Tree:
        """Returns the action for one observation. With `deterministic=False`, it explores as it did in training."""
        self._refuse_memory()
        return self.step(obs, None, deterministic)[0]

    def act_batch(self, obs: Tree, deterministic: bool = True) -> Tree:
        """Returns the actions for a batch of observations. In both, the first axis of each array is the batch."""
        self._refuse_memory()
        try:
            n = len(tree.leaves(self._leaves)[0].pick(obs, "obs"))
            batch = tree.map(lambda leaf: _conformed(leaf, obs, (n,)), self._leaves)
        except (specs.SpaceMismatch, TypeError) as error:
            fault = error if isinstance(error, specs.SpaceMismatch) else "an observation with no batch axis"
            raise ValueError(
                f"The agent got {fault}. Pass arrays whose first axis is the batch, in a dict or tuple if the space "
                "is one. For one observation, use `act`."
            ) from None
        if not n:
            return tree.map(lambda leaf: np.zeros((0, *leaf.shape), leaf.dtype), specs.of(self.action_space))
        parts = []
        for start in range(0, n, _MOST_ROWS):
            # Each new shape is compiled, so the last row is repeated up to a power of two.
            size = min(n - start, _MOST_ROWS)
            rows = np.minimum(start + np.arange(1 << (size - 1).bit_length()), n - 1)
            taken = tree.map(itemgetter(rows), batch)
            parts.append(self._decide(taken, None, np.ones(len(rows), bool), deterministic)[0])
        return tree.map(lambda *leaves: np.concatenate(leaves)[:n], *parts)

    def step(self, obs: Tree, state: Tree = None, deterministic: bool = True) -> tuple[Tree, Tree]:
        """Like `act`, for a recurrent agent. Returns the action, and the `state` to pass with the next observation.

        Pass `state=None` at the start of each episode.
        """
        first, state = np.array([state is None]), self.policy.initial_state(1) if state is None else state
        action, state = self._decide(self._batch(obs), state, first, deterministic)
        return tree.map(lambda leaf: leaf[0], action), state

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the agent as one .safetensors file, which `briskrl.load` reads.

        The file includes the critics, but not the state of the optimisers.
        """
        if self._record is None or self.policy is not self._algo.policy:
            raise ValueError(
                "This agent cannot be saved: it does not know the algorithm that made its policy, which "
                "`briskrl.load` needs. Save the agent that `train`, `load` or `from_sb3` returned, and not one that "
                "was made by hand or unpickled."
            )
        skipped = optimizer_keys(self._algo)
        weights = {key: x for key, x in self._algo.state_dict().items() if key not in skipped}
        state = {
            "algo": weights,
            "steps": self.steps,
            "updates": self.updates,
            "fresh_critic": self._fresh_critic,
        }
        settings_class = getattr(self._algo, "Settings", None) or type(self._algo.settings)  # a team's
        agent_file.write(Path(path).expanduser(), self._record(), state, settings_class)

    def __getstate__(self) -> dict[str, Any]:
        """The algorithm stays behind, since it may hold a dataset, or a user's objects that cannot be pickled."""
        return {name: x for name, x in vars(self).items() if name not in ("_algo", "_record")}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        other = memo[id(self)] = object.__new__(type(self))
        vars(other).update(copy.deepcopy(self.__getstate__(), memo))
        settings = getattr(self._algo, "settings", None)  # They never change, and may hold a dataset.
        with suppress(TypeError, RuntimeError):  # A user's algorithm need not allow copies.
            other._algo = copy.deepcopy(self._algo, memo | {id(settings): settings})
            other._record = self._record
        return other

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other

    def _refuse_memory(self) -> None:
        if self.policy.initial_state(1) is not None:
            raise ValueError(
                "This agent is recurrent, so it needs its state: `action, state = agent.step(obs, state)`, "
                "with state=None at each episode's start."
            )

    def _decide(self, obs: Tree, state: Tree, first: np.ndarray, deterministic: bool) -> tuple[Tree, Tree]:
        inputs = obs, state, first
        if isinstance(self.policy, nn.Module):
            inputs = devices.to_torch(
                inputs, next((weight.device for weight in self.policy.parameters()), None)
            )
        with torch.no_grad():
            action, _, state = self.policy.act(
                inputs[0], inputs[1], first=inputs[2], deterministic=deterministic, rng=self._rng
            )
        return devices.to_numpy(action), state

    def wrap(self, env: Any) -> Any:
        """Returns `env` inside the built-in wrappers that training used: Atari preprocessing and the action mask.

        An episode of an Atari game is then a whole game, and its rewards are not clipped.
        """
        for wrapper in self.wrappers():
            env = wrapper(env)
        return env

    def wrappers(self, own: Sequence[Wrapper] = ()) -> list[Wrapper]:
        """Returns the wrappers that `wrap` applies, with your `own` wrappers in the place that they had in training."""
        space = self.observation_space

        def atari(env: Any) -> Any:
            return env if env.observation_space == space else built_in.atari(env, training=False)

        return [*[atari] * self.atari, *wrapper_list(own), *[observe_mask] * observes_mask(space)]

    def _batch(self, obs: Tree) -> Tree:
        def row(leaf: specs.Leaf) -> np.ndarray:
            return _conformed(leaf, obs)[None] if leaf.numeric else specs.objects([leaf.pick(obs, "obs")])

        try:
            return tree.map(row, self._leaves)
        except specs.SpaceMismatch as error:
            raise ValueError(
                f"The agent got {error}. Pass one observation, not a batch, from an environment wrapped "
                "as in training: `env = agent.wrap(env)`."
            ) from None


def _conformed(leaf: specs.Leaf, obs: Tree, batch: tuple[int, ...] = ()) -> np.ndarray:
    array = leaf.conform(leaf.pick(obs, "obs"), "obs", batch).astype(leaf.dtype, order="C")
    if isinstance(leaf.space, spaces.Discrete | spaces.MultiDiscrete):
        low, high = bounds(leaf.space)
        if (outside := (array < low) | (array > high)).any():  # The encoder would give it no category at all.
            raise ValueError(
                f"The agent got {array[outside][0]} in {tree.name('obs', leaf.path)}, which is outside its space, "
                f"{leaf.space}. Pass observations of the environment that it was trained on."
            )
    return array


def observe_mask(env: Any) -> Any:
    return env if observes_mask(env.observation_space) else built_in.ObserveInfo(["action_mask"])(env)
