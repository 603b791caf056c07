"""Collects from a vector environment written in torch, whose data never leaves its device."""

import math
from collections import Counter
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from time import perf_counter
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from torch import Tensor

from briskrl import devices, specs, tree
from briskrl.collect.policy import PolicyRunner, RandomActions, check_extra
from briskrl.collect.rollout import Rollout
from briskrl.collect.streams import Streams
from briskrl.envs.torch_env import TorchEnv
from briskrl.errors import EnvError
from briskrl.tree import Tree

_CONTRACT = (
    "A torch environment resets in the same step (AutoresetMode.SAME_STEP), and gives the observations from "
    'before any reset as info["final_obs"], with a row for every environment.'
)

# One compiled call takes at most this many steps, since the time to compile grows with them. With many environments
# it takes fewer: the cost of a call no longer counts, and a recording holds every step's tensors.
_MOST_STEPS, _MOST_ROWS = 16, 2**13
_MOST_CPU_STEPS = 8  # There, a series of calls costs little more than one.


class TensorLoop:
    """Makes a collector's rollouts from a vector environment with `metadata["torch"]`, without a block.

    No step waits for the device. A `TorchEnv` and the built-in policy take their steps together, as compiled code.
    """

    def __init__(self, source: Any, streams: Streams, info_keys: tuple[Any, ...] | None) -> None:
        if source.convention is not AutoresetMode.SAME_STEP:
            raise ValueError(f"{source.envs} has the autoreset mode {source.convention.value}. {_CONTRACT}")
        if not all(leaf.numeric for leaf in tree.leaves((source.obs_spec, source.action_spec))):
            raise ValueError(f"{source.envs} is a torch environment, so its spaces must be numeric.")
        self._source, self._streams, self._info_keys = source, streams, info_keys
        self.num_envs: int = source.num_envs
        # A policy, and its loops by their numbers of steps.
        self._compiled: tuple[Any, dict[int, Any]] = None, {}

    def reset(self, seed: int | None, columns: np.ndarray) -> dict[str, Any]:
        """Resets the environments, and returns their info."""
        if len(columns) < self.num_envs:
            raise ValueError(
                f"A collector can reset the environments of {self._source.envs} only all at once."
            )
        obs, info = self._source.envs.reset(seed=seed)
        self.env_device = torch.as_tensor(tree.leaves(obs)[0]).device
        self._as_obs = _Conformer(self._source.obs_spec, self.num_envs, self.env_device, self._source.envs)
        self._as_action = _Conformer(self._source.action_spec, self.num_envs, self.env_device)
        self._obs = self._as_obs(obs, "obs")
        self._own_reset = getattr(self._source.envs, "_last_reset", None)
        self._note_state()
        return info

    def _note_state(self) -> None:
        """Keeps each tensor of the state with its count of writes, so that a change to it is cheap to notice."""
        env = self.pure_env
        self._state = [(x, _writes(x)) for x in tree.leaves(env.state)] if env else []

    def _follow(self, env: TorchEnv) -> None:
        """Makes sure that the next observation is that of the state, whatever others have done to `env`."""
        same_episodes, present = env._last_reset is self._own_reset, tree.leaves(env.state)
        pairs = zip(present, self._state, strict=False)
        if same_episodes and all(x is old and _writes(x) == writes for x, (old, writes) in pairs):
            return
        obs = self._as_obs(env.observe(env.state), "obs")
        if same_episodes and not self._streams.start_step.any():  # No step has used the old one yet.
            self._obs = obs
        elif not (same_episodes and all(tree.leaves(tree.map(_is_close, obs, self._obs)))):
            deed = "changed the observation of" if same_episodes else "reset"
            raise RuntimeError(
                f"Something else has {deed} {env} while this collector or run was using it, so its episodes cannot "
                "go on. To evaluate, pass a second instance or the class. Otherwise, call the collector's reset."
            )

    @property
    def pure_env(self) -> TorchEnv | None:
        """The environment, if its steps are no more than the functions of a `TorchEnv`."""
        env = self._source.envs
        return env if isinstance(env, TorchEnv) and env._is_pure() else None

    @torch.no_grad()
    def collect(
        self, length: int, runner: PolicyRunner | None, deterministic: bool, rng: np.random.Generator
    ) -> tuple[Rollout, float]:
        """The next rollout, and the seconds that the policy took for it."""
        if env := self.pure_env:
            self._follow(env)
        first = torch.tensor(self._streams.first, device=self.env_device)
        if runner and env and runner.actor_policy and runner.actor_policy._can_compile_on(self.env_device):
            return self._collect_compiled(length, env, runner, first, None if deterministic else rng), 0.0
        policy_s, steps, finals = 0.0, [], {}
        drawn = None if runner else self._random_actions(length, rng)
        for t in range(length):
            policy_s -= perf_counter()
            if runner:
                action, extras = self._decide(runner, first, deterministic, rng)
            else:
                action, extras = tree.map(itemgetter(t), drawn), {}
            policy_s += perf_counter()
            step, final = self._step(action, first)
            steps.append(step | {"first": first, "extras": extras})
            first = step["terminated"] | step["truncated"]
            if final is not None:
                finals[t] = final
        infos: list[Any] = [step.pop("info") for step in steps]
        obs_rows = tree.map(_stack, *(step.pop("obs") for step in steps), self._obs)
        data = tree.map(_stack, *steps)
        for name in ("reward", "terminated", "truncated"):
            if data[name].shape != (length, self.num_envs):
                raise self._blame(f"{name} with shape {tuple(data[name].shape[1:])}, not ({self.num_envs},)")
        data["info"] = _stack_infos(infos, torch.ones_like(first))
        return self._rollout(obs_rows, data, partial(self._final_obs, finals)), policy_s

    def _collect_compiled(
        self, length: int, env: TorchEnv, runner: PolicyRunner, first: Tensor, rng: np.random.Generator | None
    ) -> Rollout:
        if self._compiled[0] is not runner.actor_policy:
            self._compiled = runner.actor_policy, {}
        loops, parts = self._compiled[1], []
        most = _MOST_CPU_STEPS if self.env_device.type == "cpu" else _MOST_STEPS
        calls = math.ceil(length / min(most, math.ceil(_MOST_ROWS / self.num_envs)))
        with env._stepping() as episodes:
            memory = devices.to_torch(runner.state, self.env_device)
            carried = episodes, self._obs, memory, first
            for count, times in Counter((length + call) // calls for call in range(calls)).items():
                if count not in loops:
                    loop = partial(_take_steps, count, env, self._as_obs, self._as_action, self._info_keys)
                    loops[count] = runner.actor_policy._compiled_with(loop)
                carried, more = loops[count](times, carried, rng)
                parts += more
            after, self._obs, runner.state, _ = carried
            episodes.update(after)
        data = tree.map(_concatenate, *parts) if len(parts) > 1 else parts[0]
        obs_rows = tree.map(lambda rows, last: torch.cat([rows, last[None]]), data.pop("obs"), self._obs)
        finals, data["info"] = data.pop("final_obs"), _with_masks(data["info"], data["first"])
        return self._rollout(obs_rows, data, lambda done, _: tree.map(itemgetter(done), finals))

    def state_dict(self) -> dict[str, Any]:
        return {"obs": tree.map(torch.clone, self._obs)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._obs, self._state = self._as_obs(state["obs"], "obs"), []

    def _random_actions(self, steps: int, rng: np.random.Generator) -> Tree:
        spec = self._source.action_spec
        arrays = tree.map(lambda leaf: np.empty((steps, self.num_envs, *leaf.shape), leaf.dtype), spec)
        RandomActions(spec, steps, self.num_envs).fill(tree.leaves(arrays), rng)
        return devices.to_torch(arrays, self.env_device)

    def _decide(
        self, runner: PolicyRunner, first: Tensor, deterministic: bool, rng: np.random.Generator
    ) -> tuple[Tree, Tree]:
        obs, extras = tree.map(torch.clone, self._obs), {}
        if runner.function:
            action = runner.call(obs)
        else:
            action, extras, runner.state = runner.call(
                obs, runner.state, first=first.clone(), deterministic=deterministic, rng=rng
            )
        return self._as_action(action, "action"), _snapshot(extras, "extras", first)

    def _step(self, action: Tree, first: Tensor) -> tuple[dict[str, Tree], Tree]:
        """What the step adds to a rollout, and its final observations if it gave any."""
        obs, *outcome, info = self._source.envs.step(tree.map(torch.clone, action))
        named = dict(zip(("reward", "terminated", "truncated"), outcome, strict=True))
        step = _snapshot(named, "step", first)
        step |= {name: step[name].bool() for name in ("terminated", "truncated")}
        step |= {
            "obs": self._obs,
            "action": action,
            "info": _snapshot(_kept(info, self._info_keys), "info", first),
        }
        self._obs = self._as_obs(obs, "obs")
        return step, self._as_obs(info["final_obs"], "final_obs") if "final_obs" in info else None

    def _final_obs(self, finals: dict[int, Tree], done: Tensor, on_host: np.ndarray) -> Tree:
        ended = np.flatnonzero(on_host.any(1)).tolist()
        if not finals.keys() >= set(ended):
            raise self._blame(f'the end of an episode with no info["final_obs"]. {_CONTRACT[:-1]}')
        if not ended:
            return tree.map(lambda obs: obs[:0].clone(), self._obs)
        return tree.map(lambda *rows: torch.stack(rows)[done[ended]], *(finals[t] for t in ended))

    def _rollout(
        self, obs_rows: Tree, data: Tree, final_obs: Callable[[Tensor, np.ndarray], Tree]
    ) -> Rollout:
        """`final_obs` takes where episodes ended, as a tensor and as an array."""
        streams, ends = self._streams, data["terminated"] | data["truncated"]
        # The host gets only these, for the episodes' statistics.
        reward, done = devices.to_numpy((data["reward"], ends))
        rollout = Rollout(
            obs_rows=obs_rows,
            final_obs=final_obs(ends, done),
            valid=torch.ones_like(ends),
            env_ids=np.arange(self.num_envs),
            stream_id=streams.stream_id.copy(),
            start_step=streams.start_step.copy(),
            episodes=streams.episodes.update(reward, done)[0],
            **data,
        )
        streams.first, streams.start_step = done[-1], streams.start_step + len(done)
        self._note_state()
        return rollout

    def _blame(self, fault: str) -> EnvError:
        return EnvError(f"{self._source.envs} returned {fault}.", range(self.num_envs))


class _Conformer:
    """Checks and copies a batch of a space's members, since either side may write into its tensors again.

    With `env`, a batch that does not fit is that environment's error.
    """

    def __init__(self, spec: Tree, num_envs: int, device: torch.device, env: Any = None) -> None:
        self._spec, self._rows, self._place = spec, num_envs, device
        self._culprit = None if env is None else str(env)
        self._dtypes = tree.map(lambda leaf: devices.torch_dtype(leaf.dtype), spec)

    def __call__(self, data: Tree, root: str) -> Tree:
        return tree.map(partial(self._conform, data, root), self._spec, self._dtypes)

    def _conform(self, data: Tree, root: str, leaf: specs.Leaf, dtype: torch.dtype) -> Tensor:
        try:
            value = leaf.pick(data, root)
        except specs.SpaceMismatch as error:
            raise self._error(str(error)) from None
        value, shape = torch.as_tensor(value), (self._rows, *leaf.shape)
        if value.shape != shape:
            fault = f"shape {tuple(value.shape)}, but its space says {shape}"
        elif value.is_floating_point() and not dtype.is_floating_point:
            fault = f"{value.dtype} values, but its space says {leaf.dtype}"
        else:
            return value.to(self._place, dtype, copy=True)
        raise self._error(f"{tree.name(root, leaf.path)} with {fault}")

    def _error(self, fault: str) -> Exception:
        if self._culprit is None:
            return specs.SpaceMismatch(fault)
        return EnvError(f"{self._culprit} returned {fault}.", range(self._rows))


def _take_steps(
    count: int,
    env: TorchEnv,
    as_obs: _Conformer,
    as_action: _Conformer,
    info_keys: tuple[Any, ...] | None,
    act: Callable[..., Any],
    carried: Tree,
    rng: Any,
) -> tuple[Tree, dict[str, Tree]]:
    """The function that is compiled. It returns what the next call goes on from, and its steps' data."""
    (episodes, obs, memory, first), steps = carried, []
    for _ in range(count):
        action, extras, memory = act(tree.map(torch.clone, obs), memory, first.clone(), rng)
        action = as_action(action, "action")
        episodes, (next_obs, reward, terminated, truncated, info) = env._transition(episodes, action)
        step = {"obs": obs, "first": first, "action": action, "extras": _snapshot(extras, "extras", first)}
        step |= {"reward": reward, "terminated": terminated, "truncated": truncated}
        step |= {"final_obs": as_obs(info["final_obs"], "final_obs"), "info": _kept(info, info_keys)}
        steps.append(step)
        obs, first = as_obs(next_obs, "obs"), terminated | truncated
    return (episodes, obs, memory, first), tree.map(_stack, *steps)


def _snapshot(data: Tree, root: str, like: Tensor) -> Tree:
    """A copy as tensors over the environments, as `like` is. A lone number is everyone's."""

    def snapshot(leaf: Any) -> Tensor:
        if not isinstance(leaf, Tensor | np.ndarray | np.number | int | float):
            raise TypeError(
                f"With a torch environment, {root} can hold only tensors and numbers, not {leaf!r}. Leave that "
                "value out. For an info, pass info_keys without its key."
            )
        value = torch.as_tensor(leaf).to(like.device, copy=True)
        if value.ndim and root == "extras":
            check_extra(value, len(like))
        return value if value.ndim else value.expand(len(like))

    return tree.map(snapshot, data)


def _kept(info: dict[str, Any], info_keys: tuple[Any, ...] | None) -> dict[str, Any]:
    keys = info if info_keys is None else [*info_keys, *(f"_{key}" for key in info_keys)]
    return {key: x for key, x in info.items() if key in keys and key not in ("final_obs", "_final_obs")}


def _with_masks(info: dict[str, Any], like: Tensor) -> dict[str, Any]:
    """A stacked info whose keys are in every step, with the masks that say so. It keeps any mask of its own."""
    keys = [key for key in info if key not in {f"_{other}" for other in info}]
    values = {key: _with_masks(x, like) if isinstance(x := info[key], dict) else x for key in keys}
    return values | {f"_{key}": info.get(f"_{key}", torch.ones_like(like)) for key in keys}


def _writes(x: Tensor) -> int:
    return 0 if x.is_inference() else x._version  # Torch keeps no count for the former.


def _is_close(x: Tensor, y: Tensor) -> bool:
    return torch.allclose(x.double(), y.double(), rtol=1e-4, atol=1e-5, equal_nan=True)


def _concatenate(*parts: Tensor) -> Tensor:
    return torch.cat(parts)


def _stack(*rows: Tensor) -> Tensor:
    return torch.stack(rows)


def _stack_infos(infos: list[dict[str, Any]], everywhere: Tensor) -> dict[str, Any]:
    """Each step's info as `[steps, num_envs]` tensors, with a mask that is false where a step lacks the key."""
    latest, nowhere, stacked = {key: x for info in infos for key, x in info.items()}, ~everywhere, {}
    mask_keys = {f"_{key}" for key in latest}
    for key, example in latest.items():
        if key in mask_keys:
            continue
        if isinstance(example, dict):
            stacked[key] = _stack_infos([info.get(key, {}) for info in infos], everywhere)
        else:
            absent = tree.map(torch.zeros_like, example)
            stacked[key] = tree.map(_stack, *(info.get(key, absent) for info in infos))
        masks = [info.get(f"_{key}", everywhere) if key in info else nowhere for info in infos]
        stacked[f"_{key}"] = tree.map(_stack, *masks)
    return stacked
