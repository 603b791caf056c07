"""The environments of one process, and the loop that steps them into a block."""

import traceback
from collections.abc import Callable, Container, Iterable, MutableSequence, Sequence
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode
from numpy import ndarray

from briskrl import specs, tree
from briskrl.envs import moving, native
from briskrl.envs.block import Block, Plan, action_reader, by_cell, flat_memory, is_discrete, writer
from briskrl.envs.info_codec import Encoder, InfoArrays, TableUpdate
from briskrl.errors import EnvError
from briskrl.spaces import allowed_actions, can_mask
from briskrl.specs import Leaf

IDLE = -1
Pace = Callable[[int], None]
# An environment, whether its next step is to be a reset, and its entry in `masks`.
Held = tuple[gym.Env[Any, Any], bool, Any]
_STEP = "step() or the reset after it"


class Shard:
    """Environments `ids` of `num_envs`.

    `running[0]` is the cell (`row * num_envs + id`) of the environment that is being called, or `IDLE`. It
    names the one that raised, and lets another process see which one crashed or hangs. Errors add
    `first_id` to each id, since an actor's pool holds only a part of the user's environments.
    """

    def __init__(
        self,
        ids: range,
        num_envs: int,
        running: MutableSequence[int],
        local: bool,
        eager: bool = False,
        first_id: int = 0,
    ) -> None:
        self.ids, self.num_envs, self.running, self.eager = ids, num_envs, running, eager
        self.first_id = first_id
        self.envs: list[gym.Env[Any, Any]] = []
        self.steppers: list[Callable[[Any], Any]] = []
        self.masks: dict[int, Any] = {}  # by id, the latest "action_mask" of those whose reset gave one
        self.views: dict[int, _BlockView] = {}
        self.encoder = Encoder(local)

    def create(self, factories: Sequence[Callable[[], gym.Env[Any, Any]]]) -> dict[str, Any]:
        """Builds the environments and describes them."""
        self._each("its constructor", self.ids, lambda i: self.envs.append(factories[i - self.ids.start]()))
        if len({id(env.unwrapped) for env in self.envs}) < len(self.envs):
            raise ValueError(
                "The factory returned one environment twice. Make it build a new one on each call."
            )
        return self._describe()

    def wrap(self, wrapper: Callable[[gym.Env[Any, Any]], gym.Env[Any, Any]]) -> dict[str, Any]:
        self.envs = self._each("a wrapper", self.ids, lambda i: wrapper(self.envs[i - self.ids.start]))
        return self._describe()

    def _describe(self) -> dict[str, Any]:
        self.steppers = [env.step for env in self.envs]
        first = self.envs[0]
        for name in ("observation_space", "action_space"):
            check_same(
                name, {self.first_id + i: getattr(self.envs[i - self.ids.start], name) for i in self.ids}
            )
        names = ("observation_space", "action_space", "metadata", "render_mode")
        return {name: getattr(first, name) for name in names} | {
            "reports_episodes": first.has_wrapper_attr("reports_episodes")
        }

    def can_give(self, first: int) -> bool:
        """Whether the environments from id `first` on can go to another process."""
        return moving.is_movable(self.envs[max(first - self.ids.start, 0) :])

    def give(self) -> list[Held]:
        """Lets go of the environments, without closing them, for other shards to `take`."""
        rows = zip(self.ids, self.envs, self.steppers, strict=False)
        held = [(env, step != env.step, self.masks.pop(i, None)) for i, env, step in rows]
        self.envs, self.steppers, self.views = [], [], {}
        return held

    def take(self, held: list[Held]) -> None:
        self.envs = [env for env, *_ in held]
        self.masks = {i: mask for i, (*_, mask) in enumerate(held, self.ids.start) if mask is not None}
        self.steppers = [
            partial(self._reset_instead, index) if ended else env.step
            for index, (env, ended, _) in enumerate(held)
        ]
        self.encoder = Encoder(self.encoder.local)
        self.encoder.update.clear_first = True

    def attach(self, key: int, plan: Plan, buffer: Any) -> None:
        self.views[key] = _BlockView(Block(plan, buffer), self.ids, self.encoder)

    def detach(self, key: int) -> None:
        del self.views[key]

    def set_policy(self, key: int, plan: native.PolicyPlan | None, shared: Any = None) -> None:
        """From now on this policy chooses the actions of the block, or for None the caller does."""
        view = self.views[key]
        view.decide = plan and native.decider(plan, view.block, shared, self.ids)

    def reset(self, key: int, row: int, seeds: dict[int, int | None], options: Any) -> TableUpdate | None:
        """Resets those of our environments that have an entry in `seeds`, into `obs[row]`."""
        view, n = self.views[key], self.num_envs
        self.encoder.forget()  # the infos of a rollout that was given up

        def reset(i: int) -> None:
            env = self.envs[i - self.ids.start]
            obs, info = env.reset(seed=seeds[i], options=options)
            self.steppers[i - self.ids.start] = env.step
            self.masks.pop(i, None)
            if not view.plan.for_gymnasium and can_mask(mask := _mask_in(info), env.action_space):
                self.masks[i] = mask
            view.block.gave_mask[i] = i in self.masks
            view.put_obs(row * n + i, obs)
            self.encoder.write(view.info_arrays, view.plan.steps * n + i, info)

        self._each("reset()", [i for i in self.ids if i in seeds], reset)
        return view.flush()

    def put_actions(self, key: int, rows: slice, actions: dict[int, ndarray]) -> None:
        """Takes the leaves that shared memory cannot hold."""
        for leaf, values in actions.items():
            self.views[key].block.action[leaf][rows, self.ids.start : self.ids.stop] = values

    def step(
        self, key: int, start: int, stop: int, pace: Pace | None = None, only: Container[int] | None = None
    ) -> TableUpdate | None:
        """Steps through rows `start` to `stop`, and calls `pace(row)` before each but the first.

        A simulator leaves the caches cold for us, so that each call into C here costs a microsecond, while
        plain bytecode, which it also runs, costs little.
        """
        view, n, running = self.views[key], self.num_envs, self.running
        discrete, action, rewards, vectors, width, info_arrays = view.hot
        steppers: list[Any] = self.steppers
        if self.masks:
            steppers = [partial(self._step_by_mask, view, i) for i in self.ids]
        if only is not None:
            steppers = [step if i in only else None for i, step in zip(self.ids, steppers, strict=True)]
        if start == 0:
            view.clear()
        if view.decide:
            (pace := view.decide)(start)
        cell, others = start * n + self.ids.start - 1, n - len(steppers)
        while True:
            try:
                for step in steppers:
                    cell += 1
                    if step is None:
                        continue
                    running[0] = cell
                    obs, reward, terminated, truncated, info = step(
                        action(cell) if discrete is None else discrete[cell]
                    )
                    rewards[cell] = reward
                    if info and info_arrays is not None:
                        self.encoder.write(info_arrays, cell, info)
                    if terminated or truncated:
                        view.ended.append(cell)
                        view.terminated[cell], view.truncated[cell] = terminated, truncated
                        obs = self._end(view, cell % n, obs)
                    if vectors is not None:  # the usual case of `put_obs`, without its call
                        at = (cell + n) * width
                        try:
                            vectors[at : at + width] = obs
                            continue
                        except (TypeError, ValueError):
                            pass
                    view.put_obs(cell + n, obs)
            except Exception as error:
                self.encoder.forget()
                raise self._blame(error, _STEP) from None
            running[0] = IDLE
            start += 1
            if start == stop:
                break
            cell += others
            if pace:
                pace(start)
        # Infos are read when the block is full, so they can wait until then, unless we may crash first.
        if stop == view.plan.steps or self.eager or self.encoder.update.observations:
            return view.flush()
        return None

    def _step_by_mask(self, view: "_BlockView", i: int, action: Any) -> Any:
        index, t = i - self.ids.start, self.running[0] // self.num_envs
        if (draw := view.block.draws[t, i]) and (mask := self.masks.get(i)) is not None:
            space = view.plan.action_spec.space
            if type(space) is gym.spaces.Discrete and len(allowed := np.flatnonzero(mask)):  # the quick way
                action = space.start + type(space.start)(allowed[int((1 - draw) * len(allowed))])
            else:
                (action,) = allowed_actions(space, np.array([mask]), np.random.default_rng(int(draw * 2**53)))
            view.block.action[0][t, i] = action
        outcome = self.steppers[index](action)
        self.masks[i] = _mask_in(outcome[-1])
        return outcome

    def _end(self, view: "_BlockView", i: int, obs: Any) -> Any:
        """Handles the end of an episode, and returns the observation for the next row."""
        plan, index = view.plan, i - self.ids.start
        if plan.mode is AutoresetMode.SAME_STEP:
            # Before the reset: some environments return the same array every time.
            view.put_final(view.ends[i] * self.num_envs + i, obs)
            view.ends[i] += 1
            self.running[0] += plan.steps * self.num_envs  # a call of its own, to `timeout_s`
            obs, info = self.envs[index].reset()
            if self.masks:
                self.masks[i] = _mask_in(info)
            if plan.for_gymnasium:
                self.encoder.write(view.info_arrays, plan.steps * self.num_envs + i, info)
        elif plan.mode is AutoresetMode.NEXT_STEP:
            self.steppers[index] = partial(self._reset_instead, index)
        return obs

    def _reset_instead(self, index: int, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        obs, info = self.envs[index].reset()
        self.steppers[index] = self.envs[index].step
        return obs, 0.0, False, False, info

    def call(self, name: Any, args: tuple[Any, ...], kwargs: dict[str, Any], ids: Sequence[int]) -> list[Any]:
        envs = {i: self.envs[i - self.ids.start] for i in self.ids if i in ids}
        found = {
            i: partial(name, env) if callable(name) else env.get_wrapper_attr(name) for i, env in envs.items()
        }
        return self._each(
            f"{name}()", envs, lambda i: found[i](*args, **kwargs) if callable(found[i]) else found[i]
        )

    def set_attr(self, name: str, values: dict[int, Any]) -> None:
        envs = {i: self.envs[i - self.ids.start] for i in self.ids if i in values}
        self._each(f"setting {name}", envs, lambda i: envs[i].set_wrapper_attr(name, values[i]))

    def close(self) -> None:
        """Closes every environment, even if one of them raises."""
        envs, errors = dict(zip(self.ids, self.envs, strict=False)), []
        self.envs, self.steppers, self.views = [], [], {}
        for i in envs:
            try:
                self._each("close()", [i], lambda i: envs[i].close())
            except EnvError as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def _each(self, activity: str, ids: Iterable[int], function: Callable[[int], Any]) -> list[Any]:
        results = []
        try:
            for i in ids:
                self.running[0] = i
                results.append(function(i))
        except Exception as error:
            raise self._blame(error, activity) from None
        self.running[0] = IDLE
        return results

    def _blame(self, error: Exception, activity: str) -> EnvError:
        i, self.running[0] = self.first_id + self.running[0] % self.num_envs, IDLE
        if activity == _STEP and traceback.extract_tb(error.__traceback__)[-1].filename == __file__:
            error = specs.SpaceMismatch(f"a result that is not (obs, float, bool, bool, dict): {error}")
        if isinstance(error, specs.SpaceMismatch):
            return EnvError(
                f"Environment {i} returned {error}.\nRun `briskrl check` on it for a full report.", [i]
            )
        trace = "".join(traceback.format_exception(error))
        return EnvError(
            f"Environment {i} raised {type(error).__name__} in {activity}: {error}\n\n{trace}", [i]
        )


class _BlockView:
    """One shard's access to a block, by cell. Memoryviews take a scalar three times faster than arrays do."""

    def __init__(self, block: Block, ids: range, encoder: Encoder) -> None:
        self.block, self.plan, self.encoder = block, block.plan, encoder
        self.reward, self.terminated, self.truncated, self.ends = (
            array.reshape(-1).data for array in (block.reward, *block.flags[:2], block.ends)
        )
        layouts, slots = by_cell(block.layouts), by_cell(block.info_slots)
        self.info_arrays = InfoArrays(layouts, slots, self.plan.info_keys, self.plan.for_gymnasium)
        self.put_obs, self.put_final = self._writer("obs"), self._writer("final")
        obs, action = self.plan.obs_spec, self.plan.action_spec
        # What the inner loop needs. It takes a discrete action, and writes a vector, without a call.
        self.hot: tuple[Any, ...] = (
            by_cell(block.action[0]) if isinstance(action, Leaf) and is_discrete(action) else None,
            action_reader(action, block.action),
            self.reward,
            flat_memory(by_cell(block.obs[0])) if isinstance(obs, Leaf) else None,
            block.obs[0].shape[-1] if block.obs else 0,
            None if self.plan.info_keys == () else self.info_arrays,
        )
        self.decide: Pace | None = None
        self.ended: list[int] = []
        self.sparse = [array[..., ids.start : ids.stop] for array in (block.flags, block.layouts, block.ends)]

    def clear(self) -> None:
        """Zeroes what a step writes only when there is something to say."""
        if self.info_arrays.written:
            for array in self.sparse:
                array.fill(0)
            self.info_arrays.written = False
        while self.ended:  # cheaper than a fill, in which the processes would fight over every cache line
            cell = self.ended.pop()
            self.terminated[cell] = self.truncated[cell] = False
            self.ends[cell % self.plan.num_envs] = 0
        self.encoder.trim()

    def flush(self) -> TableUpdate | None:
        """Completes the infos, and returns what the caller needs to read them."""
        self.encoder.flush(self.info_arrays)
        return self.encoder.take_update()

    def _writer(self, name: str) -> Callable[[int, Any], None]:
        targets = [
            by_cell(array) if leaf.numeric else _ObjectSender(self.encoder, name, index, leaf)
            for index, (leaf, array) in enumerate(
                zip(tree.leaves(self.plan.obs_spec), getattr(self.block, name), strict=True)
            )
        ]
        return writer(self.plan.obs_spec, targets, "obs")


class _ObjectSender:
    """Stands in for an array of objects that lives in the caller, and sends it what is assigned."""

    def __init__(self, encoder: Encoder, array: str, index: int, leaf: Leaf) -> None:
        self.encoder, self.array, self.index, self.leaf = encoder, array, index, leaf

    def __setitem__(self, cell: int, value: Any) -> None:
        reference = self.encoder.refer(value, "obs", self.leaf.path)
        self.encoder.update.observations.append((self.array, self.index, cell, reference))


def _mask_in(info: Any) -> Any:
    return info.get("action_mask") if isinstance(info, dict) else None


def check_same(name: str, spaces: dict[int, gym.Space[Any]]) -> None:
    """Refuses environments whose spaces, given by their ids, differ."""
    (first, expected), *others = spaces.items()
    for i, space in others:
        if space is not expected and not _same(specs.of(expected), specs.of(space)):
            raise ValueError(
                f"Environment {i} has the {name} {space}, but environment {first} has {expected}. "
                "Give them one space, with a wrapper if need be."
            )


def _same(a: Any, b: Any) -> bool:
    ours, theirs = tree.flatten(a), tree.flatten(b)
    if ours.keys() != theirs.keys():
        return False
    pairs = [(leaf.space, theirs[path].space) for path, leaf in ours.items()]
    # A custom space with no `__eq__` never equals its copy from another process.
    return all(x == y or (type(x) is type(y) and type(x).__eq__ is object.__eq__) for x, y in pairs)
