"""What differs between machines: the cores and memory that this process may really use, and how files are renamed."""

import os
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_PROCESS_BYTES = 20 * 10**6  # the least that an interpreter with NumPy and Gymnasium keeps to itself


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _cgroups():
        match _numbers(group / "cpu.max", group / "cpu/cpu.cfs_quota_us", group / "cpu/cpu.cfs_period_us"):
            case [quota, period]:
                cores = min(cores, max(1, quota // period))
    return cores


def cpu_use() -> list[tuple[float, float]]:
    """Each limit on this process as a number of cores, with the CPU seconds that all programs have used of it."""
    times = psutil.cpu_times(percpu=True)
    ours = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(times))
    used_s = sum(t.user + t.system + getattr(t, "nice", 0) for core, t in enumerate(times) if core in ours)
    limits: list[tuple[float, float]] = [(len(ours), used_s)]
    for group in _cgroups():
        match _numbers(group / "cpu.max"):
            case [quota, period]:
                limits += [(quota / period, used_us / 1e6) for used_us in _numbers(group / "cpu.stat")[:1]]
    return limits


def free_memory() -> int:
    """Bytes that can still be allocated."""
    free, process = psutil.virtual_memory().available, psutil.Process()
    if hasattr(process, "rlimit") and (cap := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:  # `ulimit -v`
        free = min(free, cap - process.memory_info().vms)
    for group in _cgroups():
        for limit in _numbers(group / "memory.max", group / "memory/memory.limit_in_bytes"):
            free = min(free, limit - process.memory_info().rss)
    return free


def check_memory(what: str, nbytes: int, remedy: str) -> None:
    """Refuses an allocation that the system would grant now and kill the process for later."""
    if nbytes > (free := free_memory()):
        raise MemoryError(f"{what} needs {size(nbytes)} of memory, but {size(free)} is free. {remedy}")


def check_processes(name: str, count: int) -> None:
    check_memory(
        f"{name}={count:,}", count * _PROCESS_BYTES, f"Lower {name}: this machine has {usable_cores()} cores."
    )


def size(nbytes: float) -> str:
    return f"{nbytes / 1e9:,.1f} GB" if nbytes >= 1e9 else f"{nbytes / 1e6:,.1f} MB"


def rename(source: Path, target: Path) -> None:
    """Tries for two seconds on Windows, which refuses while a virus scanner or an indexer has either open."""
    for _ in range(40 if sys.platform == "win32" else 0):
        with suppress(PermissionError):
            return os.replace(source, target)
        time.sleep(0.05)
    os.replace(source, target)


def _cgroups() -> list[Path]:
    """This process's control group and its ancestors, any of which may set a limit."""
    lines = _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []
    own = Path(next((line.removeprefix("0::/") for line in lines if line.startswith("0::/")), ""))
    return [_CGROUP / group for group in (own, *own.parents)]


def _numbers(*files: Path) -> list[int]:
    """The numbers in those files that exist. "No limit" is written `max` or `-1`, and is left out."""
    return [
        int(word) for file in files if file.exists() for word in file.read_text().split() if word.isdigit()
    ]
