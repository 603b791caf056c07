"""The parallelised Q-network (Gallici et al. 2024, algorithm 2): Q-learning with no replay buffer and no target."""

from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor

from briskrl import losses
from briskrl.algos.algorithm import Algorithm, Metrics, make_trunk
from briskrl.algos.offpolicy import DISCRETE, ActionIndex, check_actions
from briskrl.algos.onpolicy import Minibatch, check_prepared, flat_rows, gathered, in_passes, shuffled_steps
from briskrl.algos.settings import PQNSettings, builtin_value, scheduled
from briskrl.collect.rollout import Rollout
from briskrl.compiler import Quiet
from briskrl.nn import EpsilonGreedy, Randomness, choose_device, has_mask, masked
from briskrl.nn.layers import EvalMode
from briskrl.nn.q_network import QActor, QLayers
from briskrl.nn.trunk import Network
from briskrl.returns import td_lambda
from briskrl.tree import Tree


class PQN(Algorithm):
    """The parallelised Q-network (Gallici et al. 2024): Q-learning without a replay buffer or a target network.

    Many environments act epsilon-greedily, and one network with layer normalisation fits their Q(lambda) returns.

    `model.scores(obs, None)` gives each action's Q-value. `optimizer` is Adam unless the settings name another, and
    clips the gradient's norm to `max_grad_norm`. By default its learning rate falls linearly to 0.
    """

    Settings = PQNSettings

    def __init__(
        self,
        obs_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        settings: PQNSettings,
        network: Network | None = None,
    ) -> None:
        super().__init__(settings)
        if settings.recurrent:
            raise ValueError(
                "This algorithm does not support recurrent networks. Leave recurrent out, or use dqn, rainbow, ppo, "
                "a2c or reinforce."
            )
        self._action_index = ActionIndex(check_actions(self, action_space, DISCRETE))
        self.random = Randomness(settings.seed)
        with self.random.as_global():
            head = EpsilonGreedy(action_space, settings.epsilon_start)
            trunk = make_trunk(obs_space, action_space, settings, network)
            options: Any = {"dueling": settings.dueling, "layer_norm": settings.layer_norm}
            body = QLayers(trunk, head.size, settings.hidden, settings.activation, **options)
        self.model = QActor(trunk, body, head, has_mask(obs_space, action_space))
        self._set_up(self.model, choose_device(settings.device, self.model))
        self.optimizer = self._optimizer_with_added(self.model.parameters)  # and any that a subclass adds
        self._optimizer_names = ("optimizer",)
        self._best_values = Quiet(self._best_value, builtin_value(settings, "jit"), name="The Q-network")

    def update(self, rollout: Rollout) -> Metrics:
        """Learns from one rollout. The metrics of `loss` are the last minibatch's."""
        settings = self.settings
        # The probability of a random action falls during the first `epsilon_share` of the run, and then stays.
        elapsed = self.exploration_progress() / settings.epsilon_share if settings.epsilon_share else 1.0
        epsilon = scheduled(settings.epsilon_schedule, elapsed, settings.epsilon_start, settings.epsilon_end)
        self.model.head.epsilon.fill_(epsilon)
        if not rollout.valid.any():  # A step is not valid if it only reset after an episode's end.
            return {}
        rollout = rollout.to(self.device)
        self.model.trunk.normalizer.update(rollout.obs, rollout.valid)  # if `normalize_obs` is on
        columns = {"obs": rollout.obs, "action": rollout.action} | self.prepare(rollout)
        check_prepared(columns, rollout)
        for _ in range(settings.epochs):
            # Each valid step once, in a new random order.
            for rows in shuffled_steps(columns, rollout.valid, settings.minibatch_size, self.random):
                metrics = self._run_gradient_step(rows)  # `_gradient_step`, compiled
        return metrics | {"epsilon": epsilon}

    @torch.no_grad()
    def prepare(self, rollout: Rollout) -> dict[str, Tensor]:
        """The Q(lambda) returns, `[steps, num_envs]`, from the network as it is before the epochs."""
        rows = in_passes(self._best_values, flat_rows(rollout.obs_rows), self.device).view(
            -1, rollout.num_envs
        )
        # At the end of an episode, `next_value` is that of its final observation.
        next_value = rollout.successors(rows, in_passes(self._best_value, rollout.final_obs, self.device))
        steps = rollout.reward.float(), next_value, rollout.terminated, rollout.truncated
        return {"target": td_lambda(*steps, gamma=self.settings.gamma, lam=self.settings.lam)}

    def loss(self, batch: Minibatch) -> tuple[Tensor, Metrics]:
        """Half the squared error of the action taken."""
        # 1, unless the batch is padded to a fixed size. The weights then make each mean one over the real rows.
        weight, action = batch["weight"], self._action_index(batch["action"])
        q = self.model.scores(batch["obs"], None).gather(1, action[:, None]).squeeze(1)
        loss = (weight * losses.squared_error(q, batch["target"])).mean() / 2
        return loss, {"critic_loss": loss, "q": (weight * q).mean()}

    def _best_value(self, obs: Tree) -> Tensor:
        """The highest Q-value among the actions that the observation's mask allows."""
        with EvalMode(self.model):
            q = self.model.scores(obs, None)
        best = masked(q, obs["action_mask"] if self.model.has_mask else None).argmax(1, keepdim=True)
        return q.gather(1, best).squeeze(1)

    def _gradient_step(self, rows: Minibatch) -> Metrics:
        loss, metrics = self._evaluate(self.loss, gathered(rows))  # It calls `loss`, and checks the result.
        self.optimizer.minimize(loss)
        return metrics
