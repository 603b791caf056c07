"""The environments of a run: what `train` adds to the ones that it is given."""

import warnings
from collections.abc import Sequence
from typing import Any

from gymnasium import spaces

from briskrl import wrappers as built_in
from briskrl.collect.actors.parallel import ParallelCollector
from briskrl.collect.collector import Collector
from briskrl.envs.sources import Wrapper, exists, is_atari, wrapper_list
from briskrl.spaces import observes_mask


def can_copy(env: Any) -> bool:
    """Whether `env` is an id or a factory, of which any number can be made."""
    return not exists(env) and not isinstance(env, list | tuple)


def can_wrap(env: Any) -> bool:
    """Whether `env` is anything but a vector environment that already exists."""
    return not (exists(env) and hasattr(env, "num_envs"))


def observe_mask(env: Any) -> Any:
    return env if observes_mask(env.observation_space) else built_in.ObserveInfo(["action_mask"])(env)


def open_collector(
    env: Any, wrappers: Sequence[Wrapper] = (), info_keys: Sequence[str] = (), **options: Any
) -> Collector:
    """A collector with no policy yet, with Atari preprocessing and `action_mask` where they apply."""
    if is_atari(env):
        wrappers = [built_in.atari, *wrapper_list(wrappers)]
    kind: Any = ParallelCollector if "actors" in options else Collector
    collector = kind(env, None, wrappers=wrappers, info_keys=(*info_keys, "action_mask"), **options)
    if "action_mask" not in collector.reset_info or observes_mask(collector.observation_space):
        return collector
    if can_wrap(env) and isinstance(collector.action_space, spaces.Discrete):
        collector.wrap(observe_mask)
    else:
        warnings.warn(
            "The action_mask in this environment's info is not used: a policy sees only observations. "
            'Put briskrl.wrappers.ObserveInfo(["action_mask"]) around each environment.',
            stacklevel=2,
        )
    return collector
