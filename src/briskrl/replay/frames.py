"""One leaf of the observations, as frames that transitions point to.

An observation is `depth` frames: one, unless it is a stack. Neighbours in an episode share frames, and a
frame is free again when nothing points to it. The first `capacity` frames are in `main`. An episode needs a
frame more than it has steps, and those go to `spare`, which can grow without moving the rest.
"""

from typing import Any, TypeAlias

import numba
import numpy as np

from briskrl.replay.archive import ColumnToSave
from briskrl.replay.links import NONE, PREVIOUS, SLOT, SOURCE, SUCCESSOR, Placement
from briskrl.replay.storage import Storage, copy_rows, row_bytes

_NO_BYTES = np.empty((0, 1, 0), np.uint8)

# The rows of `indices`, each with room for `2 * depth` entries a transition.
_POINTERS = 0  # Those of each transition, where `~j` stands for the j-th new frame.
_NEW = 1  # Where each new frame is in the rollout.
_ADDRESSES = 2  # Where each goes, once `write` has decided.

Pending: TypeAlias = tuple[np.ndarray, np.ndarray]  # `indices`, and the new frames.


class Frames:
    def __init__(self, storage: Storage, capacity: int, like: np.ndarray, depth: int) -> None:
        self.storage, self.depth, self.shape = storage, depth, like.shape[1:]
        self.frame = self.shape[1:] if depth > 1 else self.shape
        self.main = storage.column((capacity, *self.frame), like.dtype)
        self.spare = storage.column((0, *self.frame), like.dtype)
        pointer = np.dtype(np.int32 if capacity * 2 * depth < 2**31 else np.int64)
        self.pointers = storage.array((capacity, 2, depth), pointer)  # obs, then next_obs
        self.uses = np.zeros(capacity, np.int32)
        self.free = np.zeros(capacity, np.int64)  # A stack.
        self.counts = np.zeros(2, np.int64)  # The stack's height, and how many addresses have ever been used.

    @staticmethod
    def bytes_per_step(like: np.ndarray, depth: int) -> int:
        return row_bytes(like) // depth + 16 * depth + 4

    def prepare(self, place: Placement, rows: np.ndarray, finals: np.ndarray) -> Pending:
        """Finds the frames that are new and makes room for them."""
        shape = rows.shape
        stacks = rows.reshape((shape[0] * shape[1], *self.shape))
        if place.ends:
            stacks = np.concatenate([stacks, finals])
        raw = _NO_BYTES
        if self.depth > 1:
            raw = np.ascontiguousarray(stacks).view(np.uint8).reshape(len(stacks), self.depth, -1)
            stacks = stacks.reshape(-1, *self.frame)
        indices = np.empty((3, 2 * self.depth * len(place.table)), np.int64)
        found, needed = _share(raw, place.table, place.first_id, self.pointers, self.counts, indices)
        if needed > len(self.uses):
            self._reserve(needed)
        return indices, stacks.take(indices[_NEW, :found], 0)

    def write(self, place: Placement, pending: Pending, filled: int) -> None:
        indices, frames = pending
        found = len(frames)
        spills = _assign(
            self.pointers, place.table, filled, indices, found, self.uses, self.free, self.counts
        )
        addresses = indices[_ADDRESSES, :found]
        if spills:
            over = addresses >= len(self.main)
            self.main[addresses[~over]] = frames[~over]
            self.spare[addresses[over] - len(self.main)] = frames[over]
        else:
            self.main[addresses] = frames

    def read(self, first: np.ndarray, last: np.ndarray, batch: tuple[int, ...]) -> np.ndarray:
        """`[2, *batch, ...]`: the observations of the slots `first`, and the next observations of `last`."""
        addresses = np.empty(2 * len(first) * self.depth, np.int64)
        in_spare = np.empty((2, len(addresses)), np.int64)
        spills = _locate(self.pointers, first, last, addresses, in_spare)
        frames = self.main.take(addresses, 0)
        if spills:
            frames[in_spare[0, :spills]] = self.spare.take(in_spare[1, :spills], 0)
        return frames.reshape((2, *batch, *self.shape))

    def columns(self, filled: int) -> dict[str, ColumnToSave]:
        top = int(self.counts[1])
        in_main = min(top, len(self.main))
        return {
            "pointers": ColumnToSave(self.pointers, filled),
            "main": ColumnToSave(self.main, in_main),
            "spare": ColumnToSave(self.spare, top - in_main),
        }

    def restore(self, saved: dict[str, Any], filled: int) -> None:
        top = self.counts[1] = saved["main"].rows + saved["spare"].rows
        self._reserve(top)
        for name, part in self.columns(filled).items():
            saved[name].read_into(part.column)
        self.uses[:top] = np.bincount(self.pointers[:filled].ravel(), minlength=top)
        unused = np.flatnonzero(self.uses[:top] == 0)
        self.counts[0] = len(unused)
        self.free[: len(unused)] = unused

    def _reserve(self, frames: int) -> None:
        if frames <= len(self.uses):
            return
        old = self.spare
        rows = max(frames - len(self.main), 2 * len(old), len(self.main) // 256)
        self.storage.check_room(
            "Storing the observations that repeat no earlier frame", rows * row_bytes(old)
        )
        spare = self.storage.column((rows, *self.frame), old.dtype)
        copy_rows(old, spare, len(old))
        more = (0, rows - len(old))
        self.spare, self.uses, self.free = spare, np.pad(self.uses, more), np.pad(self.free, more)


@numba.njit(cache=True)
def _same(a: np.ndarray, b: np.ndarray) -> bool:
    difference = np.uint8(0)
    for i in range(len(a)):
        difference = np.uint8(difference | (a[i] ^ b[i]))
    return difference == 0


@numba.njit(cache=True)
def _share(
    raw: np.ndarray,
    table: np.ndarray,
    first_id: int,
    stored: np.ndarray,
    counts: np.ndarray,
    indices: np.ndarray,
) -> tuple[int, int]:
    """Fills in `indices`. Returns the number of new frames, and of addresses that are then needed at most.

    Frames of a stack are shared only if their bytes are equal, so data that is no stack stays exact.
    """
    depth = stored.shape[2]
    pointers, new = indices[_POINTERS], indices[_NEW]
    found = 0
    for j in range(len(table)):
        now, after, previous = table[j, SOURCE], table[j, SUCCESSOR], table[j, PREVIOUS]
        at = 2 * j * depth
        for k in range(depth):
            if previous >= first_id:
                pointers[at + k] = pointers[(2 * (previous - first_id) + 1) * depth + k]
            elif previous != NONE:
                pointers[at + k] = stored[previous % len(stored), 1, k]
            elif k > 0 and _same(raw[now, k], raw[now, k - 1]):
                pointers[at + k] = pointers[at + k - 1]
            else:
                pointers[at + k], new[found] = ~found, now * depth + k
                found += 1
        for k in range(depth):
            if k < depth - 1 and _same(raw[after, k], raw[now, k + 1]):
                pointers[at + depth + k] = pointers[at + k + 1]
            else:
                pointers[at + depth + k], new[found] = ~found, after * depth + k
                found += 1
    indices[_ADDRESSES, 0] = NONE
    return found, counts[1] + found - counts[0]


@numba.njit(cache=True)
def _assign(
    stored: np.ndarray,
    table: np.ndarray,
    filled: int,
    indices: np.ndarray,
    found: int,
    uses: np.ndarray,
    free: np.ndarray,
    counts: np.ndarray,
) -> bool:
    """Frees the frames of overwritten rows and fills in the addresses, once. Returns whether any is spare."""
    depth, addresses = stored.shape[2], indices[_ADDRESSES]
    if addresses[0] == NONE:
        num_free, top = counts[0], counts[1]
        for j in range(len(table)):
            if table[j, SLOT] >= filled:
                continue
            for old in stored[table[j, SLOT]].flat:
                uses[old] -= 1
                if uses[old] == 0:
                    free[num_free] = old
                    num_free += 1
        for j in range(found):
            if num_free:
                num_free -= 1
                addresses[j] = free[num_free]
            else:
                addresses[j] = top
                top += 1
        counts[0], counts[1] = num_free, top
        for j in range(len(table)):
            for side in range(2):
                for k in range(depth):
                    pointer = indices[_POINTERS, (2 * j + side) * depth + k]
                    address = pointer if pointer >= 0 else addresses[~pointer]
                    stored[table[j, SLOT], side, k] = address
                    uses[address] += 1
    highest = 0
    for j in range(found):
        highest = max(highest, addresses[j])
    return highest >= len(stored)


@numba.njit(cache=True)
def _locate(
    stored: np.ndarray, first: np.ndarray, last: np.ndarray, addresses: np.ndarray, in_spare: np.ndarray
) -> int:
    """Fills in the frames' addresses in `main`. Counts those in `spare` instead, and notes which, and where."""
    depth, n = stored.shape[2], len(first)
    # The batch is the inner loop, so that its cache misses overlap.
    for k in range(depth):
        for j in range(n):
            addresses[j * depth + k] = stored[first[j], 0, k]
            addresses[(n + j) * depth + k] = stored[last[j], 1, k]
    spills = 0
    for j in range(len(addresses)):
        if addresses[j] >= len(stored):
            in_spare[0, spills], in_spare[1, spills] = j, addresses[j] - len(stored)
            addresses[j] = 0
            spills += 1
    return spills
