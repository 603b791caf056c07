"""Actor-critics that also maximise entropy: SAC, REDQ and discrete SAC. Equations are those of SAC's second paper.

A replay batch's `reward` is the discounted sum over up to `n_step` steps, and `next_obs` is the observation after
them. Its `discount` is gamma to the power of their number, or 0 if the episode terminated. After a time limit it is
not 0, and `next_obs` is the episode's final observation. Its `weight` is the importance weight of prioritized replay,
and otherwise 1. `progress` goes from 0 to 1 over the run, and the defaults are in `settings.py`.
"""

import math
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor

from briskrl import losses
from briskrl.algos.algorithm import Metrics
from briskrl.algos.offpolicy import (
    CONTINUOUS,
    DISCRETE,
    ActionIndex,
    ActorCriticAlgorithm,
    Every,
    Temperature,
    check_actions,
    priority_metric,
)
from briskrl.algos.settings import DiscreteSACSettings, REDQSettings, SACSettings
from briskrl.nn import ActionHead, SquashedGaussian
from briskrl.nn.trunk import Network
from briskrl.replay import Batch


class SoftActorCritic(ActorCriticAlgorithm):
    """The update of SAC (algorithm 1) and of REDQ. TQC replaces its two losses.

    `learner` holds a Gaussian actor whose actions tanh squashes into [-1, 1], and `settings.critics` critics. All
    take the `features` of one encoder, which only the critics train, and which for vectors has no weights by
    default. The target is a copy of the critics and the encoder. The critics, the actor and the temperature each
    have an optimiser, by default Adam at a constant `lr`, whose `minimize` moves no other's parameters.
    """

    combine: Any  # how the actor's loss makes one value of those of the critics

    def __init__(
        self,
        obs_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        settings: SACSettings,
        network: Network | None = None,
    ) -> None:
        head = SquashedGaussian(check_actions(self, action_space, CONTINUOUS))
        super().__init__(obs_space, action_space, settings, network, head)
        self.temperature = Temperature(settings)
        self.actor_is_due = Every()

    def update(self, batch: Batch) -> Metrics:
        """Updates the networks on a replay batch, and returns a dict of metrics."""
        with_actor = self.actor_is_due(self.settings.actor_every_updates)  # true at calls n, 2n, ...
        return self._run_gradient_step(batch, with_actor)  # `_gradient_step`, compiled

    def _gradient_step(self, batch: Batch, with_actor: bool) -> Metrics:
        settings, learner, temperature = self.settings, self.learner, self.temperature
        stepped: list[Tensor] = []  # A parameter that a subclass adds moves with the first loss that uses it.
        learner.update_obs_statistics(batch)  # if `normalize_obs` is on

        loss, metrics = self._evaluate(self.critic_loss, batch)  # It calls the loss and detaches the metrics.
        learner.critic_optimizer.minimize(loss, stepped)
        learner.target.update(settings.tau)  # target = (1 - tau) * target + tau * critic

        if with_actor:
            loss, actor_metrics = self._evaluate(self.actor_loss, batch)
            learner.actor_optimizer.minimize(loss, stepped)
            metrics |= actor_metrics
            # The temperature, if `learn_alpha` is on: eq. 18 with log(alpha) for alpha, as in the authors' code.
            # The entropy is estimated again only if a subclass's `actor_loss` does not report it.
            entropy = actor_metrics["entropy"] if "entropy" in actor_metrics else learner.entropy(batch.obs)
            target_entropy = settings.target_entropy * learner.action_size  # By default it is -1 a dimension.
            temperature.minimize(losses.temperature_loss(temperature.log_alpha, entropy, target_entropy))
        return metrics | {"alpha": temperature.alpha.clone()}

    def critic_loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        """The soft Bellman residual (eq. 5, without its factor 1/2), averaged over the critics."""
        settings, learner = self.settings, self.learner
        with torch.no_grad():
            # The log-probability is that of the squashed action (appendix C).
            next_action, next_log_prob = learner.sample_action(learner.features(batch.next_obs))
            members = None  # SAC takes the lowest of all critics, and REDQ of `target_critics` random ones.
            if settings.target_critics < settings.critics:
                shuffled = learner.random.normal((settings.critics,), self.device).argsort()
                members = shuffled[: settings.target_critics]
            next_q = learner.target_q(batch.next_obs, next_action, members=members).amin(0)
            next_value = losses.soft_value(next_q, next_log_prob, self.temperature.alpha)
            target = losses.td_target(batch.reward, batch.discount, next_value)
        # `[critics, batch]`, for the stored action scaled from the environment's bounds to [-1, 1].
        q = learner.q(learner.features(batch.obs), learner.unit_action(batch.action))
        errors = losses.squared_error(q, target.expand_as(q))
        loss = (batch.weight * errors).mean()
        # With `prioritized`, a transition's priority is its root mean square error over the critics.
        return loss, {"critic_loss": loss, "q": q.mean()} | priority_metric(settings, errors)

    def actor_loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        """The policy's loss (eq. 7), through a reparameterised action and the critics as they now are."""
        learner = self.learner
        features = learner.fixed_features(batch.obs)  # with no gradient
        action, log_prob = learner.sample_action(features)
        q = self.combine(learner.q(features, action), 0)
        loss = losses.soft_policy_loss(q, log_prob, self.temperature.alpha).mean()
        return loss, {"entropy": -log_prob.mean()}


