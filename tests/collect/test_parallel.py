"""Real actor processes. Starting one that holds a torch policy takes seconds, so few tests do."""

import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from parallel_checks import (
    Camera,
    Faulty,
    Slow,
    assert_an_error_in_close_is_raised,
    assert_async_is_exact,
    assert_like_collector,
    assert_lost_actor_is_replaced,
    jam,
)
from processes import KILLED, SIGKILL, children, descendants, in_own_terminal, press_ctrl_c, resources
from reference import assert_same
from toys import Counter

from briskrl import Collector, EnvError, ParallelCollector, Rollout
from briskrl.collect.rollout import join


def test_an_error_in_an_environments_close_is_raised_as_it_is_with_workers(no_leaks, capfd):
    assert_an_error_in_close_is_raised(Collector, workers=2)
    assert_an_error_in_close_is_raised(actors=2)
    assert capfd.readouterr().err == ""


def test_sync_gives_the_transitions_of_a_collector():
    assert_like_collector()


def test_async_loses_and_repeats_nothing_and_tells_each_version():
    assert_async_is_exact()


@pytest.mark.parametrize(("sync", "workers"), [(True, 0), (False, 0), (True, 1)])
def test_a_lost_actor_is_replaced_and_its_episodes_are_cut(sync, workers):
    assert_lost_actor_is_replaced(sync=sync, workers=workers, restarts=1)


@given(st.lists(st.integers(1, 3), min_size=1, max_size=3), st.integers(1, 5), st.integers(0, 99))
def test_joined_rollouts_are_the_rollout_of_all_their_columns(widths, steps, seed):
    rng, shape = np.random.default_rng(seed), (steps, sum(widths))
    rows, done = rng.random((steps + 1, shape[1])), rng.random(shape) < 0.4
    data = {"obs": rows[:-1], "next_obs": np.where(done, rng.random(shape), rows[1:]), "terminated": done}
    data |= {"action": rng.random(shape), "reward": rng.random(shape), "truncated": np.zeros(shape, bool)}
    columns = np.split(np.arange(shape[1]), np.cumsum(widths)[:-1])
    joined = join([Rollout.from_arrays(**{name: x[:, own] for name, x in data.items()}) for own in columns])
    assert_same({name: getattr(joined, name) for name in data}, data)
    assert_same(joined.episodes.returns, Rollout.from_arrays(**data).episodes.returns)


