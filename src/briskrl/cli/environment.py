"""The arguments that name an environment, for every command that takes one."""

import argparse
import json
from contextlib import suppress
from typing import Any


def add_environment(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("env", metavar="ENV", help="an id, module:id, or path/to/file.py:factory")
    parser.add_argument("--env-kwargs", metavar="JSON", type=json_object, help="arguments of the environment")


def json_object(text: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise argparse.ArgumentTypeError(f"""{text} is not a JSON object, such as '{{"gravity": -5}}'""")
