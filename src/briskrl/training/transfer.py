"""`init`: the settings and the weights that a new run takes from a trained agent."""

import copy
import math
from collections.abc import Collection, Iterator
from dataclasses import fields, replace
from typing import Any, cast

import torch
from torch import Tensor, nn

from briskrl import devices, rules, tree
from briskrl.algos.fields import ADDED_LATER
from briskrl.algos.offpolicy import Temperature
from briskrl.algos.settings import (
    DQNSettings,
    OfflineSettings,
    PQNSettings,
    Settings,
    SoftSettings,
    TD3Settings,
    builtin_value,
    own_fields,
)
from briskrl.nn import ActionHead, Actor, Deterministic, EpsilonGreedy, SquashedGaussian, Target
from briskrl.nn.heads import TanhMeanGaussian
from briskrl.nn.layers import EvalMode
from briskrl.nn.optim import Optimizer
from briskrl.nn.q_network import QLayers
from briskrl.nn.trunk import example_obs
from briskrl.spaces import without_keys
from briskrl.training.agent import Agent
from briskrl.training.compatibility import check_can_start_from, mean_the_same
from briskrl.training.freezing import actor_of, critic_parts, has_own_critic, policy_layers
from briskrl.training.team import TeamAgent

# Under another value of one of these, the actor's weights would give other actions.
_SHAPE_THE_ACTOR = (
    *("hidden", "activation", "layer_norm", "normalize_obs", "recurrent"),
    *("noisy", "atoms", "min_return", "max_return"),
)
_INHERITED = (
    *_SHAPE_THE_ACTOR,
    "recurrent_size",
    "dueling",
    "critic_hidden",
    "normalize_returns",
    "quantiles",
    "dropped_quantiles",
    "precision",
)
_HEADS = (ActionHead, Deterministic, EpsilonGreedy, SquashedGaussian)
_FIRST_LOG_STD = -2.0  # for an actor that had no deviation of the kind, so that it acts much as it did
_FIRST_ALPHA = 0.1
_TO_CLONE = 'To change to another kind of actor, record this agent\'s episodes and imitate them with train("bc", ...).'


