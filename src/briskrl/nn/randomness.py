"""Random numbers that belong to an algorithm or a run, and leave the caller's alone."""

import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

_PATIENCE_S = 120.0


class _Turns:
    """A process has one global generator, so threads that stand in for it take turns.

    A thread may be waiting for another during its turn, as when two runs play each other. So a turn that lasts
    too long ends all waiting, for good.
    """

    def __init__(self) -> None:
        self.renew()

    def renew(self) -> None:
        self.lock, self.taken, self.given_up = threading.RLock(), 0, False

    def take(self) -> Any:
        """Returns the lock to release, if there is one."""
        while not self.given_up:
            lock, before = self.lock, self.taken
            if lock.acquire(timeout=_PATIENCE_S):
                self.taken += 1
                return lock
            if self.taken == before and not self.given_up:
                self.given_up = True
                warnings.warn(
                    f"Another thread has held torch's random generator for {_PATIENCE_S:g} s. Runs in threads now "
                    "share it, so their seeds no longer reproduce their results. Start each run in a process of its "
                    "own.",
                    stacklevel=2,
                )
        return None


_turns = _Turns()
if hasattr(os, "register_at_fork"):  # A forked child lacks the thread that held the lock.
    os.register_at_fork(after_in_child=_turns.renew)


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
        """A `with` block in which this generator replaces torch's global one, as used by dropout and by new layers."""
        device = self.generator.device
        cuda = device.type == "cuda"
        shared = torch.cuda.default_generators[device.index or 0] if cuda else torch.default_generator
        lock = _turns.take()
        try:
            callers = shared.get_state()
            shared.set_state(self.generator.get_state())
            try:
                yield
            finally:
                self.generator.set_state(shared.get_state())
                shared.set_state(callers)
        finally:
            if lock:
                lock.release()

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
