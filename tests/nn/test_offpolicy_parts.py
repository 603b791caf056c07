import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import briskrl
from briskrl.nn import Adam, Deterministic, Ensemble, EpsilonGreedy, SquashedGaussian, Target, masked, seeded
from briskrl.nn.q_network import NoisyLinear


def test_an_ensemble_is_its_members_side_by_side():
    with seeded(0):
        ensemble, x, y = Ensemble(4, 3, (5,), 2, "relu"), torch.randn(6, 2), torch.randn(6, 1)
    a, b = ensemble.layers
    expected = torch.stack(
        [(torch.cat([x, y], 1) @ a.weight[i] + a.bias[i]).relu() @ b.weight[i] + b.bias[i] for i in range(4)]
    )
    torch.testing.assert_close(ensemble(x, y), expected)
    torch.testing.assert_close(ensemble(x, y, members=torch.tensor([3, 1])), expected[[3, 1]])
    assert not torch.allclose(expected[0], expected[1])


def test_a_target_follows_weights_by_tau_and_statistics_at_once():
    module = nn.BatchNorm1d(1)
    target = Target(module)
    Adam(module.parameters(), 0.1)
    nn.init.constant_(module.weight, 5)
    module.running_mean.fill_(7)
    assert target.module.weight.item() == 1
    target.update(0.25)
    assert [target.module.weight.item(), target.module.running_mean.item()] == [2, 7]
    result = target(torch.tensor([[8.0]]))
    assert (result.item(), result.requires_grad) == (pytest.approx(2, abs=1e-4), False)
    copied, its_target = copy.deepcopy((module, target))
    nn.init.constant_(copied.weight, 9)
    its_target.update()
    assert [its_target.module.weight.item(), target.module.weight.item()] == [9, 2]


@pytest.mark.parametrize("x", [20.0, -20.0, 200.0])
def test_a_saturated_squashed_gaussian_has_a_finite_log_probability_and_gradient(x):
    outputs = torch.tensor([[x, 0.0]], requires_grad=True)
    _, log_prob = SquashedGaussian(spaces.Box(-1, 1, (1,))).sample(outputs, torch.zeros(1, 1))
    assert log_prob.item() == pytest.approx(2 * abs(x) - np.log(4) - np.log(2 * np.pi) / 2)
    assert torch.autograd.grad(log_prob, outputs)[0].tolist() == [[2 * np.sign(x), -1]]


@pytest.mark.parametrize("compiled", [False, True])
def test_epsilon_greedy_explores_evenly_among_the_allowed_actions(compiled):
    head = EpsilonGreedy(spaces.Discrete(4, start=10), epsilon=0.3)
    q = masked(torch.tensor([[1.0, 9.0, 3.0, 2.0]]).repeat(10_000, 1), torch.tensor([1, 0, 1, 1]))
    head = briskrl.jit(head, strict=True) if compiled else head
    shares = np.bincount(head(q, np.random.default_rng(0))[0])[10:] / 10_000
    assert shares.tolist() == pytest.approx([0.1, 0, 0.8, 0.1], abs=0.015)
    assert shares[1] == 0
    assert (head(q)[0] == 12).all()


def test_continuous_heads_explore_around_their_action_in_the_units_of_the_box():
    box, rng = spaces.Box(10, 14, (1,)), np.random.default_rng(0)
    outputs = torch.tensor([[0.0, np.log(0.05)]]).repeat(5000, 1).float()
    for head, inputs in [(Deterministic(box, 0.05), outputs[:, :1]), (SquashedGaussian(box), outputs)]:
        assert (head(inputs)[0] == 12).all()
        action = head(inputs, rng)[0]
        assert [action.mean().item(), action.std().item()] == pytest.approx([12, 0.1], abs=0.005)


def test_a_noisy_layer_equals_factorised_noise_on_its_weights():
    with seeded(0):
        layer, x, noise = NoisyLinear(nn.Linear(3, 2), start=1), torch.randn(4, 3), torch.randn(7)
        nn.init.normal_(layer.deviation.weight)
    weight = layer.mean.weight + layer.deviation.weight * torch.outer(noise[4:6], noise[1:4])
    torch.testing.assert_close(
        layer(x, noise), x @ weight.T + layer.mean.bias + layer.deviation.bias * noise[4:6]
    )
