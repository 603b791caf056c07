"""Random numbers that belong to an algorithm or a run, and leave the caller's alone."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn


class Randomness(nn.Module):
    """A `torch.Generator` whose state is saved in the `state_dict` of the module that holds it."""

    def __init__(self, seed: int, device: str | torch.device = "cpu") -> None:
        super().__init__()
        self.generator = torch.Generator(device).manual_seed(seed)
        self._on_cuda: torch.Generator | None = None

    def normal(self, shape: tuple[int, ...], device: torch.device) -> Tensor:
        """Standard normal noise on `device`."""
        generator = self._on_cuda or self.generator
        return torch.randn(shape, generator=generator, device=generator.device).to(device)

    def continue_on(self, device: torch.device) -> None:
        """Seeds a generator on a CUDA `device` for `normal`, since a CUDA graph cannot draw on the CPU.

        Called before each update, it leaves the CPU's generator as all the state, which loads on any machine.
        """
        self._on_cuda = self._on_cuda or torch.Generator(device)
        self._on_cuda.manual_seed(int(torch.randint(2**62, (), generator=self.generator)))

    @contextmanager
    def as_global(self) -> Iterator[None]:
        """Stands in for torch's global generator, from which layers draw their first weights and dropout."""
        device = self.generator.device
        cuda = device.type == "cuda"
        shared = torch.cuda.default_generators[device.index or 0] if cuda else torch.default_generator
        callers = shared.get_state()
        shared.set_state(self.generator.get_state())
        try:
            yield
        finally:
            self.generator.set_state(shared.get_state())
            shared.set_state(callers)

    def get_extra_state(self) -> Tensor:
        return self.generator.get_state()

    def set_extra_state(self, state: Tensor) -> None:
        self.generator.set_state(state.cpu())


def seeded(seed: int) -> AbstractContextManager[None]:
    """Modules made inside `with seeded(seed):` start from the same weights every time."""
    return Randomness(seed).as_global()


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
