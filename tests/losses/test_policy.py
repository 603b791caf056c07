import math

import gymnasium as gym
import numpy as np
import pytest
import torch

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


def test_worked_values():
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
