"""A collector whose policy runs inside several actors, on this machine or a Ray cluster."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Any

import numpy as np

from briskrl import errors, machine, tree
from briskrl.collect.actors import policy_copy
from briskrl.collect.actors.actor import put_rows
from briskrl.collect.actors.on_processes import Processes
from briskrl.collect.actors.pool import ActorPool, Command, Weights
from briskrl.collect.base import BaseCollector
from briskrl.collect.blocks import Blocks
from briskrl.collect.policy import check_policy
from briskrl.collect.rollout import Rollout, join
from briskrl.envs import sources, transport
from briskrl.envs.block import Plan

_RAY_RESTARTS_EACH = 10


@dataclass(eq=False)
class _Group:
    """The actors that make one rollout together: all of them, or one. `number` counts the rollouts asked for."""

    actors: slice  # of the pool's members
    blocks: Blocks
    commands: list[Any] = field(default_factory=list)
    number: int = 0

    @property
    def ready(self) -> bool:
        return all(command.result for command in self.commands)


class ParallelCollector(BaseCollector):
    """A collector that runs the policy in several actor processes, on this machine or on a Ray cluster.

    Each actor process holds some of the environments and a copy of the policy. The policy is copied when you assign it,
    and when you call `update_policy`. An error while collecting, or Ctrl-C, closes the collector. The arguments that
    are not listed here are those of `Collector`.

    Args:
        num_envs: The total number of environments, which are split evenly over the actor processes. Environment `i` is
            seeded with `seed + i`.
        actors: The number of actor processes.
        sync: With True, a rollout holds the environments of all processes, and they collect only while you wait for it.
            With False, they collect while you learn, and each rollout comes from one process as soon as it is ready. A
            process is then at most one rollout ahead. A rollout's weights were the latest at most `2 * actors` rollouts
            before it.
        backend: "process" for this machine, or "ray".
        address: The address of a Ray cluster. By default, the Ray that is already running is used, or else a local one
            is started.
        workers: The number of worker processes of each actor process.
        restarts: How many times in total a lost actor process is replaced. The default is 0, or on Ray 10 for each
            actor process. Its episodes are not continued, and its environments get new `stream_id`s.
    """

    _source: ActorPool

    def __init__(
        self,
        env: Any,
        policy: Any = None,
        *,
        steps: int,
        num_envs: int = 1,
        actors: int,
        sync: bool = True,
        backend: str = "process",
        address: str | None = None,
        workers: int = 0,
        seed: int | None = None,
        copy: bool = True,
        info_keys: Iterable[Any] | None = None,
        device: Any = None,
        store_device: Any = None,
        env_kwargs: Mapping[str, Any] | None = None,
        wrappers: Iterable[sources.Wrapper] = (),
        timeout_s: float | None = None,
        restarts: int | None = None,
    ) -> None:
        factories = sources.factories(env, num_envs, env_kwargs, wrappers)
        super().__init__(steps, seed, info_keys, store_device)
        self.num_envs, self.actors, self.sync = len(factories), errors.count("actors", actors), sync
        if self.actors > self.num_envs:
            raise ValueError(
                f"{actors} actors need at least as many environments, but num_envs is {self.num_envs}. Raise "
                "num_envs, or lower actors."
            )
        if backend == "process":
            machine.check_processes("actors", self.actors)
        if restarts is None:
            restarts = _RAY_RESTARTS_EACH * self.actors if backend == "ray" else 0
        restarts = errors.count("restarts", restarts, least=0)
        options = {
            "steps": self.steps,
            # Only a call in a worker can be stopped.
            "workers": max(errors.count("workers", workers, least=0), int(timeout_s is not None)),
            "seed": self._seed,
            "info_keys": self._info_keys,
            "device": device,
            "timeout_s": timeout_s,
        }
        with _sending("The environment's factory"):
            transport.pack(factories)
        self._copy, self._groups = copy or not sync, list[_Group]()
        self._policy, self._weights = policy, Weights(-1, 0, None)
        self._source = ActorPool(_backend(backend, address, self.actors, options), factories, options)
        with self._source.closing_on_error():
            self._publish(policy, 0)
            self._source.start(self.actors)
            self._set_up()
        self._source.restarts_left = restarts

    @property
    def policy(self) -> Any:
        """The policy. Assigning another sends it to the processes, where it starts from its initial state.

        Episodes go on.
        """
        return self._policy

    @policy.setter
    def policy(self, policy: Any) -> None:
        if policy is not self._policy:
            self._publish(policy, self._weights.policy_id + 1)

    def update_policy(self) -> int:
        """Sends the policy as it is now to the actor processes, and returns its `policy_version`.

        Every rollout that starts after the call uses it.
        """
        self._publish(self._policy, self._weights.policy_id)
        return self._weights.version

    def _publish(self, policy: Any, policy_id: int) -> None:
        self._source.check_open()
        if policy is not None:
            check_policy(policy)
        with _sending("The policy"):
            data = transport.pack((policy_id, policy_copy.pack(policy)))
        shared = self._source.backend.share(data)
        self._policy, self._weights = policy, Weights(self._weights.version + 1, policy_id, shared)

    def _set_up(self) -> None:
        pool = self._source
        for group in self._groups:
            group.blocks.release()
        self._groups, self._yielded, self._requested, self.reset_info = [], 0, 0, pool.reset_info
        for actors in [slice(None)] if self.sync else [slice(k, k + 1) for k in range(self.actors)]:
            plan = Plan(pool.obs_spec, {}, self.steps, sum(len(actor.ids) for actor in pool.members[actors]))
            self._groups.append(_Group(actors, Blocks(pool.backend, plan, self._copy)))

    def __next__(self) -> Rollout:
        started = perf_counter()
        with self._source.closing_on_error():
            for group in self._groups:
                if not group.commands:
                    self._request(group)
            group = self._first_ready()
            rollout, policy_share = self._assemble(group)
            self._yielded += 1
            if not self.sync:
                self._request(group)
        waited = perf_counter() - started
        self.seconds["policy"] += waited * policy_share
        self.seconds["env"] += waited * (1 - policy_share)
        return rollout if self.store_device is None else rollout.to(self.store_device)

    def _request(self, group: _Group) -> None:
        """Has the group start its next rollout."""
        data, block = transport.pack(("collect", (self.deterministic,))), group.blocks.free(self.steps).block
        group.number, self._requested = self._requested, self._requested + 1
        actors = self._source.members[group.actors]
        for actor in actors:
            columns = slice(actor.ids.start - actors[0].ids.start, actor.ids.stop - actors[0].ids.start)
            group.commands.append(Command(data, self._weights, block, columns))
            self._source.send(actor, group.commands[-1])

    def _first_ready(self) -> _Group:
        groups = sorted(self._groups, key=lambda group: group.number)
        oldest = groups[0]
        # This wait is what bounds the lag. The rollout was asked for `actors` places before its turn.
        if oldest.commands[0].weights is not self._weights and self._yielded >= oldest.number + self.actors:
            groups = [oldest]
        self._source.listen(wait=False)
        while not any(group.ready for group in groups):
            self._source.listen()
        return next(group for group in groups if group.ready)

    def _assemble(self, group: _Group) -> tuple[Rollout, float]:
        """The group's rollout, and the share of its time that went into the policy."""
        commands, group.commands = group.commands, []
        parts, seconds = zip(*(command.result for command in commands), strict=True)
        block = commands[0].block
        for command, part in zip(commands, parts, strict=True):
            put_rows(block, command.columns, part.obs_rows)
        obs_rows = tree.unflatten(block.plan.obs_spec, group.blocks.take_obs(block))
        rollout = join(parts, obs_rows) if parts[1:] else replace(parts[0], obs_rows=obs_rows)
        rollout.policy_version = commands[0].weights.version
        return rollout, sum(one["policy"] for one in seconds) / sum(sum(one.values()) for one in seconds)

    def reset(self, seed: int | None = None, mask: Any = None) -> None:
        """Starts new episodes, in all environments or in those where `mask` is true.

        Rollouts that were already being collected are still returned.
        """
        self._source.reset(seed, np.isin(np.arange(self.num_envs), self._columns(mask)))
        self.reset_info = self._source.reset_info

    def wrap(self, wrapper: sources.Wrapper) -> None:
        """Puts one more wrapper around each environment, and starts them all again from the seed."""
        self._source.wrap(wrapper)
        self._set_up()

    def close(self) -> None:
        """Ends the actor processes, and closes their environments."""
        self._groups, self._weights.shared = [], None
        super().close()


def _backend(name: str, address: str | None, actors: int, options: dict[str, Any]) -> Any:
    if name == "process":
        if address is not None:
            raise ValueError('address names a Ray cluster. Add backend="ray", or leave it out.')
        return Processes()
    if name != "ray":
        raise errors.unknown("backend", name, ["process", "ray"])
    if str(options["device"]) not in ("None", "cpu"):
        raise ValueError(
            "Actor processes on Ray run the policy on the CPU. Leave out device (act_device in train), or use "
            'backend="process".'
        )
    from briskrl.collect.actors.on_ray import Ray

    return Ray(address, actors, max(options["workers"], 1))


@contextmanager
def _sending(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ValueError(
            f"{what} cannot be sent to an actor process ({error}). Create the object that cannot be pickled inside "
            "it, or collect without actor processes."
        ) from error
