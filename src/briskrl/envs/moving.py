"""Which environments go on exactly as before after being pickled into another process.

That pickling succeeds proves nothing: MuJoCo and Atari come out of it freshly built, and any class may keep state
in its module or draw from a global generator. So every object inside must be of a kind that is known to be safe.
"""

import inspect
import io
import pickle
from typing import Any

import numpy as np

# Not `set`, whose order differs between processes.
_PLAIN = {type(None), bool, int, float, complex, str, bytes, bytearray, tuple, list, dict, type(iter(()))}
_SAFE_MODULES = (
    "briskrl.training.recorder.",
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
    try:
        _Inspector(io.BytesIO(), protocol=4).dump(value)
    except Exception:
        return False
    return True


class _Inspector(pickle.Pickler):
    def persistent_id(self, value: Any) -> str | None:
        """Pickle calls this with every object that it meets, and goes on into it if the answer is None."""
        if type(value) in _PLAIN or value is iter:  # a tuple's iterator pickles as a call of `iter`
            return None
        owner = value if isinstance(value, type) or inspect.isroutine(value) else type(value)
        # Not inherited: a subclass may add state of any kind.
        declared = isinstance(owner, type) and vars(owner).get("briskrl_movable") is True
        known = declared or f"{owner.__module__}.".startswith(_SAFE_MODULES)
        if not known or owner is np.random.RandomState:  # which may be the process's global generator
            raise pickle.PicklingError(owner)
        return "class" if isinstance(value, type) else None
