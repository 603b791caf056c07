"""The hot paths stay cheap. These tests count and never time, so they give the same answer on any machine."""

import copy
import math
import os
import pickle
from collections import Counter
from contextlib import closing
from functools import partial

import numpy as np
import pytest
import torch
from meter import Meter, Plain, start_in_worker, stop_in_worker

import briskrl
from briskrl.collect.streams import Streams
from briskrl.envs.info_codec import Encoder
from briskrl.envs.pool import Pool

COSTS = ("calls", "allocated", "pickled", "operators")

# The most that each path may cost: Python and C calls, bytes in large allocations, bytes pickled and torch
# operators. They are for one step of one environment, or for one call of the buffer's. An observation has 4,096
# bytes, or 16 in training. `pytest tests/test_costs.py -rP` shows today's counts; keep about a third above them,
# for other versions of Python, NumPy and torch.
BUDGETS = {
    "collect, in one process": (1.5, 5500, 0, 0),
    "collect, one step of one environment": (68, 5700, 0, 0),
    "collect, pooled": (2.6, 5500, 0, 0),
    "collect, pooled, numbers in the info": (16, 5600, 0, 0),
    "collect, pooled, the same string in the info": (27, 5800, 0, 0),
    "collect, pooled, new strings in the info": (32, 6500, 23, 0),
    "make_vec, pooled, numbers in the info": (24, 5500, 0, 0),
    "uniform add": (56, 3700, 0, 0),
    "uniform sample": (55, 46_000, 0, 0),
    "prioritized add": (64, 3700, 0, 0),
    "prioritized sample": (99, 72_000, 0, 0),
    "an off-policy step, apart from the algorithm": (48, 14_500, 0, 0),
    "ppo": (22, 300, 0, 1.5),
    "dqn": (142, 14_500, 0, 2.9),
}
ACTIONS = np.zeros(8, np.int64)


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr("briskrl.machine.usable_cores", lambda: 2)
    # On a busy machine the pool would move environments between processes, and so do other work.
    monkeypatch.setattr("briskrl.envs.placement.LOOK_EVERY_S", math.inf)


def measure(work, repeats, units, envs=None):
    """The counts for one of the `units` of `work()`, in this process and in the workers of `envs`."""
    meter = Meter()
    if envs:
        envs.call(start_in_worker, os.getpid())
    meter.start()
    try:
        for _ in range(repeats):
            work()
    finally:
        counts = meter.stop()
    counts["pickled"] += counts.pop("piped", 0)
    for theirs in envs.call(stop_in_worker) if envs else ():  # what they pickle comes through our pipes
        counts.update(calls=theirs["calls"], allocated=theirs["allocated"])
    return Counter({cost: count / repeats / units for cost, count in counts.items()})


def over_budget(name, counts):
    print(name, {cost: round(counts[cost], 2) for cost in COSTS})
    return {
        cost: counts[cost] for cost, most in zip(COSTS, BUDGETS[name], strict=True) if counts[cost] > most
    }


def collecting(info="none", steps=64, num_envs=8, workers="auto", repeats=2):
    actions = ACTIONS[:num_envs]
    options = {"steps": steps, "num_envs": num_envs, "workers": workers, "seed": 0, "copy": False}
    with briskrl.Collector(partial(Plain, info=info), lambda obs: actions, **options) as collector:
        next(collector)
        return measure(collector.__next__, repeats, steps * num_envs, collector)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("collect, in one process", {"workers": 0}),
        ("collect, one step of one environment", {"steps": 1, "num_envs": 1, "repeats": 50}),
        ("collect, pooled", {}),
        ("collect, pooled, numbers in the info", {"info": "numbers"}),
        ("collect, pooled, the same string in the info", {"info": "same string"}),
        ("collect, pooled, new strings in the info", {"info": "new strings"}),
    ],
)
def test_collecting_is_within_its_budget(name, options):
    assert not over_budget(name, collecting(**options))


def test_a_vector_step_is_within_its_budget():
    with briskrl.make_vec(partial(Plain, info="numbers"), 8) as envs:
        envs.reset()
        envs.step(ACTIONS)
        counts = measure(partial(envs.step, ACTIONS), 40, 8, envs)
    assert not over_budget("make_vec, pooled, numbers in the info", counts)


def test_waiting_for_a_worker_does_not_count(monkeypatch):
    spinning = collecting()
    monkeypatch.setattr("briskrl.envs.worker.SPIN_S", 0.0)
    assert collecting()["calls"] == spinning["calls"]


def before(monkeypatch, owner, method, extra):
    """Plants `extra(*args)` ahead of each call of a method."""
    original = getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *args: (extra(*args), original(*args))[1])


def test_an_extra_copy_of_the_observations_is_caught(monkeypatch):
    before(monkeypatch, Streams, "leave", lambda streams, block, *_: block.obs[0] + 0)
    assert over_budget("collect, in one process", collecting(workers=0)).keys() == {"allocated"}


