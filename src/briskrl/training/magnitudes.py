"""Observations and rewards so large or so small that a network would learn nothing from them, or turn them into NaN."""

import warnings
from typing import Any

import numpy as np
from gymnasium import spaces

from briskrl import specs, tree
from briskrl.collect.rollout import Rollout
from briskrl.errors import EnvError
from briskrl.spaces import SQUARE_OVERFLOWS, STANDS_FOR_INFINITY, bounds

_LARGE, _SMALL = 1e6, 1e-6
_WATCHED_STEPS = 10_000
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
            "large to learn from. If it is a placeholder for a missing value, use a wrapper to replace it by a value "
            f"of the usual size and to add a flag that says so.{real * int(abs(value) < STANDS_FOR_INFINITY)}",
            [env_id],
        )

    def _fault(self, values: np.ndarray, sizes: np.ndarray) -> str | None:
        largest = sizes.max()
        if not self._normalized:
            return f"reaches {largest:.3g}, and a network learns little from inputs so large. Pass normalize_obs=True."
        if len(np.unique(values[sizes < largest / _LARGE])) > 1:
            return (
                f"reaches {largest:.3g}, but also has values a million times smaller, and normalize_obs makes those "
                "all alike. If the large ones are placeholders for a missing value, replace them in a wrapper. If "
                "not, take a logarithm."
            )
        if 0 < values.max().item() - values.min().item() < _FINEST * largest:
            return f"is near {largest:.3g} and changes only past its 13th digit. Subtract an offset in a wrapper."
        return None


class SmallValues:
    """Warns of a Box of observations, or of rewards, that hardly change in a run's first steps.

    Standardising would not help, as it multiplies by 10,000 at most. One small element beside ordinary ones may be
    rounding noise, so it counts only if its bounds are that narrow too. `add` needs rollouts while `ranges` has any.
    """

    def __init__(self, space: spaces.Space[Any], steps: int, sees_unscaled: bool) -> None:
        self._steps_left = min(steps, _WATCHED_STEPS)
        self._leaves = {} if sees_unscaled else {tree.name("obs", x.path): x for x in _boxes(space)}
        self.ranges: dict[str, Any] = dict.fromkeys([*self._leaves, "The reward"], (np.inf, -np.inf))
        for name, leaf in self._leaves.items():
            low, high = (bound.astype(np.float64) / 2 for bound in bounds(leaf.space))
            for element in np.argwhere((low < high) & (high - low < _SMALL / 2))[:1]:
                self._warn(leaf.element_name("obs", element), 2 * (high - low)[*element])
                del self.ranges[name]

    def add(self, rollout: Rollout) -> None:
        rollout = rollout.to(None)
        self._steps_left -= rollout.valid.size
        for name, (low, high) in list(self.ranges.items()) if rollout.valid.any() else ():
            if leaf := self._leaves.get(name):
                rows = leaf.pick(rollout.obs, "obs")[rollout.valid].astype(np.float64)
            else:  # A reward that is always the same still teaches how long to go on.
                rows = np.append(rollout.reward[rollout.valid], 0)
            low, high = self.ranges[name] = np.minimum(low, rows.min(0)), np.maximum(high, rows.max(0))
            spread = 2 * float((high / 2 - low / 2).max(initial=0))
            if spread >= _SMALL or self._steps_left <= 0:
                del self.ranges[name]
                if 0 < spread < _SMALL:
                    self._warn(name, spread)

    def _warn(self, name: str, spread: float) -> None:
        wrapper = "TransformObservation" if name.startswith("obs") else "TransformReward"
        warnings.warn(
            f"{name} varies by only {spread:.2g}, and a network learns little from changes so small. Scale it to "
            f"about 1, with a wrapper such as gymnasium.wrappers.{wrapper}.",
            stacklevel=2,
        )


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
