"""Deterministic policies that climb a critic: DDPG and TD3."""

from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from briskrl import losses
from briskrl.algos.algorithm import Metrics
from briskrl.algos.offpolicy import CONTINUOUS, ActorCriticAlgorithm, Every, check_actions, priority_metric
from briskrl.algos.settings import DDPGSettings, TD3Settings, scheduled
from briskrl.nn import Deterministic, Target
from briskrl.nn.trunk import Network
from briskrl.replay import Batch


class DeterministicActorCritic(ActorCriticAlgorithm):
    """The critics learn the value of the target actor, and the actor climbs the first of them."""

    def __init__(
        self,
        obs_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        settings: TD3Settings,
        network: Network | None = None,
    ) -> None:
        head = Deterministic(check_actions(self, action_space, CONTINUOUS), settings.noise)
        super().__init__(obs_space, action_space, settings, network, head)
        self.target_body = Target(self._actor_body)
        self.actor_is_due = Every()

    def update(self, batch: Batch) -> Metrics:
        """Updates the networks on a replay batch, and returns a dict of metrics."""
        settings = self.settings
        noise = scheduled(settings.noise_schedule, self.exploration_progress(), settings.noise)
        self.learner.actor.head.deviation.fill_(noise)
        with_actor = self.actor_is_due(settings.actor_every_updates)  # true at calls n, 2n, ...
        return self._run_gradient_step(batch, with_actor)  # `_gradient_step`, compiled

    def _gradient_step(self, batch: Batch, with_actor: bool) -> Metrics:
        settings, learner = self.settings, self.learner
        stepped: list[Tensor] = []  # A parameter that a subclass adds moves with the first loss that uses it.
        learner.update_obs_statistics(batch)

        loss, metrics = self._evaluate(self.critic_loss, batch)
        learner.critic_optimizer.minimize(loss, stepped)

        if with_actor:
            loss, actor_metrics = self._evaluate(self.actor_loss, batch)
            learner.actor_optimizer.minimize(loss, stepped)
            metrics |= actor_metrics
            learner.target.update(settings.tau)
            self.target_body.update(settings.tau)
        return metrics

    def critic_loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        """Clipped double Q-learning with target policy smoothing. Actions are from -1 to 1."""
        settings, learner, targets = self.settings, self.learner, self.learner.target.module
        with torch.no_grad():
            next_features = learner.target_features(batch.next_obs)
            noise = settings.target_noise * learner.noise(len(next_features))
            noise = noise.clamp(-settings.target_noise_clip, settings.target_noise_clip)
            next_action = (self.target_body(next_features).tanh() + noise).clamp(-1, 1)
            next_value = targets.critics(next_features, next_action).squeeze(2).amin(0)
            target = losses.td_target(batch.reward, batch.discount, next_value)
        q = learner.q(learner.features(batch.obs), learner.unit_action(batch.action))  # [critics, batch]
        errors = losses.squared_error(q, target.expand_as(q))
        loss = (batch.weight * errors).mean()
        return loss, {"critic_loss": loss, "q": q.mean()} | priority_metric(settings, errors)

    def actor_loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        """The deterministic policy gradient, through the first critic."""
        learner = self.learner
        features = learner.fixed_features(batch.obs)  # with no gradient
        q = learner.critics(features, learner.actor.body(features).tanh(), members=slice(1)).flatten()
        return losses.deterministic_policy_gradient(q).mean(), {}

    def _actor_body(self) -> nn.Module:
        return self.learner.actor.body


class DDPG(DeterministicActorCritic):
    """Deep deterministic policy gradient (Lillicrap et al. 2016), with Gaussian noise for exploration.

    It has one critic, and its actor learns at every update.
    """

    Settings = DDPGSettings


class TD3(DeterministicActorCritic):
    """Twin delayed DDPG (Fujimoto et al. 2018): two critics, noise on the target's action, and a delayed actor."""

    Settings = TD3Settings
