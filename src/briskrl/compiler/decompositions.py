"""Operators that are written in plain torch, in terms of others. Each takes its schema's arguments, in order."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from briskrl.compiler.llvm import needs

aten = torch.ops.aten


def _softmax(x: Tensor, dim: int, _: bool) -> Tensor:
    weights = (x - x.amax(dim, True)).exp()
    return weights / weights.sum(dim, True)


def _log_softmax(x: Tensor, dim: int, _: bool) -> Tensor:
    shifted = x - x.amax(dim, True)
    return shifted - shifted.exp().sum(dim, True).log()


def _logsumexp(x: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    most = x.amax(dims, True)
    most = most.masked_fill(most.abs() == math.inf, 0)
    total = (x - most).exp().sum(dims, keepdim)
    return total.log() + most.reshape(total.shape)


def _var_mean(x: Tensor, dims: Any, correction: float | None, keepdim: bool) -> tuple[Tensor, Tensor]:
    # In float64, as in torch: a mean far from 0 would otherwise swallow the deviations.
    wide = x.double()
    mean = wide.mean(dims, True)
    squares = (wide - mean).square().sum(dims, keepdim)
    freedom = x.numel() // squares.numel() - (1 if correction is None else correction)
    return squares / max(freedom, 0), mean.reshape(squares.shape)


def _layer_norm(x: Tensor, shape: list[int], weight: Any, bias: Any, eps: float) -> tuple[Tensor, ...]:
    dims = list(range(-len(shape), 0))
    mean = x.mean(dims, True)
    centred = x - mean
    scale = (centred.square().mean(dims, True) + eps).rsqrt()
    y = centred * scale
    if weight is not None and bias is not None:
        return torch.addcmul(bias, y, weight), mean, scale
    return y * weight if weight is not None else y if bias is None else y + bias, mean, scale


def _layer_norm_backward(
    g: Tensor, x: Tensor, shape: list[int], mean: Tensor, scale: Tensor, weight: Any, *_: Any
) -> tuple[Tensor, ...]:
    dims, y = list(range(-len(shape), 0)), (x - mean) * scale
    inner = g if weight is None else g * weight
    centred = torch.addcmul(inner - inner.mean(dims, True), y, (inner * y).mean(dims, True), value=-1)
    return centred * scale, (g * y).sum_to_size(shape), g.sum_to_size(shape)


def _squared_error_backward(g: Tensor, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    return (x - target) * (2 / x.numel() if reduction == 1 else 2) * g


def _huber_backward(g: Tensor, x: Tensor, target: Tensor, reduction: int, delta: float) -> Tensor:
    return (x - target).clamp(-delta, delta) * (g / x.numel() if reduction == 1 else g)


def _smooth_l1(x: Tensor, target: Tensor, reduction: int, beta: float) -> Tensor:
    needs(beta)
    return aten.huber_loss(x, target, reduction, beta) / beta


def _smooth_l1_backward(g: Tensor, x: Tensor, target: Tensor, reduction: int, beta: float) -> Tensor:
    needs(beta)
    return _huber_backward(g, x, target, reduction, beta) / beta


def _slice_backward(g: Tensor, shape: list[int], *cut: int) -> Tensor:
    aten.slice(whole := g.new_zeros(shape), *cut).copy_(g)
    return whole


def _select_backward(g: Tensor, shape: list[int], dim: int, index: int) -> Tensor:
    (whole := g.new_zeros(shape)).select(dim, index).copy_(g)
    return whole


def _repeat(x: Tensor, counts: list[int]) -> Tensor:
    sizes = [1] * (len(counts) - x.ndim) + list(x.shape)
    pairs = list(zip(counts, sizes, strict=True))
    spread = x.reshape([n for size in sizes for n in (1, size)]).expand([n for pair in pairs for n in pair])
    return spread.reshape([count * size for count, size in pairs])


def _roll(x: Tensor, shifts: list[int], dims: list[int]) -> Tensor:
    needs(len(dims) == 1)
    return torch.cat(x.tensor_split([-shifts[0] % x.shape[dims[0]]], dims[0])[::-1], dims[0])


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "_log_softmax": _log_softmax,
    "_log_softmax_backward_data": lambda g, y, dim, _: g - y.exp() * g.sum(dim, True),
    "_softmax": _softmax,
    "_softmax_backward_data": lambda g, y, dim, _: (g - (g * y).sum(dim, True)) * y,
    "dot": lambda x, y: (x * y).sum(),
    "huber_loss_backward": _huber_backward,
    "logsumexp": _logsumexp,
    "mse_loss_backward": _squared_error_backward,
    "mv": lambda matrix, vector: (matrix @ vector[:, None])[:, 0],
    "native_layer_norm": _layer_norm,
    "native_layer_norm_backward": _layer_norm_backward,
    "repeat": _repeat,
    "roll": _roll,
    "select_backward": _select_backward,
    "slice_backward": _slice_backward,
    "smooth_l1_loss": _smooth_l1,
    "smooth_l1_loss_backward": _smooth_l1_backward,
    "std.correction": lambda *args: _var_mean(*args)[0].sqrt(),
    "var.correction": lambda *args: _var_mean(*args)[0],
    "var_mean.correction": _var_mean,
}
