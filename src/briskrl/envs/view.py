"""How a shard writes its steps into a block, and reads its actions from it."""

import copy
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from briskrl import tree
from briskrl.envs.block import Block, writer
from briskrl.envs.records import RECORD_BYTES, Encoder
from briskrl.specs import Leaf


class View:
    """One shard's access to a block, by cell. Memoryviews take a scalar three times faster than arrays do."""

    def __init__(self, block: Block, ids: range, encoder: Encoder) -> None:
        self.block, self.plan, self.encoder = block, block.plan, encoder
        self.reward, self.terminated, self.truncated, self.ends, self.layouts, self.records = (
            array.reshape(-1).data
            for array in (block.reward, *block.flags[:2], block.ends, block.layouts, block.records)
        )
        self.put_obs, self.put_final = self._writer("obs"), self._writer("final")
        self.actions = action_reader(self.plan.action_spec, block.action, len(ids))
        self.sparse = [array[..., ids.start : ids.stop] for array in (block.flags, block.layouts, block.ends)]

    def clear(self) -> None:
        """Zeroes what a step writes only when there is something to say."""
        for array in self.sparse:
            array.fill(0)

    def put_info(self, cell: int, info: dict[Any, Any]) -> None:
        if (keys := self.plan.info_keys) is not None:
            info = {key: info[key] for key in keys if key in info}
        write, boxed = self.encoder.write, self.plan.for_gymnasium
        self.layouts[cell] = write(info, self.records, cell * RECORD_BYTES, boxed) if info else 0

    def _writer(self, name: str) -> Callable[[int, Any], None]:
        targets = [
            _cells(array) if leaf.numeric else _Outbox(self.encoder, name, index, leaf)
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


def _cells(array: np.ndarray) -> np.ndarray:
    return array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])


def action_reader(spec: Any, arrays: list[np.ndarray], count: int) -> Callable[[int], Any]:
    """`read(cell)`, which gives `count` actions. They are copies: an environment may keep or change its own."""

    def reader(leaf: Leaf, array: np.ndarray) -> Callable[[int], Any]:
        if not leaf.numeric:
            return lambda cell: copy.deepcopy(array[cell : cell + count])
        if isinstance(leaf.space, gym.spaces.Box) and not leaf.shape:
            return lambda cell: [np.array(value) for value in array[cell : cell + count]]
        return lambda cell: array[cell : cell + count].copy()

    readers = [reader(leaf, _cells(array)) for leaf, array in zip(tree.leaves(spec), arrays, strict=True)]
    if isinstance(spec, Leaf):
        return readers[0]

    def read(cell: int) -> list[Any]:
        batches = [read_leaf(cell) for read_leaf in readers]
        return [tree.unflatten(spec, [batch[i] for batch in batches]) for i in range(count)]

    return read
