"""The algorithms and their settings. An algorithm loads on first use, so settings need no torch."""

import importlib
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Protocol

from briskrl.algos.settings import (
    A2CSettings,
    BCSettings,
    CQLSettings,
    DDPGSettings,
    DiscreteSACSettings,
    DQNSettings,
    IQLSettings,
    OfflineSettings,
    OffPolicySettings,
    OnPolicySettings,
    PPOSettings,
    PQNSettings,
    RainbowSettings,
    REDQSettings,
    ReinforceSettings,
    SACSettings,
    Settings,
    TD3Settings,
    TQCSettings,
    undeclared,
)
from briskrl.errors import unknown

if TYPE_CHECKING:
    from briskrl.collect.policy import Policy

# name: (module, class, settings)
ALGORITHMS: dict[str, tuple[str, str, type[Settings]]] = {
    "ppo": ("ppo", "PPO", PPOSettings),
    "a2c": ("a2c", "A2C", A2CSettings),
    "reinforce": ("a2c", "Reinforce", ReinforceSettings),
    "pqn": ("pqn", "PQN", PQNSettings),
    "dqn": ("dqn", "DQN", DQNSettings),
    "rainbow": ("dqn", "Rainbow", RainbowSettings),
    "ddpg": ("td3", "DDPG", DDPGSettings),
    "td3": ("td3", "TD3", TD3Settings),
    "sac": ("sac", "SAC", SACSettings),
    "discrete_sac": ("sac", "DiscreteSAC", DiscreteSACSettings),
    "redq": ("sac", "REDQ", REDQSettings),
    "tqc": ("tqc", "TQC", TQCSettings),
    "cql": ("offline", "CQL", CQLSettings),
    "iql": ("offline", "IQL", IQLSettings),
    "bc": ("bc", "BC", BCSettings),
}

__all__ = [
    "A2C",
    "BC",
    "CQL",
    "DDPG",
    "DQN",
    "IQL",
    "PPO",
    "PQN",
    "REDQ",
    "SAC",
    "TD3",
    "TQC",
    "A2CSettings",
    "Algo",
    "Algorithm",
    "BCSettings",
    "CQLSettings",
    "DDPGSettings",
    "DQNSettings",
    "DiscreteSAC",
    "DiscreteSACSettings",
    "IQLSettings",
    "OffPolicySettings",
    "OfflineSettings",
    "OnPolicySettings",
    "PPOSettings",
    "PQNSettings",
    "REDQSettings",
    "Rainbow",
    "RainbowSettings",
    "Reinforce",
    "ReinforceSettings",
    "SACSettings",
    "Settings",
    "TD3Settings",
    "TQCSettings",
]


class Algo(Protocol):
    """The interface that `train` needs of an algorithm. `Algorithm` is a base class that helps to implement it.

    The class has an attribute `Settings`, and is called as `Algo(obs_space, action_space, settings, network=None)`. If
    the object has a `device` attribute, the progress display shows it.

    Attributes:
        policy: The `Policy` that collects. If `policy.module` is a `briskrl.nn.Actor`, the agent can be exported.
        progress: The share of the run that is done, from 0 to 1. The training loop sets it before each round, so that
            schedules can read it.
    """

    policy: "Policy"
    progress: float

    def update(self, data: Any) -> Mapping[str, Any]:
        """Learns from a `Rollout` or from a replay `Batch`, depending on the class of the settings.

        Returns a dict of metrics, which are numbers or scalar tensors.
        """

    def state_dict(self) -> dict[str, Any]:
        """Returns everything that changes during learning: weights, optimisers, statistics and random generators."""

    def load_state_dict(self, state: dict[str, Any], /) -> Any: ...


def builtin_name(algo: str | type) -> str | None:
    """The name of the built-in algorithm that `algo` is, or derives from."""
    if isinstance(algo, str):
        return algo
    names = {(f"{__name__}.{module}", cls): name for name, (module, cls, _) in ALGORITHMS.items()}
    return next(filter(None, (names.get((base.__module__, base.__name__)) for base in algo.__mro__)), None)


def algorithm_class(algo: str | type) -> Any:
    """The class that a name stands for. A user's class is returned as it is."""
    if isinstance(algo, type):
        return algo
    module, name, _ = _entry(algo)
    return getattr(importlib.import_module(f"briskrl.algos.{module}"), name)


def settings_class(algo: str | type) -> type[Settings]:
    if not isinstance(algo, type):
        return _entry(algo)[2]
    settings = getattr(algo, "Settings", None)
    if not (isinstance(settings, type) and issubclass(settings, Settings)):
        raise ValueError(
            f"{algo.__name__} needs a class attribute `Settings`, which says whether it learns from rollouts, a "
            "replay buffer or a dataset. Add, for example, `Settings = briskrl.algos.OnPolicySettings`, or a frozen "
            "dataclass derived from that."
        )
    for advice in undeclared(settings).values():
        warnings.warn(advice, stacklevel=1)  # From one place, so that it is shown once.
    return settings


def _entry(name: str) -> tuple[str, str, type[Settings]]:
    if name not in ALGORITHMS:
        raise unknown("algorithm", name, ALGORITHMS)
    return ALGORITHMS[name]


def __getattr__(name: str) -> Any:
    if name == "Algorithm":
        return importlib.import_module("briskrl.algos.algorithm").Algorithm
    for algo, (_, class_name, _) in ALGORITHMS.items():
        if name == class_name:
            return algorithm_class(algo)
    raise AttributeError(f"module 'briskrl.algos' has no attribute {name!r}")
