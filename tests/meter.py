"""Counts what some work asks of the interpreter, leaving out the environment's own part and all waiting."""

import gc
import os
import pickle
import sys
import tracemalloc
from collections import Counter
from multiprocessing.connection import Connection

import gymnasium as gym
import numpy as np

from briskrl.envs.pool import Pool
from briskrl.envs.process import spin
from briskrl.envs.worker import Worker

# Smaller allocations come and go with the interpreter's free lists, and show in the calls anyway.
LARGE_BYTES = 2048


class Plain(gym.Env):
    """Episodes of 50 steps, with `width` floats to an observation and an info of the kind that `info` names."""

    action_space = gym.spaces.Discrete(2)

    def __init__(self, width=1024, info="none"):
        self.observation_space = gym.spaces.Box(0, 50, (width,), np.float32)
        self.width, self.info, self.steps = width, info, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(self.width, np.float32), {}

    def step(self, action):
        self.steps += 1
        info = {
            "none": {},
            "numbers": {"count": self.steps, "x": np.float64(0.5), "y": np.float32(2), "flag": True},
            "same string": {"text": "the same each time"},
            "new strings": {"text": f"step {self.steps:05} of seed {self.np_random_seed}"},
        }[self.info]
        return np.full(self.width, self.steps % 50, np.float32), 1.0, self.steps % 50 == 0, False, info


_LEFT_OUT = {f.__code__ for f in (Plain.step, Plain.reset, spin, Worker.check, Pool._follow)}
_SEND, _RECEIVE = Connection.send_bytes.__code__, Connection.recv_bytes.__code__


class Meter:
    """Between `start` and `stop`, counts this thread's Python and C calls, large allocations and pickled bytes."""

    def start(self):
        self.counts, self.inside, self.dumps = Counter(), None, pickle.dumps
        pickle.dumps = self._dumps
        gc.disable()  # it would run the finalizers of other tests' garbage
        tracemalloc.start()
        self.level = 0
        sys.setprofile(self._see)

    def stop(self):
        sys.setprofile(None)
        tracemalloc.stop()
        gc.enable()
        pickle.dumps = self.dumps
        return self.counts

    def _dumps(self, *args, **kwargs):
        data = self.dumps(*args, **kwargs)
        self.counts["pickled"] += len(data)
        return data

    def _see(self, frame, event, arg):
        if self.inside is None:
            # The highest point since the last event: this sees a temporary that is gone again.
            if (rise := tracemalloc.get_traced_memory()[1] - self.level) >= LARGE_BYTES:
                self.counts["allocated"] += rise
            self._count(frame, event, arg)
        elif event == "return" and frame is self.inside:
            self.inside = None
        tracemalloc.reset_peak()
        self.level = tracemalloc.get_traced_memory()[0]

    def _count(self, frame, event, arg):
        code = frame.f_code
        if event == "call" and code in _LEFT_OUT:
            self.inside = frame
        elif event == "call" or (event == "c_call" and arg.__name__ != "acquire"):
            self.counts["calls"] += 1
        # Whatever crosses a pipe was pickled, though perhaps not by `dumps`.
        if event == "call" and code is _SEND:
            self.counts["piped"] += len(frame.f_locals["buf"])
        elif event == "return" and code is _RECEIVE:
            self.counts["piped"] += len(arg)


def start_in_worker(env, caller):
    if os.getpid() != caller and not sys.getprofile():
        env.meter = Meter()
        env.meter.start()


def stop_in_worker(env):
    return vars(env).pop("meter").stop() if "meter" in vars(env) else Counter()
