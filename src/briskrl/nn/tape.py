"""The CPU's counterpart of a CUDA graph: the kernels that a function ran, to run again on the same memory.

Python, autograd's bookkeeping, views and allocation are most of a small network's update. They all happen once,
while the tape is recorded. The gradient is still autograd's: its kernels are recorded like any others.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from briskrl.nn.graphs import Graphed, copied
from briskrl.nn.modes import GLOBAL_HOOKS, hooks, is_plain
from briskrl.nn.placement import has_convolution
from briskrl.tree import Tree

_MAX_BYTES = 2**26  # A tape keeps every intermediate result, and above this size Python no longer matters.
_UNREPEATABLE = {
    torch.Tag.data_dependent_output,
    torch.Tag.dynamic_output_shape,
    torch.Tag.nondeterministic_seeded,
}
_FILLS = {"full_like", "new_zeros", "ones_like", "zeros_like"}  # These read only their argument's shape.
_GRADIENT_HOOKS, _SETTINGS = attrgetter("_backward_hooks"), attrgetter("settings")
_BINDINGS = torch._C._VariableFunctions, torch._C._nn, torch._C._linalg  # type: ignore[attr-defined]


class Taped(Graphed):
    """`function`, which updates `owner` as `graphed` asks, replayed from a tape while that is known to be safe.

    A user's module or hook may do anything in Python, so with one of those `function` runs as it is.
    """

    def __init__(self, function: Callable[..., Any], owner: nn.Module) -> None:
        super().__init__(function)
        self.owner = owner
        self.recorded_with: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.function, self.owner)

    def _can_capture(self, tensors: list[Tensor]) -> bool:
        if self.recorded_with is None or self.recorded_with != self._assumptions():
            self._start_again()
        return self.safe and not any(self.hooks) and not any(map(_GRADIENT_HOOKS, self.weights))

    def _assumptions(self) -> list[Any]:
        """What a tape cannot follow a change of: the parts, where their weights lie, and the settings."""
        return [*self.children, *map(Tensor.data_ptr, self.weights), *map(_SETTINGS, self.configured)]

    def _start_again(self) -> None:
        parts = list(self.owner.modules())
        self.children: list[Any] = [part._modules for part in parts]
        self.weights: list[Tensor] = list(self.owner.parameters())
        self.configured: list[Any] = [part for part in parts if hasattr(part, "settings")]
        self.recorded_with = [dict(x) if isinstance(x, dict) else x for x in self._assumptions()]
        self.hooks = [table for part in parts for table in hooks(part)] + GLOBAL_HOOKS
        # Convolutions take so long that a tape would only cost memory.
        self.safe = all(map(is_plain, parts)) and not has_convolution(self.owner) and self.weights[0].is_cpu
        self.graphs.clear()
        self.calls.clear()

    def _warm_up(self, args: Tree, device: torch.device) -> Tree:
        return self.function(*copied(args))  # aligned as a tape's inputs are, which can change the rounding

    def _capture(self, inputs: Tree, device: torch.device) -> tuple[Any, Tree]:
        with Tape() as tape:
            outputs = self.function(*inputs)
        self.safe = tape.usable
        return (tape if tape.usable else None), outputs


class Tape(TorchDispatchMode):
    """Records what runs inside `with`. It is `usable` unless that read values, drew numbers or was very large."""

    def __init__(self) -> None:
        super().__init__()
        self.usable, self._nbytes = True, 0
        self._all: list[Callable[[], Any]] = []
        self.kernels: list[Callable[[], Any]] = []  # Those whose results can change.
        self._constants: set[int] = set()  # The memory of the other results.

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Else torch imports its compiler, which takes seconds.

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        self.usable = self.usable and self._nbytes < _MAX_BYTES and _repeatable(operator, args)
        if self.usable and torch.Tag.inplace_view not in operator.tags:
            self._note(operator, args, kwargs or {}, result)
        return result

    def replay(self) -> None:
        with torch._C._InferenceMode(True):  # torch.inference_mode, without its Python
            for kernel in self.kernels:
                kernel()

    def _note(self, operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        inputs, outputs = _memory((args, kwargs)), _memory(result)
        kernel: Callable[[], Any]
        if operator._schema.is_mutable:
            kernel = partial(operator._op, *args, **kwargs)
            if inputs & self._constants:  # They may be no constants after all.
                self.kernels = self._all
        elif outputs & inputs:
            return  # A view follows its base.
        else:
            kernel = _into(result, operator, args, kwargs)
            self._nbytes += sum(output.nbytes for output in _tensors(result))
            if operator._opname in _FILLS or inputs <= self._constants:
                self._constants |= outputs
        self._all.append(kernel)
        if self.kernels is not self._all and not (outputs and outputs <= self._constants):
            self.kernels.append(kernel)


def _repeatable(operator: Any, args: Any) -> bool:
    if operator is torch.ops.aten.index.Tensor:  # Only a mask makes its shape depend on values.
        return all(index is None or index.dtype == torch.int64 for index in args[1])
    return _UNREPEATABLE.isdisjoint(operator.tags)


def _into(result: Any, operator: Any, args: Any, kwargs: dict[str, Any]) -> Callable[[], Any]:
    """The cheapest call that writes what `operator` gives into `result`."""
    if operator is torch.ops.aten.relu.default:
        return partial(torch.clamp_min, *args, 0, out=result)
    for function, out in _writing_forms(operator) if isinstance(result, Tensor) else ():
        kernel = partial(function, *args, **kwargs, **{out: result})
        with contextlib.suppress(TypeError):  # Not every binding takes its operator's arguments.
            kernel()
            return kernel
    return lambda: torch._foreach_copy_(_tensors(result), _tensors(operator(*args, **kwargs)))


def _writing_forms(operator: Any) -> Iterator[tuple[Any, str]]:
    """Functions like `operator` that take their output, each with that argument's name. The fastest is first."""
    for bindings in _BINDINGS:
        if hasattr(bindings, operator._opname):
            yield getattr(bindings, operator._opname), "out"
    wanted = [(argument.name, argument.type) for argument in operator._schema.arguments]
    for name in operator.overloadpacket.overloads():
        overload = getattr(operator.overloadpacket, name)
        arguments = overload._schema.arguments
        if [(argument.name, argument.type) for argument in arguments[:-1]] == wanted and arguments[-1].is_out:
            yield overload._op, arguments[-1].name


def _tensors(data: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(data) if isinstance(leaf, Tensor)]


def _memory(data: Any) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in _tensors(data) if tensor.numel()}
