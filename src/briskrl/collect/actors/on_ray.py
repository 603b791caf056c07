"""Actors as Ray actors. Rollouts and weights go through its object store."""

import os
import signal
import threading
import time
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from briskrl import errors
from briskrl.collect.actors.actor import Actor, put_rows
from briskrl.collect.actors.pool import CLOSE, ActorHandle, Command
from briskrl.envs.block import Block, Plan
from briskrl.envs.supervision import seconds_until

ray: Any = errors.require("ray", "ray")

PLACEMENT_TIMEOUT_S = 60.0
_LOSSES = ray.exceptions.RayActorError, ray.exceptions.ObjectLostError, ray.exceptions.OutOfMemoryError
_USAGE_STATS = "RAY_USAGE_STATS_ENABLED"


class Ray:
    """The back end. It uses the caller's Ray if there is one, and shuts down only one that it started."""

    users: ClassVar[set["Ray"]] = set()  # of a Ray that was started or joined here

    def __init__(self, address: str | None, actors: int, cpus_each: int) -> None:
        self.cpus_each = cpus_each
        if not ray.is_initialized():
            _connect(address)
            self.users.add(self)
        elif self.users:
            self.users.add(self)
        cpus = ray.cluster_resources().get("CPU", 0)
        if actors * cpus_each > cpus:
            self.close()
            raise ValueError(
                f"{actors} actor processes need {actors * cpus_each} CPUs, but the Ray cluster has {cpus:g}. Use "
                "fewer actors or workers, or add nodes."
            )
        self.remote = ray.remote(num_cpus=cpus_each, scheduling_strategy="SPREAD")(Actor)

    def start(self, ids: range) -> "RayActor":
        return RayActor(ids, self.remote.remote())

    def share(self, data: bytes) -> Any:
        return ray.put(np.frombuffer(data, np.uint8))

    def allocate(self, plan: Plan) -> Block:
        return Block(plan)

    def release(self, block: Block) -> None:
        """A block is plain memory here."""

    def ready(self, actors: Sequence["RayActor"], wait: bool) -> list["RayActor"]:
        """Those that have replied or died. With `wait`, at least one."""
        pending = {actor.reply: actor for actor in actors}
        while wait and not ray.wait(list(pending), timeout=1)[0]:
            if any(actor.has_no_place() for actor in actors):
                raise RuntimeError(
                    f"Ray has found no node with {self.cpus_each} free CPU for an actor in "
                    f"{PLACEMENT_TIMEOUT_S:g} s. Free some, add nodes, or use fewer actors."
                )
        return [pending[reply] for reply in ray.wait(list(pending), num_returns=len(pending), timeout=0)[0]]

    def close(self) -> None:
        last = self.users == {self}
        self.users.discard(self)
        if last:
            ray.shutdown()


class RayActor(ActorHandle):
    def __init__(self, ids: range, handle: Any) -> None:
        self.ids, self.handle = ids, handle
        self.placed, self.deadline = handle.__ray_ready__.remote(), time.monotonic() + PLACEMENT_TIMEOUT_S
        self.reply = self.closed = None

    def has_no_place(self) -> bool:
        """Ray itself would wait for ever."""
        return time.monotonic() > self.deadline and not ray.wait([self.placed], timeout=0)[0]

    def send(self, setup: Any, weights: Any) -> None:
        self.reply = self.handle.run.remote(self.command.data, setup, weights)

    def receive(self) -> bytes:
        pending, self.reply = self.reply, None
        try:
            reply, rows = ray.get(pending)
        except _LOSSES as error:
            raise ChildProcessError(f"was lost ({type(error).__name__})") from error
        if self.command.block is not None:
            put_rows(self.command.block, self.command.columns, rows)
        return reply

    def begin_closing(self) -> bool:
        # If the user has shut Ray down, the actor is gone, and any call would start Ray again.
        self.closed = self.handle.run.remote(CLOSE, None, None) if ray.is_initialized() else None
        return not self.busy

    def finish_closing(self, deadline: float) -> None:
        if self._has_closed(deadline):
            self.command, self.reply = Command(CLOSE), self.closed
            self.take_reply(self.receive)

    def _has_closed(self, deadline: float) -> bool:
        return self.closed is not None and bool(ray.wait([self.closed], timeout=seconds_until(deadline))[0])

    def interrupt(self) -> None:
        """A busy actor cannot be interrupted. It closes after its command, if that ends in time."""

    def reap(self, deadline: float) -> None:
        self._has_closed(deadline)
        if ray.is_initialized():
            ray.kill(self.handle)


def _connect(address: str | None) -> None:
    """Starts or joins Ray with usage reporting off, and leaves this process's environment and SIGTERM as they were."""
    setting, handler = os.environ.get(_USAGE_STATS), signal.getsignal(signal.SIGTERM)
    os.environ[_USAGE_STATS] = "0"
    try:
        ray.init(address, include_dashboard=False, logging_level="warning")
    finally:
        del os.environ[_USAGE_STATS]
        os.environ.update({} if setting is None else {_USAGE_STATS: setting})
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
