"""Which block a collector fills next, and how its observations reach the policy and the rollout."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from briskrl import machine, specs, tree
from briskrl.collect.rollout import Rollout
from briskrl.envs.block import Block, Plan, writer
from briskrl.tree import Tree

_LEND_FROM_BYTES = 1_000_000
_MAX_LENT = 2
_COPY_ROW_BYTES = 65_536


class Blocks:
    """Large observations are lent to their rollout rather than copied, which would cost raw Pong a fifth.

    A block comes back when the last view of it dies, so a loop that drops each rollout takes turns with two.
    For a caller who keeps more, a third block is copied from.
    """

    def __init__(self, source: Any, plan: Plan, copy: bool) -> None:
        self.source, self.plan, self.copy = source, plan, copy
        nbytes = (
            plan.obs_bytes + plan.leaf_bytes(plan.action_spec, plan.steps) + 32 * plan.steps * plan.num_envs
        )
        machine.check_memory(
            f"A rollout of {plan.steps:,} steps x {plan.num_envs:,} environments",
            nbytes * (2 if copy else 1),
            "Use fewer steps or environments, or smaller observations.",
        )
        self.lends = copy and plan.obs_bytes >= _LEND_FROM_BYTES
        self.all: list[Access] = []

    def free(self, steps: int) -> "Access":
        """A block of `steps` rows that no rollout has borrowed."""
        for access in self.all:
            if access.block.plan.steps == steps and not (self.lends and access.block.lent):
                return access
        self.all.append(Access(self.source.allocate(replace(self.plan, steps=steps))))
        return self.all[-1]

    def take_obs(self, block: Block) -> list[np.ndarray]:
        if not self.copy:
            return block.obs
        if self.lends and sum(one.block.lent for one in self.all) < _MAX_LENT:
            return block.lend()
        return [rows.copy() for rows in block.obs]

    def release(self) -> None:
        while self.all:
            self.source.release(self.all.pop().block)


class Access:
    """A policy's way into some columns of a block: `observe(t)` and `put_action(t, action)`."""

    def __init__(self, block: Block, columns: slice = slice(None), uploads: "Uploads | None" = None) -> None:
        self.block, self.uploads = block, uploads
        # The latest compiled program that was offered for this block, and if it fits, its `NativePolicy`.
        self.native: tuple[Any, Any] = None, None
        plan, actions = block.plan, [array[:, columns] for array in block.action]
        self.put_action = writer(plan.action_spec, actions, "action", block.reward[0, columns].shape)
        readers = [_row_reader(rows[:, columns]) for rows in block.obs]
        build = tree.builder(plan.obs_spec)
        self.observe: Callable[[int], Tree] = (
            readers[0]
            if isinstance(plan.obs_spec, specs.Leaf)
            else lambda t: build([read(t) for read in readers])
        )
        if uploads:
            self.observe = partial(uploads.observe, columns)


def _row_reader(rows: np.ndarray) -> Callable[[int], np.ndarray]:
    """A policy must not be able to change the data: it gets a copy, or a read-only view if that is dear."""
    if rows[0].nbytes <= _COPY_ROW_BYTES:
        each = list(rows)
        return lambda t: each[t].copy()
    view = rows.view()
    view.flags.writeable = False
    return view.__getitem__


class Uploads:
    """A block's observations on `device`, in their own dtypes, filled in as the policy asks for them."""

    def __init__(self, block: Block, device: Any) -> None:
        import torch

        from briskrl import devices

        self.block, self.device, self.to_torch = block, device, devices.to_torch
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
                leaves.append(self.to_torch(host[t, columns], self.device))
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
    from briskrl import devices

    device = devices.resolve(device)
    return (
        Uploads(block, device) if device.type == "cuda" and device == devices.resolve(store_device) else None
    )
