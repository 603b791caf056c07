"""The way from Python into native code, which at these sizes costs as much as the arithmetic.

A call's nested arguments are taken apart, and its results put together. A kernel is called as one of Python's own
built-in functions, and the Python around it is written out for each version of a step, with no loops or recursion.
"""

import copy
import ctypes
from collections import OrderedDict
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import numpy as np
from torch import Tensor, nn

from briskrl.compiler.llvm import Code, host

MISS: Any = object()
_DICTS, _FLAGS, _GENERATOR = {dict, OrderedDict}, {bool, str, type(None)}, np.random.Generator
_FASTCALL = 0x80
_NEW_FUNCTION = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
_DEFINITIONS: dict[bool, np.ndarray] = {}
_NAME = ctypes.create_string_buffer(b"kernel")


class Arguments:
    """Two calls with equal `key`s differ only in `tensors`, `numbers`, and NumPy's `arrays` and `generators`."""

    __slots__ = ("arrays", "generators", "key", "numbers", "objects", "tensors")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.key: list[Any] = []
        self.tensors: list[Tensor] = []
        self.arrays: list[np.ndarray] = []
        self.numbers: list[Any] = []
        self.generators: list[np.random.Generator] = []
        self.objects: list[Any] = []  # anything else, such as a module, which counts by its identity
        self._add((args, kwargs) if kwargs else args)
        self.key.append(bool(kwargs))

    def _add(self, parts: Iterable[Any]) -> None:
        key = self.key
        for part in parts:
            kind = type(part)
            if kind is Tensor:
                self.tensors.append(part)
                key.append(kind)
            elif kind in _FLAGS:
                key.append(part)
            elif kind is np.ndarray and part.dtype.kind in "biuf":
                self.arrays.append(part)
                key.append((part.dtype, part.shape))
            elif kind in _DICTS:
                key.append((kind, *part))
                if part:
                    self._add(part.values())
            elif kind is _GENERATOR:
                self.generators.append(part)
                key.append(kind)
            elif (members := members_of(part)) is not None:
                key.append((kind, *members) if type(members) is dict else (kind, len(members)))
                self._add(members.values() if type(members) is dict else members)
            elif is_number(part):
                self.numbers.append(part)
                key.append(kind)
            else:
                self.objects.append(part)
                key.append((id(part),))


def is_number(value: Any) -> bool:
    return type(value) in (int, float) or isinstance(value, np.number | np.bool_)


def members_of(value: Any) -> Any:
    """The dict or sequence of what a container holds, or `None` for a leaf."""
    kind = type(value)
    if kind in _DICTS or kind is list or kind is tuple:
        return value
    if hasattr(kind, "__dataclass_fields__") and not issubclass(kind, nn.Module):
        return getattr(value, "__dict__", None)
    named = issubclass(kind, tuple) and (hasattr(kind, "_fields") or hasattr(kind, "n_fields"))
    return value if named else None


def maker(container: Any) -> Callable[[list[Any]], Any]:
    """A function that makes a container like this one from new members."""
    kind, members = type(container), members_of(container)
    if not isinstance(members, dict):
        return getattr(kind, "_make", kind)
    keys = list(members)
    if members is container:
        return lambda values: kind(zip(keys, values, strict=False))

    def make(values: list[Any]) -> Any:
        vars(new := object.__new__(kind)).update(zip(keys, values, strict=False))
        return new

    return make


def parts_of(container: Any) -> list[Any]:
    members = members_of(container)
    return list(members.values() if isinstance(members, dict) else members)


class Copies:
    """Arguments with other leaves, in containers of their own."""

    def __init__(self, data: Any, replace: Callable[[Any], Any]) -> None:
        self._containers: list[tuple[Any, Any, Any]] = []
        self._originals: dict[int, tuple[Any, Any]] = {}  # each copy, by its identity, and its original
        self.classes: set[type] = set()
        self.keys: list[Any] = []
        self.data = self._copy(data, replace)

    def _copy(self, data: Any, replace: Callable[[Any], Any]) -> Any:
        if (members := members_of(data)) is None:
            new = replace(data)
        else:
            self.classes.add(type(data))
            self.keys += members if isinstance(members, dict) else ()
            new = maker(data)([self._copy(part, replace) for part in parts_of(data)])
            if not isinstance(members, tuple):
                self._containers.append((members, members_of(new), copy.copy(members_of(new))))
        self._originals[id(new)] = new, data
        return new

    def pass_on_changes(self) -> bool:
        """Does to the original containers what the function did to the copies, and says if that was anything."""
        changed = [
            (old, new) for old, new, before in self._containers if _identities(new) != _identities(before)
        ]
        for old, new in changed:
            parts = [self._originals.get(id(part), (part, part))[1] for part in parts_of(new)]
            old.clear()
            old.update(zip(new, parts, strict=True)) if isinstance(old, dict) else old.extend(parts)
        return bool(changed)


