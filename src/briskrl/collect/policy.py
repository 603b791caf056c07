"""What a collector asks of a policy."""

from typing import Any, Protocol, runtime_checkable

import numpy as np

from briskrl.tree import Tree


@runtime_checkable
class Policy(Protocol):
    """A policy with state, randomness or more to record than its action.

    `obs` and `first` are NumPy arrays, or tensors if the policy is a `torch.nn.Module` or the collector has a
    `device`. Every leaf that goes in or comes out, the state's too, has the environments as its first axis.
    """

    def initial_state(self, n: int) -> Tree:
        """The state of `n` environments before their first step; `None` for a stateless policy."""

    def act(
        self, obs: Tree, state: Tree, *, first: Any, deterministic: bool, rng: np.random.Generator
    ) -> tuple[Tree, dict[str, Tree], Tree]:
        """Returns `(action, extras, state)`. `first[i]` says that `obs[i]` starts an episode: clear its state.

        Draw from `rng` alone, and the same seed gives the same rollouts.
        """
