"""Puts a collector's environments back as they were at a checkpoint. The private functions run in the workers."""

import os
import time
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers.utils import RunningMeanStd

from briskrl import jsonable
from briskrl.collect.collector import Collector
from briskrl.training.recorder import Recorder, same

# One call to a worker replays for about this long, so that a long episode does not run into `timeout_s`.
_SLICE_S = 0.02

State = dict[str, Any]


def capture(collector: Collector) -> list[State]:
    return list(collector.call(_capture))


def restore(collector: Collector, states: list[State]) -> np.ndarray:
    """Returns which environments are now exactly as they were. The others need a reset."""
    by_identity = dict(zip(collector.call(_identity), states, strict=True))
    collector.call(_begin, by_identity)
    while any(collector.call(_replay_more)):
        pass
    return np.array(collector.call(_finish, by_identity))


def record(env: gym.Env[Any, Any]) -> gym.Env[Any, Any]:
    """A wrapper for environments that were made from an id and cannot give their state."""
    inner = env.unwrapped
    replayable = inner.spec is not None and not _has_state(inner) and not hasattr(inner, "ale")
    return Recorder(env) if replayable else env


def _identity(env: gym.Env[Any, Any]) -> tuple[int, int]:
    return os.getpid(), id(env)


def _has_state(holder: Any) -> bool:
    return hasattr(holder, "state_dict") and hasattr(holder, "load_state_dict")


def _wrappers(env: Any) -> Iterator[Any]:
    while isinstance(env, gym.Wrapper):
        yield env
        env = env.env


def _recorder(env: gym.Env[Any, Any]) -> Recorder | None:
    return next((layer for layer in _wrappers(env) if isinstance(layer, Recorder)), None)


def _holders(env: gym.Env[Any, Any]) -> list[Any]:
    """What has state around the environment: wrappers, and the statistics of Gymnasium's normalising ones."""
    layers = [layer for layer in _wrappers(env) if not isinstance(layer, Recorder)]
    return layers + [x for layer in layers for x in vars(layer).values() if isinstance(x, RunningMeanStd)]


def _kinds(env: gym.Env[Any, Any]) -> list[str]:
    return [type(part).__name__ for part in (env.unwrapped, *_holders(env))]


def _capture(env: gym.Env[Any, Any]) -> State:
    def held(holder: Any) -> Any:
        if _has_state(holder):
            return holder.state_dict()
        return {name: value for name, value in vars(holder).items() if jsonable.can_encode(value)}

    inner: Any = env.unwrapped
    state: State = {"kinds": _kinds(env), "holders": [held(holder) for holder in _holders(env)]}
    if isinstance(inner.np_random, np.random.Generator):
        state["rng"] = inner.np_random.bit_generator.state
    if _has_state(inner):
        state["own"] = inner.state_dict()
    elif hasattr(inner, "ale"):
        # Replaying cannot serve: the emulator has a generator of its own, and a lost life resets nothing.
        state["ale"] = inner.ale.cloneState(include_rng=True).serialize()
    elif (recorder := _recorder(env)) and (episode := recorder.episode()):
        state["episode"] = episode
    return state


def _begin(env: gym.Env[Any, Any], states: dict[Any, State]) -> None:
    state = states[_identity(env)]
    if "episode" in state and (recorder := _recorder(env)):
        recorder.replaying = recorder.replay(state["episode"])


def _replay_more(env: gym.Env[Any, Any]) -> bool:
    recorder, deadline = _recorder(env), time.perf_counter() + _SLICE_S
    return recorder is not None and any(time.perf_counter() > deadline for _ in recorder.replaying)


def _finish(env: gym.Env[Any, Any], states: dict[Any, State]) -> bool:
    state, recorder = states[_identity(env)], _recorder(env)
    inner: Any = env.unwrapped
    if state["kinds"] != _kinds(env):
        return False
    exact = True
    if "own" in state and _has_state(inner):
        inner.load_state_dict(state["own"])
    elif "ale" in state:
        inner.ale.restoreState(type(inner.ale.cloneState())(state["ale"]))
    else:
        replayed = recorder is not None and "episode" in state and recorder.reproduced(state["episode"])
        exact = replayed and same(inner.np_random.bit_generator.state, state["rng"])
    if "rng" in state:
        inner.np_random.bit_generator.state = state["rng"]
    for holder, held in zip(_holders(env), state["holders"], strict=True):
        if _has_state(holder):
            holder.load_state_dict(held)
        else:
            # Only what differs, so that a view of the environment's own array stays a view.
            vars(holder).update({name: x for name, x in held.items() if not same(vars(holder).get(name), x)})
    return exact
