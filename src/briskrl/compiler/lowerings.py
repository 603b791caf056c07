"""The table of lowerings: for each of torch's operators, the loops that compute it. Any other calls torch.

A lowering is called as `lowering(plan, out, *arguments)`. The arguments are those of the operator's schema, in
order, and `out` is the tensor to write, whether the operator returns it, works in place or is given it as `out=`.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from briskrl.compiler import formulas, loops
from briskrl.compiler.decompositions import DECOMPOSITIONS
from briskrl.compiler.formulas import ARITHMETIC, PREDICATES
from briskrl.compiler.llvm import TYPES, Vector, needs
from briskrl.compiler.loops import Reduction, copy
from briskrl.compiler.plan import Plan
from briskrl.compiler.products import product
from briskrl.compiler.recording import Log, Operation, last_offset, map_tensors, memory_of, tensors_in

Lowering = Callable[..., None]
# By an operator's name, or by its name and overload where the overloads differ. In-place forms share the entry.
LOWERINGS: dict[str, Lowering] = {}

_SUM = Reduction(0, lambda total, x: total + x)
_SQUARES = _SUM._replace(term=lambda x: x * x)
_EXTREMES = {"max": Reduction(-math.inf, formulas.maximum), "min": Reduction(math.inf, formulas.minimum)}
# The first NaN wins, and else the first of equals.
_POSITIONS = {
    "max": Reduction(-math.inf, lambda best, x: ~(x <= best) & best.equals(best), finds_position=True),
    "min": Reduction(math.inf, lambda best, x: ~(x >= best) & best.equals(best), finds_position=True),
}


# Applied to a product's result while that is still in registers, which spares a pass over memory.
_AFTER_PRODUCTS: dict[str, Callable[..., Any]] = {
    "relu": ARITHMETIC["relu"],
    "tanh_backward": ARITHMETIC["tanh_backward"],
    "threshold_backward": lambda g, x: ARITHMETIC["threshold_backward"](g, x, 0),
}


def lower_all(plan: Plan, operations: Sequence[Operation], outputs: Sequence[Tensor]) -> None:
    readers: dict[int, list[int]] = defaultdict(list)
    for i, tensors in enumerate([*(operation.reads for operation in operations), outputs]):
        for tensor in tensors:
            readers[memory_of(tensor)].append(i)
    joined: set[int] = set()
    for i, operation in enumerate(operations):
        if (
            _is_product(operation)
            and (uses := readers[memory_of(operation.result)])
            and uses[0] < len(operations)
        ):
            reader = operations[uses[0]]
            fits = (reader.changed or len(uses) == 1) and _can_join(
                operation, operations[i + 1 : uses[0]], reader
            )
            if fits and plan.try_to(operation, partial(_lower_joined, reader)):
                joined.update((i, uses[0]))
        if i not in joined:
            plan.lower(operation, lower)


def _is_product(operation: Operation) -> bool:
    is_one = operation.is_torch and _find(operation.operator)[0] in (product, _affine)
    return is_one and not (operation.kwargs or operation.changed)


def _can_join(first: Operation, between: Sequence[Operation], last: Operation) -> bool:
    if not last.is_torch or last.operator._opname.removesuffix("_") not in _AFTER_PRODUCTS:
        return False
    if last.kwargs or any(last.args[2:]) or any(operation.changed for operation in between):
        return False
    not_yet_made = {memory_of(x) for operation in (first, *between) for x in operation.writes}
    layouts = {(x.shape, x.stride(), x.dtype) for x in (first.result, *last.reads, *last.writes)}
    return len(layouts) == 1 and not_yet_made.isdisjoint(map(memory_of, last.reads[1:]))


def _lower_joined(second: Operation, plan: Plan, first: Operation) -> None:
    (*bias, left, right), then = first.args, _AFTER_PRODUCTS[second.operator._opname.removesuffix("_")]
    product(plan, second.writes[0], left, right, bias[0] if bias else None, then, second.reads[1:])


def lower(plan: Plan, operation: Operation) -> None:
    """Adds the stages for `operation`, or raises `NoLowering`."""
    needs(operation.is_torch)
    lowering, schema = _find(operation.operator)
    given, named = operation.args, operation.kwargs
    arguments = [
        given[i] if i < len(given) else named.get(argument.name, argument.default_value)
        for i, argument in enumerate(schema)
        if not argument.is_out
    ]
    outs = [named[argument.name] for argument in schema if argument.is_out]
    out = (
        (outs[0] if len(outs) == 1 else outs) if outs else given[0] if operation.changed else operation.result
    )
    # With `out=`, torch computes in the arguments' dtype, which no lowering looks at.
    mixed = outs and len({x.dtype for x in operation.reads}) > 1
    needs(lowering and not mixed and all(x.dtype in TYPES for x in operation.reads + operation.writes))
    needs(not _depends_on_order(operation))
    lowering(plan, out, *arguments)


def _depends_on_order(operation: Operation) -> bool:
    """Whether it writes an element twice, or one that it reads for another. Loops take elements in any order."""
    operator = operation.operator
    pointwise = torch.Tag.pointwise in operator.tags or operator._opname.startswith("_foreach")
    arguments = [(x, _extent(x)) for x in operation.reads] if operation.changed else []
    for written in operation.changed:
        start, stop, _ = own = _extent(written)
        near = [(x, other) for x, other in arguments if other[0] < stop and start < other[1]]
        # Different columns of one matrix, such as a GRU's gates, lie between each other and share nothing.
        met = [other for x, other in near if other == own or _share_elements(x, written)]
        if _repeats_elements(written) or (len(met) > 1 and not (pointwise and set(met) == {own})):
            return True
    return False


def _share_elements(a: Tensor, b: Tensor) -> bool:
    return np.shares_memory(np.from_dlpack(a), np.from_dlpack(b))


def _extent(x: Tensor) -> tuple[int, int, Any]:
    """The addresses at which it starts and stops, and its layout between them."""
    layout = x.shape, x.stride()
    return x.data_ptr(), x.data_ptr() + (last_offset(*layout) + 1) * x.itemsize * bool(x.numel()), layout


def _repeats_elements(x: Tensor) -> bool:
    last = 0
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride <= last:
            return bool(x.numel())
        last += (size - 1) * stride
    return False


@cache
def _find(operator: Any) -> tuple[Any, list[Any]]:
    """The lowering, or None, and the arguments of the operator's schema."""
    name = operator._opname.removesuffix("_")
    found = LOWERINGS.get(f"{name}.{operator._overloadname}", LOWERINGS.get(name))
    return found, operator._schema.arguments


