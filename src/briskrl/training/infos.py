"""Users' own numbers, from `info` to the metrics."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from briskrl.collect.rollout import Rollout


class InfoMeans:
    """`info/KEY` is the mean over the steps that reported it, and `final/KEY` over those that ended episodes."""

    def __init__(self, keys: Iterable[str]) -> None:
        self.keys = tuple(keys)
        self.sums: dict[str, list[float]] = {}  # total and count
        self.unseen = set(self.keys)

    def add(self, rollout: Rollout) -> None:
        if not self.keys:
            return
        rollout = rollout.to(None)
        self.unseen -= rollout.info.keys()
        for name, values, reported in _numbers(rollout.info, self.keys):
            for kind, chosen in (("info", values[reported]), ("final", values[reported & rollout.done])):
                if chosen.size:
                    total, count = self.sums.get(f"{kind}/{name}", (0.0, 0))
                    self.sums[f"{kind}/{name}"] = [total + float(chosen.sum()), count + chosen.size]

    @property
    def means(self) -> dict[str, float]:
        return {name: total / count for name, (total, count) in self.sums.items()}


def _numbers(info: dict[Any, Any], keys: Iterable[Any], prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    """The name, values and mask of each entry under `keys` that is numeric."""
    for key in keys:
        values, mask = info.get(key), info.get(f"_{key}")
        if isinstance(values, dict):
            yield from _numbers(values, values, f"{prefix}{key}/")
        elif values is not None and mask is not None:
            if values.dtype.hasobject:  # numbers among other things, such as None
                mask = mask & np.vectorize(lambda x: isinstance(x, int | float | np.number | np.bool_))(
                    values
                )
            yield f"{prefix}{key}", values, mask
