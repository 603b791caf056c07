"""Writes docs/learning.md and its picture, from the results that learning.py keeps."""

import math
import statistics

from timing import table

HEADER = [
    "Environment",
    "Algorithm",
    "Steps",
    "Target",
    "Median",
    "Seeds 0 / 1 / 2",
    "Wall time, s",
    "CPU time, s",
]


def median(runs, key):
    return statistics.median(run[key] for run in runs)


def number(value):
    return f"{value:,.0f}" if abs(value) >= 20 else f"{value:.2f}"


def table_line(row, runs, missed):
    start = [*row.labels, f"{row.steps:,}", "" if row.target is None else number(row.target)]
    if not runs:
        return [*start, "not run", "", "", ""]
    score = number(median(runs, "score")) + (" (missed)" if missed else "")
    seeds = " / ".join(number(run["score"]) for run in runs)
    if row.most_lost is not None:
        seeds += f" (lost {' / '.join(format(run['lost'], '.3f') for run in runs)})"
    device = "" if runs[0]["device"] == "cpu" else f" on {runs[0]['device']}"
    return [
        *start,
        f"**{score}**",
        seeds,
        f"{median(runs, 'wall_s'):,.0f}{device}",
        "" if device else f"{median(runs, 'cpu_s'):,.0f}",
    ]


def fine_tuning_line(row, runs):
    scores = (" / ".join(number(run[key]) for run in runs) for key in ("first", "lowest"))
    return [*row.labels, *scores, " / ".join(f"{run['change']:.1%}" for run in runs)]


def precision_table(results):
    """The mean return of the last 100 training episodes at four points of each run, and then the score."""
    runs = {row.note: runs[0] for row, runs in results if runs and topic(row) == "precision"}
    points = {name: run["curve"][-1:-13:-3][::-1] for name, run in runs.items()}
    header = [f"At {round(steps, -3):,} steps" for steps, _ in next(iter(points.values()), [])]
    lines = [
        [name, *(f"{x:.1f}" for _, x in points[name]), f"**{run['score']:.1f}**", f"{run['cpu_s']:,.0f}"]
        for name, run in runs.items()
    ]
    return table(["`precision`", *header, "Score", "CPU time, s"], lines)


def draw(curves, path):
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    columns = 5
    lines = math.ceil(len(curves) / columns)
    figure = Figure(figsize=(2.7 * columns, 2.1 * lines), layout="constrained")
    for position, (row, runs) in enumerate(curves, 1):
        axes = figure.add_subplot(lines, columns, position)
        for run in runs:
            axes.plot(*zip(*run["curve"], strict=True), linewidth=1.2, label=f"seed {run['seed']}")
        if row.target is not None:
            axes.axhline(row.target, color="grey", linestyle="--", linewidth=1, label="target")
        axes.set_title("\n".join(row.labels), fontsize=9)
        axes.set_xlim(left=0)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.tick_params(labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].legend(fontsize=8, frameon=False)
    figure.supxlabel("environment steps", fontsize=10)
    figure.supylabel("mean return or success rate of the last 100 training episodes", fontsize=10)
    figure.savefig(path, dpi=80)


def topic(row):
    """The section of the page that shows the row."""
    if row.note.startswith("from "):
        return "fine-tuning"
    if row.note in ("float32", "bfloat16"):
        return "precision"
    if row.env.startswith(("mpe2.", "pettingzoo.")):
        return "agents"
    if row.success or row.env.startswith("MountainCarContinuous"):
        return "rare rewards"
    return "offline" if row.algo in ("bc", "cql", "iql") else "online"


