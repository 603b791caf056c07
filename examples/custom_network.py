"""Your own encoder, or your own whole network. From a shell: --network examples/custom_network.py:Encoder"""

import torch
from torch import nn

import briskrl


class Encoder(nn.Module):
    """Returns features, so any algorithm can add its `hidden` layers and outputs."""

    def __init__(self, obs_space, action_space):
        super().__init__()
        self.waves = nn.Linear(obs_space.shape[0], 32)

    def forward(self, obs):
        return torch.cat([obs, self.waves(obs).sin()], dim=1)


class WholeNetwork(nn.Module):
    """Returns the algorithm's outputs by name, so nothing is added."""

    def __init__(self, obs_space, action_space):
        super().__init__()
        self.shared = nn.Sequential(nn.Linear(obs_space.shape[0], 64), nn.LayerNorm(64), nn.GELU())
        self.policy = nn.Linear(64, briskrl.nn.ActionHead(action_space).size)
        self.value = nn.Linear(64, 1)

    def forward(self, obs):
        features = self.shared(obs)
        return {"policy": self.policy(features), "value": self.value(features)}


if __name__ == "__main__":
    for network in (Encoder, WholeNetwork):
        agent = briskrl.train("ppo", "CartPole-v1", steps=6_000, network=network, normalize_returns=True)
        print(f"{network.__name__}:", briskrl.evaluate(agent, "CartPole-v1", episodes=10))
