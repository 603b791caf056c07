"""The heads of off-policy actors. Each is called as `head(outputs, rng)`, and explores only if given `rng`."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from briskrl import specs
from briskrl.nn.heads import _FORBIDDEN, _LOG_SQRT_2PI, Categorical, ToBox, drawn, normal


class EpsilonGreedy(nn.Module):
    """The action of the highest value, or with probability `epsilon` any that is not `masked` out."""

    epsilon: Tensor

    def __init__(self, space: spaces.Space[Any], epsilon: float = 1.0) -> None:
        super().__init__()
        self.to_action = Categorical(specs.of(space))
        self.size = self.to_action.size
        self.register_buffer("epsilon", torch.tensor(epsilon))

    def forward(self, q: Tensor, rng: np.random.Generator | None = None) -> tuple[Tensor, dict[str, Any]]:
        if rng is not None:
            draws = drawn(q, rng, "random", (len(q), 1 + self.size), np.float32)
            explores = draws[:, :1] < self.epsilon
            q = torch.where(explores & (q > _FORBIDDEN / 2), draws[:, 1:], q)
        return self.to_action(q.argmax(1)[:, None]), {}


class Deterministic(nn.Module):
    """`tanh` of the outputs, stretched to a Box. It explores by Gaussian noise, in units of half the Box's width."""

    deviation: Tensor

    def __init__(self, space: spaces.Box, deviation: float = 0.1) -> None:
        super().__init__()
        self.size, self.to_box = math.prod(space.shape), ToBox(space)
        self.register_buffer("deviation", torch.tensor(deviation))

    def forward(
        self, outputs: Tensor, rng: np.random.Generator | None = None
    ) -> tuple[Tensor, dict[str, Any]]:
        action = outputs.tanh()
        if rng is not None:
            action = action + self.deviation * normal(rng, action.shape, action)
        return self.to_box(action), {}


class SquashedGaussian(nn.Module):
    """`tanh` of a Gaussian, stretched to a Box. The outputs are the means, then the log deviations."""

    def __init__(self, space: spaces.Box) -> None:
        super().__init__()
        self.actions, self.to_box = math.prod(space.shape), ToBox(space)
        self.size = 2 * self.actions

    def forward(
        self, outputs: Tensor, rng: np.random.Generator | None = None
    ) -> tuple[Tensor, dict[str, Any]]:
        x, log_std = self._split(outputs)
        if rng is not None:
            x = x + log_std.exp() * normal(rng, x.shape, x)
        return self.to_box(x.tanh()), {}

    def sample(self, outputs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The action in [-1, 1] for standard normal `noise`, `[..., batch, actions]`, and its log-probability."""
        mean, log_std = self._split(outputs)
        x = torch.addcmul(mean, log_std.exp(), noise)
        # log(1 - tanh(x) ** 2) is 2 * (log 2 - log(exp(x) + exp(-x))), which stays finite where tanh rounds to 1.
        at_zero = -0.5 * noise.square() - (_LOG_SQRT_2PI + 2 * math.log(2))
        return x.tanh(), (at_zero - log_std).add(torch.logaddexp(x, -x), alpha=2).sum(-1)

    def _split(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        return outputs[:, : self.actions], outputs[:, self.actions :].clip(-20, 2)
