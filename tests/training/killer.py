"""Trains each workload twice: unbroken, and under repeated SIGKILL. Prints where the kills fell, as JSON.

python tests/training/killer.py FOLDER KILLS SEED

Each attempt is a fork of this process, which spares it the import of torch.
"""

import json
import multiprocessing
import random
import sys
import time
from pathlib import Path

import torch

import briskrl

COMMON = {"workers": 0, "progress": False, "device": "cpu", "hidden": (16,), "eval_episodes": 1}
REPLAY = {"warmup_steps": 40, "batch_size": 8, "updates_per_round": 1, "update_every_steps": 8, "num_envs": 2}
# The algorithm, the environment, the steps between checkpoints, and other settings.
WORKLOADS = [
    ("ppo", "Pendulum-v1", 96, {"num_envs": 2, "rollout_steps": 16, "epochs": 1, "recurrent": "gru"}),
    ("dqn", "CartPole-v1", 96, REPLAY | {"buffer_size": 300, "prioritized": True, "target_every_updates": 5}),
    ("sac", "Pendulum-v1", 48, REPLAY | {"buffer_size": 300, "normalize_obs": True}),
]


def attempt(folder, algo, env, settings):
    if (folder / "run.json").exists():
        briskrl.resume(folder, progress=False)
    else:
        briskrl.train(algo, env, run_dir=folder, **settings)


def newest(folder):
    return max((folder / "checkpoints").glob("*-steps-*"), default=None)


def main(root, kills, seed):
    torch.set_num_threads(1)  # OpenMP hangs in the fork of a process in which it has started threads.
    rng, report = random.Random(seed), {}
    for algo, env, every, settings in WORKLOADS:
        settings = (
            settings | COMMON | {"seed": seed, "steps": every * 2 * kills, "checkpoint_every_steps": every}
        )
        settings |= {"log_every_steps": every // 3, "eval_every_steps": every * 4}
        attempt(root / algo / "unbroken", algo, env, settings)
        folder, report[algo] = root / algo / "killed", []
        partial = folder / "checkpoints" / "partial"
        while True:
            before, kill = newest(folder), len(report[algo])
            child = multiprocessing.get_context("fork").Process(
                target=attempt, args=(folder, algo, env, settings)
            )
            child.start()
            if kill < kills:
                # The first falls around the start. The others follow a new checkpoint, so that the run gets on.
                while kill and child.is_alive() and newest(folder) == before:
                    time.sleep(0.001)
                while kill % 2 and child.is_alive() and not partial.exists():
                    time.sleep(0.0001)
                time.sleep(rng.uniform(0, 0.003 if kill % 2 else 0.04))
                child.kill()
            child.join()
            if child.exitcode == 0:
                break
            assert child.exitcode == -9, child.exitcode
            report[algo].append("checkpoint" if partial.exists() else "training")
    print(json.dumps(report))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
