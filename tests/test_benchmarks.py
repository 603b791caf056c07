"""The benchmarks' arithmetic and reports, on made-up numbers. Nothing here is timed."""

import csv
import math
import re
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import gymnasium as gym
import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from briskrl.diagnostics.speed import rounds

ROOT = Path(__file__).parent.parent
# Only for this import: with the root on the path, other tests' workers would import their test modules.
with mock.patch.object(sys, "path", [str(ROOT), *sys.path]):
    from benchmarks import busy, compare, display, figures, report, runner, tables
    from benchmarks.tables import NotRun, Row, Table, ours
    from benchmarks.trainers import cold, compiling, isolated, workloads


def cell(name, side, samples, variant=""):
    outcome = {"not_run": samples} if isinstance(samples, str) else {"samples": samples, "startup_s": 1}
    return {"name": name, "side": side, "variant": variant, **outcome}


def result(*cells, quick=False):
    return {"cells": list(cells), "quick": quick, "hardware": "2 cores of X", "versions": ["numpy 2.0"]}


def test_every_other_round_runs_backwards():
    clock = iter(range(6))
    assert rounds({"a": lambda: next(clock), "b": lambda: next(clock)}, 3) == {"a": [0, 3, 4], "b": [1, 2, 5]}


def test_the_interval_is_that_of_the_sign_test():
    # Of 20 fair coins, at most 3 are heads with chance 0.0013, and at most 4 with 0.0059.
    assert compare.judge([1] * 20, range(20, 0, -1)) == (4, 10.5, 17)


def test_too_few_pairs_prove_nothing():
    assert compare.judge([1] * 7, [2] * 7) == (0, 2, math.inf)  # 1/128 is above the risk


@given(st.lists(st.floats(0.01, 100), min_size=8, max_size=50))
def test_drift_that_both_versions_meet_changes_no_verdict(drift):
    words = [compare.judge(drift, np.multiply(drift, ratio)).word for ratio in (0.9, 1, 1.02, 1.05)]
    assert words == ["faster", "same", "same", "SLOWER"]


def test_noise_passes_and_a_slowdown_within_it_is_caught():
    rng = np.random.default_rng(0)
    for old, new in rng.lognormal(0, 0.1, (100, 2, 100)):
        new[:3] *= 10
        assert compare.judge(old, new).word == "same"
        assert compare.judge(old, new * 1.2).word == "SLOWER"


@pytest.mark.parametrize(("again", "fails"), [(1.2, True), (1.0, False)])
def test_a_slowdown_must_show_in_a_second_pair_of_processes(again, fails):
    asked = []

    def race(workloads, seconds):
        asked.append(workloads)
        slow = {"Workload D": 1.2 if len(asked) == 1 else again}
        return {name: ([1] * 20, [slow.get(name, 1)] * 20) for name in workloads}

    rows, slower = compare.compare(race, 1)
    assert (slower, asked[1:]) == (fails, [["Workload D"]])
    assert [row[0] for row in rows if row[-1] != "same"] == ["Workload D"] * fails


def test_words_choose_the_workloads_to_compare():
    assert compare.named(["soft", "RECURRENT"]) == ["Recurrent PPO", "Soft Q-learning"]
    assert "Recurrent PPO" not in compare.named([])
    with pytest.raises(compare.Failure, match="'nonsense'"):
        compare.named(["soft", "nonsense"])


def test_an_unknown_commit_is_named(tmp_path):
    with pytest.raises(compare.Failure, match="no-such-commit"):
        compare.export("no-such-commit", tmp_path)


def test_a_row_shows_paired_ratios_to_the_best_variant_of_the_best_peer():
    table = Table("t", "T", "", [Row("row", [ours("we", None)])])
    cells = [
        cell("we", "ours", [100, 200, 400]),
        cell("limit", "bound", [125, 250, 500]),
        cell("A", "peer", [10, 20, 40], "slow"),
        cell("A", "peer", [50, 50, 400], "fast"),  # we are 2, 4 and 1 times that
        cell("B", "peer", [25, 50, 100]),
        cell("C", "peer", "no <b>|"),
    ]
    header, _, line, _, note = display.grid(table, {"row": result(*cells, quick=True)}).splitlines()
    assert header == "| steps/s | we | limit | A | B | C | Share of limit | To the best peer |"
    assert line == (
        "| row (quick run) | 200 | 250 | 100 (2.00x, fast) | 50.0 (4.00x) | not run (1) | 80% (80-80) "
        "| 2.00x (1.50-3.00) |"
    )
    assert note == r"(1) no \<b\>\|."


