"""Holds back SIGINT and SIGTERM until the work in hand is safe."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any


@contextmanager
def deferred(notice: str) -> Iterator[list[int]]:
    """Gives a list that gains the first signal, which is delivered on leaving. A second one is not held."""
    caught: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    # None is a handler from outside Python, which could not be put back.
    handlers: dict[int, Any] = {number: signal.getsignal(number) for number in numbers}
    handlers = {number: old for number, old in handlers.items() if old not in (signal.SIG_IGN, None)}

    def restore() -> None:
        for number, old in handlers.items():
            if signal.getsignal(number) is catch:
                signal.signal(number, old)

    def catch(number: int, _: Any) -> None:
        # Schedulers and `timeout` may send SIGTERM twice. Only a person's second Ctrl-C means "now".
        if caught and number == signal.SIGINT:
            raise KeyboardInterrupt
        caught.append(number)
        with suppress(OSError):  # not `print`, which the signal may have interrupted
            os.write(2, notice.encode())

    for number in handlers:
        signal.signal(number, catch)
    try:
        yield caught
    finally:
        restore()
    if caught and handlers[caught[0]] == signal.SIG_DFL:
        raise SystemExit(128 + caught[0])  # unlike the default action, this closes what is open
    if caught:
        signal.raise_signal(caught[0])
