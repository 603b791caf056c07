"""Checks that each algorithm reaches its target score, and writes docs/learning.md with its picture.

    python benchmarks/learning.py                  every row but Pong
    python benchmarks/learning.py ppo Pendulum     the rows whose names hold all these words
    python benchmarks/learning.py --report         only write the page, from the results that are kept

It fails if a row that it ran misses its target.
"""

import argparse
import json
import runpy
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from learning_page import median, write_page
from timing import machine

import briskrl
from briskrl.training.loop import Run
from briskrl.training.transfer import Init

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks/results/learning"
CUE = f"{ROOT / 'tests/toys.py'}:Cue"
BITS = f"{ROOT / 'tests/toys.py'}:Bits"
PARKING = f"{ROOT / 'benchmarks/parts/parking.py'}:parking"
DOOR_KEY = f"{ROOT / 'benchmarks/parts/door_key.py'}:door_key"
CAR, PONG = "MountainCarContinuous-v0", "PongNoFrameskip-v4"
SPREAD, SPEAKER = (f"mpe2.simple_{name}_v4:parallel_env" for name in ("spread", "speaker_listener"))
TIC_TAC_TOE, CONNECT_FOUR = (
    f"pettingzoo.classic.{name}.{name}:env" for name in ("tictactoe", "connect_four")
)
POINTS = 25


@dataclass(frozen=True)
class Row:
    algo: str
    env: str
    steps: int
    target: float | None  # None for a baseline, which is there to compare with
    settings: dict | Callable[[int], dict] = field(default_factory=dict)  # or a function of the seed
    note: str = ""
    seeds: tuple[int, ...] = (0, 1, 2)
    episodes: int = 100  # for the score
    on_request: bool = False
    beats: "Row | None" = None  # a baseline whose kept result the score must also exceed
    # From the score of `init`, a score that every evaluation of every seed must exceed.
    floor: Callable[[float], float] | None = None
    success: bool = False  # whether the score is the success rate, and not the return
    most_lost: float | None = None  # in a game, whose score is the share won against random moves

    @property
    def labels(self):
        module, _, name = self.env.rpartition(":")
        name = module.rpartition(".")[2] if name in ("env", "parallel_env") else name
        return name, f"{self.algo} {self.note}".strip()

    @property
    def name(self):
        return " ".join(self.labels).replace(" ", "_")

    @property
    def file(self):
        return RESULTS / f"{self.name}.json"


def recorded(seed, **settings):
    """200 episodes of Pendulum, half of them random and half by a controller that scores about -150."""
    return {
        "dataset": runpy.run_path(ROOT / "examples/offline.py")["record"](200, 1000 * (seed + 1)),
        **settings,
    }


def first_agent(algo, env, steps, seed, **settings):
    options = {"workers": 0, "progress": False, "eval_every_steps": 0}
    return Init(briskrl.train(algo, env, steps=steps, seed=100 + seed, **options, **settings))


def continued(seed):
    """SAC from another seed, at half of the learning rate that it had."""
    return {"init": first_agent("sac", "Pendulum-v1", 20_000, seed), "lr": 1e-3}


def cloned(env, controller, seed, **settings):
    buffer = briskrl.ReplayBuffer(10_000)
    with briskrl.Collector(
        env, controller, steps=1000, num_envs=10, workers=0, seed=1000 * (seed + 1)
    ) as steps:
        buffer.add(next(steps))
    return {"init": first_agent("bc", env, 2000, seed, dataset=buffer), **settings}


def balancer(seed):
    return cloned("CartPole-v1", lambda obs: (obs @ [0.1, 0.5, 10, 2] > 0).astype(int), seed)


def swinger(seed, with_dataset=False):
    expert = runpy.run_path(ROOT / "examples/offline.py")["expert"]
    return cloned("Pendulum-v1", expert, seed, **(recorded(seed) if with_dataset else {}))


def from_iql(seed):
    return {"init": first_agent("iql", "Pendulum-v1", 6_000, seed, **recorded(seed))}


CLONING = Row("iql", "Pendulum-v1", 6_000, None, partial(recorded, beta=0), "behaviour cloning")


