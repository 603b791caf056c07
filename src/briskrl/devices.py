"""The one door to torch for the layers that must load without it. Import it where a tensor is first met."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from briskrl import errors, tree
from briskrl.tree import Tree

# Less is not worth the detour, and torch never gives pinned memory back.
_PINNED_BYTES = range(16_384, 2**28)
_LIGHT_PRODUCTS = 2_000_000


def resolve(device: str | torch.device) -> torch.device:
    """A device that exists on this machine. "auto" is CUDA or else the CPU: MPS is untested, so it must be named."""
    present: dict[str, Any] = {
        "cuda": torch.cuda.is_available,
        "mps": torch.backends.mps.is_available,
    }
    if device == "auto":
        return torch.device("cuda" if present["cuda"]() else "cpu")
    try:
        chosen = torch.device(device)
    except RuntimeError:
        raise ValueError(
            f'Unknown device {device!r}. Use "auto", "cpu", "cuda", "cuda:N" or "mps".'
        ) from None
    if chosen.type in present and not present[chosen.type]():
        raise ValueError(f'torch finds no {chosen.type} device on this machine. Use device="cpu" or "auto".')
    return chosen


def has_bfloat16(device: torch.device) -> bool:
    """Whether the device multiplies in bfloat16 itself. Elsewhere torch emulates that, many times more slowly."""
    if device.type == "cuda":
        return torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def to_torch(data: Tree, device: str | torch.device | None = None) -> Tree:
    """Numeric leaves as tensors on `device`, sharing memory where they can. Object arrays stay as they are."""

    if device is None:
        return _shared(data)
    kind = torch.device(device).type

    def convert(leaf: Any) -> Any:
        if kind == "cuda" and _numeric(leaf) and leaf.nbytes in _PINNED_BYTES:
            pinned = torch.empty(leaf.shape, dtype=torch_dtype(leaf.dtype), pin_memory=True)
            pinned.numpy()[...] = leaf
            return pinned.to(device, non_blocking=True)
        if not isinstance(leaf := _shared(leaf), torch.Tensor):
            return leaf
        # MPS has no float64.
        narrow = leaf.dtype == torch.float64 and kind == "mps"
        return leaf.to(device, torch.float32) if narrow else leaf.to(device)

    return tree.map(convert, data)


def _numeric(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc"


def _shared(data: Tree) -> Tree:
    if _numeric(data):
        return torch.from_numpy(data if data.flags.writeable else data.copy())
    return tree.map(_shared, data) if isinstance(data, (dict, tuple)) else data


@functools.cache
def torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype


def reduce_tensor(value: Any) -> Any:
    """Pickles a tensor as its own values, for the CPU. Torch would pickle all of the storage that it is a view of."""
    if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.layout != torch.strided:
        return None
    values = (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=True)
    return _rebuild_tensor, (values, value.dtype, type(value) is torch.nn.Parameter, value.requires_grad)


def _rebuild_tensor(
    values: np.ndarray, dtype: torch.dtype, is_parameter: bool, trained: bool
) -> torch.Tensor:
    tensor = to_torch(values).to(dtype)
    return torch.nn.Parameter(tensor, trained) if is_parameter else tensor


def to_numpy(data: Tree) -> Tree:
    return tree.map(lambda leaf: leaf.numpy(force=True) if isinstance(leaf, torch.Tensor) else leaf, data)


def to_tensordict(data: Tree, batch: tuple[int, ...]) -> Any:
    """Dicts and tuples as TensorDicts, with a tuple's members under "0", "1", ... Objects become non-tensor data."""
    if not isinstance(data, dict | tuple) and not (isinstance(data, np.ndarray) and data.dtype.hasobject):
        return to_torch(data)
    tensordict = errors.require("tensordict", "bench")
    if isinstance(data, np.ndarray):
        rows = [to_tensordict(x, ()) if data.ndim > 1 else tensordict.NonTensorData(x) for x in data]
        return tensordict.NonTensorStack(*rows)
    members = data.items() if isinstance(data, dict) else enumerate(data)
    return tensordict.TensorDict({str(key): to_tensordict(sub, batch) for key, sub in members}, batch)


def on_device(call: Callable[..., Any], owner: Any, device: str | torch.device | None) -> Callable[..., Any]:
    """`call(obs, ...)` for NumPy observations, with no gradient.

    If `owner` is a module, it moves to `device`, which by default is where its parameters are, and float
    observations take its parameters' dtype.
    """
    parameter = None
    if isinstance(owner, torch.nn.Module):
        if device is not None:
            owner.to(resolve(device))
        parameter = next(owner.parameters(), None)
    target = resolve(device) if device is not None else "cpu" if parameter is None else parameter.device

    def cast(leaf: Any) -> Any:
        floats = parameter is not None and isinstance(leaf, torch.Tensor) and leaf.is_floating_point()
        return leaf.to(parameter) if floats else leaf

    def run(obs: Tree, *args: Any, **kwargs: Any) -> Any:
        if "first" in kwargs:
            kwargs["first"] = to_torch(kwargs["first"], target)
        with torch.no_grad():
            return call(tree.map(cast, to_torch(obs, target)), *args, **kwargs)

    return run


def is_cpu(owner: Any, device: str | torch.device | None) -> bool:
    """Whether `on_device` runs `owner` on the CPU."""
    if device is not None:
        return resolve(device).type == "cpu"
    return not isinstance(owner, torch.nn.Module) or all(weight.is_cpu for weight in owner.parameters())


def is_light(module: torch.nn.Module, rows: int) -> bool:
    """Whether a pass over `rows` is only products on the CPU, and too few to share out among threads."""
    weights = list(module.parameters())
    if any(map(torch.nn.parameter.is_lazy, weights)):
        return False
    products = rows * sum(weight.numel() for weight in weights)
    return 0 < products < _LIGHT_PRODUCTS and all(weight.is_cpu and weight.ndim <= 2 for weight in weights)


@contextlib.contextmanager
def threads(count: int) -> Iterator[None]:
    """A `with` block in which torch has `count` threads."""
    before = torch.get_num_threads()
    if before != count:
        torch.set_num_threads(count)
    try:
        yield
    finally:
        if before != count:
            torch.set_num_threads(before)


def on_arrays(module: Any, call: Callable[[Tree], Tree]) -> Callable[[Tree], Tree]:
    """`call`, which `on_device` made of `module`, giving NumPy back.

    For float32 on the CPU it takes a short way: the general one costs half as much as a small network does.
    """
    parameter = next(module.parameters(), None) if isinstance(module, torch.nn.Module) else None
    float32, switch = np.dtype(np.float32), torch._C._set_grad_enabled  # `no_grad` builds three objects

    def run(obs: Tree) -> Tree:
        plain = type(obs) is np.ndarray and obs.dtype is float32 and obs.flags.writeable
        if not (plain and parameter is not None and parameter.is_cpu and parameter.dtype is torch.float32):
            return to_numpy(call(obs))
        before = torch.is_grad_enabled()
        try:
            switch(False)
            action = module(torch.from_numpy(obs))
        finally:
            switch(before)
        return action.numpy(force=True) if type(action) is torch.Tensor else to_numpy(action)

    return run
