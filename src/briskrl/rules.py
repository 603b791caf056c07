"""The choices that give a checkpoint's weights their meaning, and that no setting holds.

A run records them. A version that changes one gives it a new name, and goes on building stored runs by the rule that
they name, so that their agents give the same actions.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

# The names of each choice, oldest first.
KNOWN = {
    "action_scaling": ("stretch-if-bounded", "stretch-or-start-at-bound"),
    "encoder": ("convolutions-from-8x8", "grids-below-28x28"),
    "precision": ("float32", "bfloat16-for-large-images"),  # what precision="auto" means
    "iql_policy": ("gaussian", "tanh-mean"),
}
# A run that does not name a choice is older than it.
OLDEST = {choice: names[0] for choice, names in KNOWN.items()}
NEWEST = {choice: names[-1] for choice, names in KNOWN.items()}

_in_force: ContextVar[Mapping[str, str]] = ContextVar("rules", default=NEWEST)


def in_force() -> dict[str, str]:
    """The rules for a network that is being built."""
    return dict(_in_force.get())


@contextmanager
def following(rules: Mapping[str, str]) -> Iterator[None]:
    """A `with` block that builds networks as a stored run did, those inside a user's algorithm included."""
    token = _in_force.set(rules)
    try:
        yield
    finally:
        _in_force.reset(token)
