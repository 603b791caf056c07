"""An example of a batched environment written in torch."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from torch import Tensor

from briskrl import devices, errors

_MAX_SPEED, _MAX_TORQUE, _GRAVITY, _DT, _LENGTH = 8.0, 2.0, 10.0, 0.05, 200


class TorchPendulum(VectorEnv[Any, Any, Any]):
    """`num_envs` copies of Gymnasium's Pendulum-v1, as tensors on `device`."""

    def __init__(self, num_envs: int, device: str | torch.device = "cpu") -> None:
        self.metadata = {"torch": True, "autoreset_mode": AutoresetMode.SAME_STEP}
        self.num_envs, self.device = errors.count("num_envs", num_envs, most=10**8), devices.resolve(device)
        high = np.array([1, 1, _MAX_SPEED], np.float32)
        self.single_observation_space = spaces.Box(-high, high)
        self.single_action_space = spaces.Box(-_MAX_TORQUE, _MAX_TORQUE, (1,))
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self.generator = torch.Generator(self.device)
        self.generator.seed()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Tensor, dict[str, Any]]:
        if seed is not None:
            self.generator.manual_seed(seed)
        self.angle, self.speed = self._starts()
        self.age = torch.zeros(self.num_envs, dtype=torch.int64, device=self.device)
        return self._observe(), {}

    def step(self, actions: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, dict[str, Any]]:
        torque = actions[:, 0].clamp(-_MAX_TORQUE, _MAX_TORQUE)
        tilt = (self.angle + math.pi) % (2 * math.pi) - math.pi
        reward = -(tilt**2 + 0.1 * self.speed**2 + 0.001 * torque**2)
        push = 1.5 * _GRAVITY * self.angle.sin() + 3 * torque
        self.speed = (self.speed + push * _DT).clamp(-_MAX_SPEED, _MAX_SPEED)
        self.angle = self.angle + self.speed * _DT
        self.age += 1
        truncated, final_obs = self.age >= _LENGTH, self._observe()
        # Every row draws a new start and those that ended take it: `if truncated.any()` would wait for the device.
        angle, speed = self._starts()
        self.angle, self.speed = angle.where(truncated, self.angle), speed.where(truncated, self.speed)
        self.age.masked_fill_(truncated, 0)
        return self._observe(), reward, torch.zeros_like(truncated), truncated, {"final_obs": final_obs}

    def _starts(self) -> tuple[Tensor, Tensor]:
        uniform = torch.empty(2, self.num_envs, device=self.device).uniform_(-1, 1, generator=self.generator)
        return math.pi * uniform[0], uniform[1]

    def _observe(self) -> Tensor:
        return torch.stack([self.angle.cos(), self.angle.sin(), self.speed], 1)
