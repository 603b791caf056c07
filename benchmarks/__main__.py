"""Measures briskrl against its peers, stores the results, and rewrites the tables and plots of the docs."""

import argparse
import os
import signal
import sys
import time
from fnmatch import fnmatchcase

from benchmarks import display, report, runner, tables
from benchmarks.trainers import isolated


def parse(suites):
    listing = "\n".join(
        f"  {suite}: " + ", ".join(table.name + "*" * (not table.default) for table in members)
        for suite, members in suites.items()
    )
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog=f"suites and their tables (* runs only when named):\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("names", nargs="*", metavar="SUITE_OR_TABLE", help="default: every suite")
    add("--rows", default="*", metavar="PATTERN", help="only the rows that match, as in '*Pong*'")
    add(
        "--columns",
        nargs="+",
        metavar="PATTERN",
        help="with --dry: our first column, and only the others that match, as in rejax 'Stable*'",
    )
    add("--quick", action="store_true", help="fewer rows and repeats; the results are labelled so")
    add("--report", action="store_true", help="measure nothing, and write the docs from the stored results")
    add("--dry", action="store_true", help="print the results, and write nothing")
    add("--seconds", type=float, help="of each turn, instead of the table's own")
    add("--repeats", type=int, help="instead of the table's own")
    add(
        "--myosuite-python",
        type=os.path.abspath,
        default=runner.ROOT / ".venv-myosuite/bin/python",
        metavar="PATH",
    )
    add(
        "--peers-python",
        type=os.path.abspath,
        default=isolated.interpreter(),
        metavar="PATH",
        help="the interpreter that has RLtools, SBX and rejax",
    )
    args = parser.parse_args()
    known = {*suites, *(table.name for members in suites.values() for table in members)}
    if unknown := [name for name in args.names if name not in known]:
        parser.error(f"there is no suite or table {unknown[0]!r}. There are:\n{listing}")
    if any(x is not None and not x > 0 for x in (args.seconds, args.repeats)):
        parser.error("--seconds and --repeats must be above 0.")
    if args.columns and not args.dry:
        parser.error("--columns needs --dry, since a part of a row would replace the stored one.")
    if not args.report and not chosen(suites, args):
        parser.error(f"no row matches {args.rows!r}{' in a quick run' * args.quick}.")
    return args


def chosen(suites, args):
    """`(suite, table, rows)` for each table to run."""
    found = []
    for suite, members in suites.items():
        for table in members:
            named = table.name in args.names or (table.default and suite in (args.names or suites))
            rows = [r for r in table.rows if fnmatchcase(r.name, args.rows) and (r.quick or not args.quick)]
            if named and rows:
                found.append((suite, table, rows))
    return found


def measure(suites, args):
    options = {"quick": args.quick, "seconds": args.seconds, "repeats": args.repeats, "columns": args.columns}
    os.environ[isolated.PYTHON_VARIABLE] = str(args.peers_python)  # the workers inherit it
    hurried = bool(args.quick or args.seconds or args.repeats)
    print(f"The workers' output goes to {runner.LOG}.", file=sys.stderr)
    for suite, table, rows in chosen(suites, args):
        start, results = time.monotonic(), {}
        for name, result in runner.run(suite, table, rows, args.myosuite_python, **options):
            results[name] = result | {"quick": hurried}
            print(f"{table.name}: {name} ({result.get('took_s', 0)} s)", file=sys.stderr, flush=True)
            if not args.dry:
                report.store(table, {name: results[name]})
        took = f"{table.name}, {time.monotonic() - start:.0f} s"
        print(f"\n{table.title} ({took})\n\n{display.grid(table, results)}\n", flush=True)


def main():
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the workers are ended too
    suites = tables.every_suite()
    args = parse(suites)
    if not args.report:
        measure(suites, args)
    if not args.dry:
        report.write(suites)


if __name__ == "__main__":
    main()
