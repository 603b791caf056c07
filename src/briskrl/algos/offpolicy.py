"""What the off-policy and offline algorithms share.

An update first does Python's part: schedules, counters and drawing noise on the CPU. The rest is one compiled step,
which changes its state in place and never waits for the device.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from briskrl import losses
from briskrl.algos.parts import Algorithm, make_trunk, submodule
from briskrl.algos.settings import SoftSettings, scheduled
from briskrl.nn import Actor, Adam, Ensemble, Randomness, Target, choose_device, mlp
from briskrl.nn.heads import ToBox, has_mask
from briskrl.nn.trunk import Network
from briskrl.replay import Batch
from briskrl.spaces import OneHot

_TAKERS = {
    "Discrete or OneHot": "dqn, rainbow, discrete_sac, ",
    "a Box with finite bounds": "ddpg, td3, sac, redq, cql, iql, ",
}
DISCRETE, CONTINUOUS = _TAKERS
_CPU = torch.device("cpu")


def check_actions(algo: object, space: spaces.Space[Any], kind: str) -> Any:
    """`space`, if it is of the `kind` DISCRETE or CONTINUOUS. If not, the error names algorithms that take it."""
    found = DISCRETE if isinstance(space, spaces.Discrete | OneHot) else ""
    # Bounds such as the dtype's largest value stand for "none", as they do in `ToBox`.
    if isinstance(space, spaces.Box) and (space.high.astype(float) / 2 - space.low / 2 < 5e8).all():
        found = CONTINUOUS
    if found != kind:
        raise ValueError(
            f"{type(algo).__name__} needs an action space that is {kind}, not {space}. "
            f"For these actions, use {_TAKERS.get(found, '')}ppo, a2c or reinforce."
        )
    return space


class Choices:
    """Reads a batch's Discrete or OneHot actions as numbers from 0, `[batch, 1]`."""

    def __init__(self, space: Any) -> None:
        self.start = None if isinstance(space, OneHot) else int(space.start)

    def __call__(self, action: Tensor) -> Tensor:
        if self.start is None:
            return action.argmax(1, keepdim=True)
        return (action - self.start if self.start else action).long().unsqueeze(1)


def gaussian(random: Randomness, device: torch.device, *shape: int) -> Tensor:
    """Drawn on the CPU, so that a checkpoint of the generator loads on any machine."""
    noise = torch.randn(shape, generator=random.generator)
    return noise if device == _CPU else noise.to(device, non_blocking=True)


class Every(nn.Module):
    """`every(n)` is true at every `n`-th call. The count is in the `state_dict`."""

    # nn.Module's would cost more than all else here.
    __setattr__ = object.__setattr__  # type: ignore[assignment]

    def __init__(self) -> None:
        super().__init__()
        self.calls = 0

    def __call__(self, n: int) -> bool:
        self.calls += 1
        return self.calls % n == 0

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.calls)

    def set_extra_state(self, state: Tensor) -> None:
        self.calls = int(state)


class Temperature(nn.Module):
    """`alpha`, the weight of a policy's entropy."""

    alpha: Tensor

    def __init__(self, settings: SoftSettings, device: torch.device) -> None:
        super().__init__()
        self.log_alpha = nn.Parameter(torch.tensor(math.log(settings.alpha), device=device))
        self.register_buffer("alpha", self.log_alpha.detach().exp())
        self.optimizer = Adam(self.parameters, settings.lr) if settings.learn_alpha else None

    def learn(self, entropy: Tensor, target_entropy: float | Tensor) -> None:
        if self.optimizer is not None:
            self.optimizer.minimize(losses.temperature_loss(self.log_alpha, entropy, target_entropy))
            self.alpha.copy_(self.log_alpha.detach().exp())


