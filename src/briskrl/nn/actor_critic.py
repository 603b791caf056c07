"""The network of the on-policy algorithms."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from briskrl.nn.actor import Actor
from briskrl.nn.heads import ActionHead
from briskrl.nn.placement import has_convolution
from briskrl.nn.trunk import Trunk
from briskrl.tree import Tree


class ActorCritic(nn.Module):
    """Separate `hidden` layers for policy and value on one trunk, which for vectors has no weights."""

    def __init__(
        self, trunk: Trunk, head: ActionHead, hidden: Sequence[int], activation: str, has_mask: bool = False
    ) -> None:
        super().__init__()
        # A small last layer starts the policy near uniform.
        self.actor = Actor(trunk, trunk.branch("policy", head.size, hidden, activation, 0.01), head, has_mask)
        self.critic = trunk.branch("value", 1, hidden, activation, 1.0)
        # Features that are dear to compute and cheap to keep spare the values a second pass over the images.
        self.actor.keeps_features = has_convolution(trunk) and trunk.core is None and 0 < trunk.size <= 4096

    def forward(self, obs: Tree, state: Any = None, first: Any = None) -> tuple[Tensor, Tensor]:
        """The head's inputs, `[batch, head.size]`, and the values, `[batch]`."""
        features, _ = self.actor.trunk(obs, state, first)
        return self.actor.outputs(features, obs), self.critic(features).squeeze(1)

    def value(self, obs: Tree, state: Any = None, first: Any = None) -> tuple[Tensor, Any]:
        """The values, `[batch]`, and the next state."""
        features, state = self.actor.trunk(obs, state, first)
        return self.critic(features).squeeze(1), state
