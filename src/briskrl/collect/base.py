"""What `Collector` and `ParallelCollector` both offer, by passing it on to their environments."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import gymnasium as gym
import numpy as np

from briskrl import errors


def _counter(name: str) -> Any:
    """A count that the pool keeps, as an attribute of its collector."""
    return property(
        lambda self: getattr(self._source, name), lambda self, value: setattr(self._source, name, value)
    )


class BaseCollector:
    _source: Any  # a pool of workers or of actors, or another library's vector environment
    num_envs: int
    groups: dict[str, tuple[Any, ...]] | None = None  # of a PettingZoo environment's agents
    _check_attr: Callable[[str, Any], None] | None = None  # a stored run's, which refuses what it cannot save
    restarts: int = _counter("restarts")
    broken_episodes: int = _counter("broken_episodes")

    def __init__(
        self, steps: int, seed: int | None, info_keys: Iterable[Any] | None, store_device: Any
    ) -> None:
        self.steps, self.store_device = errors.count("steps", steps), store_device
        self._seed = None if seed is None else errors.count("seed", seed, least=0)
        self._info_keys = (
            None if info_keys is None else (info_keys,) if isinstance(info_keys, str) else tuple(info_keys)
        )
        self.deterministic, self.seconds = False, {"env": 0.0, "policy": 0.0}

    @property
    def observation_space(self) -> gym.Space[Any]:
        """The observation space of one environment."""
        return self._source.observation_space

    @property
    def action_space(self) -> gym.Space[Any]:
        """The action space of one environment."""
        return self._source.action_space

    def _columns(self, mask: Any) -> np.ndarray:
        """The ids of the environments where `mask` is true, or of all for None."""
        return np.arange(self.num_envs)[slice(None) if mask is None else np.asarray(mask, bool)]

    def call(self, name: str | Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Calls a method, or reads an attribute, of each environment, and returns the results.

        If `name` is a function, it is called with each environment, in the process that holds the environment.
        """
        return self._source.call(name, args, kwargs)

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Returns an attribute of each environment."""
        return self.call(name)

    def set_attr(self, name: str, values: Sequence[Any] | Any) -> None:
        """Sets an attribute of each environment. A list or tuple must have one value for each environment.

        The attribute is set again if a crashed worker is replaced.
        """
        if self._check_attr:
            each = list(values) if isinstance(values, list | tuple) else values
            self._check_attr(f"The value of set_attr({name!r}), which is saved with the run,", each)
        self._source.set_attr(name, values)

    def state_dict(self) -> dict[str, Any]:
        """Returns the counters, and the attributes from `set_attr`. The environments' own state is not included."""
        attributes = {
            name: [by_id[i] for i in range(self.num_envs)] for name, by_id in self._source.attributes.items()
        }
        return {"attributes": attributes, "restarts": self.restarts, "broken_episodes": self.broken_episodes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores what `state_dict` returned."""
        for name, values in state["attributes"].items():
            self.set_attr(name, values)
        self.restarts, self.broken_episodes = state["restarts"], state["broken_episodes"]

    def close(self) -> None:
        self._source.close()

    def __iter__(self) -> Self:
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
