"""Runs a policy in environments and gives the transitions, a rollout at a time."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from time import perf_counter
from typing import Any, Self

import gymnasium as gym
import numpy as np

from briskrl import errors, specs
from briskrl.collect import acting, recovery
from briskrl.collect import overlap as two_groups
from briskrl.collect.blocks import Access, Blocks
from briskrl.collect.episodes import reported_games
from briskrl.collect.rollout import Rollout
from briskrl.collect.streams import Streams
from briskrl.envs.atari import GAME_KEY
from briskrl.envs.block import Plan
from briskrl.envs.foreign import is_vector, wrappers_refused
from briskrl.envs.opening import open_envs
from briskrl.envs.pool import Pool
from briskrl.envs.sources import Wrapper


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
        self._actor: acting.Actor | None = None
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
                None if policy is None else acting.Actor(policy, self.device, self.num_envs, workers)
            )

    def _set_up(self) -> None:
        source, keys = self._source, self._info_keys
        if keys is not None and source.reports_episodes:
            keys = (*keys, GAME_KEY)
        plan = Plan(source.obs_spec, source.action_spec, self.steps, self.num_envs, source.mode, keys)
        self._blocks = Blocks(source, plan, self._copy)
        self._streams = Streams(plan)
        self._paced = source if isinstance(source, Pool) and source.can_fill(plan) else None
        self._random: acting.RandomActions | None = None
        self.reset(self._seed)

    def reset(self, seed: int | None = None, mask: Any = None) -> None:
        """Starts new episodes and streams, in all environments or where `mask` is true. The old ones stay cut."""
        block = self._open_blocks().free().block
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

    def __next__(self) -> Rollout:
        started, source, actor = perf_counter(), self._source, self._actor
        # No stream can go on after a rollout that raised, or after someone else has used the pool.
        if self._interrupted or self._resets != source.resets:
            self.reset()
        blocks = self._open_blocks()
        access = blocks.free() if self.store_device is None else self._to_device(blocks.free())
        block = access.block
        self._interrupted = True
        self._streams.enter(block)
        try:
            if actor and actor.threads:
                with actor.threads():
                    policy_s = self._fill(access)
            else:
                policy_s = self._fill(access)
        except specs.SpaceMismatch as error:
            raise ValueError(f"The policy returned {error}.") from None
        extras = acting.stack(actor.extras) if actor and any(actor.extras) else {}
        rollout = self._streams.leave(block, blocks.take_obs(block), source.infos(block), extras)
        if source.reports_episodes and GAME_KEY in rollout.info:
            self._report_games(rollout)
        self._interrupted, self._resets = False, source.resets
        self.seconds["policy"] += policy_s
        self.seconds["env"] += perf_counter() - started - policy_s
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

    def _fill(self, access: Access) -> float:
        """Takes every step of a rollout, and returns the seconds spent in the policy."""
        block, step, actor = access.block, self._source.step, self._actor
        if actor:
            actor.extras = []
        else:
            self._random = self._random or acting.RandomActions(
                block.plan.action_spec, self.steps, self.num_envs
            )
            self._random.fill(block.action, self._rng)
            if not self._source.restarts_left:  # nothing to wait for: each process runs through on its own
                step(block, 0, self.steps)
                return 0.0
        if actor and self._overlap:
            options: Any = {"deterministic": self.deterministic, "rng": self._rng}
            pool: Any = self._source
            return two_groups.fill(pool, access, actor, self._streams.first_at, **options)
        decide = self._decider(access)
        self._policy_s = 0.0
        if self._paced:
            self._paced.fill(block, decide)
            return self._policy_s
        for t in range(self.steps):
            decide(t)
            replaced = step(block, t, t + 1)
            while replaced:
                self.restarts += len(replaced)
                self._recover(access, t, np.concatenate([member.ids for member in replaced]))
                replaced = step(block, t, t + 1, replaced)
        return self._policy_s

    def _decider(self, access: Access) -> Callable[[int], None]:
        """`decide(t)`, which shows the policy row `t` and writes its actions."""
        actor, observe, put_action = self._actor, access.observe, access.put_action
        function = actor and actor.function

        def decide(t: int) -> None:
            started = perf_counter()
            if function:
                put_action(t, function(observe(t)))
            elif actor:
                first = self._streams.first_at(access.block, t)
                put_action(t, actor.act(observe(t), first, self.deterministic, self._rng))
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
