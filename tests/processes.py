"""What a test must give back, and how it stops a process on each system."""

import gc
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

WINDOWS = sys.platform == "win32"
SIGKILL = signal.SIGTERM if WINDOWS else signal.SIGKILL  # Windows' `os.kill` always kills outright.
KILLED_CODE = int(SIGKILL) if WINDOWS else -SIGKILL
KILLED = f"exited with code {KILLED_CODE}" if WINDOWS else "was killed by SIGKILL"
_CTRL_C = """
import ctypes, sys
kernel = ctypes.windll.kernel32
kernel.FreeConsole()
assert kernel.AttachConsole(int(sys.argv[1]))
kernel.SetConsoleCtrlHandler(None, True)
assert kernel.GenerateConsoleCtrlEvent(0, 0)
"""


@contextmanager
def in_own_terminal(command, **options):
    """A running process, which is killed on leaving."""
    options |= {"creationflags": subprocess.CREATE_NO_WINDOW} if WINDOWS else {"start_new_session": True}
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def press_ctrl_c(pid):
    """Sends what a terminal does, to a process of `in_own_terminal`."""
    if WINDOWS:
        subprocess.run([sys.executable, "-c", _CTRL_C, str(pid)], check=True)
    else:
        os.killpg(pid, signal.SIGINT)


def descendants(pid=None):
    return psutil.Process(pid).children(recursive=True)


def running(processes):
    return [
        x for x in psutil.wait_procs(processes, 1)[1] if x.is_running() and x.status() != psutil.STATUS_ZOMBIE
    ]


def children():
    """Our descendants, apart from the tracker that `multiprocessing` keeps once another test has spawned."""
    if WINDOWS:  # It has no tracker and no zombies.
        return {process.pid for process in descendants()}
    found = set()
    for process in descendants():
        with suppress(psutil.NoSuchProcess):
            if process.status() == psutil.STATUS_ZOMBIE or "resource_tracker" not in " ".join(
                process.cmdline()
            ):
                found.add(process.pid)
    return found


def resources():
    gc.collect()
    maps = Path("/proc/self/maps").read_text().count("memfd:briskrl") if sys.platform == "linux" else 0
    # Windows' count of handles includes those that its libraries keep for themselves.
    return children(), 0 if WINDOWS else psutil.Process().num_fds(), maps
