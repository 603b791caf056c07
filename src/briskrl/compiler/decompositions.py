"""Operators that are written in plain torch, in terms of others. Each takes its schema's arguments, in order."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from briskrl.compiler.llvm import NoLowering

aten = torch.ops.aten
DECOMPOSITIONS: dict[str, Callable[..., Any]] = {}


def _decomposes(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        DECOMPOSITIONS.update(dict.fromkeys(names, function))
        return function

    return register


@_decomposes("_softmax")
def _softmax(x: Tensor, dim: int, _: bool) -> Tensor:
    weights = (x - x.amax(dim, True)).exp()
    return weights / weights.sum(dim, True)


@_decomposes("_log_softmax")
def _log_softmax(x: Tensor, dim: int, _: bool) -> Tensor:
    shifted = x - x.amax(dim, True)
    return shifted - shifted.exp().sum(dim, True).log()


@_decomposes("_softmax_backward_data")
def _softmax_backward(g: Tensor, y: Tensor, dim: int, _: torch.dtype) -> Tensor:
    return (g - (g * y).sum(dim, True)) * y


@_decomposes("_log_softmax_backward_data")
def _log_softmax_backward(g: Tensor, y: Tensor, dim: int, _: torch.dtype) -> Tensor:
    return g - y.exp() * g.sum(dim, True)


@_decomposes("logsumexp")
def _logsumexp(x: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    most = x.amax(dims, True)
    most = most.masked_fill(most.abs() == math.inf, 0)
    total = (x - most).exp().sum(dims, keepdim)
    return total.log() + most.reshape(total.shape)


@_decomposes("var_mean.correction")
def _var_mean(x: Tensor, dims: Any, correction: float | None, keepdim: bool) -> tuple[Tensor, Tensor]:
    # In float64, as in torch: a mean far from 0 would otherwise swallow the deviations.
    wide = x.double()
    mean = wide.mean(dims, True)
    squares = (wide - mean).square().sum(dims, keepdim)
    freedom = x.numel() // squares.numel() - (1 if correction is None else correction)
    return squares / max(freedom, 0), mean.reshape(squares.shape)


@_decomposes("var.correction")
def _var(*args: Any) -> Tensor:
    return _var_mean(*args)[0]


@_decomposes("std.correction")
def _std(*args: Any) -> Tensor:
    return _var_mean(*args)[0].sqrt()


@_decomposes("native_layer_norm")
def _layer_norm(x: Tensor, shape: list[int], weight: Any, bias: Any, eps: float) -> tuple[Tensor, ...]:
    dims = list(range(-len(shape), 0))
    mean = x.mean(dims, True)
    centred = x - mean
    scale = (centred.square().mean(dims, True) + eps).rsqrt()
    y = centred * scale
    if weight is not None and bias is not None:
        return torch.addcmul(bias, y, weight), mean, scale
    return y * weight if weight is not None else y if bias is None else y + bias, mean, scale


@_decomposes("native_layer_norm_backward")
def _layer_norm_backward(
    g: Tensor, x: Tensor, shape: list[int], mean: Tensor, scale: Tensor, weight: Any, *_: Any
) -> tuple[Tensor, ...]:
    dims, y = list(range(-len(shape), 0)), (x - mean) * scale
    inner = g if weight is None else g * weight
    centred = torch.addcmul(inner - inner.mean(dims, True), y, (inner * y).mean(dims, True), value=-1)
    return centred * scale, (g * y).sum_to_size(shape), g.sum_to_size(shape)


@_decomposes("mse_loss_backward")
def _squared_error_backward(g: Tensor, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    return (x - target) * (2 / x.numel() if reduction == 1 else 2) * g


@_decomposes("huber_loss_backward")
def _huber_backward(g: Tensor, x: Tensor, target: Tensor, reduction: int, delta: float) -> Tensor:
    return (x - target).clamp(-delta, delta) * (g / x.numel() if reduction == 1 else g)


@_decomposes("smooth_l1_loss")
def _smooth_l1(x: Tensor, target: Tensor, reduction: int, beta: float) -> Tensor:
    if not beta:
        raise NoLowering
    return aten.huber_loss(x, target, reduction, beta) / beta


@_decomposes("smooth_l1_loss_backward")
def _smooth_l1_backward(g: Tensor, x: Tensor, target: Tensor, reduction: int, beta: float) -> Tensor:
    if not beta:
        raise NoLowering
    return _huber_backward(g, x, target, reduction, beta) / beta


@_decomposes("slice_backward")
def _slice_backward(g: Tensor, shape: list[int], *cut: int) -> Tensor:
    aten.slice(whole := g.new_zeros(shape), *cut).copy_(g)
    return whole


@_decomposes("select_backward")
def _select_backward(g: Tensor, shape: list[int], dim: int, index: int) -> Tensor:
    (whole := g.new_zeros(shape)).select(dim, index).copy_(g)
    return whole


@_decomposes("repeat")
def _repeat(x: Tensor, counts: list[int]) -> Tensor:
    sizes = [1] * (len(counts) - x.ndim) + list(x.shape)
    pairs = list(zip(counts, sizes, strict=True))
    spread = x.reshape([n for size in sizes for n in (1, size)]).expand([n for pair in pairs for n in pair])
    return spread.reshape([count * size for count, size in pairs])


@_decomposes("roll")
def _roll(x: Tensor, shifts: list[int], dims: list[int]) -> Tensor:
    if len(dims) != 1:
        raise NoLowering
    return torch.cat(x.tensor_split([-shifts[0] % x.shape[dims[0]]], dims[0])[::-1], dims[0])


@_decomposes("mv")
def _matrix_times_vector(matrix: Tensor, vector: Tensor) -> Tensor:
    return (matrix @ vector[:, None])[:, 0]


@_decomposes("dot")
def _dot(x: Tensor, y: Tensor) -> Tensor:
    return (x * y).sum()