def _lowers(*names: str) -> Callable[[Lowering], Lowering]:
    def register(lowering: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(names, lowering))
        return lowering

    return register


# Pointwise operators


def _arithmetic(name: str, plan: Plan, out: Tensor, *inputs: Any) -> None:
    # In place, a wider argument makes torch compute in that argument's dtype.
    needs(all(x.dtype == out.dtype or torch.result_type(out, x) == out.dtype for x in tensors_in(inputs)))
    loops.elementwise(plan, ARITHMETIC[name], [out], inputs, [out.dtype] * len(inputs))


def _predicate(name: str, plan: Plan, out: Tensor, *inputs: Any) -> None:
    dtype = torch.bool if name.startswith("logical") else torch.result_type(inputs[0], inputs[-1])
    loops.elementwise(plan, PREDICATES[name], [out], inputs, [dtype] * len(inputs))


LOWERINGS.update({name: partial(_arithmetic, name) for name in ARITHMETIC if hasattr(torch.ops.aten, name)})
LOWERINGS.update({name: partial(_predicate, name) for name in PREDICATES})


def _add(name: str, plan: Plan, out: Tensor, x: Any, y: Any, alpha: float = 1) -> None:
    _arithmetic(*((name, plan, out, x, y) if alpha == 1 else (f"{name} scaled", plan, out, x, y, alpha)))


LOWERINGS.update(add=partial(_add, "add"), sub=partial(_add, "sub"))


@_lowers("rsub")
def _subtract_from(plan: Plan, out: Tensor, x: Tensor, y: Any, alpha: float) -> None:
    _add("sub", plan, out, y, x, alpha)


@_lowers("div")
def _divide(plan: Plan, out: Tensor, x: Tensor, y: Any, rounding: str | None = None) -> None:
    needs(rounding is None)
    _arithmetic("div", plan, out, x, y)


@_lowers("round")
def _round(plan: Plan, out: Tensor, x: Tensor, decimals: int = 0) -> None:
    needs(decimals == 0)
    _arithmetic("round", plan, out, x)


