"""What learning from bootstrapped targets needs: several critics at the cost of one call, and slow copies."""

import copy
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor, nn

from briskrl.compiler import kernels
from briskrl.nn.layers import ACTIVATIONS


class Ensemble(nn.Module):
    """`count` independent MLPs that run as one batched network, such as the critics of SAC."""

    def __init__(
        self,
        count: int,
        inputs: int,
        hidden: Sequence[int],
        outputs: int,
        activation: str,
        *,
        layer_norm: bool = False,
    ) -> None:
        super().__init__()
        self.layers = nn.ModuleList(_Linears(count, *shape) for shape in pairwise([inputs, *hidden, outputs]))
        self.norms = nn.ModuleList(_LayerNorms(count, width) for width in hidden) if layer_norm else None
        self.activation = ACTIVATIONS[activation]()

    def forward(self, *inputs: Tensor, members: Tensor | slice | None = None) -> Tensor:
        """Concatenates the `inputs`, each `[batch, n]`, and returns every MLP's output: `[count, batch, outputs]`.

        If `members` is given, only the MLPs with those indices are run.
        """
        x = torch.cat(inputs, 1)
        *hidden, last = self.layers
        for i, layer in enumerate(hidden):
            x = layer(x, members)
            x = self.activation(x if self.norms is None else self.norms[i](x, members))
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
        return torch.baddbmm(bias, x.expand(len(weight), -1, -1) if x.ndim == 2 else x, weight)


class _LayerNorms(nn.Module):
    def __init__(self, count: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(count, 1, width))
        self.bias = nn.Parameter(torch.zeros(count, 1, width))

    def forward(self, x: Tensor, members: Tensor | slice | None) -> Tensor:
        members = slice(None) if members is None else members
        return nn.functional.layer_norm(x, x.shape[2:]) * self.weight[members] + self.bias[members]


class Target(nn.Module):
    """A target network: a copy of `module` that takes no gradient, stays in eval mode, and is called like it.

    Make it after you have moved `module` to its device. `module` may also be a function that returns the module, so
    that the target follows when the module is replaced.
    """

    module: Any
    _weights: list[nn.Parameter]

    def __init__(self, module: nn.Module | Callable[[], nn.Module]) -> None:
        super().__init__()
        self._source = (module,)  # In a tuple it is not a part of this module.
        self._copy(self._original())

    def forward(self, *inputs: Any, **options: Any) -> Any:
        return self.module(*inputs, **options)

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    @torch.no_grad()
    def update(self, tau: float = 1.0) -> None:
        """Sets each weight to `(1 - tau) * target + tau * original`, and copies buffers such as running statistics.

        A layer that was added to the original, or replaced there, is copied whole.
        """
        original = self._original()
        if _outline(original) != _outline(self.module) or list(original.modules())[1:] != self._parts:
            self._copy(original)
        kernels.lerp(list(self.module.parameters()), list(original.parameters()), tau)
        for own, theirs in zip(self.module.buffers(), original.buffers(), strict=True):
            own.copy_(theirs)

    def _original(self) -> nn.Module:
        (source,) = self._source
        return source if isinstance(source, nn.Module) else source()

    def _copy(self, original: nn.Module) -> None:
        # A pruned layer holds a computed tensor, which torch refuses to copy.
        held = (x for part in original.modules() for x in vars(part).values() if isinstance(x, Tensor))
        memo = {id(x): x.detach().clone() for x in held if not x.is_leaf}
        if "module" in self._modules:
            pairs = zip(self._weights, self.module.parameters(), strict=False)
            memo |= {id(theirs): own for theirs, own in pairs if own.shape == theirs.shape}
        self.module = copy.deepcopy(original, memo).requires_grad_(False).eval()
        self._parts, self._weights = list(original.modules())[1:], list(original.parameters())


def _outline(module: nn.Module) -> list[Any]:
    return [(name, x.shape) for name, x in (*module.named_parameters(), *module.named_buffers())]
