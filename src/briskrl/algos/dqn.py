"""Deep Q-learning: DQN and Rainbow."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from briskrl import losses, tree
from briskrl.algos.offpolicy import DISCRETE, Choices, Every, check_actions, gaussian
from briskrl.algos.onpolicy import _rows
from briskrl.algos.parts import Algorithm, make_trunk
from briskrl.algos.settings import DQNSettings, RainbowSettings, scheduled
from briskrl.nn import Adam, EpsilonGreedy, Randomness, Target, choose_device, masked
from briskrl.nn.heads import has_mask
from briskrl.nn.q_network import QActor, QLayers
from briskrl.nn.trunk import Network
from briskrl.replay import Batch


class QLearning(Algorithm):
    """Moves the score of each action taken towards the reward and the target network's score of the next best."""

    def __init__(
        self,
        obs_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        settings: DQNSettings,
        network: Network | None = None,
    ) -> None:
        super().__init__(settings)
        self.choices = Choices(check_actions(self, action_space, DISCRETE))
        self.random = Randomness(settings.seed)
        with self.random.as_global():
            head = EpsilonGreedy(action_space, settings.epsilon_start)
            trunk = make_trunk(obs_space, action_space, settings, network)
            options: Any = {"dueling": settings.dueling, "noisy": settings.noisy, "support": self.support()}
            body = QLayers(trunk, head.size, settings.hidden, settings.activation, **options)
        self.model = QActor(trunk, body, head, has_mask(obs_space, action_space))
        self.act_with(self.model, choose_device(settings.device, self.model))
        self.to(self.device)
        self.optimizer = Adam(self.model.parameters, settings.lr, max_grad_norm=settings.max_grad_norm)
        self.target, self.target_is_due = Target(self.model), Every()
        self.epsilon, self.priority = settings.epsilon_start, torch.empty(0)

    def support(self) -> Tensor | None:
        """The returns that scores are logits of, or `None` if a score is the value itself."""
        return None

    def errors(self, score: Tensor, batch: Batch, next_score: Tensor) -> Tensor:
        """Each transition's loss, from the scores of its action and of the best next one."""
        raise NotImplementedError

    def priorities(self, errors: Tensor) -> Tensor:
        return errors

    def update(self, batch: Batch) -> dict[str, Any]:
        settings = self.settings
        self.follow()
        noise = (
            gaussian(self.random, self.device, 3, self.model.body.noise_size)
            if settings.noisy
            else (None,) * 3
        )
        loss, priority = self.step(batch, noise, self.target_is_due(settings.target_every_updates))
        if settings.prioritized:
            self.priority = priority
        return {"critic_loss": loss, "epsilon": self.epsilon}

    def _step(self, batch: Batch, noise: Any, with_target: bool) -> tuple[Tensor, Any]:
        settings = self.settings
        if settings.normalize_obs:
            self.model.trunk.normalizer.update(_rows(batch.obs) if settings.recurrent else batch.obs)
        loss, errors = self.compiled(self.loss)(batch, noise)
        self.optimizer.minimize(loss)
        if with_target:
            self.target.update(settings.tau)
        priority = self.priorities(errors.detach()).view_as(batch.weight) if settings.prioritized else None
        return loss.detach(), priority

    def _take_settings(self) -> None:
        self.optimizer.max_grad_norm = self.settings.max_grad_norm

    def _follow_schedules(self) -> None:
        settings = self.settings
        fallen = self.progress / settings.epsilon_share if settings.epsilon_share else 1.0
        self.epsilon = scheduled(
            settings.epsilon_schedule, fallen, settings.epsilon_start, settings.epsilon_end
        )
        self.model.head.epsilon.fill_(self.epsilon)
        self.optimizer.lr.fill_(scheduled(settings.lr_schedule, self.progress, settings.lr))

    def loss(self, batch: Batch, noise: Any) -> tuple[Tensor, Tensor]:
        settings, model = self.settings, self.model
        rows, scores, choosing, valuing = (self._sequences if settings.recurrent else self._transitions)(
            batch, noise
        )
        if choosing is valuing and valuing.ndim == 2 and not model.has_mask:
            next_score = valuing.amax(1)
        else:
            # The value comes from the unmasked scores, since a final observation may allow no action at all.
            mask = rows.next_obs["action_mask"] if model.has_mask else None
            next_score = _pick(valuing, masked(model.body.values(choosing), mask).argmax(1, keepdim=True))
        errors = self.errors(_pick(scores, self.choices(rows.action)), rows, next_score)
        return (errors * rows.weight if settings.prioritized or settings.recurrent else errors).mean(), errors

    def _transitions(self, batch: Batch, noise: Any) -> tuple[Batch, Tensor, Tensor, Tensor]:
        """The batch, the scores of `obs`, and those of `next_obs` that choose its action and that value it."""
        model, target = self.model, self.target.module
        choosing = valuing = target.scores(batch.next_obs, noise[1])
        if self.settings.double:
            with torch.no_grad():
                choosing = model.scores(batch.next_obs, noise[2])
        return batch, model.scores(batch.obs, noise[0]), choosing, valuing

    def _sequences(self, batch: Batch, noise: Any) -> tuple[Batch, Tensor, Tensor, Tensor]:
        """The same for `[length, n]` single steps, as rows, from the state that the actor had at their start."""
        if batch.reward.ndim != 2 or "state" not in batch.extras:
            raise ValueError(
                'A recurrent network learns from sequences. Make the buffer with n_step=1, extras_keys=["state"], '
                "and draw with buffer.sample(n, device, sequence=length, pad=True)."
            )
        length, n = batch.reward.shape
        obs = _rows(tree.map(_first_then, batch.obs, batch.next_obs))
        memory = batch.extras["state"][0], torch.zeros(length + 1, n, dtype=torch.bool, device=self.device)
        model, target = self.model, self.target.module
        scores = model.scores(obs, noise[0], *memory)
        reward, discount, last = _n_step(batch, self.settings.n_step)
        ahead = ((last + 1) * n + torch.arange(n, device=self.device)).flatten()
        valuing = target.scores(obs, noise[1], *memory)[ahead]
        choosing = scores.detach()[ahead] if self.settings.double else valuing
        fields = _rows(
            {"action": batch.action, "reward": reward, "discount": discount, "weight": batch.weight}
        )
        next_obs = {"action_mask": obs["action_mask"][ahead]} if model.has_mask else None
        return replace(batch, next_obs=next_obs, **fields), scores[:-n], choosing, valuing


