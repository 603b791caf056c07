"""Which transitions a batch holds."""

from typing import Any

import numba
import numpy as np

from briskrl.replay.archive import ColumnToSave
from briskrl.replay.links import NONE, Links

_MAX_MISSES = 20_000
_ROOT = 7  # of a `SumTree`


class Uniform:
    def __init__(self, links: Links, rng: np.random.Generator) -> None:
        self.links, self.rng = links, rng

    def draw(self, n: int) -> np.ndarray:
        return _spread(self.rng.random(n), self.links.oldest, self.links.added)

    def state(self) -> None:
        return None

    def restore(self, state: None) -> None:
        pass


class WithoutReplacement:
    """Goes through what was stored when the epoch began, less what has been overwritten since."""

    def __init__(self, links: Links, rng: np.random.Generator) -> None:
        self.links, self.rng = links, rng
        self.left = np.empty(0, np.int64)

    def draw(self, n: int) -> np.ndarray:
        if n > len(self.links):
            raise ValueError(
                f"Cannot draw {n} transitions without replacement from {len(self.links)}. "
                "Add more first, or ask for a smaller batch."
            )
        ids = self.rest_of_epoch(n)
        if missing := n - len(ids):
            self.shuffle()
            # A batch that spans two epochs must not hold a transition twice.
            fresh = np.flatnonzero(~np.isin(self.left[:n], ids))[:missing]
            ids = np.concatenate([ids, self.left[fresh]])
            self.left = np.delete(self.left, fresh)
        return ids

    def shuffle(self) -> None:
        self.left = self.rng.permutation(len(self.links)) + self.links.oldest

    def rest_of_epoch(self, most: int) -> np.ndarray:
        ids = self.left[:0]
        while (missing := most - len(ids)) and len(self.left):
            more, self.left = self.left[:missing], self.left[missing:]
            ids = np.concatenate([ids, more[more >= self.links.oldest]])
        return ids

    def state(self) -> ColumnToSave:
        return ColumnToSave(self.left, len(self.left))

    def restore(self, state: Any) -> None:
        self.left = np.empty(state.rows, np.int64)
        state.read_into(self.left)


class Prioritized:
    """Draws in proportion to `priority ** alpha` (Schaul et al. 2016)."""

    def __init__(self, links: Links, rng: np.random.Generator) -> None:
        self.links, self.rng = links, rng
        self.tree = SumTree(links.capacity)

    def draw(self, n: int) -> np.ndarray:
        if not self.tree.total:
            raise ValueError(
                "Every transition has priority 0, so none can be drawn. Add a small constant to priorities."
            )
        return _ids(self.tree.find(self.rng.random(n)), self.links.oldest, self.links.capacity)

    def weights(self, ids: np.ndarray, beta: float) -> np.ndarray:
        return _weights(self.tree.masses, ids, beta)

    def admit(self, slots: np.ndarray) -> None:
        self.tree.set_to_largest(slots)  # The rows that these replace do not pass their priority on.

    def update(self, ids: np.ndarray, masses: np.ndarray) -> None:
        self.tree.set(*_live(ids, masses, self.links.oldest, self.links.capacity))

    def state(self) -> ColumnToSave:
        return ColumnToSave(self.tree.masses, len(self.links))

    def restore(self, state: Any) -> None:
        masses = np.empty(len(self.links))
        state.read_into(masses)
        self.tree.set(np.arange(len(masses)), masses)


# These are compiled because, on one batch, each NumPy call costs more than its arithmetic.
@numba.njit(cache=True)
def _spread(shares: np.ndarray, start: int, stop: int) -> np.ndarray:
    return (shares * (stop - start)).astype(np.int64) + start


@numba.njit(cache=True)
def _ids(slots: np.ndarray, oldest: int, capacity: int) -> np.ndarray:
    return (slots - oldest) % capacity + oldest


@numba.njit(cache=True)
def _weights(masses: np.ndarray, ids: np.ndarray, beta: float) -> np.ndarray:
    drawn = masses[ids % len(masses)]
    return (drawn.min() / drawn) ** beta


@numba.njit(cache=True)
def _live(ids: np.ndarray, masses: np.ndarray, oldest: int, capacity: int) -> tuple[np.ndarray, np.ndarray]:
    live = np.flatnonzero(ids >= oldest)
    return ids[live] % capacity, masses[live]


Sampler = Uniform | WithoutReplacement | Prioritized
SAMPLERS: dict[str, type[Sampler]] = {
    "uniform": Uniform,
    "without_replacement": WithoutReplacement,
    "prioritized": Prioritized,
}


