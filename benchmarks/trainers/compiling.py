"""What `compile=True` costs on a first run, and when it is repaid."""

import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial

from benchmarks.trainers.entry import training
from briskrl.diagnostics.speed import rate, rounds


def cost(workload, quick):
    """In a new process, since much of a first compilation is work that a process does once."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_cost, workload).result()


def _cost(workload):
    with ExitStack() as stack:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = stack.enter_context(tempfile.TemporaryDirectory())
        with ExitStack() as first:  # so that neither pays for imports that both need
            training("with_briskrl", workload)(first)
        turns, seconds = {}, {}
        for compiled in False, True:
            start = time.perf_counter()
            work = training("with_briskrl", workload, compile=compiled)(stack)
            seconds[compiled], turns[compiled] = time.perf_counter() - start, partial(rate, work, 0.15)
        speeds = rounds(turns, 15)
    gains = [compiled / eager for eager, compiled in zip(speeds[False], speeds[True], strict=True)]
    eager, gain, cost_s = (
        statistics.median(speeds[False]),
        statistics.median(gains),
        seconds[True] - seconds[False],
    )
    return {
        "Eager, steps/s": eager,
        "Compiled": eager * gain,
        "Gain": gains,
        "Compiling, s": cost_s,
        "Repaid after, steps": round(cost_s * eager / (1 - 1 / gain), -3) if gain > 1 else "never",
    }
