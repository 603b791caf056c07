"""The work that every library does, in the names of briskrl's settings."""

from dataclasses import dataclass, replace
from types import SimpleNamespace

import gymnasium as gym
import numpy as np

PONG = "PongNoFrameskip-v4"


class Reacher(gym.Env):
    """A point that is pushed towards a goal for 100 steps: a cheap environment of the kind that users write."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (6,), np.float32)
    action_space = gym.spaces.Box(-1, 1, (2,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.steps = self.np_random.uniform(-1, 1, (3, 2)).astype(np.float32), 0
        return self.state.flatten(), {}

    def step(self, action):
        position, velocity, goal = self.state
        velocity += 0.1 * (action - velocity)
        position += 0.1 * velocity
        self.steps += 1
        return self.state.flatten(), -float(np.linalg.norm(goal - position)), False, self.steps == 100, {}


@dataclass(frozen=True)
class Workload:
    algo: object  # a name or a class
    env: object  # an id or a class
    options: dict
    turn_steps: int  # between looks at the clock; with evaluation, there is one in each turn
    warmup_steps: int  # before the turn with which the race itself warms up
    in_torch: bool = False  # briskrl steps `TorchPendulum`, and the peers their own form of `env`

    @property
    def settings(self):
        return SimpleNamespace(**self.options)

    def make_env(self):
        return gym.make(self.env) if isinstance(self.env, str) else self.env()

    def spaces(self):
        env = self.make_env()
        return env.observation_space, env.action_space

    def sizes(self):
        """The widths of an observation, and of an action or its choices."""
        obs, action = self.spaces()
        return obs.shape[0], action.shape[0] if action.shape else int(action.n)


# Every setting that changes the work is spelled out, so that a change of presets cannot change a workload.
_COMMON = {
    "steps": 10**9,
    "gamma": 0.99,
    "lr_schedule": "constant",
    "normalize_obs": False,
    "eval_every_steps": 0,
}
_PPO = _COMMON | {
    "num_envs": 8,
    "rollout_steps": 128,
    "epochs": 4,
    "minibatch_size": 256,
    "hidden": (64, 64),
    "activation": "tanh",
    "lr": 3e-4,
    "lam": 0.95,
    "clip": 0.2,
    "clip_schedule": "constant",
    "entropy_weight": 0.0,
    "value_weight": 0.5,
    "max_grad_norm": 0.5,
    "normalize_returns": False,
}
_REPLAY = _COMMON | {
    "num_envs": 1,
    "buffer_size": 100_000,
    "warmup_steps": 100,
    "update_every_steps": 1,
    "updates_per_round": 1,
    "n_step": 1,
    "activation": "relu",
    "prioritized": False,
}
_DQN = _REPLAY | {
    "lr": 1e-4,
    "max_grad_norm": 10,
    "double": False,
    "dueling": False,
    "target_every_updates": 250,
    "epsilon_share": 0,
    "epsilon_end": 0.05,
}
_SAC = _REPLAY | {"lr": 3e-4, "critics": 2, "tau": 0.005, "max_grad_norm": 0}
_FALLING = {"lr_schedule": "linear", "clip_schedule": "linear"}

P = Workload("ppo", "CartPole-v1", _PPO, 1024, 3072)
D = Workload("dqn", "CartPole-v1", _DQN | {"hidden": (64, 64), "batch_size": 64}, 50, 200)
S = Workload("sac", "Pendulum-v1", _SAC | {"hidden": (256, 256), "batch_size": 256}, 10, 110)
T = replace(P, env="Pendulum-v1", in_torch=True)
S64 = Workload("sac", "Pendulum-v1", _SAC | {"hidden": (64, 64), "batch_size": 100}, 25, 150)
WORKLOADS = {"P": P, "T": T, "D": D, "S64": S64, "S": S}
TITLES = {
    "P": "P: PPO, CartPole",
    "T": "T: PPO, batched Pendulum",
    "D": "D: DQN, CartPole",
    "S64": "S64: SAC, Pendulum",
    "S": "S: SAC, Pendulum",
}

RECURRENT = replace(P, options=_PPO | {"recurrent": "lstm", "recurrent_size": 64, "sequence_length": 32})


def settled(workload):
    """With a warm-up after which briskrl's off-policy rounds have their full length, where that matters."""
    return replace(workload, warmup_steps=4200) if workload in (D, S64) else workload


def soft_q(examples):
    """The algorithm in `new_algorithm.py` of the folder `examples`, with that file's own settings."""
    return Workload(f"{examples / 'new_algorithm.py'}:SoftQ", "CartPole-v1", _COMMON, 64, 512)


# The settings of RL Baselines3 Zoo. DQN's buffer and warm-up are smaller, which changes no step's work.
ATARI_PPO = Workload(
    "ppo",
    PONG,
    _PPO | _FALLING | {"hidden": (), "lr": 2.5e-4, "clip": 0.1, "entropy_weight": 0.01},
    1024,
    0,
)
ATARI_DQN = Workload(
    "dqn",
    PONG,
    _DQN
    | {"hidden": (), "batch_size": 32, "buffer_size": 10_000, "update_every_steps": 4, "epsilon_end": 0.01},
    40,
    120,
)
TO_TARGET = Workload(
    "ppo",
    "CartPole-v1",
    _PPO
    | _FALLING
    | {"steps": 100_000, "rollout_steps": 32, "epochs": 20, "gamma": 0.98, "lam": 0.8, "lr": 1e-3}
    | {"eval_every_steps": 5120, "eval_episodes": 16},
    5120,
    0,
)


def many_copies(rollout_steps):
    options = {"num_envs": 128, "rollout_steps": rollout_steps, "eval_every_steps": 4096, "eval_episodes": 10}
    options["minibatch_size"] = min(256, 128 * rollout_steps)
    return Workload("ppo", Reacher, _PPO | options, 4096, 0)


def small_atari(algo):
    """6,000 steps fill the buffer and go most of the way round it again."""
    options = {
        "buffer_size": 3500,
        "batch_size": 16,
        "warmup_steps": 100,
        "update_every_steps": 40,
        "threads": 1,
    }
    return Workload(algo, PONG, _COMMON | options, 40, 400)


@dataclass(frozen=True)
class Goal:
    """A score to reach within `steps`. The peers get `zoo`, and briskrl has its preset."""

    algo: str
    env: str
    score: float
    steps: int
    eval_every_steps: int
    eval_episodes: int
    zoo: dict  # from the folder `hyperparams` of RL Baselines3 Zoo, as are the steps


_ZOO_LANDER = {"n_envs": 16, "n_steps": 1024, "batch_size": 64, "n_epochs": 4}
_ZOO_LANDER |= {"gamma": 0.999, "gae_lambda": 0.98, "ent_coef": 0.01}
PENDULUM_GOAL = Goal("sac", "Pendulum-v1", -200, 20_000, 500, 20, {"n_envs": 1, "learning_rate": 1e-3})
# One evaluation follows each of the peers' updates.
LANDER_GOAL = Goal("ppo", "LunarLander-v3", 200, 1_000_000, 16 * 1024, 10, _ZOO_LANDER)
