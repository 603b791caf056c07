"""The networks of PPO, A2C and REINFORCE, and the ways from a rollout to values and to minibatches."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch
from gymnasium import spaces
from torch import Tensor, nn

from briskrl import tree
from briskrl.algos.algorithm import Algorithm, Metrics, make_critic_trunk, make_trunk
from briskrl.algos.settings import OnPolicySettings, builtin_value
from briskrl.collect.rollout import Rollout
from briskrl.compiler import Quiet
from briskrl.nn import ActionHead, ActorCritic, Randomness, ReturnNormalizer, choose_device, has_mask
from briskrl.nn.layers import EvalMode
from briskrl.nn.optim import Joint, Optimizer
from briskrl.nn.trunk import Network
from briskrl.tree import Tree

Minibatch: TypeAlias = dict[str, Tree]

# The most in one pass without a gradient. Larger batches of images, as floats, would need fresh pages each time.
_PASS_ROWS, _PASS_NUMBERS = 4096, 2**22
# Torch cannot index these unsigned types, so their bits are taken as signed ones.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


class OnPolicy(Algorithm):
    """Builds the networks and their optimiser."""

    def __init__(
        self,
        obs_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        settings: OnPolicySettings,
        network: Network | None = None,
    ) -> None:
        super().__init__(settings)
        self.learner = learner = OnPolicyLearner(obs_space, action_space, settings, network)
        self._set_up(learner.model.actor, choose_device(settings.device, learner.model))
        if (critic_lr := builtin_value(settings, "critic_lr")) is None:
            learner.optimizer = self._optimizer_with_added(learner.model.parameters, eps=1e-5)
        else:
            learner.optimizer = Joint(
                self._optimizer_with_added(learner.model.actor.parameters, eps=1e-5),
                self.make_optimizer(learner.model.critic_parameters, eps=1e-5, lr=critic_lr),
            )
        self._optimizer_names = ("learner.optimizer",)


class OnPolicyLearner(nn.Module):
    """An actor-critic with its running statistics. A rollout that its methods take holds tensors."""

    optimizer: Optimizer

    def __init__(
        self,
        obs_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        settings: OnPolicySettings,
        network: Network | None,
    ) -> None:
        super().__init__()
        self.random, self.recurrent = Randomness(settings.seed), bool(settings.recurrent)
        with self.random.as_global():
            head = ActionHead(action_space, settings.log_std, builtin_value(settings, "tanh_mean"))
            trunk = make_trunk(obs_space, action_space, settings, network)
            masks = has_mask(obs_space, action_space)
            options = {name: builtin_value(settings, name) for name in ("layer_norm", "critic_hidden")}
            options["critic_trunk"] = make_critic_trunk(trunk, obs_space, action_space, settings)
            self.model = ActorCritic(trunk, head, settings.hidden, settings.activation, masks, **options)
        self.returns = ReturnNormalizer(settings.gamma) if settings.normalize_returns else None
        self._rollout_value = Quiet(self._value, builtin_value(settings, "jit"), name="The critic")
        self._rollout_log_prob = Quiet(self._log_prob, builtin_value(settings, "jit"), name="The policy")
        self.standardized = Quiet(_standardized, builtin_value(settings, "jit"))
        self._explained_variance = Quiet(_explained_variance, builtin_value(settings, "jit"))

    @contextmanager
    def updating_obs_statistics(self, rollout: Rollout) -> Iterator[None]:
        """Adds the rollout to the statistics of `normalize_obs`, before the `with` block.

        With memory it is after the block, since the stored memory came from the old statistics.
        """
        if "sample" not in rollout.extras:
            raise ValueError(
                "An on-policy algorithm learns only from rollouts collected with its own `.policy`."
            )
        if self.recurrent:
            yield
        for trunk in filter(None, (self.model.actor.trunk, self.model.critic_trunk)):
            trunk.normalizer.update(rollout.obs, rollout.valid)
        if not self.recurrent:
            yield

    def features(self, batch: Minibatch) -> Tensor:
        """What the policy and the value function share for each row: the encoder's output, or its memory's."""
        obs, *memory = batch["inputs"]
        features, _ = self.model.actor.trunk(obs, *memory[:2])
        return features[memory[2]] if memory else features

    def scaled_rewards(self, rollout: Rollout, gamma: float) -> Tensor:
        if self.returns is None:
            return rollout.reward.float()
        self.returns.gamma = gamma
        return self.returns(rollout)

    def value_metrics(self, data: dict[str, Tensor], valid: Tensor) -> Metrics:
        """How well the values that `prepare` returned predict their targets, if it returned both."""
        if "value" not in data or "target" not in data:
            return {}
        return {"explained_variance": self._explained_variance(data["value"], data["target"], valid)}

    def acting_log_prob(self, rollout: Rollout) -> Tensor:
        """The log-probability of each action under the policy that took it."""
        return self._rollout_log_prob(rollout.extras["outputs"], rollout.extras["sample"])

    def _log_prob(self, outputs: Tensor, sample: Tree) -> Tensor:
        return self.model.actor.head.log_prob(*flat_rows((outputs, sample))).view(outputs.shape[:2])

    def present_log_prob(self, rollout: Rollout) -> Tensor:
        memory = (rollout.extras["state"], rollout.first) if self.recurrent else ()
        inputs, sample = flat_rows(((rollout.obs, *memory), rollout.extras["sample"]))
        with EvalMode(self.model):
            outputs = torch.cat([self.model(*_take(inputs, span))[0] for span in _passes(inputs[0])])
        return self.model.actor.head.log_prob(outputs, sample).view_as(rollout.valid)

    def values(self, rollout: Rollout) -> tuple[Tensor, Tensor]:
        """The values of `obs` and of `next_obs`, each `[steps, num_envs]`."""
        with EvalMode(self.model):
            return self._values(rollout)

    def _values(self, rollout: Rollout) -> tuple[Tensor, Tensor]:
        if self.recurrent:
            # A successor is seen with the memory that its own step left, even if another episode follows.
            value, state = self.model.value(*flat_rows((rollout.obs, rollout.extras["state"], rollout.first)))
            last, _ = self.model.value(
                tree.map(lambda rows: rows[-1], rollout.obs_rows), state[-rollout.num_envs :]
            )
            rows, final_state = torch.cat([value, last]), state[rollout.done.flatten()]
        elif self._features_hold(rollout):
            value = self.model.value_of(*flat_rows((rollout.extras["features"], rollout.obs)))
            last = self._value(tree.map(lambda rows: rows[-1], rollout.obs_rows), None)
            rows, final_state = torch.cat([value, last]), None
        else:
            rows, final_state = self._rollout_value(flat_rows(rollout.obs_rows), None), None
        rows = rows.view(-1, rollout.num_envs)
        return rows[:-1], rollout.successors(rows, self._value(rollout.final_obs, final_state))

    def _features_hold(self, rollout: Rollout) -> bool:
        """Whether the rollout has the trunk's features, and the trunk has not changed since it began."""
        if "features" not in rollout.extras:
            return False
        features, _ = self.model.actor.trunk(tree.map(lambda rows: rows[0], rollout.obs_rows))
        return torch.allclose(features, rollout.extras["features"][0], rtol=1e-5, atol=1e-6)

    def _value(self, obs: Tree, state: Tensor | None) -> Tensor:
        values = torch.empty(len(tree.leaves(obs)[0]), device=next(self.model.parameters()).device)
        for span in _passes(obs):
            values[span], _ = self.model.value(_take(obs, span), None if state is None else state[span])
        return values

    def minibatches(
        self, rollout: Rollout, data: dict[str, Tree], size: float, sequence_length: int
    ) -> Iterator[Minibatch]:
        """One epoch: each valid step once, in shuffled and even batches of at most `size`, for `gathered`.

        Steps that are not valid would give the batches ever new shapes, each of which must be compiled. So the
        batches of a rollout that has any are padded with repeated rows, whose "weight" is 0.
        """
        recorded = {"obs": rollout.obs, "action": rollout.action, "sample": rollout.extras["sample"]}
        columns = recorded | data
        if not self.recurrent:
            yield from shuffled_steps(columns, rollout.valid, size, self.random)
            return
        valid = rollout.valid.flatten()
        sequences = _sequences(rollout.valid, sequence_length, rollout.padding)
        padded = not valid.all() or rollout.steps % sequences.shape[1] != 0
        obs, state, first = flat_rows((rollout.obs, rollout.extras["state"], rollout.first))
        for places in _shuffled(len(sequences), max(size / sequences.shape[1], 1), self.random, valid.device):
            chosen = sequences[places]
            # Every step goes through the network, to keep the sequences in step, but only real ones reach the loss.
            rows = chosen.T.flatten()
            batch = _padded(((rows >= 0) & valid[rows]).nonzero()[:, 0], len(rows) if padded else None)
            inputs = _take(obs, rows.clamp(min=0)), state[chosen[:, 0]], first[chosen.T], batch["rows"]
            yield batch | {"columns": columns, "rows": rows[batch["rows"]], "inputs": inputs}


