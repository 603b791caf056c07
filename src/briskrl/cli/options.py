"""The flags that several commands share: settings, and the names of users' code."""

import argparse
import re
from collections.abc import Iterable, Sequence
from dataclasses import fields
from typing import Any

from briskrl.algos.fields import describe
from briskrl.errors import unknown

_CODE = {
    "algo": "your own algorithm: path/to/file.py:Class",
    "env": "the environment: an id, module:id, or path/to/file.py:factory",
    "eval_env": "the environment to evaluate on, if not fresh copies",
    "network": "your own network factory: path/to/file.py:name",
    "wrappers": "functions to wrap each environment in: path/to/file.py:name",
    "callback": "a function called with the run after each round: path/to/file.py:name",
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
            raise unknown("option", extra[0].partition("=")[0], self._option_string_actions)
        return vars(args)

    def add_run(self) -> None:
        self.add_argument("run_dir", metavar="DIR", help="the run's folder")

    def add_code(self, *names: str) -> None:
        for name in names:
            self.add_argument(
                _flag(name), metavar="SPEC", nargs="*" if name == "wrappers" else None, help=_CODE[name]
            )
        self.add_argument(
            "--allow-pickle", action="store_true", help="let checkpoints hold objects that JSON cannot"
        )

    def add_settings(self, settings_class: type, note: str, names: Iterable[str] | None = None) -> None:
        """Values stay text, for the settings to read."""
        group = self.add_argument_group("settings", note)
        for field in fields(settings_class):
            if names is not None and field.name not in names:
                continue
            form: dict[str, Any] = (
                {"nargs": "*", "action": _Joined} if isinstance(field.default, tuple) else {}
            )
            if isinstance(field.default, bool):
                form = {"nargs": "?", "const": True}
            summary = describe(settings_class, field.name)["help"] + f" (default: {field.default})" * (
                not names
            )
            group.add_argument(_flag(field.name), metavar="X", help=summary.replace("%", "%%"), **form)


class _Joined(argparse.Action):
    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, flag: Any = None) -> None:
        setattr(namespace, self.dest, " ".join(values))


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _spelled(arg: str) -> str:
    flag, equals, value = arg.partition("=")
    return flag.replace("_", "-") + equals + value if arg.startswith("--") else arg
