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


@dataclass
class Sheet:
    """Where a block's infos go: its `layouts` and `records`, by cell."""

    layouts: np.ndarray
    records: np.ndarray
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
        self.width = -1
        self.cells: list[int] = []
        self.values: list[Any] = []

    def write(self, sheet: Sheet, cell: int, info: dict[Any, Any]) -> None:
        """Records an info, by the next `flush` at the latest."""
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
        self._write_other(sheet, cell, info)

    def _write_other(self, sheet: Sheet, cell: int, info: dict[Any, Any]) -> None:
        kept = info if sheet.keys is None else {key: info[key] for key in sheet.keys if key in info}
        if not kept:
            return
        if len(kept) < len(info):
            self.write(sheet, cell, kept)
            return
        keys, known = self._pack(sheet, cell, kept)
        if known[1].size <= RECORD_BYTES and all(kind in _STRUCT_CODES for _, kind in keys):
            self.flush(sheet)
            self.expected, self.width, self.latest = (
                [(path[0], kind) for path, kind in keys],
                len(keys),
                known,
            )

    def flush(self, sheet: Sheet) -> None:
        if not self.cells:
            return
        (reference, packer), count = self.latest, len(self.cells)
        try:
            packed = struct.Struct("=" + packer.format[1:] * count).pack(*self.values)
        except struct.error:  # an int past 64 bits
            values = iter(self.values)
            for cell in self.cells:
                self._pack(sheet, cell, {key: next(values) for key, _ in self.expected})
        else:
            cells = np.array(self.cells)
            sheet.records[cells, : packer.size] = np.frombuffer(packed, np.uint8).reshape(count, -1)
            sheet.layouts[cells], sheet.written = reference, True
        self.cells, self.values = [], []

    def _pack(self, sheet: Sheet, cell: int, info: dict[Any, Any]) -> tuple[Any, tuple[int, struct.Struct]]:
        """Writes the record of any info. Returns its layout's keys, and their entry in `packers`."""
        keys: list[tuple[Path, Any]] = []
        values: list[Any] = []
        self._walk(info, (), keys, values, sheet.box_bools)
        sheet.written = True
        sheet.layouts[cell], packer = known = self.packers.get(tuple(keys)) or self._learn(tuple(keys))
        if packer.size > RECORD_BYTES:
            _REFERENCE.pack_into(sheet.records[cell].data, 0, self._enter(packer.pack(*values)))
        else:
            packer.pack_into(sheet.records[cell].data, 0, *values)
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
