"""The `briskrl` command. Only the subcommand that is run is imported, so `--help` answers at once."""

import argparse
import importlib
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from traceback import extract_tb

from briskrl.errors import EnvError, unknown

__all__ = ["main"]

# The module of each command, and its summary. There `run_COMMAND(argv)` returns an exit status, or None for success.
COMMANDS = {
    "train": ("train", "train an agent on an environment, and evaluate it"),
    "resume": ("train", "continue a run from its latest checkpoint"),
    "eval": ("runs", "evaluate a trained agent, or record a video of it"),
    "plot": ("runs", "draw the learning curves of runs"),
    "compare": ("runs", "test which of several experiments scored higher, across their seeds"),
    "export": ("runs", "save a run's agent as one file, or its policy as ONNX"),
    "bench": ("diagnostics", "measure how fast an environment can be stepped on this machine"),
    "check": ("diagnostics", "test an environment for common mistakes"),
}

# What the library raises for bad input, with a message that is written for users.
_USER_ERRORS = (EnvError, FloatingPointError, ImportError, MemoryError, OSError, TypeError, ValueError)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="briskrl",
        description="Reinforcement learning at the simulator's own speed, with exact data.",
        epilog="commands:\n" + "\n".join(f"  {name:<10}{summary}" for name, (_, summary) in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--traceback", action="store_true", help="show the full traceback of an error")
    parser.add_argument(
        "command", nargs="?", help="one of those below; `briskrl COMMAND --help` describes it"
    )
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    args = parser.parse_args(argv)
    if args.command is None:
        parser.print_help()
        return 2

    def command() -> int | None:
        if args.command not in COMMANDS:
            raise unknown("command", args.command, COMMANDS)
        module = importlib.import_module(f"briskrl.cli.{COMMANDS[args.command][0]}")
        return getattr(module, f"run_{args.command}")(args.arguments)

    return reported(command, args.traceback)


def reported(command: Callable[[], int | None], traceback: bool = False) -> int:
    """The exit status of `command`, whose errors and warnings become plain messages."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"briskrl: {message}", file=sys.stderr)
            return command() or 0
    except _USER_ERRORS as error:
        if traceback:
            raise
        print(f"briskrl: {error}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        place = extract_tb(error.__traceback__)[-1]
        if not place.filename.startswith(str(Path(__file__).parents[1])):
            print(
                f"Raised in {place.filename}, line {place.lineno}. `briskrl --traceback ...` shows more.",
                file=sys.stderr,
            )
        return 1
    except KeyboardInterrupt:
        print("briskrl: interrupted", file=sys.stderr)
        return 130


@contextmanager
def only_our_output() -> Iterator[None]:
    """What users' code and simulators print, from any process or language, goes to standard error."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
