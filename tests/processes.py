"""What a test must give back."""

import gc
from contextlib import suppress
from pathlib import Path

import psutil


def children():
    """Our descendants, apart from the tracker that `multiprocessing` keeps once another test has spawned."""
    found = set()
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if process.status() == psutil.STATUS_ZOMBIE or "resource_tracker" not in " ".join(
                process.cmdline()
            ):
                found.add(process.pid)
    return found


def resources():
    gc.collect()
    maps = Path("/proc/self/maps").read_text().count("memfd:briskrl")
    return children(), psutil.Process().num_fds(), maps
