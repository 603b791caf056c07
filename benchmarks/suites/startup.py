"""What it takes to get going, each time in a new interpreter."""

import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from time import perf_counter

import psutil

from benchmarks import steppers
from benchmarks.steppers import CARTPOLE, CHEETAH, PONG, Case
from benchmarks.tables import NotRun, Row, Table, Turn, ours, reason


def contenders(case):
    """Ours, and each peer in the form that uses every core."""
    forms = ["Async", "Subproc", "Shmem", "Parallel", ""]
    peers = [peer for peer in steppers.every_peer(case) if peer.variant in forms]
    return [ours("`Collector`", partial(steppers.collector, case, steps=steppers.PEER_STEPS)), *peers]


def started(case, name, figure, seconds):
    """`figure(process, seconds until its first steps)`."""
    command = [sys.executable, "-m", __name__, case.env, str(case.num_envs), name]
    start = perf_counter()
    with psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        answers = (
            line.removeprefix("answer:").strip() for line in process.stdout if line.startswith("answer:")
        )
        if problem := next(answers, "its process ended"):
            raise NotRun(problem)
        value = figure(process, perf_counter() - start)
        for member in family(process):  # some take seconds to close
            member.kill()
    return value


def family(process):
    return [process, *process.children(recursive=True)]


def megabytes(process, seconds):
    if not psutil.LINUX:
        raise NotRun("only Linux splits shared pages between their processes")
    return sum(member.memory_full_info().pss for member in family(process)) / 1e6


def row(case, figure, quick=False):
    def fresh(contender):
        turn = Turn(partial(started, case, contender.name, figure))
        return replace(contender, build=lambda stack: turn)

    return Row(case.name, [fresh(contender) for contender in contenders(case)], quick=quick)


TABLES = [
    Table(
        "start",
        "Start-up",
        "From launching Python to having 16 steps of every environment, imports included. Each peer is in the form "
        "that uses every core, and starts its processes by fork.",
        [row(Case(CARTPOLE), lambda process, seconds: seconds)],
        unit="s",
        repeats=2,
        reasons={
            ("*", "Gymnasium"): "It forks. Our workers are new interpreters, which is safe after threads and "
            "CUDA have started and is the same on every system, but each imports NumPy and Gymnasium again.",
            ("*", "EnvPool"): "It starts threads, and no process.",
        },
    ),
    Table(
        "memory",
        "Memory",
        "All processes at that moment, with each shared page counted once (PSS).",
        [row(Case(CHEETAH, 32), megabytes), row(Case(PONG), megabytes, quick=True)],
        unit="MB",
        repeats=1,
        reasons={
            (
                "*",
                "Gymnasium",
            ): "Its forks share their parent's imports, and it holds one step where we hold 16.",
            ("*", "EnvPool"): "It is one process, and holds no Python object for an environment.",
        },
    ),
]

if __name__ == "__main__":
    env, num_envs, name = sys.argv[1:]
    with ExitStack() as stack:
        try:
            next(one for one in contenders(Case(env, int(num_envs), fresh=True)) if one.name == name).build(
                stack
            )()
            print("\nanswer:", flush=True)
        except Exception as error:
            print("\nanswer:", reason(error), flush=True)
        sys.stdin.read()
