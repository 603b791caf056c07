"""A run's folder, held by the one process that may write it, and the checkpoints inside.

A checkpoint appears whole or not at all. It is a folder of `tensors.safetensors`, `state.json`, a zip for each replay
buffer, and `manifest.json` with the version and the checksums of the first two. A zip has its own.
"""

import itertools
import json
import os
import pickle
import re
import shutil
import time
import warnings
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import filelock
import safetensors.torch
import torch

from briskrl import jsonable, tree
from briskrl.machine import rename
from briskrl.replay import ReplayBuffer
from briskrl.runs import metrics, record
from briskrl.runs.interruptions import sync_folder, write_synced, writing

LATEST, BEST = "checkpoints", "best"
AGENT_KEYS = ("algo", "steps", "updates")  # what an agent needs of a checkpoint

_AUTO_APART_S = 30.0
_AUTO_SHARE = 0.02  # of the time, which spaces out the checkpoints of a large buffer

VERSION = 2  # `nn.Adam` migrates its state from version 1, in which nothing else differs.
_MANIFEST, _STATE, _TENSORS = "manifest.json", "state.json", "tensors.safetensors"
_PLAIN_DATA = "Use numbers, text, arrays, tensors, lists, tuples and dicts there"
_NAME = re.compile(r"[0-9]{6,}-steps-[0-9]+")  # of a checkpoint. Anything else there is the user's.
_BUFFER = re.compile(r"replay-[0-9]+\.zip")


def refuse_existing(path: Path, fine_tuning: bool = False) -> None:
    if (path / record.FILE).exists():
        if not (metrics.read(path) or any((path / name).exists() for name in (LATEST, BEST))):
            return  # It failed in its first round, as on a refused setting, so there is nothing to lose.
        remedy = "Resume it, or choose another folder."
        if fine_tuning:
            remedy = (
                "Fine-tuning with init starts a new run, which needs a new folder as run_dir= or --run-dir."
            )
        raise FileExistsError(f"{path} holds a run already. {remedy}")
    for name in (record.CONFIG, metrics.FILE, LATEST, BEST):
        if (path / name).exists():
            raise FileExistsError(
                f"{path / name} exists, and a run would write over it. Choose another folder."
            )


class Folder:
    """Locks the folder until `close`. The system lets go of the lock when a process dies."""

    def __init__(self, path: Path, allow_pickle: bool) -> None:
        path.mkdir(parents=True, exist_ok=True)
        # Absolute, in case an environment or a callback changes the current folder.
        self.path = Path(os.path.abspath(path))
        self._lock = filelock.FileLock(self.path / "lock", thread_local=False)
        try:
            self._lock.acquire(blocking=False)
        except filelock.Timeout:
            raise BlockingIOError(f"{path} is being written by another run. Stop that one first.") from None
        self.latest = Checkpoints(self.path / LATEST, allow_pickle)
        self._best = Checkpoints(self.path / BEST, allow_pickle)
        self._best_return: float | None = None
        self._next_s = 0.0
        self._written = ""

    def write_record(self, run: record.Record, settings_class: type) -> None:
        run.write(self.path, settings_class)
        self._written = run.written

    def check(self) -> None:
        """Raises if the folder is no longer this run's. Its lock went with it, so another run may be there now."""
        with suppress(FileNotFoundError):
            if self._written.encode() in (self.path / record.FILE).read_bytes():
                return
        raise FileNotFoundError(
            f"The run's folder {self.path}, or its {record.FILE}, was deleted, moved or replaced during training, so "
            "the run cannot be saved. Resume a copy of it, or train again."
        )

    def check_storable(self, what: str, value: Any) -> None:
        """Raises what the next checkpoint would."""

        def special(part: Any) -> tuple[str, Any] | None:
            return ("", None) if isinstance(part, torch.Tensor | ReplayBuffer) else _ordered_dict(part)

        _encode(what, value, special, self.latest.allow_pickle)

    def set_best_aside(self, steps: int) -> Path | None:
        """Renames the best checkpoints, if there are any, so that the next evaluation is the best."""
        if not self._best.folder.exists():
            return None
        names = (f"{BEST}-until-{steps}" + f"-{number}" * (number > 1) for number in itertools.count(1))
        aside = next(self.path / name for name in names if not (self.path / name).exists())
        rename(self._best.folder, aside)
        return aside

    def time_to_save(self) -> bool:
        return time.monotonic() >= self._next_s

    def save(self, state: dict[str, Any], keep: int) -> None:
        start = time.monotonic()
        self.latest.write(state, keep)
        end = time.monotonic()
        self._next_s = end + max(_AUTO_APART_S, (end - start) / _AUTO_SHARE)

    def save_if_best(self, test_return: float, state_dict: Callable[[], dict[str, Any]]) -> None:
        # From the disk, where the best may be later than the checkpoint that the run resumed from.
        if self._best_return is None:
            self._best_return = float("-inf")
            with suppress(ValueError), warnings.catch_warnings(action="ignore"):
                self._best_return = (self._best.read(["test_return"]) or {}).get("test_return", float("-inf"))
        if test_return > self._best_return:
            self.check()
            state = state_dict()
            self._best.write({key: state[key] for key in AGENT_KEYS} | {"test_return": test_return})
            self._best_return = test_return

    def close(self) -> None:
        self._lock.release()


