"""What tells apart two functions or objects of one name: a `partial`'s arguments, or the values in a closure.

It is a short text that is the same in every process. Long values appear only as checksums, since one may be a password.
"""

import dis
import enum
import itertools
import types
import zlib
from functools import partial
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from briskrl.envs.sources import exists

_DEPTH, _ITEMS, _NUMBERS = 5, 1000, 100_000  # the most that is looked at
_VALUE_CHARACTERS, _CHARACTERS = 16, 80  # the most that is shown


def details_of(value: Any, skip_containers: bool = False) -> str:
    """`skip_containers` leaves out the lists, sets and dicts that a function captures, as a callback's logs are."""
    seen: dict[int, Any] = {}

    def named(items: Any, depth: int) -> list[str]:
        # Runs that differ only in their seed belong together.
        return [f"{key}={text(x, depth)}" for key, x in itertools.islice(items, _ITEMS) if key != "seed"]

    def parts(x: Any, depth: int) -> list[str]:
        if isinstance(x, partial):
            given = [text(each, depth) for each in x.args] + named(sorted(x.keywords.items()), depth)
            return parts(x.func, depth) + given
        if isinstance(x, types.FunctionType):
            captured = _captured(x).items()
            kept = [
                item for item in captured if not (skip_containers and isinstance(item[1], list | set | dict))
            ]
            return [_checksum(_body(x.__code__))] * (x.__name__ == "<lambda>") + named(kept, depth)
        if isinstance(x, types.MethodType):
            return parts(x.__self__, depth)
        if isinstance(x, dict):
            return sorted(named(((text(key, 0).strip("'"), each) for key, each in x.items()), depth))
        if isinstance(x, list | tuple | set | frozenset):
            texts = [text(each, depth) for each in itertools.islice(x, _ITEMS)]
            return texts if isinstance(x, list | tuple) else sorted(texts)
        if isinstance(x, type | types.ModuleType):
            return []
        if exists(x):  # An environment's attributes are mostly its state.
            spec: Any = getattr(x, "spec", None)
            return [str(spec.id), *parts(spec.kwargs, depth)] if hasattr(spec, "kwargs") else []
        return parts(dict(getattr(x, "__dict__", {})), depth)

    def text(x: Any, depth: int) -> str:
        if isinstance(x, torch.Tensor) and x.layout == torch.strided and not x.is_meta:
            x = x.detach().flatten()[:_NUMBERS].to("cpu", torch.complex128).numpy()
        if isinstance(x, np.ndarray) and not x.dtype.hasobject:
            return _checksum((x.shape, x.flat[:_NUMBERS].tobytes()))
        if isinstance(x, str | bytes | PurePath):
            return repr(str(x)) if len(str(x)) <= _VALUE_CHARACTERS else _checksum(str(x))
        if x is None or isinstance(x, int | float | np.generic | enum.Enum | range):
            return str(x)
        if isinstance(x, partial):
            name = getattr(x.func, "__name__", type(x.func).__name__)
        else:
            name = (x if isinstance(x, type | types.FunctionType | types.MethodType) else type(x)).__name__
        if depth > 0 and id(x) not in seen:
            seen[id(x)] = x, name  # Holding it keeps its id from being used again.
            inside = _shortened(parts(x, depth - 1))
            seen[id(x)] = x, f"{name}({inside})" if inside else name
        return seen.get(id(x), (x, name))[1]

    return _shortened(parts(value, _DEPTH))


def _captured(function: Any) -> dict[str, Any]:
    """Its defaults and its closure. A lambda or a script's function also has the globals that it names."""
    code, values = function.__code__, dict(function.__kwdefaults__ or {})
    values |= zip(
        code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1], strict=False
    )
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        if cell != types.CellType():  # It is empty until its variable is assigned.
            values[name] = cell.cell_contents
    if function.__name__ == "<lambda>" or function.__module__ == "__main__":
        names = {each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"}
        used = {name: function.__globals__[name] for name in names & function.__globals__.keys()}
        values |= {name: x for name, x in used.items() if not isinstance(x, type | types.ModuleType)}
    for name, value in list(values.items()):
        # Of an object such as a script's parsed arguments, only the attributes that the function names count.
        attributes = {} if callable(value) else getattr(value, "__dict__", {})
        if read := [each for each in code.co_names if each in attributes]:
            del values[name]
            values |= {each if each == "seed" else f"{name}.{each}": attributes[each] for each in read}
    return dict(sorted(values.items()))


def _body(code: Any) -> Any:
    if isinstance(code, frozenset):
        return sorted(map(repr, code))
    is_code = isinstance(code, types.CodeType)
    return (code.co_code, code.co_names, list(map(_body, code.co_consts))) if is_code else code


def _shortened(parts: list[str]) -> str:
    whole = ", ".join(parts)
    return whole if len(whole) <= _CHARACTERS else f"{whole[: _CHARACTERS - 12]}...{_checksum(whole)}"


def _checksum(value: Any) -> str:
    return f"#{zlib.crc32(repr(value).encode()):08x}"
