"""The earlier versions of a policy that it plays against in a two-player game."""

import copy
from typing import Any

import numpy as np

from briskrl import machine
from briskrl.algos.settings import builtin_value
from briskrl.nn import ActorPolicy


class Opponents:
    """In half of the games, one seat goes to an earlier version, whose moves are not learned from.

    Versions are kept at even intervals over the run. One of them plays in all environments for a round, so that a step
    costs one more pass of a network, however many there are.
    """

    def __init__(self, envs: Any, policies: Any, settings: Any) -> None:
        self._most: int = builtin_value(settings, "opponents")
        self._every_steps = settings.steps / self._most
        if not all(isinstance(policy, ActorPolicy) for policy in policies.values()):
            raise ValueError(
                "Self-play keeps earlier copies of the policy as opponents, and can copy only a "
                "briskrl.nn.ActorPolicy. Use one, or set opponents=0 so that the policy plays only against itself."
            )
        self._learning = {group: policy.module for group, policy in policies.items()}
        self._playing = copy.deepcopy(self._learning)
        nbytes = sum(x.nbytes for module in self._learning.values() for x in module.parameters())
        machine.check_memory(f"A pool of opponents={self._most:,}", self._most * nbytes, "Keep fewer.")
        self._versions: list[dict[str, Any]] = []
        self._kept_at = 0
        self._rng = np.random.default_rng(np.random.SeedSequence(settings.seed, spawn_key=(4,)))
        jit = builtin_value(settings, "jit")
        acting = {
            group: ActorPolicy(module, settings.cuda_graphs, jit) for group, module in self._playing.items()
        }
        envs._agents.set_opponent(acting, _half_of_the_games)

    def choose(self, steps: int) -> None:
        """Chooses the next round's opponent, after keeping the present version if that is due."""
        if not self._versions or steps >= self._kept_at + self._every_steps:
            if len(self._versions) == self._most:  # only after a resume with a higher total
                del self._versions[self._rng.integers(self._most)]
            self._versions.append(
                copy.deepcopy({group: x.state_dict() for group, x in self._learning.items()})
            )
            self._kept_at = steps
        for group, weights in self._versions[self._rng.integers(len(self._versions))].items():
            self._playing[group].load_state_dict(weights)

    def state_dict(self) -> dict[str, Any]:
        return {"versions": self._versions, "kept_at": self._kept_at, "rng": self._rng.bit_generator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._versions, self._kept_at = list(state["versions"]), state["kept_at"]
        self._rng.bit_generator.state = state["rng"]


def _half_of_the_games(rng: np.random.Generator, envs: np.ndarray, games: np.ndarray) -> np.ndarray:
    return rng.choice([-1, -1, 0, 1], len(envs))