def demonstrated(seed):
    """Twenty episodes of a driver who pushes the way that the car rolls, which score about 94."""

    def driver(obs):
        return 0.8 * np.sign(obs[:, 1:])

    buffer, episodes = briskrl.ReplayBuffer(20 * 999), 0
    with briskrl.Collector(CAR, driver, steps=1, workers=0, seed=1000 * (seed + 1)) as collector:
        while episodes < 20:
            buffer.add(rollout := next(collector))
            episodes += len(rollout.episodes)
    return INDEPENDENT_NOISE | {"dataset": buffer}


INDEPENDENT_NOISE = {"noise_correlation": 0.0}
FLIPPING = {"hidden": (256,), "gamma": 0.9, "n_step": 1, "batch_size": 128}
PARKING_SAC = {"hidden": (128, 128, 128), "activation": "silu", "lr": 3e-3, "gamma": 0.97}
PARKING_SAC |= {"batch_size": 128, "n_step": 3, "normalize_obs": True}
PARKING_SAC |= {"lr_schedule": "linear", "tau": 0.02, "alpha": 0.05}
PARKING_SAC |= {"num_envs": 8, "update_every_steps": 8, "updates_per_round": 4}
HINDSIGHT = {"hindsight": True}
WIDE_PONG = {"num_envs": 32, "minibatch_size": 512, "lr": 5e-4, "cuda_graphs": True}
# In the first steps of the full run, the schedules have hardly moved.
EARLY_PONG = {"lr_schedule": "constant", "clip_schedule": "constant", "device": "cpu", "threads": 1}

ROWS = [
    Row("ppo", "CartPole-v1", 100_000, 475),
    Row("a2c", "CartPole-v1", 500_000, 475),
    Row("reinforce", "CartPole-v1", 500_000, 475),
    Row("ppo", "Acrobot-v1", 300_000, -100),
    Row("ppo", "Pendulum-v1", 200_000, -200),
    Row("ppo", "LunarLander-v3", 300_000, 200),
    Row("ppo", "Hopper-v5", 1_000_000, 2000),
    Row("ppo", "HalfCheetah-v5", 1_000_000, 5500),
    Row("ppo", CUE, 200_000, 0.95, {"recurrent": "lstm", "epochs": 4}, "recurrent"),
    Row("ppo", CUE, 200_000, None, {"epochs": 4}, "plain"),
    Row("ppo", "Taxi-v4", 300_000, 7, note="masked"),
    Row("ppo", f"{DOOR_KEY}_7", 60_000, 0.9),
    Row("ppo", f"{DOOR_KEY}_9", 60_000, 0.9),
    Row("dqn", "FrozenLake-v1", 50_000, 0.65),
    Row("dqn", "CartPole-v1", 100_000, 475),
    Row("rainbow", "CartPole-v1", 100_000, 475),
    Row("discrete_sac", "CartPole-v1", 75_000, 475),
    Row("dqn", "Acrobot-v1", 100_000, -100),
    Row("pqn", "CartPole-v1", 500_000, 475),
    Row("pqn", "Acrobot-v1", 500_000, -100),
    Row("sac", "Pendulum-v1", 20_000, -200),
    Row("td3", "Pendulum-v1", 20_000, -200),
    Row("ddpg", "Pendulum-v1", 20_000, -200),
    Row("redq", "Pendulum-v1", 5_000, -200),
    Row("tqc", "Pendulum-v1", 20_000, -200),
    Row("sac", "LunarLanderContinuous-v3", 300_000, 250),
    Row("sac", "Hopper-v5", 700_000, 2500),
    Row("sac", "HalfCheetah-v5", 600_000, 9500),
    CLONING,
    Row("cql", "Pendulum-v1", 6_000, -300, recorded, "offline", beats=CLONING),
    Row("iql", "Pendulum-v1", 6_000, -300, recorded, "offline", beats=CLONING),
    Row("dqn", "Taxi-v4", 100_000, 7, note="masked"),
    Row("sac", "Pendulum-v1", 50_000, -200, continued, "from sac", floor=lambda first: first - 50),
    Row("ppo", "CartPole-v1", 50_000, 475, balancer, "from bc", floor=lambda first: 400),
    Row("dqn", "CartPole-v1", 50_000, None, balancer, "from bc"),
    Row("sac", "Pendulum-v1", 20_000, -200, from_iql, "from iql"),
    Row("sac", "Pendulum-v1", 20_000, None, swinger, "from bc"),
    Row("sac", "Pendulum-v1", 20_000, -200, partial(swinger, with_dataset=True), "from bc with a dataset"),
    Row("dqn", BITS, 60_000, 0.9, FLIPPING | HINDSIGHT, "hindsight", success=True),
    Row("dqn", BITS, 60_000, None, FLIPPING, "plain", success=True),
    Row("sac", PARKING, 70_000, 0.9, PARKING_SAC | HINDSIGHT, "hindsight", success=True),
    Row("sac", PARKING, 70_000, None, PARKING_SAC, "plain", success=True),
    Row("sac", CAR, 20_000, 90),
    Row("sac", CAR, 20_000, 90, demonstrated, "demonstrations"),
    Row("sac", CAR, 20_000, None, INDEPENDENT_NOISE, "plain"),
    Row("ppo", SPREAD, 400_000, -13),
    Row("ppo", SPEAKER, 300_000, -12),
    Row("ppo", TIC_TAC_TOE, 400_000, 0.85, note="self-play", most_lost=0.03),
    Row("ppo", CONNECT_FOUR, 200_000, 0.9, note="self-play", most_lost=0.1),
    Row("ppo", PONG, 10_000_000, 19, seeds=(0,), on_request=True),
    Row("ppo", PONG, 3_000_000, None, WIDE_PONG, "short", seeds=(0,), on_request=True),
    *(
        Row("ppo", PONG, 600_000, None, EARLY_PONG | {"precision": x}, x, (0,), episodes=20, on_request=True)
        for x in ("float32", "bfloat16")
    ),
]


