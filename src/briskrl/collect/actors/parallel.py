"""A collector whose policy runs inside several actors, on this machine or a Ray cluster."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from time import perf_counter
from typing import Any, Self

import numpy as np

from briskrl import errors, specs, tree
from briskrl.collect.actors import policy_copy
from briskrl.collect.actors.actor import Order, Weights, put_rows
from briskrl.collect.actors.on_processes import Processes
from briskrl.collect.actors.pool import Crew, Seat
from briskrl.collect.blocks import Blocks
from briskrl.collect.policy import check_policy
from briskrl.collect.rollout import Rollout, join, join_infos
from briskrl.envs import placement, sources, transport
from briskrl.envs.block import Plan
from briskrl.envs.pool import wrapped
from briskrl.envs.shard import check_same

_RAY_RESTARTS_EACH = 10


@dataclass(eq=False)
class _Team:
    """The actors that make one rollout together: all of them, or one. `number` counts the rollouts ordered."""

    seats: list[Seat]
    blocks: Blocks
    orders: list[Any] = field(default_factory=list)
    number: int = 0

    @property
    def ready(self) -> bool:
        return all(order.answer for order in self.orders)


class ParallelCollector:
    """An endless iterator of rollouts, from `actors` that each hold some environments and a copy of the policy.

    Args:
        num_envs: The total, which is split evenly over the actors. Environment `i` gets `seed + i`.
        sync: With True, each rollout joins all actors' columns, and they work only while it is waited for. With
            False, each actor's own comes as it is ready. An actor is then at most one rollout ahead, and a
            rollout's weights are those that were the latest at most `2 * actors` rollouts before it.
        backend: "process", or "ray" for the Ray that is running, the cluster at `address`, or else a local one.
        workers: Worker processes of each actor.
        restarts: How many times in all a lost actor is replaced: by default none, or on Ray 10 for each actor.
            Its episodes stay cut, and its columns go on with new `stream_id`s.

    The rest is as in `Collector`. The policy is copied when it is assigned and by `update_policy`. An error while
    collecting, or Ctrl-C, closes the collector.
    """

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
        self.steps, self.num_envs = errors.count("steps", steps), len(factories)
        self.actors, self.sync, self.store_device = errors.count("actors", actors), sync, store_device
        if self.actors > self.num_envs:
            raise ValueError(
                f"{actors} actors need at least as many environments, but num_envs is {self.num_envs}."
            )
        if restarts is None:
            restarts = _RAY_RESTARTS_EACH * self.actors if backend == "ray" else 0
        restarts = errors.count("restarts", restarts, least=0)
        options = {
            "steps": self.steps,
            # Only a call in a worker can be stopped.
            "workers": max(errors.count("workers", workers, least=0), int(timeout_s is not None)),
            "seed": None if seed is None else errors.count("seed", seed, least=0),
            "info_keys": info_keys if info_keys is None or isinstance(info_keys, str) else tuple(info_keys),
            "device": device,
            "timeout_s": timeout_s,
        }
        with _sending("The environment's factory"):
            transport.pack(factories)
        self.deterministic, self.seconds = False, {"env": 0.0, "policy": 0.0}
        self._copy, self._yielded, self._teams = copy or not sync, 0, list[_Team]()
        self._policy, self._weights = policy, Weights(-1, 0, None)
        self._crew = Crew(_backend(backend, address, self.actors, options), factories, options)
        self._close = weakref.finalize(self, self._crew.close)
        with self._closing_on_error():
            self._publish(policy, 0)
            self._crew.start(self.actors)
            self._set_up(self._ask("describe"))
        self._crew.restarts_left = restarts

    @property
    def policy(self) -> Any:
        """Assigning another publishes it. Episodes go on, and it starts from its initial state."""
        return self._policy

    @policy.setter
    def policy(self, policy: Any) -> None:
        if policy is not self._policy:
            self._publish(policy, self._weights.lineage + 1)

    @property
    def restarts(self) -> int:
        return self._crew.restarts

    @property
    def broken_episodes(self) -> int:
        return self._crew.broken_episodes

    def update_policy(self) -> int:
        """Publishes the policy as it is now, for each rollout that starts later. Returns its `policy_version`."""
        self._publish(self._policy, self._weights.lineage)
        return self._weights.version

    def _publish(self, policy: Any, lineage: int) -> None:
        self._check_open()
        if policy is not None:
            check_policy(policy)
        with _sending("The policy"):
            data = transport.pack((lineage, policy_copy.pack(policy)))
        shared = self._crew.backend.share(data)
        self._policy, self._weights = policy, Weights(self._weights.version + 1, lineage, shared)

    def _set_up(self, described: list[Any]) -> None:
        seats = self._crew.seats
        for k, name in enumerate(("observation_space", "action_space")):
            check_same(name, {seat.ids[0]: one[k] for seat, one in zip(seats, described, strict=True)})
        self.observation_space, self.action_space, _ = described[0]
        self._take_reset_info(described)
        for team in self._teams:
            team.blocks.release()
        self._teams, self._yielded, self._ordered = [], 0, 0
        for members in [seats] if self.sync else [[seat] for seat in seats]:
            width = sum(len(seat.ids) for seat in members)
            plan = Plan(specs.of(self.observation_space), {}, self.steps, width)
            self._teams.append(_Team(members, Blocks(self._crew.backend, plan, self._copy)))

    def _take_reset_info(self, described: list[Any]) -> None:
        widths = [len(seat.ids) for seat in self._crew.seats]
        self.reset_info = join_infos([one[2] for one in described], (self.num_envs,), widths)

    def __next__(self) -> Rollout:
        started = perf_counter()
        with self._closing_on_error():
            for team in self._teams:
                if not team.orders:
                    self._order(team)
            team = self._first_ready()
            rollout, policy_share = self._assemble(team)
            self._yielded += 1
            if not self.sync:
                self._order(team)
        waited = perf_counter() - started
        self.seconds["policy"] += waited * policy_share
        self.seconds["env"] += waited * (1 - policy_share)
        return rollout if self.store_device is None else rollout.to(self.store_device)

    def _order(self, team: _Team) -> None:
        data, block = transport.pack(("collect", (self.deterministic,))), team.blocks.free(self.steps).block
        team.number, self._ordered = self._ordered, self._ordered + 1
        offset = team.seats[0].ids.start
        for seat in team.seats:
            columns = slice(seat.ids.start - offset, seat.ids.stop - offset)
            team.orders.append(Order(data, self._weights, block, columns))
            self._crew.give(seat, team.orders[-1])

    def _first_ready(self) -> _Team:
        teams = sorted(self._teams, key=lambda team: team.number)
        oldest = teams[0]
        # This wait is what bounds the lag. The rollout was ordered `actors` places before its turn.
        if oldest.orders[0].weights is not self._weights and self._yielded >= oldest.number + self.actors:
            teams = [oldest]
        self._crew.listen(wait=False)
        while not any(team.ready for team in teams):
            self._crew.listen()
        return next(team for team in teams if team.ready)

    def _assemble(self, team: _Team) -> tuple[Rollout, float]:
        """The team's rollout, and the share of its time that went into the policy."""
        orders, team.orders = team.orders, []
        parts, seconds = zip(*(order.answer[0] for order in orders), strict=True)
        block = orders[0].block
        for order, part in zip(orders, parts, strict=True):
            put_rows(block, order.columns, part.obs_rows)
        obs_rows = tree.unflatten(block.plan.obs_spec, team.blocks.take_obs(block))
        rollout = join(parts, obs_rows) if parts[1:] else replace(parts[0], obs_rows=obs_rows)
        rollout.policy_version = orders[0].weights.version
        return rollout, sum(one["policy"] for one in seconds) / sum(sum(one.values()) for one in seconds)

    def reset(self, seed: int | None = None, mask: Any = None) -> None:
        """Starts new episodes and streams, everywhere or by `mask`. Rollouts that were under way still come."""
        everyone = np.arange(self.num_envs)
        chosen = everyone if mask is None else everyone[np.asarray(mask, bool)]
        self._take_reset_info(self._ask("reset", seed, np.isin(everyone, chosen)))

    def call(self, name: str | Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Calls a method, or reads an attribute, of each environment. A function is called with each."""
        return tuple(result for results in self._ask("call", name, args, kwargs) for result in results)

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def set_attr(self, name: str, values: Sequence[Any] | Any) -> None:
        """Sets an attribute of each environment, again after a restart. A list or tuple has a value for each."""
        values = placement.one_each(values, self.num_envs)
        self._ask("set_attr", name, values)
        self._crew.attributes[name] = values

    def wrap(self, wrapper: sources.Wrapper) -> None:
        """Puts one more wrapper around each environment, and starts them all again from the seed."""
        self._set_up(self._ask("wrap", wrapper))
        self._crew.factories = [partial(wrapped, make, wrapper) for make in self._crew.factories]

    def _ask(self, method: str, *args: Any) -> list[Any]:
        data = transport.pack((method, args))
        with self._closing_on_error():
            results, failures = zip(*self._crew.ask(data), strict=True)
        for failure in filter(None, failures):
            raise failure
        return list(results)

    def state_dict(self) -> dict[str, Any]:
        """What lasts beyond the actors. Their episodes do not."""
        return {name: getattr(self._crew, name) for name in ("attributes", "restarts", "broken_episodes")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, values in state["attributes"].items():
            self.set_attr(name, values)
        self._crew.restarts, self._crew.broken_episodes = state["restarts"], state["broken_episodes"]

    def _check_open(self) -> None:
        if not self._close.alive:
            raise RuntimeError("This collector is closed, by close(), Ctrl-C or an error. Create another.")

    @contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        self._check_open()
        try:
            yield
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._teams, self._weights.shared = [], None
        self._close()

    def __iter__(self) -> Self:
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _backend(name: str, address: str | None, actors: int, options: dict[str, Any]) -> Any:
    if name == "process":
        if address is not None:
            raise ValueError('address names a Ray cluster. Add backend="ray", or leave it out.')
        return Processes()
    if name != "ray":
        raise errors.unknown("backend", name, ["process", "ray"])
    if str(options["device"]) not in ("None", "cpu"):
        raise ValueError('Ray actors act on the CPU. Leave out their device, or use backend="process".')
    from briskrl.collect.actors.on_ray import Ray

    return Ray(address, actors, max(options["workers"], 1))


@contextmanager
def _sending(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ValueError(
            f"{what} cannot be sent to an actor ({error}). Build what it needs inside it, or use a Collector."
        ) from error
