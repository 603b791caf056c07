"""Graphs on CUDA and tapes on the CPU must change nothing but speed."""

import copy
import shutil
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import briskrl
from briskrl.algos.ppo import PPO
from briskrl.nn import ActorPolicy, graphed, seeded
from briskrl.nn.device_noise import DeviceNoise
from briskrl.nn.tape import Tape, Taped
from briskrl.training.run import Run

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=cuda)])
def device(request):
    return request.param


def test_each_call_takes_effect_once_and_python_stops_running(device):
    total, ran = torch.zeros((), device=device), []

    def add(x, negate):
        ran.append(negate)
        return {"total": total.add_(-x.sum() if negate else x.sum()).clone()}

    step = graphed(add) if device == "cuda" else Taped(add, nn.Linear(1, 1))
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
    "ppo lstm": ("CartPole-v1", ON | {"epochs": 1, "recurrent": "lstm", "sequence_length": 4}),
    "ppo pixels": (pixels, ON | {"epochs": 1, "steps": 96}),
    "a2c masked": ("Taxi", ON),
    "dqn": ("CartPole-v1", OFF | {"target_every_updates": 3, "normalize_obs": True}),
    "dqn recurrent": ("CartPole-v1", OFF | {"recurrent": "gru", "sequence_length": 4, "n_step": 2}),
    "rainbow": ("CartPole-v1", OFF),
    "discrete_sac": ("CartPole-v1", OFF),
    "sac": ("Pendulum-v1", OFF | {"activation": "silu", "normalize_obs": True, "prioritized": True}),
    "td3": ("Pendulum-v1", OFF),
    "redq": ("Pendulum-v1", OFF | {"critics": 3, "actor_every_updates": 2}),
    "cql": ("Pendulum-v1", {"steps": 16, "batch_size": 8}),
    "iql": ("Pendulum-v1", {"steps": 16, "batch_size": 8}),
}


def train(case, between_rounds=lambda run: None, algo=None, **more):
    (env, settings), name = CASES[case], case.split()[0]
    settings = settings | {"num_envs": 2, "workers": 0, "hidden": (8,), "device": "cpu"}
    settings |= {"dataset": dataset()} if name in ("cql", "iql") else {}
    with Run(algo or name, env, **settings | more) as run:
        while not run.finished:
            run.advance()
            between_rounds(run)
    return run


def step_of(run):
    return getattr(run.algo, "step", None) or run.algo.learner.step


def assert_same_as_plain_python(monkeypatch, run, case, *args, **more):
    monkeypatch.setattr(Taped, "_can_capture", lambda self, tensors: False)
    plain = train(case, *args, **more)
    assert not step_of(plain).graphs
    torch.testing.assert_close(run.algo.state_dict(), plain.algo.state_dict(), atol=0, rtol=0)
    assert run.metrics == plain.metrics