@pytest.mark.parametrize(("unit", "winner"), [("steps/s", "more"), ("µs", "less"), ("MB", "less")])
def test_the_unit_says_who_wins(unit, winner):
    cells = (
        cell("we", "ours", [2]),
        cell("more", "peer", [4]),
        cell("less", "peer", [1]),
        cell("b", "bound", [9]),
    )
    (loss,) = figures.losses(Table("t", "T", "", [Row("row")], unit), {"row": result(*cells)})
    assert (loss.peer, loss.ratio.median) == (winner, 0.5)


def test_the_report_merges_runs_and_lists_every_cell_that_a_peer_wins(tmp_path, capsys):
    (tmp_path / report.RESULTS).mkdir(parents=True)
    (tmp_path / "docs").mkdir()
    manual, readme = tmp_path / "docs/performance.md", tmp_path / "README.md"
    manual.write_text(
        "".join(
            f"own {x}\n<!-- bench:{x} -->old<!-- /bench -->\n" for x in ("setting", "suite s", "peer-wins")
        )
    )
    readme.write_text("<!-- bench:headlines --><!-- /bench -->")
    rows = [Row("won", headline="Winning"), Row("known 1"), Row("unknown"), Row("tied"), Row("free")]
    table = Table("t", "T", r"About \1.", rows, reasons={("known *", "P"): "It is C."})

    def against(*samples):
        return result(cell("we", "ours", [6, 6, 6]), cell("P", "peer", list(samples)))

    report.store(table, {"won": against(9, 9, 9), "known 1": against(12, 12, 12)}, tmp_path)
    report.store(
        table, {"won": against(2, 2, 2), "unknown": against(8, 8, 8), "tied": against(4, 7, 7)}, tmp_path
    )
    report.store(table, {"free": {"figures": {"MB": [1, 2, 3]}, "quick": False}}, tmp_path)
    report.write({"s": [table]}, tmp_path)
    text = manual.read_text(encoding="utf-8")
    wins = text.partition("own peer-wins")[2]
    assert re.findall(r"^(?:\| `t` \| (.*?) \|.*|([^|<\n].{6}).*)$", wins, re.MULTILINE) == [
        *[("", "It is C"), ("known 1", "")],
        *[("", "**UNEXP"), ("unknown", "")],
        *[("", "A tie: "), ("tied", "")],
    ]
    assert capsys.readouterr().err == "UNEXPLAINED: P wins in t, unknown: we are 0.750x.\n"
    assert "old" not in text and r"About \1." in text and "2 cores of X, with numpy 2.0." in text
    assert "| Winning | P | 3.0x |" in readme.read_text()
    assert "| unknown | 6.00 | 8.00 |" in (tmp_path / report.RESULTS / "README.md").read_text(
        encoding="utf-8"
    )
    assert {path.name for path in tmp_path.rglob("*.png")} == {"speed.png", "t.png"}
    with (tmp_path / report.RESULTS / "results.csv").open(encoding="utf-8") as file:
        lines = [
            [line[key] for key in ("row", "column", "q1", "median", "q3")] for line in csv.DictReader(file)
        ]
    assert lines[-2:] == [["tied", "P", "5.5", "7", "7"], ["free", "MB", "1.5", "2", "2.5"]]
    report.write({"s": [table]}, tmp_path)
    assert manual.read_text(encoding="utf-8") == text


def test_the_headlines_mark_the_cells_that_we_lose():
    cells = [cell("we", "ours", [6]), cell("Stable-Baselines3", "peer", [2]), cell("B", "peer", [12])]
    table = report.headline_table([("row", figures.Standing(cells, "steps/s"))])
    assert table.splitlines()[-1] == "| row | B | **0.50x (slower)** | 3.0x |"


def test_a_brief_table_keeps_the_limit_and_the_fastest_peer():
    cells = (
        cell("we", "ours", [6]),
        cell("limit", "bound", [8]),
        cell("A", "peer", [2]),
        cell("B", "peer", [12]),
    )
    text = display.brief(Table("t", "T", "", [Row("row")]), {"row": result(*cells)})
    assert text.splitlines()[-1] == "| row | 6.00 | 75% (75-75) | B | 0.500x |"


@pytest.mark.parametrize(("extra_s", "gain", "steps"), [(2, 2, 4100), (2, 1, "never"), (-1, 2, 100)])
def test_compiling_is_repaid_when_the_plain_run_is_caught_up(extra_s, gain, steps):
    # 4,000 more steps take the plain run 4 s, and the compiled one 2 s.
    assert compiling.repaid_after(100, extra_s, plain_rate=1000, gain=gain) == steps


def test_peers_without_their_environment_say_so(tmp_path, monkeypatch):
    monkeypatch.setenv(isolated.PYTHON_VARIABLE, str(tmp_path / "python"))
    with ExitStack() as stack, pytest.raises(NotRun, match="not installed"):
        isolated.training("with_rejax", workloads.D)(stack)


