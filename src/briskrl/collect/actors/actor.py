"""What runs inside an actor, on either back end."""

import sys
import traceback
from dataclasses import replace
from typing import Any

import numpy as np

from briskrl import tree
from briskrl.collect.actors.policy_copy import PackedPolicy, PolicyCopy
from briskrl.collect.collector import Collector
from briskrl.collect.rollout import Rollout
from briskrl.envs import transport
from briskrl.envs.block import Block
from briskrl.envs.pool import Pool
from briskrl.envs.supervision import name_envs
from briskrl.errors import EnvError


def put_rows(block: Block, columns: slice | None, rows: dict[int, np.ndarray]) -> None:
    """Writes an actor's observations, by the number of their leaf, into its columns of a block."""
    for leaf, values in rows.items():
        block.obs[leaf][:, columns] = values


class Actor:
    """A `Collector` of the environments `ids`, and a copy of the policy."""

    def __init__(self) -> None:
        self.collector: Any = None
        self.copy = PolicyCopy()
        self.ids, self.policy_id = range(1), -1
        self.rows: dict[int, np.ndarray] = {}

    def run(self, command: bytes, setup: Any, weights: Any) -> tuple[bytes, dict[int, np.ndarray]]:
        """The pickled `(result, error)`, and beside it any numeric observations, which are too large to pickle.

        `setup` comes with the first command, and `weights` when they have changed.
        """
        self.rows = {}
        try:
            if setup is not None:
                surroundings, arguments = setup
                transport.unpack(surroundings).install()
                self._open(*transport.unpack(arguments))
            if weights is not None:
                self._load(*transport.unpack(weights))
            method, args = transport.unpack(command)
            return transport.pack_reply((getattr(self, method)(*args), None)), self.rows
        except Exception as error:
            return transport.pack_reply((None, self._explain(error))), {}

    def _open(self, ids: range, factories: Any, options: dict[str, Any], attributes: dict[str, Any]) -> None:
        self.ids, self.seed = ids, options["seed"]
        pool = Pool(factories, options.pop("workers"), options.pop("timeout_s"), first_id=ids.start)
        self.collector = Collector(pool, copy=False, **options)
        for name, by_id in attributes.items():
            self.set_attr(name, by_id)

    def _load(self, policy_id: int, packed: PackedPolicy) -> None:
        self.copy.load(packed, self.collector.device)
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)
            if self.seed is not None:
                torch.manual_seed(self.seed)
                self.seed = None
        before = self.collector._runner
        self.collector.policy = self.copy.policy
        if before and policy_id == self.policy_id:
            self.collector._runner.state = before.state
        elif before and before is self.collector._runner:
            before.clear_state()
        self.policy_id = policy_id

    def describe(self) -> dict[str, Any]:
        names = ("observation_space", "action_space", "reset_info")
        return {name: getattr(self.collector, name) for name in names}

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

    def reset(self, seed: int | None, mask: np.ndarray) -> dict[str, Any]:
        self.collector.reset(None if seed is None else seed + self.ids.start, mask)
        return self.collector.reset_info

    def wrap(self, wrapper: Any) -> dict[str, Any]:
        self.collector.wrap(wrapper)
        return self.describe()

    def call(self, name: Any, args: tuple[Any, ...], kwargs: dict[str, Any], ids: range) -> tuple[Any, ...]:
        """Actors are always asked about all of their environments, whatever `ids` says."""
        return self.collector.call(name, *args, **kwargs)

    def set_attr(self, name: str, by_id: dict[int, Any]) -> None:
        self.collector.set_attr(name, [by_id[i] for i in self.ids])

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
        error.add_note(f"In the actor process for {name_envs(self.ids)}:\n{trace}")
        return error
