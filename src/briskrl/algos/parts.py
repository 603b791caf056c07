"""What every built-in algorithm makes from its settings in the same way."""

from collections.abc import Callable
from typing import Any

from gymnasium import spaces
from torch import nn

from briskrl.algos.settings import Settings
from briskrl.nn import Trunk, graphed, modes
from briskrl.nn.fusing import Fused
from briskrl.nn.tape import Taped
from briskrl.nn.trunk import Network


def make_trunk(
    obs_space: spaces.Space[Any], action_space: spaces.Space[Any], settings: Settings, network: Network | None
) -> Trunk:
    memory: Any = {"recurrent": settings.recurrent, "recurrent_size": settings.recurrent_size}
    return Trunk(obs_space, action_space, network, normalize=settings.normalize_obs, **memory)


def compiled(loss: Callable[..., Any], settings: Settings) -> Callable[..., Any]:
    return modes.compiled(loss) if settings.compile else loss


def replayed(step: Callable[..., Any], algo: nn.Module, settings: Settings) -> Callable[..., Any]:
    """`step`, the part of an update that is only kernels, run without Python where that is possible."""
    if not settings.compile:
        step = Taped(step, algo)
    elif not settings.recurrent:  # whose batches seldom have the same shape twice
        step = Fused(step, algo)
    return graphed(step, settings.cuda_graphs)
