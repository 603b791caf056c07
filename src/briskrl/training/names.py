"""Users' functions and classes to and from their names."""

from functools import partial
from typing import Any

from briskrl.errors import unknown


def load_object(spec: Any) -> Any:
    """What `module:name` or `path/to/file.py:name` stands for. Anything but text stands for itself."""
    if not isinstance(spec, str):
        return spec
    from briskrl.envs.sources import load_module  # here, since `--help` must not wait for Gymnasium

    place, _, name = spec.rpartition(":")
    if not place:
        raise ValueError(f"{spec!r} does not say where to look. Write path/to/file.py:name, or module:name.")
    module = load_module(place)
    if not hasattr(module, name):
        raise unknown(
            f"name in {place}:", name, [key for key, value in vars(module).items() if callable(value)]
        )
    return getattr(module, name)


def load_algo(algo: Any) -> str | type:
    """A built-in algorithm's name, or a user's class."""
    return load_object(algo) if ":" in str(algo) else algo


def name_of(value: Any) -> str:
    """What tells a person which function, class or object this was."""
    if isinstance(value, str):
        return value
    if isinstance(value, list | tuple):
        return ", ".join(dict.fromkeys(map(name_of, value)))
    if isinstance(value, partial):
        return name_of(value.func)
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{named.__module__}:{named.__qualname__}"
