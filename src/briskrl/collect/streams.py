"""Where each of a collector's columns stands between two rollouts."""

import copy
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from briskrl import tree
from briskrl.collect.episodes import EpisodeTracker, reported_games
from briskrl.collect.rollout import Rollout, new_stream_ids
from briskrl.envs.atari import GAME_KEY
from briskrl.envs.block import Block, Plan


class Streams:
    """Carries observations, ids and unfinished episodes from one block to the next, and makes the rollouts."""

    def __init__(self, plan: Plan) -> None:
        n = plan.num_envs
        self.obs = [np.zeros((n, *leaf.shape), leaf.dtype) for leaf in tree.leaves(plan.obs_spec)]
        self.first = np.ones(n, bool)
        self.stream_id, self.start_step = np.zeros(n, np.int64), np.zeros(n, np.int64)
        self.episodes = EpisodeTracker(n)

    def start(self, block: Block, columns: np.ndarray) -> None:
        """Begins new streams in these columns, which were just reset into row 0."""
        for obs, rows in zip(self.obs, block.obs, strict=True):
            obs[columns] = rows[0, columns]
        self.first[columns] = True
        self.stream_id[columns], self.start_step[columns] = new_stream_ids(len(columns)), 0
        self.episodes.returns[columns] = self.episodes.lengths[columns] = 0

    def enter(self, block: Block) -> None:
        for rows, obs in zip(block.obs, self.obs, strict=True):
            rows[0] = obs

    def first_at(self, block: Block, t: int) -> np.ndarray:
        return block.began(t - 1) if t else self.first.copy()

    def leave(
        self, block: Block, obs_rows: list[np.ndarray], keep: Any, reported: bool, **data: Any
    ) -> Rollout:
        """The rollout of a full block. `keep` copies an array, or not. `reported` takes episodes from the info."""
        plan = block.plan
        terminated, truncated = keep(block.terminated), keep(block.truncated)
        done, valid = terminated | truncated, ~block.filler
        has_fillers = plan.mode is AutoresetMode.NEXT_STEP
        began = ~valid if has_fillers else done
        rollout = Rollout(
            obs_rows=tree.unflatten(plan.obs_spec, obs_rows),
            final_obs=tree.unflatten(plan.obs_spec, block.finals(done)),
            action=tree.unflatten(plan.action_spec, map(keep, block.action)),
            reward=keep(block.reward),
            terminated=terminated,
            truncated=truncated,
            first=np.concatenate([self.first[None], began[:-1]]) if plan.steps > 1 else self.first[None],
            valid=valid,
            env_ids=np.arange(plan.num_envs),
            stream_id=self.stream_id.copy(),
            start_step=self.start_step.copy(),
            episodes=reported_games(data["info"][GAME_KEY], done)
            if reported and GAME_KEY in data["info"]
            else self.episodes.update(block.reward, done, valid),
            **data,
        )
        for obs, rows in zip(self.obs, block.obs, strict=True):
            obs[:] = rows[-1]
        self.first = began[-1]
        self.start_step += valid.sum(axis=0) if has_fillers else plan.steps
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
