"""The one door to torch for the layers that must load without it. Import it where a tensor is first met."""

from typing import Any

import numpy as np
import torch

from briskrl import tree
from briskrl.tree import Tree


def resolve(device: str | torch.device) -> torch.device:
    """A device that exists on this machine. "auto" is CUDA, then MPS, then the CPU."""
    present = {"cuda": torch.cuda.is_available, "mps": torch.backends.mps.is_available, "cpu": lambda: True}
    if device == "auto":
        return torch.device(next(kind for kind, exists in present.items() if exists()))
    try:
        chosen = torch.device(device)
    except RuntimeError:
        raise ValueError(
            f'Unknown device {device!r}. Use "auto", "cpu", "cuda", "cuda:N" or "mps".'
        ) from None
    if chosen.type in present and not present[chosen.type]():
        raise ValueError(f'torch finds no {chosen.type} device on this machine. Use device="cpu" or "auto".')
    return chosen


def to_torch(data: Tree, device: str | torch.device | None = None) -> Tree:
    """Numeric leaves as tensors on `device`, sharing memory where they can. Object arrays stay as they are."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc":
            leaf = torch.from_numpy(leaf if leaf.flags.writeable else leaf.copy())
        if device is None or not isinstance(leaf, torch.Tensor):
            return leaf
        # MPS has no float64.
        narrow = leaf.dtype == torch.float64 and torch.device(device).type == "mps"
        return leaf.to(device, torch.float32) if narrow else leaf.to(device)

    return tree.map(convert, data)


def to_numpy(data: Tree) -> Tree:
    return tree.map(lambda leaf: leaf.numpy(force=True) if isinstance(leaf, torch.Tensor) else leaf, data)