@cuda
@pytest.mark.parametrize("case", CASES)
def test_training_with_cuda_graphs_ends_at_the_same_weights(case, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    plain, run = (train(case, device="cuda", cuda_graphs=on) for on in (False, True))
    assert step_of(run).graphs
    assert case in ("cql", "iql") or run.envs.policy._act.graphs
    weights = [dict(each.algo.named_parameters()) for each in (run, plain)]
    torch.testing.assert_close(*weights, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("case", [case for case in CASES if "pixels" not in case])
def test_training_from_a_tape_ends_at_the_same_bits(case, monkeypatch):
    run = train(case)
    assert step_of(run).graphs and step_of(run).safe
    assert_same_as_plain_python(monkeypatch, run, case)


CHANGES = {
    "weights move": lambda algo: algo.learner.critics.double().float(),
    "another layer": lambda algo: algo.learner.actor.body.__setitem__(1, nn.Tanh()),
    "other settings": lambda algo: setattr(algo, "settings", replace(algo.settings, tau=1.0)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_that_a_tape_cannot_follow_starts_another(name, monkeypatch):
    def change(run):
        if run.agent.steps == 32:
            assert not run.algo.step.calls or run.algo.step.graphs
            CHANGES[name](run.algo)

    run = train("sac", change)
    assert step_of(run).graphs
    assert_same_as_plain_python(monkeypatch, run, "sac", change)


def test_tensors_are_told_apart_by_their_keys_and_not_their_order():
    step = Taped(lambda x: x["a"] - x["b"], nn.Linear(1, 1))
    a, b = torch.tensor(5), torch.tensor(3)
    assert [int(step(x)) for x in [{"a": a, "b": b}] * 6 + [{"b": b, "a": a}] * 6] == [2] * 12


def test_a_hook_on_every_module_sees_every_step():
    layer, seen = nn.Linear(1, 1).requires_grad_(False), []
    step = Taped(layer, layer)
    for _ in range(6):
        step(torch.ones(1))
    with nn.modules.module.register_module_forward_hook(lambda *_: seen.append(1)):
        step(torch.ones(1))
    assert step.graphs and seen == [1]


@pytest.mark.parametrize("case", ["ppo", "dqn"])
def test_a_copy_of_a_taped_algorithm_learns_the_same_on_its_own_weights(case):
    run = train(case)
    with briskrl.Collector(
        "CartPole-v1", run.algo.policy, steps=8, num_envs=2, workers=0, seed=0
    ) as collector:
        data = next(collector) if case == "ppo" else run.feed.buffer.sample(8, "cpu")
    run.algo.progress = 0.5
    twin, before = copy.deepcopy(run.algo), copy.deepcopy(run.algo.state_dict())
    for _ in range(8):
        twin.update(data)
    torch.testing.assert_close(run.algo.state_dict(), before, atol=0, rtol=0)
    for _ in range(8):
        run.algo.update(data)
    torch.testing.assert_close(twin.state_dict(), run.algo.state_dict(), atol=0, rtol=0)


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("on_weight", [False, True])
def test_a_hook_that_comes_late_sees_every_gradient_step(on_weight):
    seen = []

    def watch(run):
        layer = run.algo.learner.model.critic[0]
        if run.agent.steps == 64:
            assert step_of(run).graphs
            add = layer.weight.register_hook if on_weight else layer.register_full_backward_pre_hook
            add(lambda *_: seen.append(1))

    train("ppo", watch)
    assert len(seen) == (192 - 64) // 8 * 2


def test_a_users_python_runs_at_every_gradient_step():
    seen = []

    class Counting(PPO):
        def policy_loss(self, log_prob, batch):
            seen.append("loss")
            return super().policy_loss(log_prob, batch)

    class Encoder(nn.Linear):
        def forward(self, x):
            seen.extend(["network"] * torch.is_grad_enabled())
            return super().forward(x)

    train("ppo", algo=Counting)
    train("ppo", network=lambda *spaces: Encoder(4, 3))
    assert seen == ["loss"] * 48 + ["network"] * 48


def test_a_tape_fills_again_what_is_changed_in_place():
    x = torch.ones(2)
    with Tape() as tape:
        total = (torch.ones_like(x) * 3).add_(x)
    x.fill_(5)
    tape.replay()
    assert total.tolist() == [8, 8]


@pytest.mark.parametrize(
    "function", [lambda x: x * x.sum().item(), lambda x: x[x > 0], lambda x: x + torch.rand(2)]
)
def test_what_a_tape_cannot_repeat_runs_as_python(function):
    step = Taped(function, nn.Linear(1, 1))
    for k in range(-4, 4):
        x = torch.full((2,), float(k))
        with seeded(k + 4):
            expected = function(x)
        with seeded(k + 4):
            assert torch.equal(step(x), expected)


@pytest.mark.parametrize("case", ["ppo gaussian", "dqn", "redq"])
def test_a_fused_step_ends_at_the_same_weights(case, monkeypatch):
    # The traced graph runs as it is. The compiler takes too long for more than the one case below.
    monkeypatch.setattr("torch._inductor.compile", lambda graph, memory, options: graph)
    plain, run = (train(case, compile=on) for on in (False, True))
    assert step_of(run).graphs
    torch.testing.assert_close(run.algo.state_dict(), plain.algo.state_dict())
    assert run.metrics == pytest.approx(plain.metrics, rel=1e-4, abs=1e-5)


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_a_compiled_step_ends_at_the_same_weights():
    plain, run = (train("dqn", compile=on) for on in (False, True))
    assert step_of(run).graphs
    torch.testing.assert_close(run.algo.state_dict(), plain.algo.state_dict())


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
