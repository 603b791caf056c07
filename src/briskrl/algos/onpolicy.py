"""What PPO, A2C and REINFORCE share: everything but the policy's loss and how often it is stepped."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, TypeAlias

import torch
from gymnasium import spaces
from torch import Tensor, nn

from briskrl import losses, tree
from briskrl.algos.parts import Algorithm, make_trunk
from briskrl.algos.settings import OnPolicySettings, scheduled
from briskrl.collect.rollout import Rollout
from briskrl.compiler import Quiet
from briskrl.nn import ActionHead, ActorCritic, Adam, Randomness, ReturnNormalizer, choose_device
from briskrl.nn.heads import has_mask
from briskrl.nn.modes import EvalMode
from briskrl.nn.trunk import Network
from briskrl.returns import gae, vtrace
from briskrl.tree import Tree

Batch: TypeAlias = dict[str, Tree]

# The most in one pass without a gradient. Larger batches of images, as floats, would need fresh pages each time.
_PASS_ROWS, _PASS_NUMBERS = 4096, 2**22


class OnPolicy(Algorithm):
    """Steps an actor-critic down `loss`. A subclass has `policy_loss(log_prob, batch)`, which is per sample."""

    def __init__(
        self,
        obs_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        settings: OnPolicySettings,
        network: Network | None = None,
    ) -> None:
        super().__init__(settings)
        self._gradient_step = self.step  # A subclass may use that name for something else.
        self.learner = Learner(obs_space, action_space, settings, network)
        self.act_with(self.learner.model.actor, self.learner.device)

    def policy_loss(self, log_prob: Tensor, batch: Batch) -> Tensor:
        raise NotImplementedError

    def learn(self, rollout: Rollout, epochs: int, minibatch_size: float) -> dict[str, Tensor]:
        """Steps down the loss of each minibatch. The metrics are the last one's."""
        if not rollout.valid.any():
            return {}
        self.follow()
        learner, rollout = self.learner, rollout.to(self.device)
        data = learner.prepare(rollout)
        for batch in learner.minibatches(data, rollout.valid, epochs, minibatch_size):
            metrics = self._gradient_step(batch)
        # Only now, since the stored memory came from observations under the old statistics.
        if self.settings.recurrent:
            learner.model.actor.trunk.normalizer.update(rollout.obs, rollout.valid)
        return metrics

    def _step(self, batch: Batch) -> dict[str, Tensor]:
        batch = _picked(batch)
        loss, log_prob, policy_loss, value_loss = self.compiled(self._loss)(batch)
        self.learner.optimizer.minimize(loss)
        return {
            "policy_loss": policy_loss.detach(),
            "value_loss": value_loss.detach(),
            "entropy": -_mean(batch["log_prob"], batch),
            "kl": _mean(losses.approximate_kl(log_prob.detach() - batch["log_prob"]), batch),
        }

    def _loss(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        settings, model = self.settings, self.learner.model
        outputs, value = model(*batch["inputs"])
        if "real" in batch:
            outputs, value = outputs[batch["real"]], value[batch["real"]]
        log_prob = model.actor.head.log_prob(outputs, batch["sample"])
        policy_loss = _mean(self.policy_loss(log_prob, batch), batch)
        value_loss = _mean(losses.squared_error(value, batch["target"]), batch)
        loss = policy_loss + settings.value_weight * value_loss
        if settings.entropy_weight:
            loss = loss - settings.entropy_weight * _mean(model.actor.head.entropy(outputs), batch)
        return loss, log_prob, policy_loss, value_loss

    def _take_settings(self) -> None:
        learner = self.learner
        learner.settings, learner.optimizer.max_grad_norm = self.settings, self.settings.max_grad_norm
        if learner.returns is not None:
            learner.returns.gamma = self.settings.gamma

    def _follow_schedules(self) -> None:
        self.learner.optimizer.lr.fill_(scheduled(self.settings.lr_schedule, self.progress, self.settings.lr))


def _picked(batch: Batch) -> Batch:
    """A minibatch may only name its "rows" of "all" data, since a compiled step picks them at next to no cost."""
    if "all" not in batch:
        return batch
    return _take(batch["all"], batch["rows"]) | ({"weight": batch["weight"]} if "weight" in batch else {})


def _mean(x: Tensor, batch: Batch) -> Tensor:
    """Over the rows of a batch that are not padding."""
    return (x * batch["weight"] if "weight" in batch else x).mean()


class Learner(nn.Module):
    """An actor-critic, its optimiser and its statistics, and the way from a rollout to minibatches."""

    def __init__(
        self,
        obs_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        settings: OnPolicySettings,
        network: Network | None,
    ) -> None:
        super().__init__()
        self.settings, self.random = settings, Randomness(settings.seed)
        with self.random.as_global():
            head = ActionHead(action_space, settings.log_std)
            trunk = make_trunk(obs_space, action_space, settings, network)
            masks = has_mask(obs_space, action_space)
            self.model = ActorCritic(trunk, head, settings.hidden, settings.activation, masks)
        self.returns = ReturnNormalizer(settings.gamma) if settings.normalize_returns else None
        self.device = choose_device(settings.device, self.model)
        self.to(self.device)
        self.optimizer = Adam(
            self.model.parameters, settings.lr, eps=1e-5, max_grad_norm=settings.max_grad_norm
        )
        self._rollout_value = Quiet(self._value, settings.jit, name="The critic")
        self._standardized = Quiet(_standardized, settings.jit)

    @torch.no_grad()
    def prepare(self, rollout: Rollout) -> Batch:
        """Updates the statistics from a rollout of tensors, and gives it as `steps * num_envs` rows."""
        if "sample" not in rollout.extras:
            raise ValueError(
                "An on-policy algorithm learns only from rollouts collected with its own `.policy`."
            )
        settings, actor = self.settings, self.model.actor
        if not settings.recurrent:
            actor.trunk.normalizer.update(rollout.obs, rollout.valid)
        reward = rollout.reward.float() if self.returns is None else self.returns(rollout)
        data = _rows({"obs": rollout.obs, "first": rollout.first}) | _rows(rollout.extras)
        data["log_prob"] = actor.head.log_prob(data.pop("outputs"), data["sample"])
        estimate: Any = gae
        with EvalMode(self.model):
            value, next_value = self._values(rollout)
            if not settings.sync:
                # V-trace weighs for the actors' older policy, so the loss measures its ratio from the present one.
                behaviour, data["log_prob"] = data["log_prob"], self._log_prob(data)
                estimate = partial(vtrace, log_ratio=(data["log_prob"] - behaviour).view_as(value))
        advantage, target = estimate(
            reward,
            value,
            next_value,
            rollout.terminated,
            rollout.truncated,
            gamma=settings.gamma,
            lam=settings.lam,
        )
        if settings.normalize_advantages:
            advantage = self._standardized(advantage, rollout.valid)
        return data | _rows({"advantage": advantage, "target": target})

    def _log_prob(self, data: Batch) -> Tensor:
        inputs = (data["obs"], data["state"], data["first"]) if self.settings.recurrent else (data["obs"],)
        outputs = torch.cat([self.model(*_take(inputs, span))[0] for span in _passes(data["obs"])])
        return self.model.actor.head.log_prob(outputs, data["sample"])

    def _values(self, rollout: Rollout) -> tuple[Tensor, Tensor]:
        """The values of `obs` and of `next_obs`, each `[steps, num_envs]`."""
        if self.settings.recurrent:
            # A successor is seen with the memory that its own step left, even if another episode follows.
            value, state = self.model.value(*_rows((rollout.obs, rollout.extras["state"], rollout.first)))
            last, _ = self.model.value(
                tree.map(lambda rows: rows[-1], rollout.obs_rows), state[-rollout.num_envs :]
            )
            rows, final_state = torch.cat([value, last]), state[rollout.done.flatten()]
        elif self._features_hold(rollout):
            value = self.model.critic(rollout.extras["features"].flatten(0, 1)).squeeze(1)
            last = self._value(tree.map(lambda rows: rows[-1], rollout.obs_rows), None)
            rows, final_state = torch.cat([value, last]), None
        else:
            rows, final_state = self._rollout_value(_rows(rollout.obs_rows), None), None
        rows = rows.view(-1, rollout.num_envs)
        return rows[:-1], rollout.successors(rows, self._value(rollout.final_obs, final_state))

    def _features_hold(self, rollout: Rollout) -> bool:
        """Whether the rollout has the trunk's features, and the trunk has not changed since it began."""
        if "features" not in rollout.extras:
            return False
        features, _ = self.model.actor.trunk(tree.map(lambda rows: rows[0], rollout.obs_rows))
        return torch.allclose(features, rollout.extras["features"][0], rtol=1e-5, atol=1e-6)

    def _value(self, obs: Tree, state: Tensor | None) -> Tensor:
        values = torch.empty(len(tree.leaves(obs)[0]), device=self.device)
        for span in _passes(obs):
            values[span], _ = self.model.value(_take(obs, span), None if state is None else state[span])
        return values

    def minibatches(self, data: Batch, valid: Tensor, epochs: int, size: float) -> Iterator[Batch]:
        """Each valid row once an epoch, in shuffled and even batches of at most `size`.

        Filler steps would give the batches ever new shapes, each of which must be compiled. So those of a rollout
        that has any are padded with repeated rows, whose "weight" is 0.
        """
        targets = {name: data[name] for name in ("sample", "log_prob", "advantage", "target")}
        padded = not valid.all()
        if not self.settings.recurrent:
            leaves = {"inputs": (data["obs"],), **targets}
            for order, count in self._shuffled(valid.flatten().nonzero()[:, 0], epochs, size):
                for part in order.tensor_split(count):
                    rows, weight = _pad(part, int(min(size, valid.numel()))) if padded else (part, {})
                    yield {"all": leaves, "rows": rows, **weight}
            return
        sequences = _sequences(valid, self.settings.sequence_length)
        orders = self._shuffled(sequences, epochs, max(size / sequences.shape[1], 1))
        for chosen in (part for order, count in orders for part in order.tensor_split(count)):
            # Padding and filler steps go through the network, to keep sequences in step, but not the loss.
            rows = chosen.T.flatten()
            real = ((rows >= 0) & valid.flatten()[rows]).nonzero()[:, 0]
            real, weight = _pad(real, len(rows)) if padded or len(valid) % chosen.shape[1] else (real, {})
            inputs = (
                _take(data["obs"], rows.clamp(min=0)),
                data["state"][chosen[:, 0]],
                data["first"][chosen.T],
            )
            yield {"inputs": inputs, "real": real, **_take(targets, rows[real]), **weight}

    def _shuffled(self, items: Tensor, epochs: int, size: float) -> Iterator[tuple[Tensor, int]]:
        """For each epoch, the items in a new order, and the number of batches to make of them."""
        for _ in range(epochs):
            order = torch.randperm(len(items), generator=self.random.generator).to(self.device)
            yield items.index_select(0, order), max(math.ceil(len(items) / size), 1)


def _standardized(x: Tensor, valid: Tensor) -> Tensor:
    """`x`, by the mean and deviation of its valid elements, if there are two or more."""
    count = valid.sum()
    centred = x - torch.where(valid, x, 0).sum() / count
    deviation = (torch.where(valid, centred, 0).square().sum() / (count - 1)).sqrt()
    return torch.where(count > 1, centred / (deviation + 1e-8), x)


def _pad(rows: Tensor, size: int) -> tuple[Tensor, Batch]:
    """`rows`, repeated up to `size`, and the weights with which their mean counts each once."""
    places = torch.arange(size, device=rows.device)
    return rows[places % len(rows)], {"weight": (places < len(rows)) * (size / len(rows))}


def _passes(obs: Tree) -> list[slice]:
    leaves = tree.leaves(obs)
    numbers = sum(math.prod(leaf.shape[1:]) for leaf in leaves)
    rows = min(_PASS_ROWS, math.ceil(_PASS_NUMBERS / max(numbers, 1)))
    return [slice(start, start + rows) for start in range(0, len(leaves[0]), rows)]


def _sequences(valid: Tensor, length: int) -> Tensor:
    """Row numbers, `[sequences, length]`, of each environment's consecutive steps, padded with -1."""
    length = min(length, len(valid))
    rows = torch.arange(valid.numel(), device=valid.device).view_as(valid).T
    rows = nn.functional.pad(rows, (0, -len(valid) % length), value=-1).reshape(-1, length)
    return rows[((rows >= 0) & valid.flatten()[rows]).any(1)]


def _rows(data: Tree) -> Tree:
    return tree.map(lambda leaf: leaf.reshape(leaf.shape[0] * leaf.shape[1], *leaf.shape[2:]), data)


def _take(data: Tree, rows: Tensor | slice) -> Tree:
    def take(leaf: Any) -> Any:
        if isinstance(rows, slice):
            return leaf[rows]
        if isinstance(leaf, Tensor):
            return leaf.index_select(0, rows)
        return leaf[rows.cpu().numpy()]

    return tree.map(take, data)
