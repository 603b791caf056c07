"""`run.json`: what a run was started with. Of a user's code it holds names, which are never imported."""

import importlib.metadata
import json
import platform
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from briskrl import jsonable
from briskrl.training import config, disk, stored_spaces
from briskrl.training.names import name_of

if TYPE_CHECKING:
    from briskrl.training.agent import Agent

FILE, CONFIG = "run.json", "config.toml"
VERSION = 2
# The choices that give a checkpoint's weights their meaning, and that no setting holds. Format 1 always has these.
# A version that changes one gives it a new name, and goes on building stored runs by the rule that they name.
RULES = {"action_scaling": "stretch-if-bounded", "encoder": "convolutions-from-8x8", "precision": "float32"}
CODE = ("algo", "env", "eval_env", "network", "wrappers", "callback")  # the arguments that can name code
_LIBRARIES = ("briskrl", "torch", "numpy", "gymnasium", "numba", "safetensors", "ale-py", "mujoco", "box2d")


@dataclass
class Record:
    arguments: dict[str, Any]  # those of `train` that are plain data, with every setting
    own: dict[str, str]  # the names of the others
    spaces: Any  # the agent's two, as JSON
    atari: bool
    versions: list[dict[str, str]]  # the libraries at the start, and at each resume that changed one
    rules: dict[str, str] = field(default_factory=RULES.copy)

    @classmethod
    def of(cls, arguments: Mapping[str, Any], agent: "Agent") -> Self:
        plain = {name: value for name, value in arguments.items() if jsonable.can_encode(value)}
        own = {name: name_of(value) for name, value in arguments.items() if name not in plain}
        spaces = jsonable.encode([agent.observation_space, agent.action_space], stored_spaces.describe)
        return cls(plain, own, spaces, agent.atari, [_versions()])

    def __post_init__(self) -> None:
        # Here, so that it holds for a record that is read, whoever wrote it.
        for name in CODE:
            if ":" in str(self.arguments.get(name)):
                self.own[name] = name_of(self.arguments.pop(name))

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / FILE
        if not path.is_file():
            inside = sorted(str(found.parent) for found in folder.glob(f"*/{FILE}"))
            advice = f"Name one of the runs in it, such as {inside[0]}." if inside else "Give a run's folder."
            raise FileNotFoundError(f"{folder} is not a run: there is no {path}. {advice}")
        try:
            stored = json.loads(path.read_bytes())
            jsonable.check_version(stored["version"], VERSION)
            for name, rule in (stored["rules"] if stored["version"] > 1 else RULES).items():
                if rule != RULES.get(name):
                    raise jsonable.Refused(f"has {name}={rule!r}, which this briskrl lacks. Upgrade briskrl.")
            arguments = {name: jsonable.decode(value) for name, value in stored["arguments"].items()}
            return cls(arguments, stored["own"], stored["spaces"], stored["atari"], stored["versions"])
        except jsonable.Refused as error:
            raise ValueError(f"{path} {error}") from None
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is damaged ({error!r}). Restore it from a copy.") from None

    def write(self, folder: Path) -> None:
        arguments = {name: jsonable.encode(value) for name, value in self.arguments.items()}
        stored = {"version": VERSION} | vars(self) | {"arguments": arguments}
        disk.replace(folder / FILE, json.dumps(stored, indent=1) + "\n")
        disk.replace(folder / CONFIG, config.text(self.title, self.settings))

    @property
    def title(self) -> str:
        names = self.arguments | self.own
        return f"{names['algo']} on {name_of(names['env'])}"

    @property
    def settings(self) -> dict[str, Any]:
        """What a config file holds."""
        return {name: value for name, value in self.arguments.items() if name not in CODE}

    def recall(self, names: Iterable[str], given: Mapping[str, Any]) -> dict[str, Any]:
        """These arguments, as `given` or else as recorded. One that is only a name here must be given."""
        found = self.arguments | {name: value for name, value in given.items() if value is not None}
        if missing := [name for name in names if name in self.own and name not in found]:
            listed = "; ".join(f"{name} was {self.own[name]}" for name in missing)
            raise ValueError(
                f"A run stores the names of your code and objects, and never imports them: {listed}. Pass "
                f"{', '.join(f'{name}=' for name in missing)} again, or on the command line "
                f"{', '.join('--' + name.replace('_', '-') for name in missing)}."
            )
        return {name: found[name] for name in names if name in found}


def _versions() -> dict[str, str]:
    installed = {name: found for name in _LIBRARIES for found in importlib.metadata.distributions(name=name)}
    return {"python": platform.python_version()} | {name: found.version for name, found in installed.items()}
