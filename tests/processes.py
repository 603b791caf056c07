"""What a test must give back."""

import gc
from pathlib import Path

import psutil


def resources():
    gc.collect()
    maps = Path("/proc/self/maps").read_text().count("memfd:briskrl")
    return {p.pid for p in psutil.Process().children(recursive=True)}, psutil.Process().num_fds(), maps
