"""The algorithms and their settings. An algorithm loads on first use, so settings need no torch."""

import importlib
from typing import Any

from briskrl.algos.offpolicy_settings import (
    CQLSettings,
    DDPGSettings,
    DiscreteSACSettings,
    DQNSettings,
    IQLSettings,
    OfflineSettings,
    OffPolicySettings,
    RainbowSettings,
    REDQSettings,
    SACSettings,
    TD3Settings,
)
from briskrl.algos.protocol import Algo
from briskrl.algos.settings import A2CSettings, OnPolicySettings, PPOSettings, ReinforceSettings, Settings
from briskrl.errors import unknown

# name: (module, class, settings)
ALGORITHMS: dict[str, tuple[str, str, type[Settings]]] = {
    "ppo": ("ppo", "PPO", PPOSettings),
    "a2c": ("a2c", "A2C", A2CSettings),
    "reinforce": ("a2c", "Reinforce", ReinforceSettings),
    "dqn": ("dqn", "DQN", DQNSettings),
    "rainbow": ("dqn", "Rainbow", RainbowSettings),
    "ddpg": ("td3", "DDPG", DDPGSettings),
    "td3": ("td3", "TD3", TD3Settings),
    "sac": ("sac", "SAC", SACSettings),
    "discrete_sac": ("sac", "DiscreteSAC", DiscreteSACSettings),
    "redq": ("sac", "REDQ", REDQSettings),
    "cql": ("offline", "CQL", CQLSettings),
    "iql": ("offline", "IQL", IQLSettings),
}

__all__ = [
    "A2C",
    "CQL",
    "DDPG",
    "DQN",
    "IQL",
    "PPO",
    "REDQ",
    "SAC",
    "TD3",
    "A2CSettings",
    "Algo",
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
    "REDQSettings",
    "Rainbow",
    "RainbowSettings",
    "Reinforce",
    "ReinforceSettings",
    "SACSettings",
    "Settings",
    "TD3Settings",
]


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
            f"{algo.__name__} needs a class attribute `Settings`, which says what it learns from. Add, for "
            "example, `Settings = briskrl.algos.OnPolicySettings`, or a frozen dataclass derived from that."
        )
    return settings


def _entry(name: str) -> tuple[str, str, type[Settings]]:
    if name not in ALGORITHMS:
        raise unknown("algorithm", name, ALGORITHMS)
    return ALGORITHMS[name]


def __getattr__(name: str) -> Any:
    for algo, (_, class_name, _) in ALGORITHMS.items():
        if name == class_name:
            return algorithm_class(algo)
    raise AttributeError(f"module 'briskrl.algos' has no attribute {name!r}")
