"""A PettingZoo environment as one Gymnasium environment, which the pool steps like any other.

Its observation is a flat tuple of arrays. The first two are the events and the rewards, with an entry for each
possible agent. Agents with equal spaces are one *kind*, and the leaves of each kind's observations follow, with a row
for each of its agents. A row means something only where its agent's event is not 0. Last come the leaves of the
state. The action is a flat tuple of the same sort.
"""

import random
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from briskrl import specs, tree
from briskrl.envs.block import writer
from briskrl.spaces import OneHot, choice_counts, observes_mask
from briskrl.tree import Tree

# The bits of an event: the agent is to act, that is its first action of an episode, or its episode has ended.
ACTS, FIRST, TERMINATED, TRUNCATED = 1, 2, 4, 8
_KEY = "briskrl_agents"  # of `metadata`
_PARTS = ("observation", "reward", "termination", "truncation")  # of a parallel step's result
_MAPPINGS = [(dict, Mapping)] * 5  # The first is much the quicker to test for.
_UNSEEN_MASK = (
    ", but none at its first reset, so policies do not see masks. "
    'Pass wrappers=[briskrl.wrappers.ObserveInfo(["action_mask"])]'
)


@dataclass(frozen=True)
class Kind:
    agents: tuple[int, ...]
    observation_space: spaces.Space[Any]
    action_space: spaces.Space[Any]
    obs_leaves: slice  # in the adapter's observation
    action_leaves: slice


@dataclass(frozen=True)
class Layout:
    names: tuple[Any, ...]
    kinds: tuple[Kind, ...]
    state_space: spaces.Space[Any] | None  # None unless `env.state()` is observed
    turn_based: bool
    two_player_game: bool  # two agents that take turns, and not just the AEC form of a parallel environment


def layout_of(holder: Any) -> Layout | None:
    """That of an `Adapter`, or of a pool of them. None for anything else."""
    return getattr(holder, "metadata", {}).get(_KEY)


def is_pettingzoo(env: Any) -> bool:
    module = sys.modules.get("pettingzoo")
    return module is not None and isinstance(env, module.ParallelEnv | module.AECEnv | MasksObserved)


def adapted(env: Any) -> gym.Env[Any, Any]:
    return Adapter(env) if is_pettingzoo(env) else env


def refuse_vectorized(env: Any) -> None:
    if type(env).__module__.startswith("supersuit.vector"):
        raise TypeError(
            f"SuperSuit's {type(env).__name__} hides which agent a row belongs to, and when it is absent. Pass a "
            "factory of the PettingZoo environment itself, such as `simple_spread_v4.parallel_env`, with num_envs "
            "for the copies. SuperSuit's other wrappers can go in the factory or in wrappers=[...]."
        )


