"""What a run's folder costs, and how fast the command answers."""

import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from time import perf_counter

import briskrl
from benchmarks.tables import Row, Table
from benchmarks.trainers.workloads import P
from briskrl.diagnostics.speed import rounds


def timed(function, *args, **kwargs):
    start = perf_counter()
    function(*args, **kwargs)
    return perf_counter() - start


def folder_cost(quick):
    """Totals and not medians, as a checkpoint falls in few rounds."""
    options = P.options | {"device": "cpu", "progress": False}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="build")))
        runs = {
            name: stack.enter_context(closing(briskrl.train_iter(P.algo, P.env, run_dir=path, **options)))
            for name, path in {"again": None, "none": None, "folder": folder}.items()
        }
        turns = {name: partial(timed, next, run) for name, run in runs.items()}
        first, spent = rounds(turns, 1), rounds(turns, 200)
        checkpoints = int(max((folder / "checkpoints").iterdir()).name.partition("-")[0])
    more = {name: f"{sum(seconds) / sum(spent['none']) - 1:+.1%}" for name, seconds in spent.items()}
    return {
        "Time with `run_dir`": more["folder"],
        "Noise: again without": more["again"],
        "Checkpoints": checkpoints,
        "Starting the folder, s": first["folder"][0] - first["none"][0],
    }


def help_time(arguments, quick):
    command = [sys.executable, "-m", "briskrl", *arguments.split()]
    return {"s": [timed(subprocess.run, command, capture_output=True, check=True) for _ in range(5)]}


TABLES = [
    Table(
        "folder",
        "The cost of a run's folder",
        """Three runs of workload P with the same seed take turns for 200 rollouts. One of them has a `run_dir`, and
writes CSV, TensorBoard events, recorded actions and the default checkpoints. The other two write nothing, so the
difference between them shows the noise.""",
        [Row("Workload P", measure=folder_cost, quick=False)],
        patience_s=240,
    ),
    Table(
        "help",
        "The command's help",
        "The time from launching the command until it has printed its help.",
        [
            Row(f"`briskrl {words}`", measure=partial(help_time, words))
            for words in ("--help", "train ppo --help")
        ],
    ),
]
