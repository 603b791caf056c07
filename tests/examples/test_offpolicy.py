import runpy
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import briskrl

SoftQ = runpy.run_path(str(Path(__file__).parents[2] / "examples/new_algorithm.py"))["SoftQ"]
SHORT = {"steps": 600, "workers": 0, "progress": False, "eval_every_steps": 0, "device": "cpu"}


def test_offline_learning_beats_the_dataset_that_it_learns_from(scores, monkeypatch):
    train = briskrl.train
    monkeypatch.setattr(briskrl, "train", lambda *args, **options: train(*args, **options, hidden=(64, 64)))
    result = scores("offline.py")
    # Half of the episodes are random, with about -1,250, and half are the expert's, with about -150.
    assert result["Dataset"] == pytest.approx((-1250 - 150) / 2, abs=50)
    assert result["Trained"] > -350


def test_the_new_algorithm_learns(scores):
    assert scores("new_algorithm.py")["Trained"] > 100


class Forbidding(gym.Env):
    """It allows only the action 1, and always shows 100."""

    observation_space = spaces.Dict(x=spaces.Box(0, 200, (1,)), action_mask=spaces.MultiBinary(3))
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return {"x": np.full(1, 100, np.float32), "action_mask": np.array([0, 1, 0], np.int8)}, {}

    def step(self, action):
        assert action == 1
        return self.reset()[0], -1.0, False, True, {}


def test_the_new_algorithm_obeys_masks_in_acting_and_in_its_targets():
    actor = briskrl.train(SoftQ, Forbidding, **SHORT | {"steps": 3000}, gamma=0.5, tau=0.1).policy.module
    obs = {key: torch.as_tensor(x)[None] for key, x in Forbidding().reset()[0].items()}
    # -1 / (1 - gamma). A target that saw the forbidden actions would be higher.
    assert actor.body(actor.trunk(obs)[0])[0, 1].item() == pytest.approx(-2, abs=0.05)


def test_the_new_algorithm_normalises_observations():
    normalizer = briskrl.train(SoftQ, Forbidding, **SHORT, normalize_obs=True).policy.module.trunk.normalizer
    obs = {key: torch.as_tensor(x)[None] for key, x in Forbidding().reset()[0].items()}
    assert normalizer(obs)["x"].item() == pytest.approx(0, abs=0.01)


def test_the_new_algorithm_follows_the_schedule_and_the_limit_on_the_gradient():
    settings = SoftQ.Settings(optimizer="sgd", lr=2, lr_schedule="linear", max_grad_norm=0.125, device="cpu")
    env, buffer = gym.make("CartPole-v1"), briskrl.ReplayBuffer(16)
    algo = SoftQ(env.observation_space, env.action_space, settings)
    buffer.add(next(briskrl.Collector(env, steps=16, seed=0)))
    before = torch.nn.utils.parameters_to_vector(algo.actor.parameters())
    algo.progress = 0.75
    algo.update(buffer.sample(8, "cpu"))
    moved = torch.nn.utils.parameters_to_vector(algo.actor.parameters()) - before
    assert moved.norm().item() == pytest.approx(2 * 0.25 * 0.125, rel=1e-3)
