"""A buffer's file: a zip of `buffer.json` and, for each column, its raw rows or its objects as JSON."""

import errno
import json
import math
import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from briskrl import jsonable
from briskrl.machine import rename
from briskrl.replay.storage import Column, chunks

FORMAT = "briskrl.ReplayBuffer"
VERSION = 1
_MANIFEST = "buffer.json"


@dataclass
class ColumnToSave:
    """The first `rows` of a column, to be saved piece by piece. It is read back as a `SavedColumn`."""

    column: Column
    rows: int


def write(path: Path, state: dict[str, Any], allow_pickle: bool) -> None:
    """Replaces `path` only when all of `state` is on the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.partial")
    try:
        with partial.open("wb") as file:
            with zipfile.ZipFile(file, "w") as archive:
                encoded = _Writer(archive, allow_pickle).encode(state)
                archive.writestr(
                    _MANIFEST, json.dumps({"format": FORMAT, "version": VERSION, "state": encoded})
                )
            file.flush()
            os.fsync(file.fileno())
        rename(partial, path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def read(path: Path, allow_pickle: bool) -> Iterator[dict[str, Any]]:
    try:
        with zipfile.ZipFile(path) as archive:
            manifest = json.loads(archive.read(_MANIFEST))
            if manifest["format"] != FORMAT:
                raise ValueError(f"its format is {manifest['format']!r}")
            jsonable.check_version(manifest["version"], VERSION)
            yield _Reader(archive, allow_pickle).decode(manifest["state"])
    except jsonable.Refused as error:
        raise ValueError(f"{path} {error}") from None
    except (zipfile.BadZipFile, EOFError, LookupError, TypeError, ValueError, RuntimeError, OSError) as error:
        if isinstance(error, OSError) and error.errno != errno.EINVAL:  # That one is a seek to a bad offset.
            raise
        raise ValueError(
            f"{path} is cut short, damaged, or not a saved ReplayBuffer ({error}). "
            "Load a whole file that ReplayBuffer.save wrote."
        ) from error


@dataclass
class _Writer:
    archive: zipfile.ZipFile
    allow_pickle: bool

    def encode(self, value: Any) -> Any:
        def special(item: Any) -> tuple[str, Any] | None:
            return ("column", self._store(item.column, item.rows)) if type(item) is ColumnToSave else None

        try:
            return jsonable.encode(value, special, self.allow_pickle)
        except jsonable.Unstorable as error:
            raise ValueError(
                f"The buffer {error} Pass allow_pickle=True to both save and load, or keep that value out "
                "of the buffer."
            ) from None

    def _store(self, column: Column, rows: int) -> list[Any]:
        name = f"columns/{len(self.archive.filelist)}"
        with self.archive.open(name, "w", force_zip64=True) as file:
            for slots in chunks(column, rows):
                values = column.take(slots, 0)
                if column.dtype.hasobject:
                    file.write(json.dumps(self.encode(values)).encode() + b"\n")
                else:
                    file.write(values.tobytes())
        return [name, rows, column.shape[1:], dtype_to_descr(column.dtype)]


@dataclass
class _Reader:
    archive: zipfile.ZipFile
    allow_pickle: bool

    def decode(self, value: Any) -> Any:
        def column(content: list[Any]) -> SavedColumn:
            name, rows, shape, descr = content
            return SavedColumn(self, name, rows, shape, descr_to_dtype(descr))

        return jsonable.decode(value, {"column": column}, self.allow_pickle)


@dataclass
class SavedColumn:
    """A column in an open archive, which has not been read yet."""

    reader: _Reader
    name: str
    rows: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def read_into(self, column: Column) -> None:
        with self.reader.archive.open(self.name) as file:
            if self.dtype.hasobject:
                start = 0
                for line in file:
                    values = self.reader.decode(json.loads(line))
                    column[np.arange(start, start + len(values))] = values
                    start += len(values)
                return
            for slots in chunks(column, self.rows):
                data = file.read(len(slots) * math.prod(self.shape) * self.dtype.itemsize)
                column[slots] = np.frombuffer(data, self.dtype).reshape(len(slots), *self.shape)
