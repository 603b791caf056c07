"""How every benchmark here measures: interleaved repeats, their median, and the machine that they ran on."""

import importlib.metadata
import platform
import statistics
import time
from pathlib import Path

from briskrl.machine import usable_cores


def rate(work, seconds):
    """Units per second of `work()`, which returns how many units it did."""
    units, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        units += work()
    return units / elapsed


def interleave(contenders, repeats):
    """Calls each of `contenders`, a dict of functions that return a figure, in turn. Returns the medians."""
    figures = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, measure in contenders.items():
            figures[name].append(measure())
    return {name: statistics.median(values) for name, values in figures.items()}


def table(header, rows):
    """A Markdown table."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def machine(*packages):
    """One line on the hardware, and the versions of `packages`."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    cpu = next(
        (line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine()
    )
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    return f"{usable_cores()} cores of {cpu}, {platform.system()}, Python {platform.python_version()}, {versions}"
