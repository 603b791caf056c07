"""`briskrl plot DIR...`."""

from collections.abc import Sequence
from pathlib import Path

from briskrl.cli.options import Parser


def main(argv: Sequence[str]) -> None:
    parser = Parser(
        "plot",
        "Draws a metric of several runs. Those that differ only in their seed share a line, their mean, and a "
        "band from their lowest to their highest.",
    )
    add = parser.add_argument
    add("folders", metavar="DIR", nargs="+", type=Path, help="runs, or folders with runs inside")
    add("--metric", metavar="NAME", default="return", help="a column of metrics.csv (default: return)")
    add("--x", choices=["steps", "seconds"], default="steps", help="the other axis (default: steps)")
    add(
        "--out",
        metavar="FILE",
        type=Path,
        default=Path("plot.png"),
        help=".png, .svg or .pdf (default: plot.png)",
    )
    args = parser.read(argv)

    from briskrl.training.plots import plot

    out = args["out"].expanduser()
    out = out if out.suffix else out.with_suffix(".png")
    figure = plot([folder.expanduser() for folder in args["folders"]], args["metric"], args["x"])
    out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(out)
    print(f"Wrote {out}")
