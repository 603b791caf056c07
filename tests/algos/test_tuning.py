"""Settings that change the networks and their updates, and the metrics by which people tune them."""

import copy
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import briskrl
from briskrl import algos
from briskrl.algos import onpolicy
from briskrl.nn import Adam, Ensemble, seeded

BOX, CHOICE = spaces.Box(-1, 1, (3,)), spaces.Discrete(2)
SMALL = {"device": "cpu", "jit": False, "hidden": (8,)}


def make(algo, network=None, **settings):
    cls = algos.algorithm_class(algo)
    actions = CHOICE if algo in ("pqn", "dqn", "rainbow", "discrete_sac") else BOX
    return cls(BOX, actions, cls.Settings.of(**SMALL | settings), network)


def with_rollout(algo="ppo", **settings):
    """The algorithm, and 32 steps of its policy."""
    cls = algos.algorithm_class(algo)
    with briskrl.Collector("Pendulum-v1", steps=16, num_envs=2, workers=0, seed=0) as collector:
        settings = cls.Settings.of(**SMALL | {"normalize_obs": False} | settings)
        made = cls(collector.observation_space, collector.action_space, settings)
        collector.policy = made.policy
        return made, next(collector)


def replay_batch():
    x = np.random.default_rng(0).uniform(-1, 1, (4, 8, 1, 3)).astype(np.float32)
    buffer, never = briskrl.ReplayBuffer(8, seed=0), np.zeros((8, 1), bool)
    columns = {"obs": x[0], "action": x[1], "next_obs": x[2], "reward": x[3, ..., 0]}
    buffer.add(briskrl.Rollout.from_arrays(**columns, terminated=~never, truncated=never))
    return buffer.sample(8, "cpu")


def longest_moves(update, *modules):
    before = [nn.utils.parameters_to_vector(module.parameters()) for module in modules]
    update()
    after = [nn.utils.parameters_to_vector(module.parameters()) for module in modules]
    return [(new - old).abs().max().item() for old, new in zip(before, after, strict=True)]


class Logged(algos.PPO):
    def loss(self, batch):
        loss, metrics = super().loss(batch)
        vars(self).setdefault("kls", []).append(metrics["kl"].item())
        return loss, metrics


def test_target_kl_ends_an_update_at_the_first_minibatch_that_is_half_over_it():
    def kls(**settings):
        ppo, rollout = with_rollout(Logged, epochs=6, minibatch_size=8, lr=0.01, **settings)
        assert "explained_variance" in ppo.update(rollout)
        return ppo.kls

    whole = kls()
    # One that is higher than all before it, in the middle of an epoch.
    last = next(i for i in range(4, 20) if i % 4 < 3 and whole[i] > 1.1 * max(whole[:i]))
    assert kls(target_kl=whole[last] / 1.55) == whole[: last + 1]
    assert len(kls(target_kl=whole[last] / 1.45)) > last + 1
    assert kls(target_kl=100) == whole and len(whole) == 24


def test_target_kl_names_the_metric_that_a_subclass_drops():
    class Silent(algos.PPO):
        def loss(self, batch):
            return super().loss(batch)[0], {}

    ppo, rollout = with_rollout(Silent, target_kl=0.1)
    with pytest.raises(ValueError, match='needs the metric "kl"'):
        ppo.update(rollout)


def test_clip_fraction_counts_the_real_rows_whose_ratio_is_outside_the_range():
    ppo, rollout = with_rollout(clip=0.2)
    rollout = rollout.to("cpu")
    columns = ppo.prepare(rollout) | {"obs": rollout.obs, "sample": rollout.extras["sample"]}
    # Five rows, and padding that repeats the first.
    weight = torch.tensor([1.2] * 5 + [0])
    batch = onpolicy.gathered({"columns": columns, "rows": torch.arange(6) % 5, "weight": weight})
    batch["log_prob"] -= torch.tensor([1.21, 1.19, 1, 0.81, 0.79, 1.21]).log()
    assert ppo.loss(batch)[1]["clip_fraction"].item() == pytest.approx(2 / 5)


@pytest.mark.parametrize("algo", ["ppo", "a2c"])
def test_explained_variance_is_that_of_the_whole_rollout_before_the_update(algo):
    made, rollout = with_rollout(algo, normalize_returns=False, gamma=0.5, lr=0.1)
    data = made.prepare(rollout.to("cpu"))
    value, target = data["value"].numpy(), data["target"].numpy()
    expected = 1 - np.var(target - value) / np.var(target)
    assert float(made.update(rollout)["explained_variance"]) == pytest.approx(expected, abs=1e-5)


