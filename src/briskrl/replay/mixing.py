"""Batches whose rows are of two kinds: relabelled or not, and from a dataset or not."""

from functools import lru_cache
from typing import Any

import numpy as np

from briskrl import specs, tree
from briskrl.replay.links import NONE
from briskrl.tree import Tree

_ANY_SPACE: Any = None


@lru_cache(16)
def spread(n: int, share: float) -> tuple[np.ndarray, np.ndarray]:
    """That share of `n` rows, and the others. Any run of consecutive rows has the share, to within one row."""
    chosen = np.diff(np.floor(np.arange(n + 1) * share + 0.5)) > 0
    return np.flatnonzero(chosen), np.flatnonzero(~chosen)


def mix(own: dict[str, Tree], theirs: dict[str, Tree], n: int, share: float) -> dict[str, Tree]:
    """The fields of a batch in the layout of `own`, with the dataset's rows `spread` through it."""
    chosen, others = spread(n, share)
    drawn = len(theirs["reward"])
    # With the mean weight, the dataset has its share of the loss too.
    theirs = theirs | {"index": np.full(drawn, NONE), "weight": np.full(drawn, own["weight"].mean())}

    def joined(path: tree.Path, leaf: np.ndarray) -> np.ndarray:
        spec = specs.Leaf(path[1:], _ANY_SPACE, leaf.shape[1:], leaf.dtype)
        rows = np.empty((n, *spec.shape), spec.dtype)
        rows[others] = leaf[: len(others)]
        rows[chosen] = spec.conform(spec.pick(theirs[path[0]], path[0]), path[0], (drawn,))[: len(chosen)]
        return rows

    own = own | {"info": {}}
    try:
        return tree.unflatten(own, [joined(*pair) for pair in tree.flatten(own).items()])
    except specs.SpaceMismatch as error:
        raise ValueError(
            f"The dataset does not fit this buffer: it has {error}. Record it in the same environment, with the "
            "same wrappers."
        ) from None