def write_page(results, missed, machines, docs):
    """`results` has `(row, runs)` for every row, and `missed` has the rows that missed their targets."""

    def scores(name):
        return table(
            HEADER, [table_line(row, runs, row in missed) for row, runs in results if topic(row) == name]
        )

    draw([(row, runs) for row, runs in results if runs and runs[0]["curve"]], docs / "learning.png")
    tuned = [fine_tuning_line(row, runs) for row, runs in results if runs and "first" in runs[0]]
    machine_list = "\n".join(f"- {machine}" for machine in machines)
    page = f"""# Learning results

This page shows the scores that each algorithm reaches, and how long that takes. Use it to see what to expect from
a run, and how many steps a similar task may need.

Each row except Pong has three seeds. The **score** of a seed is the mean return of its final policy over 100 new
episodes, in which the policy acts deterministically. A row passes when the median of its seeds reaches the **target**.
A row without a target is only there for comparison. The times are the median time of training one seed on one core.

The settings are those that `briskrl train ALGORITHM ENVIRONMENT` chooses by itself. Where a row changes any, they are
listed in `ROWS` in `benchmarks/learning.py`.

## Standard tasks

{scores("online")}

`Cue` is a test of memory. It shows a bit at step 0, and pays 1 for naming that bit at step 10. Its score is therefore
the share of right answers, and a policy without memory can only guess. The "masked" rows use the environment's
action mask.

`door_key_7` and `door_key_9` are MiniGrid's `DoorKey-5x5` without its mission text, with views of 7x7 and 9x9 cells.
They and `FrozenLake-v1` have no preset, so they show the defaults that briskrl chooses from the spaces.

On HalfCheetah, PPO's score depends heavily on its settings. Given the same seed and noise, briskrl and
Stable-Baselines3 compute the same steps, advantages and weights, which `tests/algos/test_ppo_pipeline.py` checks.
Two things differ. Stable-Baselines3 standardises advantages in each minibatch, and briskrl over the whole rollout. It
also updates the statistics of observations and rewards at every step, and briskrl once for each rollout.

## Images in bfloat16

This table compares the two [number formats](speed.md#speed-up-learning-from-images) over PPO's first 600,000 steps on
Pong. It gives the mean return of the last 100 training episodes, and then the score over 20 episodes. Each format has
one seed, and Pong's runs differ by seed in when they start to learn. This early, a policy that always takes its most
likely action can still lose every point, so the returns in training say more than the score does.

{precision_table(results)}

## Offline learning

These rows learn from a fixed dataset, so their steps are gradient steps. The dataset has 100 random episodes,
and 100 episodes of the controller in `examples/offline.py`. CQL and IQL must also score more than behaviour cloning.

{scores("offline")}

## Fine-tuning

These rows [start from another agent](finetuning.md). For example, "ppo from bc" is PPO that starts from an agent
trained by behaviour cloning.

{scores("fine-tuning")}

Fine-tuning should not destroy what the agent already knows. To check that, each run is evaluated on 20 episodes every
250 steps until step 8,000, and every 1,000 steps after that. The next table gives each seed's first and lowest score.

{table(["Environment", "Algorithm", "At the start", "Lowest", "Change of the actor's first layer"], tuned)}

Two rows have a further condition, which every seed must meet. SAC from SAC must never score more than 50 below its
first score, and PPO must stay above 400. In both, the actor's weights must change.

## Rare rewards

These rows show [the remedies for rare rewards](goals.md). Each "plain" row has the same settings without the remedy.

{scores("rare rewards")}

- In `Bits`, the agent has 12 steps to flip 12 bits until they equal a goal. The score is the success rate.
- `parking` is highway-env's `parking-v0`, and its score is the success rate too. Its observations are computed without
  pandas, which gives the same numbers in a quarter of the time. Its reward is a distance, so SAC partly learns it
  without hindsight.
- SAC's preset for `MountainCarContinuous-v0` explores with correlated noise. The other two rows have independent noise.
  The demonstrations are 20 episodes of pushing the car in the direction that it rolls.

## Several agents

{scores("agents")}

With [several agents](agents.md), the score is the mean return of one agent. Random actions score about -26 in
`simple_spread_v4`, and -43 in `simple_speaker_listener_v4`.

In self-play, the score is the share of 1,000 games that the agent wins against random moves, playing both first and
second. The share of games lost is limited too: to 3% in tic-tac-toe, and to 10% in Connect Four.

## Learning curves

![Learning curves](learning.png)

A curve shows the mean of the last 100 training episodes. The policy explores in those episodes, and the oldest of them
came from an earlier policy. A curve can therefore end below the score. For self-play, a curve shows the share won of 50
games against random moves.

## Run them yourself

```sh
python benchmarks/learning.py                  # runs every row except Pong, and writes this page
python benchmarks/learning.py ppo Pendulum     # runs the rows whose names contain all these words
python benchmarks/learning.py Pong short --workers 15
```

The result of "ppo short" on Pong came from `briskrl train` with that row's settings. The comparison of number formats
shared the machine with other work, so it gives only CPU time. The other rows ran two at a time with `workers=0`, one on
each core of an otherwise idle machine. The rows were measured on these machines:

{machine_list}
"""
    (docs / "learning.md").write_text(page)
