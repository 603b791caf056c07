"""The network of DQN and Rainbow: a value, or a distribution of returns, for each discrete action."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from briskrl.nn.actor import Actor
from briskrl.nn.heads import masked, normal
from briskrl.nn.trunk import Trunk
from briskrl.tree import Tree


class NoisyLinear(nn.Module):
    """`mean` with factorised noise on its weights (Fortunato et al. 2018), read from `noise[..., start:end]`."""

    def __init__(self, mean: nn.Linear, start: int) -> None:
        super().__init__()
        self.mean, self.deviation = mean, nn.Linear(mean.in_features, mean.out_features)
        for weight in self.deviation.parameters():
            nn.init.constant_(weight, 0.5 * mean.in_features**-0.5)
        self.start, self.middle = start, start + mean.in_features
        self.end = self.middle + mean.out_features

    def forward(self, x: Tensor, noise: Tensor | None) -> Tensor:
        if noise is None:
            return self.mean(x)
        # Scaling inputs and outputs equals scaling each weight, and lets every row have noise of its own.
        inner, outer = noise[..., self.start : self.middle], noise[..., self.middle : self.end]
        return self.mean(x) + self.deviation(x * inner) * outer


class NoisyLayers(nn.Module):
    """An `mlp` with noise in each of its linear layers."""

    def __init__(self, layers: Any, start: int) -> None:
        super().__init__()
        if not isinstance(layers, nn.Sequential):
            raise ValueError(
                "Noisy layers need a network that returns features. Return those, or set noisy=False."
            )
        self.activations, self.linears = nn.ModuleList([*list(layers)[1::2], nn.Identity()]), nn.ModuleList()
        self.end = start
        for linear in list(layers)[::2]:
            self.linears.append(noisy := NoisyLinear(linear, self.end))  # type: ignore[arg-type]
            self.end = noisy.end

    def forward(self, x: Tensor, noise: Tensor | None = None) -> Tensor:
        for linear, activation in zip(self.linears, self.activations, strict=True):
            x = activation(linear(x, noise))
        return x


class QLayers(nn.Module):
    """Features to scores: values, `[batch, actions]`, or logits over a `support`, `[batch, actions, atoms]`."""

    support: Tensor

    def __init__(
        self,
        trunk: Trunk,
        actions: int,
        hidden: Sequence[int],
        activation: str,
        *,
        dueling: bool = False,
        noisy: bool = False,
        support: Tensor | None = None,
        layer_norm: bool = False,
    ) -> None:
        super().__init__()
        self.atoms = 1 if support is None else len(support)
        self.register_buffer("support", support, persistent=False)
        self.streams, self.noise_size = nn.ModuleList(), 0
        for name, size in ({"advantage": actions, "value": 1} if dueling else {"q": actions}).items():
            stream = trunk.branch(name, size * self.atoms, hidden, activation, layer_norm=layer_norm)
            if noisy:
                stream = NoisyLayers(stream, self.noise_size)
                self.noise_size = stream.end
            self.streams.append(stream)

    def forward(self, features: Any, noise: Tensor | None = None) -> Tensor:
        """`noise` is standard normal, `[noise_size]` or `[batch, noise_size]`. Without it there is none."""
        inputs = (features,) if noise is None else (features, noise.sign() * abs(noise) ** 0.5)
        outputs = [stream(*inputs) for stream in self.streams]
        if self.atoms > 1:
            outputs = [x.reshape(-1, x.shape[1] // self.atoms, self.atoms) for x in outputs]
        if len(outputs) == 1:
            return outputs[0]
        advantage, value = outputs
        return advantage + (value - advantage.mean(1)[:, None])

    def values(self, scores: Tensor) -> Tensor:
        """The expected return of each action, `[batch, actions]`."""
        if self.atoms == 1:
            return scores
        return (scores.softmax(2) * self.support).sum(2)


class QActor(Actor):
    """An `Actor` whose body is `QLayers`. With memory, its extras hold the "state" that each step began from."""

    body: Any

    def scores(self, obs: Tree, noise: Tensor | None, state: Any = None, first: Any = None) -> Tensor:
        return self.body(self.trunk(obs, state, first)[0], noise)

    def outputs(self, features: Any, obs: Tree, noise: Tensor | None = None) -> Tensor:
        q = self.body.values(self.body(features, noise))
        return masked(q, obs["action_mask"] if self.has_mask else None)

    def act(
        self, obs: Tree, state: Any, first: Any, rng: np.random.Generator | None
    ) -> tuple[Tree, dict[str, Tree], Any]:
        if state is not None and first is not None:
            state = torch.where(first[:, None], 0, state)
        features, next_state = self.trunk(obs, state)
        noise = None
        if rng is not None and self.body.noise_size:
            noise = normal(rng, (len(features), self.body.noise_size), features)
        action, _ = self.head(self.outputs(features, obs, noise), rng)
        return action, {} if state is None else {"state": state}, next_state
