"""What the compiled step gives to users' own code, and what it costs in time and memory."""

from dataclasses import replace
from functools import partial

from benchmarks.runner import ROOT
from benchmarks.tables import Row, Table, bound, ours
from benchmarks.trainers import compiling
from benchmarks.trainers.entry import training
from benchmarks.trainers.flatness import memory_growth
from benchmarks.trainers.workloads import RECURRENT, TITLES, WORKLOADS, D, settled, soft_q

DEFAULT, PLAIN = "default", "`jit=False`"
SMALL_BUFFER = replace(D, options=D.options | {"buffer_size": 10_000})


def own_code(name):
    build = partial(training, "with_encoder", settled(WORKLOADS[name]))
    return Row(
        TITLES[name], [ours("own class and encoder", build(own=True)), bound("built-in", build(own=False))]
    )


def against_plain(name, workload):
    def gain(speeds, startup_s):
        return {"Gain": f"{speeds[DEFAULT] / speeds[PLAIN]:.2f}x"}

    build = partial(training, "with_briskrl", workload)
    return Row(name, [ours(DEFAULT, build()), ours(PLAIN, build(jit=False))], derive=gain)


TABLES = [
    Table(
        "own-code",
        "Your own class and encoder",
        """These are the workloads of `small-networks`, with an encoder of width 64 before the hidden layers. The
first column trains an empty subclass of the algorithm, and its encoder is a custom module that calls `Linear`,
`LayerNorm` and `GELU`. The second column trains the built-in class, and its encoder is a `Sequential` of `Linear`
and `ReLU`.""",
        [own_code(name) for name in ("P", "D", "S64")],
        seconds=0.15,
        repeats=11,
    ),
    Table(
        "changed-ppo",
        "A changed PPO",
        """`examples/change_ppo.py` adds an encoder, an auxiliary loss and AdamW to PPO. It and plain PPO each train
for 100,000 steps on CartPole with the preset, and are timed from launching Python until the process ends. They take
turns, five launches of each.""",
        [Row("PPO, CartPole", measure=compiling.changed_ppo, quick=False)],
        patience_s=400,
    ),
    Table(
        "plain-torch",
        "Against plain torch",
        """Recurrent PPO is workload P with `recurrent="lstm"`: a cell of width 64, trained on sequences of 32
steps. Soft Q-learning is the algorithm in `examples/new_algorithm.py`, on CartPole with that file's settings.""",
        [
            against_plain("Recurrent PPO", RECURRENT),
            against_plain("Soft Q-learning", soft_q(ROOT / "examples")),
        ],
        seconds=0.15,
        repeats=11,
        patience_s=240,
    ),
    Table(
        "compiling",
        "What compiling costs",
        """Each run stops just after its first gradient steps, and is timed from launching Python until the process
ends. Launches with the default and with `jit=False` take turns, three of each. Compiled code is not kept on disk,
so every launch compiles again. The last column is the length of a run at which compiling has paid for itself. It is
computed from the extra seconds and the two speeds in steady state.""",
        [
            Row(TITLES[name], measure=partial(compiling.cost, name), quick=False)
            for name in ("P", "D", "S64", "S")
        ],
        patience_s=240,
    ),
    Table(
        "memory",
        "Memory over a million steps",
        """The resident memory of the training process. The buffer holds 10,000 transitions, so it is full long
before the first reading. Growth is from the first reading to the last.""",
        [Row(TITLES["D"], measure=partial(memory_growth, SMALL_BUFFER, 1_000_000), quick=False)],
        patience_s=1800,
        default=False,
    ),
]
