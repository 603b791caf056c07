"""Several agents as one algorithm and one `Agent`: each group has an ordinary one of its own."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces
from torch import nn

from briskrl import errors
from briskrl.algos.settings import Settings, builtin_names, builtin_value
from briskrl.envs.multi_agent import MasksObserved, is_pettingzoo
from briskrl.envs.sources import Wrapper, wrapper_list
from briskrl.nn.trunk import Network
from briskrl.spaces import STATE_KEY, observes_mask
from briskrl.training.agent import Agent
from briskrl.tree import Tree


def groups_in(settings: Any) -> dict[str, str] | None:
    """`{agent: group}` in the settings of a run that has several agents."""
    return policies if isinstance(policies := builtin_value(settings, "policies"), dict) else None


def collector_options(settings: Any, is_builtin: bool) -> dict[str, Any]:
    """What the settings ask of a collector, should its environment have several agents."""
    policies, central = (builtin_value(settings, name) for name in ("policies", "central_critic"))
    if not builtin_names(type(settings), ["critic_keys"]) or not hasattr(settings, "critic_keys"):
        if central is True:
            raise ValueError(
                "central_critic needs an algorithm with a separate critic, such as ppo or sac. Leave it out."
            )
        central = False
    if central == "auto" and not is_builtin:  # Nothing says that it keeps the critic_keys from its policy.
        central = False
    if settings.actors and (policies != "shared" or central is True):
        raise ValueError(
            "actors cannot be used with policies or central_critic, since actor processes do not support PettingZoo "
            "environments. Leave actors out."
        )
    return {} if settings.actors else {"policies": policies, "central_critic": central}


def is_game(envs: Any, settings: Any) -> bool:
    """Whether the two agents of this collector are trained, and evaluated, as opponents."""
    two_players = envs.groups is not None and envs._agents.layout.two_player_game
    return two_players and builtin_value(settings, "opponents") is not None


def decided_settings(envs: Any, settings: Any) -> dict[str, Any]:
    """What the settings for several agents came to in this collector. A run stores that, to load without one."""
    if builtin_value(settings, "opponents") not in (None, Settings.opponents) and not is_game(envs, settings):
        raise ValueError("opponents is for a turn-based PettingZoo game of two players. Leave it out.")
    if envs.groups is None:
        return {}
    if settings.learns_from == "dataset":
        raise ValueError(
            "An offline algorithm does not support PettingZoo environments. Give it a Gymnasium environment."
        )
    names = ["policies", "central_critic", "opponents"]
    for name in set(names) - set(builtin_names(type(settings), names)):
        raise ValueError(
            f"Your class of settings has a field {name}, which hides a setting that briskrl needs for a PettingZoo "
            "environment. Rename your field."
        )
    policies = {str(name): group for group, agents in envs.groups.items() for name in agents}
    return {
        "policies": policies,
        "central_critic": envs._agents.layout.state_space is not None,
        "opponents": settings.opponents if is_game(envs, settings) else None,
    }


def make_algorithm(
    cls: Any, obs_space: Any, action_space: Any, settings: Any, network: Network | None
) -> Any:
    if groups_in(settings):
        return Team(cls, obs_space, action_space, settings, network)
    return cls(obs_space, action_space, settings, network=network)


def make_agent(algo: Any, obs_space: Any, action_space: Any, *, atari: bool, seed: int) -> Agent:
    if isinstance(algo, Team):
        return TeamAgent(algo.policy, obs_space, action_space, groups_in(algo.settings) or {}, seed)
    return Agent(algo.policy, obs_space, action_space, atari=atari, seed=seed)


def members(algo: Any) -> dict[Any, Any]:
    """The algorithm of each group. A single agent's is under None."""
    return algo.members if isinstance(algo, Team) else {None: algo}