class SAC(SoftActorCritic):
    """Soft actor-critic with a learned temperature (Haarnoja et al. 2018, "Algorithms and Applications")."""

    Settings = SACSettings
    combine = staticmethod(torch.amin)


class REDQ(SoftActorCritic):
    """Randomised ensembled double Q-learning (Chen et al. 2021): SAC with many critics and many updates for each step.

    Each target takes the lowest of a few critics that are chosen at random.
    """

    Settings = REDQSettings
    combine = staticmethod(torch.mean)


class DiscreteSAC(ActorCriticAlgorithm):
    """SAC for discrete actions (Christodoulou 2019), with exact expectations over the actions in place of samples."""

    Settings = DiscreteSACSettings

    def __init__(
        self,
        obs_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        settings: DiscreteSACSettings,
        network: Network | None = None,
    ) -> None:
        check_actions(self, action_space, DISCRETE)
        super().__init__(obs_space, action_space, settings, network, ActionHead(action_space))
        self._action_index = ActionIndex(action_space)
        self.temperature = Temperature(settings)

    def update(self, batch: Batch) -> Metrics:
        """Updates the networks on a replay batch, and returns a dict of metrics."""
        return self._run_gradient_step(batch)

    def _gradient_step(self, batch: Batch) -> Metrics:
        settings, learner, temperature = self.settings, self.learner, self.temperature
        stepped: list[Tensor] = []
        learner.update_obs_statistics(batch)

        loss, metrics = self._evaluate(self.critic_loss, batch)
        learner.critic_optimizer.minimize(loss, stepped)
        learner.target.update(settings.tau)

        loss, actor_metrics = self._evaluate(self.actor_loss, batch)
        learner.actor_optimizer.minimize(loss, stepped)

        entropy = actor_metrics["entropy"] if "entropy" in actor_metrics else self._entropy(batch)
        target_entropy = settings.target_entropy * self._uniform_entropy(batch.obs)
        temperature.minimize(losses.temperature_loss(temperature.log_alpha, entropy, target_entropy))
        return metrics | actor_metrics | {"alpha": temperature.alpha.clone()}

    def critic_loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        """The soft Bellman residual, averaged over the critics."""
        learner = self.learner
        with torch.no_grad():
            next_log_probs = self._log_probs(learner.features(batch.next_obs), batch.next_obs)
            next_q = learner.target_q(batch.next_obs).amin(0)
            next_value = losses.discrete_soft_value(next_q, next_log_probs, self.temperature.alpha)
            target = losses.td_target(batch.reward, batch.discount, next_value)
        q = learner.q(learner.features(batch.obs))  # [critics, batch, actions]
        q = q.gather(2, self._action_index(batch.action)[:, None].expand(len(q), -1, 1)).squeeze(2)
        errors = losses.squared_error(q, target.expand_as(q))
        loss = (batch.weight * errors).mean()
        return loss, {"critic_loss": loss} | priority_metric(self.settings, errors)

    def actor_loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        """The policy's loss, as an expectation over all actions."""
        features = self.learner.fixed_features(batch.obs)
        with torch.no_grad():
            q = self.learner.q(features).amin(0)
        log_probs = self._log_probs(features, batch.obs)
        loss = losses.discrete_soft_policy_loss(q, log_probs, self.temperature.alpha).mean()
        return loss, {"entropy": _mean_entropy(log_probs)}

    def _log_probs(self, features: Tensor, obs: Any) -> Tensor:
        """`[batch, actions]`. An action that the observation's mask forbids has probability 0."""
        return self.learner.actor.outputs(features, obs).log_softmax(1)

    @torch.no_grad()
    def _entropy(self, batch: Batch) -> Tensor:
        """For a subclass whose `actor_loss` does not report it."""
        return _mean_entropy(self._log_probs(self.learner.fixed_features(batch.obs), batch.obs))

    def _uniform_entropy(self, obs: Any) -> float | Tensor:
        """That of a uniform choice among the allowed actions, of which the target is a share."""
        if not self.learner.actor.has_mask:
            return math.log(self.learner.actor.head.size)
        return (obs["action_mask"] != 0).sum(1).clamp(min=1).log().mean()


def _mean_entropy(log_probs: Tensor) -> Tensor:
    return -(log_probs.exp() * log_probs).sum(1).mean()
