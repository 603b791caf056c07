"""Hindsight replay (Andrychowicz et al. 2017): a transition, as if its goal had been one that was achieved later."""

import warnings
from contextlib import suppress
from typing import Any

import numba
import numpy as np

from briskrl import tree
from briskrl.envs import infos
from briskrl.replay.links import NONE, Links
from briskrl.replay.transitions import Transitions
from briskrl.tree import Tree

ACHIEVED, DESIRED = ("achieved_goal",), ("desired_goal",)  # their paths in an observation
_TRIALS, _TRIAL_ROWS = 4, 64  # of a function's first batches, which are compared with calls for single steps
_CHECKED_ROWS = 256  # Stored rewards are compared with `compute_reward` once this many are new.
_STEP, _END = 0, 1  # the columns of `Hindsight._places`


class GoalFunction:
    """An environment's `compute_reward` or `compute_terminated`, for a batch of steps.

    Some take a batch. Others raise, or silently reduce it to one answer, and are called for each step.
    """

    def __init__(self, function: Any, dtype: Any) -> None:
        self.function, self.dtype = function, dtype
        self.takes_batches, self.trials = True, _TRIALS

    def __call__(self, achieved: np.ndarray, desired: np.ndarray, info: dict[str, Tree]) -> np.ndarray:
        if self.takes_batches:
            with suppress(Exception):  # If the fault is not in the batch, the single steps raise it again.
                values = np.array(self.function(achieved, desired, info), self.dtype).reshape(len(desired))
                if not self.trials or self._agrees(values[:_TRIAL_ROWS], achieved, desired, info):
                    return values
        values = self._step_by_step(len(desired), achieved, desired, info)
        self.takes_batches = False
        return values

    def _agrees(self, values: np.ndarray, *arguments: Any) -> bool:
        self.trials -= len(values) > 1  # A batch of one cannot show a sum over the wrong axis.
        with suppress(Exception):  # It may take nothing but batches.
            return bool(_close(values, self._step_by_step(len(values), *arguments)).all())
        return True

    def _step_by_step(self, n: int, achieved: Any, desired: Any, info: dict[str, Tree]) -> np.ndarray:
        try:
            values = np.array(
                list(map(self.function, achieved, desired, infos.unbatch(info, range(n)))), object
            )
        except KeyError as error:
            raise ValueError(
                f"{self.function} needs the key {error} to give stored steps new goals. If that is a key of info, "
                "record buffers and datasets with info_keys=None, and let no wrapper, such as ObserveInfo, take it out."
            ) from error
        if values.size != n or None in values:
            raise ValueError(f"{self.function} gave {values[0]!r} for one step. Have it return one value.")
        return values.astype(self.dtype).reshape(n)


