"""Whether an agent that was trained with one pair of spaces can play, or go on training, with another."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from briskrl import jsonable, specs, tree
from briskrl.runs.record import decode_space, encode_space
from briskrl.spaces import OneHot, bounds, is_image

_NAMES = ("observation_space", "action_space")


def check_can_play(trained: Sequence[spaces.Space[Any]], given: Sequence[spaces.Space[Any]]) -> None:
    """Each is an observation space and an action space.

    The agent must know every category that it can meet, and each of its actions must be allowed. The bounds of a Box
    of observations may differ, as they do between levels of one task.
    """
    for name, old, new in zip(_NAMES, trained, given, strict=True):
        ours, theirs = tree.flatten(specs.of(old)), tree.flatten(specs.of(new))
        fits = _can_observe if name == "observation_space" else _can_act
        if _layout(ours) != _layout(theirs) or not all(fits(x, theirs[path]) for path, x in ours.items()):
            raise _mismatch(name, old, new)


def check_can_resume(stored: list[Any], given: Sequence[spaces.Space[Any]]) -> None:
    """`stored` is the JSON of a run's spaces. The networks are built anew from `given`, so they must mean the same."""
    for name, encoded, new in zip(_NAMES, stored, given, strict=True):
        if encoded == jsonable.encode(new, encode_space):
            continue
        try:
            old = jsonable.decode(encoded, {"space": decode_space})
        except ValueError:
            raise _mismatch(name, "of a class of your own", new) from None
        if name == "action_space" or not mean_the_same(old, new):
            raise _mismatch(name, old, new)


def check_can_start_from(trained: Sequence[spaces.Space[Any]], given: Sequence[spaces.Space[Any]]) -> None:
    """For an actor's weights, which go into a network that is built from `given`."""
    if not mean_the_same(trained[0], given[0]):
        old, new = (tree.flatten(specs.of(pair[0])).keys() for pair in (trained, given))
        remedy = "Give the environment the agent's space with a wrapper"
        if old == new and list(old) != list(new):
            remedy = f"The keys are in another order, so the network would get its inputs in the wrong places. {remedy}"
        elif old < new:
            remedy += ", or put the new keys in critic_keys"
        elif old > new:
            remedy = (
                "The agent needs keys that the new actor does not get. Add them to the observation, or train the "
                "first agent with those keys in critic_keys"
            )
        raise ValueError(
            f"The agent observes {trained[0]}, and the run's actor observes {given[0]}. {remedy}."
        )
    if jsonable.encode(trained[1], encode_space) != jsonable.encode(given[1], encode_space):
        raise ValueError(
            f"The agent's action space is {trained[1]}, but this environment's is {given[1]}. Give the environment "
            "the agent's space, with a wrapper such as gymnasium.wrappers.RescaleAction."
        )


def mean_the_same(old: spaces.Space[Any], new: spaces.Space[Any]) -> bool:
    """Whether a network takes the observations of the two spaces in the same way."""
    return _apart_from_bounds(old) == _apart_from_bounds(new)


def _mismatch(name: str, old: Any, new: spaces.Space[Any]) -> ValueError:
    return ValueError(
        f"The agent was trained with the {name} {old}, but this environment has {new}. Pass the env, env_kwargs "
        "and wrappers that training had, which give the same spaces."
    )


def _layout(leaves: dict[tree.Path, specs.Leaf]) -> dict[tree.Path, Any]:
    return {
        path: (leaf.shape, leaf.numeric, str(getattr(leaf.space, "n", ""))) for path, leaf in leaves.items()
    }


def _can_observe(trained: specs.Leaf, given: specs.Leaf) -> bool:
    return not isinstance(trained.space, spaces.Discrete | spaces.MultiDiscrete) or _within(given, trained)


def _can_act(trained: specs.Leaf, given: specs.Leaf) -> bool:
    one_hot = isinstance(trained.space, OneHot) or not isinstance(given.space, OneHot)
    return not trained.numeric or (one_hot and _within(trained, given))


def _within(inner: specs.Leaf, outer: specs.Leaf) -> bool:
    (low, high), (outer_low, outer_high) = bounds(inner.space), bounds(outer.space)
    if inner.dtype.kind == "f":
        if outer.dtype.kind != "f":
            return False
        with np.errstate(over="ignore"):  # as the values will be cast
            low, high = low.astype(outer.dtype), high.astype(outer.dtype)
    return bool((outer_low <= low).all() and (high <= outer_high).all())


def _apart_from_bounds(space: spaces.Space[Any]) -> list[Any]:
    """Its leaves in order. An image keeps its bounds, by which it is scaled."""
    return [
        (leaf.path, leaf.shape, leaf.dtype)
        if isinstance(leaf.space, spaces.Box) and not is_image(leaf.space)
        else (leaf.path, jsonable.encode(leaf.space, encode_space))
        for leaf in tree.leaves(specs.of(space))
    ]
