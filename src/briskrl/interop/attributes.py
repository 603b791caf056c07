"""Environments and their attributes, addressed as other libraries' lists of environments are."""

from typing import Any

import numpy as np

from briskrl.envs.vector import VectorEnv
from briskrl.errors import EnvError


def env_ids(envs: VectorEnv, indices: Any) -> list[int]:
    """The ids that one index, several, or None for all stands for. A negative one counts from the end."""
    ids = range(envs.num_envs)
    return [ids[i] for i in (ids if indices is None else indices if np.iterable(indices) else [indices])]


def get_attr(envs: VectorEnv, name: str, indices: Any) -> list[Any]:
    ids = env_ids(envs, indices)
    try:
        return list(envs.pool.call("get_wrapper_attr", [name], ids=ids))
    except EnvError as error:
        if envs.pool.members and not all(envs.pool.call("has_wrapper_attr", [name], ids=ids)):
            raise AttributeError(f"Environment {error.env_ids[0]} has no attribute {name!r}.") from None
        raise


def set_attr(envs: VectorEnv, name: str, value: Any, indices: Any) -> None:
    ids = env_ids(envs, indices)
    envs.pool.set_attr(name, [value] * len(ids), ids)
