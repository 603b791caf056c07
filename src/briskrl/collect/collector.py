"""Runs a policy in environments and gives the transitions, a rollout at a time."""

from collections.abc import Iterable, Mapping, Sequence
from time import perf_counter
from typing import Any, Self

import gymnasium as gym
import numpy as np

from briskrl import errors, specs, tree
from briskrl.collect import acting
from briskrl.collect.blocks import Access, Blocks
from briskrl.collect.episodes import EpisodeTracker, reported_episodes
from briskrl.collect.rollout import Rollout, new_stream_ids
from briskrl.envs.atari import GAME_KEY
from briskrl.envs.block import Block, Plan
from briskrl.envs.foreign import wrappers_refused
from briskrl.envs.opening import open_envs
from briskrl.envs.sources import Wrapper
from briskrl.tree import Tree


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

    `num_envs`, `workers`, `env_kwargs`, `wrappers` and `timeout_s` are those of `make_vec`.

    Attributes:
        deterministic: What a `Policy` is given under that name.
        reset_info: The batched info of the first reset.
        restarts, broken_episodes: The workers replaced so far, and the episodes cut short by that.
        seconds: The time spent so far in "env" and in "policy".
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
    ) -> None:
        self.steps = errors.count("steps", steps)
        self._seed = None if seed is None else errors.count("seed", seed, least=0)
        self._info_keys = (
            None if info_keys is None else (info_keys,) if isinstance(info_keys, str) else tuple(info_keys)
        )
        self._copy, self._device, self._store_device = copy, device, store_device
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
        self._policy: Any = None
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
        return self._policy

    @policy.setter
    def policy(self, policy: Any) -> None:
        if policy is not self._policy:
            self._actor = None if policy is None else acting.Actor(policy, self._device)
            self._policy = policy
            self._clear_state()

    def _clear_state(self) -> None:
        stateful = self._actor is not None and self._actor.function is None
        self._state = self._policy.initial_state(self.num_envs) if stateful else None

    def _set_up(self) -> None:
        source, keys = self._source, self._info_keys
        if keys is not None and source.reports_episodes:
            keys = (*keys, GAME_KEY)
        plan = Plan(source.obs_spec, source.action_spec, self.steps, self.num_envs, source.mode, keys)
        self._blocks = Blocks(source, plan, self._copy)
        self._random: acting.RandomActions | None = None
        self._start_streams(self._blocks.free().block, self._seed)

    def _start_streams(self, block: Block, seed: int | None) -> None:
        n = self.num_envs
        self._source.reset(block, 0, {i: None if seed is None else seed + i for i in range(n)})
        self.reset_info = self._source.reset_infos(block)
        self._obs = [rows[0].copy() for rows in block.obs]
        self._first = np.ones(n, bool)
        self._stream_id, self._start_step = new_stream_ids(n), np.zeros(n, np.int64)
        self._episodes = EpisodeTracker(n)
        self._interrupted = False

    def __next__(self) -> Rollout:
        if self._blocks is None:
            raise RuntimeError("This collector is closed. Create another.")
        started, policy_s = perf_counter(), self.seconds["policy"]
        access = self._blocks.free()
        block = access.block
        if self._interrupted:  # the steps of the rollout that raised are lost, so no stream can go on
            self._start_streams(block, None)
            self._clear_state()
        self._interrupted = True
        for rows, obs in zip(block.obs, self._obs, strict=True):
            rows[0] = obs
        rollout = self._package(self._blocks, block, self._fill(access))
        self._interrupted = False
        self.seconds["env"] += perf_counter() - started - (self.seconds["policy"] - policy_s)
        return rollout if self._store_device is None else rollout.to(self._store_device)

    def _fill(self, access: Access) -> list[Tree]:
        """Steps through a block, and returns the policy's extras for each row."""
        block, step = access.block, self._source.step
        extras: list[Tree] = []
        if self._actor is None:
            self._random = self._random or acting.RandomActions(
                block.plan.action_spec, self.steps, self.num_envs
            )
            self._random.fill(block.action, self._rng)
            if not self._source.restarts_left:  # nothing to wait for: each process runs through on its own
                step(block, 0, self.steps)
                return extras
        function = self._actor and self._actor.function
        observe, put_action, policy_s = access.observe, access.put_action, 0.0
        try:
            for t in range(self.steps):
                started = perf_counter()
                if function:
                    put_action(t, function(observe(t)))
                elif self._actor:
                    action, row, self._state = self._act(access, t, self._state)
                    put_action(t, action)
                    extras.append(row)
                policy_s += perf_counter() - started
                replaced = step(block, t, t + 1)
                while replaced:
                    self.restarts += len(replaced)
                    columns = np.concatenate([member.ids for member in replaced])
                    self._recover(block, t, columns)
                    self._act_again(access, t, columns, extras)
                    replaced = step(block, t, t + 1, replaced)
        except specs.SpaceMismatch as error:
            raise ValueError(f"The policy returned {error}.") from None
        self.seconds["policy"] += policy_s
        return extras

    def _act(self, access: Access, t: int, state: Tree, first: Any = None) -> tuple[Tree, Tree, Tree]:
        assert self._actor
        if first is None:
            first = access.block.began(t - 1) if t else self._first.copy()
        action, extras, state = self._actor.act(
            access.observe(t), state, first=first, deterministic=self.deterministic, rng=self._rng
        )
        return acting.as_numpy(action), acting.snapshot(extras, self.num_envs), state

    def _recover(self, block: Block, t: int, columns: np.ndarray) -> None:
        """Ends the episodes of a replaced worker at their last good step, and starts new ones at row `t`."""
        broken = columns[~(block.began(t - 1) if t else self._first)[columns]]
        self.broken_episodes += len(broken)
        block.flags[:, t, columns] = block.layouts[t, columns] = 0
        block.ends[columns] = block.began(slice(t))[:, columns].sum(axis=0)
        if t:
            block.truncated[t - 1, broken] = True
            block.end(broken, [rows[t] for rows in block.obs])
        else:  # the last good step is in a rollout that has left: it stays a cut, and its stream ends there
            self._stream_id[columns], self._start_step[columns] = new_stream_ids(len(columns)), 0
            self._episodes.returns[columns] = self._episodes.lengths[columns] = 0
            self._first[columns] = True
        seeds = self._rng.integers(2**31, size=len(columns))
        self._source.reset(block, t, dict(zip(columns.tolist(), seeds.tolist(), strict=True)))

    def _act_again(self, access: Access, t: int, columns: np.ndarray, extras: list[Tree]) -> None:
        """Decides anew for the restarted columns of row `t`. The others have taken their step."""

        def splice(kept: Any, new: Any) -> None:
            if kept is not None:
                kept[columns] = new[columns]

        if self._actor is None:
            return
        taken = [array[t].copy() for array in access.block.action]
        if self._actor.function:
            access.put_action(t, self._actor.function(access.observe(t)))
        else:
            # From a fresh state: the policy may update the one that it is given in place.
            everyone = np.ones(self.num_envs, bool)
            action, row, state = self._act(access, t, self._policy.initial_state(self.num_envs), everyone)
            access.put_action(t, action)
            tree.map(splice, (extras[t], self._state), (row, state))
        for array, kept in zip(access.block.action, taken, strict=True):
            splice(kept, array[t])
            array[t] = kept

    def _package(self, blocks: Blocks, block: Block, extras: list[Tree]) -> Rollout:
        plan, info = block.plan, self._source.infos(block)
        keep = np.copy if self._copy else np.asarray
        terminated, truncated, filler = keep(block.flags)
        done, valid, began = terminated | truncated, ~filler, block.began(slice(None))
        if self._source.reports_episodes:
            episodes = reported_episodes(info.get(GAME_KEY))
            if self._info_keys is not None and GAME_KEY not in self._info_keys:
                info = {key: values for key, values in info.items() if key not in (GAME_KEY, f"_{GAME_KEY}")}
        else:
            episodes = self._episodes.update(block.reward, done, valid)
        rollout = Rollout(
            obs_rows=tree.unflatten(plan.obs_spec, blocks.take_obs(block)),
            final_obs=tree.unflatten(plan.obs_spec, block.finals(done)),
            action=tree.unflatten(plan.action_spec, map(keep, block.action)),
            reward=keep(block.reward),
            terminated=terminated,
            truncated=truncated,
            first=np.concatenate([self._first[None], began[:-1]]),
            valid=valid,
            info=info,
            extras=acting.stack(extras),
            env_ids=np.arange(self.num_envs),
            stream_id=self._stream_id.copy(),
            start_step=self._start_step.copy(),
            episodes=episodes,
        )
        for obs, rows in zip(self._obs, block.obs, strict=True):
            obs[:] = rows[-1]
        self._first = began[-1]
        self._start_step += valid.sum(axis=0)
        return rollout

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Calls a method, or reads an attribute, of each environment."""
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
        self._clear_state()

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
