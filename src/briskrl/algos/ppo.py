"""Proximal policy optimisation (Schulman et al. 2017, algorithm 1)."""

from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor

from briskrl import losses
from briskrl.algos.algorithm import Metrics
from briskrl.algos.onpolicy import Minibatch, OnPolicy, check_prepared, gathered
from briskrl.algos.settings import PPOSettings, builtin_value, scheduled
from briskrl.collect.rollout import Rollout
from briskrl.nn.trunk import Network
from briskrl.returns import gae, vtrace


class PPO(OnPolicy):
    """Proximal policy optimisation (Schulman et al. 2017): several epochs of a clipped loss on each rollout.

    `learner.model` is the policy and the value function, which share an encoder. `learner.optimizer` trains all of it:
    Adam unless the settings name another, with the gradient's norm clipped to `max_grad_norm`. By default its learning
    rate falls linearly to 0 as `progress` goes from 0 to 1 over the run. `clip` can fall in the same way.
    """

    Settings = PPOSettings

    def __init__(
        self,
        obs_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        settings: PPOSettings,
        network: Network | None = None,
    ) -> None:
        super().__init__(obs_space, action_space, settings, network)
        # A tensor, so that the compiled step follows its schedule at no cost.
        self.clip = torch.tensor(settings.clip, device=self.device)

    def update(self, rollout: Rollout) -> Metrics:
        """Learns from one rollout of the present policy. The metrics of `loss` are the last minibatch's."""
        settings, learner = self.settings, self.learner
        if not rollout.valid.any():  # A step is not valid if it only reset after an episode's end.
            return {}
        self.clip.fill_(scheduled(settings.clip_schedule, self.progress, settings.clip))
        rollout = rollout.to(self.device)
        size, length = settings.minibatch_size, settings.sequence_length  # `length` is for recurrent networks
        target_kl = builtin_value(settings, "target_kl")
        # With `normalize_obs`, its statistics take in the rollout first, or last if the network is recurrent.
        with learner.updating_obs_statistics(rollout):
            data = self.prepare(rollout)
            check_prepared(data, rollout)
            value_metrics = learner.value_metrics(data, rollout.valid)
            for _ in range(settings.epochs):
                # Each valid step once, in a new random order.
                for rows in learner.minibatches(rollout, data, size, length):
                    metrics = self._run_gradient_step(rows)  # `_gradient_step`, compiled
                    if target_kl is not None and _kl(metrics) > 1.5 * target_kl:
                        return value_metrics | metrics
        return value_metrics | metrics

    @torch.no_grad()
    def prepare(self, rollout: Rollout) -> dict[str, Tensor]:
        """Returns a dict of what stays fixed during the epochs: "log_prob", "value", "advantage" and "target".

        Each is `[steps, num_envs, ...]`. A minibatch holds rows of these, under the same keys.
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
            # Actors collected with an older policy. V-trace corrects for that, so PPO's old policy is the present one.
            log_ratio = (present := learner.present_log_prob(rollout)) - log_prob
            advantage, target = vtrace(*steps, log_ratio=log_ratio, gamma=settings.gamma, lam=settings.lam)
            log_prob = present
        if settings.normalize_advantages:  # to mean 0 and standard deviation 1, over the whole rollout
            advantage = learner.standardized(advantage, rollout.valid)
        return {"log_prob": log_prob, "value": value, "advantage": advantage, "target": target}

    def loss(self, batch: Minibatch) -> tuple[Tensor, Metrics]:
        """Returns the loss of a minibatch, and a dict of metrics.

        The loss is the clipped surrogate, the value error and the entropy bonus (eq. 9). The value is not clipped.
        """
        settings, model = self.settings, self.learner.model
        # 1, unless the batch is padded to a fixed size. The weights then make each mean one over the real rows.
        weight = batch["weight"]
        # The action distribution's parameters and the value, from the observations and any memory.
        outputs, value = model(*batch["inputs"])
        # "sample" is the action as it was drawn, before it was scaled and clipped for the environment.
        log_prob = model.actor.head.log_prob(outputs, batch["sample"])
        policy_loss = (weight * self.policy_loss(log_prob, batch)).mean()
        value_loss = (weight * losses.squared_error(value, batch["target"])).mean()
        entropy = (weight * model.actor.head.entropy(outputs)).mean()
        loss = policy_loss + settings.value_weight * value_loss - settings.entropy_weight * entropy
        log_ratio = log_prob - batch["log_prob"]
        kl = (weight * losses.approximate_kl(log_ratio)).mean()
        clip_fraction = (weight * ((log_ratio.exp() - 1).abs() > self.clip)).mean()
        terms = {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}
        return loss, {**terms, "kl": kl, "clip_fraction": clip_fraction}

    def policy_loss(self, log_prob: Tensor, batch: Minibatch) -> Tensor:
        """Returns the policy's loss for each sample, given the log-probability of its action under the new policy.

        `batch["log_prob"]` is that under the old policy, and `self.clip` is the paper's epsilon.
        """
        return losses.clipped_surrogate(log_prob - batch["log_prob"], batch["advantage"], self.clip)

    def _gradient_step(self, rows: Minibatch) -> Metrics:
        loss, metrics = self._evaluate(self.loss, gathered(rows))  # It calls `loss`, and checks the result.
        self.learner.optimizer.minimize(loss)
        return metrics


def _kl(metrics: Metrics) -> float:
    if "kl" not in metrics:
        raise ValueError(
            'target_kl needs the metric "kl". Return it from your `loss`, as the built-in one does.'
        )
    return float(metrics["kl"])
