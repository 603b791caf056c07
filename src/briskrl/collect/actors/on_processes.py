"""Actors as processes of this machine. A pipe carries the commands, and shared memory everything else."""

import pickle
import signal
from collections.abc import Sequence
from multiprocessing import connection
from typing import Any

from briskrl.collect.actors.actor import Actor, put_rows
from briskrl.collect.actors.pool import CLOSE, ActorHandle, Command
from briskrl.envs import transport
from briskrl.envs.block import Block, Plan
from briskrl.envs.process import Link, Memory, Process
from briskrl.envs.supervision import CHECK_EVERY_S, seconds_until


class Processes:
    """The back end. `Blocks` allocates from it."""

    def __init__(self) -> None:
        self.memories: dict[Block, Memory] = {}

    def start(self, ids: range) -> "ProcessActor":
        return ProcessActor(ids, self.memories)

    @staticmethod
    def share(data: bytes) -> Memory:
        """New memory each time: nothing is overwritten under a reader, and it is gone with the last of them."""
        memory = Memory(len(data))
        memory.buffer[:] = data
        return memory

    def allocate(self, plan: Plan) -> Block:
        memory = Memory(plan.nbytes)
        block = Block(plan, memory.buffer)
        self.memories[block] = memory
        return block

    def release(self, block: Block) -> None:
        del self.memories[block]

    def ready(self, actors: Sequence["ProcessActor"], wait: bool) -> list["ProcessActor"]:
        """Those that have replied or died. With `wait`, at least one."""
        while True:
            pipes = connection.wait([actor.pipe for actor in actors], CHECK_EVERY_S if wait else 0)
            found = [actor for actor in actors if (actor.pipe in pipes if pipes else actor.process.death())]
            if found or not wait:
                return found

    def close(self) -> None:
        self.memories.clear()


class ProcessActor(ActorHandle):
    def __init__(self, ids: range, memories: dict[Block, Memory]) -> None:
        self.ids, self.process = ids, Process(_serve)
        self.pipe, self.memories = self.process.link.pipe, memories
        self.mapped: set[Any] = set()

    def send(self, setup: Any, weights: Memory | None) -> None:
        command, block, plan, memory = self.command, self.command.block, None, None
        # A block is mapped once, since touching its pages anew costs as much as the copy into them.
        released = [id(one) for one in self.mapped if one not in self.memories]
        if block and block not in self.mapped:
            plan, memory = transport.pack(block.plan), self.memories[block]
        self.mapped = {one for one in (*self.mapped, block) if one in self.memories}
        message = command.data, setup, bool(weights), released, plan, id(block), command.columns
        self.process.send(pickle.dumps(message), weights, memory)

    def receive(self) -> bytes:
        return self.process.receive(shared=True)

    def begin_closing(self) -> bool:
        if self.busy and not connection.wait([self.pipe], 0):
            return False
        if not self.busy:  # Otherwise the pipe holds another reply, and the actor closes as it ends.
            self.command = Command(CLOSE)
            self.send(None, None)
        return True

    def finish_closing(self, deadline: float) -> None:
        try:
            while not self.busy and seconds_until(deadline):
                if connection.wait([self.pipe], CHECK_EVERY_S) or self.process.death():
                    return self.take_reply(self.receive)
        finally:
            self.process.send(pickle.dumps(None))
            self.process.wait(seconds_until(deadline))

    def interrupt(self) -> None:
        super().interrupt()
        self.pipe.close()  # An interrupt alone does not end a wait on the pipe.


def _serve(link: Link) -> None:
    pipe, actor, blocks = link.pipe, Actor(), dict[int, Block]()
    try:
        while message := pipe.recv():
            command, setup, has_weights, released, plan, key, columns = message
            weights = Memory.receive(pipe).buffer if has_weights else None
            blocks = {own: block for own, block in blocks.items() if own not in released}
            if plan:
                blocks[key] = Block(transport.unpack(plan), Memory.receive(pipe).buffer)
            reply, rows = actor.run(command, setup, weights)
            if rows:
                put_rows(blocks[key], columns, rows)
            # Held until the next reply: on Windows, memory lasts only while a process has it open.
            memory = Processes.share(reply)
            memory.send(pipe)
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        actor.close()
