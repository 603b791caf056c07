"""Whether a run's speed and memory stay as they began."""

import statistics
from contextlib import ExitStack
from functools import partial
from itertools import pairwise

import psutil

from benchmarks.trainers.entry import advance, training
from briskrl.diagnostics.speed import rate, rounds


def flatness(workload, steps, quick):
    """A run's last tenth takes turns with the first tenth of its twin, so that the machine's drift hits both."""
    with ExitStack() as stack:
        old, young = (training("with_briskrl", workload)(stack) for _ in range(2))
        memory = {}
        for tenths, name in (6, "sixth"), (3, "ninth"):
            advance(old, steps * tenths / 10)
            memory[f"MB, {name} tenth"] = psutil.Process().memory_info().rss / 1e6
        turns = {"first": partial(rate, young, 0), "last": partial(rate, old, 0)}
        first, last = rounds(turns, steps // 10 // workload.turn_steps).values()
    ratios = [late / early for early, late in zip(first, last, strict=True)]
    return {"First tenth, steps/s": statistics.median(first), "Last tenth, as a ratio": ratios} | memory


def memory_growth(workload, steps, quick):
    """Resident memory along one run. The first tenth is its warm-up, in which the buffer must fill."""
    with ExitStack() as stack:
        work, memory = training("with_briskrl", workload)(stack), {}
        for before, after in pairwise([0, steps // 10, steps // 2, steps]):
            advance(work, after - before)
            memory[f"MB after {after:,} steps"] = psutil.Process().memory_info().rss / 1e6
    first, *_, last = memory.values()
    return memory | {"Growth, MB": f"{last - first:+.1f}"}
