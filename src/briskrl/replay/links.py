"""The ring of transitions, each linked to its neighbours in its episode.

Transition number `id` lives in slot `id % capacity` until it is overwritten. Links are ids, not slots, so one
that is below the oldest id is known to be dead.
"""

from typing import Any, NamedTuple

import numba
import numpy as np

from briskrl.collect.rollout import Rollout

NONE = -1
ROW = np.dtype(
    [("reward", "<f8"), ("previous", "<i8"), ("next", "<i8"), ("terminated", "?"), ("truncated", "?")],
    align=True,
)


class Placement(NamedTuple):
    """Where the transitions of a rollout will go. The arrays have one entry for each that is kept."""

    slot: np.ndarray
    source: np.ndarray  # Its place in the rollout, with steps and columns flattened.
    successor: np.ndarray  # Its next observation's place in `obs_rows` followed by `final_obs`.
    previous: np.ndarray
    first_id: int
    ends: int
    streams: dict[int, tuple[int, int]]


class Links:
    def __init__(self, rows: np.ndarray) -> None:
        self.rows = rows
        self.capacity = len(rows)
        self.oldest = self.added = 0
        self.streams: dict[int, tuple[int, int]] = {}  # The step that continues each, and its last id.
        self._sweep_at = 0

    def __len__(self) -> int:
        return self.added - self.oldest

    def place(self, rollout: Rollout) -> Placement:
        """Changes nothing, so that the rollout can still be refused."""
        ids, starts = rollout.stream_id.tolist(), rollout.start_step.tolist()
        tails = []
        for stream, start in zip(ids, starts, strict=True):
            step, last = self.streams.get(stream, (start, NONE))
            tails.append((start, last if step == start else NONE))
        after = np.array(tails, np.int64)
        flags = rollout.valid, rollout.terminated, rollout.truncated
        table, first_id, ends = _place(*flags, after, self.added, self.capacity)
        streams = dict(zip(ids, after.tolist(), strict=True))
        return Placement(table[0], table[1], table[2], table[3], first_id, ends, streams)

    def write(self, place: Placement, rollout: Rollout) -> None:
        outcome = rollout.reward.astype(np.float64, copy=False), rollout.terminated, rollout.truncated
        _write(self.rows, place.source, place.previous, place.first_id, *outcome)
        self.added = place.first_id + len(place.slot)
        self.oldest = max(0, self.added - self.capacity)
        self.streams.update(place.streams)
        if len(self.streams) > self._sweep_at:
            self.streams = self._open_streams()
            self._sweep_at = 2 * len(self.streams) + 64

    def follow(self, ids: np.ndarray, n_step: int, gamma: float) -> tuple[np.ndarray, ...]:
        """Up to `n_step` steps from each id: the first and last slots, reward, discount and termination."""
        return _follow(self.rows, ids, n_step, gamma)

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
        self.added, self.streams = state["added"], state["streams"]
        self.oldest = max(0, self.added - self.capacity)

    def _open_streams(self) -> dict[int, tuple[int, int]]:
        return {stream: tail for stream, tail in self.streams.items() if tail[1] >= self.oldest}


@numba.njit(cache=True)
def _place(
    valid: np.ndarray, terminated: np.ndarray, truncated: np.ndarray, tails: np.ndarray, added: int, size: int
) -> tuple[np.ndarray, int, int]:
    """Also moves `tails`, each column's next step and last id, past the rollout."""
    steps, width = valid.shape
    total = added + valid.sum()
    oldest = max(0, total - size)
    first_id = max(added, oldest)
    table = np.empty((4, total - first_id), np.int64)
    ends = 0
    for t in range(steps):
        for i in range(width):
            done = terminated[t, i] or truncated[t, i]
            if valid[t, i] and added >= first_id:
                row = added - first_id
                table[0, row] = added % size
                table[1, row] = t * width + i
                table[2, row] = (steps + 1) * width + ends if done else (t + 1) * width + i
                table[3, row] = tails[i, 1] if tails[i, 1] >= oldest else NONE
            tails[i, 0] += valid[t, i]
            tails[i, 1] = added if valid[t, i] and not done else NONE
            added += valid[t, i]
            ends += done
    return table, first_id, ends


@numba.njit(cache=True)
def _write(
    rows: np.ndarray,
    source: np.ndarray,
    previous: np.ndarray,
    first_id: int,
    reward: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
) -> None:
    for j in range(len(source)):
        t, i = divmod(source[j], reward.shape[1])
        row = rows[(first_id + j) % len(rows)]
        row["reward"], row["terminated"], row["truncated"] = reward[t, i], terminated[t, i], truncated[t, i]
        row["previous"], row["next"] = previous[j], NONE
        if previous[j] != NONE:
            rows[previous[j] % len(rows)]["next"] = first_id + j


@numba.njit(cache=True)
def _follow(rows: np.ndarray, ids: np.ndarray, n_step: int, gamma: float) -> tuple[np.ndarray, ...]:
    first = ids % len(rows)
    last = first.copy()
    reward, discount = np.empty(len(ids)), np.full(len(ids), gamma)
    terminated = np.empty(len(ids), np.bool_)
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
    return first, last, reward, discount, terminated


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
