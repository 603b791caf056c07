"""A head's noise, drawn where the head runs."""

from typing import Any, Self

import numpy as np
import torch
from torch import Tensor


class DeviceNoise:
    """Stands in for a NumPy generator, with the draws that heads make of one. They are float32 tensors."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.generator = device, torch.Generator(device)

    def following(self, rng: np.random.Generator) -> Self:
        """Takes its seed from `rng`, which so stays all the random state that there is to save."""
        self.generator.manual_seed(int(rng.integers(2**63)))
        return self

    def random(self, size: tuple[int, ...], dtype: Any) -> Tensor:
        return torch.rand(size, generator=self.generator, device=self.device)

    def standard_normal(self, size: tuple[int, ...], dtype: Any) -> Tensor:
        return torch.randn(size, generator=self.generator, device=self.device)

    def gumbel(self, loc: float, scale: float, size: tuple[int, ...]) -> Tensor:
        return (
            loc - scale * torch.empty(size, device=self.device).exponential_(generator=self.generator).log()
        )
