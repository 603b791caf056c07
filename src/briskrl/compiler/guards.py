"""Checks, at each call, that whatever a function's Python read while it was recorded is still the same.

Nearly every guard is one call of Python's C interface, made from native code: `function(holder, key) == expected`.
"""

import ctypes
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from itertools import chain
from operator import attrgetter, call, is_
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from briskrl.compiler.calling import builtin, c_function
from briskrl.compiler.llvm import Code, host

MISSING: Any = type("Missing", (), {"__repr__": lambda _: "nothing"})()
VALUES = (bool, int, float, complex, str, bytes, np.number, np.bool_)

_GUARD_FAILED, _TENSORS_UNKNOWN = 1, 2
_MOST_WORDS = 26  # Torch asserts that its TensorImpl is no larger.
_MOST_AXES = 5  # The sizes of more axes lie elsewhere.
_GRADIENT_HOOKS = attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")


def _cell_contents(cell: Any, _: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


# For each kind of guard: how Python reads it, and the C function that does the same, if there is one.
_KINDS: dict[str, tuple[Callable[[Any, Any], Any], str | None]] = {
    "item": (lambda holder, key: dict.get(holder, key, MISSING), "PyDict_GetItem"),
    "member": (lambda holder, key: holder.get(key, MISSING), "PyDict_GetItem"),  # of a class
    "size": (lambda holder, _: dict.__len__(holder), "PyDict_Size"),
    "length": (lambda holder, _: list.__len__(holder), "PyList_Size"),
    "element": (lambda holder, i: holder[i] if i < len(holder) else MISSING, "PyList_GetItem"),
    "code": (lambda function, _: function.__code__, "PyFunction_GetCode"),
    "class": (lambda holder, _: type(holder), "word"),
    "cell": (_cell_contents, "word"),
    "slot": (lambda holder, name: getattr(holder, name, MISSING), None),
    "order": (lambda holder, _: list(holder), None),  # of a dict's keys
    "contents": (lambda holder, read: read(holder), None),
}
# Where an object holds its class, and a cell its contents.
_OFFSETS = {"class": object.__basicsize__ - 8, "cell": object.__basicsize__}
# Up to Python 3.12 a dict has a version, which every change renews (PEP 509). While that stays, its guards hold.
_VERSION_OFFSET = object.__basicsize__ + 8 if sys.version_info < (3, 13) else 0


class Guard:
    """Remembers one thing that was read. `origin` is the line that first led to it, and `name` what it is called."""

    __slots__ = ("expected", "holder", "key", "kind", "name", "origin")

    def __init__(self, kind: str, holder: Any, key: Any, name: str, origin: tuple[str, int]) -> None:
        self.kind, self.holder, self.key, self.name, self.origin = kind, holder, key, name, origin
        self.expected = self.read()

    @property
    def place(self) -> tuple[str, int, Any]:
        return self.kind, id(self.holder), id(self.key) if isinstance(self.key, Tensor) else self.key

    @property
    def is_number(self) -> bool:
        """Whether this is a number that `write` can replace."""
        return self.kind in ("item", "element", "cell") and type(self.expected) in (int, float, np.float64)

    def read(self) -> Any:
        return _KINDS[self.kind][0](self.holder, self.key)

    def write(self, value: Any) -> None:
        if self.kind == "cell":
            self.holder.cell_contents = value
        else:  # A subclass's own method might refuse, or have effects.
            (dict if self.kind == "item" else list).__setitem__(self.holder, self.key, value)

    def holds(self) -> bool:
        now, then = self.read(), self.expected
        if self.kind == "order":  # By identity, since a key may be a tensor.
            return len(now) == len(then) and all(map(is_, now, then))
        if now is then or type(now) is not type(then):
            return now is then
        # By their text, since 0.0 equals -0.0 and NaN does not equal itself.
        return repr(now) == repr(then) if isinstance(now, VALUES) else self.kind == "contents" and now == then

    def words(self) -> list[int]:
        function = _KINDS[self.kind][1]
        assert function
        address = _kernels()[1] if function == "word" else c_function(function)
        key = self.key if self.kind == "element" else _OFFSETS.get(self.kind, id(self.key))
        expected = self.expected if self.kind in ("size", "length") else id(self.expected)
        return [address, id(self.holder), key, 0 if self.expected is MISSING else expected]


class TensorState(NamedTuple):
    """A tensor, as it was before a function ran."""

    tensor: Tensor
    storage: Any  # kept, so that its address is not used again
    address: int
    grad: Tensor | None
    hooks: Any
    layout: Any
    name: str

    @classmethod
    def of(cls, tensor: Tensor, name: str) -> "TensorState":
        grad = tensor.grad if tensor.is_leaf else None
        hooks, layout = _GRADIENT_HOOKS(tensor), (tensor.shape, tensor.stride(), tensor.requires_grad)
        return cls(tensor, tensor.untyped_storage(), tensor.data_ptr(), grad, hooks, layout, name)

    def holds(self) -> bool:
        now = self.of(self.tensor, self.name)
        return (now.address, now.hooks, now.layout) == (self.address, self.hooks, self.layout)


class Guards:
    """`check()` is native, and gives 0 if nothing that it covers has changed. `hold()` is the whole test."""

    def __init__(self, guards: Sequence[Guard], tensors: Sequence[TensorState] = ()) -> None:
        self._native = [guard for guard in guards if _KINDS[guard.kind][1]]
        self._others = [guard for guard in guards if not _KINDS[guard.kind][1]]
        self._one_by_one = [guard for guard in self._others if guard.kind != "order"]
        # A torch optimiser has a dict for each parameter, so all keys are compared in one pass. Sizes are native.
        orders = [guard for guard in self._others if guard.kind == "order"]
        self._dicts, self._keys = [x.holder for x in orders], [key for x in orders for key in x.expected]
        self._states = tensors
        self._tensors = [state.tensor for state in tensors]
        self._addresses = [state.address for state in tensors]
        self._trained = [state.tensor for state in tensors if state.tensor.requires_grad]
        self._hooks = [state.hooks for state in tensors if state.tensor.requires_grad]
        self._same_layouts = layout_check(self._tensors)
        self._tables = np.zeros(2, np.int64)  # the addresses of the guards' table, and of the tensors'
        self.check = builtin(_kernels()[0], self._tables.ctypes.data, keeps_lock=True)
        self._write_table()
        self._watched = all(map(_spans, self._tensors))
        self.check_is_enough = self._watched and not self._others

    def hold(self) -> bool:
        if (status := self.check()) == _GUARD_FAILED:
            if not all(guard.holds() for guard in self._native):
                return False
            for guard in self._native:  # Some number or text was replaced by an equal one.
                guard.expected = guard.read()
            self._write_table()
        if status:
            if not self._tensors_hold():
                return False
            self._watch_tensors()
        if self._dicts and not all(map(is_, chain.from_iterable(self._dicts), self._keys)):
            return False
        return all(map(Guard.holds, self._one_by_one))

    def broken(self) -> list[Guard]:
        return [guard for guard in (*self._native, *self._others) if not guard.holds()]

    def _tensors_hold(self) -> bool:
        return (
            self._same_layouts(*self._tensors)
            and list(map(Tensor.data_ptr, self._tensors)) == self._addresses
            and list(map(_GRADIENT_HOOKS, self._trained)) == self._hooks
        )

    def _write_table(self) -> None:
        groups: dict[int, list[Guard]] = defaultdict(list)
        for guard in self._native:
            versioned = _VERSION_OFFSET and guard.kind in ("item", "member", "size")
            groups[id(guard.holder) + _VERSION_OFFSET if versioned else 0].append(guard)
        entries = [word for group in groups.values() for guard in group for word in guard.words()]
        self._entries = np.array(entries, np.int64)
        words, start = [len(groups)], self._entries.ctypes.data
        for version_address, group in groups.items():
            words += [version_address, -1, start, len(group)]
            start += 32 * len(group)
        self._table = np.array(words, np.int64)
        self._tables[0] = self._table.ctypes.data

    def _watch_tensors(self) -> None:
        """Copies the memory that describes the tensors, which have just been checked."""
        if not self._watched:
            return
        spans = [span for tensor in self._tensors for span in _spans(tensor) or ()]
        copies = (word for span in spans for word in (*span, *_read_memory(*span)))
        self._copies = np.array([len(spans), *copies], np.int64)
        self._tables[1] = self._copies.ctypes.data


def layout_check(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A test that tensors have the classes, dtypes, devices, shapes, strides and `requires_grad` of these."""
    if len(set(map(id, tensors))) < len(tensors):  # Torch's test fails if it is given one tensor twice.
        checks = [layout_check([x]) for x in tensors]
        return lambda *given: all(map(call, checks, given))
    guards = torch._C._dynamo.guards.TensorGuards
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


class _Fields(NamedTuple):
    """Where torch keeps a tensor's shape, strides, dtype, address, hooks and `requires_grad`, in words.

    Asking for them costs as much as a small network does. While this memory is unchanged, nobody needs to ask.
    """

    first: int  # of the TensorImpl's fields that matter
    last: int
    autograd: int  # of its pointer to autograd's record
    requires_grad: int  # within that record
    data: int  # within the storage


def _spans(tensor: Tensor) -> list[tuple[int, int]] | None:
    """Addresses and numbers of words, or None if unknown. Each is alive while those before it are unchanged."""
    if (fields := _fields()) is None or tensor.ndim > _MOST_AXES:
        return None
    found = [
        (id(tensor) + 8, torch._C.TensorBase.__basicsize__ // 8 - 1),  # its class, TensorImpl and hooks
        (tensor._cdata + 8 * fields.first, fields.last + 1 - fields.first),
        (tensor.untyped_storage()._cdata + 8 * fields.data, 3),  # an address, and how to free it
    ]
    autograd_at = _read_memory(tensor._cdata, _MOST_WORDS)[fields.autograd]
    return found + [(autograd_at + 8 * fields.requires_grad, 1)] * bool(autograd_at)


def _read_memory(address: int, words: int) -> list[int]:
    return (ctypes.c_int64 * words).from_address(address)[:]


def _changed(address: int, words: int, change: Callable[[], object]) -> list[int]:
    before = _read_memory(address, words)
    change()
    return [i for i, word in enumerate(_read_memory(address, words)) if word != before[i]]


@cache
@torch.inference_mode(False)
def _fields() -> _Fields | None:
    """They differ between versions of torch, so this changes a tensor in each way and sees which words follow."""
    probe = torch.zeros(2, dtype=torch.float32, device="cpu")
    other = torch.zeros([3] * _MOST_AXES, dtype=torch.float64, device="cpu")[1:].mT._neg_view()
    try:
        (autograd,) = _changed(probe._cdata, _MOST_WORDS, probe.requires_grad_)
        autograd_at = _read_memory(probe._cdata, _MOST_WORDS)[autograd]
        (flag,) = _changed(autograd_at, _MOST_WORDS, lambda: probe.requires_grad_(False))
        fields = [autograd, *_changed(probe._cdata, _MOST_WORDS, lambda: setattr(probe, "data", other))]
        storage = probe.untyped_storage()
        return _Fields(
            min(fields),
            max(fields),
            autograd,
            flag,
            _read_memory(storage._cdata, 8).index(storage.data_ptr()),
        )
    except ValueError:
        return None


@cache
def _kernels() -> tuple[int, int]:
    addresses = host().compile([(_write_check,), (_write_word,)])
    return addresses[_write_check,], addresses[_write_word,]


def _write_check(code: Code) -> None:
    """Checks groups of guards. A list's length comes before its elements, so that none is asked for that it lacks."""
    start, copies = code.words(2)
    (count,) = code.read_words(start, 1)
    with code.loop(count) as i:
        group = code.offset(code.offset(start, 8), i, 32)
        version_address, checked_version, entries, size = code.read_words(group, 4)
        unversioned = code.emit(f"icmp eq i64 {version_address}, 0")
        (version,) = code.read_words(
            code.emit(f"select i1 {unversioned}, i64 {group}, i64 {version_address}"), 1
        )
        with code.when(f"or i1 {unversioned}, {code.emit(f'icmp ne i64 {version}, {checked_version}')}"):
            with code.loop(size) as j:
                function, holder, key, expected = code.read_words(code.offset(entries, j, 32), 4)
                found = code.call_address(function, holder, key)
                code.fail_if(f"icmp ne i64 {found}, {expected}", str(_GUARD_FAILED))
            code.do(f"store i64 {version}, ptr {code.pointer(code.offset(group, 8))}")
    _write_comparison(code, copies)


def _write_comparison(code: Code, copies: str) -> None:
    """Compares spans of memory with their copies, each of which follows its span's address and length."""
    code.fail_if(f"icmp eq i64 {copies}, 0", str(_TENSORS_UNKNOWN))
    cursor = code.variable(code.splat(code.offset(copies, 8), torch.int64, 1))
    with code.loop(*code.read_words(copies, 1)):
        at = code.emit(f"extractelement {cursor.get()}, i32 0")
        (address, size), copy = code.read_words(at, 2), code.offset(at, 16)
        with code.loop(size) as i:
            (now,), (then,) = (code.read_words(code.offset(x, i, 8), 1) for x in (address, copy))
            code.fail_if(f"icmp ne i64 {now}, {then}", str(_TENSORS_UNKNOWN))
        cursor.set(code.splat(code.offset(copy, size, 8), torch.int64, 1))


def _write_word(code: Code) -> None:
    """Called as the C functions are, it returns the word at an offset within an object."""
    code.parameters += ", i64 %offset"
    (word,) = code.read_words(code.offset(code.emit("ptrtoint ptr %words to i64"), "%offset"), 1)
    code.fail_if("icmp eq i64 0, 0", word)
