"""Which device a network is worth."""

import torch
from torch import nn

from briskrl import devices


def has_convolution(module: nn.Module) -> bool:
    return any(isinstance(part, nn.Conv1d | nn.Conv2d | nn.Conv3d) for part in module.modules())


def is_small(module: nn.Module, limit: int) -> bool:
    """Whether `module` has no convolution and fewer than `limit` trained weights."""
    trained = sum(weight.numel() for weight in module.parameters() if weight.requires_grad)
    return trained < limit and not has_convolution(module)


def choose_device(device: str, module: nn.Module) -> torch.device:
    """`device`, where "auto" is the CPU for a network so small that launching kernels is all the work."""
    return devices.resolve("cpu" if device == "auto" and is_small(module, 500_000) else device)