class Team(nn.Module):
    """An algorithm of the class `cls` for each group, `team[group]`. The spaces are Dicts by group."""

    def __init__(
        self, cls: Any, obs_space: Any, action_space: Any, settings: Any, network: Network | None
    ) -> None:
        super().__init__()
        self._settings, self.members = settings, dict[str, Any]()
        for number, group in enumerate(obs_space):
            try:
                own = group_settings(settings, number)
                self.members[group] = member = cls(
                    obs_space[group], action_space[group], own, network=network
                )
            except ValueError as error:
                central = f" Its critic_keys include {STATE_KEY!r}, unless you pass central_critic=False."
                error.add_note(
                    f"This error concerns the policy of the group {group!r}.{central * ('critic_keys' in str(error))}"
                )
                raise
            if isinstance(member, nn.Module):  # By number, since a name may hold a dot.
                self.add_module(str(number), member)
        self.policy = {group: member.policy for group, member in self.members.items()}

    def __getitem__(self, group: str) -> Any:
        return self.members[group]

    @property
    def device(self) -> Any:
        """Under "auto" each group chooses its own. This is the accelerator, if any group uses one."""
        return max((str(getattr(x, "device", "cpu")) for x in self.members.values()), key="cpu".__ne__)

    @property
    def progress(self) -> float:
        return next(iter(self.members.values())).progress

    @progress.setter
    def progress(self, progress: float) -> None:
        for member in self.members.values():
            member.progress = progress

    @property
    def settings(self) -> Any:
        return self._settings

    @settings.setter
    def settings(self, settings: Any) -> None:
        self._settings = settings
        for number, member in enumerate(self.members.values()):
            member.settings = group_settings(settings, number)

    def state_dict(self) -> dict[str, Any]:  # type: ignore[override]
        states = (member.state_dict() for member in self.members.values())
        return {f"{number}.{key}": x for number, state in enumerate(states) for key, x in state.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # type: ignore[override]
        for number, member in enumerate(self.members.values()):
            prefix = f"{number}."
            member.load_state_dict(
                {key.removeprefix(prefix): x for key, x in state.items() if key.startswith(prefix)}
            )


def group_settings(settings: Any, number: int) -> Any:
    """Each group has a seed of its own, or separate policies would start with equal weights and draw equal noise."""
    own = {"seed": int(np.random.SeedSequence([settings.seed, number]).generate_state(1)[0])}
    if builtin_value(settings, "central_critic") is True:
        return replace(settings, **own, critic_keys=(*settings.critic_keys, STATE_KEY))
    return replace(settings, **own)


def update_each(updates: Mapping[str, Callable[[Any], Any]], data: Mapping[str, Any]) -> dict[str, Any]:
    """Gives each group its data. With several groups, a metric is named `metric/group`."""
    return {
        f"{name}/{group}" if len(updates) > 1 else name: value
        for group, own in data.items()
        for name, value in (updates[group](own) or {}).items()
    }


class TeamAgent(Agent):
    """The agent that `train` returns for a PettingZoo environment.

    Its observations, actions and states are dicts, whose keys are the names of the environment's agents. Agents that
    share a policy form a group, and `agent[group]` is an ordinary `Agent` for one member of that group. `policy`,
    `observation_space` and `action_space` are dicts whose keys are the groups.

    Attributes:
        policies: The group of each agent, as `{agent: group}`.
    """

    def __init__(
        self,
        policy: Any,
        observation_space: spaces.Dict,
        action_space: spaces.Dict,
        policies: dict[str, str],
        seed: int,
    ) -> None:
        super().__init__(policy, observation_space, action_space, seed=seed)
        self.policies = policies
        self._members = {
            group: Agent(own, observation_space[group], action_space[group]) for group, own in policy.items()
        }
        for member in self._members.values():
            member._rng = self._rng

    def __getitem__(self, group: str) -> Agent:
        if group not in self._members:
            raise errors.unknown("group", group, self._members)
        return self._members[group]

    def act(self, obs: Tree, deterministic: bool = True) -> Tree:
        """An action for each agent in `obs`."""
        return self._each(obs, lambda member, name: member.act(obs[name], deterministic))

    def act_batch(self, obs: Tree, deterministic: bool = True) -> Tree:
        """A batch of actions for each agent in `obs`."""
        return self._each(obs, lambda member, name: member.act_batch(obs[name], deterministic))

    def step(self, obs: Tree, state: Tree = None, deterministic: bool = True) -> tuple[Tree, Tree]:
        """An agent that is not in `state` starts an episode, and one that is not in `obs` keeps its state."""
        state = dict(state or {})
        results = self._each(obs, lambda member, name: member.step(obs[name], state.get(name), deterministic))
        return {name: x for name, (x, _) in results.items()}, state | {
            name: x for name, (_, x) in results.items()
        }

    def _each(self, obs: Tree, function: Callable[[Agent, Any], Any]) -> dict[Any, Any]:
        if not isinstance(obs, Mapping):
            raise ValueError(
                "This agent was trained in a PettingZoo environment, so it takes a dict of observations by agent "
                "name: {name: obs}."
            )
        results = {}
        for name in obs:
            if str(name) not in self.policies:
                raise errors.unknown("agent", name, self.policies)
            try:
                results[name] = function(self._members[self.policies[str(name)]], name)
            except ValueError as error:
                raise ValueError(f"For {name!r}: {error}") from None
        return results

    def wrappers(self, own: Sequence[Wrapper] = ()) -> list[Wrapper]:
        masked = [
            name for name, group in self.policies.items() if observes_mask(self[group].observation_space)
        ]

        def observe_masks(env: Any) -> Any:
            if not is_pettingzoo(env):
                raise ValueError(
                    f"This agent was trained with several agents, so it needs a PettingZoo environment, not {env}."
                )
            return observed if (observed := MasksObserved(env, masked)).changes else env

        return [*wrapper_list(own), observe_masks]
