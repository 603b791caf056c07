"""Finds everything outside a function that its Python could have read or changed.

Python gets at an outside object only by a chain of names: a global, an argument or a variable of an enclosing
function, and then attributes and items. So before each line first runs, the names that it mentions join a set, and
every chain that the set allows is followed and guarded. That is more than was read, and never less. A guard that is
broken when the function returns shows a side effect.
"""

import functools
import gc
import linecache
import signal
import sys
import types
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import is_dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from briskrl.compiler import purity
from briskrl.compiler.guards import MISSING, VALUES, Guard, TensorState
from briskrl.compiler.recording import Refusal, is_ordinary

_MOST_ITEMS = 4096  # in one container or array, all of which are checked at every call
_IMMUTABLE_CLASS, _HEAP_CLASS = 1 << 8, 1 << 9
_PARTS = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
# The order of these does not matter, apart from the layers that one of `_IN_ORDER` goes through.
_UNORDERED = ("_modules", "_parameters", "_buffers", "a default argument")
_IN_ORDER = {"__iter__", "_get_item_by_idx", "keys", "values", "items", "named_children"}
# Torch calls the second for every recorded operator.
_OWN = "briskrl.compiler", "torch._library.simple_registry"
_OUTSIDE = "Draw random numbers with torch, and do anything else outside the compiled function"


class Transparent:
    """One of the compiler's own objects. Only its `function`, if it has one, leads on to a user's."""


