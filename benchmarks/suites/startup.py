"""What it takes to get going, each time in a new interpreter."""

import subprocess
import sys
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache, partial
from time import perf_counter

import psutil

from benchmarks import steppers
from benchmarks.steppers import PONG, Case
from benchmarks.tables import NotRun, Row, Table, Turn, ours, reason

SECONDS, MEMORY = "start-up, s", "memory, MB"


def contenders(case):
    """Ours, and each peer in the form that uses every core."""
    forms = ["Async", "Subproc", "Shmem", "Parallel", ""]
    peers = [peer for peer in steppers.every_peer(case) if peer.variant in forms]
    return [ours("`Collector`", partial(steppers.collector, case, steps=steppers.PEER_STEPS)), *peers]


@cache
def launch(env, num_envs, name):
    """Both rows come from one launch, as some peers need half a minute for it."""
    command = [sys.executable, "-m", __name__, env, str(num_envs), name]
    start = perf_counter()
    with psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        answers = (
            line.removeprefix("answer:").strip() for line in process.stdout if line.startswith("answer:")
        )
        if problem := next(answers, "its process ended"):
            raise NotRun(problem)
        seconds, family = perf_counter() - start, [process, *process.children(recursive=True)]
        sizes = [member.memory_full_info() for member in family]
        for member in family:  # some take seconds to close
            with suppress(psutil.NoSuchProcess):
                member.kill()
    return {SECONDS: seconds, MEMORY: sum(size.pss if psutil.LINUX else size.uss for size in sizes) / 1e6}


def row(case, figure):
    def fresh(contender):
        turn = Turn(lambda _: launch(case.env, case.num_envs, contender.name)[figure])
        return replace(contender, build=lambda stack: turn)

    return Row(f"{case.name}: {figure}", [fresh(contender) for contender in contenders(case)], quick=False)


TABLES = [
    Table(
        "start",
        "Start-up time and memory",
        """Start-up is the time from launching Python to having 16 steps of every environment, imports included.
Memory is that of all processes at that moment, with each shared page counted once (PSS). Each peer uses every core,
and starts its processes by fork. Each figure is from a single launch, so it has no spread.""",
        [row(Case(PONG), figure) for figure in (SECONDS, MEMORY)],
        unit="less is better",
        repeats=1,
        reasons={
            (
                f"*{SECONDS}",
                "Gymnasium",
            ): "Gymnasium starts its workers by fork. briskrl starts new interpreters, which is safe "
            "after threads and CUDA have started, and works on every system. But each imports its packages again.",
            (f"*{SECONDS}", "EnvPool"): "It starts no process, and loads its games on threads, in C++.",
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
