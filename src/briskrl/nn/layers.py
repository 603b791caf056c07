"""Layers that every network may have: fully connected ones, and memory. Also eval mode for a moment."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import TypeVar

import torch
from torch import Tensor, nn

from briskrl import machine, specs, tree

ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU, "elu": nn.ELU, "silu": nn.SiLU}

_Layer = TypeVar("_Layer", nn.Linear, nn.Conv2d)


def check_width(width: int, root: str, leaf: specs.Leaf) -> None:
    """Refuses a part of a space that needs more inputs or outputs than fit in memory, at about 4 kB for each."""
    if width > 10_000:
        what = f"A network with {width:,} units for {tree.name(root, leaf.path)}, which is {leaf.space},"
        machine.check_memory(
            what, 4096 * width, "Use a wrapper to give it fewer choices, or to turn it into a Box."
        )


def orthogonal(layer: _Layer, gain: float = math.sqrt(2)) -> _Layer:
    nn.init.orthogonal_(layer.weight, gain)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


def mlp(
    inputs: int,
    hidden: Sequence[int],
    outputs: int,
    activation: str,
    gain: float | None = None,
    *,
    layer_norm: bool = False,
) -> nn.Sequential:
    """Makes a multilayer perceptron with layers of the widths `hidden`, and a linear output layer.

    `activation` is "tanh", "relu", "elu" or "silu", and `layer_norm` puts layer normalisation before it. By default,
    the weights are initialised as in torch. If `gain` is given, they are orthogonal, and those of the last layer are
    scaled by `gain`.
    """
    layers: list[nn.Module] = []
    for shape in pairwise([inputs, *hidden]):
        layer, after = nn.Linear(*shape), ACTIVATIONS[activation]()
        after = nn.Sequential(nn.LayerNorm(shape[1]), after) if layer_norm else after
        layers += [layer if gain is None else orthogonal(layer), after]
    last = nn.Linear([inputs, *hidden][-1], outputs)
    return nn.Sequential(*layers, last if gain is None else orthogonal(last, gain))


class OnFirstColumns(nn.Sequential):
    """The layers of an `mlp`, which read as many columns as they have inputs and ignore any that follow."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x[:, : self[0].in_features])


class RecurrentCore(nn.Module):
    """An LSTM or GRU cell with `size` outputs. `kind` is "lstm" or "gru".

    Its state is one tensor of shape `[batch, state_size]`. For an LSTM, that is h followed by c.
    """

    def __init__(self, kind: str, inputs: int, size: int) -> None:
        super().__init__()
        self.cell = {"lstm": nn.LSTMCell, "gru": nn.GRUCell}[kind](inputs, size)
        self.size = size
        self.state_size = 2 * size if kind == "lstm" else size

    def forward(self, x: Tensor, state: Tensor, first: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Runs the cell, and returns an output for each row of `x` and the last state.

        The state is cleared where `first` is true. If `first` has the shape `[batch]`, the cell takes one step. If it
        has the shape `[steps, batch]`, the cell takes that many steps, and `x` has `steps * batch` rows.
        """
        if first is not None and first.ndim == 2:
            outputs = []
            for step, starts in zip(x.unflatten(0, first.shape), first, strict=True):
                output, state = self.forward(step, state, starts)
                outputs.append(output)
            return torch.cat(outputs), state
        if first is not None:
            state = torch.where(first[:, None], 0, state)
        if self.state_size == self.size:
            state = self.cell(x, state)
            return state, state
        output, memory = self.cell(x, (state[:, : self.size], state[:, self.size :]))
        return output, torch.cat([output, memory], 1)


class EvalMode:
    """A `with` block in which dropout and BatchNorm are in eval mode. Each part gets its own mode back."""

    def __init__(self, module: nn.Module) -> None:
        self.training = [part for part in module.modules() if part.training]

    def __enter__(self) -> None:
        for part in self.training:
            part.__dict__["training"] = False  # A module's own assignment takes twenty times as long.

    def __exit__(self, *_: object) -> None:
        for part in self.training:
            part.__dict__["training"] = True
