"""The caller's side of `records`: from a block's records to infos as Gymnasium batches them."""

from typing import Any

import numpy as np

from briskrl import specs
from briskrl.envs.columns import Cells, Column, put_masked
from briskrl.envs.records import RECORD_BYTES, thaw
from briskrl.tree import Path


class Reader:
    """Gives the batched info of some cells of a block, whatever they hold at the time.

    While the cells keep one layout of numbers, the info is a copy of views into their records.
    """

    def __init__(self, layouts: np.ndarray, records: np.ndarray, tables: list[dict[int, Any]]) -> None:
        self.layouts, self.records, self.tables = layouts, records, tables
        self.known = bytes(layouts.nbytes)
        self.views: dict[Any, Any] = {}

    def read(self) -> dict[Any, Any]:
        if (layouts := self.layouts.tobytes()) != self.known:
            if (views := self._views()) is None:
                column = Column()
                self.add_to(column, True)
                return column.build(self.layouts.shape)
            self.known, self.views = layouts, views
        return _copied(self.views) if self.views else {}

    def add_to(self, column: Column, where: Any) -> None:
        """Adds the infos to `column`, as far as the flat mask `where` allows."""
        _decode(column, self.layouts.reshape(-1) * where, self.records, self.tables)

    def _views(self) -> dict[Any, Any] | None:
        reference = int(self.layouts.flat[0])
        if (self.layouts != reference).any():
            return None
        if not reference:
            return {}
        layout = self.tables[0][reference]
        if layout.dtype.itemsize > RECORD_BYTES or any(kind is object for _, kind in layout.keys):
            return None
        rows = layout.rows(self.records).reshape(self.layouts.shape)
        fields, everywhere = iter(layout.dtype.names), np.ones(rows.shape, bool)
        dicts: dict[Path, dict[Any, Any]] = {(): {}}
        for path, kind in layout.keys:
            values = dicts.setdefault(path, {}) if kind is dict else rows[next(fields)]
            put_masked(dicts[path[:-1]], path[-1], values, everywhere)
        return dicts[()]


def _copied(views: dict[Any, Any]) -> dict[Any, Any]:
    return {key: _copied(x) if type(x) is dict else x.copy() for key, x in views.items()}


def _decode(into: Column, layouts: np.ndarray, records: np.ndarray, tables: list[dict[int, Any]]) -> None:
    """Adds records to `into`. `layouts` is `[cells]`, with 0 for none; `tables` has each environment's table."""
    distinct = dict.fromkeys(layouts.tolist())
    everywhere = np.arange(len(layouts))
    for reference in filter(None, distinct):
        positions = everywhere if len(distinct) == 1 else np.flatnonzero(layouts == reference)
        cells: Cells = slice(None) if len(distinct) == 1 else positions
        layout = tables[positions[0] % len(tables)][reference]
        if layout.dtype.itemsize > RECORD_BYTES:
            references = records.view(np.int64)[cells, 0]
            rows = np.frombuffer(b"".join(_look_up(references, positions, tables)), layout.dtype)
        else:
            rows = layout.rows(records)[cells]
        fields = iter(layout.dtype.names)
        for path, kind in layout.keys:
            values = None if kind is dict else rows[next(fields)]
            if kind is object:
                values = specs.objects(map(thaw, _look_up(values, positions, tables)))
            into.add(path, cells, values)


def _look_up(references: Any, positions: np.ndarray, tables: list[dict[int, Any]]) -> list[Any]:
    owners = (positions % len(tables)).tolist()
    return [tables[owner][reference] for owner, reference in zip(owners, references.tolist(), strict=True)]
