"""Which block a collector fills next, and how its observations leave it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from briskrl import machine, specs, tree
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

    def __init__(self, block: Block, columns: slice = slice(None), uploads: Any = None) -> None:
        self.block, self.uploads = block, uploads
        plan, actions = block.plan, [array[:, columns] for array in block.action]
        self.put_action = writer(plan.action_spec, actions, "action", block.reward[0, columns].shape)
        readers = [_row_reader(rows[:, columns]) for rows in block.obs]
        self.observe: Callable[[int], Tree] = (
            readers[0]
            if isinstance(plan.obs_spec, specs.Leaf)
            else lambda t: tree.unflatten(plan.obs_spec, [read(t) for read in readers])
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
