"""A time-major batch of transitions."""

import secrets
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from briskrl import tree
from briskrl.collect.episodes import Episodes, EpisodeTracker
from briskrl.tree import Tree

_PER_STEP = ("action", "reward", "terminated", "truncated", "first", "valid", "info", "extras")


@dataclass(eq=False, repr=False, kw_only=True)
class Rollout:
    """Consecutive steps of several environments. Each leaf is `[steps, num_envs, ...]` unless noted.

    Each observation is held once: `obs` and `next_obs` are derived from `obs_rows` and `final_obs`.
    A rollout continues another in a column when the `stream_id` is the same and its `start_step` is the
    other's plus the other's number of valid steps.
    """

    obs_rows: Tree  # [steps + 1, num_envs, ...]: what the policy saw, then what it sees next
    final_obs: Tree  # [ends, ...]: the last observation of each episode that ended, in the order of `x[done]`
    action: Tree
    reward: Any
    terminated: Any
    truncated: Any
    first: Any
    valid: Any
    info: dict[str, Tree]
    extras: dict[str, Tree]
    env_ids: np.ndarray  # [num_envs]
    stream_id: np.ndarray  # [num_envs]
    start_step: np.ndarray  # [num_envs]
    episodes: Episodes
    policy_version: int = 0

    @property
    def steps(self) -> int:
        return len(self.reward)

    @property
    def num_envs(self) -> int:
        return len(self.env_ids)

    @property
    def done(self) -> Any:
        return self.terminated | self.truncated

    @property
    def obs(self) -> Tree:
        return tree.map(lambda rows: rows[:-1], self.obs_rows)

    @cached_property
    def next_obs(self) -> Tree:
        """The true successor of each `obs`, built on first use."""
        return tree.map(self.successors, self.obs_rows, self.final_obs)

    def successors(self, rows: Any, finals: Any) -> Any:
        """`f(next_obs)` from `rows = f(obs_rows)` and `finals = f(final_obs)`, for one array or tensor.

        This gives next values for one more row of work, where `value(next_obs)` would double it.
        """
        from_numpy = isinstance(rows, np.ndarray)
        result = rows[1:].copy() if from_numpy else rows[1:].clone()
        done = self.done
        result[done.cpu().numpy() if from_numpy and not isinstance(done, np.ndarray) else done] = finals
        return result

    def to(self, device: Any) -> Self:
        """The same rollout with its numeric leaves as tensors on `device`, or as NumPy arrays for `None`."""
        if device is None and isinstance(self.reward, np.ndarray):
            return self
        from briskrl import devices

        data = {name: getattr(self, name) for name in ("obs_rows", "final_obs", *_PER_STEP)}
        moved = devices.to_numpy(data) if device is None else devices.to_torch(data, devices.resolve(device))
        return replace(self, **moved)

    def to_tensordict(self) -> Any:
        """The rollout in TorchRL's layout: batch size `[num_envs, steps]`, with the outcomes under "next"."""
        from briskrl.collect.tensordict import to_tensordict

        return to_tensordict(self)

    @classmethod
    def from_arrays(
        cls,
        *,
        obs: Tree,
        action: Tree,
        reward: Any,
        next_obs: Tree,
        terminated: Any,
        truncated: Any,
        info: dict[str, Tree] | None = None,
    ) -> Self:
        """A rollout of copies of your own `[steps, num_envs, ...]` arrays. Each column is a new stream."""
        reward = np.array(reward, dtype=np.float64)
        if reward.ndim != 2 or not reward.size:
            raise ValueError(
                f"reward has shape {reward.shape}, but a rollout is [steps, num_envs], with at least one of "
                "each. For a single stream, add the axis to every array: x[:, None]."
            )
        obs, next_obs, action, info = (
            _columns(name, data, reward.shape)
            for name, data in {"obs": obs, "next_obs": next_obs, "action": action, "info": info or {}}.items()
        )
        terminated = _columns("terminated", np.asarray(terminated, dtype=bool), reward.shape, exact=True)
        truncated = _columns("truncated", np.asarray(truncated, dtype=bool), reward.shape, exact=True)
        done = terminated | truncated
        _check_continuous(obs, next_obs, done)
        num_envs = reward.shape[1]
        valid = np.ones_like(done)
        return cls(
            obs_rows=tree.map(lambda now, after: np.concatenate([now, after[-1:]]), obs, next_obs),
            final_obs=tree.map(lambda _, after: after[done], obs, next_obs),
            action=action,
            reward=reward,
            terminated=terminated,
            truncated=truncated,
            first=np.concatenate([valid[:1], done[:-1]]),
            valid=valid,
            info=info or {},
            extras={},
            env_ids=np.arange(num_envs),
            stream_id=new_stream_ids(num_envs),
            start_step=np.zeros(num_envs, np.int64),
            episodes=EpisodeTracker(num_envs).update(reward, done)[0],
        )

    def __repr__(self) -> str:
        return f"Rollout(steps={self.steps}, num_envs={self.num_envs}, episodes={len(self.episodes)})"


def new_stream_ids(n: int) -> np.ndarray:
    """Ids that no other collector has, in any process, whatever its seed."""
    return secrets.randbits(62) + np.arange(n, dtype=np.int64)


def _columns(root: str, data: Tree, shape: tuple[int, ...], exact: bool = False) -> Tree:
    arrays = []
    for path, leaf in tree.flatten(data).items():
        array = np.asarray(leaf)
        if (array.shape if exact else array.shape[:2]) != shape:
            raise ValueError(
                f"{tree.name(root, path)} has shape {array.shape}, but reward says that [steps, num_envs] is "
                f"{list(shape)}. Give every array those leading axes."
            )
        arrays.append(array.astype(object if array.dtype.kind in "SU" else array.dtype))
    return tree.unflatten(data, arrays)


def _check_continuous(obs: Tree, next_obs: Tree, done: np.ndarray) -> None:
    before, after = tree.flatten(obs), tree.flatten(next_obs)
    if {path: x.shape for path, x in before.items()} != {path: x.shape for path, x in after.items()}:
        raise ValueError("obs and next_obs differ in their keys or shapes. Give them the same layout.")
    for path, now in before.items():
        same = _equal(now[1:], after[path][:-1]).all(axis=tuple(range(2, now.ndim)))
        for t, i in np.argwhere(~same & ~done[:-1])[:1]:
            raise ValueError(
                f"{tree.name('next_obs', path)}[{t}, {i}] differs from {tree.name('obs', path)}[{t + 1}, {i}], "
                f"but no episode ends there. If the data jumps at that step, set truncated[{t}, {i}]."
            )


def _equal(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.dtype.hasobject:
        from gymnasium.utils.env_checker import data_equivalence

        return np.frompyfunc(lambda x, y: x is y or data_equivalence(x, y, exact=True), 2, 1)(a, b).astype(
            bool
        )
    return (a == b) | ((a != a) & (b != b))
