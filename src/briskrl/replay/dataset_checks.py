"""Finds the values of an offline dataset that would spoil training, and says where they are."""

import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from briskrl import specs, tree
from briskrl.spaces import SQUARE_OVERFLOWS, STANDS_FOR_INFINITY, bounds
from briskrl.tree import Tree

_REWARDS = spaces.Box(-np.inf, np.inf, (), np.float64)
# How far a value may lie outside a Box, in widths of it. Actions may have been rounded, and many environments leave
# the bounds that they declare for their observations.
_SLACK = {"action": 0.01, "obs": 1000.0, "reward": 0.0}
_REMEDIES = {
    "action": "If the environment clipped its actions, clip them in the dataset too.",
    "obs": "Correct or remove that episode.",
    "reward": "Correct or remove that episode.",
}


class ColumnCheck:
    """For a dataset that an algorithm is to learn from, in an environment with these spaces."""

    def __init__(self, observation_space: Space[Any], action_space: Space[Any]) -> None:
        by_kind = {"obs": observation_space, "action": action_space, "reward": _REWARDS}
        self._leaves = {
            kind: [
                (leaf, *_limits(leaf, _SLACK[kind])) for leaf in tree.leaves(specs.of(space)) if leaf.numeric
            ]
            for kind, space in by_kind.items()
        }

    def __call__(self, kind: str, column: str, data: Tree, place: Callable[[int], str]) -> None:
        """`data` has rows of the `kind` "obs", "action" or "reward". `place(row)` says where the user finds one."""
        for leaf, low, high in self._leaves[kind]:
            try:
                given = np.asarray(leaf.pick(data, kind))
                values = _numbers(given)
                leaf.conform(np.zeros(values.shape[1:], leaf.dtype), kind)
            except specs.SpaceMismatch as error:
                raise ValueError(
                    f"The dataset has {error}. Pass the environment and the wrappers that it was recorded with."
                ) from None
            good = (low <= values) & (values <= high)
            if values.dtype.kind == "f" and leaf.dtype.kind != "f":
                good &= values == values.round()
            if not good.all():
                row, *element = at = tuple(np.argwhere(~good)[0])
                name, where = leaf.element_name(column, element), place(int(row))
                if not np.isfinite(values[at]):
                    raise ValueError(
                        f"The dataset has a blank, NaN or infinite {name} in {where}. {_REMEDIES['obs']}"
                    )
                fault = (
                    "too large to learn from"
                    if abs(float(values[at])) >= SQUARE_OVERFLOWS
                    else f"outside {leaf.space}"
                )
                raise ValueError(
                    f"The dataset has {name} = {given[at]!s} in {where}, which is {fault}. {_REMEDIES[kind]}"
                )


def _limits(leaf: specs.Leaf, slack: float) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest value that each element may have."""
    if not isinstance(leaf.space, spaces.Box):
        return bounds(leaf.space)
    low, high = (
        np.float64(x.clip(-STANDS_FOR_INFINITY, STANDS_FOR_INFINITY)) for x in map(_wide, bounds(leaf.space))
    )
    has_low, has_high = low > -STANDS_FOR_INFINITY, high < STANDS_FOR_INFINITY
    size = np.maximum(abs(low * has_low), abs(high * has_high))
    margin = slack * np.where(has_low & has_high & (high > low), high - low, np.maximum(size, 1))
    margin = np.maximum(margin, slack) if slack > 1 else margin
    # A huge value needs a bound that expects it.
    most = np.minimum(np.maximum(SQUARE_OVERFLOWS, 1000 * size), STANDS_FOR_INFINITY)
    return np.maximum(low - margin, -most), np.minimum(high + margin, most)


def _wide(bound: np.ndarray) -> np.ndarray:
    return bound.astype(np.promote_types(bound.dtype, np.float64))


def _numbers(values: np.ndarray) -> np.ndarray:
    """With NaN in place of whatever is not a number, such as None or an empty string."""
    if values.dtype.kind in "biuf":
        return values
    flat = [x if isinstance(x, numbers.Real | np.bool_) else np.nan for x in values.flat]
    return np.array(flat, np.float64).reshape(values.shape)


def flags(values: Any, column: str, within: str = "") -> np.ndarray:
    """A column of flags as booleans. A cast alone would read a blank as true."""
    given = np.asarray(values)
    found = _numbers(given)
    for row in np.flatnonzero((found != 0) & (found != 1))[:1]:
        raise ValueError(
            f"The dataset has {column} = {given.item(row)!r} in row {row}{within}. Make each of them 0 or 1, or "
            "false or true."
        )
    return found.astype(bool)
