"""Matrix products of float32, a tile of the result at a time.

Every element is summed in the same order, so neither tiles, nor threads, nor the other rows of a batch affect it.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from briskrl.compiler.llvm import Code, Vector, needs
from briskrl.compiler.loops import Formula, Lanes, Operand, copy
from briskrl.compiler.plan import Call, Plan

_ROW, _SCALAR = Operand(torch.float32, 1, torch.float32), Operand(torch.float32, 0, torch.float32)
_TILE_ROWS = 6
_SHARED_PRODUCTS = 2**17  # From this many multiplications on, threads share the work.
# Beyond these, torch's blocking for the caches wins, unless there are few products.
_MOST_PRODUCTS, _MOST_TERMS, _FEW_PRODUCTS = 2**27, 2**11, 2**20
_CACHED_BYTES = 2**15  # A larger right factor is first copied, so that each tile reads one run of memory.


def product(
    plan: Plan,
    output: Tensor,
    left: Tensor,
    right: Tensor,
    bias: Tensor | None = None,
    then: Formula | None = None,
    others: Sequence[Tensor] = (),
) -> None:
    """`output = then(bias + left @ right, *others)`, for matrices or batches of them. `others` are like `output`."""
    work = output.numel() * left.shape[-1]
    fits = 0 < work <= _MOST_PRODUCTS and (left.shape[-1] <= _MOST_TERMS or work < _FEW_PRODUCTS)
    needs(output.dtype == torch.float32 and fits)
    bias = (plan.constant(0, torch.float32) if bias is None else bias).expand(output.shape)
    output, left, right, bias, *others = (
        x if x.ndim == 3 else x[None] for x in (output, left, right, bias, *others)
    )
    # Lanes run along the result's rows, so for a narrow result the transposed product may be cheaper.
    if _cost(plan, output.mT, left.mT) < _cost(plan, output, right):
        output, left, right, bias, *others = (x.mT for x in (output, right, left, bias, *others))
    needs(all(map(_is_dense, others)))
    result = output if _is_dense(output) else plan.temporary(output.shape)
    if not _is_dense(bias) and bias.stride(2):
        copy(plan, result, bias)
        bias = result
    count, rows, columns = output.shape
    lanes = plan.processor.lanes
    # A tile's totals fill the registers, but for one row of `right` and one number of `left`.
    vectors = min(plan.processor.registers // (min(rows, _TILE_ROWS) + 1), 4 if rows > 2 else 8)
    parts = [(slice(0, count), slice(0, rows))]
    if work >= _SHARED_PRODUCTS and count % plan.threads == 0:
        parts = [(slice(*span), slice(0, rows)) for span in plan.split(count)]
    elif work >= _SHARED_PRODUCTS:
        parts = [(slice(0, count), slice(*span)) for span in plan.split(rows, 2)]
    shares, copies = [], []
    for batch, span in parts:
        calls: list[Call] = []
        for start, panels, width in _panels(columns, vectors * lanes):
            cut = [
                _as_panels(x, start, panels, width)
                for x in (right[batch], *(y[batch, span] for y in (result, bias, *others)))
            ]
            if not _is_dense(right) or (right[0].nbytes > _CACHED_BYTES and rows > 4 * _TILE_ROWS):
                # Each thread has a copy of its own, and so waits for no other.
                copies.append(packed := plan.temporary(cut[0].shape))
                calls += _pack(lanes, packed, cut[0])
                cut[0] = packed
            calls += _tiles(lanes, then, left[batch, span], *cut)
        shares.append(calls)
    plan.add(shares, [result, *copies], [left, right, bias, *others])
    if result is not output:
        copy(plan, output, result)


def _is_dense(x: Tensor) -> bool:
    return x.stride(-1) == 1 or x.shape[-1] == 1


def _cost(plan: Plan, output: Tensor, right: Tensor) -> float:
    """Roughly the cycles for one matrix."""
    (_, rows, columns), terms, lanes = output.shape, right.shape[1], plan.processor.lanes
    vectors = math.ceil(columns / lanes)
    stores = rows * (columns // lanes + 10 * (columns % lanes > 0))
    packing = 0 if _is_dense(right) else terms * columns * (0.4 if min(terms, columns) >= lanes else 1)
    return (
        max(rows * vectors / 2, 4) * terms
        + stores
        + packing
        + (0 if _is_dense(output) else 2 * rows * columns)
    )


def _panels(size: int, width: int) -> Iterator[tuple[int, int, int]]:
    """The start, count and width of the whole runs of `width`, and then of the rest."""
    if size >= width:
        yield 0, size // width, width
    if size % width:
        yield size - size % width, 1, size % width


def _as_panels(x: Tensor, start: int, panels: int, width: int) -> Tensor:
    """Some columns of `[batch, rows, columns]`, as `[batch, panels, rows, width]`."""
    batch, row, column = x.stride()
    shape, strides = (len(x), panels, x.shape[1], width), (batch, width * column, row, column)
    return x.as_strided(shape, strides, x.storage_offset() + start * column)


def _bytes(x: Tensor, *dims: int) -> list[int]:
    return [4 * x.stride(dim) for dim in dims]


def _tiles(lanes: int, then: Formula | None, left: Tensor, right: Tensor, *cells: Tensor) -> Iterator[Call]:
    result, bias, *others = cells
    count, panels, rows, width = result.shape
    for start, tiles, height in _panels(rows, _TILE_ROWS):
        recipe = _write_tiles, height, math.ceil(width / lanes), lanes, width % lanes > 0, bias.stride(3) == 1
        words: list[Any] = [count, panels, tiles * height, left.shape[2], width % lanes]
        words += [left[:, start:], *_bytes(left, 0, 1, 2), right, *_bytes(right, 0, 1, 2)]
        for x in cells:
            words += [x[:, :, start:], *_bytes(x, 0, 1, 2)]
        yield Call((*recipe, then, len(others)), words)


def _at(code: Code, tensor: list[str], *indices: Any) -> str:
    """The address of an element, where `tensor` is an address and then strides."""
    address = tensor[0]
    for index, stride in zip(indices, tensor[1:], strict=True):
        address = code.offset(address, index, stride)
    return address


def _write_tiles(
    code: Code,
    height: int,
    vectors: int,
    width: int,
    ragged: bool,
    dense_bias: bool,
    then: Formula | None,
    extra: int,
) -> None:
    count, panels, rows, terms, rest = code.words(5)
    left, right, result, bias, *others = (code.words(4) for _ in range(4 + extra))
    lanes = [Lanes(code, width)] * (vectors - ragged) + [Lanes(code, width, rest)] * ragged

    def cells(tensor: list[str], dense: bool) -> Iterator[tuple[Lanes, str]]:
        address = _at(code, tensor, matrix, panel, row)
        for _ in range(height):
            yield from ((lanes[v], code.offset(address, 4 * width * v * dense)) for v in range(vectors))
            address = code.offset(address, tensor[3])

    with code.loop(count) as matrix, code.loop(panels) as panel, code.loop(rows, height) as row:
        kind = _ROW if dense_bias else _SCALAR
        totals = [code.variable(each.load(kind, address)) for each, address in cells(bias, dense_bias)]
        starts = [_at(code, left, matrix, code.offset(row, r), 0) for r in range(height)]
        first = _at(code, right, matrix, panel, 0)
        with code.loop(terms) as k:
            line, along = code.offset(first, k, right[3]), code.emit(f"mul i64 {k}, {left[3]}")
            factors = [lanes[v].load(_ROW, code.offset(line, 4 * width * v)) for v in range(vectors)]
            for r, start in enumerate(starts):
                number = lanes[0].load(_SCALAR, code.offset(start, along))
                for factor, total in zip(factors, totals[r * vectors :], strict=False):
                    total.set(number.intrinsic("fmuladd", factor, total.get()))
        places = zip(totals, *(cells(x, True) for x in (result, *others)), strict=True)
        for total, (each, address), *more in places:
            value = then(total.get(), *(each.load(_ROW, x) for _, x in more)) if then else total.get()
            each.store(value, _ROW, address)


def _pack(lanes: int, packed: Tensor, source: Tensor) -> Iterator[Call]:
    """Copies `[batch, panels, terms, width]`: in whole vectors or transposed squares where it can."""
    side = min(lanes, 8)
    terms, width = source.shape[2:]
    block = (1, lanes) if source.stride(3) == 1 else (side, side) if source.stride(2) == 1 else (1, 1)
    down, across = terms - terms % block[0], width - width % block[1]
    regions = [(0, down, 0, across, block), (0, down, across, width, (1, 1)), (down, terms, 0, width, (1, 1))]
    for top, bottom, first, last, shape in regions:
        if top < bottom and first < last:
            to, of = packed[:, :, top:bottom, first:last], source[:, :, top:bottom, first:last]
            words = [*to.shape, to, *_bytes(to, 0, 1, 2, 3), of, *_bytes(of, 0, 1, 2, 3)]
            yield Call((_write_pack, *shape), words)


def _write_pack(code: Code, height: int, width: int) -> None:
    sizes, packed, source = code.words(4), code.words(5), code.words(5)
    lanes = Lanes(code, width)
    with (
        code.loop(sizes[0]) as matrix,
        code.loop(sizes[1]) as panel,
        code.loop(sizes[2], height) as row,
        code.loop(sizes[3], width) as column,
    ):
        to, of = (_at(code, x, matrix, panel, row, column) for x in (packed, source))
        lines = [lanes.load(_ROW, code.offset(of, i, source[4])) for i in range(height)]
        for i, line in enumerate(_transposed(lines) if height > 1 else lines):
            lanes.store(line, _ROW, code.offset(to, i, packed[3]))


def _transposed(lines: list[Vector]) -> list[Vector]:
    """Swaps the off-diagonal blocks of each size in turn."""
    side, size = len(lines), 1
    while size < side:
        for i in (i for i in range(side) if not i & size):
            a, b = lines[i], lines[i + size]
            lines[i] = a.shuffle((side + j - size if j & size else j for j in range(side)), b)
            lines[i + size] = a.shuffle((side + j if j & size else j + size for j in range(side)), b)
        size *= 2
    return lines
