"""Sampling with hindsight, against the same buffer without it and against Stable-Baselines3."""

from functools import lru_cache, partial

import gymnasium as gym
import numpy as np

from benchmarks.tables import NotRun, Row, Table, ours, peer
from briskrl import ReplayBuffer, Rollout

BATCH, RELABELLED, ENVS, ACTIONS = 256, 205, 50, 4
SIZES = {"observation": 25, "achieved_goal": 3, "desired_goal": 3}
HINDSIGHT, PLAIN = "briskrl", "Plain, with `compute_reward`"


class Push(gym.Env):
    """The spaces and the reward of Gymnasium-Robotics' FetchPush."""

    observation_space = gym.spaces.Dict({key: gym.spaces.Box(0, 1, (size,)) for key, size in SIZES.items()})
    action_space = gym.spaces.Box(0, 1, (ACTIONS,))

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -(np.linalg.norm(achieved_goal - desired_goal, axis=-1) > 0.05).astype(np.float32)


@lru_cache(1)
def transitions(rows, episode):
    """`[steps, ENVS, ...]` arrays of episodes that are truncated after `episode` steps."""
    rng, steps = np.random.default_rng(0), rows // ENVS
    obs = {key: rng.random((steps + 1, ENVS, size), np.float32) for key, size in SIZES.items()}
    truncated = np.zeros((steps, ENVS), bool)
    truncated[episode - 1 :: episode] = True
    return {
        "obs": {key: x[:-1] for key, x in obs.items()},
        "action": rng.random((steps, ENVS, ACTIONS), np.float32),
        "reward": Push().compute_reward(obs["achieved_goal"][1:], obs["desired_goal"][1:], {}),
        "next_obs": {key: x[1:] for key, x in obs.items()},
        "terminated": np.zeros_like(truncated),
        "truncated": truncated,
    }


def filled(rows, episode, n_step):
    buffer = ReplayBuffer(rows, n_step=n_step, seed=0)
    buffer.add(Rollout.from_arrays(**transitions(rows, episode)))
    return buffer


def with_hindsight(rows, episode, n_step, stack, device=None):
    buffer, env = filled(rows, episode, n_step), Push()
    return lambda: buffer.sample(BATCH, device, hindsight=env) and 1


def plain(rows, episode, n_step, stack):
    buffer, env = filled(rows, episode, n_step), Push()
    achieved, desired = np.random.default_rng(0).random((2, RELABELLED * n_step, 3), np.float32)

    def work():
        buffer.sample(BATCH)
        env.compute_reward(achieved, desired, {})
        return 1

    return work


def sb3(rows, episode, n_step, stack):
    import torch
    from stable_baselines3 import HerReplayBuffer
    from stable_baselines3.common.vec_env import DummyVecEnv

    if n_step > 1:
        raise NotRun("its HerReplayBuffer has no n-step returns")
    torch.set_num_threads(1)
    buffer = HerReplayBuffer(
        rows, Push.observation_space, Push.action_space, DummyVecEnv([Push]), "cpu", ENVS
    )
    data = transitions(rows, episode)
    for t, done in enumerate(data["truncated"]):
        obs, next_obs = ({key: x[t] for key, x in data[name].items()} for name in ("obs", "next_obs"))
        buffer.add(obs, next_obs, data["action"][t], data["reward"][t], done, [{}] * ENVS)
    return lambda: buffer.sample(BATCH) and 1


def cost(medians, _):
    both = {HINDSIGHT, PLAIN} <= medians.keys()
    return {"Cost against plain": f"{medians[HINDSIGHT] / medians[PLAIN]:.2f}x"} if both else {}


def row(rows, episode, n_step=1):
    shape = rows, episode, n_step
    contenders = [
        ours(HINDSIGHT, partial(with_hindsight, *shape)),
        ours("As tensors", partial(with_hindsight, *shape, device="cpu")),
        ours(PLAIN, partial(plain, *shape)),
        peer("Stable-Baselines3", partial(sb3, *shape)),
    ]
    name = f"{rows:,} transitions, episodes of {episode:,}" + f", `n_step={n_step}`" * (n_step > 1)
    return Row(name, contenders, derive=cost, quick=rows < 1_000_000)


TABLES = [
    Table(
        "hindsight",
        "Sampling with hindsight",
        """The time to sample a batch of 256 on one thread, with 80% of the transitions given a new goal. The spaces
and the reward are those of FetchPush: an observation has 25 numbers, a goal 3 and an action 4. The plain column
samples the same buffer without hindsight, and calls `compute_reward` once on as many steps as hindsight does.
Stable-Baselines3's `HerReplayBuffer` returns tensors.""",
        [row(10_000, 50), row(100_000, 50), row(1_000_000, 50), row(100_000, 1000), row(100_000, 50, 3)],
        unit="µs",
        seconds=0.02,
    )
]
