"""A child interpreter that runs one function, and that cannot outlive its parent."""

import _thread
import contextlib
import faulthandler
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from typing import Any

from briskrl.envs import ipc

# Not `multiprocessing.Process`: it either forks, or runs the user's script again in every child.
_BOOT = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); "
    "from briskrl.envs.process import _main; _main()"
)
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_ORPHAN_GRACE_S = 3.0

# A fork of the parent, such as a data loader, must not keep the children alive with its copies of the lifelines.
_lifelines: weakref.WeakSet[Any] = weakref.WeakSet()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=lambda: [lifeline.close() for lifeline in _lifelines])


class Link:
    """What the two processes share: a pipe, a semaphore each way, and a few words of memory."""

    def __init__(self, pipe: Any, go: Any, done: Any, memory: ipc.Memory) -> None:
        self.pipe, self.go, self.done, self.memory = pipe, go, done, memory
        self.words = memoryview(memory.buffer).cast("q")


class Process:
    """Starts `serve(link)` in a new interpreter, where `serve` is an importable function."""

    def __init__(self, serve: Callable[[Link], None]) -> None:
        pipe, their_pipe = multiprocessing.Pipe()
        their_lifeline, self._lifeline = multiprocessing.Pipe(duplex=False)
        _lifelines.add(self._lifeline)
        self.link = link = Link(pipe, ipc.semaphore(), ipc.semaphore(), ipc.Memory(256))
        pipes: Sequence[Any] = (their_pipe, their_lifeline)
        # In a group of its own, Ctrl-C reaches only the parent, which then stops the child in good order.
        options: dict[str, Any]
        if sys.platform == "win32":
            options = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
        else:
            pipes = [end.fileno() for end in pipes]
            options = {"start_new_session": True, "pass_fds": [*pipes, link.memory.handle]}
        setup = (serve, pipes, ipc.export(link.go), ipc.export(link.done), link.memory.handle)
        with their_pipe, their_lifeline:
            self.popen = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOT],
                stdin=subprocess.PIPE,
                env=_ONE_THREAD | os.environ,
                **options,
            )
            assert self.popen.stdin is not None
            with self.popen.stdin as stdin:
                stdin.write(pickle.dumps(sys.path) + bytes(ForkingPickler.dumps(setup)))

    def death(self) -> str | None:
        """How the process ended, if it has."""
        code = self.popen.poll()
        if code is None:
            return None
        names = {-number: number.name for number in signal.Signals}
        return f"was killed by {names[code]}" if code in names else f"exited with code {code}"

    def interrupt(self) -> None:
        """Raises KeyboardInterrupt in the child, which then ends."""
        self._lifeline.close()

    def reap(self, grace_s: float) -> None:
        """Gives an interrupted child `grace_s` to end, then kills it and any process that it started."""
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.popen.wait(grace_s)
        finally:
            _kill_group(self.popen.pid)
            self.popen.kill()
            self.popen.wait()
            self.link.pipe.close()
            ipc.unlink(self.link.go)
            ipc.unlink(self.link.done)
            del self.link


def _kill_group(leader: int) -> None:
    if sys.platform != "win32":
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(leader, signal.SIGKILL)


def _main() -> None:
    faulthandler.enable()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    serve, pipes, go, done, handle = pickle.load(sys.stdin.buffer)
    if sys.platform != "win32":
        for descriptor in (*pipes, handle):
            os.set_inheritable(descriptor, False)
        pipes = [Connection(descriptor) for descriptor in pipes]
    link = Link(pipes[0], ipc.adopt(go), ipc.adopt(done), ipc.Memory(256, handle))
    try:
        threading.Thread(target=_watch, args=(pipes[1], link), daemon=True).start()
        serve(link)
    except (KeyboardInterrupt, EOFError, ConnectionError):
        pass
    except SystemExit as stop:  # at once: a simulator's thread would keep us alive, and the parent waiting
        print(f"sys.exit({stop.code!r}) in a worker", file=sys.stderr, flush=True)
        os._exit(stop.code if isinstance(stop.code, int) else 1)


def _watch(lifeline: Any, link: Link) -> None:
    """Nothing is ever sent on the lifeline: it closes when the parent says so, or dies."""
    with contextlib.suppress(EOFError, OSError):
        lifeline.recv_bytes()
    _thread.interrupt_main()
    link.go.release()
    time.sleep(_ORPHAN_GRACE_S)
    _kill_group(os.getpid())
    os._exit(1)
