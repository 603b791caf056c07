"""Environments spread over processes, stepped into blocks. `make_vec` and `Collector` both stand on this."""

import contextlib
import itertools
import os
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from time import perf_counter
from typing import Any

from gymnasium.vector import AutoresetMode

from briskrl import errors, machine, specs, tree
from briskrl.envs import info_codec, placement, transport
from briskrl.envs.block import Block, Plan
from briskrl.envs.info_codec import Decoder
from briskrl.envs.placement import LoadMonitor
from briskrl.envs.process import Memory
from briskrl.envs.shard import Pace, check_same
from briskrl.envs.worker import Local, Member, Worker, WorkerLost, shut_down
from briskrl.errors import EnvError

_LOST = object()


class Pool:
    """Each process holds a *group* of consecutive environments. The caller's own group, if any, is the first.

    While other programs keep the cores busy, the caller may hold every group, with the workers `parked`.
    """

    mode = AutoresetMode.SAME_STEP  # of the blocks that a collector asks for

    def __init__(
        self,
        factories: Sequence[Callable[[], Any]],
        workers: int | str = "auto",
        timeout_s: float | None = None,
        restarts: int = 0,
        first_id: int = 0,
    ) -> None:
        self.first_id = first_id
        self.factories, self.num_envs, self.timeout_s = factories, len(factories), timeout_s
        self.restarts_left = errors.count("restarts", restarts, least=0)
        self.groups, local = placement.split(factories, workers, timeout_s, self.restarts_left)
        self.in_caller = len(self.groups) == local  # whether there is no worker
        self.may_gather = local
        self.load: LoadMonitor | None = None
        self.parked: list[Member] = []
        self.members: list[Member] = [Local(ids, self.num_envs, first_id) for ids in self.groups[:local]]
        self.tables = [table for ids in self.groups for table in [dict[int, Any]()] * len(ids)]
        self.blocks: dict[int, tuple[Block, Any, Decoder]] = {}
        self.resets = 0  # tells one user of the pool that another has moved it
        self.attributes: dict[str, dict[int, Any]] = {}
        self._close = weakref.finalize(self, shut_down, self.members, self.parked, os.getpid())
        try:
            for ids in self.groups[local:]:
                self.members.append(self._spawn(ids))
            self._adopt(self._create(self.members))
            self._watch_load()
        except BaseException:
            self._abandon()
            raise

    def _adopt(self, described: list[dict[str, Any]]) -> None:
        for name in ("observation_space", "action_space"):
            check_same(
                name,
                {self.first_id + ids[0]: one[name] for ids, one in zip(self.groups, described, strict=True)},
            )
        first = described[0]
        self.observation_space, self.action_space = first["observation_space"], first["action_space"]
        self.metadata, self.render_mode = first["metadata"], first["render_mode"]
        self.reports_episodes: bool = first["reports_episodes"]
        self.obs_spec, self.action_spec = specs.of(self.observation_space), specs.of(self.action_space)

    def wrap(self, wrapper: Callable[[Any], Any]) -> None:
        """Puts one more wrapper around each running environment. Blocks made before no longer fit."""
        self.spread()  # they may not be movable afterwards
        self._adopt(self._ask(self.members, "wrap", lambda _: [wrapper]))
        self.factories = [partial(wrapped, factory, wrapper) for factory in self.factories]

    def _spawn(self, ids: range) -> Worker:
        return Worker(
            ids, self.num_envs, self.first_id, eager=self.restarts_left > 0, timeout_s=self.timeout_s
        )

    @property
    def _workers(self) -> list[Worker]:
        return [member for member in self.members if isinstance(member, Worker)]

    def _create(self, members: Sequence[Member]) -> list[Any]:
        workers = [member for member in members if isinstance(member, Worker)]
        surroundings = transport.pack(transport.Surroundings()) if workers else b""
        for worker in workers:
            worker.introduce(surroundings)
        self._watch()
        return self._ask(members, "create", lambda ids: [self.factories[ids.start : ids.stop]])

    def _watch(self) -> None:
        """With no restart left, one worker's death must end the wait for any other."""
        workers = self._workers
        for worker in workers:
            worker.watch = [worker] if self.restarts_left else workers

    def _watch_load(self) -> None:
        """With more processes than cores there is nothing to watch for: they always sleep."""
        if 0 < len(self._workers) < machine.usable_cores():
            self.load = LoadMonitor([worker.process.popen.pid for worker in self._workers])
            for worker in self._workers:
                worker.set_spin(True)

    def _follow(self, load: LoadMonitor) -> None:
        """Takes the advice of `load`. Only for a moment when every member is idle and no block is half full."""
        load.look()
        started = perf_counter()
        if not load.gather:
            if not self.spread():
                load.stay(perf_counter() - started)
        elif self.may_gather and not self.parked:
            # A refusal is for good, as looking through an environment takes time.
            self.may_gather = all(self._ask(self._workers, "can_give", lambda _: [0]))
            if self.may_gather:
                self._move([Local(range(self.num_envs), self.num_envs, self.first_id)])
                load.stay(perf_counter() - started)
        for worker in self._workers:
            worker.set_spin(load.spin)

    def spread(self) -> bool:
        """Returns gathered environments to their workers. False if they have become unfit to move."""
        if self.parked and self._ask(self.members, "can_give", lambda _: [self.groups[1].start])[0]:
            self._move([Local(self.groups[0], self.num_envs, self.first_id), *self.parked])
        return not self.parked

    def _move(self, members: list[Member]) -> None:
        """Hands all environments from the present members to these."""
        try:
            held = list(itertools.chain(*self._ask(self.members, "give", lambda _: [])))
            self.members[:], self.parked[:] = members, self._workers
            self._ask(members, "take", lambda ids: [held[ids.start : ids.stop]])
            for block, *_ in self.blocks.values():
                self._attach(members, block)
        except BaseException:
            self._abandon()
            raise

    def allocate(self, plan: Plan) -> Block:
        memory = None if self.in_caller else Memory(plan.nbytes)
        block = Block(plan, memory.buffer if memory else None)
        self.blocks[id(block)] = (
            block,
            memory or block.buffer,
            self.reader(block, slice(-1), range(self.num_envs)),
        )
        self._attach(self.members, block)
        return block

    def _attach(self, members: Sequence[Member], block: Block) -> None:
        memory = self.blocks[id(block)][1]
        self._ask(members, "attach", lambda _: [id(block), block.plan], memory, replayed=True)

    def release(self, block: Block) -> None:
        if self.blocks.pop(id(block), None):
            self._ask(self.members, "detach", lambda _: [id(block)], replayed=True)

    def reset(self, block: Block, row: int, seeds: dict[int, int | None], options: Any = None) -> None:
        """Resets the environments that have an entry in `seeds`, into `block.obs[row]`."""
        members = [member for member in self.members if any(i in seeds for i in member.ids)] or self.members
        block.layouts[-1] = 0
        self.resets += 1
        self._ask(members, "reset", lambda _: [id(block), row, seeds, options], block=block)

    def step(self, block: Block, start: int, stop: int, members: Sequence[Member] = ()) -> list[Member]:
        """Steps through rows `start` to `stop`. Returns the members that replace crashed ones, yet to be reset."""
        if load := self.load:
            if start == 0 and not members and perf_counter() > load.due:
                self._follow(load)
            load.rows += stop - start
        members = members or self.members
        try:
            self.begin(block, start, stop, members)
        except KeyboardInterrupt:
            self._abandon()
            raise
        results = self.finish(members, block, True)
        if not (self.restarts_left and _LOST in results):
            return []
        return [
            self._restart(member)
            for member, result in list(zip(members, results, strict=True))
            if result is _LOST
        ]

    def can_fill(self, plan: Plan) -> bool:
        """Whether `fill` serves: the caller holds a shard, and nothing need cross a pipe between two rows."""
        numeric = all(leaf.numeric for leaf in tree.leaves((plan.obs_spec, plan.action_spec)))
        return numeric and plan.steps > 1 and isinstance(self.members[0], Local)

    def fill(self, block: Block, decide: Pace) -> None:
        """`decide(t)` and `step` for every row, with each process staying in its inner loop from first to last."""
        if not self.members:
            raise self.closed_error()
        key, steps = id(block), block.plan.steps
        if load := self.load:
            if perf_counter() > load.due:
                self._follow(load)
            load.rows += steps
        workers: list[Any] = self.members[1:]

        def pace(t: int) -> None:
            for worker in workers:
                worker.finish()
            decide(t)
            for worker in workers:
                worker.go_on(key, t, steps, decide)

        decide(0)
        try:
            for member in self.members:
                member.begin(key, 0, steps, pace if workers else decide)
        except KeyboardInterrupt:
            self._abandon()
            raise
        self.finish(self.members, block)

    def begin(self, block: Block, start: int, stop: int, members: Sequence[Member]) -> None:
        if not members:
            raise self.closed_error()
        if block.object_actions:
            self._send_objects(block, slice(start, stop), members)
        key = id(block)
        for member in members:
            member.begin(key, start, stop)

    def step_some(self, block: Block, ids: Sequence[int]) -> None:
        """One step of only these environments, the slow way."""
        if block.object_actions:
            self._send_objects(block, slice(1), self.members)
        self._ask(self.members, "step", lambda _: [id(block), 0, 1, None, set(ids)], block=block)

    def _send_objects(self, block: Block, rows: slice, members: Sequence[Member]) -> None:
        def arguments(ids: range) -> list[Any]:
            leaves = block.object_actions.items()
            return [id(block), rows, {leaf: array[rows, ids.start : ids.stop] for leaf, array in leaves}]

        self._ask(members, "put_actions", arguments, replayed=True)

    def finish(self, members: Sequence[Member], block: Block | None, replayed: bool = False) -> list[Any]:
        """Waits for every member, and only then raises the first error, so that the pool stays usable.

        With `replayed`, a restart would repeat the order, so while one is left a lost worker gives `_LOST`.
        """
        results, failure = [], None
        for member in members:
            try:
                result = member.finish()
                if result is not None and block is not None:
                    self._deliver(result, member, block)
                results.append(result)
            except WorkerLost:
                if not (replayed and self.restarts_left):
                    self._abandon()
                    raise
                results.append(_LOST)
            except Exception as error:
                failure = failure or error
            except BaseException:
                self._abandon()
                raise
        if failure:
            raise failure
        return results

    def _deliver(self, update: info_codec.TableUpdate, member: Member, block: Block) -> None:
        for ids in self.groups if self.parked else [member.ids]:
            table = self.tables[ids.start]
            if update.clear_first:
                table.clear()
            table.update(update.entries)
        for array, leaf, cell, reference in update.observations:
            getattr(block, array)[leaf][divmod(cell, self.num_envs)] = info_codec.value_of(table[reference])

    def _ask(
        self,
        members: Sequence[Member],
        method: str,
        arguments: Callable[[range], Iterable[Any]],
        memory: Any = None,
        block: Block | None = None,
        replayed: bool = False,
    ) -> list[Any]:
        """Calls `method` of each member's shard, with the `arguments` for its environments."""
        if not self.members:
            raise self.closed_error()
        orders = [member.prepare(method, *arguments(member.ids)) for member in members]
        try:
            for member, order in zip(members, orders, strict=True):
                member.ask(order, memory)
        except BaseException:
            self._abandon()
            raise
        return self.finish(members, block, replayed)

    def _restart(self, lost: Any) -> Member:
        try:
            if not self.restarts_left:
                lost.check()
            lost.process.interrupt()
            lost.reap(0)
            index = self.members.index(lost)
            del self.members[index]
            self.members.insert(index, worker := self._spawn(lost.ids))
            self.restarts_left -= 1
            self._create([worker])
            for block, *_ in self.blocks.values():
                self._attach([worker], block)
            for name, values in self.attributes.items():
                self._set(name, values, [worker])
            self._watch_load()
        except BaseException:
            self._abandon()
            raise
        return worker

    def reader(self, block: Block, rows: int | slice, ids: range) -> Decoder:
        """For one row of some environments, or for several rows of all."""
        cells = rows, slice(ids.start, ids.stop)
        own = block.info_slots[cells].reshape(-1, info_codec.SLOT_BYTES)
        return Decoder(block.layouts[cells], own, self.tables[ids.start : ids.stop])

    def infos(self, block: Block) -> dict[str, Any]:
        """The infos of a full block, `[steps, num_envs]`."""
        return self.blocks[id(block)][2].read()

    def reset_infos(self, block: Block) -> dict[str, Any]:
        return self.reader(block, -1, range(self.num_envs)).read()

    def call(
        self, name: Any, args: Any = (), kwargs: Any = None, ids: Sequence[int] | None = None
    ) -> tuple[Any, ...]:
        """Calls a method, or reads an attribute, of each environment (or of `ids`)."""
        if name in ("reset", "step", "close"):
            raise ValueError(f"call({name!r}) would go behind the pool's back. Use its own {name}() instead.")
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

    def _set(self, name: str, by_id: dict[int, Any], members: Sequence[Member]) -> None:
        self._ask(
            members, "set_attr", lambda ids: [name, {i: by_id[i] for i in ids if i in by_id}], replayed=True
        )

    def close(self) -> None:
        self.blocks.clear()
        self.load = None
        self._close()

    def _abandon(self) -> None:
        """Closes on the way out of an error, which another from `close` must not hide."""
        with contextlib.suppress(EnvError):
            self.close()

    def closed_error(self) -> RuntimeError:
        return RuntimeError(
            "These environments are closed, by close(), Ctrl-C or a crash. Create them again."
        )


def wrapped(factory: Callable[[], Any], wrapper: Callable[[Any], Any]) -> Any:
    return wrapper(factory())
