"""highway-env's parking task, without the pandas tables that take three quarters of each step's time."""

import gymnasium as gym
import numpy as np
from highway_env.envs.common.observation import KinematicsGoalObservation


def observe(self):
    """The same numbers as the method that it replaces."""
    achieved, desired = (
        np.array([state[name] for name in self.features]) / self.scales
        for state in (self.observer_vehicle.to_dict(), self.observer_vehicle.goal.to_dict())
    )
    return {"observation": achieved.copy(), "achieved_goal": achieved, "desired_goal": desired}


def parking():
    KinematicsGoalObservation.observe = observe
    return gym.make("parking-v0")
