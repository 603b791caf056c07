"""Several agents in each environment: which policy acts for whom, and a rollout for each group of them."""

import copy
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from briskrl import errors, specs, tree
from briskrl.collect.groups import Group
from briskrl.collect.rollout import Episodes, EpisodeTracker, Rollout
from briskrl.envs.multi_agent import Layout, layout_of
from briskrl.tree import Tree

_LARGEST_STATE_BYTES = 2**16  # for `state="auto"`. A rollout holds a copy of the state for each agent.
# From a generator, the ids of environments and the games that each has begun, to the agent whom the opponent plays
# in each one's next game, or -1.
Seating = Callable[[np.random.Generator, np.ndarray, np.ndarray], np.ndarray]


class Rollouts(dict[str, Rollout]):
    """`{group: Rollout}`, and what belongs to whole environments.

    Attributes:
        episodes: Those of the environments. Their returns are means over the agents that took part.
        agent_returns: Each agent's return in each of them, or NaN where it took no part.
    """

    episodes: Episodes
    agent_returns: dict[Any, np.ndarray]
    _whole: Rollout  # of the adapters, with those episodes
    _opposed: np.ndarray  # [episodes, agents]: whom the opponent played

    def to(self, device: Any) -> "Rollouts":
        """The same, with `Rollout.to` applied to each."""
        moved = copy.copy(self)
        moved.update({name: rollout.to(device) for name, rollout in self.items()})
        return moved


class Agents:
    """The `Policy` that a collector runs in a pool of `multi_agent.Adapter`s. It splits their rollouts by group."""

    def __init__(
        self, layout: Layout, num_envs: int, policies: Any, device: Any, beside_workers: bool
    ) -> None:
        self.layout, self.num_envs = layout, num_envs
        self.groups = {
            name: Group(layout, agents, num_envs, device, beside_workers)
            for name, agents in grouped(layout, policies).items()
        }
        copies = sum(
            len(group.env_ids) * leaf.nbytes
            for group in self.groups.values()
            for leaf in tree.leaves(specs.of(group.observation_space))
        )
        self.row_bytes = 2 * copies  # of a rollout, while it is split
        self.observation_space, self.action_space = (
            spaces.Dict([(name, getattr(group, space)) for name, group in self.groups.items()])
            for space in ("observation_space", "action_space")
        )
        self.policy: Any = None
        self._action = tuple(
            np.zeros((num_envs, len(kind.agents), *leaf.shape), leaf.dtype)
            for kind in layout.kinds
            for leaf in tree.leaves(specs.of(kind.action_space))
        )
        self._returns = EpisodeTracker(num_envs * len(layout.names))
        self._seating: Seating | None = None
        self._games, self._opposed = np.zeros(num_envs, np.int64), np.full(num_envs, -1)
        self._rng = np.random.default_rng()
        self._opposed_rows: list[np.ndarray] = []

    def set_policy(self, policy: Any) -> Callable[[], Any] | None:
        """Returns what `PolicyRunner.threads` should be."""
        for group, own in self._each(policy):
            group.player.set_policy(own)
        self.policy = policy
        threads: list[Any] = [
            group.player.runner and group.player.runner.threads for group in self.groups.values()
        ]
        return threads[0] if all(threads) else None

    def set_opponent(self, policy: Any, seating: Seating) -> None:
        """`policy` takes the seats that `seating` gives it, and its moves are in no rollout."""
        for group, own in self._each(policy):
            group.opponent.set_policy(own)
        self._seating = seating

    def _each(self, policy: Any) -> list[tuple[Group, Any]]:
        if not isinstance(policy, Mapping):
            return [(group, policy) for group in self.groups.values()]
        if policy.keys() != self.groups.keys():
            raise ValueError(
                f"There are policies for {list(policy)}, but the groups of agents are {list(self.groups)}. Give one "
                'for each group, or choose other groups with policies="separate" or policies={agent: group}.'
            )
        return [(group, policy[name]) for name, group in self.groups.items()]

    def start(self, envs: np.ndarray, seed: int | None) -> None:
        """Begins new streams in these environments, which were just reset."""
        if seed is not None and len(envs) == self.num_envs:
            self._rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(3,)))
            self._games.fill(0)
        for sums in (self._returns.returns, self._returns.lengths):
            sums.reshape(self.num_envs, -1)[envs] = 0
        self._opposed_rows = []
        for group in self.groups.values():
            group.start(envs)

    def initial_state(self, n: int) -> None:
        return None

    def act(
        self, obs: Tree, state: Tree, *, first: Any, deterministic: bool, rng: np.random.Generator
    ) -> tuple[Tree, dict[str, Tree], None]:
        if self._seating and np.count_nonzero(first):
            envs, self._opposed = np.flatnonzero(first), self._opposed.copy()
            self._opposed[envs] = self._seating(self._rng, envs, self._games[envs])
            self._games[envs] += 1
        self._opposed_rows.append(self._opposed)
        opposed = self._opposed if self._seating else None
        for name, group in self.groups.items():
            try:
                group.act(obs, self._action, opposed, deterministic, rng, self._rng)
            except specs.SpaceMismatch as error:
                raise ValueError(f"The policy of {name!r} returned {error}.") from None
        return self._action, {}, None

    def split(self, whole: Rollout) -> Rollouts:
        """The rollouts of the groups, from that of the adapters."""
        names, done = self.layout.names, whole.done
        opposed, self._opposed_rows = np.array(self._opposed_rows)[..., None] == np.arange(len(names)), []
        result = Rollouts({name: group.rollout(whole, opposed) for name, group in self.groups.items()})
        # An agent's return also has what it got before its first move, which is in no transition.
        events, rewards = (
            whole.successors(rows, finals) + np.where(whole.first[..., None], rows[:-1], 0)
            for rows, finals in zip(whole.obs_rows[:2], whole.final_obs[:2], strict=True)
        )
        ended, _ = self._returns.update(
            rewards.reshape(whole.steps, -1), done.repeat(len(names), 1), events.reshape(whole.steps, -1) != 0
        )
        returns, took_part = ended.returns.reshape(-1, len(names)), ended.lengths.reshape(-1, len(names)) > 0
        counted = took_part & ~opposed[done]
        means = np.where(counted, returns, 0).sum(1) / np.maximum(counted.sum(1), 1)
        result.episodes, result._opposed = replace(whole.episodes, returns=means), opposed[done]
        result.agent_returns = dict(zip(names, np.where(took_part, returns, np.nan).T, strict=True))
        result._whole = replace(whole, episodes=result.episodes, info={})
        return result

    def state_dict(self) -> dict[str, Any]:
        own = {"games": self._games, "opposed": self._opposed, "rng": self._rng.bit_generator.state}
        own |= {"returns": self._returns.returns, "lengths": self._returns.lengths}
        return copy.deepcopy(own | {"groups": [group.state_dict() for group in self.groups.values()]})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = copy.deepcopy(state)
        self._games, self._opposed, self._rng.bit_generator.state = (
            state[x] for x in ("games", "opposed", "rng")
        )
        self._returns.returns, self._returns.lengths = state["returns"], state["lengths"]
        for group, own in zip(self.groups.values(), state["groups"], strict=True):
            group.load_state_dict(own)


