"""Where each of a collector's columns stands between two rollouts."""

import copy
import functools
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from briskrl import tree
from briskrl.collect.rollout import EpisodeTracker, Rollout, new_stream_ids
from briskrl.envs.block import Block, Plan
from briskrl.tree import Tree


class Streams:
    """Carries observations, ids and unfinished episodes from one block to the next, and makes the rollouts."""

    def __init__(self, plan: Plan) -> None:
        n = plan.num_envs
        self.obs = [np.zeros((n, *leaf.shape), leaf.dtype) for leaf in tree.leaves(plan.obs_spec)]
        self.first = np.ones(n, bool)
        self.stream_id, self.start_step = np.zeros(n, np.int64), np.zeros(n, np.int64)
        self.episodes = EpisodeTracker(n)
        self.has_fillers = plan.mode is AutoresetMode.NEXT_STEP
        self.as_obs, self.as_action = tree.builder(plan.obs_spec), tree.builder(plan.action_spec)
        self.env_ids = np.arange(n)
        self.no_finals = [obs[:0].copy() for obs in self.obs]

    def start(self, block: Block, columns: np.ndarray) -> None:
        """Begins new streams in these columns, which were just reset into row 0."""
        for obs, rows in zip(self.obs, block.obs, strict=True):
            obs[columns] = rows[0, columns]
        self.first[columns] = True
        self.stream_id[columns], self.start_step[columns] = new_stream_ids(len(columns)), 0
        self.episodes.returns[columns] = self.episodes.lengths[columns] = 0

    def enter(self, block: Block) -> None:
        for leaf, obs in enumerate(self.obs):
            block.obs[leaf][0] = obs

    def first_at(self, block: Block, t: int) -> np.ndarray:
        return block.began(t - 1) if t else self.first.copy()

    def leave(
        self, block: Block, obs_rows: list[np.ndarray], info: dict[str, Tree], extras: dict[str, Tree]
    ) -> Rollout:
        """The rollout of a full block."""
        reward, terminated, truncated = block.reward.copy(), block.terminated.copy(), block.truncated.copy()
        valid, steps = _all_valid(reward.shape)
        if self.has_fillers or any(block.ends.data):
            began = done = terminated | truncated
            if self.has_fillers:
                began, valid = block.filler, ~block.filler
                steps = valid.sum(axis=0)
            episodes, slots = self.episodes.update(reward, done, valid if self.has_fillers else None)
            finals = block.finals(slots)
            first = np.concatenate([self.first[None], began[:-1]])
            self.first = began[-1].copy()
        else:
            finals, episodes = self.no_finals, self.episodes.go_on(reward, steps)
            first = terminated.copy()
            first[0] = self.first
            self.first.fill(False)
        for leaf, obs in enumerate(self.obs):
            obs[...] = block.obs[leaf][-1]
        start_step, self.start_step = self.start_step, self.start_step + steps
        return Rollout(
            obs_rows=self.as_obs(obs_rows),
            final_obs=self.as_obs(finals),
            action=self.as_action([action.copy() for action in block.action]),
            reward=reward,
            terminated=terminated,
            truncated=truncated,
            first=first,
            valid=valid.copy(),
            info=info,
            extras=extras,
            env_ids=self.env_ids.copy(),
            stream_id=self.stream_id.copy(),
            start_step=start_step,
            episodes=episodes,
        )

    def break_episodes(self, block: Block, t: int, columns: np.ndarray) -> int:
        """Forgets row `t` of a lost worker's columns, and truncates their episodes before it. Returns their number.

        At row 0 the last good step is in a rollout that has left. It stays a cut, and new streams must `start`.
        """
        broken = columns[~self.first_at(block, t)[columns]]
        block.flags[:, t, columns] = block.layouts[t, columns] = 0
        block.ends[columns] = block.began(slice(t))[:, columns].sum(axis=0)
        if t:
            block.truncated[t - 1, broken] = True
            block.end(broken, [rows[t] for rows in block.obs])
        return len(broken)

    def unfinished(self, block: Block, steps: int) -> Rollout:
        """The rollout of a block that an error stopped after `steps` rows. The streams cannot go on from it."""
        block.flags[:, steps:] = False  # The row that failed may have an end with no final observation.
        rollout = self.leave(block, block.obs, {}, {})
        rollout.valid[steps:] = False
        return rollout

    def _arrays(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("first", "stream_id", "start_step")}
        return own | {
            "obs": tuple(self.obs),
            "returns": self.episodes.returns,
            "lengths": self.episodes.lengths,
        }

    def state_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self._arrays())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        tree.map(np.copyto, self._arrays(), state)


@functools.lru_cache(32)
def _all_valid(shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """`valid` and its sum over the steps. Making them anew would count when a rollout is one step."""
    return np.ones(shape, bool), np.full(shape[1], shape[0])
