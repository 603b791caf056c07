"""The way from Python into native code, which at these sizes costs as much as the arithmetic.

So a kernel is called as one of Python's own built-in functions, and the Python around it is written out for each
version of a step, with no loops or recursion.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch

from briskrl.compiler.arguments import members_of
from briskrl.compiler.llvm import Code, host

MISS: Any = object()
_FASTCALL = 0x80
_NEW_FUNCTION = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
_NAME = ctypes.create_string_buffer(b"kernel")


@cache
def c_function(name: str) -> int:
    """The address of a function of Python's C interface."""
    return ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0


def builtin(kernel: int, words: int, slots: int = 0, keeps_lock: bool = False) -> Callable[..., int]:
    """A function that writes its integers to the address `slots`, and returns the status of `kernel(words)`."""
    own = np.array([kernel, words, slots], np.int64).tobytes()
    return _NEW_FUNCTION(c_function("PyCFunction_NewEx"))(_definition(keeps_lock).ctypes.data, own, None)


@cache
def _definition(keeps_lock: bool) -> np.ndarray:
    """A `PyMethodDef`, which must outlive its functions."""
    recipe = _write_builtin, keeps_lock
    return np.array([ctypes.addressof(_NAME), host().compile([recipe])[recipe], _FASTCALL, 0], np.int64)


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
        if kind is torch.Tensor:
            return self.leaves.append(name)
        self.require(f"type({name}) is {self.name(kind)}" if like is not None else f"{name} is None")
        if kind is np.ndarray:
            self.require(f"{name}.shape == {like.shape} and {name}.dtype is {self.name(like.dtype)}")
            self.leaves.append(name)
        elif kind is np.random.Generator:
            self.generators.append(name)
        elif isinstance(members := members_of(like), dict):
            table = name if members is like else f"{name}.__dict__"
            keys = self.name(list(members))
            if all(type(key) is str for key in members):
                self.require(f"[*{table}] == {keys}" if members else f"not {table}")
            else:  # Tensors, for one, cannot be compared with `==`.
                self.require(f"[*map(id, {table})] == [*map(id, {keys})]")
            for each in zip(self.unpack(f"{table}.values()", len(members)), members.values(), strict=True):
                self.match(*each)
        elif members is not None:
            self.require(f"len({name}) == {len(members)}")
            for each in zip(self.unpack(name, len(members)), members, strict=True):
                self.match(*each)
        elif like is not None:
            self.require(f"{name} {'==' if kind is str else 'is'} {self.name(like)}")

    def function(self) -> Callable[[Any], Any]:
        exec(
            compile("\n    ".join(["def call(args):", *self.lines]), "<compiled step>", "exec"), self._objects
        )
        return self._objects.pop("call")
