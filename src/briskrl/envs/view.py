"""How a shard writes its steps into a block, and reads its actions from it."""

import copy
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from briskrl import tree
from briskrl.envs.block import Block, writer
from briskrl.envs.records import RECORD_BYTES, UNCHANGING, Encoder, Mail
from briskrl.specs import Leaf
from briskrl.tree import Tree


class View:
    """One shard's access to a block, by cell. Memoryviews take a scalar three times faster than arrays do."""

    def __init__(self, block: Block, ids: range, encoder: Encoder) -> None:
        self.block, self.plan, self.encoder = block, block.plan, encoder
        self.reward, self.terminated, self.truncated, self.ends, self.layouts, self.records = (
            array.reshape(-1).data
            for array in (block.reward, *block.flags[:2], block.ends, block.layouts, block.records)
        )
        self.put_obs, self.put_final = self._writer("obs"), self._writer("final")
        plain = isinstance(self.plan.obs_spec, Leaf) and self.plan.obs_spec.numeric
        rows = _cells(block.obs[0]) if plain else None
        # What the inner loop needs. With `rows`, it writes an array of just the right kind itself.
        self.hot: tuple[Any, ...] = (
            action_reader(self.plan.action_spec, block.action),
            self.reward,
            None if self.plan.info_keys == () else self.put_info,
            *((None, None, None) if rows is None else (rows, np.dtype(rows.dtype.str), rows.shape[1:])),
        )
        self.waiting: list[tuple[int, dict[Any, Any]]] = []
        self.dirty = True
        self.sparse = [array[..., ids.start : ids.stop] for array in (block.flags, block.layouts, block.ends)]

    def clear(self) -> None:
        """Zeroes what a step writes only when there is something to say."""
        for array in self.sparse:
            array.fill(0)
        self.dirty = False
        self.waiting.clear()

    def put_info(self, cell: int, info: dict[Any, Any]) -> None:
        if (keys := self.plan.info_keys) is not None:
            info = {key: info[key] for key in keys if key in info}
            if not info:
                return
        self.dirty = True
        for value in info.values():
            if type(value) not in UNCHANGING:
                self._encode(cell, info)
                return
        # Encoding many in a row, later, costs a third of encoding each between two steps of a simulator.
        self.waiting.append((cell, dict(info)))

    def flush(self) -> Mail | None:
        """Completes the records, and returns what the caller needs to read them."""
        for cell, info in self.waiting:
            self._encode(cell, info)
        self.waiting.clear()
        return self.encoder.take_mail()

    def _encode(self, cell: int, info: dict[Any, Any]) -> None:
        if info:
            self.layouts[cell] = self.encoder.write(
                info, self.records, cell * RECORD_BYTES, self.plan.for_gymnasium
            )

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


def action_reader(spec: Tree, arrays: list[np.ndarray]) -> Callable[[int], Tree]:
    """`read(cell)`. The action is a copy: an environment may keep it, or change it."""

    def reader(leaf: Leaf, array: np.ndarray) -> Callable[[int], Any]:
        if not leaf.numeric:
            return lambda cell: copy.deepcopy(array[cell])
        if leaf.shape:
            return lambda cell: array[cell].copy()
        if isinstance(leaf.space, gym.spaces.Box):
            return lambda cell: np.array(array[cell])
        return lambda cell: array[cell]

    readers = [reader(leaf, _cells(array)) for leaf, array in zip(tree.leaves(spec), arrays, strict=True)]
    if isinstance(spec, Leaf):
        return readers[0]
    return lambda cell: tree.unflatten(spec, [read(cell) for read in readers])
