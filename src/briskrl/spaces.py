"""What Gymnasium's spaces cannot say: that a vector is one-hot, a Box an image or a grid, or a key a mask."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np
from gymnasium import spaces

from briskrl import rules

__all__ = ["OneHot", "is_image"]

STANDS_FOR_INFINITY = 1e30  # as a bound or a value, such as the largest float32 for "nothing seen"
SQUARE_OVERFLOWS = 1e19  # in float32
STATE_KEY, UNNAMED_KEY = "env_state", "agent_obs"  # of `with_state`


class OneHot(spaces.MultiBinary):
    """A space of `n` choices, each of which is a vector with a single one among zeros."""

    def __init__(self, n: int, seed: int | None = None) -> None:
        super().__init__(n, seed)

    def sample(self, mask: Any = None, probability: Any = None) -> np.ndarray:
        choice = spaces.Discrete(self.shape[0], seed=self.np_random).sample(mask, probability)
        return (np.arange(self.shape[0]) == choice).astype(np.int8)

    def contains(self, x: Any) -> bool:
        return super().contains(x) and np.sum(x) == 1

    def __repr__(self) -> str:
        return f"OneHot({self.n})"


def is_image(space: spaces.Space[Any]) -> bool:
    """Whether a space is an image: a uint8 Box with two to four axes, two of which are at least 8 long."""
    if not isinstance(space, spaces.Box) or space.dtype != np.uint8 or not 2 <= len(space.shape) <= 4:
        return False
    return min(space.shape[-3:-1] if channels_last(space) else space.shape[-2:]) >= 8


def channels_last(space: spaces.Box) -> bool:
    """Whether an image is `[..., height, width, channels]`: channels are taken to be the shorter end."""
    return len(space.shape) > 2 and space.shape[-1] < space.shape[-3]


def is_grid(space: spaces.Space[Any]) -> bool:
    """Whether the default encoder takes `space` for a grid: bytes or booleans, with 8 to 27 cells on each side.

    A grid of bytes is an image too, by its space. But it often holds small codes, which must not be divided by 255.
    """
    if rules.in_force()["encoder"] == "convolutions-from-8x8":  # A stored run may be older than grids.
        return False
    is_box = isinstance(space, spaces.Box) and space.dtype in (np.uint8, np.bool_)
    if not (is_box or isinstance(space, spaces.MultiBinary)) or not 2 <= len(shape := space.shape or ()) <= 4:
        return False
    return all(8 <= side < 28 for side in (shape[-3:-1] if grid_channels_last(shape) else shape[-2:]))


def grid_channels_last(shape: tuple[int, ...]) -> bool:
    """Like `channels_last`, but a square grid may have as many channels as rows, or more, at either end."""
    return len(shape) > 2 and (shape[-3] == shape[-2] or shape[-2] != shape[-1] < shape[-3])


def bounds(space: Any) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest value of each element of a numeric space."""
    if isinstance(space, spaces.Box):
        return space.low, space.high
    if isinstance(space, spaces.MultiBinary):
        return np.zeros(space.shape, np.int8), np.ones(space.shape, np.int8)
    counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return np.asarray(space.start), np.asarray(space.start + (counts - 1))


def observes_mask(space: spaces.Space[Any]) -> bool:
    return isinstance(space, spaces.Dict) and "action_mask" in space.spaces


def without_keys(space: Any, keys: Collection[Any]) -> spaces.Space[Any]:
    if not keys or not isinstance(space, spaces.Dict):
        return space
    # Pairs, because Gymnasium sorts the keys of a dict.
    rest = spaces.Dict([(key, part) for key, part in space.items() if key not in keys])
    return rest[UNNAMED_KEY] if STATE_KEY in keys and list(rest) == [UNNAMED_KEY] else rest


def with_state(space: spaces.Space[Any], state_space: spaces.Space[Any]) -> spaces.Dict:
    """An agent's observations, with the whole environment's state as one more key."""
    own = space.spaces if isinstance(space, spaces.Dict) else {UNNAMED_KEY: space}
    if STATE_KEY in own:
        raise ValueError(
            f"An observation has a key {STATE_KEY!r} already. Rename it, or pass central_critic=False."
        )
    return spaces.Dict([*own.items(), (STATE_KEY, state_space)])


def choice_counts(space: Any) -> np.ndarray:
    """The number of choices of each variable of a discrete space."""
    if isinstance(space, spaces.Discrete | OneHot):
        return np.array([min(np.asarray(space.n).item(), 2**62)])
    if isinstance(space, spaces.MultiDiscrete):
        return space.nvec.astype(np.uint64).clip(max=2**62).astype(np.int64).ravel()
    return np.full(math.prod(space.shape), 2)


def can_mask(mask: Any, action_space: spaces.Space[Any]) -> bool:
    """Whether `mask`, or each member of it if it is a space, is flat and has an entry for each choice."""
    shape = (len(mask),) if isinstance(mask, list | tuple) else getattr(mask, "shape", None)
    has_choices = isinstance(action_space, spaces.Discrete | spaces.MultiDiscrete | OneHot)
    return has_choices and shape == (choice_counts(action_space).sum(),)


def allowed_actions(space: Any, masks: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A uniform draw for each row of `masks`. Where a mask allows nothing, anything may be drawn."""
    keys, edges = rng.random(masks.shape) + (masks != 0), choice_counts(space).cumsum()[:-1]
    chosen = np.stack([part.argmax(1) for part in np.split(keys, edges, axis=1)], 1)
    if isinstance(space, OneHot):
        return (chosen == np.arange(space.shape[0])).astype(space.dtype)
    return chosen.astype(space.dtype).reshape(len(masks), *space.shape) + space.start
