"""Graphs must change nothing but speed. Without CUDA, a recording of the operators stands in for one."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import briskrl
from briskrl.nn import ActorPolicy, graphed, graphs
from briskrl.nn.device_noise import DeviceNoise
from briskrl.training.run import Run

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
aten = torch.ops.aten


class Recording(TorchDispatchMode):
    """Like a CUDA graph, it runs the same operators on the same memory again, and no Python."""

    def __init__(self):
        super().__init__()
        self.operators, self.replays = [], 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        needs_the_host = (aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.lift_fresh)
        assert operator.overloadpacket not in needs_the_host
        outputs = operator(*args, **kwargs or {})
        if not operator.is_view and torch.Tag.inplace_view not in operator.tags:
            self.operators.append((operator, args, kwargs or {}, outputs))
        return outputs

    @torch.no_grad()
    def replay(self):
        self.replays += 1
        for operator, args, kwargs, outputs in (
            self.operators if self.replays > 1 else ()
        ):  # recording ran them
            for old, new in zip(tree_leaves(outputs), tree_leaves(operator(*args, **kwargs)), strict=True):
                if old is not None:
                    old.copy_(new.view_as(old))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=cuda)])
def device(request, monkeypatch):
    def capture(self, inputs, device):
        with Recording() as recording:
            return recording, self.function(*inputs)

    if request.param == "cpu":
        monkeypatch.setattr(graphs, "_can_capture", lambda leaves: True)
        monkeypatch.setattr(graphs.Graphed, "_warm_up", lambda self, args, device: self.function(*args))
        monkeypatch.setattr(graphs.Graphed, "_capture", capture)
    return request.param


def test_each_call_takes_effect_once_and_python_stops_running(device):
    total, ran = torch.zeros((), device=device), []

    def add(x, negate):
        ran.append(negate)
        return {"total": total.add_(-x.sum() if negate else x.sum()).clone()}

    step = graphed(add)
    calls = [(torch.full((2,), float(k), device=device), False) for k in range(8)]
    calls += [(torch.ones(3, device=device), True)] * 6
    results = [step(*call) for call in calls]
    assert [int(x["total"]) for x in results[3:]] == [12, 20, 30, 42, 56, 53, 50, 47, 44, 41, 38]
    assert ran == [False] * 4 + [True] * 4
    assert not copy.deepcopy(step).graphs


def pixels():
    space = gym.spaces.Box(0, 255, (4, 40, 40), np.uint8)
    return gym.wrappers.TransformObservation(
        gym.make("CartPole-v1"),
        lambda x: np.full(space.shape, (x[:, None, None] * 50 + 128).clip(0, 255), np.uint8),
        space,
    )


def dataset():
    buffer = briskrl.ReplayBuffer(64)
    with briskrl.Collector("Pendulum-v1", steps=64, workers=0, seed=0) as collector:
        buffer.add(next(collector))
    return buffer


ON = {"rollout_steps": 8, "steps": 192}
OFF = {"warmup_steps": 16, "steps": 48, "update_every_steps": 2, "updates_per_round": 1, "batch_size": 8}
CASES = {
    "ppo": ("CartPole-v1", ON | {"epochs": 2, "minibatch_size": 8}),
    "ppo gaussian": ("Pendulum-v1", ON | {"epochs": 1}),
    "ppo recurrent": ("CartPole-v1", ON | {"epochs": 1, "recurrent": "gru", "sequence_length": 4}),
    "ppo pixels": (pixels, ON | {"epochs": 1, "steps": 96}),
    "a2c masked": ("Taxi", ON),
    "dqn": ("CartPole-v1", OFF | {"target_every_updates": 3, "normalize_obs": True}),
    "dqn recurrent": ("CartPole-v1", OFF | {"recurrent": "gru", "sequence_length": 4, "n_step": 2}),
    "rainbow": ("CartPole-v1", OFF),
    "discrete_sac": ("CartPole-v1", OFF),
    "td3": ("Pendulum-v1", OFF),
    "redq": ("Pendulum-v1", OFF | {"critics": 3, "actor_every_updates": 2}),
    "cql": ("Pendulum-v1", {"steps": 16, "batch_size": 8}),
    "iql": ("Pendulum-v1", {"steps": 16, "batch_size": 8}),
}


@pytest.mark.parametrize("case", CASES)
def test_training_with_graphs_ends_at_the_same_weights(case, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    (env, settings), algo, weights = CASES[case], case.split()[0], []
    settings = settings | {"num_envs": 2, "workers": 0, "hidden": (8,), "device": device}
    settings |= {"dataset": dataset()} if algo in ("cql", "iql") else {}
    for cuda_graphs in (False, True):
        with Run(algo, env, cuda_graphs=cuda_graphs, **settings) as run:
            while not run.finished:
                run.advance()
        weights.append(dict(run.algo.named_parameters()))
    assert (getattr(run.algo, "step", None) or run.algo.learner.step).graphs
    assert device == "cpu" or "dataset" in settings or run.envs.policy._act.graphs
    torch.testing.assert_close(weights[1], weights[0], atol=1e-5, rtol=1e-4)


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
    assert len(policy._act.graphs) == 2 and len(np.unique(actions[1][:, 0])) == 16
    np.testing.assert_allclose(actions[1], actions[0], atol=1e-6)


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=cuda)])
def test_device_noise_has_the_moments_of_its_distributions(where):
    noise = DeviceNoise(torch.device(where)).following(np.random.default_rng(0))
    draws = [noise.random((10**5,), None), noise.standard_normal((10**5,), None), noise.gumbel((10**5,))]
    moments = [(float(x.mean()), float(x.var())) for x in draws]
    np.testing.assert_allclose(moments, [(0.5, 1 / 12), (0, 1), (np.euler_gamma, np.pi**2 / 6)], atol=0.04)
