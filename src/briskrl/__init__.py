"""Reinforcement learning for PyTorch at the simulator's own speed, with exact data."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from briskrl import algos, losses, nn, returns, spaces, wrappers
    from briskrl.collect.actors.parallel import ParallelCollector
    from briskrl.collect.collector import Collector
    from briskrl.collect.policy import Policy
    from briskrl.collect.rollout import Rollout
    from briskrl.compiler import jit
    from briskrl.envs.torch_cartpole import TorchCartPole
    from briskrl.envs.torch_env import TorchEnv
    from briskrl.envs.torch_pendulum import TorchPendulum
    from briskrl.envs.vector import make_vec
    from briskrl.errors import EnvError
    from briskrl.interop import as_sb3, as_tianshou, as_torchrl, from_sb3
    from briskrl.interop.onnx_export import export
    from briskrl.replay import ReplayBuffer
    from briskrl.training.agent import Agent
    from briskrl.training.evaluation import evaluate
    from briskrl.training.train import load, resume, train, train_iter

# Names load on first use, so that workers, `make_vec` and `--help` never pay for torch.
_HOMES = {
    "Agent": "training.agent",
    "evaluate": "training.evaluation",
    "export": "interop.onnx_export",
    "from_sb3": "interop",
    "jit": "compiler",
    "load": "training.train",
    "resume": "training.train",
    "train": "training.train",
    "train_iter": "training.train",
    "Collector": "collect.collector",
    "EnvError": "errors",
    "ParallelCollector": "collect.actors.parallel",
    "TorchCartPole": "envs.torch_cartpole",
    "TorchEnv": "envs.torch_env",
    "TorchPendulum": "envs.torch_pendulum",
    "Policy": "collect.policy",
    "as_sb3": "interop",
    "as_tianshou": "interop",
    "as_torchrl": "interop",
    "make_vec": "envs.vector",
    "ReplayBuffer": "replay",
    "Rollout": "collect.rollout",
}

__all__ = [
    "Agent",
    "Collector",
    "EnvError",
    "ParallelCollector",
    "Policy",
    "ReplayBuffer",
    "Rollout",
    "TorchCartPole",
    "TorchEnv",
    "TorchPendulum",
    "algos",
    "as_sb3",
    "as_tianshou",
    "as_torchrl",
    "evaluate",
    "export",
    "from_sb3",
    "jit",
    "load",
    "losses",
    "make_vec",
    "nn",
    "resume",
    "returns",
    "spaces",
    "train",
    "train_iter",
    "wrappers",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'briskrl' has no attribute {name!r}")
    if name not in _HOMES:
        return importlib.import_module(f"briskrl.{name}")
    return getattr(importlib.import_module(f"briskrl.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
