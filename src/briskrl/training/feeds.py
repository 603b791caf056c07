"""How an algorithm gets its data: the one part of the loop that differs between families.

A feed is made from the settings, before the environments and the algorithm exist. Its `rollout_steps` are the steps
of each environment in one `run.collect()`. Its `advance(run)` is one round, and must add to `run.agent.steps`.
"""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, Protocol

import numpy as np

from briskrl import specs, tree
from briskrl.algos.settings import OffPolicySettings, builtin_value, scheduled
from briskrl.collect.rollout import Rollout
from briskrl.envs.foreign import Foreign
from briskrl.replay import Batch, ReplayBuffer
from briskrl.replay.batch import split
from briskrl.replay.dataset_checks import ColumnCheck
from briskrl.replay.datasets import load_dataset
from briskrl.replay.hindsight import check_goals, goal_functions
from briskrl.spaces import observes_mask
from briskrl.training.agent import Agent
from briskrl.training.team import group_settings

_LEAST_PRIORITY = 1e-6  # so that every transition can be drawn again
_ROUND = 16  # steps or updates in one `advance`, which spreads the loop's own cost over them
# With small batches, a round is longer once the steps that wait for its end are under 2% of the buffer.
_LONG_ROUND, _LONG_ROUND_FROM = 64, 4096
_AHEAD_BYTES = 2**20


class Loop(Protocol):
    """What a feed uses of the run."""

    settings: Any
    algo: Any
    agent: Agent
    envs: Any
    device: Any
    can_pause: bool

    @property
    def finished(self) -> bool: ...

    def collect(self) -> Rollout: ...

    def collect_with_pauses(self, steps: int, between: Callable[[int], None]) -> Rollout: ...

    def update(self, data: Any) -> None: ...


class Rollouts:
    """On-policy: each rollout is learned from once, and dropped."""

    def __init__(self, settings: Any) -> None:
        self.rollout_steps = settings.rollout_steps

    def advance(self, run: Loop) -> None:
        run.update(run.collect())

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


def _buffer_options(settings: Any) -> dict[str, Any]:
    # Spawned, since the bare seed is also that of the agent's own generator.
    rng = np.random.default_rng(np.random.SeedSequence(settings.seed, spawn_key=(2,)))
    return {
        "n_step": settings.n_step,
        "gamma": settings.gamma,
        "frame_stack": settings.frame_stack,
        "info_keys": None if builtin_value(settings, "hindsight") else (),  # `compute_reward` may read any
        "seed": rng,
    }


