import copy

import pytest
import torch

from briskrl.nn import Adam, seeded


@pytest.mark.parametrize("max_grad_norm", [0, 0.01, 100])
def test_steps_equal_those_of_torch_adam_with_clipping(max_grad_norm):
    with seeded(0):
        ours = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 2), torch.nn.Flatten(), torch.nn.Linear(12, 1))
        x = torch.randn(5, 2, 3, 3)
    ours[0].to(memory_format=torch.channels_last)
    theirs = copy.deepcopy(ours)
    optimizer = Adam(ours.parameters(), 0.5, eps=1e-3, max_grad_norm=max_grad_norm)
    optimizer.lr.fill_(0.01)
    reference = torch.optim.Adam(theirs.parameters(), 0.01, eps=1e-3)
    for _ in range(5):
        optimizer.minimize(ours(x).square().mean())
        reference.zero_grad()
        theirs(x).square().mean().backward()
        if max_grad_norm:
            torch.nn.utils.clip_grad_norm_(theirs.parameters(), max_grad_norm)
        reference.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_frozen_and_unused_parameters_stay_as_they_are():
    used, unused = torch.nn.Parameter(torch.ones(1)), torch.nn.Parameter(torch.ones(1))
    frozen = torch.nn.Parameter(torch.ones(1), requires_grad=False)
    Adam([used, unused, frozen], 0.25).minimize((used * frozen).sum())
    assert [used.item(), unused.item(), frozen.item()] == pytest.approx([0.75, 1, 1])
