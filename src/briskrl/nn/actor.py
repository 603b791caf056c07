"""The network that acts, with or without a critic, and the `Policy` through which collectors and agents run it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from briskrl import devices
from briskrl.compiler import Mode, Step
from briskrl.nn.heads import ActionHead, masked
from briskrl.nn.layers import EvalMode, mlp
from briskrl.nn.randomness import DeviceNoise
from briskrl.nn.trunk import Trunk, has_convolution, with_critic_features
from briskrl.tree import Tree


class Actor(nn.Module):
    """The policy network: it maps raw observations to the actions that the environment takes.

    Args:
        trunk: The `Trunk`, which normalises the observations and turns them into features.
        body: A module that maps those features to the inputs of the head.
        head: A module such as `ActionHead`. `head(outputs, rng)` returns `(action, extras)`, and is deterministic if
            `rng` is `None`.
        has_mask: Whether to take only the actions that `obs["action_mask"]` allows.
    """

    def __init__(self, trunk: Trunk, body: nn.Module, head: Any, has_mask: bool = False) -> None:
        super().__init__()
        self.trunk, self.body, self.head = trunk, body, head
        self.has_mask = has_mask
        self.keeps_features = False  # in the extras, for a learner that would have to compute them again

    def forward(self, obs: Tree, state: Any = None) -> tuple[Tree, Any]:
        """Returns the deterministic `(action, state)` for a batch. A recurrent state starts as zeros."""
        action, _, state = self.act(obs, state, None, None)
        return action, state

    def outputs(self, features: Any, obs: Tree) -> Tensor:
        """Returns the inputs of the head, such as logits or Q-values. Those of masked actions are very low."""
        return masked(self.body(features), obs["action_mask"] if self.has_mask else None)

    def act(
        self, obs: Tree, state: Any, first: Any, rng: np.random.Generator | None
    ) -> tuple[Tree, dict[str, Tree], Any]:
        features, next_state = self.trunk(obs, state, first)
        action, extras = self.head(self.outputs(features, obs), rng)
        if self.keeps_features:
            extras["features"] = features
        return action, extras if state is None else {**extras, "state": state}, next_state


class ActorPolicy:
    """The `briskrl.Policy` that runs an `Actor`, as a compiled function.

    It runs `module` in eval mode, on the module's device and with its current weights. `cuda_graphs` and `jit` mean
    what the settings of those names do.

    For a recurrent network, the rollout's `extras["state"]` holds the state before each step. At the start of an
    episode, that is the state before it was cleared.
    """

    def __init__(self, module: Actor, cuda_graphs: bool = False, jit: Mode = "auto") -> None:
        self.module, self.cuda_graphs = module, cuda_graphs
        self.step = Step(self._act, jit, cuda_graphs, "The policy")
        self._weight = next(module.parameters(), torch.empty(0))
        self._noise: DeviceNoise | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        # `jit` is not an argument here, since a subclass's constructor need not take it.
        return type(self), (self.module, self.cuda_graphs), {"jit": self.step.mode}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.step.mode = state["jit"]

    def initial_state(self, n: int) -> Tree:
        core = self.module.trunk.core
        return None if core is None else np.zeros((n, core.state_size), np.float32)

    def act(
        self, obs: Tree, state: Tree, *, first: Any, deterministic: bool, rng: np.random.Generator
    ) -> tuple[Tree, dict[str, Tree], Tree]:
        noise: Any = None if deterministic else rng
        if not self._weight.is_cpu:
            return self._act_on_device(obs, state, first, noise)
        if type(first) is np.ndarray:
            return self.step.on_arrays(obs, state, first, noise)
        return self.step(*devices.to_torch((obs, state, first), "cpu"), noise)

    def _act_on_device(self, obs: Tree, state: Tree, first: Any, rng: Any) -> Any:
        device = self._weight.device
        result = self.step(*devices.to_torch((obs, state, first), device), self._noise_from(rng))
        return devices.to_numpy(result) if type(first) is np.ndarray else result

    def _noise_from(self, rng: Any) -> Any:
        """What the head draws from, on the module's device."""
        if rng is None or not self._weight.is_cuda:
            return rng
        if self._noise is None or self._noise.device != self._weight.device:
            self._noise = DeviceNoise(self._weight.device)
        return self._noise.following(rng)

    def _portable(self, obs: Tree, state: Tree, first: Any, deterministic: bool, rng: Any) -> Any:
        """The program that `act` would run on these arrays, if other processes can run it too."""
        if not self._can_compile_on(torch.device("cpu")):
            return None
        return self.step._portable(obs, state, first, None if deterministic else rng)

    def _can_compile_on(self, device: torch.device) -> bool:
        """Whether `_compiled_with` acts as `act` would, on tensors that are on `device`."""
        return self._weight.device == device and getattr(self.act, "__func__", None) is ActorPolicy.act

    def _compiled_with(self, loop: Callable[..., Any]) -> Callable[[int, Tree, Any], Any]:
        """`Step._repeat` for `loop(act, carried, rng)`, which calls `act(obs, state, first, rng)`."""
        step = Step(partial(loop, self._act), self.step.mode, self.cuda_graphs, "The rollout")
        return partial(self._call_with_noise, step)

    def _call_with_noise(self, step: Step, times: int, carried: Tree, rng: Any) -> Any:
        return step._repeat(times, carried, self._noise_from(rng))

    def _act(self, obs: Tree, state: Any, first: Any, rng: Any) -> Any:
        with EvalMode(self.module), torch.no_grad():
            return self.module.act(obs, state, first, rng)