def _close(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Goals may have been rounded to float32 on their way into an observation."""
    return np.isclose(a, b, rtol=1e-3, atol=1e-3)


def goal_functions(env: Any) -> tuple[GoalFunction, GoalFunction | None]:
    """`compute_reward` and `compute_terminated`, from under any wrappers."""

    def find(name: str, dtype: type) -> GoalFunction | None:
        with suppress(AttributeError):
            function = env.get_wrapper_attr(name) if hasattr(env, "get_wrapper_attr") else getattr(env, name)
            # Gymnasium-Robotics' base class declares both, and lets a subclass leave them out.
            return None if getattr(function, "__isabstractmethod__", False) else GoalFunction(function, dtype)
        return None

    if not (reward := find("compute_reward", np.float64)):
        raise ValueError(
            f"hindsight needs an environment with compute_reward(achieved_goal, desired_goal, info), which {env} "
            "lacks. Add that method, or leave hindsight out."
        )
    return reward, find("compute_terminated", bool)


def check_goals(leaves: dict[tree.Path, Any]) -> None:
    """`leaves` are those of an observation. Each has a `shape` and a `dtype`."""
    achieved, desired = leaves.get(ACHIEVED), leaves.get(DESIRED)
    if achieved is None or desired is None:
        raise ValueError(
            'hindsight needs a Dict observation with an array under each of "achieved_goal" and "desired_goal", but '
            f"it has {', '.join(tree.name('obs', path) for path in leaves)}. Add those keys, or leave hindsight out."
        )
    if achieved.shape != desired.shape or not np.can_cast(achieved.dtype, desired.dtype, "same_kind"):
        raise ValueError(
            f"hindsight replaces the desired_goal ({desired.dtype} of shape {desired.shape}) by an achieved_goal "
            f"({achieved.dtype} of shape {achieved.shape}), but they do not match. Give the two the same space."
        )


class Hindsight:
    """Reads the transitions of `store` with new goals, and with the rewards and ends that `env` gives for those."""

    def __init__(self, env: Any, store: Transitions) -> None:
        check_goals(
            tree.flatten(tree.map(lambda like: np.empty(like.shape[1:], like.dtype), store.layout["obs"]))
        )
        self.env, self.store = env, store
        self._reward, self._terminated = goal_functions(env)
        self._dtype = store.frames[DESIRED].main.dtype
        # For each slot, its step's number within its episode, and the id of a step that is no earlier in it.
        self._places = np.zeros((store.links.capacity, 2), np.int64)
        self._placed = 0
        self._check_at: float = 0

    def read(
        self, ids: np.ndarray, rows: np.ndarray, shares: np.ndarray, n_step: int, gamma: float
    ) -> dict[str, Tree]:
        """The transitions at `ids`, of which `rows` get the goal that is `shares` of the way through their future."""
        store, links = self.store, self.store.links
        if self._placed < links.added:
            self._catch_up(links)
        followed = _, last, reward, discount, terminated = links.follow(ids, n_step, gamma)
        later, lengths = np.empty((2, len(rows)), np.int64)
        slots = np.empty(
            _choose(links.rows, self._places, ids, rows, shares, n_step, later, lengths), np.int64
        )
        _list_steps(links.rows, ids, rows, lengths, slots)

        goals = self._after(ACHIEVED, later).astype(self._dtype, copy=False)
        achieved, info = self._after(ACHIEVED, slots), self._info(slots)
        steps = achieved, goals.repeat(lengths, 0) if n_step > 1 else goals, info
        rewards, ends = self._reward(*steps), links.rows["terminated"][slots]
        if self._terminated:
            ended, ends = ends, self._terminated(*steps)
            # An end that the original goal does not explain, such as a crash, is an end under any goal.
            if len(open_ := (ended > ends).nonzero()[0]):
                ends[open_] = ~self._terminated(*self._as_stored(slots[open_]))
        if not _sum_up(rows, lengths, slots, rewards, ends, gamma, last, reward, discount, terminated):
            raise ValueError(
                "compute_reward gave a NaN or infinite reward for a goal from hindsight. Have it return a finite "
                "number for any two goals, equal ones included."
            )
        fields = store.gather(followed, ids.shape)
        fields["obs"]["desired_goal"][rows] = fields["next_obs"]["desired_goal"][rows] = goals
        return fields

    def _after(self, goal: tree.Path, slots: np.ndarray) -> np.ndarray:
        return self.store.frames[goal].read(slots, slots, slots.shape)[1]

    def _info(self, slots: np.ndarray) -> dict[str, Tree]:
        return tree.map(lambda column: column.take(slots, 0), self.store.infos.columns)

    def _as_stored(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray, dict[str, Tree]]:
        return self._after(ACHIEVED, slots), self._after(DESIRED, slots), self._info(slots)

    def _catch_up(self, links: Links) -> None:
        _place(links.rows, self._places, max(self._placed, links.oldest), links.oldest, links.added)
        self._placed = links.added
        if links.added < self._check_at:
            return
        self._check_at = links.added + _CHECKED_ROWS
        slots = np.arange(max(links.oldest, links.added - _CHECKED_ROWS), links.added) % links.capacity
        stored, computed = links.rows["reward"][slots], self._reward(*self._as_stored(slots))
        for i in np.flatnonzero(~_close(stored, computed))[:1]:
            self._check_at = np.inf
            warnings.warn(
                f"A step's reward was {stored[i]:.6g}, but compute_reward gives {computed[i]:.6g} for its goals. A "
                "transition that hindsight relabels gets its reward from compute_reward alone, so the two kinds of "
                "reward will disagree. Move any other term, and any scaling by a wrapper, into compute_reward, which "
                "can read the step's info.",
                stacklevel=2,
            )


@numba.njit(cache=True)
def _place(rows: np.ndarray, places: np.ndarray, start: int, oldest: int, added: int) -> None:
    size = len(rows)
    for at in range(start, added):
        previous = rows[at % size]["previous"]
        places[at % size, _STEP] = places[previous % size, _STEP] + 1 if previous >= oldest else 0
    for at in range(added - 1, start - 1, -1):
        following = rows[at % size]["next"]
        places[at % size, _END] = at if following == NONE else places[following % size, _END]


@numba.njit(cache=True)
def _end(rows: np.ndarray, places: np.ndarray, at: int) -> int:
    """The newest step of the episode of `at`. The steps on the way are pointed at it, so none is passed twice."""
    size = len(rows)
    end = places[at % size, _END]
    while rows[end % size]["next"] != NONE:
        end = places[rows[end % size]["next"] % size, _END]
    while places[at % size, _END] != end:
        passed, places[at % size, _END] = places[at % size, _END], end
        at = rows[passed % size]["next"]
    return end


@numba.njit(cache=True)
def _choose(
    stored: np.ndarray,
    places: np.ndarray,
    ids: np.ndarray,
    rows: np.ndarray,
    shares: np.ndarray,
    n_step: int,
    later: np.ndarray,
    lengths: np.ndarray,
) -> int:
    """Fills in the slot that each goal comes from, and the steps that each transition can span. Returns their sum."""
    size, total = len(stored), 0
    for j in range(len(rows)):  # A loop of its own, so that its cache misses overlap.
        later[j] = _end(stored, places, ids[rows[j]])
    for j in range(len(rows)):
        start, end = ids[rows[j]], later[j]
        step = places[start % size, _STEP]
        left = places[end % size, _STEP] - step
        ahead = int(shares[j] * (left + 1))
        # Where the streams took turns, this is the step. Elsewhere it is near.
        at = start + (end - start) * ahead // max(left, 1)
        while _end(stored, places, at) != end:
            at += 1
        while places[at % size, _STEP] < step + ahead:
            at = stored[at % size]["next"]
        while places[at % size, _STEP] > step + ahead:
            at = stored[at % size]["previous"]
        later[j], lengths[j] = at % size, min(n_step, left + 1)
        total += lengths[j]
    return total


@numba.njit(cache=True)
def _list_steps(
    stored: np.ndarray, ids: np.ndarray, rows: np.ndarray, lengths: np.ndarray, slots: np.ndarray
) -> None:
    i = 0
    for j in range(len(rows)):
        at = ids[rows[j]]
        for _ in range(lengths[j]):
            slots[i] = at % len(stored)
            at = stored[slots[i]]["next"]
            i += 1


@numba.njit(cache=True)
def _sum_up(
    rows: np.ndarray,
    lengths: np.ndarray,
    slots: np.ndarray,
    rewards: np.ndarray,
    ends: np.ndarray,
    gamma: float,
    last: np.ndarray,
    reward: np.ndarray,
    discount: np.ndarray,
    terminated: np.ndarray,
) -> bool:
    """`Links.follow` for `rows`, with new rewards and ends. Returns whether the sums are finite."""
    start, finite = 0, True
    for j in range(len(rows)):
        row = rows[j]
        reward[row], discount[row] = 0, 1
        for i in range(start, start + lengths[j]):
            reward[row] += discount[row] * rewards[i]
            last[row], terminated[row] = slots[i], ends[i]
            discount[row] *= 0 if ends[i] else gamma
            if ends[i]:
                break
        start += lengths[j]
        finite &= np.isfinite(reward[row])
    return finite