class Learner(nn.Module):
    """An actor and an ensemble of critics on one trunk, with their optimisers and the critics' target.

    Only the critics train the trunk (Yarats et al. 2021). They take a Box's action beside the features, or
    give a value for each discrete action.
    """

    random = submodule("random")

    def __init__(
        self,
        obs_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        settings: Any,
        network: Network | None,
        head: Any,
    ) -> None:
        super().__init__()
        if settings.recurrent:
            raise ValueError("This algorithm has no recurrent form. Use dqn, rainbow, ppo, a2c or reinforce.")
        self.settings, self.random = settings, Randomness(settings.seed)
        self.box = ToBox(action_space) if isinstance(action_space, spaces.Box) else None
        self.actions = 0 if self.box is None else len(self.box.centre)
        with self.random.as_global():
            trunk = make_trunk(obs_space, action_space, settings, network)
            if trunk.shapes is not None:
                raise ValueError(
                    "This algorithm builds its actor and critics on shared features, so the network must return "
                    "[batch, features], not a dict of outputs."
                )
            body = mlp(trunk.size, settings.hidden, head.size, settings.activation)
            self.actor = Actor(trunk, body, head, has_mask(obs_space, action_space))
            outputs = 1 if self.actions else head.size
            self.critics = Ensemble(
                settings.critics, trunk.size + self.actions, settings.hidden, outputs, settings.activation
            )
        self.device = choose_device(settings.device, self)
        self.to(self.device)
        self.actor_optimizer = self.optimizer(self._actor_weights)
        self.critic_optimizer = self.optimizer(self._critic_weights)
        self._critic_parts = (nn.ModuleDict(),)  # In a tuple it is not a part of this module.
        self.target = Target(self._critic)

    def optimizer(self, weights: Callable[[], Iterable[Tensor]]) -> Adam:
        return Adam(weights, self.settings.lr, max_grad_norm=self.settings.max_grad_norm)

    def _actor_weights(self) -> list[Tensor]:
        return [*self.actor.body.parameters(), *self.actor.head.parameters()]

    def _critic_weights(self) -> list[Tensor]:
        return [*self.actor.trunk.parameters(), *self.critics.parameters()]

    def _critic(self) -> nn.Module:
        (parts,) = self._critic_parts
        parts["trunk"], parts["critics"] = self.actor.trunk, self.critics
        return parts

    def observe(self, batch: Batch) -> None:
        """Adds the batch to the observations' statistics."""
        if self.settings.normalize_obs:
            self.actor.trunk.normalizer.update(batch.obs)

    def noise(self, *shape: int) -> Tensor:
        """Standard normal, `[*shape, actions]`."""
        return gaussian(self.random, self.device, *shape, self.actions)

    def unit(self, action: Tensor) -> Tensor:
        """A batch's actions as the networks have them: `[batch, actions]`, from -1 to 1."""
        assert self.box is not None
        return (action.float().reshape(-1, self.actions) - self.box.centre) / self.box.radius.clamp(min=1e-30)

    def features(self, obs: Any) -> Tensor:
        return self.actor.trunk(obs)[0]

    def q(self, features: Tensor, action: Tensor) -> Tensor:
        """Each critic's value of an action from -1 to 1, `[critics, batch]`."""
        return self.critics(features, action).squeeze(2)

    def target_q(self, obs: Any, *action: Tensor, members: Tensor | None = None) -> Tensor:
        """The lowest of the target critics, or of `members` of them: `[batch, 1]` given an action."""
        target = self.target.module
        return target.critics(target.trunk(obs)[0], *action, members=members).amin(0)

    def soft_actor_loss(
        self, features: Tensor, noise: Tensor, alpha: Tensor, combine: Callable[[Tensor, int], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """The loss of a `SquashedGaussian` actor against `combine` of the critics, and its entropy."""
        action, log_prob = self.actor.head.sample(self.actor.body(features), noise)
        q = combine(self.q(features, action), 0)
        return losses.soft_policy_loss(q, log_prob, alpha).mean(), -log_prob.detach().mean()


class ActorCriticAlgorithm(Algorithm):
    """An algorithm that trains a `Learner` whose actor has this `head`."""

    learner, actor_is_due = submodule("learner"), submodule("actor_is_due")

    def __init__(
        self,
        obs_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        settings: Any,
        network: Network | None,
        head: Any,
    ) -> None:
        super().__init__(settings)
        self.learner = Learner(obs_space, action_space, settings, network, head)
        self.act_with(self.learner.actor, self.learner.device)
        self.priority = torch.empty(0)

    def _optimizers(self) -> list[Adam]:
        return [self.learner.actor_optimizer, self.learner.critic_optimizer]

    def _take_settings(self) -> None:
        self.learner.settings = self.settings
        for optimizer in self._optimizers():
            optimizer.max_grad_norm = self.settings.max_grad_norm

    def _follow_schedules(self) -> None:
        for optimizer in self._optimizers():
            optimizer.lr.fill_(scheduled(self.settings.lr_schedule, self.progress, self.settings.lr))


def critic_loss(q: Tensor, batch: Batch, next_value: Tensor) -> tuple[Tensor, Tensor]:
    """The mean squared TD error of `q`, `[critics, batch]`, and each transition's error as its priority."""
    target = losses.td_target(batch.reward, batch.discount, next_value)
    errors = losses.squared_error(q, target.expand_as(q))
    return (errors * batch.weight).mean(), errors.detach().mean(0).sqrt()
