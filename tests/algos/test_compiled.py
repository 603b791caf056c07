"""Compiling an algorithm's steps must change nothing but speed and rounding."""

import copy
from dataclasses import replace
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn
from toys import Anything

import briskrl
from briskrl import algos
from briskrl.training.loop import Run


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


NESTED = gym.spaces.Dict(arm=gym.spaces.Box(-1, 1, (2,), np.float64), tool=gym.spaces.Discrete(3, start=2))
GRID = gym.spaces.Box(0, 255, (9, 8, 3), np.uint8)
ON = {"rollout_steps": 8, "steps": 192}
OFF = {"warmup_steps": 16, "steps": 48, "update_every_steps": 2, "updates_per_round": 1, "batch_size": 8}
TUNED = {
    "critic_keys": ["tool"],
    "critic_hidden": (4,),
    "critic_lr": 0.01,
    "layer_norm": True,
    "weight_decay": 0.5,
}
TUNED |= {"lr_schedule": lambda progress: 0.5 + progress}
CASES = {
    "ppo": ("CartPole-v1", ON | {"epochs": 2, "minibatch_size": 8}),
    "ppo gaussian": ("Pendulum-v1", ON | {"epochs": 1}),
    "ppo recurrent": ("CartPole-v1", ON | {"epochs": 1, "recurrent": "gru", "sequence_length": 4}),
    "ppo lstm": ("CartPole-v1", ON | {"epochs": 1, "recurrent": "lstm", "sequence_length": 4}),
    "ppo pixels": (pixels, ON | {"epochs": 1, "steps": 96}),
    "ppo bfloat16": (pixels, ON | {"epochs": 1, "steps": 96, "precision": "bfloat16"}),
    "ppo grid": (partial(Anything, GRID, NESTED), ON | {"epochs": 1}),
    "ppo dict": (partial(Anything, NESTED, NESTED), ON | {"epochs": 1}),
    "ppo tuned": (
        partial(Anything, NESTED, NESTED),
        ON | TUNED | {"epochs": 2, "target_kl": 1, "recurrent": "gru"},
    ),
    "a2c masked": ("Taxi", ON),
    "reinforce": ("CartPole-v1", ON),
    "pqn": ("CartPole-v1", ON | {"epochs": 2, "minibatch_size": 8}),
    "dqn": ("CartPole-v1", OFF | {"target_every_updates": 3, "normalize_obs": True}),
    "dqn recurrent": ("CartPole-v1", OFF | {"recurrent": "gru", "sequence_length": 4, "n_step": 2}),
    "dqn prioritized": ("CartPole-v1", OFF | {"prioritized": True, "dueling": True, "n_step": 3}),
    "rainbow": ("CartPole-v1", OFF),
    "discrete_sac": ("CartPole-v1", OFF),
    "sac": ("Pendulum-v1", OFF | {"activation": "silu", "normalize_obs": True, "prioritized": True}),
    "ddpg dict": (partial(Anything, NESTED, NESTED["arm"]), OFF),
    "sac tuned": (partial(Anything, NESTED, NESTED["arm"]), OFF | TUNED | {"critics": 3}),
    "td3 tuned": (partial(Anything, NESTED, NESTED["arm"]), OFF | TUNED),
    "td3": ("Pendulum-v1", OFF),
    "redq": ("Pendulum-v1", OFF | {"critics": 3, "actor_every_updates": 2}),
    "tqc": ("Pendulum-v1", OFF | {"quantiles": 5}),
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


def assert_same(run, plain, atol=1e-5):
    torch.testing.assert_close(run.algo.state_dict(), plain.algo.state_dict(), atol=atol, rtol=1e-3)
    assert run.metrics == pytest.approx(plain.metrics, rel=1e-3, abs=1e-5)


@pytest.mark.filterwarnings("ignore:.*Casting input x", "ignore:.*no instructions for bfloat16")
@pytest.mark.parametrize("case", CASES)
def test_compiled_and_plain_training_agree_to_rounding(case):
    run, plain = (train(case, jit=on) for on in (True, False))
    assert "native code" in run.algo._compiled_step.explain()
    assert "native code" not in plain.algo._compiled_step.explain()
    assert_same(run, plain)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("case", CASES)
def test_training_with_cuda_graphs_ends_at_the_same_weights(case, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    plain, run = (train(case, device="cuda", cuda_graphs=on) for on in (False, True))
    assert "a CUDA graph" in run.algo._compiled_step.explain()
    assert case in ("cql", "iql") or "a CUDA graph" in run.envs.policy.step.explain()
    weights = [dict(each.algo.named_parameters()) for each in (run, plain)]
    torch.testing.assert_close(*weights, atol=1e-5, rtol=1e-4)


CHANGES = {
    "weights move": lambda algo: algo.learner.critics.double().float(),
    "another layer": lambda algo: algo.learner.actor.body.__setitem__(1, nn.Tanh()),
    "other settings": lambda algo: setattr(algo, "settings", replace(algo.settings, tau=1.0)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_half_way_takes_effect_as_in_plain_torch(name):
    def change(run):
        if run.agent.steps == 32:
            CHANGES[name](run.algo)

    assert_same(*(train("sac", change, jit=on) for on in (True, False)))


@pytest.mark.parametrize("case", ["ppo", "dqn"])
def test_a_copy_of_a_compiled_algorithm_learns_the_same_on_its_own_weights(case):
    run = train(case)
    with briskrl.Collector(
        "CartPole-v1", run.algo.policy, steps=8, num_envs=2, workers=0, seed=0
    ) as collector:
        data = next(collector) if case == "ppo" else run.feed.buffer.sample(8, "cpu")
    run.algo.progress = 0.5
    other, before = copy.deepcopy(run.algo), copy.deepcopy(run.algo.state_dict())
    for _ in range(8):
        other.update(data)
    torch.testing.assert_close(run.algo.state_dict(), before, atol=0, rtol=0)
    for _ in range(8):
        run.algo.update(data)
    torch.testing.assert_close(other.state_dict(), run.algo.state_dict(), atol=0, rtol=0)


@pytest.mark.filterwarnings("ignore:Full backward hook", "ignore:.*runs as plain torch")
@pytest.mark.parametrize("on_weight", [False, True])
def test_a_hook_that_comes_late_sees_every_gradient_step(on_weight):
    seen = []

    def watch(run):
        layer = run.algo.learner.model.critic[0]
        if run.agent.steps == 64:
            assert "native code" in run.algo._compiled_step.explain()
            add = layer.weight.register_hook if on_weight else layer.register_full_backward_pre_hook
            add(lambda *_: seen.append(1))

    train("ppo", watch)
    assert len(seen) == (192 - 64) // 8 * 2


@pytest.mark.filterwarnings("ignore:.*runs as plain torch")
def test_a_users_python_runs_at_every_gradient_step():
    seen = []

    class Counting(algos.PPO):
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


def test_a_hook_on_every_module_sees_every_action():
    agent, seen = train("ppo", steps=16).agent, []
    agent.act(np.zeros(4))
    layer = agent.policy.module.body[0]
    with (
        nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module is layer)),
        pytest.warns(UserWarning, match="runs as plain torch"),
    ):
        for _ in range(5):
            agent.act(np.zeros(4))
    assert sum(seen) == 5
