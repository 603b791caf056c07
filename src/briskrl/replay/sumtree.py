"""A tree of sums and maxima over non-negative masses.

A node has eight children, a cache line's worth, and is always recomputed from them, so rounding cannot build
up. The root is node 7, which starts every family at a multiple of eight.
"""

import numba
import numpy as np

_ROOT = 7


class SumTree:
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
                family = nodes[j] & ~7
                nodes[j] = (family >> 3) + _ROOT - 1
                if j > 0 and nodes[j] == nodes[j - 1]:
                    continue
                total = largest = 0.0
                for k in range(8):
                    child = np.uint64(family + k)  # Unsigned, which spares the test for a negative index.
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
    eldest = np.empty(len(shares))
    for _ in range(depth):
        for j in range(len(nodes)):  # A short loop across the batch, so that the cache misses overlap.
            eldest[j] = sums[_children(nodes[j])]
        for j in range(len(nodes)):
            family = _children(nodes[j])
            passed, end, before, total = 0, eldest[j], 0.0, sums[nodes[j]]
            for k in range(1, 8):  # With no branch, since none could be predicted.
                # The second test keeps rounding from carrying a draw past the last child with a mass.
                past = (end <= rest[j]) & (end < total)
                passed += past
                before = max(before, end * past)
                end += sums[np.uint64(family + k)]
            nodes[j] = family + passed
            rest[j] -= before
    return nodes - first_leaf
