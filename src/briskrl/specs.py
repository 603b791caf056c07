"""A Gymnasium space as the shapes and dtypes of its leaves."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from briskrl import tree
from briskrl.tree import Path, Tree

NUMERIC = (spaces.Box, spaces.Discrete, spaces.MultiBinary, spaces.MultiDiscrete)


@dataclass(frozen=True)
class Leaf:
    """One array of a space. `Text`, `Sequence`, `Graph`, `OneOf` and custom spaces are object scalars."""

    path: Path
    space: spaces.Space[Any]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def numeric(self) -> bool:
        return not self.dtype.hasobject

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def element_name(self, root: str, index: Iterable[Any]) -> str:
        """One element as a user would type it: `obs["arm"][2, 0]`."""
        numbers = [int(i) for i in index]
        return tree.name(root, self.path) + (str(numbers) if numbers else "")

    def pick(self, value: Tree, root: str) -> Any:
        """This leaf's part of a whole `value`, which errors call `root`."""
        try:
            for key in self.path:
                value = value[key]
        except (LookupError, TypeError):
            raise SpaceMismatch(f"no {tree.name(root, self.path)}, but its space has one") from None
        return value

    def conform(self, value: Any, root: str, batch: tuple[int, ...] = ()) -> np.ndarray:
        """`value` as an array that can be assigned to this leaf with no broadcast and no change of an integer."""
        if not self.numeric:
            array = objects(value)
        else:
            try:
                array = np.asarray(value)
            except ValueError:  # ragged
                array = objects(value)
            except (TypeError, RuntimeError):  # a tensor on a GPU, or with a gradient
                array = value.numpy(force=True)
        if array.shape != batch + self.shape:
            fault = f"shape {array.shape}, but its space says {batch + self.shape}"
        elif self.numeric and not _fits(array, self.dtype):
            fault = f"{array.dtype} values that its space's {self.dtype} cannot hold"
        else:
            return array
        raise SpaceMismatch(f"{tree.name(root, self.path)} with {fault}")


class SpaceMismatch(ValueError):
    """A value that does not fit its space. The message completes "X returned ..."."""


def of(space: spaces.Space[Any], path: Path = ()) -> Tree:
    """A tree of `Leaf` with the structure of the space's members."""
    if isinstance(space, spaces.Dict):
        tree.check_depth(path)
        return {key: of(sub, (*path, key)) for key, sub in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        tree.check_depth(path)
        return tuple(of(sub, (*path, key)) for key, sub in enumerate(space.spaces))
    if isinstance(space, NUMERIC):
        return Leaf(path, space, tuple(space.shape or ()), np.dtype(space.dtype))
    return Leaf(path, space, (), np.dtype(object))


def objects(values: Any) -> np.ndarray:
    """A one-dimensional object array of `values`. Unlike `np.array`, it never looks inside them."""
    if isinstance(values, str) or not np.iterable(values):
        return np.array(values, dtype=object)
    return np.fromiter(
        values.tolist() if isinstance(values, np.ndarray) and values.ndim == 1 else values, object
    )


def _fits(array: np.ndarray, dtype: np.dtype[Any]) -> bool:
    if array.dtype == dtype:
        return True
    if array.dtype.kind not in "biuf":
        return False
    if dtype.kind == "f" or np.can_cast(array.dtype, dtype):
        return True
    with np.errstate(invalid="ignore"):
        return bool((array.astype(dtype) == array).all())
