"""Infos on their way from the environments to the caller, through a block's shared memory.

An info's *layout* is its keys, types and shapes. The encoder packs the info's numbers into a fixed-size slot of
the block. A layout, and each distinct value that is not a number, goes into a *table* that the caller holds, and
the block has only a reference to it. So each of them crosses the pipe once, in a `TableUpdate`.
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
from briskrl.envs import infos, transport
from briskrl.envs.infos import Cells, Info, InfoBuilder
from briskrl.tree import Path

SLOT_BYTES = 256  # numbers that take more go into the table, and leave their reference in the slot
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


def value_of(entry: Any) -> Any:
    """The value that an entry of the table stands for."""
    return pickle.loads(entry) if type(entry) is Pickled else entry


@dataclass(eq=False)
class TableUpdate:
    """What shared memory could not carry, since the previous update."""

    clear_first: bool = False
    entries: dict[int, Any] = field(default_factory=dict)
    # For each observation that is not numeric: the name of its array in the block, its leaf, cell and reference.
    observations: list[tuple[str, int, int, int]] = field(default_factory=list)


class Layout:
    """The keys of an info, each as `(path, kind)`. A kind is `dict`, `object`, a scalar type or (dtype, shape)."""

    def __init__(self, keys: Sequence[tuple[Path, Any]]) -> None:
        self.keys = keys
        kinds = [np.int64 if kind is object else kind for _, kind in keys if kind is not dict]
        self.dtype = np.dtype([("", kind) for kind in kinds])
        self.format = "=" + "".join(
            _STRUCT_CODES.get(kind) or f"{np.dtype(kind).itemsize}s" for kind in kinds
        )
        # From the content, so that the infos of all workers with this layout decode in one pass.
        digest = hashlib.blake2b(repr(keys).encode(), digest_size=8).digest()
        self.reference = -1 - int.from_bytes(digest) // 2

    def rows(self, slots: np.ndarray) -> np.ndarray:
        """`[cells, SLOT_BYTES]` bytes, seen as `[cells]` of `dtype`."""
        return np.ndarray(len(slots), self.dtype, slots, strides=SLOT_BYTES)


@dataclass
class InfoArrays:
    """Where a block's infos go: its arrays of layouts and of slots, by cell."""

    layouts: np.ndarray
    slots: np.ndarray
    keys: tuple[Any, ...] | None  # those to keep, or None for all
    box_bools: bool  # whether an `np.bool_` counts as an object
    written: bool = True  # at first, perhaps by the worker that this one replaces


class Encoder:
    """The environments' side. `local` says that they live in the caller's process.

    Most infos are the last one's scalars again. Their values wait in a list, since packing many in a row costs a
    third of packing each between two steps of a simulator.
    """

    def __init__(self, local: bool) -> None:
        self.local = local
        self.update = TableUpdate()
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
        self.width = -1
        self.cells: list[int] = []
        self.values: list[Any] = []

    def write(self, arrays: InfoArrays, cell: int, info: Info) -> None:
        """Writes an info into its slot, by the next `flush` at the latest."""
        if len(info) == self.width and type(info) is dict:
            values = self.values
            try:
                for key, kind in self.expected:
                    value = info[key]
                    if type(value) is not kind:
                        break
                    values.append(value)
                else:
                    self.cells.append(cell)
                    return
            except KeyError:
                pass
            del values[len(self.cells) * self.width :]
        self._write_other(arrays, cell, info)

    def _write_other(self, arrays: InfoArrays, cell: int, info: Info) -> None:
        kept = info if arrays.keys is None else {key: info[key] for key in arrays.keys if key in info}
        if not kept:
            return
        if len(kept) < len(info):
            self.write(arrays, cell, kept)
            return
        keys, known = self._pack(arrays, cell, kept)
        if known[1].size <= SLOT_BYTES and all(kind in _STRUCT_CODES for _, kind in keys):
            self.flush(arrays)
            self.expected, self.width, self.latest = (
                [(path[0], kind) for path, kind in keys],
                len(keys),
                known,
            )

    def flush(self, arrays: InfoArrays) -> None:
        if not self.cells:
            return
        (reference, packer), count = self.latest, len(self.cells)
        try:
            packed = struct.Struct("=" + packer.format[1:] * count).pack(*self.values)
        except struct.error:  # an int past 64 bits
            values = iter(self.values)
            for cell in self.cells:
                self._pack(arrays, cell, {key: next(values) for key, _ in self.expected})
        else:
            cells = np.array(self.cells)
            arrays.slots[cells, : packer.size] = np.frombuffer(packed, np.uint8).reshape(count, -1)
            arrays.layouts[cells], arrays.written = reference, True
        self.cells, self.values = [], []

    def _pack(self, arrays: InfoArrays, cell: int, info: Info) -> tuple[Any, tuple[int, struct.Struct]]:
        """Writes any info at once. Returns its layout's keys, and their entry in `packers`."""
        keys: list[tuple[Path, Any]] = []
        values: list[Any] = []
        self._walk(info, (), keys, values, arrays.box_bools)
        arrays.written = True
        arrays.layouts[cell], packer = known = self.packers.get(tuple(keys)) or self._learn(tuple(keys))
        if packer.size > SLOT_BYTES:
            _REFERENCE.pack_into(arrays.slots[cell].data, 0, self._enter(packer.pack(*values)))
        else:
            packer.pack_into(arrays.slots[cell].data, 0, *values)
        return keys, known

    def _walk(self, info: Info, prefix: Path, keys: list[Any], values: list[Any], box: bool) -> None:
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
        self.update.entries[layout.reference] = layout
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
        self.update.entries[self.last_reference] = entry
        self.table_bytes += 200 + (len(entry) if isinstance(entry, str | bytes) else 0)
        return self.last_reference

    def trim(self) -> None:
        """Bounds the table. Only for a moment when the caller has read every info."""
        if self.table_bytes > TABLE_BYTES:
            self.table_bytes, self.references, self.packers = 0, {}, {}
            self.forget()
            self.update.clear_first = True

    def take_update(self) -> TableUpdate | None:
        update = self.update
        if not (update.entries or update.observations or update.clear_first):
            return None
        self.update = TableUpdate()
        return update


