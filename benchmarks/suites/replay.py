"""Each storage and sampler against TorchRL, Tianshou and cpprb."""

from functools import partial

from benchmarks.parts import growth
from benchmarks.parts.buffers import BATCH, OBS, Briskrl, Cpprb, Tianshou, TorchRL, transitions
from benchmarks.tables import Row, Table, ours, peer

ROWS = {"array": 1_000_000, "memmap": 1_000_000, "list": 100_000}
SAMPLERS = "uniform", "without_replacement", "prioritized"
EPOCH_ROWS = 100 * BATCH


def adding(kind, storage, sampler, stack, envs=32):
    add = kind(stack, EPOCH_ROWS, storage, sampler).adder(transitions(1, envs))

    def work():
        add()
        return 1

    return work


def sampling(kind, storage, sampler, stack, rows=None, batch=BATCH):
    rows = rows or ROWS[storage]
    buffer = kind(stack, rows, storage, sampler, batch)
    buffer.fill(transitions(rows))
    assert buffer.sample().shape == (batch, OBS)

    def work():
        buffer.sample()
        return 1

    return work


def iterating(kind, storage, sampler, stack):
    buffer = kind(stack, EPOCH_ROWS, storage, "without_replacement" if kind is TorchRL else sampler)
    buffer.fill(transitions(EPOCH_ROWS))
    assert sum(map(len, buffer.epoch())) == EPOCH_ROWS
    return lambda: sum(1 for _ in buffer.epoch())


def on_one_thread(build, stack):
    import torch

    torch.set_num_threads(1)
    return build(stack)


def row(name, job, storage, sampler, headline="", **options):
    def enter(side, name, kind):
        return side(name, partial(on_one_thread, partial(job, kind, storage, sampler, **options)))

    contenders = [enter(ours, "briskrl", Briskrl)]
    if job is not adding:
        contenders.append(enter(ours, "As tensors", partial(Briskrl, device="cpu")))
    contenders += [
        enter(peer, *x) for x in {"TorchRL": TorchRL, "Tianshou": Tianshou, "cpprb": Cpprb}.items()
    ]
    return Row(name, contenders, headline=headline, quick=storage == "array" or sampler == "uniform")


def label(storage, sampler):
    return f"{storage}, {sampler.replace('_', ' ')}"


PAIRS = [(storage, sampler) for storage in ROWS for sampler in SAMPLERS]
timed = partial(Table, unit="µs", seconds=0.015)

MAKES_LINKS = (
    "The peer copies each column to the next rows. briskrl first checks the rollout, and links each step to the one "
    "before it in its stream, which lets it store each observation once. Most of that is a fixed cost of the call."
)
FOLLOWS_LINKS = (
    "On a small batch the fixed cost of a call decides. The peer is compiled and indexes five columns, where briskrl "
    "also finds each successor and gives discounts, weights and ids."
)

TABLES = [
    timed(
        "replay-sample",
        "Replay: sampling",
        """A batch of 256 from a million transitions of 17 observations and 6 actions, or from 100,000 in a
list, on one thread. Prioritized rows include setting the batch's priorities. TorchRL gives tensors, and the
other peers arrays. The last two rows are the call of an off-policy loop: 64 of 10,000 transitions.""",
        [
            *(
                row(label(*pair), sampling, *pair, "Prioritized replay" * (pair == ("array", "prioritized")))
                for pair in PAIRS
            ),
            *(
                row(f"{label('array', x)}, batch of 64", sampling, "array", x, rows=10_000, batch=64)
                for x in ("uniform", "prioritized")
            ),
        ],
        reasons={("*batch of 64", "cpprb"): FOLLOWS_LINKS},
    ),
    timed(
        "replay-add",
        "Replay: adding",
        "One step of 32 environments, or in the last two rows of one, into a buffer of 25,600.",
        [
            *(row(label(*pair), adding, *pair) for pair in PAIRS),
            *(
                row(f"{label('array', x)}, one environment", adding, "array", x, envs=1)
                for x in ("uniform", "prioritized")
            ),
        ],
        reasons={("*", "cpprb"): MAKES_LINKS, ("*one environment", "Tianshou"): MAKES_LINKS},
    ),
    timed(
        "replay-iterate",
        "Replay: iterating",
        """One shuffled pass over 25,600 transitions, by the batch of 256. A pass is the same whatever the
sampler.""",
        [row(storage, iterating, storage, "uniform") for storage in ROWS],
        repeats=9,
        reasons={
            ("*", "cpprb"): "It slices one shuffled copy of the whole buffer, which doubles its memory."
        },
    ),
    Table(
        "replay-growth",
        "Replay: cost as the buffer grows",
        "A bare `take` of the same data shows what cache misses alone explain.",
        [
            Row(name, measure=partial(growth.growth, make))
            for name, make in {
                "Bare `take`": growth.bare_take,
                "Uniform `sample`": partial(growth.sampling, "uniform"),
                "Prioritized `sample` and update": partial(growth.sampling, "prioritized"),
                "Uniform `add` of 32 steps": partial(growth.adding, "uniform"),
                "Prioritized `add` of 32 steps": partial(growth.adding, "prioritized"),
            }.items()
        ],
    ),
    Table(
        "replay-memory",
        "Replay: memory on Atari",
        "The growth of the process's resident memory, for stacks of 4x84x84 bytes with priorities and 3-step returns.",
        [Row("Breakout", measure=growth.atari_memory)],
        default=False,
    ),
]
