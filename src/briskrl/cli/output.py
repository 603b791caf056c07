"""Keeps standard output for a command's own result, which a program may parse."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout


@contextmanager
def only_our_output() -> Iterator[None]:
    """What users' code and simulators print, from any process or language, goes to standard error."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
