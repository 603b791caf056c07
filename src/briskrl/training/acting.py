"""Where a run's policy acts: beside the learner, on another device, or in actors."""

import copy
from typing import Any

from briskrl import devices
from briskrl.algos.settings import Settings
from briskrl.collect.rollout import Rollout, join
from briskrl.nn import ActorPolicy

# Weights go out after each rollout, and that would cost more than a shorter one does.
_LEAST_ASYNC_STEPS = 16


def collector_options(settings: Settings, steps: int) -> dict[str, Any]:
    """What the settings ask of a collector whose rollouts should have `steps` steps."""
    if not settings.actors:
        for name, default in {"sync": True, "backend": "process", "address": None}.items():
            if getattr(settings, name) != default:
                raise ValueError(
                    f"{name}={getattr(settings, name)!r} is for actors. Set actors to at least 1."
                )
        return {"steps": steps, "workers": settings.workers, "overlap": settings.overlap}
    if settings.overlap or settings.learns_from == "dataset":
        what = "overlap, which is for one process" if settings.overlap else "an offline algorithm"
        raise ValueError(f"actors cannot be used with {what}. Leave them out.")
    if not settings.sync and settings.learns_from == "replay":
        steps = max(steps, _LEAST_ASYNC_STEPS)
    return {
        **{name: getattr(settings, name) for name in ("actors", "sync", "backend", "address")},
        "steps": steps,
        "workers": 0 if settings.workers == "auto" else settings.workers,
        "device": settings.act_device,
    }


def use_jit(policy: Any, settings: Settings) -> None:
    """For the policy of a user's algorithm, which also acts outside the loop: in evaluations, agents and actors."""
    if isinstance(policy, ActorPolicy) and settings.jit != "auto":
        policy.step.mode = settings.jit


class Acting:
    """Gives the collector `envs` its policy, and keeps that up to date with the one that learns on `device`."""

    def __init__(self, envs: Any, policy: Any, device: Any, settings: Settings) -> None:
        self.envs, self.settings, self.updates = envs, settings, -1
        self.copied: tuple[Any, Any] | None = None
        use_jit(policy, settings)
        act_device = devices.resolve(settings.act_device or device)
        if not settings.actors and isinstance(policy, ActorPolicy):
            module = policy.module
            if act_device != device:
                module = copy.deepcopy(module).to(act_device)
                self.copied = module, policy.module
            elif device.type == "cuda" and settings.learns_from == "rollouts":
                envs.device = envs.store_device = device  # so that each observation crosses once
            if self.copied or settings.cuda_graphs:
                policy = ActorPolicy(module, settings.cuda_graphs, settings.jit)
        elif not settings.actors and act_device != device:
            raise ValueError(
                "act_device needs actors, or an algorithm whose policy is a briskrl.nn.ActorPolicy."
            )
        envs.policy = policy
        # Within a rollout, only a policy that shares the learner's weights sees them change.
        self.can_pause: bool = not (settings.actors or self.copied) and envs.can_pause

    def collect(self, updates: int) -> Rollout:
        """The next rollout. `updates` is the learner's count, which tells whether there are new weights."""
        settings = self.settings
        if updates != self.updates:
            self.updates = updates
            if settings.actors:
                self.envs.update_policy()
            elif self.copied:
                self.copied[0].load_state_dict(self.copied[1].state_dict())
        if settings.sync or settings.learns_from != "rollouts":
            return next(self.envs)
        # An update gets as much data as it does in step, and so the actors are about one update behind.
        return join([next(self.envs) for _ in range(settings.actors)])
