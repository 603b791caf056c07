"""Whole training loops against Stable-Baselines3, TorchRL and Tianshou."""

import importlib
import itertools
import time
from functools import partial

from benchmarks.tables import Row, Table, Turn, bound, ours, peer
from benchmarks.trainers import compiling, workloads
from benchmarks.trainers.entry import training
from benchmarks.trainers.flatness import flatness
from benchmarks.trainers.workloads import ATARI_DQN, ATARI_PPO, TO_TARGET, D, P, S
from briskrl.machine import usable_cores

CORES = usable_cores()
BOTH = sorted({1, CORES})
SB3, TUNED_SB3 = "Stable-Baselines3", "Stable-Baselines3 tuned"
COMPILED = "`compile=True`"
SMALL = {"P: PPO, CartPole": P, "D: DQN, CartPole": D, "S: SAC, Pendulum": S}
ATARI = {"PPO, Pong": ATARI_PPO, "DQN, Pong": ATARI_DQN}


def at(threads, side, name, library, workload, label="", quick=True, **options):
    """A variant for each number of `threads`."""
    return [
        side(name, training(library, workload, n, **options), f"{n} thread{'s' * (n > 1)}{label}", quick)
        for n in threads
    ]


def briskrl(workload, **settings):
    return ours("briskrl", training("with_briskrl", workload, **settings))


def peers(workload, threads, **options):
    return [
        *at(threads, peer, SB3, "with_sb3", workload, validate=True, **options),
        *at(threads, peer, TUNED_SB3, "with_sb3", workload, fused=True, **options),
        *at(threads, peer, "TorchRL", "with_torchrl", workload, **options),
        *at(threads, peer, "Tianshou", "with_tianshou", workload, **options),
    ]


def compiled_gains(speeds, startup_s):
    gains = (f"{speeds[COMPILED] / speeds[name]:.2f}x" for name in (SB3, TUNED_SB3, "TorchRL"))
    return {f"Compiled, against {SB3} / tuned / TorchRL": " / ".join(gains)}


def small(name, workload):
    # Compiling gains TorchRL nothing on D, and is too slow to do for each number of threads.
    compiled_threads = {"ppo": [1], "dqn": [], "sac": [CORES]}[workload.algo]
    contenders = [
        briskrl(workload),
        ours(COMPILED, training("with_briskrl", workload, compile=True), quick=False),
        *peers(workload, BOTH),
        *at(compiled_threads, peer, "TorchRL", "with_torchrl", workload, ", compiled", False, compiled=True),
        *at(BOTH, bound, "floor with simulator", "floor", workload, simulator=True),
        *at(BOTH, bound, "floor", "floor", workload),
    ]
    return Row(name, contenders, derive=compiled_gains, headline=name.partition(": ")[2])


def atari(name, workload, **row):
    """The products are large, so the peer is fastest on every core."""
    layouts = [True, False] if workload.settings.num_envs > 1 else [False]
    contenders = [briskrl(workload)]
    for processes in layouts:
        label = ", subprocesses" * processes
        contenders += at([CORES], peer, SB3, "with_sb3", workload, label, validate=True, processes=processes)
        contenders += at(
            [CORES], peer, TUNED_SB3, "with_sb3", workload, label, fused=True, processes=processes
        )
    return Row(name, contenders, **row)


def many_copies(rollout_steps):
    workload = workloads.many_copies(rollout_steps)
    return Row(f"`rollout_steps={rollout_steps}`", [briskrl(workload), *peers(workload, [1])])


def to_target(library):
    def build(stack):
        import torch

        train = importlib.import_module(f"benchmarks.trainers.{library}").to_target
        torch.set_num_threads(1)
        torch.distributions.Distribution.set_default_validate_args(False)
        train(TO_TARGET, seed=0, score=0)  # ends at its first evaluation, with every import done
        seeds = itertools.count()

        def measure(_):
            start = time.perf_counter()
            if train(TO_TARGET, seed=next(seeds), score=475) >= TO_TARGET.settings.steps:
                raise RuntimeError("A seed did not reach the score.")
            return time.perf_counter() - start

        return Turn(measure)

    return build