@_lowers("pow")
def _power(plan: Plan, out: Tensor, x: Any, exponent: Any) -> None:
    if not isinstance(exponent, Tensor) and exponent in (-2, -1, -0.5, 0.5, 1, 2, 3):
        return _arithmetic(f"pow {exponent:g}", plan, out, x)
    needs(out.numel() <= 256)  # The C library takes one number at a time.
    _arithmetic("pow", plan, out, x, exponent)


@_lowers("clamp", "hardtanh")
def _clamp(plan: Plan, out: Tensor, x: Tensor, low: Any, high: Any) -> None:
    name = "clamp_max" if low is None else "clamp_min" if high is None else "clamp"
    _arithmetic(name, plan, out, x, *(limit for limit in (low, high) if limit is not None))


def _gelu(name: str, plan: Plan, out: Tensor, *arguments: Any) -> None:
    _arithmetic(f"{name} {arguments[-1]}", plan, out, *arguments[:-1])


LOWERINGS.update({name: partial(_gelu, name) for name in ("gelu", "gelu_backward")})


@_lowers("where")
def _where(plan: Plan, out: Tensor, condition: Tensor, x: Any, y: Any) -> None:
    loops.elementwise(plan, Vector.select, [out], [condition, x, y], [torch.bool, out.dtype, out.dtype])


@_lowers("masked_fill")
def _masked_fill(plan: Plan, out: Tensor, x: Tensor, mask: Tensor, value: Any) -> None:
    _where(plan, out, mask, value, x)


def _loss(name: str, plan: Plan, out: Tensor, x: Tensor, target: Tensor, reduction: int, *more: Any) -> None:
    errors = plan.temporary(torch.broadcast_tensors(x, target)[0].shape, out.dtype) if reduction else out
    _arithmetic(name, plan, errors, x, target, *more)
    if reduction:
        (_mean if reduction == 1 else _sum)(plan, out, errors)


LOWERINGS.update(mse_loss=partial(_loss, "squared_error"), huber_loss=partial(_loss, "huber"))


# Copying and filling


def _copy_argument(position: int, plan: Plan, out: Tensor, *arguments: Any) -> None:
    copy(plan, out, arguments[position])


def _fill(value: int, plan: Plan, out: Tensor, *_: Any) -> None:
    copy(plan, out, value)


LOWERINGS.update(
    dict.fromkeys(["clone", "_to_copy", "scalar_tensor"], partial(_copy_argument, 0)),
    **dict.fromkeys(["copy", "fill", "full", "full_like"], partial(_copy_argument, 1)),
    new_full=partial(_copy_argument, 2),
    **dict.fromkeys(["zero", "zeros", "zeros_like", "new_zeros"], partial(_fill, 0)),
    **dict.fromkeys(["ones", "ones_like", "new_ones"], partial(_fill, 1)),
)


