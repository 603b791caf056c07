"""What runs inside an actor, on either back end, and what travels to it."""

import sys
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from briskrl import tree
from briskrl.collect.actors.policy_copy import Parcel, PolicyCopy
from briskrl.collect.collector import Collector
from briskrl.collect.rollout import Rollout
from briskrl.envs import transport
from briskrl.envs.block import Block
from briskrl.envs.pool import Pool
from briskrl.errors import EnvError


@dataclass(eq=False)
class Weights:
    """One published state of the policy. Those of one `lineage` carry on each other's recurrent state."""

    version: int
    lineage: int
    shared: Any  # the pickled policy, in the back end's shared memory


@dataclass(eq=False)
class Order:
    """A call of a `Remote` method, kept until it is answered so that a replacement can be given it again."""

    data: bytes
    weights: Weights | None = None
    block: Block | None = None  # takes a rollout's numeric observations, in `columns`
    columns: slice | None = None
    answer: tuple[Any, Exception | None] | None = None


def put_rows(block: Block, columns: slice | None, rows: dict[int, np.ndarray]) -> None:
    """Writes an actor's observations, by the number of their leaf, into its columns of a block."""
    for leaf, values in rows.items():
        block.obs[leaf][:, columns] = values


class Remote:
    """A `Collector` of the environments `ids`, and a copy of the policy."""

    def __init__(self) -> None:
        self.collector: Any = None
        self.copy = PolicyCopy()
        self.ids, self.lineage = range(1), -1
        self.rows: dict[int, np.ndarray] = {}

    def obey(self, order: bytes, setup: Any, weights: Any) -> tuple[bytes, dict[int, np.ndarray]]:
        """The pickled `(result, error)`, and beside it any numeric observations, which are too large to pickle.

        `setup` comes with the first order, and `weights` when they have changed.
        """
        self.rows = {}
        try:
            if setup is not None:
                surroundings, arguments = setup
                transport.unpack(surroundings).install()
                self._open(*transport.unpack(arguments))
            if weights is not None:
                self._load(*transport.unpack(weights))
            method, args = transport.unpack(order)
            return transport.pack_reply((getattr(self, method)(*args), None)), self.rows
        except Exception as error:
            return transport.pack_reply((None, self._explain(error))), {}

    def _open(self, ids: range, factories: Any, options: dict[str, Any], attributes: dict[str, Any]) -> None:
        self.ids, self.seed = ids, options["seed"]
        pool = Pool(factories, options.pop("workers"), options.pop("timeout_s"), first_id=ids.start)
        self.collector = Collector(pool, copy=False, **options)
        for name, values in attributes.items():
            self.collector.set_attr(name, values)

    def _load(self, lineage: int, parcel: Parcel) -> None:
        self.copy.load(parcel, self.collector.device)
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)
            if self.seed is not None:
                torch.manual_seed(self.seed)
                self.seed = None
        before = self.collector._actor
        self.collector.policy = self.copy.policy
        if before and lineage == self.lineage:
            self.collector._actor.state = before.state
        elif before and before is self.collector._actor:
            before.clear_state()
        self.lineage = lineage

    def describe(self) -> tuple[Any, ...]:
        return self.collector.observation_space, self.collector.action_space, self.collector.reset_info

    def collect(self, deterministic: bool) -> tuple[Rollout, dict[str, float]]:
        """A rollout whose `obs_rows` holds only the leaves of objects, by number, and where its time went."""
        self.collector.deterministic = deterministic
        self.collector.seconds = dict.fromkeys(self.collector.seconds, 0.0)
        with self.copy.acting(self.collector.steps):
            rollout = next(self.collector)
        leaves = dict(enumerate(tree.leaves(rollout.obs_rows)))
        self.rows = {leaf: rows for leaf, rows in leaves.items() if not rows.dtype.hasobject}
        rollout.obs_rows = {leaf: rows for leaf, rows in leaves.items() if rows.dtype.hasobject}
        rollout.env_ids = np.array(self.ids)
        rollout.episodes = replace(rollout.episodes, env_ids=rollout.episodes.env_ids + self.ids.start)
        return rollout, self.collector.seconds

    def reset(self, seed: int | None, mask: np.ndarray) -> tuple[Any, ...]:
        self.collector.reset(None if seed is None else seed + self.ids.start, mask[self.ids])
        return self.describe()

    def wrap(self, wrapper: Any) -> tuple[Any, ...]:
        self.collector.wrap(wrapper)
        return self.describe()

    def call(self, name: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        return self.collector.call(name, *args, **kwargs)

    def set_attr(self, name: str, values: Sequence[Any]) -> None:
        self.collector.set_attr(name, values[self.ids.start : self.ids.stop])

    def close(self) -> None:
        if self.collector is not None:
            self.collector.close()

    def _explain(self, error: Exception) -> Exception:
        """An error that is sure to unpickle, and that says where it was raised."""
        if isinstance(error, EnvError):
            return error
        trace = "".join(traceback.format_exception(error))
        if type(error).__module__ != "builtins":
            error = RuntimeError(f"{type(error).__name__}: {error}")
        error.add_note(f"In {actor_name(self.ids)}:\n{trace}")
        return error


def actor_name(ids: range) -> str:
    return (
        f"the actor for environments {ids[0]} to {ids[-1]}"
        if ids[1:]
        else f"the actor for environment {ids[0]}"
    )
