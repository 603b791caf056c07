"""briskrl with an encoder before the workload's layers: built-in parts alone, or a user's own class and module."""

from dataclasses import replace

from torch import nn

from benchmarks.trainers import with_briskrl
from briskrl import algos

WIDTH = 64


class OwnPPO(algos.PPO):
    pass


class OwnDQN(algos.DQN):
    pass


class OwnSAC(algos.SAC):
    pass


class OwnEncoder(nn.Module):
    def __init__(self, obs_space, action_space):
        super().__init__()
        self.linear, self.norm, self.gelu = (
            nn.Linear(obs_space.shape[0], WIDTH),
            nn.LayerNorm(WIDTH),
            nn.GELU(),
        )

    def forward(self, obs):
        return self.gelu(self.norm(self.linear(obs)))


def plain_encoder(obs_space, action_space):
    return nn.Sequential(nn.Linear(obs_space.shape[0], WIDTH), nn.ReLU())


def training(stack, workload, own):
    if own:
        workload = replace(workload, algo={"ppo": OwnPPO, "dqn": OwnDQN, "sac": OwnSAC}[workload.algo])
    return with_briskrl.training(stack, workload, network=OwnEncoder if own else plain_encoder)