def _pickle_code(value: Any, name: str) -> Pickled:
    try:
        return Pickled(transport.pack_reply(value))
    except Exception as error:
        raise specs.SpaceMismatch(
            f"{name}, which cannot be pickled to leave its worker ({error}): pass info_keys without it, or use "
            "workers=0"
        ) from None


class Decoder:
    """The caller's side. It gives the batched info of some cells of a block, whatever they hold at the time.

    While the cells keep one layout of numbers, the info is a copy of views into their slots. `layouts` has
    the reference of each cell's layout, or 0 where there is no info, and `tables` has each environment's table.
    """

    def __init__(self, layouts: np.ndarray, slots: np.ndarray, tables: list[dict[int, Any]]) -> None:
        self.layouts, self.slots, self.tables = layouts, slots, tables
        self.known = bytes(layouts.nbytes)
        self.views: Info = {}

    def read(self) -> Info:
        if (layouts := self.layouts.tobytes()) != self.known:
            if (views := self._views()) is None:
                builder = InfoBuilder()
                self.add_to(builder, True)
                return builder.build(self.layouts.shape)
            self.known, self.views = layouts, views
        return _copied(self.views) if self.views else {}

    def add_to(self, builder: InfoBuilder, where: Any) -> None:
        """Adds the infos to `builder`, as far as the flat mask `where` allows."""
        layouts, tables = self.layouts.reshape(-1) * where, self.tables
        distinct = dict.fromkeys(layouts.tolist())
        everywhere = np.arange(len(layouts))
        for reference in filter(None, distinct):
            positions = everywhere if len(distinct) == 1 else np.flatnonzero(layouts == reference)
            cells: Cells = slice(None) if len(distinct) == 1 else positions
            layout = tables[positions[0] % len(tables)][reference]
            if layout.dtype.itemsize > SLOT_BYTES:
                references = self.slots.view(np.int64)[cells, 0]
                rows = np.frombuffer(b"".join(_look_up(references, positions, tables)), layout.dtype)
            else:
                rows = layout.rows(self.slots)[cells]
            fields = iter(layout.dtype.names)
            for path, kind in layout.keys:
                values = None if kind is dict else rows[next(fields)]
                if kind is object:
                    values = specs.objects(map(value_of, _look_up(values, positions, tables)))
                builder.add(path, cells, values)

    def _views(self) -> Info | None:
        reference = int(self.layouts.flat[0])
        if (self.layouts != reference).any():
            return None
        if not reference:
            return {}
        layout = self.tables[0][reference]
        if layout.dtype.itemsize > SLOT_BYTES or any(kind is object for _, kind in layout.keys):
            return None
        rows = layout.rows(self.slots).reshape(self.layouts.shape)
        fields, everywhere = iter(layout.dtype.names), np.ones(rows.shape, bool)
        dicts: dict[Path, Info] = {(): {}}
        for path, kind in layout.keys:
            values = dicts.setdefault(path, {}) if kind is dict else rows[next(fields)]
            infos.put(dicts[path[:-1]], path[-1], values, everywhere)
        return dicts[()]


def _copied(views: Info) -> Info:
    return {key: _copied(x) if type(x) is dict else x.copy() for key, x in views.items()}


def _look_up(references: Any, positions: np.ndarray, tables: list[dict[int, Any]]) -> list[Any]:
    owners = (positions % len(tables)).tolist()
    return [tables[owner][reference] for owner, reference in zip(owners, references.tolist(), strict=True)]
