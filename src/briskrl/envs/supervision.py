"""What a pool of workers and a pool of actors both do: pass commands on, replace a lost process, and close."""

import contextlib
import itertools
import os
import pickle
import time
import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

from briskrl import specs
from briskrl.envs import placement
from briskrl.envs.process import Process
from briskrl.envs.shard import check_same
from briskrl.errors import EnvError

CHECK_EVERY_S = 0.05  # how often a wait for a reply looks whether the process is still alive
CLOSE_TIMEOUT_S = 30.0
_EXIT_TIMEOUT_S = 1.0
Arguments = Callable[[range], Iterable[Any]]  # of a command, for the member that holds these environments


class WorkerLost(EnvError):
    """A worker or an actor died, or was killed because an environment hung."""


class Member:
    """A worker, an actor or the caller itself, as the holder of the environments `ids`.

    It is `busy` from a command until its reply is taken.
    """

    ids: range
    process: Process
    kind: str  # These two word the error for its death.
    remedy: str
    busy, first_id = False, 0

    def take_reply(self, read: Callable[[], bytes]) -> Any:
        """The result of the command, or its error. `read` raises ChildProcessError if the process has died."""
        try:
            data = read()
        except ChildProcessError as death:
            raise self.lost(str(death)) from death.__cause__
        self.busy = False
        result, error = pickle.loads(data)
        if error:
            raise error
        return result

    def lost(self, how: str) -> WorkerLost:
        """The error for this member's death."""
        ids = [self.first_id + i for i in self.ids]
        return WorkerLost(f"The {self.kind} for {name_envs(ids)} {how}. {self.remedy}", ids)

    @abstractmethod
    def begin_closing(self) -> bool:
        """Tells an idle member to close its environments. False if it is busy."""

    @abstractmethod
    def finish_closing(self, deadline: float) -> None:
        """Waits until the environments are closed. A deadline is a value of `time.monotonic`."""

    def interrupt(self) -> None:
        """Tells the process to end, whatever it is doing."""
        self.process.interrupt()

    def reap(self, deadline: float) -> None:
        """Kills the process if it has not ended by the deadline."""
        self.process.reap(seconds_until(deadline))


M = TypeVar("M", bound=Member)


