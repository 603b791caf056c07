"""A run's metrics, a row at a time: as CSV, and as TensorBoard events where that is installed."""

import csv
import importlib.util
import io
import os
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from briskrl.training import disk

FILE = "metrics.csv"


def read(folder: Path) -> list[dict[str, str]]:
    """The whole rows. A line that a kill cut short is left out."""
    path = folder / FILE
    text = path.read_text("utf-8-sig") if path.exists() else ""
    reader = csv.DictReader(io.StringIO(text[: text.rfind("\n") + 1]))
    if reader.fieldnames and "steps" not in reader.fieldnames:
        raise ValueError(
            f"{path} has no column `steps`. Save it with commas, and its header on the first line."
        )
    return list(reader)


class Log:
    """Goes on after the row of `steps`. Later ones are dropped, since a resumed run makes them again."""

    def __init__(self, folder: Path, steps: int) -> None:
        self.path = folder / FILE
        rows = [row for row in read(folder) if row["steps"] and float(row["steps"]) <= steps]
        self.columns = list(rows[0]) if rows else ["steps"]
        self._rewrite(rows)
        self.events = _Events(folder, steps) if importlib.util.find_spec("tensorboard") else None

    def add(self, row: Mapping[str, float]) -> None:
        # A spreadsheet would take these for formulas.
        row = {"'" * name.startswith(("=", "+", "-", "@")) + name: value for name, value in row.items()}
        if added := [name for name in row if name not in self.columns]:
            self.columns += added
            self._rewrite(read(self.path.parent))
        with disk.explained(self.path):
            with self.path.open("a", encoding="utf-8", newline="") as file:
                csv.DictWriter(file, self.columns).writerow(row)
            if self.events:
                self.events.add(row)

    def sync(self) -> None:
        """A checkpoint must not reach the disk ahead of the rows that it follows."""
        with disk.explained(self.path), self.path.open("ab") as file:
            os.fsync(file.fileno())

    def _rewrite(self, rows: Iterable[Mapping[str, str]]) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(text, self.columns, extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)
        disk.replace(self.path, text.getvalue())


class _Events:
    """One event for each row, where `SummaryWriter` would make one for each number, on a thread."""

    def __init__(self, folder: Path, steps: int) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._event, self._writer = Event, RecordWriter
        self.path = folder / f"events.out.tfevents.{time.time_ns()}"
        with disk.explained(self.path):
            self._write(file_version="brain.Event:2")
            # This has TensorBoard forget what earlier files say from that step on.
            self._write(step=steps + 1, session_log={"status": SessionLog.START})

    def add(self, row: Mapping[str, float]) -> None:
        values = [{"tag": name, "simple_value": value} for name, value in row.items() if name != "steps"]
        self._write(step=row["steps"], summary={"value": values})

    def _write(self, **fields: Any) -> None:
        with self.path.open("ab") as file:
            self._writer(file).write(self._event(wall_time=time.time(), **fields).SerializeToString())
