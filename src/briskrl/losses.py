"""The losses of the built-in algorithms, and their targets, as the papers write them.

Tensors have the shape `[B]` unless noted, where `B` is the batch size. Each function returns one value for each sample,
so take the mean yourself. Tensors whose shapes differ raise an error, and are not broadcast.
"""

import torch
from torch import Tensor

__all__ = [
    "advantage_weighted",
    "approximate_kl",
    "categorical_target",
    "clipped_surrogate",
    "conservative_penalty",
    "cross_entropy",
    "deterministic_policy_gradient",
    "discrete_soft_policy_loss",
    "discrete_soft_value",
    "expectile_error",
    "huber_error",
    "policy_gradient",
    "quantile_huber_error",
    "soft_policy_loss",
    "soft_value",
    "squared_error",
    "td_target",
    "temperature_loss",
]


def policy_gradient(log_prob: Tensor, advantage: Tensor) -> Tensor:
    """The loss of REINFORCE (Williams 1992) and A2C (Mnih et al. 2016)."""
    _same_shape(log_prob=log_prob, advantage=advantage)
    return -log_prob * advantage


def clipped_surrogate(log_ratio: Tensor, advantage: Tensor, clip: float | Tensor) -> Tensor:
    """PPO's policy loss (Schulman et al. 2017, eq. 7). `log_ratio` is `log(new / old)` of an action's probability."""
    _same_shape(log_ratio=log_ratio, advantage=advantage)
    ratio = log_ratio.exp()
    clipped = ratio.clamp(1 - clip, 1 + clip)  # type: ignore[arg-type]
    return -torch.minimum(ratio * advantage, clipped * advantage)


def approximate_kl(log_ratio: Tensor) -> Tensor:
    """An estimate of KL(old || new) that is unbiased and never negative.

    `log_ratio` is `log(new / old)` of the probability of an action that the old policy drew.
    """
    return log_ratio.expm1() - log_ratio  # (ratio - 1) - log(ratio)


def squared_error(value: Tensor, target: Tensor) -> Tensor:
    """The loss of a value function or a critic."""
    _same_shape(value=value, target=target)
    return (value - target).square()


def td_target(reward: Tensor, discount: Tensor, next_value: Tensor) -> Tensor:
    """The TD target `reward + discount * next_value`. A replay batch's `discount` is 0 after termination."""
    _same_shape(reward=reward, discount=discount, next_value=next_value)
    return reward + torch.where(discount != 0, discount * next_value, 0)  # 0 * NaN would be NaN


def huber_error(value: Tensor, target: Tensor) -> Tensor:
    """DQN's loss (Mnih et al. 2015): `error ** 2 / 2` while `abs(error) < 1`, and `abs(error) - 1 / 2` beyond."""
    _same_shape(value=value, target=target)
    return torch.nn.functional.huber_loss(value, target, reduction="none")


def categorical_target(reward: Tensor, discount: Tensor, next_probs: Tensor, support: Tensor) -> Tensor:
    """The target distribution of C51 and Rainbow (Bellemare et al. 2017, eq. 7).

    It is the distribution of `reward + discount * Z`, projected on `support`, where `Z` has the probabilities
    `next_probs`. Those and the result are `[B, atoms]`. `support` is `[atoms]`, and rises in even steps.
    """
    _same_shape(reward=reward, discount=discount, next_probs=next_probs[:, 0])
    last = len(support) - 1
    spacing = (support[-1] - support[0]) / last
    returns = reward[:, None] + discount[:, None] * support
    position = ((returns - support[0]) / spacing).clamp(0, last)
    # Each return's probability is shared between the two atoms around it, and the nearer one gets more.
    lower = position.long().clamp(0, last - 1)
    upper_share = position - lower
    target = torch.zeros_like(next_probs).scatter_add(1, lower, next_probs * (1 - upper_share))
    return target.scatter_add(1, lower + 1, next_probs * upper_share)


def cross_entropy(logits: Tensor, target_probs: Tensor) -> Tensor:
    """The loss of C51 and Rainbow (Bellemare et al. 2017). Both tensors are `[B, atoms]`."""
    _same_shape(logits=logits, target_probs=target_probs)
    return -(target_probs * logits.log_softmax(1)).sum(1)


