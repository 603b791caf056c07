"""Running statistics that keep a network's inputs and targets near unit scale."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from briskrl import specs, tree
from briskrl.collect.rollout import Rollout
from briskrl.returns import gae
from briskrl.spaces import UNNAMED_KEY, is_grid, is_image
from briskrl.tree import Tree

LIMIT = 10.0  # standard deviations
_LARGEST_IN_UNITS = 1e12


class Standardize(nn.Module):
    """Subtracts the mean and divides by the standard deviation of everything given to `update`.

    The statistics are float32, which every device has. Two things keep them exact for values far from 0. If those are
    `precise`, they are measured from `origin`, the first of them, before they are rounded. And `var` is in squares of
    `unit`, which is 1 unless that would overflow.
    """

    count: Tensor
    origin: Tensor
    unit: Tensor
    mean: Tensor
    var: Tensor
    scale: Tensor

    def __init__(self, shape: tuple[int, ...], precise: bool = False) -> None:
        super().__init__()
        self.precise = precise
        self.register_buffer("count", torch.tensor(0))
        for name, start in {"origin": 0.0, "unit": 1.0, "mean": 0.0, "var": 1.0, "scale": 1.0}.items():
            self.register_buffer(name, torch.full(shape, start))

    def forward(self, x: Tensor) -> Tensor:
        return ((self._from_origin(x) - self.mean) * self.scale).clip(-LIMIT, LIMIT)

    def update(self, x: Tensor) -> None:
        """Merges in a batch (Chan et al. 1979)."""
        if self.precise:
            self.origin.copy_(torch.where(self.count == 0, x[0].float(), self.origin))
        x = self._from_origin(x)
        unit = torch.maximum(self.unit, x.abs().amax(0) / _LARGEST_IN_UNITS)
        var, mean = torch.var_mean(x / unit, 0, correction=0)
        self.count += len(x)
        share, shift = len(x) / self.count, mean - self.mean / unit
        self.var.copy_((1 - share) * (self.var * (self.unit / unit) ** 2 + share * shift**2) + share * var)
        self.mean += share * shift * unit
        self.unit.copy_(unit)
        self.scale.copy_((self.var + 1e-8).rsqrt() / unit)

    def _from_origin(self, x: Tensor) -> Tensor:
        if not self.precise:
            return x.float()
        # MPS has no float64.
        return ((x if x.is_floating_point() or x.device.type == "mps" else x.double()) - self.origin).float()

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        if (mean := state.get(prefix + "mean")) is not None:  # Older checkpoints lack these two.
            state.setdefault(prefix + "origin", torch.zeros_like(mean))
            state.setdefault(prefix + "unit", torch.ones_like(mean))
        super()._load_from_state_dict(state, prefix, *args)


class Float32(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.float()


class ObsNormalizer(nn.Module):
    """Standardises observations by their running mean and standard deviation.

    It applies to each Box that is not an image. If it is not `enabled`, it only converts them to float32.
    With `grids`, it also standardises the small images and binary arrays that the default encoder takes for grids.
    """

    learning = True  # If not, `update` does nothing.

    def __init__(self, space: spaces.Space[Any], enabled: bool = True, *, grids: bool = False) -> None:
        super().__init__()
        self.parts = nn.ModuleList()

        def add(leaf: specs.Leaf) -> int:
            as_grid = enabled and grids and is_grid(leaf.space)
            if as_grid or (isinstance(leaf.space, spaces.Box) and not is_image(leaf.space)):
                precise = not np.can_cast(leaf.dtype, np.float32)
                self.parts.append(Standardize(leaf.shape, precise) if enabled and leaf.nbytes else Float32())
            else:
                self.parts.append(nn.Identity())
            return len(self.parts) - 1

        self.layout = tree.map(add, specs.of(space))

    def forward(self, obs: Tree) -> Tree:
        obs = self._own(obs)
        if self.layout == 0:
            return self.parts[0](obs)
        return tree.map(lambda index, leaf: self.parts[index](leaf), self.layout, obs)

    def update(self, obs: Tree, rows: Any = slice(None)) -> None:
        """Adds a batch of observations, as tensors, to the statistics. `rows` selects a part of the batch."""

        def update(index: int, leaf: Tensor) -> None:
            if isinstance(part := self.parts[index], Standardize):
                # Torch cannot index uint16, and MPS has no float64.
                widen = not (leaf.is_floating_point() or leaf.is_mps)
                part.update((leaf.double() if widen else leaf)[rows])

        if self.learning:
            tree.map(update, self.layout, self._own(obs))

    def _own(self, obs: Tree) -> Tree:
        """An agent's observation that is no dict comes inside one, while critics see the environment's state."""
        return obs[UNNAMED_KEY] if isinstance(obs, dict) and not isinstance(self.layout, dict) else obs


class ReturnNormalizer(nn.Module):
    """Divides rewards by the standard deviation of their discounted running sum (Engstrom et al. 2020)."""

    def __init__(self, gamma: float) -> None:
        super().__init__()
        self.gamma = gamma
        self.sums = Standardize(())
        self.carried = torch.zeros(0)  # each environment's sum at the end of its last rollout

    def forward(self, rollout: Rollout) -> Tensor:
        """Adds a rollout of tensors to the statistics, and returns its rewards scaled."""
        reward = rollout.reward.float()
        ids = rollout.env_ids if rollout.agents is None else np.arange(rollout.num_envs)
        missing = max(int(np.max(ids)) + 1 - len(self.carried), 0)
        self.carried = nn.functional.pad(self.carried.to(reward.device), (0, missing))
        columns = torch.tensor(ids, device=reward.device)
        zero, before = torch.zeros_like(reward), torch.zeros_like(reward)
        before[-1] = self.carried[columns]
        # A running sum is a return with time reversed, in which an episode's start is its end.
        starts, gamma = rollout.first.flip(0), self.gamma
        if rollout.padding is not None:  # No time passes there.
            gamma = np.where(np.arange(rollout.steps)[::-1, None] < rollout.padding, 1, gamma)  # type: ignore[assignment]
        _, sums = gae(reward.flip(0), zero, before, starts, torch.zeros_like(starts), gamma=gamma, lam=1.0)
        self.carried[columns] = sums[0]
        self.sums.update(sums[rollout.valid.flip(0)])
        return (reward * self.sums.scale).clip(-LIMIT, LIMIT)

    def get_extra_state(self) -> Tensor:
        return self.carried

    def set_extra_state(self, state: Tensor) -> None:
        self.carried = state.clone()
