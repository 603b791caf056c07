"""One call of a function under watch: it really runs, and is then either undone and compiled, or left as it is."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _disable_current_modes

from briskrl.compiler.calling import Arguments, Copies, is_number, members_of, parts_of
from briskrl.compiler.guards import MISSING, VALUES, Guard, TensorState
from briskrl.compiler.numbers import Number, Numbers, Substitutions
from briskrl.compiler.recording import Recording, Refusal, memory_of
from briskrl.compiler.watching import Watcher, describe

# A recording keeps every intermediate result. Above this size, Python's share of the time no longer matters.
_MOST_BYTES = 2**26
# Attributes that a first call adds, and on which no result depends. A scheduler has its optimiser set the first.
_HARMLESS = "_opt_called", "_briskrl_steps"
_MOVE_OUT = "Do that outside the compiled function, or keep the value in a tensor and change it in place"
_ON_A_COPY = "Do that to `tensor.detach()` instead"


class _Active(threading.local):
    trial: "Trial | None" = None


active = _Active()


def draw(rng: np.random.Generator, method: str, *args: Any) -> Tensor:
    """`rng.method(*args)` as a tensor. A compiled function that got `rng` as an argument draws anew at each call."""
    if active.trial is not None and type(rng) is np.random.Generator:
        return active.trial.draw(rng, method, args)
    return torch.as_tensor(getattr(rng, method)(*args))


class Trial:
    """`numbers` holds the arguments that are numbers, by their position. With `changing`, it is a second trial."""

    def __init__(
        self,
        function: Callable[..., Any],
        call: tuple[Any, Any],
        numbers: dict[int, Any],
        limited: bool,
        changing: Sequence[Guard] | None = None,
    ) -> None:
        self.function, self._call, self._numbers = function, call, numbers
        self.arguments = Arguments(*call)
        self.watcher = Watcher()
        self.recording = Recording(self.watcher, _MOST_BYTES if limited else math.inf, changing is not None)
        self.numbers = Numbers(changing or [])
        self._substitutions = None if changing is None else Substitutions(self.numbers, self.recording)
        self.inputs = [_alias(x) if x.is_cpu else x for x in self.arguments.tensors]
        self._first_states = [rng.bit_generator.state for rng in self.arguments.generators]
        self._states = list(map(repr, self._first_states))
        self.result: Any = None
        self.is_first, self.gives_way, self.calls_steps = changing is None, False, False
        # Its side effects may be those of a first call alone, such as filling a cache.
        self.may_settle = False

    def run(self) -> None:
        watcher, grad_mode = self.watcher, torch.is_grad_enabled()
        with ExitStack() as stack:
            stack.enter_context(self.numbers)
            stack.callback(self._pass_on_changes, [TensorState.of(x, "") for x in self.inputs])
            tensors, numbers = iter(self.inputs), iter(self._numbers.values())
            copies = Copies(
                self._call,
                lambda x: next(tensors) if type(x) is Tensor else next(numbers) if is_number(x) else x,
            )
            for i in range(len(self.arguments.numbers)):
                watcher.follow(self._numbers, i, "a number that it is given")
            watcher.follow(vars(forward_ad), "_current_level", "forward differentiation")
            given = *self.arguments.objects, *copies.classes, *copies.keys
            watcher.carefully(watcher.reach, given, "an argument")
            # CUDA's backward pass would otherwise run its hooks in another thread, unwatched.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(self.recording)
            if self._substitutions:
                stack.enter_context(self._substitutions)
            try:
                active.trial = self
                self.result = watcher.call(self.function, *copies.data)
            finally:
                active.trial = None
                changed_arguments = copies.pass_on_changes()
                broken = self._broken_guards()
        self._check_generators()
        self._check_effects(broken)
        if changed_arguments or grad_mode != torch.is_grad_enabled():
            watcher.refuse("changes a list or dict that it was given, or torch's gradient mode", _MOVE_OUT)
        if not watcher.refusal:
            self._check_result(self.result)
            self._check_provenance()

    @property
    def guards(self) -> list[Guard]:
        return [guard for guard in self.watcher.guards.values() if type(guard.expected) is not Number]

    @property
    def unexplained_literals(self) -> bool:
        return len(self.recording.literals) > (
            self._substitutions.explained_literals if self._substitutions else 0
        )

    def undo(self) -> None:
        self.recording.undo()
        for state in self.watcher.tensors:
            if state.tensor.is_leaf and state.tensor.grad is not state.grad:
                state.tensor.grad = state.grad
        for rng, first in zip(self.arguments.generators, self._first_states, strict=True):
            rng.bit_generator.state = first

    def draw(self, rng: np.random.Generator, method: str, args: tuple[Any, ...]) -> Tensor:
        with self.watcher.paused(), self.recording.unseen():
            self._check_generators()
            values = torch.as_tensor(getattr(rng, method)(*args))
            self._states = [repr(each.bit_generator.state) for each in self.arguments.generators]
            if rng in self.arguments.generators:
                index = len(self.inputs) + self.arguments.generators.index(rng)
                self.recording.call_python(partial(_draw_again, index, method), args, values)
            else:
                self.watcher.refuse(
                    "draws from a NumPy generator that it was not given", "Pass it as an argument"
                )
        return values

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """Gives the trial up, so that a step that the function calls can be compiled by itself."""
        self.watcher.refuse("calls a function that is compiled separately", "")
        self.calls_steps, active.trial = True, None
        try:
            with self.watcher.paused(), _disable_current_modes():
                yield
        finally:
            active.trial = self

    def _broken_guards(self) -> list[Guard]:
        broken = []
        for guard in self.watcher.guards.values():
            if guard.kind == "size" and guard.read() > guard.expected:
                guard.expected += sum(key in _HARMLESS for key in list(guard.holder)[guard.expected :])
            if not guard.holds():
                broken.append(guard)
                if type(stored := guard.read()) is Number:  # It must not outlive the trial.
                    self.watcher.put(guard, stored.compute())
        return broken

    def _pass_on_changes(self, states: list[TensorState]) -> None:
        """Does to the caller's tensors what the function did to `inputs`, apart from their values."""
        for original, given, state in zip(self.arguments.tensors, self.inputs, states, strict=True):
            if state.holds() and given.grad is state.grad:
                continue
            self.watcher.refuse(
                "is in a function that changes the shape, storage, gradient or requires_grad of an argument",
                _ON_A_COPY,
            )
            if (given.data_ptr(), given.shape, given.stride()) != (state.address, *state.layout[:2]):
                original.data = given.data
            if given.is_leaf:
                original.requires_grad_(given.requires_grad).grad = given.grad
            elif given is not original:
                original.copy_(given)  # which joins it to the graph

    def _check_generators(self) -> None:
        if self._states != [repr(rng.bit_generator.state) for rng in self.arguments.generators]:
            self.watcher.refuse("is in a function that draws NumPy's random numbers", "Draw them with torch")

    def _check_effects(self, broken: list[Guard]) -> None:
        watcher = self.watcher
        # An element may only be asked for once the list's length has been checked.
        lists = {id(guard.holder) for guard in broken if guard.kind == "length"}
        for guard in (*broken, *(x for x in watcher.guards.values() if id(x.holder) in lists)):
            watcher.guards.pop(guard.place, None)
        if broken:
            lasting = [g for g in broken if g.kind != "size" and isinstance(g.expected, VALUES)]
            self.may_settle = not lasting
            guard = (lasting or [g for g in broken if g.expected is not MISSING] or broken)[0]
            added = list(guard.holder)[guard.expected :] if guard.kind == "size" else []
            name = next((key for key in added if key in watcher.stores), guard.name)
            line = describe(*watcher.stores.get(name, guard.origin))
            watcher.refusal = watcher.refusal or Refusal(line, f"changes {name}", _MOVE_OUT)
        for state in watcher.tensors:
            if state.storage._cdata in self.recording.created:
                # It was stored under a computed name before any guard looked there, as pruning does.
                watcher.refuse(f"is in a function that stores a new tensor as {state.name}", _MOVE_OUT)
            if state.grad is not None and memory_of(state.grad) in self.recording.created:
                problem = f"is in a function that replaces the storage of the gradient of {state.name}"
                watcher.refuse(problem, "Write into it with copy_")
            if not state.holds():
                self.may_settle = True
                watcher.refuse(
                    f"is in a function that changes the shape, storage, hooks or requires_grad of {state.name}",
                    _MOVE_OUT,
                )

    def _check_result(self, result: Any) -> None:
        if members_of(result) is not None:
            for part in parts_of(result):
                self._check_result(part)
        elif isinstance(result, Tensor) and _passes_gradients(result):
            self.watcher.refuse("returns a tensor that needs a gradient", "Return it detached")
        elif isinstance(result, Tensor):
            self.recording.returned.append(result)
        elif result is not None and not isinstance(result, VALUES):
            self.watcher.refuse(
                f"returns a {type(result).__name__}",
                "Return only tensors and numbers, which may be in tuples, lists and dicts",
            )

    def _check_provenance(self) -> None:
        states, used = self.watcher.tensors, set(map(memory_of, self.recording.outside()))
        for state in states * self.watcher.uses_grad:
            if not state.tensor.is_leaf and memory_of(state.tensor) in used:
                problem = (
                    f"is in a function that takes gradients through {state.name}, which predates the call"
                )
                self.watcher.refuse(problem, "Detach it, or compute it inside the compiled function")
        known = [*self.inputs, *self.fixed, *(x.grad for x in states if x.grad is not None)]
        if not used <= set(map(memory_of, known)):
            self.watcher.refuse(
                "is in a function that uses a tensor that the compiler cannot find among its arguments and variables",
                "Make it an argument or an attribute",
            )

    @property
    def fixed(self) -> list[Tensor]:
        """The tensors, other than inputs and gradients, that exist outside a call."""
        slots = [slot for slot, _ in self.numbers.slots]
        return [*(state.tensor for state in self.watcher.tensors), *self.recording.literals, *slots]


def _passes_gradients(tensor: Tensor) -> bool:
    # A view of a weight that was made under `no_grad` says that it needs a gradient, but leads to none.
    return tensor.requires_grad and not (tensor._is_view() and tensor.grad_fn is None)


def _alias(tensor: Tensor) -> Tensor:
    """The same memory under a storage of its own, so that views can be traced to one argument."""
    if not tensor.untyped_storage().nbytes():  # Given as `out`, it grows, which borrowed memory cannot.
        return tensor.new_empty_strided(tensor.shape, tensor.stride())
    whole = tensor.detach().as_strided([tensor.untyped_storage().nbytes() // tensor.itemsize], [1], 0)
    alias = tensor.new_empty(0).set_(torch.from_dlpack(whole).untyped_storage())
    return alias.set_(alias.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())


def _draw_again(index: int, method: str, inputs: Sequence[Any], *args: Any) -> np.ndarray:
    return getattr(inputs[index], method)(*args)
