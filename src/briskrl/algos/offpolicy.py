"""The parts that the off-policy and offline algorithms are built from."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from briskrl.algos.algorithm import Algorithm, Metrics, make_critic_trunk, make_trunk
from briskrl.algos.settings import OfflineSettings, SoftSettings, builtin_value
from briskrl.nn import Actor, Adam, Ensemble, Randomness, Target, choose_device, has_mask, mlp
from briskrl.nn.boxes import ToBox, is_bounded
from briskrl.nn.heads import check_action_space
from briskrl.nn.layers import EvalMode, OnFirstColumns
from briskrl.nn.optim import Optimizer
from briskrl.nn.trunk import Network, with_critic_features
from briskrl.replay import Batch
from briskrl.spaces import OneHot

_TAKERS = {
    "Discrete or OneHot": "dqn, rainbow, pqn, discrete_sac, ",
    "a Box with finite bounds": "ddpg, td3, sac, redq, tqc, ",
}
DISCRETE, CONTINUOUS = _TAKERS


def check_actions(algo: Algorithm, space: spaces.Space[Any], kind: str) -> Any:
    """`space`, if it is of the `kind` DISCRETE or CONTINUOUS. If not, the error names algorithms that take it."""
    check_action_space(space)
    found = DISCRETE if isinstance(space, spaces.Discrete | OneHot) else ""
    if isinstance(space, spaces.Box) and is_bounded(space).all():
        found = CONTINUOUS
    if found != kind:
        distant = kind == CONTINUOUS and isinstance(space, spaces.Box) and space.is_bounded()
        offline = issubclass(getattr(algo, "Settings", object), OfflineSettings)
        takers = "bc" if offline else f"{_TAKERS.get(found, '')}ppo, a2c or reinforce"
        raise ValueError(
            f"{type(algo).__name__} needs an action space that is {kind}, not {space}. "
            + "Bounds that are 1e9 or more apart count as infinite: narrow or rescale them. " * distant
            + f"For these actions, use {takers}."
        )
    return space


class ActionIndex:
    """Reads a batch's Discrete or OneHot actions as numbers from 0."""

    def __init__(self, space: Any) -> None:
        self.start = None if isinstance(space, OneHot) else int(np.array(space.start).astype(np.int64))

    def __call__(self, action: Tensor) -> Tensor:
        return action.argmax(1) if self.start is None else action.long() - self.start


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
    """`alpha`, the weight of a policy's entropy. If it is learned, it has an Adam of its own at a constant `lr`."""

    alpha: Tensor

    def __init__(self, settings: SoftSettings) -> None:
        super().__init__()
        self.log_alpha = nn.Parameter(torch.tensor(math.log(settings.alpha)), settings.learn_alpha)
        self.register_buffer("alpha", self.log_alpha.detach().exp())
        self.optimizer = Adam(self.parameters, settings.lr) if settings.learn_alpha else None

    def minimize(self, loss: Tensor) -> None:
        """One step of `log_alpha` down `loss`, if it is learned."""
        if self.optimizer is not None:
            self.optimizer.minimize(loss)
            self.alpha.copy_(self.log_alpha.detach().exp())


