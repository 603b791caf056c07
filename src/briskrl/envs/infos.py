"""Infos of many environments and steps, batched as Gymnasium does it.

A batched info has an array for each key, or another batched info if the key holds dicts. Beside each `key` is a
boolean mask, `_key`, which says where the key was present. A *cell* is a position in the flattened batch.
"""

import copy
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from briskrl import specs, tree
from briskrl.tree import Path, Tree

Info = dict[Any, Any]
Cells = np.ndarray | slice

_FINAL_KEYS = {mask + key for key in ("final_obs", "final_observation", "final_info") for mask in ("", "_")}


def value_keys(keys: Collection[Any]) -> list[Any]:
    """The keys that are not masks. A key that has a mask itself is the environment's own, whatever its name."""
    masks = {f"_{key}" for key in keys}
    return [key for key in keys if key not in masks or f"_{key}" in keys]


def items(info: Info) -> Iterator[tuple[Any, Any, Any]]:
    """Each `(key, values, mask)`. The mask is None if the key has none, and then the key counts everywhere."""
    for key in value_keys(info):
        # `__key` is the mask of a key `_key` of the environment's own, which took the place of this key's mask.
        yield key, info[key], None if f"__{key}" in info else info.get(f"_{key}")


def put(info: Info, key: Any, values: Any, mask: Any) -> None:
    """Adds a key and its mask. If the environment has a key with the mask's name, that key's values win."""
    info[key] = values
    info.setdefault(f"_{key}", mask)


def select(info: Info, keys: Iterable[Any] | None) -> Info:
    """These keys and their masks, as far as `info` has them. None selects everything."""
    if keys is None:
        return info
    return {name: info[name] for key in keys for name in (key, f"_{key}") if name in info}


def unbatch(values: Tree, indices: Sequence[Any]) -> list[Any]:
    """What each of `indices` holds. Of a batched info, that is a dict of the keys that were present there."""
    if isinstance(values, tuple):
        return [tree.map(itemgetter(i), values) for i in indices]
    if not isinstance(values, dict):
        return [values[i] for i in indices]
    own: list[Info] = [{} for _ in indices]
    for key, batched, mask in items(values):
        for info, i, value in zip(own, indices, unbatch(batched, indices), strict=True):
            if mask is None or mask[i]:
                info[key] = value
    return own


def numbers(info: Info, prefix: str = "") -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Each `(name, values, mask)`, with the mask true only at numbers. Nested keys are named `outer/inner`."""
    for key, values, mask in items(info):
        if isinstance(values, dict):
            yield from numbers(values, f"{prefix}{key}/")
        elif mask is not None:
            numeric = np.vectorize(_is_number)(values) if values.dtype.hasobject else True
            yield f"{prefix}{key}", values, mask & numeric


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number | np.bool_)


def batch(values: Any, n: int) -> np.ndarray:
    """A copy of an array or list over environments. Anything else is one value for all `n` of them."""
    if not (isinstance(values, list) or (isinstance(values, np.ndarray) and values.ndim)):
        values = [values[()] if isinstance(values, np.ndarray) else values] * n
    if isinstance(values, list):
        values = np.array(values) if all(map(_is_number, values)) else specs.objects(values)
    return values.copy() if values.dtype.kind in "biufc" else copy.deepcopy(values.astype(object))


def common_dtype(arrays: list[np.ndarray]) -> np.dtype[Any] | None:
    """The numeric dtype that holds all these batches exactly, if there is one and their members' shapes agree."""
    first = arrays[0]
    if len(arrays) == 1:
        return first.dtype if first.dtype.kind in "biufc" else None
    dtypes = {array.dtype for array in arrays}
    if any(dtype.kind not in "biufc" for dtype in dtypes) or len({array.shape[1:] for array in arrays}) > 1:
        return None
    dtype = np.result_type(*dtypes)
    return None if would_round(arrays, dtype) else dtype


def would_round(arrays: Iterable[np.ndarray], dtype: np.dtype[Any]) -> bool:
    """Whether `dtype` is a float, and one of the arrays has an integer that is too large for it."""
    return dtype.kind in "fc" and any(
        array.dtype.kind in "iu" and ((array > 2**53) | (array < -(2**53))).any() for array in arrays
    )


