"""Puts a collector's environments back as they were at a checkpoint.

Everything but `EnvState` runs in the workers, so this module must not import torch.
"""

import copy
import os
import time
import warnings
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers.utils import RunningMeanStd

from briskrl import jsonable, specs, tree
from briskrl.envs.multi_agent import adapted, layout_of

# One call to a worker reruns an episode for about this long, so that a long episode does not run into `timeout_s`.
_SLICE_S = 0.02
_NOT_SAVED = (
    "The episodes start again and the unfinished ones count as truncated. A checkpoint cannot hold the state of "
    "environments that are in actor processes, or in a vector environment that you made, unless that is a TorchEnv."
)
_NOT_PUT_BACK = (
    "{} of {} environments could not be put back into their saved state, so their episodes start again and the "
    "unfinished ones count as truncated. For an exact resume, give the environment state_dict() and "
    "load_state_dict(state)."
)
_ANOTHER = (
    "The run goes on with another env, env_kwargs or wrappers, so its environments start afresh, without their saved "
    "state, and the unfinished episodes count as truncated."
)
_OTHER_TORCH_ENV = (
    "The TorchEnv's saved state is missing, has other shapes, or is from another kind of device. So its episodes "
    "start again and the unfinished ones count as truncated."
)
_MAX_STEPS = 100_000  # of one episode; past that, memory and the time of a checkpoint would grow without end
_BEFORE_RESET = -1

State = dict[str, Any]


class EnvState:
    """The state of a run's collector and, if they are `reachable` by its `call`, of its environments."""

    def __init__(self, envs: Any, reachable: bool) -> None:
        self._envs = envs
        self._at_first = copy.deepcopy(envs.call(_attributes)) if reachable else None

    def state_dict(self) -> State:
        envs, states = self._envs, []
        if self._at_first:
            states = list(envs.call(_capture))
            # What never changes is left out: it may be a port or a folder, which a new process has anew.
            for state, at_first in zip(states, self._at_first, strict=True):
                for now, then in zip(state["attributes"], at_first, strict=False):
                    for name in [name for name in now if name in then and _same(now[name], then[name])]:
                        del now[name]
        state = {"collector": envs.state_dict(), "environments": states}
        if env := self._torch_env():
            state["torch_env"] = {"kind": _torch_kind(env), "own": env.state_dict()}
        return state

    def _torch_env(self) -> Any:
        tensors = getattr(self._envs, "_tensors", None)
        return tensors and tensors.pure_env

    def load_state_dict(self, state: State, reset_seed: int | None) -> None:
        """Environments that cannot be put back exactly start again from `reset_seed`, unless that is None."""
        envs = self._envs
        envs.load_state_dict(envs.state_dict() | state["collector"])  # actors save only a part
        exact, notice = np.zeros(envs.num_envs, bool), _NOT_SAVED
        if self._at_first and state["environments"]:
            by_identity = dict(zip(envs.call(_identity), state["environments"], strict=True))
            envs.call(_begin, by_identity)
            while any(envs.call(_rerun_more)):
                pass
            exact = np.array(envs.call(_finish, by_identity))
            notice = _NOT_PUT_BACK.format((~exact).sum(), len(exact))
        elif env := self._torch_env():
            if (saved := state.get("torch_env")) and saved["kind"] == _torch_kind(env):
                return env.load_state_dict(saved["own"])
            notice = _OTHER_TORCH_ENV
        if exact.all() or reset_seed is None:
            return
        envs.reset(reset_seed, ~exact)
        warnings.warn(notice, stacklevel=2)

    def start_afresh(self, state: State, reset_seed: int | None) -> None:
        """For a `state` of other environments, which may hold the very parameters that these were given anew.

        Only the statistics of Gymnasium's normalising wrappers are kept, since the policy has learned by them.
        """
        envs, saved = self._envs, state["collector"]
        kept = saved.keys() & {"rng", "restarts", "broken_episodes"}
        envs.load_state_dict(envs.state_dict() | {name: saved[name] for name in kept})
        if self._at_first and state["environments"]:
            envs.call(_load_statistics, dict(zip(envs.call(_identity), state["environments"], strict=True)))
        if reset_seed is not None:
            envs.reset(reset_seed)
            names = sorted(saved["attributes"])
            warnings.warn(
                _ANOTHER
                + f" The attributes {names}, which were set with set_attr, are not restored." * bool(names),
                stacklevel=2,
            )


