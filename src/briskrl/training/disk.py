"""Writes that a kill, a power cut or a full disk cannot leave half done."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def write(path: Path, data: bytes) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def replace(path: Path, text: str) -> None:
    """`path` holds either what it did or all of `text`."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        with explained(path):
            write(partial, text.encode())
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def sync_folder(folder: Path) -> None:
    """Puts the folder's list of names on the disk. Windows has no call for that."""
    if sys.platform != "win32":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(
            error.errno,
            f"Could not write {path}: {error.strerror}. What was saved before is intact: "
            "make room or mend the cause, then resume the run.",
        ) from error
