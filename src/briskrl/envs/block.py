"""The arrays that environments write their steps into: one allocation, in the shape of a rollout."""

import copy
import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from briskrl import specs, tree
from briskrl.envs.info_codec import SLOT_BYTES
from briskrl.specs import Leaf
from briskrl.tree import Tree

_ALIGNMENT = 64
Writer = Callable[[Any, Tree], None]


@dataclass(frozen=True)
class Plan:
    """All that decides a block's layout, and how environments fill it."""

    obs_spec: Tree
    action_spec: Tree
    steps: int
    num_envs: int
    mode: AutoresetMode = AutoresetMode.SAME_STEP
    info_keys: tuple[Any, ...] | None = None
    for_gymnasium: bool = False  # infos as `SyncVectorEnv` gives them, those of automatic resets included

    def leaf_bytes(self, spec: Tree, rows: int) -> int:
        return rows * self.num_envs * sum(leaf.nbytes for leaf in tree.leaves(spec))

    @property
    def obs_bytes(self) -> int:
        return self.leaf_bytes(self.obs_spec, self.steps + 1)

    @property
    def nbytes(self) -> int:
        """The size of the allocation. Most of `final` and `info_slots` is never touched, and so costs nothing."""
        arrays = 2 * len(tree.leaves(self.obs_spec)) + len(tree.leaves(self.action_spec)) + 8
        cells = (self.steps + 1) * self.num_envs
        leaves = 2 * self.obs_bytes + self.leaf_bytes(self.action_spec, self.steps)
        return leaves + cells * (SLOT_BYTES + 32) + arrays * _ALIGNMENT


class Block:
    """`obs`, `final` and `action` hold an array for each leaf. Those of objects are private to each process."""

    def __init__(self, plan: Plan, buffer: Any = None) -> None:
        self.plan = plan
        self.buffer = np.zeros(plan.nbytes, np.uint8).data if buffer is None else buffer
        self._borrower: Callable[[], Any] = lambda: None
        steps, n = plan.steps, plan.num_envs
        allocate = _Allocator(self.buffer)
        self.obs = allocate.leaves(plan.obs_spec, steps + 1, n)
        # Row k holds the last observation of each environment's k-th end, and `ends` counts them.
        self.final = allocate.leaves(plan.obs_spec, steps, n)
        self.ends = allocate((n,), np.int64)
        self.action = allocate.leaves(plan.action_spec, steps, n)
        self.object_actions = {leaf: array for leaf, array in enumerate(self.action) if array.dtype.hasobject}
        # An environment that `gave_mask` in its info takes a random allowed action wherever `draws` is above 0. The
        # caller cannot choose it, since it sees infos only when the block is full.
        self.gave_mask, self.draws = allocate((n,), np.bool_), allocate((steps, n), np.float64)
        self.reward = allocate((steps, n), np.float64)
        self.flags = allocate((3, steps, n), np.bool_)
        self.terminated, self.truncated, self.filler = self.flags
        # The extra row is for the info of each environment's latest reset.
        self.layouts = allocate((steps + 1, n), np.int64)
        self.info_slots = allocate((steps + 1, n, SLOT_BYTES), np.uint8)

    def began(self, rows: int | slice) -> np.ndarray:
        """Where the observation that follows these rows starts an episode."""
        if self.plan.mode is AutoresetMode.NEXT_STEP:
            return self.filler[rows].copy()
        terminated, truncated = self.terminated[rows], self.truncated[rows]
        return terminated | truncated if 1 in truncated.tobytes() else terminated.copy()  # which is quicker

    def end(self, columns: np.ndarray, obs: Sequence[np.ndarray]) -> None:
        """Stores these columns of a row of observations as the last of their episodes."""
        for final, row in zip(self.final, obs, strict=True):
            final[self.ends[columns], columns] = row[columns]
        self.ends[columns] += 1

    def finals(self, slots: np.ndarray) -> list[np.ndarray]:
        """Copies of final observations. The k-th of environment i has the slot `k * num_envs + i`."""
        return [by_cell(final).take(slots, axis=0) for final in self.final]

    def lend(self) -> list[np.ndarray]:
        """The observations, without a copy. The block is `lent` for as long as any view of them lives."""
        allocate = _Allocator(self.buffer)
        self._borrower = weakref.ref(allocate.memory)
        views = allocate.leaves(self.plan.obs_spec, self.plan.steps + 1, self.plan.num_envs)
        return [
            own.copy() if own.dtype.hasobject else view for own, view in zip(self.obs, views, strict=True)
        ]

    @property
    def lent(self) -> bool:
        return self._borrower() is not None


