"""Statistics over seeds, as Agarwal et al. (2021) recommend them, and the comparison of stored runs by those."""

import itertools
import math
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from briskrl.algos.settings import CHANGEABLE
from briskrl.errors import require, unknown
from briskrl.runs import metrics, record
from briskrl.runs.record import Record

stats = require("scipy.stats", "plot")

# Even the whole range of four seeds misses the true median one time in eight.
LEAST_SEEDS = 5
_UNIMPORTANT = {"seed", "timeout_s", "restarts", *CHANGEABLE} - {"steps", "dataset"}


def interquartile_mean(scores: np.ndarray, axis: int = 0) -> np.ndarray:
    """The mean without the lowest and the highest quarter, each rounded down to whole seeds."""
    return stats.trim_mean(scores, 0.25, axis)


def probability_of_improvement(first: np.ndarray, second: np.ndarray, axis: int = -1) -> np.ndarray:
    """The share of pairs of seeds in which `first` is higher. A tie counts half. Seeds are on the last axis."""
    return (np.sign(first[..., :, None] - second[..., None, :]).mean((-2, -1)) + 1) / 2


def interval(statistic: Callable[..., np.ndarray], *samples: np.ndarray) -> tuple[Any, Any]:
    """The 95% percentile bootstrap interval over the first axis. It does not depend on the order of the seeds."""
    with warnings.catch_warnings(action="ignore"):  # of samples whose seeds all agree
        ends = stats.bootstrap(
            [np.sort(sample, 0) for sample in samples], statistic, method="percentile", batch=200, rng=0
        ).confidence_interval
    return ends.low, ends.high


def compare(folders: Sequence[Path], metric: str) -> dict[str, Any]:
    """Plain data on the last value of `metric`: a group for the runs in each folder, and a pair for each two."""
    groups = [_group(folder, metric) for folder in folders]
    if len({group["env"] for group in groups}) > 1:
        warnings.warn(
            "These runs are on different environments, so their scores may not be comparable.", stacklevel=2
        )
    return {
        "metric": metric,
        "groups": groups,
        "pairs": [_pair(*two) for two in itertools.combinations(groups, 2)],
    }


def _group(folder: Path, metric: str) -> dict[str, Any]:
    found = curves([folder], metric, "steps")
    records = {run: Record.read(run) for run in found}
    _check_seeds(folder, list(records.values()))
    runs = []
    for run, each in records.items():
        (steps, score), total = found[run][:, -1].tolist(), each.arguments["steps"]
        if not math.isfinite(score):
            raise ValueError(
                f"The last {metric} of {run} is {score}, which cannot be ranked. Choose another metric."
            )
        if steps < total and each.arguments.get("target_return") is None:
            warnings.warn(
                f"The last {metric} of {run} is from step {steps:,.0f} of {total:,}, so it is not a final score.",
                stacklevel=2,
            )
        runs.append({"dir": str(run), "steps": int(steps), "score": score})
    scores = np.array([run["score"] for run in runs])
    return {
        "dir": str(folder),
        "env": (each.arguments | each.own)["env"],
        "seeds": len(runs),
        "iqm": float(interquartile_mean(scores)),
        "interval": _interval(interquartile_mean, scores),
        "too_few_seeds": len(runs) < LEAST_SEEDS,
        "runs": runs,
    }


def _pair(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    scores: Any = [np.array([run["score"] for run in group["runs"]]) for group in (first, second)]
    probability = float(probability_of_improvement(*scores))
    # With few seeds the bootstrap is overconfident, so the verdict comes from a test of the same statistic.
    p_value = float(stats.mannwhitneyu(*scores).pvalue) if np.ptp(np.concatenate(scores)) else 1.0
    if first["too_few_seeds"] or second["too_few_seeds"]:
        verdict = "too few seeds to tell"
    else:
        verdict = ("higher" if probability > 0.5 else "lower") if p_value < 0.05 else "no clear difference"
    return {
        "first": first["dir"],
        "second": second["dir"],
        "probability_of_improvement": probability,
        "interval": _interval(probability_of_improvement, *scores),
        "p_value": p_value,
        "verdict": verdict,
    }


def _interval(statistic: Callable[..., np.ndarray], *samples: np.ndarray) -> list[float | None]:
    return list(map(float, interval(statistic, *samples))) if min(map(len, samples)) > 1 else [None, None]


def _check_seeds(folder: Path, records: list[Record]) -> None:
    if len(titles := sorted({each.title for each in records})) > 1:
        raise ValueError(
            f"{folder} holds runs of {' and of '.join(titles)}, which are not seeds of one experiment. Give a folder "
            "for each experiment."
        )
    identities = [set(identity(each)) for each in records]
    if differing := {name for name, _ in set.union(*identities) - set.intersection(*identities)}:
        warnings.warn(
            f"The runs in {folder} count as seeds of one experiment, but differ in {', '.join(sorted(differing))}.",
            stacklevel=2,
        )
    elif len({each.arguments["seed"] for each in records}) < len(records):
        warnings.warn(
            f"Some runs in {folder} have the same seed, so the intervals are too narrow.", stacklevel=2
        )


def curves(folders: Sequence[Path], metric: str, x: str) -> dict[Path, np.ndarray]:
    """For each run in or under `folders` that has `metric`, the rows `x` and `metric` in the order of the steps."""
    runs: dict[Path, Path] = {}
    for folder in folders:
        if not (files := sorted(folder.rglob(record.FILE))):
            raise FileNotFoundError(f"There is no run in {folder}. Give a run's folder, or one above it.")
        runs |= {file.parent.resolve(): file.parent for file in files}
    found, columns = {}, []
    for run in runs.values():
        names, curve = metrics.read_numbers(run, metric, x)
        columns += [name for name in names if name != metric]
        if curve.size:
            found[run] = curve
    if not columns:
        raise ValueError(f"The runs in {', '.join(map(str, folders))} have no metrics yet.")
    if not found and metric == "test_return":
        raise ValueError(
            f"No run in {', '.join(map(str, folders))} has a test_return, which evaluations during training write. "
            "Use --metric return, or train with eval_every_steps."
        )
    if not found:
        raise unknown("metric", metric, columns)
    if empty := [str(run) for run in runs.values() if run not in found]:
        warnings.warn(
            f"These runs are left out, since they have no {metric}: {', '.join(empty)}.", stacklevel=2
        )
    return found


def identity(run: Record) -> tuple[tuple[str, str], ...]:
    """What is the same for runs that differ only in their seed, starting with their title."""
    shaping = {name: x for name, x in (run.arguments | run.own).items() if name not in _UNIMPORTANT}
    shaping |= {
        name: f"{shaping[name]}({text})" for name, text in run.details.items() if text and name in shaping
    }
    return ("", run.title), *sorted((name, str(value)) for name, value in shaping.items())
