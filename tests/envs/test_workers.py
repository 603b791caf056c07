"""Real crashes, hangs and signals. Workers are always fresh interpreters, whatever the start method."""

import ctypes
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from functools import partial
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from processes import KILLED, SIGKILL, WINDOWS, descendants, in_own_terminal, press_ctrl_c, running
from reference import pairs
from toys import Counter

from briskrl import Collector, EnvError, make_vec
from briskrl.envs import process


def fail():
    raise KeyError("gearbox")


def segfault():
    """On Windows, ctypes would make an exception of it, so it happens in a thread that Python does not know."""
    if WINDOWS:
        ctypes.windll.kernel32.SetErrorMode(2)  # no dialog
        ctypes.windll.kernel32.CreateThread(None, None, ctypes.c_void_p(8), None, 0, None)
        time.sleep(1000)
    ctypes.string_at(0)


FAULTS = {
    "raise": fail,
    "segfault": segfault,
    "kill": lambda: os.kill(os.getpid(), SIGKILL),
    "exit": lambda: (threading.Timer(1000, print).start(), sys.exit(7)),
    "hang": lambda: time.sleep(1000),
}


class Faulty(Counter):
    def __init__(self, fault, where):
        super().__init__(9)
        self.fault, self.where = fault, where
        self.maybe("constructor")

    def maybe(self, where):
        if where == self.where:
            FAULTS[self.fault]()

    def reset(self, **options):
        self.maybe("reset")
        return super().reset(**options)

    def step(self, action):
        self.maybe("step")
        return super().step(action)

    def close(self):
        self.maybe("close")


def play(makers, **options):
    with make_vec(makers, **options) as envs:
        envs.reset()
        envs.step([0] * envs.num_envs)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("where", ["constructor", "reset", "step", "close"])
def test_an_exception_arrives_with_its_index_message_and_traceback(where, workers):
    children = psutil.Process().children()
    with pytest.raises(
        EnvError, match=f"(?s)Environment 3 raised KeyError in .*{where}.*gearbox.*line .* in fail"
    ) as caught:
        play([Counter] * 3 + [partial(Faulty, "raise", where)], workers=workers)
    assert caught.value.env_ids == (3,)
    assert psutil.Process().children() == children


def test_the_pool_works_again_after_an_exception_and_a_reset():
    with make_vec([Counter, partial(Faulty, "raise", "step")], workers=2) as envs:
        envs.reset()
        with pytest.raises(EnvError):
            envs.step([0, 0])
        envs.set_attr("where", None)
        envs.reset()
        assert envs.step([0, 0])[0].tolist() == [101, 101]


@pytest.mark.parametrize(
    ("fault", "fate"),
    [
        ("segfault", ("crashed with code 0xC0000005" if WINDOWS else "SIGSEGV") + " inside environment 3"),
        ("kill", f"{KILLED} inside environment 3"),
        ("exit", "exited with code 7"),
    ],
)
def test_a_dead_worker_is_named_even_while_another_is_stuck(fault, fate):
    children = psutil.Process().children()
    makers = [partial(Faulty, "hang", "step"), Counter, Counter, partial(Faulty, fault, "step")]
    with make_vec(makers, workers=2) as envs:
        envs.reset()
        start = time.monotonic()
        with pytest.raises(EnvError, match=f"environments 2 to 3 .*{fate}"):
            envs.step([0] * 4)
        assert time.monotonic() - start < 2
    assert psutil.Process().children() == children


@pytest.mark.parametrize("where", ["constructor", "reset", "step"])
def test_a_hang_is_named_after_timeout_s(where):
    children = psutil.Process().children()
    with pytest.raises(EnvError, match=r"Environment 1 did not return within timeout_s=0\.5"):
        play([Counter, partial(Faulty, "hang", where)], workers=1, timeout_s=0.5)
    assert psutil.Process().children() == children


def test_close_returns_though_an_environment_hangs_in_its_own(no_leaks):
    play([partial(Faulty, "hang", "close")], timeout_s=0.5)


def test_timeout_s_bounds_one_call_not_a_rollout_nor_a_step_with_its_reset():
    class Slow(Counter):
        def observe(self):
            time.sleep(0.5)
            return super().observe()

    with Collector(partial(Slow, 1), steps=2, workers=1, timeout_s=0.85) as collector:
        assert next(collector).reward.sum() == 2


