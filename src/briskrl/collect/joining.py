"""Rollouts of the same length, side by side as one."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from briskrl import tree
from briskrl.collect.episodes import Episodes
from briskrl.collect.rollout import Rollout
from briskrl.envs.columns import Column
from briskrl.tree import Tree

_PER_STEP = ("action", "reward", "terminated", "truncated", "first", "valid", "extras")
_PER_COLUMN = ("env_ids", "stream_id", "start_step")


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
    column = Column()
    for info, cells in zip(infos, _cells(shape, widths), strict=True):
        _add(column, info, cells)
    return column.build(shape)


def _cells(shape: tuple[int, ...], widths: list[int]) -> list[np.ndarray]:
    """Where each part's cells lie in the flattened whole."""
    return np.split(np.arange(np.prod(shape)).reshape(shape), np.cumsum(widths[:-1], dtype=int), axis=-1)


def _add(column: Column, info: dict[Any, Any], cells: np.ndarray) -> None:
    for key, values in info.items():
        if f"_{key}" not in info:
            continue
        # If the environment has a key named like this one's mask, there is no mask.
        mask = np.ones(cells.shape, bool) if f"__{key}" in info else info[f"_{key}"]
        if isinstance(values, dict):
            _add(column.add((key,), cells[mask], None), values, cells)
        else:
            column.add((key,), cells[mask], values[mask])
