"""Environments spread over processes, stepped into blocks. `make_vec` and `Collector` both stand on this."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

from gymnasium.vector import AutoresetMode

from briskrl import errors, machine, tree
from briskrl.envs import info_codec, placement, transport
from briskrl.envs.block import Block, Plan
from briskrl.envs.info_codec import Decoder
from briskrl.envs.placement import LoadMonitor
from briskrl.envs.process import Memory
from briskrl.envs.shard import Pace
from briskrl.envs.supervision import Arguments, Supervisor, WorkerLost
from briskrl.envs.worker import Local, Worker

_LOST, _UNKNOWN = object(), object()
PoolMember = Local | Worker
Recover = Callable[[int, list[int]], None]  # prepares a row for the environments of a replaced worker


class Pool(Supervisor[PoolMember]):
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
        super().__init__(factories, first_id)
        self.timeout_s, self.restarts_left = timeout_s, errors.count("restarts", restarts, least=0)
        self.groups, local = placement.split(factories, workers, timeout_s, self.restarts_left)
        self.in_caller = len(self.groups) == local  # whether there is no worker
        self.may_gather = local
        self.load: LoadMonitor | None = None
        self.members += [Local(ids, self.num_envs, first_id) for ids in self.groups[:local]]
        self.tables = [table for ids in self.groups for table in [dict[int, Any]()] * len(ids)]
        self.blocks: dict[int, tuple[Block, Any, Decoder]] = {}
        self.policies: dict[int, Any] = {}  # by block, the one that the shards hold
        self.resets = 0  # tells one user of the pool that another has moved it
        with self.closing_on_error():
            for ids in self.groups[local:]:
                self.members.append(self._start(ids))
            self._adopt(self._create(self.members))
            self._watch_load()

    def _adopt(self, described: list[dict[str, Any]]) -> None:
        super()._adopt(described)
        self.metadata, self.render_mode = described[0]["metadata"], described[0]["render_mode"]
        self.reports_episodes: bool = described[0]["reports_episodes"]
        # The caller's own shard can lead a rollout if nothing has to cross a pipe between two rows.
        numeric = all(leaf.numeric for leaf in tree.leaves((self.obs_spec, self.action_spec)))
        self.caller_leads = numeric and isinstance(self.members[0], Local)

    def wrap(self, wrapper: Callable[[Any], Any]) -> None:
        self.spread()  # they may not be movable afterwards
        super().wrap(wrapper)

    def _start(self, ids: range) -> Worker:
        eager = self.restarts_left > 0
        return Worker(ids, self.num_envs, self.first_id, eager=eager, timeout_s=self.timeout_s)

    @property
    def _workers(self) -> list[Worker]:
        return [member for member in self.members if isinstance(member, Worker)]

    def _create(self, members: Sequence[PoolMember]) -> list[Any]:
        workers = [member for member in members if isinstance(member, Worker)]
        surroundings = transport.pack(transport.Surroundings()) if workers else b""
        for worker in workers:
            worker.process.send(worker.setup, surroundings)
        for worker in self._workers:  # With no restart left, one's death must end the wait for any other.
            worker.watch = [worker] if self.restarts_left else self._workers
        return self._ask(members, "create", lambda ids: [self.factories[ids.start : ids.stop]])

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

    def _move(self, members: list[PoolMember]) -> None:
        """Hands all environments from the present members to these."""
        with self.closing_on_error():
            held = list(itertools.chain(*self._ask(self.members, "give", lambda _: [])))
            self.members[:], self.parked[:] = members, self._workers
            self._ask(members, "take", lambda ids: [held[ids.start : ids.stop]])
            for block, *_ in self.blocks.values():
                self._attach(members, block)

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

    def _attach(self, members: Sequence[PoolMember], block: Block) -> None:
        memory = self.blocks[id(block)][1]
        self.policies.pop(id(block), None)
        self._ask(members, "attach", lambda _: [id(block), block.plan], replayed=True, memory=memory)

    def release(self, block: Block) -> None:
        self.policies.pop(id(block), None)
        if self.blocks.pop(id(block), None):
            self._ask(self.members, "detach", lambda _: [id(block)], replayed=True)

    def reset(self, block: Block, row: int, seeds: dict[int, int | None], options: Any = None) -> None:
        """Resets the environments that have an entry in `seeds`, into `block.obs[row]`."""
        members = [member for member in self.members if any(i in seeds for i in member.ids)] or self.members
        block.layouts[-1] = 0
        self.resets += 1
        self._ask(members, "reset", lambda _: [id(block), row, seeds, options], block=block)

    def fill(
        self, block: Block, deciders: Sequence[Pace] = (), recover: Recover | None = None, policy: Any = None
    ) -> None:
        """Steps through every row of a block. A decider is called with each row's number, and writes its actions.

        With two deciders, each serves one of the `halves`. With none, the block has its actions already, or else
        each shard runs `policy`, which has a `plan` and its `memory`. That needs a pool with no restarts left.
        """
        members, steps, pace = self.members, block.plan.steps, None
        if load := self.load:
            if perf_counter() > load.due:
                self._follow(load)
            load.rows += steps
        if self.policies.get(id(block)) is not policy:
            self.policies[id(block)] = _UNKNOWN
            arguments = [id(block), policy and policy.plan]
            self._ask(members, "set_policy", lambda _: arguments, memory=policy and policy.memory)
            self.policies[id(block)] = policy
        try:
            if self.restarts_left or (deciders and not self.caller_leads):
                self._fill_by_rows(block, deciders or [lambda t: None], recover)
                return
            # Each process stays in its inner loop from the first row to the last.
            if deciders:
                deciders[0](0)
                pace = self._between_rows(block, deciders[0]) if steps > 1 else None
            self.begin(block, 0, steps, members, pace)
            self.finish(members, block)
        except Exception:
            with contextlib.suppress(Exception):  # The other half must finish, for the pool to stay usable.
                self.finish(self._workers, block, replayed=True)
            raise
        except BaseException:
            if any(worker.busy for worker in self._workers):
                self.abandon()
            raise

    def _between_rows(self, block: Block, decide: Pace) -> Pace:
        """What the caller's shard does before each row but the first, to keep the workers in step with it."""
        key, steps = id(block), block.plan.steps
        workers: list[Any] = self.members[1:]

        def pace(t: int) -> None:
            for worker in workers:
                worker.finish()
            decide(t)
            for worker in workers:
                worker.go_on(key, t, steps, decide)

        return pace if workers else decide

    def _fill_by_rows(self, block: Block, deciders: Sequence[Pace], recover: Recover | None) -> None:
        """Sends a command for each row. While the policy decides for one half, the other steps."""
        steps = block.plan.steps
        turns = list(zip(self.halves() if deciders[1:] else [self.members], deciders, strict=True))
        for t in range(steps + 1):
            for members, decide in turns:
                if t:
                    results = self.finish(members, block, recover is not None)
                    if self.restarts_left and recover and _LOST in results:
                        self._repeat_row(block, t - 1, members, results, recover)
                if t < steps:
                    decide(t)
                    self.begin(block, t, t + 1, members)

    def _repeat_row(
        self, block: Block, t: int, members: list[PoolMember], results: list[Any], recover: Recover
    ) -> None:
        """Replaces the workers that were lost in row `t`, until every environment has taken that step."""
        while lost := [member for member, result in zip(members, results, strict=True) if result is _LOST]:
            members = [self._restart(member) for member in lost]
            recover(t, [i for member in members for i in member.ids])
            self.begin(block, t, t + 1, members)
            results = self.finish(members, block, True)

    def halves(self) -> list[list[PoolMember]]:
        """The members in two sets that can take turns, or in one if there is only one member."""
        half = len(self.members) // 2
        return [members for members in (self.members[:half], self.members[half:]) if members]

    def begin(
        self, block: Block, start: int, stop: int, members: Sequence[PoolMember], pace: Pace | None = None
    ) -> None:
        if not members:
            self.check_open()
        if block.object_actions:
            self._send_objects(block, slice(start, stop), members)
        key = id(block)
        for member in members:
            member.begin(key, start, stop, pace)

    def step_some(self, block: Block, ids: Sequence[int]) -> None:
        """One step of only these environments, the slow way."""
        if block.object_actions:
            self._send_objects(block, slice(1), self.members)
        self._ask(self.members, "step", lambda _: [id(block), 0, 1, None, set(ids)], block=block)

    def _send_objects(self, block: Block, rows: slice, members: Sequence[PoolMember]) -> None:
        def arguments(ids: range) -> list[Any]:
            leaves = block.object_actions.items()
            return [id(block), rows, {leaf: array[rows, ids.start : ids.stop] for leaf, array in leaves}]

        self._ask(members, "put_actions", arguments, replayed=True)

    def finish(self, members: Sequence[PoolMember], block: Block | None, replayed: bool = False) -> list[Any]:
        """Waits for every member, and only then raises the first error, so that the pool stays usable.

        With `replayed`, a restart would repeat the command, so while one is left a lost worker gives `_LOST`.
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
                    self.abandon()
                    raise
                results.append(_LOST)
            except Exception as error:
                failure = failure or error
            except BaseException:
                self.abandon()
                raise
        if failure:
            raise failure
        return results

    def _deliver(self, update: info_codec.TableUpdate, member: PoolMember, block: Block) -> None:
        for ids in self.groups if self.parked else [member.ids]:
            table = self.tables[ids.start]
            if update.clear_first:
                table.clear()
            table.update(update.entries)
        for array, leaf, cell, reference in update.observations:
            getattr(block, array)[leaf][divmod(cell, self.num_envs)] = info_codec.value_of(table[reference])

    def _ask(
        self,
        members: Sequence[PoolMember],
        method: str,
        arguments: Arguments,
        replayed: bool = False,
        memory: Any = None,
        block: Block | None = None,
    ) -> list[Any]:
        """The shards' methods may also be given `memory`, and may write into `block`."""
        if not self.members:
            self.check_open()
        commands = [member.prepare(method, *arguments(member.ids)) for member in members]
        try:
            for member, command in zip(members, commands, strict=True):
                member.ask(command, memory)
        except BaseException:
            self.abandon()
            raise
        return self.finish(members, block, replayed)

    def _restart(self, lost: Any) -> PoolMember:
        with self.closing_on_error():
            if not self.restarts_left:
                lost.check()
            worker = self._replace(lost)
            self._create([worker])
            for block, *_ in self.blocks.values():
                self._attach([worker], block)
            for name, values in self.attributes.items():
                self._set(name, values, [worker])
            self._watch_load()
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

    def close(self) -> None:
        self.blocks.clear()
        self.policies.clear()
        self.load = None
        super().close()
