"""Other programs that keep every core busy."""

import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager

from benchmarks.tables import NotRun
from briskrl.machine import usable_cores

# It ends by itself when its time is up or its parent is gone, so that not even a killed benchmark leaves it behind.
LOOP = """
import os, sys, time
parent, end = int(sys.argv[1]), time.monotonic() + float(sys.argv[2])
print(flush=True)
while os.getppid() == parent and time.monotonic() < end:
    sum(range(100_000))
"""


@contextmanager
def every_core(limit_s=300):
    """Runs a busy loop for each core, and pins it there where the system allows."""
    command, loops = [sys.executable, "-c", LOOP, str(os.getpid()), str(limit_s)], []
    with ExitStack() as stack:
        for core in range(usable_cores()):
            loop = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(loop.kill)
            loops.append(loop)
            if sys.platform == "linux":
                os.sched_setaffinity(loop.pid, {sorted(os.sched_getaffinity(0))[core]})
            loop.stdout.readline()
        yield loops
        if any(loop.poll() is not None for loop in loops):
            raise NotRun(f"a busy loop ended before the row did; they last {limit_s} s")
