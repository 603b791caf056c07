"""Shared memory and semaphores that cannot outlive their processes, even after SIGKILL.

`multiprocessing`'s own need a tracker process, and keep their memory in /dev/shm, which containers cap at
64 MB. Here memory has no name at all, and a semaphore loses its name once both sides hold it.
"""

import _multiprocessing
import contextlib
import mmap
import os
import secrets
import sys
import tempfile
from collections.abc import Callable
from multiprocessing import reduction
from time import perf_counter
from typing import Any

_COUNTING, _MAX_COUNT = 1, 1024
_BURST = (False,) * 1000
_yield_core = getattr(os, "sched_yield", lambda: None)


class Memory:
    """Zeroed bytes that another process maps with `Memory(size, handle)`. Untouched pages cost nothing."""

    def __init__(self, size: int, handle: Any = None) -> None:
        self.size = size
        if sys.platform == "win32":
            self.handle = handle or f"briskrl-{secrets.token_hex(8)}"
            self.buffer = mmap.mmap(-1, size, tagname=self.handle)
        else:
            self.handle = _nameless_file(size) if handle is None else handle
            self.buffer = mmap.mmap(self.handle, size)

    def send(self, connection: Any) -> None:
        if sys.platform == "win32":
            connection.send(self.handle)
        else:
            reduction.send_handle(connection, self.handle, None)
        connection.send(self.size)

    @classmethod
    def receive(cls, connection: Any) -> "Memory":
        handle = connection.recv() if sys.platform == "win32" else reduction.recv_handle(connection)
        return cls(connection.recv(), handle)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        # The mapping stays until the last array on it is gone.
        if isinstance(getattr(self, "handle", None), int):
            close(self.handle)


def _nameless_file(size: int) -> int:
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("briskrl")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, size)
    return descriptor


def semaphore() -> Any:
    """A semaphore at zero. Unlike a flag in shared memory, it also orders the writes before it."""
    return _multiprocessing.SemLock(_COUNTING, 0, _MAX_COUNT, f"/briskrl-{secrets.token_hex(8)}", False)


def export(semaphore: Any) -> Any:
    """What another process passes to `adopt`."""
    if sys.platform == "win32":
        import _winapi

        return reduction.DupHandle(semaphore.handle, _winapi.DUPLICATE_SAME_ACCESS)
    return semaphore.name


def adopt(exported: Any) -> Any:
    if sys.platform == "win32":
        return _multiprocessing.SemLock._rebuild(exported.detach(), _COUNTING, _MAX_COUNT, None)
    semaphore = _multiprocessing.SemLock._rebuild(0, _COUNTING, _MAX_COUNT, exported)
    unlink(semaphore)
    return semaphore


def unlink(semaphore: Any) -> None:
    with contextlib.suppress(FileNotFoundError):
        _multiprocessing.sem_unlink(semaphore.name)


def spin(acquire: Callable[[bool], bool], seconds: float) -> bool:
    """Tries a semaphore for `seconds` without sleeping: waking up costs more than a CartPole step."""
    deadline = perf_counter() + seconds
    while not any(map(acquire, _BURST)):
        if perf_counter() > deadline:
            return False
        _yield_core()  # another program may have pushed the process that we wait for onto this core
    return True
