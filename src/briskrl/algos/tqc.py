"""Truncated quantile critics (Kuznetsov et al. 2020, algorithm 1).

The order of the update, the actor and the temperature are SAC's, and `sac.py` describes them and the replay batch.
"""

import torch
from torch import Tensor

from briskrl import losses
from briskrl.algos.algorithm import Metrics
from briskrl.algos.offpolicy import priority_metric
from briskrl.algos.sac import SoftActorCritic
from briskrl.algos.settings import TQCSettings
from briskrl.replay import Batch


class TQC(SoftActorCritic):
    """Truncated quantile critics (Kuznetsov et al. 2020): SAC whose critics each predict `quantiles` of the return.

    A target pools the quantiles of all critics, and drops the highest few. `learner.q` and `learner.target_q` are
    `[critics, batch, quantiles]`.
    """

    Settings = TQCSettings

    def _critic_outputs(self, settings: TQCSettings) -> int:
        return settings.quantiles

    def critic_loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        """The quantile Huber loss of every critic against the same truncated mixture."""
        settings, learner = self.settings, self.learner
        with torch.no_grad():
            next_action, next_log_prob = learner.sample_action(learner.features(batch.next_obs))
            pooled = learner.target_q(batch.next_obs, next_action).transpose(0, 1).flatten(1)
            kept = pooled.sort(1).values[:, : pooled.shape[1] - settings.critics * settings.dropped_quantiles]
            reward, discount, log_prob = (
                x[:, None].expand_as(kept) for x in (batch.reward, batch.discount, next_log_prob)
            )
            atoms = losses.td_target(
                reward, discount, losses.soft_value(kept, log_prob, self.temperature.alpha)
            )
        # For the stored action, scaled from the environment's bounds to [-1, 1].
        quantiles = learner.q(learner.features(batch.obs), learner.unit_action(batch.action))
        loss = (batch.weight * losses.quantile_huber_error(quantiles, atoms)).mean()
        # With `prioritized`, a transition's priority is the root mean square error of the critics' means.
        q = quantiles.mean(2)
        priority = priority_metric(settings, (q - atoms.mean(1)).square())
        return loss, {"critic_loss": loss, "q": q.mean()} | priority

    def actor_loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        """SAC's policy loss, with the mean of all quantiles of all critics as the value. None is dropped here."""
        learner = self.learner
        features = learner.fixed_features(batch.obs)  # with no gradient
        action, log_prob = learner.sample_action(features)
        q = learner.q(features, action).mean((0, 2))
        loss = losses.soft_policy_loss(q, log_prob, self.temperature.alpha).mean()
        return loss, {"entropy": -log_prob.mean()}
