"""A series of calls, each on the results of the one before, gives what a loop around the plain function does."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import briskrl
from briskrl.compiler import Step, draw, run_settings


class Walker:
    def __init__(self):
        self.generator, self.stride, self.total = torch.Generator().manual_seed(0), 0.5, torch.zeros(3)

    def native(self, carried, rng):
        at, (count, nothing) = carried["at"], carried["more"]
        moved = at + self.stride * draw(rng, "random", (3,)).float()
        return {"at": moved, "more": (count + 1, nothing)}, {
            "at": torch.stack([at, moved]),
            "up": moved[None] > 2,
        }

    def with_torch(self, carried, rng):
        after, rows = self.native(carried, rng)
        return after | {"at": (after["at"] - torch.randn(3, generator=self.generator)).sort().values}, rows

    def returning_its_argument(self, carried, rng):
        return self.native(carried, rng)[0], carried["at"][None]

    def widening(self, carried, rng):
        after, rows = self.native(carried, rng)
        return after | {"at": after["at"].double()}, rows["up"]

    def scattered(self, carried, rng):
        after, rows = self.native(carried, rng)
        return after, rows["at"].T

    def writing(self, carried, rng):
        self.total.add_(carried["at"].add_(1))
        return self.native(carried, rng)[0], self.total[None] + 0


def start():
    return {"at": torch.arange(5.0)[2:], "more": (torch.tensor(0), None)}


def joined(parts):
    return briskrl.tree.map(lambda *rows: torch.cat(rows), *parts)


@pytest.mark.parametrize(
    ("name", "is_one_run"),
    [
        ("native", True),
        ("with_torch", True),
        ("widening", False),
        ("returning_its_argument", False),
        ("scattered", False),
        ("writing", False),
    ],
)
def test_a_series_of_calls_is_a_plain_loop(name, is_one_run):
    ours, theirs, rngs = Walker(), Walker(), [np.random.default_rng(0) for _ in range(2)]
    step, results, expected = Step(getattr(ours, name), True), [], []
    for times, stride in [(3, 0.5), (1, 0.5), (4, 2.0), (2, 3.0), (5, 4.0)]:
        ours.stride = theirs.stride = stride
        last, parts = step._repeat(times, given := start(), rngs[0])
        results.append((given, last, joined(parts)))
        carried = given = start()
        rows = []
        for _ in range(times):
            carried, row = getattr(theirs, name)(carried, rngs[1])
            rows.append(row)
        expected.append((given, carried, joined(rows)))
    assert_close(results, expected)  # Only now, since a later call must leave earlier results alone.
    assert (len(parts) == 1) == is_one_run


def test_a_series_runs_as_plain_torch_once_jit_is_off():
    step, rng = Step(Walker().native), np.random.default_rng(0)
    assert len(step._repeat(4, start(), rng)[1]) == 2
    with run_settings(False, False):
        assert len(step._repeat(4, start(), rng)[1]) == 4
