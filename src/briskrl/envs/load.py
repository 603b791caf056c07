"""How a pool should run, given what other programs leave of the cores.

A process that spins while its partner has no core wastes a time slice, so on a crowded machine both sleep. Even
then a switch between two processes costs as much as several steps of CartPole, as each finds the caches cold.
Cheap environments are then fastest in the caller, and are *gathered* there if they can be moved.
"""

import contextlib
import time

import psutil

from briskrl import machine

LOOK_EVERY_S = 0.25  # the system counts CPU time in hundredths of a second
_CHEAP_ROW_S = 1e-3  # about a time slice, which a row loses when one of its workers has no core
_LONGEST_STAY_S = 8.0
_STAY_PER_MOVE = 40  # so that going there and back takes about a twentieth of the time at most


class Load:
    """Advice for a caller and its workers, which the pool asks to `look` again when it is `due`."""

    def __init__(self, pids: list[int]) -> None:
        self.pids = pids
        self.spin, self.gather = True, False
        self.rows = 0  # stepped since the last look
        self.stay_s, self.stay_until, self.advised_at = LOOK_EVERY_S, 0.0, 0.0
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