@_lowers("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
def _empty(*_: Any) -> None:
    """Memory is set aside for every tensor that a stage uses, so there is nothing to do."""


@_lowers("arange")
def _arange(plan: Plan, out: Tensor, *arguments: Any) -> None:
    numbers = [x for x in arguments[:3] if isinstance(x, int | float)]
    copy(plan, out, plan.keep(torch.arange(*numbers, dtype=out.dtype)))


@_lowers("cat")
def _concatenate(plan: Plan, out: Tensor, parts: list[Tensor], dim: int) -> None:
    parts = [part for part in parts if part.numel()]
    for place, part in zip(
        out.split([x.shape[dim] for x in parts], dim) if parts else [], parts, strict=True
    ):
        copy(plan, place, part)


@_lowers("stack")
def _stack(plan: Plan, out: Tensor, parts: list[Tensor], dim: int) -> None:
    for place, part in zip(out.unbind(dim), parts, strict=True):
        copy(plan, place, part)


# Reductions


def _reduce(reduction: Reduction, plan: Plan, out: Tensor, x: Tensor, dims: Any = None, *_: Any) -> None:
    """An overload without axes has its dtype in their place."""
    dims = [dims] if type(dims) is int else dims if isinstance(dims, list | tuple) and dims else range(x.ndim)
    loops.reduce(plan, reduction, out, x, [dim % x.ndim for dim in dims] if x.ndim else [])


_sum = LOWERINGS["sum"] = partial(_reduce, _SUM)


@_lowers("mean")
def _mean(plan: Plan, out: Tensor, x: Tensor, *options: Any) -> None:
    _sum(plan, out, x, *options)
    _arithmetic("div", plan, out, out, x.numel() // out.numel())


@_lowers("linalg_vector_norm", "norm")
def _norm(plan: Plan, out: Tensor, x: Tensor, order: float = 2, *options: Any) -> None:
    needs(order == 2)
    if x.numel() == out.numel():  # As in torch, a single number is not squared, which could overflow.
        return _arithmetic("abs", plan, out, x.view(out.shape))
    _reduce(_SQUARES, plan, out, x, *options)
    _arithmetic("sqrt", plan, out, out)


def _extreme_and_position(name: str, plan: Plan, outs: Any, x: Tensor, dim: int, _: bool) -> None:
    _reduce(_EXTREMES[name], plan, outs[0], x, dim)
    _reduce(_POSITIONS[name], plan, outs[1], x, dim)


def _truth(name: str, plan: Plan, out: Tensor, x: Tensor, dims: Any = None, *_: Any) -> None:
    needs(out.dtype == torch.bool and dims != [])
    _reduce(_EXTREMES[name], plan, out, x, dims)


for _name in _EXTREMES:
    LOWERINGS[f"a{_name}"] = LOWERINGS[f"{_name}.default"] = partial(_reduce, _EXTREMES[_name])
    LOWERINGS[f"arg{_name}"] = partial(_reduce, _POSITIONS[_name])
    LOWERINGS[f"{_name}.dim"] = partial(_extreme_and_position, _name)
LOWERINGS.update(any=partial(_truth, "max"), all=partial(_truth, "min"))


# Matrix products


LOWERINGS.update(dict.fromkeys(["mm.default", "mm.out", "bmm.default", "bmm.out"], product))


@_lowers("addmm.default", "baddbmm.default")
def _affine(
    plan: Plan, out: Tensor, bias: Tensor, left: Tensor, right: Tensor, beta: float, alpha: float
) -> None:
    needs(beta == alpha == 1)
    product(plan, out, left, right, bias)


# Indexing


def _along(index: Tensor, dim: int, like: Tensor) -> Tensor:
    """A vector of indices for one axis, repeated over the others."""
    needs(like.ndim)
    return index.view([-1 if axis == dim % like.ndim else 1 for axis in range(like.ndim)]).expand(like.shape)


@_lowers("gather")
def _gather(plan: Plan, out: Tensor, table: Tensor, dim: int, index: Tensor, *_: Any) -> None:
    needs(table.ndim and index.ndim)
    loops.indexed(plan, "get", table, dim % table.ndim, index, out)


@_lowers("index_select")
def _index_select(plan: Plan, out: Tensor, table: Tensor, dim: int, index: Tensor) -> None:
    _gather(plan, out, table, dim, _along(index, dim, out))


def _scatter(how: str, plan: Plan, out: Tensor, table: Tensor, dim: int, index: Tensor, values: Any) -> None:
    values = values if isinstance(values, Tensor) else plan.constant(values, out.dtype).expand(index.shape)
    needs(out.ndim and index.ndim and values.ndim)
    if not out.is_set_to(table):
        copy(plan, out, table)
    loops.indexed(plan, how, out, dim % out.ndim, index, values[tuple(map(slice, index.shape))])


LOWERINGS.update(dict.fromkeys(["scatter.src", "scatter.value"], partial(_scatter, "set")))
LOWERINGS["scatter_add"] = partial(_scatter, "add")


@_lowers("index_add")
def _index_add(
    plan: Plan, out: Tensor, table: Tensor, dim: int, index: Tensor, rows: Tensor, alpha: float
) -> None:
    needs(alpha == 1)
    _scatter("add", plan, out, table, dim, _along(index, dim, rows), rows)


def _one_index(how: str, plan: Plan, table: Tensor, indices: list[Any], values: Tensor, wraps: bool) -> None:
    """For `table[:, :, index]`, where `index` has any shape."""
    *skipped, index = indices
    needs(index is not None and all(x is None for x in skipped) and table.numel() and index.numel())
    dim = len(skipped)
    before, after = table.shape[:dim], table.shape[dim + 1 :]
    shape = (*before, *index.shape, *after)
    needs(values.ndim <= len(shape))
    # The table gets an axis for each of the index's, of which the first is the one that is indexed.
    index = index[None] if not index.ndim else index
    values = values.expand(shape).view(*before, *index.shape, *after)
    table = table[(slice(None),) * (dim + 1) + (None,) * (index.ndim - 1)]
    table = table.expand(*table.shape[: dim + 1], *values.shape[dim + 1 :])
    spread = index.view(*index.shape, *[1] * len(after)).expand(values.shape)
    loops.indexed(plan, how, table, dim, spread, values, wraps)


@_lowers("index.Tensor")
def _index(plan: Plan, out: Tensor, table: Tensor, indices: list[Any]) -> None:
    _one_index("get", plan, table, indices, out, True)


@_lowers("index_put", "_index_put_impl")
def _index_put(
    plan: Plan, out: Tensor, table: Tensor, indices: Any, values: Tensor, adds: bool, *_: Any
) -> None:
    if not out.is_set_to(table):
        copy(plan, out, table)
    _one_index("add" if adds else "set", plan, out, indices, values, True)


@_lowers("embedding")
def _embedding(plan: Plan, out: Tensor, table: Tensor, index: Tensor, *_: Any) -> None:
    _one_index("get", plan, table, [index], out, False)


@_lowers("embedding_dense_backward")
def _embedding_backward(
    plan: Plan, out: Tensor, g: Tensor, index: Tensor, _: int, skip: int, scale: bool
) -> None:
    needs(skip < 0 and not scale)
    copy(plan, out, 0)
    _one_index("add", plan, out, [index], g, False)


# Optimisers


def _for_each(lowering: Lowering, plan: Plan, outs: list[Tensor], *arguments: Any) -> None:
    needs(all(not isinstance(x, Tensor) or not x.ndim for x in arguments))
    for i, out in enumerate(outs):
        lowering(plan, out, *(x[i] if isinstance(x, list | tuple) else x for x in arguments))


_WITH_LISTS = "add sub mul div lerp addcmul addcdiv sqrt neg copy zero norm"
LOWERINGS.update({f"_foreach_{name}": partial(_for_each, LOWERINGS[name]) for name in _WITH_LISTS.split()})


@_lowers("_fused_adam")
def _adam(plan: Plan, outs: Any, weights: list[Tensor], *arguments: Any) -> None:
    gradients, means, squares, _, counts, lr, beta1, beta2, decay, eps, amsgrad, ascends, scale, skip = (
        arguments
    )
    needs(outs is weights and min(beta1, beta2) > 0 and not (decay or amsgrad or ascends) and skip is None)
    needs(eps >= 1e-11)  # The formula takes tiny moments for 0, and only `eps` hides that.
    for *state, count in zip(weights, gradients, means, squares, counts, strict=True):
        needs(all(x.dtype == torch.float32 for x in state))
        shared = [plan.temporary(()) for _ in range(3)]
        inputs = [count, lr, math.log(beta1), math.log(beta2), 1 if scale is None else scale]
        loops.elementwise(plan, formulas.adam_corrections, shared, inputs, [torch.float32] * 5)
        inputs = [*state, *shared, 1 - beta1, beta2, 1 - beta2, eps]
        loops.elementwise(plan, formulas.adam, state, inputs, [torch.float32] * 11)


# Operators that are made of others


def _decomposed(function: Callable[..., Any], plan: Plan, outs: Any, *arguments: Any) -> None:
    needs(all(x.numel() and x.is_floating_point() for x in tensors_in(arguments)))
    with torch.inference_mode(False):
        arguments = map_tensors(_seen_by_autograd, arguments)
        with Log() as log:
            results = function(*arguments)
    for operation in log.operations:
        lower(plan, operation)
    made = {memory_of(x) for operation in log.operations for x in tensors_in(operation.result)}
    pairs = [(outs, results)] if isinstance(outs, Tensor) else zip(outs, results, strict=True)
    for out, result in pairs:
        if out is not None and not (memory_of(result) in made and plan.try_rename(out, result)):
            copy(plan, out, result)


def _seen_by_autograd(x: Tensor) -> Tensor:
    """Autograd takes `reshape` and `to` apart. For a tensor of inference mode, their copies would pass for views."""
    return torch.empty(0, dtype=x.dtype).set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())


LOWERINGS.update({name: partial(_decomposed, function) for name, function in DECOMPOSITIONS.items()})
