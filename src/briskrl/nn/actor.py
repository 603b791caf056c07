"""The network that acts, and the `Policy` through which collectors and agents run it."""

from typing import Any

import numpy as np
import torch
from torch import nn

from briskrl import devices
from briskrl.nn.device_noise import DeviceNoise
from briskrl.nn.graphs import Graphed
from briskrl.nn.heads import masked
from briskrl.nn.modes import EvalMode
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
        self.keeps_features = False  # in the extras, for a learner that would have to compute them again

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
        if self.keeps_features:
            extras["features"] = features
        return action, extras if state is None else {**extras, "state": state}, next_state


class ActorPolicy:
    """Runs `module` with its live weights: in NumPy where it has a twin, else in torch on its own device.

    A recurrent policy's extras hold "state", as it was before each step and before `first` cleared it.
    With `cuda_graphs`, a module on CUDA is replayed from a graph.
    """

    def __init__(self, module: Actor, cuda_graphs: bool = False) -> None:
        self.module, self.cuda_graphs = module, cuda_graphs
        self._weights = list(module.parameters())
        self._addresses: list[int] = []
        self._twin: Actor | None = None
        self._eval_mode = EvalMode(module)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the twin would no longer be a view of the copied weights.
        return type(self), (self.module, self.cuda_graphs)

    def initial_state(self, n: int) -> Tree:
        core = self.module.trunk.core
        return None if core is None else np.zeros((n, core.state_size), np.float32)

    def act(
        self, obs: Tree, state: Tree, *, first: Any, deterministic: bool, rng: np.random.Generator
    ) -> tuple[Tree, dict[str, Tree], Tree]:
        # Weights that were moved, say to another device, have left the twin's views behind.
        if self._addresses != (addresses := list(map(torch.Tensor.data_ptr, self._weights))):
            self._addresses = addresses
            self._twin = twin(self.module) if has_twin(self.module) else None
            self._noise = DeviceNoise(self._weights[0].device) if self._weights[0].is_cuda else None
            self._act: Any = self.module.act
            if self._noise and self.cuda_graphs:
                self._act = Graphed(self._act, [self._noise.generator])
        noise: Any = None if deterministic else self._noise.following(rng) if self._noise else rng
        in_numpy = isinstance(first, np.ndarray)
        if in_numpy and self._twin is not None:
            return self._twin.act(obs, state, first, noise)
        obs, state, first = devices.to_torch((obs, state, first), self._weights[0].device)
        with self._eval_mode, torch.no_grad():
            result = self._act(obs, state, first, noise)
        return devices.to_numpy(result) if in_numpy else result
