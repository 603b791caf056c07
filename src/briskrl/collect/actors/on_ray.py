"""Actors as Ray actors. Rollouts and weights go through its object store."""

import os
import signal
import threading
import time
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from briskrl import errors
from briskrl.collect.actors.actor import Order, Remote, put_rows
from briskrl.collect.actors.on_processes import CLOSE_TIMEOUT_S
from briskrl.envs.block import Block, Plan

ray: Any = errors.require("ray", "ray")

PLACEMENT_TIMEOUT_S = 60.0
_LOSSES = ray.exceptions.RayActorError, ray.exceptions.ObjectLostError, ray.exceptions.OutOfMemoryError
_USAGE_STATS = "RAY_USAGE_STATS_ENABLED"


class Ray:
    """The back end. It uses the caller's Ray if there is one, and shuts down only one that it started."""

    users: ClassVar[set["Ray"]] = set()  # of a Ray that was started or joined here

    def __init__(self, address: str | None, actors: int, cpus_each: int) -> None:
        self.cpus_each, self.actors = cpus_each, list[RayActor]()
        if not ray.is_initialized():
            _connect(address)
            self.users.add(self)
        elif self.users:
            self.users.add(self)
        cpus = ray.cluster_resources().get("CPU", 0)
        if actors * cpus_each > cpus:
            self.close()
            raise ValueError(
                f"{actors} actors need {actors * cpus_each} CPUs, but the Ray cluster has {cpus:g}. "
                "Use fewer actors or workers, or add nodes."
            )
        self.remote = ray.remote(num_cpus=cpus_each, scheduling_strategy="SPREAD")(Remote)

    def start(self) -> "RayActor":
        self.actors.append(RayActor(self.remote.remote()))
        return self.actors[-1]

    def share(self, data: bytes) -> Any:
        return ray.put(np.frombuffer(data, np.uint8))

    def allocate(self, plan: Plan) -> Block:
        return Block(plan)

    def release(self, block: Block) -> None:
        """A block is plain memory here."""

    def ready(self, actors: Sequence["RayActor"], wait: bool) -> list["RayActor"]:
        """Those that have answered or died. With `wait`, at least one."""
        pending = {actor.answer: actor for actor in actors}
        while wait and not ray.wait(list(pending), timeout=1)[0]:
            if any(actor.has_no_place() for actor in actors):
                raise RuntimeError(
                    f"Ray has found no node with {self.cpus_each} free CPU for an actor in "
                    f"{PLACEMENT_TIMEOUT_S:g} s. Free some, add nodes, or use fewer actors."
                )
        return [pending[answer] for answer in ray.wait(list(pending), num_returns=len(pending), timeout=0)[0]]

    def stop(self, actors: Sequence["RayActor"]) -> None:
        """Lets idle actors close their environments in their own time. Busy ones get a second."""
        try:
            closing = {actor.handle.close.remote(): actor for actor in actors}
            ray.wait(list(closing), num_returns=len(closing), timeout=1)
            idle = [closed for closed, actor in closing.items() if actor.answer is None]
            ray.wait(idle, num_returns=len(idle), timeout=CLOSE_TIMEOUT_S)
        finally:
            for actor in actors:
                self.actors.remove(actor)
                ray.kill(actor.handle)

    def close(self) -> None:
        last = self.users == {self}
        self.users.discard(self)
        try:
            if ray.is_initialized():  # any other call would start it again
                self.stop(list(self.actors))
        finally:
            if last:
                ray.shutdown()


class RayActor:
    def __init__(self, handle: Any) -> None:
        self.handle, self.answer = handle, None
        self.placed, self.deadline = handle.__ray_ready__.remote(), time.monotonic() + PLACEMENT_TIMEOUT_S

    def has_no_place(self) -> bool:
        """Ray itself would wait for ever."""
        return time.monotonic() > self.deadline and not ray.wait([self.placed], timeout=0)[0]

    def send(self, order: Order, setup: Any, weights: Any) -> None:
        self.answer = self.handle.obey.remote(order.data, setup, weights)

    def receive(self, order: Order) -> bytes:
        """The answer. Raises ChildProcessError, saying how, if the actor or its answer was lost."""
        pending, self.answer = self.answer, None
        try:
            answer, rows = ray.get(pending)
        except _LOSSES as error:
            raise ChildProcessError(f"was lost ({type(error).__name__})") from error
        if order.block is not None:
            put_rows(order.block, order.columns, rows)
        return answer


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
