"""Gymnasium's CartPole-v1, written in torch."""

import math

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from briskrl.envs.torch_env import TorchEnv

_GRAVITY, _POLE_MASS, _MASS, _HALF_LENGTH, _FORCE, _DT = 9.8, 0.1, 1.1, 0.5, 10.0, 0.02
_MAX_POSITION, _MAX_ANGLE = 2.4, math.radians(12)


class TorchCartPole(TorchEnv):
    """`num_envs` copies of Gymnasium's CartPole-v1, as tensors on `device`.

    A row of the state is the observation: the cart's position and velocity, and the pole's angle and its velocity.
    """

    max_episode_steps = 500

    def __init__(self, num_envs: int, device: str | torch.device = "cpu") -> None:
        super().__init__(num_envs, device)
        high = np.array([2 * _MAX_POSITION, np.inf, 2 * _MAX_ANGLE, np.inf], np.float32)
        self.single_observation_space, self.single_action_space = spaces.Box(-high, high), spaces.Discrete(2)

    def start(self, n: int, generator: torch.Generator) -> Tensor:
        return 0.1 * torch.rand(n, 4, generator=generator, device=self.device) - 0.05

    def advance(
        self, state: Tensor, action: Tensor, generator: torch.Generator
    ) -> tuple[Tensor, Tensor, Tensor]:
        _, velocity, angle, spin = state.unbind(1)
        force, cos, sin = _FORCE * (2 * action.float() - 1), angle.cos(), angle.sin()
        push = (force + _POLE_MASS * _HALF_LENGTH * spin**2 * sin) / _MASS
        turning = (_GRAVITY * sin - cos * push) / (_HALF_LENGTH * (4 / 3 - _POLE_MASS * cos**2 / _MASS))
        acceleration = push - _POLE_MASS * _HALF_LENGTH * turning * cos / _MASS
        state = state + _DT * torch.stack([velocity, acceleration, spin, turning], 1)
        terminated = (state[:, 0].abs() > _MAX_POSITION) | (state[:, 2].abs() > _MAX_ANGLE)
        return state, torch.ones_like(angle), terminated

    def observe(self, state: Tensor) -> Tensor:
        return state
