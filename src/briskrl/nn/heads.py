"""From a network's outputs to actions. A head is called as `head(outputs, rng)`, and explores only if given `rng`.

`ActionHead` is a distribution over any nested numeric space, and the others serve the off-policy algorithms. Each
draws by adding noise to its outputs, so it needs no `torch.distributions` and can use the collector's generator.
"""

import math
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from briskrl import specs, tree
from briskrl.compiler import draw
from briskrl.devices import torch_dtype
from briskrl.nn.boxes import ToBox, is_bounded, warn_of_distant_bounds
from briskrl.nn.layers import check_width
from briskrl.spaces import OneHot, can_mask, choice_counts, observes_mask
from briskrl.tree import Tree

# Finite, so that a forbidden action's entropy term is 0 and not 0 * inf.
_FORBIDDEN = -1e30
_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


def masked(scores: Any, mask: Any) -> Any:
    """Returns logits or Q-values in which the actions where `mask` is 0 are so low that they are never chosen."""
    if mask is None:
        return scores
    if isinstance(scores, Tensor):
        return torch.where(mask != 0, scores, _FORBIDDEN)
    return np.where(mask != 0, scores, _FORBIDDEN)


def has_mask(obs_space: Any, action_space: spaces.Space[Any]) -> bool:
    """Whether the observations hold an `action_mask`. A mask that does not fit the action space raises an error."""
    if not observes_mask(obs_space):
        return False
    if not can_mask(obs_space["action_mask"], action_space):
        raise ValueError(
            f'obs["action_mask"] is {obs_space["action_mask"]}, which cannot mask {action_space}. A mask '
            "is one flat array with an entry for each choice of a Discrete, MultiDiscrete or OneHot action space."
        )
    return True


def drawn(like: Tensor, rng: np.random.Generator, method: str, *args: Any) -> Tensor:
    """`rng.method(*args)`, with the dtype and device of `like`."""
    return draw(rng, method, *args).to(like)


def normal(rng: np.random.Generator, shape: tuple[int, ...], like: Tensor) -> Tensor:
    return drawn(like, rng, "standard_normal", tuple(shape), np.float32)


class Categorical(nn.Module):
    """A Discrete, MultiDiscrete, MultiBinary or OneHot. A sample is `[batch, variables]`."""

    choices: Tensor
    columns: Tensor
    real: Tensor
    start: Tensor

    def __init__(self, leaf: specs.Leaf) -> None:
        super().__init__()
        counts = torch.from_numpy(choice_counts(leaf.space))
        check_width(len(counts) * int(counts.max()), "action", leaf)
        self.size, self.grid = int(counts.sum()), (-1, len(counts), int(counts.max()))
        self.ragged = bool(counts.min() < counts.max())
        self.shape, self.dtype, self.one_hot = (
            (-1, *leaf.shape),
            torch_dtype(leaf.dtype),
            isinstance(leaf.space, OneHot),
        )
        choices = torch.arange(self.grid[2])
        real = choices < counts[:, None]
        columns = ((counts.cumsum(0) - counts)[:, None] + choices) * real
        start = torch.from_numpy(np.array(getattr(leaf.space, "start", 0)).astype(np.int64).ravel())
        for name, value in {"choices": choices, "columns": columns, "real": real, "start": start}.items():
            self.register_buffer(name, value, persistent=False)

    def logits(self, outputs: Tensor) -> Tensor:
        """`[batch, variables, choices]`, padded where a variable has fewer choices than another."""
        return masked(outputs[:, self.columns], self.real) if self.ragged else outputs.reshape(self.grid)

    def sample(self, outputs: Tensor, rng: np.random.Generator | None) -> Tensor:
        if rng is not None:
            outputs = outputs + drawn(outputs, rng, "gumbel", 0.0, 1.0, tuple(outputs.shape))
        return self.logits(outputs).argmax(-1)

    def forward(self, sample: Tensor) -> Tensor:
        action = sample == self.choices if self.one_hot else sample + self.start
        return action.to(self.dtype).reshape(self.shape)

    def inverse(self, action: Tensor) -> Tensor:
        action = action.long().reshape(len(action), -1)
        return action.argmax(1, keepdim=True) if self.one_hot else action - self.start

    def log_prob(self, outputs: Tensor, sample: Tensor) -> Tensor:
        return self.logits(outputs).log_softmax(-1).gather(-1, sample[..., None]).sum((1, 2))

    def entropy(self, outputs: Tensor) -> Tensor:
        log_probs = self.logits(outputs).log_softmax(-1)
        return -(log_probs.exp() * log_probs).sum((1, 2))


