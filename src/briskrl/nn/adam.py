"""Adam on one flat buffer."""

from collections.abc import Iterable
from itertools import accumulate

import torch
from torch import Tensor, nn


class Adam(nn.Module):
    """Adam with clipping of the gradient's norm, in a fixed handful of kernels and with no synchronisation.

    The parameters become views of `weights`, so make it after moving them to their device. It calls the
    kernel of `torch.optim.Adam(fused=True)`, whose Python costs a small network more than the update does.
    """

    lr: Tensor
    count: Tensor
    mean: Tensor
    square: Tensor

    def __init__(
        self, parameters: Iterable[Tensor], lr: float, *, eps: float = 1e-8, max_grad_norm: float = 0.0
    ) -> None:
        super().__init__()
        self.eps, self.max_grad_norm = eps, max_grad_norm
        self.trained = [parameter for parameter in parameters if parameter.requires_grad]
        if dtypes := {parameter.dtype for parameter in self.trained} - {torch.float32}:
            raise ValueError(f"The network has {dtypes.pop()} parameters. Make them float32, with .float().")
        self._gather()
        # A tensor, so that a captured CUDA graph follows a schedule: `optimizer.lr.fill_(value)`.
        self.register_buffer("lr", self.weights.new_tensor(lr), persistent=False)
        self.register_buffer("count", self.weights.new_zeros(()))
        self.register_buffer("mean", torch.zeros_like(self.weights))
        self.register_buffer("square", torch.zeros_like(self.weights))

    def minimize(self, loss: Tensor) -> None:
        """One step down the gradient of `loss`. Other parameters get no gradient, and `.grad` is not used."""
        if self._addresses != [parameter.data_ptr() for parameter in self.trained]:
            self._gather()  # they were copied or moved, and a step on `weights` would no longer reach them
        gradients = torch.autograd.grad(loss, self.trained, materialize_grads=True)
        pairs = zip(gradients, self._orders, strict=True)
        torch.cat([part.permute(order).reshape(-1) for part, order in pairs], out=self.gradient)
        excess = (
            (torch.linalg.vector_norm(self.gradient) / self.max_grad_norm).clamp_(min=1)
            if self.max_grad_norm
            else None
        )
        torch._fused_adam_(
            [self.weights],
            [self.gradient],
            [self.mean],
            [self.square],
            [],
            [self.count.add_(1)],
            lr=self.lr,
            beta1=0.9,
            beta2=0.999,
            weight_decay=0.0,
            eps=self.eps,
            amsgrad=False,
            maximize=False,
            grad_scale=excess,
        )

    def _gather(self) -> None:
        self.weights = self.trained[0].new_empty(sum(parameter.numel() for parameter in self.trained))
        self.gradient = torch.zeros_like(self.weights)
        for parameter, view in zip(self.trained, self._views(self.weights), strict=True):
            parameter.data = view.copy_(parameter.detach())
        self._addresses = [parameter.data_ptr() for parameter in self.trained]
        # Each parameter's axes in the order that they have in memory.
        self._orders = [sorted(range(x.ndim), key=x.stride, reverse=True) for x in self.trained]

    def _views(self, flat: Tensor) -> list[Tensor]:
        """Each parameter's part of `flat`, in the parameter's own memory layout."""
        offsets = accumulate((parameter.numel() for parameter in self.trained), initial=0)
        return [
            flat.as_strided(parameter.shape, torch.empty_like(parameter).stride(), offset)
            for parameter, offset in zip(self.trained, offsets, strict=False)
        ]
