"""Policy-gradient losses. All tensors are [B]."""

import torch
from torch import Tensor

from briskrl.losses.shapes import same_shape


def policy_gradient(log_prob: Tensor, advantage: Tensor) -> Tensor:
    """The loss of REINFORCE (Williams 1992) and A2C (Mnih et al. 2016)."""
    same_shape(log_prob=log_prob, advantage=advantage)
    return -log_prob * advantage


def clipped_surrogate(log_ratio: Tensor, advantage: Tensor, clip: float | Tensor) -> Tensor:
    """PPO's policy loss (Schulman et al. 2017, eq. 7)."""
    same_shape(log_ratio=log_ratio, advantage=advantage)
    ratio = log_ratio.exp()
    clipped = ratio.clamp(1 - clip, 1 + clip)  # type: ignore[arg-type]
    return -torch.minimum(ratio * advantage, clipped * advantage)


def approximate_kl(log_ratio: Tensor) -> Tensor:
    """An estimate of KL(old || new), unbiased and never negative, from `log(new / old)` of old's samples."""
    return log_ratio.expm1() - log_ratio
