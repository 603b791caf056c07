"""What `threads="auto"` means."""

from typing import Any

import torch
from torch import nn

from briskrl.algos.settings import Settings
from briskrl.nn.trunk import has_convolution, is_small
from briskrl.training import team

_SMALL_WEIGHTS = 100_000
_SHORT_PASS = 30_000_000  # weights times environments, such as those of the Nature CNN for 16


def choose_threads(algo: Any, settings: Settings) -> tuple[int, int]:
    """Torch's thread counts for learning and for acting.

    Neither depends on `workers`, since another count may round differently.
    """
    if settings.threads != "auto":
        return settings.threads, settings.threads
    members, threads = team.members(algo).values(), torch.get_num_threads()
    if not all(isinstance(x, nn.Module) for x in members):
        return threads, threads
    # Sharing out a small product costs more than it saves, and idle threads spin on the workers' cores.
    if all(is_small(x, _SMALL_WEIGHTS) for x in members):
        return 1, 1
    # On two cores, a second thread saves a fifth of a short pass, and then holds up the only worker for longer.
    rows = settings.num_envs * (settings.learns_from == "rollouts")
    weights = sum(weight.numel() for x in members for weight in x.parameters())
    is_short = rows > 1 and rows * weights < _SHORT_PASS and all(map(has_convolution, members))
    return threads, 1 if threads == 2 and is_short else threads
