"""The base of the algorithms. It keeps optimisers and added parts in order, and knows nothing of any update rule."""

import copy
import warnings
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from operator import attrgetter
from typing import Any, TypeAlias

import torch
from gymnasium import spaces
from torch import Tensor, nn

from briskrl import devices, specs, tree
from briskrl.algos.settings import FIXED, Settings, builtin_default, builtin_names, builtin_value, scheduled
from briskrl.compiler import Step, is_recording
from briskrl.errors import unknown
from briskrl.nn import Actor, ActorPolicy, Adam, Randomness, Target, Trunk
from briskrl.nn.optim import Optimizer, Parameters, TorchOptimizer
from briskrl.nn.trunk import Network

Metrics: TypeAlias = dict[str, Any]

_TORCH_OPTIMIZERS = "_torch_optimizers"  # their key in a `state_dict`
_HOLDERS = "_Algorithm__holders"


class Algorithm(nn.Module):
    """The base class of the algorithms. It is a `torch.nn.Module` that also manages optimisers and the device.

    Attributes:
        settings: The algorithm's settings. If you assign new ones, the optimisers from `make_optimizer` follow them.
        progress: The share of the run that is done, from 0 to 1. Assigning it updates the scheduled learning rates.
        device: Once you assign it, every module and parameter is moved there, including those that you add later.
    """

    settings: Any
    progress: float
    device: torch.device
    _optimizer_names: tuple[str, ...] = ()  # where a built-in algorithm has its optimisers
    _progress_reached = 0.0  # before the run was resumed

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        # These names are mangled, so that a subclass may have its own of the same names.
        self.__scheduled: list[Optimizer] = []
        self.settings, self.progress = settings, 0.0
        self.__holders: tuple[Any, ...] | None = None  # see `_find_holders`
        jit, name = builtin_value(settings, "jit"), f"The update of {type(self).__name__}"
        self._compiled_step = Step(self._gradient_step, jit, settings.cuda_graphs, name)

    def exploration_progress(self) -> float:
        """Returns the progress by which to schedule exploration.

        It equals `progress`, except that it does not go back when a run is resumed with a higher total of steps.
        """
        return max(self.progress, self._progress_reached)

    def make_optimizer(
        self, parameters: Parameters, *, eps: float = 1e-8, lr: float | None = None
    ) -> Optimizer:
        """Makes an optimiser for `parameters`. Call its `minimize(loss)` to take a gradient step.

        It follows the settings `optimizer`, `lr`, `lr_schedule`, `weight_decay` and `max_grad_norm`. `eps` is Adam's
        epsilon. If `lr` is given, it replaces the setting of that name.
        """
        make, decay = (builtin_value(self.settings, name) for name in ("optimizer", "weight_decay"))
        first = self.settings.lr if lr is None else lr
        kind = partial(Adam, eps=eps) if make is None else partial(TorchOptimizer, make)
        optimizer: Optimizer = kind(parameters, first, weight_decay=decay)
        self.__scheduled.append(optimizer)
        optimizer.max_grad_norm, optimizer.base_lr = self.settings.max_grad_norm, lr
        optimizer.set_lr(scheduled(self.settings.lr_schedule, self.progress, first))
        return optimizer

    def __setattr__(self, name: str, value: Any) -> None:
        if _HOLDERS not in vars(self):  # The constructor has not got that far.
            return super().__setattr__(name, value)
        if name == "settings":
            _warn_of_fixed(self.settings, value)
            for optimizer in self._optimizers() if value.max_grad_norm != self.settings.max_grad_norm else ():
                optimizer.max_grad_norm = value.max_grad_norm
        if name in ("settings", "progress"):
            vars(self)[name] = value
            for optimizer in self._optimizers():
                lr = self.settings.lr if optimizer.base_lr is None else optimizer.base_lr
                optimizer.set_lr(scheduled(self.settings.lr_schedule, self.progress, lr))
            return
        is_part = isinstance(value, nn.Module | nn.Parameter)
        if is_part or any(_holders_in([value, vars(self).get(name)], name, set())):
            vars(self)[_HOLDERS] = None
        super().__setattr__(name, value)
        if is_part or name == "device":
            self._move_parts()

    def _optimizers(self) -> set[Optimizer]:
        """Those from `make_optimizer`, and any that a subclass has put in the place of a built-in one."""
        placed = (attrgetter(name)(self) for name in self._optimizer_names)
        return {*self.__scheduled, *(each for each in placed if isinstance(each, Optimizer))}

    def _move_parts(self) -> None:
        if "device" in vars(self):
            self.to(self.device)

    # The rest serves the built-in algorithms, which define `_gradient_step`.

    def _set_up(self, actor: Actor, device: torch.device, noise: Randomness | None = None) -> None:
        """`noise` is what the losses draw from."""
        self.device, self.policy = device, ActorPolicy(actor, jit=builtin_value(self.settings, "jit"))
        self._reseed = noise.continue_on if noise and device.type == "cuda" else None
        if builtin_value(self.settings, "precision") == "bfloat16" and not devices.has_bfloat16(device):
            warnings.warn(
                f'This {device.type} device has no instructions for bfloat16, so precision="bfloat16" is much '
                'slower than "float32" here.',
                stacklevel=2,
            )

    def _gradient_step(self, *args: Any) -> Metrics:
        raise NotImplementedError

    def _run_gradient_step(self, *args: Any) -> Metrics:
        """`_gradient_step` as a compiled step."""
        if self.__holders is None:
            self._find_holders()
        if self._reseed:
            self._reseed(self.device)
        metrics = self._compiled_step(*args)
        if "priority" in metrics and getattr(self.settings, "prioritized", False):
            # A module's own way to assign would take a tenth of a small update.
            vars(self)["priority"] = metrics.pop("priority")
        return metrics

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

    def _optimizer_with_added(
        self, parameters: Parameters, eps: float = 1e-8, lr: float | None = None
    ) -> Optimizer:
        """`make_optimizer` for `parameters` and for those that a subclass adds."""
        optimizer = self.make_optimizer(parameters, eps=eps, lr=lr)
        optimizer.added, optimizer.left_alone = self._added_parameters, self._left_alone
        return optimizer

    def _added_parameters(self) -> list[Tensor]:
        """Those that none of briskrl's optimisers was given, and that are no target's."""
        ours = {id(weight) for weight in self._held_by(Optimizer | Target)}
        return [weight for weight in self.parameters() if id(weight) not in ours]

    def _left_alone(self) -> list[Tensor]:
        """The added ones in a torch optimiser. They stay in our checkpoints, since it may be made at any time."""
        theirs = {id(weight) for weight in self._held_by(torch.optim.Optimizer)}
        return [weight for weight in self._added_parameters() if id(weight) in theirs] if theirs else []

    def _held_by(self, kind: Any) -> list[Tensor]:
        if self.__holders is None:
            self._find_holders()
        return [x for holder in self.__holders or () if isinstance(holder, kind) for x in _weights_of(holder)]

    def _find_holders(self) -> dict[str, Any]:
        """Finds the optimisers and targets, by name. A compiled step cannot, for it would read every attribute."""
        self._move_parts()
        holders = dict(_holders_in(self, "", set()))
        if tuple(holders.values()) != self.__holders:
            vars(self)[_HOLDERS] = tuple(holders.values())  # Only then, since the step is compiled again.
        # Now, since a step that changed an optimiser's list would run as plain torch, and round differently.
        for optimizer in self._optimizers():
            optimizer.follow_parameters()
        return {name: holder for name, holder in holders.items() if isinstance(holder, torch.optim.Optimizer)}

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        super()._save_to_state_dict(state, prefix, *args)
        if found := self._find_holders():
            state[prefix + _TORCH_OPTIMIZERS] = {name: each.state_dict() for name, each in found.items()}

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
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
            value = {key: part for key, part in vars(value).items() if key != _HOLDERS}
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _holders_in(part, f"{name}.{key}" if name else str(key), seen)


