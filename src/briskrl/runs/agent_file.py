"""An agent as one safetensors file.

The tensors are the algorithm's. The metadata has the format's version, a checksum, and as JSON the run's record and the
rest of the agent's state. Nothing in it is a pickle.
"""

import json
import zlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from briskrl import jsonable
from briskrl.algos.settings import own_fields
from briskrl.runs.folder import encode_state
from briskrl.runs.interruptions import replace_file
from briskrl.runs.record import Record

SUFFIX = ".safetensors"
VERSION = 1
# An agent needs none of these arguments, and they tell of the machine that it was trained on.
LEFT_OUT = ("address", "callback", "dataset", "eval_env", "init")


def is_named_by(path: Path) -> bool:
    """Whether `path` stands for such a file, and not for a run's folder."""
    return path.is_file() or (path.suffix.lower() == SUFFIX and not path.is_dir())


def write(path: Path, record: Record, state: dict[str, Any], settings_class: type) -> None:
    """`path` holds either what it did or the whole agent."""
    if path.suffix.lower() != SUFFIX:
        raise ValueError(f"{path} does not end in {SUFFIX}. Give a name such as agent{SUFFIX}.")
    left_out = set(LEFT_OUT) - own_fields(settings_class)  # A user's own field may shape the networks.
    kept: Any = {
        part: {name: x for name, x in getattr(record, part).items() if name not in left_out}
        for part in ("arguments", "own")
    }
    encoded, tensors = encode_state(state, "The agent's", allow_pickle=None)
    text = json.dumps({"record": replace(record, **kept, details={}).to_json(), "state": encoded})
    metadata = {"briskrl_version": str(VERSION), "agent": text, "crc32": _checksum(text, tensors)}
    path.parent.mkdir(parents=True, exist_ok=True)
    replace_file(path, safetensors.torch.save(tensors, metadata), then="save again")


def read(path: Path) -> tuple[Record, dict[str, Any]]:
    if not path.exists():
        raise FileNotFoundError(
            f"There is no {path}. Give a file that `agent.save` wrote, or a run's folder."
        )
    path.open("rb").close()  # Safetensors would report a file that may not be read as missing.
    try:
        with safetensors.safe_open(path, "pt") as file:
            if "briskrl_version" not in (metadata := file.metadata() or {}):
                raise jsonable.Refused(
                    "holds tensors, but no briskrl agent. Give a file that `agent.save` wrote, or a run's folder."
                )
            jsonable.check_version(int(metadata["briskrl_version"]), VERSION)
            # Copies, since the file is mapped into memory and may be written over.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        if _checksum(metadata["agent"], tensors) != metadata["crc32"]:
            raise ValueError("it does not match its checksum")
        stored, special = json.loads(metadata["agent"]), {"tensor": tensors.__getitem__}
        state = {key: jsonable.decode(x, special) for key, x in stored["state"].items()}
        return Record.from_json(stored["record"]), state
    except jsonable.Refused as error:
        raise ValueError(f"{path} {error}") from None
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is cut short, or is not a safetensors file ({error}). Give a whole file that `agent.save` "
            "wrote, or a run's folder."
            + " For a model of Stable-Baselines3, use briskrl.from_sb3."
            * (path.suffix.lower() == ".zip")
        ) from None
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged ({error}). Restore it from a copy, or save it again.") from None


def _checksum(text: str, tensors: Mapping[str, torch.Tensor]) -> str:
    total = zlib.crc32(text.encode())
    for name, x in sorted(tensors.items()):
        total = zlib.crc32(f"{name} {x.dtype} {list(x.shape)}".encode(), total)
        if x.numel():
            total = zlib.crc32(x.reshape(-1).view(torch.uint8).numpy().data, total)
    return str(total)
