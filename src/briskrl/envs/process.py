"""A child interpreter that runs one function, and the shared memory and semaphores by which it is reached.

None of them can outlive the parent, even after SIGKILL. The ones in `multiprocessing` need a tracker process, and
keep their memory in /dev/shm, which containers cap at 64 MB. Here memory has no name at all, and a semaphore loses
its name once both sides hold it.
"""

import _multiprocessing
import _thread
import contextlib
import ctypes
import errno
import faulthandler
import mmap
import multiprocessing
import os
import pickle
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from time import perf_counter
from typing import Any

if sys.platform == "win32":
    import _winapi
    from multiprocessing.connection import PipeConnection as Connection
else:
    from multiprocessing.connection import Connection

# Not `multiprocessing.Process`: it either forks, or runs the user's script again in every child.
_BOOT = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); "
    "from briskrl.envs.process import _main; _main()"
)
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_ORPHAN_GRACE_S = 3.0
_COUNTING, _MAX_COUNT = 1, 1024
_WINDOWS_CRASH = 0xC0000000  # Exit codes from here up are exceptions that nothing handled.
_BURST = (False,) * 1000
_yield_core = getattr(os, "sched_yield", lambda: None)

# A fork of the parent, such as a data loader, must not keep the children alive with its copies of the lifelines.
_lifelines: weakref.WeakSet[Any] = weakref.WeakSet()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=lambda: [lifeline.close() for lifeline in _lifelines])


class Memory:
    """Zeroed bytes that another process maps with `Memory(size, handle)`. Untouched pages cost nothing."""

    def __init__(self, size: int, handle: Any = None) -> None:
        self.size = size
        if sys.platform == "win32":
            self.handle = handle or f"briskrl-{secrets.token_hex(8)}"
            self.buffer = mmap.mmap(-1, size, tagname=self.handle)
        else:
            self.handle = _nameless_file(size) if handle is None else handle
            self.buffer = mmap.mmap(self.handle, size)

    def send(self, connection: Any) -> None:
        """Keep this object until the other side has received it. Otherwise Windows and macOS may free the memory."""
        if sys.platform == "win32":
            connection.send(self.handle)
        else:
            # Not `multiprocessing.reduction`: on macOS and from Python 3.14 on, it waits for the other side to answer.
            with _as_socket(connection) as channel:
                socket.send_fds(channel, [b"m"], [self.handle])
        connection.send(self.size)

    @classmethod
    def receive(cls, connection: Any) -> "Memory":
        if sys.platform == "win32":
            name, size = connection.recv(), connection.recv()
            # This raises if the sender has died and the memory is gone, where `mmap` would make new zeros.
            held = _winapi.OpenFileMapping(_winapi.FILE_MAP_READ, False, name)
            try:
                return cls(size, name)
            finally:
                _winapi.CloseHandle(held)
        with _as_socket(connection) as channel:
            data, descriptors, _, _ = socket.recv_fds(channel, 1, 1)
        if not descriptors:
            raise OSError(errno.EMFILE, "Too many open files. Raise `ulimit -n`.") if data else EOFError
        os.set_inheritable(descriptors[0], False)
        return cls(connection.recv(), descriptors[0])

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        # The mapping stays until the last array on it is gone.
        if isinstance(handle := getattr(self, "handle", None), int):
            close(handle)


@contextlib.contextmanager
def _as_socket(connection: Any) -> Iterator[socket.socket]:
    channel = socket.socket(fileno=connection.fileno())
    try:
        channel.setblocking(True)  # whatever `socket.setdefaulttimeout` says
        yield channel
    finally:
        channel.detach()


def _nameless_file(size: int) -> int:
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("briskrl")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, size)
    return descriptor


def _semaphore() -> Any:
    """A semaphore at zero. Unlike a flag in shared memory, it also orders the writes before it."""
    return _multiprocessing.SemLock(_COUNTING, 0, _MAX_COUNT, f"/briskrl-{secrets.token_hex(8)}", False)


def _adopt(exported: Any) -> Any:
    """The parent's semaphore, from its inherited handle on Windows and from its name elsewhere."""
    if sys.platform == "win32":
        return _multiprocessing.SemLock._rebuild(exported, _COUNTING, _MAX_COUNT, None)
    semaphore = _multiprocessing.SemLock._rebuild(0, _COUNTING, _MAX_COUNT, exported)
    _unlink(semaphore)
    return semaphore


def _unlink(semaphore: Any) -> None:
    with contextlib.suppress(FileNotFoundError):
        _multiprocessing.sem_unlink(semaphore.name)


def spin(acquire: Callable[[bool], bool], seconds: float) -> bool:
    """Tries a semaphore for `seconds` without sleeping: waking up costs more than a CartPole step."""
    deadline = perf_counter() + seconds
    while not any(map(acquire, _BURST)):
        if perf_counter() > deadline:
            return False
        _yield_core()  # another program may have pushed the process that we wait for onto this core
    return True


def poll(acquire: Callable[[bool], bool], seconds: float) -> bool:
    """Tries a semaphore for `seconds`, and between tries sleeps for a sixteenth of the time that has passed."""
    start = perf_counter()
    while not acquire(False):
        if (waited := perf_counter() - start) >= seconds:
            return False
        time.sleep(max(waited / 16, 20e-6))
    return True


