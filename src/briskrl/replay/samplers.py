"""Which transitions a batch holds."""

from typing import Any

import numba
import numpy as np

from briskrl.replay.archive import Filled
from briskrl.replay.links import NONE, Links
from briskrl.replay.sumtree import SumTree

_PATIENCE = 20_000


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

    def state(self) -> Filled:
        return Filled(self.left, len(self.left))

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

    def state(self) -> Filled:
        return Filled(self.tree.masses, len(self.links))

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
        if misses > _PATIENCE:
            raise ValueError(
                f"{misses:,} draws in a row found no episode with {length} steps stored. Add more first, ask "
                "for a shorter sequence, or pass pad=True to take short episodes too."
            )
        n -= len(kept)
    return np.concatenate(drawn), np.concatenate(windows, axis=1)