class InfoBuilder:
    """Collects the values of a whole info, or of one of its keys, and builds arrays that lose none of them."""

    def __init__(self) -> None:
        self.pieces: list[tuple[Cells, np.ndarray]] = []
        self.dict_cells: list[Cells] = []
        self.members: dict[Any, InfoBuilder] = {}

    def add(self, path: Path, cells: Cells, values: np.ndarray | None) -> "InfoBuilder":
        """Puts `values` at `cells` under `path`, and returns the builder of that key.

        None stands for dicts, whose members are added afterwards.
        """
        builder = self
        for key in path:
            builder = builder.members.get(key) or builder.members.setdefault(key, InfoBuilder())
        if values is None:
            builder.dict_cells.append(cells)
        else:
            builder.pieces.append((cells, values))
        return builder

    def build(self, shape: tuple[int, ...]) -> Info:
        info: Info = {}
        for key, member in self.members.items():
            mask = np.zeros(math.prod(shape), bool)
            for cells in member.dict_cells:
                mask[cells] = True
            for cells, _ in member.pieces:
                mask[cells] = True
            values = member._array(shape) if member.pieces else member.build(shape)
            put(info, key, values, mask.reshape(shape))
        return info

    def _array(self, shape: tuple[int, ...]) -> np.ndarray:
        size = math.prod(shape)
        dtype = None if self.dict_cells else common_dtype([values for _, values in self.pieces])
        if dtype is not None:
            array = np.zeros((size, *self.pieces[0][1].shape[1:]), dtype)
            for cells, values in self.pieces:
                array[cells] = values
            return array.reshape(shape + array.shape[1:])
        array = np.full(size, None, object)
        for cells, values in self.pieces:
            array[cells] = specs.objects(values.copy())
        dicts = self.build((size,))
        for cells in self.dict_cells:
            array[cells] = specs.objects(unbatch(dicts, np.arange(size)[cells].tolist()))
        return array.reshape(shape)


# A step's row in the rollout, the environments that count in it, and their info or one of its values.
_Step = tuple[int, np.ndarray, Any]


class InfoStack:
    """The batched infos of another library's vector environment, stacked over the steps of a rollout.

    A step only takes a copy. `build` then goes key by key, with a few NumPy calls for all the steps together.
    """

    def __init__(self, num_envs: int, keys: tuple[Any, ...] | None) -> None:
        self.num_envs, self.keys = num_envs, keys
        self.everywhere = np.ones(num_envs, bool)
        self.steps: list[_Step] = []

    def add(self, t: int, info: Info, where: np.ndarray) -> None:
        if self.keys is not None:
            info = select(info, self.keys)
        if not _FINAL_KEYS.isdisjoint(info):
            info = {key: values for key, values in info.items() if key not in _FINAL_KEYS}
        self.steps.append((t, where, self._snapshot(info, ())))

    def add_own(self, t: int, i: int, info: Info) -> None:
        """Adds the info of environment `i` alone, which is not batched."""
        n = self.num_envs
        repeated = {
            key: np.stack([x] * n) if isinstance(x, np.ndarray) else [x] * n for key, x in info.items()
        }
        self.add(t, repeated, np.arange(n) == i)

    def _snapshot(self, info: Info, path: Path) -> Info:
        copied: Info = {}
        n = self.num_envs
        for key, values in info.items():
            if type(values) is np.ndarray and values.ndim and len(values) == n:
                copied[key] = copy.deepcopy(values) if values.dtype.hasobject else values.copy()
            elif isinstance(values, dict):
                tree.check_depth((*path, key))
                copied[key] = self._snapshot(values, (*path, key))
            else:
                values = batch(values, n)
                # If it is not one for each environment, then all of it is everyone's.
                copied[key] = values if len(values) == n else specs.objects([values] * n)
        return copied

    def build(self, shape: tuple[int, ...]) -> Info:
        builder = InfoBuilder()
        self._stack(self.steps, builder)
        return builder.build(shape)

    def _stack(self, steps: list[_Step], into: InfoBuilder) -> None:
        n = self.num_envs
        latest: Any = None
        for key in value_keys({key: None for _, _, info in steps for key in info}):
            mask_key = f"_{key}"
            by_kind: dict[Any, list[_Step]] = defaultdict(list)
            for t, where, info in steps:
                if key in info:
                    values = info[key]
                    kind = dict if type(values) is dict else (values.dtype, values.shape)
                    by_kind[kind].append((t, where & info[mask_key] if mask_key in info else where, values))
            for kind, alike in by_kind.items():
                rows, wheres, batches = zip(*alike, strict=True)
                # Most keys are present just where the one before is. `kept` keeps the ids from being reused.
                if (rows, *map(id, wheres)) != latest:
                    latest, kept = (rows, *map(id, wheres)), wheres
                    present = np.concatenate(kept)
                    cells = np.add.outer(np.multiply(rows, n), range(n)).ravel()[present]
                if len(cells) and kind is dict:
                    self._stack(alike, into.add((key,), cells, None))
                elif len(cells):
                    into.add((key,), cells, np.concatenate(batches)[present])