class Link:
    """What the two processes share: a pipe, a semaphore each way, and a few words of memory."""

    def __init__(self, pipe: Any, go: Any, done: Any, memory: Memory) -> None:
        self.pipe, self.go, self.done, self.memory = pipe, go, done, memory
        self.words = memoryview(memory.buffer).cast("q")
        # Takes `done` within a number of seconds. macOS has no timed wait, and Python's stand-in for it sleeps for
        # whole milliseconds, which is longer than most steps.
        self.take_done = (
            partial(poll, done.acquire) if sys.platform == "darwin" else partial(done.acquire, True)
        )


class Process:
    """Starts `serve(link)` in a new interpreter, where `serve` is an importable function."""

    def __init__(self, serve: Callable[[Link], None]) -> None:
        pipe, their_pipe = multiprocessing.Pipe()
        their_lifeline, self._lifeline = multiprocessing.Pipe(duplex=False)
        _lifelines.add(self._lifeline)
        self.link = link = Link(pipe, _semaphore(), _semaphore(), Memory(256))
        pipes = [their_pipe.fileno(), their_lifeline.fileno()]
        # In a group of its own, Ctrl-C reaches only the parent, which then stops the child in good order.
        options: dict[str, Any]
        if sys.platform == "win32":
            semaphores = [link.go.handle, link.done.handle]
            for handle in pipes + semaphores:
                os.set_handle_inheritable(handle, True)
            inherited = subprocess.STARTUPINFO(lpAttributeList={"handle_list": pipes + semaphores})
            options = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP, "startupinfo": inherited}
        else:
            semaphores = [link.go.name, link.done.name]
            options = {"start_new_session": True, "pass_fds": [*pipes, link.memory.handle]}
        setup = (serve, pipes, *semaphores, link.memory.handle)
        with their_pipe, their_lifeline:
            self.popen = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOT],
                stdin=subprocess.PIPE,
                env=_ONE_THREAD | os.environ,
                **options,
            )
            assert self.popen.stdin is not None
            with contextlib.suppress(OSError), self.popen.stdin as stdin:  # `receive` reports a dead child.
                stdin.write(pickle.dumps(sys.path) + pickle.dumps(setup))

    def send(self, *messages: bytes | Memory | None) -> None:
        """Sends those that are not None. If the child has died, `receive` says so."""
        with contextlib.suppress(ConnectionError):
            for message in messages:
                if isinstance(message, Memory):
                    message.send(self.link.pipe)
                elif message is not None:
                    self.link.pipe.send_bytes(message)

    def receive(self, shared: bool = False) -> bytes:
        """The child's next message. Raises ChildProcessError, saying how, if the child has died.

        A `shared` message is the content of a `Memory`, and must have arrived unless the child is dead.
        """
        try:
            if not shared:
                return self.link.pipe.recv_bytes()
            if self.link.pipe.poll():  # A dead child's pipe stays open if an environment has forked.
                return Memory.receive(self.link.pipe).buffer[:]
        except (EOFError, OSError):
            pass
        self.popen.wait()
        raise ChildProcessError(self.death())

    def wait(self, timeout_s: float) -> None:
        """Returns when the child has ended, or after `timeout_s`."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.popen.wait(timeout_s)

    def death(self) -> str | None:
        """How the process ended, if it has."""
        code = self.popen.poll()
        if code is None:
            return None
        if code >= _WINDOWS_CRASH:
            return f"crashed with code 0x{code:X}"
        names = {-number: number.name for number in signal.Signals}
        return f"was killed by {names[code]}" if code in names else f"exited with code {code}"

    def interrupt(self) -> None:
        """Raises KeyboardInterrupt in the child, which then ends."""
        self._lifeline.close()

    def reap(self, grace_s: float) -> None:
        """Gives an interrupted child `grace_s` to end, then kills it and any process that it started."""
        try:
            self.wait(grace_s)
        finally:
            _kill_group(self.popen.pid)
            self.popen.kill()
            self.popen.wait()
            self.link.pipe.close()
            _unlink(self.link.go)
            _unlink(self.link.done)
            del self.link


def _kill_group(leader: int) -> None:
    if sys.platform != "win32":
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(leader, signal.SIGKILL)


def _end_children_with_us() -> None:
    """Windows cannot kill a process group. It kills the members of a job when the job's only handle closes."""
    if sys.platform == "win32":
        kernel, handle = ctypes.WinDLL("kernel32"), ctypes.c_void_p
        kernel.CreateJobObjectW.restype = handle
        job = handle(kernel.CreateJobObjectW(None, None))
        limits = (ctypes.c_uint32 * 36)()  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION, which is class 9
        limits[4] = 0x2000 | 0x800  # LimitFlags: KILL_ON_JOB_CLOSE and BREAKAWAY_OK
        kernel.SetInformationJobObject(job, 9, limits, ctypes.sizeof(limits))
        kernel.AssignProcessToJobObject(job, handle(_winapi.GetCurrentProcess()))


def _main() -> None:
    faulthandler.enable()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    serve, pipes, go, done, handle = pickle.load(sys.stdin.buffer)
    if sys.platform == "win32":
        _end_children_with_us()
        for inherited in (*pipes, go, done):
            os.set_handle_inheritable(inherited, False)
    else:
        for inherited in (*pipes, handle):
            os.set_inheritable(inherited, False)
    pipes = [Connection(end) for end in pipes]
    link = Link(pipes[0], _adopt(go), _adopt(done), Memory(256, handle))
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
