"""Losses that keep a policy to what its dataset supports. Tensors are [B] unless noted."""

import torch
from torch import Tensor

from briskrl.losses.shapes import same_shape


def conservative_penalty(q: Tensor, sampled_q: Tensor, log_density: Tensor) -> Tensor:
    """CQL(H)'s penalty (Kumar et al. 2020, eq. 4): a soft maximum of Q, less `q` of the dataset's action.

    `sampled_q` is [samples, B], of actions drawn with `log_density`, which has that shape too.
    """
    same_shape(sampled_q=sampled_q, log_density=log_density)
    same_shape(q=q, each_sample=sampled_q[0])
    return (sampled_q - log_density).logsumexp(0) - q


def expectile_error(value: Tensor, target: Tensor, expectile: float) -> Tensor:
    """IQL's value loss (Kostrikov et al. 2022, eq. 5): a squared error that weighs higher targets more."""
    same_shape(value=value, target=target)
    error = target - value
    return torch.where(error > 0, expectile, 1 - expectile) * error.square()


def advantage_weighted(log_prob: Tensor, advantage: Tensor, beta: float, max_weight: float = 100.0) -> Tensor:
    """IQL's policy loss (Kostrikov et al. 2022, eq. 7). With `beta` 0 it is behaviour cloning."""
    same_shape(log_prob=log_prob, advantage=advantage)
    return -(beta * advantage).exp().clamp(max=max_weight) * log_prob