@pytest.mark.timeout(1200)  # Under Wine, each start takes seconds.
def test_opening_and_closing_100_times_leaks_nothing(no_leaks):
    for k in range(100):
        if k % 2:
            play([Counter] * 2, workers=1)
        else:
            next(Collector(Counter, steps=2, workers=1))  # never closed, only dropped


def test_an_idle_pool_sleeps():
    with make_vec(Counter, 2, workers=1) as envs:
        envs.reset()
        worker = psutil.Process(envs.pool.members[0].process.popen.pid)
        time.sleep(0.2)
        before = sum(worker.cpu_times()[:2])
        time.sleep(0.3)
        assert sum(worker.cpu_times()[:2]) - before < 0.03


def test_factories_are_called_once_each_and_at_the_same_time(tmp_path):
    def make():
        with open(tmp_path / "calls", "a") as file:
            file.write(f"{os.getpid()}\n")
        while len(set((tmp_path / "calls").read_text().split())) < 4:  # for ever, unless all four overlap
            time.sleep(0.01)
        return Counter()

    play([make] * 8, workers=4, timeout_s=60)
    assert len((tmp_path / "calls").read_text().split()) == 8


CALLER = """
import multiprocessing, sys, time
import gymnasium as gym, briskrl
multiprocessing.set_start_method("spawn")

class Stuck(gym.Wrapper):
    def step(self, action):
        print("stepping", flush=True)
        time.sleep(1000)

wrappers = [Stuck] * (sys.argv[1] == "stuck")
collector = briskrl.Collector("CartPole-v1", steps=5, num_envs=2, workers=2, wrappers=wrappers)
next(collector)
print("stepping", flush=True)
time.sleep(1000)
"""


