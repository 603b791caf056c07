"""Proves that a recorded function treats the rows of a batch separately.

Each element gets the number of the last row that it may depend on, or 0 for none. Doing so again with the rows in
reverse gives the first. An operator that is not known here counts as mixing all that it reads.
"""

from collections.abc import Callable, Sequence
from functools import reduce

import torch
from torch import Tensor

from briskrl.compiler.formulas import ARITHMETIC, PREDICATES
from briskrl.compiler.recording import Operation, map_tensors, memory_of

_POINTWISE = {*ARITHMETIC, *PREDICATES, *"_to_copy copy fill gelu hardtanh masked_fill rsub zero".split()}  # noqa: SIM905
_NO_VALUES = {
    "empty_like",
    "full_like",
    "ones_like",
    "zeros_like",
    "new_empty",
    "new_full",
    "new_ones",
    "new_zeros",
}
_REARRANGING = {"cat", "repeat", "roll", "stack"}
_PRODUCTS = {"addmm", "baddbmm", "bmm", "mm"}
# These mix elements only along their argument `dim`.
_ALONG = """_log_softmax _softmax all amax amin any argmax argmin gather linalg_vector_norm logsumexp max mean min
scatter scatter_add std sum var var_mean""".split()  # noqa: SIM905


def are_separate(
    operations: Sequence[Operation], inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> bool:
    """Whether row i of each output depends on no row of the `inputs` but row i."""
    count = len(inputs[0]) if inputs and inputs[0].ndim else 0
    if any(x.shape[:1] != (count,) for x in (*inputs, *outputs)):
        return False
    numbers = torch.arange(1, count + 1, dtype=torch.int32, device="cpu")
    try:
        return all(_stay_below(order, operations, inputs, outputs) for order in (numbers, numbers.flip(0)))
    except (RuntimeError, LookupError):  # Shapes that no rule fits, or memory that is seen as two dtypes.
        return False


def _stay_below(
    numbers: Tensor, operations: Sequence[Operation], inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> bool:
    memory: dict[int, dict[int, Tensor]] = {}

    def labels(x: Tensor) -> Tensor:
        if memory_of(x) not in memory:
            memory[memory_of(x)] = {x.itemsize: numbers.new_zeros(x.untyped_storage().nbytes() // x.itemsize)}
        return memory[memory_of(x)][x.itemsize].as_strided(x.shape, x.stride(), x.storage_offset())

    for x in inputs:
        labels(x).movedim(0, -1).copy_(numbers)
    for operation in operations:
        found = _follow(operation, labels).clone()
        for x in operation.writes:
            labels(x).copy_(found)
    return all(bool((labels(x).movedim(0, -1) <= numbers).all()) for x in outputs)


def _follow(operation: Operation, labels: Callable[[Tensor], Tensor]) -> Tensor:
    """The labels of what the operation writes, in a shape that broadcasts to it."""
    operator, args = operation.operator, map_tensors(labels, operation.args)
    name, reads = operator._opname.removesuffix("_"), [labels(x) for x in operation.reads]
    named = dict(zip((x.name for x in operator._schema.arguments), args, strict=False)) | operation.kwargs
    if name in _NO_VALUES or not reads:
        return _latest()
    if name in _POINTWISE or torch.Tag.pointwise in operator.tags:
        return _latest(*reads)
    if name in _REARRANGING and not operation.changed:
        return operator(*args, **operation.kwargs)
    if name in _PRODUCTS and not operation.changed:
        *bias, left, right = reads
        return _latest(*bias, left.amax(-1, True), right.amax(-2, True))
    if name in _ALONG and named.get("dim") not in (None, []):
        found = _latest(*(x.amax(named["dim"], True) for x in reads))
        return found.squeeze(named["dim"]) if operation.writes[0].ndim < found.ndim else found
    if name == "native_layer_norm":
        return _latest(args[0].amax(list(range(-len(args[1]), 0)), True), *(x.max() for x in reads[1:]))
    if name in ("embedding", "index", "index_select") and len(reads) == 2:
        table, index = reads
        dim = len(args[1]) - 1 if name == "index" else named.get("dim", 0) % table.ndim
        before, after = table.shape[:dim], table.shape[dim + 1 :]
        whole = table.amax(dim).reshape((*before, *[1] * index.ndim, *after))
        return _latest(whole, index.reshape((*index.shape, *[1] * len(after))))
    return _latest(*(x.max() for x in reads))


def _latest(*labels: Tensor) -> Tensor:
    return reduce(torch.maximum, labels, torch.zeros((), dtype=torch.int32, device="cpu"))
