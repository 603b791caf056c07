"""A run's metrics: the means of users' infos, and the files that all metrics are written to."""

import csv
import importlib.util
import io
import os
import time
import warnings
from collections.abc import Callable, Container, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np

from briskrl.collect.rollout import Rollout
from briskrl.envs import infos
from briskrl.runs.interruptions import replace_file, writing

FILE = "metrics.csv"
# Where this exists, it has all the rows, and `FILE` may not: on Windows, a spreadsheet locks the file that it shows.
_STAND_IN = "metrics-latest.csv"
OWN = ("steps", "updates", "episodes", "return", "test_return", "best_return")  # every run's
SUCCESS_KEYS = ("success", "is_success")  # of `info`. Where a step has both, the later counts.
_FLUSH_EVERY_S = 1.0

Row = Mapping[str, float]


def read(folder: Path) -> list[dict[str, str]]:
    """The whole rows. A line that a kill cut short is left out."""
    text = ""
    for path in (folder / _STAND_IN, folder / FILE):
        with suppress(FileNotFoundError):
            text = path.read_bytes().decode("utf-8-sig")
            break
    reader = csv.DictReader(io.StringIO(text, newline=""))  # A name may hold a line end of any kind.
    if reader.fieldnames and "steps" not in reader.fieldnames:
        raise ValueError(
            f"{path} has no column `steps`. Save it with commas, and its header on the first line."
        )
    rows = list(reader)
    if rows and None in rows[-1].values() and not text.endswith("\n"):
        rows.pop()
    # Spreadsheets may leave out the commas of empty cells at the end of a row.
    return [{name: cell or "" for name, cell in row.items()} for row in rows]


def read_numbers(folder: Path, metric: str, x: str) -> tuple[list[str], np.ndarray]:
    """The names of all columns, and `[2, rows]`: `x` and `metric` where that has a value, in the order of the steps."""
    names, points = [], []
    for row in read(folder):
        where = f"The row of steps {row['steps']!r} in {folder / FILE}"
        if any(cell.strip() for name, cells in row.items() if name is None for cell in cells):
            raise ValueError(f"{where} has more cells than the header. Take any commas out of its numbers.")
        cells = {name.strip(): cell.strip() for name, cell in row.items() if name is not None}
        names = list(cells)
        if cells.get(metric):
            points.append([_number(where, name, cells.get(name, "")) for name in ("steps", x, metric)])
    return names, np.array(sorted(points, key=lambda point: point[0])).reshape(-1, 3).T[1:]