class Checkpoints:
    """A folder of checkpoints."""

    def __init__(self, folder: Path, allow_pickle: bool = False) -> None:
        self.folder, self.allow_pickle = folder, allow_pickle
        self._sound: Path | None = None

    def write(self, state: dict[str, Any], keep: int = 2) -> None:
        """Leaves `keep` checkpoints at most: this one, the sound one before it, and those before that."""
        older = self._newest_first()
        # Numbered, because steps go back when a run resumes from before a damaged checkpoint.
        path = self.folder / f"{_number(older[0]) + 1 if older else 1:06}-steps-{state['steps']}"
        partial = self.folder / "partial"
        shutil.rmtree(partial, ignore_errors=True)
        try:
            with writing(path):
                partial.mkdir(parents=True)
                _write(partial, state, self.allow_pickle)
                sync_folder(partial)
                rename(partial, path)
                sync_folder(self.folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        sound = older.index(self._sound) if self._sound in older else len(older)
        for old in older[:sound] + older[sound + keep - 1 :]:
            _delete(old)
        self._sound = path

    def read(self, keys: Iterable[str] | None = None, steps: int | None = None) -> dict[str, Any] | None:
        """The newest sound state, or that at `steps`, or those `keys` of it. None if there is no checkpoint yet."""
        faults, kept = [], {path: int(path.name.rpartition("-")[2]) for path in self._newest_first()}
        if steps is not None and steps not in kept.values():
            raise FileNotFoundError(
                f"{self.folder} has no checkpoint at step {steps!r}. Choose from {sorted(kept.values())}, or train "
                "with a higher keep_checkpoints."
            )
        for path in (path for path in kept if steps in (None, kept[path])):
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
            remedy = "No other is left: restore one from a copy, or train again."
            remedy = remedy if steps is None else "Choose another."
            raise ValueError(f"{' '.join(faults)} {remedy}")
        return None

    def _newest_first(self) -> list[Path]:
        found = [path for path in self.folder.glob("*-steps-*") if _NAME.fullmatch(path.name)]
        return sorted(found, key=_number, reverse=True)


def _delete(checkpoint: Path) -> None:
    """Leaves any file that a user has put inside, and whatever a link leads to."""
    with suppress(OSError):
        for file in () if checkpoint.is_symlink() else list(checkpoint.iterdir()):
            if file.name in (_MANIFEST, _STATE, _TENSORS) or _BUFFER.fullmatch(file.name):
                file.unlink()
        checkpoint.rmdir()


def _number(path: Path) -> int:
    return int(path.name.partition("-")[0])


def encode_state(
    state: dict[str, Any], whose: str, allow_pickle: bool | None, folder: Path | None = None
) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """`state` as JSON, and the tensors that it names. Replay buffers are written into `folder`.

    `allow_pickle` is None where the user has no such choice.
    """
    names = {id(leaf): ".".join(map(str, path)) for path, leaf in tree.flatten(state).items()}
    tensors: dict[str, torch.Tensor] = {}

    def special(value: Any) -> tuple[str, Any] | None:
        if isinstance(value, torch.Tensor):
            name = names.get(id(value), "tensor")
            name += f"#{len(tensors)}" * (name in tensors)
            # A copy, since safetensors refuses views of one buffer.
            tensors[name] = value.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
            return "tensor", name
        if isinstance(value, ReplayBuffer) and folder:
            name = f"replay-{len(list(folder.iterdir()))}.zip"
            value.save(folder / name, allow_pickle=bool(allow_pickle))
            return "replay", name
        return _ordered_dict(value)

    return {key: _encode(f"{whose} {key}", x, special, allow_pickle) for key, x in state.items()}, tensors


def _write(folder: Path, state: dict[str, Any], allow_pickle: bool) -> None:
    encoded, tensors = encode_state(state, "The run's", bool(allow_pickle), folder)
    files = {_STATE: json.dumps(encoded).encode(), _TENSORS: safetensors.torch.save(tensors)}
    manifest = {"version": VERSION, "crc32": {name: zlib.crc32(data) for name, data in files.items()}}
    for name, data in (files | {_MANIFEST: json.dumps(manifest).encode()}).items():
        write_synced(folder / name, data)


def _ordered_dict(value: Any) -> tuple[str, Any] | None:
    return ("dict", [list(item) for item in value.items()]) if type(value) is OrderedDict else None


def _encode(what: str, value: Any, special: Callable[[Any], Any], allow_pickle: bool | None) -> Any:
    try:
        return jsonable.encode(value, special, bool(allow_pickle))
    except jsonable.Unstorable as error:
        other_way = ", or pass allow_pickle=True" * (allow_pickle is not None)
        raise ValueError(f"{what} {error} {_PLAIN_DATA}{other_way}.") from None
    except (AttributeError, pickle.PicklingError, RecursionError, TypeError) as error:
        raise ValueError(f"{what} cannot be saved: {error}. {_PLAIN_DATA}.") from error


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
