"""GAE for tensors on an accelerator, which a trip to the host's scan would have to wait for."""

import torch
from torch import Tensor


@torch.no_grad()
def gae(
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    gamma: float,
    lam: float,
) -> tuple[Tensor, Tensor]:
    """`returns.gae` for tensors of one shape, in log2(steps) passes (Hillis and Steele 1986)."""
    dtype = torch.promote_types(value.dtype, torch.float32)
    reward, value, next_value = reward.to(dtype), value.to(dtype), next_value.to(dtype)
    sums = reward + torch.where(terminated.bool(), 0, gamma * next_value) - value
    # `reaches[t]` says that no episode ends within the `span` steps that `sums[t]` covers so far.
    reaches, span = ~(terminated.bool() | truncated.bool()), 1
    while span < len(sums) and (decay := (gamma * lam) ** span):
        sums[:-span] += torch.where(reaches[:-span], decay * sums[span:], 0)
        reaches[:-span] = reaches[:-span] & reaches[span:]
        span *= 2
    return sums, value + sums
