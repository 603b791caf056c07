"""Stops training at the first NaN or infinity, before it reaches the weights."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from briskrl import tree
from briskrl.collect.rollout import Rollout
from briskrl.errors import EnvError


def check_finite(rollout: Rollout) -> None:
    everything = (rollout.obs_rows, rollout.final_obs, rollout.action, rollout.reward)
    if all(map(_finite, everything)):
        return
    rollout = rollout.to(None)
    # The earliest is the cause: a NaN observation makes a NaN action, and the other way round.
    for t, _, i, name in sorted(_faults(rollout))[:1]:
        env_id = int(rollout.env_ids[i])
        step = rollout.start_step[i] + rollout.valid[: t + 1, i].sum()
        if name.startswith("action"):
            raise FloatingPointError(
                f"The policy gave environment {env_id} a NaN {name} at its step {step:,}: training has "
                "diverged. Try a lower lr, or normalize_obs=True."
            )
        raise EnvError(
            f"Environment {env_id} returned a NaN or infinite {name} at its step {step:,}, so training "
            "stopped before learning from it. `briskrl check ENV` looks for the cause.",
            [env_id],
        )


def check_weights(state: Any, steps: int) -> None:
    """A discrete policy goes on acting with NaN weights, so no rollout would show them."""
    if any(isinstance(x, torch.Tensor) and x.isnan().any() for x in tree.leaves(state)):
        raise FloatingPointError(
            f"The weights are NaN at step {steps:,}: training has diverged, and the last good checkpoint, if "
            "there is one, stays. Try a lower lr, or normalize_obs=True."
        )


def _finite(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray):
        return leaf.dtype.kind != "f" or not leaf.size or np.count_nonzero(np.isfinite(leaf)) == leaf.size
    if isinstance(leaf, dict | tuple):
        return all(map(_finite, tree.leaves(leaf)))
    return bool(leaf.isfinite().all())


def _faults(rollout: Rollout) -> Iterator[tuple[int, int, int, str]]:
    """The step, order within it, column and name of each leaf's first value that is not finite."""
    in_order = [
        ("obs", rollout.obs),
        ("action", rollout.action),
        ("obs", rollout.next_obs),
        ("reward", rollout.reward),
    ]
    for order, (root, data) in enumerate(in_order):
        for path, leaf in tree.flatten(data).items():
            if not _finite(leaf):
                bad = ~np.isfinite(leaf).all(axis=tuple(range(2, leaf.ndim))) & rollout.valid
                yield from ((t, order, i, tree.name(root, path)) for t, i in np.argwhere(bad)[:1])
