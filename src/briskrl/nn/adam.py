"""Adam, with its state in a few flat tensors."""

from collections.abc import Callable, Iterable
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn

from briskrl.compiler import kernels


class Adam(nn.Module):
    """What `torch.optim.Adam` does, with clipping of the gradient's norm and with no synchronisation.

    `parameters` may be a function that lists them, such as `model.parameters` without the call. Layers that are
    added or replaced later are then trained too. Make it after moving them to their device.
    """

    lr: Tensor
    sizes: Tensor  # of each parameter's part of `mean` and `square`; 0 for one that has always been frozen
    count: Tensor
    mean: Tensor
    square: Tensor

    def __init__(
        self,
        parameters: Iterable[Tensor] | Callable[[], Iterable[Tensor]],
        lr: float,
        *,
        eps: float = 1e-8,
        max_grad_norm: float = 0.0,
    ) -> None:
        super().__init__()
        self.eps, self.max_grad_norm = eps, max_grad_norm
        self._source = list(parameters) if isinstance(parameters, Iterable) else parameters
        self._known: list[Tensor] = []
        self._sizes: list[int] = []
        if not (listed := self._listed()):
            raise ValueError("Adam got no parameters. Pass those of the network, as in `model.parameters()`.")
        zero = listed[0].new_zeros((), dtype=torch.float32)
        # A tensor, so that a compiled step follows a schedule: `optimizer.lr.fill_(value)`.
        self.register_buffer("lr", zero + lr, persistent=False)
        for name in ("sizes", "count", "mean", "square"):
            self.register_buffer(name, zero.new_zeros(0))
        self._follow()

    def minimize(self, loss: Tensor) -> None:
        """One step down the gradient of `loss`. Other parameters get no gradient, and `.grad` is not used.

        A parameter that is frozen, or that `loss` does not depend on, stays where it is.
        """
        self._follow()
        trained = [i for i, weight in enumerate(self._known) if weight.requires_grad]
        if not trained:
            return
        found = torch.autograd.grad(loss, [self._known[i] for i in trained], allow_unused=True)
        gradients = {i: gradient for i, gradient in zip(trained, found, strict=True) if gradient is not None}
        if not gradients:
            return
        weights = [self._known[i].detach() for i in gradients]
        flat = torch.cat(list(map(_flat, gradients.values(), weights)))
        if flat.dtype != torch.float32 or self.mean.dtype != torch.float32:
            raise _not_float32(flat.dtype if flat.dtype != torch.float32 else self.mean.dtype)
        excess = (
            (torch.linalg.vector_norm(flat) / self.max_grad_norm).clamp_(min=1)
            if self.max_grad_norm
            else None
        )
        state = self.mean.split(self._sizes), self.square.split(self._sizes), self.count.unbind()
        kernels.adam(
            [_in_memory_order(weight, weight).view(-1) for weight in weights],
            list(flat.split([self._sizes[i] for i in gradients])),
            *([parts[i] for i in gradients] for parts in state),
            lr=self.lr,
            eps=self.eps,
            scale=excess,
        )

    def _listed(self) -> list[Tensor]:
        listed = self._source() if callable(self._source) else self._source
        return list({id(weight): weight for weight in listed}.values())

    def _follow(self) -> None:
        """Gives a state of zeros to each trained parameter that has none."""
        listed = self._listed()
        for weight in listed:
            # The kernel takes a weight for one block of memory, which a slice of another tensor need not be.
            if weight.requires_grad and not weight.is_contiguous() and _has_gaps(weight.detach()):
                weight.data = weight.detach().clone()
        if list(map(id, listed)) == list(map(id, self._known)) and all(
            size == weight.numel() or not (size or weight.requires_grad)
            for weight, size in zip(listed, self._sizes, strict=True)
        ):
            return
        parts = zip(self.count, self.mean.split(self._sizes), self.square.split(self._sizes), strict=True)
        before = dict(zip(map(id, self._known), parts, strict=True)) if self._known else {}
        state = []
        for weight in listed:
            if weight.requires_grad and weight.dtype != torch.float32:
                raise _not_float32(weight.dtype)
            if id(weight) in before and len(before[id(weight)][1]) == weight.numel():
                state.append(before[id(weight)])
            else:
                zeros = self.lr.new_zeros(weight.numel() * weight.requires_grad)
                state.append((self.lr.new_zeros(()), zeros, zeros))
        counts, means, squares = zip(*state, strict=True)
        self.count, self.mean, self.square = torch.stack(counts), torch.cat(means), torch.cat(squares)
        self._known, self._sizes = listed, [len(mean) for mean in means]
        self.sizes = torch.tensor(self._sizes, device=self.lr.device)

    def _save_to_state_dict(self, *args: Any) -> None:
        self._follow()
        super()._save_to_state_dict(*args)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        listed = self._listed()
        if prefix + "count" in state and prefix + "sizes" not in state:
            # Format 1 has one count, and a state for exactly the parameters that are trained.
            sizes = torch.tensor([weight.numel() * weight.requires_grad for weight in listed])
            state[prefix + "sizes"], state[prefix + "count"] = (
                sizes,
                state[prefix + "count"].cpu() * (sizes > 0),
            )
            state[prefix + "count"] = state[prefix + "count"].to(state[prefix + "mean"].device)
        stored = state.get(prefix + "sizes", self.sizes).tolist()
        self._follow()
        whole = [weight.numel() for weight in listed]
        # Other parameters may have been frozen then. Anything else does not fit, as torch goes on to say.
        if stored != self._sizes and len(stored) == len(whole):
            fits = list(compress(stored, stored)) == list(compress(whole, stored))
            self._sizes = stored if fits else self._sizes
            self.mean, self.square = (self.lr.new_zeros(sum(self._sizes)) for _ in range(2))
        super()._load_from_state_dict(state, prefix, *args)


def _in_memory_order(x: Tensor, weight: Tensor) -> Tensor:
    """`x`, with its axes in the order that those of `weight` have in memory."""
    return x if weight.is_contiguous() else x.permute(sorted(range(x.ndim), key=weight.stride, reverse=True))


def _has_gaps(weight: Tensor) -> bool:
    return not _in_memory_order(weight, weight).is_contiguous()


def _flat(gradient: Tensor, weight: Tensor) -> Tensor:
    return _in_memory_order(gradient, weight).reshape(-1)


def _not_float32(dtype: torch.dtype) -> ValueError:
    return ValueError(f"The network has {dtype} parameters. Make them float32, with .float().")
