"""A series of equal draws becomes one, with the same numbers."""

import re

import numpy as np
import pytest
import torch

import briskrl
from briskrl.compiler import draw

DRAWS = {
    "u": lambda rng, own, other: torch.rand(3, 1, generator=own),
    "d": lambda rng, own, other: torch.rand(3, 1, generator=own, dtype=torch.float64),
    "o": lambda rng, own, other: torch.rand(3, 1, generator=other),
    "n": lambda rng, own, other: torch.randn(5, generator=own),
    "r": lambda rng, own, other: draw(rng, "random", (3,), np.float32),
    "s": lambda rng, own, other: draw(rng, "standard_normal", (3,), np.float32),
    "g": lambda rng, own, other: draw(rng, "gumbel", 0.0, 1.0, (3, 2)),
}


@pytest.mark.parametrize(
    ("letters", "calls"),
    [("us" * 5, 2), ("rrrrrggggs", 3), ("uuuuooooddddu", 4), ("un" * 4, 8), ("nnnn", 4), ("rs" * 4, 8)],
)
def test_merged_draws_give_the_numbers_of_separate_ones(letters, calls):
    def function(*generators):
        return [DRAWS[letter](*generators).mul_(2) for letter in letters]

    def three_calls(step):
        generators = np.random.default_rng(1), *(torch.Generator().manual_seed(seed) for seed in (2, 3))
        return [step(*generators) for _ in range(3)]

    step = briskrl.jit(function, strict=True)
    torch.testing.assert_close(three_calls(step), three_calls(function), rtol=0, atol=0)
    assert sum(map(int, re.findall(r"\((\d+)\)", step.explain()))) == calls
