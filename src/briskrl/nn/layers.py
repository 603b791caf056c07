"""Fully connected layers, initialised as on-policy learning needs them."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import TypeVar

from torch import nn

ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU, "elu": nn.ELU, "silu": nn.SiLU}

_Layer = TypeVar("_Layer", nn.Linear, nn.Conv2d)


def orthogonal(layer: _Layer, gain: float = math.sqrt(2)) -> _Layer:
    nn.init.orthogonal_(layer.weight, gain)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


def mlp(
    inputs: int, hidden: Sequence[int], outputs: int, activation: str, gain: float | None = None
) -> nn.Sequential:
    """With `gain`, the weights start orthogonal and the last layer's have that scale; else as torch's do."""
    layers: list[nn.Module] = []
    for shape in pairwise([inputs, *hidden]):
        layer = nn.Linear(*shape)
        layers += [layer if gain is None else orthogonal(layer), ACTIVATIONS[activation]()]
    last = nn.Linear([inputs, *hidden][-1], outputs)
    return nn.Sequential(*layers, last if gain is None else orthogonal(last, gain))
