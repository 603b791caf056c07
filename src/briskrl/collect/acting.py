"""Every kind of policy as one kind of function, chosen once."""

import copy
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.vector.utils import batch_space

from briskrl import specs, tree
from briskrl.collect.policy import Policy
from briskrl.envs.columns import common_dtype
from briskrl.tree import Tree


class Actor:
    """Calls a policy on NumPy observations, and gives NumPy back.

    `function(obs)` is set for a policy that is no more than that; `act` serves a `Policy`.
    """

    def __init__(self, policy: Any, device: Any) -> None:
        self.policy = policy
        self.function: Callable[[Tree], Tree] | None = None
        if not isinstance(policy, Policy) and not callable(policy):
            raise TypeError(
                f"A policy is None, a function, a torch.nn.Module or a briskrl.Policy, not {policy!r}. "
                "A Policy needs both `initial_state` and `act`."
            )
        is_module = "torch" in sys.modules and isinstance(policy, sys.modules["torch"].nn.Module)
        call = policy.act if isinstance(policy, Policy) else policy
        if is_module or (device is not None and isinstance(policy, Policy)):
            from briskrl import devices

            call = devices.on_device(call, policy, device)
        if isinstance(policy, Policy):
            self.act = call
        else:
            self.function = (lambda obs: as_numpy(call(obs))) if is_module else call


def as_numpy(data: Tree) -> Tree:
    if type(data) is np.ndarray or "torch" not in sys.modules:
        return data
    from briskrl import devices

    return devices.to_numpy(data)


class RandomActions:
    """Draws a whole rollout's actions at once, each as its space's `sample` would."""

    def __init__(self, spec: Tree, steps: int, num_envs: int) -> None:
        self.spaces = []
        for leaf in tree.leaves(spec):
            space = copy.deepcopy(leaf.space)  # the original's generator is the user's
            self.spaces.append(batch_space(batch_space(space, num_envs), steps) if leaf.numeric else space)

    def fill(self, arrays: list[np.ndarray], rng: np.random.Generator) -> None:
        for space, array in zip(self.spaces, arrays, strict=True):
            space.seed(int(rng.integers(2**62)))
            if array.dtype.hasobject:
                array.flat = specs.objects(space.sample() for _ in range(array.size))
            else:
                array[:] = space.sample()


def snapshot(extras: Tree, num_envs: int) -> Tree:
    """A copy of one step's extras, as arrays over the environments. A lone value is everyone's."""

    def batch(leaf: Any) -> np.ndarray:
        if type(leaf) is not np.ndarray:
            leaf = as_numpy(leaf)
            values = leaf if isinstance(leaf, list) or getattr(leaf, "ndim", 0) else [leaf] * num_envs
            numbers = isinstance(values, np.ndarray) or all(
                isinstance(x, int | float | np.number | np.bool_) for x in values
            )
            leaf = np.asarray(values) if numbers else specs.objects(values)
        if not leaf.ndim:
            leaf = np.full(num_envs, leaf)
        if len(leaf) != num_envs:
            raise ValueError(
                f"The policy's extras have a leaf of length {len(leaf)}, for {num_envs} environments. "
                "Give each leaf the environments as its first axis."
            )
        return leaf.copy() if leaf.dtype.kind in "biufc" else copy.deepcopy(leaf.astype(object))

    return tree.map(batch, extras or {})


def stack(steps: list[Tree]) -> dict[str, Tree]:
    """The snapshots of a rollout as `[steps, num_envs, ...]` arrays."""
    if not steps:
        return {}
    if not all(map(steps[0].keys().__eq__, map(dict.keys, steps))):
        raise ValueError(
            "The policy's extras changed their keys within a rollout. Return the same keys each step."
        )

    def join(*rows: np.ndarray) -> np.ndarray:
        dtype = common_dtype(list(rows))
        return np.array(rows, dtype) if dtype is not None else np.stack([specs.objects(row) for row in rows])

    return tree.map(join, *steps)
