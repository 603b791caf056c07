"""The plain policy gradient, with a learned value as its baseline: A2C and REINFORCE."""

import math
from typing import Any

from gymnasium import spaces
from torch import Tensor, nn

from briskrl import losses
from briskrl.algos.onpolicy import Batch, Learner
from briskrl.algos.settings import A2CSettings, OnPolicySettings, ReinforceSettings
from briskrl.collect.rollout import Rollout
from briskrl.nn import ActorPolicy
from briskrl.nn.trunk import Network


class PolicyGradient(nn.Module):
    """One gradient step on each whole rollout."""

    def __init__(
        self,
        obs_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        settings: OnPolicySettings,
        network: Network | None = None,
    ) -> None:
        super().__init__()
        self.progress = 0.0
        self.learner = Learner(obs_space, action_space, settings, network, self)
        self.policy, self.device = ActorPolicy(self.learner.model.actor), self.learner.device

    def policy_loss(self, log_prob: Tensor, batch: Batch) -> Tensor:
        return losses.policy_gradient(log_prob, batch["advantage"])

    def update(self, rollout: Rollout) -> dict[str, Tensor]:
        return self.learner.learn(rollout, self.progress, epochs=1, minibatch_size=math.inf)


class A2C(PolicyGradient):
    """Advantage actor-critic (Mnih et al. 2016): short rollouts, whose returns lean on the critic."""

    Settings = A2CSettings


class Reinforce(PolicyGradient):
    """REINFORCE (Williams 1992): Monte Carlo returns, completed by the baseline where an episode is cut."""

    Settings = ReinforceSettings