@given(st.lists(st.tuples(st.integers(-9, 9), st.integers(-9, 9), st.booleans()), min_size=1, max_size=9))
def test_explained_variance_leaves_out_steps_that_are_not_valid(steps):
    value, target, valid = np.array([*steps, (0, 3, True)]).T[..., None]
    valid = valid.astype(bool)
    whole = np.var(target[valid])
    expected = 1 - np.var((target - value)[valid]) / whole if whole else 0
    inputs = (torch.tensor(np.where(valid, x / 10, np.nan), dtype=torch.float32) for x in (value, target))
    found = onpolicy._explained_variance(*inputs, torch.tensor(valid))
    assert found.item() == pytest.approx(expected, rel=1e-4, abs=1e-4)


def test_weight_decay_is_that_of_adamw_and_spares_frozen_weights():
    with seeded(0):
        ours, x = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 1)), torch.randn(5, 3)
    ours[0].bias.requires_grad_(False)
    theirs = copy.deepcopy(ours)
    optimizer = Adam(ours.parameters(), 1, weight_decay=0.3)
    reference = torch.optim.AdamW(theirs.parameters(), weight_decay=0.3)
    for lr in (0.1, 0.05, 0.2):
        optimizer.set_lr(lr)
        optimizer.minimize(ours(x).square().mean())
        reference.param_groups[0]["lr"] = lr
        reference.zero_grad()
        theirs(x).square().mean().backward()
        reference.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("optimizer", [None, "AdamW", "SGD"])
def test_weight_decay_takes_its_share_of_each_weight_in_one_step(optimizer):
    plain, decayed = (make("sac", lr=0.1, optimizer=optimizer, weight_decay=x) for x in (0, 0.5))
    first = [weight.clone() for weight in plain.learner.critics.parameters()]
    for algo in (plain, decayed):
        algo.update(replay_batch())
    moved = zip(plain.learner.critics.parameters(), first, strict=True)
    torch.testing.assert_close(
        list(decayed.learner.critics.parameters()), [x - 0.05 * old for x, old in moved]
    )


def test_an_optimizer_that_has_no_weight_decay_refuses_it():
    with pytest.raises(ValueError, match="takes no argument weight_decay"):
        make("ppo", optimizer="Rprop", weight_decay=0.1)


def test_layer_norm_in_an_ensemble_is_that_of_each_member_alone():
    with seeded(0):
        ensemble, x = Ensemble(3, 2, (4,), 1, "tanh", layer_norm=True), torch.randn(5, 2)
        for weight in ensemble.parameters():
            nn.init.normal_(weight)
    (first, last), (norm,) = ensemble.layers, ensemble.norms
    for i in range(3):
        hidden = nn.functional.layer_norm(
            x @ first.weight[i] + first.bias[i], (4,), norm.weight[i, 0], norm.bias[i, 0]
        )
        expected = hidden.tanh() @ last.weight[i] + last.bias[i]
        torch.testing.assert_close(ensemble(x)[i], expected)
        torch.testing.assert_close(ensemble(x, members=torch.tensor([i]))[0], expected)


@pytest.mark.parametrize("name", algos.ALGORITHMS)
def test_with_layer_norm_no_network_depends_on_the_scale_of_its_first_layer(name):
    def outputs(algo):
        x, actor = torch.tensor([[0.9, -0.8, 0.7]]), algo.policy.module
        found, learner = [actor.outputs(x, x)], getattr(algo, "learner", None)
        found += [learner.model.value(x)[0]] if hasattr(learner, "model") else []
        found += [learner.q(x, *[x] * bool(learner.action_size))] if hasattr(learner, "critics") else []
        return found + ([algo.value(x)] if name == "iql" else [])

    for layer_norm in (False, True):
        algo = make(name, layer_norm=layer_norm)
        before = outputs(algo)
        for module in algo.modules():
            weight = getattr(module, "weight", torch.zeros(0))
            if weight.shape[-2:] in ((8, 3), (3, 8), (6, 8)) and module.bias.shape[-1] == 8:
                module.weight.data *= 3
                module.bias.data *= 3
        same = map(partial(torch.allclose, rtol=1e-2, atol=1e-5), before, outputs(algo))
        assert set(same) == {layer_norm}


def test_critic_hidden_shapes_the_critics_alone():
    def shapes(module):
        return [tuple(x.shape) for name, x in module.named_parameters() if name.endswith("weight")]

    ppo, iql = make("ppo", critic_hidden="5,4"), make("iql", critic_hidden=())
    assert shapes(ppo.learner.model.critic) == [(5, 3), (4, 5), (1, 4)]
    assert (shapes(iql.learner.critics), shapes(iql.value)) == ([(2, 6, 1)], [(1, 3)])
    assert shapes(ppo.policy.module.body) == shapes(iql.policy.module.body) == [(8, 3), (3, 8)]


