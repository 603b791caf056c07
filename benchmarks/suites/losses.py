"""Each algorithm's loss against TorchRL's module for it."""

from benchmarks.tables import Row, Table, ours, peer

NAMES = (
    "PPO",
    "A2C and REINFORCE",
    "DQN",
    "Rainbow",
    "DDPG",
    "TD3",
    "SAC",
    "REDQ",
    "Discrete SAC",
    "CQL",
    "IQL",
)


def computing(name, side, backward):
    def build(stack):
        import torch

        from benchmarks.parts import objectives

        torch.set_num_threads(1)
        losses = objectives.checked(name)[side]

        def work():
            total = sum(losses().values())
            if backward:
                total.backward()
            return 1

        return work

    return build


def rows(backward):
    return [
        Row(
            name,
            [ours("briskrl", computing(name, 0, backward)), peer("TorchRL", computing(name, 1, backward))],
            quick=backward,
        )
        for name in NAMES
    ]


TABLES = [
    Table(
        "losses-forward",
        "Losses: forward",
        """The functions of `briskrl.losses` are timed against TorchRL's loss modules, on one thread. Both use the
same plain 64x64 networks, whose time is included. A batch has 256 transitions, with 17 numbers in an observation
and 6 in an action. Before the timing, both must give the same losses, up to the noise that they draw. Tianshou
computes its losses inside its updates, so it appears only in the training tables.""",
        rows(backward=False),
        unit="µs",
        seconds=0.02,
    ),
    Table(
        "losses-backward",
        "Losses: forward and backward",
        """The same work as in `losses-forward`, followed by the backward pass of the sum of the algorithm's losses.""",
        rows(backward=True),
        unit="µs",
        seconds=0.02,
    ),
]
