"""Deep Q-learning: DQN and Rainbow.

A replay batch's `reward` is the discounted sum over up to `n_step` steps, and `next_obs` is the observation after
them. Its `discount` is gamma to the power of their number, or 0 if the episode terminated. After a time limit it is
not 0, and `next_obs` is the episode's final observation. Its `weight` is the importance weight of prioritized replay,
and otherwise 1. `progress` goes from 0 to 1 over the run, and the defaults are in `settings.py`.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from briskrl import losses, tree
from briskrl.algos.algorithm import Algorithm, Metrics, make_trunk
from briskrl.algos.offpolicy import DISCRETE, ActionIndex, Every, check_actions
from briskrl.algos.onpolicy import flat_rows
from briskrl.algos.settings import DQNSettings, RainbowSettings, builtin_value, scheduled
from briskrl.nn import EpsilonGreedy, Randomness, Target, choose_device, has_mask, masked
from briskrl.nn.q_network import QActor, QLayers
from briskrl.nn.trunk import Network
from briskrl.replay import Batch


class QLearning(Algorithm):
    """The update of DQN and of Rainbow.

    `model.scores(obs, noise)` gives a score for each action. For DQN that is its Q-value, and for Rainbow the logits
    of its distribution of returns. `optimizer` is Adam unless the settings name another, and clips the gradient's
    norm to `max_grad_norm`. By default its learning rate falls linearly to 0. `target` is a frozen copy of the whole
    model, with its statistics of observations.
    """

    def __init__(
        self,
        obs_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        settings: DQNSettings,
        network: Network | None = None,
    ) -> None:
        super().__init__(settings)
        self._action_index = ActionIndex(check_actions(self, action_space, DISCRETE))
        self.random = Randomness(settings.seed)
        with self.random.as_global():
            head = EpsilonGreedy(action_space, settings.epsilon_start)
            trunk = make_trunk(obs_space, action_space, settings, network)
            options: Any = {"dueling": settings.dueling, "noisy": settings.noisy, "support": self.support()}
            options["layer_norm"] = builtin_value(settings, "layer_norm")
            body = QLayers(trunk, head.size, settings.hidden, settings.activation, **options)
        self.model = QActor(trunk, body, head, has_mask(obs_space, action_space))
        self._set_up(self.model, choose_device(settings.device, self.model), self.random)
        self.optimizer = self._optimizer_with_added(self.model.parameters)  # and any that a subclass adds
        self._optimizer_names = ("optimizer",)
        self.target, self.target_is_due = Target(self.model), Every()
        self.epsilon = settings.epsilon_start

    def update(self, batch: Batch) -> Metrics:
        """Takes one gradient step on a replay batch, and returns a dict of metrics."""
        settings = self.settings
        # The probability of a random action falls during the first `epsilon_share` of the run, and then stays.
        elapsed = self.exploration_progress() / settings.epsilon_share if settings.epsilon_share else 1.0
        epsilon = scheduled(settings.epsilon_schedule, elapsed, settings.epsilon_start, settings.epsilon_end)
        if epsilon != self.epsilon:
            self.epsilon = epsilon
            self.model.head.epsilon.fill_(epsilon)
        with_target = self.target_is_due(settings.target_every_updates)  # true at calls n, 2n, ...
        metrics = self._run_gradient_step(batch, with_target)  # `_gradient_step`, compiled
        metrics["epsilon"] = epsilon
        return metrics

    def _gradient_step(self, batch: Batch, with_target: bool) -> Metrics:
        settings = self.settings
        if settings.normalize_obs:
            self.model.trunk.normalizer.update(flat_rows(batch.obs) if settings.recurrent else batch.obs)
        loss, metrics = self._evaluate(self.loss, batch)  # It calls `loss`, and checks the result.
        self.optimizer.minimize(loss)
        if with_target:
            # target = (1 - tau) * target + tau * model, which by default is a copy.
            self.target.update(settings.tau)
        return metrics

    def loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        """Returns the loss of a replay batch, which is the weighted mean of `errors`, and a dict of metrics."""
        settings, model, target = self.settings, self.model, self.target.module
        if settings.recurrent:
            rows, scores, choosing_scores, target_scores = self._unrolled(batch)
        else:
            rows, scores = batch, model.scores(batch.obs, self._noise())
            with torch.no_grad():
                target_scores = target.scores(batch.next_obs, self._noise())
                # The target chooses the next action, except in double Q-learning, which is the default.
                choosing_scores = target_scores
                if settings.double:
                    choosing_scores = model.scores(batch.next_obs, self._noise())
        allowed = rows.next_obs["action_mask"] if model.has_mask else None
        expected_returns = model.body.values(choosing_scores)  # For DQN these are the scores themselves.
        next_action = masked(expected_returns, allowed).argmax(1)
        score, next_score = _pick(scores, self._action_index(rows.action)), _pick(target_scores, next_action)
        errors = self.errors(score, rows, next_score)  # each transition's loss
        loss = (rows.weight * errors if settings.prioritized or settings.recurrent else errors).mean()
        metrics = {"critic_loss": loss}
        if settings.prioritized:  # The loop gives each transition this priority in the buffer.
            metrics["priority"] = self.priorities(errors.detach()).view_as(batch.weight)
        return loss, metrics

    def errors(self, score: Tensor, batch: Batch, next_score: Tensor) -> Tensor:
        """Each transition's loss, from the model's score of its action and the target's of the next one."""
        raise NotImplementedError

    def priorities(self, errors: Tensor) -> Tensor:
        """Returns each transition's priority for the replay buffer, given its loss from `errors`."""
        return errors

    def support(self) -> Tensor | None:
        """The returns that scores are logits of, or `None` if a score is the value itself."""
        return None

    def _noise(self) -> Tensor | None:
        """With `noisy`, a fresh draw of the noise on the weights, for one pass of a network."""
        return self.random.normal((self.model.body.noise_size,), self.device) if self.settings.noisy else None

    def _unrolled(self, batch: Batch) -> tuple[Batch, Tensor, Tensor, Tensor]:
        """For a recurrent network: `[length, n]` single steps as rows of n-step transitions, and their scores.

        Both networks start each sequence from the memory that the policy had there. A sequence stays within one
        episode, so that memory is never cleared. Padding has a `weight` of 0 and an `index` below 0.
        """
        if batch.reward.ndim != 2 or "state" not in batch.extras:
            raise ValueError(
                'A recurrent network learns from sequences. Make the buffer with n_step=1, extras_keys=["state"], '
                "and draw with buffer.sample(n, device, sequence=length, pad=True)."
            )
        length, n = batch.reward.shape
        obs = flat_rows(tree.map(_first_then, batch.obs, batch.next_obs))
        memory = batch.extras["state"][0], torch.zeros(length + 1, n, dtype=torch.bool, device=self.device)
        scores = self.model.scores(obs, self._noise(), *memory)
        reward, discount, last = _n_step(batch, self.settings.n_step)
        # The row of each step's `next_obs`.
        ahead = ((last + 1) * n + torch.arange(n, device=self.device)).flatten()
        target_scores = self.target.module.scores(obs, self._noise(), *memory)[ahead]
        choosing_scores = scores.detach()[ahead] if self.settings.double else target_scores
        fields = flat_rows(
            {"action": batch.action, "reward": reward, "discount": discount, "weight": batch.weight}
        )
        next_obs = {"action_mask": obs["action_mask"][ahead]} if self.model.has_mask else None
        return replace(batch, next_obs=next_obs, **fields), scores[:-n], choosing_scores, target_scores


