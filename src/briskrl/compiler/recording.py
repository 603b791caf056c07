"""Logs the operators that torch runs, those of autograd's backward pass included, and can undo their effects."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


class Refusal(NamedTuple):
    """Why a function runs as plain torch. One without a remedy is no fault, and gets no warning."""

    line: str
    problem: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.line} {self.problem}." + f" {self.remedy}." * bool(self.remedy)


def memory_of(tensor: Tensor) -> int:
    """An identity of the block of memory that the tensor is a view of."""
    return tensor.untyped_storage()._cdata


def map_tensors(function: Callable[[Tensor], Any], data: Any) -> Any:
    """For an operator's arguments or results."""
    if isinstance(data, Tensor):
        return function(data)
    if isinstance(data, list | tuple):
        return (list if isinstance(data, list) else tuple)([map_tensors(function, x) for x in data])
    return {key: map_tensors(function, x) for key, x in data.items()} if isinstance(data, dict) else data


def tensors_in(data: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, data)
    return found


@dataclass
class Operation:
    """One call of an operator. Its tensors have the shapes and strides that they had then."""

    operator: Any
    args: Any
    kwargs: dict[str, Any]
    result: Any
    changed: list[Tensor] = field(default_factory=list)  # the arguments that it wrote into

    @property
    def reads(self) -> list[Tensor]:
        return tensors_in((self.args, self.kwargs))

    @property
    def writes(self) -> list[Tensor]:
        return self.changed + tensors_in(self.result)

    def __str__(self) -> str:
        return str(self.operator) if self.is_torch else "a draw or a check in Python"

    @property
    def is_torch(self) -> bool:
        return isinstance(self.operator, torch._ops.OpOverload)