def test_critics_too_wide_for_memory_are_refused():
    with pytest.raises(MemoryError, match="critic_hidden"):
        briskrl.train("sac", "Pendulum-v1", steps=1, critic_hidden=[2**16] * 100, workers=0)


# Adam's first step moves each weight by the learning rate, unless its gradient is tiny.
def test_critic_lr_is_the_critics_learning_rate_and_follows_the_schedule():
    settings = {"lr": 0.004, "critic_lr": 0.4, "lr_schedule": "linear"}
    ppo, rollout = with_rollout(epochs=1, **settings)
    iql = make("iql", **settings)
    ppo.progress = iql.progress = 0.75
    model, learner = ppo.learner.model, iql.learner
    moves = longest_moves(lambda: ppo.update(rollout), model.actor, model.critic)
    moves += longest_moves(lambda: iql.update(replay_batch()), learner.actor, learner.critics, iql.value)
    assert moves == pytest.approx([0.001, 0.1, 0.001, 0.1, 0.1], rel=0.01)


def test_a_learning_rate_that_a_subclass_sets_reaches_the_actor_beside_a_critic_lr():
    ppo, rollout = with_rollout(epochs=1, lr=0.004, critic_lr=0.4)
    ppo.learner.optimizer.set_lr(0.002)
    model = ppo.learner.model
    moves = longest_moves(lambda: ppo.update(rollout), model.actor, model.critic)
    assert moves == pytest.approx([0.002, 0.4], rel=0.01)


class WithExtra(algos.PPO):
    def __init__(self, *args):
        super().__init__(*args)
        self.extra = nn.Parameter(torch.ones(1))

    def loss(self, batch):
        loss, metrics = super().loss(batch)
        return loss + self.extra.square().sum(), metrics


@pytest.mark.parametrize("optimizer", [None, "SGD"])
def test_a_critic_lr_equal_to_lr_changes_nothing_in_ppo_whose_gradient_is_clipped_as_a_whole(optimizer):
    def trained(**settings):
        ppo, rollout = with_rollout(WithExtra, lr=0.05, epochs=3, optimizer=optimizer, **settings)
        ppo.update(rollout)
        ppo.settings = replace(ppo.settings, max_grad_norm=2.0)
        ppo.update(rollout)
        return dict(ppo.named_parameters())

    torch.testing.assert_close(weights := trained(critic_lr=0.05), trained())
    assert weights["extra"] < 0.99


class Whole(nn.Linear):
    def __init__(self, *_):
        super().__init__(3, 3)

    def forward(self, obs):
        return {"policy": super().forward(obs), "value": obs[:, 0]}


@pytest.mark.parametrize(("name", "value"), [("layer_norm", True), ("critic_hidden", ()), ("critic_lr", 0)])
def test_a_whole_network_refuses_the_settings_of_layers_that_it_does_not_get(name, value):
    with pytest.raises(ValueError, match=f"{name} needs a network that returns features"):
        make("ppo", Whole, **{name: value})


def test_layer_norm_needs_a_hidden_layer():
    with pytest.raises(ValueError, match="Set hidden too"):
        make("dqn", hidden=(), layer_norm=True)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("base", [algos.PPO, algos.SAC])
def test_fields_of_ones_own_with_these_names_keep_their_own_meaning(base, tmp_path):
    class Mine(base):
        @dataclass(frozen=True, kw_only=True)
        class Settings(base.Settings):
            weight_decay: float = -0.5
            layer_norm: str = "after"
            target_kl: float = 0.0
            keep_checkpoints: bool = False
            critic_keys: int = 3
            critic_hidden: int = 2**40
            critic_lr: float = 0.0

    def change(run):
        run.algo.settings = replace(run.algo.settings, critic_lr=-1.0)

    options = SMALL | {"steps": 32, "workers": 0, "progress": False, "checkpoint_every_steps": 1}
    options |= (
        {"rollout_steps": 2}
        if base is algos.PPO
        else {"warmup_steps": 30, "update_every_steps": 1, "updates_per_round": 1}
    )
    ours = briskrl.train(base, "Pendulum-v1", **options)
    mine = briskrl.train(Mine, "Pendulum-v1", run_dir=tmp_path, callback=change, **options)
    torch.testing.assert_close(
        mine.policy.module.state_dict(), ours.policy.module.state_dict(), rtol=0, atol=0
    )
    assert len(list((tmp_path / "checkpoints").iterdir())) == 2
    with pytest.raises(ValueError, match="keep_checkpoints cannot change"):
        briskrl.resume(tmp_path, algo=Mine, callback=change, keep_checkpoints=True)
