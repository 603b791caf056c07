"""The flags that several commands share: the environment, the run, and the names of users' code."""

import argparse
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from briskrl.algos.fields import meanings
from briskrl.errors import unknown
from briskrl.runs.arguments import check_depth

SCHEDULES = ("lr_schedule", "clip_schedule", "epsilon_schedule", "noise_schedule")
_CODE = {
    "algo": "your own algorithm, as path/to/file.py:Class",
    "env": "the environment: a Gymnasium id, module:id, or path/to/file.py:factory",
    "eval_env": "the environment to evaluate on (default: new copies of the training environment)",
    "network": "your own function that makes the network, as path/to/file.py:name",
    "wrappers": "functions that wrap each environment, each as path/to/file.py:name",
    "optimizer": "your own function that makes the optimiser, as path/to/file.py:name",
    "callback": "a function to call with the run after each round, as path/to/file.py:name; can be repeated",
    **dict.fromkeys(SCHEDULES, "your own schedule function, as path/to/file.py:name"),
}


class Parser(argparse.ArgumentParser):
    """Takes underscores for hyphens, suggests the nearest flag, and leaves out the flags that are not given."""

    def __init__(self, command: str, description: str, **options: Any) -> None:
        super().__init__(
            f"briskrl {command}",
            description=description,
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,
            **options,
        )
        self._negative_number_matcher = re.compile(r"-\.?\d")  # so that -1e3 is a value, not a flag

    def read(self, argv: Sequence[str]) -> dict[str, Any]:
        args, extra = self.parse_known_args([_spelled(arg) for arg in argv])
        if extra:
            flag = extra[0].partition("=")[0]
            meant = map(flag_of, meanings(flag.lstrip("-").replace("-", "_")))
            raise unknown("option", flag, self._option_string_actions, meant)
        return vars(args)

    def add_run(self, best: bool = False) -> None:
        self.add_argument(
            "run_dir", metavar="DIR", help="the run's folder" + ", or a saved agent's file" * best
        )
        if best:
            self.add_argument(
                "--best",
                action="store_true",
                help="use the checkpoint with the best evaluation, not the latest",
            )
            self.add_argument(
                "--checkpoint",
                metavar="STEPS",
                type=int,
                help="use the checkpoint that was saved at this step",
            )

    def add_code(self, *names: str) -> None:
        for name in names:
            form: Any = {"wrappers": {"nargs": "*"}, "callback": {"action": "append"}}.get(name, {})
            self.add_argument(flag_of(name), metavar="SPEC", help=_CODE[name], **form)
        self.add_argument(
            "--allow-pickle",
            action="store_true",
            help="allow pickled objects in checkpoints; use it only with runs that you trust",
        )


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def _spelled(arg: str) -> str:
    flag, equals, value = arg.partition("=")
    return flag.replace("_", "-") + equals + value if arg.startswith("--") else arg


def add_environment(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("env", metavar="ENV", help="a Gymnasium id, module:id, or path/to/file.py:factory")
    parser.add_argument(
        "--env-kwargs",
        metavar="JSON",
        type=json_object,
        help="keyword arguments for the environment, as a JSON object",
    )


def json_object(text: str) -> dict[str, Any]:
    with suppress(ValueError):
        try:
            check_depth(value := json.loads(text))
        except RecursionError:
            raise argparse.ArgumentTypeError("the JSON is nested too deeply. Flatten it") from None
        if isinstance(value, dict):
            return value
    raise argparse.ArgumentTypeError(f"""{text} is not a JSON object, such as '{{"gravity": -5}}'""")
