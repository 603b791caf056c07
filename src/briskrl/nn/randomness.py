"""Random numbers that belong to an algorithm or a run, and leave the caller's alone."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor, nn


class Randomness(nn.Module):
    """A `torch.Generator` whose state is saved in the `state_dict` of the module that holds it."""

    def __init__(self, seed: int, device: str | torch.device = "cpu") -> None:
        super().__init__()
        self.generator = torch.Generator(device).manual_seed(seed)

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
