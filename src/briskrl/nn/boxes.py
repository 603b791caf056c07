"""Between a network's outputs, which are near -1 to 1, and the members of a Box of any dtype and bounds."""

import warnings
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from briskrl import rules
from briskrl.devices import torch_dtype
from briskrl.spaces import STANDS_FOR_INFINITY

_WIDEST = 1e9  # Bounds further apart, such as ±1e10 or those of the dtype, usually stand for "none".
_EXACT_INTEGERS = 2**53  # in float64


class ToBox(nn.Module):
    """Stretches `[batch, size]` from [-1, 1] to a Box's bounds where it has both, and clips to them.

    Any other element is left as it is if it allows 0. If not, [-1, 1] becomes a range that starts at its bound.
    """

    centre: Tensor
    radius: Tensor
    low: Tensor
    high: Tensor

    def __init__(self, space: spaces.Box) -> None:
        super().__init__()
        self.shape, self.dtype = (-1, *space.shape), torch_dtype(space.dtype)
        self.whole = space.low.dtype.kind != "f"
        (low, high), bounded = _usable_bounds(space), is_bounded(space)
        start = np.zeros_like(low) if _by_oldest_rule() else np.clip(0, low, high)
        # A larger radius would make exploring so costly that a policy retreats behind the bound, and stays there.
        radius = np.where(bounded, high / 2 - low / 2, np.maximum(abs(start) / 10, 1))
        with np.errstate(over="ignore"):
            inside = np.where(start == 0, 0, (start + np.sign(start) * radius).clip(low, high))
        centre = np.where(bounded, low / 2 + high / 2, inside)
        exact = space.low.itemsize <= 2 or space.dtype == np.float32 or _by_oldest_rule()
        dtype = np.float32 if exact or _float32_resolves(centre, radius) else np.float64
        buffers = {"centre": centre, "radius": radius} | _inwards(low, high, dtype)
        for name, value in buffers.items():
            self.register_buffer(name, torch.from_numpy(value.astype(dtype)), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        action = (self.centre + self.radius * x).clip(self.low, self.high)
        return (action.round() if self.whole else action).to(self.dtype).reshape(self.shape)

    def inverse(self, action: Tensor) -> Tensor:
        """A batch of the Box's members as `[batch, size]`, from -1 to 1. Where the bounds are equal it is 0."""
        offset = action.to(self.centre.dtype).reshape(-1, len(self.centre)) - self.centre
        return (offset / torch.where(self.radius > 0, self.radius, torch.inf)).float()


def is_bounded(space: spaces.Box) -> np.ndarray:
    """For each element, whether it has two bounds that are near enough to each other to be meant as a range."""
    low, high = (bound.astype(np.float64).ravel() for bound in (space.low, space.high))
    half_width = high / 2 - low / 2
    near = half_width < _WIDEST / 2
    return near if _by_oldest_rule() else near | (half_width / 1e6 < abs(np.clip(0, low, high)))


def warn_of_distant_bounds(space: spaces.Box, name: str) -> None:
    """For bounds that count as none, although they are neither infinite nor the limits of the dtype."""
    none = STANDS_FOR_INFINITY if space.low.dtype.kind == "f" else np.iinfo(np.int32).max
    furthest = np.maximum(*(abs(bound.astype(np.float64).ravel()) for bound in (space.low, space.high)))
    if not _by_oldest_rule() and (~is_bounded(space) & (furthest < none)).any():
        warnings.warn(
            f"{name} is {space}. Bounds that are {_WIDEST:.0e} or more apart count as infinite, so the policy starts "
            "near 0 and takes small steps. If the whole range matters, put gymnasium.wrappers.RescaleAction around "
            "the environment. If not, make the bounds infinite.",
            stacklevel=2,
        )


def _by_oldest_rule() -> bool:
    """It centres every element that is not bounded on 0, and always computes in float32."""
    return rules.in_force()["action_scaling"] == rules.OLDEST["action_scaling"]


def _usable_bounds(space: spaces.Box) -> tuple[np.ndarray, np.ndarray]:
    """The bounds in float64, drawn in to where the dtype is finite and integers are exact."""
    dtype: Any = space.dtype
    most = float(np.finfo(dtype).max) if dtype.kind == "f" else _EXACT_INTEGERS - 1
    low, high = (bound.astype(np.float64).ravel() for bound in (space.low, space.high))
    if (low > most).any() or (high < -most).any():
        raise ValueError(
            f"The action space {space} lies beyond ±{most:.3g}, where a policy cannot tell its values apart. "
            "Move it nearer to 0 with a wrapper such as gymnasium.wrappers.TransformAction."
        )
    return low.clip(min=-most), high.clip(max=most)


def _float32_resolves(centre: np.ndarray, radius: np.ndarray) -> bool:
    """Whether it has 10,000 values across each range. A range of one value needs that value exactly."""
    if max(abs(centre).max(initial=0), radius.max(initial=0)) > STANDS_FOR_INFINITY:
        return False
    rounded = centre.astype(np.float32)
    return bool(np.where(radius > 0, np.spacing(abs(rounded)) < 2e-4 * radius, rounded == centre).all())


def _inwards(low: np.ndarray, high: np.ndarray, dtype: type[np.floating]) -> dict[str, np.ndarray]:
    """A bound that is rounded outwards would let actions leave the space."""
    most = np.finfo(dtype).max
    near_low, near_high = (bound.clip(-most, most).astype(dtype) for bound in (low, high))
    return {
        "low": np.where(near_low < low, np.nextafter(near_low, most), near_low),
        "high": np.where(near_high > high, np.nextafter(near_high, -most), near_high),
    }
