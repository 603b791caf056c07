"""Learning curves of stored runs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from briskrl.errors import require
from briskrl.runs import comparison
from briskrl.runs.record import Record

_POINTS = 500
_AXES = {"steps": "steps", "seconds": "wall time, seconds"}


def plot(folders: Sequence[Path], metric: str, x: str) -> Any:
    """A Matplotlib figure with a line for each group of runs that differ only in their seed."""
    matplotlib = require("matplotlib", "plot")
    groups: dict[tuple[tuple[str, str], ...], list[np.ndarray]] = {}
    for run, curve in comparison.curves(folders, metric, x).items():
        groups.setdefault(comparison.identity(Record.read(run)), []).append(curve)
    # Names are users' text, in which a dollar is no formula.
    with matplotlib.rc_context({"text.parse_math": False}):
        figure = require("matplotlib.figure", "plot").Figure(figsize=(8, 5), dpi=130, layout="constrained")
        axes = figure.subplots()
        lines = [_draw(axes, curves) for curves in groups.values()]
        labels = [_label(key, groups) + _count(len(c)) for key, c in groups.items()]
        figure.legend(lines, labels, loc="outside lower center", frameon=False, fontsize="small")
        if any(len(curves) > 1 for curves in groups.values()):
            axes.set_title(
                "Interquartile mean over seeds, with its 95% bootstrap interval", fontsize="medium"
            )
        axes.set(xlabel=_AXES[x], ylabel=metric)
        axes.xaxis.set_major_formatter(
            require("matplotlib.ticker", "plot").EngFormatter(sep="") if x == "steps" else "{x:,g}"
        )
        axes.grid(alpha=0.3)
    return figure


def _label(key: tuple[tuple[str, str], ...], keys: Any) -> str:
    """The algorithm and environment, and what sets these runs apart from others of the same."""
    kin = [other for other in keys if other[0] == key[0]]
    apart = [f"{name}={value}" for name, value in key if any((name, value) not in other for other in kin)]
    return ", ".join([key[0][1], *apart])


def _count(seeds: int) -> str:
    return f" ({seeds} seeds{', too few to trust the interval' * (seeds < comparison.LEAST_SEEDS)})" * (
        seeds > 1
    )


def _draw(axes: Any, curves: list[np.ndarray]) -> Any:
    """A run that has ended keeps its last value: leaving it out would make the line jump."""
    grid = np.unique(np.concatenate([x for x, _ in curves]))
    grid = grid[grid >= max(x[0] for x, _ in curves)]
    grid = grid[np.linspace(0, len(grid) - 1, min(len(grid), _POINTS)).round().astype(int)]
    values = np.array([np.interp(grid, x, y) for x, y in curves])
    # Trimming would hide a seed whose value is NaN, so there the line has a gap.
    values[:, np.isnan(values).any(0)] = np.nan
    (line,) = axes.plot(
        grid, comparison.interquartile_mean(values), marker="o" if len(grid) < 20 else None, markersize=3
    )
    if len(curves) > 1:
        low, high = comparison.interval(comparison.interquartile_mean, values)
        axes.fill_between(grid, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
    return line
