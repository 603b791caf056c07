"""The ring of transitions, each linked to its neighbours in its episode.

Transition number `id` lives in slot `id % capacity` until it is overwritten. Links are ids, not slots, so one
that is below the oldest id is known to be dead.
"""

from dataclasses import dataclass
from typing import Any

import numba
import numpy as np

from briskrl.collect.rollout import Rollout

NONE = -1
_NO_PADDING = np.zeros(0, np.int64)
ROW = np.dtype(
    [("reward", "<f8"), ("previous", "<i8"), ("next", "<i8"), ("terminated", "?"), ("truncated", "?")],
    align=True,
)


# The columns of `Placement.table`.
SLOT = 0
SOURCE = 1  # The transition's place in the rollout, with steps and columns flattened.
SUCCESSOR = 2  # Its next observation's place in `obs_rows` followed by `final_obs`.
PREVIOUS = 3


@dataclass(slots=True)
class Placement:
    """Where the transitions of a rollout will go."""

    table: np.ndarray  # A row for each transition that is kept.
    slots: np.ndarray | slice  # That column of the table, or a slice if every step is kept, in one piece.
    sources: np.ndarray | None  # Likewise, or `None`.
    first_id: int
    ends: int
    streams: list[int]
    tails: np.ndarray  # [streams, 2]: the step that continues each, and its last id.


class Links:
    def __init__(self, rows: np.ndarray) -> None:
        self.rows = rows
        self.capacity = len(rows)
        self.oldest = self.added = 0
        self._tails: dict[int, tuple[int, int]] = {}  # By stream.
        # The last rollout's streams and tails. They reach `_tails` only when other streams come.
        self._latest: tuple[list[int], np.ndarray] = [], np.empty((0, 2), np.int64)
        self._sweep_at = 0

    def __len__(self) -> int:
        return self.added - self.oldest

    def place(self, rollout: Rollout) -> Placement:
        """Changes nothing, so that the rollout can still be refused."""
        streams, valid = rollout.stream_id.tolist(), rollout.valid
        tails = self._latest[1].copy() if streams == self._latest[0] else self._look_up(streams)
        table = np.empty((valid.size, 4), np.int64)
        flags = valid, rollout.terminated, rollout.truncated
        padding = (
            _NO_PADDING if rollout.padding is None else np.broadcast_to(rollout.padding, len(streams)).copy()
        )
        kept, first_id, ends = _place(
            *flags, rollout.start_step, padding, tails, self.added, self.capacity, table
        )
        slot = first_id % self.capacity
        if kept == len(table) and slot + kept <= self.capacity:
            return Placement(table, slice(slot, slot + kept), None, first_id, ends, streams, tails)
        table = table[:kept]
        return Placement(table, table[:, SLOT], table[:, SOURCE], first_id, ends, streams, tails)

    def write(self, place: Placement, rollout: Rollout) -> None:
        reward = rollout.reward.astype(np.float64, copy=False)
        _write(self.rows, place.table, place.first_id, reward, rollout.terminated, rollout.truncated)
        self.added = added = place.first_id + len(place.table)
        self.oldest = added - self.capacity if added > self.capacity else 0
        self._latest = place.streams, place.tails

    def follow(self, ids: np.ndarray, n_step: int, gamma: float) -> tuple[np.ndarray, ...]:
        """Up to `n_step` steps from each id: the first and last slots, reward, discount and termination."""
        n = len(ids)
        found = np.empty(n, np.int64), np.empty(n, np.int64), np.empty(n), np.empty(n), np.empty(n, bool)
        _follow(self.rows, ids, n_step, gamma, *found)
        return found

    def windows(self, ids: np.ndarray, lead: np.ndarray, length: int) -> np.ndarray:
        """`[length, len(ids)]` consecutive ids, from `lead` steps before each of `ids` where that fits.

        A window slides to stay inside what is stored of its episode, and ends in `NONE`s if that is short.
        """
        return _windows(self.rows, ids, lead, length, self.oldest)

    def runs(self) -> list[np.ndarray]:
        """The ids of each unbroken part of an episode, in the order that they began."""
        ids = np.arange(self.oldest, self.added)
        starts = _starts(self.rows, self.oldest, self.added)
        order = np.argsort(starts, kind="stable")
        return np.split(ids[order], np.flatnonzero(np.diff(starts[order])) + 1)

    def state(self) -> dict[str, Any]:
        return {"added": self.added, "streams": self._open_streams()}

    def restore(self, state: dict[str, Any]) -> None:
        self.added, self._tails = state["added"], state["streams"]
        self.oldest = max(0, self.added - self.capacity)

    def _look_up(self, streams: list[int]) -> np.ndarray:
        self._file_latest()
        if len(self._tails) > self._sweep_at:
            self._tails = self._open_streams()
            self._sweep_at = 2 * len(self._tails) + 64
        return np.array([self._tails.get(stream, (0, NONE)) for stream in streams], np.int64).reshape(-1, 2)

    def _file_latest(self) -> None:
        streams, tails = self._latest
        self._tails.update(zip(streams, tails.tolist(), strict=True))

    def _open_streams(self) -> dict[int, tuple[int, int]]:
        self._file_latest()
        return {stream: tail for stream, tail in self._tails.items() if tail[1] >= self.oldest}


