"""A time-major batch of transitions, and the episodes that end in it."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from briskrl import tree
from briskrl.envs.infos import InfoBuilder, items
from briskrl.tree import Tree

_PER_STEP = ("action", "reward", "terminated", "truncated", "first", "valid", "extras")
_PER_COLUMN = ("env_ids", "stream_id", "start_step")


@dataclass(frozen=True, eq=False)
class Episodes:
    """The episodes that ended in a rollout, in the order in which they ended. Each array has an entry for each.

    Attributes:
        returns: The return of the whole episode, including its steps in earlier rollouts.
        lengths: The number of steps in the whole episode.
        env_ids: The environment that played the episode.
    """

    returns: np.ndarray
    lengths: np.ndarray
    env_ids: np.ndarray

    def __len__(self) -> int:
        return len(self.returns)


_NO_EPISODES = Episodes(np.zeros(0), np.zeros(0, np.int64), np.zeros(0, np.int64))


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
        return _NO_EPISODES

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


@dataclass(eq=False, repr=False, kw_only=True)
class Rollout:
    """Consecutive steps of several environments, as a `Collector` returns them.

    Each array has the shape `[steps, num_envs, ...]` unless noted, so a column is one environment. For a `Dict` or
    `Tuple` space, observations and actions are dicts or tuples of such arrays. Each observation is stored once: `obs`
    and `next_obs` are derived from `obs_rows` and `final_obs`.

    Attributes:
        action: The action that the environment received.
        reward: The reward for that action.
        terminated: Whether the episode reached a terminal state.
        truncated: Whether the episode was cut short, as by a time limit.
        first: Whether `obs` is the first observation of an episode.
        valid: False where a row is not a real step, as when another library's vector environment spends a step on a
            reset. Leave those rows out of any loss.
        info: The info of each step, batched as in Gymnasium.
        extras: What the policy returned beside its action.
        episodes: The `Episodes` that ended in this rollout.
        obs_rows: `[steps + 1, num_envs, ...]`. The observations that the policy saw, and the one that it will see next.
        final_obs: `[ends, ...]`. The last observation of each episode that ended, in the order of `x[done]`.
        env_ids: `[num_envs]`. The environment of each column.
        stream_id: `[num_envs]`. The id of the stream, an unbroken series of steps, that each column belongs to.
        start_step: `[num_envs]`. The position of each column in its stream. A column continues an earlier one if it has
            the same `stream_id`, and starts where the valid steps of that one ended.
        policy_version: From a `ParallelCollector`, the version of the policy that collected the rollout.
        agents: In a PettingZoo environment, the name of each column's agent.
        padding: `[num_envs]`, in a turn-based environment. The number of rows at the start of each column that only
            fill it up. They are not valid, but they do not interrupt an episode.
    """

    obs_rows: Tree
    final_obs: Tree
    action: Tree
    reward: Any
    terminated: Any
    truncated: Any
    first: Any
    valid: Any
    info: dict[str, Tree]
    extras: dict[str, Tree]
    env_ids: np.ndarray
    stream_id: np.ndarray
    start_step: np.ndarray
    episodes: Episodes
    policy_version: int = 0
    agents: tuple[Any, ...] | None = None
    padding: np.ndarray | None = None

    @property
    def steps(self) -> int:
        """The number of steps of each environment."""
        return len(self.reward)

    @property
    def num_envs(self) -> int:
        """The number of columns."""
        return len(self.env_ids)

    @property
    def done(self) -> Any:
        """Whether the episode ended with this step: `terminated | truncated`."""
        return self.terminated | self.truncated

    @property
    def obs(self) -> Tree:
        """The observation for which each action was chosen."""
        return tree.map(lambda rows: rows[:-1], self.obs_rows)

    @cached_property
    def next_obs(self) -> Tree:
        """The observation after each step. At the end of an episode it is the final one, and not the next reset's.

        It is built when it is first used.
        """
        return tree.map(self.successors, self.obs_rows, self.final_obs)

    def successors(self, rows: Any, finals: Any) -> Any:
        """Returns `f(next_obs)`, given `rows = f(obs_rows)` and `finals = f(final_obs)` as arrays or tensors.

        Use it to get the values of both `obs` and `next_obs` without running the network twice on each observation.
        """
        from_numpy = isinstance(rows, np.ndarray)
        result = rows[1:].copy() if from_numpy else rows[1:].clone()
        done = self.done
        result[done.cpu().numpy() if from_numpy and not isinstance(done, np.ndarray) else done] = finals
        return result

    def to(self, device: Any) -> Self:
        """Returns the same rollout with its numbers as tensors on `device`, or as NumPy arrays if that is `None`."""
        if device is None and isinstance(self.reward, np.ndarray):
            return self
        from briskrl import devices

        data = {name: getattr(self, name) for name in ("obs_rows", "final_obs", "info", *_PER_STEP)}
        moved = devices.to_numpy(data) if device is None else devices.to_torch(data, devices.resolve(device))
        return replace(self, **moved)

    def to_tensordict(self) -> Any:
        """The rollout in TorchRL's layout: batch size `[num_envs, steps]`, with the outcomes under "next"."""
        from briskrl import devices

        outcome = outcome_entries(self.reward, self.terminated, self.truncated)
        entries = {
            **self.extras,
            **observation_entries(self.obs),
            "action": self.action,
            "is_init": self.first[..., None],
            "collector": {"mask": self.valid},
            "next": observation_entries(self.next_obs) | outcome | ({"info": self.info} if self.info else {}),
        }
        by_env = tree.map(lambda leaf: leaf.swapaxes(0, 1), entries)
        return devices.to_tensordict(by_env, (self.num_envs, self.steps)).refine_names(None, "time")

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
        """Makes a rollout from copies of your own `[steps, num_envs, ...]` arrays. Each column is a new stream."""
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


