"""Proximal policy optimisation (Schulman et al. 2017)."""

from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from briskrl import losses
from briskrl.algos.onpolicy import Batch, Learner
from briskrl.algos.schedules import scheduled
from briskrl.algos.settings import PPOSettings
from briskrl.collect.rollout import Rollout
from briskrl.nn import ActorPolicy
from briskrl.nn.trunk import Network


class PPO(nn.Module):
    """Several passes over each rollout, with a loss that gains nothing from moving the policy far."""

    Settings = PPOSettings

    def __init__(
        self,
        obs_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        settings: PPOSettings,
        network: Network | None = None,
    ) -> None:
        super().__init__()
        self.settings, self.progress = settings, 0.0
        self.learner = Learner(obs_space, action_space, settings, network, self)
        self.policy, self.device = ActorPolicy(self.learner.model.actor), self.learner.device
        # A tensor, so that a schedule does not make a compiled loss compile again.
        self.clip = torch.tensor(settings.clip, device=self.device)

    def policy_loss(self, log_prob: Tensor, batch: Batch) -> Tensor:
        return losses.clipped_surrogate(log_prob - batch["log_prob"], batch["advantage"], self.clip)

    def update(self, rollout: Rollout) -> dict[str, Tensor]:
        settings = self.settings
        self.clip.fill_(scheduled(settings.clip_schedule, self.progress, settings.clip))
        return self.learner.learn(rollout, self.progress, settings.epochs, settings.minibatch_size)
