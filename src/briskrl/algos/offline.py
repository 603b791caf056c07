"""Learning from a fixed dataset: CQL and IQL."""

import math
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor

from briskrl import losses, rules
from briskrl.algos.algorithm import Metrics
from briskrl.algos.offpolicy import CONTINUOUS, ActorCriticAlgorithm, Temperature, check_actions
from briskrl.algos.settings import CQLSettings, IQLSettings, builtin_value
from briskrl.nn import ActionHead, SquashedGaussian, mlp
from briskrl.nn.trunk import Network
from briskrl.replay import Batch


class CQL(ActorCriticAlgorithm):
    """Conservative Q-learning (Kumar et al. 2020): offline SAC that lowers the values of actions outside the data."""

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
        self.temperature = Temperature(settings)

    def update(self, batch: Batch) -> Metrics:
        """Updates the networks on a batch of the dataset, and returns a dict of metrics."""
        return self._run_gradient_step(batch)  # `_gradient_step`, compiled

    def _gradient_step(self, batch: Batch) -> Metrics:
        settings, learner, temperature = self.settings, self.learner, self.temperature
        stepped: list[Tensor] = []  # A parameter that a subclass adds moves with the first loss that uses it.
        learner.update_obs_statistics(batch)

        loss, metrics = self._evaluate(self.critic_loss, batch)
        learner.critic_optimizer.minimize(loss, stepped)
        learner.target.update(settings.tau)

        loss, actor_metrics = self._evaluate(self.actor_loss, batch)
        learner.actor_optimizer.minimize(loss, stepped)

        entropy = actor_metrics["entropy"] if "entropy" in actor_metrics else learner.entropy(batch.obs)
        target_entropy = settings.target_entropy * learner.action_size
        temperature.minimize(losses.temperature_loss(temperature.log_alpha, entropy, target_entropy))
        return metrics | actor_metrics

    def critic_loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        """The Bellman error, and the penalty of CQL(H) by importance sampling (eq. 4 and appendix F)."""
        settings, learner = self.settings, self.learner
        features, draws = learner.features(batch.obs), settings.penalty_actions
        with torch.no_grad():
            # Each is `[draws, batch, ...]`: from the policy now, from the policy at the next step, and uniform.
            own, own_log_density = learner.sample_action(features, draws)
            later, later_log_density = learner.sample_action(learner.features(batch.next_obs), draws)
            uniform = torch.erf(learner.noise(draws, len(features)) / math.sqrt(2))
            uniform_log_density = torch.full_like(own_log_density, -learner.action_size * math.log(2))
            log_density = torch.cat([own_log_density, later_log_density, uniform_log_density])
            # The target has no entropy bonus, as in the paper's experiments.
            next_value = learner.target_q(batch.next_obs, later[0]).amin(0)
            target = losses.td_target(settings.reward_scale * batch.reward, batch.discount, next_value)
        actions = torch.cat([learner.unit_action(batch.action)[None], own, later, uniform])
        q = learner.q(features.repeat(len(actions), 1), actions.flatten(0, 1)).unflatten(1, actions.shape[:2])
        dataset_q, sampled_q = q[:, 0], q[:, 1:]  # Both have the critics first.
        error = (batch.weight * losses.squared_error(dataset_q, target.expand_as(dataset_q))).mean()
        penalties = [
            losses.conservative_penalty(*pair, log_density) for pair in zip(dataset_q, sampled_q, strict=True)
        ]
        penalty = torch.stack(penalties).mean()
        return error + settings.penalty_weight * penalty, {"critic_loss": error, "penalty": penalty}

    def actor_loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        """SAC's policy loss."""
        learner = self.learner
        features = learner.fixed_features(batch.obs)  # with no gradient
        action, log_prob = learner.sample_action(features)
        q = learner.q(features, action).amin(0)
        loss = losses.soft_policy_loss(q, log_prob, self.temperature.alpha).mean()
        return loss, {"entropy": -log_prob.mean()}


class IQL(ActorCriticAlgorithm):
    """Implicit Q-learning (Kostrikov et al. 2022): it values only the data's actions, and imitates the better ones."""

    Settings = IQLSettings

    def __init__(
        self,
        obs_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        settings: IQLSettings,
        network: Network | None = None,
    ) -> None:
        tanh_mean = rules.in_force()["iql_policy"] == "tanh-mean"  # An older run has a plain Gaussian.
        head = ActionHead(check_actions(self, action_space, CONTINUOUS), tanh_mean=tanh_mean)
        super().__init__(obs_space, action_space, settings, network, head)
        learner, norm = self.learner, builtin_value(settings, "layer_norm")
        with learner.random.as_global():
            self.value = mlp(
                learner.feature_size, learner.critic_hidden, 1, settings.activation, layer_norm=norm
            )
        self.value_optimizer = self._optimizer_with_added(
            self._value_parameters, lr=builtin_value(settings, "critic_lr")
        )
        self._optimizer_names += ("value_optimizer",)

    def update(self, batch: Batch) -> Metrics:
        """Updates the networks on a batch of the dataset, and returns a dict of metrics."""
        return self._run_gradient_step(batch)

    def _gradient_step(self, batch: Batch) -> Metrics:
        learner = self.learner
        stepped: list[Tensor] = []
        learner.update_obs_statistics(batch)

        loss, critic_metrics = self._evaluate(self.critic_loss, batch)
        learner.critic_optimizer.minimize(loss, stepped)
        learner.target.update(self.settings.tau)

        loss, value_metrics = self._evaluate(self.value_loss, batch)
        self.value_optimizer.minimize(loss, stepped)

        loss, actor_metrics = self._evaluate(self.actor_loss, batch)
        learner.actor_optimizer.minimize(loss, stepped)
        return critic_metrics | value_metrics | actor_metrics

    def critic_loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        """The Bellman error against the value network (eq. 6)."""
        learner = self.learner
        with torch.no_grad():
            next_value = self.value(learner.features(batch.next_obs)).squeeze(1)
            target = losses.td_target(self.settings.reward_scale * batch.reward, batch.discount, next_value)
        q = learner.q(learner.features(batch.obs), learner.unit_action(batch.action))  # [critics, batch]
        loss = (batch.weight * losses.squared_error(q, target.expand_as(q))).mean()
        return loss, {"critic_loss": loss}

    def value_loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        """Expectile regression on the lowest target critic (eq. 5)."""
        features, q = self._features_and_target_q(batch)
        loss = losses.expectile_error(self.value(features).squeeze(1), q, self.settings.expectile).mean()
        return loss, {"value_loss": loss}

    def actor_loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        """Advantage-weighted regression (eq. 7)."""
        actor, (features, q) = self.learner.actor, self._features_and_target_q(batch)
        advantage = q - self.value(features).squeeze(1).detach()
        log_prob = actor.head.log_prob(actor.body(features), (self.learner.unit_action(batch.action),))
        loss = losses.advantage_weighted(log_prob, advantage, self.settings.beta).mean()
        return loss, {"policy_loss": loss}

    @torch.no_grad()
    def _features_and_target_q(self, batch: Batch) -> tuple[Tensor, Tensor]:
        learner = self.learner
        q = learner.target_q(batch.obs, learner.unit_action(batch.action))
        return learner.fixed_features(batch.obs), q.amin(0)

    def _value_parameters(self) -> list[Tensor]:
        return list(self.value.parameters())
