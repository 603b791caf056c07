"""The return of a policy, with no bias towards short episodes: on request, and at intervals during training."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from briskrl import devices, specs
from briskrl.algos.settings import Settings, builtin_value
from briskrl.collect.collector import Collector
from briskrl.compiler import run_settings
from briskrl.envs.sources import Wrapper, exists, torch_env_class
from briskrl.envs.torch_env import TorchEnv
from briskrl.errors import count, unknown
from briskrl.nn import seeded
from briskrl.runs.metrics import SUCCESS_KEYS, success_rate, successes
from briskrl.spaces import without_keys
from briskrl.training.agent import Agent
from briskrl.training.compatibility import check_can_play
from briskrl.training.team import TeamAgent

_NUM_ENVS = 10
_STEPS = 32
_MAX_EPISODE_STEPS = 30_000  # an Atari game ends by 27,000
_LEAST_APART_STEPS = 10_000


class _EndlessEpisode(ValueError):
    pass


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The result of `evaluate`. Each array has one entry for each episode.

    Attributes:
        returns: The return of each episode. With several agents, it is the mean over the agents. Against an opponent,
            it is the return of the agent that `seats` names.
        lengths: The number of steps in each episode.
        success_rate: The share of episodes whose last step had a true `info["is_success"]` or `info["success"]`. It is
            None if no last step had either key.
        agent_returns: With several agents, the returns of each agent by its name. They are NaN where the agent took no
            part.
        seats: Against an opponent, which of the environment's agents the evaluated policy played in each episode.
    """

    returns: np.ndarray
    lengths: np.ndarray
    success_rate: float | None = None
    agent_returns: dict[Any, np.ndarray] = field(default_factory=dict)
    seats: np.ndarray | None = None

    @property
    def agent_means(self) -> dict[Any, float]:
        """Each agent's mean return, over the episodes in which it took part and was not the opponent's."""
        means = {}
        for name, returns in self.agent_returns.items():
            played = ~np.isnan(returns) & (self.seats is None or [seat == name for seat in self.seats])
            if played.any():
                means[name] = float(returns[played].mean())
        return means

    @property
    def mean(self) -> float:
        """The mean of `returns`."""
        return float(self.returns.mean())

    @property
    def interval(self) -> tuple[float, float]:
        """Student's 95% confidence interval of the mean. One episode gives NaNs."""
        n = len(self.returns)
        half = _student_quantile(n - 1) * self.returns.std(ddof=1) / np.sqrt(n) if n > 1 else np.nan
        return self.mean - float(half), self.mean + float(half)

    def __str__(self) -> str:
        n, (low, high) = len(self.returns), self.interval
        interval = f" (95% confidence {low:,.2f} to {high:,.2f})" * (n > 1)
        success = "" if self.success_rate is None else f"success rate {self.success_rate:.1%}, "
        return (
            f"mean return {self.mean:,.2f}{interval}, standard deviation {self.returns.std():,.2f}, "
            f"mean length {self.lengths.mean():,.1f}, {success}over {n:,} episode{'s' * (n > 1)}"
        ) + "".join(f"\n  {name}: {mean:,.2f}" for name, mean in self.agent_means.items())


def _student_quantile(freedom: int) -> float:
    """The 97.5% point. With t = sqrt(freedom) tan(angle), the density goes as cos(angle) ** (freedom - 1)."""
    edges = np.linspace(0, np.pi / 2, 50_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return np.sqrt(freedom) * np.tan(np.interp(0.95 * mass[-1], mass, edges[1:]))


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
    opponent: Any = None,
) -> Evaluation:
    """Plays whole episodes with an agent, and returns their returns and lengths as an `Evaluation`.

    Each copy of the environment plays a fixed share of the episodes. Taking the first episodes to end would favour the
    short ones.

    Args:
        agent: An `Agent`, or any policy that a `Collector` takes. None plays random actions.
        env: The environment, in any form that a `Collector` takes.
        episodes: The number of episodes to play.
        seed: The seed of the environments and of the policy's random draws.
        deterministic: With False, the agent explores as it did in training.
        workers: The number of worker processes, as in `make_vec`.
        env_kwargs: Keyword arguments for the environment. Pass those that training had.
        wrappers: Functions that wrap each environment. Pass those that training had.
        timeout_s: The longest time, in seconds, that one call to an environment may take.
        max_episode_steps: A longer episode raises an error, since a deterministic policy can circle for ever.
        opponent: In a PettingZoo environment of two agents, who plays the other one: another agent, or "random". The
            two swap sides after each episode.
    """
    episodes, max_episode_steps = (
        count("episodes", episodes, most=10**8),
        count("max_episode_steps", max_episode_steps),
    )
    options = {"workers": workers, "env_kwargs": env_kwargs, "wrappers": wrappers, "timeout_s": timeout_s}
    with _evaluation_collector(
        agent, env, min(episodes, _NUM_ENVS), opponent, seed=seed, **options
    ) as collector:
        collector.deterministic = deterministic
        evaluation = _play(collector, episodes, max_episode_steps)
    assert evaluation
    return evaluation


