"""A shard behind one interface, in a worker process or in the caller's own.

The caller gives a command (`begin` or `ask`) and later takes its result (`finish`). To a worker, a command to
step is four words in shared memory and a semaphore; only other commands and `TableUpdate`s use the pipe. A
*paced* command pauses after each row, and `go_on`, which is the semaphore alone, starts the next.
"""

import pickle
import time
from typing import Any

from briskrl.envs import transport
from briskrl.envs.process import Link, Memory, Process, spin
from briskrl.envs.shard import IDLE, Pace, Shard
from briskrl.envs.supervision import CHECK_EVERY_S, CLOSE_TIMEOUT_S, Member, WorkerLost

# The words that each side writes lie in cache lines of their own.
KEY, START, STOP, PACED, REPLY, RUNNING, SPIN = 0, 1, 2, 3, 8, 16, 24
_ASK, _ASK_WITH_MEMORY, _NEXT_ROW = -1, -2, -3  # in place of a block's key
SPIN_S = 1e-3


class _Preempted(Exception):
    """Another command came in place of the next row, and is to be run instead."""


class Local(Member):
    """The caller's own shard. It works in `finish`, while the workers do."""

    def __init__(self, ids: range, num_envs: int, first_id: int) -> None:
        self.ids, self.shard = ids, Shard(ids, num_envs, [IDLE], local=True, first_id=first_id)
        self.command: Any = None
        self.key = self.start = self.stop = 0
        self.pace: Pace | None = None

    def begin(self, key: int, start: int, stop: int, pace: Pace | None = None) -> None:
        self.key, self.start, self.stop, self.pace = key, start, stop, pace

    def prepare(self, method: str, *args: Any) -> Any:
        return method, args

    def ask(self, command: Any, buffer: Any = None) -> None:
        method, args = command
        self.command = method, args if buffer is None else (*args, getattr(buffer, "buffer", buffer))

    def ready(self, wait_s: float) -> bool:
        return True

    def finish(self) -> Any:
        if self.command is None:
            pace, self.pace = self.pace, None  # it refers to the collector, which must stay collectable
            return self.shard.step(self.key, self.start, self.stop, pace)
        (method, args), self.command = self.command, None
        return getattr(self.shard, method)(*args)

    def begin_closing(self) -> bool:
        return True

    def finish_closing(self, deadline: float) -> None:
        self.shard.close()

    def interrupt(self) -> None:
        """The caller's own process goes on."""

    def reap(self, deadline: float) -> None:
        """The caller's own process goes on."""


