"""Which process holds which environments."""

import itertools
import math
import numbers
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from briskrl import errors, machine
from briskrl.envs import transport


def split(
    factories: Sequence[Callable[[], Any]], workers: int | str, timeout_s: float | None, restarts: int
) -> tuple[list[range], bool]:
    """The environments of each process, and whether the first process is the caller."""
    num_envs = len(factories)
    if timeout_s is not None and not (isinstance(timeout_s, numbers.Real) and 0 < timeout_s < math.inf):
        raise ValueError(f"timeout_s must be a positive number of seconds or None, not {timeout_s!r}.")
    isolated = timeout_s is not None or restarts > 0
    if workers == "auto":
        processes, local = min(machine.usable_cores(), num_envs), not isolated
    else:
        processes = min(errors.count('workers, unless it is "auto",', workers, least=0), num_envs)
        processes, local = max(processes, 1), processes == 0
    if isolated and local:
        raise ValueError(
            "timeout_s and restarts need worker processes, as a call in this one cannot be stopped. "
            'Use workers="auto", or at least 1.'
        )
    if processes > local and not _can_travel(factories, optional=local):
        processes = 1
    return even_ranges(num_envs, processes), local


def even_ranges(total: int, parts: int) -> list[range]:
    """`range(total)` in consecutive parts. The first is never longer than another: the caller has more to do."""
    bounds = [total * k // parts for k in range(parts + 1)]
    return [range(start, stop) for start, stop in itertools.pairwise(bounds)]


def one_each(values: Any, num_envs: int) -> list[Any]:
    """The values of a `set_attr`: a list or tuple has one for each environment, and anything else is everyone's."""
    if not isinstance(values, list | tuple):
        return [values] * num_envs
    if len(values) != num_envs:
        raise ValueError(
            f"set_attr got {len(values)} values for {num_envs} environments. A list or tuple must have one "
            f"for each; to give them all the same list, pass [value] * {num_envs}."
        )
    return list(values)


def _can_travel(factories: Sequence[Callable[[], Any]], optional: bool) -> bool:
    try:
        transport.pack(factories)
    except Exception as error:
        problem = (
            f"The environment's factory cannot be sent to a worker ({error}). Build what it needs inside it"
        )
        if not optional:
            raise ValueError(f"{problem}, or use workers=0.") from error
        warnings.warn(f"{problem} to use every core: for now, all run in this process.", stacklevel=5)
        return False
    return True