class ActorCritic(nn.Module):
    """The network of the on-policy algorithms: a policy and a value function on one shared `Trunk`.

    Each has its own `hidden` layers. For vector observations the default trunk has no weights, so the two then share
    none. If `critic_hidden` is given, the value function has those widths. If `critic_trunk` is given, the value
    function also takes its features.
    """

    def __init__(
        self,
        trunk: Trunk,
        head: ActionHead,
        hidden: Sequence[int],
        activation: str,
        has_mask: bool = False,
        *,
        layer_norm: bool = False,
        critic_hidden: Sequence[int] | None = None,
        critic_trunk: Trunk | None = None,
    ) -> None:
        super().__init__()
        # A small last layer starts the policy near uniform.
        body = trunk.branch("policy", head.size, hidden, activation, 0.01, layer_norm=layer_norm)
        self.actor, self.critic_trunk = Actor(trunk, body, head, has_mask), critic_trunk
        hidden = hidden if critic_hidden is None else critic_hidden
        self.critic = (
            trunk.branch("value", 1, hidden, activation, 1.0, layer_norm=layer_norm)
            if critic_trunk is None
            else mlp(trunk.size + critic_trunk.size, hidden, 1, activation, 1.0, layer_norm=layer_norm)
        )
        # Features that are dear to compute and cheap to keep spare the values a second pass over the images.
        self.actor.keeps_features = has_convolution(trunk) and trunk.core is None and 0 < trunk.size <= 4096

    def forward(
        self, obs: Tree, state: Any = None, first: Any = None, rows: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Returns the inputs of the head, `[batch, head.size]`, and the values, `[batch]`.

        If `rows` is given, only those rows of both are returned.
        """
        features, _ = self.actor.trunk(obs, state, first)
        outputs, value = self.actor.outputs(features, obs), self.value_of(features, obs)
        return (outputs, value) if rows is None else (outputs[rows], value[rows])

    def value(self, obs: Tree, state: Any = None, first: Any = None) -> tuple[Tensor, Any]:
        """The values, `[batch]`, and the next state."""
        features, state = self.actor.trunk(obs, state, first)
        return self.value_of(features, obs), state

    def value_of(self, features: Any, obs: Tree) -> Tensor:
        """The values of observations whose features the actor's trunk has given."""
        return self.critic(with_critic_features(features, self.critic_trunk, obs)).squeeze(1)

    def critic_parameters(self) -> list[Tensor]:
        """Returns the parameters that only the value function uses."""
        return [*self.critic.parameters(), *(self.critic_trunk.parameters() if self.critic_trunk else ())]
