"""`run.json`: what a run was started with. Of a user's code it holds names, which are never imported.

It holds spaces as plain values, so that a stored agent loads with no environment and no pickle.
"""

import importlib.metadata
import json
import platform
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

import numpy as np
from gymnasium import Space, spaces

from briskrl import jsonable
from briskrl.rules import KNOWN, OLDEST, in_force
from briskrl.runs.arguments import CODE, config_text, name_of
from briskrl.runs.details import details_of
from briskrl.runs.interruptions import replace_file
from briskrl.spaces import OneHot

FILE, CONFIG = "run.json", "config.toml"
VERSION = 2
_LIBRARIES = ("briskrl", "torch", "numpy", "gymnasium", "numba", "safetensors", "ale-py", "mujoco", "box2d")
# The constructor's arguments of each kind of space. A subclass is stored as the first that it derives from.
_SPACE_ARGUMENTS: dict[type, Callable[[Any], dict[str, Any]]] = {
    spaces.Box: lambda s: {
        "low": _bound(s.low),
        "high": _bound(s.high),
        "shape": s.shape,
        "dtype": str(s.dtype),
    },
    spaces.Discrete: lambda s: {"n": int(s.n), "start": int(s.start), "dtype": str(s.dtype)},
    spaces.MultiDiscrete: lambda s: {"nvec": s.nvec, "start": s.start, "dtype": str(s.dtype)},
    OneHot: lambda s: {"n": s.shape[0]},
    spaces.MultiBinary: lambda s: {"n": s.n},
    spaces.Text: lambda s: {"max_length": s.max_length, "min_length": s.min_length, "charset": s.characters},
    # Pairs, because Gymnasium sorts the keys of a dict.
    spaces.Dict: lambda s: {"spaces": list(s.spaces.items())},
    spaces.Tuple: lambda s: {"spaces": s.spaces},
    spaces.OneOf: lambda s: {"spaces": s.spaces},
    spaces.Sequence: lambda s: {"space": s.feature_space, "stack": s.stack},
    spaces.Graph: lambda s: {"node_space": s.node_space, "edge_space": s.edge_space},
}