class Watch:
    """Evaluates a run that has `init` on the same 20 episodes: every 250 steps until 8,000, then every 1,000."""

    def __init__(self, env, old):
        self.env, self.old, self.due, self.wall, self.cpu = env, old, 0, 0.0, 0.0
        self.scores = [self.score(old)]

    def score(self, agent):
        return round(briskrl.evaluate(agent, self.env, episodes=20, workers=0).mean, 2)

    def __call__(self, run):
        if run.agent.steps >= self.due or run.finished:
            wall, cpu = time.perf_counter(), time.process_time()
            self.scores.append(self.score(run.agent))
            self.due = run.agent.steps + (250 if run.agent.steps < 8000 else 1000)
            self.wall, self.cpu = self.wall + time.perf_counter() - wall, self.cpu + time.process_time() - cpu

    def result(self, agent):
        """The change is that of the actor's first layer, as a share of its norm."""
        before, after = (next(each.policy.module.body.parameters()).detach() for each in (self.old, agent))
        change = round(float((after - before).norm() / before.norm()), 4)
        return {"first": self.scores[0], "lowest": min(self.scores[1:]), "change": change}


def run_seed(name, seed, workers):
    """Takes the row's name, since a row may hold functions that cannot be sent to another process."""
    (row,) = [row for row in ROWS if row.name == name]
    if row.most_lost is not None:
        return run_game(row, seed, workers)
    settings = row.settings(seed) if callable(row.settings) else row.settings
    watch = Watch(row.env, settings["init"].agent) if "init" in settings else None
    wall, cpu, curve = time.perf_counter(), time.process_time(), []
    metric = "success_rate" if row.success else "return"
    with Run(row.algo, row.env, steps=row.steps, seed=seed, workers=workers, **settings) as run:
        while not run.finished:
            run.advance()
            if watch:
                watch(run)
            if run.agent.steps >= row.steps * (len(curve) + 1) / POINTS and metric in run.metrics:
                curve.append([run.agent.steps, round(run.metrics[metric], 2)])
                print(
                    f"{row.name}, seed {seed}: {metric} {curve[-1][1]:,} at {curve[-1][0]:,} steps",
                    file=sys.stderr,
                )
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    if watch:
        wall, cpu = wall - watch.wall, cpu - watch.cpu
    result = briskrl.evaluate(run.agent, row.env, episodes=row.episodes, workers=workers)
    score = result.success_rate if row.success else result.mean
    print(f"{row.name}, seed {seed}: {score:,.2f} after {wall:,.0f} s ({cpu:,.0f} s of CPU)", flush=True)
    times = {"wall_s": round(wall, 1), "cpu_s": round(cpu, 1)}
    kept = {"seed": seed, "score": round(score, 2), **times, "device": run.device.type, "curve": curve}
    return kept | (watch.result(run.agent) if watch else {})