class Adapter(gym.Env[Any, Any]):
    """A step is one of a parallel environment, or one move of a turn-based one. An episode ends with its last agent."""

    def __init__(self, env: Any) -> None:
        if not getattr(env, "possible_agents", None):
            raise ValueError(f"{env} has no possible_agents. List every agent that can appear there.")
        self.names, self._turn_based = tuple(env.possible_agents), hasattr(env, "agent_iter")
        if len(set(map(str, self.names))) < len(self.names):
            raise ValueError(f"Two of the possible_agents {self.names} have one name. Give each its own.")
        self.render_mode, self.masks_in_info = getattr(env, "render_mode", None), False
        self._resets = self._steps = 0
        self._live: dict[Any, None] = {}  # the agents that have acted in their episodes, or are about to
        self._info: dict[Any, dict[str, Any]] = {}
        self._own_random = np.random.default_rng(0)
        self._source = env
        if hasattr(type(env), "state_dict") and hasattr(type(env), "load_state_dict"):
            self.state_dict, self.load_state_dict = self._state_dict, self._load_state_dict
        self.observe(False, None)

    def observe(self, masks: bool, state_space: spaces.Space[Any] | None) -> None:
        """Lays the spaces out, with the masks from the agents' infos if `masks`, and with `env.state()`."""
        self.env = env = MasksObserved(self._source, self.names) if masks else self._source
        kinds, n = _kinds(env, self.names), len(self.names)
        metadata = getattr(env, "metadata", {})
        is_game = self._turn_based and n == 2 and not metadata.get("is_parallelizable")
        self.metadata = {**metadata, _KEY: Layout(self.names, kinds, state_space, self._turn_based, is_game)}
        state_spec = () if state_space is None else _numeric(state_space, "state")
        self.events, self.rewards = np.zeros(n, np.uint8), np.zeros(n)
        state = _zeros(state_spec, 1)
        self._put_state = None if state_space is None else writer(state_spec, state, "state()")
        self._slots: dict[Any, tuple[Any, ...]] = {}
        arrays, actions = list[np.ndarray]([self.events, self.rewards]), []
        for kind in kinds:
            obs_spec, action_spec = specs.of(kind.observation_space), specs.of(kind.action_space)
            arrays += _zeros(obs_spec, len(kind.agents))
            actions += _zeros(action_spec, len(kind.agents))
            put, take = writer(obs_spec, arrays[kind.obs_leaves], "obs"), _action_taker(kind)
            for row, i in enumerate(kind.agents):
                self._slots[self.names[i]] = i, kind, row, put, take
        self._obs = (*arrays, *state)
        self.observation_space, self.action_space = _space_of(self._obs), _space_of(actions)
        self._event_of, self._reward_of = self.events.data, self.rewards.data

    def find_state_space(self) -> spaces.Space[Any] | None:
        """That of `env.state()`, or None if there is no such thing. It needs a reset first."""
        # Many keep their own data under that name.
        if not callable(getattr(self.env.unwrapped, "state", len)):
            return None
        try:
            state = self.env.state()
        except (AttributeError, NotImplementedError):
            return None
        if isinstance(space := getattr(self.env, "state_space", None), spaces.Space):
            return space
        is_array = isinstance(state, np.ndarray) and state.dtype.kind in "biuf"
        return spaces.Box(-np.inf, np.inf, state.shape, np.float32) if is_array else None

    @property
    def np_random(self) -> Any:
        """The environment's own generator, whatever it is called. A resumed run plays an episode again from it."""
        env = self.env.unwrapped
        if found := _generators([env]):
            return found[0] if len(found) == 1 else None
        # Many are a thin layer around a simulator, which has the generator.
        found = _generators(x for x in vars(env).values() if not isinstance(x, spaces.Space))
        return found[0] if len(found) == 1 else self._own_random

    @np_random.setter
    def np_random(self, value: Any) -> None:
        raise AttributeError("Seed a PettingZoo environment through its reset.")

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        for array in self._obs:
            array.fill(0)
        self._resets, self._steps, self._live, self._info = self._resets + 1, 0, {}, {}
        result = self.env.reset(seed=seed, options=options)
        self._observe_state()
        if self._turn_based:
            self._next_turn()
            for name, info in self.env.infos.items():
                if name in self._slots and isinstance(info, Mapping) and self.env is self._source:
                    self._note_mask(name, info)
        else:
            if not (isinstance(result, tuple) and len(result) == 2):
                raise self._fault("a result that is not (observations, infos)")
            for name in self.env.agents:
                self._record(name, self._entry(result[0], name, "observation"), 0.0, 0, result[1].get(name))
        if not self._live:
            raise self._fault("no agent that can act")
        return self._obs, self._info

    def step(self, action: Any) -> Any:
        events, actions = self._event_of, {}
        for name in self._live:
            i, _, row, _, take = self._slots[name]
            if events[i] & ACTS:
                actions[name] = take(action, row)
        return self._obs, 0.0, self.play(actions), False, self._info

    def play(self, actions: dict[Any, Tree]) -> bool:
        """A step with an action for each agent that is to act. Returns whether the episode is over."""
        self._steps, self._info = self._steps + 1, {}
        self.events.fill(0)
        self.rewards.fill(0)
        try:
            result = self.env.step(*actions.values()) if self._turn_based else self.env.step(actions)
        except Exception as error:
            error.add_note(f"That was step {self._steps} of an episode, with actions of {list(actions)}.")
            raise
        self._observe_state()
        return self._next_turn() if self._turn_based else self._take_step(result)

    def observations(self, events: int = ACTS) -> dict[Any, Tree]:
        """Copies of the observations of the agents that have one of these events."""
        return {
            name: tree.unflatten(
                specs.of(kind.observation_space), [leaf[row].copy() for leaf in self._obs[kind.obs_leaves]]
            )
            for name, (i, kind, row, *_) in self._slots.items()
            if self.events[i] & events
        }

    def infos(self) -> dict[Any, dict[Any, Any]]:
        """Each agent's, from the latest step or reset."""
        return {
            name: {key: by_agent[str(i)] for key, by_agent in self._info.items() if str(i) in by_agent}
            for i, name in enumerate(self.names)
        }

    def _take_step(self, result: Any) -> bool:
        five = isinstance(result, tuple) and len(result) == 5
        if not five or not all(map(isinstance, result, _MAPPINGS)):
            raise self._fault("a result that is not five dicts, with the agents as their keys")
        observations, rewards, terminations, truncations, infos = result
        listed, ended = dict.fromkeys(self.env.agents), []
        for name in self._live | listed:
            joins = name not in self._live
            try:
                obs = observations[name]
                if joins:  # It has taken no action, so it need not have a reward or flags.
                    reward, flags = rewards.get(name, 0.0), (terminations.get(name), truncations.get(name))
                else:
                    reward, flags = rewards[name], (terminations[name], truncations[name])
            except KeyError:
                for values, what in zip(result, _PARTS, strict=False):
                    self._entry(values, name, what)
                raise
            end = (TERMINATED if flags[0] else 0) | (TRUNCATED if flags[1] else 0)
            if end and name in listed:
                ended.append(name)
            elif not end and name not in listed:
                raise self._fault("neither terminated nor truncated", name, ", but took it out of env.agents")
            self._record(name, obs, reward, end, infos.get(name))
        if ended and self._live:
            raise self._fault("an end", ended[0], ", but left it in env.agents")
        return not self._live

    def _next_turn(self) -> bool:
        """Goes on to the next agent that is to move, past those that have ended. True if none is left."""
        env = self.env
        while env.agents:
            name = env.agent_selection
            obs, reward, terminated, truncated, info = env.last()
            if name in self._slots and self._event_of[self._slots[name][0]]:
                raise self._fault("another turn", name, ", right after its end. Take it out of env.agents")
            end = (TERMINATED if terminated else 0) | (TRUNCATED if truncated else 0)
            self._record(name, obs, reward, end, info)
            if not end:
                break
            env.step(None)
        listed = env.agents
        for name in self._live:
            if name not in listed:
                raise self._fault("no last turn", name, ", but took it out of env.agents")
        return not listed

    def _record(self, name: Any, obs: Tree, reward: Any, end: int, info: Any) -> None:
        if name not in self._slots:
            raise self._fault("a turn", name, ", which is not among its possible_agents")
        i, _, row, put, _ = self._slots[name]
        try:
            put(row, obs)
        except specs.SpaceMismatch as error:
            raise self._fault(f"{error},", name) from None
        try:
            self._reward_of[i] = reward
        except (TypeError, ValueError):
            raise self._fault(f"the reward {reward!r}, which is not a number,", name) from None
        if end:
            self._live.pop(name, None)
        self._event_of[i] = end or (ACTS if name in self._live else ACTS | FIRST)
        if not end:
            self._live[name] = None
        if not info:
            return
        if not isinstance(info, Mapping):
            raise self._fault(f"the info {info!r}, which is not a dict,", name)
        # The agent comes second, so that `info_keys` chooses among the first.
        for key, value in info.items():
            self._info.setdefault(key, {})[str(i)] = value
        self._note_mask(name, info)

    def _note_mask(self, name: Any, info: Mapping[Any, Any]) -> None:
        own = self._slots[name][1]
        if "action_mask" in info and _lacks_mask(own.observation_space, own.action_space):
            if self._steps or self._resets > 1:
                raise self._fault("an action_mask", name, _UNSEEN_MASK)
            self.masks_in_info = True

    def _observe_state(self) -> None:
        if self._put_state:
            try:
                self._put_state(0, self.env.state())
            except specs.SpaceMismatch as error:
                raise self._fault(f"{error},") from None

    def _entry(self, values: Any, name: Any, what: str) -> Any:
        if not isinstance(values, Mapping) or name not in values:
            raise self._fault(f"no {what}", name)
        return values[name]

    def _fault(self, what: str, name: Any = ..., more: str = "") -> specs.SpaceMismatch:
        when = f"at step {self._steps:,} of an episode" if self._steps else "at a reset"
        return specs.SpaceMismatch(f"{what} {'' if name is ... else f'for agent {name!r} '}{when}{more}")

    def _state_dict(self) -> dict[str, Any]:
        live = [self.names.index(name) for name in self._live]
        own = {"live": live, "events": self.events.copy(), "steps": self._steps}
        return own | {"env": self._source.state_dict()}

    def _load_state_dict(self, state: dict[str, Any]) -> None:
        self._source.load_state_dict(state["env"])
        self._live, self._steps = {self.names[i]: None for i in state["live"]}, state["steps"]
        self.events[:] = state["events"]

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()

    # Attributes are those of the PettingZoo environment, which may lie behind wrappers of its own.

    def has_wrapper_attr(self, name: str) -> bool:
        return hasattr(self._holder(name), name)

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(self._holder(name), name)

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        if was_set := force or self.has_wrapper_attr(name):
            setattr(self._holder(name), name, value)
        return was_set

    def _holder(self, name: str) -> Any:
        """The outermost layer that has the attribute itself, or else the innermost."""
        layer = self._source
        while name not in dir(layer) and (inner := vars(layer).get("env", vars(layer).get("aec_env"))):
            if not is_pettingzoo(inner):
                break
            layer = inner
        return layer


