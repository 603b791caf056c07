"""Optimisers that step down a loss: our own Adam, and any of torch's."""

import copy
import inspect
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from briskrl.compiler import kernels
from briskrl.errors import unknown

Parameters: TypeAlias = Iterable[Tensor] | Callable[[], Iterable[Tensor]]


class Optimizer(nn.Module):
    """`parameters` may be a function that lists them, such as `model.parameters` without the call.

    Layers that are added or replaced later are then trained too. Gradients that are longer than `max_grad_norm`
    are scaled down to it, unless it is 0.
    """

    base_lr: float | None = None  # what an algorithm's schedule starts from, if that is not the setting `lr`

    def __init__(self, parameters: Parameters, max_grad_norm: float) -> None:
        super().__init__()
        self.max_grad_norm = max_grad_norm
        self.given = partial(list, list(parameters)) if isinstance(parameters, Iterable) else parameters
        self.added: Callable[[], Iterable[Tensor]] = list  # by a subclass of an algorithm
        self.left_alone: Callable[[], Iterable[Tensor]] = list  # which another optimiser trains
        self._known: list[Tensor] = []
        if not self._listed():
            raise ValueError(
                "The optimiser got no parameters. Pass those of the network, as in `model.parameters()`."
            )

    def minimize(self, loss: Tensor, stepped: list[Tensor] | None = None) -> None:
        """Computes the gradient of `loss`, and takes one step. It replaces `zero_grad`, `backward` and `step`.

        Only this optimiser's parameters get a gradient, and nothing is left in `.grad`. A parameter that is frozen, or
        that `loss` does not depend on, is not changed.

        `stepped` is a list that several optimisers can share, so that no parameter is stepped twice. Parameters in the
        list are skipped, and those that this call changes are added to it.
        """
        self.follow_parameters()
        skipped = set(map(id, (*(stepped or ()), *self.left_alone())))
        trained = [
            i for i, weight in enumerate(self._known) if weight.requires_grad and id(weight) not in skipped
        ]
        if not loss.requires_grad and not any(weight.requires_grad for weight in self.given()):
            return  # Its own parameters are frozen, and the loss does not use any that a subclass has added.
        found = (
            torch.autograd.grad(loss, [self._known[i] for i in trained], allow_unused=True) if trained else ()
        )
        if gradients := {i: x for i, x in zip(trained, found, strict=True) if x is not None}:
            self._step(gradients)
        if stepped is not None:
            stepped.extend([self._known[i] for i in gradients])

    def set_lr(self, lr: float) -> None:
        raise NotImplementedError

    def follow_parameters(self) -> None:
        """Takes in the parameters that were added or replaced since the last call."""
        raise NotImplementedError

    def _step(self, gradients: dict[int, Tensor]) -> None:
        raise NotImplementedError

    def _listed(self) -> list[Tensor]:
        return list({id(weight): weight for weight in (*self.given(), *self.added())}.values())

    def _excess(self, gradient: Tensor) -> Tensor | None:
        """What all the gradients, given here as one vector, must be divided by."""
        if not self.max_grad_norm:
            return None
        return (torch.linalg.vector_norm(gradient) / self.max_grad_norm).clamp(min=1)


def optimizer_keys(algo: Any) -> set[str]:
    """The keys of an algorithm's `state_dict` that hold the state of its optimisers."""
    parts = algo.named_modules() if isinstance(algo, nn.Module) else ()
    return {key for name, x in parts if isinstance(x, Optimizer) for key in x.state_dict(prefix=f"{name}.")}


