"""What a suite declares: tables of rows, in which contenders do the same work."""

import importlib
import pkgutil
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial

from benchmarks import suites


@dataclass(frozen=True)
class Contender:
    """`build(stack)` returns `work()`, which returns how many units it did, or else a `Turn`.

    What must be closed goes on the ExitStack. Contenders of one name are variants, and the best is shown.
    """

    side: str
    name: str
    build: Callable
    variant: str = ""
    quick: bool = True  # whether a quick run has it

    @property
    def key(self):
        return f"{self.name}, {self.variant}" if self.variant else self.name


ours = partial(Contender, "ours")  # the first in a row is the one that ratios speak of
peer = partial(Contender, "peer")
bound = partial(Contender, "bound")  # a limit, floor or baseline: it cannot win, and we are a share of it


@dataclass(frozen=True)
class Turn:
    """For a contender that measures itself: `measure(seconds)` returns a figure in the table's unit."""

    measure: Callable


class NotRun(Exception):
    """Raised by a `build` or `measure`, with the reason to show."""


def cuda():
    import torch

    if not torch.cuda.is_available():
        raise NotRun("this machine has no CUDA device")
    return "cuda"


def reason(error):
    if isinstance(error, NotRun):
        return str(error)
    if isinstance(error, ModuleNotFoundError):
        return f"{error.name} is not installed"
    traceback.print_exception(error)
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:160]}"


@dataclass(frozen=True)
class Row:
    """Contenders that take turns, or `measure(quick)`, which returns `{column: number, numbers or text}`."""

    name: str
    contenders: list = field(default_factory=list)
    measure: Callable | None = None
    derive: Callable | None = (
        None  # more columns, from ({name: median}, {name: seconds to build and warm up})
    )
    quick: bool = True  # whether a quick run has it
    headline: str = ""  # its label in the README's chart and ratios
    seconds: float | None = None  # instead of the table's
    repeats: int | None = None
    myosuite: bool = False  # runs in MyoSuite's own interpreter
    during: Callable = nullcontext  # gives a context manager, within which the contenders are built and race


@dataclass(frozen=True)
class Table:
    name: str  # on the command line, and of its files
    title: str
    about: str  # Markdown that goes above it in the docs
    rows: list
    unit: str = "steps/s"  # more is better if it ends in "/s"; `work` also serves "s", "ms" and "µs"
    seconds: float = 0.1  # of a turn
    repeats: int = 15  # a quick run takes a third
    patience_s: float = 90  # for one build, one turn or one `measure`
    reasons: dict = field(default_factory=dict)  # {(row, peer): why the peer wins}; both take * and ?
    default: bool = True  # otherwise it runs only when named
    whole: bool = False  # the manual shows every column, and not only our first and the fastest peer
    loopback: bool = False  # starts Ray, and so runs under tests/loopback.py


def suite(name):
    return getattr(importlib.import_module(f"{suites.__name__}.{name}"), "TABLES", [])


def every_suite():
    """`{name: tables}`."""
    found = {module.name: suite(module.name) for module in pkgutil.iter_modules(suites.__path__)}
    return {name: tables for name, tables in found.items() if tables}
