"""How a setting is declared, and how a value from Python, a file or a flag becomes one."""

import dataclasses
import math
import numbers
import types
import typing
from contextlib import suppress
from typing import Any, Literal

from briskrl.errors import count, unknown

_BOOLEANS = {"true": True, "false": False}
# A user's class may have had a field of such a name first, with another meaning.
_ADDED_LATER = ("jit", "optimizer")


def setting(default: Any, help: str, *, least: float | None = None, most: float = math.inf) -> Any:
    """A documented field. With no `least`, a whole number is at least 1 and any other at least 0."""
    return dataclasses.field(default=default, metadata={"help": help, "least": least, "most": most})


def describe(cls: Any, name: str) -> typing.Mapping[str, Any]:
    """A field's help and range. A subclass that only changes the default keeps its parent's."""
    parents = [cls] if name in _ADDED_LATER else cls.__mro__
    fields = (getattr(parent, "__dataclass_fields__", {}).get(name) for parent in parents)
    found: Any = next((field.metadata for field in fields if field and field.metadata), {})
    return {"help": "", "least": -math.inf, **found}


def convert(name: str, value: Any, kind: Any, about: typing.Mapping[str, Any]) -> Any:
    """`value` as the annotated type `kind`. Text is read as people mean it: "1e6", "64,64", "False"."""
    origin, options = typing.get_origin(kind), typing.get_args(kind)
    word = value.strip().lower() if isinstance(value, str) else None
    if origin in (typing.Union, types.UnionType):
        if type(None) in options and (value is None or word == "none"):
            return None
        if any(
            typing.get_origin(option) is Literal and word in typing.get_args(option) for option in options
        ):
            return word
        kinds = [option for option in options if option is not type(None)]
        plain = [option for option in kinds if typing.get_origin(option) is not Literal] or kinds
        return convert(name, value, plain[0], about) if len(plain) == 1 else value
    if origin is Literal:
        if (chosen := value if word is None else word) not in options:
            raise unknown(name, value, map(str, options))
        return chosen
    if origin is tuple:
        if word is not None:
            value = value.strip().strip("()[]").replace(",", " ").split()
        return tuple(
            convert(name, x, options[0], about) for x in (value if hasattr(value, "__len__") else [value])
        )
    if kind is bool:
        if word not in _BOOLEANS and value not in (True, False):
            raise ValueError(f"{name} must be true or false, not {value!r}.")
        return bool(value) if word is None else _BOOLEANS[word]
    if kind in (int, float):
        return _number(name, value, kind, about)
    return str(value) if kind is str else value


def _number(name: str, value: Any, kind: type, about: typing.Mapping[str, Any]) -> float:
    if isinstance(value, str):
        with suppress(ValueError):
            value = int(value) if value.strip().isdecimal() else float(value)
    least = about["least"] if about["least"] is not None else 1 if kind is int else 0
    most = about.get("most", math.inf)
    if kind is int:
        value = count(name, value, least)
    real = isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)
    if not real or not least <= value <= most:
        limits = (
            f" from {least} to {most}" if most < math.inf else f" of at least {least}" * (least > -math.inf)
        )
        raise ValueError(f"{name} must be a finite number{limits}, not {value!r}.")
    return kind(value)
