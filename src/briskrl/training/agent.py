"""A trained policy, one observation at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from briskrl import devices, specs, tree
from briskrl import wrappers as built_in
from briskrl.collect.policy import Policy
from briskrl.envs.sources import Wrapper, wrapper_list
from briskrl.spaces import observes_mask
from briskrl.tree import Tree


class Agent:
    """Takes observations as the wrapped environment gives them. Normalisation is inside.

    `steps` counts the environment steps that it was trained on, and `updates` the calls of the algorithm's
    `update`. `atari` says that it was trained behind the standard Atari preprocessing.
    """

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
        self._leaves = specs.of(observation_space)
        self._rng = np.random.default_rng(seed)

    def act(self, obs: Tree, deterministic: bool = True) -> Tree:
        """The action for one observation."""
        if self.policy.initial_state(1) is not None:
            raise ValueError(
                "This agent is recurrent, so it needs its state: `action, state = agent.step(obs, state)`, "
                "with state=None at each episode's start."
            )
        return self.step(obs, None, deterministic)[0]

    def step(self, obs: Tree, state: Tree = None, deterministic: bool = True) -> tuple[Tree, Tree]:
        """The action for one observation, and the state to pass with the next. `None` starts an episode."""
        first = np.array([state is None])
        inputs = self._batch(obs), self.policy.initial_state(1) if state is None else state, first
        if isinstance(self.policy, nn.Module):
            inputs = devices.to_torch(
                inputs, next((weight.device for weight in self.policy.parameters()), None)
            )
        with torch.no_grad():
            action, _, state = self.policy.act(
                inputs[0], inputs[1], first=inputs[2], deterministic=deterministic, rng=self._rng
            )
        return tree.map(lambda leaf: leaf[0], devices.to_numpy(action)), state

    def wrap(self, env: Any) -> Any:
        """`env` behind the built-in wrappers that the run used. Atari games are whole and unclipped."""
        for wrapper in self.wrappers():
            env = wrapper(env)
        return env

    def wrappers(self, own: Sequence[Wrapper] = ()) -> list[Wrapper]:
        """What `wrap` applies, with a user's `own` wrappers in the place that they had in training."""
        space = self.observation_space

        def atari(env: Any) -> Any:
            return env if env.observation_space == space else built_in.atari(env, training=False)

        return [*[atari] * self.atari, *wrapper_list(own), *[observe_mask] * observes_mask(space)]

    def _batch(self, obs: Tree) -> Tree:
        def row(leaf: specs.Leaf) -> np.ndarray:
            value = leaf.pick(obs, "obs")
            return (
                leaf.conform(value, "obs").astype(leaf.dtype)[None]
                if leaf.numeric
                else specs.objects([value])
            )

        try:
            return tree.map(row, self._leaves)
        except specs.SpaceMismatch as error:
            raise ValueError(
                f"The agent got {error}. Pass one observation, not a batch, from an environment wrapped "
                "as in training: `env = agent.wrap(env)`."
            ) from None


def observe_mask(env: Any) -> Any:
    return env if observes_mask(env.observation_space) else built_in.ObserveInfo(["action_mask"])(env)