@pytest.mark.parametrize("state", ["idle", "stuck"])
@pytest.mark.parametrize("ctrl_c", [True, False])
def test_ctrl_c_or_sigkill_of_the_caller_leaves_nothing(ctrl_c, state):
    command = [sys.executable, "-c", CALLER, state]
    with in_own_terminal(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as caller:
        caller.stdout.readline()
        workers = descendants(caller.pid)
        maps = psutil.Process(caller.pid).memory_maps() if sys.platform == "linux" else []
        press_ctrl_c(caller.pid) if ctrl_c else caller.kill()
        stderr = caller.communicate(timeout=10)[1]  # ends when the workers, which share the pipes, have gone
    assert stderr.count(b"Traceback") == ctrl_c
    assert len(workers) >= 2 and running(workers) == []
    assert not any(os.path.exists(m.path) for m in maps if "/dev/shm" in m.path)


DEFERRING = """
import time, gymnasium as gym, briskrl
from briskrl.runs.interruptions import deferred_signals

class Slow(gym.Wrapper):
    def step(self, action):
        time.sleep(0.05)
        return super().step(action)

with briskrl.Collector("CartPole-v1", steps=2, workers=1, wrappers=[Slow]) as collector:
    with deferred_signals("stopping") as caught:
        print("stepping", flush=True)
        while not caught:
            next(collector)
        print(int(next(collector).reward.sum()), flush=True)
"""


def test_a_ctrl_c_that_is_held_back_does_not_break_the_wait_for_a_worker():
    with in_own_terminal([sys.executable, "-c", DEFERRING], stdout=subprocess.PIPE) as caller:
        caller.stdout.readline()
        press_ctrl_c(caller.pid)
        assert caller.communicate(timeout=60)[0].split() == [b"2"]


def test_a_program_that_an_environment_started_ends_with_its_crashed_worker():
    def start(env):
        return subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"]).pid

    with make_vec(partial(Faulty, "kill", "step"), 1, workers=1) as envs:
        simulator = psutil.Process(envs.call(start)[0])
        envs.reset()
        with pytest.raises(EnvError, match=KILLED):
            envs.step([0])
    assert running([simulator]) == []


def test_a_worker_that_dies_as_it_starts_is_reported(monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "nonsense")
    with pytest.raises(EnvError, match="worker for environment 0 exited with code 1"):
        make_vec(Counter, 1, workers=1)


def test_a_default_timeout_for_sockets_does_not_reach_the_pipes():
    socket.setdefaulttimeout(1e-6)
    try:
        with make_vec(Counter, 1, workers=1) as envs:
            envs.reset()
            assert envs.call(lambda env: bytes(10**6)) == (bytes(10**6),)
    finally:
        socket.setdefaulttimeout(None)


def test_polling_as_on_macos_sees_a_reply_soon_after_it_comes(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(process, "perf_counter", lambda: now[0])
    monkeypatch.setattr(process, "time", SimpleNamespace(sleep=lambda s: now.__setitem__(0, now[0] + s)))
    assert process.poll(lambda _: now[0] >= 1.4e-3, 0.05)
    assert now[0] <= 1.4e-3 * 17 / 16
    now[0] = 0.0
    assert not process.poll(lambda _: False, 0.05)
    assert 0.05 <= now[0] <= 0.05 * 17 / 16


@pytest.mark.skipif(sys.platform != "linux", reason="needs a mount namespace")
def test_rollouts_larger_than_a_small_dev_shm_work():
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("needs a mount namespace")
    code = (
        "import briskrl; c = briskrl.Collector('PongNoFrameskip-v4', steps=200, num_envs=2, workers=1);"
        "print(next(c).obs.nbytes)"
    )
    script = f'mount -t tmpfs -o size=1m tmpfs /dev/shm && "{sys.executable}" -c "{code}"'
    assert subprocess.check_output(["unshare", "-rm", "sh", "-c", script], text=True) == "40320000\n"


class CrashesOnce(Counter):
    def __init__(self, marker, at, fault="segfault"):
        super().__init__(3)
        self.marker, self.at, self.fault, self.calls = marker, at, fault, 0
        self.episode = 4 if marker.exists() else -1

    def step(self, action):
        self.calls += 1
        if self.calls == self.at and not self.marker.exists():
            self.marker.touch()
            FAULTS[self.fault]()
        return *super().step(action)[:4], {"text": f"t={self.t}", "action": action}


class Ages:
    def initial_state(self, n):
        return np.zeros(n, int)

    def act(self, obs, state, *, first, deterministic, rng):
        state[:] = np.where(first, 0, state + 1)
        return (obs >= 500).astype(int), {"age": state}, state


@pytest.mark.parametrize("fault", ["segfault", "hang"])
def test_a_restart_truncates_broken_episodes_at_their_last_good_step(tmp_path, fault):
    makers = [partial(Counter, 9), partial(Counter, 2), partial(CrashesOnce, tmp_path / "crashed", 6, fault)]
    with Collector(makers, Ages(), steps=7, workers=2, restarts=1, timeout_s=1) as collector:
        collector.set_attr("level", [1, 2, 3])
        rollout = next(collector)
        assert (collector.restarts, collector.broken_episodes) == (1, 2)
        assert collector.get_attr("level") == (1, 2, 3)
    assert pairs(rollout, 0) == [(t, t + 1) for t in range(7)]
    assert pairs(rollout, 1) == [(0, 1), (1, 2), (100, 101), (101, 102), (200, 201), (0, 1), (1, 2)]
    assert pairs(rollout, 2) == [(0, 1), (1, 2), (2, 3), (100, 101), (101, 102), (500, 501), (501, 502)]
    assert np.argwhere(rollout.truncated).tolist() == [[4, 1], [4, 2]]
    assert rollout.valid.all() and rollout.first[5].tolist() == [False, True, True]
    assert rollout.action[:, 2].tolist() == rollout.info["action"][:, 2].tolist() == [0] * 5 + [1, 1]
    assert rollout.extras["age"][5:].tolist() == [[5, 0, 0], [6, 1, 1]]
    assert rollout.info["text"][:, 2].tolist() == [f"t={t}" for t in (1, 2, 3, 1, 2, 1, 2)]


def test_a_worker_lost_between_rollouts_starts_new_streams_until_no_restart_is_left(no_leaks):
    with Collector(partial(Counter, 9), steps=2, num_envs=2, workers=2, restarts=1) as collector:
        before = next(collector)
        os.kill(collector.call(lambda env: os.getpid())[1], SIGKILL)
        collector.set_attr("level", 3)
        after = next(collector)
        assert collector.get_attr("level") == (3, 3)
        assert (pairs(after, 0), pairs(after, 1)) == ([(2, 3), (3, 4)], [(0, 1), (1, 2)])
        assert (after.stream_id == before.stream_id).tolist() == [True, False]
        assert after.start_step.tolist() == [2, 0]
        os.kill(collector.call(lambda env: os.getpid())[0], SIGKILL)
        with pytest.raises(EnvError, match=f"environment 0 {KILLED}"):
            next(collector)
    del collector