class ActionLog(gym.Wrapper[Any, Any, Any, Any]):
    """Keeps what it takes to rerun the current episode: its seed, its actions, and the attributes set in it."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__(env)
        self.rerunning: Iterator[None] = iter(())
        self._start: Any = None  # a seed, or the generator's state
        self._actions: list[Any] = []
        self._changes: list[tuple[int, str, Any]] = []  # after how many steps, which attribute, what value
        self._obs: Any = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._start = seed
        if seed is None and isinstance(rng := self.np_random, np.random.Generator):
            self._start = rng.bit_generator.state
        names = dict.fromkeys(name for _, name, _ in self._changes)
        self._changes = [(_BEFORE_RESET, name, self.env.get_wrapper_attr(name)) for name in names]
        self._actions = []
        self._obs, info = self.env.reset(seed=seed, options=options)
        return self._obs, info

    def step(self, action: Any) -> Any:
        if len(self._actions) < _MAX_STEPS:
            self._actions.append(action)
        outcome = self.env.step(action)
        self._obs = outcome[0]
        return outcome

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        if self.env.has_wrapper_attr(name) and all(name != known for _, known, _ in self._changes):
            self._changes.append((_BEFORE_RESET, name, self.env.get_wrapper_attr(name)))
        was_set = self.env.set_wrapper_attr(name, value, force=force)
        if was_set and len(self._actions) < _MAX_STEPS:
            self._changes.append((len(self._actions), name, value))
        return was_set

    def episode(self) -> dict[str, Any] | None:
        """What `rerun` takes, or None if this episode cannot be played again."""
        leaves, steps = tree.leaves(specs.of(self.action_space)), len(self._actions)
        usable = isinstance(self.np_random, np.random.Generator) and all(leaf.numeric for leaf in leaves)
        if not usable or steps >= _MAX_STEPS:
            return None
        actions = tree.map(lambda *rows: np.array(rows), *self._actions) if steps else None
        episode = {"start": self._start, "steps": steps, "actions": actions, "changes": self._changes}
        return episode | {"obs": self._plain(self._obs)}

    def rerun(self, episode: dict[str, Any]) -> Iterator[None]:
        """Plays the episode again, a step at a time. Its attributes are set even if it ends early."""
        changes: dict[int, list[tuple[str, Any]]] = {}
        for t, name, value in episode["changes"]:
            changes.setdefault(t, []).append((name, value))
        start, ended = episode["start"], False
        for t in range(_BEFORE_RESET, episode["steps"] + 1):
            for name, value in changes.get(t, ()):
                self.set_wrapper_attr(name, value)
            if t == _BEFORE_RESET:
                if isinstance(start, dict):
                    self.np_random.bit_generator.state = start
                self.reset(seed=None if isinstance(start, dict) else start)
            elif t < episode["steps"] and not ended:
                ended = any(self.step(tree.map(lambda rows, t=t: rows[t], episode["actions"]))[2:4])
            yield
        if ended:
            self._obs = None

    def reproduced(self, episode: dict[str, Any]) -> bool:
        return self._obs is not None and _same(self._plain(self._obs), self._plain(episode["obs"]))

    def _plain(self, obs: Any) -> Any:
        """The observation as a collector stores it, whatever holds its numbers: a namedtuple, a Series, a tensor."""

        def stored(leaf: specs.Leaf) -> Any:
            value = leaf.pick(obs, "obs")
            return leaf.conform(value, "obs").astype(leaf.dtype) if leaf.numeric else value

        return None if obs is None else tree.map(stored, specs.of(self.observation_space))


def log_actions(env: gym.Env[Any, Any]) -> gym.Env[Any, Any]:
    """A wrapper for environments that were made from an id, or are PettingZoo's, and cannot give their state."""
    env = adapted(env)
    inner = env.unwrapped
    can_rerun = (inner.spec is not None or layout_of(inner)) and not _has_state(inner) and not _is_ale(inner)
    return ActionLog(env) if can_rerun else env


def _torch_kind(env: Any) -> str:
    """What must be the same for a `TorchEnv` to take a stored state."""
    shapes = tree.map(lambda leaf: list(leaf.shape), env.state)
    return f"{shapes} on {env.device.type}"


def _identity(env: gym.Env[Any, Any]) -> tuple[int, int]:
    return os.getpid(), id(env)


