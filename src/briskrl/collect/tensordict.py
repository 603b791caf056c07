"""Trees and rollouts in TorchRL's containers. Imported on first use, as it needs torch."""

from typing import TYPE_CHECKING, Any

import numpy as np

from briskrl import devices, errors, tree
from briskrl.tree import Tree

if TYPE_CHECKING:
    from briskrl.collect.rollout import Rollout

tensordict = errors.require("tensordict", "bench")


def from_tree(data: Tree, batch: tuple[int, ...]) -> Any:
    """Dicts and tuples as TensorDicts, with a tuple's members under "0", "1", ... Objects become non-tensor data."""
    if isinstance(data, dict | tuple):
        members = data.items() if isinstance(data, dict) else enumerate(data)
        return tensordict.TensorDict({str(key): from_tree(sub, batch) for key, sub in members}, batch)
    if isinstance(data, np.ndarray) and data.dtype.hasobject:
        rows = [from_tree(x, ()) if data.ndim > 1 else tensordict.NonTensorData(x) for x in data]
        return tensordict.NonTensorStack(*rows)
    return devices.to_torch(data)


def observation_entries(obs: Tree) -> dict[str, Tree]:
    """As in TorchRL's GymEnv: a Dict's keys go to the top, anything else under "observation"."""
    return obs if isinstance(obs, dict) else {"observation": obs}


def outcome_entries(reward: Any, terminated: Any, truncated: Any) -> dict[str, Any]:
    flags = {"done": terminated | truncated, "terminated": terminated, "truncated": truncated}
    return {"reward": devices.to_torch(reward).float()[..., None]} | {
        key: x[..., None] for key, x in flags.items()
    }


def to_tensordict(rollout: "Rollout") -> Any:
    after = observation_entries(rollout.next_obs) | outcome_entries(
        rollout.reward, rollout.terminated, rollout.truncated
    )
    entries = {
        **rollout.extras,
        **observation_entries(rollout.obs),
        "action": rollout.action,
        "is_init": rollout.first[..., None],
        "collector": {"mask": rollout.valid},
        "next": after | ({"info": rollout.info} if rollout.info else {}),
    }
    by_env = tree.map(lambda leaf: leaf.swapaxes(0, 1), entries)
    return from_tree(by_env, (rollout.num_envs, rollout.steps)).refine_names(None, "time")
