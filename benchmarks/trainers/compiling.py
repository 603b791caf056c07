"""Whole runs in new interpreters: what compiling adds to a short one, and what a changed algorithm costs."""

import statistics
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from time import perf_counter

import briskrl
from benchmarks.runner import ROOT
from benchmarks.trainers.entry import training
from benchmarks.trainers.workloads import WORKLOADS
from briskrl.diagnostics.speed import rate, rounds

SETTINGS = {"plain": {"jit": False}, "default": {}}


def cost(name, quick):
    workload = WORKLOADS[name]
    with ExitStack() as stack:
        works = {key: training("with_briskrl", workload, **SETTINGS[key])(stack) for key in SETTINGS}
        speeds = rounds({key: partial(rate, work, 0.15) for key, work in works.items()}, 7)
    # The launches come second, so that none of them pays for reading the packages from the disk.
    seconds = rounds({key: partial(launch, "-m", __name__, name, key) for key in SETTINGS}, 3)
    extra_s = [default - plain for plain, default in zip(*seconds.values(), strict=True)]
    gain = statistics.median(default / plain for plain, default in zip(*speeds.values(), strict=True))
    plain_rate = statistics.median(speeds["plain"])
    return {
        "Steps": workload.warmup_steps,
        "`jit=False`, s": statistics.median(seconds["plain"]),
        "Extra with the default, s": extra_s,
        "Gain in steady state": f"{gain:.2f}x",
        "Repaid after, steps": repaid_after(
            workload.warmup_steps, statistics.median(extra_s), plain_rate, gain
        ),
    }


def repaid_after(steps, extra_s, plain_rate, gain):
    """When a run catches up that is `extra_s` behind after `steps`, and from there on `gain` times as fast."""
    if extra_s <= 0:
        return steps
    return round(steps + extra_s * plain_rate / (1 - 1 / gain), -1) if gain > 1 else "never"


def changed_ppo(quick):
    plain = "import briskrl; briskrl.evaluate(briskrl.train('ppo', 'CartPole-v1', steps=100_000), 'CartPole-v1', 10)"
    scripts = {"Plain PPO, s": ["-c", plain], "The example, s": ["examples/change_ppo.py"]}
    seconds = rounds({key: partial(launch, *script) for key, script in scripts.items()}, 5)
    ratios = [changed / plain for plain, changed in zip(*seconds.values(), strict=True)]
    return seconds | {"Ratio": ratios}


def launch(*arguments):
    """The seconds from starting a new interpreter until it has trained and ended."""
    start = perf_counter()
    subprocess.run([sys.executable, *arguments], cwd=ROOT, check=True, stdout=subprocess.DEVNULL)
    return perf_counter() - start


def short_run(workload, settings):
    options = workload.options | settings | {"steps": workload.warmup_steps}
    briskrl.train(workload.algo, workload.env, device="cpu", progress=False, **options)


if __name__ == "__main__":
    short_run(WORKLOADS[sys.argv[1]], SETTINGS[sys.argv[2]])