def _weights_of(holder: Any) -> Any:
    if isinstance(holder, torch.optim.Optimizer):
        return [weight for group in holder.param_groups for weight in group["params"]]
    return holder.given() if isinstance(holder, Optimizer) else holder.parameters()


def _warn_of_fixed(old: Settings, new: Settings) -> None:
    names = FIXED if old.learns_from == "rollouts" else (*FIXED, "gamma")  # which the replay buffer applies
    changed = (name for name in names if getattr(old, name, None) != getattr(new, name, None))
    if fixed := builtin_names(type(new), changed):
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
    """The actor's trunk, which leaves out the `critic_keys`."""
    options: Any = {"recurrent": settings.recurrent, "recurrent_size": settings.recurrent_size}
    options["precision"] = builtin_value(settings, "precision")
    if keys := builtin_value(settings, "critic_keys"):
        _check_critic_keys(keys, obs_space)
    trunk = Trunk(obs_space, action_space, network, normalize=settings.normalize_obs, ignored=keys, **options)
    for name in ("layer_norm", "critic_keys", "critic_hidden", "critic_lr") if trunk.shapes else ():
        if builtin_value(settings, name) != builtin_default(name):
            raise ValueError(
                f"{name} needs a network that returns features, not a dict of outputs. Return features of shape "
                f"[batch, n], or pass {name}={builtin_default(name)!r}."
            )
    if builtin_value(settings, "layer_norm") and not (
        settings.hidden or builtin_value(settings, "critic_hidden")
    ):
        raise ValueError(
            "layer_norm applies to the hidden layers, and there are none. Set hidden too, or pass layer_norm=False."
        )
    return trunk


def _check_critic_keys(keys: tuple[str, ...], obs_space: spaces.Space[Any]) -> None:
    if not isinstance(obs_space, spaces.Dict):
        raise ValueError(
            f"critic_keys needs a Dict observation space, and this environment has {obs_space}. To move entries of "
            "`info` into the observation, pass wrappers=[briskrl.wrappers.ObserveInfo([...])]."
        )
    for key in keys:
        if key not in obs_space.spaces:
            raise unknown("key in critic_keys:", key, map(str, obs_space))
    for leaf in tree.leaves(specs.of(obs_space)):
        if leaf.path[0] in keys and not leaf.numeric:
            raise ValueError(
                f"{tree.name('obs', leaf.path)} is a {type(leaf.space).__name__}, and critic_keys go through the "
                "default encoder, which takes only numbers. Turn it into numbers, or drop it, with a wrapper."
            )
    if "action_mask" in keys or set(keys) == set(obs_space):
        what = "action_mask" if "action_mask" in keys else "at least one key"
        raise ValueError(
            f"The policy needs {what} of the observation, but critic_keys hides it. Take it out of critic_keys."
        )


def make_critic_trunk(trunk: Trunk, obs_space: Any, action_space: Any, settings: Settings) -> Trunk | None:
    """The default encoder of the keys that the actor's `trunk` ignores, if there are any."""
    if not trunk.ignored:
        return None
    others = [key for key in obs_space if key not in trunk.ignored]
    return Trunk(obs_space, action_space, normalize=settings.normalize_obs, ignored=others)
