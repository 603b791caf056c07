"""The time from launching Python until a library's policy reaches a score, judged by the same code for all.

Each `with_*.until(goal, seed, judge)` trains until the judge ends the run, or else for all of the goal's steps.
"""

import importlib
import itertools
import os
import sys
import tempfile
from contextlib import closing
from time import perf_counter

import gymnasium as gym
import numpy as np

from benchmarks.tables import NotRun, Turn
from benchmarks.trainers import isolated
from benchmarks.trainers.workloads import Goal

FIRST_EPISODE_SEED = 1000  # beyond those of the environments that the peers train on
MOST_SECONDS = 75  # of a run, without its evaluations


def to_score(library, goal, threads=None):
    """A contender's `build`. Its turns have the seeds 0, 1, 2 and so on."""

    def build(stack):
        python = isolated.installed() if library == "with_sbx" else sys.executable
        seeds = itertools.count()
        return Turn(lambda _: launch(python, library, goal, next(seeds), threads))

    return build


def launch(python, library, goal, seed, threads):
    with tempfile.TemporaryDirectory() as empty_cache:
        start = perf_counter()
        with closing(isolated.PeerProcess(python, __name__)) as process:
            answer = process.ask([library, vars(goal), seed, threads, empty_cache])
            seconds = perf_counter() - start - answer.pop("evaluating_s")
    isolated.VERSIONS.update(answer.pop("versions"))
    print(f"{library} on {goal.env}, seed {seed}: {seconds:.1f} s, {answer}", file=sys.stderr, flush=True)
    # A peer that misses the score needs at least the time that it had. Counting ours so would flatter us.
    if library == "with_briskrl" and not answer["reached"]:
        raise NotRun(f"seed {seed} did not reach the score")
    return seconds


class Judge:
    """Evaluates on the same episodes each time, and counts the seconds that this takes."""

    def __init__(self, goal):
        self.goal, self.envs = goal, []
        self.steps, self.seconds, self.reached = 0, 0.0, False
        self.start = perf_counter()

    def is_due(self, steps):
        return steps // self.goal.eval_every_steps > self.steps // self.goal.eval_every_steps

    def ends(self, steps, act):
        """Whether the score is reached or the time is up. `act` gives the deterministic actions for a batch."""
        start = perf_counter()
        self.steps, self.reached = steps, self.mean_return(act) >= self.goal.score
        self.seconds += perf_counter() - start
        return self.reached or perf_counter() - self.start - self.seconds > MOST_SECONDS

    def mean_return(self, act):
        self.envs = self.envs or [gym.make(self.goal.env) for _ in range(self.goal.eval_episodes)]
        obs = np.stack([env.reset(seed=FIRST_EPISODE_SEED + i)[0] for i, env in enumerate(self.envs)])
        running, total = dict(enumerate(self.envs)), 0.0
        while running:
            actions = act(obs)  # for the finished episodes too, since each new shape would be compiled
            for i, env in list(running.items()):
                obs[i], reward, terminated, truncated, _ = env.step(actions[i])
                total += float(reward)
                if terminated or truncated:
                    del running[i]
        return total / len(self.envs)


def answers(questions, stack):
    library, fields, seed, threads, empty_cache = next(questions)
    if threads:
        isolated.prepare(threads)
        os.environ["OMP_NUM_THREADS"] = str(threads)
    os.environ["NUMBA_CACHE_DIR"] = empty_cache
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    judge = Judge(goal := Goal(**fields))
    importlib.import_module(f"benchmarks.trainers.{library}").until(goal, seed, judge)
    result = {"reached": judge.reached, "steps": judge.steps}
    yield result | {"evaluating_s": judge.seconds, "versions": isolated.versions()}


if __name__ == "__main__":
    isolated.serve(answers)
