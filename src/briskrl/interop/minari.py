"""Minari datasets in and out, with episode boundaries and pixels kept exact."""

import shutil
from typing import Any

import numpy as np
from gymnasium import Space

from briskrl import specs, tree
from briskrl.collect.rollout import Rollout
from briskrl.errors import require
from briskrl.replay import ReplayBuffer
from briskrl.replay.datasets import check_hdf5_keys, conform, from_minari

__all__ = ["from_minari", "to_minari"]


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
    if metadata.get("data_format") in (None, "hdf5"):
        check_hdf5_keys(observation_space, action_space)
    folder = minari.storage.get_dataset_path(dataset_id)
    if folder.exists():
        raise FileExistsError(
            f"The Minari dataset {dataset_id!r} exists already. Give the new dataset another id, such as a higher "
            "-vN."
        )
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


def _episode(rollout: Rollout, observation_space: Space[Any], action_space: Space[Any]) -> dict[str, Any]:
    obs = tree.map(
        lambda now, after: np.concatenate([now[:1, 0], after[:, 0]]), rollout.obs, rollout.next_obs
    )
    action = tree.map(lambda leaf: leaf[:, 0], rollout.action)
    terminated, truncated = rollout.terminated[:, 0], rollout.truncated[:, 0].copy()
    truncated[-1] |= ~terminated[-1]
    infos = [_info_column(path, leaf[:, 0]) for path, leaf in tree.flatten(rollout.info).items()]
    return {
        "observations": conform(obs, observation_space, "obs", rollout.steps + 1),
        "actions": conform(action, action_space, "action", rollout.steps),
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
