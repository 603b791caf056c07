"""Evaluation during training, on environments of its own."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from briskrl.compiler import run_settings
from briskrl.envs.sources import exists
from briskrl.training.environments import can_wrap
from briskrl.training.evaluation import EndlessEpisode, Evaluation, open_to_evaluate, play
from briskrl.training.run import Run

_MAX_EPISODE_STEPS = 30_000  # an Atari game ends by 27,000
_LEAST_APART_STEPS = 10_000


class Tester:
    """`every_steps` is 0 if it is off. Each evaluation starts from the same seed, so that they compare."""

    def __init__(self, run: Run, env: Any, eval_env: Any, options: dict[str, Any]) -> None:
        settings = run.settings
        every_steps = settings.eval_every_steps
        if every_steps == "auto":
            asked = eval_env is not None or settings.target_return is not None
            every_steps = max(settings.steps // 10, 1 if asked else _LEAST_APART_STEPS)
        self.every_steps: int = every_steps if every_steps <= settings.steps else 0
        self.episodes, self._jit = settings.eval_episodes, settings.jit
        if exists(eval_env) and eval_env is env:
            raise ValueError("eval_env is the very environment that is trained on. Pass a second one.")
        if self.every_steps and eval_env is None and exists(env):
            self._turn_off("an environment that exists already cannot be copied. Pass eval_env=")
        if settings.target_return is not None and not self.every_steps:
            raise ValueError(
                "target_return needs evaluation, which is off. Set eval_every_steps and eval_env."
            )
        self._collector = None
        if not self.every_steps:
            return
        if eval_env is not None:
            env, options = eval_env, options | {"env_kwargs": None}
        if exists(env):
            options = {"wrappers": options["wrappers"]} if can_wrap(env) else {}
        else:
            options = options | {"workers": settings.workers}
        # No more environments than training has, and as few as end in the same number of turns.
        copies = math.ceil(self.episodes / math.ceil(self.episodes / settings.num_envs))
        self._seed = int(np.random.SeedSequence(settings.seed, spawn_key=(1,)).generate_state(1)[0] >> 2)
        self._collector = open_to_evaluate(run.agent, env, copies, seed=self._seed, **options)

    def test(self, interrupted: Callable[[], Any]) -> Evaluation | None:
        assert self._collector
        self._collector.reset(self._seed)
        try:
            with run_settings(self._jit, False):
                return play(self._collector, self.episodes, _MAX_EPISODE_STEPS, interrupted)
        except EndlessEpisode:
            self._turn_off(
                f"an episode has not ended after {_MAX_EPISODE_STEPS:,} steps. Pass an eval_env with a time limit"
            )
            return None

    def close(self) -> None:
        if self._collector:
            self._collector.close()

    def _turn_off(self, reason: str) -> None:
        self.every_steps = 0
        warnings.warn(f"Evaluation is off: {reason}, or set eval_every_steps=0.", stacklevel=2)
