"""The caller's side of the actors: who has which order, and the replacement of those that are lost."""

import os
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from briskrl.collect.actors.actor import Order, Weights, actor_name
from briskrl.envs import transport
from briskrl.envs.placement import even_ranges
from briskrl.envs.worker import WorkerLost


@dataclass(eq=False)
class Seat:
    """The place of one actor, which has at most one order at a time."""

    ids: range
    actor: Any
    order: Order | None = None
    weights: Weights | None = None  # those that the actor has
    is_set_up: bool = False
    open_episodes: int = 0


class Crew:
    """Actors that share out the environments. `options` are those of each one's `Collector`."""

    def __init__(self, backend: Any, factories: Sequence[Any], options: dict[str, Any]) -> None:
        self.backend, self.factories, self.options = backend, factories, options
        self.attributes: dict[str, list[Any]] = {}
        self.restarts = self.restarts_left = self.broken_episodes = 0
        self.seats: list[Seat] = []
        self.owner = os.getpid()

    def start(self, actors: int) -> None:
        self.seats = [Seat(ids, self.backend.start()) for ids in even_ranges(len(self.factories), actors)]
        self.surroundings = transport.pack(transport.Surroundings())

    def close(self) -> None:
        if os.getpid() == self.owner:  # a forked child must leave its parent's actors alone
            self.seats = []
            self.backend.close()

    def give(self, seat: Seat, order: Order) -> None:
        setup = None if seat.is_set_up else (self.surroundings, self._arguments(seat.ids))
        news = order.weights if order.weights is not seat.weights else None
        seat.order, seat.weights, seat.is_set_up = order, news or seat.weights, True
        seat.actor.send(order, setup, news and news.shared)

    def listen(self, wait: bool = True) -> None:
        """Takes in the answers that have come. An error in a rollout is raised; any other is left in its order."""
        busy = {seat.actor: (seat, seat.order) for seat in self.seats if seat.order}
        for actor in self.backend.ready(list(busy), wait) if busy else ():
            seat, order = busy[actor]
            seat.order = None
            try:
                result, error = pickle.loads(actor.receive(order))
            except ChildProcessError as death:
                remedy = "Give the collector `restarts` to go on after such a loss."
                result = None
                error = WorkerLost(f"Collection stopped: {actor_name(seat.ids)} {death}. {remedy}", seat.ids)
            if isinstance(error, WorkerLost) and self.restarts_left:
                self._replace(seat)
                self.give(seat, order)
            elif isinstance(error, WorkerLost) or (error and order.block):
                raise error
            else:
                order.answer = result, error
                if order.block:
                    seat.open_episodes = int(np.count_nonzero(~result[0].done[-1]))

    def ask(self, data: bytes) -> list[tuple[Any, Exception | None]]:
        """Each actor's answer to one order, which it takes after any rollout that it is making."""
        self._settle()
        orders = [Order(data) for _ in self.seats]
        for seat, order in zip(self.seats, orders, strict=True):
            self.give(seat, order)
        self._settle()
        return [order.answer for order in orders if order.answer]

    def _settle(self) -> None:
        while any(seat.order for seat in self.seats):
            self.listen()

    def _arguments(self, ids: range) -> bytes:
        seed, own = self.options["seed"], slice(ids.start, ids.stop)
        if seed is not None and self.restarts:  # a replacement must not play the same episodes again
            seed = int(np.random.SeedSequence(seed, spawn_key=(2, self.restarts)).generate_state(1)[0] >> 1)
        options = self.options | {"seed": None if seed is None else seed + ids.start}
        attributes = {name: values[own] for name, values in self.attributes.items()}
        return transport.pack((ids, self.factories[own], options, attributes))

    def _replace(self, seat: Seat) -> None:
        self.restarts, self.restarts_left = self.restarts + 1, self.restarts_left - 1
        self.broken_episodes += seat.open_episodes
        self.backend.stop([seat.actor])
        seat.actor, seat.weights, seat.is_set_up, seat.open_episodes = self.backend.start(), None, False, 0