def can_copy(env: Any) -> bool:
    """Whether `env` is an id or a factory, of which any number can be made."""
    return not exists(env) and not isinstance(env, list | tuple)


def can_wrap(env: Any) -> bool:
    """Whether `env` is anything but a vector environment that already exists, or a class of `TorchEnv`."""
    return not ((exists(env) and hasattr(env, "num_envs")) or torch_env_class(env))


def _evaluation_collector(agent: Any, env: Any, copies: int, opponent: Any, **options: Any) -> Collector:
    """A deterministic collector, of that many `copies` if `env` is an id or a factory."""
    is_agent = isinstance(agent, Agent)
    if is_agent and can_wrap(env):
        options["wrappers"] = agent.wrappers(options.get("wrappers", ()))
    if can_copy(env):
        options["num_envs"] = copies
    with ExitStack() as on_failure:
        options |= {"steps": _STEPS, "copy": False, "info_keys": SUCCESS_KEYS}
        if isinstance(agent, TeamAgent):  # An opponent's groups may be others.
            options["policies"] = agent.policies if opponent is None else "separate"
        elif isinstance(opponent, TeamAgent) and not isinstance(agent, Mapping):
            options["policies"] = opponent.policies
        collector = on_failure.enter_context(Collector(env, None, **options))
        collector.policy = _policy_for(collector, agent)
        if opponent is not None:
            _seat(collector, opponent)
        on_failure.pop_all()
    collector.deterministic = True
    return collector


def _policy_for(collector: Collector, agent: Any) -> Any:
    """The policy of `agent`, which must be able to play there. Anything else is a policy already."""
    if isinstance(agent, Mapping) and collector.groups and agent.keys() != collector.groups.keys():
        raise ValueError(
            f"A dict of policies needs one for each group of agents, {list(collector.groups)}, but its keys are "
            f"{list(agent)}. To play two policies against each other, pass the second as opponent=. To give every "
            'agent its own policy, use a Collector with policies="separate".'
        )
    if not isinstance(agent, Agent):
        return agent
    if not isinstance(agent, TeamAgent):
        if collector.groups:
            raise ValueError(
                "This agent was trained in a single-agent environment, so it cannot play in a PettingZoo "
                "environment. Pass an environment like the one that it was trained in."
            )
        _check_fits(agent, collector.observation_space, collector.action_space)
        return agent.policy
    if not collector.groups:
        raise ValueError(
            "This agent was trained in a PettingZoo environment, so it needs one to play in. Pass an environment "
            "like the one that it was trained in."
        )
    policies, spaces = {}, list[Any]([collector.observation_space, collector.action_space])
    for group, names in collector.groups.items():
        for name in names:
            if str(name) not in agent.policies:
                raise unknown("agent", name, agent.policies)
        own, *others = {agent.policies[str(name)] for name in names}
        if others:
            raise ValueError(
                f"The opponent has separate policies for {list(names)}, but your dict puts those agents in the one "
                f"group {group!r}. Pass your policy itself, and not a dict of groups."
            )
        member = agent[own]
        _check_fits(member, *(space[group] for space in spaces))
        policies[group] = member.policy
    return policies


def _check_fits(agent: Agent, obs_space: Any, action_space: Any) -> None:
    seen = partial(without_keys, keys=agent.critic_keys)
    check_can_play((seen(agent.observation_space), agent.action_space), (seen(obs_space), action_space))


def _seat(collector: Collector, opponent: Any) -> None:
    if not collector._agents or len(collector._agents.layout.names) != 2:
        raise ValueError("opponent is for a PettingZoo environment of two agents. Leave it out.")
    if isinstance(opponent, str) and opponent != "random":
        raise ValueError(f'opponent must be "random" or an agent, as briskrl.load gives, not {opponent!r}.')
    policy = None if isinstance(opponent, str) else _policy_for(collector, opponent)
    collector._agents.set_opponent(policy, lambda rng, envs, games: 1 - (envs + games) % 2)


