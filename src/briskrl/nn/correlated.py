"""Exploration noise that is correlated in time."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from briskrl.compiler import Mode
from briskrl.nn.actor import Actor, ActorPolicy
from briskrl.nn.heads import normal
from briskrl.tree import Tree


class _Drawn(NamedTuple):
    """Stands in for a generator, and gives a head the noise that was drawn for it."""

    noise: Tensor

    def standard_normal(self, size: tuple[int, ...], dtype: Any) -> Tensor:
        return self.noise


class CorrelatedPolicy(ActorPolicy):
    """An actor whose standard normal noise follows an Ornstein-Uhlenbeck process, which starts anew in each episode.

    The noise is the policy's state, so a collector keeps it for each environment, and saves it.
    """

    def __init__(self, module: Actor, cuda_graphs: bool, jit: Mode, correlation: float) -> None:
        super().__init__(module, cuda_graphs, jit)
        # These weights keep the variance at 1.
        self.correlation, self.renewal = correlation, math.sqrt(1 - correlation**2)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.module, self.cuda_graphs, self.step.mode, self.correlation)

    def initial_state(self, n: int) -> Tree:
        return np.zeros((n, len(self.module.head.to_box.centre)), np.float32)

    def _act(self, obs: Tree, state: Any, first: Any, rng: Any) -> Any:
        if rng is not None:
            fresh = normal(rng, state.shape, state)
            state = torch.where(first[:, None], fresh, self.correlation * state + self.renewal * fresh)
            rng = _Drawn(state)
        action, extras, _ = super()._act(obs, None, first, rng)
        return action, extras, state