class ActorCriticLearner(nn.Module):
    """An actor and an ensemble of critics on one trunk, with the critics' target.

    The critics take a Box's action beside the features and give `outputs` numbers, or give a value for each discrete
    action. With `critic_keys`, the features end with those of `critic_trunk`, which the actor's layers do not read.
    """

    actor_optimizer: Optimizer
    critic_optimizer: Optimizer

    def __init__(
        self,
        obs_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        settings: Any,
        network: Network | None,
        head: Any,
        outputs: int = 1,
    ) -> None:
        super().__init__()
        if settings.recurrent:
            raise ValueError(
                "This algorithm does not support recurrent networks. Leave recurrent out, or use dqn, rainbow, ppo, "
                "a2c or reinforce."
            )
        self.random = Randomness(settings.seed)
        self.box = ToBox(action_space) if isinstance(action_space, spaces.Box) else None
        self.action_size = 0 if self.box is None else len(self.box.centre)
        with self.random.as_global():
            trunk = make_trunk(obs_space, action_space, settings, network)
            if trunk.shapes is not None:
                raise ValueError(
                    "This algorithm builds its actor and critics on shared features, so the network must return "
                    "[batch, features], not a dict of outputs."
                )
            norm, hidden = (builtin_value(settings, name) for name in ("layer_norm", "critic_hidden"))
            body = mlp(trunk.size, settings.hidden, head.size, settings.activation, layer_norm=norm)
            body = OnFirstColumns(*body) if trunk.ignored else body
            self.actor = Actor(trunk, body, head, has_mask(obs_space, action_space))
            self.critic_trunk = make_critic_trunk(trunk, obs_space, action_space, settings)
            self.feature_size = trunk.size + (self.critic_trunk.size if self.critic_trunk else 0)
            self.critic_hidden = settings.hidden if hidden is None else hidden
            inputs, outputs = self.feature_size + self.action_size, outputs if self.action_size else head.size
            self.critics = Ensemble(
                settings.critics, inputs, self.critic_hidden, outputs, settings.activation, layer_norm=norm
            )
        self.device = choose_device(settings.device, self)
        self._critic_parts = (nn.ModuleDict(),)  # In a tuple it is not a part of this module.
        self.target = Target(self._critic)

    def actor_parameters(self) -> list[Tensor]:
        return [*self.actor.body.parameters(), *self.actor.head.parameters()]

    def critic_parameters(self) -> list[Tensor]:
        """With the trunk, which only the critics train (Yarats et al. 2021)."""
        own = self.critic_trunk.parameters() if self.critic_trunk else ()
        return [*self.actor.trunk.parameters(), *self.critics.parameters(), *own]

    def _critic(self) -> nn.Module:
        (parts,) = self._critic_parts
        parts["trunk"], parts["critics"] = self.actor.trunk, self.critics
        parts["critic_trunk"] = self.critic_trunk  # type: ignore[assignment]
        return parts

    def update_obs_statistics(self, batch: Batch) -> None:
        """Adds the batch to the statistics of `normalize_obs`, if that is on."""
        for trunk in filter(None, (self.actor.trunk, self.critic_trunk)):
            trunk.normalizer.update(batch.obs)

    def noise(self, *shape: int) -> Tensor:
        """Standard normal, `[*shape, actions]`."""
        return self.random.normal((*shape, self.action_size), self.device)

    def unit_action(self, action: Tensor) -> Tensor:
        """A batch's actions as the networks have them: `[batch, actions]`, from -1 to 1."""
        assert self.box is not None
        return self.box.inverse(action)

    def features(self, obs: Any) -> Tensor:
        return with_critic_features(self.actor.trunk(obs)[0], self.critic_trunk, obs)

    def target_features(self, obs: Any) -> Tensor:
        target = self.target.module
        return with_critic_features(target.trunk(obs)[0], target.critic_trunk, obs)

    @torch.no_grad()
    def fixed_features(self, obs: Any) -> Tensor:
        """`features` as the policy has them when it acts: with no gradient, and with the encoder in eval mode."""
        with EvalMode(self.actor.trunk):
            return self.features(obs)

    def sample_action(self, features: Tensor, *draws: int) -> tuple[Tensor, Tensor]:
        """A reparameterised action of a `SquashedGaussian` actor, and its log-probability, `[*draws, batch, ...]`."""
        return self.actor.head.sample(self.actor.body(features), self.noise(*draws, len(features)))

    @torch.no_grad()
    def entropy(self, obs: Any) -> Tensor:
        """A `SquashedGaussian` actor's, for a subclass whose `actor_loss` does not report it."""
        return -self.sample_action(self.fixed_features(obs))[1].mean()

    def q(self, features: Tensor, *action: Tensor) -> Tensor:
        """Each critic's value of an action, `[critics, batch]`, or of all discrete ones, `[critics, batch, n]`."""
        q = self.critics(features, *action)
        return q.squeeze(2) if action else q

    def target_q(self, obs: Any, *action: Tensor, members: Tensor | None = None) -> Tensor:
        """`q` of the target critics, or of these `members` of them."""
        q = self.target.module.critics(self.target_features(obs), *action, members=members)
        return q.squeeze(2) if action else q


class ActorCriticAlgorithm(Algorithm):
    """Builds an `ActorCriticLearner` whose actor has this `head`, and its two optimisers."""

    def __init__(
        self,
        obs_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        settings: Any,
        network: Network | None,
        head: Any,
    ) -> None:
        super().__init__(settings)
        outputs = self._critic_outputs(settings)
        self.learner = learner = ActorCriticLearner(obs_space, action_space, settings, network, head, outputs)
        self._set_up(learner.actor, learner.device, learner.random)
        learner.actor_optimizer = self._optimizer_with_added(learner.actor_parameters)
        learner.critic_optimizer = self._optimizer_with_added(
            learner.critic_parameters, lr=builtin_value(settings, "critic_lr")
        )
        self._optimizer_names = "learner.actor_optimizer", "learner.critic_optimizer"

    def _critic_outputs(self, settings: Any) -> int:
        """How many numbers a critic gives for an action of a Box."""
        return 1


def priority_metric(settings: Any, squared_errors: Tensor) -> Metrics:
    """With `prioritized`, each transition's root mean square error over the critics, as "priority"."""
    return {"priority": squared_errors.detach().mean(0).sqrt()} if settings.prioritized else {}
