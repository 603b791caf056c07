"""MiniGrid's DoorKey-5x5 without its mission text, with the usual view of 7x7 cells and with one of 9x9."""

import gymnasium as gym
from minigrid.wrappers import ImgObsWrapper


def door_key_7():
    return ImgObsWrapper(gym.make("MiniGrid-DoorKey-5x5-v0"))


def door_key_9():
    return ImgObsWrapper(gym.make("MiniGrid-DoorKey-5x5-v0", agent_view_size=9))
