"""The check that keeps `[B, 1]` against `[B]` from silently becoming a `[B, B]` loss."""

from torch import Tensor


def same_shape(**tensors: Tensor) -> None:
    first, *others = tensors.values()
    if any(other.shape != first.shape for other in others):
        shapes = ", ".join(f"{name} is {list(tensor.shape)}" for name, tensor in tensors.items())
        raise ValueError(f"A loss needs tensors of one shape, but {shapes}. Squeeze the extra axis.")
