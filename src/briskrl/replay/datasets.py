"""Offline datasets as replay buffers: Minari's, D4RL's flat arrays, and saved buffers."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from gymnasium import Space

from briskrl import specs, tree
from briskrl.collect.rollout import Rollout, new_stream_ids
from briskrl.errors import require
from briskrl.replay.buffer import ReplayBuffer
from briskrl.replay.dataset_checks import ColumnCheck, flags
from briskrl.tree import Tree

_CHUNK_STEPS = 2048
_COLUMNS = {"obs": "observations", "action": "actions", "reward": "rewards"}


def load_dataset(dataset: Any, options: dict[str, Any], check: ColumnCheck) -> ReplayBuffer:
    """A new buffer, so that the run's own discount, n steps and generator apply, and the user's is untouched."""
    if isinstance(dataset, ReplayBuffer):
        if not len(dataset):
            raise ValueError("The dataset is an empty buffer. Add rollouts to it first.")
        buffer = ReplayBuffer(len(dataset), **options)
        for number, episode in enumerate(dataset.episodes()):
            _check_episode(check, episode, number, len(buffer))
            buffer.add(episode)
        return buffer
    if not isinstance(dataset, str):
        raise ValueError(
            "This needs a dataset. Pass dataset= with a Minari id, a ReplayBuffer or the file that it saved, or a "
            f"D4RL-style .npz or HDF5 file. It got {'nothing' if dataset is None else type(dataset).__name__}."
        )
    path = Path(dataset).expanduser()
    if not path.is_file():
        if not re.search(r"-v\d+$", dataset):
            raise FileNotFoundError(
                f"The dataset {dataset!r} is not a file, nor a Minari id, which ends in -vN."
            )
        return _from_minari(dataset, None, options, check)[0]
    if path.suffix.lower() not in (".npz", ".h5", ".hdf5"):
        return load_dataset(ReplayBuffer.load(path), options, check)
    reader: Any = np.lib.npyio.NpzFile if path.suffix.lower() == ".npz" else require("h5py", "offline").File
    try:
        with reader(str(path)) as data:
            return _from_d4rl(data, None, options, check)
    except (BadZipFile, OSError) as error:
        raise ValueError(f"{path} is cut short, damaged, or not a {path.suffix} file ({error}).") from error


def _check_episode(
    check: ColumnCheck, episode: Rollout, number: int, first_row: int, names: Mapping[str, str] = {}
) -> None:
    def place(step: int) -> str:
        return f"row {first_row + step} (step {step} of episode {number})"

    for field in ("obs", "action", "reward", "next_obs"):
        rows = tree.map(lambda leaf: leaf[:, 0], getattr(episode, field))
        check(field.removeprefix("next_"), names.get(field, field), rows, place)


def from_d4rl(data: Mapping[str, Any], *, capacity: int | None = None, **options: Any) -> ReplayBuffer:
    """Makes a `ReplayBuffer` from data in D4RL's layout. `options` are arguments of the buffer.

    `data` is a dict, or an open `.npz` or HDF5 file. It has `observations`, `actions`, `rewards` and `terminals`. It
    must also have `next_observations`, `timeouts` or both.

    With `next_observations`, an episode is also truncated wherever the observations jump. Without them, a step that
    timed out is left out, because its next observation is unknown. A terminal step then repeats its `obs` as its
    `next_obs`.
    """
    return _from_d4rl(data, capacity, options, None)


def _from_d4rl(
    data: Mapping[str, Any], capacity: int | None, options: dict[str, Any], check: ColumnCheck | None
) -> ReplayBuffer:
    missing = [key for key in ("observations", "actions", "rewards", "terminals") if key not in data]
    if "next_observations" not in data and "timeouts" not in data:
        missing.append("next_observations or timeouts (all false, if no episode was cut short)")
    if missing:
        raise ValueError(f"The data lacks {', '.join(missing)}. Its keys are {list(data)}.")
    n = len(data["rewards"])
    reward, terminated = _flat(data, "rewards", n), flags(_flat(data, "terminals", n), "terminals")
    truncated = flags(_flat(data, "timeouts", n), "timeouts") if "timeouts" in data else np.zeros(n, bool)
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
        raise ValueError(
            "The data has no step whose next observation is known. Give it at least one whole transition."
        )

    buffer = ReplayBuffer(len(rows) if capacity is None else capacity, **options)
    steps = {"obs": obs, "action": action, "reward": reward, "terminated": terminated, "truncated": truncated}
    stream_id = new_stream_ids(1)
    for start in range(0, len(rows), _CHUNK_STEPS):
        part = slice(start, start + _CHUNK_STEPS)
        if check:
            for kind, column in _COLUMNS.items():
                _check_rows(check, kind, column, steps[kind], rows[part])
            _check_rows(
                check,
                "obs",
                "observations" if next_obs is obs else "next_observations",
                next_obs,
                after[part],
            )
        rollout = Rollout.from_arrays(
            **_column(steps | {"info": info}, rows[part]), next_obs=_column(next_obs, after[part])
        )
        buffer.add(replace(rollout, stream_id=stream_id, start_step=np.array([start])))
    return buffer


def _check_rows(check: ColumnCheck, kind: str, column: str, data: Tree, rows: np.ndarray) -> None:
    check(kind, column, tree.map(lambda leaf: leaf[rows], data), lambda row: f"row {rows[row]}")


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


def from_minari(
    dataset: Any, *, capacity: int | None = None, **options: Any
) -> tuple[ReplayBuffer, Space[Any], Space[Any]]:
    """Reads a Minari dataset, and returns a `ReplayBuffer`, the observation space and the action space.

    `dataset` is a `MinariDataset`, or the id of a local one. `options` are arguments of the buffer. If the last step of
    an episode is neither terminated nor truncated, it is marked as truncated.
    """
    return _from_minari(dataset, capacity, options, None)


def _from_minari(
    dataset: Any, capacity: int | None, options: dict[str, Any], check: ColumnCheck | None
) -> tuple[ReplayBuffer, Space[Any], Space[Any]]:
    if isinstance(dataset, str):
        minari = require("minari", "offline")
        if not minari.storage.get_dataset_path(dataset).exists():
            raise FileNotFoundError(
                f"There is no Minari dataset {dataset!r} on this machine. `minari list local` shows those "
                f"that are, and `minari download {dataset}` fetches a public one."
            )
        dataset = minari.load_dataset(dataset)
    if not dataset.total_steps:
        raise ValueError(f"The Minari dataset {dataset.id!r} has no steps. Choose another.")
    buffer = ReplayBuffer(dataset.total_steps if capacity is None else capacity, **options)
    spaces = dataset.observation_space, dataset.action_space
    if getattr(dataset.storage, "FORMAT", None) == "hdf5":
        check_hdf5_keys(*spaces)
    for episode in dataset.iterate_episodes():
        try:
            rollout = _minari_rollout(episode, *spaces, with_info=options.get("info_keys", ()) != ())
        except specs.SpaceMismatch as error:
            raise ValueError(
                f"Episode {episode.id} of {dataset.id!r} has {error}. An episode of T steps needs T actions "
                "and T + 1 observations, all from the dataset's spaces."
            ) from None
        if check:
            _check_episode(
                check, rollout, episode.id, len(buffer), _COLUMNS | {"next_obs": "next observations"}
            )
        buffer.add(rollout)
    return buffer, *spaces


def check_hdf5_keys(observation_space: Space[Any], action_space: Space[Any]) -> None:
    """HDF5 reads a key as a path, so Minari would write these and then fail to read them."""
    for root, space in {"obs": observation_space, "action": action_space}.items():
        for leaf in tree.leaves(specs.of(space)):
            if any(
                isinstance(key, str) and (key in ("", ".") or "/" in key or "\0" in key) for key in leaf.path
            ):
                raise ValueError(
                    f"Minari's HDF5 format cannot give back {tree.name(root, leaf.path)}, since it reads a key as a "
                    "path. Rename the key before collecting, as briskrl.wrappers.RenameKeys does."
                )


def conform(data: Tree, space: Space[Any], root: str, rows: int) -> Tree:
    return tree.map(
        lambda leaf: leaf.conform(leaf.pick(data, root), root, (rows,)).astype(leaf.dtype, copy=False),
        specs.of(space),
    )


def _minari_rollout(
    episode: Any, observation_space: Space[Any], action_space: Space[Any], with_info: bool
) -> Rollout:
    steps = len(episode.rewards)
    obs = conform(episode.observations, observation_space, "observations", steps + 1)
    terminated, truncated = (
        flags(getattr(episode, name), name, f" of episode {episode.id}")
        for name in ("terminations", "truncations")
    )
    truncated[-1] |= ~terminated[-1]
    fields = {
        "obs": tree.map(lambda rows: rows[:-1], obs),
        "next_obs": tree.map(lambda rows: rows[1:], obs),
        "action": conform(episode.actions, action_space, "actions", steps),
        "reward": np.reshape(episode.rewards, steps),
        "terminated": terminated,
        "truncated": truncated,
        "info": _info_of_steps(episode.infos or {}, steps) if with_info else {},
    }
    return Rollout.from_arrays(**tree.map(lambda leaf: leaf[:, None], fields))


def _info_of_steps(infos: Mapping[str, Any], steps: int) -> dict[str, Tree]:
    """Without the row of `reset`, and without entries that are about the episode and not its steps."""
    info: dict[str, Tree] = {}
    for key, value in infos.items():
        if isinstance(value, Mapping):
            info[key] = _info_of_steps(value, steps)
        elif (rows := np.asarray(value)).shape[:1] in ((steps,), (steps + 1,)):
            text = isinstance(rows.flat[0], bytes)  # HDF5 gives strings back as bytes.
            info[key] = np.char.decode(rows[-steps:].astype(bytes), "utf-8") if text else rows[-steps:]
    return info
