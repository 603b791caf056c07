"""Measures rows of one table, in a process that may hang or crash. It tells of each step in a file."""

import gc
import json
import os
import sys
import warnings
from contextlib import ExitStack
from fnmatch import fnmatchcase
from functools import partial
from time import perf_counter

from benchmarks.tables import Turn, reason, suite
from benchmarks.timing import hardware, rate, versions
from benchmarks.trainers import isolated
from briskrl.diagnostics.speed import rounds

PER_SECOND = {"s": 1, "ms": 1e3, "µs": 1e6}
PACKAGES = ["numpy", "numba", "torch", "gymnasium", "gym", "ale-py", "mujoco", "myosuite", "ray"]
PACKAGES += ["cpprb", "envpool", "stable-baselines3", "tianshou", "torchrl"]


def warmed_up(built, unit):
    """A function from the seconds of a turn to its figure."""
    if isinstance(built, Turn):
        return built.measure
    built()
    if unit.endswith("/s"):
        return partial(rate, built)
    return lambda seconds: PER_SECOND[unit] / rate(built, seconds)


def race(contenders, unit, seconds, repeats, failed, stack, tell):
    """A cell for each contender. `failed` has the reasons of those that are not to be tried."""
    cells = {c.key: {"name": c.name, "variant": c.variant, "side": c.side} for c in contenders}
    failed, turns = dict(failed), {}

    def attempt(key, function):
        if key not in failed:
            tell(busy=key)
            try:
                return function()
            except Exception as error:
                failed[key] = reason(error)

    for contender in contenders:
        start = perf_counter()
        measure = attempt(contender.key, lambda c=contender: warmed_up(c.build(stack), unit))
        if measure:
            cells[contender.key]["startup_s"] = round(perf_counter() - start, 3)
            turns[contender.key] = partial(attempt, contender.key, partial(measure, seconds))
    samples = rounds(turns, repeats)
    for key, cell in cells.items():
        cell |= {"not_run": failed[key]} if key in failed else {"samples": rounded(samples[key])}
    return list(cells.values())


def rounded(figure):
    if isinstance(figure, list | tuple):
        return [rounded(x) for x in figure]
    return figure if isinstance(figure, str) else float(f"{figure:.5g}")


def measured(table, row, order, stack, tell):
    if row.measure:
        return {"figures": {column: rounded(x) for column, x in row.measure(order["quick"]).items()}}
    repeats = row.repeats or table.repeats
    if order["quick"]:
        repeats = max(repeats // 3, min(repeats, 3))
    seconds = order["seconds"] or row.seconds or table.seconds
    repeats, failed = order["repeats"] or repeats, order["rows"][row.name]
    contenders = [contender for contender in row.contenders if contender.quick or not order["quick"]]
    if patterns := order.get("columns"):
        first, *others = contenders
        contenders = [first, *(one for one in others if any(fnmatchcase(one.name, p) for p in patterns))]
    with row.during():
        return {"cells": race(contenders, table.unit, seconds, repeats, failed, stack, tell)}


def setting():
    used = [name for name in PACKAGES if name.replace("-", "_") in sys.modules]
    return {
        "hardware": hardware(),
        "versions": list(dict.fromkeys([*versions(*used), *sorted(isolated.VERSIONS)])),
    }


def main(order):
    warnings.simplefilter("ignore")
    sys.path.append(
        order["packages"]
    )  # last, so MyoSuite's interpreter finds the peers but keeps its Gymnasium
    table = next(table for table in suite(order["suite"]) if table.name == order["table"])
    with open(order["events"], "a", buffering=1, encoding="utf-8") as events:

        def tell(**event):
            print(json.dumps(event), file=events)

        for row in (row for row in table.rows if row.name in order["rows"]):
            tell(busy="")
            start = perf_counter()
            with ExitStack() as stack:
                try:
                    result = measured(table, row, order, stack, tell)
                except Exception as error:
                    result = {"not_run": reason(error)}
                tell(row=row.name, result=result | setting() | {"took_s": round(perf_counter() - start, 1)})
            gc.collect()  # so that nothing of this row is freed in the time of the next


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
    os._exit(0)  # some peers hang as the interpreter ends