def _has_state(holder: Any) -> bool:
    return hasattr(holder, "state_dict") and hasattr(holder, "load_state_dict")


def _is_ale(inner: Any) -> bool:
    return hasattr(getattr(inner, "ale", None), "cloneState")


def _wrappers(env: Any) -> Iterator[Any]:
    while isinstance(env, gym.Wrapper):
        yield env
        env = env.env


def _action_log(env: gym.Env[Any, Any]) -> ActionLog | None:
    return next((layer for layer in _wrappers(env) if isinstance(layer, ActionLog)), None)


def _holders(env: gym.Env[Any, Any]) -> list[Any]:
    """What has state around the environment: wrappers, and the statistics of Gymnasium's normalising ones."""
    layers = [layer for layer in _wrappers(env) if not isinstance(layer, ActionLog)]
    return layers + [x for layer in layers for x in vars(layer).values() if isinstance(x, RunningMeanStd)]


def _kinds(env: gym.Env[Any, Any]) -> list[tuple[str, bool]]:
    return [(type(part).__name__, _has_state(part)) for part in (env.unwrapped, *_holders(env))]


def _attributes(env: gym.Env[Any, Any]) -> list[State]:
    """The plain data of each holder that has no `state_dict`."""
    held = [vars(holder) for holder in _holders(env) if not _has_state(holder)]
    return [{name: value for name, value in one.items() if jsonable.can_encode(value)} for one in held]


def _capture(env: gym.Env[Any, Any]) -> State:
    inner: Any = env.unwrapped
    state: State = {
        "kinds": _kinds(env),
        "attributes": _attributes(env),
        "wrappers": [holder.state_dict() for holder in _holders(env) if _has_state(holder)],
    }
    if isinstance(inner.np_random, np.random.Generator):
        state["rng"] = inner.np_random.bit_generator.state
    if _has_state(inner):
        state["own"] = inner.state_dict()
    elif _is_ale(inner):
        # Rerunning the episode cannot serve: the emulator has a generator of its own, and a lost life resets nothing.
        state["ale"] = inner.ale.cloneState(include_rng=True).serialize()
    elif (log := _action_log(env)) and (episode := log.episode()):
        state["episode"] = episode
    return state


def _begin(env: gym.Env[Any, Any], states: dict[Any, State]) -> None:
    state = states[_identity(env)]
    if "episode" in state and (log := _action_log(env)):
        log.rerunning = log.rerun(state["episode"])


def _rerun_more(env: gym.Env[Any, Any]) -> bool:
    log, deadline = _action_log(env), time.perf_counter() + _SLICE_S
    return log is not None and any(time.perf_counter() > deadline for _ in log.rerunning)


def _finish(env: gym.Env[Any, Any], states: dict[Any, State]) -> bool:
    state, log = states[_identity(env)], _action_log(env)
    inner: Any = env.unwrapped
    if state["kinds"] != _kinds(env):
        return False
    exact = True
    if "own" in state:
        inner.load_state_dict(state["own"])
    elif "ale" in state:
        inner.ale.restoreState(type(inner.ale.cloneState())(state["ale"]))
    else:
        reproduced = log is not None and "episode" in state and log.reproduced(state["episode"])
        exact = reproduced and _same(inner.np_random.bit_generator.state, state["rng"])
    if "rng" in state:
        inner.np_random.bit_generator.state = state["rng"]
    wrappers, attributes = iter(state["wrappers"]), iter(state["attributes"])
    for holder in _holders(env):
        if _has_state(holder):
            holder.load_state_dict(next(wrappers))
            continue
        for name, value in next(attributes).items():
            # Only what differs is assigned, so that a view of the environment's array stays one.
            if not _same(vars(holder).get(name), value):
                vars(holder)[name] = value
    return exact


def _load_statistics(env: gym.Env[Any, Any], states: dict[Any, State]) -> None:
    state = states[_identity(env)]
    if state["kinds"][1:] == _kinds(env)[1:]:
        plain = [holder for holder in _holders(env) if not _has_state(holder)]
        for holder, attributes in zip(plain, state["attributes"], strict=True):
            if isinstance(holder, RunningMeanStd):
                vars(holder).update(attributes)


def _same(a: Any, b: Any) -> bool:
    """Whether two values are plain data, and equal bit for bit."""
    return jsonable.can_encode([a, b]) and jsonable.encode(a) == jsonable.encode(b)
