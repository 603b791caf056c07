"""Deterministic policies that climb a critic: DDPG and TD3."""

from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from briskrl import losses
from briskrl.algos.offpolicy import CONTINUOUS, ActorCriticAlgorithm, Every, check_actions, critic_loss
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
        self.target_body = Target(self._body)
        self.actor_is_due = Every()

    def update(self, batch: Batch) -> dict[str, Tensor]:
        settings, learner = self.settings, self.learner
        self.follow()
        self.priority, metrics = self.step(
            batch, learner.noise(len(batch.reward)), self.actor_is_due(settings.actor_every_updates)
        )
        return metrics

    def _body(self) -> nn.Module:
        return self.learner.actor.body

    def _follow_schedules(self) -> None:
        super()._follow_schedules()
        noise = scheduled(self.settings.noise_schedule, self.progress, self.settings.noise)
        self.learner.actor.head.deviation.fill_(noise)

    def _step(self, batch: Batch, noise: Tensor, with_actor: bool) -> tuple[Tensor, Any]:
        settings, learner = self.settings, self.learner
        learner.observe(batch)
        loss, priority, features, q = self.compiled(self.critic_loss)(batch, noise)
        learner.critic_optimizer.minimize(loss)
        if with_actor:
            learner.actor_optimizer.minimize(self.compiled(self.actor_loss)(features))
            learner.target.update(settings.tau)
            self.target_body.update(settings.tau)
        return priority, {"critic_loss": loss.detach(), "q": q}

    def critic_loss(self, batch: Batch, noise: Tensor) -> tuple[Tensor, ...]:
        learner, target, limit = self.learner, self.learner.target.module, self.settings.target_noise_clip
        with torch.no_grad():
            next_features, _ = target.trunk(batch.next_obs)
            noise = (self.settings.target_noise * noise).clamp(-limit, limit)
            next_action = (self.target_body(next_features).tanh() + noise).clamp(-1, 1)
            next_value = target.critics(next_features, next_action).amin(0).squeeze(1)
        features = learner.features(batch.obs)
        q = learner.q(features, learner.unit(batch.action))
        return *critic_loss(q, batch, next_value), features.detach(), q.detach().mean()

    def actor_loss(self, features: Tensor) -> Tensor:
        q = self.learner.critics(features, self.learner.actor.body(features).tanh(), members=slice(1))
        return losses.deterministic_policy_gradient(q.flatten()).mean()


class DDPG(DeterministicActorCritic):
    """Lillicrap et al. (2016), with Gaussian exploration: one critic, and an actor that learns at every update."""

    Settings = DDPGSettings


class TD3(DeterministicActorCritic):
    """Fujimoto et al. (2018): the lower of two critics, noise on the target's action, and a delayed actor."""

    Settings = TD3Settings