def _identities(members: Any) -> list[int]:
    return [*map(id, members), *map(id, parts_of(members))]


@cache
def c_function(name: str) -> int:
    """The address of a function of Python's C interface."""
    return ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0


def builtin(kernel: int, words: int, slots: int = 0, keeps_lock: bool = False) -> Callable[..., int]:
    """A function that writes its integers to the address `slots`, and returns the status of `kernel(words)`."""
    own = np.array([kernel, words, slots], np.int64).tobytes()
    return _NEW_FUNCTION(c_function("PyCFunction_NewEx"))(_definition(keeps_lock).ctypes.data, own, None)


def _definition(keeps_lock: bool) -> np.ndarray:
    """A `PyMethodDef`, which must outlive its functions. `cache` would drop one of two that threads make at once."""
    if keeps_lock not in _DEFINITIONS:
        recipe = _write_builtin, keeps_lock
        words = [ctypes.addressof(_NAME), host().compile([recipe])[recipe], _FASTCALL, 0]
        _DEFINITIONS.setdefault(keeps_lock, np.array(words, np.int64))
    return _DEFINITIONS[keeps_lock]


def _write_builtin(code: Code, keeps_lock: bool) -> None:
    def python(name: str, *arguments: str) -> str:
        return code.call_address(str(c_function(name)), *arguments)

    code.parameters += ", i64 %arguments, i64 %count"
    kernel, words, slots = code.read_words(
        python("PyBytes_AsString", code.emit("ptrtoint ptr %words to i64")), 3
    )
    with code.loop("%count") as i:
        value = python("PyLong_AsVoidPtr", *code.read_words(code.offset("%arguments", i, 8), 1))
        code.do(f"store i64 {value}, ptr {code.pointer(code.offset(slots, i, 8))}")
    thread = None if keeps_lock else python("PyEval_SaveThread")
    status = code.call_address(kernel, words)
    if thread:
        python("PyEval_RestoreThread", thread)
    code.fail_if("icmp eq i64 0, 0", python("PyLong_FromLongLong", status))


class Source:
    """A Python function of `args` that is being written. No text of a user's gets into it, only names for objects."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.leaves: list[str] = []  # as in `Arguments`: tensors or arrays, and generators
        self.generators: list[str] = []
        self._objects: dict[str, Any] = {"MISS": MISS}
        self._variables = 0

    def name(self, value: Any) -> str:
        self._objects[name := f"c{len(self._objects)}"] = value
        return name

    def require(self, condition: str) -> None:
        self.lines.append(f"if not ({condition}): return MISS")

    def unpack(self, sequence: str, count: int) -> list[str]:
        names = [f"x{self._variables + i}" for i in range(count)]
        self._variables += count
        self.lines += [f"[{', '.join(names)}] = {sequence}"] * bool(count)
        return names

    def match(self, name: str, like: Any) -> None:
        """Requires the variable `name` to have the `Arguments.key` that `like` has. Tensors are left unchecked."""
        kind = type(like)
        if kind is Tensor:
            return self.leaves.append(name)
        self.require(f"type({name}) is {self.name(kind)}" if like is not None else f"{name} is None")
        if kind is np.ndarray:
            self.require(f"{name}.shape == {like.shape} and {name}.dtype is {self.name(like.dtype)}")
            self.leaves.append(name)
        elif kind is np.random.Generator:
            self.generators.append(name)
        elif (members := members_of(like)) is not None:
            if isinstance(members, dict):
                table = name if members is like else f"{name}.__dict__"
                keys, name = self.name(list(members)), f"{table}.values()"
                if all(type(key) is str for key in members):
                    self.require(f"[*{table}] == {keys}" if members else f"not {table}")
                else:  # Tensors, for one, cannot be compared with `==`.
                    self.require(f"[*map(id, {table})] == [*map(id, {keys})]")
            else:
                self.require(f"len({name}) == {len(members)}")
            for each in zip(self.unpack(name, len(members)), parts_of(like), strict=True):
                self.match(*each)
        elif like is not None:
            self.require(f"{name} {'==' if kind is str else 'is'} {self.name(like)}")

    def function(self) -> Callable[[Any], Any]:
        exec(
            compile("\n    ".join(["def call(args):", *self.lines]), "<compiled step>", "exec"), self._objects
        )
        return self._objects.pop("call")
