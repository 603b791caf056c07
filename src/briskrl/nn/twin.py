"""Runs a small network in NumPy, on views of its live weights.

Torch spends several microseconds on each call, which is most of the time that acting on a few rows takes.
A module marked `@portable` has a `forward` that reads the same in both libraries, so it is defined once.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
from torch import nn

from briskrl.nn.modes import hooks

Array: TypeAlias = Any  # a tensor, or a NumPy array inside a twin
_Module = TypeVar("_Module", bound=type[nn.Module])

_PORTABLE: set[type] = set()
_ELEMENTWISE: dict[type, Callable[[Array], Array]] = {
    nn.Identity: lambda x: x,
    nn.ReLU: lambda x: np.maximum(x, 0),
    nn.Tanh: np.tanh,
}


def portable(cls: _Module) -> _Module:
    _PORTABLE.add(cls)
    return cls


def library(x: Array) -> Any:
    return np if type(x) is np.ndarray or not isinstance(x, torch.Tensor) else torch


def cast(x: Array, dtype: str) -> Array:
    if library(x) is torch:
        return x.to(getattr(torch, dtype))
    return x.astype(dtype, copy=False)


def has_twin(module: nn.Module) -> bool:
    # By exact type, since a subclass may have a forward of its own.
    known = {*_PORTABLE, *_ELEMENTWISE, nn.Linear, nn.Sequential, nn.ModuleList}
    return all(type(part) in known and not any(hooks(part)) for part in module.modules()) and all(
        weight.is_cpu for weight in module.parameters()
    )


def twin(module: Any) -> Any:
    """An object with the methods of `module`, for NumPy arrays. It follows every change made in place."""
    cls = type(module)
    if cls in _ELEMENTWISE:
        return _ELEMENTWISE[cls]
    if cls is nn.Linear:
        weight = module.weight.detach().numpy().T
        bias = 0 if module.bias is None else module.bias.detach().numpy()
        return lambda x: x.dot(weight) + bias
    if cls is nn.ModuleList:
        return [twin(part) for part in module]
    if cls is nn.Sequential:
        return partial(_chain, [twin(part) for part in module])
    # The module's own code, which finds arrays and twins as plain attributes.
    plain: Any = object.__new__(type(cls.__name__, (cls,), {"__call__": cls.forward}))
    tensors = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
    vars(plain).update(vars(module))
    vars(plain).update({name: tensor.detach().numpy() for name, tensor in tensors})
    vars(plain).update({name: twin(part) for name, part in module.named_children()})
    return plain


def _chain(layers: list[Any], x: Array) -> Array:
    for layer in layers:
        x = layer(x)
    return x
