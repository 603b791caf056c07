"""Real crashes, hangs and signals. Workers are always fresh interpreters, whatever the start method."""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from functools import partial

import numpy as np
import psutil
import pytest
from reference import pairs
from toys import Counter

from briskrl import Collector, EnvError, make_vec

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="looks into /proc and /dev/shm")


def fail():
    raise KeyError("gearbox")


FAULTS = {
    "raise": fail,
    "segfault": lambda: ctypes.string_at(0),
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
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
        ("segfault", "killed by SIGSEGV inside environment 3"),
        ("kill", "killed by SIGKILL inside environment 3"),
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
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_ctrl_c_or_sigkill_of_the_caller_leaves_nothing(number, state):
    restore = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    command = [sys.executable, "-c", CALLER, state]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, preexec_fn=restore
    ) as caller:
        caller.stdout.readline()
        workers = psutil.Process(caller.pid).children(recursive=True)
        assert len(workers) == 2
        files = [
            m.path
            for m in psutil.Process(caller.pid).memory_maps()
            if "memfd:briskrl" in m.path or "/dev/shm" in m.path
        ]
        caller.send_signal(number)
        stderr = caller.communicate(timeout=5)[1]  # ends when the workers, which share the pipes, have gone
    assert stderr.count(b"Traceback") == (number == signal.SIGINT)
    assert all(
        not w.is_running() or w.status() == psutil.STATUS_ZOMBIE for w in psutil.wait_procs(workers, 0.2)[1]
    )
    assert not any(os.path.exists(path) for path in files if "/dev/shm" in path)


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
        os.kill(collector.call(lambda env: os.getpid())[1], signal.SIGKILL)
        collector.set_attr("level", 3)
        after = next(collector)
        assert collector.get_attr("level") == (3, 3)
        assert (pairs(after, 0), pairs(after, 1)) == ([(2, 3), (3, 4)], [(0, 1), (1, 2)])
        assert (after.stream_id == before.stream_id).tolist() == [True, False]
        assert after.start_step.tolist() == [2, 0]
        os.kill(collector.call(lambda env: os.getpid())[0], signal.SIGKILL)
        with pytest.raises(EnvError, match="environment 0 was killed by SIGKILL"):
            next(collector)
    del collector
