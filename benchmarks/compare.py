"""Times the hot paths of two commits in turns, and exits with status 1 if the second is slower beyond the noise."""

import argparse
import io
import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import zipfile
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks import timing
from benchmarks.display import number
from benchmarks.hot_paths import ON_REQUEST, WORKLOADS
from benchmarks.runner import ROOT
from briskrl.diagnostics.speed import rounds

MARGIN = 1.03  # two processes of the same code differ by a little, in where their memory lies
RISK = 0.005  # of the true median lying beyond either end of its interval
TURN_S, LEAST_PAIRS, PATIENCE_S = 0.004, 16, 60


class Verdict(NamedTuple):
    """The median of the paired ratios of times, new to old, and its confidence interval."""

    low: float
    median: float
    high: float

    @property
    def word(self):
        return "SLOWER" if self.low > MARGIN else "faster" if self.high < 1 / MARGIN else "same"


def judge(old, new):
    """The interval of the sign test, which assumes no shape of the noise and is deaf to outliers."""
    ratios = sorted(after / before for before, after in zip(old, new, strict=True))
    n, outside, ways = len(ratios), 0, 1
    while ways / 2**n <= RISK:
        outside += 1
        ways += math.comb(n, outside)
    low, high = (ratios[outside - 1], ratios[-outside]) if outside else (0, math.inf)
    return Verdict(low, statistics.median(ratios), high)


def export(ref, folder):
    """Copies the source and examples of `ref`, or for None of the working tree, and returns what to put on the path."""
    if ref is None:
        for part in "src", "examples":
            shutil.copytree(ROOT / part, folder / part, ignore=shutil.ignore_patterns("__pycache__"))
    else:
        command = ["git", "archive", "--format=zip", "--end-of-options", ref]
        source, examples = (
            subprocess.run([*command, part], cwd=ROOT, capture_output=True)
            for part in ("src/briskrl", "examples")
        )
        if source.returncode:
            raise Failure(f"Git has no source at {ref!r}. Name a commit, a branch or a tag.")
        for archive in [source] if examples.returncode else [source, examples]:
            zipfile.ZipFile(io.BytesIO(archive.stdout)).extractall(folder)
    return folder / "src"


class Failure(Exception):
    pass


class Version:
    """A process that has loaded the briskrl in `source`."""

    def __init__(self, name, source):
        self.name = name
        env = os.environ | {"PYTHONPATH": str(source), "PYTHONHASHSEED": "0"}
        command, pipe = [sys.executable, "-m", "benchmarks.hot_paths"], subprocess.PIPE
        self.process = subprocess.Popen(
            command, cwd=ROOT, env=env, stdin=pipe, stdout=pipe, text=True, bufsize=1
        )
        if (loaded := self.hear()) != str(source / "briskrl"):
            self.close()
            raise Failure(f"{name} should load from {source}, but {loaded} came first.")

    def ask(self, workload, calls):
        print(json.dumps([workload, calls]), file=self.process.stdin)

    def hear(self):
        watchdog = threading.Timer(PATIENCE_S, self.process.kill)
        watchdog.start()
        try:
            line = self.process.stdout.readline()
        finally:
            watchdog.cancel()
        if not line:
            raise Failure(f"The process of {self.name} crashed, or gave no answer in {PATIENCE_S} s.")
        if "error" in (answer := json.loads(line)):
            raise Failure(f"In {self.name}, {answer['error']}")
        return answer["value"]

    def seconds(self, workload, calls):
        self.ask(workload, calls)
        return self.hear()[0]

    def close(self):
        self.process.kill()
        self.process.communicate()


def measure(versions, workload, seconds):
    """The times of a call in the old version and the new, which do the same calls in turn."""
    for version in versions:  # both set up at once
        version.ask(workload, 1)
    units = max(version.hear()[1] for version in versions)
    calls = math.ceil(TURN_S / units / min(version.seconds(workload, 3) for version in versions))
    turns = {side: partial(version.seconds, workload, calls) for side, version in enumerate(versions)}
    old, new, end = [], [], time.monotonic() + seconds
    while time.monotonic() < end or len(old) < LEAST_PAIRS:
        # Old, new, new, old make one pair, as a process is faster when it follows itself.
        for times, both in zip((old, new), rounds(turns, 2).values(), strict=True):
            times.append(statistics.mean(both))
    return old, new


def race(sources, workloads, seconds):
    """`{workload: (old times, new times)}`, from new processes."""
    with ExitStack() as stack:
        versions = [stack.enter_context(closing(Version(*source))) for source in sources]
        return {workload: measure(versions, workload, seconds) for workload in workloads}


def named(words):
    """The workloads whose names hold one of `words`, or without any the usual ones."""
    every = [*WORKLOADS, *ON_REQUEST]
    for word in words:
        if not any(word.lower() in name.lower() for name in every):
            raise Failure(f"No workload has {word!r} in its name. There are: {'; '.join(every)}.")
    return [name for name in every if any(word.lower() in name.lower() for word in words)] or list(WORKLOADS)


def compare(race, seconds, words=()):
    """The table's rows, and whether anything is slower. `race(workloads, seconds of each)` gives their times.

    A process can be unlucky for all its life, which no number of turns reveals. So the first pair of processes
    only names suspects, and a second pair takes a longer look at those.
    """
    times = race(named(words), seconds)
    suspects = [workload for workload, pairs in times.items() if judge(*pairs).median > MARGIN]
    if suspects:
        times |= race(suspects, seconds * min(4, len(WORKLOADS) / len(suspects)))
    rows = []
    for workload, (old, new) in times.items():
        verdict = judge(old, new)
        medians = [number(statistics.median(x) * 1e6) for x in (old, new)]
        change = f"{verdict.median - 1:+.1%} ({verdict.low - 1:+.1%} to {verdict.high - 1:+.1%})"
        rows.append([workload, *medians, change, len(old), verdict.word])
    return rows, any(row[-1] == "SLOWER" for row in rows)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    parser.add_argument("base", help="a commit, branch or tag")
    parser.add_argument("new", nargs="?", help="another (default: the working tree)")
    parser.add_argument(
        "--seconds", type=float, default=2.5, help="for each workload; more sees smaller changes"
    )
    parser.add_argument(
        "--only",
        nargs="+",
        default=[],
        metavar="WORD",
        help=f"the workloads with one of these in their names; these run only so: {', '.join(ON_REQUEST)}",
    )
    args = parser.parse_args()
    names = [args.base, args.new or "the working tree"]
    try:
        with tempfile.TemporaryDirectory() as folder:
            paths = export(args.base, Path(folder, "old")), export(args.new, Path(folder, "new"))
            rows, slower = compare(
                partial(race, list(zip(names, paths, strict=True))), args.seconds, args.only
            )
    except Failure as failure:
        parser.exit(2, f"{failure}\n")
    print(
        timing.table(
            ["µs a call or training step", *names, "Change in time (99% interval)", "Pairs", ""], rows
        )
    )
    print(f"\n{timing.machine('numpy', 'torch')}")
    sys.exit(int(slower))


if __name__ == "__main__":
    main()
