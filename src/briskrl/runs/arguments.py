"""A run's arguments as text: settings as a TOML file, and users' code as names.

The command line reads these before it shows its help, so nothing heavy is imported here.
"""

import json
import re
import tomllib
import typing
import warnings
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from briskrl.algos.fields import Schedule, convert, describe
from briskrl.algos.settings import own_fields
from briskrl.errors import unknown

CODE = ("algo", "env", "eval_env", "network", "wrappers", "callback")  # the arguments that can name code
_MOST_BYTES, _MOST_DEPTH = 2**20, 100  # of a config file


def read_config(path: Path) -> dict[str, Any]:
    """The file's values, under keys spelled as keyword arguments are."""
    if path.stat().st_size > _MOST_BYTES:
        raise ValueError(f"The file is over the limit of {_MOST_BYTES:,} bytes. Is it the right one?")
    try:
        text = path.read_text("utf-8-sig")
        # The time to parse a dotted key grows with the square of its length.
        if max(part.count(".") for part in re.split("[,\n]", text)) > 10 * _MOST_DEPTH:
            raise RecursionError
        written = tomllib.loads(text)
        check_depth(written)
    except RecursionError:
        raise ValueError(f"The file is nested deeper than the limit of {_MOST_DEPTH}. Flatten it.") from None
    except UnicodeDecodeError:
        raise ValueError("The file is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise ValueError(
            f"The file is not valid TOML: {error}. Write each setting once, on a line of its own, as in "
            'lr = 0.001, hidden = [64, 64], activation = "relu" or normalize_obs = true.'
        ) from None
    values = {}
    for key, value in written.items():
        name = key.strip().lower().replace("-", "_")
        if name in values:
            raise ValueError(f"{name} is set twice, the second time as {key!r}. Keep one.")
        values[name] = value
    return values


def check_depth(value: Any, depth: int = 0) -> None:
    """Raises RecursionError past the limit. How deep a parser itself can go depends on the Python."""
    if depth > _MOST_DEPTH:
        raise RecursionError
    for part in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        check_depth(part, depth + 1)


def config_text(title: str, values: Mapping[str, Any], names: Mapping[str, str], settings_class: type) -> str:
    """A config file of `values`. `names` are those of the user's objects, which it can only mention."""
    lines = [f"# The settings of {title!r}, for `briskrl train --config`. Resuming does not read this file."]
    lines += [
        f"# {name} was {names[name]!r}, which a file cannot hold." for name in names if name not in CODE
    ]
    kinds, changed = typing.get_type_hints(settings_class), ["env_kwargs"] * ("env_kwargs" in names)
    for name, value in values.items():
        line, exact = f"# {name} cannot be written as TOML.", False
        with suppress(TypeError, ValueError):
            written = f"{name} = {_literal(value)}"
            (again,) = tomllib.loads(written.encode().decode()).values()
            line = written
            if name in kinds:
                again = convert(name, again, kinds[name], describe(settings_class, name))
            exact = repr(json.loads(again) if name == "env_kwargs" else again) == repr(value)
        lines.append(line)
        changed += [name] * (not exact)
    if changed:
        warnings.warn(
            f"config.toml cannot hold {', '.join(changed)} exactly, so `--config` with that file may give another "
            "run. Resuming is not affected. The file can hold only plain numbers, text and lists, and dicts whose "
            "keys are text.",
            stacklevel=2,
        )
    return "\n".join(lines) + "\n"


def _literal(value: Any) -> str:
    # TOML has no null. So None is the word that settings read, and a dict is JSON text, as in a flag.
    dumps = partial(json.dumps, ensure_ascii=False, default=_plain)
    value = "none" if value is None else dumps(value) if isinstance(value, dict) else value
    return dumps(value).replace("\x7f", r"\u007f")  # the one character that only TOML wants escaped


def _plain(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError
    return value.tolist()


def merged_env_kwargs(env_kwargs: Mapping[str, Any] | None, given: Mapping[str, Any]) -> dict[str, Any]:
    """The flag's arguments of the environment, over those of a file or a run. `{}` stands for none at all."""
    return {**(env_kwargs or {}), **given} if given else {}


def load_object(spec: Any) -> Any:
    """What `module:name` or `path/to/file.py:name` stands for. Anything but text stands for itself."""
    if not isinstance(spec, str):
        return spec
    from briskrl.envs.sources import load_module  # here, since `--help` must not wait for Gymnasium

    place, _, name = spec.rpartition(":")
    if not place:
        raise ValueError(f"{spec!r} does not say where to look. Write path/to/file.py:name, or module:name.")
    module = load_module(place)
    if not hasattr(module, name):
        raise unknown(
            f"name in {place}:", name, [key for key, value in vars(module).items() if callable(value)]
        )
    return getattr(module, name)


def load_algo(algo: Any) -> str | type:
    """A built-in algorithm's name, or a user's class."""
    return load_object(algo) if ":" in str(algo) else algo


def code_settings(settings_class: Any) -> list[str]:
    """The settings that may be functions, or name them. A user's own field called `optimizer` is none."""
    schedules = [name for name, kind in typing.get_type_hints(settings_class).items() if kind == Schedule]
    return ["optimizer"] * ("optimizer" not in own_fields(settings_class)) + schedules


def naming_code(values: Mapping[str, Any], settings_class: Any) -> list[str]:
    """The settings among `values` that are text to import."""
    return [
        name for name in code_settings(settings_class) if isinstance(x := values.get(name), str) and ":" in x
    ]


def load_settings(values: Mapping[str, Any], settings_class: Any) -> dict[str, Any]:
    """`values` as the algorithm gets them. A class of `torch.optim` becomes its name, which a run can store."""
    import torch

    loaded = {**values, **{name: load_object(values[name]) for name in naming_code(values, settings_class)}}
    if "optimizer" in code_settings(settings_class):
        for name, cls in vars(torch.optim).items():
            if isinstance(cls, type) and cls is loaded.get("optimizer"):
                loaded["optimizer"] = name
    return loaded


def name_of(value: Any) -> str:
    """What tells a person which function, class or object this was."""
    if isinstance(value, str):
        return value
    if isinstance(value, list | tuple):
        return ", ".join(dict.fromkeys(map(name_of, value)))
    if isinstance(value, partial):
        return name_of(value.func)
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{named.__module__}:{named.__qualname__}"
