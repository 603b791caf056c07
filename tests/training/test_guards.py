"""Mistakes that would otherwise end in a run that looks sound."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from reference import assert_same
from torch import nn

import briskrl
from briskrl import jsonable
from briskrl.training import presets

QUICK = {"workers": 0, "progress": False, "num_envs": 2, "rollout_steps": 16, "epochs": 1}


def test_a_network_with_hooks_acts_as_its_module_does():
    def network(obs_space, action_space):
        return nn.Sequential(nn.utils.spectral_norm(nn.Linear(3, 8)), nn.Tanh())

    agent = briskrl.train("ppo", "Pendulum-v1", steps=96, network=network, lr=0.05, **QUICK)
    expected = agent.policy.module.eval()(torch.ones(1, 3))[0][0].detach()
    np.testing.assert_allclose(agent.act(np.ones(3)), expected, rtol=1e-5)


def test_nan_weights_are_an_error_without_a_folder_too():
    class Root(nn.Linear):
        def forward(self, obs):
            return super().forward(obs).sqrt()

    with pytest.raises(FloatingPointError, match="weights are NaN"):
        briskrl.train("ppo", "CartPole-v1", steps=64, network=lambda *_: Root(4, 8), **QUICK)


def test_a_run_that_ends_within_its_warm_up_says_so():
    with pytest.warns(UserWarning, match="will learn nothing.*warmup_steps=50"):
        briskrl.train("dqn", "CartPole-v1", steps=20, warmup_steps=50, progress=False)


def test_a_factory_gets_no_preset_from_its_name():
    assert presets.for_env("ppo", "Pendulum-v1")
    assert presets.for_env("ppo", "sim.py:Pendulum") == {}


def test_a_terminated_rows_next_value_is_never_read():
    target = briskrl.losses.td_target(torch.ones(2), torch.tensor([0, 0.5]), torch.tensor([torch.nan, 4]))
    assert target.tolist() == [1, 3]


def test_a_graph_observation_can_be_stored_without_a_pickle():
    graph = spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(2), seed=0).sample()
    assert_same(jsonable.decode(jsonable.encode(graph)), graph, dtypes=True)
