"""`briskrl compare`, and the same statistics in `plot`."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from briskrl.cli import main
from briskrl.runs import comparison
from briskrl.runs.plots import plot

RECORD = json.loads((Path(__file__).parents[1] / "fixtures/run-v2-ppo/run.json").read_text())  # of 64 steps


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def store(folder, text, **arguments):
    Path(folder).mkdir(parents=True)
    Path(folder, "run.json").write_text(json.dumps(RECORD | {"arguments": RECORD["arguments"] | arguments}))
    Path(folder, "metrics.csv").write_bytes(text.encode())


def seeds(folder, scores):
    for seed, score in enumerate(scores):
        store(f"{folder}/{seed}", f"steps,return,test_return\n32,0,9999\n48,0,\n64,1,{score}\n", seed=seed)


def compare(capsys, *arguments):
    status = main(["compare", *arguments, "--json"])
    out, err = capsys.readouterr()
    return None if status else json.loads(out), err


def test_it_equals_values_worked_out_by_hand(capsys):
    seeds("a", [1000, 4, 3, 7, 5, 8, -50, 2])
    seeds("b", [1, 2, 3, 4, 90])
    report, err = compare(capsys, "a", "b")
    (a, b), (pair,) = report["groups"], report["pairs"]
    assert (a["seeds"], a["iqm"], b["iqm"], err) == (8, (3 + 4 + 5 + 7) / 4, (2 + 3 + 4) / 3, "")
    # Each of a's seeds, in ascending order, beats this many of b's.
    assert pair["probability_of_improvement"] == pytest.approx((0 + 1.5 + 2.5 + 3.5 + 4 + 4 + 4 + 5) / 40)
    assert pair["verdict"] == "no clear difference"
    assert compare(capsys, "a", "--metric", "return")[0]["groups"][0]["interval"] == [1, 1]


def test_the_intervals_are_those_of_every_possible_resample(capsys):
    seeds("a", scores := [1, 2, 3, 4, 90])
    seeds("b", [2.5] * 5)
    report, _ = compare(capsys, "a", "b")
    resamples = [sorted(each) for each in itertools.product(scores, repeat=5)]
    iqms, wins = [sum(x[1:4]) / 3 for x in resamples], [sum(y > 2.5 for y in x) / 5 for x in resamples]
    for found, values in ((report["groups"][0], iqms), (report["pairs"][0], wins)):
        for end, share in zip(found["interval"], (0.025, 0.975), strict=True):
            least, most = np.quantile(values, [share - 0.005, share + 0.005])  # for drawing only 9,999
            assert least - 1e-9 <= end <= most + 1e-9


@given(*[st.lists(st.integers(-5, 5), min_size=1, max_size=13)] * 2)
def test_the_statistics_equal_plain_loops(first, second):
    middle = sorted(first)[len(first) // 4 : len(first) - len(first) // 4]
    assert comparison.interquartile_mean(np.array(first)) == pytest.approx(sum(middle) / len(middle))
    wins = [1 if x > y else 0.5 if x == y else 0 for x in first for y in second]
    found = comparison.probability_of_improvement(np.array(first), np.array(second))
    assert found == pytest.approx(sum(wins) / len(wins))


def test_the_table_says_which_is_higher_and_when_there_are_too_few_seeds(capsys):
    for name, scores in {"low": [1] * 5, "high": [2000] * 5, "one": [3]}.items():
        seeds(name, scores)
    assert main(["compare", "low", "high", "one"]) == 0
    assert capsys.readouterr().out.splitlines() == [
        "Folder   Seeds   Steps   IQM of test_return           95% interval",
        "low          5      64                 1.00           1.00 to 1.00",
        "high         5      64             2,000.00   2,000.00 to 2,000.00",
        "one          1      64                 3.00                   none",
        "",
        "A      B      P(A > B)   95% interval   Verdict",
        "low    high         0%       0% to 0%   A is lower",
        "low    one          0%           none   too few seeds to tell",
        "high   one        100%           none   too few seeds to tell",
        "",
        "There are too few seeds in one to trust the intervals. Train at least 5.",
    ]


def test_the_verdicts_of_four_seeds_five_seeds_and_ties(capsys):
    for name, scores in {
        "a": range(10, 15),
        "b": range(5),
        "c": range(4),
        "d": [7] * 5,
        "e": [7] * 5,
    }.items():
        seeds(name, scores)
    pairs = {x["first"] + x["second"]: x for x in compare(capsys, *"abcde")[0]["pairs"]}
    verdicts = [pairs[name]["verdict"] for name in ("ab", "ac", "de")]
    assert verdicts == ["higher", "too few seeds to tell", "no clear difference"]
    assert pairs["ab"]["p_value"] == pytest.approx(2 / 252)  # of the ways to choose five ranks among ten


def test_a_plot_ends_in_the_numbers_of_compare(capsys):
    seeds("a", [1000, 4, 3, 7, 5, 8, -50, 2])
    (group,), (axes,) = compare(capsys, "a")[0]["groups"], plot([Path("a")], "test_return", "steps").axes
    assert axes.lines[0].get_xydata().tolist() == [[32, 9999], [64, 4.75]]
    assert sorted({y for x, y in axes.collections[0].get_paths()[0].vertices if x == 64}) == group["interval"]


def test_a_nan_is_not_trimmed_away(capsys):
    seeds("a", [1, 2, 3, "nan"])
    assert "which cannot be ranked" in compare(capsys, "a")[1]
    assert np.isnan(plot([Path("a")], "test_return", "steps").axes[0].lines[0].get_ydata()[-1])


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        ("64,1", {"seed": 0}, "have the same seed"),
        ("64,1", {"lr": 0.5}, "but differ in lr"),
        ("64,1", {"algo": "a2c"}, "not seeds of one experiment"),
        ("32,1", {}, "is from step 32 of 64"),
        ("64,", {}, "left out, since they have no test_return"),
        ('64,"1,5"', {}, "has '1,5' as test_return"),
        ("64,1,500.0", {}, "more cells than the header"),
    ],
)
def test_a_run_that_does_not_belong_is_named(capsys, text, arguments, message):
    seeds("a", [1])
    store("a/odd", f"steps,test_return\n{text}\n", **{"seed": 1} | arguments)
    assert message in compare(capsys, "a")[1]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffsteps,test_return,kl\r\n64,2.5E+00,0\r\n32,1,0\r\n,,\r\n",  # sorted by a spreadsheet
        "steps,test_return,kl\n32,1,0\n64,2.5\n",  # with no comma for an empty cell
        "steps, test_return\n32, 1\n64, 2.5,\n96, \n",
    ],
)
def test_an_edited_file_gives_the_same_score(capsys, text):
    store("a", text)
    assert compare(capsys, "a")[0]["groups"][0]["iqm"] == 2.5


def test_runs_without_evaluations_or_on_other_environments_are_explained(capsys):
    store("a", "steps,return\n64,1\n")
    store("b", "steps,return\n64,1\n", env="Acrobot-v1")
    assert "Use --metric return" in compare(capsys, "a")[1]
    assert "different environments" in compare(capsys, "a", "b", "--metric", "return")[1]
    assert "There is no run in c" in compare(capsys, "c")[1]
