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
    manual = {"setting": setting(measured), "peer-wins": peer_wins(lost)}
    for suite, tables in suites.items():
        manual[suite] = "\n\n".join(filter(None, (section(table, load(table, root)) for table in tables)))
    fill(root / "docs" / "performance.md", manual)
    if top := headlines(measured):
        plots.headlines(top, root / "docs" / "speed.png")
        fill(root / "README.md", {"headlines": headline_table(top)})
    for loss in lost:
        if not loss.reason:
            ratio = display.times(loss.ratio)
            print(
                f"UNEXPLAINED: {loss.peer} wins in {loss.table}, {loss.row}: we are {ratio}.", file=sys.stderr
            )


def fill(page, parts):
    """Puts each part between `<!-- bench:NAME -->` and the next `<!-- /bench -->`."""
    text = page.read_text(encoding="utf-8")
    for name, part in parts.items():
        place = re.search(rf"<!-- bench:{name} -->(.*?)<!-- /bench -->", text, re.DOTALL)
        if place:
            text = f"{text[: place.start(1)]}\n\n{part}\n\n{text[place.end(1) :]}"
        else:
            print(
                f"{page} has no place for {name!r}: add <!-- bench:{name} --><!-- /bench -->.",
                file=sys.stderr,
            )
    page.write_text(text, encoding="utf-8")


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
    header = ["Table", "Row", "Peer", "briskrl against it"]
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
    """Our speed as a multiple of each peer's, with the cells that we lose in bold."""

    def text(ratio):
        return display.multiple(ratio) if ratio >= 1 else f"**{display.multiple(ratio)} (slower)**"

    ratios = {
        label: {peer.name: standing.ratio(standing.ours, peer).median for peer in standing.ran("peer")}
        for label, standing in top
    }
    peers = figures.commonest(ratios.values())
    rows = [[label, *(text(row[p]) if p in row else "" for p in peers)] for label, row in ratios.items()]
    return timing.table(["Times as fast as", *peers], rows)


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
