"""Infos as fixed-size records in shared memory, and non-numeric values as references into a table.

An info's *layout* is its keys, types and shapes. A record holds the numbers of one info; a layout and each
distinct non-numeric value cross to the caller once, as `Mail`.
"""

import contextlib
import copy
import hashlib
import pickle
import struct
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from briskrl import specs, tree
from briskrl.envs import transport
from briskrl.envs.columns import Cells, Column, put_masked
from briskrl.tree import Path

RECORD_BYTES = 256  # a longer record goes into the table, and leaves its reference here
TABLE_BYTES = 4_000_000  # past this, the table starts afresh with the next rollout

_REFERENCE = struct.Struct("=q")
_INT64 = range(-(2**63), 2**63)
_IMMUTABLE = {str, bytes, type(None), np.bool_}
_STRUCT_CODES = {
    bool: "?",
    int: "q",
    float: "d",
    np.bool_: "?",
    np.float16: "e",
    np.float32: "f",
    np.float64: "d",
    np.int8: "b",
    np.int16: "h",
    np.int32: "i",
    np.int64: "q",
    np.uint8: "B",
    np.uint16: "H",
    np.uint32: "I",
    np.uint64: "Q",
}


class Pickled(bytes):
    """A snapshot of a mutable value. Each reader gets a copy of its own."""


def thaw(entry: Any) -> Any:
    return pickle.loads(entry) if type(entry) is Pickled else entry


@dataclass(eq=False)
class Mail:
    """What shared memory cannot carry, since the last mail."""

    fresh_table: bool = False
    entries: dict[int, Any] = field(default_factory=dict)
    observations: list[tuple[str, int, int, int]] = field(
        default_factory=list
    )  # array, leaf, cell, reference


class Layout:
    """The keys of an info, each as `(path, kind)`. A kind is `dict`, `object`, a scalar type or (dtype, shape)."""

    def __init__(self, keys: Sequence[tuple[Path, Any]]) -> None:
        self.keys = keys
        kinds = [np.int64 if kind is object else kind for _, kind in keys if kind is not dict]
        self.dtype = np.dtype([("", kind) for kind in kinds])
        self.format = "=" + "".join(
            _STRUCT_CODES.get(kind) or f"{np.dtype(kind).itemsize}s" for kind in kinds
        )
        # From the content, so that the records of all workers with this layout decode in one pass.
        digest = hashlib.blake2b(repr(keys).encode(), digest_size=8).digest()
        self.reference = -1 - int.from_bytes(digest) // 2

    def rows(self, records: np.ndarray) -> np.ndarray:
        """`[cells, RECORD_BYTES]` bytes, seen as `[cells]` of `dtype`."""
        return np.ndarray(len(records), self.dtype, records, strides=RECORD_BYTES)


@dataclass(frozen=True)
class Sheet:
    """A block's `layouts` and `records`, flat. With `box_bools`, an `np.bool_` counts as an object."""

    layouts: memoryview
    records: memoryview
    box_bools: bool


