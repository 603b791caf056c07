"""`briskrl check ENV`."""

import argparse
import sys
import traceback
from collections.abc import Sequence

from briskrl.cli.environment import add_environment
from briskrl.errors import count


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="briskrl check",
        description="Plays an environment at random, for at most 30 seconds, and reports its faults with their "
        "remedies. The exit status is 1 if there is a fault; a warning is about speed or convenience.",
    )
    add_environment(parser)
    parser.add_argument(
        "--steps", metavar="N", type=float, default=2000, help="steps to play (default: 2000)"
    )
    args = parser.parse_args(argv)

    from briskrl.diagnostics.checks import REMEDIES, check
    from briskrl.envs.sources import factories

    (factory,) = factories(args.env, 1, args.env_kwargs)
    report = check(factory, count("--steps", args.steps), seconds=30)
    if report.error:
        traceback.print_exception(report.error, file=sys.stderr)
    for kind, fact in report.findings.items():
        print(f"{'FAULT' if kind in report.faults else 'warning'} ({kind}): {fact}\n    {REMEDIES[kind]}")
    verdict = {0: "no fault", 1: "1 fault"}.get(len(report.faults), f"{len(report.faults)} faults")
    print(f"{args.env}: {verdict} in {report.steps:,} steps and {report.episodes:,} episodes.")
    return int(bool(report.faults))
