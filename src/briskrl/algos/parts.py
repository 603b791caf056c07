"""What every built-in algorithm makes from its settings in the same way."""

import warnings
from collections.abc import Callable
from functools import lru_cache, partial
from types import MethodType
from typing import Any

import torch
from gymnasium import spaces
from torch import nn

from briskrl.algos.settings import FIXED, Settings
from briskrl.compiler import Step, is_recording
from briskrl.nn import Actor, ActorPolicy, Trunk
from briskrl.nn.trunk import Network


def submodule(name: str) -> Any:
    """For one that is read at every update. Torch's own lookup starts with an exception, which takes microseconds."""

    def read(module: nn.Module) -> Any:
        if name not in module._modules:
            raise AttributeError(name)
        return module._modules[name]

    return property(read)


class Algorithm(nn.Module):
    """`update` calls `follow`, and then `step`, which is the compiled form of `_step`."""

    settings: Any

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.settings, self.progress = settings, 0.0
        self.step = Step(
            self._step, settings.jit, settings.cuda_graphs, f"The update of {type(self).__name__}"
        )
        self._followed: list[Any] = [settings, None]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("priority", "progress"):  # A module's own assignment costs a tenth of a small update.
            return object.__setattr__(self, name, value)
        super().__setattr__(name, value)

    def act_with(self, actor: Actor, device: torch.device) -> None:
        self.policy, self.device = ActorPolicy(actor, jit=self.settings.jit), device

    def follow(self) -> None:
        """Passes on what has changed since the last update: the settings, or the progress."""
        settings, progress = self._followed
        if self.settings is not settings:
            names = FIXED if settings.learns_from == "rollouts" else (*FIXED, "gamma")  # which replay applies
            if fixed := [x for x in names if getattr(settings, x, None) != getattr(self.settings, x, None)]:
                warnings.warn(
                    f"The new settings take effect, apart from {', '.join(fixed)}, which can only be set when "
                    "training starts.",
                    stacklevel=3,
                )
            self._take_settings()
        elif self.progress == progress:
            return
        self._follow_schedules()
        self._followed[:] = self.settings, self.progress

    def _take_settings(self) -> None:
        raise NotImplementedError

    def _follow_schedules(self) -> None:
        raise NotImplementedError

    def _step(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def compiled(self, loss: Callable[..., Any]) -> Callable[..., Any]:
        """With `compile=True`, `loss` under `torch.compile`, unless it is becoming part of native code."""
        if not self.settings.compile or is_recording():
            return loss
        return (
            partial(_compile(loss.__func__), loss.__self__)
            if isinstance(loss, MethodType)
            else _compile(loss)
        )


@lru_cache(64)
def _compile(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function)


def make_trunk(
    obs_space: spaces.Space[Any], action_space: spaces.Space[Any], settings: Settings, network: Network | None
) -> Trunk:
    memory: Any = {"recurrent": settings.recurrent, "recurrent_size": settings.recurrent_size}
    return Trunk(obs_space, action_space, network, normalize=settings.normalize_obs, **memory)
