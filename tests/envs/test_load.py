"""A pool on a busy machine. The load is made up, so that nothing here depends on the real one."""

import os
import signal
import threading
from functools import partial

import gymnasium as gym
import numpy as np
import psutil
import pytest
from gymnasium.utils import EzPickle
from gymnasium.utils.env_checker import data_equivalence
from toys import Counter

from briskrl import Collector, EnvError, machine, make_vec
from briskrl.diagnostics.speed import rounds
from briskrl.envs import moving, worker
from briskrl.envs.placement import LoadMonitor
from briskrl.envs.shard import Shard
from briskrl.runs.env_state import log_actions


class Movable(Counter):
    briskrl_movable = True

    def step(self, action):
        return *super().step(action)[:4], {"text": f"t={self.t}", "episode": self.episode}


class StartsAfresh(Counter, EzPickle):
    def __init__(self):
        Counter.__init__(self, 3)
        EzPickle.__init__(self)


@pytest.fixture
def leave(monkeypatch):
    """`leave(n)` makes other programs leave `n` of three cores. Pools look before every rollout or step."""
    state = {"free": 3, "now": 0}

    def look(load):
        state["now"] += 100
        load.advise(state["now"], state["free"], cheap=True)

    monkeypatch.setattr(machine, "usable_cores", lambda: 3)
    monkeypatch.setattr("briskrl.envs.placement.LOOK_EVERY_S", 0)
    monkeypatch.setattr(LoadMonitor, "look", look)
    return lambda free: state.update(free=free)


def processes(envs):
    return len(set(envs.call(lambda env: os.getpid())))


def lean(obs):
    return (obs.reshape(len(obs), -1)[:, -1] > 0).astype(int)


@pytest.mark.parametrize(("policy", "steps"), [(lean, 16), (lean, 1), (None, 16)])
@pytest.mark.parametrize(
    ("env", "moves"), [("CartPole-v1", True), ("Taxi-v4", True), (Movable, True), (StartsAfresh, False)]
)
def test_rollouts_are_the_same_while_load_comes_and_goes(leave, env, moves, policy, steps):
    options = {"steps": steps, "num_envs": 5, "seed": 0}
    with Collector(env, policy, **options) as auto, Collector(env, policy, workers=0, **options) as plain:
        for free in (3, 1, 1, 3, 3, 1, 3, 1):
            leave(free)
            ours, theirs = next(auto), next(plain)
            for name in ("obs", "next_obs", "action", "reward", "terminated", "truncated", "first", "info"):
                np.testing.assert_equal(getattr(ours, name), getattr(theirs, name))
            assert processes(auto) == (1 if moves and free == 1 else 3)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_vector_environment_may_move_between_an_episodes_end_and_its_reset(leave, mode):
    makers = [partial(Movable, length) for length in (1, 2, 3, 4)]
    with (
        make_vec(makers, autoreset_mode=mode) as auto,
        make_vec(makers, workers=0, autoreset_mode=mode) as plain,
    ):
        auto.reset(), plain.reset()
        for free in (1, 3, 1, 1, 3, 3, 1, 3, 1):
            leave(free)
            assert data_equivalence(auto.step([0] * 4), plain.step([0] * 4), exact=True)
            assert processes(auto) == (1 if free == 1 else 3)


@pytest.mark.parametrize("options", [{"workers": 2}, {"timeout_s": 60}, {"restarts": 1}])
def test_environments_that_were_to_stay_out_of_the_caller_do_and_their_workers_sleep(leave, options):
    with Collector(Movable, lean, steps=2, num_envs=2, **options) as collector:
        for free in (1, 3):
            leave(free)
            next(collector)
            assert os.getpid() not in collector.call(lambda env: os.getpid())
            for member in collector._source.members:
                assert bool(member.spin_s) == member.link.words[worker.SPIN] == (free == 3)


@pytest.fixture
def gathered(no_leaks, leave):
    leave(1)
    with make_vec(partial(Movable, 9), 3) as envs:
        envs.reset()
        envs.step([0] * 3)
        assert processes(envs) == 1
        yield envs


def test_stepping_in_groups_brings_the_workers_back_for_good(gathered):
    gathered.send([0], 2)
    assert gathered.recv()[1].tolist() == [2]
    assert processes(gathered) == 3
    gathered.step([0] * 3)
    assert processes(gathered) == 3


def test_a_new_wrapper_brings_the_workers_back(gathered):
    gathered.pool.wrap(gym.Wrapper)
    assert processes(gathered) == 3


def test_environments_that_can_no_longer_move_stay_in_the_caller(gathered, leave):
    gathered.set_attr("lock", threading.Lock())
    leave(3)
    assert gathered.step([0] * 3)[0].tolist() == [2] * 3
    assert processes(gathered) == 1
    with pytest.raises(RuntimeError, match="Set workers to a number"):
        gathered.send([0], 2)
    gathered.pool.wrap(lambda env: gym.wrappers.TimeLimit(env, 7))
    assert gathered.get_attr("_max_episode_steps") == (7, 7, 7)


def test_a_worker_that_died_while_parked_is_named(gathered, leave):
    gathered.pool.parked[1].process.popen.send_signal(signal.SIGTERM)
    gathered.pool.parked[1].process.popen.wait()
    leave(3)
    with pytest.raises(EnvError, match="The worker for environment 2"):
        gathered.step([0] * 3)


