"""`briskrl bench ENV` and `briskrl check ENV`."""

import argparse
import json
import sys
import traceback
from collections.abc import Sequence
from typing import Any

from briskrl.cli import only_our_output
from briskrl.cli.options import add_environment
from briskrl.errors import count


def run_bench(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="briskrl bench",
        description="Measures how fast briskrl and Gymnasium step an environment with random actions. Both are "
        "compared with the limit, which is the speed of the environment in a bare loop on every core.",
    )
    add_environment(parser)
    parser.add_argument(
        "--num-envs",
        metavar="N",
        type=int,
        default=8,
        help="the number of copies of the environment (default: 8)",
    )
    parser.add_argument(
        "--seconds", metavar="S", type=float, default=0.5, help="the length of each timing (default: 0.5)"
    )
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    args = parser.parse_args(argv)
    if not 0 < args.seconds <= 3600:
        parser.error("--seconds must be above 0 and at most 3600")

    from briskrl.diagnostics.speed import compare
    from briskrl.envs.sources import factories

    with only_our_output():
        result = {"env": args.env} | compare(
            factories(args.env, args.num_envs, args.env_kwargs), args.seconds, repeats=5
        )
    result["summary"] = _summary(result)
    print(json.dumps(result, indent=2) if args.json else _table(result))


def _table(result: dict[str, Any]) -> str:
    lines = [
        f"{result['env']}: {result['num_envs']} environments on {result['processes']} cores, median of 5 turns",
        "",
        f"{'':<26}{'steps/s':>10}{'of the limit':>14}",
    ]
    for name, speed in result["steps_per_s"].items():
        lines.append(f"{name:<26}{speed:>10,.0f}{result['share_of_limit'][name]:>14.0%}")
    lines += [f"{name:<26}cannot run it: {reason}" for name, reason in result["failures"].items()]
    return "\n".join([*lines, "", result["summary"]])


def _summary(result: dict[str, Any]) -> str:
    step_us = 1e6 * result["processes"] / result["steps_per_s"]["limit"]
    share = min(result["share_of_limit"]["briskrl Collector"], 1)
    return (
        f"{share:.0%} of a collector's time is the simulator's own ({step_us:,.0f} microseconds a step, "
        f"{result['reset_share']:.0%} of it in resets), and {1 - share:.0%} goes into moving data and waiting "
        "for the slowest process."
    )


def run_check(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="briskrl check",
        description="Steps an environment with random actions for at most 30 seconds, and reports each fault that it "
        "finds with a remedy. The exit status is 1 if there is a fault. A warning concerns only speed or convenience.",
    )
    add_environment(parser)
    parser.add_argument(
        "--steps", metavar="N", type=float, default=2000, help="the number of steps to take (default: 2000)"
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
