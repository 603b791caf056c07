"""Offline data in D4RL's layout: flat arrays with a row for each step, one episode after another."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from briskrl import tree
from briskrl.collect.rollout import Rollout, new_stream_ids
from briskrl.replay import ReplayBuffer
from briskrl.tree import Tree

__all__ = ["from_d4rl"]

_CHUNK_STEPS = 2048


def from_d4rl(data: Mapping[str, Any], *, capacity: int | None = None, **options: Any) -> ReplayBuffer:
    """A buffer of `data`, which may be a dict, an `.npz` file or an HDF5 file. `options` are the buffer's.

    `data` has `observations`, `actions`, `rewards` and `terminals`, and `next_observations`, `timeouts` or
    both. With `next_observations`, an episode is also truncated wherever the observations jump. Without
    them, a step that timed out has no known successor and is left out, and a terminal step repeats its
    `obs` as its `next_obs`.
    """
    missing = [key for key in ("observations", "actions", "rewards", "terminals") if key not in data]
    if "next_observations" not in data and "timeouts" not in data:
        missing.append("next_observations or timeouts (all false, if no episode was cut short)")
    if missing:
        raise ValueError(f"The data lacks {', '.join(missing)}. Its keys are {list(data)}.")
    n = len(data["rewards"])
    reward, terminated = _flat(data, "rewards", n), _flat(data, "terminals", n).astype(bool)
    truncated = _flat(data, "timeouts", n).astype(bool) if "timeouts" in data else np.zeros(n, bool)
    obs, action = _rows(data, "observations", n), _rows(data, "actions", n)
    info = {} if options.get("info_keys", ()) == () else _infos(data, n)

    if "next_observations" in data:
        next_obs, rows, after = _rows(data, "next_observations", n), np.arange(n), np.arange(n)
        truncated[:-1] |= _jumps(obs, next_obs, n) & ~terminated[:-1]
    else:
        lost = truncated.copy()
        lost[-1:] = True
        lost &= ~terminated
        truncated[:-1] |= lost[1:] & ~terminated[:-1]
        next_obs, rows = obs, np.flatnonzero(~lost)
        after = rows + ~terminated[rows]
    if not len(rows):
        raise ValueError("The data has no step with a known outcome. Give it at least one whole transition.")

    buffer = ReplayBuffer(len(rows) if capacity is None else capacity, **options)
    steps = {"obs": obs, "action": action, "reward": reward, "terminated": terminated, "truncated": truncated}
    stream_id = new_stream_ids(1)
    for start in range(0, len(rows), _CHUNK_STEPS):
        part = slice(start, start + _CHUNK_STEPS)
        rollout = Rollout.from_arrays(
            **_column(steps | {"info": info}, rows[part]), next_obs=_column(next_obs, after[part])
        )
        buffer.add(replace(rollout, stream_id=stream_id, start_step=np.array([start])))
    return buffer


def _column(data: Tree, rows: np.ndarray) -> Tree:
    return tree.map(lambda leaf: leaf[rows, None], data)


def _rows(data: Mapping[str, Any], key: str, n: int) -> Tree:
    arrays = tree.map(np.asarray, data[key])
    for path, array in tree.flatten(arrays).items():
        if array.shape[:1] != (n,):
            raise ValueError(
                f"{tree.name(key, path)} has shape {array.shape}, but there are {n} rewards. "
                "Give every array a row for each step."
            )
    return arrays


def _flat(data: Mapping[str, Any], key: str, n: int) -> np.ndarray:
    array = _rows(data, key, n)
    if array.size != n:
        raise ValueError(f"{key} has shape {array.shape}. Give it one number for each step.")
    return array.reshape(n)


def _infos(data: Mapping[str, Any], n: int) -> dict[str, Tree]:
    """D4RL's own loader gives keys like "infos/qpos", and its files have a group "infos"."""
    flat = {key.removeprefix("infos/"): _rows(data, key, n) for key in data if key.startswith("infos/")}
    return flat | {key: _rows(data["infos"], key, n) for key in data.get("infos", ())}


def _jumps(obs: Tree, next_obs: Tree, n: int) -> np.ndarray:
    """For each step but the last, whether the following one starts from somewhere else."""
    shapes = [{path: x.shape for path, x in tree.flatten(data).items()} for data in (obs, next_obs)]
    if shapes[0] != shapes[1]:
        raise ValueError(
            "observations and next_observations differ in their keys or shapes. Make them alike."
        )
    jumps = np.zeros(max(n - 1, 0), bool)
    afters = tree.flatten(next_obs)
    for path, leaf in tree.flatten(obs).items():
        for start in range(0, n - 1, _CHUNK_STEPS):
            part = slice(start, start + _CHUNK_STEPS)
            a, b = leaf[1:][part], afters[path][:-1][part]
            jumps[part] |= ((a != b) & ((a == a) | (b == b))).reshape(len(a), -1).any(axis=1)
    return jumps