def check_prepared(data: dict[str, Tree], rollout: Rollout) -> None:
    """Refuses a result of `prepare` whose rows would go into a minibatch beside those of other steps."""
    steps, num_envs = grid = rollout.valid.shape
    for path, leaf in tree.flatten(data).items():
        rows, columns = (*(shape := getattr(leaf, "shape", ())), 0, 0)[:2]
        is_flat = {rows, columns} == {1, steps * num_envs}
        if not (is_flat or (rows >= steps and columns == num_envs)):  # `obs_rows` has one row more.
            raise ValueError(
                f"{tree.name('prepare(rollout)', path)} has shape {list(shape)}, but it must begin with "
                f"[steps, num_envs], which is {list(grid)} here. Reshape it to have one entry for each step of each "
                "environment, or keep it in an attribute if it is the same for all."
            )


def shuffled_steps(
    columns: dict[str, Tree], valid: Tensor, size: float, random: Randomness
) -> Iterator[Minibatch]:
    """`OnPolicyLearner.minibatches` for a network with no memory, from `[steps, num_envs, ...]` columns."""
    if valid.all():
        batches = [{"rows": rows} for rows in _shuffled(valid.numel(), size, random, valid.device)]
    else:
        real, padded_size = valid.flatten().nonzero()[:, 0], int(min(size, valid.numel()))
        batches = [_padded(real[x], padded_size) for x in _shuffled(len(real), size, random, valid.device)]
    return ({"columns": columns, **batch} for batch in batches)


