"""Keeps a run whole when it is interrupted.

SIGINT and SIGTERM wait until the work in hand is safe, and neither a kill, a power cut nor a full disk leaves a file
half written. Workers import this module for `shelter`, so it must not import torch.
"""

import _thread
import ctypes
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from briskrl.machine import rename


@contextmanager
def deferred_signals(notice: str) -> Iterator[list[int]]:
    """Gives a list that gains the first signal, which is delivered on leaving. A second SIGINT is not held."""
    caught: list[int] = []
    # On a terminal, a new line would throw the live display out of step.
    line = f"\r\x1b[Kbriskrl: {notice} " if os.isatty(2) else f"briskrl: {notice}\n"
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    # None is a handler from outside Python, which could not be put back.
    handlers: dict[int, Any] = {number: signal.getsignal(number) for number in numbers}
    handlers = {number: old for number, old in handlers.items() if old not in (signal.SIG_IGN, None)}

    def catch(number: int, _: Any) -> None:
        # Schedulers and `timeout` may send SIGTERM twice. Only a person's second Ctrl-C means "now".
        if caught and number == signal.SIGINT:
            raise KeyboardInterrupt
        if not caught:
            caught.append(number)
            with suppress(OSError):  # not `print`, which the signal may have interrupted
                os.write(2, line.encode())

    for number in handlers:
        signal.signal(number, catch)
    try:
        with _unbroken_waits(signal.SIGINT in handlers):
            yield caught
    finally:
        for number, old in handlers.items():
            if signal.getsignal(number) is catch:
                signal.signal(number, old)
    if caught and handlers[caught[0]] == signal.SIG_DFL:
        raise SystemExit(128 + caught[0])  # unlike the default action, this closes what is open
    if caught:
        signal.raise_signal(caught[0])


@contextmanager
def _unbroken_waits(wanted: bool) -> Iterator[None]:
    """On Windows, has the first Ctrl-C run its handler and nothing else.

    Python's own way also ends a wait on a pipe or a semaphore with InterruptedError, whatever the handler does.
    """
    if sys.platform == "win32" and wanted:
        presses = []

        @ctypes.WINFUNCTYPE(ctypes.c_int, ctypes.c_uint)
        def on_event(event: int) -> bool:
            if event != signal.CTRL_C_EVENT or presses:
                return False
            presses.append(event)
            _thread.interrupt_main()
            return True

        install = ctypes.WinDLL("kernel32").SetConsoleCtrlHandler
        install(on_event, True)
        try:
            yield
        finally:
            install(on_event, False)
    else:
        yield


def shelter(owner: int, env: Any) -> Any:
    """A wrapper that keeps a worker alive for the checkpoint when SIGTERM goes to every process of a job.

    It ends with the process `owner`. An ignored signal would stay ignored in the programs that it starts.
    """
    in_worker = os.getpid() != owner and threading.current_thread() is threading.main_thread()
    if in_worker and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, lambda *_: None)
    return env


def write_synced(path: Path, data: bytes) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def replace_file(path: Path, content: str | bytes, then: str = "resume the run") -> None:
    """`path` holds either what it did or all of `content`."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        with writing(path, then):
            write_synced(partial, content.encode() if isinstance(content, str) else content)
            rename(partial, path)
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
def writing(path: Path, then: str = "resume the run") -> Iterator[None]:
    """Explains a failure to write `path`, and says what to do `then`."""
    try:
        yield
    except OSError as error:
        raise OSError(
            error.errno,
            f"Could not write {path}: {error.strerror}. What was saved before is intact: free some disk space or fix "
            f"the cause, then {then}.",
        ) from error
