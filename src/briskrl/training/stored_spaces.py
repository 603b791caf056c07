"""Spaces as plain values, so that a stored agent loads with no environment and no pickle."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from briskrl.spaces import OneHot

# The constructor's arguments of each kind. A subclass is stored as the first that it derives from.
_ARGUMENTS: dict[type, Callable[[Any], dict[str, Any]]] = {
    spaces.Box: lambda s: {
        "low": _bound(s.low),
        "high": _bound(s.high),
        "shape": s.shape,
        "dtype": str(s.dtype),
    },
    spaces.Discrete: lambda s: {"n": int(s.n), "start": int(s.start), "dtype": str(s.dtype)},
    spaces.MultiDiscrete: lambda s: {"nvec": s.nvec, "start": s.start, "dtype": str(s.dtype)},
    OneHot: lambda s: {"n": s.shape[0]},
    spaces.MultiBinary: lambda s: {"n": s.n},
    spaces.Text: lambda s: {"max_length": s.max_length, "min_length": s.min_length, "charset": s.characters},
    # Pairs, because Gymnasium sorts the keys of a dict.
    spaces.Dict: lambda s: {"spaces": list(s.spaces.items())},
    spaces.Tuple: lambda s: {"spaces": s.spaces},
    spaces.OneOf: lambda s: {"spaces": s.spaces},
    spaces.Sequence: lambda s: {"space": s.feature_space, "stack": s.stack},
    spaces.Graph: lambda s: {"node_space": s.node_space, "edge_space": s.edge_space},
}


def describe(value: Any) -> tuple[str, Any] | None:
    """A space's tag and content, for `jsonable.encode`."""
    if not isinstance(value, spaces.Space):
        return None
    for kind, arguments in _ARGUMENTS.items():
        if isinstance(value, kind):
            return "space", [kind.__name__, arguments(value)]
    return "space", [type(value).__name__, None]


def build(content: list[Any]) -> Any:
    name, arguments = content
    for kind in _ARGUMENTS:
        if kind.__name__ == name and arguments is not None:
            return kind(**arguments)
    raise ValueError(
        f"This run has a space of a class of your own, {name}, and a run stores no code. "
        "Pass spaces=(observation_space, action_space)."
    )


def _bound(bound: np.ndarray) -> Any:
    """One number where that says it all, as for an image."""
    uniform = bound.size > 1 and bound.dtype != bool and (bound == bound.flat[0]).all()
    return bound.flat[0].item() if uniform else bound
