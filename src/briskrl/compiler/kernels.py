"""Torch's operators on lists of tensors. Its public ways to them cost a small network more than the work does."""

import torch
from torch import Tensor


def adam(
    weights: list[Tensor],
    gradients: list[Tensor],
    *state: list[Tensor],
    lr: Tensor,
    eps: float,
    scale: Tensor | None,
) -> None:
    """One step. `state` is the means, squares and counts. Every tensor is flat. Gradients are divided by `scale`."""
    means, squares, counts = state
    torch._foreach_add_(counts, 1)
    if lr.is_mps:  # Torch's fused kernel for MPS has ignored `grad_scale`, which would turn clipping off.
        gradients, scale = gradients if scale is None else [x / scale for x in gradients], None
    options = {"beta1": 0.9, "beta2": 0.999, "weight_decay": 0.0, "amsgrad": False, "maximize": False}
    torch._fused_adam_(
        weights, gradients, means, squares, [], counts, lr=lr, eps=eps, grad_scale=scale, **options
    )  # type: ignore[call-overload]
    # The kernel does not tell autograd, which must refuse a backward pass that needs the old weights.
    torch.autograd.graph.increment_version(weights)


def lerp(tensors: list[Tensor], ends: list[Tensor], share: float) -> None:
    """Moves each tensor the `share` of the way to its end."""
    if tensors and type(share) in (int, float):
        torch._foreach_lerp_(tensors, ends, share)
    else:  # A share that keeps changing is an input of the compiled step, which that operator cannot take.
        for tensor, end in zip(tensors, ends, strict=True):
            tensor.lerp_(end, share)
