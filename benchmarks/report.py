"""The stored results, and all that is written from them."""

import csv
import json
import re
import sys
from collections import defaultdict

from benchmarks import display, figures, timing
from benchmarks.runner import ROOT

RESULTS = "benchmarks/results"
UNEXPLAINED = "**UNEXPLAINED**"
PAGES = "README.md", "docs/performance.md"
FAMILIAR = "Stable-Baselines3"
INTRODUCTION = """# All benchmark results

`python -m benchmarks` writes this file from the JSON files beside it, which hold every sample. Each table also has a
plot here, and `results.csv` has all the tables. [Performance](../../docs/performance.md) has the main results and
the method. [recorded.md](recorded.md) has the figures of some slow tables that have no JSON file.

- Compare figures within a row, never between rows, because the machine's speed drifts.
- A figure is a median. `2.10x (1.95-2.30)` and `85% (82-88)` are the median and the quartiles of the ratio of briskrl's
  speed, in the first column, to another speed. A ratio above 1 means that briskrl is faster.
- A peer's cell gives its fastest configuration, and how many times as fast briskrl is. The CSV file has the other
  configurations.
- A further column of briskrl's gives, in brackets, its share of the limit or its ratio to the fastest peer.
- The limit is the speed of the same environments in bare loops, with one process for each core.
- Each heading gives the table's name, which `make bench ONLY=NAME` takes."""


def load(table, root=ROOT):
    """`{row's name: result}`, of the rows that the table still has."""
    path = root / RESULTS / f"{table.name}.json"
    stored = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    rows = stored["rows"] if stored.get("unit") == table.unit else {}
    return {row.name: rows[row.name] for row in table.rows if row.name in rows}


def store(table, results, root=ROOT):
    text = json.dumps(
        {"format": 1, "unit": table.unit, "rows": load(table, root) | results}, ensure_ascii=False
    )
    draft = root / RESULTS / f"{table.name}.tmp"
    draft.write_text(text + "\n", encoding="utf-8")
    draft.replace(draft.with_suffix(".json"))


def write(suites, root=ROOT):
    from benchmarks import plots

    measured = [(table, load(table, root)) for tables in suites.values() for table in tables]
    lost = [loss for table, results in measured for loss in figures.losses(table, results)]
    write_csv(measured, root / RESULTS / "results.csv")
    for table, results in measured:
        plots.table(table, results, root / RESULTS / f"{table.name}.png")
    (root / RESULTS / "README.md").write_text(full_tables(suites, root), encoding="utf-8")
    top = headlines(measured)
    parts = {"setting": setting(measured), "peer-wins": peer_wins(lost), "headlines": headline_table(top)}
    parts |= {f"suite {name}": sections(tables, root) for name, tables in suites.items()}
    parts |= {f"table {table.name}": display.brief(table, results) for table, results in measured}
    for page in PAGES:
        fill(root / page, parts)
    if top:
        plots.headlines(top, root / "docs" / "speed.png")
    for loss in lost:
        if not loss.reason:
            ratio = display.times(loss.ratio)
            print(
                f"UNEXPLAINED: {loss.peer} wins in {loss.table}, {loss.row}: we are {ratio}.", file=sys.stderr
            )


def fill(page, parts):
    """Puts a part between each `<!-- bench:NAME -->` of the page and the next `<!-- /bench -->`."""

    def filled(place):
        return f"<!-- bench:{place[1]} -->\n\n{parts[place[1]]}\n\n<!-- /bench -->"

    text = page.read_text(encoding="utf-8")
    text = re.sub(r"<!-- bench:(.*?) -->.*?<!-- /bench -->", filled, text, flags=re.DOTALL)
    page.write_text(text, encoding="utf-8")


def full_tables(suites, root=ROOT):
    measured = [(table, load(table, root)) for tables in suites.values() for table in tables]
    chapters = [f"## Suite `{name}`\n\n{sections(tables, root)}" for name, tables in suites.items()]
    return "\n\n".join([INTRODUCTION, setting(measured), *chapters]) + "\n"


