"""Our pool as a Tianshou vector environment."""

from typing import Any

import numpy as np
from tianshou.env import BaseVectorEnv

from briskrl import specs, tree
from briskrl.envs.infos import unbatch
from briskrl.envs.vector import VectorEnv


class TianshouPool(BaseVectorEnv):
    def __init__(self, envs: VectorEnv) -> None:  # the base class would start workers of its own
        self.envs, self.env_num = envs, envs.num_envs
        self.is_async = self.is_closed = False
        self.seeds: list[int | None] = [None] * self.env_num

    def _ids(self, id: Any) -> list[int]:
        return [int(i) for i in self._wrap_id(id)]

    def reset(self, env_id: Any = None, *, seed: int | None = None, options: Any = None) -> Any:  # type: ignore[override]
        ids = self._ids(env_id)
        mask = np.isin(np.arange(self.env_num), ids)
        obs, info = self.envs.reset(
            seed=self.seeds if seed is None else seed, options={**(options or {}), "reset_mask": mask}
        )
        self.seeds = [None if i in ids else seed for i, seed in enumerate(self.seeds)]
        return self._rows(obs, ids), specs.objects(unbatch(info, ids))

    def step(self, action: Any, id: Any = None) -> Any:
        ids = self._ids(id)
        if ids == list(range(self.env_num)):
            obs, *outcome, info = self.envs.step(action)
        else:
            spread = np.zeros(self.env_num, int)
            spread[ids] = range(len(ids))
            obs, *outcome, info = self.envs.step_some(action[spread], ids)
        infos = specs.objects([own | {"env_id": i} for i, own in zip(ids, unbatch(info, ids), strict=True)])
        return self._rows(obs, ids), *(array[ids] for array in outcome), infos

    def _rows(self, obs: Any, ids: list[int]) -> np.ndarray:
        """Tianshou takes an array of observations, which are objects unless each is an array."""
        if isinstance(obs, np.ndarray):
            return obs[ids]
        spec = self.envs.pool.obs_spec
        return specs.objects([tree.map(lambda _, batch, i=i: batch[i], spec, obs) for i in ids])

    def seed(self, seed: Any = None) -> list[Any]:
        """Takes effect at each environment's next reset."""
        self.seeds = (
            [seed + i for i in range(self.env_num)]
            if isinstance(seed, int)
            else seed or [None] * self.env_num
        )
        return [None if one is None else [one] for one in self.seeds]

    def get_env_attr(self, key: str, id: Any = None) -> list[Any]:
        return list(self.envs.pool.call("get_wrapper_attr", [key], ids=self._ids(id)))

    def set_env_attr(self, key: str, value: Any, id: Any = None) -> None:
        ids = self._ids(id)
        self.envs.pool.set_attr(key, [value] * len(ids), ids)

    def render(self, **kwargs: Any) -> list[Any]:
        return list(self.envs.render())

    def close(self) -> None:
        self.envs.close()
        self.is_closed = True