class DQN(QLearning):
    """Mnih et al. (2015), with double Q-learning, dueling, n-step returns and priorities as settings."""

    Settings = DQNSettings

    def errors(self, score: Tensor, batch: Batch, next_score: Tensor) -> Tensor:
        return losses.huber_error(score, losses.td_target(batch.reward, batch.discount, next_score))

    def priorities(self, errors: Tensor) -> Tensor:
        """The absolute errors that have these Huber losses."""
        return torch.where(errors < 0.5, (2 * errors).sqrt(), errors + 0.5)


class Rainbow(QLearning):
    """Hessel et al. (2018): all of those, noisy layers, and a distribution of returns in place of their mean."""

    Settings = RainbowSettings
    settings: RainbowSettings

    def support(self) -> Tensor:
        return torch.linspace(self.settings.min_return, self.settings.max_return, self.settings.atoms)

    def errors(self, score: Tensor, batch: Batch, next_score: Tensor) -> Tensor:
        support = self.model.body.support
        target = losses.categorical_target(batch.reward, batch.discount, next_score.softmax(1), support)
        return losses.cross_entropy(score, target)


def _first_then(obs: Any, next_obs: Any) -> Any:
    parts = [obs[:1], next_obs]
    if isinstance(obs, Tensor):
        return torch.cat(parts)
    return np.concatenate(parts)


def _pick(scores: Tensor, action: Tensor) -> Tensor:
    index = action if scores.ndim == 2 else action[:, :, None].expand(-1, 1, scores.shape[2])
    return scores.gather(1, index).squeeze(1)


def _n_step(batch: Batch, n: int) -> tuple[Tensor, Tensor, Tensor]:
    """The reward and discount of up to `n` steps from each step of a sequence, and the last of those steps."""
    steps = torch.arange(len(batch.reward), device=batch.reward.device)[:, None]
    last = torch.minimum(steps + (n - 1), (batch.index >= 0).sum(0) - 1)
    reward, discount = batch.reward, batch.discount
    for k in range(1, n):
        goes_on = steps + k <= last
        reward = torch.where(goes_on, reward + discount * batch.reward.roll(-k, 0), reward)
        discount = torch.where(goes_on, discount * batch.discount.roll(-k, 0), discount)
    return reward, discount, last
