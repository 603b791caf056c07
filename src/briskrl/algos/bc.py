"""Behaviour cloning (Pomerleau 1991): supervised learning of a dataset's actions."""

from typing import Any

from gymnasium import spaces
from torch import Tensor

from briskrl.algos.algorithm import Algorithm, Metrics, make_trunk
from briskrl.algos.settings import BCSettings, builtin_value
from briskrl.nn import ActionHead, Actor, Randomness, choose_device, has_mask
from briskrl.nn.trunk import Network
from briskrl.replay import Batch


class BC(Algorithm):
    """Behaviour cloning: supervised learning of a dataset's actions, without its rewards.

    `actor` is a policy like PPO's, and is trained to make those actions likely.
    """

    Settings = BCSettings

    def __init__(
        self,
        obs_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        settings: BCSettings,
        network: Network | None = None,
    ) -> None:
        super().__init__(settings)
        if settings.recurrent:
            raise ValueError(
                "bc does not support recurrent networks. Leave recurrent out, and put the history into the "
                "observation with a wrapper."
            )
        with Randomness(settings.seed).as_global():
            head = ActionHead(action_space, tanh_mean=settings.tanh_mean)
            trunk = make_trunk(obs_space, action_space, settings, network)
            norm = builtin_value(settings, "layer_norm")
            body = trunk.branch(
                "policy", head.size, settings.hidden, settings.activation, 0.01, layer_norm=norm
            )
        self.actor = Actor(trunk, body, head, has_mask(obs_space, action_space))
        self._set_up(self.actor, choose_device(settings.device, self.actor))
        self.optimizer = self._optimizer_with_added(self.actor.parameters)  # and any that a subclass adds
        self._optimizer_names = ("optimizer",)

    def update(self, batch: Batch) -> Metrics:
        """Takes one gradient step on a batch of the dataset, and returns a dict of metrics."""
        return self._run_gradient_step(batch)  # `_gradient_step`, compiled

    def _gradient_step(self, batch: Batch) -> Metrics:
        self.actor.trunk.normalizer.update(batch.obs)  # if `normalize_obs` is on
        loss, metrics = self._evaluate(self.loss, batch)
        self.optimizer.minimize(loss)
        return metrics

    def loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        """Returns the negative log-likelihood of the batch's actions, and a dict of metrics."""
        actor, head = self.actor, self.actor.head
        outputs = actor.outputs(actor.trunk(batch.obs)[0], batch.obs)
        loss = -head.log_prob(outputs, head.sample_of(batch.action)).mean()
        return loss, {"policy_loss": loss, "entropy": head.entropy(outputs).mean()}
