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
    "The peer only copies each field to its next rows. briskrl first checks the rollout. It then links each step to "
    "the previous step of the same environment, so that it can store each observation once. Most of that time is "
    "spent once for each call."
)
FOLLOWS_LINKS = (
    "With a small batch, most of the time is the fixed cost of a call. The peer is compiled and indexes five arrays. "
    "briskrl also looks up each next observation, and returns discounts, weights and ids."
)

TABLES = [
    timed(
        "replay-sample",
        "Replay: sampling",
        """The time to sample a batch of 256 on one thread. The buffer holds a million transitions, or 100,000 with
list storage. An observation has 17 numbers, and an action 6. The prioritized rows include setting the batch's
priorities. TorchRL returns tensors, and the other peers return arrays. The last two rows sample 64 of 10,000
transitions, as a small off-policy run does.""",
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
        """The time to add one step of 32 environments to a buffer of 25,600 transitions. The last two rows add one
step of a single environment.""",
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
        """The time for each batch of 256, in one shuffled pass over 25,600 transitions. A pass does the same work
with every sampler.""",
        [row(storage, iterating, storage, "uniform") for storage in ROWS],
        repeats=9,
        reasons={
            ("*", "cpprb"): "It slices one shuffled copy of the whole buffer, which doubles its memory."
        },
    ),
    Table(
        "replay-growth",
        "Replay: cost as the buffer grows",
        """The same call is timed on a small buffer and on a large one. The first row is NumPy's `take` on the same
data, which shows how much of the growth is due to cache misses alone.""",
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
