"""A simulator that can be saved, a network and a curriculum. Stop it at any moment, and run it again to go on.

From a shell, with F=examples/curriculum.py:

    briskrl train ppo $F:Docking --network $F:network --callback $F:curriculum --run-dir runs/docking
    briskrl resume runs/docking --env $F:Docking --network $F:network --callback $F:curriculum
    briskrl export runs/docking docking.onnx --network $F:network
"""

from pathlib import Path

import gymnasium as gym
import numpy as np
from torch import nn

import briskrl


class Docking(gym.Env):
    """Steer to within 0.1 of the origin in 20 steps, from a point `distance` away."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = gym.spaces.Box(-0.1, 0.1, (2,), np.float32)
    distance = 1.0  # the whole task, which is what evaluation sees

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        angle = self.np_random.uniform(0, 2 * np.pi)
        self.position, self.steps = self.distance * np.array([np.cos(angle), np.sin(angle)]), 0
        return self.position.astype(np.float32), {}

    def step(self, action):
        self.position, self.steps = self.position + action, self.steps + 1
        docked = bool(np.linalg.norm(self.position) < 0.1)
        info = {"distance": self.distance}
        return self.position.astype(np.float32), float(docked), docked, self.steps == 20, info

    # With these two, a resumed run goes on in the middle of its episodes. np_random is saved anyway.
    def state_dict(self):
        return {"position": self.position, "steps": self.steps}

    def load_state_dict(self, state):
        self.position, self.steps = state["position"], state["steps"]


def network(obs_space, action_space):
    return nn.Sequential(nn.Linear(2, 32), nn.GELU())


def curriculum(run):
    """Starts near the dock, and moves out whenever most episodes succeed."""
    level = run.user_state.get("level", 0)
    if level == 0 or (level < 10 and run.metrics.get("return", 0) > 0.5):
        run.user_state["level"] = level + 1
        run.envs.set_attr("distance", (level + 1) / 10)


if __name__ == "__main__":
    folder, own = Path("runs/docking"), {"env": Docking, "network": network, "callback": curriculum}
    if (folder / "run.json").exists():
        agent = briskrl.resume(folder, **own)
    else:
        agent = briskrl.train(
            "ppo", steps=20_000, run_dir=folder, rollout_steps=64, info_keys=["distance"], **own
        )
    print("Trained:", briskrl.evaluate(agent, Docking))
    briskrl.export(agent, folder / "policy.onnx")
