"""Random draws are calls of Python, which cut a program's kernels into several tables. This makes them fewer."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby, takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor

from briskrl.compiler.recording import Operation, aten

FILLS: dict[Any, Any] = dict.fromkeys([aten.randn.default, aten.randn.generator], Tensor.normal_)
FILLS |= dict.fromkeys([aten.rand.default, aten.rand.generator], Tensor.uniform_)

_LEAST_MERGED = 4  # draws. Fewer would not repay the copies.
_SEQUENTIAL = "random", "standard_normal", "gumbel"  # NumPy's methods that draw one element after another


def draws_first(operations: Sequence[Operation]) -> list[Operation]:
    """Moves the draws that need no tensor to the front, and makes one of each series of equal ones.

    Those of torch keep their order, since they may share a generator, and so do those of NumPy.
    """
    random = (x for x in operations if x.is_torch and torch.Tag.nondeterministic_seeded in x.operator.tags)
    of_torch = list(takewhile(lambda x: x.operator in FILLS, random))
    early = [*(x for x in operations if not (x.is_torch or x.reads)), *of_torch]
    draws: list[Operation] = []
    copies: list[Operation] = []
    for _, group in groupby(early, _kind):
        series = list(group)
        if len(series) >= _LEAST_MERGED and (merged := _merged(series[0], len(series))):
            draws.append(merged)
            parts = zip(merged.result, series, strict=True)
            copies += [Operation(aten.clone.default, (part,), {}, x.result) for part, x in parts]
        else:
            draws += series
    moved = set(map(id, early))
    return [*draws, *copies, *(x for x in operations if id(x) not in moved)]


def needs_no_tensor(operation: Operation) -> bool:
    """Whether it is a draw that `draws_first` can move."""
    return operation.operator in FILLS if operation.is_torch else not operation.reads


def drawer(draws: Sequence[Operation], tables: Sequence[np.ndarray]) -> Callable[[np.random.Generator], None]:
    """A function that makes `draws` once for each row of their `tables`, from torch's generators or the one given."""
    if len(draws) == 1 and _kind(draws[0]) != id(draws[0]) and (merged := _merged(draws[0], len(tables[0]))):
        work = [(merged, tables[0])]
    else:
        work = [
            pair
            for rows in zip(*(x[:, None] for x in tables), strict=True)
            for pair in zip(draws, rows, strict=True)
        ]
    places = [(draw, torch.from_numpy(x) if draw.is_torch else x) for draw, x in work]

    def draw_all(rng: np.random.Generator) -> None:
        inputs: Any = defaultdict(lambda: rng)
        for draw, place in places:
            if draw.is_torch:
                FILLS[draw.operator](place, generator=draw.kwargs.get("generator"))
            else:
                place[...] = draw.operator(inputs, *draw.args)

    return draw_all


def _kind(draw: Operation) -> Any:
    """Equal for draws that can be merged: of one shape and distribution, from one generator."""
    if draw.operator is aten.rand.generator and (generator := draw.kwargs.get("generator")):
        return generator._cdata, draw.result.shape, draw.result.dtype
    given = draw.operator.args if isinstance(draw.operator, partial) else ()
    if any(type(x) is str and x in _SEQUENTIAL for x in given) and len(_sizes(draw)) == 1:
        return given, repr(draw.args)
    return id(draw)


def _sizes(draw: Operation) -> list[int]:
    """The places of the arguments that give the result's shape."""
    return [i for i, x in enumerate(draw.args) if type(x) in (list, tuple) and tuple(x) == draw.result.shape]


def _merged(draw: Operation, count: int) -> Operation | None:
    """One draw in place of `count` like `draw`, if a trial shows the same numbers, and the same ones after them."""
    if len(places := _sizes(draw)) != 1 or not all(type(x) not in (np.ndarray, Tensor) for x in draw.args):
        return None
    shape = (count, *draw.result.shape)
    args = tuple(shape if i in places else x for i, x in enumerate(draw.args))

    def numbers(*calls: Any) -> Tensor:
        generator, rng = torch.Generator().manual_seed(0), np.random.default_rng(0)
        if draw.is_torch:
            parts = [draw.operator(*each, **draw.kwargs | {"generator": generator}) for each in calls]
        else:
            parts = [torch.as_tensor(draw.operator(defaultdict(lambda: rng), *each)) for each in calls]
        return torch.cat([part.flatten() for part in parts])

    if not torch.equal(numbers(args, draw.args), numbers(*[draw.args] * (count + 1))):
        return None
    return Operation(draw.operator, args, draw.kwargs, draw.result.new_empty(shape))
