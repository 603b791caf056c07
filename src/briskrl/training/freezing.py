"""The parts of an algorithm that stand still: for the whole run by `freeze`, or while a critic warms up."""

import warnings
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from briskrl.algos.offpolicy import Temperature
from briskrl.algos.settings import builtin_value
from briskrl.errors import unknown
from briskrl.nn import Actor, ObsNormalizer
from briskrl.nn.q_network import QLayers

# Where the built-in algorithms keep the parts that only their values depend on.
_CRITICS = (
    *("learner.model.critic", "learner.model.critic_trunk", "learner.returns.sums"),
    *("learner.critics", "learner.critic_trunk", "value", "model.body.streams.1"),
)
_WHY_WARM_UP = (
    " With init, the critic learns first by default if it is new, or comes from another algorithm or gamma, because "
    "its wrong values would damage the trained actor."
)


def actor_of(algo: Any, setting: str) -> Actor:
    actor = getattr(algo.policy, "module", None)
    if not (isinstance(algo, nn.Module) and isinstance(actor, Actor)):
        raise ValueError(
            f"{setting} needs an algorithm that is a torch module and whose policy is a briskrl.nn.ActorPolicy, and "
            f"{type(algo).__name__} is not one. Leave the setting out."
        )
    return actor


def policy_layers(actor: Actor) -> nn.Module:
    """The layers after the trunk that choose the action. In a dueling DQN, they give the advantages."""
    return actor.body.streams[0] if isinstance(actor.body, QLayers) and actor.body.atoms == 1 else actor.body


def critic_parts(algo: Any) -> dict[str, nn.Module]:
    """By name. There are none in a network that gives the policy and the value with the same layers."""
    actor, modules = algo.policy.module, dict(algo.named_modules())
    if actor.trunk.shapes is not None:
        return {name: modules[name] for name in _CRITICS if name in modules and "returns" in name}
    choosing = set(policy_layers(actor).modules())
    return {name: modules[name] for name in _CRITICS if name in modules and modules[name] not in choosing}


def has_own_critic(algo: Any) -> bool:
    return bool(_weights(critic_parts(algo).values()))


class Freezer:
    """Applies `freeze`, and `critic_warmup_steps` from the step at which learning starts."""

    def __init__(self, algo: Any, settings: Any) -> None:
        names, warmup = (builtin_value(settings, name) for name in ("freeze", "critic_warmup_steps"))
        self._held: list[Any] = []
        self._until = 0
        if not names and warmup in (0, "auto"):
            return
        actor = actor_of(algo, "freeze" if names else "critic_warmup_steps")
        # Only `init` gives a normaliser statistics that are worth keeping.
        self._keeps_statistics = builtin_value(settings, "init") is not None
        # The temperature would drift without end while the actor cannot answer it.
        temperatures = [part for part in algo.modules() if isinstance(part, Temperature)]
        parts = {
            "encoder": [actor.trunk.normalizer, actor.trunk.encoder],
            "actor": [actor.trunk, policy_layers(actor), actor.head, *temperatures],
            "critic": list(critic_parts(algo).values()),
        }
        chosen = [part for name in names for part in self._named(name, parts, actor, algo)]
        self._stop(chosen)
        if not _trained([algo]):
            raise ValueError(
                f"With freeze={names}, {type(algo).__name__} has nothing left to train. Freeze less."
            )
        if warmup in (0, "auto"):
            return
        self._held = self._stop(parts["actor"])
        if not _trained([algo]):
            raise ValueError(
                f"critic_warmup_steps={warmup:,} needs a critic that can learn while the actor is frozen, and this "
                f"{type(algo).__name__} has none. Its critic is frozen too, or shares all its layers with the actor, "
                "as it does in DQN without dueling, in Rainbow, and in a network that returns a dict. Set "
                "critic_warmup_steps=0."
            )
        self._until = warmup + (settings.warmup_steps if settings.learns_from == "replay" else 0)
        if settings.steps <= self._until:
            warnings.warn(
                f"The actor will not learn. It is frozen until step {self._until:,}, so that the critic learns first "
                f"(critic_warmup_steps={warmup:,}), and this run has only {settings.steps:,} steps. Raise steps, or "
                "lower critic_warmup_steps." + _WHY_WARM_UP * (builtin_value(settings, "init") is not None),
                stacklevel=2,
            )

    def follow(self, steps: int) -> None:
        """Lets the actor learn, if the run's `steps` are past the critic's warm-up."""
        if self._held and steps >= self._until:
            for part, flag in self._held:
                setattr(part, flag, True)
            self._held = []

    def _named(self, name: str, parts: dict[str, Any], actor: Actor, algo: Any) -> list[Any]:
        network = actor.trunk.encoder
        has_statistics = self._keeps_statistics and list(actor.trunk.normalizer.buffers())
        if name in parts:
            if _weights(parts[name]) or (name == "encoder" and has_statistics):
                return parts[name]
            raise ValueError(
                f'freeze has "{name}", but this {type(algo).__name__} has no {name} with weights of its own. Leave '
                "it out, or give prefixes of the names of your network's parameters."
            )
        found: dict[str, Any] = dict(network.named_modules(remove_duplicate=False))
        found |= network.named_parameters(remove_duplicate=False)
        found = {key: part for key, part in found.items() if key and _weights([part])}
        if name.rstrip(".") in found:  # so that "layers.1" does not freeze "layers.10"
            return [found[name.rstrip(".")]]
        if chosen := [part for key, part in found.items() if name and key.startswith(name)]:
            return chosen
        if name != "statistics":  # It comes last, since a user's network may have a part of that name.
            raise unknown("part to freeze:", name, [*parts, "statistics", *found])
        if not has_statistics:
            raise ValueError(
                'freeze has "statistics", but there are no observation statistics to keep. They come from an init '
                "that was trained with normalize_obs=True. Leave the name out."
            )
        return [actor.trunk.normalizer]

    def _stop(self, parts: Iterable[Any]) -> list[tuple[Any, str]]:
        """Turns off all that makes `parts` change, and returns each flag that was on, with its owner."""
        flags: list[tuple[Any, str]] = []
        for part in parts:
            flags += [(weight, "requires_grad") for weight in _trained([part])]
            for module in () if isinstance(part, Tensor) else part.modules():
                if isinstance(module, ObsNormalizer):
                    flags += [(module, "learning")] * (module.learning and self._keeps_statistics)
                elif module.training:  # BatchNorm's statistics would move.
                    flags.append((module, "training"))
        for owner, flag in flags:
            setattr(owner, flag, False)
        return flags


def _weights(parts: Iterable[Any]) -> list[Tensor]:
    return [x for part in parts for x in ([part] if isinstance(part, Tensor) else part.parameters())]


def _trained(parts: Iterable[Any]) -> list[Tensor]:
    return [weight for weight in _weights(parts) if weight.requires_grad]