class Watcher:
    def __init__(self) -> None:
        self.guards: dict[Any, Guard] = {}
        self.tensors: list[TensorState] = []
        self.generators: list[torch.Generator] = []
        self.lines: set[tuple[types.CodeType, int]] = set()  # those that ran, outside trusted code
        self.uses_grad = False  # Whether the function may have read or written a tensor's `grad`.
        self.refusal: Refusal | None = None
        self._where: tuple[str, int] = "", 0
        self.stores: dict[str, tuple[str, int]] = {}  # the last line that assigned to each name
        self._names = {"__call__"}  # Torch's code for that has another name.
        self._user_names: set[str] = set()  # those that untrusted code mentions
        # Those that code outside briskrl mentions, and those of them that need not exist yet.
        self._foreign_names: set[str] = set()
        self._optional_names: set[str] = set()
        # As in `purity.Line`.
        self._pairs: dict[str | None, set[str | None]] = defaultdict(set, {None: {None}})
        self._tables: list[tuple[dict[str, Any], str]] = []  # of attributes, each with the kind of its guards
        # The tables that may gain an attribute, each with the names that its class has.
        self._growing: list[tuple[dict[str, Any], set[str] | None]] = []
        # With the names that were followed.
        self._modules: dict[tuple[str | None, types.ModuleType], set[Any]] = {}
        self._classes: dict[int, type] = {}  # by the identities of their tables
        self._handlers: set[Any] = set()  # the code that runs for signals
        self._is_calling = False
        self._catches = False  # Whether any code that has run has an `except`.
        self._reached: dict[int, Any] = {}
        self._entered: set[types.CodeType] = set()
        self._known_code: set[types.CodeType] = set()  # whose enclosing variables are guarded, or are local
        self._unknown: dict[str, str] = {}  # objects that cannot be guarded, by the name that leads to them

    def line(self) -> str:
        """The present line. Where briskrl's own code runs for a user's, that is the user's."""
        frame: Any = sys._getframe(1)
        own = None
        while self._is_calling and frame and frame.f_code is not _call.__code__:
            module = frame.f_globals.get("__name__") or ""
            if not module.startswith(_OWN) and not purity.is_trusted(module, True):
                own = own or frame
                if not module.startswith("briskrl."):
                    return describe(frame.f_code.co_filename, frame.f_lineno)
            frame = frame.f_back
        return describe(own.f_code.co_filename, own.f_lineno) if frame and own else describe(*self._where)

    def last_line(self) -> str:
        return describe(*self._where)

    def refuse(self, problem: str, remedy: str) -> None:
        self.refusal = self.refusal or Refusal(self.line(), problem, remedy)

    def check_not_tried(self) -> None:
        """Whether an operator raises an error can depend on values, and native code cannot go on to an `except`."""
        frame: Any = sys._getframe(1)
        while self._catches and frame and frame.f_code is not _call.__code__:
            if frame.f_trace and any(frame.f_lasti in span for span in purity.tried(frame.f_code)):
                self.refuse(
                    "runs torch's operators inside a `try`", "Catch errors outside the compiled function"
                )
            frame = frame.f_back

    def put(self, guard: Guard, value: Any) -> None:
        if guard.kind in ("member", "slot"):
            type_or_instance = self._classes.get(id(guard.holder), guard.holder)
            setattr(type_or_instance, guard.key, value)
        else:
            guard.write(value)

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """A debugger's or coverage's own tracing is set aside meanwhile, and so are finalisers."""
        if sys.version_info[:2] > purity.NEWEST_PYTHON:
            self.refusal = Refusal("it", "runs on a version of Python that is too new", "Upgrade briskrl")
        self.carefully(self.reach, (function, Tensor), "function")
        self._handlers = {getattr(signal.getsignal(x), "__code__", None) for x in signal.valid_signals()}
        before, collects = sys.gettrace(), gc.isenabled()
        gc.disable()
        try:
            self._is_calling = True
            sys.settrace(tracer := functools.partial(self.carefully, self._on_call))
            return _call(function, args, kwargs)
        finally:
            if sys.gettrace() is not tracer:
                self.refuse(
                    "is in a function that could not be recorded to its end, as when it starts a debugger",
                    _OUTSIDE,
                )
            sys.settrace(before)
            self._is_calling = False
            if collects:
                gc.enable()

    def carefully(self, inspect: Callable[..., Any], *args: Any) -> Any:
        """An error in here would otherwise appear in the function, as if it were its own."""
        try:
            return inspect(*args)
        except Exception as error:
            self.refuse(f"uses an object that cannot be inspected ({error!r})", _OUTSIDE)
            return None

    @contextmanager
    def paused(self) -> Iterator[None]:
        before = sys.gettrace()
        sys.settrace(None)
        try:
            yield
        finally:
            sys.settrace(before)

    def _on_call(self, frame: types.FrameType, *_: Any) -> Any:
        code, module = frame.f_code, frame.f_globals.get("__name__") or ""
        if self.refusal or module.startswith(_OWN) or self._is_incidental(frame):
            return None
        if not _is_trusted(frame):
            if code not in self._entered:
                self._enter(code, trusted=False)
                if code.co_freevars and code not in self._known_code:
                    self.refuse(
                        "is in a closure whose variables the compiler cannot find", "Make it a method"
                    )
            self._catches |= bool(purity.tried(code))
            return functools.partial(self.carefully, self._on_line)
        if code.co_name in _IN_ORDER and module.startswith("torch.nn.modules"):
            self._guard_order(frame.f_locals.get("self"))
        if code not in self._entered:
            self._enter(code, trusted=True)
            if module.startswith("torch"):
                self._enter_torch(code, module, frame.f_globals)
            elif code.co_qualname == "suppress.__enter__":
                self.refuse("suppresses errors", "Catch them outside the compiled function")
        return None

    def _enter_torch(self, code: types.CodeType, module: str, variables: dict[str, Any]) -> None:
        self.uses_grad |= code.co_name == "backward" or (
            "grad" in code.co_names and not module.startswith("torch.autograd")
        )
        if module == "torch._tensor" and code.co_name in purity.HIDDEN_TENSOR_METHODS:
            self.refuse("reads a tensor's values in Python", "Keep them as tensors")
        for name in code.co_names:
            # Such as the tables of hooks for all modules.
            if name.startswith("_global") and isinstance(variables.get(name), dict):
                self.follow(variables, name, name)
            # A user may replace the functions that layers call.
            for table in (vars(functional), vars(torch)) * module.startswith("torch.nn"):
                if (
                    callable(table.get(name))
                    and type(self._guard("item", table, name, name)) is types.FunctionType
                ):
                    self.reach(table[name], name)

    def _guard_order(self, module: Any) -> None:
        layers = vars(module)["_modules"] if id(module) in self._reached else {}
        # Numbered layers cannot change their order without changing their numbers.
        if list(layers) != list(map(str, range(len(layers)))):
            self._guard_keys(layers, "the order of some layers")

    def _guard_keys(self, table: dict[Any, Any], name: str) -> None:
        self._guard("size", table, None, name)
        self._guard("order", table, None, name)

    def _is_incidental(self, frame: Any) -> bool:
        """Whether `frame` runs for an import or a signal handler, which are no part of the function."""
        if frame.f_code in self._entered:
            return False
        while frame and frame.f_code is not _call.__code__:
            if frame.f_code in self._handlers or frame.f_code.co_filename.startswith("<frozen importlib"):
                return True
            frame = frame.f_back
        return False

    def _enter(self, code: types.CodeType, trusted: bool) -> None:
        self._entered.add(code)
        self._known_code.update(x for x in code.co_consts if isinstance(x, types.CodeType))
        names = {code.co_name}
        if trusted:
            names.update(code.co_names, code.co_freevars, (x for x in code.co_consts if type(x) is str))
            names.discard("_non_persistent_buffers_set")  # which affects no tensor, and is slow to check
        self._mention(names)

    def _on_line(self, frame: types.FrameType, event: str, _: Any) -> Any:
        if event == "line" and not self.refusal:
            self._where = frame.f_code.co_filename, frame.f_lineno
            if (place := (frame.f_code, frame.f_lineno)) not in self.lines:
                self.lines.add(place)
                line = purity.lines_of(frame.f_code)[frame.f_lineno]
                self.stores.update(dict.fromkeys(line.stores, self._where))
                self.uses_grad |= line.uses_grad
                if line.problem:
                    self.refuse(*line.problem)
                for name in line.globals:
                    self.follow(frame.f_globals, name, name)
                    if name not in frame.f_globals:
                        self.follow(frame.f_builtins, name, name)
                self._user_names |= line.attributes
                for name, attribute in line.pairs:
                    self._pairs[name].add(attribute)
                if not frame.f_globals.get("__name__", "").startswith("briskrl."):
                    self._foreign_names |= line.attributes
                    self._optional_names |= line.attributes & (line.stores | line.literals)
                    for growing in self._growing:
                        self._guard_absent(*growing)
                self._mention(line.attributes)
                for name in (line.globals | self._user_names) & self._unknown.keys():
                    self.refuse(f"uses {name}, {self._unknown[name]}", _OUTSIDE)
        return None if self.refusal else frame.f_trace

    def _mention(self, names: set[str]) -> None:
        if new := names - self._names:
            self._names |= new
            for table, kind in list(self._tables):
                self._follow_all(table, kind, new)
        self._follow_modules()

    def _follow_modules(self) -> None:
        """A module has too many names to follow all that are mentioned, unless it is passed around."""
        count = -1
        while count != (count := len(self._modules)):
            for (name, module), followed in list(self._modules.items()):
                wanted: set[Any] = self._user_names if None in self._pairs[name] else self._pairs[name]
                for attribute in sorted(wanted - followed):
                    followed.add(attribute)
                    if attribute in vars(module) or attribute in self._pairs[name] | self._optional_names:
                        self.follow(vars(module), attribute, attribute)

    def _add_table(self, table: dict[str, Any], kind: str) -> None:
        self._tables.append((table, kind))
        self._follow_all(table, kind, self._names)

    def _add_attributes(self, table: dict[str, Any], inherited: set[str] | None = None) -> None:
        """Without the `inherited` names it is a function's or a tensor's table, whose size is not guarded."""
        self._add_table(table, "item")
        self._growing.append((table, inherited))
        self._guard_absent(table, inherited)

    def _guard_absent(self, table: dict[str, Any], inherited: set[str] | None) -> None:
        names = self._optional_names if inherited is None else self._foreign_names & inherited
        for name in names - table.keys():
            self._guard("item", table, name, name)

    def _follow_all(self, table: dict[str, Any], kind: str, names: set[str]) -> None:
        for name in sorted(table.keys() & names):
            if kind == "cell":
                self.reach(self._guard("cell", table[name], None, name), name, directly=True)
            elif kind == "slot":
                self.reach(self._guard("slot", table[name], name, name), name)
            elif kind != "member" or not name.startswith("__") or callable(table[name]):
                self.follow(table, name, name, kind)

    def follow(self, table: dict[Any, Any], key: Any, name: str, kind: str = "item") -> None:
        self.reach(self._guard(kind, table, key, name), name, directly=True)

    def _guard(self, kind: str, holder: Any, key: Any, name: str) -> Any:
        guard = Guard(kind, holder, key, name, self._where)
        return self.guards.setdefault(guard.place, guard).expected

    def reach(self, value: Any, name: str, directly: bool = False) -> str | None:
        """Guards `value`, which the attribute or variable `name` leads to, and all that it leads to in turn.

        If `value` cannot be guarded, this says what it is.
        """
        if issubclass(type(value), Transparent):
            return self.reach(vars(value).get("function"), name)
        if isinstance(value, VALUES + purity.CONSTANTS) or value is MISSING:
            return None
        if isinstance(value, types.ModuleType):
            self._modules.setdefault((name if directly else None, value), set())
            return None
        if (known := self._reached.get(id(value))) is None:
            known = self._reached[id(value)] = [value, None]
            known[1] = self._open(value, name)
        what = known[1]
        if any(value is x and name != x.__name__ for x in purity.BY_NAME):
            what = f"{value.__name__} under another name"
        if what:
            self._unknown[name] = what
            # Torch's code may call it, and a name with spaces is never mentioned.
            called = callable(value) and type(value) is not weakref.ref and not _is_torch_s(value)
            if called or " " in name or name in self._user_names or name.endswith(("function", "hooks")):
                self.refuse(f"uses {name}, {what}", _OUTSIDE)
        return what

    def _reach_all(self, values: Iterable[Any], name: str) -> str | None:
        return next(filter(None, [self.reach(value, name) for value in values]), None)

    def _open(self, value: Any, name: str) -> str | None:
        kind = type(value)
        if isinstance(value, Tensor):
            return self._open_tensor(value, name)
        if kind is torch.Generator:
            self.generators.append(value)
        elif kind in _PARTS:
            return self._reach_all([getattr(value, part) for part in _PARTS[kind]], name)
        elif kind is types.FunctionType:
            self._open_function(value, name)
        elif isinstance(value, type) and _is_python_class(value):
            for parent in filter(_is_python_class, value.__mro__):
                if id(table := gc.get_referents(parent.__dict__)[0]) not in self._classes:
                    self._classes[id(table)] = parent
                    self._guard("size", table, None, parent.__name__)
                    self._add_table(table, "member")
            return None if purity.is_pure(base := _base(value)) else f"a class derived from {base.__name__}"
        elif kind is types.BuiltinMethodType and isinstance(value.__self__, dict | list | set | Tensor):
            self.reach(value.__self__, name)
            return f"the method {value.__name__}" if isinstance(value.__self__, Tensor) else None
        elif kind is np.ndarray and value.size <= _MOST_ITEMS and not value.dtype.hasobject:
            self._guard("contents", value, _array_contents, name)
        elif kind.__module__ != "typing" and (
            _is_python_class(kind) or not (callable(value) and purity.is_pure(value))
        ):
            return self._open_object(value, name)
        return None

    def _open_tensor(self, tensor: Tensor, name: str) -> str | None:
        if not is_ordinary(tensor):
            return "a sparse, complex or subclassed tensor"
        self.tensors.append(state := TensorState.of(tensor, name))
        self.reach(state.hooks, "gradient hooks")
        self._add_attributes(vars(tensor))
        return None

    def _open_function(self, function: types.FunctionType, name: str) -> None:
        self._known_code.add(code := function.__code__)
        if not purity.is_trusted(function.__globals__.get("__name__") or "", True):
            self._guard("code", function, None, name)
            self.reach((function.__defaults__, function.__kwdefaults__), "a default argument")
            self._add_attributes(vars(function))
        if function.__closure__:
            self._add_table(dict(zip(code.co_freevars, function.__closure__, strict=True)), "cell")

    def _open_object(self, value: Any, name: str) -> str | None:
        kind, unknown = type(value), None
        if not issubclass(_base(kind), dict | list | tuple | set | frozenset | types.SimpleNamespace):
            if _base(kind) is not object:
                what = f"the function or class {value.__name__}" if hasattr(value, "__name__") else None
                what = "" if getattr(value, "__name__", None) == name else f"{what or f'a {kind.__name__}'}, "
                return f"{what}whose effects cannot be compiled"
        elif not isinstance(value, types.SimpleNamespace):
            if _base(kind).__len__(value) > _MOST_ITEMS:  # type: ignore[attr-defined]
                return f"which has over {_MOST_ITEMS:,} items"
            unknown = self._open_container(value, name)
        if _is_python_class(kind):
            self._guard("class", value, None, name)
            self.reach(kind, name)
            members = (member for parent in kind.__mro__ for member in vars(parent).items())
            if slots := {key: value for key, x in members if type(x) is types.MemberDescriptorType}:
                self._add_table(slots, "slot")
        if (_is_python_class(kind) or kind is types.SimpleNamespace) and hasattr(value, "__dict__"):
            self._guard("size", table := vars(value), None, f"the attributes of {name}")
            self._add_attributes(table, {key for parent in kind.__mro__ for key in vars(parent)})
            if is_dataclass(kind):  # whose fields `replace` and its kin read without naming them
                self._follow_all(table, "item", set(table))
        return unknown

    def _open_container(self, container: Any, name: str) -> str | None:
        if isinstance(container, dict):
            self._guard("size", container, None, name)
            if len(container) > 1 and name not in _UNORDERED:
                self._guard_keys(container, name)
            items = [
                (key, self._guard("item", container, key, f"{name}[{key!r}]" if type(key) is str else name))
                for key in dict.keys(container)
            ]
        elif isinstance(container, list):
            items = [
                self._guard("element", container, i, name)
                for i in range(self._guard("length", container, None, name))
            ]
        else:
            items = list(container)
            if isinstance(container, set):
                self._guard("contents", container, frozenset, name)
        return self._reach_all(items, name)