def test_a_peer_in_another_interpreter_gives_its_reason_and_leaves_no_process(monkeypatch):
    monkeypatch.setenv(isolated.PYTHON_VARIABLE, sys.executable)
    before = set(psutil.Process().children())
    with ExitStack() as stack, pytest.raises(NotRun, match="no discrete actions"):
        isolated.training("with_rltools", workloads.D)(stack)
    assert set(psutil.Process().children()) <= before


def test_the_judge_of_a_cold_start_scores_the_same_episodes_at_each_multiple_of_its_period():
    lengths = []
    for seed in (1000, 1001, 1002):
        env = gym.make("CartPole-v1")
        obs, _ = env.reset(seed=seed)
        lengths.append(1)
        while not (step := env.step(int(obs[2] > 0)))[2]:
            obs, lengths[-1] = step[0], lengths[-1] + 1
    assert len(set(lengths)) > 1
    judge = cold.Judge(workloads.Goal("ppo", "CartPole-v1", sum(lengths) / 3, 1000, 100, 3, {}))
    assert not judge.ends(130, lambda obs: np.zeros(3, int))
    assert [judge.is_due(steps) for steps in (199, 200)] == [False, True]
    assert judge.mean_return(lambda obs: (obs[:, 2] > 0).astype(int)) == sum(lengths) / 3
    assert judge.ends(200, lambda obs: (obs[:, 2] > 0).astype(int))


def test_a_cold_start_of_ours_that_misses_the_score_gets_no_time_and_leaves_no_process():
    before = set(psutil.Process().children())
    turn = cold.to_score("with_briskrl", workloads.Goal("ppo", "CartPole-v1", 501, 256, 256, 1, {}))(None)
    with pytest.raises(NotRun, match="seed 0 did not reach"):
        turn.measure(None)
    assert set(psutil.Process().children()) <= before


def test_busy_loops_end_with_a_row_that_fails():
    with pytest.raises(KeyError), busy.every_core() as loops:
        raise KeyError
    assert loops and all(loop.returncode is not None for loop in loops)


def test_a_row_that_outlasts_its_busy_loops_has_no_result():
    with pytest.raises(NotRun, match="ended before"), busy.every_core(limit_s=0) as loops:
        for loop in loops:
            loop.wait()


SUITE = """
import os, time
from benchmarks.tables import *

def steady(stack):
    return Turn(lambda seconds: 7)

troubles = {
    "missing": lambda stack: __import__("no_such_peer"),
    "crashes": lambda stack: Turn(lambda seconds: os._exit(3)),
    "hangs": lambda stack: time.sleep(600),
}
rows = [Row("a", [ours("we", steady), *(peer(*x) for x in troubles.items())]), Row("b", [ours("we", steady)])]
TABLES = [Table("t", "T", "", rows, repeats=2)]
"""


def test_a_peer_that_is_missing_crashes_or_hangs_costs_its_own_cell(tmp_path, monkeypatch):
    (tmp_path / "troubled.py").write_text(SUITE)
    boot = f"from benchmarks import suites; suites.__path__.append({str(tmp_path)!r}); import runpy; "
    boot += "runpy.run_module('benchmarks.worker', run_name='__main__')"
    monkeypatch.setattr(runner, "LOG", tmp_path / "log")
    order = {
        "suite": "troubled",
        "table": "t",
        "packages": "",
        "quick": False,
        "seconds": None,
        "repeats": None,
    }
    todo, found = {"a": {}, "b": {}}, {}
    while todo:
        found |= runner.until_it_ends([sys.executable, "-c", boot], order, todo, patience_s=1)
    assert [one.get("samples") or one["not_run"] for row in "ab" for one in found[row]["cells"]] == [
        [7, 7],
        "no_such_peer is not installed",
        "its process ended with status 3",
        "no answer in 1 s",
        [7, 7],
    ]


def test_the_manual_asks_for_tables_that_exist_and_names_are_distinct():
    every, manual = tables.every_suite(), (ROOT / "docs/performance.md").read_text(encoding="utf-8")
    names = [table.name for members in every.values() for table in members]
    assert len(set(names)) == len(names)
    assert set(re.findall(r"<!-- bench:table (\S+) -->", manual)) <= set(names)
    assert set(re.findall(r"<!-- bench:suite (\S+) -->", manual)) <= set(every)
    for table in (table for members in every.values() for table in members):
        assert len({row.name for row in table.rows}) == len(table.rows), table.name
        assert all(len({one.key for one in row.contenders}) == len(row.contenders) for row in table.rows)
    assert report.UNEXPLAINED not in manual