class MasksObserved:
    """A PettingZoo environment of either sort, in which `ObserveInfo(["action_mask"])` applies to these agents.

    An agent whose info has no mask may take any action.
    """

    def __init__(self, env: Any, names: Iterable[Any]) -> None:
        self.env, named = env, set(map(str, names))
        self._spaces: dict[Any, Any] = {}
        for name in env.possible_agents:
            own, action_space = env.observation_space(name), env.action_space(name)
            if str(name) in named and _lacks_mask(own, action_space):
                mask = spaces.MultiBinary(int(choice_counts(action_space).sum()))
                parts = own.spaces if isinstance(own, spaces.Dict) else {"obs": own}
                self._spaces[name] = spaces.Dict(parts | {"action_mask": mask}), isinstance(own, spaces.Dict)

        self.changes = bool(self._spaces)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "env":
            raise AttributeError(name)
        return getattr(self.env, name)

    def observation_space(self, name: Any) -> spaces.Space[Any]:
        return self._spaces[name][0] if name in self._spaces else self.env.observation_space(name)

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return self._all_moved(self.env.reset(seed=seed, options=options))

    def step(self, action: Any) -> Any:
        return self._all_moved(self.env.step(action))

    def observe(self, name: Any) -> Tree:
        return self._moved(name, self.env.observe(name), self.env.infos.get(name))[0]

    def last(self) -> tuple[Any, ...]:
        obs, *outcome, info = self.env.last()
        obs, info = self._moved(self.env.agent_selection, obs, info)
        return obs, *outcome, info

    def _all_moved(self, result: Any) -> Any:
        if not isinstance(result, tuple):  # A turn-based environment returns nothing.
            return result
        observations, *outcome, infos = result
        moved = {name: self._moved(name, obs, infos.get(name)) for name, obs in observations.items()}
        return (
            {name: x for name, (x, _) in moved.items()},
            *outcome,
            infos | {k: x for k, (_, x) in moved.items()},
        )

    def _moved(self, name: Any, obs: Tree, info: Any) -> tuple[Tree, Any]:
        if name not in self._spaces:
            return obs, info
        (space, nested), info = self._spaces[name], dict(info or {})
        if (mask := info.pop("action_mask", None)) is None:
            mask = np.ones(space["action_mask"].shape, np.int8)
        return {**(obs if nested else {"obs": obs}), "action_mask": mask}, info