def quantile_huber_error(quantiles: Tensor, atoms: Tensor) -> Tensor:
    """The loss of quantile regression (Dabney et al. 2018) and of TQC's critics.

    `quantiles` is `[..., B, M]`, at the levels `(m + 1/2) / M`. `atoms` is `[B, K]`, and holds equally likely target
    returns. The loss is averaged over all pairs of a quantile and an atom, so the result is `[..., B]`.
    """
    if atoms.ndim != 2 or quantiles.shape[-2:-1] != atoms.shape[:1]:
        raise ValueError(
            f"A loss needs quantiles of [..., B, M] and atoms of [B, K], not {list(quantiles.shape)} and "
            f"{list(atoms.shape)}."
        )
    count = quantiles.shape[-1]
    levels = (torch.arange(count, device=atoms.device)[:, None] + 0.5) / count
    value, target = torch.broadcast_tensors(quantiles[..., None], atoms[:, None])
    return (torch.where(target < value, 1 - levels, levels) * huber_error(value, target)).mean((-2, -1))


def deterministic_policy_gradient(q: Tensor) -> Tensor:
    """The loss of DDPG's and TD3's actor (Silver et al. 2014), from the value `q` of its action."""
    return -q


def soft_value(q: Tensor, log_prob: Tensor, alpha: float | Tensor) -> Tensor:
    """The value with its entropy bonus (Haarnoja et al. 2018, eq. 3), from one action that the policy drew."""
    _same_shape(q=q, log_prob=log_prob)
    return q - alpha * log_prob


def soft_policy_loss(q: Tensor, log_prob: Tensor, alpha: float | Tensor) -> Tensor:
    """The loss of SAC's actor (Haarnoja et al. 2018, eq. 7)."""
    return -soft_value(q, log_prob, alpha)


def discrete_soft_value(q: Tensor, log_probs: Tensor, alpha: float | Tensor) -> Tensor:
    """`soft_value` as an exact expectation over the actions (Christodoulou 2019). Both tensors are `[B, actions]`."""
    return (log_probs.exp() * soft_value(q, log_probs, alpha)).sum(1)


def discrete_soft_policy_loss(q: Tensor, log_probs: Tensor, alpha: float | Tensor) -> Tensor:
    """The loss of discrete SAC's actor (Christodoulou 2019). Both tensors are `[B, actions]`."""
    return -discrete_soft_value(q, log_probs, alpha)


def temperature_loss(log_alpha: Tensor, entropy: Tensor, target_entropy: float | Tensor) -> Tensor:
    """The loss of SAC's temperature.

    Minimising it raises the scalar `log_alpha` while the entropy is below its target, and lowers it otherwise.
    """
    return log_alpha * (entropy - target_entropy)


def conservative_penalty(q: Tensor, sampled_q: Tensor, log_density: Tensor) -> Tensor:
    """The penalty of CQL(H) (Kumar et al. 2020, eq. 4).

    It is a soft maximum of the Q-values, minus the value `q` of the dataset's action. `sampled_q` holds the values of
    sampled actions, and `log_density` the log-density with which each was drawn. Both are `[samples, B]`.
    """
    _same_shape(sampled_q=sampled_q, log_density=log_density)
    _same_shape(q=q, each_sample=sampled_q[0])
    return (sampled_q - log_density).logsumexp(0) - q


def expectile_error(value: Tensor, target: Tensor, expectile: float) -> Tensor:
    """IQL's value loss (Kostrikov et al. 2022, eq. 5): a squared error that weighs higher targets more."""
    _same_shape(value=value, target=target)
    error = target - value
    return torch.where(error > 0, expectile, 1 - expectile) * error.square()


def advantage_weighted(log_prob: Tensor, advantage: Tensor, beta: float, max_weight: float = 100.0) -> Tensor:
    """IQL's policy loss (Kostrikov et al. 2022, eq. 7). With `beta` 0 it is behaviour cloning."""
    _same_shape(log_prob=log_prob, advantage=advantage)
    return -(beta * advantage).exp().clamp(max=max_weight) * log_prob


def _same_shape(**tensors: Tensor) -> None:
    """Keeps `[B, 1]` against `[B]` from silently becoming a `[B, B]` loss."""
    first, *others = tensors.values()
    if any(other.shape != first.shape for other in others):
        shapes = ", ".join(f"{name} is {list(tensor.shape)}" for name, tensor in tensors.items())
        raise ValueError(f"A loss needs tensors of one shape, but {shapes}. Squeeze the extra axis.")
