"""How a shard writes its steps into a block, and reads its actions from it."""

import copy
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from briskrl import tree
from briskrl.envs.block import Block, by_cell, flat_memory, writer
from briskrl.envs.records import Encoder, Mail, Sheet
from briskrl.specs import Leaf
from briskrl.tree import Tree


class View:
    """One shard's access to a block, by cell. Memoryviews take a scalar three times faster than arrays do."""

    def __init__(self, block: Block, ids: range, encoder: Encoder) -> None:
        self.block, self.plan, self.encoder = block, block.plan, encoder
        self.reward, self.terminated, self.truncated, self.ends = (
            array.reshape(-1).data for array in (block.reward, *block.flags[:2], block.ends)
        )
        layouts, records = by_cell(block.layouts), by_cell(block.records)
        self.sheet = Sheet(layouts, records, self.plan.info_keys, self.plan.for_gymnasium)
        self.put_obs, self.put_final = self._writer("obs"), self._writer("final")
        obs, action = self.plan.obs_spec, self.plan.action_spec
        # What the inner loop needs. It takes a discrete action, and writes a vector, without a call.
        self.hot: tuple[Any, ...] = (
            by_cell(block.action[0]) if isinstance(action, Leaf) and _is_discrete(action) else None,
            action_reader(action, block.action),
            self.reward,
            flat_memory(by_cell(block.obs[0])) if isinstance(obs, Leaf) else None,
            block.obs[0].shape[-1] if block.obs else 0,
            None if self.plan.info_keys == () else self.sheet,
        )
        self.ended: list[int] = []
        self.sparse = [array[..., ids.start : ids.stop] for array in (block.flags, block.layouts, block.ends)]

    def clear(self) -> None:
        """Zeroes what a step writes only when there is something to say."""
        if self.sheet.written:
            for array in self.sparse:
                array.fill(0)
            self.sheet.written = False
        while self.ended:  # cheaper than a fill, in which the processes would fight over every cache line
            cell = self.ended.pop()
            self.terminated[cell] = self.truncated[cell] = False
            self.ends[cell % self.plan.num_envs] = 0
        self.encoder.trim()

    def flush(self) -> Mail | None:
        """Completes the records, and returns what the caller needs to read them."""
        self.encoder.flush(self.sheet)
        return self.encoder.take_mail()

    def _writer(self, name: str) -> Callable[[int, Any], None]:
        targets = [
            by_cell(array) if leaf.numeric else _Outbox(self.encoder, name, index, leaf)
            for index, (leaf, array) in enumerate(
                zip(tree.leaves(self.plan.obs_spec), getattr(self.block, name), strict=True)
            )
        ]
        return writer(self.plan.obs_spec, targets, "obs")


class _Outbox:
    """Stands in for an object array that lives in the caller."""

    def __init__(self, encoder: Encoder, array: str, index: int, leaf: Leaf) -> None:
        self.encoder, self.array, self.index, self.leaf = encoder, array, index, leaf

    def __setitem__(self, cell: int, value: Any) -> None:
        reference = self.encoder.refer(value, "obs", self.leaf.path)
        self.encoder.mail.observations.append((self.array, self.index, cell, reference))


def _is_discrete(leaf: Leaf) -> bool:
    return leaf.numeric and not leaf.shape and not isinstance(leaf.space, gym.spaces.Box)


def action_reader(spec: Tree, arrays: list[np.ndarray]) -> Callable[[int], Tree]:
    """`read(cell)`. The action is a copy: an environment may keep it, or change it."""

    def reader(leaf: Leaf, array: np.ndarray) -> Callable[[int], Any]:
        if _is_discrete(leaf):
            return lambda cell: array[cell]
        if not leaf.numeric:
            return lambda cell: copy.deepcopy(array[cell])
        if leaf.shape:
            return lambda cell: array[cell].copy()
        return lambda cell: np.array(array[cell])

    readers = [reader(leaf, by_cell(array)) for leaf, array in zip(tree.leaves(spec), arrays, strict=True)]
    if isinstance(spec, Leaf):
        return readers[0]
    return lambda cell: tree.unflatten(spec, [read(cell) for read in readers])
