"""Puts a collector's environments back as they were at a checkpoint. The private functions run in the workers."""

import copy
import os
import time
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers.utils import RunningMeanStd

from briskrl import jsonable
from briskrl.training.recorder import Recorder, same

if TYPE_CHECKING:
    from briskrl.training.run import Run

# One call to a worker replays for about this long, so that a long episode does not run into `timeout_s`.
_SLICE_S = 0.02
_NOT_SAVED = (
    "With actors, or a vector environment that exists already, episodes are not saved, so they start again and "
    "the unfinished ones count as cut."
)
_NOT_PUT_BACK = (
    "{} of {} environments could not be put back as they were, so their episodes start again and the unfinished "
    "ones count as cut. For an exact resume, give the environment state_dict() and load_state_dict(state)."
)

State = dict[str, Any]


class Environments:
    """The state of a run's collector and, if they are `reachable` by its `call`, of its environments."""

    def __init__(self, run: "Run", reachable: bool) -> None:
        self._run = run
        self._at_first = copy.deepcopy(run.envs.call(_attributes)) if reachable else None

    def state_dict(self) -> State:
        envs, states = self._run.envs, []
        if self._at_first:
            states = list(envs.call(_capture))
            # What never changes is left out: it may be a port or a folder, which a new process has anew.
            for state, at_first in zip(states, self._at_first, strict=True):
                for now, then in zip(state["attributes"], at_first, strict=False):
                    for name in [name for name in now if name in then and same(now[name], then[name])]:
                        del now[name]
        return {"collector": envs.state_dict(), "environments": states}

    def load_state_dict(self, state: State) -> None:
        run, envs = self._run, self._run.envs
        envs.load_state_dict(envs.state_dict() | state["collector"])  # actors save only a part
        exact, notice = np.zeros(envs.num_envs, bool), _NOT_SAVED
        if self._at_first and state["environments"]:
            by_identity = dict(zip(envs.call(_identity), state["environments"], strict=True))
            envs.call(_begin, by_identity)
            while any(envs.call(_replay_more)):
                pass
            exact = np.array(envs.call(_finish, by_identity))
            notice = _NOT_PUT_BACK.format((~exact).sum(), len(exact))
        if exact.all() or run.settings.learns_from == "dataset":
            return
        # Not the first seed again, which would repeat the run's first episodes.
        seed = np.random.SeedSequence([run.settings.seed, run.agent.steps]).generate_state(1)[0]
        envs.reset(int(seed >> 2), ~exact)
        warnings.warn(notice, stacklevel=2)


def record(env: gym.Env[Any, Any]) -> gym.Env[Any, Any]:
    """A wrapper for environments that were made from an id and cannot give their state."""
    inner = env.unwrapped
    replayable = inner.spec is not None and not _has_state(inner) and not _is_ale(inner)
    return Recorder(env) if replayable else env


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


def _recorder(env: gym.Env[Any, Any]) -> Recorder | None:
    return next((layer for layer in _wrappers(env) if isinstance(layer, Recorder)), None)


def _holders(env: gym.Env[Any, Any]) -> list[Any]:
    """What has state around the environment: wrappers, and the statistics of Gymnasium's normalising ones."""
    layers = [layer for layer in _wrappers(env) if not isinstance(layer, Recorder)]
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
    if "own" in state:
        inner.load_state_dict(state["own"])
    elif "ale" in state:
        inner.ale.restoreState(type(inner.ale.cloneState())(state["ale"]))
    else:
        replayed = recorder is not None and "episode" in state and recorder.reproduced(state["episode"])
        exact = replayed and same(inner.np_random.bit_generator.state, state["rng"])
    if "rng" in state:
        inner.np_random.bit_generator.state = state["rng"]
    wrappers, attributes = iter(state["wrappers"]), iter(state["attributes"])
    for holder in _holders(env):
        if _has_state(holder):
            holder.load_state_dict(next(wrappers))
            continue
        for name, value in next(attributes).items():
            if not same(vars(holder).get(name), value):  # so that a view of the environment's array stays one
                vars(holder)[name] = value
    return exact