def test_ctrl_c_during_a_move_closes_the_pool(gathered, leave, monkeypatch):
    workers = [member.process.popen.pid for member in gathered.pool.parked]
    monkeypatch.setattr(Shard, "take", lambda *_: signal.raise_signal(signal.SIGINT))
    leave(3)
    with pytest.raises(KeyboardInterrupt):
        gathered.step([0] * 3)
    assert not any(map(psutil.pid_exists, workers))


def test_environments_that_reran_an_episode_still_move(leave):
    def rerun(env):
        env.reruning = env.rerun(env.episode())
        list(env.reruning)

    with Collector("CartPole-v1", steps=2, num_envs=3, seed=0, wrappers=[log_actions]) as collector:
        next(collector)
        collector.call(rerun)
        for free in (1, 3, 1):
            leave(free)
            next(collector)
            assert processes(collector) == free


def test_a_class_from_a_script_moves_both_ways_and_is_closed_once(leave, tmp_path):
    log = str(tmp_path / "closed")

    class Own(Counter):
        briskrl_movable = True

        def close(self):
            with open(log, "a") as file:
                file.write("x")

    with Collector(Own, steps=1, num_envs=3) as collector:
        for free in (1, 3, 1):
            leave(free)
            next(collector)
        assert collector.call(type) == (Own,) * 3 and processes(collector) == 1
    assert (tmp_path / "closed").read_text() == "xxx"


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: gym.make("Pendulum-v1"), True),
        (lambda: gym.wrappers.NormalizeObservation(gym.make("Acrobot-v1")), True),
        (lambda: gym.wrappers.FrameStackObservation(gym.make("MountainCar-v0"), 2), True),
        (lambda: log_actions(gym.make("CartPole-v1")), True),
        (lambda: gym.wrappers.TransformReward(gym.make("CartPole-v1"), abs), False),
        (lambda: type("Child", (Movable,), {})(), False),
        (lambda: Movable(end={"a", "set"}), False),
        (lambda: Movable(end=np.random.random), False),
        (lambda: Movable(end=np.random.mtrand._rand), False),
        (lambda: Movable(end=StartsAfresh()), False),
        (lambda: Movable(end=[state := np.zeros(4), state]), True),
        (lambda: Movable(end=list(np.zeros((4, 2)))), True),
        (lambda: Movable(end=[state := np.zeros(4), state[:2]]), False),
        (lambda: Movable(end=np.zeros(4).view(np.memmap)), False),
        (lambda: Movable(end=(x for x in "not yet spent")), False),
        (Counter, False),
    ],
)
def test_only_environments_made_of_known_parts_are_movable(make, expected):
    env = make()
    env.reset(seed=0)
    env.step(env.action_space.sample())
    assert moving.is_movable(env) == expected


@pytest.mark.parametrize(
    ("workers", "free", "cheap", "spin", "gather"),
    [
        (1, 1.9, True, True, False),
        (1, 1.0, True, False, True),
        (1, 1.0, False, False, False),
        (7, 12.0, True, True, False),
        (7, 6.0, True, False, False),
        (7, 2.0, True, False, True),
    ],
)
def test_the_advice_follows_the_free_cores(workers, free, cheap, spin, gather):
    load = LoadMonitor([os.getpid()] * workers)
    load.advise(0, free, cheap)
    assert (load.spin, load.gather) == (spin, gather)


def test_a_pool_that_gathers_again_and_again_stays_longer_each_time():
    load, stays, now = LoadMonitor([os.getpid()]), [], 0
    for _ in range(7):
        load.advise(start := now, 1, True)
        while load.gather:
            load.advise(now := now + 0.25, 2, True)
        stays.append(now - start)
    assert stays == [0.25, 0.5, 1, 2, 4, 8, 8]


def test_a_slow_move_makes_the_stay_longer():
    load = LoadMonitor([os.getpid()])
    load.advise(100, 1, True)
    load.stay(cost_s=0.5)
    for now, gather in (119, True), (120, False):
        load.advise(now, 2, True)
        assert load.gather == gather


@pytest.mark.parametrize(("others_s", "gather"), [(0, False), (1, True)])
def test_only_the_cpu_time_of_other_programs_counts_as_load(monkeypatch, others_s, gather):
    monkeypatch.setattr("time.perf_counter", lambda: now)
    monkeypatch.setattr("time.process_time", lambda: now)
    monkeypatch.setattr(psutil.Process, "cpu_times", lambda _: (now * (1 - others_s), 0))
    monkeypatch.setattr(machine, "cpu_use", lambda: [(64, 2 * now), (2, 2 * now)])
    now = 0
    load = LoadMonitor([os.getpid()])
    now, load.rows = 1, 10_000
    load.look()
    assert load.gather == gather


def test_the_turn_of_another_contender_in_a_benchmark_is_not_load(monkeypatch):
    clock = {"now": 0, "others": 0}
    monkeypatch.setattr(
        LoadMonitor, "_read", lambda _: (clock["now"], 0, [2 * clock["now"] - clock["others"]])
    )
    load = LoadMonitor([os.getpid()])

    def rival():
        clock.update(now=clock["now"] + 1, others=clock["others"] + 2)

    def pool():
        clock["now"], load.rows = clock["now"] + 1, 10_000
        load.look()
        return load.gather

    assert rounds({"rival": rival, "pool": pool}, 2)["pool"] == [False, False]
    rival()
    assert pool()


def test_a_cgroup_quota_is_one_more_limit(monkeypatch, tmp_path):
    (tmp_path / "cpu.max").write_text("150000 100000\n")
    (tmp_path / "cpu.stat").write_text("usage_usec 2500000\nuser_usec 2000000\n")
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "none")
    assert machine.cpu_use()[1:] == [(1.5, 2.5)]
