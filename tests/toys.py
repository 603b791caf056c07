"""Small environments whose every value can be worked out on paper."""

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
