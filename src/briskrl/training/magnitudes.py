"""Observations so large that a network would learn nothing from them, or turn them into NaN."""

import warnings
from typing import Any

import numpy as np
from gymnasium import spaces

from briskrl import specs, tree
from briskrl.collect.rollout import Rollout
from briskrl.errors import EnvError
from briskrl.spaces import SQUARE_OVERFLOWS, STANDS_FOR_INFINITY

_LARGE = 1e6
_FINEST = 1e-13  # Standardising keeps differences down to about this share of a value.


class Magnitudes:
    """Names such an element, in an error or a warning. A rollout needs `check` if it has a value of `limit` or more.

    A user's own network, given observations as they are, may scale them itself. It is never stopped.
    """

    def __init__(self, space: spaces.Space[Any], normalized: bool, own_network: bool) -> None:
        self._leaves, self._normalized = _boxes(space), normalized
        self._most = STANDS_FOR_INFINITY if normalized else np.inf if own_network else SQUARE_OVERFLOWS
        self._least = SQUARE_OVERFLOWS if own_network and not normalized else _LARGE
        self.limit, self._warned = np.float32(self._least), False

    def check(self, rollout: Rollout) -> None:
        rollout = rollout.to(None)
        for leaf in self._leaves:
            rows = np.concatenate(
                [leaf.pick(x, "obs")[rollout.valid] for x in (rollout.obs, rollout.next_obs)]
            )
            sizes = np.nan_to_num(abs(rows.astype(np.float64)), posinf=0)  # Those have an error of their own.
            if (largest := sizes.max(initial=0)) >= self._most:
                raise self._refusal(rollout, leaf, np.unravel_index(sizes.argmax(), sizes.shape))
            # The next look is only once the values have doubled.
            self.limit = max(self.limit, np.float32(min(largest, self._most / 2, STANDS_FOR_INFINITY) * 2))
            for element in np.argwhere(sizes.max(0, initial=0) >= self._least)[: 1000 * (not self._warned)]:
                if fault := self._fault(rows[:, *element], sizes[:, *element]):
                    self._warned = True
                    warnings.warn(f"{leaf.element_name('obs', element)} {fault}", stacklevel=2)
                    break

    def _refusal(self, rollout: Rollout, leaf: specs.Leaf, place: tuple[Any, ...]) -> EnvError:
        (row, *element), cells = place, np.argwhere(rollout.valid)
        t, i = cells[row % len(cells)]
        value = leaf.pick(rollout.obs if row < len(cells) else rollout.next_obs, "obs")[t, i, *element]
        env_id, real = int(rollout.env_ids[i]), " If it is a real value, pass normalize_obs=True."
        whose = f" for agent {rollout.agents[i]!r}" if rollout.agents else ""
        return EnvError(
            f"Environment {env_id} returned {leaf.element_name('obs', element)} = {value:.3g}{whose}, which is too "
            'large to learn from. If it stands for "nothing", replace it in a wrapper by a value of the usual size, '
            f"with a flag beside it.{real * int(abs(value) < STANDS_FOR_INFINITY)}",
            [env_id],
        )

    def _fault(self, values: np.ndarray, sizes: np.ndarray) -> str | None:
        largest = sizes.max()
        if not self._normalized:
            return f"reaches {largest:.3g}, and a network learns little from inputs so large. Pass normalize_obs=True."
        if len(np.unique(values[sizes < largest / _LARGE])) > 1:
            return (
                f"reaches {largest:.3g}, beside values a million times smaller, which standardising makes all alike. "
                'If the large ones stand for "nothing", replace them in a wrapper. If not, take a logarithm.'
            )
        if 0 < values.max().item() - values.min().item() < _FINEST * largest:
            return f"is near {largest:.3g} and changes only past its 13th digit. Subtract an offset in a wrapper."
        return None


def starts_large(collector: Any) -> bool:
    """Whether a Box in a collector's present observations is too large to learn from unscaled. Actors do not tell."""
    leaves, boxes = tree.leaves(specs.of(collector.observation_space)), _boxes(collector.observation_space)
    rows = collector.state_dict().get("streams", {}).get("obs", ()) if boxes and not collector.groups else ()
    paths = {leaf.path for leaf in boxes}
    return any(leaf.path in paths and (abs(x) >= _LARGE).any() for leaf, x in zip(leaves, rows, strict=False))


def _boxes(space: spaces.Space[Any]) -> list[specs.Leaf]:
    """Those whose dtype can hold a large value."""
    leaves = tree.leaves(specs.of(space))
    return [leaf for leaf in leaves if isinstance(leaf.space, spaces.Box) and leaf.dtype.itemsize >= 4]
