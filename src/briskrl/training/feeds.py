"""How an algorithm gets its data: the one part of the loop that differs between families."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from briskrl.training.replay_feeds import Dataset, Replay

if TYPE_CHECKING:
    from briskrl.training.run import Run


class Feed(Protocol):
    """Made from the settings, before the environments and the algorithm exist."""

    rollout_steps: int  # of each environment in one `run.collect()`

    def advance(self, run: "Run") -> None:
        """One round, from `run.collect()` and `run.update(data)`. It must add to `run.agent.steps`."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Rollouts:
    """On-policy: each rollout is learned from once, and dropped."""

    def __init__(self, settings: Any) -> None:
        self.rollout_steps = settings.rollout_steps

    def advance(self, run: "Run") -> None:
        run.update(run.collect())

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


# By `Settings.learns_from`.
FEEDS: dict[str, Callable[[Any], Feed]] = {
    "rollouts": Rollouts,
    "replay": Replay,
    "dataset": Dataset,
}
