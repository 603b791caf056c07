"""Which process holds which environments: at the start, and while other programs keep the cores busy."""

import contextlib
import itertools
import math
import numbers
import time
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import psutil

from briskrl import errors, machine
from briskrl.envs import transport

LOOK_EVERY_S = 0.25  # the system counts CPU time in hundredths of a second
_CHEAP_ROW_S = 1e-3  # about a time slice, which a row loses when one of its workers has no core
_LONGEST_STAY_S = 8.0
_STAY_PER_MOVE = 40  # so that going there and back takes about a twentieth of the time at most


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
        machine.check_processes("workers", processes)
        processes, local = max(processes, 1), processes == 0
    if isolated and local:
        raise ValueError(
            "timeout_s and restarts need worker processes, since a call in the main process cannot be stopped. Use "
            'workers="auto", or at least 1.'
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
            f"The environment's factory cannot be sent to a worker ({error}). Create the object that cannot be "
            "pickled inside the factory"
        )
        if not optional:
            raise ValueError(f"{problem}, or use workers=0.") from error
        warnings.warn(
            f"{problem} to use every core. Until then, all environments run in this process.", stacklevel=5
        )
        return False
    return True


class LoadMonitor:
    """Advises a pool how to run on what other programs leave of the cores. It should `look` again when it is `due`.

    A process that spins while its partner has no core wastes a time slice, so on a crowded machine both sleep. Even
    then a switch between two processes costs as much as several steps of CartPole, as each finds the caches cold.
    Cheap environments are then fastest in the caller, and are *gathered* there if they can be moved.
    """

    def __init__(self, pids: list[int]) -> None:
        self.pids = pids
        self.spin, self.gather = True, False
        self.stay_s, self.stay_until, self.advised_at = LOOK_EVERY_S, 0.0, 0.0
        self.start_over()
        _MONITORS.add(self)

    def start_over(self) -> None:
        self.rows = 0  # stepped since the last look
        self.last = self._read()
        self.due = self.last[0] + LOOK_EVERY_S

    def look(self) -> None:
        (then, workers_then, spare_then), self.last = self.last, self._read()
        now, workers_s, spare_s = self.last
        free = min(after - before for before, after in zip(spare_then, spare_s, strict=False)) / (now - then)
        self.advise(now, free, cheap=workers_s - workers_then < self.rows * _CHEAP_ROW_S)
        self.rows, self.due = 0, now + LOOK_EVERY_S

    def advise(self, now: float, free: float, cheap: bool) -> None:
        """`free` is the number of cores that other programs have left to us."""
        processes, self.advised_at = len(self.pids) + 1, now
        self.spin = free > min(processes - 0.5, 0.9 * processes)
        too_few = (processes + 1) / 2
        if self.gather:
            self.gather = now < self.stay_until or free < too_few + 0.25
        elif cheap and free < too_few:
            # Longer each time: several runs that gather at once all see the cores come free, and all return.
            self.gather, self.stay_until = True, now + self.stay_s
            self.stay_s = min(2 * self.stay_s, _LONGEST_STAY_S)

    def stay(self, cost_s: float) -> None:
        """Keeps the environments gathered for long enough to repay a move, or a try at one, that took `cost_s`."""
        self.gather, self.stay_until = True, max(self.stay_until, self.advised_at + _STAY_PER_MOVE * cost_s)

    def _read(self) -> tuple[float, float, list[float]]:
        """The time, the workers' CPU seconds, and the CPU seconds that were spare or ours under each limit."""
        workers_s = 0.0
        for pid in self.pids:
            with contextlib.suppress(psutil.Error):  # the next step reports a dead worker
                workers_s += sum(psutil.Process(pid).cpu_times()[:2])
        now, ours_s = time.perf_counter(), time.process_time() + workers_s
        return now, workers_s, [cores * now - used_s + ours_s for cores, used_s in machine.cpu_use()]


_MONITORS: weakref.WeakSet[LoadMonitor] = weakref.WeakSet()


def forget_load() -> None:
    """For a benchmark in which pools take turns. Each would take the others' processes for lasting load."""
    for monitor in list(_MONITORS):
        monitor.start_over()
