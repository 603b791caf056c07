"""Runs a network in torch without `nn.Module`'s Python, which is a fifth of a small network's update."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


def direct(module: Any) -> Any:
    """An object with the methods of `module`, on the same tensors. Make it after moving those to their device.

    A part that has hooks by then, or whose class is a user's, is left as it is.
    """
    cls = type(module)
    if module._forward_pre_hooks or module._forward_hooks or module._backward_hooks:
        return module
    if cls is nn.Linear:
        return partial(functional.linear, weight=module.weight, bias=module.bias)
    if cls is nn.ReLU:
        return torch.relu
    if cls is nn.ModuleList:
        return [direct(part) for part in module]
    if cls is nn.Sequential:
        return partial(_chain, [direct(part) for part in module])
    if not cls.__module__.startswith("briskrl."):
        return module
    plain: Any = object.__new__(type(cls.__name__, (cls,), {"__call__": cls.forward}))
    children = {name: direct(part) for name, part in module.named_children()}
    vars(plain).update(vars(module) | module._parameters | module._buffers | children)
    return plain


def _chain(layers: list[Any], x: Tensor) -> Tensor:
    for layer in layers:
        x = layer(x)
    return x