class Supervisor(Generic[M]):
    """Members that share out the environments, and all that a lost member's replacement must be given.

    `parked` members hold nothing for now. All are stopped when the supervisor is closed or dropped, or the program
    ends, and then `release` is called. Errors add `first_id` to the id of an environment.
    """

    def __init__(
        self, factories: Sequence[Any], first_id: int = 0, release: Callable[[], None] = lambda: None
    ) -> None:
        self.factories, self.num_envs, self.first_id = factories, len(factories), first_id
        self.members, self.parked = list[M](), list[M]()
        self.attributes: dict[str, dict[int, Any]] = {}
        self.restarts = self.restarts_left = self.broken_episodes = 0
        self._close = weakref.finalize(self, _shut_down, self.members, self.parked, release, os.getpid())

    @abstractmethod
    def _start(self, ids: range) -> M:
        """A new process for these environments."""

    @abstractmethod
    def _ask(
        self, members: Sequence[M], method: str, arguments: Arguments, replayed: bool = False
    ) -> list[Any]:
        """Calls `method` in each member, waits for all, and only then raises the first error.

        `replayed` says that a replacement would be given the command anyway.
        """

    def _adopt(self, described: list[dict[str, Any]]) -> None:
        """Takes the spaces from the members' descriptions of their environments."""
        by_id = {self.first_id + m.ids[0]: one for m, one in zip(self.members, described, strict=True)}
        for name in ("observation_space", "action_space"):
            check_same(name, {i: one[name] for i, one in by_id.items()})
        first = described[0]
        self.observation_space, self.action_space = first["observation_space"], first["action_space"]
        self.obs_spec, self.action_spec = specs.of(self.observation_space), specs.of(self.action_space)

    def _replace(self, lost: M) -> M:
        """Uses up a restart, and returns the new member, which has no environments yet."""
        index = self.members.index(lost)
        _stop([self.members.pop(index)])
        self.members.insert(index, self._start(lost.ids))
        self.restarts, self.restarts_left = self.restarts + 1, self.restarts_left - 1
        return self.members[index]

    def call(
        self, name: Any, args: Any = (), kwargs: Any = None, ids: Sequence[int] | None = None
    ) -> tuple[Any, ...]:
        """Calls a method, or reads an attribute, of each environment (or of `ids`)."""
        if name in ("reset", "step", "close"):
            raise ValueError(
                f"call({name!r}) would bypass the vector environment, which tracks each episode. Call the vector "
                f"environment's own {name}() instead."
            )
        ids = range(self.num_envs) if ids is None else ids
        results = self._ask(self.members, "call", lambda _: [name, args, kwargs or {}, ids])
        by_id = dict(zip(sorted(set(ids)), itertools.chain(*results), strict=True))
        return tuple(by_id[i] for i in ids)

    def set_attr(self, name: str, values: Any, ids: Sequence[int] | None = None) -> None:
        """Sets an attribute of each environment (or of `ids`). A list or tuple has one value for each."""
        ids = range(self.num_envs) if ids is None else ids
        by_id = dict(zip(ids, placement.one_each(values, len(ids)), strict=True))
        self._set(name, by_id, self.members)
        self.attributes.setdefault(name, {}).update(by_id)

    def _set(self, name: str, by_id: dict[int, Any], members: Sequence[M]) -> None:
        self._ask(
            members, "set_attr", lambda ids: [name, {i: by_id[i] for i in ids if i in by_id}], replayed=True
        )

    def wrap(self, wrapper: Callable[[Any], Any]) -> None:
        """Puts one more wrapper around each running environment. Blocks made before no longer fit."""
        self._adopt(self._ask(self.members, "wrap", lambda _: [wrapper]))
        self.factories = [partial(_wrapped, factory, wrapper) for factory in self.factories]

    def close(self) -> None:
        self._close()

    def abandon(self) -> None:
        """Closes on the way out of an error, which another from `close` must not hide."""
        with contextlib.suppress(EnvError):
            self.close()

    @contextlib.contextmanager
    def closing_on_error(self) -> Iterator[None]:
        """For work that would leave the members in an unknown state if it stopped halfway."""
        self.check_open()
        try:
            yield
        except BaseException:
            self.abandon()
            raise

    def check_open(self) -> None:
        if not self._close.alive:
            raise RuntimeError(
                "These environments are closed, by close(), Ctrl-C or an error. Create them again."
            )


def seconds_until(deadline: float) -> float:
    return max(0, deadline - time.monotonic())


def name_envs(ids: Sequence[int]) -> str:
    return f"environments {ids[0]} to {ids[-1]}" if ids[1:] else f"environment {ids[0]}"


def _wrapped(factory: Callable[[], Any], wrapper: Callable[[Any], Any]) -> Any:
    return wrapper(factory())


def _shut_down(members: list[Any], parked: list[Any], release: Callable[[], None], owner: int) -> None:
    if os.getpid() == owner:  # A forked child must leave its parent's processes alone.
        everyone, members[:], parked[:] = members + parked, [], []
        try:
            _stop(everyone)
        finally:
            release()


def _stop(members: Sequence[Member]) -> None:
    """Lets idle members close their environments in their own time, as one may be writing a video.

    Busy ones get a second. The first error from an environment is raised when all processes are gone.
    """
    failure = None
    try:
        deadline = time.monotonic() + CLOSE_TIMEOUT_S
        for member in [member for member in members if member.begin_closing()]:
            try:
                member.finish_closing(deadline)
            except WorkerLost:
                pass
            except EnvError as error:
                failure = failure or error
    finally:
        for member in members:
            member.interrupt()
        deadline = time.monotonic() + _EXIT_TIMEOUT_S
        with contextlib.ExitStack() as reaping:  # It goes on after another Ctrl-C.
            for member in members:
                reaping.callback(member.reap, deadline)
    if failure:
        raise failure
