"""Results as pictures."""

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from benchmarks import figures

OURS = "#0b62d6"
FASTER = "#d55e00"
OTHERS = [
    "#e69f00",
    "#009e73",
    "#cc79a7",
    "#d55e00",
    "#56b4e9",
    "#8c6d31",
    "#7f7f7f",
    "#bcbd22",
    "#000000",
    "#9467bd",
    "#17becf",
]


def bare(label):
    return label.replace("`", "")


def table(table, results, path):
    """Every contender's speed against ours, with the quartiles of that ratio."""
    rows = [(row.name, standing) for row, standing in figures.standings(table, results) if standing.ours]
    others = [
        {
            name: standing.ratio(cell, standing.ours)
            for name, cell in standing.cells.items()
            if cell.samples and cell is not standing.ours
        }
        for _, standing in rows
    ]
    if not any(others):
        return path.unlink(missing_ok=True)
    names = figures.commonest(others)
    figure = Figure((9, 1.6 + len(rows) * (0.2 + 0.05 * len(names))), layout="constrained")
    axes = figure.subplots()
    for k, name in enumerate(names):
        offset = 0.7 * ((k + 0.5) / len(names) - 0.5)
        places, ratios = zip(
            *((y + offset, row[name]) for y, row in enumerate(others) if name in row), strict=True
        )
        low, median, high = zip(*ratios, strict=True)
        colour = OTHERS[k % len(OTHERS)]
        axes.hlines(places, low, high, colour)
        axes.plot(median, places, "o", color=colour, markersize=5, label=bare(name))
    axes.axvline(1, color=OURS)
    for y in range(0, len(rows), 2):
        axes.axhspan(y - 0.5, y + 0.5, color="0.95", zorder=0)
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_yticks(range(len(rows)), [bare(name) for name, _ in rows])
    quick = " (quick run)" * any(result["quick"] for result in results.values())
    axes.set(ylim=(len(rows) - 0.5, -0.5), title=bare(table.title) + quick)
    axes.set_xlabel(f"against {bare(rows[0][1].ours.name)} (the blue line); further right is better")
    figure.legend(loc="outside lower center", ncols=min(len(names), 4), frameon=False)
    figure.savefig(path, dpi=80)


def headlines(top, path):
    """A panel for each workload, with a bar for each library. The fastest fills its panel."""
    columns = 3
    counts = [1 + len(standing.ran("peer")) for _, standing in top]
    tallest = [max(counts[k : k + columns]) for k in range(0, len(top), columns)]  # the bars of each line
    figure = Figure((10, 0.3 + 0.35 * len(tallest) + 0.18 * sum(tallest)), layout="constrained")
    panels = figure.subplots(len(tallest), columns, squeeze=False, height_ratios=tallest).ravel()
    for axes in panels:
        axes.set_frame_on(False)
        axes.set(xticks=[], yticks=[])
    for k, (axes, (label, standing)) in enumerate(zip(panels, top, strict=False)):
        peers = {peer.name: standing.ratio(peer, standing.ours).median for peer in standing.ran("peer")}
        speeds = dict(sorted({"briskrl": 1, **peers}.items(), key=lambda item: -item[1]))
        colours = [OURS if name == "briskrl" else FASTER if x > 1 else "0.72" for name, x in speeds.items()]
        bars = axes.barh(range(len(speeds)), list(speeds.values()), 0.75, color=colours)
        axes.bar_label(bars, [f"{speed:.0%}" for speed in speeds.values()], padding=3, fontsize=8.5)
        axes.set_yticks(range(len(speeds)), list(speeds), fontsize=8.5)
        axes.tick_params(length=0)
        axes.set(xlim=(0, 1.25 * max(speeds.values())), ylim=(tallest[k // columns] - 0.5, -0.5))
        axes.set_title(bare(label), loc="left", fontsize=10, fontweight="bold")
    figure.suptitle(
        "Speed on the same work, as a share of briskrl's. Longer is faster, and orange is faster than briskrl.",
        fontsize=10,
    )
    figure.savefig(path, dpi=110)
