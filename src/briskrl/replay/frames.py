"""One leaf of the observations, as a pool of frames that transitions point to.

An observation is `depth` frames: one, unless it is a stack. Neighbours in an episode share frames, and a
frame is free again when nothing points to it. The first `capacity` frames are in `main`. An episode needs a
frame more than it has steps, and those go to `spare`, which can grow without moving the rest.
"""

from typing import Any, NamedTuple

import numba
import numpy as np

from briskrl.replay.archive import Filled
from briskrl.replay.links import NONE, Placement
from briskrl.replay.storage import Storage, chunks, row_bytes

_NO_BYTES = np.empty((0, 1, 0), np.uint8)


class Pending(NamedTuple):
    pointers: np.ndarray  # [transitions, 2, depth], where `~j` stands for `frames[j]`
    frames: np.ndarray
    homes: np.ndarray  # Where each of `frames` goes, once `write` has decided.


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
        self.counts = np.zeros(2, np.int64)  # The stack's height, and how many homes have ever been used.

    @staticmethod
    def bytes_per_step(like: np.ndarray, depth: int) -> int:
        return row_bytes(like) // depth + 16 * depth + 4

    def prepare(self, place: Placement, rows: np.ndarray, finals: np.ndarray) -> Pending:
        """Finds the frames that are new and makes room for them."""
        stacks = rows.reshape(rows.shape[0] * rows.shape[1], *self.shape)
        if len(finals):
            stacks = np.concatenate([stacks, finals])
        raw = _NO_BYTES
        if self.depth > 1:
            raw = np.ascontiguousarray(stacks).view(np.uint8).reshape(len(stacks), self.depth, -1)
            stacks = stacks.reshape(-1, *self.frame)
        pointers, new, homes = _share(
            raw, place.source, place.successor, place.previous, place.first_id, self.pointers
        )
        num_free, top = self.counts.tolist()
        self._reserve(top + len(new) - num_free)
        return Pending(pointers, stacks.take(new, 0), homes)

    def write(self, place: Placement, pending: Pending, filled: int) -> None:
        homes, pool = pending.homes, (self.uses, self.free, self.counts)
        if _assign(self.pointers, place.slot, filled, pending.pointers, homes, *pool) >= len(self.main):
            over = homes >= len(self.main)
            self.main[homes[~over]] = pending.frames[~over]
            self.spare[homes[over] - len(self.main)] = pending.frames[over]
        else:
            self.main[homes] = pending.frames

    def read(self, first: np.ndarray, last: np.ndarray, batch: tuple[int, ...]) -> np.ndarray:
        """`[2, *batch, ...]`: the observations of the slots `first`, and the next observations of `last`."""
        homes, spills, spare_homes = _locate(self.pointers, first, last)
        frames = self.main.take(homes, 0)
        if len(spills):
            frames[spills] = self.spare.take(spare_homes, 0)
        return frames.reshape((2, *batch, *self.shape))

    def columns(self, filled: int) -> dict[str, Filled]:
        top = int(self.counts[1])
        in_main = min(top, len(self.main))
        return {
            "pointers": Filled(self.pointers, filled),
            "main": Filled(self.main, in_main),
            "spare": Filled(self.spare, top - in_main),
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
        self.storage.check_room("Keeping the observations that no two steps share", rows * row_bytes(old))
        spare = self.storage.column((rows, *self.frame), old.dtype)
        for slots in chunks(old, len(old)):
            spare[slots] = old.take(slots, 0)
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
    source: np.ndarray,
    successor: np.ndarray,
    previous: np.ndarray,
    first_id: int,
    stored: np.ndarray,
) -> tuple[np.ndarray, ...]:
    """Frames of a stack are shared only if their bytes are equal, so data that is no stack stays exact."""
    depth = stored.shape[2]
    pointers = np.empty((len(source), 2, depth), np.int64)
    new = np.empty(pointers.size, np.int64)
    found = 0
    for j in range(len(source)):
        now, after = source[j], successor[j]
        for k in range(depth):
            if previous[j] >= first_id:
                pointers[j, 0, k] = pointers[previous[j] - first_id, 1, k]
            elif previous[j] != NONE:
                pointers[j, 0, k] = stored[previous[j] % len(stored), 1, k]
            elif k > 0 and _same(raw[now, k], raw[now, k - 1]):
                pointers[j, 0, k] = pointers[j, 0, k - 1]
            else:
                pointers[j, 0, k], new[found] = ~found, now * depth + k
                found += 1
        for k in range(depth):
            if k < depth - 1 and _same(raw[after, k], raw[now, k + 1]):
                pointers[j, 1, k] = pointers[j, 0, k + 1]
            else:
                pointers[j, 1, k], new[found] = ~found, after * depth + k
                found += 1
    return pointers, new[:found], np.full(found, NONE)


@numba.njit(cache=True)
def _assign(
    stored: np.ndarray,
    slots: np.ndarray,
    filled: int,
    pointers: np.ndarray,
    homes: np.ndarray,
    uses: np.ndarray,
    free: np.ndarray,
    counts: np.ndarray,
) -> int:
    """Frees the frames of the overwritten rows and fills in `homes`, once. Returns the highest home."""
    if homes[0] != NONE:
        return homes.max()
    num_free, top = counts
    for slot in slots:
        if slot < filled:
            for old in stored[slot].flat:
                uses[old] -= 1
                if uses[old] == 0:
                    free[num_free] = old
                    num_free += 1
    for j in range(len(homes)):
        if num_free:
            num_free -= 1
            homes[j] = free[num_free]
        else:
            homes[j] = top
            top += 1
    counts[0], counts[1] = num_free, top
    for row, side, part in np.ndindex(pointers.shape):
        pointer = pointers[row, side, part]
        home = pointer if pointer >= 0 else homes[~pointer]
        stored[slots[row], side, part] = home
        uses[home] += 1
    return homes.max()


@numba.njit(cache=True)
def _locate(stored: np.ndarray, first: np.ndarray, last: np.ndarray) -> tuple[np.ndarray, ...]:
    """The frames' homes in `main`; then which of them are in `spare` instead, and where."""
    depth = stored.shape[2]
    homes = np.empty(2 * len(first) * depth, np.int64)
    # The batch is the inner loop, so that its cache misses overlap.
    for side, slots in enumerate((first, last)):
        for k in range(depth):
            for j in range(len(slots)):
                homes[(side * len(slots) + j) * depth + k] = stored[slots[j], side, k]
    spills = np.flatnonzero(homes >= len(stored))
    spare_homes = homes[spills] - len(stored)
    for spill in spills:
        homes[spill] = 0
    return homes, spills, spare_homes
