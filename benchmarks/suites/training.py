"""Whole training loops against Stable-Baselines3, TorchRL, Tianshou, RLtools, SBX and rejax."""

import importlib
import itertools
import time
from functools import partial

from benchmarks import busy, steppers
from benchmarks.tables import Row, Table, Turn, bound, ours, peer
from benchmarks.trainers import cold, isolated, workloads
from benchmarks.trainers.entry import training
from benchmarks.trainers.flatness import flatness
from benchmarks.trainers.workloads import ATARI_DQN, ATARI_PPO, TITLES, TO_TARGET, WORKLOADS, P, S, settled
from briskrl.machine import usable_cores

CORES = usable_cores()
BOTH = sorted({1, CORES})
SB3, TUNED_SB3 = "Stable-Baselines3", "Stable-Baselines3 tuned"
COMPILED = "`compile=True`"
WHOLE_PROGRAM = (
    "rejax compiles the environment, acting and learning into one program, and runs no Python between steps. That "
    "needs an environment written in JAX. briskrl calls the environment from Python at every step."
)
WHOLE_LOOP = (
    "RLtools compiles its whole training loop as C++ for the workload's network sizes. It enters Python only to step "
    "the environment."
)


def thread_count(n):
    return f"{n} thread{'s' * (n > 1)}"


def at(threads, side, name, library, workload, label="", quick=True, **options):
    """A variant for each number of `threads`."""
    return [
        side(name, training(library, workload, n, **options), thread_count(n) + label, quick) for n in threads
    ]


def briskrl(workload, **settings):
    return ours("briskrl", training("with_briskrl", workload, **settings))


def peers(workload, threads, sb3_threads=None, **options):
    return [
        *at(sb3_threads or threads, peer, SB3, "with_sb3", workload, validate=True, **options),
        *at(sb3_threads or threads, peer, TUNED_SB3, "with_sb3", workload, fused=True, **options),
        *at(threads, peer, "TorchRL", "with_torchrl", workload, **options),
        *at(threads, peer, "Tianshou", "with_tianshou", workload, **options),
    ]


def fastest_peers(workload, threads):
    """Each has a process of its own. They compile for long, so a quick run leaves them out."""
    variants = {"RLtools": threads, "SBX": BOTH, "rejax": BOTH}
    return [
        peer(name, isolated.training(f"with_{name.lower()}", workload, n), thread_count(n), quick=False)
        for name, counts in variants.items()
        for n in counts
    ]


def compiled_gain(speeds, startup_s):
    return {f"{COMPILED} to the default": f"{speeds[COMPILED] / speeds['briskrl']:.2f}x"}


def small(name, headline):
    workload = WORKLOADS[name]
    # Sharing out the products of a 64x64 network gains nothing, so there only Stable-Baselines3 and JAX try it.
    threads = BOTH if workload is S else [1]
    # Compiling takes TorchRL long, and gains it nothing on D.
    compiled_threads = {"P": [1], "S": [CORES]}.get(name, [])
    contenders = [
        briskrl(settled(workload)),
        ours(COMPILED, training("with_briskrl", settled(workload), compile=True), quick=False),
        *peers(workload, threads[-1:], sb3_threads=BOTH),
        *at(compiled_threads, peer, "TorchRL", "with_torchrl", workload, ", compiled", False, compiled=True),
        *fastest_peers(workload, threads),
    ]
    if not workload.in_torch:  # the floor steps Gymnasium's environments
        contenders += at(threads[-1:], bound, "floor with simulator", "floor", workload, simulator=True)
        contenders += at(threads[-1:], bound, "floor", "floor", workload)
    return Row(TITLES[name], contenders, derive=compiled_gain, headline=headline)


def on_busy_cores(name, build):
    contenders = [ours('`workers="auto"`', build(workers="auto")), bound("`workers=0`", build(workers=0))]
    return Row(name, contenders, during=busy.every_core, quick=False)


def collecting(**options):
    return partial(steppers.collector, steppers.Case(steppers.CARTPOLE), **options)


def atari(name, workload, **row):
    """The products are large, so the peer is fastest on every core."""
    layouts = [True, False] if workload.settings.num_envs > 1 else [False]
    in_float32 = training("with_briskrl", workload, precision="float32")
    contenders = [briskrl(workload), ours('`precision="float32"`', in_float32)]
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


def cold_start(goal, threads):
    """`threads` are the peers'. Their best are those of the table `small-networks` for networks of that size."""
    contenders = [
        ours("briskrl", cold.to_score("with_briskrl", goal)),
        peer(TUNED_SB3, cold.to_score("with_sb3", goal, threads)),
        peer("SBX", cold.to_score("with_sbx", goal, threads)),
    ]
    return Row(f"{goal.algo.upper()}, {goal.env}, to {goal.score}", contenders, quick=False)


