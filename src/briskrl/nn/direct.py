"""Runs a network in torch without `nn.Module`'s Python, which is a fifth of a small network's update."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

_FUNCTIONS = {nn.ReLU: torch.relu, nn.Tanh: torch.tanh}


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks or module._forward_hooks or module._backward_hooks)


def direct(module: Any) -> Any:
    """An object with the methods of `module`, on the same tensors. Make it after moving those to their device.

    A part that has hooks by then, or whose class is a user's, is left as it is.
    """
    cls = type(module)
    if has_hooks(module):
        return module
    if cls is nn.Linear:
        return partial(functional.linear, weight=module.weight, bias=module.bias)
    if cls in _FUNCTIONS:
        return _FUNCTIONS[cls]
    if cls in (nn.ModuleList, nn.Sequential) or cls.__module__.startswith("briskrl."):
        return rebuilt(module, direct, lambda tensor: tensor)
    return module


def rebuilt(module: Any, convert_part: Callable[[Any], Any], convert_tensor: Callable[[Tensor], Any]) -> Any:
    """A stand-in for `module` that runs its code on converted parts and tensors, found as plain attributes."""
    cls = type(module)
    if cls is nn.ModuleList:
        return [convert_part(part) for part in module]
    if cls is nn.Sequential:
        return partial(_chain, [convert_part(part) for part in module])
    plain: Any = object.__new__(type(cls.__name__, (cls,), {"__call__": cls.forward}))
    tensors = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
    vars(plain).update(vars(module))
    vars(plain).update({name: convert_tensor(tensor) for name, tensor in tensors})
    vars(plain).update({name: convert_part(part) for name, part in module.named_children()})
    return plain


def _chain(layers: list[Any], x: Any) -> Any:
    for layer in layers:
        x = layer(x)
    return x
