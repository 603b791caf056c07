"""A run's folder, held by the one process that may write it."""

import os
import time
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import filelock

from briskrl.training import log, record
from briskrl.training.checkpoints import Checkpoints
from briskrl.training.finite import check_weights
from briskrl.training.run import Run

LATEST, BEST = "checkpoints", "best"
AGENT_KEYS = ("algo", "steps", "updates")  # what an agent needs of a checkpoint

_AUTO_APART_S = 30.0
_AUTO_SHARE = 0.02  # of the time, which spaces out the checkpoints of a large buffer


def refuse_existing(path: Path) -> None:
    if (path / record.FILE).exists():
        raise FileExistsError(f"{path} holds a run already. Resume it, or choose another folder.")
    for name in (record.CONFIG, log.FILE, LATEST, BEST):
        if (path / name).exists():
            raise FileExistsError(
                f"{path / name} exists, and a run would write over it. Choose another folder."
            )


class Folder:
    """Locks the folder until `close`. The system lets go of the lock when a process dies."""

    def __init__(self, path: Path, allow_pickle: bool) -> None:
        path.mkdir(parents=True, exist_ok=True)
        # Absolute, in case an environment or a callback changes the current folder.
        self.path = Path(os.path.abspath(path))
        self._lock = filelock.FileLock(self.path / "lock", thread_local=False)
        try:
            self._lock.acquire(blocking=False)
        except filelock.Timeout:
            raise BlockingIOError(f"{path} is being written by another run. Stop that one first.") from None
        self.latest = Checkpoints(self.path / LATEST, allow_pickle)
        self._best = Checkpoints(self.path / BEST, allow_pickle)
        self._best_return: float | None = None
        self._next_s = 0.0

    def time_to_save(self) -> bool:
        return time.monotonic() >= self._next_s

    def save(self, state: dict[str, Any]) -> None:
        check_weights(state["algo"], state["steps"])
        start = time.monotonic()
        self.latest.write(state)
        end = time.monotonic()
        self._next_s = end + max(_AUTO_APART_S, (end - start) / _AUTO_SHARE)

    def save_if_best(self, run: Run, test_return: float) -> None:
        # From the disk, where the best may be later than the checkpoint that the run resumed from.
        if self._best_return is None:
            self._best_return = float("-inf")
            with suppress(ValueError), warnings.catch_warnings(action="ignore"):
                self._best_return = (self._best.read(["test_return"]) or {}).get("test_return", float("-inf"))
        if test_return > self._best_return:
            state = run.state_dict()
            self._best.write({key: state[key] for key in AGENT_KEYS} | {"test_return": test_return})
            self._best_return = test_return

    def close(self) -> None:
        self._lock.release()