class Gaussian(nn.Module):
    """A Box, with a learned deviation that does not depend on the state. A sample is not yet clipped."""

    def __init__(self, space: spaces.Box, log_std: float) -> None:
        super().__init__()
        self.size = math.prod(space.shape)
        self.log_std = nn.Parameter(torch.full((self.size,), float(log_std)))
        self.to_box = ToBox(space)

    def distribution(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the log deviation."""
        return outputs, self.log_std

    def sample(self, outputs: Tensor, rng: np.random.Generator | None) -> Tensor:
        mean, log_std = self.distribution(outputs)
        if rng is None:
            return mean
        return mean + log_std.exp() * normal(rng, mean.shape, mean)

    def forward(self, sample: Tensor) -> Tensor:
        return self.to_box(sample)

    def inverse(self, action: Tensor) -> Tensor:
        return self.to_box.inverse(action)

    def log_prob(self, outputs: Tensor, sample: Tensor) -> Tensor:
        mean, log_std = self.distribution(outputs)
        distance = ((sample - mean) / log_std.exp()).square().sum(1)
        return -0.5 * distance - (log_std.sum() + self.size * _LOG_SQRT_2PI)

    def entropy(self, outputs: Tensor) -> Tensor:
        _, log_std = self.distribution(outputs)
        return (log_std.sum() + self.size * (0.5 + _LOG_SQRT_2PI)).expand(len(outputs))


class TanhMeanGaussian(Gaussian):
    """`tanh` keeps the mean within the Box, and the log deviation counts only from -5 to 2."""

    def distribution(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        return outputs.tanh(), self.log_std.clip(-5, 2)


class ActionHead(nn.Module):
    """Turns a network's outputs into a distribution over any numeric action space, as PPO needs.

    Discrete actions get a categorical distribution, and a Box gets a Gaussian. The parts of a `Dict` or `Tuple` are
    independent. The network must output `head.size` numbers for each observation.

    Args:
        space: The action space.
        log_std: The initial log standard deviation of a Gaussian, which is then learned.
        tanh_mean: Whether the mean of each Box that has finite bounds passes through `tanh`.
    """

    parts: Any

    def __init__(self, space: spaces.Space[Any], log_std: float = 0.0, tanh_mean: bool = False) -> None:
        super().__init__()
        self.layout = specs.of(check_action_space(space))
        self.parts = nn.ModuleList(
            _distribution(leaf, log_std, tanh_mean) for leaf in tree.leaves(self.layout)
        )
        edges = [0, *accumulate(part.size for part in self.parts)]
        self.size, self.spans = edges[-1], list(pairwise(edges))

    def forward(
        self, outputs: Tensor, rng: np.random.Generator | None = None
    ) -> tuple[Tree, dict[str, Tree]]:
        """Draws actions, or takes the likeliest ones if `rng` is `None`.

        Returns the actions, and a dict with the "outputs" and the "sample" that `log_prob` takes.
        """
        actions, samples = [], []
        for part, own in self._split(outputs):
            samples.append(part.sample(own, rng))
            actions.append(part(samples[-1]))
        return tree.unflatten(self.layout, actions), {"outputs": outputs, "sample": tuple(samples)}

    def sample_of(self, action: Tree) -> tuple[Tensor, ...]:
        """Converts a batch of the environment's actions into the `sample` that `log_prob` takes."""
        pairs = zip(self.parts, tree.leaves(self.layout), strict=True)
        return tuple(part.inverse(leaf.pick(action, "action")) for part, leaf in pairs)

    def log_prob(self, outputs: Tensor, sample: tuple[Tensor, ...]) -> Tensor:
        """Returns the log-probability of each sample, `[batch]`. A sample is an action before scaling and clipping."""
        pairs = zip(self._split(outputs), sample, strict=True)
        first, *others = [part.log_prob(own, taken) for (part, own), taken in pairs]
        return sum(others, first)

    def entropy(self, outputs: Tensor) -> Tensor:
        """Returns the entropy of each distribution, `[batch]`."""
        first, *others = [part.entropy(own) for part, own in self._split(outputs)]
        return sum(others, first)

    def _split(self, outputs: Tensor) -> list[tuple[Any, Tensor]]:
        if len(self.spans) == 1:
            return [(self.parts[0], outputs)]
        return [(part, outputs[:, a:b]) for part, (a, b) in zip(self.parts, self.spans, strict=True)]


def check_action_space(space: spaces.Space[Any]) -> spaces.Space[Any]:
    """`space`, if a network can produce each of its parts."""
    if not (leaves := tree.leaves(specs.of(space))):
        raise ValueError(
            f"The action space {space} is empty, so there is nothing to learn. Give the environment at least one "
            "action."
        )
    for leaf in leaves:
        if not leaf.numeric:
            fault = f"a {type(leaf.space).__name__}"
        elif leaf.dtype.type is np.longdouble:
            fault = "a Box of long doubles"
        elif not leaf.nbytes:
            fault = f"an empty {type(leaf.space).__name__}"
        else:
            continue
        raise ValueError(
            f"{tree.name('action', leaf.path)} is {fault}, which no built-in algorithm can produce. Give the "
            "environment a Box, Discrete, MultiDiscrete or MultiBinary of up to 64 bits there, or leave that part "
            "out, with a wrapper such as gymnasium.wrappers.TransformAction."
        )
    return space


def _distribution(leaf: specs.Leaf, log_std: float, tanh_mean: bool) -> nn.Module:
    if not isinstance(leaf.space, spaces.Box):
        return Categorical(leaf)
    warn_of_distant_bounds(leaf.space, tree.name("action", leaf.path))
    return (TanhMeanGaussian if tanh_mean and is_bounded(leaf.space).all() else Gaussian)(leaf.space, log_std)


class EpsilonGreedy(nn.Module):
    """DQN's head: it takes the action with the highest Q-value, or with probability `epsilon` a random one.

    A random action is never one that `masked` has forbidden.
    """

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
    """The head of DDPG and TD3: it applies `tanh` to the outputs, and scales them to the bounds of a Box.

    It explores by adding Gaussian noise before the scaling. A `deviation` of 1 is therefore half the width of the Box.
    """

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
    """SAC's head: it draws from a Gaussian, applies `tanh`, and scales the result to the bounds of a Box.

    The network must output the means, followed by the log standard deviations.
    """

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
        """Returns a reparameterised action from -1 to 1, and its log-probability.

        `noise` is standard normal, with the shape `[..., batch, actions]`.
        """
        mean, log_std = self._split(outputs)
        x = mean + log_std.exp() * noise
        log_density = -0.5 * noise.square() - log_std - _LOG_SQRT_2PI
        # This is log(1 - tanh(x) ** 2), in a form that stays finite where tanh rounds to 1.
        log_slope = 2 * (math.log(2) - torch.logaddexp(x, -x))
        return x.tanh(), (log_density - log_slope).sum(-1)

    def _split(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        return outputs[:, : self.actions], outputs[:, self.actions :].clip(-20, 2)
