"""Environments of gym 0.26, whose calls are Gymnasium's but whose classes and spaces are its own."""

import sys
from typing import Any

import gymnasium
from gymnasium import spaces


def is_vector(env: Any) -> bool:
    return (
        "gym" in sys.modules
        and isinstance(env, sys.modules["gym"].Env)
        and hasattr(env, "single_action_space")
    )


def is_single(env: Any) -> bool:
    return "gym" in sys.modules and isinstance(env, sys.modules["gym"].Env) and not is_vector(env)


def check_version() -> None:
    version = sys.modules["gym"].__version__
    if not version.startswith("0.26"):
        raise ValueError(
            f"gym {version} does not tell termination from truncation, so its data cannot be exact. "
            "Use gym 0.26 or Gymnasium."
        )


def convert(space: Any) -> gymnasium.Space[Any]:
    """The Gymnasium space for one of gym's."""
    old = sys.modules["gym"].spaces
    match space:
        case gymnasium.Space():
            return space
        case old.Box():
            return spaces.Box(space.low, space.high, space.shape, space.dtype)
        case old.Discrete():
            return spaces.Discrete(space.n, start=space.start)
        case old.MultiDiscrete():
            return spaces.MultiDiscrete(space.nvec, space.dtype)
        case old.MultiBinary():
            return spaces.MultiBinary(space.n)
        case old.Dict():
            return spaces.Dict([(key, convert(sub)) for key, sub in space.spaces.items()])
        case old.Tuple():
            return spaces.Tuple([convert(sub) for sub in space.spaces])
        case old.Text():
            return spaces.Text(space.max_length, min_length=space.min_length, charset=space.character_set)
        case old.Sequence():
            return spaces.Sequence(convert(space.feature_space))
        case old.Graph():
            edges = space.edge_space and convert(space.edge_space)
            return spaces.Graph(convert(space.node_space), edges)
    raise TypeError(
        f"Gymnasium has no match for the gym space {space}. Give the environment a Gymnasium space."
    )


class Adapter(gymnasium.Env[Any, Any]):
    """A gym environment as a Gymnasium one."""

    def __init__(self, env: Any) -> None:
        check_version()
        self.legacy, self.metadata, self.render_mode = env, env.metadata, env.render_mode
        self.observation_space, self.action_space = convert(env.observation_space), convert(env.action_space)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return self.legacy.reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        return self.legacy.step(action)

    def render(self) -> Any:
        return self.legacy.render()

    def close(self) -> None:
        self.legacy.close()

    def has_wrapper_attr(self, name: str) -> bool:
        return hasattr(self.legacy, name)

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(self.legacy, name)

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        layer = self.legacy
        while name not in vars(layer) and "env" in vars(layer):
            layer = layer.env
        if settable := force or hasattr(layer, name):
            setattr(layer, name, value)
        return settable
