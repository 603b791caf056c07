"""What an actor does with each published policy, here without a process."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn
from toys import Counter

import briskrl
from briskrl.collect.actors.policy_copy import PolicyCopy, pack
from briskrl.compiler.trial import Trial
from briskrl.nn import Actor, ActorPolicy, Deterministic, Trunk

BOX = spaces.Box(-1, 1, (1,))


def make_policy(kind=ActorPolicy):
    """It acts tanh(scale * weight * obs)."""

    class Scaled(nn.Module):  # Like a class in a script, it travels by value.
        def __init__(self):
            super().__init__()
            self.scale, self.weight = 1.0, nn.Parameter(torch.ones(1))

        def forward(self, x):
            return self.scale * self.weight * x

    return kind(Actor(Trunk(BOX, BOX), nn.Sequential(Scaled()), Deterministic(BOX)))


def send(policy, copy, steps=1):
    """The copy's action for the observation 1, before tanh."""
    copy.load(pack(policy), None)
    with copy.acting(steps):
        action, _, _ = copy.policy.act(
            np.ones((1, 1), np.float32), None, first=np.ones(1, bool), deterministic=True, rng=None
        )
    return pytest.approx(np.arctanh(action.item()), abs=1e-5)


@pytest.fixture
def recordings(monkeypatch):
    seen, run = [], Trial.run
    monkeypatch.setattr(Trial, "run", lambda trial: seen.append(trial) or run(trial))
    return seen


def test_new_weights_take_effect_with_no_new_recording(recordings):
    policy, copy = make_policy(), PolicyCopy()
    # Here both ends share a process, where the first arrival sets the attributes of the sender's class anew.
    PolicyCopy().load(pack(policy), None)
    for weight in (0.25, 0.5, -1):
        policy.module.body[0].weight.data.fill_(weight)
        assert send(policy, copy) == weight
    assert len(recordings) == 1
    assert "native code" in copy.policy.step.explain()


def test_other_changes_take_effect_and_are_recorded_only_once_they_last(recordings):
    policy, copy = make_policy(), PolicyCopy()
    for scale in (0.25, 0.5, -1):
        policy.module.body[0].scale = scale
        assert send(policy, copy) == scale
    policy.module.body.append(nn.LeakyReLU(0.5))
    assert send(policy, copy) == -0.5
    assert len(recordings) == 1
    assert send(policy, copy, steps=2000) == -0.5
    assert len(recordings) == 2


class Lazy:
    def __init__(self, module):
        self.module, self.kept = module, None

    def act(self, obs, state, **options):
        self.kept = self.kept or self.module.body[0].weight.item()
        return np.tanh(self.kept * obs), {}, None


class Eager(ActorPolicy):
    def __init__(self, module, cuda_graphs=False):
        super().__init__(module, cuda_graphs)
        self.kept = module.body[0].weight.item()

    def act(self, obs, state, **options):
        return np.tanh(self.kept * obs), {}, None


@pytest.mark.parametrize("kind", [Lazy, Eager])
def test_what_a_copy_derives_from_its_weights_is_derived_again(kind):
    policy, copy = make_policy(kind), PolicyCopy()
    for weight in (0.25, 0.5):
        policy.module.body[0].weight.data.fill_(weight)
        assert send(policy, copy) == weight


class Reporting:
    """Says whether its step had been compiled before each call."""

    def __init__(self, inner):
        self.inner = inner

    def initial_state(self, n):
        return None

    def act(self, obs, state, **options):
        compiled = "native code" in self.inner.step.explain()
        action, _, _ = self.inner.act(np.ones((1, 1), np.float32), state, **options)
        return np.zeros(1, np.int64), {"compiled": compiled, "action": action[:, 0]}, None


def test_an_actor_process_keeps_its_compiled_step_across_updates():
    policy, compiled = Reporting(make_policy()), []
    with briskrl.ParallelCollector(Counter, steps=1, actors=1) as collector:
        next(collector)
        collector.policy, collector.deterministic = policy, True
        for weight in (0.25, 0.5, -1):
            policy.inner.module.body[0].weight.data.fill_(weight)
            collector.update_policy()
            extras = next(collector).extras
            assert extras["action"].item() == pytest.approx(np.tanh(weight))
            compiled.append(extras["compiled"].item())
    assert compiled == [False, True, True]


def test_evaluations_during_training_share_one_recording(recordings):
    counts = []
    settings = {"rollout_steps": 8, "num_envs": 2, "epochs": 1, "hidden": (8,), "workers": 0, "device": "cpu"}
    briskrl.train(
        "ppo",
        Counter,
        steps=64,
        eval_every_steps=16,
        callback=lambda run: counts.append(run.evaluation and len(recordings)),
        progress=False,
        **settings,
    )
    assert counts[0] and counts[1:] == [counts[1]] * 3
