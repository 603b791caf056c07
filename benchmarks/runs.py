"""What a run's folder costs workload P, and how fast `briskrl --help` answers.

python benchmarks/runs.py [--seconds 15]
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

from timing import machine, table
from training import WORKLOADS

import briskrl


def overhead(seconds):
    """Three runs of one seed take the same rounds in turn, so that they meet the same work and the same noise."""
    workload = WORKLOADS["P"]
    options = workload.ours | {"steps": 1e9, "eval_every_steps": 0, "device": "cpu", "progress": False}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=".")))
        folders = {"no folder": None, "no folder, again": None, "run_dir": folder}
        runs = {
            name: stack.enter_context(
                closing(briskrl.train_iter(workload.algo, workload.env, run_dir=path, **options))
            )
            for name, path in folders.items()
        }
        first = {name: timed(next, run) for name, run in runs.items()}
        # A round's row and checkpoint are written when the next is asked for, so the first checkpoint counts.
        spent, rounds = dict.fromkeys(runs, 0.0), 0
        while spent["no folder"] < seconds:
            names = list(runs)
            for name in names[rounds % 3 :] + names[: rounds % 3]:
                spent[name] += timed(next, runs[name])
            rounds += 1
        saved = int(max((folder / "checkpoints").iterdir()).name.partition("-")[0])
    steps = rounds * workload.ours["num_envs"] * workload.ours["rollout_steps"]
    rows = [[name, f"{steps / s:,.0f}", f"{s / spent['no folder'] - 1:+.1%}"] for name, s in spent.items()]
    print(table(["", "steps/s", "time"], rows))
    print(f"\n{rounds:,} rows and {saved} checkpoints were written.")
    print(f"Starting a folder took {first['run_dir'] - first['no folder, again']:.2f} s more, once.")


def timed(function, *args, **kwargs):
    start = time.perf_counter()
    function(*args, **kwargs)
    return time.perf_counter() - start


def help_times():
    for arguments in (["--help"], ["train", "ppo", "--help"]):
        command = [sys.executable, "-m", "briskrl", *arguments]
        seconds = statistics.median(
            timed(subprocess.run, command, capture_output=True, check=True) for _ in range(7)
        )
        print(f"briskrl {' '.join(arguments)}: {seconds:.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seconds", type=float, default=15, help="that each run trains for")
    overhead(parser.parse_args().seconds)
    help_times()
    print(f"\n{machine('torch', 'gymnasium', 'tensorboard')}")