class _Allocator:
    """Cuts consecutive arrays out of a buffer. NumPy makes `memory` the base of them all, and of their views."""

    def __init__(self, buffer: Any) -> None:
        self.memory = np.frombuffer(buffer, np.uint8)
        self.offset = 0

    def __call__(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        if np.dtype(dtype).hasobject:
            return np.empty(shape, object)
        start, size = self.offset, math.prod(shape) * np.dtype(dtype).itemsize
        self.offset += size + -size % _ALIGNMENT
        return self.memory[start : start + size].view(dtype).reshape(shape)

    def leaves(self, spec: Tree, *batch: int) -> list[np.ndarray]:
        return [self(batch + leaf.shape, leaf.dtype) for leaf in tree.leaves(spec)]


def writer(spec: Tree, targets: Sequence[Any], root: str, batch: tuple[int, ...] = ()) -> Writer:
    """`write(index, value)`, which checks each leaf of `value` and assigns it to `target[index]`."""
    writers = [
        (leaf, _leaf_writer(leaf, target, root, batch))
        for leaf, target in zip(tree.leaves(spec), targets, strict=True)
    ]
    if isinstance(spec, specs.Leaf):
        return writers[0][1]

    def write(index: Any, value: Tree) -> None:
        for leaf, write_leaf in writers:
            write_leaf(index, leaf.pick(value, root))

    return write


def _leaf_writer(leaf: Leaf, target: Any, root: str, batch: tuple[int, ...]) -> Writer:
    if not leaf.numeric and not batch:
        return target.__setitem__
    if not leaf.numeric:
        return lambda index, value: target.__setitem__(index, copy.deepcopy(leaf.conform(value, root, batch)))
    shape, dtype, ndarray = batch + leaf.shape, np.dtype(leaf.dtype.str), np.ndarray

    def write(index: Any, value: Any) -> None:
        if type(value) is not ndarray or value.shape != shape or value.dtype is not dtype:
            value = leaf.conform(value, root, batch)
        target[index] = value

    if len(shape) != 1 or (flat := flat_memory(target)) is None:
        return write
    (width,) = shape

    def write_vector(index: int, value: Any) -> None:
        try:
            flat[index * width : (index + 1) * width] = value
        except (TypeError, ValueError):
            write(index, value)

    return write_vector


def is_discrete(leaf: Leaf) -> bool:
    return isinstance(leaf.space, gym.spaces.Discrete)


def action_reader(spec: Tree, arrays: list[np.ndarray]) -> Callable[[int], Tree]:
    """`read(cell)`. The action is a copy: an environment may keep it, or change it."""

    def reader(leaf: Leaf, array: np.ndarray) -> Callable[[int], Any]:
        if is_discrete(leaf):
            return lambda cell: array[cell]
        if not leaf.numeric:
            return lambda cell: copy.deepcopy(array[cell])
        if leaf.shape:
            return lambda cell: array[cell].copy()
        return lambda cell: np.array(array[cell])

    readers = [reader(leaf, by_cell(array)) for leaf, array in zip(tree.leaves(spec), arrays, strict=True)]
    if isinstance(spec, Leaf):
        return readers[0]
    build = tree.builder(spec)
    return lambda cell: build([read(cell) for read in readers])


def batch_action_reader(spec: Tree, arrays: list[np.ndarray]) -> Callable[[int], Tree]:
    """`read(t)`: a copy of that row's actions, as a vector environment takes them."""
    if isinstance(spec, Leaf) and spec.numeric:
        return lambda t: arrays[0][t].copy()
    return lambda t: tree.unflatten(
        spec, [tuple(copy.deepcopy(a[t])) if a.dtype.hasobject else a[t].copy() for a in arrays]
    )


def by_cell(array: np.ndarray) -> np.ndarray:
    """`[rows, num_envs, ...]` as `[cells, ...]`."""
    if len(array) == 1:  # a quarter of the cost of a reshape
        return array[0]
    return array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])


def flat_memory(rows: np.ndarray) -> memoryview | None:
    """For rows that are vectors. A slice of it checks a value's dtype and shape faster than an array copies."""
    fits = rows.ndim == 2 and rows.size and rows.flags.c_contiguous and rows.dtype.char in "?bBhHiIlLqQfd"
    return rows.reshape(-1).data if fits and rows.dtype.isnative else None
