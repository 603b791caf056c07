"""Runs a table in worker processes, so that a hang or a crash costs one cell."""

import json
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]
POLL_S, START_S = 0.5, 120
LOG = ROOT / "build" / "benchmarks.log"  # the simulators' and peers' own output, and tracebacks


def run(suite, table, rows, myosuite_python, **options):
    """Yields `(row's name, result)`. The `options` are `quick`, `seconds`, `repeats` and `columns`."""
    order = {"suite": suite, "table": table.name, "packages": sysconfig.get_path("purelib"), **options}
    for python, myosuite in (sys.executable, False), (myosuite_python, True):
        todo = {row.name: {} for row in rows if row.myosuite == myosuite}
        if not Path(python).exists():
            for name in todo:
                yield name, {"not_run": "MyoSuite's environment is not installed"}
            continue
        command = [python, "-m", "benchmarks.worker"]
        if table.loopback:
            command = [sys.executable, ROOT / "tests" / "loopback.py", *command]
        while todo:
            yield from until_it_ends(command, order, todo, table.patience_s)


def until_it_ends(command, order, todo, patience_s):
    """Takes rows out of `todo`. If the worker is lost, the contender that was busy is left out of the next try."""
    busy = ""  # a contender, or "" for the row as a whole, or None between rows
    with closing(events(command, order | {"rows": todo}, patience_s)) as news:
        for event in news:
            if "row" in event:
                del todo[event["row"]]
                yield event["row"], event["result"]
            elif "ended" in event and todo:
                name = next(iter(todo))
                if busy:
                    todo[name][busy] = event["ended"]
                elif busy is not None:
                    del todo[name]
                    yield name, {"not_run": event["ended"]}
            busy = event.get("busy")


def events(command, order, patience_s):
    LOG.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder, LOG.open("ab") as log:
        path = Path(folder, "events")
        path.touch()
        command = [*command, json.dumps(order | {"events": str(path)})]
        worker = subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log)
        family, seen, silent_s = set(), 0, 0
        try:
            while True:
                with suppress(subprocess.TimeoutExpired):
                    worker.wait(POLL_S)
                lines = path.read_text(encoding="utf-8").split("\n")[seen:-1]
                yield from map(json.loads, lines)
                seen, silent_s = seen + len(lines), 0 if lines else silent_s + POLL_S
                if worker.returncode is not None:
                    yield {"ended": f"its process ended with status {worker.returncode}"}
                    return
                family.update(psutil.Process(worker.pid).children(recursive=True))  # a crash orphans them
                if silent_s > (patience_s if seen else START_S):
                    yield {"ended": f"no answer in {silent_s - POLL_S:g} s"}
                    return
        finally:
            for process in family:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            worker.kill()
            worker.wait()
