"""`briskrl train ALGO ENV`."""

import argparse
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields
from typing import Any

from briskrl import algos
from briskrl.algos.fields import describe
from briskrl.errors import unknown


def main(argv: Sequence[str]) -> None:
    parser = _parser()
    # The settings are the algorithm's, so it has to be known before the flags are.
    if not argv or argv[0].startswith("-"):
        parser.parse_args([arg for arg in argv if arg in ("-h", "--help")])
    algo = load(argv[0]) if ":" in argv[0] else argv[0]
    settings_class = algos.settings_class(algo)
    flags = _add_settings(parser, settings_class)
    args, extra = parser.parse_known_args([_spelled(arg) for arg in argv])
    if extra:
        raise unknown(
            "option", extra[0].partition("=")[0], [*flags, "--network", "--env-kwargs", "--timeout-s"]
        )
    given = {field.name: getattr(args, field.name) for field in fields(settings_class) if field.name in args}
    given = {name: " ".join(value) if isinstance(value, list) else value for name, value in given.items()}
    checked = settings_class.of(**given)
    given["steps"] = checked.steps

    from briskrl import evaluate, train

    collecting = {"env_kwargs": args.env_kwargs, "timeout_s": args.timeout_s}
    network = args.network and load(args.network)
    agent = train(
        algo,
        args.env,
        network=network,
        progress=not args.quiet,
        **collecting,
        **given,
    )
    print(f"Evaluation: {evaluate(agent, args.env, workers=checked.workers, **collecting)}")


def load(spec: str) -> Any:
    """What `module:name` or `path/to/file.py:name` stands for."""
    from briskrl.envs.sources import load_module

    place, _, name = spec.rpartition(":")
    if not place:
        raise ValueError(f"{spec!r} does not say where to look. Write path/to/file.py:name, or module:name.")
    module = load_module(place)
    if not hasattr(module, name):
        raise unknown(
            f"name in {place}:", name, [key for key, value in vars(module).items() if callable(value)]
        )
    return getattr(module, name)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="briskrl train",
        usage="%(prog)s ALGO ENV [options]",
        description="Trains an agent and evaluates it. `briskrl train ALGO --help` lists the settings.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "algo", metavar="ALGO", help=f"{', '.join(algos.ALGORITHMS)}, or path/to/file.py:Class"
    )
    parser.add_argument("env", metavar="ENV", help="an id, module:id, or path/to/file.py:factory")
    parser.add_argument("--network", metavar="SPEC", help="your own network factory: path/to/file.py:name")
    parser.add_argument(
        "--env-kwargs", metavar="JSON", type=_json_object, help="arguments of the environment"
    )
    parser.add_argument(
        "--timeout-s", metavar="S", type=float, help="stop if an environment takes longer to answer"
    )
    parser.add_argument("--quiet", action="store_true", help="show no progress")
    return parser


def _add_settings(parser: argparse.ArgumentParser, settings_class: type) -> list[str]:
    """Adds a flag for each setting, and returns them. Values stay text, for the settings to read."""
    group = parser.add_argument_group(
        "settings", "A preset for the environment or its spaces may change a default."
    )
    flags = []
    for field in fields(settings_class):
        flags.append("--" + field.name.replace("_", "-"))
        form: dict[str, Any] = {"nargs": "*"} if isinstance(field.default, tuple) else {}
        if isinstance(field.default, bool):
            form = {"nargs": "?", "const": True}
        summary = f"{describe(settings_class, field.name)['help']} (default: {field.default})"
        group.add_argument(
            flags[-1], metavar="X", default=argparse.SUPPRESS, help=summary.replace("%", "%%"), **form
        )
    return flags


def _spelled(arg: str) -> str:
    """A flag with hyphens, as typed with them or with the underscores of the keyword argument."""
    flag, equals, value = arg.partition("=")
    return flag.replace("_", "-") + equals + value if arg.startswith("--") else arg


def _json_object(text: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise argparse.ArgumentTypeError(f"""{text} is not a JSON object, such as '{{"gravity": -5}}'""")
