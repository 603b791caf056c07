"""`jit`: chooses, at each call, between a version of a function that still holds and a new recording."""

import os
import sys
import threading
import types
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, update_wrapper
from operator import call, is_
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from briskrl import tree
from briskrl.compiler.calling import MISS, Arguments
from briskrl.compiler.guards import Guard
from briskrl.compiler.portable import Portable
from briskrl.compiler.recording import Refusal, is_ordinary
from briskrl.compiler.trial import Trial, active
from briskrl.compiler.versions import NO_GRAPHS, Native, Version, off_cpu, on_cpu, to_arrays
from briskrl.compiler.watching import Transparent, describe
from briskrl.devices import to_torch

Mode: TypeAlias = bool | Literal["auto"]

_MOST_VERSIONS = 32  # Beyond these, the oldest is dropped.
_MOST_ENTRIES = 4
_CALLS_TO_REPAY = 100  # A recording costs about as much as this many plain calls.
_FIRST_CALLS = 2  # that may have side effects, such as making an optimiser's state
_MARK_IT = "Or put only the gradient step in a method of its own, and mark that with @briskrl.jit"
_ALLOW_PLAIN = "To run it as plain torch, leave out jit=True, or strict=True in briskrl.jit"
_PLAIN: Any = object()

# Each says whether one of torch's own tracers or modes wants to see, or to change, every operator.
_WATCHERS = (
    torch._C._len_torch_dispatch_stack,
    torch._C._is_torch_function_mode_enabled,
    torch._C._is_any_autocast_enabled,
    torch._C._are_functorch_transforms_active,
    torch._C._is_tracing,
    torch.is_anomaly_enabled,
    # Older versions of torch lack this one.
    partial(getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", bool), False),
)
_MODES = torch.is_grad_enabled, torch.is_inference_mode_enabled
_TORCH_STATE = *_WATCHERS, *_MODES, torch.get_num_threads, torch.get_default_dtype

_RUN: ContextVar[tuple[Mode, bool]] = ContextVar("briskrl_jit", default=("auto", False))


def jit(function: Callable[..., Any] | None = None, strict: bool = False) -> Any:
    """Compiles a PyTorch function to native code. Use it as a decorator, with or without arguments.

    The compiled function has the same results and effects as the original, up to rounding. Its `explain()` method says
    how it runs.

    Args:
        function: A function that takes and returns tensors, which may be nested in tuples, lists and dicts. It may also
            take flags and numbers. It may run modules, compute gradients and step optimisers.
        strict: Whether a function that cannot be compiled raises an error. By default, it runs as plain torch, with one
            warning.
    """
    if function is None:
        return partial(jit, strict=strict)
    if not callable(function):
        raise TypeError(f"jit takes a function, a method or a module, not {function!r}.")
    return Step(function, True if strict else "auto")


@contextmanager
def run_settings(mode: Mode, cuda_graphs: bool) -> Iterator[None]:
    """A run's settings, for the steps that are called inside `with`."""
    token = _RUN.set((mode, cuda_graphs))
    try:
        yield
    finally:
        _RUN.reset(token)


def is_recording() -> bool:
    return active.trial is not None


class Step(Transparent):
    """A compiled function, as `jit` returns it. Call it like the original.

    `mode` and `cuda_graphs` mean what the settings `jit` and `cuda_graphs` do. `name` appears in warnings.
    """

    gives_way, warns = False, True

    def __init__(
        self, function: Callable[..., Any], mode: Mode = "auto", cuda_graphs: bool = False, name: str = ""
    ) -> None:
        self._name = name or getattr(function, "__qualname__", type(function).__name__)
        if isinstance(function, types.FunctionType | types.MethodType):
            update_wrapper(self, function, updated=())
        self.function, self.mode, self.cuda_graphs = function, mode, cuda_graphs
        self._enabled = os.environ.get("BRISKRL_JIT", "").strip().lower() not in ("0", "false", "off", "no")
        self._versions: dict[Any, list[Version]] = {}
        # Quick ways into the versions that were last used, for calls with tensors and for those with arrays.
        self._entries: tuple[dict[Any, Any], dict[Any, Any]] = {}, {}
        self._oldest_first: list[tuple[Any, Version]] = []
        self._numbers: dict[int, Any] = {}
        self._changing: dict[Any, Guard] = {}
        self._calls = self._recordings = self._unsettled = 0
        self._given_up: Refusal | None = None
        self._latest: Refusal | None = None  # the reason for a plain call that has no version
        self._outer: tuple[Step, Any] | None = None
        self._warned = not self.warns
        self._lock = threading.RLock()
        _STEPS.add(self)

    def __reduce__(self) -> str | tuple[Any, ...]:
        module, name = self.__module__, getattr(self, "__qualname__", "")
        if module != "__main__" and getattr(sys.modules.get(module), name, None) is self:
            return name  # It has taken the name under which pickle would look for its function.
        # Machine code holds the addresses of the original's tensors.
        return type(self), (self.function, self.mode, self.cuda_graphs, self._name)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        """As a method, it has a step for each instance, which lives and dies with that."""
        if instance is None:
            return self
        if not hasattr(instance, "__dict__"):
            return types.MethodType(self, instance)
        steps = vars(instance).setdefault("_briskrl_steps", _Steps())
        if (step := steps.get(self)) is None or step.function.__self__ is not instance:
            step = steps[self] = Step(types.MethodType(self.function, instance), self.mode, self.cuda_graphs)
        return step

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self._compiled(args, kwargs, False)
        return self.function(*args, **kwargs) if result is _PLAIN else result

    def on_arrays(self, *args: Any) -> Any:
        """A call whose arguments and results are NumPy arrays. The function gets copies, as tensors."""
        result = self._compiled(args, {}, True)
        return to_arrays(self.function(*_to_tensors(args))) if result is _PLAIN else result

    def _repeat(self, times: int, carried: Any, *others: Any) -> tuple[Any, list[Any]]:
        """Does `carried, rows = self(carried, *others)` that many times, where `others` are no tensors.

        Returns the last `carried`, and a list of `rows`. One of those may hold several calls' along its first axis.
        """
        parts: list[Any] = []
        for left in range(times, 0, -1):
            if rest := self._repeat_natively(left, (carried, *others)):
                return rest[0], [*parts, rest[1]]
            carried, rows = self(carried, *others)
            parts.append(rows)
        return carried, parts

    def _repeat_natively(self, times: int, args: tuple[Any, ...]) -> tuple[Any, Any] | None:
        if is_dynamo_compiling() or self.mode is False or _RUN.get()[0] is False:
            return None
        if active.trial or self._given_up:
            return None
        with self._lock:
            arguments = Arguments(args, {})
            self._note_numbers(arguments.numbers)
            for version in self._versions.get(_key(arguments, False), ()):
                if type(version) is Native and version.takes(*arguments.tensors) and version.holds():
                    self._calls += times
                    return version.repeat(times, args, arguments)
        return None

    def explain(self) -> str:
        """Returns a text that says what runs as native code, and what is left to torch.

        If the function could not be compiled, the text names the line that is the reason.
        """
        if self.mode is False or not self._enabled:
            return "Plain torch, because jit is turned off."
        if self._given_up:
            return f"Plain torch, because {self._given_up}"
        if self._outer and not (self._oldest_first or self._latest):
            return self._outer[0].explain()
        ways: dict[str, dict[str, None]] = {}
        for _, version in self._oldest_first:
            ways.setdefault(version.how(), {})[version.shapes] = None
        lines = [f"For {' or '.join(shapes)}: {how}" for how, shapes in ways.items()]
        lines += [f"Plain torch, because {self._latest}"] if self._latest else []
        return (
            "\n".join(lines)
            or "Nothing is compiled yet. The function has not been called, or only inside another compiled function, "
            "with jit off, or under a mode such as autocast."
        )

    def _portable(self, *args: Any) -> Portable | None:
        """What `on_arrays(*args)` would run, for other processes. None unless it is compiled and can go there."""
        if self.mode is False or _RUN.get()[0] is False or self._given_up or active.trial:
            return None
        with self._lock:
            arguments = Arguments(args, {})
            if arguments.tensors or arguments.numbers or arguments.objects:
                return None
            versions = self._versions.get(_key(arguments, True), ())
            version = next((version for version in versions if version.holds()), None)
            if type(version) is not Native or not version.portable:
                return None
            self._calls += _CALLS_TO_REPAY  # about as many as a rollout has
            return version.portable

    def _around(self, function: Callable[..., Any], *makers: Any) -> "Step":
        """A step for a `function` that calls this one, and follows from `makers` alone, so that it can be used again.

        If the whole cannot be compiled, this step still is.
        """
        if self._outer is None or not all(map(is_, makers, self._outer[1])):
            self._outer = _Around(function, name=self._name), makers
        return self._outer[0]

    def _compiled(self, args: tuple[Any, ...], kwargs: dict[str, Any], as_arrays: bool) -> Any:
        if is_dynamo_compiling():
            return _PLAIN
        mode, graphs = _RUN.get()
        if (outer := active.trial) and (outer.gives_way or outer.watcher.refusal) and outer.is_first:
            with outer.set_aside():
                return self._compiled(args, kwargs, as_arrays)
        if self.mode is False or mode is False or not self._enabled or outer:
            return _PLAIN
        if self._given_up:
            return _PLAIN if _torch_is_watching() else self._plain(self._given_up)
        with self._lock:
            self._calls += 1
            for enter in () if kwargs else self._entries[as_arrays].values():
                if (result := enter(args)) is not MISS:
                    return result
            arguments = Arguments(args, kwargs)
            if as_arrays and arguments.tensors:
                result = self._compiled(_to_tensors(args), kwargs, False)
                return result if result is _PLAIN else to_arrays(result)
            key = _key(arguments, as_arrays)
            self._note_numbers(arguments.numbers)
            for version in (versions := self._versions.get(key, [])):
                # The key has all that matters of arrays.
                if (as_arrays or version.takes(*arguments.tensors)) and version.holds():
                    versions.insert(0, versions.pop(versions.index(version)))
                    entries = self._entries[as_arrays]
                    entries.pop(place := (key, version.shapes), None)
                    if version.refusal:
                        return self._plain(version.refusal)
                    if type(version) is Native and not (kwargs or arguments.numbers):
                        entries[place] = version.entry(args, as_arrays, _TORCH_STATE)
                        if len(entries) > _MOST_ENTRIES:
                            del entries[next(iter(entries))]
                    return version.run(arguments, as_arrays)
            if _torch_is_watching():
                return _PLAIN
            if as_arrays:
                arguments = Arguments(args := _to_tensors(args), kwargs)
            self._latest = _unfit(arguments, graphs or self.cuda_graphs)
            if self._latest or (reason := self._note_changes(key, arguments)):
                self._given_up = None if self._latest else reason
                return self._plain(self._latest or reason)
            return self._record(key, arguments, (args, kwargs), as_arrays)

    def _note_numbers(self, numbers: list[Any]) -> None:
        for i, number in enumerate(numbers):
            if repr(self._numbers.get(i)) != repr(number):
                self._numbers[i] = number

    @property
    def _strict(self) -> bool:
        return self.mode is True or _RUN.get()[0] is True

    def _plain(self, refusal: Any) -> Any:
        if self.gives_way and refusal.remedy:
            refusal = refusal._replace(remedy=f"{refusal.remedy}. {_MARK_IT}")
        if self._strict and refusal is not _GAVE_WAY:
            refusal = refusal._replace(remedy=refusal.remedy or _ALLOW_PLAIN)
            raise RuntimeError(f"{self._name} cannot be compiled, because {refusal}")
        if refusal.remedy and not self._warned:
            self._warned = True
            level = 1
            while sys._getframe(level - 1).f_globals is globals():
                level += 1
            warnings.warn(
                f"{self._name} runs as plain torch, which is slower, because {refusal}", stacklevel=level
            )
        return _PLAIN

    def _note_changes(self, key: Any, arguments: Arguments) -> Refusal | None:
        """Remembers which numbers have changed. If recordings do not repay their cost, it says why."""
        versions = [x for x in self._versions.get(key, ()) if x.takes(*arguments.tensors)]
        broken = versions[0].guards.broken() if versions else []
        self._changing.update({guard.place: guard for guard in broken if guard.is_number})
        if self._recordings < _MOST_VERSIONS + self._calls // _CALLS_TO_REPAY:
            return None
        if broken:
            problem = f"depends on {broken[0].name}, which keeps changing"
            return Refusal(
                describe(*broken[0].origin), problem, "Keep it in a tensor, and change that in place"
            )
        return Refusal(
            "it",
            "keeps being called with new tensors, shapes or flags",
            "Pad the tensors to a few fixed shapes",
        )

    def _record(self, key: Any, arguments: Arguments, call: tuple[Any, Any], as_arrays: bool) -> Any:
        # A GPU gets through large tensors so quickly that launching its kernels still takes most of the time.
        limited = not self._strict and all(x.is_cpu for x in arguments.tensors)
        trial = Trial(self.function, call, self._numbers, limited)
        trial.gives_way = self.gives_way
        trial.run()
        self._recordings += 1
        if refusal := trial.watcher.refusal:
            for place in self._changing:  # Another value of a number would only be refused again.
                trial.watcher.guards.pop(place, None)
        if self.gives_way and trial.calls_steps:
            self._given_up = _GAVE_WAY
            return trial.result
        if trial.recording.too_large and not refusal:
            trial.undo()  # Torch may round differently under watch, and a resumed run must not.
            self._keep(key, Version(trial, _TOO_LARGE))
            return _PLAIN
        self._unsettled = self._unsettled + 1 if refusal and trial.may_settle else 0
        if refusal and 0 < self._unsettled <= _FIRST_CALLS:
            self._latest = refusal
        elif refusal:
            self._keep(key, Version(trial, refusal))
        elif not all(x.is_cpu for x in (*trial.inputs, *trial.recording.outside())):
            self._keep(key, off_cpu(trial, call, self.cuda_graphs or _RUN.get()[1]))
        else:
            version = self._keep(key, on_cpu(trial, call, self._numbers, self._changing))
            if version.refusal:
                return _PLAIN
            if type(version) is Native and not as_arrays:
                version.recorded = None  # It would keep the caller's own tensors alive.
            version.holds()  # which gives it the numbers
            return version.run(arguments, as_arrays)
        return to_arrays(trial.result) if as_arrays else trial.result

    def _keep(self, key: Any, version: Version) -> Version:
        self._versions.setdefault(key, []).insert(0, version)
        for entries in self._entries:
            entries.clear()
        self._oldest_first.append((key, version))
        if len(self._oldest_first) > _MOST_VERSIONS:
            key, oldest = self._oldest_first.pop(0)
            self._versions[key].remove(oldest)
            if not self._versions[key]:
                del self._versions[key]
        if version.refusal:
            self._plain(version.refusal)
        return version


class Attempt(Step):
    """For a function that nobody has marked. If it calls steps that somebody has, those are compiled in its place."""

    gives_way = True


class Quiet(Step):
    """For a part of a network that other steps run too. They give the warning if it cannot be compiled."""

    warns = False


class _Around(Quiet):
    _strict = False


class _Steps(dict[Step, Step]):
    """An instance's steps. A copy of the instance starts without any."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()


def _unlock_steps() -> None:
    """A forked child lacks the threads that held the locks."""
    for step in _STEPS:
        step._lock = threading.RLock()


_STEPS: weakref.WeakSet[Step] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_steps)

_GAVE_WAY = Refusal("it", "calls functions that are compiled separately", "")
_TOO_LARGE = Refusal("it", "works on tensors so large that compiling would save little time", "")


def _key(arguments: Arguments, as_arrays: bool) -> tuple[Any, ...]:
    return *arguments.key, as_arrays, *map(call, _TORCH_STATE)


def _unfit(arguments: Arguments, graphs: bool) -> Refusal | None:
    for value in (*arguments.arrays, *arguments.objects):
        if isinstance(value, np.ndarray) and value.dtype.hasobject:
            return Refusal("it", "is given data that is not numeric, such as a Text observation", "")
        if isinstance(value, np.ndarray):
            return Refusal("it", "is given a NumPy array", "Pass a tensor")
    if any(x.requires_grad or not is_ordinary(x) for x in arguments.tensors):
        return Refusal(
            "it", "is given a tensor that needs a gradient, or is sparse or complex", "Pass it detached"
        )
    return None if all(x.is_cpu or (x.is_cuda and graphs) for x in arguments.tensors) else NO_GRAPHS


def _torch_is_watching() -> bool:
    return torch.compiler.is_compiling() or forward_ad._current_level >= 0 or any(map(call, _WATCHERS))


def _to_tensors(args: tuple[Any, ...]) -> Any:
    return to_torch(tree.map(lambda x: np.array(x, order="C") if isinstance(x, np.ndarray) else x, args))
