"""Takes a call's nested arguments apart, and puts arguments and results together again."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from torch import Tensor, nn

_DICTS, _FLAGS, _GENERATOR = {dict, OrderedDict}, {bool, str, type(None)}, np.random.Generator


class Arguments:
    """Two calls with equal `key`s differ only in `tensors`, `numbers`, and NumPy's `arrays` and `generators`."""

    __slots__ = ("arrays", "generators", "key", "numbers", "objects", "tensors")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.key: list[Any] = []
        self.tensors: list[Tensor] = []
        self.arrays: list[np.ndarray] = []
        self.numbers: list[Any] = []
        self.generators: list[np.random.Generator] = []
        self.objects: list[Any] = []  # anything else, such as a module, which counts by its identity
        self._add((args, kwargs) if kwargs else args)
        self.key.append(bool(kwargs))

    def _add(self, parts: Iterable[Any]) -> None:
        key = self.key
        for part in parts:
            kind = type(part)
            if kind is Tensor:
                self.tensors.append(part)
                key.append(kind)
            elif kind in _FLAGS:
                key.append(part)
            elif kind is np.ndarray and part.dtype.kind in "biuf":
                self.arrays.append(part)
                key.append((part.dtype, part.shape))
            elif kind in _DICTS:
                key.append((kind, *part))
                if part:
                    self._add(part.values())
            elif kind is _GENERATOR:
                self.generators.append(part)
                key.append(kind)
            elif (members := members_of(part)) is not None:
                key.append((kind, *members) if type(members) is dict else (kind, len(members)))
                self._add(members.values() if type(members) is dict else members)
            elif is_number(part):
                self.numbers.append(part)
                key.append(kind)
            else:
                self.objects.append(part)
                key.append((id(part),))


def is_number(value: Any) -> bool:
    return type(value) in (int, float) or isinstance(value, np.number | np.bool_)


def members_of(value: Any) -> Any:
    """The dict or sequence of what a container holds, or `None` for a leaf."""
    kind = type(value)
    if kind in _DICTS or kind is list or kind is tuple:
        return value
    if hasattr(kind, "__dataclass_fields__") and not issubclass(kind, nn.Module):
        return getattr(value, "__dict__", None)
    named = issubclass(kind, tuple) and (hasattr(kind, "_fields") or hasattr(kind, "n_fields"))
    return value if named else None


def maker(container: Any) -> Callable[[list[Any]], Any]:
    """A function that makes a container like this one from new members."""
    kind, members = type(container), members_of(container)
    if not isinstance(members, dict):
        return getattr(kind, "_make", kind)
    keys = list(members)
    if members is container:
        return lambda values: kind(zip(keys, values, strict=False))

    def make(values: list[Any]) -> Any:
        vars(new := object.__new__(kind)).update(zip(keys, values, strict=False))
        return new

    return make


def parts_of(container: Any) -> list[Any]:
    members = members_of(container)
    return list(members.values() if isinstance(members, dict) else members)


class Copies:
    """Arguments with other leaves, in containers of their own."""

    def __init__(self, data: Any, replace: Callable[[Any], Any]) -> None:
        self._containers: list[tuple[Any, Any, Any]] = []
        self._originals: dict[int, tuple[Any, Any]] = {}  # each copy, by its identity, and its original
        self.classes: set[type] = set()
        self.keys: list[Any] = []
        self.data = self._copy(data, replace)

    def _copy(self, data: Any, replace: Callable[[Any], Any]) -> Any:
        if (members := members_of(data)) is None:
            new = replace(data)
        else:
            self.classes.add(type(data))
            self.keys += members if isinstance(members, dict) else ()
            new = maker(data)([self._copy(part, replace) for part in parts_of(data)])
            if not isinstance(members, tuple):
                self._containers.append((members, members_of(new), copy.copy(members_of(new))))
        self._originals[id(new)] = new, data
        return new

    def pass_on_changes(self) -> bool:
        """Does to the original containers what the function did to the copies, and says if that was anything."""
        changed = [
            (old, new) for old, new, before in self._containers if _identities(new) != _identities(before)
        ]
        for old, new in changed:
            parts = [self._originals.get(id(part), (part, part))[1] for part in parts_of(new)]
            old.clear()
            old.update(zip(new, parts, strict=True)) if isinstance(old, dict) else old.extend(parts)
        return bool(changed)


def _identities(members: Any) -> list[int]:
    return [*map(id, members), *map(id, parts_of(members))]
