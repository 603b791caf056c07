"""The base of the algorithms. It keeps optimisers and added parts in order, and knows nothing of any update rule."""

import copy
import warnings
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, TypeAlias

import torch
from gymnasium import spaces
from torch import Tensor, nn

from briskrl.algos.settings import FIXED, Settings, builtin_value, scheduled
from briskrl.compiler import Step, is_recording
from briskrl.nn import Actor, ActorPolicy, Adam, Randomness, Target, Trunk
from briskrl.nn.optim import Optimizer, Parameters, TorchOptimizer
from briskrl.nn.trunk import Network

Metrics: TypeAlias = dict[str, Any]

_TORCH_OPTIMIZERS = "_torch_optimizers"  # their key in a `state_dict`


class Algorithm(nn.Module):
    """Optimisers from `make_optimizer` follow `settings` and `progress`, whenever one of the two is assigned.

    Once `device` is assigned, every part is moved there, and so are the parts that are assigned later.
    """

    settings: Any
    progress: float
    device: torch.device

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._scheduled: list[Optimizer] = []
        self._holders: dict[str, Any] | None = None  # see `_find_holders`
        self._metrics: Metrics = {}
        vars(self).update(settings=settings, progress=0.0)
        jit, name = builtin_value(settings, "jit"), f"The update of {type(self).__name__}"
        self._compiled_step = Step(self._gradient_step, jit, settings.cuda_graphs, name)

    def make_optimizer(self, parameters: Parameters, *, eps: float = 1e-8) -> Optimizer:
        """An optimiser with the settings `optimizer`, `lr`, `lr_schedule` and `max_grad_norm`. `eps` is for Adam."""
        make, lr = builtin_value(self.settings, "optimizer"), self.settings.lr
        optimizer = Adam(parameters, lr, eps=eps) if make is None else TorchOptimizer(make, parameters, lr)
        self._scheduled.append(optimizer)
        optimizer.max_grad_norm = self.settings.max_grad_norm
        self._follow_schedule()
        return optimizer

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "settings" and name in vars(self):
            _warn_of_fixed(self.settings, value)
            for optimizer in self._scheduled if value.max_grad_norm != self.settings.max_grad_norm else ():
                optimizer.max_grad_norm = value.max_grad_norm
        if name in ("settings", "progress"):
            vars(self)[name] = value
            return self._follow_schedule()
        super().__setattr__(name, value)
        if name == "device" or isinstance(value, nn.Module | nn.Parameter):
            self._move_parts()
        if isinstance(value, nn.Module | nn.Parameter | torch.optim.Optimizer | list | tuple | dict):
            vars(self)["_holders"] = None

    def _follow_schedule(self) -> None:
        for optimizer in vars(self).get("_scheduled", ()):
            optimizer.set_lr(scheduled(self.settings.lr_schedule, self.progress, self.settings.lr))

    def _move_parts(self) -> None:
        if "device" in vars(self):
            self.to(self.device)

    # The rest serves the built-in algorithms, which define `_gradient_step`.

    def _set_up(self, actor: Actor, device: torch.device, noise: Randomness | None = None) -> None:
        """`noise` is what the losses draw from."""
        self.device, self.policy = device, ActorPolicy(actor, jit=builtin_value(self.settings, "jit"))
        self._reseed = noise.continue_on if noise and device.type == "cuda" else None

    def _gradient_step(self, *args: Any) -> Metrics:
        raise NotImplementedError

    def _run_gradient_step(self, *args: Any) -> Metrics:
        """`_gradient_step` as a compiled step. It returns the latest value of every metric."""
        if self._holders is None:
            self._move_parts()
            self._find_holders()
        if self._reseed:
            self._reseed(self.device)
        self._metrics.update(self._compiled_step(*args))
        if getattr(self.settings, "prioritized", False):
            if "priority" not in self._metrics:
                raise ValueError(
                    'prioritized=True needs the metric "priority" from the loss: the size of each transition\'s '
                    "error. Return it, or pass on the metrics of the method that you override."
                )
            # A module's own way to assign would take a tenth of a small update.
            vars(self)["priority"] = self._metrics.pop("priority")
        return self._metrics.copy()

    def _evaluate(self, loss: Any, batch: Any) -> tuple[Tensor, Metrics]:
        """`loss(batch)`, checked, and with its metrics detached."""
        if self.settings.compile and not is_recording() and hasattr(loss, "__func__"):
            result = _compile(loss.__func__)(self, batch)
        else:
            result = loss(batch)
        value, metrics = result if isinstance(result, tuple) and len(result) == 2 else (None, None)
        if not (isinstance(value, Tensor) and value.numel() == 1 and isinstance(metrics, dict)):
            raise TypeError(
                f"{getattr(loss, '__qualname__', loss)} must return a scalar tensor and a dict of metrics, as in "
                "`return errors.mean(), {}`."
            )
        return value, {name: x.detach() if isinstance(x, Tensor) else x for name, x in metrics.items()}

    def _optimizer_with_added(self, parameters: Parameters, eps: float = 1e-8) -> Optimizer:
        """`make_optimizer` for `parameters` and for those that a subclass adds."""
        optimizer = self.make_optimizer(parameters, eps=eps)
        optimizer.added = self._added_parameters
        return optimizer

    def _added_parameters(self) -> list[Tensor]:
        """Those that no optimiser was given, be it a built-in one or a user's own, and that are no target's."""
        held = {id(weight) for holder in (self._holders or {}).values() for weight in _held_by(holder)}
        return [weight for weight in self.parameters() if id(weight) not in held]

    def _find_holders(self) -> dict[str, Any]:
        """Finds the optimisers and targets, by name. A compiled step cannot, for it would read every attribute."""
        holders = vars(self)["_holders"] = dict(_holders_in(self, "", set()))
        for optimizer in self._scheduled:
            optimizer.follow_parameters()
        return {name: holder for name, holder in holders.items() if isinstance(holder, torch.optim.Optimizer)}

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        super()._save_to_state_dict(state, prefix, *args)
        if found := self._find_holders():
            state[prefix + _TORCH_OPTIMIZERS] = {name: each.state_dict() for name, each in found.items()}

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        self._move_parts()
        stored = state.pop(prefix + _TORCH_OPTIMIZERS, {})
        for name, optimizer in self._find_holders().items():
            if name in stored:
                optimizer.load_state_dict(copy.deepcopy(stored[name]))  # Torch would share its tensors.
        super()._load_from_state_dict(state, prefix, *args)


