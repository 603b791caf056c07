"""Vector environments of other libraries, stepped into the same blocks as the pool's own."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from briskrl import specs, tree
from briskrl.envs import legacy, placement
from briskrl.envs.block import Block, Plan, batch_action_reader, writer
from briskrl.envs.infos import InfoStack
from briskrl.errors import EnvError


def is_vector(env: Any) -> bool:
    return hasattr(env, "num_envs") and (isinstance(env, gym.vector.VectorEnv) or hasattr(env, "step_wait"))


class Foreign:
    """Offers a collector what `Pool` does. The environment stays its owner's to close."""

    resets = restarts = broken_episodes = 0

    def __init__(self, envs: Any) -> None:
        self.envs, self.num_envs = envs, envs.num_envs
        self.envpool = any(base.__name__ == "EnvPoolMixin" for base in type(envs.unwrapped).__mro__)
        self.convention = _convention(envs, self.envpool)
        self.mode = self.convention if self.convention is AutoresetMode.NEXT_STEP else AutoresetMode.SAME_STEP
        self.observation_space, self.action_space = envs.single_observation_space, envs.single_action_space
        if legacy.is_vector(envs):
            self.observation_space, self.action_space = map(
                legacy.convert, (self.observation_space, self.action_space)
            )
        self.obs_spec, self.action_spec = specs.of(self.observation_space), specs.of(self.action_space)
        self.reports_episodes = isinstance(envs.unwrapped, SyncVectorEnv | AsyncVectorEnv) and all(
            envs.unwrapped.call("has_wrapper_attr", "reports_episodes")
        )
        self.attributes: dict[str, dict[int, Any]] = {}
        self.access: dict[Block, _BlockAccess] = {}
        self.fillers: np.ndarray | None = None  # the environments whose next step only resets them
        self.stack = InfoStack(self.num_envs, None)

    def allocate(self, plan: Plan) -> Block:
        block = Block(plan)
        self.access[block] = _BlockAccess(block)
        return block

    def release(self, block: Block) -> None:
        del self.access[block]

    def reset(self, block: Block, row: int, seeds: dict[int, int | None]) -> None:
        if len(seeds) < self.num_envs:
            raise ValueError(f"A collector can reset the environments of {self.envs} only all at once.")
        # EnvPool takes seeds from its constructor alone.
        obs, info = self.envs.reset() if self.envpool else self.envs.reset(seed=seeds[0])
        if not isinstance(info, dict):
            raise ValueError(f"{self.envs} gives its infos as a list. Leave out the DictInfoToList wrapper.")
        self._put_obs(block, row, obs)
        self.fillers = None
        self.stack = InfoStack(self.num_envs, None)
        self.stack.add(0, info, self.stack.everywhere)

    def reset_infos(self, block: Block) -> dict[str, Any]:
        return self.stack.build((self.num_envs,))

    def infos(self, block: Block) -> dict[str, Any]:
        return self.stack.build(block.reward.shape)

    def fill(self, block: Block, deciders: Sequence[Callable[[int], None]], recover: Any) -> None:
        """As `Pool.fill`. There is no worker to lose, so `recover` is never called."""
        block.ends.fill(0)
        block.flags.fill(False)
        self.stack = InfoStack(self.num_envs, block.plan.info_keys)
        read_actions = self.access[block].read_actions
        for t in range(block.plan.steps):
            for decide in deciders:
                decide(t)
            obs, reward, terminated, truncated, info = self.envs.step(read_actions(t))
            block.reward[t] = reward
            self._put_obs(block, t + 1, obs)
            real = self.stack.everywhere
            if self.fillers is not None:
                block.filler[t], real, self.fillers = self.fillers, ~self.fillers, None
            if not (np.count_nonzero(terminated) or np.count_nonzero(truncated)):
                self.stack.add(t, info, real)
                continue
            block.terminated[t], block.truncated[t] = terminated, truncated
            done = block.terminated[t] | block.truncated[t]
            if self.convention is AutoresetMode.SAME_STEP:
                self._check_unwrapped(obs)
                self._take_finals(block, t, done, info)
            else:
                self.stack.add(t, info, real)
                block.end(np.flatnonzero(done), [rows[t + 1] for rows in block.obs])
                if self.convention is AutoresetMode.DISABLED:
                    self._reset_by_mask(block, t + 1, done)
                else:
                    self.fillers = done

    def _put_obs(self, block: Block, row: int, obs: Any) -> None:
        try:
            self.access[block].put_obs(row, obs)
        except specs.SpaceMismatch as error:
            raise EnvError(f"{self.envs} returned {error}.", range(self.num_envs)) from None

    def _reset_by_mask(self, block: Block, row: int, done: np.ndarray) -> None:
        before = [rows[row].copy() for rows in block.obs]
        self._put_obs(block, row, self.envs.reset(options={"reset_mask": done.copy()})[0])
        trusted = isinstance(self.envs.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        for rows, old in zip(block.obs, before, strict=True):
            if not (
                trusted or old.dtype.hasobject or np.array_equal(rows[row][~done], old[~done], equal_nan=True)
            ):
                raise ValueError(
                    f"{self.envs} has autoreset disabled, but a reset by mask changed the other environments "
                    "too, so its data cannot be exact. Make it honour reset_mask, or turn autoreset on."
                )
            rows[row][~done] = old[~done]

    def _check_unwrapped(self, obs: Any) -> None:
        inner = self.envs.unwrapped
        own = getattr(inner, "_observations", getattr(inner, "observations", None))
        if self.envs is not inner and own is not None and not data_equivalence(obs, own, exact=True):
            raise _finals_unwrapped(self.envs)

    def _take_finals(self, block: Block, t: int, done: np.ndarray, info: dict[str, Any]) -> None:
        finals = info.get("final_obs", info.get("final_observation"))
        if finals is None:
            raise ValueError(
                f'{self.envs} resets in the same step but gives no info["final_obs"], so the last transition of '
                "each episode is lost. Make it give one, or use next-step autoreset."
            )
        latest = getattr(self.envs.unwrapped, "_env_obs", None)
        for i in np.flatnonzero(done).tolist():
            final = finals[i] if isinstance(finals, np.ndarray) else tree.map(itemgetter(i), finals)
            if latest and _share_memory(final, latest[i]):
                raise ValueError(
                    f"Environment {i} returns the same array every time, and {self.envs} overwrote its final "
                    "observation. Return a copy from the environment, or give the collector its factory."
                )
            self.access[block].put_final((block.ends[i], i), final)
            block.ends[i] += 1
        # Where there is a final info, the plain one is the reset's.
        final_info = info.get("final_info")
        self.stack.add(t, info, self.stack.everywhere if final_info is None else ~done)
        if isinstance(final_info, dict):
            self.stack.add(t, final_info, done)
        elif final_info is not None:
            for i in np.flatnonzero(done).tolist():
                self.stack.add_own(t, i, final_info[i])

    def call(self, name: Any, args: Any = (), kwargs: Any = None) -> tuple[Any, ...]:
        if callable(name):
            raise TypeError(f"The environments of {self.envs} can be called only by the name of a method.")
        return tuple(self._method("call")(name, *args, **kwargs or {}))

    def set_attr(self, name: str, values: Any) -> None:
        self._method("set_attr")(name, values)
        self.attributes[name] = dict(enumerate(placement.one_each(values, self.num_envs)))

    def _method(self, name: str) -> Any:
        if not hasattr(self.envs.unwrapped, name):
            raise TypeError(f"{self.envs} has no {name}(). Give the collector an id or a factory to use it.")
        return getattr(self.envs.unwrapped, name)


class _BlockAccess:
    """The functions that write observations into one block and read actions from it."""

    def __init__(self, block: Block) -> None:
        plan = block.plan
        self.put_obs = writer(plan.obs_spec, block.obs, "obs", (plan.num_envs,))
        self.put_final = writer(plan.obs_spec, block.final, "final_obs")
        self.read_actions = batch_action_reader(plan.action_spec, block.action)


def wrappers_refused(envs: Any) -> ValueError:
    return ValueError(
        f"Wrappers apply to single environments, but {envs} is a vector environment that is already built. Wrap its "
        "environments when you create it, or pass an id or a factory instead."
    )


def _finals_unwrapped(envs: Any) -> ValueError:
    return ValueError(
        f"{envs} changes the observations of an environment with same-step autoreset, but not its final "
        "observations. Use next-step autoreset, or wrap the single environments."
    )


def _convention(envs: Any, envpool: bool) -> AutoresetMode:
    """How to handle this environment's episode ends. `DISABLED` stands for a reset by mask after each."""
    if legacy.is_vector(envs):
        legacy.check_version()
        return AutoresetMode.SAME_STEP
    if not isinstance(envs, gym.vector.VectorEnv):
        raise TypeError(
            f"{type(envs).__name__} is not a Gymnasium vector environment, so its episode ends cannot be read. "
            "Pass the factories that it was built from."
        )
    inner: Any = envs.unwrapped
    batch_size = inner.config["batch_size"] if envpool else getattr(inner, "batch_size", 0)
    if batch_size not in (0, envs.num_envs):
        raise ValueError(
            f"{envs} steps {batch_size} of its {envs.num_envs} environments at a time, so a rollout would mix their "
            "episodes. Create it without batch_size."
        )
    # The attribute first: some classes write each instance's mode into metadata that all of them share.
    declared = getattr(inner, "autoreset_mode", None) or envs.metadata.get("autoreset_mode")
    if declared is None:
        raise ValueError(
            f"{envs} does not say how it resets, so its final observations cannot be found. "
            'Set its metadata["autoreset_mode"] to a gymnasium.vector.AutoresetMode.'
        )
    mode = AutoresetMode(declared)
    if mode is AutoresetMode.SAME_STEP and envs.single_observation_space != inner.single_observation_space:
        raise _finals_unwrapped(envs)
    # A reset by mask spares the filler step. Vector wrappers may take it for a full one, and without shared
    # memory AsyncVectorEnv resets again after it.
    maskable = type(envs) is SyncVectorEnv or (type(envs) is AsyncVectorEnv and envs.shared_memory)
    return AutoresetMode.DISABLED if mode is AutoresetMode.NEXT_STEP and maskable else mode


def _share_memory(a: Any, b: Any) -> bool:
    pairs = zip(tree.leaves(a), tree.leaves(b), strict=False)
    return any(isinstance(x, np.ndarray) and np.may_share_memory(x, y) for x, y in pairs)
