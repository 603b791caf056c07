"""The pool, or its stand-in, that a collector steps for each kind of environment that a user may hand to it."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import gymnasium as gym

from briskrl import machine
from briskrl.envs import foreign, multi_agent, sources
from briskrl.envs.foreign import Foreign
from briskrl.envs.pool import Pool
from briskrl.envs.vector import VectorEnv


def open_envs(
    env: Any,
    num_envs: int,
    workers: int | str,
    env_kwargs: Mapping[str, Any] | None,
    wrappers: Iterable[sources.Wrapper],
    timeout_s: float | None,
    restarts: int,
    overlap: bool,
) -> tuple[Pool | Foreign, bool]:
    """What the collector steps, and whether it is the collector's to close."""
    multi_agent.refuse_vectorized(env)
    if overlap:
        workers = _workers_for_overlap(env, num_envs, workers, restarts)
    if isinstance(env, Pool):  # An actor builds its own.
        return env, True
    if not sources.exists(env):
        return Pool(
            sources.factories(env, num_envs, env_kwargs, wrappers), workers, timeout_s, restarts
        ), True
    size = env.num_envs if foreign.is_vector(env) else 1
    unusable = {
        "num_envs": num_envs not in (1, size),
        "workers": workers not in ("auto", 0),
        "env_kwargs": env_kwargs,
        "timeout_s": timeout_s,
        "restarts": restarts,
    }
    if given := [name for name, is_given in unusable.items() if is_given]:
        raise ValueError(
            f"{given[0]} cannot apply to {env}, which exists already as an instance. Leave it out, or pass an id or "
            "a factory, such as `lambda: MyEnv()`."
        )
    wrappers = sources.wrapper_list(wrappers)
    if multi_agent.is_pettingzoo(env):
        return Pool(
            [partial(sources.wrap, env, [*wrappers, multi_agent.adapted, _KeptOpen])], workers=0
        ), True
    if not foreign.is_vector(env):
        return Pool([partial(sources.wrap, env, [_KeptOpen, *wrappers])], workers=0), True
    if wrappers:
        raise foreign.wrappers_refused(env)
    return env.hand_over() if isinstance(env, VectorEnv) else Foreign(env), False


def _workers_for_overlap(env: Any, num_envs: int, workers: int | str, restarts: int) -> int | str:
    """Each half needs workers of its own, and all the cores that the policy leaves while it has its turn."""
    alone = num_envs == 1 and not isinstance(env, list | tuple)
    if sources.exists(env) or restarts or workers in (0, 1) or alone:
        raise ValueError(
            "overlap needs an id or a factory, at least 2 environments and 2 workers, and no restarts. "
            "Change those, or leave it out."
        )
    return 2 * max(machine.usable_cores() - 1, 1) if workers == "auto" else workers


class _KeptOpen(gym.Wrapper[Any, Any, Any, Any]):
    def close(self) -> None:
        """An instance is closed by whoever made it."""
