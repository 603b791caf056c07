"""What a collector asks of a policy, and how it calls each kind of policy."""

import copy
import sys
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter, itemgetter
from typing import Any, Protocol, Self, runtime_checkable

import numpy as np
from gymnasium.vector.utils import batch_space

from briskrl import specs, tree
from briskrl.envs import infos
from briskrl.spaces import allowed_actions
from briskrl.tree import Tree


@runtime_checkable
class Policy(Protocol):
    """The interface of a policy that has a state, draws random numbers, or records more than its action.

    Any object with these two methods is a `Policy`. `obs` and `first` are NumPy arrays. They are tensors if the policy
    is a `torch.nn.Module`, if `act` is compiled, or if the collector has a `device`. Every array that goes in or comes
    out has the environments as its first axis, and that includes the state.
    """

    def initial_state(self, n: int) -> Tree:
        """Returns the state of `n` environments before their first step, or `None` if the policy has no state."""

    def act(
        self, obs: Tree, state: Tree, *, first: Any, deterministic: bool, rng: np.random.Generator
    ) -> tuple[Tree, dict[str, Tree], Tree]:
        """Chooses an action for each environment, and returns `(action, extras, state)`.

        `extras` is a dict of anything else to store in the rollout. `first[i]` is true if `obs[i]` starts an episode,
        and the policy must then clear its state for that environment. Draw random numbers only from `rng`, so that the
        same seed gives the same rollouts.
        """


_NUMERIC = frozenset(np.dtype(code) for code in "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"])
_DTYPE, _SHAPE = attrgetter("dtype"), attrgetter("shape")


class PolicyRunner:
    """Calls a policy on NumPy observations, and gives NumPy back.

    `function(obs)` is set for a policy that is no more than that. `act` serves a `Policy`: it keeps the `state`,
    and appends to `extras`. `threads()`, if it is set, is a context for a whole rollout.
    """

    def __init__(self, policy: Any, device: Any, num_envs: int, beside_workers: bool) -> None:
        self.policy, self.num_envs = policy, num_envs
        check_policy(policy)
        stateful = isinstance(policy, Policy)
        self.call: Callable[..., Any] = policy.act if stateful else policy
        # A wrapper may pass other attributes on, so only the object whose `act` is called can say what that does.
        bound = getattr(self.call, "__self__", None) if stateful else None
        is_built_in = hasattr(type(bound), "_can_compile_on") and self.call == getattr(bound, "act", None)
        self.actor_policy: Any = bound if is_built_in else None
        self.function: Callable[[Tree], Tree] | None = None if stateful else policy
        owner = policy.function if _is_compiled(policy) else policy
        is_module = "torch" in sys.modules and isinstance(owner, sys.modules["torch"].nn.Module)
        entries = [self.call, policy.forward] if is_module and self.call is owner else [self.call]
        compiled = next(filter(_is_compiled, entries), None)
        self.takes_tensors = is_module or bool(compiled) or (stateful and device is not None)
        self.threads: Callable[[], Any] | None = None
        self._step: Any = None  # all of a call on arrays, for a user's compiled policy
        if self.takes_tensors:
            from briskrl import devices

            call = devices.on_device(self.call, owner, device)
            # Any other takes a torch environment's tensors where they are.
            if is_module or device is not None:
                self.call = call
            if compiled and devices.is_cpu(owner, device):
                weight = next(owner.parameters(), None) if is_module else None  # whose dtype `call` casts to
                self._step = compiled._around(partial(_as_policy, call, stateful), policy, weight)
            if stateful:
                self.function = None
            elif self._step:
                self._unused = None, np.zeros(num_envs, bool), False, None
                self.function = partial(_action_of, self._step, self._unused)
            else:
                self.function = devices.on_arrays(policy, self.call)
            # Torch's other threads would wait for the workers' cores, which makes a step seven times as long.
            if beside_workers and is_module and devices.is_light(owner, num_envs):
                self.threads = partial(devices.threads, 1)
        self.extras: list[Tree] = []
        self.clear_state()

    def clear_state(self) -> None:
        self.state = None if self.function else self.policy.initial_state(self.num_envs)

    def act(self, obs: Tree, first: np.ndarray, deterministic: bool, rng: np.random.Generator) -> Tree:
        if self._step:
            result = self._step.on_arrays(obs, as_numpy(self.state), first, deterministic, rng)
        else:
            result = self.call(obs, self.state, first=first, deterministic=deterministic, rng=rng)
        action, extras, self.state = result
        if self.state is not None and not all(map(_is_own, tree.leaves(self.state))):
            self.state = copy.deepcopy(self.state)
        self.extras.append(snapshot(extras, self.num_envs) if extras else {})
        return action if type(action) is np.ndarray else as_numpy(action)

    def portable(self, obs: Tree, first: np.ndarray, deterministic: bool, rng: np.random.Generator) -> Any:
        """The `compiler.Portable` that such a call would run, if there is one."""
        if self._step and self.function:
            return self._step._portable(obs, *self._unused)
        source = self._step or (None if self.takes_tensors else self.actor_policy)
        return source and source._portable(obs, self.state, first, deterministic, rng)

    def part(self, columns: slice) -> Self:
        """A runner of the same policy for some of the environments, with their share of the state."""
        part = copy.copy(self)
        part.num_envs, part.extras = columns.stop - columns.start, []
        part.state = tree.map(lambda leaf: None if leaf is None else leaf[columns], self.state)
        return part

    def join(self, parts: Sequence[Self]) -> None:
        """Takes over the state and the extras of `parts`, which together cover all environments in order."""
        self.state = tree.map(_concatenate, *(part.state for part in parts))
        self.extras = list(map(partial(tree.map, _concatenate), *(part.extras for part in parts)))


