import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import tensor

from briskrl import losses

LOG = math.log
HALVES = tensor([[0.5, 0.5]]).log()


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("td_target", ([1.0, 2.0], [0.5, 0.0], [6.0, 9.0]), [4, 2]),
        ("huber_error", ([0.0, 0.0], [0.5, -3.0]), [0.125, 2.5]),
        ("cross_entropy", ([[0.0, LOG(3)]], [[0.5, 0.5]]), [-(LOG(0.25) + LOG(0.75)) / 2]),
        ("deterministic_policy_gradient", ([1.0, -2.0],), [-1, 2]),
        ("soft_value", ([3.0], [-2.0], 0.5), [4]),
        ("soft_policy_loss", ([3.0], [-2.0], 0.5), [-4]),
        ("discrete_soft_value", ([[1.0, 3.0]], HALVES, 2.0), [2 + 2 * LOG(2)]),
        ("discrete_soft_value", ([[1.0, 3.0]], [[0.0, -1e30]], 2.0), [1]),
        ("discrete_soft_policy_loss", ([[1.0, 3.0]], HALVES, 2.0), [-2 - 2 * LOG(2)]),
        ("temperature_loss", (tensor(2.0), [1.0, -4.0], -1.0), [4, -6]),
        ("conservative_penalty", ([1.0], [[0.0], [LOG(3)]], [[LOG(0.5)], [0.0]]), [LOG(5) - 1]),
        ("expectile_error", ([0.0, 0.0], [2.0, -2.0], 0.75), [3, 1]),
        ("advantage_weighted", ([-1.0, -1.0, -2.0], [0.0, LOG(2), 1e3], 3.0), [1, 8, 200]),
    ],
)
def test_worked_values(name, arguments, expected):
    result = getattr(losses, name)(*[tensor(x) if isinstance(x, list) else x for x in arguments])
    assert result.tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    "call",
    [
        lambda column, row: losses.td_target(row, row, column),
        losses.huber_error,
        lambda column, row: losses.soft_policy_loss(column, row, 1.0),
        lambda column, row: losses.expectile_error(column, row, 0.7),
        lambda column, row: losses.advantage_weighted(row, column, 1.0),
        lambda column, row: losses.conservative_penalty(column, row[None], row[None]),
        lambda column, row: losses.categorical_target(column, row, column.repeat(1, 2), tensor([0.0, 1.0])),
    ],
)
def test_a_column_against_a_row_is_refused(call):
    with pytest.raises(ValueError, match=r"\[3, 1\]"):
        call(torch.ones(3, 1), torch.ones(3))


@pytest.mark.parametrize(
    ("reward", "discount", "expected"),
    [
        (0, 1, [0.5, 0, 0.5]),  # returns that land on an atom keep their mass
        (0.25, 0, [0, 0.75, 0.25]),
        (0, 0.5, [0.25, 0.5, 0.25]),
        (-7, 1, [1, 0, 0]),
        (7, 1, [0, 0, 1]),
    ],
)
def test_the_projection_by_hand(reward, discount, expected):
    inputs = tensor([float(reward)]), tensor([float(discount)]), tensor([[0.5, 0, 0.5]]), tensor([-1.0, 0, 1])
    assert losses.categorical_target(*inputs)[0].tolist() == expected


@given(st.floats(-15, 15), st.floats(0, 1), st.lists(st.floats(-5, 5), min_size=2, max_size=12))
def test_the_projection_keeps_the_mass_and_the_mean_of_the_clipped_return(reward, discount, logits):
    probs, support = tensor([logits]).softmax(1), torch.linspace(-4, 10, len(logits))
    projected = losses.categorical_target(tensor([reward]), tensor([discount]), probs, support)[0]
    assert projected.min() >= 0
    assert projected.sum().item() == pytest.approx(1, abs=1e-5)
    mean = probs[0] @ (reward + discount * support).clamp(-4, 10)
    assert (projected @ support).item() == pytest.approx(mean.item(), abs=1e-4)
