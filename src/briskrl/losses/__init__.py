"""Losses as pure functions of tensors. Each returns one value per sample, and refuses to broadcast."""

from briskrl.losses.actor import (
    deterministic_policy_gradient,
    discrete_soft_policy_loss,
    discrete_soft_value,
    soft_policy_loss,
    soft_value,
    temperature_loss,
)
from briskrl.losses.offline import advantage_weighted, conservative_penalty, expectile_error
from briskrl.losses.policy import approximate_kl, clipped_surrogate, policy_gradient
from briskrl.losses.td import categorical_target, cross_entropy, huber_error, td_target
from briskrl.losses.value import squared_error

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
    "soft_policy_loss",
    "soft_value",
    "squared_error",
    "td_target",
    "temperature_loss",
]
