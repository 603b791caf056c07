"""Learning curves of stored runs."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from briskrl.algos.settings import CHANGEABLE
from briskrl.errors import require, unknown
from briskrl.runs import metrics, record
from briskrl.runs.record import Record

_POINTS = 500
_UNIMPORTANT = {"seed", "timeout_s", "restarts", *CHANGEABLE} - {"steps", "dataset"}
_BAND = " (mean of {} runs, with a band from the lowest to the highest)"
_AXES = {"steps": "steps", "seconds": "wall time, seconds"}


def plot(folders: Sequence[Path], metric: str, x: str) -> Any:
    """A Matplotlib figure with a line for each group of runs that differ only in their seed."""
    matplotlib = require("matplotlib", "plot")
    groups: dict[tuple[tuple[str, str], ...], list[np.ndarray]] = {}
    columns: dict[str, Any] = {}
    empty = []
    for folder in _runs(folders):
        rows = metrics.read(folder)
        columns |= rows[0] if rows else {}
        if points := [(row[x], row[metric]) for row in rows if row.get(metric)]:
            groups.setdefault(_identity(Record.read(folder)), []).append(np.array(points, float).T)
        else:
            empty.append(str(folder))
    if not groups:
        raise unknown("metric", metric, columns) if columns else ValueError("These runs have no metrics yet.")
    if empty:
        warnings.warn(f"Left out, with no {metric}: {', '.join(empty)}.", stacklevel=2)
    # Names are users' text, in which a dollar is no formula.
    with matplotlib.rc_context({"text.parse_math": False}):
        figure = require("matplotlib.figure", "plot").Figure(figsize=(8, 5), dpi=130, layout="constrained")
        axes = figure.subplots()
        lines = [_draw(axes, curves) for curves in groups.values()]
        labels = [_label(key, groups) + _BAND.format(len(c)) * (len(c) > 1) for key, c in groups.items()]
        figure.legend(lines, labels, loc="outside lower center", frameon=False, fontsize="small")
        axes.set(xlabel=_AXES[x], ylabel=metric)
        axes.xaxis.set_major_formatter(
            require("matplotlib.ticker", "plot").EngFormatter(sep="") if x == "steps" else "{x:,g}"
        )
        axes.grid(alpha=0.3)
    return figure


def _runs(folders: Sequence[Path]) -> list[Path]:
    runs: dict[Path, Path] = {}
    for folder in folders:
        if not (found := sorted(folder.rglob(record.FILE))):
            raise FileNotFoundError(f"There is no run in {folder}. Give a run's folder, or one above it.")
        runs |= {file.parent.resolve(): file.parent for file in found}
    return list(runs.values())


def _identity(run: Record) -> tuple[tuple[str, str], ...]:
    shaping = {name: x for name, x in (run.arguments | run.own).items() if name not in _UNIMPORTANT}
    shaping |= {
        name: f"{shaping[name]}({text})" for name, text in run.details.items() if text and name in shaping
    }
    return ("", run.title), *sorted((name, str(value)) for name, value in shaping.items())


def _label(key: tuple[tuple[str, str], ...], keys: Any) -> str:
    """The algorithm and environment, and what sets these runs apart from others of the same."""
    kin = [other for other in keys if other[0] == key[0]]
    apart = [f"{name}={value}" for name, value in key if any((name, value) not in other for other in kin)]
    return ", ".join([key[0][1], *apart])


def _draw(axes: Any, curves: list[np.ndarray]) -> Any:
    """A run that has ended keeps its last value: leaving it out would make the mean jump."""
    grid = np.unique(np.concatenate([x for x, _ in curves]))
    grid = grid[grid >= max(x[0] for x, _ in curves)]
    grid = grid[np.linspace(0, len(grid) - 1, min(len(grid), _POINTS)).round().astype(int)]
    values = np.array([np.interp(grid, x, y) for x, y in curves])
    (line,) = axes.plot(grid, values.mean(0), marker="o" if len(grid) < 20 else None, markersize=3)
    if len(curves) > 1:
        axes.fill_between(grid, values.min(0), values.max(0), color=line.get_color(), alpha=0.2, linewidth=0)
    return line
