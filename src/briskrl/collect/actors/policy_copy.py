"""An actor's copy of the policy. It stays the same object while only the values of its tensors change.

A compiled step holds the objects and tensors that it was recorded with, so a new copy would have to be recorded again.
"""

import sys
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, NamedTuple

from briskrl.envs import transport

# A later copy acts in plain torch for this long. By then it has lost about as much time as a recording takes.
_PLAIN_STEPS = 2000
_KNOWN_PACKAGES = {"briskrl", "gymnasium", "numpy", "torch", *sys.stdlib_module_names}
_PICKLING = {"__reduce__", "__reduce_ex__", "__getstate__", "__setstate__"}

_ARRIVING: ContextVar[list[Any]] = ContextVar("briskrl_arriving")


class PackedPolicy(NamedTuple):
    """A policy on its way to an actor."""

    structure: bytes  # all of it but the values of its tensors
    tensors: list[Any]  # for each, a function and the arguments from which that builds it
    reusable: bool


def pack(policy: Any) -> PackedPolicy:
    return _take_apart(policy)[0]


class PolicyCopy:
    def __init__(self) -> None:
        self.policy: Any = None
        self._structure = b""  # as it was sent
        self._settled: tuple[bytes, list[Any]] | None = None  # the structure and the tensors that it has here
        self._has_had_tensors = False
        self._plain_steps = 0

    def load(self, packed: PackedPolicy, device: Any) -> None:
        """Makes `policy` equal to the packed one, with its module on `device` if that is given."""
        tensors = [build(*arguments) for build, arguments in packed.tensors]
        if packed.structure == self._structure and (own := self._tensors_if_unchanged()):
            for tensor, values in zip(own, tensors, strict=True):
                tensor.detach().copy_(values.detach())
            return
        token = _ARRIVING.set(tensors)
        try:
            self.policy = transport.unpack(packed.structure)
        finally:
            _ARRIVING.reset(token)
        if device and tensors:
            _move(self.policy, device)
        may_last = packed.structure == self._structure or not self._has_had_tensors
        self._structure, self._settled = packed.structure, None
        self._plain_steps = _PLAIN_STEPS * self._has_had_tensors
        self._has_had_tensors |= bool(tensors)
        if tensors and packed.reusable and may_last:
            self._settle(tensors)

    def acting(self, steps: int) -> AbstractContextManager[None]:
        """A context for a rollout. In it, a policy that may soon be replaced again is not compiled."""
        self._plain_steps -= steps
        # Unless the policy has imported the compiler, it has no step to record.
        compiler = sys.modules.get("briskrl.compiler")
        return compiler.run_settings(False, False) if compiler and self._plain_steps > 0 else nullcontext()

    def _settle(self, arrived: list[Any]) -> None:
        with suppress(Exception):  # What cannot be pickled here is simply built anew each time.
            packed, own = _take_apart(self.policy)
            # Moving a module replaces its buffers.
            if all(
                x is y or (x.shape == y.shape and not x.is_cpu) for x, y in zip(own, arrived, strict=True)
            ):
                self._settled = packed.structure, own

    def _tensors_if_unchanged(self) -> list[Any]:
        """None of them if acting has changed the policy, as by filling a cache. An update must undo that."""
        if self._settled:
            structure, tensors = self._settled
            with suppress(Exception):
                packed, own = _take_apart(self.policy)
                if packed.structure == structure and list(map(id, own)) == list(map(id, tensors)):
                    return own
        return []


def _move(policy: Any, device: Any) -> None:
    import torch

    from briskrl import devices

    module = policy if isinstance(policy, torch.nn.Module) else getattr(policy, "module", None)
    if isinstance(module, torch.nn.Module):
        module.to(devices.resolve(device))


def _take_apart(policy: Any) -> tuple[PackedPolicy, list[Any]]:
    """The packed policy, and the policy's own tensors in the order that they have in it."""
    if "torch" not in sys.modules:
        return PackedPolicy(transport.pack(policy), [], False), []
    from briskrl.devices import reduce_tensor

    own: list[Any] = []
    recipes: list[Any] = []
    kinds: set[type] = set()

    def reduce(value: Any) -> Any:
        kinds.add(type(value))
        if not (recipe := reduce_tensor(value)):
            return None
        own.append(value)
        recipes.append(recipe)
        layout = f"{type(value).__name__} {value.shape} {value.dtype} {value.requires_grad}"
        return _arrived, (len(own) - 1, layout)

    structure = transport.pack(policy, reduce)
    return PackedPolicy(structure, recipes, not any(map(_rebuilds_itself, kinds))), own


def _arrived(number: int, layout: str) -> Any:
    """`layout` is there to make the structure differ when it does."""
    return _ARRIVING.get()[number]


@lru_cache(256)
def _rebuilds_itself(kind: type) -> bool:
    """Whether it is a user's class with a pickling of its own, which may hide what is derived from tensors."""
    users = [base for base in kind.__mro__ if base.__module__.partition(".")[0] not in _KNOWN_PACKAGES]
    inherits_ours = getattr(kind.__reduce__, "__module__", "").startswith("briskrl.")
    return any(inherits_ours or _PICKLING & vars(base).keys() for base in users)
