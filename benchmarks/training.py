"""Steady-state training speed against Stable-Baselines3, on the same work and the same number of updates.

python benchmarks/training.py P [--compile] [--seconds 2] [--repeats 5]
python benchmarks/training.py P --flatness STEPS
"""

import argparse
import os
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import psutil
import torch
from timing import interleave, machine, rate, table

from briskrl.machine import usable_cores
from briskrl.training.run import Run


@dataclass(frozen=True)
class Workload:
    algo: str
    env: str
    ours: dict
    theirs: dict
    round_steps: int  # how many steps the peer takes between looks at the clock
    warmup_steps: int


# One update a step after 100 steps, which is the peer's own warm-up.
_EVERY_STEP = {
    "num_envs": 1,
    "warmup_steps": 100,
    "update_every_steps": 1,
    "updates_per_round": 1,
    "n_step": 1,
    "gamma": 0.99,
    "activation": "relu",
    "prioritized": False,
    "normalize_obs": False,
}

# Every setting that changes the work is spelled out, so that a change of presets cannot change a workload.
WORKLOADS = {
    "P": Workload(
        "ppo",
        "CartPole-v1",
        ours={
            "num_envs": 8,
            "rollout_steps": 128,
            "epochs": 4,
            "minibatch_size": 256,
            "hidden": (64, 64),
            "activation": "tanh",
            "lr": 3e-4,
            "gamma": 0.99,
            "lam": 0.95,
            "entropy_weight": 0.0,
            "normalize_obs": False,
            "normalize_returns": False,
        },
        theirs={"n_steps": 128, "n_epochs": 4, "batch_size": 256},
        round_steps=1024,
        warmup_steps=4096,
    ),
    "D": Workload(
        "dqn",
        "CartPole-v1",
        ours=_EVERY_STEP
        | {
            "hidden": (64, 64),
            "batch_size": 64,
            "lr": 1e-4,
            "max_grad_norm": 10,
            "double": False,
            "dueling": False,
            "target_every_updates": 250,
            "epsilon_share": 0,
        },
        theirs={
            "batch_size": 64,
            "train_freq": 1,
            "target_update_interval": 250,
            "exploration_fraction": 1e-9,
        },
        round_steps=200,
        warmup_steps=400,
    ),
    "S": Workload(
        "sac",
        "Pendulum-v1",
        ours=_EVERY_STEP | {"hidden": (256, 256), "batch_size": 256, "lr": 3e-4, "critics": 2, "tau": 0.005},
        theirs={"batch_size": 256},
        round_steps=25,
        warmup_steps=125,
    ),
    # For --flatness alone, so they have no peer. 8,000 steps fill the buffer and go round it once more.
    **{
        f"{algo}-atari": Workload(
            algo,
            "PongNoFrameskip-v4",
            ours={
                "buffer_size": 3500,
                "batch_size": 16,
                "warmup_steps": 100,
                "update_every_steps": 40,
                "threads": 1,
            },
            theirs={},
            round_steps=0,
            warmup_steps=400,
        )
        for algo in ("dqn", "rainbow", "discrete_sac")
    },
}


def ours(workload, stack, **settings):
    """A function that does one round, and returns its steps."""
    run = stack.enter_context(
        Run(workload.algo, workload.env, device="cpu", **{"steps": 1e9} | workload.ours | settings)
    )

    def work():
        before = run.agent.steps
        run.advance()
        return run.agent.steps - before

    return work


def theirs(workload, threads):
    import stable_baselines3
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.logger import Logger

    envs = make_vec_env(workload.env, workload.ours["num_envs"], seed=0)
    model = getattr(stable_baselines3, workload.algo.upper())(
        "MlpPolicy", envs, seed=0, device="cpu", **workload.theirs
    )
    model.set_logger(Logger(None, []))

    def work():
        before = model.num_timesteps
        torch.set_num_threads(threads)
        model.learn(workload.round_steps, reset_num_timesteps=False, log_interval=None)
        torch.set_num_threads(usable_cores())
        return model.num_timesteps - before

    return work


def do(work, steps):
    """The seconds that `steps` steps take."""
    start = time.perf_counter()
    while steps > 0:
        steps -= work()
    return time.perf_counter() - start


def compare(workload, seconds, repeats, compiled):
    with ExitStack() as stack:
        # An empty cache, so that the time to compile is that of a first run.
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = stack.enter_context(tempfile.TemporaryDirectory())
        peers = {f"Stable-Baselines3, threads={n}": theirs(workload, n) for n in sorted({1, usable_cores()})}
        contenders = peers | {
            "briskrl": ours(workload, stack),
            "briskrl, workers=0": ours(workload, stack, workers=0),
        }
        if compiled:
            contenders["briskrl, compile=True"] = ours(workload, stack, compile=True)
        warmups = {name: do(work, workload.warmup_steps) for name, work in contenders.items()}
        speeds = interleave(
            {name: partial(rate, work, seconds) for name, work in contenders.items()}, repeats, "briskrl"
        )
    best = max(speeds[name] for name in peers)
    rows = [[name, f"{speed:,.0f}", f"{speed / best:.2f}x"] for name, speed in speeds.items()]
    print(table(["", "steps/s", "against the peer's best"], rows))
    if compiled:
        cost = warmups["briskrl, compile=True"] - warmups["briskrl"]
        gain = 1 / speeds["briskrl"] - 1 / speeds["briskrl, compile=True"]
        repaid = f"is repaid after {cost / gain:,.0f} steps" if gain > 0 else "is never repaid"
        print(f"\nCompiling takes {cost:.1f} s, which {repaid}.")


def flatness(workload, steps):
    """A run's last tenth takes turns with the first tenth of its twin, so that the machine's drift hits both."""
    with ExitStack() as stack:
        old, young = (ours(workload, stack, steps=steps + workload.warmup_steps) for _ in range(2))
        for work in (old, young):
            do(work, workload.warmup_steps)
        memory = []
        for _ in range(9):
            do(old, steps / 10)
            memory.append(f"{psutil.Process().memory_info().rss / 1e6:,.1f}")
        turns = {"first": partial(rate, young, 0), "last": partial(rate, old, 0)}
        first, last = interleave(turns, max(int(steps / 10 / young()), 1), against="first").values()
    print(
        table(
            ["steps/s, first tenth", "last tenth", "ratio"],
            [[f"{first:,.0f}", f"{last:,.0f}", f"{last / first:.2f}"]],
        )
    )
    print("\nMB after each of the first nine tenths:", ", ".join(memory))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--compile", action="store_true")
    parser.add_argument(
        "--flatness", type=float, metavar="STEPS", help="speed and memory in each tenth of a run"
    )
    args = parser.parse_args()
    for name in args.workloads:
        print(f"\nWorkload {name}\n")
        if not args.flatness and not WORKLOADS[name].theirs:
            parser.error(f"{name} has no peer to compare with. Add --flatness 8000.")
        if args.flatness:
            flatness(WORKLOADS[name], args.flatness)
        else:
            compare(WORKLOADS[name], args.seconds, args.repeats, args.compile)
    print(f"\n{machine('torch', 'gymnasium', 'stable-baselines3')}")


if __name__ == "__main__":
    main()
