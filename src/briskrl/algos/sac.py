"""Actor-critics that also maximise entropy: SAC, REDQ and discrete SAC."""

import math
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor

from briskrl import losses
from briskrl.algos.offpolicy import (
    CONTINUOUS,
    DISCRETE,
    ActorCriticAlgorithm,
    Choices,
    Every,
    Temperature,
    check_actions,
    critic_loss,
)
from briskrl.algos.settings import DiscreteSACSettings, REDQSettings, SACSettings
from briskrl.nn import ActionHead, SquashedGaussian
from briskrl.nn.trunk import Network
from briskrl.replay import Batch


class SoftActorCritic(ActorCriticAlgorithm):
    """The critics learn the policy's value with its entropy bonus, and the policy climbs `combine` of them."""

    combine: Any

    def __init__(
        self,
        obs_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        settings: SACSettings,
        network: Network | None = None,
    ) -> None:
        head = SquashedGaussian(check_actions(self, action_space, CONTINUOUS))
        super().__init__(obs_space, action_space, settings, network, head)
        self.temperature = Temperature(settings, self.device)
        self.actor_is_due = Every()
        self._noise = 0, torch.empty(0)  # Filling a tensor takes half as long as drawing a new one.

    def update(self, batch: Batch) -> dict[str, Tensor]:
        settings, learner = self.settings, self.learner
        self.follow()
        if (rows := batch.reward.shape[0]) != self._noise[0]:
            self._noise = rows, torch.empty(2, rows, learner.actions)
        noise, members = self._noise[1].normal_(generator=learner.random.generator), None
        if not batch.reward.is_cpu:
            noise = noise.to(self.device, non_blocking=True)
        if settings.target_critics < settings.critics:
            order = torch.randperm(settings.critics, generator=learner.random.generator)
            members = order[: settings.target_critics].to(self.device, non_blocking=True)
        self.priority, metrics = self.step(
            batch, noise, members, self.actor_is_due(settings.actor_every_updates)
        )
        return metrics

    def _step(self, batch: Batch, noise: Tensor, members: Any, with_actor: bool) -> tuple[Tensor, Any]:
        settings, learner = self.settings, self.learner
        learner.observe(batch)
        loss, priority, features, q = self.compiled(self.critic_loss)(batch, noise[0], members)
        learner.critic_optimizer.minimize(loss)
        learner.target.update(settings.tau)
        if with_actor:
            actor_loss, entropy = self.compiled(self.actor_loss)(
                features, noise[1], self.temperature.alpha, self.combine
            )
            learner.actor_optimizer.minimize(actor_loss)
            self.temperature.learn(entropy, settings.target_entropy * learner.actions)
        return priority, {"critic_loss": loss.detach(), "q": q, "alpha": self.temperature.alpha.clone()}

    def critic_loss(self, batch: Batch, noise: Tensor, members: Tensor | None) -> tuple[Tensor, ...]:
        learner, actor = self.learner, self.learner.actor
        with torch.no_grad():
            next_action, log_prob = actor.head.sample(actor.body(learner.features(batch.next_obs)), noise)
            next_q = learner.target_q(batch.next_obs, next_action, members=members).squeeze(1)
            next_value = losses.soft_value(next_q, log_prob, self.temperature.alpha)
        features = learner.features(batch.obs)
        q = learner.q(features, learner.unit(batch.action))
        return *critic_loss(q, batch, next_value), features.detach(), q.detach().mean()

    def actor_loss(
        self, features: Tensor, noise: Tensor, alpha: Tensor, combine: Any
    ) -> tuple[Tensor, Tensor]:
        return self.learner.soft_actor_loss(features, noise, alpha, combine)


class SAC(SoftActorCritic):
    """Soft actor-critic with a learned temperature (Haarnoja et al. 2018)."""

    Settings = SACSettings
    combine = staticmethod(torch.amin)


class REDQ(SoftActorCritic):
    """Chen et al. (2021): many critics, of which each target takes a few, so that many updates a step are safe."""

    Settings = REDQSettings
    combine = staticmethod(torch.mean)


class DiscreteSAC(ActorCriticAlgorithm):
    """Christodoulou (2019): SAC with exact expectations over the actions, in place of samples."""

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
        self.choices = Choices(action_space)
        self.temperature = Temperature(settings, self.device)

    def update(self, batch: Batch) -> dict[str, Tensor]:
        self.follow()
        self.priority, metrics = self.step(batch)
        return metrics

    def _step(self, batch: Batch) -> tuple[Tensor, Any]:
        learner = self.learner
        learner.observe(batch)
        loss, priority, features, q = self.compiled(self.critic_loss)(batch)
        learner.critic_optimizer.minimize(loss)
        learner.target.update(self.settings.tau)
        actor_loss, entropy = self.compiled(self.actor_loss)(features, batch.obs, q)
        learner.actor_optimizer.minimize(actor_loss)
        self.temperature.learn(entropy, self.settings.target_entropy * self._most_entropy(batch.obs))
        alpha = self.temperature.alpha.clone()
        return priority, {"critic_loss": loss.detach(), "entropy": entropy, "alpha": alpha}

    def critic_loss(self, batch: Batch) -> tuple[Tensor, ...]:
        learner = self.learner
        with torch.no_grad():
            log_probs = learner.actor.outputs(learner.features(batch.next_obs), batch.next_obs).log_softmax(1)
            next_q = learner.target_q(batch.next_obs)
            next_value = losses.discrete_soft_value(next_q, log_probs, self.temperature.alpha)
        features = learner.features(batch.obs)
        q = learner.critics(features)
        taken = q.gather(2, self.choices(batch.action).expand(len(q), -1, 1)).squeeze(2)
        return *critic_loss(taken, batch, next_value), features.detach(), q.detach().amin(0)

    def actor_loss(self, features: Tensor, obs: Any, q: Tensor) -> tuple[Tensor, Tensor]:
        log_probs = self.learner.actor.outputs(features, obs).log_softmax(1)
        loss = losses.discrete_soft_policy_loss(q, log_probs, self.temperature.alpha).mean()
        return loss, torch.special.entr(log_probs.detach().exp()).sum(1).mean()

    def _most_entropy(self, obs: Any) -> float | Tensor:
        if not self.learner.actor.has_mask:
            return math.log(self.learner.actor.head.size)
        return (obs["action_mask"] != 0).sum(1).clamp(min=1).log().mean()
