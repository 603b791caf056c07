"""Our pool as a Stable-Baselines3 `VecEnv`."""

from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from briskrl.envs.infos import unbatch
from briskrl.envs.sources import wrapper_names
from briskrl.envs.vector import VectorEnv
from briskrl.interop import attributes


class Sb3Pool(VecEnv):
    def __init__(self, envs: VectorEnv) -> None:
        self.envs = envs
        super().__init__(envs.num_envs, envs.single_observation_space, envs.single_action_space)
        self.metadata = envs.pool.metadata

    def reset(self) -> Any:
        if any(options != self._options[0] for options in self._options):
            raise ValueError(
                "briskrl resets all environments with the same options. Give each its own values with set_attr "
                "instead."
            )
        obs, info = self.envs.reset(seed=self._seeds, options=self._options[0] or None)
        self.reset_infos = unbatch(info, range(self.num_envs))
        self._reset_seeds()
        self._reset_options()
        return obs

    def step_async(self, actions: np.ndarray) -> None:
        self.actions = actions

    def step_wait(self) -> Any:
        obs, reward, terminated, truncated, info = self.envs.step(self.actions)
        infos = unbatch(info, range(self.num_envs))
        for i, own in enumerate(infos):
            if "final_obs" in own:
                infos[i] = own.pop("final_info") | {"terminal_observation": own.pop("final_obs")}
                self.reset_infos[i] = own
            infos[i]["TimeLimit.truncated"] = bool(truncated[i] and not terminated[i])
        return obs, reward.astype(np.float32), terminated | truncated, infos

    def env_method(self, method_name: Any, *args: Any, indices: Any = None, **kwargs: Any) -> list[Any]:
        return list(self.envs.pool.call(method_name, args, kwargs, attributes.env_ids(self.envs, indices)))

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return attributes.get_attr(self.envs, attr_name, indices)

    def has_attr(self, attr_name: str) -> bool:
        return all(self.env_method("has_wrapper_attr", attr_name))

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        attributes.set_attr(self.envs, attr_name, value, indices)

    def env_is_wrapped(self, wrapper_class: Any, indices: Any = None) -> list[bool]:
        # By name, so that no worker has to import Stable-Baselines3 and torch.
        return [wrapper_class.__name__ in names for names in self.env_method(wrapper_names, indices=indices)]

    def get_images(self) -> Any:
        return self.envs.render()

    def close(self) -> None:
        self.envs.close()