def observation_entries(obs: Tree) -> dict[str, Tree]:
    """As in TorchRL's GymEnv: a Dict's keys go to the top, anything else under "observation"."""
    return obs if isinstance(obs, dict) else {"observation": obs}


def outcome_entries(reward: Any, terminated: Any, truncated: Any) -> dict[str, Any]:
    """A step's reward and flags under TorchRL's keys, each with a last axis of length 1."""
    from briskrl import devices

    flags = {"done": terminated | truncated, "terminated": terminated, "truncated": truncated}
    return {key: x[..., None] for key, x in ({"reward": devices.to_torch(reward).float()} | flags).items()}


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


def join(parts: Sequence[Rollout], obs_rows: Tree = None) -> Rollout:
    """The columns of `parts` in order. `obs_rows` stands in for theirs, if they are side by side already."""

    def joined(name: str, axis: int, sources: Sequence[Any] = parts) -> Tree:
        return tree.map(lambda *leaves: np.concatenate(leaves, axis), *(getattr(x, name) for x in sources))

    shape = parts[0].steps, sum(part.num_envs for part in parts)
    cells = _cells(shape, [part.num_envs for part in parts])
    ends = np.concatenate([own[part.done] for own, part in zip(cells, parts, strict=True)]).argsort()
    episodes = [joined(name, 0, [part.episodes for part in parts]) for name in vars(parts[0].episodes)]
    # An Atari game spans several ends. Games stay in order for each environment.
    episode_order = ends if len(ends) == len(episodes[0]) else slice(None)
    return Rollout(
        obs_rows=joined("obs_rows", 1) if obs_rows is None else obs_rows,
        final_obs=tree.map(lambda finals: finals[ends], joined("final_obs", 0)),
        info=join_infos([part.info for part in parts], shape, [part.num_envs for part in parts]),
        episodes=Episodes(*(values[episode_order] for values in episodes)),
        policy_version=min(part.policy_version for part in parts),
        **{name: joined(name, 1) for name in _PER_STEP},
        **{name: joined(name, 0) for name in _PER_COLUMN},
    )


def join_infos(infos: Sequence[dict[Any, Any]], shape: tuple[int, ...], widths: list[int]) -> dict[Any, Any]:
    """Batched infos, which may differ in their keys and dtypes, as one of `shape`."""
    column = InfoBuilder()
    for info, cells in zip(infos, _cells(shape, widths), strict=True):
        _add(column, info, cells)
    return column.build(shape)


def _cells(shape: tuple[int, ...], widths: list[int]) -> list[np.ndarray]:
    """Where each part's cells lie in the flattened whole."""
    return np.split(np.arange(np.prod(shape)).reshape(shape), np.cumsum(widths[:-1], dtype=int), axis=-1)


def _add(column: InfoBuilder, info: dict[Any, Any], cells: np.ndarray) -> None:
    for key, values, mask in items(info):
        if f"_{key}" not in info:
            continue
        if mask is None:
            mask = np.ones(cells.shape, bool)
        if isinstance(values, dict):
            _add(column.add((key,), cells[mask], None), values, cells)
        else:
            column.add((key,), cells[mask], values[mask])