def sections(tables, root):
    return "\n\n".join(filter(None, (section(table, load(table, root)) for table in tables)))


def section(table, results):
    heading = f"### {table.title} (`{table.name}`)"
    if not results:
        return f"{heading}\n\nNot measured yet." if table.default else ""
    return "\n\n".join(filter(None, [heading, table.about, display.grid(table, results)]))


def setting(measured):
    """Each machine, with every version that was used on it. The tables are named if there is more than one."""
    versions, tables = defaultdict(lambda: defaultdict(set)), defaultdict(dict)
    for table, results in measured:
        for result in (result for result in results.values() if "hardware" in result):
            tables[result["hardware"]][f"`{table.name}`"] = None
            for package, version in map(str.split, result["versions"]):
                versions[result["hardware"]][package].add(version)
    lines = []
    for hardware, names in tables.items():
        used = ", ".join(
            f"{name} {' and '.join(sorted(found))}" for name, found in sorted(versions[hardware].items())
        )
        lines.append(
            f"Measured on {hardware}, with {used}" + (f": {', '.join(names)}." if len(tables) > 1 else ".")
        )
    return "\n\n".join(lines)


def peer_wins(lost):
    """Each reason once, with its cells. Their figure is our speed as a multiple of the peer's."""
    cells = defaultdict(list)
    for loss in lost:
        ratio = display.times(loss.ratio)
        cells[loss.reason or UNEXPLAINED].append([f"`{loss.table}`", loss.row, loss.peer, ratio])
    header = ["Table", "Row", "Peer", "briskrl's speed against it"]
    groups = [f"{reason}\n\n{timing.table(header, rows)}" for reason, rows in cells.items()]
    return "\n\n".join(groups) or "No peer wins a cell."


def headlines(measured):
    """`(label, Standing)` of the rows that the README shows: the rates, and then the times."""
    top = [
        (row.headline + " (quick run)" * results[row.name]["quick"], standing)
        for table, results in measured
        for row, standing in figures.standings(table, results)
        if row.headline and standing.best_peer
    ]
    return sorted(top, key=lambda pair: not pair[1].more_is_better)


def headline_table(top):
    """Our speed as a multiple of the fastest peer's and of a familiar one's, with the cells that we lose in bold."""

    def against(standing, peers):
        ratio = min((standing.ratio(standing.ours, peer).median for peer in peers), default=None)
        if ratio is None:
            return ""
        return display.multiple(ratio) if ratio >= 1 else f"**{display.multiple(ratio)} (slower)**"

    rows = [
        [
            label,
            standing.best_peer.name,
            against(standing, [standing.best_peer]),
            against(standing, [peer for peer in standing.ran("peer") if peer.name.startswith(FAMILIAR)]),
        ]
        for label, standing in top
    ]
    return timing.table(["Workload", "Fastest peer", "Speed against it", f"Against {FAMILIAR}"], rows)


def write_csv(measured, path):
    columns = "table row column variant side unit median q1 q3 note quick hardware versions".split()  # noqa: SIM905
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, columns, lineterminator="\n")
        writer.writeheader()
        for table, results in measured:
            for row, result in results.items():
                common = {"table": table.name, "row": row, "quick": result["quick"]}
                common |= {
                    "hardware": result.get("hardware"),
                    "versions": ", ".join(result.get("versions", ())),
                }
                writer.writerows(common | line for line in csv_lines(table, result))


def csv_lines(table, result):
    def summary(figure):
        if isinstance(figure, str):
            return {"note": figure}
        return {
            key: f"{x:.5g}" for key, x in zip(("q1", "median", "q3"), figures.quartiles(figure), strict=True)
        }

    if "not_run" in result:
        yield summary(f"not run: {result['not_run']}")
    for column, figure in result.get("figures", {}).items():
        yield {"column": column} | summary(figure)
    for cell in result.get("cells", ()):
        who = {"column": cell["name"], "variant": cell["variant"], "side": cell["side"], "unit": table.unit}
        yield who | summary(cell.get("samples") or f"not run: {cell['not_run']}")
