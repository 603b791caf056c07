"""The caller's side of the actors: which command each is working on, and what a replacement is given."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from briskrl.collect.rollout import join_infos
from briskrl.envs import transport
from briskrl.envs.block import Block
from briskrl.envs.placement import even_ranges
from briskrl.envs.supervision import Arguments, Member, Supervisor, WorkerLost


@dataclass(eq=False)
class Weights:
    """One published state of the policy. Those with one `policy_id` carry on each other's recurrent state."""

    version: int
    policy_id: int
    shared: Any  # the pickled policy, in the back end's shared memory


@dataclass(eq=False)
class Command:
    """A call of an `Actor` method, kept until its reply comes so that a replacement can be given it again."""

    data: bytes
    weights: Weights | None = None
    block: Block | None = None  # takes a rollout's numeric observations, in `columns`
    columns: slice | None = None
    result: Any = None
    error: Exception | None = None


CLOSE = transport.pack(("close", ()))


class ActorHandle(Member):
    """What the caller knows of one actor. Each back end has a subclass that reaches it."""

    kind, remedy = "actor", "Set `restarts` to replace a lost actor process and go on."
    command: Command  # the latest
    weights: Weights | None = None  # those that the actor has
    is_set_up = False
    open_episodes = 0

    @abstractmethod
    def send(self, setup: Any, weights: Any) -> None:
        """Sends `command`, with the other arguments of `Actor.run`."""

    @abstractmethod
    def receive(self) -> bytes:
        """The reply. Raises ChildProcessError, saying how, if the actor or its reply was lost."""


class ActorPool(Supervisor[ActorHandle]):
    """Actors that each have at most one command at a time. `options` are those of each one's `Collector`."""

    def __init__(self, backend: Any, factories: Sequence[Any], options: dict[str, Any]) -> None:
        super().__init__(factories, release=backend.close)
        self.backend, self.options = backend, options

    def start(self, actors: int) -> None:
        for ids in even_ranges(self.num_envs, actors):
            self.members.append(self._start(ids))
        self.surroundings = transport.pack(transport.Surroundings())
        self._adopt(self._ask(self.members, "describe", lambda _: []))

    def _start(self, ids: range) -> ActorHandle:
        return self.backend.start(ids)

    def _adopt(self, described: list[dict[str, Any]]) -> None:
        super()._adopt(described)
        self._join_reset_infos([one["reset_info"] for one in described])

    def reset(self, seed: int | None, mask: np.ndarray) -> None:
        self._join_reset_infos(self._ask(self.members, "reset", lambda ids: [seed, mask[ids]]))

    def _join_reset_infos(self, infos: list[dict[str, Any]]) -> None:
        self.reset_info = join_infos(infos, (self.num_envs,), [len(actor.ids) for actor in self.members])

    def send(self, actor: ActorHandle, command: Command) -> None:
        setup = None if actor.is_set_up else (self.surroundings, self._arguments(actor.ids))
        new = command.weights if command.weights is not actor.weights else None
        actor.command, actor.weights, actor.is_set_up, actor.busy = command, new or actor.weights, True, True
        actor.send(setup, new and new.shared)

    def listen(self, wait: bool = True) -> None:
        """Takes in the replies that have come. An error in a rollout is raised; any other is left in its command."""
        busy = [actor for actor in self.members if actor.busy]
        for actor in self.backend.ready(busy, wait) if busy else ():
            command = actor.command
            try:
                command.result = actor.take_reply(actor.receive)
            except WorkerLost:
                if not self.restarts_left:
                    raise
                self.broken_episodes += actor.open_episodes
                self.send(self._replace(actor), command)
            except Exception as error:
                if command.block or actor.busy:
                    raise
                command.error = error
            else:
                if command.block:
                    actor.open_episodes = int(np.count_nonzero(~command.result[0].done[-1]))

    def _ask(
        self, members: Sequence[ActorHandle], method: str, arguments: Arguments, replayed: bool = False
    ) -> list[Any]:
        """Each actor first ends the rollout that it is making. A replacement is given every command again."""
        commands = [Command(transport.pack((method, arguments(actor.ids)))) for actor in members]
        with self.closing_on_error():
            self._wait_for_all()
            for actor, command in zip(members, commands, strict=True):
                self.send(actor, command)
            self._wait_for_all()
        for command in commands:
            if command.error:
                raise command.error
        return [command.result for command in commands]

    def _wait_for_all(self) -> None:
        while any(actor.busy for actor in self.members):
            self.listen()

    def _arguments(self, ids: range) -> bytes:
        seed = self.options["seed"]
        if seed is not None and self.restarts:  # a replacement must not play the same episodes again
            seed = int(np.random.SeedSequence(seed, spawn_key=(2, self.restarts)).generate_state(1)[0] >> 1)
        options = self.options | {"seed": None if seed is None else seed + ids.start}
        attributes = {name: {i: by_id[i] for i in ids} for name, by_id in self.attributes.items()}
        return transport.pack((ids, self.factories[ids.start : ids.stop], options, attributes))