TABLES = [
    Table(
        "small-networks",
        "Training with small networks",
        """Every library has the same networks, batch sizes and number of gradient steps. The time to compile and
to warm up is left out. The workloads are:

- **P**: PPO with rollouts of 8 environments x 128 steps, 4 epochs, minibatches of 256, and separate 64x64 tanh
  networks for the actor and the critic.
- **T**: P on Pendulum. briskrl steps `TorchPendulum(8)`, rejax its own Pendulum, and the others Gymnasium's.
- **D**: DQN with one environment, a 64x64 network, epsilon at 0.05, and a gradient step on 64 transitions after
  every step.
- **S64**: SAC with one environment, 64x64 networks, two critics, and a gradient step on 100 transitions after
  every step.
- **S**: S64 with 256x256 networks and batches of 256.

briskrl runs `train_iter`, with its defaults and with `compile=True`. On D and S64 it is timed from step 4,200,
because from then on it samples 64 batches at a time. Stable-Baselines3 runs `learn`, with its defaults and *tuned*.
Tuned means with fused Adam, and with the argument checks of `torch.distributions` off. TorchRL and Tianshou are
tuned in the same way, and run in minimal loops around their own collectors, buffers and losses. On P and S, TorchRL
is also tried with its update under `torch.compile`.

RLtools, SBX and rejax need an older Gymnasium, so each runs in its own process in a second Python environment. The
process takes turns with the other libraries, and is idle between its turns. Its thread count is set by limiting the
cores that it may use. The work of these three differs from the workload as follows:

- **RLtools** compiles C++ for each workload, with MKL, and steps Gymnasium's environment. It has no discrete
  actions. Its PPO does not clip gradients, and uses its fast approximation of tanh. Its SAC computes the target
  once for each critic.
- **SBX** has the loops of Stable-Baselines3 and updates in JAX. Its DQN does not clip gradients.
- **rejax** does not step Gymnasium. Its environments come from gymnax, are written in JAX, and are compiled together
  with the update. The comparable row is T, in which briskrl's environment is written in torch. rejax clips each
  element of a gradient and not its norm, and its DQN has a squared loss. Its time to sample a batch grows with the
  buffer's capacity, so it gets a buffer of 10,000 where the others have 100,000. A larger buffer makes it slower,
  and a smaller one faster.

The **floor** is the speed of the workload's matrix products alone, forward and backward, as calls of `torch.mm` with
preallocated outputs. The **floor with simulator** also steps the bare environment, in the same process. No library
that calls torch for each product can be faster than that. Compiled code avoids those calls, and so it can be.""",
        [
            small("P", "PPO, CartPole"),
            small("T", "PPO, batched Pendulum"),
            small("D", "DQN, CartPole"),
            small("S64", "SAC 64x64, Pendulum"),
            small("S", "SAC 256x256, Pendulum"),
        ],
        seconds=0.12,
        repeats=21,
        patience_s=240,
        reasons={
            ("[PD]:*", "rejax"): WHOLE_PROGRAM,
            ("S64:*", "rejax"): WHOLE_PROGRAM,
            ("*", "RLtools"): WHOLE_LOOP,
        },
    ),
    Table(
        "busy-cores",
        "With every core busy",
        """Other programs compete for the machine here: a process that runs a busy loop is pinned to each core, from
before the environments are made until the last turn. The collecting row runs `Collector` on 8 CartPoles, with a
plain function as the policy.""",
        [
            on_busy_cores(TITLES["P"], partial(training, "with_briskrl", P)),
            on_busy_cores("Collecting CartPole", collecting),
        ],
        seconds=0.5,
        repeats=11,
    ),
    Table(
        "atari-training",
        "Training on Atari",
        """The Nature CNN on 4x84x84 frames, each library behind its own Atari wrappers, with the settings of
RL Baselines3 Zoo. PPO has 8 environments x 128 steps, 4 epochs and minibatches of 256. DQN has one
environment, a buffer of 10,000, and an update on 32 transitions at every fourth step. By default, briskrl's
encoder computes in bfloat16 if the CPU has instructions for it. Stable-Baselines3 has no such setting.""",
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
        """PPO has the networks and epochs of workload P. The environment is written in NumPy, and its task is to
push a point to a goal. The time includes an evaluation of 10 episodes of 100 steps after every 4,096 steps. The
short rollouts show how much time a library spends on each rollout, whatever its length.""",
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
        "cold-start",
        "From a cold start to a score",
        """The time from launching Python until the policy first reaches the score, with imports and compiling
included. No compiled code is kept from an earlier run, by Numba or by JAX. The repeats are the seeds 0, 1 and 2.

The same code evaluates every library's deterministic policy, always on the same episodes, and its time is left out.
Pendulum has 20 episodes every 500 steps, and LunarLander 10 episodes every 16,384 steps. A run ends at its first
evaluation after 75 seconds. A peer that has not reached the score by then counts with the time that it had, so its
figure is a lower bound.

briskrl has its presets. The peers have the Zoo's settings, and the thread count that is best for them on networks of
that size: every core for SAC, and one for PPO. Stable-Baselines3 also has fused Adam, and the argument checks of
`torch.distributions` off. The networks and the number of updates differ, so this compares settings as well as code.""",
        [cold_start(workloads.PENDULUM_GOAL, CORES), cold_start(workloads.LANDER_GOAL, 1)],
        unit="s",
        repeats=3,
        patience_s=900,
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
