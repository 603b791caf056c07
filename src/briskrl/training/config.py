"""Settings as a TOML file."""

import json
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def read(path: Path) -> dict[str, Any]:
    """The file's values, under keys spelled as keyword arguments are."""
    try:
        written = tomllib.loads(path.read_text("utf-8-sig"))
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


def text(title: str, values: Mapping[str, Any]) -> str:
    lines = [f"# The settings of {title!r}, for `briskrl train --config`. Resuming does not read this file."]
    for name, value in values.items():
        try:
            lines.append(f"{name} = {_literal(value)}")
        except TypeError:
            lines.append(f"# {name} cannot be written as TOML.")
    return "\n".join(lines) + "\n"


def _literal(value: Any) -> str:
    # TOML has no null. So None is the word that settings read, and a dict is JSON text, as in a flag.
    if isinstance(value, dict):
        value = json.dumps(value, ensure_ascii=False)
    return json.dumps("none" if value is None else value, ensure_ascii=False)
