"""Actors as processes of this machine. A pipe carries the orders, and shared memory everything else."""

import contextlib
import signal
import time
from collections.abc import Sequence
from multiprocessing import connection
from typing import Any

from briskrl.collect.actors.actor import Order, Remote, put_rows
from briskrl.envs import transport
from briskrl.envs.block import Block, Plan
from briskrl.envs.process import Link, Memory, Process

_CHECK_EVERY_S = 0.1
CLOSE_TIMEOUT_S = 30.0


class Processes:
    """The back end. `Blocks` allocates from it."""

    def __init__(self) -> None:
        self.actors: list[ProcessActor] = []
        self.memories: dict[Block, Memory] = {}

    def start(self) -> "ProcessActor":
        self.actors.append(ProcessActor(self.memories))
        return self.actors[-1]

    def share(self, data: bytes) -> Memory:
        return _shared(data)

    def allocate(self, plan: Plan) -> Block:
        memory = Memory(plan.nbytes)
        block = Block(plan, memory.buffer)
        self.memories[block] = memory
        return block

    def release(self, block: Block) -> None:
        del self.memories[block]

    def ready(self, actors: Sequence["ProcessActor"], wait: bool) -> list["ProcessActor"]:
        """Those that have answered or died. With `wait`, at least one."""
        while True:
            pipes = connection.wait([actor.pipe for actor in actors], _CHECK_EVERY_S if wait else 0)
            # A dead actor's pipe stays open if an environment has forked.
            found = [actor for actor in actors if (actor.pipe in pipes if pipes else actor.process.death())]
            if found or not wait:
                return found

    def stop(self, actors: Sequence["ProcessActor"]) -> None:
        """Lets idle actors close their environments in their own time. Busy ones get a second."""
        start = time.monotonic()
        graces = {actor: actor.dismiss() for actor in actors}
        with contextlib.ExitStack() as everyone:
            for actor, grace_s in graces.items():
                self.actors.remove(actor)
                everyone.callback(actor.reap, start + grace_s)

    def close(self) -> None:
        self.memories.clear()
        self.stop(list(self.actors))


class ProcessActor:
    def __init__(self, memories: dict[Block, Memory]) -> None:
        self.process = Process(_serve)
        self.pipe, self.memories = self.process.link.pipe, memories
        self.mapped: set[Any] = set()
        self.busy = False

    def send(self, order: Order, setup: Any, weights: Memory | None) -> None:
        block, plan, attached = order.block, None, [weights] if weights else []
        # A block is mapped once, since touching its pages anew costs as much as the copy into them.
        released = [id(one) for one in self.mapped if one not in self.memories]
        if block and block not in self.mapped:
            plan = transport.pack(block.plan)
            attached.append(self.memories[block])
        self.mapped = {one for one in (*self.mapped, block) if one in self.memories}
        self.busy = True
        with contextlib.suppress(ConnectionError):  # `receive` reports how the actor died
            self.pipe.send((order.data, setup, bool(weights), released, plan, id(block), order.columns))
            for memory in attached:
                memory.send(self.pipe)

    def receive(self, order: Order) -> bytes:
        """The answer. Raises ChildProcessError, saying how, if the actor has died."""
        self.busy = False
        with contextlib.suppress(EOFError, OSError):
            if self.pipe.poll():
                return Memory.receive(self.pipe).buffer[:]
        self.process.popen.wait()
        raise ChildProcessError(self.process.death())

    def dismiss(self) -> float:
        """Tells the actor to end, and returns the seconds that it may take."""
        with contextlib.suppress(OSError):
            if not self.busy or self.pipe.poll():
                self.pipe.send(None)
                return CLOSE_TIMEOUT_S
        self.process.interrupt()
        self.pipe.close()
        return 1.0

    def reap(self, deadline: float) -> None:
        try:
            self.process.reap(max(0, deadline - time.monotonic()))
        finally:
            self.process.interrupt()


def _shared(data: bytes) -> Memory:
    """New memory each time: nothing is overwritten under a reader, and it is gone with the last of them."""
    memory = Memory(len(data))
    memory.buffer[:] = data
    return memory


def _serve(link: Link) -> None:
    pipe, remote, blocks = link.pipe, Remote(), dict[int, Block]()
    try:
        while message := pipe.recv():
            order, setup, has_weights, released, plan, key, columns = message
            weights = Memory.receive(pipe).buffer if has_weights else None
            blocks = {own: block for own, block in blocks.items() if own not in released}
            if plan:
                blocks[key] = Block(transport.unpack(plan), Memory.receive(pipe).buffer)
            answer, rows = remote.obey(order, setup, weights)
            if rows:
                put_rows(blocks[key], columns, rows)
            # Held until the next answer: on Windows, memory lasts only while a process has it open.
            memory = _shared(answer)
            memory.send(pipe)
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        remote.close()
