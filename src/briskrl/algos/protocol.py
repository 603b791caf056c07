"""What `train` asks of an algorithm."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from briskrl.collect.policy import Policy


class Algo(Protocol):
    """Made as `Algo(obs_space, action_space, settings, network=None)`, from its class attribute `Settings`.

    Before each round the loop sets `progress`, the share of the run that is done, for schedules to read. If
    there is a `device` attribute, the display shows it. If `policy.module` is an `Actor`, it can be exported.
    """

    policy: "Policy"
    progress: float

    def update(self, data: Any) -> Mapping[str, Any]:
        """Learns from a rollout or a replay batch, as the settings say. Returns numbers or scalar tensors."""

    def state_dict(self) -> dict[str, Any]:
        """Everything that changes as it learns: weights, optimisers, statistics, generators."""

    def load_state_dict(self, state: dict[str, Any], /) -> Any: ...
