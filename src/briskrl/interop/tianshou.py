"""Our pool as a Tianshou vector environment."""

import copy
from typing import Any

import numpy as np
from tianshou.env import BaseVectorEnv

from briskrl import specs, tree
from briskrl.envs.infos import unbatch
from briskrl.envs.vector import VectorEnv
from briskrl.interop import attributes


class TianshouPool(BaseVectorEnv):
    def __init__(self, envs: VectorEnv) -> None:  # the base class would start workers of its own
        self.envs, self.env_num = envs, envs.num_envs
        self.is_async = self.is_closed = False
        # Tianshou draws random actions from these, so they live here, and each has a generator of its own.
        self.action_spaces = [copy.deepcopy(envs.single_action_space) for _ in range(self.env_num)]
        for space in self.action_spaces:
            space.seed(None)

    def reset(self, env_id: Any = None, *, seed: Any = None, options: Any = None) -> Any:  # type: ignore[override]
        ids, seeds = attributes.env_ids(self.envs, env_id), self._seeds(seed)
        mask = np.isin(np.arange(self.env_num), ids)
        obs, info = self.envs.reset(seed=seeds, options={**(options or {}), "reset_mask": mask})
        for i in ids:
            if seeds[i] is not None:
                self.action_spaces[i].seed(seeds[i])
        return self._rows(obs, ids), specs.objects(unbatch(info, ids))

    def _seeds(self, seed: Any) -> list[int | None]:
        if not np.iterable(seed):
            seed = [None if seed is None else seed + i for i in range(self.env_num)]
        return [None if one is None else int(one) for one in seed]

    def step(self, action: Any, id: Any = None) -> Any:
        ids = attributes.env_ids(self.envs, id)
        spec, by_leaf = self.envs.pool.action_spec, isinstance(action, dict)
        if not by_leaf and len(action) != len(ids):
            raise ValueError(f"step needs one action for each of {len(ids)} environments, not {len(action)}.")
        if not by_leaf and not (isinstance(spec, specs.Leaf) and hasattr(action, "dtype")):
            action = tree.map(lambda leaf: _stacked(leaf, action), spec)
        if ids == list(range(self.env_num)):
            obs, *outcome, info = self.envs.step(action)
        else:
            spread = np.zeros(self.env_num, int)
            spread[ids] = range(len(ids))
            obs, *outcome, info = self.envs.step_some(tree.map(lambda rows: rows[spread], action), ids)
        infos = specs.objects([own | {"env_id": i} for i, own in zip(ids, unbatch(info, ids), strict=True)])
        return self._rows(obs, ids), *(array[ids] for array in outcome), infos

    def _rows(self, obs: Any, ids: list[int]) -> np.ndarray:
        """Tianshou takes an array of observations, which are objects unless each is an array."""
        if isinstance(obs, np.ndarray):
            return obs[ids]
        spec = self.envs.pool.obs_spec
        return specs.objects([tree.map(lambda _, batch, i=i: batch[i], spec, obs) for i in ids])

    def seed(self, seed: Any = None) -> list[Any]:
        """Seeds the environments by a reset, and their action spaces, as Tianshou's own workers do."""
        self.reset(seed=seed)
        return [[one] for one in self._seeds(seed)]

    def get_env_attr(self, key: str, id: Any = None) -> list[Any]:
        if key == "action_space":
            return [self.action_spaces[i] for i in attributes.env_ids(self.envs, id)]
        return attributes.get_attr(self.envs, key, id)

    def set_env_attr(self, key: str, value: Any, id: Any = None) -> None:
        attributes.set_attr(self.envs, key, value, id)

    def render(self, **kwargs: Any) -> list[Any]:
        return list(self.envs.render())

    def close(self) -> None:
        self.envs.close()
        self.is_closed = True


def _stacked(leaf: specs.Leaf, actions: Any) -> np.ndarray:
    """One leaf of each environment's action, as a batch."""
    rows = [leaf.pick(action, "action") for action in actions]
    return np.array([leaf.conform(row, "action") for row in rows]) if leaf.numeric else specs.objects(rows)