class Joint(Optimizer):
    """Optimisers with learning rates of their own, which share one backward pass and one limit of its norm."""

    parts: Any

    def __init__(self, *parts: Optimizer) -> None:
        super().__init__(partial(_given_to, parts), parts[0].max_grad_norm)
        self.parts, self.left_alone = nn.ModuleList(parts), parts[0].left_alone

    def set_lr(self, lr: float) -> None:
        """That of the first part. The others keep their own."""
        self.parts[0].set_lr(lr)

    def follow_parameters(self) -> None:
        for part in self.parts:
            part.follow_parameters()
        known = [weight for part in self.parts for weight in part._known]
        if list(map(id, known)) != list(map(id, self._known)):
            self._known = known

    def _step(self, gradients: dict[int, Tensor]) -> None:
        excess, start = self._excess(torch.cat([gradient.flatten() for gradient in gradients.values()])), 0
        for part in self.parts:
            own = {i - start: x for i, x in gradients.items() if 0 <= i - start < len(part._known)}
            if own:
                part._step(own if excess is None else {i: x / excess for i, x in own.items()})
            start += len(part._known)


def _given_to(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    return [weight for optimizer in optimizers for weight in optimizer.given()]


class TorchOptimizer(Optimizer):
    """`make(parameters, lr=lr)`, where `make` may also be the name of a class in `torch.optim`."""

    def __init__(
        self,
        make: Any,
        parameters: Parameters,
        lr: float,
        *,
        max_grad_norm: float = 0.0,
        weight_decay: float | None = None,
    ) -> None:
        super().__init__(parameters, max_grad_norm)
        self.make = _in_torch_optim(make) if isinstance(make, str) else make
        if weight_decay is not None and callable(self.make):
            try:
                inspect.signature(self.make).bind_partial(weight_decay=weight_decay)
            except TypeError:
                raise ValueError(
                    f"The optimizer {make!r} takes no argument weight_decay. Give it one, or leave the setting out."
                ) from None
            self.make = partial(self.make, weight_decay=weight_decay)
        self._first_lr = self._lr = lr
        self.optimizer: Any = None
        self.follow_parameters()

    def set_lr(self, lr: float) -> None:
        """Groups of parameters that `make` gave other learning rates keep their ratios."""
        self._lr = lr
        for group, first in zip(self.optimizer.param_groups, self._group_lrs, strict=True):
            group["lr"] = first * (lr / self._first_lr) if self._first_lr else lr

    def follow_parameters(self) -> None:
        listed, old = self._listed(), self.optimizer
        if list(map(id, listed)) == list(map(id, self._known)):
            return
        new = self.make(list(listed), lr=self._first_lr) if callable(self.make) else None
        if not isinstance(new, torch.optim.Optimizer):
            raise ValueError(
                "optimizer must be a class such as torch.optim.AdamW, its name, or a function that makes a torch "
                f"optimiser from (parameters, lr=), not {self.make!r}."
            )
        closure = inspect.signature(new.step).parameters.get("closure")
        if closure and closure.default is closure.empty:
            raise ValueError(
                f"{type(new).__name__} evaluates the loss several times in one step, and an update evaluates it "
                "once. Choose another optimizer."
            )
        new.state.update({weight: old.state[weight] for weight in listed if old and weight in old.state})
        self.optimizer, self._known = new, listed
        self._group_lrs = [group["lr"] for group in new.param_groups]
        self.set_lr(self._lr)

    def _step(self, gradients: dict[int, Tensor]) -> None:
        excess = self._excess(torch.cat([gradient.flatten() for gradient in gradients.values()]))
        before = [weight.grad for weight in self._known]  # which a user's own optimiser may be waiting for
        for i, weight in enumerate(self._known):
            weight.grad = gradients[i] / excess if i in gradients and excess is not None else gradients.get(i)
        self.optimizer.step()
        for weight, gradient in zip(self._known, before, strict=True):
            weight.grad = gradient

    def get_extra_state(self) -> dict[str, Any]:
        self.follow_parameters()
        return {"class": type(self.optimizer).__name__} | self.optimizer.state_dict()

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.follow_parameters()
        if state["class"] != (name := type(self.optimizer).__name__):
            raise ValueError(
                f"The checkpoint was trained with {state['class']}, not {name}. Pass the same optimizer that the run "
                "had."
            )
        self.optimizer.load_state_dict(copy.deepcopy(state))  # Torch would share its tensors.


def _in_torch_optim(name: str) -> Any:
    classes = {key: x for key, x in vars(torch.optim).items() if isinstance(x, type) and key != "Optimizer"}
    for key, found in classes.items():
        if key.lower() == name.strip().lower():
            return found
    raise unknown("optimizer", name, classes)


class Adam(Optimizer):
    """The default optimiser. It computes what `torch.optim.Adam` does, with its state in a few flat tensors.

    It never waits for a GPU. Call `minimize(loss)` to take a step.

    Args:
        parameters: The parameters to train, or a function that lists them, such as `model.parameters` without the call.
            With a function, layers that are added or replaced later are trained too.
        lr: The learning rate.
        eps: Adam's epsilon.
        max_grad_norm: The gradient is clipped to this norm. 0 turns clipping off.
        weight_decay: If given, the weights decay as in `torch.optim.AdamW`.
    """

    lr: Tensor
    sizes: Tensor  # of each parameter's part of `mean` and `square`; 0 for one that has always been frozen
    count: Tensor
    mean: Tensor
    square: Tensor

    def __init__(
        self,
        parameters: Parameters,
        lr: float,
        *,
        eps: float = 1e-8,
        max_grad_norm: float = 0.0,
        weight_decay: float | None = None,
    ) -> None:
        super().__init__(parameters, max_grad_norm)
        self.eps, self.weight_decay = eps, weight_decay
        self._sizes: list[int] = []
        zero = self._listed()[0].new_zeros((), dtype=torch.float32)
        # A tensor, so that a compiled step follows a schedule at no cost.
        self.register_buffer("lr", zero + lr, persistent=False)
        for name in ("sizes", "count", "mean", "square"):
            self.register_buffer(name, zero.new_zeros(0))
        self.follow_parameters()

    def set_lr(self, lr: float) -> None:
        """Changes the learning rate."""
        self.lr.fill_(lr)

    def _step(self, gradients: dict[int, Tensor]) -> None:
        weights = [self._known[i].detach() for i in gradients]
        flat = torch.cat(list(map(_flat, gradients.values(), weights)))
        if flat.dtype != torch.float32 or self.mean.dtype != torch.float32:
            raise _not_float32(flat.dtype if flat.dtype != torch.float32 else self.mean.dtype)
        if self.weight_decay:
            kept = 1 - self.lr * self.weight_decay
            for weight in weights:
                weight.mul_(kept)
        state = self.mean.split(self._sizes), self.square.split(self._sizes), self.count.unbind()
        kernels.adam(
            [_in_memory_order(weight, weight).view(-1) for weight in weights],
            list(flat.split([self._sizes[i] for i in gradients])),
            *([parts[i] for i in gradients] for parts in state),
            lr=self.lr,
            eps=self.eps,
            scale=self._excess(flat),
        )

    def follow_parameters(self) -> None:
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
        self.follow_parameters()
        super()._save_to_state_dict(*args)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        self.follow_parameters()
        sizes, count = prefix + "sizes", prefix + "count"
        if count in state and sizes not in state:
            # Format 1 has one count, and a state for exactly those given parameters that are trained.
            given = set(map(id, self.given()))
            state[sizes] = torch.tensor(
                [x.numel() * (x.requires_grad and id(x) in given) for x in self._known]
            )
            state[count] = state[count] * (state[sizes] > 0).to(state[count].device)
        stored = state.get(sizes, self.sizes).tolist()
        # Other parameters may have been frozen then. Anything else does not fit, as torch goes on to say.
        if stored != self._sizes and len(stored) == len(self._known):
            if all(size in (0, weight.numel()) for size, weight in zip(stored, self._known, strict=True)):
                self._sizes = stored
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
