"""Where torch keeps a tensor's shape, strides, dtype, address, hooks and `requires_grad`.

Asking for them costs as much as a small network does. While this memory is unchanged, nobody needs to ask. Its layout
differs between versions of torch, so it is found by changing a tensor in each way and seeing which words follow.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

_MOST_WORDS = 26  # Torch asserts that its TensorImpl is no larger.
_MOST_AXES = 5  # The sizes of more axes lie elsewhere.


class _Layout(NamedTuple):
    """Positions, in words."""

    first: int  # of the TensorImpl's fields that matter
    last: int
    autograd: int  # of its pointer to autograd's record
    requires_grad: int  # within that record
    data: int  # within the storage


def spans(tensor: Tensor) -> list[tuple[int, int]] | None:
    """Addresses and numbers of words, or None if unknown. Each is alive while those before it are unchanged."""
    if (layout := _layout()) is None or tensor.ndim > _MOST_AXES:
        return None
    found = [
        (id(tensor) + 8, torch._C.TensorBase.__basicsize__ // 8 - 1),  # its class, TensorImpl and hooks
        (tensor._cdata + 8 * layout.first, layout.last + 1 - layout.first),
        (tensor.untyped_storage()._cdata + 8 * layout.data, 3),  # an address, and how to free it
    ]
    record = read(tensor._cdata, _MOST_WORDS)[layout.autograd]
    return found + [(record + 8 * layout.requires_grad, 1)] * bool(record)


def read(address: int, words: int) -> list[int]:
    return (ctypes.c_int64 * words).from_address(address)[:]


def _changed(address: int, words: int, change: Callable[[], object]) -> list[int]:
    before = read(address, words)
    change()
    return [i for i, word in enumerate(read(address, words)) if word != before[i]]


@cache
@torch.inference_mode(False)
def _layout() -> _Layout | None:
    probe = torch.zeros(2, dtype=torch.float32, device="cpu")
    other = torch.zeros([3] * _MOST_AXES, dtype=torch.float64, device="cpu")[1:].mT._neg_view()
    try:
        (autograd,) = _changed(probe._cdata, _MOST_WORDS, probe.requires_grad_)
        record = read(probe._cdata, _MOST_WORDS)[autograd]
        (flag,) = _changed(record, _MOST_WORDS, lambda: probe.requires_grad_(False))
        fields = [autograd, *_changed(probe._cdata, _MOST_WORDS, lambda: setattr(probe, "data", other))]
        storage = probe.untyped_storage()
        return _Layout(
            min(fields), max(fields), autograd, flag, read(storage._cdata, 8).index(storage.data_ptr())
        )
    except ValueError:
        return None