def _shuffled(count: int, size: float, random: Randomness, device: torch.device) -> tuple[Tensor, ...]:
    """`range(count)` in a random order, and in even parts of at most `size`."""
    order = torch.randperm(count, generator=random.generator).to(device)
    return order.tensor_split(max(math.ceil(count / size), 1))


def gathered(batch: Minibatch) -> Minibatch:
    """The "rows" of the "columns" that `minibatches` names. A compiled step gathers them at next to no cost."""
    rows = batch["rows"]
    taken = _take(flat_rows(batch["columns"]), rows)
    weight = batch["weight"] if "weight" in batch else torch.ones(len(rows), device=rows.device)
    return {"inputs": batch.get("inputs", (taken["obs"],)), "weight": weight} | taken


def _standardized(x: Tensor, valid: Tensor) -> Tensor:
    """`x`, by the mean and deviation of its valid elements, if there are two or more."""
    count = valid.sum()
    centred = x - torch.where(valid, x, 0).sum() / count
    deviation = (torch.where(valid, centred, 0).square().sum() / (count - 1)).sqrt()
    return torch.where(count > 1, centred / (deviation + 1e-8), x)


def _explained_variance(value: Tensor, target: Tensor, valid: Tensor) -> Tensor:
    """1 - Var(target - value) / Var(target) over the valid elements, or 0 if the targets are all the same."""
    x = torch.where(valid, torch.stack([target - value, target]), 0)
    centred = torch.where(valid, x - x.sum((1, 2), keepdim=True) / valid.sum(), 0)
    left, whole = centred.square().sum((1, 2))
    return torch.where(whole > 1e-10 * x[1].square().sum(), 1 - left / whole, 0)  # Less is only rounding.


def _padded(rows: Tensor, size: int | None) -> Minibatch:
    """`rows`, repeated up to `size` if that is given, and the weights with which their mean counts each once."""
    if size is None:
        return {"rows": rows}
    places = torch.arange(size, device=rows.device)
    return {"rows": rows[places % len(rows)], "weight": (places < len(rows)) * (size / len(rows))}


def in_passes(function: Callable[[Tree], Tensor], obs: Tree, device: torch.device) -> Tensor:
    """The number that `function` gives for each row of `obs`, which it gets in parts of a moderate size."""
    return torch.cat([torch.empty(0, device=device), *(function(_take(obs, span)) for span in _passes(obs))])


def _passes(obs: Tree) -> list[slice]:
    leaves = tree.leaves(obs)
    numbers = sum(math.prod(leaf.shape[1:]) for leaf in leaves)
    rows = min(_PASS_ROWS, math.ceil(_PASS_NUMBERS / max(numbers, 1)))
    return [slice(start, start + rows) for start in range(0, len(leaves[0]), rows)]


def _sequences(valid: Tensor, length: int, padding: Any) -> Tensor:
    """Row numbers, `[sequences, length]`, of each environment's consecutive steps, padded with -1."""
    length = min(length, len(valid))
    rows = torch.arange(valid.numel(), device=valid.device).view_as(valid).T
    if padding is not None:  # A sequence starts from the memory of its first row, which must be a real one.
        rows = rows + torch.as_tensor(padding, device=valid.device)[:, None] * valid.shape[1]
        rows = torch.where(rows < valid.numel(), rows, -1)
    rows = nn.functional.pad(rows, (0, -len(valid) % length), value=-1).reshape(-1, length)
    return rows[((rows >= 0) & valid.flatten()[rows]).any(1)]


def flat_rows(data: Tree) -> Tree:
    """`[steps, num_envs, ...]` as `[steps * num_envs, ...]`."""
    return tree.map(lambda leaf: leaf.reshape(leaf.shape[0] * leaf.shape[1], *leaf.shape[2:]), data)


def _take(data: Tree, rows: Tensor | slice) -> Tree:
    def take(leaf: Any) -> Any:
        if isinstance(rows, slice):
            return leaf[rows]
        if not isinstance(leaf, Tensor):
            return leaf[rows.cpu().numpy()]
        if leaf.dtype in _SIGNED:
            return leaf.view(_SIGNED[leaf.dtype]).index_select(0, rows).view(leaf.dtype)
        return leaf.index_select(0, rows)

    return tree.map(take, data)
