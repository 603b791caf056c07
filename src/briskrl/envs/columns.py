"""Infos of many environments and steps as Gymnasium batches them: an array and a `_key` mask for each key."""

import copy
import math
from typing import Any

import numpy as np

from briskrl import specs
from briskrl.tree import Path

Cells = np.ndarray | slice  # positions in the flattened batch


class Column:
    """Collects the values of one info key, or of the whole info, and builds arrays that lose none of them."""

    def __init__(self) -> None:
        self.pieces: list[tuple[Cells, np.ndarray]] = []
        self.dict_cells: list[Cells] = []
        self.members: dict[Any, Column] = {}

    def add(self, path: Path, cells: Cells, values: np.ndarray | None) -> "Column":
        """Puts `values` at `cells` under `path`. `None` stands for dicts, whose members are added after."""
        column = self
        for key in path:
            column = column.members.get(key) or column.members.setdefault(key, Column())
        if values is None:
            column.dict_cells.append(cells)
        else:
            column.pieces.append((cells, values))
        return column

    def build(self, shape: tuple[int, ...]) -> dict[Any, Any]:
        info: dict[Any, Any] = {}
        for key, member in self.members.items():
            mask = np.zeros(math.prod(shape), bool)
            for cells in member.dict_cells:
                mask[cells] = True
            for cells, _ in member.pieces:
                mask[cells] = True
            values = member._array(shape) if member.pieces else member.build(shape)
            put_masked(info, key, values, mask.reshape(shape))
        return info

    def _array(self, shape: tuple[int, ...]) -> np.ndarray:
        size = math.prod(shape)
        dtype = None if self.dict_cells else common_dtype([values for _, values in self.pieces])
        if dtype is not None:
            array = np.zeros((size, *self.pieces[0][1].shape[1:]), dtype)
            for cells, values in self.pieces:
                array[cells] = values
            return array.reshape(shape + array.shape[1:])
        array = np.full(size, None, object)
        for cells, values in self.pieces:
            array[cells] = specs.objects(values.copy())
        dicts = self.build((size,))
        for cells in self.dict_cells:
            array[cells] = specs.objects([row(dicts, cell) for cell in np.arange(size)[cells]])
        return array.reshape(shape)


def put_masked(info: dict[Any, Any], key: Any, values: Any, mask: np.ndarray) -> None:
    info[key] = values
    # If the environment has a key of that name itself, its values win over the mask.
    info.setdefault(f"_{key}", mask)


def common_dtype(arrays: list[np.ndarray]) -> np.dtype[Any] | None:
    """The numeric dtype that holds all these batches exactly, if there is one and their members' shapes agree."""
    first = arrays[0]
    if len(arrays) == 1:
        return first.dtype if first.dtype.kind in "biufc" else None
    dtypes = {array.dtype for array in arrays}
    if any(dtype.kind not in "biufc" for dtype in dtypes) or len({array.shape[1:] for array in arrays}) > 1:
        return None
    dtype = np.result_type(*dtypes)
    if dtype.kind in "fc":
        for array in arrays:
            if array.dtype.kind in "iu" and ((array > 2**53) | (array < -(2**53))).any():
                return None
    return dtype


def batch(values: Any, n: int) -> np.ndarray:
    """A copy of an array or list over environments. Anything else is one value for all `n` of them."""
    if not (isinstance(values, list) or (isinstance(values, np.ndarray) and values.ndim)):
        values = [values[()] if isinstance(values, np.ndarray) else values] * n
    if isinstance(values, list):
        numbers = all(isinstance(value, int | float | np.number | np.bool_) for value in values)
        values = np.array(values) if numbers else specs.objects(values)
    return values.copy() if values.dtype.kind in "biufc" else copy.deepcopy(values.astype(object))


def row(info: dict[Any, Any], index: Any) -> dict[Any, Any]:
    """One environment's own info, out of a batched one."""
    return {
        key: row(values, index) if isinstance(values, dict) else values[index]
        for key, values in info.items()
        if f"_{key}" in info and info[f"_{key}"][index]
    }
