"""Learning from a fixed dataset: CQL and IQL."""

import math
from dataclasses import replace
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor

from briskrl import losses
from briskrl.algos.offpolicy import CONTINUOUS, ActorCriticAlgorithm, Temperature, check_actions, critic_loss
from briskrl.algos.settings import CQLSettings, IQLSettings, OfflineSettings
from briskrl.nn import ActionHead, Adam, SquashedGaussian, mlp
from briskrl.nn.trunk import Network
from briskrl.replay import Batch


class CQL(ActorCriticAlgorithm):
    """Kumar et al. (2020): SAC whose critics are pushed down on actions that the dataset does not hold."""

    Settings = CQLSettings

    def __init__(
        self,
        obs_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        settings: CQLSettings,
        network: Network | None = None,
    ) -> None:
        head = SquashedGaussian(check_actions(self, action_space, CONTINUOUS))
        super().__init__(obs_space, action_space, settings, network, head)
        self.temperature = Temperature(settings, self.device)

    def update(self, batch: Batch) -> dict[str, Tensor]:
        settings, learner, n = self.settings, self.learner, len(batch.reward)
        self.follow()
        return self.step(
            _scaled(batch, settings), learner.noise(3, settings.penalty_actions, n), learner.noise(n)
        )

    def _step(self, batch: Batch, critic_noise: Tensor, actor_noise: Tensor) -> dict[str, Tensor]:
        settings, learner = self.settings, self.learner
        learner.observe(batch)
        loss, penalty, features = self.compiled(self.critic_loss)(batch, critic_noise)
        learner.critic_optimizer.minimize(loss + settings.penalty_weight * penalty)
        learner.target.update(settings.tau)
        actor_loss, entropy = self.compiled(self.actor_loss)(
            features, actor_noise, self.temperature.alpha, torch.amin
        )
        learner.actor_optimizer.minimize(actor_loss)
        self.temperature.learn(entropy, settings.target_entropy * learner.actions)
        return {"critic_loss": loss.detach(), "penalty": penalty.detach(), "entropy": entropy}

    def critic_loss(self, batch: Batch, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        learner, actor = self.learner, self.learner.actor
        features = learner.features(batch.obs)
        with torch.no_grad():
            own, own_density = actor.head.sample(actor.body(features), noise[0])
            later, later_density = actor.head.sample(actor.body(learner.features(batch.next_obs)), noise[1])
            uniform = torch.erf(noise[2] / math.sqrt(2))
            uniform_density = torch.full_like(own_density, -learner.actions * math.log(2))
            log_density = torch.cat([own_density, later_density, uniform_density])
            # The target has no entropy bonus, as in the paper's experiments.
            next_value = learner.target_q(batch.next_obs, later[0]).squeeze(1)
        actions = torch.cat([learner.unit(batch.action)[None], own, later, uniform])
        q = learner.q(features.repeat(len(actions), 1), actions.flatten(0, 1)).unflatten(1, actions.shape[:2])
        penalties = [losses.conservative_penalty(each[0], each[1:], log_density) for each in q]
        return critic_loss(q[:, 0], batch, next_value)[0], torch.stack(penalties).mean(), features.detach()

    def actor_loss(
        self, features: Tensor, noise: Tensor, alpha: Tensor, combine: Any
    ) -> tuple[Tensor, Tensor]:
        return self.learner.soft_actor_loss(features, noise, alpha, combine)


class IQL(ActorCriticAlgorithm):
    """Kostrikov et al. (2022): values only the dataset's actions, and imitates the better of them."""

    Settings = IQLSettings

    def __init__(
        self,
        obs_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        settings: IQLSettings,
        network: Network | None = None,
    ) -> None:
        head = ActionHead(check_actions(self, action_space, CONTINUOUS))
        super().__init__(obs_space, action_space, settings, network, head)
        learner = self.learner
        with learner.random.as_global():
            self.value = mlp(learner.actor.trunk.size, settings.hidden, 1, settings.activation).to(
                self.device
            )
        self.value_optimizer = learner.optimizer(self._value_weights)

    def _value_weights(self) -> list[Tensor]:
        return list(self.value.parameters())

    def _optimizers(self) -> list[Adam]:
        return [*super()._optimizers(), self.value_optimizer]

    def update(self, batch: Batch) -> dict[str, Tensor]:
        self.follow()
        return self.step(_scaled(batch, self.settings))

    def _step(self, batch: Batch) -> dict[str, Tensor]:
        learner = self.learner
        learner.observe(batch)
        loss, features = self.compiled(self.critic_loss)(batch)
        learner.critic_optimizer.minimize(loss)
        learner.target.update(self.settings.tau)
        value_loss, advantage = self.compiled(self.value_loss)(batch, features)
        self.value_optimizer.minimize(value_loss)
        policy_loss = self.compiled(self.actor_loss)(batch, features, advantage)
        learner.actor_optimizer.minimize(policy_loss)
        return {
            "critic_loss": loss.detach(),
            "value_loss": value_loss.detach(),
            "policy_loss": policy_loss.detach(),
        }

    def critic_loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        learner = self.learner
        with torch.no_grad():
            next_value = self.value(learner.features(batch.next_obs)).squeeze(1)
        features = learner.features(batch.obs)
        q = learner.q(features, learner.unit(batch.action))
        return critic_loss(q, batch, next_value)[0], features.detach()

    def value_loss(self, batch: Batch, features: Tensor) -> tuple[Tensor, Tensor]:
        q = self.learner.target_q(batch.obs, self.learner.unit(batch.action)).squeeze(1)
        value = self.value(features).squeeze(1)
        return losses.expectile_error(value, q, self.settings.expectile).mean(), q - value.detach()

    def actor_loss(self, batch: Batch, features: Tensor, advantage: Tensor) -> Tensor:
        actor = self.learner.actor
        log_prob = actor.head.log_prob(actor.body(features), (self.learner.unit(batch.action),))
        return losses.advantage_weighted(log_prob, advantage, self.settings.beta).mean()


def _scaled(batch: Batch, settings: OfflineSettings) -> Batch:
    return replace(batch, reward=batch.reward * settings.reward_scale)