def _is_compiled(function: Any) -> bool:
    compiler = sys.modules.get("briskrl.compiler")
    return isinstance(function, getattr(compiler, "Step", ()))


def _as_policy(
    call: Any, stateful: bool, obs: Tree, state: Tree, first: Any, deterministic: bool, rng: Any
) -> Any:
    if stateful:
        return call(obs, state, first=first, deterministic=deterministic, rng=rng)
    return call(obs), {}, None


def _action_of(step: Any, unused: tuple[Any, ...], obs: Tree) -> Tree:
    return step.on_arrays(obs, *unused)[0]


def _concatenate(*leaves: Any) -> Any:
    if leaves[0] is None or isinstance(leaves[0], list):
        return leaves[0] and [row for rows in leaves for row in rows]
    if isinstance(leaves[0], np.ndarray):
        return np.concatenate(leaves)
    import torch

    return torch.cat(leaves)


def check_policy(policy: Any) -> None:
    if not callable(policy) and not isinstance(policy, Policy):
        raise TypeError(
            f"A policy is None, a function, a torch.nn.Module or a briskrl.Policy, not {policy!r}. "
            "A Policy needs both `initial_state` and `act`."
        )


def _is_own(leaf: Any) -> bool:
    """False for a large observation, which is a read-only view of a block that later steps write over."""
    return not isinstance(leaf, np.ndarray) or leaf.flags.writeable


def as_numpy(data: Tree) -> Tree:
    if type(data) is np.ndarray or "torch" not in sys.modules:
        return data
    from briskrl import devices

    return devices.to_numpy(data)


class RandomActions:
    """Draws a whole rollout's actions at once, each as its space's `sample` would."""

    def __init__(self, spec: Tree, steps: int, num_envs: int) -> None:
        self.spaces: list[tuple[Any, bool]] = []
        for leaf in tree.leaves(spec):
            space = copy.deepcopy(leaf.space)  # the original's generator is the user's
            batched = type(space) in specs.NUMERIC  # a subclass may sample in a way of its own
            self.spaces.append(
                (batch_space(batch_space(space, num_envs), steps) if batched else space, batched)
            )

    def fill(self, arrays: list[np.ndarray], rng: np.random.Generator) -> None:
        for (space, batched), array in zip(self.spaces, arrays, strict=True):
            # This is ten times faster than `sample`, which also rounds the largest integers.
            if batched and (array.dtype.kind == "i" or array.dtype == np.uint64) and space.is_bounded():
                wide = np.uint64 if array.dtype == np.uint64 else np.int64
                array[:] = rng.integers(space.low, space.high, endpoint=True, dtype=wide)
                continue
            space.seed(int(rng.integers(2**62)))
            if batched:
                array[:] = space.sample()
            else:
                for cell in np.ndindex(array.shape[:2]):
                    array[cell] = space.sample()


class RandomAllowedActions:
    """The `Policy` that stands in for None where observations hold an `action_mask`."""

    def __init__(self, action_space: Any) -> None:
        self.action_space = action_space

    def initial_state(self, n: int) -> None:
        return None

    def act(
        self, obs: Tree, state: Tree, *, first: Any, deterministic: bool, rng: np.random.Generator
    ) -> tuple[Tree, dict[str, Tree], Tree]:
        return allowed_actions(self.action_space, as_numpy(obs["action_mask"]), rng), {}, None


def snapshot(extras: Tree, num_envs: int) -> Tree:
    """A copy of one step's extras, as arrays over the environments. A lone value is everyone's."""
    # Not `tree.map`, nor a call for each plain array, which would cost as much as a small network's forward pass.
    if isinstance(extras, (dict, tuple)):
        copies = {}
        for key, x in extras.items() if isinstance(extras, dict) else enumerate(extras):
            plain = type(x) is np.ndarray and x.ndim and len(x) == num_envs and x.dtype in _NUMERIC
            copies[key] = x.copy() if plain else snapshot(x, num_envs)
        return copies if isinstance(extras, dict) else tuple(copies.values())
    array = infos.batch(as_numpy(extras), num_envs)
    check_extra(array, num_envs)
    return array


def check_extra(array: Any, num_envs: int) -> None:
    if len(array) != num_envs:
        raise ValueError(
            f"The policy's extras hold an array of length {len(array)}, but there are {num_envs} environments. Give "
            "each array one row for each environment."
        )


def stack(steps: list[Tree]) -> dict[str, Tree]:
    """The snapshots of a rollout as `[steps, num_envs, ...]` arrays."""
    if not all(map(steps[0].keys().__eq__, map(dict.keys, steps))):
        raise ValueError(
            "The policy's extras changed their keys within a rollout. Return the same keys each step."
        )
    return _stacked(steps)


def _stacked(rows: list[Any]) -> Tree:
    """No Python runs for each row, as it would in `tree.map`, unless the rows differ in dtype or shape."""
    first = rows[0]
    if isinstance(first, dict):
        return {key: _stacked(list(map(itemgetter(key), rows))) for key in first}
    if isinstance(first, tuple):
        return tuple([_stacked(list(members)) for members in zip(*rows, strict=True)])
    alike = len(set(map(_DTYPE, rows))) == 1 == len(set(map(_SHAPE, rows)))
    dtype = infos.common_dtype(rows[:1] if alike else rows)
    return np.array(rows, dtype) if dtype is not None else np.stack([specs.objects(row) for row in rows])