def _play(
    collector: Collector, episodes: int, max_episode_steps: int, interrupted: Callable[[], Any] = bool
) -> Evaluation | None:
    """None if `interrupted()` comes true first."""
    owed = np.bincount(np.arange(episodes) % collector.num_envs, minlength=collector.num_envs)
    running = np.zeros_like(owed)
    played = []
    while owed.any():
        if interrupted():
            return None
        result: Any = next(collector)
        rollout = result._whole if collector.groups else result.to(None)
        ended = rollout.episodes
        own = [*result.agent_returns.values(), result._opposed] if collector.groups else []
        for i, *episode in zip(
            ended.env_ids, ended.returns, ended.lengths, successes(rollout), *own, strict=True
        ):
            if owed[i]:
                owed[i] -= 1
                played.append(episode)
        running = np.where(rollout.done.any(0) | (owed == 0), 0, running + rollout.steps)
        if running.max() > max_episode_steps:
            how = "have it truncate all its agents" if collector.groups else "gymnasium.wrappers.TimeLimit"
            raise _EndlessEpisode(
                f"An episode of environment {running.argmax()} has not ended after {max_episode_steps:,} "
                f"steps. Give the environment a time limit ({how}), or raise max_episode_steps."
            )
    returns, lengths, outcomes, *own = map(np.array, zip(*played, strict=True))
    if not own:
        return Evaluation(returns, lengths, success_rate(outcomes))
    names, opposed = list(result.agent_returns), own.pop()
    seats = specs.objects(names)[opposed.argmin(1)] if opposed.any() else None
    return Evaluation(returns, lengths, None, dict(zip(names, own, strict=True)), seats)


class Evaluator:
    """Evaluates during training, on environments of its own. `every_steps` is 0 if it is off.

    Each evaluation starts from the same seed, so that they compare. A game is played against random moves.
    """

    def __init__(
        self,
        agent: Agent,
        settings: Settings,
        env: Any,
        eval_env: Any,
        options: dict[str, Any],
        is_game: bool = False,
    ) -> None:
        every_steps = settings.eval_every_steps
        if every_steps == "auto":
            asked = eval_env is not None or settings.target_return is not None
            every_steps = max(settings.steps // 10, 1 if asked else _LEAST_APART_STEPS)
        self.every_steps: int = every_steps if every_steps <= settings.steps else 0
        self.episodes, self._jit = settings.eval_episodes, builtin_value(settings, "jit")
        if exists(eval_env) and eval_env is env:
            raise ValueError(
                "eval_env is the same object as the training environment, so evaluating would interrupt its "
                "episodes. Pass a second instance."
            )
        # No more environments than training has, and as few as end in the same number of turns.
        copies = math.ceil(self.episodes / math.ceil(self.episodes / settings.num_envs))
        if self.every_steps and eval_env is None and exists(env):
            eval_env = self._copy_of(env, copies)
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
        elif not can_wrap(env):
            options = {"env_kwargs": options.get("env_kwargs")}
        else:
            options = options | {"workers": settings.workers}
        self._seed = int(np.random.SeedSequence(settings.seed, spawn_key=(1,)).generate_state(1)[0] >> 2)
        self._collector = _evaluation_collector(
            agent, env, copies, "random" if is_game else None, seed=self._seed, **options
        )

    def evaluate(self, threads: int, interrupted: Callable[[], Any]) -> Evaluation | None:
        assert self._collector
        try:
            with seeded(self._seed), devices.threads(threads), run_settings(self._jit, False):
                self._collector.reset(self._seed)
                return _play(self._collector, self.episodes, _MAX_EPISODE_STEPS, interrupted)
        except _EndlessEpisode:
            self._turn_off(
                f"an episode has not ended after {_MAX_EPISODE_STEPS:,} steps. Pass an eval_env with a time limit"
            )
            return None

    def close(self) -> None:
        if self._collector:
            self._collector.close()

    def _copy_of(self, env: Any, copies: int) -> TorchEnv | None:
        """None if there can be none, and evaluation is then off."""
        reason = "you passed an environment instance, which cannot be copied"
        if isinstance(env, TorchEnv) and env._is_pure():
            try:
                return env._copies(copies)
            except Exception as error:
                reason = f"{type(env).__name__} cannot be copied ({error})"
        self._turn_off(f"{reason}. Pass eval_env=")
        return None

    def _turn_off(self, reason: str) -> None:
        self.every_steps = 0
        warnings.warn(f"Evaluation is off: {reason}, or set eval_every_steps=0.", stacklevel=2)
