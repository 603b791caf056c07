"""Code and values on their way to a fresh interpreter and back, without running the user's script again."""

import contextlib
import importlib.machinery
import importlib.util
import io
import pickle
import re
import sys
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import cloudpickle
import gymnasium as gym
from gymnasium.envs import registration
from gymnasium.envs.registration import EnvSpec, load_env_creator

from briskrl.envs import moving

# A class from `__main__` or a function body travels by value. It must come back by reference: unpickling it
# there would overwrite the methods of the caller's own class with copies.
_sent_classes: dict[int, type] = {}
_received_classes: dict[type, int] = {}
# In a worker or an actor: the caller's registry entries, packed, by their ids.
_caller_specs: dict[str, bytes] = {}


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


def matching_ids(name: str, ids: Collection[str]) -> list[str]:
    """`name` if it is among `ids`. If it has no version, all its versions, the latest last."""
    if name in ids:
        return [name]
    versions = [other for other in ids if re.fullmatch(re.escape(name) + r"-v\d+", other)]
    return sorted(versions, key=lambda other: int(other.rpartition("-v")[2]))


class Surroundings:
    """What a factory may rely on besides its own code: registered ids, and modules loaded from a path."""

    def __init__(self) -> None:
        self.files = {}
        for name, module in list(sys.modules.items()):
            # Not `getattr`, which would load a lazy module.
            with contextlib.suppress(AttributeError):
                self.files[name] = object.__getattribute__(module, "__dict__").get("__file__")
        self.specs = {}
        for name in [*gym.registry, *_caller_specs]:
            with contextlib.suppress(Exception):  # an id that cannot travel only matters if it is used
                spec = unpack(_caller_specs[name]) if name in _caller_specs else gym.registry[name]
                self.specs[name] = pack(portable(spec))

    def install(self) -> None:
        sys.meta_path.append(self)
        _caller_specs.update(self.specs)
        # Only `make` learns of the ids, each when it is asked for. In the registry they would cost the imports
        # of all, upset packages that look there while they register their own, as MyoSuite does, and be
        # overwritten by any package that a factory imports.
        own, specs = registration._find_spec, self.specs

        def find(env_id: str) -> EnvSpec:
            if known := matching_ids(env_id, specs):
                return unpack(specs[known[-1]])
            return own(env_id)

        registration._find_spec = find

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        """The import system's last resort."""
        if file := self.files.get(name):
            return importlib.util.spec_from_file_location(name, file)
        return importlib.machinery.ModuleSpec(name, None, is_package=True) if name in self.files else None
