"""Runs a policy in environments and gives the transitions, a rollout at a time."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np

from briskrl import machine, specs, tree
from briskrl.collect import native
from briskrl.collect.agents import Agents, observe_more
from briskrl.collect.base import BaseCollector
from briskrl.collect.blocks import Access, Blocks, uploads_for
from briskrl.collect.policy import PolicyRunner, RandomActions, RandomAllowedActions, stack
from briskrl.collect.rollout import Rollout, reported_games
from briskrl.collect.streams import Streams
from briskrl.envs.atari import GAME_KEY
from briskrl.envs.block import Block, Plan
from briskrl.envs.foreign import is_vector, wrappers_refused
from briskrl.envs.multi_agent import layout_of
from briskrl.envs.opening import open_envs
from briskrl.envs.pool import Pool, Recover
from briskrl.envs.sources import Wrapper, torch_env_class
from briskrl.spaces import can_mask, observes_mask

if TYPE_CHECKING:
    from briskrl.collect.tensors import TensorLoop


@dataclass(frozen=True)
class Pauses:
    """What `Collector.take` does between the steps of one rollout.

    `between(t)` runs after `t` steps and before the policy sees their result, so it may change the policy's
    weights. If anything raises later, `failed` is first given a rollout in which those `t` steps are valid.
    """

    between: Callable[[int], None]
    failed: Callable[[Rollout], None]


class Collector(BaseCollector):
    """Runs a policy in several environments. It is an endless iterator, and each `next` returns a `Rollout`.

    The same seed gives the same rollouts for any `workers`. Use it in a `with` block, or call `close`.

    Args:
        env: Anything that `make_vec` takes, or a subclass of `TorchEnv`. It may also be an environment or a vector
            environment that exists already, which you then have to close yourself.
        policy: A function from a batch of NumPy observations to a batch of actions, a `torch.nn.Module`, or a
            `briskrl.Policy`. A compiled function gets tensors. None takes uniform random actions, among those that any
            `action_mask` allows.
        steps: The number of steps that each environment takes in one rollout.
        num_envs: The number of copies of the environment.
        workers: The number of worker processes, as in `make_vec`.
        seed: Environment `i` is seeded with `seed + i`. The policy's `rng` is derived from it too.
        copy: With False, a rollout is valid only until the next one is collected.
        info_keys: The keys of `info` to keep. None keeps all of them.
        device: Where a torch policy runs. By default, it runs where its parameters are.
        store_device: If given, rollouts hold tensors on this device instead of NumPy arrays.
        env_kwargs: Keyword arguments for the environment.
        wrappers: Functions that wrap each environment, as in `make_vec`.
        timeout_s: The longest time, in seconds, that one call to an environment may take.
        restarts: How many times in total a crashed or hung worker is replaced. The next failure raises an error.
        overlap: Whether the policy chooses actions for half of the environments while the other half steps. The policy
            is then called with half a batch, so a seed gives other random actions than without it.
        policies: Which agents of a PettingZoo environment form a group: "shared" groups those with equal spaces,
            "separate" gives each its own, and a dict is `{agent: group}`. `policy` may then be `{group: policy}`, and
            each result is `{group: Rollout}`.
        central_critic: Whether each agent's observation also holds `env.state()`, under the key "env_state".

    Attributes:
        deterministic: The value that `Policy.act` receives as `deterministic`. You can assign it between rollouts.
        groups: For a PettingZoo environment, the agents of each group.
        reset_info: The batched info of the first reset.
        restarts: The number of workers that have been replaced.
        broken_episodes: The number of episodes that were cut short because a worker was replaced.
        seconds: A dict of the time spent so far in "env" and in "policy".
    """

    def __init__(
        self,
        env: Any,
        policy: Any = None,
        *,
        steps: int,
        num_envs: int = 1,
        workers: int | str = "auto",
        seed: int | None = None,
        copy: bool = True,
        info_keys: Iterable[Any] | None = None,
        device: Any = None,
        store_device: Any = None,
        env_kwargs: Mapping[str, Any] | None = None,
        wrappers: Iterable[Wrapper] = (),
        timeout_s: float | None = None,
        restarts: int = 0,
        overlap: bool = False,
        policies: str | Mapping[Any, str] = "shared",
        central_critic: bool | str = False,
    ) -> None:
        super().__init__(steps, seed, info_keys, store_device)
        self._copy, self.device, self._overlap = copy, device, overlap
        # A key of its own: environment 0 has a generator from the bare seed.
        self._rng = np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=(1,)))
        self._blocks: Blocks | None = None
        if batched := torch_env_class(env):
            env, env_kwargs = batched(num_envs, **env_kwargs or {}), None
        self._source, self._owned = open_envs(
            env, num_envs, workers, env_kwargs, wrappers, timeout_s, restarts, overlap
        )
        self.num_envs = self._source.num_envs
        self._runner: PolicyRunner | None = None
        self._is_torch = bool(is_vector(env) and getattr(env, "metadata", {}).get("torch"))
        self._tensors: TensorLoop | None = None
        self._agents: Agents | None = None
        try:
            if layout_of(self._source):
                unusable = {"overlap": overlap, "restarts": restarts, "actors": isinstance(env, Pool)}
                self._set_up_agents(policies, central_critic, unusable)
                self.policy = policy
                return
            if policies != "shared" or central_critic is True:
                name = "policies" if policies != "shared" else "central_critic"
                raise ValueError(f"{name} is for the agents of a PettingZoo environment. Leave it out.")
            self.policy = policy
            self._set_up()
        except BaseException:
            self.close()
            raise

    def _set_up_agents(self, policies: Any, central_critic: bool | str, unusable: dict[str, Any]) -> None:
        for name in filter(unusable.get, unusable):
            raise ValueError(f"{name} cannot be used with a PettingZoo environment. Leave it out.")
        self._copy, source = False, self._source  # Splitting a rollout by groups copies it.
        self._set_up()
        if observe_more(source, central_critic):
            self._open_blocks().release()
            self._set_up()
        layout: Any = layout_of(source)
        self._agents = Agents(layout, self.num_envs, policies, self.device, not source.in_caller)
        what = f"A rollout of {self.steps:,} steps x {self.num_envs:,} environments x {len(layout.names):,} agents"
        machine.check_memory(what, self.steps * self._agents.row_bytes, "Use fewer steps or environments.")
        self._agents.start(self._columns(None), self._seed)
        self._runner = PolicyRunner(self._agents, None, self.num_envs, False)
        self.groups = {name: group.names for name, group in self._agents.groups.items()}

    @property
    def observation_space(self) -> gym.Space[Any]:
        """The observation space of one environment. With several agents, a Dict with one agent's for each group."""
        return (self._agents or self._source).observation_space

    @property
    def action_space(self) -> gym.Space[Any]:
        """The action space of one environment. With several agents, a Dict with one agent's for each group."""
        return (self._agents or self._source).action_space

    @property
    def policy(self) -> Any:
        """The policy. You can assign another between rollouts: episodes go on, and it starts from its initial state."""
        return self._agents.policy if self._agents else self._runner and self._runner.policy

    @policy.setter
    def policy(self, policy: Any) -> None:
        if self._agents and self._runner:
            self._runner.threads = self._agents.set_policy(policy)
        elif policy is not self.policy:
            workers = not getattr(self._source, "in_caller", False)
            self._runner = (
                None if policy is None else PolicyRunner(policy, self.device, self.num_envs, workers)
            )

    def _set_up(self) -> None:
        source, keys = self._source, self._info_keys
        if keys is not None and source.reports_episodes:
            keys = (*keys, GAME_KEY)
        plan = Plan(source.obs_spec, source.action_spec, self.steps, self.num_envs, source.mode, keys)
        if self._is_torch:  # Its observations and actions stay out of the blocks.
            plan = Plan({}, {}, self.steps, self.num_envs)
        space: Any = source.observation_space
        self._masked_random = None
        if observes_mask(space) and can_mask(space["action_mask"], source.action_space):
            self._masked_random = PolicyRunner(
                RandomAllowedActions(source.action_space), None, self.num_envs, False
            )
        self._blocks = Blocks(source, plan, self._copy)
        self._streams = Streams(plan)
        self._random: dict[int, RandomActions] = {}  # by the length of the rollout
        if self._is_torch:
            from briskrl.collect.tensors import TensorLoop

            self._tensors = TensorLoop(source, self._streams, self._info_keys)
        self.reset(self._seed)

    def reset(self, seed: int | None = None, mask: Any = None) -> None:
        """Starts new episodes, in all environments or in those where `mask` is true.

        The unfinished episodes are not continued, and the environments get new `stream_id`s.
        """
        block = self._open_blocks().free(self.steps).block
        columns = self._columns(mask)
        if self._tensors:
            self.reset_info, self.env_device = self._tensors.reset(seed, columns), self._tensors.env_device
        else:
            self._source.reset(block, 0, {i: None if seed is None else seed + i for i in columns.tolist()})
            self.reset_info = self._source.reset_infos(block)
        self._streams.start(block, columns)
        if self._agents:
            self._agents.start(columns, seed)
        self._resets = self._source.resets
        if mask is None:
            self._interrupted, self._masks_in_info = False, bool(block.gave_mask.any())

    def _open_blocks(self) -> Blocks:
        if self._blocks is None:
            raise RuntimeError("This collector is closed. Create another.")
        return self._blocks

    @property
    def can_pause(self) -> bool:
        """Whether `take` accepts pauses: all environments finish a step together, and every step is valid."""
        return not (self._overlap or self._is_torch or self._streams.has_fillers or self._agents)

    def __next__(self) -> Rollout:
        return self.take(self.steps)

    def take(self, steps: int, pauses: Pauses | None = None) -> Rollout:
        """Collects the next rollout with `steps` steps, in place of the length that the collector was made with.

        `pauses` is for the training loop, which updates between the steps. That costs much less than as many short
        rollouts.
        """
        started, source, runner = perf_counter(), self._source, self._runner or self._masked_random
        # No stream can go on after a rollout that raised, or after someone else has used the pool.
        if self._interrupted or self._resets != source.resets:
            self.reset()
        blocks = self._open_blocks()
        access = blocks.free(steps) if self.store_device is None else self._to_device(blocks.free(steps))
        self._interrupted = True
        self._policy_s = self._paused_s = 0.0
        try:
            if self._tensors:
                rollout, self._policy_s = self._tensors.collect(steps, runner, self.deterministic, self._rng)
            elif runner and runner.threads and not pauses:
                with runner.threads():
                    rollout = self._fill(blocks, access, None)
            else:
                rollout = self._fill(blocks, access, pauses)
        except specs.SpaceMismatch as error:
            raise ValueError(f"The policy returned {error}.") from None
        if self._agents:
            rollout = self._agents.split(rollout)  # type: ignore[assignment]
        self._interrupted, self._resets = False, source.resets
        self.seconds["policy"] += self._policy_s
        self.seconds["env"] += perf_counter() - started - self._policy_s - self._paused_s
        if self.store_device is None:
            return rollout
        return access.uploads.complete(rollout) if access.uploads else rollout.to(self.store_device)

    def _report_games(self, rollout: Rollout) -> None:
        rollout.episodes = reported_games(rollout.info[GAME_KEY], rollout.done)
        if self._info_keys is not None and GAME_KEY not in self._info_keys:
            del rollout.info[GAME_KEY], rollout.info[f"_{GAME_KEY}"]

    def _to_device(self, access: Access) -> Access:
        if self.device is None or self._is_torch or not (self._runner and self._runner.takes_tensors):
            return access
        uploads = uploads_for(access.block, self.device, self.store_device)
        return Access(access.block, uploads=uploads) if uploads else access

    def _fill(self, blocks: Blocks, access: Access, pauses: Pauses | None) -> Rollout:
        """Has the environments step through a block, and makes its rollout."""
        block, source, streams = access.block, self._source, self._streams
        runner = self._runner or self._masked_random
        streams.enter(block)
        if self._masks_in_info:
            block.draws[:] = 0 if runner else 1 - self._rng.random(block.draws.shape)
        if runner:
            runner.extras = []
        else:
            self._draw_actions(block)
        recover, extras = partial(self._recover, access), dict[str, Any]()
        if pauses:
            self._fill_with_pauses(access, pauses, recover)
        elif runner and self._overlap:
            self._fill_in_halves(access, runner)
        elif runner and (policy := self._native_policy(access, runner)):
            policy.begin(runner.state, streams.first, self._rng)
            source.fill(block, policy=policy)
            extras, runner.state, self._policy_s = policy.end()
        else:
            source.fill(block, [self._decider(access, runner, streams.first_at)] if runner else (), recover)
        extras = stack(runner.extras) if runner and any(runner.extras) else extras
        rollout = streams.leave(block, blocks.take_obs(block), source.infos(block), extras)
        if source.reports_episodes and GAME_KEY in rollout.info:
            self._report_games(rollout)
        return rollout

    def _native_policy(self, access: Access, runner: PolicyRunner) -> native.NativePolicy | None:
        """The policy in a form that the shards can run. That gives the same bits, so any rollout may go either way."""
        source, block = self._source, access.block
        if not isinstance(source, Pool) or source.restarts_left or block.plan.steps < native.LEAST_STEPS:
            return None
        obs = self._streams.as_obs(self._streams.obs)
        if not (program := runner.portable(obs, self._streams.first, self.deterministic, self._rng)):
            return None
        if access.native[0] is not program:
            fits = native.fits(program, block, runner.state)
            access.native = program, native.NativePolicy(program, block, source.in_caller) if fits else None
        return access.native[1]

    def _draw_actions(self, block: Block) -> None:
        steps = block.plan.steps
        if steps not in self._random:
            if "action_mask" in self.reset_info and not self._masks_in_info:
                warnings.warn(
                    "Random actions ignore the action_mask in this environment's info. Put "
                    'briskrl.wrappers.ObserveInfo(["action_mask"]) around each environment, with a flat mask.',
                    stacklevel=2,
                )
            self._random[steps] = RandomActions(block.plan.action_spec, steps, self.num_envs)
        self._random[steps].fill(block.action, self._rng)

    def _fill_with_pauses(self, access: Access, pauses: Pauses, recover: Recover) -> None:
        runner, between, taken = self._runner or self._masked_random, pauses.between, 0
        decide = self._decider(access, runner, self._streams.first_at)
        if runner and runner.threads:  # The policy's thread count must not reach `between`.
            decide = runner.threads()(decide)

        def pause_and_decide(t: int) -> None:
            nonlocal taken
            if t:
                taken, started = t, perf_counter()
                between(t)
                self._paused_s += perf_counter() - started
            decide(t)

        try:
            self._source.fill(access.block, [pause_and_decide], recover)
        except Exception:
            pauses.failed(self._streams.unfinished(access.block, taken))
            raise

    def _fill_in_halves(self, access: Access, runner: PolicyRunner) -> None:
        def first_at(columns: slice, block: Block, t: int) -> np.ndarray:
            return self._streams.first_at(block, t)[columns]

        parts, deciders = [], []
        for members in self._source.halves():
            columns = slice(members[0].ids.start, members[-1].ids.stop)
            parts.append(runner.part(columns))
            own = Access(access.block, columns, access.uploads)
            deciders.append(self._decider(own, parts[-1], partial(first_at, columns)))
        self._source.fill(access.block, deciders)
        runner.join(parts)

    def _decider(
        self, access: Access, runner: PolicyRunner | None, first_at: Callable[[Block, int], np.ndarray]
    ) -> Callable[[int], None]:
        """`decide(t)`, which shows the policy row `t` and writes its actions."""
        block, observe, put_action = access.block, access.observe, access.put_action
        function = runner and runner.function

        def decide(t: int) -> None:
            started = perf_counter()
            if function:
                put_action(t, function(observe(t)))
            elif runner:
                put_action(t, runner.act(observe(t), first_at(block, t), self.deterministic, self._rng))
            self._policy_s += perf_counter() - started

        return decide

    def _recover(self, access: Access, t: int, ids: list[int]) -> None:
        """Gets the environments of a replaced worker ready to take row `t`."""
        columns = np.array(ids)
        self.broken_episodes += self._streams.break_episodes(access.block, t, columns)
        seeds = self._rng.integers(2**31, size=len(ids))
        self._source.reset(access.block, t, dict(zip(ids, seeds.tolist(), strict=True)))
        if t == 0:
            self._streams.start(access.block, columns)
        if runner := self._runner or self._masked_random:
            self._decide_again(access, runner, t, columns)

    def _decide_again(self, access: Access, runner: PolicyRunner, t: int, columns: np.ndarray) -> None:
        """Decides anew for the restarted columns of row `t`. The others have taken their step, and keep it."""

        def splice(kept: Any, new: Any) -> None:
            if kept is not None:
                kept[columns] = new[columns]

        taken, state = [array[t].copy() for array in access.block.action], runner.state
        runner.clear_state()
        self._decider(access, runner, lambda *_: np.ones(self.num_envs, bool))(t)
        if not runner.function:
            tree.map(splice, (runner.extras[t], state), (runner.extras.pop(), runner.state))
            runner.state = state
        for array, row in zip(access.block.action, taken, strict=True):
            splice(row, array[t])
            array[t] = row

    def state_dict(self) -> dict[str, Any]:
        """Returns the collector's own state between two rollouts. The environments' own state is not included."""
        own = {
            "streams": self._streams.state_dict(),
            "rng": self._rng.bit_generator.state,
            "policy_state": deepcopy(self._runner.state) if self._runner else None,
        }
        if self._agents:
            own["agents"] = self._agents.state_dict()
        return own | super().state_dict() | (self._tensors.state_dict() if self._tensors else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores what `state_dict` returned. Either restore the environments too, or call `reset` afterwards."""
        self._streams.load_state_dict(state["streams"])
        self._rng.bit_generator.state = state["rng"]
        if self._tensors:
            self._tensors.load_state_dict(state)
        if self._agents:
            self._agents.load_state_dict(state["agents"])
        if self._runner:
            self._runner.state = deepcopy(state["policy_state"])
        super().load_state_dict(state)

    def wrap(self, wrapper: Wrapper) -> None:
        """Puts one more wrapper around each environment, and starts them all again from the seed."""
        if self._agents:
            raise ValueError(
                "The wrappers of a PettingZoo environment must be given at the start, as wrappers=."
            )
        if not self._owned or self._blocks is None:
            raise wrappers_refused("what this collector was given")
        self._source.wrap(wrapper)
        self._blocks.release()
        self._set_up()

    def close(self) -> None:
        """Ends the worker processes, and closes the environments that the collector made."""
        blocks, self._blocks = self._blocks, None
        if self._owned:
            super().close()
        elif blocks:
            blocks.release()
