"""Results as Markdown."""

import math

from benchmarks import timing
from benchmarks.figures import Standing, quartiles, standings


def number(x):
    """Three digits, or all of those before the point."""
    return f"{x:,.{max(2 - math.floor(math.log10(abs(x))), 0)}f}" if x and math.isfinite(x) else f"{x:g}"


def times(ratio):
    spread = f" ({number(ratio.low)}-{number(ratio.high)})" if ratio.low < ratio.high else ""
    return f"{number(ratio.median)}x{spread}"


def multiple(ratio):
    return f"{ratio:.{1 if ratio < 10 else 0}f}x" if ratio > 1.5 else f"{ratio:.2f}x"


def share(ratio):
    return f"{ratio.median:.0%} ({100 * ratio.low:.0f}-{100 * ratio.high:.0f})"


def figure(x):
    if isinstance(x, list):
        low, median, high = quartiles(x)
        return f"{number(median)} ({number(low)} to {number(high)})"
    return x if isinstance(x, str) else number(x).removesuffix(".0").removesuffix(".00")


def cell_text(standing, cell, note):
    if cell.not_run:
        return note(cell.not_run)
    asides = [cell.variant] if cell.variant else []
    if cell.side == "peer" and standing.ours and len(standing.ran("peer")) > 1:
        asides.insert(0, f"{number(standing.ratio(standing.ours, cell).median)}x")
    elif cell.side == "ours" and cell is not standing.ours:
        if standing.bound:
            asides.insert(0, f"{standing.ratio(cell, standing.bound).median:.0%}")
        elif standing.best_peer:
            asides.insert(0, f"{number(standing.ratio(cell, standing.best_peer).median)}x")
    return number(standing.figure(cell)) + (f" ({', '.join(asides)})" if asides else "")


def columns(table, row, result, note):
    """`{column: text}` of what was measured, and the same of what follows from it."""
    if "not_run" in result:
        return {}, {}
    if "figures" in result:
        return {column: figure(x) for column, x in result["figures"].items()}, {}
    standing, follows = Standing(result["cells"], table.unit), {}
    if standing.ours and standing.bound:
        follows[f"Share of {standing.bound.name}"] = share(standing.ratio(standing.ours, standing.bound))
    if standing.best_peer:
        follows["To the best peer"] = times(standing.ratio(standing.ours, standing.best_peer))
    if row.derive:
        ran = {name: cell for name, cell in standing.cells.items() if cell.samples}
        medians = {name: standing.figure(cell) for name, cell in ran.items()}
        try:
            derived = row.derive(medians, {name: cell.startup_s for name, cell in ran.items()})
        except KeyError:  # it needs a contender that did not run
            derived = {}
        follows |= {column: figure(x) for column, x in derived.items()}
    return {name: cell_text(standing, cell, note) for name, cell in standing.cells.items()}, follows


def grid(table, results):
    """The rows that have results, and under them the reasons for what did not run."""
    notes, lines, measured_columns, following_columns = {}, {}, {}, {}

    def note(reason):
        return f"not run ({notes.setdefault(reason, len(notes) + 1)})"

    for row in table.rows:
        if result := results.get(row.name):
            label = row.name + (" (quick run)" if result["quick"] else "")
            if "not_run" in result:
                label += f": {note(result['not_run'])}"
            measured, follows = columns(table, row, result, note)
            lines[label] = measured | follows
            measured_columns |= measured
            following_columns |= follows
            for cell in result.get("cells", ()):  # a variant that failed may be hidden by one that ran
                if "not_run" in cell and not measured[cell["name"]].startswith("not run"):
                    lines[label][cell["name"]] += f"; {cell['variant']} {note(cell['not_run'])}"
    header = [*measured_columns, *following_columns]
    body = [[label, *(line.get(column, "") for column in header)] for label, line in lines.items()]
    unit = table.unit if any(row.contenders for row in table.rows) else ""
    footnotes = [f"({n}) {plain(reason.rstrip('.'))}." for reason, n in notes.items()]
    return "\n\n".join([timing.table([unit, *header], body), *footnotes])


def brief(table, results):
    """Our first column beside the first limit and the fastest peer. A table that has no peers is shown whole."""
    raced = standings(table, results)
    if table.whole or not any(standing.best_peer for _, standing in raced):
        return grid(table, results) if results else "Not measured yet."
    lines = {}
    for row, standing in raced:
        if ours := standing.ours:
            line = {f"briskrl, {table.unit}": number(standing.figure(ours))}
            if bound := standing.bound:
                line[f"Share of {bound.name}"] = share(standing.ratio(ours, bound))
            if peer := standing.best_peer:
                line["Fastest peer"] = peer.name
                line["Speed against it"] = times(standing.ratio(ours, peer))
            lines[row.name + " (quick run)" * results[row.name]["quick"]] = line
    header = list({column: None for line in sorted(lines.values(), key=len, reverse=True) for column in line})
    body = [[label, *(line.get(column, "") for column in header)] for label, line in lines.items()]
    return timing.table(["", *header], body)


def plain(text):
    """A peer's error message stays text."""
    return "".join("\\" + c if c in "\\*_[]<>|" else c for c in text)
