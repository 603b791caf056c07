"""The loops that most operators are made of: one for each element, a reduction, and one that follows indices."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from briskrl.compiler.llvm import TYPES, Code, Vector, needs
from briskrl.compiler.plan import Call, Plan

Formula: TypeAlias = Callable[..., Any]

_SHARED_ELEMENTS = 2**13  # From this size on, threads share a loop.
_LONGEST_SUM = 2**13  # A plain running sum of more terms loses digits, which torch's does not.


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # of each operand, in bytes


class Operand(NamedTuple):
    """What a kernel knows of a tensor when it is written."""

    dtype: torch.dtype
    step: int | None  # elements from one lane to the next, if that is 0 or 1
    used_as: torch.dtype


class Reduction(NamedTuple):
    start: float
    combine: Formula  # (total, term) -> total, or for a position (best, term) -> whether the term is better
    term: Formula = lambda x: x
    finds_position: bool = False


class Lanes:
    """Loads and stores `width` elements at once, or only the first `count` of them."""

    def __init__(self, code: Code, width: int, count: str | None = None) -> None:
        self.code, self.width, self.mask = code, width, None
        if count is not None:
            limit = code.splat(code.emit(f"trunc i64 {count} to i32"), torch.int32, width)
            self.mask = code.integers(range(width)) < limit

    def load(self, operand: Operand, address: str, stride: str = "") -> Vector:
        code, dtype = self.code, torch.uint8 if operand.dtype == torch.bool else operand.dtype
        zero, size = code.constant(0, dtype, self.width), str(dtype.itemsize)
        if operand.step == 0 or self.width == 1:
            value = code.splat(
                code.emit(f"load {TYPES[dtype]}, ptr {code.pointer(address)}"), dtype, self.width
            )
        elif operand.step == 1 and not self.mask:
            value = zero.derive(f"load {zero.type}, ptr {code.pointer(address)}, align {size}")
        else:
            place, suffix, mask = self._places(operand, address, stride)
            name = f"llvm.masked.{'load' if operand.step else 'gather'}.{zero.suffix}.{suffix}"
            arguments = place, ("i32", size), mask, (zero.type, zero.name)
            value = Vector(code, code.call(name, zero.type, *arguments), dtype, self.width)
        return value.to(operand.dtype).to(operand.used_as)

    def store(self, value: Vector, operand: Operand, address: str, stride: str = "") -> None:
        value = value.to(operand.dtype).to(torch.uint8 if operand.dtype == torch.bool else operand.dtype)
        code, size = self.code, str(value.dtype.itemsize)
        if self.width == 1 or (operand.step == 1 and not self.mask):
            code.do(f"store {value}, ptr {code.pointer(address)}, align {size}")
        else:
            place, suffix, mask = self._places(operand, address, stride)
            name = f"llvm.masked.{'store' if operand.step == 1 else 'scatter'}.{value.suffix}.{suffix}"
            code.call(name, "void", (value.type, value.name), place, ("i32", size), mask)

    def _places(self, operand: Operand, address: str, stride: str) -> tuple[Any, str, Any]:
        code, width = self.code, self.width
        mask = self.mask or code.constant(1, torch.bool, width)
        if operand.step == 1:
            return ("ptr", code.pointer(address)), "p0", (mask.type, mask.name)
        offsets = code.integers(range(width), torch.int64) * code.splat(stride, torch.int64, width)
        places = code.emit(f"getelementptr i8, ptr {code.pointer(address)}, {offsets}")
        return (f"<{width} x ptr>", places), f"v{width}p0", (mask.type, mask.name)


def elementwise(
    plan: Plan,
    formula: Formula,
    outputs: Sequence[Tensor],
    inputs: Sequence[Any],
    dtypes: Sequence[torch.dtype],
) -> None:
    """`outputs = formula(*inputs)`, where inputs broadcast, may be numbers, and are read as `dtypes`."""
    inputs = [
        x if isinstance(x, Tensor) else plan.constant(x, t) for x, t in zip(inputs, dtypes, strict=True)
    ]
    tensors = [*outputs, *(x.expand(outputs[0].shape) for x in inputs)]
    if not tensors[0].numel():
        return
    axes = _axes(tensors, range(tensors[0].ndim))
    inner = min(reversed(axes), key=lambda axis: _cost(plan, axis, tensors))
    width = _width(plan, inner, tensors)
    axes.remove(inner)
    axes = [*(axes or [Axis(1, inner.strides)]), inner]
    operands = _operands(tensors, inner, [*(x.dtype for x in outputs), *dtypes], width)
    ragged = inner.size % width > 0
    recipe = _write_elementwise, formula, operands, len(outputs), len(axes), width, ragged
    plan.add(
        [[Call(recipe, words)] for words in _shares(plan, tensors, axes, len(axes), width)], outputs, inputs
    )


def copy(plan: Plan, output: Tensor, source: Any) -> None:
    elementwise(plan, _same, [output], [source], [output.dtype])


def _same(x: Vector) -> Vector:
    return x


def _write_elementwise(
    code: Code,
    formula: Formula,
    operands: Sequence[Operand],
    outputs: int,
    rank: int,
    width: int,
    ragged: bool,
) -> None:
    addresses, (*outer, (size, strides)) = _read_arguments(code, len(operands), rank)
    with _nest(code, addresses, outer) as row:
        # Loaded here, since LLVM cannot know that the loop's stores leave them alone.
        fixed = {i: Lanes(code, width).load(x, row[i]) for i, x in enumerate(operands) if x.step == 0}
        for lanes, index in _vectors(code, size, width, ragged):
            places = [_place(code, *each, index) for each in zip(operands, row, strides, strict=True)]
            results = formula(*[fixed.get(i) or lanes.load(*places[i]) for i in range(outputs, len(places))])
            for result, place in zip(results if outputs > 1 else [results], places, strict=False):
                lanes.store(result, *place)


def reduce(plan: Plan, reduction: Reduction, output: Tensor, source: Tensor, dims: Sequence[int]) -> None:
    """`output` is `source` reduced over `dims`, whether or not it keeps those as axes of size 1."""
    needs(source.numel() and not (reduction.finds_position and len(dims) > 1))
    kept_dims = [dim for dim in range(source.ndim) if dim not in dims]
    spread = output.view([size if dim in kept_dims else 1 for dim, size in enumerate(source.shape)])
    tensors = [spread.expand(source.shape), source]
    kept, reduced = _axes(tensors, kept_dims), _axes(tensors, dims)
    inner = min(reversed(kept), key=lambda axis: _cost(plan, axis, tensors[1:], 1))
    along = min(reduced, key=lambda axis: axis.strides[1])
    lanes = plan.processor.lanes
    # Lanes hold either terms of one result, or one term of several results.
    across = along.strides[1] in (0, source.itemsize) and along.size >= lanes and not reduction.finds_position
    if across:
        inner, axes = along, [*kept, *(axis for axis in reduced if axis is not along), along]
    else:
        axes = [*(axis for axis in kept if axis is not inner), inner, *reduced]
    width = _width(plan, inner, tensors[1:], 1)
    if width > 1 and inner.size % (4 * width) == 0:
        width *= 4  # Several running totals, so that no addition waits for the one before.
    needs(math.prod(axis.size for axis in reduced) <= _LONGEST_SUM * (width if across else 1))
    dtype = source.dtype if reduction.finds_position else output.dtype
    operands = _operands(tensors, inner, [output.dtype, dtype], width)
    layout = len(kept), len(reduced), width, inner.size % width > 0
    recipe = _write_reduction_across if across else _write_reduction, reduction, operands, *layout
    shares = _shares(plan, tensors, axes, len(kept), width)
    plan.add([[Call(recipe, words)] for words in shares], [output], [source])


def _write_reduction(
    code: Code, reduction: Reduction, operands: Any, kept: int, reduced: int, width: int, ragged: bool
) -> None:
    addresses, axes = _read_arguments(code, 2, kept + reduced)
    size, strides = axes[kept - 1]
    with _nest(code, addresses, axes[: kept - 1]) as row:
        for lanes, index in _vectors(code, size, width, ragged):
            result, first = [_place(code, *each, index) for each in zip(operands, row, strides, strict=True)]
            total = code.variable(_start(code, reduction, operands[1].used_as, width))
            position, count = (code.variable(code.constant(0, torch.int64, width)) for _ in range(2))
            with _nest(code, [result[1], first[1]], axes[kept:]) as (_, address):
                term = reduction.term(lanes.load(operands[1], address, strides[1]))
                combined = reduction.combine(total.get(), term)
                if reduction.finds_position:
                    position.set(combined.select(count.get(), position.get()))
                    count.set(count.get() + 1)
                    combined = combined.select(term, total.get())
                total.set(combined)
            lanes.store((position if reduction.finds_position else total).get(), *result)


def _write_reduction_across(
    code: Code, reduction: Reduction, operands: Any, kept: int, reduced: int, width: int, ragged: bool
) -> None:
    addresses, (*axes, (size, strides)) = _read_arguments(code, 2, kept + reduced)
    start = _start(code, reduction, operands[1].used_as, width)
    with _nest(code, addresses, axes[:kept]) as first:
        totals = code.variable(start)
        with _nest(code, first, axes[kept:]) as (_, row):
            for lanes, index in _vectors(code, size, width, ragged):
                term = reduction.term(lanes.load(*_place(code, operands[1], row, strides[1], index)))
                term = lanes.mask.select(term, start) if lanes.mask else term
                totals.set(reduction.combine(totals.get(), term))
        total = totals.get()
        while half := total.lanes // 2:
            total = reduction.combine(total.shuffle(range(half)), total.shuffle(range(half, 2 * half)))
        Lanes(code, 1).store(total, operands[0], first[0])


def _start(code: Code, reduction: Reduction, dtype: torch.dtype, width: int) -> Vector:
    start = reduction.start
    if math.isinf(start) and not dtype.is_floating_point:
        limits = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        start = limits[start > 0]
    return code.constant(start, dtype, width)


def indexed(
    plan: Plan, how: str, table: Tensor, dim: int, index: Tensor, values: Tensor, wraps: bool = False
) -> None:
    """Reads ("get"), writes ("set") or adds to ("add") the elements of `table` that `index` picks on axis `dim`.

    `index` has the shape of `values`, as in `torch.gather`. With `wraps`, a negative index counts from the end.
    """
    needs(table.ndim and table.numel() and table.dtype == values.dtype)
    needs(index.dtype in (torch.int64, torch.int32))
    needs(0 < values.numel() <= 2**18)  # Torch moves whole rows, which pays for images.
    strides = [0 if axis == dim else stride for axis, stride in enumerate(table.stride())]
    tensors = [table.narrow(dim, 0, 1).as_strided(values.shape, strides), index, values]
    axes = _axes(tensors, range(values.ndim), in_order=True)
    operands = tuple(Operand(x.dtype, 1, torch.int64 if x is index else x.dtype) for x in tensors)
    words = [*_words(tensors, axes), table.shape[dim], table.stride(dim) * table.itemsize, plan.failure()]
    call = Call((_write_indexed, how, operands, len(axes), wraps), words)
    plan.add([[call]], [values if how == "get" else table], [table, index, values], always=True)


def _write_indexed(code: Code, how: str, operands: Any, rank: int, wraps: bool) -> None:
    addresses, axes = _read_arguments(code, 3, rank)
    limit, stride, status = code.words(3)
    one = Lanes(code, 1)
    with _nest(code, addresses, axes) as (row, index_at, value_at):
        picked = one.load(operands[1], index_at)
        if wraps:
            picked = (picked < 0).select(picked + code.splat(limit, torch.int64, 1), picked)
        index = code.emit(f"extractelement {picked}, i32 0")
        code.fail_if(f"icmp uge i64 {index}, {limit}", status)
        entry, value = (operands[0], code.offset(row, index, stride)), (operands[2], value_at)
        source, target = (entry, value) if how == "get" else (value, entry)
        one.store(one.load(*source) + one.load(*target) if how == "add" else one.load(*source), *target)


def _axes(tensors: Sequence[Tensor], dims: Sequence[int], in_order: bool = False) -> list[Axis]:
    """At least one, outermost first. Axes that follow each other in the memory of every tensor become one."""
    shape, strides = tensors[0].shape, [[step * x.itemsize for step in x.stride()] for x in tensors]
    axes = [Axis(shape[dim], tuple(each[dim] for each in strides)) for dim in dims if shape[dim] != 1]
    merged: list[Axis] = []
    for axis in axes if in_order else sorted(axes, key=lambda axis: axis.strides, reverse=True):
        if merged and merged[-1].strides == tuple(axis.size * stride for stride in axis.strides):
            axis = Axis(merged.pop().size * axis.size, axis.strides)
        merged.append(axis)
    return merged or [Axis(1, (0,) * len(tensors))]


def _gathered(axis: Axis, tensors: Sequence[Tensor], first: int) -> int:
    return sum(stride not in (0, x.itemsize) for stride, x in zip(axis.strides[first:], tensors, strict=True))


def _width(plan: Plan, axis: Axis, tensors: Sequence[Tensor], first: int = 0) -> int:
    """Short or scattered rows go one element at a time, which also keeps their kernels quick to compile."""
    return 1 if axis.size < 4 or _gathered(axis, tensors, first) > 1 else plan.processor.lanes


def _cost(plan: Plan, axis: Axis, tensors: Sequence[Tensor], first: int = 0) -> float:
    """Roughly the time for each element, with lanes along `axis`."""
    width = _width(plan, axis, tensors, first)
    vectors = math.ceil(axis.size / width) * (4 + width * _gathered(axis, tensors, first))
    return (vectors + 4) / axis.size


def _operands(tensors: Sequence[Tensor], inner: Axis, dtypes: Sequence[torch.dtype], width: int) -> Any:
    needs(all(dtype in TYPES for dtype in (*dtypes, *(x.dtype for x in tensors))))
    return tuple(
        Operand(x.dtype, {0: 0, x.itemsize: 1}.get(stride) if width > 1 else None, dtype)
        for x, stride, dtype in zip(tensors, inner.strides, dtypes, strict=True)
    )


def _words(tensors: Sequence[Tensor], axes: Sequence[Axis]) -> list[Any]:
    return [*tensors, *(word for axis in axes for word in (axis.size, *axis.strides))]


def _shares(
    plan: Plan, tensors: Sequence[Tensor], axes: list[Axis], free: int, width: int
) -> list[list[Any]]:
    """The arguments for each thread. They split one of the first `free` axes, which index outputs."""
    split = next((i for i in range(free) if axes[i].size > 1), None)
    if split is None or tensors[0].numel() < _SHARED_ELEMENTS:
        return [_words(tensors, axes)]
    size, strides = axes[split]
    shares = []
    for start, stop in plan.split(size, width if split == free - 1 and size >= width else 1):
        starts = [(x, start * stride) for x, stride in zip(tensors, strides, strict=True)]
        shares.append(_words(starts, [*axes[:split], Axis(stop - start, strides), *axes[split + 1 :]]))  # type: ignore[arg-type]
    return shares


def _read_arguments(code: Code, operands: int, rank: int) -> tuple[list[str], list[tuple[str, list[str]]]]:
    """The counterpart of `_words`."""
    return code.words(operands), [(code.words(1)[0], code.words(operands)) for _ in range(rank)]


@contextmanager
def _nest(code: Code, addresses: list[str], axes: Sequence[tuple[str, list[str]]]) -> Iterator[list[str]]:
    with ExitStack() as loops:
        for size, strides in axes:
            index = loops.enter_context(code.loop(size))
            addresses = [
                code.offset(at, index, stride) for at, stride in zip(addresses, strides, strict=True)
            ]
        yield addresses


def _vectors(code: Code, size: str, width: int, ragged: bool) -> Iterator[tuple[Lanes, str]]:
    """The caller's body is written into a loop over whole vectors and, if `ragged`, again for the rest."""
    whole = code.emit(f"and i64 {size}, {-width}")
    with code.loop(whole, width) as index:
        yield Lanes(code, width), index
    if ragged:
        with code.when(f"icmp slt i64 {whole}, {size}"):
            yield Lanes(code, width, code.emit(f"sub i64 {size}, {whole}")), whole


def _place(code: Code, operand: Operand, row: str, stride: str, index: str) -> tuple[Operand, str, str]:
    known = stride if operand.step is None else operand.step * operand.dtype.itemsize
    return operand, code.offset(row, index, known), stride
