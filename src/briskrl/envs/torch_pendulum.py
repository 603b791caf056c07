"""Gymnasium's Pendulum-v1, written in torch."""

import math

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from briskrl.envs.torch_env import TorchEnv

_MAX_SPEED, _MAX_TORQUE, _GRAVITY, _DT = 8.0, 2.0, 10.0, 0.05

State = dict[str, Tensor]


class TorchPendulum(TorchEnv):
    """`num_envs` copies of Gymnasium's Pendulum-v1, as tensors on `device`. The state has "angle" and "speed"."""

    max_episode_steps = 200

    def __init__(self, num_envs: int, device: str | torch.device = "cpu") -> None:
        super().__init__(num_envs, device)
        high = np.array([1, 1, _MAX_SPEED], np.float32)
        self.single_observation_space = spaces.Box(-high, high)
        self.single_action_space = spaces.Box(-_MAX_TORQUE, _MAX_TORQUE, (1,))

    def start(self, n: int, generator: torch.Generator) -> State:
        uniform = 2 * torch.rand(2, n, generator=generator, device=self.device) - 1
        return {"angle": math.pi * uniform[0], "speed": uniform[1]}

    def advance(
        self, state: State, action: Tensor, generator: torch.Generator
    ) -> tuple[State, Tensor, Tensor]:
        angle, speed, torque = state["angle"], state["speed"], action[:, 0].clamp(-_MAX_TORQUE, _MAX_TORQUE)
        tilt = (angle + math.pi) % (2 * math.pi) - math.pi
        reward = -(tilt**2 + 0.1 * speed**2 + 0.001 * torque**2)
        push = 1.5 * _GRAVITY * angle.sin() + 3 * torque
        speed = (speed + push * _DT).clamp(-_MAX_SPEED, _MAX_SPEED)
        return (
            {"angle": angle + speed * _DT, "speed": speed},
            reward,
            torch.zeros_like(reward, dtype=torch.bool),
        )

    def observe(self, state: State) -> Tensor:
        return torch.stack([state["angle"].cos(), state["angle"].sin(), state["speed"]], 1)

    # Programs written for the first release read and assign the state by these names.
    angle = property(lambda self: self.state["angle"], lambda self, value: self.state.update(angle=value))
    speed = property(lambda self: self.state["speed"], lambda self, value: self.state.update(speed=value))
