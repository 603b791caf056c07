"""PPO with an auxiliary loss, trained by AdamW: the encoder's features must also predict the next observation."""

import torch
from torch import nn

import briskrl


class PPOWithPrediction(briskrl.algos.PPO):
    def __init__(self, obs_space, action_space, settings, network=None):
        super().__init__(obs_space, action_space, settings, network)
        self.predictor = nn.Linear(self.policy.module.trunk.size, obs_space.shape[0])

    def prepare(self, rollout):
        return super().prepare(rollout) | {"next_obs": rollout.next_obs}

    def loss(self, batch):
        loss, metrics = super().loss(batch)
        prediction = self.predictor(self.learner.features(batch))
        error = (batch["weight"] * (prediction - batch["next_obs"]).square().mean(1)).mean()
        return loss + 0.1 * error, metrics | {"prediction_error": error}


def encoder(obs_space, action_space):
    return nn.Sequential(nn.Linear(obs_space.shape[0], 16), nn.Tanh())


if __name__ == "__main__":
    options = {"network": encoder, "optimizer": torch.optim.AdamW}
    agent = briskrl.train(PPOWithPrediction, "CartPole-v1", steps=100_000, **options)
    print("Trained:", briskrl.evaluate(agent, "CartPole-v1", episodes=10))
