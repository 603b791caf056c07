"""Default encoders: a batch of observations to `[batch, features]`, chosen from the space."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from briskrl import specs, tree
from briskrl.nn.layers import check_width, orthogonal
from briskrl.spaces import channels_last, grid_channels_last, is_grid, is_image
from briskrl.tree import Tree


def encoder(space: spaces.Space[Any], *, grids: bool = False) -> nn.Module:
    """Makes the default encoder of an observation space: a module from a batch of observations to features.

    Images go through convolutions, categories become one-hot vectors, and other numbers are flattened. The features
    of the parts of a `Dict` or `Tuple` are concatenated. With `grids`, small arrays of bytes or booleans get a network
    of their own, as they do in the built-in algorithms.
    """
    layout = specs.of(space)
    if not any(leaf.nbytes for leaf in tree.leaves(layout)):
        raise ValueError(
            f"The observation space {space} is empty, so a network has no input. For a task with nothing to "
            "observe, give the environment Discrete(1)."
        )
    for leaf in (leaf for leaf in tree.leaves(layout) if not leaf.numeric):
        raise ValueError(
            f"{tree.name('obs', leaf.path)} is a {type(leaf.space).__name__}, for which no default network makes "
            f"sense. {_how_to_drop(leaf, layout)}If the agent needs it, turn it into numbers with a wrapper, or pass "
            "your own network=, which gets that part as an object array."
        )
    if isinstance(layout, specs.Leaf):
        return _for_leaf(layout, grids)
    return Concatenate(tree.leaves(layout), grids)


def _how_to_drop(leaf: specs.Leaf, layout: Tree) -> str:
    parts = layout.items() if isinstance(layout, dict) else ()
    if not (kept := [key for key, part in parts if all(x.numeric for x in tree.leaves(part))]):
        return ""
    if type(leaf.space).__module__.startswith("minigrid.") and kept == ["direction", "image"]:
        name = "minigrid.wrappers:ImgObsWrapper"
        return f'To keep only the view, pass wrappers=["{name}"], or on the command line --wrappers {name}. '
    return f"To drop it, pass wrappers=[lambda env: gymnasium.wrappers.FilterObservation(env, {kept})]. "


def _for_leaf(leaf: specs.Leaf, grids: bool) -> nn.Module:
    if isinstance(leaf.space, spaces.Discrete | spaces.MultiDiscrete) and leaf.nbytes:
        counts = np.ravel(leaf.space.n if isinstance(leaf.space, spaces.Discrete) else leaf.space.nvec)
        check_width(sum(counts.tolist()), "obs", leaf)
        return Categories(counts.astype(np.int64), np.ravel(leaf.space.start).astype(np.int64))
    if grids and is_grid(leaf.space) and leaf.nbytes:
        return Grid(leaf.shape)
    if isinstance(leaf.space, spaces.Box) and is_image(leaf.space):
        return Convolutions(leaf.space)
    return Values(math.prod(leaf.shape))


class Values(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def forward(self, x: Tensor) -> Tensor:
        return x.float().reshape(x.shape[0], self.size)


class Categories(nn.Module):
    """One-hot vectors, end to end."""

    owner: Tensor
    value: Tensor

    def __init__(self, counts: np.ndarray, starts: np.ndarray) -> None:
        super().__init__()
        self.count = len(counts)
        owners = np.repeat(np.arange(self.count), counts)
        values = np.arange(len(owners)) + (starts - (counts.cumsum() - counts))[owners]
        self.register_buffer("owner", torch.tensor(owners), persistent=False)
        self.register_buffer("value", torch.tensor(values), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return (x.long().reshape(-1, self.count)[:, self.owner] == self.value).float()


class Grid(nn.Module):
    """MinAtar's network (Young and Tian 2019): a convolution of 16 filters of 3x3 cells, and then 128 units."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.last = grid_channels_last(shape)
        self.height, self.width = shape[-3:-1] if self.last else shape[-2:]
        self.channels = math.prod(shape) // (self.height * self.width)
        # The convolution is a linear layer on each patch. That compiles to native code, and at this size is faster.
        self.filters = orthogonal(nn.Linear(3 * 3 * self.channels, 16))
        self.dense = orthogonal(nn.Linear((self.height - 2) * (self.width - 2) * 16, 128))

    def forward(self, x: Tensor) -> Tensor:
        # Bytes that were not standardised may be small codes or pixels. Their logarithms suit a network either way.
        x = x.float().log1p() if x.dtype == torch.uint8 else x.float()
        if self.last:
            x = x.movedim(-1, -3)
        cells = x.reshape(-1, self.channels, self.height, self.width).movedim(1, -1)
        patches = cells.flatten(2).unfold(1, 3, 1).unfold(2, 3 * self.channels, self.channels).flatten(3)
        return self.dense(self.filters(patches).relu().flatten(1)).relu()


class Convolutions(nn.Module):
    """The network of Mnih et al. (2015), or two small convolutions for images under 36 pixels a side."""

    def __init__(self, space: spaces.Box) -> None:
        super().__init__()
        self.last = channels_last(space)
        self.height, self.width = space.shape[-3:-1] if self.last else space.shape[-2:]
        self.channels = channels = math.prod(space.shape) // (self.height * self.width)
        self.scale = 1 / max(int(space.high.max()), 1)
        self.large = large = min(self.height, self.width) >= 36
        layers: list[nn.Module] = []
        height, width = self.height, self.width
        for filters, kernel, stride in (
            [(32, 8, 4), (64, 4, 2), (64, 3, 1)] if large else [(16, 3, 1), (32, 3, 2)]
        ):
            layers += [orthogonal(nn.Conv2d(channels, filters, kernel, stride)), nn.ReLU()]
            channels, height, width = filters, (height - kernel) // stride + 1, (width - kernel) // stride + 1
        dense = orthogonal(nn.Linear(channels * height * width, 512 if large else 128))
        self.layers = nn.Sequential(*layers, nn.Flatten(), dense, nn.ReLU())

    def forward(self, x: Tensor) -> Tensor:
        if self.last:
            x = x.movedim(-1, -3)
        images = x.reshape(-1, self.channels, self.height, self.width)
        # Convolutions are faster with channels last in memory, and stacking bytes is the fastest way there.
        if not self.last:
            images = torch.stack(images.unbind(1), -1).movedim(-1, 1)
        # Autocast would get the same numbers by way of float32, since bfloat16 holds every byte exactly.
        narrow = x.dtype == torch.uint8 and _casts_to_bfloat16(x.device.type)
        dtype = torch.bfloat16 if narrow else torch.float32
        floats = images.to(dtype, memory_format=torch.channels_last, copy=True)
        return self.layers(floats.mul_(self.scale))


def _casts_to_bfloat16(device: str) -> bool:
    return torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.bfloat16


class Concatenate(nn.Module):
    def __init__(self, leaves: list[specs.Leaf], grids: bool) -> None:
        super().__init__()
        self.leaves = leaves
        self.parts = nn.ModuleList(_for_leaf(leaf, grids) for leaf in leaves)

    def forward(self, obs: Tree) -> Tensor:
        features = [part(leaf.pick(obs, "obs")) for part, leaf in zip(self.parts, self.leaves, strict=True)]
        return torch.cat(features, 1)
