"""The plain policy gradient, with a learned value as its baseline: A2C and REINFORCE."""

import math

from torch import Tensor

from briskrl import losses
from briskrl.algos.onpolicy import Batch, OnPolicy
from briskrl.algos.settings import A2CSettings, ReinforceSettings
from briskrl.collect.rollout import Rollout


class PolicyGradient(OnPolicy):
    """One gradient step on each whole rollout."""

    def policy_loss(self, log_prob: Tensor, batch: Batch) -> Tensor:
        return losses.policy_gradient(log_prob, batch["advantage"])

    def update(self, rollout: Rollout) -> dict[str, Tensor]:
        return self.learn(rollout, epochs=1, minibatch_size=math.inf)


class A2C(PolicyGradient):
    """Advantage actor-critic (Mnih et al. 2016): short rollouts, whose returns lean on the critic."""

    Settings = A2CSettings


class Reinforce(PolicyGradient):
    """REINFORCE (Williams 1992): Monte Carlo returns, completed by the baseline where an episode is cut."""

    Settings = ReinforceSettings
