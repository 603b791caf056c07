"""The plain policy gradient, with a learned value as its baseline: A2C and REINFORCE."""

import math

import torch
from torch import Tensor

from briskrl import losses
from briskrl.algos.algorithm import Metrics
from briskrl.algos.onpolicy import Minibatch, OnPolicy, check_prepared, gathered
from briskrl.algos.settings import A2CSettings, ReinforceSettings
from briskrl.collect.rollout import Rollout
from briskrl.returns import gae, vtrace


class PolicyGradient(OnPolicy):
    """One gradient step on each whole rollout, for the policy and the value function together."""

    def update(self, rollout: Rollout) -> Metrics:
        """Takes one gradient step on a rollout, and returns a dict of metrics."""
        if not rollout.valid.any():  # A step is not valid if it only reset after an episode's end.
            return {}
        learner, rollout = self.learner, rollout.to(self.device)
        with learner.updating_obs_statistics(rollout):
            data = self.prepare(rollout)
            check_prepared(data, rollout)
            (rows,) = learner.minibatches(rollout, data, math.inf, self.settings.sequence_length)
            metrics = self._run_gradient_step(rows)  # `_gradient_step`, compiled
        return learner.value_metrics(data, rollout.valid) | metrics

    @torch.no_grad()
    def prepare(self, rollout: Rollout) -> dict[str, Tensor]:
        """Returns a dict of what the loss treats as constant: "log_prob", "value", "advantage" and "target".

        Each is `[steps, num_envs, ...]`. The batch of `loss` has the same keys.
        """
        settings, learner = self.settings, self.learner
        # With `normalize_returns`, rewards are divided by the return's running deviation, which this updates.
        reward = learner.scaled_rewards(rollout, settings.gamma)
        # At the end of an episode, `next_value` is that of its final observation.
        value, next_value = learner.values(rollout)
        log_prob = learner.acting_log_prob(rollout)  # from the distributions that were stored while acting
        steps = reward, value, next_value, rollout.terminated, rollout.truncated
        if settings.sync:  # The present policy collected the rollout, as it does by default.
            advantage, target = gae(*steps, gamma=settings.gamma, lam=settings.lam)
        else:
            # Actors collected with an older policy. V-trace corrects for that.
            log_ratio = (present := learner.present_log_prob(rollout)) - log_prob
            advantage, target = vtrace(*steps, log_ratio=log_ratio, gamma=settings.gamma, lam=settings.lam)
            log_prob = present
        if settings.normalize_advantages:  # to mean 0 and standard deviation 1, over the whole rollout
            advantage = learner.standardized(advantage, rollout.valid)
        return {"log_prob": log_prob, "value": value, "advantage": advantage, "target": target}

    def loss(self, batch: Minibatch) -> tuple[Tensor, Metrics]:
        """Returns the loss, made of the policy gradient, the value error and the entropy bonus, and metrics."""
        settings, model, weight = self.settings, self.learner.model, batch["weight"]
        outputs, value = model(*batch["inputs"])
        log_prob = model.actor.head.log_prob(outputs, batch["sample"])
        policy_loss = (weight * self.policy_loss(log_prob, batch)).mean()
        value_loss = (weight * losses.squared_error(value, batch["target"])).mean()
        entropy = (weight * model.actor.head.entropy(outputs)).mean()
        kl = (weight * losses.approximate_kl(log_prob - batch["log_prob"])).mean()
        loss = policy_loss + settings.value_weight * value_loss - settings.entropy_weight * entropy
        return loss, {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy, "kl": kl}

    def policy_loss(self, log_prob: Tensor, batch: Minibatch) -> Tensor:
        """Returns the policy's loss for each sample, given the log-probability of its action."""
        return losses.policy_gradient(log_prob, batch["advantage"])

    def _gradient_step(self, rows: Minibatch) -> Metrics:
        loss, metrics = self._evaluate(self.loss, gathered(rows))
        self.learner.optimizer.minimize(loss)
        return metrics


class A2C(PolicyGradient):
    """Advantage actor-critic (Mnih et al. 2016): one gradient step on each short rollout."""

    Settings = A2CSettings


class Reinforce(PolicyGradient):
    """REINFORCE (Williams 1992) with a learned baseline: one gradient step on Monte Carlo returns.

    Where a time limit or the end of the rollout cuts an episode short, the baseline completes its return.
    """

    Settings = ReinforceSettings
