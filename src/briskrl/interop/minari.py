"""Minari datasets in and out, with episode boundaries and pixels kept exact."""

import shutil
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space

from briskrl import specs, tree
from briskrl.collect.rollout import Rollout
from briskrl.errors import require
from briskrl.replay import ReplayBuffer
from briskrl.tree import Tree

__all__ = ["from_minari", "to_minari"]


def from_minari(
    dataset: Any, *, capacity: int | None = None, **options: Any
) -> tuple[ReplayBuffer, Space[Any], Space[Any]]:
    """A buffer of a `MinariDataset`, or of the local one with that id, and its observation and action spaces.

    `options` are the buffer's. An episode whose last step has no flag is truncated there.
    """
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
    for episode in dataset.iterate_episodes():
        try:
            buffer.add(_rollout(episode, *spaces, with_info=options.get("info_keys", ()) != ()))
        except specs.SpaceMismatch as error:
            raise ValueError(
                f"Episode {episode.id} of {dataset.id!r} has {error}. An episode of T steps needs T actions "
                "and T + 1 observations, all from the dataset's spaces."
            ) from None
    return buffer, *spaces


def to_minari(
    buffer: ReplayBuffer,
    dataset_id: str,
    observation_space: Space[Any],
    action_space: Space[Any],
    **metadata: Any,
) -> Any:
    """Writes the buffer's episodes as a new local dataset, and returns it. Images are stored losslessly.

    An episode that has not ended is marked as truncated. `metadata`, such as `env`, `author` and
    `description`, goes to `minari.create_dataset_from_buffers`.
    """
    minari = require("minari", "offline")
    if not len(buffer):
        raise ValueError("The buffer is empty. Add a rollout first.")
    folder = minari.storage.get_dataset_path(dataset_id)
    if folder.exists():
        raise FileExistsError(f"The Minari dataset {dataset_id!r} exists. Give this one a new version.")
    spaces = {"observation_space": observation_space, "action_space": action_space}
    episodes = (
        minari.data_collector.EpisodeBuffer(**_episode(rollout, **spaces)) for rollout in buffer.episodes()
    )
    try:
        return minari.create_dataset_from_buffers(
            dataset_id, episodes, jpeg_encoding=False, **spaces, **metadata
        )
    except BaseException as error:
        shutil.rmtree(folder, ignore_errors=True)  # Minari would list the part that it wrote as a dataset.
        if isinstance(error, specs.SpaceMismatch):
            raise ValueError(f"The buffer has {error}. Pass the spaces that it was collected in.") from None
        raise


def _conform(data: Tree, space: Space[Any], root: str, rows: int) -> Tree:
    return tree.map(
        lambda leaf: leaf.conform(leaf.pick(data, root), root, (rows,)).astype(leaf.dtype, copy=False),
        specs.of(space),
    )


def _rollout(
    episode: Any, observation_space: Space[Any], action_space: Space[Any], with_info: bool
) -> Rollout:
    steps = len(episode.rewards)
    obs = _conform(episode.observations, observation_space, "observations", steps + 1)
    terminated, truncated = np.array(episode.terminations, bool), np.array(episode.truncations, bool)
    truncated[-1] |= ~terminated[-1]
    fields = {
        "obs": tree.map(lambda rows: rows[:-1], obs),
        "next_obs": tree.map(lambda rows: rows[1:], obs),
        "action": _conform(episode.actions, action_space, "actions", steps),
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


def _episode(rollout: Rollout, observation_space: Space[Any], action_space: Space[Any]) -> dict[str, Any]:
    obs = tree.map(
        lambda now, after: np.concatenate([now[:1, 0], after[:, 0]]), rollout.obs, rollout.next_obs
    )
    action = tree.map(lambda leaf: leaf[:, 0], rollout.action)
    terminated, truncated = rollout.terminated[:, 0], rollout.truncated[:, 0].copy()
    truncated[-1] |= ~terminated[-1]
    infos = [_info_column(path, leaf[:, 0]) for path, leaf in tree.flatten(rollout.info).items()]
    return {
        "observations": _conform(obs, observation_space, "obs", rollout.steps + 1),
        "actions": _conform(action, action_space, "action", rollout.steps),
        "rewards": rollout.reward[:, 0],
        "terminations": terminated,
        "truncations": truncated,
        "infos": tree.unflatten(rollout.info, infos),
    }


def _info_column(path: tree.Path, values: np.ndarray) -> Any:
    """Minari's infos begin with a row for `reset`. A buffer has none, so that row is blank and masked out."""
    if not values.dtype.hasobject:
        return np.concatenate([np.zeros_like(values[:1]), values])
    if not all(isinstance(value, str | None) for value in values):
        raise ValueError(
            f"Minari stores only numbers and strings, and {tree.name('info', path)} has something else. "
            "Leave that key out of the buffer's info_keys."
        )
    return ["", *(value or "" for value in values)]