def _number(where: str, name: str, cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        raise ValueError(
            f"{where} has {cell!r} as {name}. Write a plain number, such as 12000 or -1.5."
        ) from None


class InfoMeans:
    """`info/KEY` is the mean over the steps that reported it, and `final/KEY` over those that ended episodes."""

    def __init__(self, keys: Iterable[str]) -> None:
        self.keys = tuple(keys)
        self.sums: dict[str, list[float]] = {}  # total and count
        self.unseen = set(self.keys)

    def add(self, rollout: Rollout) -> None:
        if not self.keys:
            return
        rollout = rollout.to(None)
        self.unseen -= rollout.info.keys()
        for name, values, reported in infos.numbers(infos.select(rollout.info, self.keys)):
            for kind, chosen in (("info", values[reported]), ("final", values[reported & rollout.done])):
                if chosen.size:
                    total, count = self.sums.get(f"{kind}/{name}", (0.0, 0))
                    self.sums[f"{kind}/{name}"] = [total + float(chosen.sum()), count + chosen.size]

    @property
    def means(self) -> dict[str, float]:
        return {name: total / count for name, (total, count) in self.sums.items()}


def successes(rollout: Rollout) -> list[float]:
    """For each of `rollout.episodes`, 1 or 0 as the info of its last step says, or NaN if that does not say."""
    outcomes = np.full(len(rollout.episodes), np.nan)
    if rollout.info:
        rollout = rollout.to(None)
        done = rollout.done
        for name, values, reported in infos.numbers(infos.select(rollout.info, SUCCESS_KEYS)):
            # The counts differ if a value is an array, or a lost life of an Atari game is among the ends.
            if name in SUCCESS_KEYS and values[done].size == len(outcomes):
                outcomes[reported[done]] = values[done & reported].astype(float).ravel() > 0
    return outcomes.tolist()


def success_rate(outcomes: Iterable[float]) -> float | None:
    """Some environments say nothing unless they succeed. So silence is a failure, unless all are silent."""
    array = np.array(outcomes)
    return None if np.isnan(array).all() else float((array == 1).mean())


def apart(values: Mapping[str, Any], taken: Container[str]) -> dict[str, Any]:
    """A user's metrics, with `user/` before each name that is taken."""
    return {f"user/{name}" if name in taken else name: value for name, value in values.items()}


class Assigned:
    """The numbers that a user assigns to `run.metrics`. That stays a plain dict, which any logger can take."""

    def __init__(self) -> None:
        self.values: dict[str, float] = {}
        self._shown: dict[str, Any] = {}  # the dict that the user has
        self._given: dict[str, float] = {}  # what it held before the user had it

    def shown_with(self, measured: dict[str, float]) -> dict[str, float]:
        self._take()
        self._given = measured | apart(self.values, {*measured, *OWN})
        self._shown.update(self._given)
        return self._shown

    def end_round(self) -> None:
        """Later values go into another dict, since a user may keep each round's."""
        if self._shown:
            self._take()
            self._shown, self._given = {}, {}

    def _take(self) -> None:
        for name, value in self._shown.items():
            if name not in self._given or value is not self._given[name]:
                try:
                    self.values[str(name)] = float(value)
                except (RuntimeError, TypeError, ValueError):
                    warnings.warn(
                        f"run.metrics[{name!r}] is not a number, so it is not logged.", stacklevel=2
                    )


class Writer:
    """Writes rows every second: as CSV, and as TensorBoard events where that is installed.

    It goes on after the row of `steps`. Later ones are dropped, since a resumed run makes them again.
    """

    def __init__(self, folder: Path, steps: int, check: Callable[[], None]) -> None:
        self._check = check  # raises if the folder is no longer the run's
        self.path = folder / FILE  # or the stand-in, while that file is locked
        self._warned = False
        rows = [row for row in read(folder) if row["steps"] and float(row["steps"]) <= steps]
        self.columns = list(rows[0]) if rows else ["steps"]
        self._rewrite(rows)
        self._waiting: list[tuple[float, Row]] = []
        self._flush_at = 0.0
        self.events = _Events(folder, steps) if importlib.util.find_spec("tensorboard") else None

    def add(self, row: Row) -> None:
        # A spreadsheet would take these for formulas.
        row = {"'" * name.startswith(("=", "+", "-", "@")) + name: value for name, value in row.items()}
        self._waiting.append((time.time(), row))
        if time.monotonic() >= self._flush_at:
            self._flush()

    def sync(self) -> None:
        """A checkpoint must not reach the disk ahead of the rows that it follows."""
        self._flush()
        with writing(self.path), self._open() as file:
            os.fsync(file.fileno())

    def close(self) -> None:
        """Rows wait only if the run failed, which this error must not hide. A resume makes them again."""
        with suppress(OSError):
            self._flush()

    def _flush(self) -> None:
        self._check()
        if not self.path.exists():
            self._rewrite([])
        waiting, self._waiting, self._flush_at = self._waiting, [], time.monotonic() + _FLUSH_EVERY_S
        if added := dict.fromkeys(name for _, row in waiting for name in row if name not in self.columns):
            self.columns += added
            self._rewrite(read(self.path.parent))
        with writing(self.path):
            with self._open() as file:
                csv.DictWriter(file, self.columns).writerows(row for _, row in waiting)
            if self.events:
                self.events.add(waiting)

    def _rewrite(self, rows: Iterable[Mapping[str, str]]) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(text, self.columns, extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)
        self.path = self.path.with_name(_STAND_IN)
        replace_file(self.path, text.getvalue())
        self._move_back()

    def _open(self) -> IO[str]:
        if self.path.name == _STAND_IN:
            self._move_back()
        try:
            return self.path.open("a", encoding="utf-8", newline="")
        except PermissionError:
            self._rewrite(read(self.path.parent))
            return self.path.open("a", encoding="utf-8", newline="")

    def _move_back(self) -> None:
        """Makes the stand-in's rows those of `FILE`, unless another program has locked that."""
        target = self.path.with_name(FILE)
        with writing(target):
            try:
                try:
                    self.path.replace(target)
                except (
                    PermissionError
                ):  # Windows lets a file that is being read be written, but not replaced.
                    with target.open("r+b") as file:
                        file.write(self.path.read_bytes())
                        file.truncate()
                        os.fsync(file.fileno())
                    self.path.unlink()
                self.path = target
            except PermissionError:
                if not self._warned:
                    self._warned = True
                    warnings.warn(
                        f"Another program has locked {target}. Until it closes that file, the metrics are written to "
                        f"{_STAND_IN}.",
                        stacklevel=2,
                    )


class _Events:
    """One event for each row, where `SummaryWriter` would make one for each number, on a thread."""

    def __init__(self, folder: Path, steps: int) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._event, self._writer = Event, RecordWriter
        self.path = folder / f"events.out.tfevents.{time.time_ns()}"
        # The second has TensorBoard forget what earlier files say from that step on.
        start: list[dict[str, Any]] = [
            {"file_version": "brain.Event:2"},
            {"step": steps + 1, "session_log": {"status": SessionLog.START}},
        ]
        with writing(self.path):
            self._write({"wall_time": time.time(), **event} for event in start)

    def add(self, rows: Iterable[tuple[float, Row]]) -> None:
        def event(when: float, row: Row) -> dict[str, Any]:
            values = [{"tag": name, "simple_value": value} for name, value in row.items() if name != "steps"]
            return {"wall_time": when, "step": row["steps"], "summary": {"value": values}}

        self._write(event(*row) for row in rows)

    def _write(self, events: Iterable[dict[str, Any]]) -> None:
        with self.path.open("ab") as file:
            for event in events:
                self._writer(file).write(self._event(**event).SerializeToString())
