"""Small environments whose every value can be worked out on paper."""

import copy

import gymnasium as gym
import numpy as np


class Counter(gym.Env):
    """Episode e resets to 100e, gives 100e + t at step t with reward 1, and ends at step `length`."""

    observation_space = gym.spaces.Box(0, np.inf, (), np.float32)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, length=2, end="terminated"):
        self.length, self.end = length, end
        self.episode, self.t = -1, 0

    def observe(self):
        return np.array(100 * self.episode + self.t, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.t = self.episode + 1, 0
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        over = self.t == self.length
        return self.observe(), 1.0, over and self.end != "truncated", over and self.end != "terminated", {}


class Match(gym.Env):
    """Episodes of one step, which pays 1 for the action that equals the observation."""

    observation_space = gym.spaces.Discrete(3)
    action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown = int(self.np_random.integers(3))
        return self.shown, {}

    def step(self, action):
        return self.shown, float(action == self.shown), True, False, {}


class StayOrCashIn(gym.Env):
    """Action 0 pays 1 and is cut by a time limit; action 1 pays 2 and terminates.

    Staying is worth 1 / (1 - gamma), but only to a learner that bootstraps a time-out and not a termination.
    """

    observation_space = gym.spaces.Discrete(1)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, 1.0 + float(action), bool(action == 1), bool(action == 0), {}


class Cue(gym.Env):
    """Shows -1 or 1 at step 0 only, and at step `delay` pays 1 for the action that names it."""

    observation_space = gym.spaces.Box(-1, 1, (2,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, delay=10):
        self.delay = delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.t = int(self.np_random.integers(2)), 0
        return np.array([2 * self.cue - 1, 0], np.float32), {}

    def step(self, action):
        self.t += 1
        over = self.t > self.delay
        obs = np.array([0, self.t == self.delay], np.float32)
        return obs, float(over and action == self.cue), over, False, {}


class Bits(gym.Env):
    """Each action flips one bit. A step costs 1 unless it reaches the goal, and there are as many steps as bits."""

    def __init__(self, bits=12):
        keys = "observation", "achieved_goal", "desired_goal"
        self.observation_space = gym.spaces.Dict({key: gym.spaces.MultiBinary(bits) for key in keys})
        self.action_space, self.bits = gym.spaces.Discrete(bits), bits

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(-1)

    def compute_reward(self, achieved_goal, desired_goal, info):
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (self.state, self.goal), self.t = self.np_random.integers(2, size=(2, self.bits), dtype=np.int8), 0
        return self.reset() if (self.state == self.goal).all() else (self.observe(), {})

    def step(self, action):
        self.state[action] ^= 1
        self.t += 1
        reached = bool(self.compute_terminated(self.state, self.goal, {}))
        reward = self.compute_reward(self.state, self.goal, {})
        return self.observe(), reward, reached, self.t == self.bits, {"is_success": reached}

    def observe(self):
        return {
            "observation": self.state.copy(),
            "achieved_goal": self.state.copy(),
            "desired_goal": self.goal,
        }

    def state_dict(self):
        return {"state": self.state, "goal": self.goal, "t": self.t}

    def load_state_dict(self, state):
        vars(self).update(copy.deepcopy(state))


class Anything(gym.Env):
    """Random observations, and an error for any action outside its space."""

    def __init__(self, observations, actions):
        self.observation_space, self.action_space = copy.deepcopy(observations), actions

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        self.t = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.t += 1
        return self.observation_space.sample(), 1.0, False, self.t == 3, {}


class Strict(gym.Wrapper):
    def reset(self, **options):
        obs, self.info = self.env.reset(**options)
        return obs, self.info

    def step(self, action):
        assert self.info["action_mask"][action], "a forbidden action"
        *outcome, self.info = self.env.step(action)
        return *outcome, self.info


class MaskedParts(Anything):
    """Two masked actions, and an error for a choice that the mask forbids."""

    def __init__(self):
        parts = {"action_mask": gym.spaces.MultiBinary(5), "cell": gym.spaces.Discrete(3, start=4)}
        parts["x"] = gym.spaces.Box(-9, 9, (2,), np.float64)
        super().__init__(gym.spaces.Dict(parts), gym.spaces.MultiDiscrete([2, 3]))

    def reset(self, **options):
        return self.observe(super().reset(**options)[0]), {}

    def step(self, action):
        assert self.mask[action[0]] and self.mask[2 + action[1]]
        obs, *outcome = super().step(action)
        return self.observe(obs), *outcome

    def observe(self, obs):
        obs["action_mask"][[0, 4]] = 1
        self.mask = obs["action_mask"]
        return obs


class FailsLate(Counter):
    """Does `fault` at the 20th step of an episode."""

    def __init__(self, fault=None):
        super().__init__(length=99)
        self.fault = fault

    def step(self, action):
        if self.t == 19 and self.fault:
            self.fault, fault = None, self.fault
            fault()
        return super().step(action)
