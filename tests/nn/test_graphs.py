"""Graphs on CUDA must change nothing but speed."""

import copy

import numpy as np
import pytest
import torch

from briskrl.nn import ActorPolicy, graphed
from briskrl.nn.randomness import DeviceNoise
from briskrl.training.loop import Run

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=cuda)])
def test_each_call_takes_effect_once_and_on_cuda_python_stops_running(device):
    total, ran = torch.zeros((), device=device), []

    def add(x, negate):
        ran.append(negate)
        return {"total": total.add_(-x.sum() if negate else x.sum()).clone()}

    step = graphed(add)
    calls = [(torch.full((2,), float(k), device=device), False) for k in range(8)]
    calls += [(torch.ones(3, device=device), True)] * 6
    results = [step(*call) for call in calls]
    assert [int(x["total"]) for x in results[3:]] == [12, 20, 30, 42, 56, 53, 50, 47, 44, 41, 38]
    assert ran == ([False] * 4 + [True] * 4 if device == "cuda" else [False] * 8 + [True] * 6)
    assert not copy.deepcopy(step).graphs


@cuda
def test_cuda_graphs_act_with_live_weights_and_noise_from_the_generator():
    with Run("ppo", "Pendulum-v1", device="cuda", workers=0, num_envs=1) as run:
        module = run.algo.policy.module
    actions = []
    for policy in (ActorPolicy(copy.deepcopy(module)), ActorPolicy(module, cuda_graphs=True)):
        rng, obs, own = np.random.default_rng(0), np.ones((5, 3), np.float32), []
        for step in range(16):
            policy.module.body[-1].bias.data.fill_(step / 100)
            own.append(
                policy.act(obs, None, first=np.ones(5, bool), deterministic=step % 2 == 0, rng=rng)[1][
                    "sample"
                ][0]
            )
        actions.append(np.array(own))
    assert policy.step.explain().count("a CUDA graph") == 2 and len(np.unique(actions[1][:, 0])) == 16
    np.testing.assert_allclose(actions[1], actions[0], atol=1e-6)


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=cuda)])
def test_device_noise_has_the_moments_of_its_distributions(where):
    noise = DeviceNoise(torch.device(where)).following(np.random.default_rng(0))
    draws = [
        noise.random((10**5,), None),
        noise.standard_normal((10**5,), None),
        noise.gumbel(0, 1, (10**5,)),
    ]
    moments = [(float(x.mean()), float(x.var())) for x in draws]
    np.testing.assert_allclose(moments, [(0.5, 1 / 12), (0, 1), (np.euler_gamma, np.pi**2 / 6)], atol=0.04)
