"""Runs a peer in a process of the peers' own interpreter, which trains during its turns and is idle between them.

That interpreter has no briskrl, and RLtools refuses to share a process with torch, so this module imports neither.
"""

import importlib
import importlib.metadata
import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict
from pathlib import Path

import psutil

from benchmarks.runner import ROOT
from benchmarks.tables import NotRun, Turn, cuda, reason
from benchmarks.trainers.workloads import Workload

PYTHON_VARIABLE = "BRISKRL_PEERS_PYTHON"
PACKAGES = {"rltools": "rltools", "sbx": "sbx-rl", "rejax": "rejax", "gymnax": "gymnax", "jax": "jax"}
PACKAGES |= {"gymnasium": "gymnasium", "stable_baselines3": "stable-baselines3"}
CACHE = Path(sys.prefix, "compiled")  # in a peer's process: what it compiles is kept for later runs
VERSIONS = set()  # of the packages that the peers' processes have used, for the results


def interpreter():
    return Path(os.environ.get(PYTHON_VARIABLE) or ROOT / ".venv-peers/bin/python")


def installed():
    if not interpreter().exists():
        raise NotRun("the environment of RLtools, SBX and rejax is not installed")
    return interpreter()


def training(library, workload, threads=1, device="cpu"):
    """A contender's `build`, for the module `library` of this package."""

    def build(stack):
        if device == "cuda":
            cuda()
        process = stack.enter_context(closing(PeerProcess(installed(), device=device)))
        VERSIONS.update(process.ask([library, asdict(workload), threads]))
        return Turn(process.ask)

    return build


class PeerProcess:
    """Runs `module`, which calls `serve` to answer the questions."""

    def __init__(self, python, module=__name__, device="cpu"):
        python, pipe = Path(python), subprocess.PIPE
        # RLtools loads MKL from the environment's own `lib`.
        libraries = filter(None, [str(python.parents[1] / "lib"), os.environ.get("LD_LIBRARY_PATH")])
        env = os.environ | {"LD_LIBRARY_PATH": os.pathsep.join(libraries), "JAX_PLATFORMS": device}
        env["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The contenders share the GPU's memory.
        self.process = subprocess.Popen(
            [python, "-m", module], cwd=ROOT, env=env, stdin=pipe, stdout=pipe, text=True, bufsize=1
        )

    def ask(self, question):
        with suppress(BrokenPipeError):
            print(json.dumps(question), file=self.process.stdin)
        if not (line := self.process.stdout.readline()):
            raise NotRun(f"its process ended with status {self.process.wait()}")
        if "error" in (answer := json.loads(line)):
            raise NotRun(answer["error"])
        return answer["value"]

    def close(self):
        if self.process.poll() is None:
            for compiler in psutil.Process(self.process.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    compiler.kill()
        self.process.kill()
        self.process.communicate()


def turn(work, seconds):
    steps, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds or not steps:
        steps += work()
    wait_until_idle()
    return steps / elapsed


def wait_until_idle(limit_s=2):
    """Thread pools spin for a while after their last task, which would take a core from the next contender."""
    end = time.monotonic() + limit_s
    while time.monotonic() < end:
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.001:
            return
    raise NotRun("its threads stay busy between turns")


def prepare(threads):
    """Before any peer is imported. JAX has no setting for its threads: it starts one for each core that it may use."""
    os.environ["MKL_NUM_THREADS"] = str(threads)
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(CACHE / f"jax-{threads}")
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    if sys.platform == "linux":
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-threads:])


def versions():
    used = [package for module, package in PACKAGES.items() if module in sys.modules]
    return [f"{package} {importlib.metadata.version(package)}" for package in used]


def answers(questions, stack):
    """The first question names the work. Each later one is the seconds of a turn, and its answer is steps/s."""
    library, fields, threads = next(questions)
    prepare(threads)
    workload = Workload(**fields)
    work = importlib.import_module(f"benchmarks.trainers.{library}").training(stack, workload)
    steps = 0
    while steps <= workload.warmup_steps:
        steps += work()
    turn(work, 0)
    yield versions()
    for seconds in questions:
        yield turn(work, seconds)


def serve(answers):
    """Ends with its input, and so with the process that started it."""
    output = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # the peers print
    with ExitStack() as stack:
        try:
            for value in answers(map(json.loads, sys.stdin), stack):
                print(json.dumps({"value": value}), file=output)
        except Exception as error:
            print(json.dumps({"error": reason(error)}), file=output)


if __name__ == "__main__":
    serve(answers)
