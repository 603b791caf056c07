"""Losses as pure functions of tensors. Each returns one value per sample, and refuses to broadcast."""

from briskrl.losses.policy import approximate_kl, clipped_surrogate, policy_gradient
from briskrl.losses.value import squared_error

__all__ = [
    "approximate_kl",
    "clipped_surrogate",
    "policy_gradient",
    "squared_error",
]
