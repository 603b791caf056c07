import copy

import pytest
import torch

import briskrl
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


def weights_and_losses():
    first, second = (torch.nn.Parameter(torch.tensor(x)) for x in ([1.0, -2.0], [[0.5], [3.0], [-1.0]]))

    def loss(both):
        return first.pow(3).sum() * (second.square().sum() if both else 1)

    return [first, second], loss


# For each step: whether the loss reaches the second weight, and whether that is frozen.
HISTORIES = {
    "no gradient in some steps": [(False, False), (True, False), (False, False), (True, False)],
    "frozen for a while": [(True, False), (True, True), (True, True), (True, False)],
    "frozen at first": [(True, True), (True, True), (True, False), (True, False)],
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("history", HISTORIES.values(), ids=HISTORIES)
def test_a_weight_that_misses_steps_goes_on_as_in_torch_adam(history, compiled):
    (ours, our_loss), (theirs, their_loss) = weights_and_losses(), weights_and_losses()
    ours[1].requires_grad_(not history[0][1])
    optimizer, reference = Adam(ours, 0.1), torch.optim.Adam(theirs, 0.1)

    def step(both):
        optimizer.minimize(our_loss(both))

    step = briskrl.jit(step) if compiled else step
    for both, frozen in history * 2:
        for weights in (ours, theirs):
            weights[1].requires_grad_(not frozen)
        step(both)
        reference.zero_grad()
        their_loss(both).backward()
        reference.step()
        torch.testing.assert_close(ours, theirs)
    assert not compiled or "native code" in step.explain()


@pytest.mark.parametrize("by", ["hand", "a plain step", "a compiled step"])
def test_a_weight_changed_between_forward_and_backward_is_torchs_error(by):
    weights, loss = weights_and_losses()
    optimizer = Adam(weights, 0.1)

    def step():
        optimizer.minimize(loss(True))

    step = briskrl.jit(step, strict=True) if by == "a compiled step" else step
    step()
    stale = loss(True)
    weights[0].detach().add_(1) if by == "hand" else step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        optimizer.minimize(stale)


@pytest.mark.parametrize("frozen_when_saved", [False, True])
def test_a_state_loads_whichever_weights_are_frozen_and_goes_on_as_in_torch_adam(frozen_when_saved):
    (ours, our_loss), (theirs, their_loss) = weights_and_losses(), weights_and_losses()
    reference, state = torch.optim.Adam(theirs, 0.1), None
    for frozen in (frozen_when_saved, not frozen_when_saved, False):
        for weights in (ours, theirs):
            weights[1].requires_grad_(not frozen)
        optimizer = Adam(ours, 0.1)
        if state:
            optimizer.load_state_dict(state)
        optimizer.minimize(our_loss(True))
        state = optimizer.state_dict()
        reference.zero_grad()
        their_loss(True).backward()
        reference.step()
    torch.testing.assert_close(ours, theirs)


def test_a_parameter_list_is_taken_as_a_list_although_it_can_be_called():
    weights = torch.nn.ParameterList([torch.ones(1)])
    Adam(weights, 0.25).minimize(weights[0].sum())
    assert weights[0].item() == pytest.approx(0.75)


@pytest.mark.parametrize("columns", [slice(None, None, 2), slice(3)])
def test_a_weight_that_is_a_slice_moves_whole_and_alone(columns):
    whole = torch.ones(3, 4)
    weight = torch.nn.Parameter(whole[:, columns])
    Adam([weight], 0.25).minimize(weight.sum())
    torch.testing.assert_close(weight.detach(), torch.full(weight.shape, 0.75))
    assert whole[:, 3].tolist() == [1, 1, 1]
