"""The columns of `info`, whose keys come and go and whose types change from one rollout to the next."""

from typing import Any

import numpy as np

from briskrl import specs, tree
from briskrl.replay.storage import Column, Storage, blank, chunks, row_bytes
from briskrl.tree import Tree


class Infos:
    def __init__(self, storage: Storage, capacity: int) -> None:
        self.storage, self.capacity = storage, capacity
        self.columns: dict[Any, Tree] = {}

    def prepare(self, info: dict[Any, Tree], rows: int, filled: int) -> dict[Any, Tree]:
        """Adds and widens columns until they can hold `info`, and returns it with exactly their structure."""
        self.columns, values = self._fit(self.columns, info, rows, filled)
        return values

    def _fit(self, column: Tree, value: Tree, rows: int, filled: int) -> tuple[Tree, Tree]:
        if value is None:
            return column, tree.map(lambda leaf: blank((rows, *leaf.shape[1:]), leaf.dtype), column)
        if isinstance(value, dict) and isinstance(column, dict | None):
            column, value = column or {}, _with_masks(value, rows)
            pairs = {key: self._fit(column.get(key), value.get(key), rows, filled) for key in column | value}
            return {key: pair[0] for key, pair in pairs.items()}, {
                key: pair[1] for key, pair in pairs.items()
            }
        if not isinstance(value, np.ndarray):
            value = _as_objects(value, rows)
        if column is None:
            return self.new_column(value.shape[1:], value.dtype), value
        if isinstance(column, dict) or column.shape[1:] != value.shape[1:]:
            if isinstance(column, dict) or column.shape[1:] or not column.dtype.hasobject:
                slots = np.arange(filled)
                old = tree.map(lambda leaf: leaf.take(slots, 0), column)
                column = self.new_column((), np.dtype(object))
                column[slots] = _as_objects(old, filled)
            return column, _as_objects(value, rows)
        if column.dtype != value.dtype:
            column = self._widen(column, value, filled)
        return column, value

    def _widen(self, column: Column, value: np.ndarray, filled: int) -> Column:
        numeric = column.dtype.kind in "biufc" and value.dtype.kind in "biufc"
        dtype = np.promote_types(column.dtype, value.dtype) if numeric else np.dtype(object)
        stored = (column.take(slots, 0) for slots in chunks(column, filled))
        if _rounds(value, dtype) or (dtype != column.dtype and any(_rounds(old, dtype) for old in stored)):
            dtype = np.dtype(object)
        if dtype == column.dtype:
            return column
        wider = self.new_column(column.shape[1:], dtype)
        for slots in chunks(column, filled):
            wider[slots] = column.take(slots, 0)
        return wider

    def new_column(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Column:
        self.storage.check_room("A key of info", self.capacity * row_bytes(np.empty((0, *shape), dtype)))
        return self.storage.column((self.capacity, *shape), dtype)


def _rounds(values: np.ndarray, dtype: np.dtype[Any]) -> bool:
    """Whether `values` has integers that are too large for a float."""
    return values.dtype.kind in "iu" and dtype.kind in "fc" and bool((abs(values / 2**53) >= 1).any())


def is_mask(key: Any, info: dict[Any, Tree]) -> bool:
    return any(key == f"_{other}" for other in info)


def _with_masks(info: dict[Any, Tree], rows: int) -> dict[Any, Tree]:
    """Users' own arrays come without masks, and nothing else would tell a missing value from a zero."""
    masks = {f"_{key}" for key in info}
    bare = [key for key in info if key not in masks and f"_{key}" not in info]
    return info | {f"_{key}": np.ones(rows, bool) for key in bare}


def _as_objects(values: Tree, rows: int) -> np.ndarray:
    return specs.objects([_row(values, i) for i in range(rows)])


def _row(values: Tree, i: int) -> Any:
    if not isinstance(values, dict):
        return tree.map(lambda leaf: leaf[i], values)
    keys = [key for key in values if not is_mask(key, values)]
    return {key: _row(values[key], i) for key in keys if f"_{key}" not in values or values[f"_{key}"][i]}
