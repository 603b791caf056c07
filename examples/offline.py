"""Learns to swing up a pendulum from recorded episodes, half of them random, with no step of its own."""

import numpy as np

import briskrl


def expert(obs):
    """Pumps energy in until the pendulum could reach the top, and balances it there."""
    cos, sin, speed = obs.T
    angle = np.arctan2(sin, cos)
    missing_energy = 15 * (1 - cos) - speed**2 / 2
    torque = np.where(cos > 0.85, -10 * angle - 2 * speed, missing_energy * np.sign(speed))
    return torque.clip(-2, 2)[:, None]


def record(episodes=200, seed=0):
    buffer = briskrl.ReplayBuffer(200 * episodes)
    with briskrl.Collector(
        "Pendulum-v1", steps=200, num_envs=episodes // 2, workers=0, seed=seed
    ) as collector:
        for collector.policy in (None, expert):
            buffer.add(next(collector))
    return buffer


if __name__ == "__main__":
    dataset = record()  # dataset.save("pendulum.zip") gives a file that dataset= takes too
    print("Dataset: mean return", np.mean([episode.reward.sum() for episode in dataset.episodes()]))
    agent = briskrl.train("iql", "Pendulum-v1", steps=6000, dataset=dataset)  # steps are updates here
    print("Trained:", briskrl.evaluate(agent, "Pendulum-v1", episodes=10))
