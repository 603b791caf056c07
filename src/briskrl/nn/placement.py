"""Which device a network is worth."""

import torch
from torch import nn

from briskrl import devices


def is_small(module: nn.Module, limit: float) -> bool:
    """Whether `module` has no convolution and fewer than `limit` trained weights."""
    if any(isinstance(part, nn.Conv1d | nn.Conv2d | nn.Conv3d) for part in module.modules()):
        return False
    return sum(weight.numel() for weight in module.parameters() if weight.requires_grad) < limit


def choose_device(device: str, module: nn.Module) -> torch.device:
    """`device`, where "auto" is the CPU for a network so small that launching kernels is all the work."""
    return devices.resolve("cpu" if device == "auto" and is_small(module, 500_000) else device)
