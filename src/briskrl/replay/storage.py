"""Where a buffer's columns live: in arrays, in memory-mapped files, or in lists."""

import math
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from briskrl import machine
from briskrl.errors import unknown

KINDS = ("array", "memmap", "list")
_CHUNK_BYTES = 2**23
_REMEDY = 'Lower the capacity, or pass storage="memmap" to use the disk.'


class ListColumn:
    """The part of an array's interface that a buffer uses, over rows that are allocated one by one."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.shape, self.dtype = shape, dtype
        self._rows = [blank((1, *shape[1:]), dtype)] * shape[0]

    def __len__(self) -> int:
        return len(self._rows)

    def __setitem__(self, slots: np.ndarray | slice, values: np.ndarray) -> None:
        for i, slot in enumerate(range(len(self))[slots] if isinstance(slots, slice) else slots.tolist()):
            self._rows[slot] = values[i : i + 1].astype(self.dtype)

    def take(self, slots: np.ndarray, axis: int) -> np.ndarray:
        rows = np.concatenate([self._rows[slot] for slot in slots.ravel().tolist()], axis)
        return rows.reshape(slots.shape + self.shape[1:])


Column: TypeAlias = np.ndarray | ListColumn


class Storage:
    def __init__(self, kind: str, path: str | None) -> None:
        if kind not in KINDS:
            raise unknown("storage", kind, KINDS)
        if path is not None and kind != "memmap":
            raise ValueError(
                f'path is the folder for memory-mapped files, and storage is "{kind}". '
                'Pass storage="memmap", or leave path out and call save(path) to keep the buffer.'
            )
        self.kind = kind
        self.folder = Path(path or tempfile.gettempdir()).expanduser()

    def check_room(self, what: str, nbytes: int) -> None:
        if self.kind != "memmap":
            machine.check_memory(what, nbytes, _REMEDY)
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        if nbytes > (free := shutil.disk_usage(self.folder).free):
            raise OSError(
                f"{what} needs {machine.size(nbytes)} of disk, but {machine.size(free)} is free in "
                f"{self.folder}. Lower the capacity, or give the memmap a path on a larger disk."
            )

    def column(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Column:
        return ListColumn(shape, dtype) if self.kind == "list" else self.array(shape, dtype)

    def array(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
        nbytes = math.prod(shape) * dtype.itemsize
        if self.kind != "memmap" or dtype.hasobject or not nbytes:
            try:
                return blank(shape, dtype)
            except MemoryError:
                raise MemoryError(
                    f"The buffer could not allocate another {machine.size(nbytes)} of memory. {_REMEDY}"
                ) from None
        # A file with no name cannot clash with another buffer's, and goes when the process does.
        with tempfile.TemporaryFile(dir=self.folder) as file:
            if hasattr(os, "posix_fallocate"):  # Else a disk that fills up later is a bus error.
                os.posix_fallocate(file.fileno(), 0, nbytes)
            return np.asarray(np.memmap(file, dtype, "r+", shape=shape))


def blank(shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
    """Zeros, which take no memory until they are written, or `None`s."""
    return np.empty(shape, dtype) if dtype.hasobject else np.zeros(shape, dtype)


def row_bytes(column: Column) -> int:
    return math.prod(column.shape[1:]) * column.dtype.itemsize


def chunks(column: Column, rows: int) -> Iterator[np.ndarray]:
    """The first `rows` slots, a few megabytes at a time, since a column may be larger than memory."""
    step = max(1, _CHUNK_BYTES // max(8, row_bytes(column)))
    for start in range(0, rows, step):
        yield np.arange(start, min(start + step, rows))


def copy_rows(source: Column, target: Column, rows: int) -> None:
    for slots in chunks(source, rows):
        target[slots] = source.take(slots, 0)