class Memory(torch.nn.Module):
    """Acts 1 if its weight is positive, and reports its weight, its threads and the steps that it has seen."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(10**6)[:1].bfloat16())

    def initial_state(self, n):
        return torch.zeros(n)

    def act(self, obs, state, *, first, deterministic, rng):
        extras = {
            "weight": self.weight.float().expand(len(obs)),
            "threads": torch.get_num_threads(),
            "seen": state,
        }
        return (self.weight > 0).long().expand(len(obs)), extras, state + 1


def test_actors_keep_their_weights_until_an_update_and_their_state_across_it(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    policy = Memory()
    with ParallelCollector(Counter, policy, steps=2, actors=1, store_device="cpu") as collector:
        policy.weight.data.fill_(3)
        before = next(collector)
        assert collector.update_policy() == 1
        after = next(collector)
        collector.policy = Memory()
        other = next(collector)
    assert [x.policy_version for x in (before, after, other)] == [0, 1, 2]
    assert [x.action.flatten().tolist() for x in (before, after, other)] == [[0, 0], [1, 1], [0, 0]]
    assert [x.extras["seen"].flatten().tolist() for x in (before, after, other)] == [[0, 1], [2, 3], [0, 1]]
    assert (after.extras["weight"] == 3).all() and (after.extras["threads"] == 1).all()


def test_a_slow_actor_is_waited_for_only_when_its_weights_grow_old():
    with ParallelCollector([Counter, Slow], steps=1, actors=2, sync=False) as collector:
        assert sum(next(collector).env_ids[0] for _ in range(12)) < 4
        collector.update_policy()
        for _ in range(4):
            next(collector)
        lags = [collector.update_policy() - next(collector).policy_version for _ in range(10)]
    assert max(lags) == 4


def test_the_environments_can_be_called_set_reset_and_wrapped():
    with ParallelCollector(partial(Counter, 9), steps=2, num_envs=3, actors=2, workers=1) as collector:
        collector.set_attr("length", [7, 8, 9])
        with pytest.raises(AttributeError, match="colour"):
            collector.call("colour")
        assert collector.get_attr("length") == (7, 8, 9)
        next(collector)
        collector.reset(mask=[False, False, True])
        assert next(collector).obs[0].tolist() == [2, 2, 100]
        box = gym.spaces.Box(0, np.inf, (2,))
        collector.wrap(lambda env: gym.wrappers.TransformObservation(env, lambda x: np.stack([x, x]), box))
        assert collector.observation_space == box
        assert next(collector).obs[0].tolist() == [[100, 100], [100, 100], [200, 200]]
    with pytest.raises(RuntimeError, match="closed"):
        next(collector)


@pytest.mark.parametrize("sync", [True, False])
def test_large_rollouts_can_be_kept_and_a_slow_consumer_holds_actors_back(sync, no_leaks):
    with ParallelCollector(partial(Camera, 250), steps=2, num_envs=2, actors=2, sync=sync) as collector:
        kept = [next(collector) for _ in range(10)]
        mapped = resources()[2]
        time.sleep(0.3)
        assert sum(collector.get_attr("t")) == (40 if sync else 24)
        for _ in range(30):
            next(collector)
        assert resources()[2] <= mapped + 6  # a block for each actor, and one being filled
    for rollout in kept:
        assert (rollout.start_step[0] + np.arange(3) == rollout.obs_rows.T).all()
    del kept, rollout


hang = partial(Faulty, lambda: time.sleep(1000))
die = partial(Faulty, lambda: os.kill(os.getpid(), SIGKILL))


@pytest.mark.parametrize(
    ("envs", "options", "error", "message"),
    [
        ([Counter] * 3 + [partial(Faulty, jam)], {}, EnvError, r"(?s)Environment 3 raised.*stuck.*in jam"),
        (
            [Counter] * 2,
            {"policy": jam, "sync": False},
            RuntimeError,
            r"(?s)Gearbox: gear 2 is stuck.*in jam",
        ),
        ([hang, Counter, Counter, die], {}, EnvError, f"actor for environments 2 to 3 {KILLED}"),
        ([Counter, hang], {"timeout_s": 0.3}, EnvError, "Environment 1 did not return"),
        ([Counter, "Pendulum-v1"], {}, ValueError, "Environment 1 has the observation_space"),
        ([Counter] * 3 + ["Pendulum-v1"], {}, ValueError, "Environment 3 has .* but environment 2 has"),
        (
            [Counter] * 3 + [die],
            {"workers": 1},
            EnvError,
            f"worker for environments 2 to 3 {KILLED} inside environment 3",
        ),
    ],
)
def test_a_failure_is_named_and_leaves_nothing_behind(envs, options, error, message, no_leaks):
    before = children()  # Wine's desktop may be one.
    with pytest.raises(error, match=message) as caught:
        next(ParallelCollector(envs, steps=2, actors=2, **options))
    assert error is not EnvError or caught.value.env_ids[-1] == len(envs) - 1
    assert children() == before
    del caught


def test_asynchronous_actors_close_without_a_word(capfd):
    with ParallelCollector(Counter, steps=2, num_envs=2, actors=2, sync=False) as collector:
        next(collector)
        time.sleep(0.3)  # Each has sent a rollout that is never received.
    assert capfd.readouterr().err == ""


def test_an_abandoned_iterator_closes_its_environments_and_leaves_nothing_behind(tmp_path, no_leaks):
    class Tidy(Counter):
        def close(self):
            (tmp_path / str(os.getpid())).touch()

    before = children()
    for _ in ParallelCollector(Tidy, steps=2, num_envs=2, actors=2, sync=False):
        break
    assert children() == before
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("ctrl_c", [True, False])
def test_no_actor_outlives_a_signal_to_a_script_with_no_main_guard(ctrl_c):
    script = (
        "import time, briskrl, toys\n"
        "class Stuck(toys.Counter):\n"
        "    def step(self, action): print('stuck', flush=True); time.sleep(1000)\n"
        "next(briskrl.ParallelCollector([toys.Counter, Stuck], steps=2, actors=2))"
    )
    options = {"cwd": Path(__file__).parents[1], "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with in_own_terminal([sys.executable, "-c", script], **options) as caller:
        caller.stdout.readline()
        actors = descendants(caller.pid)
        press_ctrl_c(caller.pid) if ctrl_c else caller.terminate()
        assert len(actors) >= 2
        caller.communicate(timeout=10)  # the actors share its output, which ends only when they all have


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"actors": 3}, ValueError, "3 actors need at least as many environments"),
        ({"backend": "rey"}, ValueError, "Did you mean 'ray'"),
        ({"address": "auto"}, ValueError, 'Add backend="ray"'),
        ({"backend": "ray", "device": "cuda"}, ValueError, "run the policy on the CPU"),
        ({"policy": 3}, TypeError, "A policy is None"),
        ({"policy": partial(print, (x for x in ()))}, ValueError, "policy cannot be sent to an actor"),
    ],
)
def test_bad_arguments_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        ParallelCollector(Counter, **{"steps": 1, "num_envs": 2, "actors": 2} | options)