def _generators(holders: Iterable[Any]) -> list[Any]:
    """The distinct random generators among their attributes."""
    held = (x for holder in holders for x in getattr(holder, "__dict__", {}).values())
    kinds = np.random.Generator, np.random.RandomState, random.Random
    return list({id(x): x for x in held if isinstance(x, kinds)}.values())


def _lacks_mask(observation_space: spaces.Space[Any], action_space: spaces.Space[Any]) -> bool:
    has_choices = isinstance(action_space, spaces.Discrete | spaces.MultiDiscrete | OneHot)
    return has_choices and not observes_mask(observation_space)


def _kinds(env: Any, names: Sequence[Any]) -> tuple[Kind, ...]:
    found: list[tuple[Any, list[int]]] = []
    for i, name in enumerate(names):
        own = env.observation_space(name), env.action_space(name)
        if not (same := [agents for pair, agents in found if pair == own]):
            found.append((own, []))
        (same[0] if same else found[-1][1]).append(i)
    kinds, obs_end, action_end = [], 2, 0
    for (obs_space, action_space), agents in found:
        obs_start, action_start, whose = obs_end, action_end, f"of agent {names[agents[0]]!r}"
        obs_end += len(tree.leaves(_numeric(obs_space, f"observation {whose}")))
        action_end += len(tree.leaves(_numeric(action_space, f"action {whose}")))
        kinds.append(
            Kind(
                tuple(agents),
                obs_space,
                action_space,
                slice(obs_start, obs_end),
                slice(action_start, action_end),
            )
        )
    return tuple(kinds)


def _action_taker(kind: Kind) -> Callable[[Any, int], Tree]:
    """`take(action, row)`: one agent's part of the adapter's action."""
    spec, leaves = specs.of(kind.action_space), kind.action_leaves
    if isinstance(spec, specs.Leaf):
        return lambda action, row: action[leaves.start][row]
    return lambda action, row: tree.unflatten(spec, [leaf[row] for leaf in action[leaves]])


def _numeric(space: spaces.Space[Any], what: str) -> Tree:
    for leaf in tree.leaves(spec := specs.of(space)):
        if not leaf.numeric:
            raise ValueError(
                f"The {what} has the space {leaf.space}. With several agents, spaces must consist of Box, Discrete, "
                "MultiDiscrete and MultiBinary. Turn it into numbers with a wrapper."
            )
    return spec


def _zeros(spec: Tree, rows: int) -> list[np.ndarray]:
    return [np.zeros((rows, *leaf.shape), leaf.dtype) for leaf in tree.leaves(spec)]


def _space_of(arrays: Any) -> spaces.Space[Any]:
    """The pool reads only shapes and dtypes from it."""
    return spaces.Tuple(spaces.Box(0, 1, array.shape, array.dtype.type) for array in arrays)