def grouped(layout: Layout, policies: Any) -> dict[str, list[int]]:
    """The agents of each group, by their places in `possible_agents`."""
    names = list(map(str, layout.names))
    if policies == "separate":
        return {name: [i] for i, name in enumerate(names)}
    if policies == "shared":  # "agent_0" and "agent_1" make "agent".
        stems = [
            "+".join(
                dict.fromkeys(re.sub(r"(?<=\D)[_-]?\d+$", "", names[i]).rstrip("_-") for i in kind.agents)
            )
            for kind in layout.kinds
        ]
        plain = len(set(stems)) == len(stems) and all(0 < len(stem) <= 40 for stem in stems)
        return {
            stem if plain else names[kind.agents[0]]: list(kind.agents)
            for stem, kind in zip(stems, layout.kinds, strict=True)
        }
    if not isinstance(policies, Mapping):
        raise ValueError(f'policies must be "shared", "separate" or {{agent: group}}, not {policies!r}.')
    chosen = {str(name): str(group) for name, group in policies.items()}
    for name in chosen.keys() - names:
        raise errors.unknown("agent in policies:", name, names)
    if missing := [name for name in names if name not in chosen]:
        raise ValueError(
            f"policies has no group for {missing}. Give every one of the possible_agents a group."
        )
    groups: dict[str, list[int]] = {}
    kind_of = {i: kind for kind in layout.kinds for i in kind.agents}
    for i, name in enumerate(names):
        members = groups.setdefault(chosen[name], [])
        members.append(i)
        if (theirs := kind_of[members[0]]) is not (ours := kind_of[i]):
            raise ValueError(
                f"{names[members[0]]} and {name} cannot share the policy {chosen[name]!r}: one has the spaces "
                f"{theirs.observation_space} and {theirs.action_space}, and the other {ours.observation_space} and "
                f"{ours.action_space}. Put them in two groups, or pad the spaces with SuperSuit."
            )
    return groups


def observe_more(pool: Any, state: bool | str) -> bool:
    """Has adapters that were reset observe the masks in their infos, and the `state`. False if there is neither."""
    if state not in (True, False, "auto"):
        raise ValueError(f'central_critic must be True, False or "auto", not {state!r}.')
    found = pool.call(_findings, [bool(state)])
    (layout, _, space), masks = found[0], any(has_masks for _, has_masks, _ in found)
    for i, (other, *_) in enumerate(found):
        if other != layout:
            raise ValueError(
                f"Environment {i} has other agents or spaces than environment 0. Make them alike."
            )
    if state is True and space is None:
        raise ValueError("This environment has no state() for the critics to see. Leave central_critic out.")
    if space is not None and state == "auto":
        space = space if sum(x.nbytes for x in tree.leaves(specs.of(space))) <= _LARGEST_STATE_BYTES else None
    if masks or space is not None:
        pool.wrap(partial(_observing, masks, space))
    return masks or space is not None


def _findings(env: Any, state: bool) -> tuple[Any, ...]:
    return layout_of(env), env.unwrapped.masks_in_info, env.unwrapped.find_state_space() if state else None


def _observing(masks: bool, state_space: Any, env: Any) -> Any:
    env.unwrapped.observe(masks, state_space)
    return env