class Replay:
    """Off-policy: after the warm-up, each `update_every_steps` steps earn `updates_per_round` updates.

    A round is several turns, and a turn is `rollout_steps` steps and the updates that they earn. The cost of
    a draw, of a rollout and of adding it is nearly all fixed. So small uniform batches are drawn several at a
    time, and the turns that use them share one rollout, which pauses for the updates.
    """

    def __init__(self, settings: Any) -> None:
        self.rollout_steps = math.ceil(settings.update_every_steps / settings.num_envs)
        self.buffer: ReplayBuffer | None = None  # The settings are final only once the spaces are known.
        self._ahead = 0  # how many batches are drawn at a time
        self._rounds: dict[bool, tuple[int, int]] = {}  # `_round`, by whether it may be long
        self._mixing: dict[str, Any] = {}  # the arguments of `sample` for hindsight and a dataset
        self._passed_on: dict[str, Any] = {}  # the values of `set_attr` that hindsight's environment has got

    def load(self, settings: Any, envs: Any, stack: ExitStack) -> None:
        """Readies `hindsight` and `dataset` for the collector `envs`. What this opens is closed with `stack`."""
        hindsight, dataset = builtin_value(settings, "hindsight") or None, builtin_value(settings, "dataset")
        shares = {name: builtin_value(settings, name) for name in ("hindsight_share", "dataset_share")}
        for name, source in {"hindsight": hindsight, "dataset": dataset}.items():
            if source is None and shares[f"{name}_share"] != getattr(OffPolicySettings, f"{name}_share"):
                raise ValueError(f"{name}_share has no effect without {name}. Set that too, or leave it out.")
        if hindsight is None and dataset is None:
            return
        if settings.recurrent:
            name, data = ("hindsight", "another goal") if hindsight else ("dataset", "a dataset's steps")
            raise ValueError(
                f"{name} cannot be used with recurrent: a recurrent network learns from the hidden state that it had "
                f"when it acted, and none is stored for {data}. Leave one of them out."
            )
        if hindsight:
            check_goals(tree.flatten(specs.of(envs.observation_space)))
            hindsight = _goal_env(envs._source, stack)
            goal_functions(hindsight)
        if dataset is not None:
            check = ColumnCheck(envs.observation_space, envs.action_space)
            dataset = load_dataset(dataset, _buffer_options(settings), check)
            if hindsight is not None:
                # A trial, so that missing infos show now. Training never draws from the dataset's own generator.
                dataset.sample(_ROUND, hindsight=hindsight)
        self._mixing = {"hindsight": hindsight, "dataset": dataset, **shares}

    def _pass_attributes_on(self, envs: Any) -> None:
        """Gives hindsight's environment what `set_attr` gave the first of `envs`, since rewards may depend on it."""
        if hasattr(goal_env := self._mixing["hindsight"], "set_wrapper_attr"):
            for name, values in envs._source.attributes.items():
                if name not in self._passed_on or self._passed_on[name] is not values[0]:
                    goal_env.set_wrapper_attr(name, values[0])
                    self._passed_on[name] = values[0]

    def advance(self, run: Loop) -> None:
        settings = run.settings
        if self.buffer is None:
            self.buffer = self._new_buffer(settings)
            _warn_if_all_warm_up(settings)
        if self._mixing:
            self._pass_attributes_on(run.envs)
        buffer, agent = self.buffer, run.agent
        if settings.prioritized:
            buffer.beta = scheduled("linear", run.algo.progress, settings.priority_beta, 1.0)
        if (long := len(buffer) >= _LONG_ROUND_FROM) not in self._rounds:
            self._rounds[long] = _round(run, long)
        turns, self._ahead = self._rounds[long]
        batches = _batches(run, buffer, self._ahead, self._mixing)

        every, per_round, warmup = (
            settings.update_every_steps,
            settings.updates_per_round,
            settings.warmup_steps,
        )
        num_envs, prioritized, rollout_steps = settings.num_envs, settings.prioritized, self.rollout_steps

        def earned(rows: int) -> int:
            """The run's updates after `rows` more steps of each environment than `agent.steps` has counted."""
            return (agent.steps + rows * num_envs - warmup) // every * per_round

        def learn(rows: int = 0) -> None:
            due = 0 if rows % rollout_steps else earned(rows)
            while agent.updates < due:
                run.update(batch := next(batches))
                if prioritized:
                    buffer.update_priorities(batch.index, _priority(run.algo) + _LEAST_PRIORITY)

        while turns:
            shared = self._shared_turns(run, turns) if len(buffer) else 1
            if shared > 1 and (count := earned(shared * rollout_steps) - agent.updates) > 0:
                batches = _batches(run, buffer, count, self._mixing)
            buffer.add(self._collect(run, shared, learn))
            learn()
            turns = 0 if run.finished else turns - shared

    def _shared_turns(self, run: Loop, most: int) -> int:
        """How many turns go into the next rollout. It stops at the end of the warm-up, and of the run."""
        settings = run.settings
        if self._ahead == 1 or not run.can_pause:
            return 1
        turn_steps, steps = self.rollout_steps * settings.num_envs, run.agent.steps
        turn_updates = math.ceil(turn_steps / settings.update_every_steps) * settings.updates_per_round
        end = min(settings.steps, settings.warmup_steps) if steps < settings.warmup_steps else settings.steps
        return max(1, min(most, self._ahead // turn_updates, math.ceil((end - steps) / turn_steps)))

    def _collect(self, run: Loop, turns: int, between: Callable[[int], None]) -> Rollout:
        def collect() -> Rollout:
            return (
                run.collect() if turns == 1 else run.collect_with_pauses(turns * self.rollout_steps, between)
            )

        settings = run.settings
        warming_up = run.agent.steps < settings.warmup_steps
        warming_up = warming_up and builtin_value(settings, "init") is None  # A trained policy acts at once.
        # Only the policy knows which actions a mask allows, and what its memory holds.
        if not warming_up or settings.recurrent or observes_mask(run.envs.observation_space):
            return collect()
        policy, run.envs.policy = run.envs.policy, None
        try:
            return collect()
        finally:
            run.envs.policy = policy

    def _new_buffer(self, settings: Any) -> ReplayBuffer:
        options = _buffer_options(settings)
        if settings.recurrent:  # The algorithm adds up its n steps itself, along each sequence.
            options |= {"n_step": 1, "extras_keys": ["state"]}
        sampler = "prioritized" if settings.prioritized else "uniform"
        return ReplayBuffer(settings.buffer_size, sampler=sampler, alpha=settings.priority_alpha, **options)

    def state_dict(self) -> dict[str, Any]:
        return {"buffer": self.buffer}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.buffer = state["buffer"]


class GroupReplay(Replay):
    """`Replay` for several agents. Each group has a buffer, and an update is one of each group that has data."""

    def __init__(self, settings: Any) -> None:
        super().__init__(settings)
        self.buffers: dict[str, ReplayBuffer] = {}

    def load(self, settings: Any, envs: Any, stack: ExitStack) -> None:
        if builtin_value(settings, "hindsight") or builtin_value(settings, "dataset") is not None:
            raise ValueError("hindsight and dataset do not support PettingZoo environments. Leave them out.")
        super().load(settings, envs, stack)

    def advance(self, run: Loop) -> None:
        settings, agent, buffers = run.settings, run.agent, self.buffers
        if not buffers:
            _warn_if_all_warm_up(settings)
            for number, group in enumerate(run.envs.groups):
                buffers[group] = self._new_buffer(group_settings(settings, number))
        for buffer in buffers.values() if settings.prioritized else ():
            buffer.beta = scheduled("linear", run.algo.progress, settings.priority_beta, 1.0)
        length = settings.sequence_length if settings.recurrent else None
        for _ in range(math.ceil(_ROUND / (self.rollout_steps * settings.num_envs))):
            rollouts: Any = self._collect(run, 1, lambda _: None)
            for group, rollout in rollouts.items():
                if rollout.valid.any():
                    buffers[group].add(rollout)
            rounds = (agent.steps - settings.warmup_steps) // settings.update_every_steps
            while agent.updates < rounds * settings.updates_per_round:
                batches = {
                    group: buffer.sample(
                        settings.batch_size, getattr(run.algo[group], "device", "cpu"), length, pad=True
                    )
                    for group, buffer in buffers.items()
                    if len(buffer)
                }
                run.update(batches)
                for group, batch in batches.items() if settings.prioritized else ():
                    buffers[group].update_priorities(
                        batch.index, _priority(run.algo[group]) + _LEAST_PRIORITY
                    )
            if run.finished:
                return

    def state_dict(self) -> dict[str, Any]:
        return {"buffers": self.buffers}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.buffers = state["buffers"]


def _warn_if_all_warm_up(settings: Any) -> None:
    if settings.steps <= settings.warmup_steps:
        warnings.warn(
            f"This run will learn nothing: its {settings.steps:,} steps all fall within warmup_steps="
            f"{settings.warmup_steps:,}. Raise steps, or lower warmup_steps.",
            stacklevel=3,
        )


def _round(run: Loop, may_be_long: bool) -> tuple[int, int]:
    """The turns of a round, and how many batches are drawn at a time."""
    settings = run.settings
    obs_bytes = sum(leaf.nbytes for leaf in tree.leaves(specs.of(run.envs.observation_space)))
    for size in (_LONG_ROUND, _ROUND) if may_be_long else (_ROUND,):
        turns = math.ceil(size / max(settings.update_every_steps, settings.updates_per_round))
        count = min(turns * settings.updates_per_round, size)
        if settings.num_envs > settings.update_every_steps:  # Evaluations wait for the end of a round.
            turns = min(turns, max(_ROUND, size // settings.num_envs))
        small = count * settings.batch_size * obs_bytes <= _AHEAD_BYTES
        if small and not (settings.recurrent or settings.prioritized):
            return turns, count
    return turns, 1


def _batches(run: Loop, buffer: ReplayBuffer, count: int, mixing: dict[str, Any]) -> Iterator[Batch]:
    """Endless batches, drawn `count` at a time when the first of them is asked for."""
    settings = run.settings
    length = settings.sequence_length if settings.recurrent else None
    while True:
        drawn = buffer.sample(count * settings.batch_size, run.device, length, pad=True, **mixing)
        drawn.info = {}  # Hindsight's may hold objects, which no compiled step takes.
        yield from split(drawn, count) if count > 1 else [drawn]


def _goal_env(source: Any, stack: ExitStack) -> Any:
    """An environment in this process, for its `compute_reward`. Workers cannot answer in the middle of a rollout."""
    if isinstance(source, Foreign):
        envs = source.envs.unwrapped
        if not hasattr(envs, "env_fns") or hasattr(envs, "compute_reward"):
            return envs
        return envs.envs[0] if hasattr(envs, "envs") else stack.enter_context(envs.env_fns[0]())
    return stack.enter_context(source.factories[0]())


def _priority(algo: Any) -> Any:
    if not hasattr(algo, "priority"):
        raise ValueError(
            f"prioritized=True needs {type(algo).__name__}.update to set `self.priority` to the size of each "
            "transition's error. A built-in algorithm takes that from its loss's metric \"priority\", so pass it on "
            "in a subclass. Or turn prioritized off."
        )
    return algo.priority


class Dataset:
    """Offline: every step of the run is one update, and the environments stand still."""

    rollout_steps = 1

    def __init__(self, settings: Any) -> None:
        self._dataset, self._options = settings.dataset, _buffer_options(settings)
        self.rng = self._options["seed"]

    def load(self, observation_space: Any, action_space: Any) -> None:
        """Reads the dataset, and refuses it if it does not fit the environment's spaces."""
        self.buffer = load_dataset(self._dataset, self._options, ColumnCheck(observation_space, action_space))

    def advance(self, run: Loop) -> None:
        settings = run.settings
        for _ in range(min(_ROUND, settings.steps - run.agent.steps)):
            run.update(self.buffer.sample(settings.batch_size, run.device))
            run.agent.steps += 1

    def state_dict(self) -> dict[str, Any]:
        return {"rng": self.rng.bit_generator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rng.bit_generator.state = state["rng"]


# By `Settings.learns_from`.
FEEDS: dict[str, Callable[[Any], Rollouts | Replay | Dataset]] = {
    "rollouts": Rollouts,
    "replay": Replay,
    "dataset": Dataset,
}
