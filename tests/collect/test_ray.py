"""A real Ray, in one process that has only a loopback network."""

import importlib.util
import os
import sys

import loopback
import pytest

from briskrl import ParallelCollector

SCRIPT = """
import os, signal
import psutil, pytest, ray
from parallel_checks import *
from briskrl.collect.actors import on_ray

ray.init = partial(ray.init, num_cpus=3)  # whatever this machine has

with ParallelCollector(Counter, steps=3, actors=1, backend="ray") as first:
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    with pytest.raises(ValueError, match="4 actor processes need 4 CPUs, but the Ray cluster has 3"):
        ParallelCollector(Counter, steps=1, num_envs=4, actors=4, backend="ray")
    assert_like_collector(backend="ray")
    assert_an_error_in_close_is_raised(actors=1, backend="ray")
    assert_async_is_exact(backend="ray")
    assert_lost_actor_is_replaced(backend="ray")
    with pytest.raises(RuntimeError, match="Gearbox: gear 2 is stuck"):
        next(ParallelCollector(Counter, jam, steps=1, actors=1, backend="ray"))
    on_ray.PLACEMENT_TIMEOUT_S = 0.5
    with pytest.raises(RuntimeError, match="no node with 3 free CPU"):
        ParallelCollector(Counter, steps=1, actors=1, workers=3, backend="ray")
    assert next(first).obs[:, 0].tolist() == [0, 1, 100]

assert not ray.is_initialized()
others = [p for p in psutil.process_iter() if p.pid not in (1, os.getpid())]
left = [p.cmdline() for p in psutil.wait_procs(others, 5)[1] if p.status() != psutil.STATUS_ZOMBIE]
assert not left, left
"""


def test_ray_actors_give_exact_data_are_replaced_and_leave_nothing_behind():
    if not importlib.util.find_spec("ray") or not loopback.available():
        pytest.skip("needs Ray and a network namespace")
    done = loopback.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, timeout=200)
    assert not done.returncode, done.stdout + done.stderr


@pytest.mark.parametrize("before", [None, "1"])
def test_usage_reporting_is_off_while_ray_starts(monkeypatch, before):
    ray, name, seen = pytest.importorskip("ray"), "RAY_USAGE_STATS_ENABLED", []

    def refuse(*args, **options):
        seen.append(os.environ[name])
        raise ConnectionError

    monkeypatch.setattr(ray, "init", refuse)
    monkeypatch.setenv(name, before) if before else monkeypatch.delenv(name, raising=False)
    with pytest.raises(ConnectionError):
        ParallelCollector("CartPole-v1", steps=1, actors=1, backend="ray")
    assert seen == ["0"] and os.getenv(name) == before
