"""The stored results, and all that is written from them."""

import json

from benchmarks.runner import ROOT


def load(table, root=ROOT):
    """`{row's name: result}`, of the rows that the table still has."""
    path = root / "benchmarks" / "results" / f"{table.name}.json"
    stored = json.loads(path.read_text(encoding="utf-8"))["rows"] if path.exists() else {}
    return {row.name: stored[row.name] for row in table.rows if row.name in stored}


def store(table, results, root=ROOT):
    rows = load(table, root) | results
    text = json.dumps({"format": 1, "unit": table.unit, "rows": rows}, ensure_ascii=False)
    (root / "benchmarks" / "results" / f"{table.name}.json").write_text(text + "\n", encoding="utf-8")


def write(suites, root=ROOT):
    pass
