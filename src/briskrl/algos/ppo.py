"""Proximal policy optimisation (Schulman et al. 2017)."""

from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor

from briskrl import losses
from briskrl.algos.onpolicy import Batch, OnPolicy
from briskrl.algos.settings import PPOSettings, scheduled
from briskrl.collect.rollout import Rollout
from briskrl.nn.trunk import Network


class PPO(OnPolicy):
    """Several passes over each rollout, with a loss that gains nothing from moving the policy far."""

    Settings = PPOSettings

    def __init__(
        self,
        obs_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        settings: PPOSettings,
        network: Network | None = None,
    ) -> None:
        super().__init__(obs_space, action_space, settings, network)
        # A tensor, so that a compiled step follows its schedule.
        self.clip = torch.tensor(settings.clip, device=self.device)

    def policy_loss(self, log_prob: Tensor, batch: Batch) -> Tensor:
        return losses.clipped_surrogate(log_prob - batch["log_prob"], batch["advantage"], self.clip)

    def update(self, rollout: Rollout) -> dict[str, Tensor]:
        return self.learn(rollout, self.settings.epochs, self.settings.minibatch_size)

    def _follow_schedules(self) -> None:
        super()._follow_schedules()
        self.clip.fill_(scheduled(self.settings.clip_schedule, self.progress, self.settings.clip))