class Encoder:
    """The environments' side. `local` says that they live in the caller's process.

    Most infos are the last one's scalars again. Their values wait in a list, since packing many in a row costs a
    third of packing each between two steps of a simulator.
    """

    def __init__(self, local: bool) -> None:
        self.local = local
        self.mail = Mail()
        self.table_bytes = 0
        self.references: dict[Any, int] = {}
        self.packers: dict[Any, tuple[int, struct.Struct]] = {}
        self.latest = 0, _REFERENCE
        self.forget()
        # A restarted worker must not reuse the references of the one before it.
        self.last_reference = time.time_ns()

    def forget(self) -> None:
        """Drops what waits, and expects nothing of the next info."""
        self.expected: list[tuple[Any, type]] = []
        self.cells: list[int] = []
        self.values: list[Any] = []

    def write(self, sheet: Sheet, cell: int, info: dict[Any, Any]) -> None:
        """Records an info that is not empty, by the next `flush` at the latest."""
        if len(info) == len(self.expected):
            values = self.values
            for key, kind in self.expected:
                value = info[key] if key in info else None  # noqa: SIM401 (no call, unlike `get`)
                if type(value) is not kind:
                    del values[len(self.cells) * len(info) :]
                    break
                values.append(value)
            else:
                self.cells.append(cell)
                return
        keys, known = self._pack(sheet, cell, info)
        if known[1].size <= RECORD_BYTES and all(kind in _STRUCT_CODES for _, kind in keys):
            self.flush(sheet)
            self.expected, self.latest = [(path[0], kind) for path, kind in keys], known

    def flush(self, sheet: Sheet) -> None:
        (reference, packer), layouts, records = self.latest, sheet.layouts, sheet.records
        rows = zip(*[iter(self.values)] * len(self.expected), strict=True)
        for cell, values in zip(self.cells, rows, strict=True):
            try:
                packer.pack_into(records, cell * RECORD_BYTES, *values)
                layouts[cell] = reference
            except struct.error:  # an int past 64 bits
                self._pack(sheet, cell, {key: x for (key, _), x in zip(self.expected, values, strict=True)})
        self.cells, self.values = [], []

    def _pack(self, sheet: Sheet, cell: int, info: dict[Any, Any]) -> tuple[Any, tuple[int, struct.Struct]]:
        """Writes the record of any info. Returns its layout's keys, and their entry in `packers`."""
        keys: list[tuple[Path, Any]] = []
        values: list[Any] = []
        self._walk(info, (), keys, values, sheet.box_bools)
        sheet.layouts[cell], packer = known = self.packers.get(tuple(keys)) or self._learn(tuple(keys))
        if packer.size > RECORD_BYTES:
            _REFERENCE.pack_into(sheet.records, cell * RECORD_BYTES, self._enter(packer.pack(*values)))
        else:
            packer.pack_into(sheet.records, cell * RECORD_BYTES, *values)
        return keys, known

    def _walk(
        self, info: dict[Any, Any], prefix: Path, keys: list[Any], values: list[Any], box: bool
    ) -> None:
        for key, value in info.items():
            path, kind = (*prefix, key), type(value)
            if kind is np.ndarray and value.dtype.kind in "biufc":
                keys.append((path, (value.dtype, value.shape)))
                values.append(value.tobytes())
            elif value in _INT64 if kind is int else kind in _STRUCT_CODES and not (box and kind is np.bool_):
                keys.append((path, kind))
                values.append(value)
            elif isinstance(value, dict):
                tree.check_depth(path)
                keys.append((path, dict))
                self._walk(value, path, keys, values, box)
            else:
                keys.append((path, object))
                values.append(self.refer(value, "info", path))

    def _learn(self, keys: tuple[tuple[Path, Any], ...]) -> tuple[int, struct.Struct]:
        layout = Layout(keys)
        self.mail.entries[layout.reference] = layout
        self.table_bytes += 1000 * len(keys)
        self.packers[keys] = layout.reference, struct.Struct(layout.format)
        return self.packers[keys]

    def refer(self, value: Any, root: str, path: Path) -> int:
        """The reference of `value` as it is now. An equal value seen before is not sent again."""
        if type(value) not in _IMMUTABLE:
            try:
                value = Pickled(pickle.dumps(value))
            except Exception:
                if self.local:
                    with contextlib.suppress(Exception):
                        value = copy.deepcopy(value)
                    return self._enter(value)
                value = _pickle_code(value, tree.name(root, path))
        key = type(value), value
        return self.references.get(key) or self.references.setdefault(key, self._enter(value))

    def _enter(self, entry: Any) -> int:
        self.last_reference += 1
        self.mail.entries[self.last_reference] = entry
        self.table_bytes += 200 + (len(entry) if isinstance(entry, str | bytes) else 0)
        return self.last_reference

    def trim(self) -> None:
        """Bounds the table. Only for a moment when the caller has read every record."""
        if self.table_bytes > TABLE_BYTES:
            self.table_bytes, self.references, self.packers = 0, {}, {}
            self.forget()
            self.mail.fresh_table = True

    def take_mail(self) -> Mail | None:
        mail = self.mail
        if not (mail.entries or mail.observations or mail.fresh_table):
            return None
        self.mail = Mail()
        return mail


def _pickle_code(value: Any, name: str) -> Pickled:
    try:
        return Pickled(transport.pack_reply(value))
    except Exception as error:
        raise specs.SpaceMismatch(
            f"{name}, which cannot be pickled to leave its worker ({error}): leave it out, as `info_keys` "
            "does, or use workers=0"
        ) from None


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
            references = records[cells, : _REFERENCE.size].view(np.int64)[:, 0]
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
