"""The errors that users meet, and the wording that they share."""

import difflib
import importlib
import math
import numbers
from collections.abc import Iterable
from types import ModuleType
from typing import Any


class EnvError(RuntimeError):
    """Raised when an environment fails: it raises an error, returns data outside its space, hangs, or crashes.

    Attributes:
        env_ids: The environments that failed.
    """

    def __init__(self, message: str, env_ids: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.env_ids = tuple(env_ids)


def unknown(what: str, name: object, known: Iterable[str], meanings: Iterable[str] = ()) -> ValueError:
    """The error for a name that is not among `known`, with the first of its `meanings` that is, or the nearest."""
    by_case = {option.lower(): option for option in known}
    for meant in (meaning for meaning in meanings if meaning in by_case):
        return ValueError(f"Unknown {what} {name!r}. Here it is called {meant!r}.")
    nearest = difflib.get_close_matches(str(name).lower(), by_case, n=1)
    advice = [f"Did you mean {by_case[match]!r}?" for match in nearest]
    if len(by_case) <= 12 or (not nearest and len(by_case) <= 60):
        advice.append(f"Choose from: {', '.join(by_case.values())}.")
    return ValueError(" ".join([f"Unknown {what} {name!r}.", *advice]))


def require(module: str, extra: str) -> ModuleType:
    """Imports a module that comes with one of briskrl's extras."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise missing_extra(module, extra) from error


def missing_extra(module: str, extra: str) -> ModuleNotFoundError:
    return ModuleNotFoundError(
        f'This needs {module}, which is not installed. In the briskrl folder, run: pip install ".[{extra}]"'
    )


def count(name: str, value: Any, least: int = 1, most: float = math.inf) -> int:
    """`value` as an int, if it is a whole number from `least` to `most`."""
    if type(value) is int and least <= value <= most:
        return value
    whole = isinstance(value, numbers.Real) and not isinstance(value, bool) and value % 1 == 0
    if not whole or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    if value > most:
        raise ValueError(f"{name} is {int(value):,}, but its limit is {most:,}. Lower it.")
    return int(value)