class Log(TorchDispatchMode):
    """Lists the operations inside `with` that compute something. A view only names memory, and is left out."""

    def __init__(self) -> None:
        super().__init__()
        self.operations: list[Operation] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Else torch imports its compiler, which takes seconds.

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        self.note(operator, args, kwargs or {}, result)
        return result

    def note(self, operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        if operator.is_view or torch.Tag.inplace_view in operator.tags:
            return
        changed, read = changed_by(operator, args, kwargs), set(map(memory_of, tensors_in((args, kwargs))))
        fresh = map_tensors(lambda x: None if memory_of(x) in read else x, result)
        if changed or tensors_in(fresh) or not tensors_in(result):
            frozen = map_tensors(Tensor.detach, (args, kwargs, fresh, changed))
            self.operations.append(Operation(operator, *frozen))


def changed_by(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    places = _written_arguments(operator)
    return tensors_in([args[i] if i < len(args) else kwargs.get(name) for i, name in places])


@cache
def _written_arguments(operator: Any) -> list[tuple[int, str]]:
    # BatchNorm's operators change its statistics without declaring it.
    return [
        (i, argument.name)
        for i, argument in enumerate(operator._schema.arguments)
        if (argument.alias_info and argument.alias_info.is_write)
        or (argument.name in ("running_mean", "running_var") and "backward" not in operator._opname)
    ]


class Recording(Log):
    """A `Log` of a user's function, which also finds what cannot be repeated, and tells that to `watcher`."""

    def __init__(self, watcher: Any, most_bytes: float, must_undo: bool) -> None:
        super().__init__()
        self.watcher, self.most_bytes, self.must_undo = watcher, most_bytes, must_undo
        self.created: set[int] = set()  # the memory that the function allocated
        self.literals: list[Tensor] = []  # copies of tensors that it made from Python's numbers
        self.reads_values: str | None = None  # the first line at which Python looked into a tensor
        self.literal_line = ""
        self.returned: list[Tensor] = []
        self.nbytes, self._unseen = 0, False
        self._before: dict[int, tuple[Tensor, Tensor]] = {}
        self._generators: dict[Any, Any] = {}

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._unseen or operator.namespace == "profiler":
            return operator(*args, **kwargs)
        with self.watcher.paused(), torch._C.DisableTorchFunction():
            if torch.is_inference_mode_enabled() and operator.has_kernel_for_dispatch_key(_COMPOSITE):
                with self:  # In this mode autograd, which takes composite operators apart, is skipped.
                    return operator._op_dk(_COMPOSITE, *args, **kwargs)
            if self._check(operator, args, kwargs) or self.must_undo:
                self._save(operator, args, kwargs)
            result = operator(*args, **kwargs)
            if not self.watcher.refusal and self._check_kinds(result):
                self._add(operator, args, kwargs, result)
            return result

    @contextmanager
    def unseen(self) -> Iterator[None]:
        self._unseen = True
        try:
            yield
        finally:
            self._unseen = False

    def call_python(self, function: Callable[..., Any], args: tuple[Any, ...], result: Tensor | None) -> None:
        """Has the program call `function(inputs, *args)` here, which gives the values of `result` as an array."""
        self.operations.append(Operation(function, args, {}, result))
        self.created.update(map(memory_of, tensors_in(result)))

    @property
    def too_large(self) -> bool:
        return self.nbytes > self.most_bytes

    def undo(self) -> None:
        for whole, before in reversed(self._before.values()):
            whole.copy_(before)
        for generator, state in reversed(self._generators.items()):
            generator.set_state(state)

    def outside(self) -> Iterator[Tensor]:
        """The tensors that the operations use, but did not make."""
        for tensors in (self.returned, *(operation.reads for operation in self.operations)):
            yield from (x for x in tensors if memory_of(x) not in self.created)

    def _check(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        masks = operator._opname in ("index", "index_put", "index_put_", "_index_put_impl_") and any(
            index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1]
        )
        self.watcher.check_not_tried()
        if operator.namespace != "aten":
            self.watcher.refuse(
                f"calls {operator}, a custom operator whose effects cannot be compiled",
                "Call it outside the compiled function",
            )
        elif torch.Tag.data_dependent_output in operator.tags:
            self.reads_values = self.reads_values or self.watcher.line()
        elif torch.Tag.dynamic_output_shape in operator.tags and (masks or operator._opname != "index"):
            self.watcher.refuse(
                "makes a tensor whose shape depends on values",
                "Use torch.where, or multiply by the mask instead of indexing with it",
            )
        elif operator._opname in ("set_", "resize_", "resize_as_") and memory_of(args[0]) not in self.created:
            self.watcher.refuse("resizes a tensor or replaces its storage", "Write into it with copy_")
        elif _views_other_memory(operator, args) and memory_of(args[0]) not in self.created:
            self.watcher.refuse(
                "takes a view at an absolute offset, or past a tensor's end", "Slice the whole tensor"
            )
        return not self.watcher.refusal and self._check_kinds((args, kwargs))

    def _check_kinds(self, data: Any) -> bool:
        if not all(map(is_ordinary, tensors_in(data))):
            self.watcher.refuse("uses a sparse, complex or subclassed tensor", "Use ordinary tensors")
        return not self.watcher.refusal

    def _save(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> None:
        for tensor in changed_by(operator, args, kwargs):
            if (memory := memory_of(tensor)) not in self.created and memory not in self._before:
                whole = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
                self._before[memory] = whole, whole.clone()
        if torch.Tag.nondeterministic_seeded in operator.tags:
            given = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Generator)]
            for generator in given or [torch.default_generator]:
                self._generators.setdefault(generator, generator.get_state())

    def _add(self, operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        if operator is aten.lift_fresh.default:
            return self._add_literal(result, made_by_torch=result.untyped_storage().resizable())
        count = len(self.operations)
        if torch.Tag.data_dependent_output not in operator.tags:
            self.note(operator, args, kwargs, result)
        for operation in self.operations[count:]:
            for tensor in tensors_in(operation.result):
                self.created.add(memory_of(tensor))
                self.nbytes += tensor.nbytes
        if self.too_large:
            self.operations.clear()

    def _add_literal(self, tensor: Tensor, made_by_torch: bool) -> None:
        if memory_of(tensor) in self.created:
            return
        if not made_by_torch:
            self.watcher.refuse(
                "turns a NumPy array into a tensor",
                "Convert it once and keep it with register_buffer, or pass it in",
            )
        self.literal_line = self.watcher.line()
        self.literals.append(literal := tensor.clone())
        self.created.add(memory_of(tensor))
        self.operations.append(Operation(aten.clone.default, (literal,), {}, tensor.detach()))


def _views_other_memory(operator: Any, args: Any) -> bool:
    if operator._opname not in ("as_strided", "as_strided_"):
        return False
    return len(args) > 3 or last_offset(*args[1:3]) > last_offset(args[0].shape, args[0].stride())


def last_offset(shape: Sequence[int], strides: Sequence[int]) -> int:
    return sum((size - 1) * stride for size, stride in zip(shape, strides, strict=False))


def is_ordinary(tensor: Tensor) -> bool:
    plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return plain and not (tensor.is_complex() or tensor.is_nested or tensor.is_quantized or tensor.is_neg())
