"""A folder of checkpoints, each of which appears whole or not at all.

One is a folder of `tensors.safetensors`, `state.json`, a zip for each replay buffer, and `manifest.json` with
the version and the checksums of the first two. A zip has its own.
"""

import json
import shutil
import warnings
import zlib
from collections import OrderedDict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from briskrl import jsonable, tree
from briskrl.replay import ReplayBuffer
from briskrl.training import disk

VERSION = 2  # `nn.Adam` migrates its state from version 1, in which nothing else differs.
_MANIFEST, _STATE, _TENSORS = "manifest.json", "state.json", "tensors.safetensors"


class Checkpoints:
    """Keeps the newest, and the sound one before it."""

    def __init__(self, folder: Path, allow_pickle: bool = False) -> None:
        self.folder, self.allow_pickle = folder, allow_pickle
        self._sound: Path | None = None

    def write(self, state: dict[str, Any]) -> None:
        older = self._newest_first()
        # Numbered, because steps go back when a run resumes from before a damaged checkpoint.
        path = self.folder / f"{_number(older[0]) + 1 if older else 1:06}-steps-{state['steps']}"
        partial = self.folder / "partial"
        shutil.rmtree(partial, ignore_errors=True)
        try:
            with disk.explained(path):
                partial.mkdir(parents=True)
                _write(partial, state, self.allow_pickle)
                disk.sync_folder(partial)
                partial.rename(path)
                disk.sync_folder(self.folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        for old in older:
            if old != self._sound:
                shutil.rmtree(old, ignore_errors=True)
        self._sound = path

    def read(self, keys: Iterable[str] | None = None) -> dict[str, Any] | None:
        """The newest sound state, or those `keys` of it. None if there is no checkpoint yet."""
        faults = []
        for path in self._newest_first():
            try:
                state = _read(path, keys, self.allow_pickle)
            except jsonable.Refused as error:
                raise ValueError(f"{path} {error}") from None
            except (FileNotFoundError, LookupError, TypeError, ValueError) as error:
                faults.append(f"The checkpoint {path} is damaged ({error}).")
                continue
            if faults:
                warnings.warn(f"{' '.join(faults)} Using the one before it, {path.name}.", stacklevel=2)
            self._sound = path
            return state
        if faults:
            raise ValueError(f"{' '.join(faults)} No other is left: restore one from a copy, or train again.")
        return None

    def _newest_first(self) -> list[Path]:
        return sorted(self.folder.glob("[0-9]" * 6 + "*-steps-*"), key=_number, reverse=True)


def _number(path: Path) -> int:
    return int(path.name.partition("-")[0])


def _write(folder: Path, state: dict[str, Any], allow_pickle: bool) -> None:
    names = {id(leaf): ".".join(map(str, path)) for path, leaf in tree.flatten(state).items()}
    tensors: dict[str, torch.Tensor] = {}

    def special(value: Any) -> tuple[str, Any] | None:
        if isinstance(value, torch.Tensor):
            name = names.get(id(value), "tensor")
            name += f"#{len(tensors)}" * (name in tensors)
            # A copy, since safetensors refuses views of one buffer.
            tensors[name] = value.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
            return "tensor", name
        if isinstance(value, ReplayBuffer):
            name = f"replay-{len(list(folder.iterdir()))}.zip"
            value.save(folder / name, allow_pickle=allow_pickle)
            return "replay", name
        return ("dict", [list(item) for item in value.items()]) if type(value) is OrderedDict else None

    encoded = {}
    for key, value in state.items():
        try:
            encoded[key] = jsonable.encode(value, special, allow_pickle)
        except jsonable.Unstorable as error:
            raise ValueError(
                f"The run's {key} {error} Use numbers, text, arrays, tensors, lists, tuples and dicts "
                "there, or pass allow_pickle=True."
            ) from None
    files = {_STATE: json.dumps(encoded).encode(), _TENSORS: safetensors.torch.save(tensors)}
    manifest = {"version": VERSION, "crc32": {name: zlib.crc32(data) for name, data in files.items()}}
    for name, data in (files | {_MANIFEST: json.dumps(manifest).encode()}).items():
        disk.write(folder / name, data)


def _read(folder: Path, keys: Iterable[str] | None, allow_pickle: bool) -> dict[str, Any]:
    manifest = json.loads((folder / _MANIFEST).read_bytes())
    jsonable.check_version(manifest["version"], VERSION)
    files = {name: (folder / name).read_bytes() for name in (_STATE, _TENSORS)}
    for name, data in files.items():
        if zlib.crc32(data) != manifest["crc32"][name]:
            raise ValueError(f"{name} does not match its checksum")
    special = {
        "tensor": safetensors.torch.load(files[_TENSORS]).__getitem__,
        "replay": lambda name: ReplayBuffer.load(folder / name, allow_pickle=allow_pickle),
    }
    encoded = json.loads(files[_STATE])
    return {key: jsonable.decode(encoded[key], special, allow_pickle) for key in keys or encoded}
