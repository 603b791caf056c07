"""The network that acts, and the `Policy` through which collectors and agents run it."""

from typing import Any

import numpy as np
import torch
from torch import nn

from briskrl import devices
from briskrl.nn.heads import masked
from briskrl.nn.trunk import Trunk
from briskrl.nn.twin import Array, has_twin, portable, twin
from briskrl.tree import Tree


@portable
class Actor(nn.Module):
    """Raw observations to the actions that an environment takes, normaliser and action scaling included.

    `body` maps the trunk's features to outputs, and `head(outputs, rng)` maps those to `(action, extras)`:
    deterministically if `rng` is `None`.
    """

    def __init__(self, trunk: Trunk, body: nn.Module, head: Any, has_mask: bool = False) -> None:
        super().__init__()
        self.trunk, self.body, self.head = trunk, body, head
        self.has_mask = has_mask

    def forward(self, obs: Tree, state: Any = None) -> tuple[Tree, Any]:
        """The deterministic `(action, state)` in plain torch, for export. A first state is zeros."""
        action, _, state = self.act(obs, state, None, None)
        return action, state

    def outputs(self, features: Any, obs: Tree) -> Array:
        return masked(self.body(features), obs["action_mask"] if self.has_mask else None)

    def act(
        self, obs: Tree, state: Any, first: Any, rng: np.random.Generator | None
    ) -> tuple[Tree, dict[str, Tree], Any]:
        features, next_state = self.trunk(obs, state, first)
        action, extras = self.head(self.outputs(features, obs), rng)
        return action, extras if state is None else {**extras, "state": state}, next_state


class ActorPolicy:
    """Runs `module` with its live weights: in NumPy where it has a twin, else in torch on its own device.

    A recurrent policy's extras hold "state", as it was before each step and before `first` cleared it.
    """

    def __init__(self, module: Actor) -> None:
        self.module = module
        self._weight = next(module.parameters())
        self._address = 0
        self._twin: Actor | None = None
        self._modal = [part for part in module.modules() if _reads_mode(part)]

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the twin would no longer be a view of the copied weights.
        return type(self), (self.module,)

    def initial_state(self, n: int) -> Tree:
        core = self.module.trunk.core
        return None if core is None else np.zeros((n, core.state_size), np.float32)

    def act(
        self, obs: Tree, state: Tree, *, first: Any, deterministic: bool, rng: np.random.Generator
    ) -> tuple[Tree, dict[str, Tree], Tree]:
        # Weights that were moved, say to another device, have left the twin's views behind.
        if self._address != self._weight.data_ptr():
            self._address = self._weight.data_ptr()
            self._twin = twin(self.module) if has_twin(self.module) else None
        noise = None if deterministic else rng
        if self._twin is not None and isinstance(first, np.ndarray):
            return self._twin.act(obs, state, first, noise)
        in_numpy = isinstance(first, np.ndarray)
        obs, state, first = devices.to_torch((obs, state, first), self._weight.device)
        modes = [part.training for part in self._modal]
        try:
            for part in self._modal:
                part.training = False
            with torch.no_grad():
                result = self.module.act(obs, state, first, noise)
        finally:
            for part, mode in zip(self._modal, modes, strict=True):
                part.training = mode
        return devices.to_numpy(result) if in_numpy else result


def _reads_mode(module: nn.Module) -> bool:
    """Whether a module might act differently in eval mode, as dropout and BatchNorm do."""
    plain = nn.Linear | nn.Conv2d | nn.Sequential | nn.ModuleList | nn.ReLU | nn.Tanh | nn.Flatten
    return not isinstance(module, plain) and not type(module).__module__.startswith("briskrl.")