def draw_windows(sampler: Sampler, n: int, length: int, pad: bool) -> tuple[np.ndarray, np.ndarray]:
    """`n` drawn ids, and the `[length, n]` ids of a sequence around each.

    The drawn step lies at a random place in its sequence. Were it always first, the steps that open an
    episode, where a memory task shows its cue, would hardly be seen.
    """
    drawn, windows, misses = [], [], 0
    while n:
        ids = sampler.draw(n)
        around = sampler.links.windows(ids, sampler.rng.integers(length, size=n), length)
        kept = np.flatnonzero(pad | (around[-1] != NONE))
        drawn.append(ids[kept])
        windows.append(around.take(kept, 1))
        misses = 0 if len(kept) else misses + n
        if misses > _MAX_MISSES:
            raise ValueError(
                f"{misses:,} samples in a row found no stored episode with {length} steps, which a sequence needs. "
                "Add more rollouts first, ask for a shorter sequence, or pass pad=True to take short episodes too."
            )
        n -= len(kept)
    return np.concatenate(drawn), np.concatenate(windows, axis=1)


class SumTree:
    """A tree of sums and maxima over non-negative masses.

    A node has eight children, a cache line's worth, and is always recomputed from them, so rounding cannot build
    up. The root is node 7, which makes the children of every node start at a multiple of eight.
    """

    def __init__(self, size: int) -> None:
        self._depth = max(1, -(-(size - 1).bit_length() // 3))
        self._first_leaf = _ROOT + (8**self._depth - 1) // 7
        self._sums = _aligned_zeros(self._first_leaf + size + 8)
        self._maxima = _aligned_zeros(self._first_leaf)
        self.masses = self._sums[self._first_leaf : self._first_leaf + size]

    @property
    def total(self) -> float:
        return self._sums[_ROOT]

    @property
    def largest(self) -> float:
        return self._maxima[_ROOT]

    def set(self, slots: np.ndarray, masses: np.ndarray) -> None:
        _set(self._sums, self._maxima, self._depth, slots, masses, False)

    def set_to_largest(self, slots: np.ndarray) -> None:
        """Gives these slots the largest mass that any other has, or 1 if that is 0."""
        _set(self._sums, self._maxima, self._depth, slots, np.zeros(len(slots)), True)

    def find(self, shares: np.ndarray) -> np.ndarray:
        """The slot at each share of the way through the total. It never has a mass of zero."""
        return _find(self._sums, self._first_leaf, self._depth, shares)


def _aligned_zeros(size: int) -> np.ndarray:
    zeros = np.zeros(size + 8)
    return zeros[-zeros.ctypes.data % 64 // 8 :][:size]


@numba.njit(cache=True)
def _set(
    sums: np.ndarray, maxima: np.ndarray, depth: int, slots: np.ndarray, masses: np.ndarray, to_largest: bool
) -> None:
    """With `to_largest`, a second pass gives the slots the largest mass that the first one left."""
    for second in range(1 + to_largest):
        nodes, fresh = slots + len(maxima), maxima[_ROOT] or 1.0
        for j in range(len(nodes)):
            sums[nodes[j]] = fresh if second else masses[j]
        for level in range(depth):
            below, width = (maxima if level else sums), 1 << 3 * (depth - 1 - level)
            if level and width < len(nodes):  # Near the root, it is less work to redo the whole level.
                nodes = nodes[:width]
                for j in range(width):
                    nodes[j] = _children(_ROOT + (width - 1) // 7 + j)
            for j in range(len(nodes)):
                siblings = nodes[j] & ~7
                nodes[j] = (siblings >> 3) + _ROOT - 1
                if j > 0 and nodes[j] == nodes[j - 1]:
                    continue
                total = largest = 0.0
                for k in range(8):
                    child = np.uint64(siblings + k)  # Unsigned, which spares the test for a negative index.
                    total += sums[child]
                    largest = below[child] if below[child] > largest else largest
                sums[nodes[j]], maxima[nodes[j]] = total, largest


@numba.njit(cache=True)
def _children(node: int) -> int:
    return (node - _ROOT + 1) << 3


@numba.njit(cache=True)
def _find(sums: np.ndarray, first_leaf: int, depth: int, shares: np.ndarray) -> np.ndarray:
    nodes = np.full(len(shares), _ROOT, np.int64)
    rest = shares * sums[_ROOT]
    first_child = np.empty(len(shares))
    for _ in range(depth):
        for j in range(len(nodes)):  # A short loop across the batch, so that the cache misses overlap.
            first_child[j] = sums[_children(nodes[j])]
        for j in range(len(nodes)):
            siblings = _children(nodes[j])
            passed, end, before, total = 0, first_child[j], 0.0, sums[nodes[j]]
            for k in range(1, 8):  # With no branch, since none could be predicted.
                # The second test keeps rounding from carrying a draw past the last child with a mass.
                past = (end <= rest[j]) & (end < total)
                passed += past
                before = max(before, end * past)
                end += sums[np.uint64(siblings + k)]
            nodes[j] = siblings + passed
            rest[j] -= before
    return nodes - first_leaf