def on_cuda(name, workload):
    graphs = training("with_briskrl", workload, device="cuda", cuda_graphs=True)
    others = peers(workload, [1], device="cuda")[: 2 if workload.env == workloads.PONG else None]
    return Row(name, [ours("`cuda_graphs=True`", graphs), briskrl(workload, device="cuda"), *others])


TABLES = [
    Table(
        "small-networks",
        "Training with small networks",
        """Steady-state speed, with the same networks, batches, updates and gradient clipping in every
library.

- **P**: 8 environments x 128 steps, 4 epochs, minibatches of 256, and separate 64x64 tanh networks.
- **D**: one environment, 64x64, and an update on 64 transitions at every step.
- **S**: one environment, 256x256, two critics, and an update on 256 transitions at every step.

briskrl runs `train_iter`, as it ships and with `compile=True`. Stable-Baselines3 runs `learn`, as it
ships and *tuned*: with fused Adam, and with the argument checks of `torch.distributions` off.
TorchRL and Tianshou are tuned likewise, in bare loops around their own collectors, buffers and losses.
On P and S, TorchRL also runs with its update under `torch.compile`.

The **floor** is the workload's matrix products alone,
forward and backward, as `torch.mm` into outputs that exist. *With simulator* adds the bare environment's
steps, in the same process. S is mostly those products, so there the floor bounds any gain over a peer.""",
        [small(*item) for item in SMALL.items()],
        seconds=0.15,
        repeats=15,
        patience_s=240,
    ),
    Table(
        "compiling",
        "What compiling costs",
        "`compile=True` in a new process with an empty cache, taking turns with the eager run.",
        [Row(name, measure=partial(compiling.cost, each), quick=False) for name, each in SMALL.items()],
        patience_s=240,
    ),
    Table(
        "atari-training",
        "Training on Atari",
        """The Nature CNN on 4x84x84 frames, each library behind its own Atari wrappers, with the settings of
RL Baselines3 Zoo. PPO has 8 environments x 128 steps, 4 epochs and minibatches of 256. DQN has one
environment, a buffer of 10,000, and an update on 32 transitions at every fourth step.""",
        [
            atari("PPO, Pong", ATARI_PPO, headline="PPO, Pong", repeats=3, quick=False),
            atari("DQN, Pong", ATARI_DQN),
        ],
        seconds=0.2,
        repeats=11,
    ),
    Table(
        "many-copies",
        "Training on 128 copies of a custom environment",
        """PPO with P's networks and epochs on a point that is pushed to a goal, written in NumPy. The time
includes an evaluation of 10 episodes of 100 steps after every 4,096 steps. Short rollouts show a library's
fixed cost a round.""",
        [many_copies(1), many_copies(16)],
        repeats=5,
    ),
    Table(
        "time-to-score",
        "Time to a score",
        """From making the environments until an evaluation of 16 episodes, held every 5,120 steps, has a mean
return of 475. Both libraries have the settings of RL Baselines3 Zoo and one thread. Each repeat is another
seed, from 0. The steps that a seed needs vary several times over, so the spread is mostly luck.""",
        [
            Row(
                "PPO, CartPole",
                [
                    ours("briskrl", to_target("with_briskrl")),
                    peer(TUNED_SB3, to_target("with_sb3")),
                ],
                quick=False,
            )
        ],
        unit="s",
        repeats=9,
    ),
    Table(
        "cuda-training",
        "Training on CUDA",
        "The same workloads, with every library's networks on the GPU.",
        [on_cuda(*item) for item in (SMALL | ATARI).items()],
        repeats=5,
    ),
    Table(
        "flatness",
        "Speed and memory along a run",
        """A run's last tenth takes turns with the first tenth of a twin. The runs on Pong have one thread and
a buffer of 3,500, which is full by the sixth tenth.""",
        [
            Row("P, 300,000 steps", measure=partial(flatness, P, 300_000)),
            *(
                Row(
                    f"{name}, Pong, 6,000 steps", measure=partial(flatness, workloads.small_atari(algo), 6000)
                )
                for name, algo in {"DQN": "dqn", "Rainbow": "rainbow", "Discrete SAC": "discrete_sac"}.items()
            ),
        ],
        patience_s=240,
        default=False,
    ),
]
