"""PettingZoo environments whose agents come and go at random, and plain loops that play any such environment."""

import copy
from collections import defaultdict

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv


class World:
    """Scouts see a vector and choose among 3 actions. The tower sees a Dict and gives 2 numbers.

    Every number depends on all earlier actions. `masks` is None, "obs" or "info".
    """

    metadata = {"name": "crowd"}  # noqa: RUF012
    render_mode = None

    def __init__(self, scouts=3, churn=0.2, masks=None, length=12):
        self.possible_agents = [f"scout_{i}" for i in range(scouts)]
        self.possible_agents.insert(1, "tower")
        self.churn, self.masks, self.length = churn, masks, length
        self.rng = np.random.default_rng()
        self.state_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)

    def observation_space(self, name):
        vector = spaces.Box(-np.inf, np.inf, (3,), np.float32)
        if name == "tower":
            return spaces.Dict({"view": vector, "level": spaces.Discrete(4, start=1)})
        return (
            spaces.Dict({"view": vector, "action_mask": spaces.MultiBinary(3)})
            if self.masks == "obs"
            else vector
        )

    def action_space(self, name):
        return spaces.Box(-1, 1, (2,), np.float32) if name == "tower" else spaces.Discrete(3)

    def state(self):
        return np.array([self.t, self.drift], np.float32)

    def begin(self, seed):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.t, self.drift = 0, self.rng.normal()
        present = self.rng.random(len(self.possible_agents)) >= 2 * self.churn
        self.agents = [name for name, there in zip(self.possible_agents, present, strict=True) if there]
        self.agents = self.agents or self.possible_agents[:1]

    def mask(self, name):
        return (np.arange(3) != (self.t + self.possible_agents.index(name)) % 3).astype(np.int8)

    def observe(self, name):
        view = np.array([self.t, self.drift, 1 + self.possible_agents.index(name)], np.float32)
        if name == "tower":
            return {"view": view, "level": 1 + self.t % 4}
        return {"view": view, "action_mask": self.mask(name)} if self.masks == "obs" else view

    def info(self, name):
        info = {"t": self.t, "deep": {"who": name}} if self.t % 3 else {}
        return info | ({"action_mask": self.mask(name)} if self.masks == "info" and name != "tower" else {})

    def take(self, name, action):
        assert self.action_space(name).contains(action)
        assert not self.masks or name == "tower" or self.mask(name)[action], "a forbidden action"
        self.drift = 0.5 * self.drift + float(np.sum(action))

    def outcome(self, names):
        """Rewards, terminations and truncations."""
        draws = dict(zip(names, self.rng.random(len(names)), strict=True))
        return (
            {name: self.drift + draw for name, draw in draws.items()},
            {name: draw < self.churn / 2 for name, draw in draws.items()},
            {name: draw > 1 - self.churn / 2 or self.t >= self.length for name, draw in draws.items()},
        )

    def newcomers(self, present):
        absent = [name for name in self.possible_agents if name not in present]
        return [name for name in absent if self.t < self.length and self.rng.random() < self.churn]


class Crowd(World, ParallelEnv):
    def reset(self, seed=None, options=None):
        self.begin(seed)
        return {name: self.observe(name) for name in self.agents}, {
            name: self.info(name) for name in self.agents
        }

    def step(self, actions):
        assert set(actions) == set(self.agents)
        for name in self.agents:
            self.take(name, actions[name])
        self.t += 1
        rewards, terminations, truncations = self.outcome(self.agents)
        joined = self.newcomers(self.agents)
        names = self.agents + joined
        self.agents = [name for name in self.agents if not (terminations[name] or truncations[name])] + joined
        return (
            {name: self.observe(name) for name in names},
            rewards | dict.fromkeys(joined, 0.5),
            terminations | dict.fromkeys(joined, False),
            truncations | dict.fromkeys(joined, False),
            {name: self.info(name) for name in names},
        )


class Queue(World, AECEnv):
    """Turns come in random order. Every move pays all agents, and one that has ended may wait for its last turn."""

    def reset(self, seed=None, options=None):
        self.begin(seed)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0.25)
        self.terminations, self.truncations = (
            dict.fromkeys(self.agents, False),
            dict.fromkeys(self.agents, False),
        )
        self.select()

    def select(self):
        self.infos = {name: self.info(name) for name in self.agents}
        if self.agents:
            self.agent_selection = self.agents[self.rng.integers(len(self.agents))]

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover] or self.truncations[mover]:
            assert action is None
            self.agents.remove(mover)
            return self.select()
        self.take(mover, action)
        self.t += 1
        self._cumulative_rewards[mover] = 0
        live = [name for name in self.agents if not (self.terminations[name] or self.truncations[name])]
        rewards, terminations, truncations = self.outcome(live)
        for name in live:
            self._cumulative_rewards[name] += rewards[name]
        joined = self.newcomers(self.agents)
        self.agents = self.agents + joined
        self._cumulative_rewards |= dict.fromkeys(joined, 0.5)
        self.terminations |= terminations | dict.fromkeys(joined, False)
        self.truncations |= truncations | dict.fromkeys(joined, False)
        self.select()


def play(env, choose, steps, seed):
    """Plays `steps` steps in PettingZoo's own way. `choose(name, obs, first)` gives an action.

    Returns each agent's finished transitions, and each finished episode's length and returns.
    """
    transitions, episodes = defaultdict(list), []
    t = 0
    while t < steps:
        started, waiting, returns = t, {}, defaultdict(float)

        def see(name, obs, reward, terminated, truncated, info, waiting=waiting, returns=returns):
            """Returns whether the agent had moved before."""
            returns[name] += reward
            if name in waiting:
                outcome = {
                    "next_obs": copy.deepcopy(obs),
                    "reward": reward,
                    "info": copy.deepcopy(info),
                    "t": t - 1,  # noqa: B023
                }
                transitions[name].append(
                    waiting.pop(name) | outcome | {"terminated": terminated, "truncated": truncated}
                )
                return True
            return False

        def move(name, obs, first, waiting=waiting):
            waiting[name] = {"obs": copy.deepcopy(obs), "action": choose(name, obs, first), "first": first}
            return waiting[name]["action"]

        result, seed = env.reset(seed=seed), None
        if hasattr(env, "agent_iter"):
            for name in env.agent_iter():
                obs, reward, terminated, truncated, info = env.last()
                first = not see(name, obs, reward, terminated, truncated, info)
                if terminated or truncated:
                    env.step(None)
                elif t == steps:
                    return transitions, episodes
                else:
                    env.step(move(name, obs, first))
                    t += 1
        else:
            observations, moved = result[0], set()
            while env.agents:
                if t == steps:
                    return transitions, episodes
                result = env.step(
                    {name: move(name, observations[name], name not in moved) for name in env.agents}
                )
                t, observations = t + 1, result[0]
                moved = {name for name in observations if see(name, *(part[name] for part in result))}
        episodes.append((t - started, dict(returns)))
    return transitions, episodes
