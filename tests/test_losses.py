import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import tensor

from briskrl import losses


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "moves"),
    [
        (1.0, 2, -2.0, True),
        (1.5, 2, -2.4, False),
        (0.5, 2, -1.0, True),
        (1.5, -2, 3.0, True),
        (0.5, -2, 1.6, False),
    ],
)
def test_the_surrogate_is_clipped_only_where_that_is_pessimistic(ratio, advantage, loss, moves):
    log_ratio = torch.tensor([math.log(ratio)], requires_grad=True)
    result = losses.clipped_surrogate(log_ratio, torch.tensor([advantage]), clip=0.2)
    assert result.tolist() == pytest.approx([loss])
    assert torch.autograd.grad(result, log_ratio)[0].item() == pytest.approx(loss if moves else 0)


def test_worked_values_of_the_on_policy_losses():
    a, b = torch.tensor([-1.0, -0.5]), torch.tensor([2.0, -4.0])
    assert losses.policy_gradient(a, b).tolist() == [2, -2]
    assert losses.squared_error(a, b).tolist() == [9, 12.25]
    assert losses.approximate_kl(torch.tensor([1.0, 2.0]).log()).tolist() == pytest.approx(
        [0, 1 - math.log(2)]
    )


@pytest.mark.parametrize(
    "loss", [losses.policy_gradient, losses.squared_error, lambda a, b: losses.clipped_surrogate(a, b, 0.2)]
)
def test_a_column_against_a_row_is_an_error_and_never_a_square(loss):
    with pytest.raises(ValueError, match=r"is \[3, 1\], \w+ is \[3\]"):
        loss(torch.zeros(3, 1), torch.zeros(3))


@pytest.mark.parametrize("name", ["PPO", "A2C"])
def test_losses_equal_those_of_stable_baselines3_on_the_same_weights_and_batch(name):
    import stable_baselines3

    extra = {"n_epochs": 1, "batch_size": 32} if name == "PPO" else {}
    with torch.random.fork_rng():
        peer = getattr(stable_baselines3, name)(
            "MlpPolicy", gym.make("CartPole-v1"), n_steps=32, normalize_advantage=False, device="cpu", **extra
        )
        peer.learn(32)
    buffer = peer.rollout_buffer
    buffer.log_probs += np.linspace(-0.5, 0.5, 32, dtype=np.float32)[:, None]
    batch = next(buffer.get())
    value, log_prob, _ = peer.policy.evaluate_actions(batch.observations, batch.actions.long().flatten())
    peer.train()
    logged = peer.logger.name_to_value
    assert losses.squared_error(value[:, 0], batch.returns).mean().item() == pytest.approx(
        logged["train/value_loss"], 1e-5
    )
    if name == "A2C":
        assert losses.policy_gradient(log_prob, batch.advantages).mean().item() == pytest.approx(
            logged["train/policy_loss"], 1e-5
        )
        return
    log_ratio = log_prob - batch.old_log_prob
    surrogate = losses.clipped_surrogate(log_ratio, batch.advantages, 0.2)
    assert logged["train/clip_fraction"] > 0.3
    assert surrogate.mean().item() == pytest.approx(logged["train/policy_gradient_loss"], 1e-5)
    assert losses.approximate_kl(log_ratio).mean().item() == pytest.approx(logged["train/approx_kl"], 1e-5)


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
