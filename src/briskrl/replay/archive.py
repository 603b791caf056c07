"""A buffer's file: a zip of `buffer.json` and, for each column, its raw rows or its objects as JSON.

JSON holds the plain values as they are. Anything else is `{tag: content}`, with the tags of `_Writer.encode`.
"""

import base64
import errno
import json
import os
import pickle
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from briskrl import specs
from briskrl.replay.storage import Column, chunks, row_bytes

FORMAT = "briskrl.ReplayBuffer"
VERSION = 1
_MANIFEST = "buffer.json"


@dataclass
class Filled:
    """The first `rows` of a column, to be saved piece by piece. It is read back as a `Saved`."""

    column: Column
    rows: int


class Refused(ValueError):
    """A sound file that may not be loaded. The message completes its name."""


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
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def read(path: Path, allow_pickle: bool) -> Iterator[dict[str, Any]]:
    try:
        with zipfile.ZipFile(path) as archive:
            manifest = json.loads(archive.read(_MANIFEST))
            if manifest["format"] != FORMAT:
                raise ValueError(f"its format is {manifest['format']!r}")
            if manifest["version"] > VERSION:
                raise Refused(
                    f"has format version {manifest['version']}, and this briskrl reads up to {VERSION}. "
                    "Upgrade briskrl."
                )
            yield _Reader(archive, allow_pickle).decode(manifest["state"])
    except Refused as error:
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
        # Exact types, since a subclass would come back as its parent.
        kind = type(value)
        if value is None or kind in (bool, int, float, str):
            return value
        if kind is list:
            return [self.encode(item) for item in value]
        if kind is tuple:
            return {"tuple": self.encode(list(value))}
        if kind is dict:
            return {"dict": [self.encode(list(item)) for item in value.items()]}
        if kind is bytes:
            return {"bytes": base64.b64encode(value).decode()}
        if isinstance(value, np.generic):
            return {"scalar": self.encode(np.asarray(value))}
        if kind is np.ndarray:
            data = value.ravel().tolist() if value.dtype.hasobject else value.tobytes()
            return {"array": self.encode([dtype_to_descr(value.dtype), value.shape, data])}
        if kind is Filled:
            return {"column": self.encode(self._store(value.column, value.rows))}
        if not self.allow_pickle:
            raise ValueError(
                f"The buffer holds a {kind.__name__}, which JSON cannot. Pass allow_pickle=True to both save "
                "and load, or keep that value out of the buffer."
            )
        return {"pickle": self.encode(pickle.dumps(value))}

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
        if isinstance(value, list):
            return [self.decode(item) for item in value]
        if not isinstance(value, dict):
            return value
        [(tag, content)] = value.items()
        match tag, self.decode(content):
            case "tuple", items:
                return tuple(items)
            case "dict", items:
                return dict(items)
            case "bytes", text:
                return base64.b64decode(text)
            case "scalar", array:
                return array[()]
            case "array", [descr, shape, bytes(data)]:
                return np.frombuffer(data, descr_to_dtype(descr)).reshape(shape).copy()
            case "array", [_, shape, items]:
                return specs.objects(items).reshape(shape)
            case "column", [name, rows, shape, descr]:
                return Saved(self, name, rows, shape, descr_to_dtype(descr))
            case "pickle", data if self.allow_pickle:
                return pickle.loads(data)
            case "pickle", _:
                raise Refused(
                    "holds pickles, which can run any code. If you trust it, pass allow_pickle=True."
                )
        raise ValueError(f"unknown tag {tag!r}")


@dataclass
class Saved:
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
                data = file.read(len(slots) * row_bytes(column))
                column[slots] = np.frombuffer(data, self.dtype).reshape(len(slots), *self.shape)
