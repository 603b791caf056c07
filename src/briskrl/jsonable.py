"""Values as JSON that come back with their own types, for stored buffers and runs.

JSON holds the plain values as they are. Anything else is `{tag: content}`.
"""

import base64
import pickle
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import GraphInstance
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from briskrl import specs

_BIT_GENERATORS = {kind.__name__: kind for kind in np.random.BitGenerator.__subclasses__()}


class Unstorable(ValueError):
    """A value that only a pickle could hold. The message completes the name of what holds it."""


class Refused(ValueError):
    """A sound file that may not be loaded. The message completes its name."""


def encode(value: Any, special: Callable[[Any], Any] = lambda _: None, allow_pickle: bool = False) -> Any:
    """`special(value)` gives `(tag, content)` for a type of the caller's own, and None for any other."""

    def inner(item: Any) -> Any:
        return encode(item, special, allow_pickle)

    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) is list:
        return [inner(item) for item in value]
    if tagged := _tagged(value) or special(value):
        return {tagged[0]: inner(tagged[1])}
    if not allow_pickle:
        raise Unstorable(f"holds a {type(value).__name__}, which JSON cannot.")
    return {"pickle": inner(pickle.dumps(value))}


def _tagged(value: Any) -> tuple[str, Any] | None:
    # Exact types, since a subclass would come back as its parent.
    kind = type(value)
    if kind is tuple:
        return "tuple", list(value)
    if kind is GraphInstance:
        return "graph", list(value)
    if kind is dict:
        return "dict", [list(item) for item in value.items()]
    if kind is deque:
        return "deque", [list(value), value.maxlen]
    if kind is bytes:
        return "bytes", base64.b64encode(value).decode()
    if isinstance(value, np.generic):
        return "scalar", np.asarray(value)
    if kind is np.ndarray:
        data = value.ravel().tolist() if value.dtype.hasobject else value.tobytes()
        return "array", [dtype_to_descr(value.dtype), value.shape, data]
    if kind is np.random.Generator:
        return "generator", value.bit_generator.state
    return None


def can_encode(value: Any) -> bool:
    try:
        encode(value)
    except (Unstorable, RecursionError):
        return False
    return True


def decode(value: Any, special: Mapping[str, Callable[[Any], Any]] = {}, allow_pickle: bool = False) -> Any:
    """`special` has a function from content to value for each tag of the caller's own."""
    if isinstance(value, list):
        return [decode(item, special, allow_pickle) for item in value]
    if not isinstance(value, dict):
        return value
    [(tag, content)] = value.items()
    match tag, decode(content, special, allow_pickle):
        case "tuple", items:
            return tuple(items)
        case "graph", items:
            return GraphInstance(*items)
        case "dict", items:
            return dict(items)
        case "deque", [items, maxlen]:
            return deque(items, maxlen)
        case "bytes", text:
            return base64.b64decode(text)
        case "scalar", array:
            return array[()]
        case "array", [descr, shape, bytes(data)]:
            return np.frombuffer(data, descr_to_dtype(descr)).reshape(shape).copy()
        case "array", [_, shape, items]:
            return specs.objects(items).reshape(shape)
        case "generator", state:
            bits = _BIT_GENERATORS[state["bit_generator"]]()
            bits.state = state
            return np.random.Generator(bits)
        case "pickle", data if allow_pickle:
            return pickle.loads(data)
        case "pickle", _:
            raise Refused("holds pickles, which can run any code. If you trust it, pass allow_pickle=True.")
        case _, own if tag in special:
            return special[tag](own)
    raise ValueError(f"unknown tag {tag!r}")


def check_version(version: int, newest: int) -> None:
    if version > newest:
        raise Refused(
            f"has format version {version}, and this briskrl reads up to {newest}. Upgrade briskrl."
        )
