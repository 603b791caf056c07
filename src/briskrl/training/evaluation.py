"""The return of a policy, with no bias towards short episodes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from briskrl import specs, tree
from briskrl.collect.collector import Collector
from briskrl.envs.sources import Wrapper
from briskrl.errors import count
from briskrl.training.agent import Agent
from briskrl.training.environments import can_copy, can_wrap

_NUM_ENVS = 10
_STEPS = 32


@dataclass(frozen=True, eq=False)
class Evaluation:
    """Each array is `[episodes]`."""

    returns: np.ndarray
    lengths: np.ndarray

    @property
    def mean(self) -> float:
        return float(self.returns.mean())

    def __str__(self) -> str:
        return (
            f"mean return {self.mean:,.2f}, standard deviation {self.returns.std():,.2f}, "
            f"mean length {self.lengths.mean():,.1f}, over {len(self.returns):,} episodes"
        )


def evaluate(
    agent: Any,
    env: Any,
    episodes: int = 100,
    seed: int = 0,
    *,
    deterministic: bool = True,
    workers: int | str = "auto",
    env_kwargs: dict[str, Any] | None = None,
    wrappers: Sequence[Wrapper] = (),
    timeout_s: float | None = None,
    max_episode_steps: int = 100_000,
) -> Evaluation:
    """Plays `episodes` whole episodes with an `Agent`, or with any policy that a collector takes.

    Each environment owes a fixed share of them: taking the first to end would favour the short ones. An
    episode longer than `max_episode_steps` is an error, since a deterministic policy can circle for ever.
    """
    episodes = count("episodes", episodes)
    if isinstance(agent, Agent) and can_wrap(env):
        wrappers = agent.wrappers(wrappers)
    copies: dict[str, Any] = {"num_envs": min(episodes, _NUM_ENVS)} if can_copy(env) else {}
    with Collector(
        env,
        agent.policy if isinstance(agent, Agent) else agent,
        steps=_STEPS,
        workers=workers,
        seed=seed,
        copy=False,
        info_keys=(),
        env_kwargs=env_kwargs,
        wrappers=wrappers,
        timeout_s=timeout_s,
        **copies,
    ) as collector:
        if isinstance(agent, Agent):
            _check_spaces(agent, collector)
        collector.deterministic = deterministic
        return _play(collector, episodes, count("max_episode_steps", max_episode_steps))


def _play(collector: Collector, episodes: int, max_episode_steps: int) -> Evaluation:
    owed = np.bincount(np.arange(episodes) % collector.num_envs, minlength=collector.num_envs)
    running = np.zeros_like(owed)
    returns, lengths = [], []
    while owed.any():
        rollout = next(collector).to(None)
        ended = rollout.episodes
        for i, episode_return, length in zip(ended.env_ids, ended.returns, ended.lengths, strict=True):
            if owed[i]:
                owed[i] -= 1
                returns.append(episode_return)
                lengths.append(length)
        running = np.where(rollout.done.any(0) | (owed == 0), 0, running + rollout.steps)
        if running.max() > max_episode_steps:
            raise ValueError(
                f"An episode of environment {running.argmax()} has not ended after {max_episode_steps:,} "
                "steps. Give it a time limit (gymnasium.wrappers.TimeLimit), or raise max_episode_steps."
            )
    return Evaluation(np.array(returns), np.array(lengths))


def _check_spaces(agent: Agent, collector: Collector) -> None:
    for name in ("observation_space", "action_space"):
        trained, given = getattr(agent, name), getattr(collector, name)
        if _layout(trained) != _layout(given):
            raise ValueError(
                f"The agent was trained with the {name} {trained}, but this environment has {given}. "
                "Pass the env_kwargs and wrappers that training had."
            )


def _layout(space: Any) -> dict[tree.Path, Any]:
    """What a network depends on. Bounds may differ, as they do between levels of one task."""
    leaves = tree.flatten(specs.of(space))
    return {path: (leaf.shape, str(getattr(leaf.space, "n", ""))) for path, leaf in leaves.items()}