# The loops of `add` and `sample` fill arrays that they are given. Returning new ones is slower to call, and
# much slower to compile.
@numba.njit(cache=True)
def _place(
    valid: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
    start_step: np.ndarray,
    padding: np.ndarray,
    tails: np.ndarray,
    added: int,
    size: int,
    table: np.ndarray,
) -> tuple[int, int, int]:
    """Fills `table` and moves `tails` past the rollout. Returns the rows filled, the first id and the ends."""
    steps, width = valid.shape
    total = added
    for i in range(width):
        if tails[i, 0] != start_step[i]:
            tails[i, 0], tails[i, 1] = start_step[i], NONE
        for t in range(steps):
            total += valid[t, i]
    oldest = max(0, total - size)
    first_id = max(added, oldest)
    ends = 0
    for t in range(steps):
        for i in range(width):
            done = terminated[t, i] or truncated[t, i]
            if valid[t, i] and added >= first_id:
                row = added - first_id
                table[row, SLOT] = added % size
                table[row, SOURCE] = t * width + i
                table[row, SUCCESSOR] = (steps + 1) * width + ends if done else (t + 1) * width + i
                table[row, PREVIOUS] = tails[i, 1] if tails[i, 1] >= oldest else NONE
            tails[i, 0] += valid[t, i]
            if valid[t, i] or not len(padding) or t >= padding[i]:
                tails[i, 1] = added if valid[t, i] and not done else NONE
            added += valid[t, i]
            ends += done
    return total - first_id, first_id, ends


@numba.njit(cache=True)
def _write(
    rows: np.ndarray,
    table: np.ndarray,
    first_id: int,
    reward: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
) -> None:
    for j in range(len(table)):
        t, i = divmod(table[j, SOURCE], reward.shape[1])
        row, previous = rows[table[j, SLOT]], table[j, PREVIOUS]
        row["reward"], row["terminated"], row["truncated"] = reward[t, i], terminated[t, i], truncated[t, i]
        row["previous"], row["next"] = previous, NONE
        if previous != NONE:
            rows[previous % len(rows)]["next"] = first_id + j


@numba.njit(cache=True)
def _follow(
    rows: np.ndarray,
    ids: np.ndarray,
    n_step: int,
    gamma: float,
    first: np.ndarray,
    last: np.ndarray,
    reward: np.ndarray,
    discount: np.ndarray,
    terminated: np.ndarray,
) -> None:
    for j in range(len(ids)):
        first[j] = last[j] = ids[j] % len(rows)
        discount[j] = gamma
    for j in range(len(ids)):
        reward[j] = rows[first[j]]["reward"]
    # Step by step across the batch, so that the cache misses overlap.
    for _ in range(n_step - 1):
        for j in range(len(ids)):
            if rows[last[j]]["next"] != NONE:
                last[j] = rows[last[j]]["next"] % len(rows)
                reward[j] += discount[j] * rows[last[j]]["reward"]
                discount[j] *= gamma
    for j in range(len(ids)):
        terminated[j] = rows[last[j]]["terminated"]
        if terminated[j]:
            discount[j] = 0


@numba.njit(cache=True)
def _windows(rows: np.ndarray, ids: np.ndarray, lead: np.ndarray, length: int, oldest: int) -> np.ndarray:
    windows = np.full((length, len(ids)), NONE, np.int64)
    for j in range(len(ids)):
        start = end = ids[j]
        ahead = 0
        while ahead < length - 1 - lead[j] and rows[end % len(rows)]["next"] != NONE:
            end = rows[end % len(rows)]["next"]
            ahead += 1
        for _ in range(length - 1 - ahead):
            if rows[start % len(rows)]["previous"] >= oldest:
                start = rows[start % len(rows)]["previous"]
        for t in range(length):
            if start != NONE:
                windows[t, j] = start
                start = rows[start % len(rows)]["next"]
    return windows


@numba.njit(cache=True, boundscheck=True)
def _starts(rows: np.ndarray, oldest: int, added: int) -> np.ndarray:
    starts = np.arange(oldest, added)
    for j in range(len(starts)):
        previous = rows[(oldest + j) % len(rows)]["previous"]
        if previous >= oldest:
            starts[j] = starts[previous - oldest]
    return starts
