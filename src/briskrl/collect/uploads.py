"""Observations that go to a device once, for the policy and for the rollout."""

from dataclasses import replace
from typing import Any

import torch

from briskrl import devices, tree
from briskrl.collect.rollout import Rollout
from briskrl.envs.block import Block
from briskrl.tree import Tree


class Uploads:
    """A block's observations on `device`, in their own dtypes, filled in as the policy asks for them."""

    def __init__(self, block: Block, device: torch.device) -> None:
        self.block, self.device = block, device
        self.rows: list[Any] = [
            None
            if rows.dtype.hasobject
            else torch.empty(rows.shape, dtype=devices.torch_dtype(rows.dtype), device=device)
            for rows in block.obs
        ]

    def observe(self, columns: slice, t: int) -> Tree:
        leaves = []
        for host, rows in zip(self.block.obs, self.rows, strict=True):
            if rows is None:
                leaves.append(host[t, columns].copy())
            else:
                leaves.append(devices.to_torch(host[t, columns], self.device))
                rows[t, columns] = leaves[-1]
        return tree.unflatten(self.block.plan.obs_spec, leaves)

    def complete(self, rollout: Rollout) -> Rollout:
        """The rollout of the full block, on the device."""
        self.observe(slice(None), rollout.steps)
        pairs = zip(tree.leaves(rollout.obs_rows), self.rows, strict=True)
        obs_rows = tree.unflatten(rollout.obs_rows, [host if rows is None else rows for host, rows in pairs])
        return replace(rollout, obs_rows=obs_rows).to(self.device)


def uploads_for(block: Block, device: Any, store_device: Any) -> Uploads | None:
    """Where a policy acts on the GPU that rollouts are stored on."""
    device = devices.resolve(device)
    return (
        Uploads(block, device) if device.type == "cuda" and device == devices.resolve(store_device) else None
    )
