"""`briskrl train ALGO ENV` and `briskrl resume DIR`."""

import argparse
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

import briskrl
from briskrl import algos
from briskrl.algos.fields import convert, describe
from briskrl.algos.settings import CHANGEABLE, Settings
from briskrl.cli.options import SCHEDULES, Parser, add_environment, flag_of, json_object
from briskrl.cli.runs import conclude, naming_the_flag, train_and_evaluate
from briskrl.runs.arguments import CODE, load_algo, merged_env_kwargs, naming_code, read_config

# What a config file may hold besides settings, with its type.
_COLLECTING = {"timeout_s": float | None, "restarts": int}
_FLAGS_ONLY = (*CODE, "run_dir", "config", "seeds", "quiet", "allow_pickle")


def run_train(argv: Sequence[str]) -> int | None:
    parser = _parser()
    # The settings are the algorithm's, so it has to be known before the flags are.
    if not argv or argv[0].startswith("-"):
        parser.parse_args([arg for arg in argv if arg in ("-h", "--help")])
    settings_class = algos.settings_class(load_algo(argv[0]))
    _add_settings(parser, settings_class, "The environment's preset may replace the defaults shown here.")
    given = parser.read(argv)
    flags = {name: given.pop(name) for name in _FLAGS_ONLY if name in given}
    if "seed" in given and "seeds" in flags:
        raise ValueError("Give either --seed or --seeds.")
    file, seeds = flags.pop("config", None), flags.pop("seeds", None)
    try:
        in_file = read_config(file.expanduser()) if file else {}
        for name in naming_code(in_file, settings_class):
            raise ValueError(
                f"A config file cannot name code, since reading it would then run that code. Give this {name} on the "
                "command line."
            )
        env_kwargs = given.pop("env_kwargs", None)
        options = _checked(settings_class, in_file | given)
        if env_kwargs is not None:
            options["env_kwargs"] = merged_env_kwargs(options.get("env_kwargs"), env_kwargs)
    except ValueError as error:
        raise ValueError(f"{error} (With --config {file})" if file else str(error)) from None
    options |= {"progress": not flags.pop("quiet", False)} | flags
    with _run_dir(options) as run_dir:
        if seeds:
            from briskrl.cli.seeds import train_seeds

            return train_seeds([settings_class.of(seed=seed).seed for seed in seeds], run_dir, options)
        train_and_evaluate(options | {"run_dir": run_dir})
    return None


def run_resume(argv: Sequence[str]) -> None:
    parser = Parser(
        "resume",
        "Continues a run from its latest checkpoint. A run does not store your code, so if it used your own "
        "environment, network or algorithm, pass that again with the matching flag.",
    )
    parser.add_run()
    parser.add_argument("--quiet", action="store_true", help="do not show the progress")
    parser.add_argument("--dataset", metavar="X", help="the run's dataset, if it has moved")
    parser.add_argument(
        "--env-kwargs",
        metavar="JSON",
        type=json_object,
        help="keyword arguments for the environment, as a JSON object; they override the run's",
    )
    parser.add_code(*CODE, "optimizer", *SCHEDULES)
    _add_settings(
        parser,
        Settings,
        "These settings can change when a run resumes. --steps is the new total, and the schedules follow it.",
        CHANGEABLE,
    )
    options = parser.read(argv)
    if "env_kwargs" in options:
        from briskrl.runs.record import Record

        record = Record.read(Path(options["run_dir"]).expanduser())
        if "env" not in options or record.is_named("env", options["env"]):
            options["env_kwargs"] = merged_env_kwargs(
                record.arguments.get("env_kwargs"), options["env_kwargs"]
            )

    with naming_the_flag():
        conclude(briskrl.resume(progress=not options.pop("quiet", False), **options), options)


def _checked(settings_class: type[algos.Settings], values: dict[str, Any]) -> dict[str, Any]:
    """The values as `train` takes them."""
    for name in values.keys() & _FLAGS_ONLY:
        raise ValueError(f"{name} is not a setting. Give it on the command line.")
    options = {
        name: convert(name, values.pop(name), kind, {"least": 0})
        for name, kind in _COLLECTING.items()
        if name in values
    }
    if (env_kwargs := values.pop("env_kwargs", None)) is not None:
        try:
            options["env_kwargs"] = (
                env_kwargs if isinstance(env_kwargs, dict) else json_object(str(env_kwargs))
            )
        except argparse.ArgumentTypeError as error:
            raise ValueError(f"env_kwargs must be a table or JSON text: {error}.") from None
    settings = settings_class.of(**values)
    return options | {name: getattr(settings, name) for name in ("steps", *values)}


@contextmanager
def _run_dir(options: dict[str, Any]) -> Iterator[Path]:
    """The folder that was asked for, or a fresh one under runs/, which goes again if it stays empty."""
    if "run_dir" in options:
        yield options["run_dir"].expanduser()
        return
    stem = re.sub(r"[^\w.-]+", "-", "-".join(options[name].rpartition(":")[2] for name in ("algo", "env")))
    Path("runs").mkdir(exist_ok=True)
    for number in itertools.count(1):
        with suppress(FileExistsError):
            (path := Path("runs", f"{stem}-{number}")).mkdir()
            break
    try:
        yield path
    finally:
        with suppress(OSError):
            path.rmdir()
            path.parent.rmdir()


def _parser() -> Parser:
    parser = Parser(
        "train",
        "Trains an agent and evaluates it. `briskrl train ALGO --help` lists the settings.",
        usage="%(prog)s ALGO ENV [options]",
    )
    add = parser.add_argument
    add(
        "algo", metavar="ALGO", help=f"the algorithm: {', '.join(algos.ALGORITHMS)}, or path/to/file.py:Class"
    )
    add_environment(parser)
    add(
        "--run-dir",
        metavar="DIR",
        type=Path,
        help="the folder for the run's metrics and checkpoints (default: a new folder under runs/)",
    )
    add("--config", metavar="FILE", type=Path, help="a TOML file of settings; flags override it")
    add(
        "--seeds",
        metavar="S",
        nargs="+",
        help="train one run for each seed, in parallel, and keep each in DIR/seed-S",
    )
    add(
        "--timeout-s",
        metavar="S",
        help="the longest time, in seconds, that one call to an environment may take",
    )
    add("--restarts", metavar="N", help="replace a crashed or hung worker up to N times")
    add("--quiet", action="store_true", help="do not show the progress")
    parser.add_code("eval_env", "network", "wrappers", "callback")
    return parser


def _add_settings(
    parser: Parser, settings_class: type, note: str, names: Iterable[str] | None = None
) -> None:
    """Values stay text, for the settings to read."""
    group = parser.add_argument_group("settings", note)
    for field in fields(settings_class):
        if names is not None and field.name not in names:
            continue
        is_list = isinstance(field.default, tuple) or field.name == "critic_hidden"
        form: dict[str, Any] = {"nargs": "*", "action": _Joined} if is_list else {}
        if isinstance(field.default, bool):
            form = {"nargs": "?", "const": True}
        summary = describe(settings_class, field.name)["help"] + f" (default: {field.default})" * (not names)
        group.add_argument(flag_of(field.name), metavar="X", help=summary.replace("%", "%%"), **form)


class _Joined(argparse.Action):
    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, flag: Any = None) -> None:
        setattr(namespace, self.dest, " ".join(values))
