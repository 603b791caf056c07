"""What a buffer costs in time as it fills, and in memory when it is full of Atari frames."""

import statistics
import timeit
from dataclasses import replace
from functools import partial

import gymnasium as gym
import numpy as np
import psutil

from benchmarks.parts.buffers import BATCH, Briskrl, transitions
from briskrl import Collector, ReplayBuffer, wrappers
from briskrl.diagnostics.speed import rounds

SIZES = 100_000, 1_000_000


def bare_take(rows):
    """The least that a sampler can do: draw rows, and take them from arrays that hold each value once."""
    rng, data = np.random.default_rng(0), transitions(rows)
    obs, *others = (data[key][:, 0].copy() for key in ("obs", "action", "reward", "terminated"))

    def take():
        drawn = (rng.random(BATCH) * (rows - 1)).astype(np.int64)
        return obs.take(drawn + 1, 0), [x.take(drawn, 0) for x in (obs, *others)]

    return take


def sampling(sampler, rows):
    buffer = Briskrl(None, rows, "array", sampler)
    buffer.fill(transitions(rows))
    return buffer.sample


def adding(sampler, rows):
    """To a buffer of a million rows, while its fill passes `rows`. The larger one begins to overwrite."""
    buffer = Briskrl(None, SIZES[-1], "array", sampler)
    buffer.fill(transitions(rows - 25_000))
    return buffer.adder(transitions(1, 32))


def growth(make, quick):
    turns = {rows: partial(timeit.timeit, make(rows), number=50) for rows in SIZES}
    few, many = rounds(turns, 31).values()
    return {
        "µs at 100,000 rows": statistics.median(few) / 50 * 1e6,
        "At 1,000,000": statistics.median(many) / 50 * 1e6,
        "Growth": np.divide(many, few).tolist(),
    }


def atari_memory(quick):
    """Real Breakout frames under a random policy. 1,024 steps are added again and again as new streams."""
    options = {"frame_stack": 4, "sampler": "prioritized", "n_step": 3}
    with Collector(_breakout, steps=1024, workers=0, seed=0) as collector:
        rollout = next(collector)
    ReplayBuffer(8, **options).add(rollout)  # Loads Numba, which is not the buffer's memory.
    before = psutil.Process().memory_info().rss
    buffer = ReplayBuffer(SIZES[-1], **options)
    for lap in range(1100):
        buffer.add(replace(rollout, stream_id=np.array([lap])))
    assert buffer.sample(32).obs.shape == (32, 4, 84, 84)
    return {
        "Steps": len(buffer),
        "Steps an episode": rollout.steps / rollout.done.sum(),
        "GB": (psutil.Process().memory_info().rss - before) / 1e9,
    }


def _breakout():
    return wrappers.atari(gym.make("ale_py:BreakoutNoFrameskip-v4"), training=False)