class Worker(Member):
    """A shard in a process of its own. While waiting for it, those in `watch` are checked."""

    kind = "worker"
    remedy = (
        "Use workers=0 to debug it in this process, or set `restarts` in train or a Collector to go on after such a "
        "crash."
    )

    def __init__(
        self, ids: range, num_envs: int, first_id: int, *, eager: bool, timeout_s: float | None
    ) -> None:
        self.ids, self.num_envs, self.timeout_s = ids, num_envs, timeout_s
        self.first_id, self.spin_s = first_id, 0.0
        self.process = Process(_serve)
        self.link = self.process.link
        self.link.words[RUNNING] = IDLE
        self.setup = transport.pack((ids, num_envs, first_id, eager))
        self.watch: list[Worker] = [self]
        self.commands, self.busy, self.paced = 0, False, False
        self.progress, self.progress_at = (0, IDLE), 0.0

    def set_spin(self, spins: bool) -> None:
        """Whether both sides spin before they sleep."""
        self.spin_s, self.link.words[SPIN] = SPIN_S * spins, spins

    def begin(self, key: int, start: int, stop: int, pace: Pace | None = None) -> None:
        words = self.link.words
        self.busy, self.paced = True, pace is not None
        words[KEY], words[START], words[STOP], words[PACED] = key, start, stop, self.paced
        self.commands += 1
        self.link.go.release()

    def go_on(self, key: int, start: int, stop: int, pace: Pace) -> None:
        if self.paced:
            self.busy = True
            self.link.go.release()
        else:  # the policy has made a call to the environments since the last row
            self.begin(key, start, stop, pace)

    def prepare(self, method: str, *args: Any) -> Any:
        """Apart from `ask`, so that an argument that cannot be pickled fails before any worker has the command."""
        return transport.pack((method, args))

    def ask(self, command: Any, memory: Any = None) -> None:
        self.begin(_ASK if memory is None else _ASK_WITH_MEMORY, 0, 0)
        self.process.send(command, memory)

    def ready(self, wait_s: float) -> bool:
        if self.link.take_done(wait_s):
            self.link.done.release()
            return True
        self.check()
        return False

    def finish(self) -> Any:
        if not self.busy:  # its paced command was given up between two rows
            return None
        link = self.link
        if not link.done.acquire(False) and not (self.spin_s and spin(link.done.acquire, self.spin_s)):
            while not link.take_done(CHECK_EVERY_S):
                for worker in self.watch:
                    worker.check()
        if not link.words[REPLY]:
            self.busy = False
            return None
        return self.take_reply(self.process.receive)

    def check(self) -> None:
        """Raises if the worker is dead, or has been inside one call to an environment for too long."""
        if how := self.process.death():
            raise self.lost(how)
        progress, now = (self.commands, self.link.words[RUNNING]), time.monotonic()
        if progress != self.progress or progress[1] == IDLE:
            self.progress, self.progress_at = progress, now
        elif self.timeout_s is not None and now - self.progress_at > self.timeout_s:
            self.process.popen.kill()
            i = self.first_id + progress[1] % self.num_envs
            raise WorkerLost(
                f"Environment {i} did not return within timeout_s={self.timeout_s:g}, so its worker was killed. "
                "If it is only slow, raise timeout_s.",
                [i],
            )

    def lost(self, how: str) -> WorkerLost:
        running = self.link.words[RUNNING]
        inside = "" if running == IDLE else f" inside environment {self.first_id + running % self.num_envs}"
        return super().lost(how + inside)

    def begin_closing(self) -> bool:
        if self.busy or not self.commands:
            return False
        self.watch, self.timeout_s = [self], self.timeout_s or CLOSE_TIMEOUT_S
        self.ask(self.prepare("close"))
        return True

    def finish_closing(self, deadline: float) -> None:
        """In place of the deadline, `timeout_s` gives each environment a time of its own."""
        self.finish()

    def reap(self, deadline: float) -> None:
        del self.link, self.watch
        super().reap(deadline)


def _serve(link: Link) -> None:
    """The worker's whole life."""
    ids, num_envs, first_id, eager = transport.unpack(link.pipe.recv_bytes())
    transport.unpack(link.pipe.recv_bytes()).install()
    shard = Shard(ids, num_envs, link.words[RUNNING:], local=False, eager=eager, first_id=first_id)  # type: ignore[arg-type]
    words, acquire, release = link.words, link.go.acquire, link.done.release

    def pace(row: int) -> None:
        release()
        if not (words[SPIN] and spin(acquire, SPIN_S)):
            acquire()
        if words[KEY] != _NEXT_ROW:
            raise _Preempted

    try:
        while True:
            if not (words[SPIN] and spin(acquire, SPIN_S)):
                acquire()
            key, reply = words[KEY], None
            if paced := words[PACED]:
                words[KEY], words[REPLY] = _NEXT_ROW, False
            try:
                if key < 0:
                    reply = transport.pack_reply((_run_command(shard, link, key), None))
                elif update := shard.step(key, words[START], words[STOP], pace if paced else None):
                    reply = pickle.dumps((update, None))
            except _Preempted:
                link.go.release()  # for the top of this loop to take again
                continue
            except Exception as error:
                reply = transport.pack_reply((None, error))
            words[REPLY] = reply is not None
            # First the semaphore: a long reply blocks until the caller reads it.
            release()
            if reply:
                link.pipe.send_bytes(reply)
    finally:
        shard.close()


def _run_command(shard: Shard, link: Link, key: int) -> Any:
    command = link.pipe.recv_bytes()
    memory = [Memory.receive(link.pipe).buffer] if key == _ASK_WITH_MEMORY else []
    method, args = transport.unpack(command)
    return getattr(shard, method)(*args, *memory)
