import copy
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from stored import PPO, QUICK

import briskrl
from briskrl import tree
from briskrl.spaces import OneHot

VECTOR = spaces.Box(100, 300, (3,))
MASKED = spaces.Dict(obs=spaces.Discrete(5), action_mask=spaces.MultiBinary(6))
TORQUE = spaces.Box(np.float32([-3, 5]), np.float32([1, 6]))
NESTED = spaces.Dict(
    arm=spaces.Tuple([spaces.Box(-9, 0, (), np.float64), spaces.MultiDiscrete([2, 3])]), at=VECTOR
)
MIXED = spaces.Dict(
    move=TORQUE, use=spaces.Tuple([spaces.MultiDiscrete([2, 4]), spaces.MultiBinary(2), OneHot(3)])
)
AGENTS = {
    "discrete": ("ppo", VECTOR, spaces.Discrete(4, start=2), {}),
    "continuous": ("sac", VECTOR, TORQUE, {"normalize_obs": True}),
    "image": ("ppo", spaces.Box(0, 255, (30, 28, 3), np.uint8), TORQUE, {}),
    "grid of bytes": ("sac", spaces.Box(0, 255, (12, 10, 3), np.uint8), TORQUE, {}),
    "standardised grid": ("ppo", spaces.Box(0, 1, (2, 8, 9), bool), TORQUE, {}),
    "lstm": ("ppo", VECTOR, TORQUE, {"recurrent": "lstm", "recurrent_size": 4}),
    "masked gru": ("dqn", MASKED, spaces.Discrete(6), {"recurrent": "gru", "recurrent_size": 4}),
    "masked": ("rainbow", MASKED, spaces.Discrete(6), {}),
    "nested and mixed": ("ppo", NESTED, MIXED, {}),
}


class Noise(gym.Env):
    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = copy.deepcopy(observation_space), action_space

    def observe(self):
        obs = self.observation_space.sample()
        if isinstance(obs, dict) and "action_mask" in obs:
            obs["action_mask"][obs["obs"]] = 1
        return obs

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observe(), {}

    def step(self, action):
        return self.observe(), 0.0, False, False, {}


def by_name(root, data):
    return {".".join(map(str, (root, *path))): np.asarray(leaf) for path, leaf in tree.flatten(data).items()}


@pytest.mark.parametrize("kind", AGENTS)
def test_onnxruntime_acts_as_the_agent_does(kind, tmp_path):
    algo, obs_space, action_space, settings = AGENTS[kind]
    settings |= (
        PPO if algo == "ppo" else QUICK | {"warmup_steps": 16, "batch_size": 4, "update_every_steps": 16}
    )
    agent = briskrl.train(algo, partial(Noise, obs_space, action_space), steps=32, **settings)
    # An untrained policy does much the same whatever it sees, which any graph would match.
    for weight in agent.policy.module.body.parameters():
        weight.data.normal_(0, 0.5 if weight.ndim > 1 else 0.01, generator=torch.Generator().manual_seed(1))
    briskrl.export(agent, file := tmp_path / "policy.onnx")
    assert list(tmp_path.iterdir()) == [file]
    assert str(Path(briskrl.__file__).parent).encode() not in file.read_bytes()

    session, env = onnxruntime.InferenceSession(file), Noise(obs_space, action_space)
    env.reset(seed=7)
    names, seen = [output.name for output in session.get_outputs()], set()
    for rows in (1, 5):
        states, state = [None] * rows, agent.policy.initial_state(rows)
        for _ in range(6):
            obs = [env.observe() for _ in range(rows)]
            actions, states = zip(*map(agent.step, obs, states), strict=True)
            inputs = by_name("obs", tree.map(lambda *x: np.array(x), *obs))
            outputs = dict(
                zip(
                    names,
                    session.run(None, inputs | ({} if state is None else {"state": state})),
                    strict=True,
                )
            )
            state = outputs.pop("next_state", None)
            expected = by_name("action", tree.map(lambda *x: np.array(x), *actions))
            assert outputs.keys() == expected.keys()
            for name, leaf in expected.items():
                np.testing.assert_allclose(outputs[name], leaf, rtol=0, atol=1e-5, strict=True)
            seen.update(map(str, actions))
    assert len(seen) > 1


def test_what_a_graph_cannot_hold_is_named(tmp_path):
    class Length(torch.nn.Module):
        def forward(self, obs):
            return torch.tensor([[float(len(text))] for text in obs["note"]])

    env = partial(Noise, spaces.Dict(note=spaces.Text(4)), TORQUE)
    agent = briskrl.train("ppo", env, steps=1, network=lambda *_: Length(), **PPO)
    with pytest.raises(ValueError, match=r'obs\["note"\] is a Text'):
        briskrl.export(agent, tmp_path / "policy.onnx")
