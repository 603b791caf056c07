"""The batched infos of another library's vector environment, joined over the steps of a rollout."""

import copy
from collections import defaultdict
from typing import Any

import numpy as np

from briskrl import specs, tree
from briskrl.envs import columns
from briskrl.tree import Path

_FINAL_KEYS = {mask + key for key in ("final_obs", "final_observation", "final_info") for mask in ("", "_")}
Entry = tuple[
    int, np.ndarray, Any
]  # a row, the environments that count in it, and their info or one of its values


class InfoHistory:
    """A step only takes a copy. The joining is done key by key, once for all steps."""

    def __init__(self, num_envs: int, keys: tuple[Any, ...] | None) -> None:
        self.num_envs = num_envs
        self.keys = None if keys is None else {*keys, *(f"_{key}" for key in keys)}
        self.everywhere = np.ones(num_envs, bool)
        self.entries: list[Entry] = []

    def add(self, t: int, info: dict[Any, Any], where: np.ndarray) -> None:
        if self.keys is not None:
            info = {key: values for key, values in info.items() if key in self.keys}
        if not _FINAL_KEYS.isdisjoint(info):
            info = {key: values for key, values in info.items() if key not in _FINAL_KEYS}
        self.entries.append((t, where, self._snapshot(info, ())))

    def add_own(self, t: int, i: int, info: dict[Any, Any]) -> None:
        """The info of environment `i` alone, not batched."""
        n = self.num_envs
        repeated = {
            key: np.stack([x] * n) if isinstance(x, np.ndarray) else [x] * n for key, x in info.items()
        }
        self.add(t, repeated, np.arange(n) == i)

    def _snapshot(self, info: dict[Any, Any], path: Path) -> dict[Any, Any]:
        copied: dict[Any, Any] = {}
        n = self.num_envs
        for key, values in info.items():
            if type(values) is np.ndarray and values.ndim and len(values) == n:
                copied[key] = copy.deepcopy(values) if values.dtype.hasobject else values.copy()
            elif isinstance(values, dict):
                tree.check_depth((*path, key))
                copied[key] = self._snapshot(values, (*path, key))
            else:
                values = columns.batch(values, n)
                # If it is not one for each environment, then all of it is everyone's.
                copied[key] = values if len(values) == n else specs.objects([values] * n)
        return copied

    def build(self, shape: tuple[int, ...]) -> dict[str, Any]:
        column = columns.Column()
        self._join(self.entries, column)
        return column.build(shape)

    def _join(self, infos: list[Entry], into: columns.Column) -> None:
        keys = {key: None for _, _, info in infos for key in info}
        masks = {f"_{key}" for key in keys}
        latest: Any = None
        for key in [key for key in keys if key not in masks]:
            mask_key = f"_{key}"
            by_kind: dict[Any, list[Entry]] = defaultdict(list)
            for t, where, info in infos:
                if key in info:
                    values = info[key]
                    kind = dict if type(values) is dict else (values.dtype, values.shape)
                    by_kind[kind].append((t, where & info[mask_key] if mask_key in info else where, values))
            for kind, entries in by_kind.items():
                rows, wheres, batches = zip(*entries, strict=True)
                if (rows, *map(id, wheres)) != latest:  # most keys are present just where the one before is
                    latest, kept = (rows, *map(id, wheres)), wheres
                    present = np.concatenate(kept)
                    cells = np.add.outer(np.multiply(rows, self.num_envs), range(self.num_envs)).ravel()[
                        present
                    ]
                if len(cells) and kind is dict:
                    self._join(entries, into.add((key,), cells, None))
                elif len(cells):
                    into.add((key,), cells, np.concatenate(batches)[present])
