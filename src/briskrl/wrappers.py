"""The wrappers that Gymnasium lacks. Each goes into a `wrappers=[...]` list as it is."""

from collections.abc import Iterable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from briskrl import errors
from briskrl.envs import multi_agent
from briskrl.envs.atari import atari

__all__ = ["ObserveInfo", "RenameKeys", "atari"]


class ObserveInfo:
    """A wrapper that moves entries of `info` into the observation, after both `reset` and `step`.

    The observation becomes a `Dict`. If it was not one before, the original goes under the key "obs".

    Args:
        keys: The keys to move, or a dict from each key to its space. If you give no spaces, that of "action_mask"
            follows from a `Discrete` action space, and the others are found by one extra `reset`.
    """

    def __init__(self, keys: Iterable[str] | Mapping[str, gym.Space[Any]]) -> None:
        self.keys: dict[str, Any] = (
            dict(keys)
            if isinstance(keys, Mapping)
            else dict.fromkeys([keys] if isinstance(keys, str) else keys)
        )

    def __call__(self, env: gym.Env[Any, Any]) -> gym.Env[Any, Any]:
        added = dict(self.keys)
        if multi_agent.is_pettingzoo(env):
            if added != {"action_mask": None}:
                raise ValueError(
                    'In a PettingZoo environment, ObserveInfo can move only ["action_mask"]. Put other values into '
                    "the observation in the environment itself."
                )
            return multi_agent.MasksObserved(env, env.possible_agents)  # type: ignore[attr-defined, return-value]
        if added.get("action_mask", ...) is None and isinstance(env.action_space, spaces.Discrete):
            added["action_mask"] = spaces.MultiBinary(int(env.action_space.n))
        if unknown := [key for key, space in added.items() if space is None]:
            info = env.reset()[1]
            added |= {key: _space_of(_value(info, key, "reset")) for key in unknown}
        return _InfoObserved(env, added)


class _InfoObserved(gym.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: gym.Env[Any, Any], added: dict[str, gym.Space[Any]]) -> None:
        super().__init__(env)
        self.added, space = added, env.observation_space
        self.nested = isinstance(space, spaces.Dict)
        own = space.spaces if isinstance(space, spaces.Dict) else {"obs": space}
        if taken := sorted(own.keys() & added.keys()):
            raise ValueError(
                f"The observation has a key {taken[0]!r} already. Rename it first, with RenameKeys."
            )
        self.observation_space = spaces.Dict(own | added)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return self._move(*self.env.reset(seed=seed, options=options), "reset")

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        obs, info = self._move(obs, info, "step")
        return obs, reward, terminated, truncated, info

    def _move(self, obs: Any, info: dict[str, Any], call: str) -> tuple[dict[str, Any], dict[str, Any]]:
        moved = {key: _value(info, key, call) for key in self.added}
        rest = {key: value for key, value in info.items() if key not in moved}
        return {**(obs if self.nested else {"obs": obs}), **moved}, rest


class _Anything(gym.Space[Any]):
    def contains(self, x: Any) -> bool:
        return True

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Anything)

    def __repr__(self) -> str:
        return "Anything()"


def _value(info: dict[str, Any], key: str, call: str) -> Any:
    if key not in info:
        raise ValueError(
            f"ObserveInfo needs info[{key!r}] from every reset and step, but {call}() gave only {list(info)}."
        )
    return info[key]


def _space_of(value: Any) -> gym.Space[Any]:
    if type(value) in (int, float):  # a 0 at reset is often a float later
        return spaces.Box(-np.inf, np.inf, (), np.float64)
    if (
        isinstance(value, bool | np.generic | np.ndarray)
        and (array := np.asarray(value)).dtype.kind in "biuf"
    ):
        low, high = (0, 1) if array.dtype == bool else (-np.inf, np.inf)
        if array.dtype.kind in "iu":
            low, high = np.iinfo(array.dtype).min, np.iinfo(array.dtype).max
        return spaces.Box(low, high, array.shape, array.dtype.type)
    return _Anything()


class RenameKeys:
    """A wrapper that renames keys of a `Dict` observation. `names` is `{old: new}`.

    To drop keys, use Gymnasium's `FilterObservation`.
    """

    def __init__(self, names: Mapping[str, str]) -> None:
        self.names = dict(names)

    def __call__(self, env: gym.Env[Any, Any]) -> gym.Env[Any, Any]:
        space = env.observation_space
        if not isinstance(space, spaces.Dict):
            raise TypeError(f"RenameKeys needs a Dict observation, not {space}.")
        for name in self.names.keys() - space.keys():
            raise errors.unknown("observation key", name, space.keys())
        if len(self._rename(space.spaces)) < len(space):
            raise ValueError(f"Renaming by {self.names} gives two of {list(space)} one name. Choose another.")
        return gym.wrappers.TransformObservation(env, self._rename, spaces.Dict(self._rename(space.spaces)))

    def _rename(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {self.names.get(key, key): value for key, value in values.items()}