def run_game(row, seed, workers):
    """`run_seed` for self-play, whose own return says nothing. The curve is of the share won against random moves."""

    def shares(games):
        returns = briskrl.evaluate(run.agent, row.env, games, workers=0, opponent="random").returns
        return float((returns > 0).mean()), float((returns < 0).mean())

    wall, cpu, curve = time.perf_counter(), time.process_time(), []
    with Run(row.algo, row.env, steps=row.steps, seed=seed, workers=workers, **row.settings) as run:
        while not run.finished:
            run.advance()
            if run.agent.steps >= row.steps * (len(curve) + 1) / POINTS:
                curve.append([run.agent.steps, shares(50)[0]])
    times = {"wall_s": round(time.perf_counter() - wall, 1), "cpu_s": round(time.process_time() - cpu, 1)}
    won, lost = shares(1000)
    print(
        f"{row.name}, seed {seed}: won {won:.1%} and lost {lost:.1%} after {times['wall_s']:,.0f} s",
        flush=True,
    )
    return {"seed": seed, "score": won, "lost": lost, **times, "device": run.device.type, "curve": curve}


def run_rows(rows, workers, jobs):
    """Runs `jobs` seeds at a time, keeps each row's result as it ends, and returns the names of those missed."""
    tasks = [(row.name, seed) for row in rows for seed in row.seeds]
    with ProcessPoolExecutor(jobs, get_context("spawn")) as pool:
        results = (pool.map if jobs > 1 else map)(
            partial(run_seed, workers=workers), *zip(*tasks, strict=True)
        )
        return [row.name for row in rows if not keep(row, [next(results) for _ in row.seeds])]


def keep(row, runs):
    RESULTS.mkdir(parents=True, exist_ok=True)
    row.file.write_text(json.dumps({"machine": machine("torch", "gymnasium"), "runs": runs}) + "\n")
    return meets(row, runs)


def meets(row, runs):
    baseline = (
        json.loads(row.beats.file.read_text())["runs"] if row.beats and row.beats.file.exists() else None
    )
    if baseline and median(runs, "score") <= median(baseline, "score"):
        return False
    if row.most_lost is not None and median(runs, "lost") > row.most_lost:
        return False
    if row.floor and not all(run["lowest"] > row.floor(run["first"]) and run["change"] > 0 for run in runs):
        return False
    return row.target is None or median(runs, "score") >= row.target


def report():
    kept = [(row, json.loads(row.file.read_text()) if row.file.exists() else {}) for row in ROWS]
    results = [(row, result.get("runs", [])) for row, result in kept]
    missed = [row for row, runs in results if runs and not meets(row, runs)]
    machines = dict.fromkeys(result["machine"] for _, result in kept if result)
    write_page(results, missed, machines, ROOT / "docs")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("words", nargs="*")
    parser.add_argument("--report", action="store_true")
    parser.add_argument("--workers", default="0", help="CPU time counts this process alone")
    parser.add_argument("--jobs", type=int, default=1, help="seeds to run at once")
    args = parser.parse_args()

    def chosen(row):
        named = all(word.lower() in row.name.lower() for word in args.words)
        return named and (not row.on_request or any(word.lower() in row.env.lower() for word in args.words))

    rows = [] if args.report else list(filter(chosen, ROWS))
    if not rows and not args.report:
        parser.error(f"no row has those words. The rows: {', '.join(row.name for row in ROWS)}")
    workers = int(args.workers) if args.workers.isdigit() else args.workers
    missed = run_rows(rows, workers, args.jobs) if rows else []
    report()
    if missed:
        sys.exit(f"Missed: {', '.join(missed)}")


if __name__ == "__main__":
    main()