def _call(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """The frame at which a search through the stack ends."""
    return function(*args, **kwargs)


def _is_trusted(frame: Any) -> bool:
    module = frame.f_globals.get("__name__") or ""
    if module.startswith(_OWN):
        return frame.f_code is not _call.__code__
    return purity.is_trusted(module, False) or (purity.is_trusted(module, True) and _is_trusted(frame.f_back))


def _is_torch_s(value: Any) -> bool:
    return str(getattr(value, "__module__", "")).partition(".")[0] == "torch"


def _is_python_class(kind: type) -> bool:
    if not kind.__flags__ & _HEAP_CLASS or kind.__flags__ & _IMMUTABLE_CLASS:
        return False
    # A class of an extension may be on the heap too, but then it makes its instances in C.
    return not isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType)


def _base(kind: type) -> type:
    """The nearest class that is not written in Python."""
    return next(parent for parent in kind.__mro__ if not _is_python_class(parent))


def _array_contents(array: np.ndarray) -> tuple[Any, ...]:
    return array.shape, array.dtype, array.tobytes()


def describe(file: str, number: int) -> str:
    if not file:  # No line of a user's has run, as when the function is one of torch's modules.
        return "it"
    source = linecache.getline(file, number).strip()
    return f"{file}:{number}" + f" (`{source}`)" * bool(source)