class DQN(QLearning):
    """Deep Q-learning (Mnih et al. 2015). Double Q-learning, dueling, n-step returns and priorities are settings."""

    Settings = DQNSettings

    def errors(self, score: Tensor, batch: Batch, next_score: Tensor) -> Tensor:
        """Returns each transition's Huber loss, given the Q-value of its action and the target's of the next action."""
        return losses.huber_error(score, losses.td_target(batch.reward, batch.discount, next_score))

    def priorities(self, errors: Tensor) -> Tensor:
        """The absolute TD errors, worked out from their Huber losses."""
        return torch.where(errors < 0.5, (2 * errors).sqrt(), errors + 0.5)


class Rainbow(QLearning):
    """Rainbow (Hessel et al. 2018): DQN with all its extensions, noisy layers and a distribution of returns."""

    Settings = RainbowSettings
    settings: RainbowSettings

    def support(self) -> Tensor:
        """Returns the `atoms` evenly spaced returns that the distribution is over."""
        return torch.linspace(self.settings.min_return, self.settings.max_return, self.settings.atoms)

    def errors(self, score: Tensor, batch: Batch, next_score: Tensor) -> Tensor:
        """Returns each transition's cross-entropy, given the logits of its action and the target's of the next."""
        support = self.model.body.support
        target = losses.categorical_target(batch.reward, batch.discount, next_score.softmax(1), support)
        return losses.cross_entropy(score, target)


def _first_then(obs: Any, next_obs: Any) -> Any:
    parts = [obs[:1], next_obs]
    if isinstance(obs, Tensor):
        return torch.cat(parts)
    return np.concatenate(parts)


def _pick(scores: Tensor, action: Tensor) -> Tensor:
    """Each row's score of its action, from `[batch, actions]` or `[batch, actions, atoms]`."""
    index = action[:, None] if scores.ndim == 2 else action[:, None, None].expand(-1, 1, scores.shape[2])
    return scores.gather(1, index).squeeze(1)


def _n_step(batch: Batch, n: int) -> tuple[Tensor, Tensor, Tensor]:
    """The reward and discount of up to `n` steps from each step of a sequence, and the last of those steps."""
    steps = torch.arange(len(batch.reward), device=batch.reward.device)[:, None]
    last = torch.minimum(steps + (n - 1), (batch.index >= 0).sum(0) - 1)
    reward, discount = batch.reward, batch.discount
    for k in range(1, min(n, len(steps))):
        goes_on = steps + k <= last
        reward = torch.where(goes_on, reward + discount * batch.reward.roll(-k, 0), reward)
        discount = torch.where(goes_on, discount * batch.discount.roll(-k, 0), discount)
    return reward, discount, last
