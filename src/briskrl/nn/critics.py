"""What learning from bootstrapped targets needs: several critics at the cost of one call, and slow copies."""

import copy
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from briskrl.nn.layers import ACTIVATIONS


class Ensemble(nn.Module):
    """`count` independent MLPs as one batched network."""

    def __init__(self, count: int, inputs: int, hidden: Sequence[int], outputs: int, activation: str) -> None:
        super().__init__()
        self.layers = nn.ModuleList(_Linears(count, *shape) for shape in pairwise([inputs, *hidden, outputs]))
        self.activation = torch.relu_ if activation == "relu" else ACTIVATIONS[activation]()

    def forward(self, *inputs: Tensor, members: Tensor | slice | None = None) -> Tensor:
        """`[count, batch, outputs]` from `[batch, n]` inputs side by side, or only the rows `members` of that."""
        x = torch.cat(inputs, 1)
        *hidden, last = self.layers
        for layer in hidden:
            x = self.activation(layer(x, members))
        return last(x, members)


class _Linears(nn.Module):
    def __init__(self, count: int, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = inputs**-0.5  # as in nn.Linear
        self.weight = nn.Parameter(torch.empty(count, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(count, 1, outputs).uniform_(-bound, bound))

    def forward(self, x: Tensor, members: Tensor | slice | None) -> Tensor:
        weight, bias = (
            (self.weight, self.bias) if members is None else (self.weight[members], self.bias[members])
        )
        if weight.shape[2] == 1:  # A batched product with one column is four times slower than this.
            return (x * weight.mT).sum(2, keepdim=True) + bias
        return torch.baddbmm(bias, x.expand(len(weight), -1, -1) if x.ndim == 2 else x, weight)


class Target(nn.Module):
    """A copy of `module` that takes no gradient and is called like it. Make it after moving that to its device."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module: Any = copy.deepcopy(module).requires_grad_(False).eval()
        self._weights: tuple[Any, Any] = list(self.module.parameters()), list(module.parameters())
        self._statistics = list(self.module.buffers()), list(module.buffers())

    def forward(self, *inputs: Any, **options: Any) -> Any:
        return self.module(*inputs, **options)

    @torch.no_grad()
    def update(self, tau: float = 1.0) -> None:
        """Moves the weights the share `tau` of the way to the original's, and takes its statistics as they are."""
        torch._foreach_lerp_(*self._weights, tau)
        if self._statistics[0]:
            torch._foreach_copy_(*self._statistics)
