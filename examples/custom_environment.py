"""Trains on a simulator of your own. From a shell: briskrl train ppo examples/custom_environment.py:Thermostat"""

import gymnasium as gym
import numpy as np

import briskrl


class Thermostat(gym.Env):
    """Keep a leaky room at the wanted temperature for 50 steps. Each step costs the degrees that it is off."""

    observation_space = gym.spaces.Dict(room=gym.spaces.Box(0, 50, (1,)), wanted=gym.spaces.Box(15, 25, (1,)))
    action_space = gym.spaces.Box(0, 4, (1,))  # the heater's power

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        # Drawing from self.np_random is what makes a seed repeat a run.
        self.room, self.wanted = self.np_random.uniform(15, 25, 2)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.room += float(action[0]) - 0.1 * (self.room - 5)
        self.steps += 1
        # Running out of time is a truncation, not a termination: the room goes on.
        return self.observe(), -abs(self.room - self.wanted), False, self.steps == 50, {}

    def observe(self):
        return {"room": np.array([self.room], np.float32), "wanted": np.array([self.wanted], np.float32)}


if __name__ == "__main__":
    print("Random:", briskrl.evaluate(None, Thermostat))
    agent = briskrl.train("ppo", Thermostat, steps=15_000, gamma=0.9)
    print("Trained:", briskrl.evaluate(agent, Thermostat))
    print("Power for a cold room:", agent.act({"room": [16.0], "wanted": [22.0]}))
