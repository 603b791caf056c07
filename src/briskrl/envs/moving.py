"""Which environments go on exactly as before after being pickled into another process.

That pickling succeeds proves nothing: MuJoCo and Atari come out of it freshly built, and any class may keep state
in its module or draw from a global generator. So every object inside must be of a kind that is known to be safe.
"""

import inspect
import io
import pickle
from typing import Any

import gymnasium as gym
import numpy as np

# Not `set`, whose order differs between processes.
_PLAIN = {type(None), bool, int, float, complex, str, bytes, bytearray, tuple, list, dict, type(iter(()))}
_SAFE_MODULES = (
    "briskrl.runs.env_state.",
    "briskrl.wrappers.",
    "collections.",
    "numpy.",
    "gymnasium.envs.classic_control.",
    "gymnasium.envs.toy_text.",
    "gymnasium.envs.registration.",
    "gymnasium.spaces.",
    "gymnasium.wrappers.common.",
    "gymnasium.wrappers.stateful_",
    "gymnasium.wrappers.utils.",
)


def is_movable(value: Any) -> bool:
    inspector = _Inspector()
    try:
        inspector.dump(value)
    except Exception:
        return False
    # An array and a view of it would become two arrays.
    return not any(id(array.base) in inspector.arrays for array in inspector.arrays.values())


class _Inspector(pickle.Pickler):
    def __init__(self) -> None:
        super().__init__(io.BytesIO(), protocol=4)
        self.arrays: dict[int, np.ndarray] = {}  # by their ids

    def persistent_id(self, value: Any) -> str | None:
        """Pickle calls this with every object that it meets, and goes on into it if the answer is None."""
        if type(value) in _PLAIN or value is iter:  # a tuple's iterator pickles as a call of `iter`
            return None
        if _is_spent(value):
            return "spent"
        if isinstance(value, np.ndarray):
            self.arrays[id(value)] = value
        owner = value if isinstance(value, type) or inspect.isroutine(value) else type(value)
        if not _is_safe(owner):
            raise pickle.PicklingError(owner)
        return "class" if isinstance(value, type) else None


def _is_spent(value: Any) -> bool:
    """Whether it is a generator that has ended, such as the one that reran an episode for a resumed run."""
    return inspect.isgenerator(value) and value.gi_frame is None


def _is_safe(owner: Any) -> bool:
    # The first may be the process's global generator, and the second would be cut off from its file.
    if owner is np.random.RandomState or owner is np.memmap:
        return False
    # Not inherited: a subclass may add state of any kind.
    declared = isinstance(owner, type) and vars(owner).get("briskrl_movable") is True
    return declared or f"{owner.__module__}.".startswith(_SAFE_MODULES)


def reduce(value: Any) -> Any:
    """How to pickle a movable environment so that it is as fast as before, or None for any other value.

    Pickle would fill its `__dict__`, after which Python 3.11 takes a slower way to each of its attributes.
    """
    if _is_spent(value):
        return iter, ((),)
    if not isinstance(value, gym.Env) or not _is_safe(type(value)) or hasattr(value, "__setstate__"):
        return None
    match value.__reduce_ex__(4):
        case (create, arguments, dict(attributes), None, None):
            return create, arguments, attributes, None, None, _set_attributes
    return None


def _set_attributes(env: Any, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        object.__setattr__(env, name, value)