def _holders_in(value: Any, name: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Optimizer | Target | torch.optim.Optimizer):
        yield name, value
    elif isinstance(value, nn.Module | dict | list | tuple) and id(value) not in seen:
        seen.add(id(value))
        if isinstance(value, nn.Module):
            value = {key: part for key, part in vars(value).items() if key != "_holders"}
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _holders_in(part, f"{name}.{key}" if name else str(key), seen)


def _held_by(holder: Any) -> Any:
    if isinstance(holder, torch.optim.Optimizer):
        return [weight for group in holder.param_groups for weight in group["params"]]
    return holder.given() if isinstance(holder, Optimizer) else holder.parameters()


def _warn_of_fixed(old: Settings, new: Settings) -> None:
    names = FIXED if old.learns_from == "rollouts" else (*FIXED, "gamma")  # which the replay buffer applies
    if fixed := [name for name in names if getattr(old, name, None) != getattr(new, name, None)]:
        warnings.warn(
            f"The new settings take effect, apart from {', '.join(fixed)}, which can only be set when training "
            "starts.",
            stacklevel=3,
        )


@lru_cache(64)
def _compile(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function)


def make_trunk(
    obs_space: spaces.Space[Any], action_space: spaces.Space[Any], settings: Settings, network: Network | None
) -> Trunk:
    memory: Any = {"recurrent": settings.recurrent, "recurrent_size": settings.recurrent_size}
    return Trunk(obs_space, action_space, network, normalize=settings.normalize_obs, **memory)
