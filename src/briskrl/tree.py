"""Map and flatten over nested dicts and tuples. Anything else, a list too, is a leaf."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, TypeAlias

Tree: TypeAlias = Any
Path: TypeAlias = tuple[Any, ...]

MAX_DEPTH = 32


def map(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Applies `function` leaf by leaf. `tree` sets the structure; `others` may go deeper."""
    if isinstance(tree, dict):
        if not others:
            return {key: map(function, sub) for key, sub in tree.items()}
        return {key: map(function, sub, *[other[key] for other in others]) for key, sub in tree.items()}
    if isinstance(tree, tuple):
        return tuple([map(function, *subs) for subs in zip(tree, *others, strict=True)])
    return function(tree, *others)


def flatten(tree: Tree, prefix: Path = ()) -> dict[Path, Any]:
    """The leaves by their paths, in the order that `map` visits them."""
    if not isinstance(tree, dict | tuple):
        return {prefix: tree}
    check_depth(prefix)
    flat: dict[Path, Any] = {}
    for key, sub in tree.items() if isinstance(tree, dict) else enumerate(tree):
        flat.update(flatten(sub, (*prefix, key)))
    return flat


def leaves(tree: Tree) -> list[Any]:
    return list(flatten(tree).values())


def unflatten(like: Tree, values: Iterable[Any]) -> Tree:
    """The inverse of `leaves`: `values` in the structure of `like`."""
    remaining = iter(values)
    if not isinstance(like, dict | tuple):
        return next(remaining)
    return map(lambda _: next(remaining), like)


def builder(like: Tree) -> Callable[[Sequence[Any]], Tree]:
    """`unflatten` for one structure, to call at every step."""
    if isinstance(like, tuple) and not any(isinstance(part, dict | tuple) for part in like):
        return tuple
    return partial(unflatten, like) if isinstance(like, dict | tuple) else itemgetter(0)


def name(root: str, path: Path) -> str:
    """A leaf as a user would type it: `obs["arm"][0]`."""
    return root + "".join(f'["{key}"]' if isinstance(key, str) else f"[{key!r}]" for key in path)


def check_depth(path: Path) -> None:
    """Refuses a container at `path` if its members would lie past `MAX_DEPTH`."""
    if len(path) >= MAX_DEPTH:
        raise ValueError(
            f"{name('The data under ', path[:3])} is nested deeper than {MAX_DEPTH} levels, which is the "
            "limit. Flatten it, and check that it does not contain itself."
        )
