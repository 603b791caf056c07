"""The ways in which a function can run. Each holds for as long as its guards do."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from briskrl.compiler.arguments import Arguments, Copies, maker, members_of, parts_of
from briskrl.compiler.graphs import Graphed
from briskrl.compiler.guards import Guards, TensorState, layout_check
from briskrl.compiler.numbers import Number
from briskrl.compiler.program import Program, bind
from briskrl.compiler.recording import Refusal, memory_of
from briskrl.compiler.trial import Trial

Builder = Callable[[Sequence[Any]], Any]


class Version:
    """By itself, plain torch."""

    def __init__(
        self, trial: Trial, refusal: Refusal | None = None, tensors: Sequence[TensorState] = ()
    ) -> None:
        self.refusal = refusal
        self.guards = Guards(trial.guards, tensors)
        self.takes = layout_check(trial.arguments.tensors)
        self._objects = trial.arguments.objects  # alive, since the key has only their identities
        self.shapes = ", ".join(str(list(x.shape)) for x in trial.arguments.tensors) or "no tensors"

    def holds(self) -> bool:
        return self.guards.hold()

    def run(self, arguments: Arguments, as_arrays: bool) -> Any:
        raise NotImplementedError

    def how(self) -> str:
        return f"plain torch, because {self.refusal}"


class Graph(Version):
    """A CUDA graph."""

    def __init__(self, trial: Trial, call: tuple[Any, Any]) -> None:
        super().__init__(trial, tensors=trial.watcher.tensors)
        function = trial.function

        def of_tensors(*tensors: Tensor) -> Any:
            remaining = iter(tensors)
            args, kwargs = Copies(call, lambda x: next(remaining) if type(x) is Tensor else x).data
            return function(*args, **kwargs)

        self._graphed = Graphed(of_tensors, [x for x in trial.watcher.generators if x.device.type == "cuda"])

    def run(self, arguments: Arguments, as_arrays: bool) -> Any:
        result = self._graphed(*arguments.tensors, *map(torch.tensor, arguments.arrays))
        return to_arrays(result) if as_arrays else result

    def how(self) -> str:
        return "a CUDA graph."


class Native(Version):
    """Machine code, which calls torch for the operators that have no lowering. Making it undoes the trial."""

    def __init__(self, trial: Trial) -> None:
        recording, states = trial.recording, trial.watcher.tensors
        used = set(map(memory_of, recording.outside()))
        # A gradient that is read must stay the same tensor. One that is only replaced may be any.
        kept = [x for x in states if x.grad is not None and memory_of(x.grad) in used]
        # An optimiser steps a frozen weight too, if that has a gradient.
        touched = [x for x in states if trial.watcher.uses_grad and x.tensor.is_leaf and _may_have_grad(x)]
        after = [(x.tensor, x.tensor.grad) for x in touched if x.tensor.grad is not x.grad]
        trial.undo()
        grads = [TensorState.of(x.grad, "grad") for x in kept if x.grad is not None]
        super().__init__(trial, tensors=[*states, *grads])
        self._grads = [
            (x.tensor, x.grad if x.grad is None or any(x is y for y in kept) else True) for x in touched
        ]
        outputs = [*recording.returned, *(grad for _, grad in after if grad is not None)]
        fixed = [*trial.fixed, *(x.tensor for x in grads)]
        self._program = Program(recording.operations, trial.inputs, outputs, fixed)
        places = dict(zip(map(id, outputs), self._program.results, strict=True))
        self._builders = [_builder(trial.result, places, as_arrays) for as_arrays in (False, True)]
        self._new_grads = [(tensor, _builder(grad, places, False)) for tensor, grad in after]
        self._numbers = trial.numbers if trial.numbers.sources else None
        written = {memory_of(x) for operation in recording.operations for x in operation.changed}
        self._written = [x for x in fixed if memory_of(x) in written]
        self._written_inputs = [i for i, x in enumerate(trial.inputs) if memory_of(x) in written]
        self._places: Any = None

    def holds(self) -> bool:
        if not self.guards.hold() or (self._numbers and not self._numbers.update()):
            return False
        return not self._grads or all(
            tensor.grad is not None if grad is True else tensor.grad is grad for tensor, grad in self._grads
        )

    def run(self, arguments: Arguments, as_arrays: bool) -> Any:
        tensors = arguments.tensors
        if arguments.arrays:
            tensors, places, addresses = self._places or self._make_places(arguments.arrays)
            for place, array in zip(places, arguments.arrays, strict=False):
                place[...] = array
        else:
            addresses = list(map(Tensor.data_ptr, tensors))
        inputs = tensors + arguments.generators  # type: ignore[operator]
        if self._written or self._written_inputs:
            # Autograd then refuses a backward pass that needs their old values, as it does after torch's writes.
            torch._C._increment_version(self._written + [tensors[i] for i in self._written_inputs])
        self._program.run(addresses, inputs)
        for tensor, build in self._new_grads:
            tensor.grad = build(inputs)
        return self._builders[as_arrays](inputs)

    def _make_places(self, arrays: list[np.ndarray]) -> Any:
        """Copying an array into a tensor that exists is quicker than making a tensor of it."""
        places = [np.array(array, order="C") for array in arrays]
        tensors = list(map(torch.from_numpy, places))
        self._places = tensors, places, list(map(Tensor.data_ptr, tensors))
        return self._places

    def how(self) -> str:
        native, in_torch = self._program.native, self._program.in_torch
        calls = ", ".join(f"{name} ({count})" for name, count in in_torch.most_common())
        return f"native code for {native.total()} operations" + (
            f", and torch for {calls}." if calls else "."
        )


def _may_have_grad(state: TensorState) -> bool:
    tensor = state.tensor
    has_one = state.grad is not None or tensor.grad is not None
    return has_one or tensor.requires_grad or type(tensor) is torch.nn.Parameter


def _builder(result: Any, places: dict[int, Any], as_arrays: bool) -> Builder:
    """A function from a call's inputs to a fresh copy of its result."""
    if members_of(result) is not None:
        make, builders = maker(result), [_builder(part, places, as_arrays) for part in parts_of(result)]
        return lambda inputs: make([build(inputs) for build in builders])
    if type(result) is Number:
        return lambda _: result.compute()
    if not isinstance(result, Tensor):
        return lambda _: result
    place = places[id(result)]
    if not isinstance(place, Tensor) or place.dtype is torch.bfloat16:
        return lambda inputs: (to_arrays if as_arrays else _same)(bind(place, inputs).clone())
    array = place.numpy()
    return (lambda _: array.copy()) if as_arrays else (lambda _: torch.from_numpy(array.copy("K")))


def _same(result: Any) -> Any:
    return result


def to_arrays(result: Any) -> Any:
    return Copies(result, lambda x: x.numpy(force=True) if isinstance(x, Tensor) else x).data
