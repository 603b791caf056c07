"""`briskrl train --seeds`: a process for each seed, as many at a time as there are cores."""

import io
import signal
import statistics
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from briskrl.cli import reported
from briskrl.cli.runs import train_and_evaluate
from briskrl.envs.process import Link, Process
from briskrl.machine import usable_cores
from briskrl.runs import record
from briskrl.runs.interruptions import deferred_signals

_POLL_S = 0.1
_EXIT_S = 10.0
_STOPPING = "stopping the seeds that have started."


def train_seeds(seeds: list[int], folder: Path, options: dict[str, Any]) -> int:
    if len(set(seeds)) < len(seeds):
        raise ValueError("--seeds names a seed twice, which would give the same run again.")
    if (folder / record.FILE).exists():
        raise FileExistsError(f"{folder} holds a run already. Choose another folder.")
    if options.get("workers", "auto") == "auto":
        # Each seed keeps to its share of the cores. A time limit or a restart needs a worker even so.
        share = max(usable_cores() // len(seeds), 1)
        alone = share == 1 and not (options.get("timeout_s") or options.get("restarts"))
        options = options | {"workers": 0 if alone else share}
    means = _run({seed: options | {"seed": seed, "run_dir": folder / f"seed-{seed}"} for seed in seeds})
    if scores := list(means.values()):
        print(
            f"Over {len(scores)} of {len(seeds)} seeds: mean return {statistics.mean(scores):,.2f}, median "
            f"{statistics.median(scores):,.2f}, from {min(scores):,.2f} to {max(scores):,.2f}"
        )
    if failed := [str(seed) for seed in seeds if seed not in means]:
        print(f"briskrl: these seeds failed: {', '.join(failed)}", file=sys.stderr)
    return int(bool(failed))


def _run(waiting: dict[int, dict[str, Any]]) -> dict[int, float]:
    """The mean return of each seed that finishes."""
    running: dict[Any, tuple[int, Process]] = {}
    means, stopping = {}, False
    with deferred_signals(_STOPPING) as caught:
        try:
            while running or waiting:
                if caught and not stopping:
                    waiting, stopping = {}, True
                    for _, process in running.values():
                        process.link.go.release()
                for seed in list(waiting)[: usable_cores() - len(running)]:
                    process = Process(_serve)
                    running[process.link.pipe] = seed, process
                    process.link.pipe.send(waiting.pop(seed))
                for pipe in wait(running, _POLL_S):
                    seed, process = running[pipe]
                    with suppress(EOFError, ConnectionError):
                        means[seed] = process.link.pipe.recv()
                    del running[pipe]
                    process.reap(_EXIT_S)
        finally:
            for _, process in running.values():
                process.reap(0)
    return means


def _serve(link: Link) -> None:
    options = link.pipe.recv()
    threading.Thread(target=_stop_when_told, args=(link,), daemon=True).start()
    sys.stdout, sys.stderr = (_Labelled(out, f"seed {options['seed']}: ") for out in (sys.stdout, sys.stderr))
    reported(lambda: link.pipe.send(train_and_evaluate(options)))


def _stop_when_told(link: Link) -> None:
    """The process signals itself, because on Windows a SIGTERM from outside kills it before it can save."""
    link.go.acquire()
    signal.raise_signal(signal.SIGTERM)


class _Labelled(io.TextIOBase):
    """Writes whole lines, each behind a label, so that those of several processes do not mix."""

    def __init__(self, out: Any, label: str) -> None:
        self.out, self.label, self.unfinished = out, label, ""

    def write(self, text: str) -> int:
        *lines, self.unfinished = (self.unfinished + text).split("\n")
        for line in lines:
            self.out.write(f"{self.label}{line}\n")
            self.out.flush()
        return len(text)

    def fileno(self) -> int:
        return self.out.fileno()
