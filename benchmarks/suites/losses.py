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
        """The functions of `briskrl.losses` against TorchRL's loss modules, around the same plain 64x64
networks, on a batch of 256 with 17 observations and 6 actions, on one thread. The networks' time is included.
Both sides must first give the same losses, to within the noise that they draw. Tianshou computes its losses
inside its updates, so it appears only in the training tables.""",
        rows(backward=False),
        unit="µs",
        seconds=0.02,
    ),
    Table(
        "losses-backward",
        "Losses: forward and backward",
        "The same, with the gradient of each algorithm's summed losses.",
        rows(backward=True),
        unit="µs",
        seconds=0.02,
    ),
]
