"""Losses for value functions."""

from torch import Tensor
from torch.nn import functional

from briskrl.losses.shapes import same_shape


def squared_error(value: Tensor, target: Tensor) -> Tensor:
    same_shape(value=value, target=target)
    return functional.mse_loss(value, target, reduction="none")