def test_extra_calls_at_each_step_are_caught(monkeypatch):
    before(monkeypatch, Encoder, "write", lambda encoder, arrays, cell, info: copy.deepcopy(info))
    assert over_budget("collect, pooled, numbers in the info", collecting("numbers")).keys() == {"calls"}


def test_a_pickled_message_at_each_step_is_caught(monkeypatch):
    fill = Pool.fill

    def chatty(pool, block, deciders, recover):
        fill(pool, block, [lambda t: (pool.set_attr("row", t), deciders[0](t))], recover)

    monkeypatch.setattr(Pool, "fill", chatty)
    assert "pickled" in over_budget("collect, pooled", collecting(repeats=1))


def test_pickling_within_one_process_is_caught(monkeypatch):
    before(monkeypatch, Streams, "enter", lambda streams, block: pickle.dumps(streams.first))
    counts = collecting(steps=1, num_envs=1, repeats=50)
    assert "pickled" in over_budget("collect, one step of one environment", counts)


def replaying(sampler, rows):
    """The counts of `add` and of `sample` on a buffer that holds `rows`."""
    buffer = briskrl.ReplayBuffer(200_000, sampler=sampler, seed=0)
    zeros = np.zeros((rows, 1))
    obs = np.zeros((rows, 1, 4), np.float32)
    ends = np.arange(1, rows + 1)[:, None] % 50 == 0
    buffer.add(
        briskrl.Rollout.from_arrays(
            obs=obs, action=zeros.astype(int), reward=zeros, next_obs=obs, terminated=ends, truncated=zeros
        )
    )
    with briskrl.Collector(partial(Plain, 4), steps=1, seed=0) as collector:
        rollouts = iter([next(collector) for _ in range(60)])

    def add():
        buffer.add(next(rollouts))

    def sample():
        batch = buffer.sample(256)
        if sampler == "prioritized":
            buffer.update_priorities(batch.index, batch.reward + 1)

    for _ in range(10):
        add(), sample()
    return {"add": measure(add, 50, 1), "sample": measure(sample, 10, 1)}


@pytest.mark.parametrize("sampler", ["uniform", "prioritized"])
def test_replay_is_within_its_budget_and_costs_no_more_as_it_fills(sampler):
    small, large = replaying(sampler, 1000), replaying(sampler, 150_000)
    for call in ("add", "sample"):
        assert not over_budget(f"{sampler} {call}", small[call])
        assert not over_budget(f"{sampler} {call}", large[call])
        assert large[call]["calls"] <= 1.05 * small[call]["calls"]
        assert large[call]["allocated"] <= 1.05 * small[call]["allocated"] + 1000


class Idle:
    """An algorithm that does nothing, so that only the loop is counted."""

    Settings = briskrl.algos.OffPolicySettings

    def __init__(self, *_, network):
        self.policy = lambda obs: ACTIONS[:1]

    def update(self, batch):
        return {}


def test_the_off_policy_loop_is_within_its_budget():
    options = {"workers": 0, "device": "cpu", "eval_every_steps": 0, "progress": False} | SETTINGS["dqn"]
    with closing(briskrl.train_iter(Idle, partial(Plain, 4), steps=10**6, jit=False, **options)) as rounds:
        while next(rounds).agent.updates < 100:
            pass
        counts = measure(rounds.__next__, 25, 16)
    assert not over_budget("an off-policy step, apart from the algorithm", counts)


SETTINGS = {
    "ppo": {"num_envs": 8, "rollout_steps": 32, "epochs": 4, "minibatch_size": 64},
    "dqn": {
        "num_envs": 1,
        "batch_size": 64,
        "warmup_steps": 64,
        "update_every_steps": 1,
        "updates_per_round": 1,
    },
}


@pytest.mark.parametrize("algo", SETTINGS)
def test_a_round_of_training_is_within_its_budget(algo):
    options = {"hidden": (64, 64), "workers": 0, "device": "cpu", "eval_every_steps": 0} | SETTINGS[algo]
    with closing(
        briskrl.train_iter(algo, partial(Plain, 4), steps=10**6, progress=False, **options)
    ) as rounds:
        while (run := next(rounds)).agent.updates < 4:
            pass
        start = run.agent.steps
        with torch.autograd.profiler.profile() as profile:
            next(rounds)
        steps = run.agent.steps - start
        counts = measure(rounds.__next__, 1, steps)
    # Not those that another operator calls, which differ from one version of torch to the next.
    ours = [
        e for e in profile.function_events if not (e.cpu_parent and e.cpu_parent.name.startswith("aten::"))
    ]
    counts["operators"] = sum(event.name.startswith("aten::") for event in ours) / steps
    assert counts["operators"] > 0
    assert not over_budget(algo, counts)
