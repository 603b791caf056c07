"""Code and values on their way to a fresh interpreter and back, without running the user's script again."""

import contextlib
import importlib.machinery
import importlib.util
import io
import pickle
import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import cloudpickle
import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from briskrl.envs import moving

# A class from `__main__` or a function body travels by value. It must come back by reference: unpickling it
# there would overwrite the methods of the caller's own class with copies.
_sent_classes: dict[int, type] = {}
_received_classes: dict[type, int] = {}


def _sent_class(key: int) -> type:
    return _sent_classes[key]


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, to_caller: bool, reduce: Any = None) -> None:
        super().__init__(file)
        self.to_caller, self.reduce = to_caller, reduce
        self.by_value: dict[int, type] = {}

    def reducer_override(self, value: Any) -> Any:
        if self.to_caller and isinstance(value, type) and value in _received_classes:
            return _sent_class, (_received_classes[value],)
        reduced = (
            (self.reduce and self.reduce(value)) or moving.reduce(value) or super().reducer_override(value)
        )
        if isinstance(value, type) and reduced is not NotImplemented:
            self.by_value[id(value)] = value
        return reduced


def pack(value: Any, reduce: Any = None) -> bytes:
    """Pickles in the caller, for `unpack` in a worker. `reduce(part)` may stand in for a part's `__reduce__`."""
    file = io.BytesIO()
    pickler = _Pickler(file, to_caller=False, reduce=reduce)
    with _main_by_value():
        pickler.dump(value)
        pickler.dump(dict(pickler.by_value))
    _sent_classes.update(pickler.by_value)
    return file.getvalue()


@contextlib.contextmanager
def _main_by_value() -> Iterator[None]:
    """In a child that `multiprocessing` spawned, the script has a name that cloudpickle takes for importable."""
    main = sys.modules["__main__"]
    with contextlib.ExitStack() as stack:
        if main.__name__ == "__mp_main__":
            cloudpickle.register_pickle_by_value(main)
            stack.callback(cloudpickle.unregister_pickle_by_value, main)
        yield


def unpack(data: bytes) -> Any:
    unpickler = pickle.Unpickler(io.BytesIO(data))
    value = unpickler.load()
    _received_classes.update({cls: key for key, cls in unpickler.load().items()})
    return value


def pack_reply(value: Any) -> bytes:
    """Pickles in a worker, for `pickle.loads` in the caller."""
    file = io.BytesIO()
    _Pickler(file, to_caller=True).dump(value)
    return file.getvalue()


def portable(spec: EnvSpec) -> EnvSpec:
    """A registry entry that means the same in a process with another `__main__`."""
    if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
        creator: Any = load_env_creator(spec.entry_point)
        return replace(spec, entry_point=creator)
    return spec


class Surroundings:
    """What a factory may rely on besides its own code: registered ids, and modules loaded from a path."""

    def __init__(self) -> None:
        self.files = {}
        for name, module in list(sys.modules.items()):
            # Not `getattr`, which would load a lazy module.
            with contextlib.suppress(AttributeError):
                self.files[name] = object.__getattribute__(module, "__dict__").get("__file__")
        self.specs = {}
        for name, spec in gym.registry.items():
            with contextlib.suppress(Exception):  # an id that cannot travel only matters if it is used
                self.specs[name] = pack(portable(spec))
        packages = {re.split("[.:]", str(spec.entry_point))[0] for spec in gym.registry.values()}
        self.packages = sorted(packages & self.files.keys())

    def install(self) -> None:
        sys.meta_path.append(self)
        # Packages register their own ids first. Later they would overwrite the caller's entries, and some,
        # such as MyoSuite, expect to find a registry without them.
        for package in self.packages:
            with contextlib.suppress(Exception):
                importlib.import_module(package)
        specs = {}
        for name, data in self.specs.items():
            with contextlib.suppress(Exception):
                specs[name] = unpack(data)
        gym.registry.update(specs)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        """The import system's last resort."""
        if file := self.files.get(name):
            return importlib.util.spec_from_file_location(name, file)
        return importlib.machinery.ModuleSpec(name, None, is_package=True) if name in self.files else None
