"""Runs a policy in environments and gives the transitions, a rollout at a time."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from time import perf_counter
from typing import Any, Self

import gymnasium as gym
import numpy as np

from briskrl import errors, specs
from briskrl.collect import overlap as two_groups
from briskrl.collect import recovery
from briskrl.collect.blocks import Access, Blocks
from briskrl.collect.policy import PolicyRunner, RandomActions, stack
from briskrl.collect.rollout import Rollout, reported_games
from briskrl.collect.streams import Streams
from briskrl.envs.atari import GAME_KEY
from briskrl.envs.block import Plan
from briskrl.envs.foreign import is_vector, wrappers_refused
from briskrl.envs.opening import open_envs
from briskrl.envs.pool import Pool
from briskrl.envs.sources import Wrapper


@dataclass(frozen=True)
class Pauses:
    """What `Collector.take` does between the steps of one rollout.

    `between(t)` runs after `t` steps and before the policy sees their result, so it may change the policy's
    weights. If anything raises later, `failed` is first given a rollout in which those `t` steps are valid.
    """

    between: Callable[[int], None]
    failed: Callable[[Rollout], None]


class Collector:
    """An endless iterator of rollouts. The same seed gives the same rollouts for any `workers`.

    Args:
        env: Whatever `make_vec` takes, or an environment or vector environment that exists already, which
            stays yours to close.
        policy: None for uniform random actions; a function from a batch of NumPy observations to a batch of
            actions; a `torch.nn.Module`; or a `briskrl.Policy`.
        steps: Steps of each environment in a rollout.
        seed: Environment `i` gets `seed + i`; the policy's `rng` derives from it too.
        copy: With False, a rollout is valid only until the next one.
        info_keys: The info keys to keep. None keeps all.
        device: Where a torch policy runs. By default, where its parameters are.
        store_device: If given, rollouts hold tensors on it.
        restarts: How many times in all a crashed or hung worker is replaced, before that is an error.
        overlap: Whether the policy decides for half of the environments while the other half steps. It is then
            called with half a batch, and its random draws fall to other steps than without.

    `num_envs`, `workers`, `env_kwargs`, `wrappers` and `timeout_s` are those of `make_vec`.

    Attributes:
        deterministic: What a `Policy` is given under that name.
        reset_info: The batched info of the first reset.
        restarts, broken_episodes: The workers replaced so far, and the episodes cut short by that.
        seconds: The time spent so far in "env" and in "policy".
    """

    def __new__(cls, env: Any = None, *args: Any, **options: Any) -> Any:
        if cls is Collector and is_vector(env) and getattr(env, "metadata", {}).get("torch"):
            from briskrl.collect.tensors import TensorCollector

            return super().__new__(TensorCollector)
        return super().__new__(cls)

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
    ) -> None:
        self.steps = errors.count("steps", steps)
        self._seed = None if seed is None else errors.count("seed", seed, least=0)
        self._info_keys = (
            None if info_keys is None else (info_keys,) if isinstance(info_keys, str) else tuple(info_keys)
        )
        self._copy, self.device, self.store_device, self._overlap = copy, device, store_device, overlap
        if overlap:
            workers = two_groups.choose_workers(env, num_envs, workers, restarts)
        # A key of its own: environment 0 has a generator from the bare seed.
        self._rng = np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=(1,)))
        self.deterministic = False
        self.restarts = self.broken_episodes = 0
        self.seconds = {"env": 0.0, "policy": 0.0}
        self._blocks: Blocks | None = None
        self._source, self._owned = open_envs(
            env, num_envs, workers, env_kwargs, wrappers, timeout_s, restarts
        )
        self.num_envs: int = self._source.num_envs
        self._actor: PolicyRunner | None = None
        try:
            self.policy = policy
            self._set_up()
        except BaseException:
            self.close()
            raise

    @property
    def observation_space(self) -> gym.Space[Any]:
        """That of one environment."""
        return self._source.observation_space

    @property
    def action_space(self) -> gym.Space[Any]:
        """That of one environment."""
        return self._source.action_space

    @property
    def policy(self) -> Any:
        """Can be assigned between rollouts. Episodes go on, and a new policy starts from its initial state."""
        return self._actor and self._actor.policy

    @policy.setter
    def policy(self, policy: Any) -> None:
        if policy is not self.policy:
            workers = not getattr(self._source, "in_caller", False)
            self._actor = (
                None if policy is None else PolicyRunner(policy, self.device, self.num_envs, workers)
            )

    def _set_up(self) -> None:
        source, keys = self._source, self._info_keys
        if keys is not None and source.reports_episodes:
            keys = (*keys, GAME_KEY)
        plan = Plan(source.obs_spec, source.action_spec, self.steps, self.num_envs, source.mode, keys)
        self._blocks = Blocks(source, plan, self._copy)
        self._streams = Streams(plan)
        self._paced: dict[int, bool] = {}  # These two are by the length of the rollout.
        self._random: dict[int, RandomActions] = {}
        self.reset(self._seed)

    def reset(self, seed: int | None = None, mask: Any = None) -> None:
        """Starts new episodes and streams, in all environments or where `mask` is true. The old ones stay cut."""
        block = self._open_blocks().free(self.steps).block
        columns = (
            np.arange(self.num_envs) if mask is None else np.arange(self.num_envs)[np.asarray(mask, bool)]
        )
        self._source.reset(block, 0, {i: None if seed is None else seed + i for i in columns.tolist()})
        self.reset_info = self._source.reset_infos(block)
        self._streams.start(block, columns)
        self._resets = self._source.resets
        if mask is None:
            self._interrupted = False

    def _open_blocks(self) -> Blocks:
        if self._blocks is None:
            raise RuntimeError("This collector is closed. Create another.")
        return self._blocks

    @property
    def can_pause(self) -> bool:
        """Whether `take` serves: all environments finish a step together, and every step is valid."""
        return not (self._overlap or self._streams.has_fillers)

    def __next__(self) -> Rollout:
        return self.take(self.steps)

    def take(self, steps: int, pauses: Pauses | None = None) -> Rollout:
        """The next rollout, of any length. One with pauses costs much less than as many short ones."""
        started, source, actor = perf_counter(), self._source, self._actor
        # No stream can go on after a rollout that raised, or after someone else has used the pool.
        if self._interrupted or self._resets != source.resets:
            self.reset()
        blocks = self._open_blocks()
        access = blocks.free(steps) if self.store_device is None else self._to_device(blocks.free(steps))
        block = access.block
        self._interrupted = True
        self._streams.enter(block)
        self._policy_s = self._paused_s = 0.0
        try:
            if pauses:
                self._fill_with_pauses(access, pauses)
            elif actor and actor.threads:
                with actor.threads():
                    self._fill(access, self._decider(access))
            else:
                self._fill(access, self._decider(access))
        except specs.SpaceMismatch as error:
            raise ValueError(f"The policy returned {error}.") from None
        extras = stack(actor.extras) if actor and any(actor.extras) else {}
        rollout = self._streams.leave(block, blocks.take_obs(block), source.infos(block), extras)
        if source.reports_episodes and GAME_KEY in rollout.info:
            self._report_games(rollout)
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
        if self.device is None or not (self._actor and self._actor.takes_tensors):
            return access
        from briskrl.collect.uploads import uploads_for

        return Access(access.block, uploads=uploads_for(access.block, self.device, self.store_device))

    def _fill(self, access: Access, decide: Callable[[int], None], pausing: bool = False) -> None:
        """Takes every step of a rollout."""
        block, actor, plan = access.block, self._actor, access.block.plan
        source: Any = self._source
        steps = plan.steps
        if actor:
            actor.extras = []
        else:
            if steps not in self._random:
                self._random[steps] = RandomActions(plan.action_spec, steps, self.num_envs)
            self._random[steps].fill(block.action, self._rng)
            if not (pausing or source.restarts_left):  # nothing to wait for: each process runs through
                source.step(block, 0, steps)
                return
        if actor and self._overlap:
            options: Any = {"deterministic": self.deterministic, "rng": self._rng}
            self._policy_s = two_groups.fill(source, access, actor, self._streams.first_at, **options)
            return
        if steps not in self._paced:
            self._paced[steps] = isinstance(source, Pool) and source.can_fill(plan)
        if self._paced[steps]:
            source.fill(block, decide)
            return
        for t in range(steps):
            decide(t)
            replaced = source.step(block, t, t + 1)
            while replaced:
                self.restarts += len(replaced)
                self._recover(access, t, np.concatenate([member.ids for member in replaced]))
                replaced = source.step(block, t, t + 1, replaced)

    def _fill_with_pauses(self, access: Access, pauses: Pauses) -> None:
        decide, between, taken = self._decider(access), pauses.between, 0
        if self._actor and self._actor.threads:  # The policy's thread count must not reach `between`.
            decide = self._actor.threads()(decide)

        def pause_and_decide(t: int) -> None:
            nonlocal taken
            if t:
                taken, started = t, perf_counter()
                between(t)
                self._paused_s += perf_counter() - started
            decide(t)

        try:
            self._fill(access, pause_and_decide, pausing=True)
        except Exception:
            pauses.failed(self._streams.unfinished(access.block, taken))
            raise

    def _decider(self, access: Access) -> Callable[[int], None]:
        """`decide(t)`, which shows the policy row `t` and writes its actions."""
        actor, observe, put_action = self._actor, access.observe, access.put_action
        function, first_at, block = actor and actor.function, self._streams.first_at, access.block

        def decide(t: int) -> None:
            started = perf_counter()
            if function:
                put_action(t, function(observe(t)))
            elif actor:
                put_action(t, actor.act(observe(t), first_at(block, t), self.deterministic, self._rng))
            self._policy_s += perf_counter() - started

        return decide

    def _recover(self, access: Access, t: int, columns: np.ndarray) -> None:
        """Gets the environments of a replaced worker ready to take row `t`."""
        self.broken_episodes += recovery.break_episodes(access.block, self._streams, t, columns)
        seeds = self._rng.integers(2**31, size=len(columns))
        self._source.reset(access.block, t, dict(zip(columns.tolist(), seeds.tolist(), strict=True)))
        if t == 0:
            self._streams.start(access.block, columns)
        if self._actor:
            recovery.act_again(
                self._actor, access, t, columns, deterministic=self.deterministic, rng=self._rng
            )

    def state_dict(self) -> dict[str, Any]:
        """The collector's own state between two rollouts. What is inside the environments is not in it."""
        attributes = self._source.attributes
        return {
            "streams": self._streams.state_dict(),
            "rng": self._rng.bit_generator.state,
            "policy_state": deepcopy(self._actor.state) if self._actor else None,
            "attributes": {
                name: [by_id[i] for i in range(self.num_envs)] for name, by_id in attributes.items()
            },
            "restarts": self.restarts,
            "broken_episodes": self.broken_episodes,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Goes on from a `state_dict`, in environments that were put back as they were, or are `reset` next."""
        self._streams.load_state_dict(state["streams"])
        self._rng.bit_generator.state = state["rng"]
        if self._actor:
            self._actor.state = deepcopy(state["policy_state"])
        for name, values in state["attributes"].items():
            self.set_attr(name, values)
        self.restarts, self.broken_episodes = state["restarts"], state["broken_episodes"]

    def call(self, name: str | Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Calls a method, or reads an attribute, of each environment. A function is called with each."""
        return self._source.call(name, args, kwargs)

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def set_attr(self, name: str, values: Sequence[Any] | Any) -> None:
        """Sets an attribute of each environment, again after a restart. A list or tuple has a value for each."""
        self._source.set_attr(name, values)

    def wrap(self, wrapper: Wrapper) -> None:
        """Puts one more wrapper around each environment, and starts them all again from the seed."""
        if not self._owned or self._blocks is None:
            raise wrappers_refused("what this collector was given")
        self._source.wrap(wrapper)  # type: ignore[union-attr]
        self._blocks.release()
        self._set_up()

    def close(self) -> None:
        blocks, self._blocks = self._blocks, None
        if self._owned:
            self._source.close()  # type: ignore[union-attr]
        elif blocks:
            blocks.release()

    def __iter__(self) -> Self:
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
