"""Losses of a policy that climbs a critic. Tensors are [B] unless noted."""

from torch import Tensor

from briskrl.losses.shapes import same_shape


def deterministic_policy_gradient(q: Tensor) -> Tensor:
    """The loss of DDPG's and TD3's actor (Silver et al. 2014), from the value `q` of its action."""
    return -q


def soft_value(q: Tensor, log_prob: Tensor, alpha: float | Tensor) -> Tensor:
    """The value with its entropy bonus (Haarnoja et al. 2018, eq. 3), from one action that the policy drew."""
    same_shape(q=q, log_prob=log_prob)
    return q - alpha * log_prob


def soft_policy_loss(q: Tensor, log_prob: Tensor, alpha: float | Tensor) -> Tensor:
    """The loss of SAC's actor (Haarnoja et al. 2018, eq. 7)."""
    return -soft_value(q, log_prob, alpha)


def discrete_soft_value(q: Tensor, log_probs: Tensor, alpha: float | Tensor) -> Tensor:
    """`soft_value` as an exact expectation (Christodoulou 2019). Both tensors are [B, actions]."""
    return (log_probs.exp() * soft_value(q, log_probs, alpha)).sum(1)


def discrete_soft_policy_loss(q: Tensor, log_probs: Tensor, alpha: float | Tensor) -> Tensor:
    """The loss of discrete SAC's actor (Christodoulou 2019). Both tensors are [B, actions]."""
    return -discrete_soft_value(q, log_probs, alpha)


def temperature_loss(log_alpha: Tensor, entropy: Tensor, target_entropy: float | Tensor) -> Tensor:
    """Raises the scalar `log_alpha` while the entropy is below its target, and lowers it while above."""
    return log_alpha * (entropy - target_entropy)
