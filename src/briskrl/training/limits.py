"""Refuses settings that cannot fit in memory, before the run allocates or writes anything.

Each estimate is at most what the run would really need, so nothing that fits is refused.
"""

from itertools import pairwise
from typing import Any

import torch
from gymnasium import spaces

from briskrl import machine, specs, tree
from briskrl.algos.settings import RainbowSettings, builtin_value

_FLOAT_BYTES = 4
_COPIES_OF_A_WEIGHT = 3  # the weight, its gradient, and at least one number of the optimiser's state
_BUFFER_ROW_BYTES = 16  # the reward, the flags and the links of a transition


def check_memory(settings: Any, obs_space: spaces.Space[Any], action_space: spaces.Space[Any]) -> None:
    obs, action = (tree.leaves(specs.of(space)) for space in (obs_space, action_space))
    obs_bytes, action_bytes = (sum(leaf.nbytes for leaf in leaves) for leaves in (obs, action))
    if settings.learns_from == "replay":
        row_bytes = obs_bytes // settings.frame_stack + action_bytes + _BUFFER_ROW_BYTES
        _check(settings, "buffer_size", row_bytes)
    # Weights are made on the CPU, wherever they then go. Beyond that, torch says when a GPU's memory is full.
    on_cpu = settings.device == "cpu" or not torch.cuda.is_available()
    networks, hidden = _get(settings, "critics", 1), _get(settings, "hidden", ())
    memory = settings.recurrent_size if settings.recurrent else 0
    critic_hidden = builtin_value(settings, "critic_hidden")
    widths, named = hidden if critic_hidden is None else critic_hidden, f"hidden={hidden}"
    weights = networks * _weights(widths)
    if critic_hidden is not None:
        weights, named = weights + _weights(hidden), f"{named} and critic_hidden={critic_hidden}"
    machine.check_memory(
        f"A network with {named}" + f" and recurrent_size={memory:,}" * bool(memory),
        (weights + 3 * memory**2) * _FLOAT_BYTES * (_COPIES_OF_A_WEIGHT if on_cpu else 1),
        "Choose narrower layers.",
    )
    if settings.learns_from != "rollouts":
        # The backward pass keeps each layer's outputs.
        outputs = networks * sum(widths) * (1 + 3 * _get(settings, "penalty_actions", 0))
        atoms = settings.atoms if isinstance(settings, RainbowSettings) else 0
        outputs += atoms * int(getattr(action_space, "n", 1))
        length = settings.sequence_length if settings.recurrent else 1
        kept_bytes = outputs * _FLOAT_BYTES if on_cpu else 0
        what = f" with sequence_length={length:,}" * bool(settings.recurrent)
        what += f" and atoms={atoms:,}" * (atoms > sum(widths))
        _check(settings, "batch_size", length * (2 * obs_bytes + action_bytes + kept_bytes), what)


def _weights(widths: tuple[int, ...]) -> int:
    return sum(inputs * outputs for inputs, outputs in pairwise(widths))


def _get(settings: Any, name: str, default: Any) -> Any:
    """A user's class may lack the setting, or have one of that name with another type."""
    return value if type(value := getattr(settings, name, default)) is type(default) else default


def _check(settings: Any, name: str, bytes_each: int, what: str = "") -> None:
    value, most = getattr(settings, name), machine.free_memory() // max(bytes_each, 1)
    machine.check_memory(
        f"{name}={value:,}{what}", value * bytes_each, f"Lower {name} to well below {most:,}."
    )
