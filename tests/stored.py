"""What the tests of stored runs share."""

import csv
from pathlib import Path

import numpy as np
import safetensors.numpy

EXAMPLES = Path(__file__).parent.parent / "examples"
QUICK = {"workers": 0, "progress": False, "device": "cpu", "hidden": (8,)}
PPO = QUICK | {"num_envs": 2, "rollout_steps": 16, "epochs": 1}  # rounds of 32 steps


def checkpoints(folder):
    return sorted((folder / "checkpoints").glob("*-steps-*"))


def tensors(folder):
    """The bytes of every tensor in the latest checkpoint: weights, optimisers, statistics and generators."""
    stored = safetensors.numpy.load_file(checkpoints(folder)[-1] / "tensors.safetensors")
    return {name: array.tobytes() for name, array in stored.items()}


def weights(agent):
    return np.concatenate([x.flatten().numpy() for x in agent.policy.module.state_dict().values()]).tobytes()


def rows(folder):
    """The metrics, apart from the clock."""
    with (folder / "metrics.csv").open(newline="", encoding="utf-8") as file:
        return [
            {key: float(x) for key, x in row.items() if x and key != "seconds"}
            for row in csv.DictReader(file)
        ]


class Crash(Exception):
    pass


def crash_at(steps, callback=None):
    """A callback that ends the run with no checkpoint, as a kill would."""

    def crash(run):
        if run.agent.steps >= steps:
            raise Crash
        if callback:
            callback(run)

    return crash