@dataclass
class Record:
    arguments: dict[str, Any]  # those of `train` that are plain data, with every setting
    own: dict[str, str]  # the names of the others
    spaces: Any  # the agent's two, as JSON
    atari: bool
    versions: list[dict[str, str]]  # the libraries at the start, and at each resume that changed one
    rules: dict[str, str] = field(default_factory=in_force)
    # What tells those in `own` from others of their names. Text has none, and nor has a run of format 1.
    details: dict[str, str] = field(default_factory=dict)
    written: str = field(
        default_factory=lambda: datetime.now(UTC).isoformat()
    )  # by the start or the last resume

    @classmethod
    def of(cls, given: Mapping[str, Any], settings: Any, agent_spaces: list[Space[Any]], atari: bool) -> Self:
        """`given` are the arguments of `train`, and `settings` what became of them and of the presets."""
        arguments = {name: x for name, x in given.items() if x is not None}
        arguments |= {each.name: getattr(settings, each.name) for each in fields(settings)}
        plain = {name: x for name, x in arguments.items() if jsonable.can_encode(x)}
        own = {name: name_of(given.get(name, x)) for name, x in arguments.items() if name not in plain}
        objects = {name: given.get(name, arguments[name]) for name in own}
        details = {
            name: details_of(x, name == "callback") for name, x in objects.items() if not isinstance(x, str)
        }
        return cls(
            plain, own, jsonable.encode(agent_spaces, encode_space), atari, [_versions()], details=details
        )

    def __post_init__(self) -> None:
        # Here, so that it holds for a record that is read, whoever wrote it.
        for name in CODE:
            if ":" in str(self.arguments.get(name)):
                self.own[name] = name_of(self.arguments.pop(name))

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / FILE
        if folder.is_file():
            raise FileNotFoundError(
                f"{folder} is not a run, but a file. Give a run's folder. To fine-tune a saved agent, start a new "
                "run with init=, or --init."
            )
        if not path.is_file():
            inside = sorted(str(found.parent) for found in folder.glob(f"*/{FILE}"))
            advice = f"Name one of the runs in it, such as {inside[0]}." if inside else "Give a run's folder."
            if not inside and (run := next((x for x in folder.parents[:2] if (x / FILE).is_file()), None)):
                advice = (
                    f"It is inside the run {run}, so give that folder. For the run's best checkpoint, use "
                    f"briskrl.load({str(run)!r}, best=True), or write it to a file with "
                    f"`briskrl export {run} best.safetensors --best` and give that file."
                )
            raise FileNotFoundError(f"{folder} is not a run: there is no {path}. {advice}")
        try:
            return cls.from_json(json.loads(path.read_bytes()))
        except jsonable.Refused as error:
            raise ValueError(f"{path} {error}") from None
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is damaged ({error!r}). Restore it from a copy.") from None

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        jsonable.check_version(stored["version"], VERSION)
        rules = OLDEST | (stored["rules"] if stored["version"] > 1 else {})
        for name, rule in rules.items():
            if rule not in KNOWN.get(name, ()):
                raise jsonable.Refused(f"has {name}={rule!r}, which this briskrl lacks. Upgrade briskrl.")
        arguments = {name: jsonable.decode(value) for name, value in stored["arguments"].items()}
        parts = {name: stored[name] for name in ("own", "spaces", "atari", "versions")}
        return cls(arguments, **parts, rules=rules, details=stored.get("details", {}))

    def to_json(self) -> dict[str, Any]:
        arguments = {name: jsonable.encode(value) for name, value in self.arguments.items()}
        return {"version": VERSION} | vars(self) | {"arguments": arguments}

    def write(self, folder: Path, settings_class: type) -> None:
        replace_file(folder / FILE, json.dumps(self.to_json(), indent=1) + "\n")
        replace_file(folder / CONFIG, config_text(self.title, self.settings, self.own, settings_class))

    @property
    def title(self) -> str:
        names = self.arguments | self.own
        return f"{names['algo']} on {name_of(names['env'])}"

    @property
    def settings(self) -> dict[str, Any]:
        """What a config file holds."""
        return {name: value for name, value in self.arguments.items() if name not in CODE}

    def is_named(self, argument: str, name: str) -> bool:
        """Whether `name` is that of this argument's code. `sim.py:make`, `./sim.py:make` and `sim:make` are one."""
        ours, theirs = name_of((self.arguments | self.own).get(argument, "")).split(", "), name.split(", ")
        return len(ours) == len(theirs) and all(map(_same_code, ours, theirs))

    def evaluates_as(self, other: Self) -> bool:
        """Whether the two have the same environments, so that the returns of their evaluations compare."""
        has_own = "eval_env" in other.arguments | other.own
        return self._agrees(other, ["wrappers", "eval_env"]) and (has_own or self.trains_as(other))

    def trains_as(self, other: Self) -> bool:
        """Whether the two train on the same environment, so that the state of one fits the other."""
        return self._agrees(other, ["env", "env_kwargs", "wrappers"])

    def _agrees(self, other: Self, names: Iterable[str]) -> bool:
        theirs = other.arguments | other.own
        for name in names:
            if self._differs_in_details(other, name):
                return False
            if name == "env_kwargs":
                first, second = (dict(sorted((x.arguments.get(name) or {}).items())) for x in (self, other))
                if jsonable.encode(first) != jsonable.encode(second) or (name in self.own) != (
                    name in other.own
                ):
                    return False
            elif not self.is_named(name, name_of(theirs.get(name, ""))):
                return False
        return True

    def _differs_in_details(self, other: Self, name: str) -> bool:
        if name not in self.details.keys() & other.details.keys():
            return False
        # A script's function has the globals that it reads as details, and the same function imported has none.
        imported = [x.details[name] for x in (self, other) if "__main__:" not in x.own.get(name, "")]
        return imported != [""] and self.details[name] != other.details[name]

    def recall(self, names: Iterable[str], given: Mapping[str, Any]) -> dict[str, Any]:
        """These arguments, as `given` or else as recorded. One that is only a name here must be given."""
        found = self.arguments | {name: value for name, value in given.items() if value is not None}
        if missing := [name for name in names if name in self.own and name not in found]:
            listed = "; ".join(f"{name} was {self.own[name]}" for name in missing)
            keywords = ", ".join(f"{name}=" for name in missing)
            flags = ", ".join("--" + name.replace("_", "-") for name in missing)
            raise ValueError(
                f"Pass {keywords} again, or on the command line {flags}. A run stores only the names of your own "
                f"code and objects: {listed}."
            )
        return {name: found[name] for name in names if name in found}


def _same_code(*names: str) -> bool:
    """A script's module has no name of its own, and an id may come with or without its package."""
    places, _, lasts = zip(*(name.rpartition(":") for name in names), strict=True)
    modules = {re.split(r"[./\\]", place.removesuffix(".py"))[-1] for place in places} - {"", "__main__"}
    return len(set(lasts)) == 1 and len(modules) <= 1


def _versions() -> dict[str, str]:
    installed = {name: found for name in _LIBRARIES for found in importlib.metadata.distributions(name=name)}
    return {"python": platform.python_version()} | {name: found.version for name, found in installed.items()}


def encode_space(value: Any) -> tuple[str, Any] | None:
    """A space's tag and content, for `jsonable.encode`."""
    if not isinstance(value, Space):
        return None
    for kind, arguments in _SPACE_ARGUMENTS.items():
        if isinstance(value, kind):
            return "space", [kind.__name__, arguments(value)]
    return "space", [type(value).__name__, None]


def decode_space(content: list[Any]) -> Any:
    name, arguments = content
    for kind in _SPACE_ARGUMENTS:
        if kind.__name__ == name and arguments is not None:
            return kind(**arguments)
    raise ValueError(
        f"This run has a space of a class of your own, {name}, and a run stores no code. "
        "Pass spaces=(observation_space, action_space)."
    )


def _bound(bound: np.ndarray) -> Any:
    """One number where that says it all, as for an image."""
    uniform = bound.size > 1 and bound.dtype != bool and (bound == bound.flat[0]).all()
    return bound.flat[0].item() if uniform else bound
