"""Temporal-difference targets and losses. Tensors are [B] unless noted."""

import torch
from torch import Tensor
from torch.nn import functional

from briskrl.losses.shapes import same_shape


def td_target(reward: Tensor, discount: Tensor, next_value: Tensor) -> Tensor:
    """`reward + discount * next_value`, for a replay batch's `discount`, which is 0 after termination."""
    same_shape(reward=reward, discount=discount, next_value=next_value)
    return torch.addcmul(reward, discount, next_value).where(discount != 0, reward)


def huber_error(value: Tensor, target: Tensor) -> Tensor:
    """DQN's loss (Mnih et al. 2015): half the squared error up to 1, and linear beyond."""
    same_shape(value=value, target=target)
    return functional.huber_loss(value, target, reduction="none")


def categorical_target(reward: Tensor, discount: Tensor, next_probs: Tensor, support: Tensor) -> Tensor:
    """The distribution of `reward + discount * Z`, projected on `support` (Bellemare et al. 2017, eq. 7).

    `next_probs` and the result are [B, atoms]. `support` is [atoms], rising in even steps.
    """
    same_shape(reward=reward, discount=discount, next_probs=next_probs[:, 0])
    last = len(support) - 1
    returns = reward[:, None] + discount[:, None] * support
    position = ((returns - support[0]) * (last / (support[-1] - support[0]))).clamp(0, last)
    below = position.long().clamp(0, last - 1)
    above = next_probs * (position - below)
    return (
        torch.zeros_like(next_probs)
        .scatter_add(1, below, next_probs - above)
        .scatter_add(1, below + 1, above)
    )


def cross_entropy(logits: Tensor, target_probs: Tensor) -> Tensor:
    """The loss of C51 and Rainbow (Bellemare et al. 2017). Both tensors are [B, atoms]."""
    same_shape(logits=logits, target_probs=target_probs)
    return -(target_probs * logits.log_softmax(1)).sum(1)
