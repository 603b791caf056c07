"""Returns and lengths of whole episodes, from rollouts that cut them anywhere."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Episodes:
    """The episodes that ended in a rollout, in the order that they did. Each array is `[episodes]`."""

    returns: np.ndarray
    lengths: np.ndarray
    env_ids: np.ndarray

    def __len__(self) -> int:
        return len(self.returns)


_NONE = Episodes(np.zeros(0), np.zeros(0, np.int64), np.zeros(0, np.int64))


def reported_games(game: dict[str, np.ndarray], done: np.ndarray) -> Episodes:
    """The Atari games that ended, from the batched info that their preprocessing gives."""
    ended = done & ~game["life_lost"]
    return Episodes(game["r"][ended], game["l"][ended], ended.nonzero()[1])


class EpisodeTracker:
    """Carries each column's unfinished episode from one rollout to the next."""

    def __init__(self, num_envs: int) -> None:
        self.columns = np.arange(num_envs)
        self.returns = np.zeros(num_envs)
        self.lengths = np.zeros(num_envs, np.int64)

    def go_on(self, reward: np.ndarray, steps: np.ndarray) -> Episodes:
        """`update` for a rollout in which nothing ends, as in most rounds of off-policy training."""
        self.returns += reward[0] if len(reward) == 1 else reward.cumsum(axis=0)[-1]
        self.lengths += steps
        return _NONE

    def update(
        self, reward: np.ndarray, done: np.ndarray, valid: np.ndarray | None = None
    ) -> tuple[Episodes, np.ndarray]:
        """Takes one rollout's `[steps, num_envs]` arrays. Returns the episodes that ended, and the bin of each.

        The k-th episode of column i in this rollout sums into bin `k * num_envs + i`. Bins, unlike differences
        of a running total, keep one episode's NaN or huge reward out of the next.
        """
        num_envs = len(self.columns)
        rows = np.zeros((len(done) + 1, num_envs), np.int64)
        rows[0], rows[1:][done] = self.columns, num_envs
        np.add.accumulate(rows, out=rows)
        bins, unfinished = rows[:-1], rows[-1]
        ended = bins[done]
        bins, reward = (bins.ravel(), reward.ravel()) if valid is None else (bins[valid], reward[valid])
        returns = np.bincount(bins, reward, rows.size).astype(np.float64, copy=False)
        lengths = np.bincount(bins, minlength=rows.size)
        returns[:num_envs] += self.returns
        lengths[:num_envs] += self.lengths
        self.returns, self.lengths = returns[unfinished], lengths[unfinished]
        return Episodes(returns[ended], lengths[ended], ended % num_envs), ended