class Init:
    """The agent that a run starts from. `path` is where it was loaded from."""

    def __init__(self, agent: Any, path: str | None = None) -> None:
        if not isinstance(agent, Agent):
            raise TypeError(
                f"init must be an agent, a run's folder or a saved agent's file, not this {type(agent).__name__}. "
                "For a model of Stable-Baselines3, pass briskrl.from_sb3(model)."
            )
        if isinstance(agent, TeamAgent):
            raise ValueError(
                "init does not support an agent that was trained in a PettingZoo environment. To train it for "
                "longer, resume its run with more steps."
            )
        if agent._algo is None or agent.policy is not agent._algo.policy:
            raise ValueError(
                "init needs the agent's algorithm, which an agent that was made by hand or unpickled lacks. Pass one "
                "that `train`, `load` or `from_sb3` returned."
            )
        self.agent, self.algo, self.actor = agent, agent._algo, actor_of(agent._algo, "init")
        what = f"{type(self.algo).__name__} after {agent.steps:,} steps"
        self.title = f"{path} ({what})" if path else f"an agent of {what}"
        self.name = path or self.title  # for the run's settings, which then do not keep the agent alive
        self.old = _builtin_values(settings := getattr(self.algo, "settings", None))
        # An on-policy run explores with these. A clone's only measure its error, which may be next to none.
        least = _FIRST_LOG_STD if isinstance(settings, OfflineSettings) else -math.inf
        self._exploring = [x.detach().clamp(min=least) for x in _log_stds(self.actor)]
        self._log_std = torch.cat(self._exploring).mean().item() if self._exploring else None

    def rules(self) -> dict[str, str]:
        """Those under which the new networks give the agent's actions."""
        stored = self.agent._record().rules if self.agent._record else rules.in_force()
        return stored | {"iql_policy": "tanh-mean" if _has_tanh(self.actor) else "gaussian"}

    def settings(self, new: Settings, obs_space: Any, keywords: Collection[str]) -> dict[str, Any]:
        """What goes over the presets in the settings `new`, apart from the caller's `keywords`."""
        ours, cls = _builtin_values(new), cast(Any, type(new))
        values = {name: self.old[name] for name in _INHERITED if name in self.old}
        # These have no memory.
        if isinstance(new, SoftSettings | TD3Settings | OfflineSettings | PQNSettings):
            values.pop("recurrent", None)
        values["critic_keys"] = tuple(
            x for x in self.actor.trunk.ignored if x in getattr(obs_space, "spaces", ())
        )
        values["init"], values["tanh_mean"] = self.name, _has_tanh(self.actor)
        if isinstance(self.actor.head, Deterministic | SquashedGaussian):
            values["log_std"] = _FIRST_LOG_STD
        elif self._log_std is not None:
            values["log_std"] = self._log_std
        values["alpha"] = _FIRST_ALPHA
        if isinstance(temperature := getattr(self.algo, "temperature", None), Temperature):
            values["alpha"] = max(float(temperature.alpha) * self._reward_ratio(ours), 1e-12)
        # REDQ and DDPG are defined by their numbers of critics.
        if "critics" in self.old and type(self.algo.settings).critics == getattr(cls, "critics", None):
            values["critics"] = self.old["critics"]
        # The buffer starts empty, and on a few episodes a critic forgets the rest.
        if "warmup_steps" in ours:
            values["warmup_steps"] = max(ours["warmup_steps"], min(5000, new.steps // 10))
        if isinstance(new, DQNSettings | PQNSettings):
            values["epsilon_start"] = new.epsilon_end
            # A policy's scores become the advantages, beside a fresh value.
            values.setdefault("dueling", True)
        if "lr" not in keywords and "lr" not in own_fields(cls) and new.learns_from != "dataset":
            # Steps of a size that suits learning from scratch undo a good policy before they find a better one.
            values["lr"] = new.lr / 10
            values["critic_lr"] = None if self.actor.trunk.shapes else ours.get("critic_lr") or new.lr
        return {name: x for name, x in values.items() if name in ours and name not in keywords}

    @torch.no_grad()
    def copy_to(
        self, algo: Any, settings: Any, spaces: tuple[Any, Any], keywords: Collection[str]
    ) -> tuple[Any, str]:
        """Gives `algo` all that fits. Returns `settings` with the critic's warm-up decided, and a report."""
        actor, new = actor_of(algo, "init"), _builtin_values(settings)
        try:
            self._check(actor, new, spaces, keywords)
            # A run's config file names the agent's own value, and must give the same run again.
            keep_log_std = "log_std" in keywords and new.get("log_std") != self._log_std
            log_stds = self._exploring if "log_std" in new else _log_stds(self.actor)
            took = self._copy_actor(actor, log_stds, keep_log_std)
            self._compare_outputs(actor, spaces[0])
        except ValueError as error:
            raise ValueError(f"{type(algo).__name__} cannot start from {self.title}. {error}") from None
        took |= self._copy_critic(algo, new, spaces[0])
        if "alpha" in new and "alpha" not in keywords:
            took[f"alpha ({settings.alpha:.3g})"] = "alpha" in self.old
        theirs = dict(_other_parts(self.algo))
        for name, part in _other_parts(algo):
            # A buffer outside any layer may hold one of the new run's settings, so it stays as it is.
            learned = isinstance(part, nn.Module | nn.Parameter)
            took[f"`{name}`"] = fits = learned and name in theirs and _alike(part, theirs[name])
            for key, x in _tensors(part).items() if fits else ():
                x.copy_(_tensors(theirs[name])[key])
        for target in (part for part in algo.modules() if isinstance(part, Target)):
            target.update()

        if new.get("critic_warmup_steps") == "auto" and self._needs_warmup(algo, new, took.get("the critic")):
            least = 1000 if settings.learns_from == "dataset" else 5000
            settings = replace(settings, critic_warmup_steps=min(max(least, settings.steps // 10), 100_000))
            vars(algo)["settings"] = settings  # An assignment would warn that it comes too late.
        took["the optimisers"] = False
        taken, fresh = (", ".join(name for name in took if took[name] is side) for side in (True, False))
        report = f"Taken from {self.title}: {taken}. Starting from scratch: {fresh}."
        report += f" The actor's lr is {settings.lr:.3g}." * ("lr" not in keywords)
        if (warmup := builtin_value(settings, "critic_warmup_steps")) not in (0, "auto"):
            report += (
                f" The actor is frozen for {warmup:,} steps while the critic learns (critic_warmup_steps)."
            )
        return settings, report

    def _needs_warmup(self, algo: Any, new: dict[str, Any], took_critic: bool | None) -> bool:
        """A critic of another algorithm or discount has the right size, but its values are off."""
        if not took_critic:
            return took_critic is not None
        updates = [getattr(type(each), "_gradient_step", None) for each in (algo, self.algo)]
        differs = updates[0] != updates[1] or self.old.get("gamma") != new["gamma"]
        return differs and has_own_critic(algo) and "critic" not in new.get("freeze", ())

    def _copy_critic(self, algo: Any, new: dict[str, Any], obs_space: Any) -> dict[str, bool]:
        """Returns whether it took each part that `algo` has. IQL's "value" is a part beside its critics."""
        old, actor = self.actor, algo.policy.module
        ours, theirs = critic_parts(algo), critic_parts(self.algo)
        both = ours.keys() & theirs.keys()
        if has_own_critic(algo):
            fits = ours.keys() ^ theirs.keys() <= {"value"} and all(_alike(ours[x], theirs[x]) for x in both)
            fits = fits and mean_the_same(self.agent.observation_space, obs_space)  # with `critic_keys`
        elif _gives_values(actor):  # Then it came with the actor, if that gave the same.
            fits = _gives_values(old) and not has_own_critic(self.algo) and ours.keys() == theirs.keys()
        else:
            return {}
        fits = fits and not self.agent._fresh_critic
        for name in both if fits else ():
            part: Any = ours[name]
            part.load_state_dict(theirs[name].state_dict())
            if name in ("learner.critics", "value"):
                for weight in getattr(part, "layers", part)[-1].parameters():
                    weight.mul_(self._reward_ratio(new))
        value = {"the value network": fits and "value" in both} if "value" in ours else {}
        return {"the critic": fits} | value

    def _reward_ratio(self, new: dict[str, Any]) -> float:
        """What turns the agent's values into the new run's. Offline algorithms may scale their rewards."""
        return new.get("reward_scale", 1.0) / (self.old.get("reward_scale") or 1.0)

    def _check(
        self, actor: Actor, new: dict[str, Any], spaces: tuple[Any, Any], keywords: Collection[str]
    ) -> None:
        old, agent = self.actor, self.agent
        check_can_start_from(
            (without_keys(agent.observation_space, old.trunk.ignored), agent.action_space),
            (without_keys(spaces[0], actor.trunk.ignored), spaces[1]),
        )
        for name in (*_SHAPE_THE_ACTOR, *["recurrent_size"] * bool(new["recurrent"])) if self.old else ():
            if (theirs := self.old.get(name) or None) != (ours := new.get(name) or None):
                theirs, ours = (f"{name}={x[name]!r}" if name in x else f"no {name}" for x in (self.old, new))
                remedy = f"Leave {name} out. " * (name in self.old and name in keywords)
                raise ValueError(f"The agent has {theirs}, and the run has {ours}. {remedy}{_TO_CLONE}")
        heads = [type(each.head) for each in (old, actor)]
        if heads[0] is not heads[1] and not set(heads) <= set(_HEADS):
            raise ValueError(
                f"The agent's actor has a {heads[0].__name__} as its head, and the run's has a {heads[1].__name__}. "
                f"{_TO_CLONE}"
            )
        if _has_tanh(old) != _has_tanh(actor):
            theirs, ours = ("pass through tanh" if _has_tanh(x) else "are clipped" for x in (old, actor))
            remedy = "Leave tanh_mean out." if "tanh_mean" in new else "Train the agent with tanh_mean=True."
            raise ValueError(f"The agent's actions {theirs}, and the run's {ours}. {remedy} {_TO_CLONE}")

    def _copy_actor(self, actor: Actor, log_stds: list[Tensor], keep_log_std: bool) -> dict[str, bool]:
        """Returns whether it took each part."""
        old, took = self.actor, {"the actor": True}
        state = policy_layers(old).state_dict()
        if isinstance(old.head, SquashedGaussian) != isinstance(actor.head, SquashedGaussian):
            # The last layer of such an actor gives the means, and then the log deviations.
            *_, weight, bias = state
            n = min(old.head.size, actor.head.size)
            state[weight], state[bias] = state[weight][:n], state[bias][:n]
            if isinstance(actor.head, SquashedGaussian):
                log_std = log_stds[0] if log_stds else torch.full_like(state[bias], _FIRST_LOG_STD)
                state[weight] = torch.cat([state[weight], torch.zeros_like(state[weight])])
                state[bias] = torch.cat([state[bias], log_std])
                took["the standard deviation of actions"] = bool(log_stds)
        _load(actor.trunk, old.trunk.state_dict())
        _load(policy_layers(actor), state)
        if own := list(actor.head.parameters()):
            took["the standard deviation of actions"] = (
                type(old.head) is type(actor.head) and not keep_log_std
            )
            if took["the standard deviation of actions"]:
                for weight, value in zip(own, log_stds or old.head.parameters(), strict=True):
                    weight.copy_(value)
        if list(actor.trunk.encoder.parameters()):
            took["the encoder"] = True
        if list(actor.trunk.normalizer.buffers()):
            took["the statistics of observations"] = True
        return took

    def _compare_outputs(self, actor: Actor, obs_space: Any) -> None:
        """Only a trial shows an activation in a user's `forward`, or a layer that a subclass has replaced."""
        old, obs = self.actor, example_obs(without_keys(obs_space, actor.trunk.ignored))
        theirs, ours = (_outputs(each, obs) for each in (old, actor))
        tolerance = 1e-4 if theirs.device == ours.device else 2e-2  # A GPU may round products to 10 bits.
        n = min(theirs.shape[1], ours.shape[1])
        theirs, ours = theirs[:, :n].cpu(), ours[:, :n].cpu()
        if not ((theirs - ours).abs() <= tolerance * theirs.abs().amax(1, True))[theirs.isfinite()].all():
            raise ValueError(
                f"With the same weights, the agent's network, {_network(old)}, and the run's, {_network(actor)}, "
                "give different outputs. Pass the network that the agent was trained with, as network= or --network."
            )


def _builtin_values(settings: Any) -> dict[str, Any]:
    """The settings that have the meaning that they have in the built-in algorithms."""
    if not isinstance(settings, Settings):
        return {}
    cls: Any = type(settings)
    bases = [base for base in cls.__mro__ if base.__module__ == Settings.__module__]
    names = {field.name for base in bases for field in fields(base)} - (own_fields(cls) & set(ADDED_LATER))
    return {name: getattr(settings, name) for name in names}


def _has_tanh(actor: Actor) -> bool:
    return any(
        isinstance(x, TanhMeanGaussian | Deterministic | SquashedGaussian) for x in actor.head.modules()
    )


def _gives_values(actor: Actor) -> bool:
    """Whether it is a network of Q-values, or a user's whole network whose output "value" is trained."""
    return isinstance(actor.body, QLayers) or "value" in set(actor.trunk.shapes or ()) - actor.trunk.unread


def _log_stds(actor: Actor) -> list[Tensor]:
    """Those that do not depend on the observation, one for each Box."""
    return [x.distribution(x.log_std)[1] for x in getattr(actor.head, "parts", ()) if hasattr(x, "log_std")]


def _network(actor: Actor) -> str:
    return type(actor.trunk.encoder).__name__


def _outputs(actor: Actor, obs: Any) -> Tensor:
    weight, rows = next(actor.parameters()), len(tree.leaves(obs)[0])
    memory = None if actor.trunk.core is None else weight.new_zeros(rows, actor.trunk.core.state_size)
    trunk = copy.copy(actor.trunk)  # It shares the layers.
    trunk._use_float32()  # Otherwise another `precision` would look like another network.
    with EvalMode(actor):
        features, _ = trunk(devices.to_torch(obs, weight.device), memory)
        return policy_layers(actor)(features).flatten(1)


def _load(module: nn.Module, state: dict[str, Any]) -> None:
    theirs, ours = (
        {key: list(getattr(x, "shape", ())) for key, x in y.items()} for y in (state, module.state_dict())
    )
    for key in (key for key in (*ours, *theirs) if theirs.get(key) != ours.get(key)):
        old, new = (f"has the shape {x[key]}" if key in x else "is missing" for x in (theirs, ours))
        raise ValueError(
            f"`{key}` {old} in the agent's network, and {new} in the run's. Pass the network that the agent was "
            f"trained with, as network= or --network, and the same sizes. {_TO_CLONE}"
        )
    module.load_state_dict(state)


def _tensors(part: nn.Module | Tensor) -> dict[str, Tensor]:
    if isinstance(part, Tensor):
        return {"": part}
    return {key: x for key, x in part.state_dict().items() if isinstance(x, Tensor)}


def _alike(*parts: Any) -> bool:
    """Whether two parts have the same layers, activations included, and the same shapes."""
    first, second = (
        (isinstance(part, nn.Module) and repr(part), [(key, x.shape) for key, x in _tensors(part).items()])
        for part in parts
    )
    return first == second


def _stored(module: nn.Module) -> dict[str, Tensor]:
    """The parameters, and the buffers that a checkpoint holds."""
    names = module.state_dict().keys()
    return {name: x for name, x in (*module.named_parameters(), *module.named_buffers()) if name in names}


def _other_parts(algo: Any) -> Iterator[tuple[str, Any]]:
    """What has weights or statistics and is neither actor nor critic, such as the layers that a subclass adds."""
    actor = algo.policy.module
    known = {actor.trunk, policy_layers(actor), actor.head, *critic_parts(algo).values()}

    def parts(module: nn.Module, prefix: str) -> Iterator[tuple[str, Any]]:
        yield from ((prefix + name, x) for name, x in _stored(module).items() if "." not in name)
        for name, part in module.named_children():
            if part in known or isinstance(part, Optimizer | Target | Temperature):
                continue
            if known.intersection(part.modules()):
                yield from parts(part, f"{prefix}{name}.")
            elif _stored(part):
                yield prefix + name, part

    return parts(algo, "")
