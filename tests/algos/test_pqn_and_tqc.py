"""PQN and TQC against their papers, written as plain loops."""

import copy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from toys import Counter, Match, StayOrCashIn, Strict

import briskrl
from briskrl import algos, losses

QUICK = {"workers": 0, "progress": False, "device": "cpu", "eval_every_steps": 0, "hidden": (16,)}
PLAIN_SGD = {"optimizer": "sgd", "lr": 0.05, "lr_schedule": "constant", "max_grad_norm": 0, "jit": False}


@pytest.mark.parametrize("lam", [0, 0.6, 1])
@pytest.mark.parametrize("with_fillers", [False, True])
def test_pqn_takes_the_gradient_steps_of_a_plain_loop(lam, with_fillers):
    make = partial(gym.make, "CartPole-v1", max_episode_steps=13)
    # In a wrapper, Gymnasium's own vector environment spends a step on each reset.
    env = gym.vector.VectorWrapper(gym.vector.SyncVectorEnv([make] * 3)) if with_fillers else make
    options = {"gamma": 0.9, "lam": lam, "epochs": 2, "minibatch_size": 999, "normalize_obs": False}
    with briskrl.Collector(env, steps=40, num_envs=3, workers=0, seed=0) as collector:
        settings = algos.PQNSettings(hidden=(8,), device="cpu", **options, **PLAIN_SGD)
        pqn = algos.PQN(collector.observation_space, collector.action_space, settings)
        data = (rollout := next(collector)).to("cpu")
    assert data.terminated.any() and (data.truncated & ~data.terminated).any()
    assert data.valid.all() != with_fillers
    network, targets = copy.deepcopy(pqn.model.body.streams[0]), {}
    for i in range(3):
        for t in reversed(range(40)):
            best = network(data.next_obs[t, i]).max().item()
            if data.terminated[t, i]:
                ahead = 0
            elif data.truncated[t, i] or t == 39:
                ahead = best
            else:
                ahead = (1 - lam) * best + lam * targets[t + 1, i]
            targets[t, i] = data.reward[t, i].item() + 0.9 * ahead
    optimizer = torch.optim.SGD(network.parameters(), 0.05)
    for _ in range(2):
        errors = [network(data.obs[at])[data.action[at]] - y for at, y in targets.items() if data.valid[at]]
        optimizer.zero_grad()
        (loss := torch.stack(errors).square().mean() / 2).backward()
        optimizer.step()
    assert pqn.update(rollout)["critic_loss"].item() == pytest.approx(loss.item(), rel=1e-4)
    torch.testing.assert_close(pqn.model.body.streams[0].state_dict(), network.state_dict())


@pytest.mark.parametrize(("mask", "best"), [([0, 1, 1], 2), ([1, 1, 0], 3), ([0, 0, 0], 3)])
def test_pqn_bootstraps_from_the_best_allowed_action(mask, best):
    class Fixed(nn.Module):
        def __init__(self, *_):
            super().__init__()
            self.q = nn.Parameter(torch.tensor([3.0, 1, 2]))

        def forward(self, obs):
            return {"q": self.q.expand(len(obs["action_mask"]), -1)}

    space, yes = gym.spaces.Dict(action_mask=gym.spaces.MultiBinary(3)), np.ones((1, 1), bool)
    settings = algos.PQNSettings(gamma=0.5, layer_norm=False, device="cpu", jit=False)
    obs, next_obs = ({"action_mask": np.int8([[x]])} for x in ([1, 1, 1], mask))
    rollout = briskrl.Rollout.from_arrays(
        obs=obs, action=[[0]], reward=[[1]], next_obs=next_obs, terminated=~yes, truncated=yes
    )
    pqn = algos.PQN(space, gym.spaces.Discrete(3), settings, Fixed)
    assert pqn.prepare(rollout.to("cpu"))["target"].item() == 1 + 0.5 * best


def test_pqn_learns_and_only_bootstraps_time_outs():
    def as_termination(env):
        env.step = lambda action, step=env.step: (*step(action)[:2], True, False, {})
        return env

    settings = QUICK | {"steps": 1024, "num_envs": 4, "rollout_steps": 4, "lr": 0.02, "gamma": 0.9, "lam": 0}
    train = partial(briskrl.train, "pqn", epochs=2, jit=False, **settings)
    assert briskrl.evaluate(train(Match, steps=256), Match, 30, workers=0).mean == 1
    assert train(StayOrCashIn).act(0) == 0
    assert train(StayOrCashIn, wrappers=[as_termination]).act(0) == 1


def test_pqn_obeys_a_mask_and_lowers_epsilon_on_schedule():
    seen = []
    settings = QUICK | {
        "num_envs": 2,
        "rollout_steps": 8,
        "epsilon_share": 0.5,
        "epsilon_end": 0.2,
        "jit": False,
    }

    def watch(run):
        seen.append(run.algo.model.head.epsilon.item())

    briskrl.train("pqn", "Taxi-v4", steps=64, wrappers=[Strict], callback=watch, **settings)
    assert seen == pytest.approx([1, 0.6, 0.2, 0.2])


def quantile_loss(quantiles, atoms):
    """Of one critic and one transition."""
    total = 0
    for m, quantile in enumerate(quantiles):
        level = (2 * m + 1) / (2 * len(quantiles))
        for atom in atoms:
            error = atom - quantile
            huber = error**2 / 2 if abs(error) < 1 else abs(error) - 0.5
            total = total + abs(level - float(error < 0)) * huber
    return total / (len(quantiles) * len(atoms))


@given(st.integers(1, 4), st.integers(1, 4), st.integers(0, 99))
def test_the_quantile_loss_is_the_mean_over_all_pairs(count, atoms, seed):
    rng = np.random.default_rng(seed)
    quantiles, atoms = rng.normal(size=(2, 3, count)), rng.normal(size=(3, atoms))
    expected = [list(map(quantile_loss, critic, atoms)) for critic in quantiles]
    found = losses.quantile_huber_error(torch.tensor(quantiles), torch.tensor(atoms))
    np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_the_quantile_loss_refuses_to_broadcast_over_the_batch():
    with pytest.raises(ValueError, match=r"not \[2, 3, 4\] and \[1, 5\]"):
        losses.quantile_huber_error(torch.zeros(2, 3, 4), torch.zeros(1, 5))


@pytest.mark.parametrize("dropped", [0, 2])
def test_the_losses_of_tqc_and_their_gradients_are_those_of_a_plain_loop(dropped):
    space, x = gym.spaces.Box(-1, 1, (2,)), np.random.default_rng(0).uniform(-1, 1, (4, 6, 1, 2)).astype("f")
    ends = np.arange(6)[:, None] % 3 == 0
    buffer = briskrl.ReplayBuffer(6, gamma=0.9, seed=0)
    columns = {"obs": x[0], "action": x[1], "next_obs": x[2], "reward": 2 * x[3, ..., 0]}
    buffer.add(briskrl.Rollout.from_arrays(**columns, terminated=ends, truncated=~ends))
    batch = next(buffer.epoch(6, "cpu"))
    batch.weight = torch.linspace(0.5, 1, 6)
    options = {"critics": 3, "quantiles": 4, "dropped_quantiles": dropped, "alpha": 0.3, "prioritized": True}
    tqc = algos.TQC(space, space, algos.TQCSettings(hidden=(8,), device="cpu", **options))
    learner, noise = tqc.learner, torch.linspace(-1, 1, 12).view(6, 2)
    learner.noise = lambda *_: noise
    for weight in learner.target.parameters():
        weight.mul_(2)

    def act(obs, i):
        mean, log_std = learner.actor.body(obs).split(2)
        drawn = mean + log_std.exp() * noise[i]
        log_density = torch.distributions.Normal(mean, log_std.exp()).log_prob(drawn)
        return drawn.tanh(), (log_density - (1 - drawn.tanh() ** 2).log()).sum()

    critic_loss, actor_loss, priorities = 0, 0, []
    for i in range(6):
        with torch.no_grad():
            action, log_prob = act(batch.next_obs[i], i)
            pooled = learner.target.module.critics(batch.next_obs[i, None], action[None]).flatten().tolist()
        lowest = sorted(pooled)[: 3 * (4 - dropped)]
        atoms = [batch.reward[i] + batch.discount[i] * (z - 0.3 * log_prob) for z in lowest]
        critics = learner.critics(batch.obs[i, None], batch.action[i, None])[:, 0]
        critic_loss += batch.weight[i] * sum(quantile_loss(each, atoms) for each in critics) / (3 * 6)
        priorities.append((critics.mean(1) - sum(atoms) / len(atoms)).square().mean().sqrt().item())
        action, log_prob = act(batch.obs[i], i)
        actor_loss += (0.3 * log_prob - learner.critics(batch.obs[i, None], action[None]).mean()) / 6
    for method, expected, weights in [
        (tqc.critic_loss, critic_loss, learner.critic_parameters()),
        (tqc.actor_loss, actor_loss, learner.actor_parameters()),
    ]:
        found, _ = method(batch)
        torch.testing.assert_close(
            *[(loss, torch.autograd.grad(loss, weights)) for loss in (found, expected)]
        )
    assert tqc.critic_loss(batch)[1]["priority"].tolist() == pytest.approx(priorities, rel=1e-4)


@pytest.mark.parametrize(
    ("algo", "settings", "message"),
    [
        ("pqn", {"recurrent": "gru"}, "does not support recurrent"),
        ("pqn", {"buffer_size": 9}, "buffer_size"),
        ("tqc", {"quantiles": 2}, "must be below quantiles"),
        ("tqc", {"target_critics": 1}, "target_critics"),
        ("tqc", {}, "TQC needs .* use dqn, rainbow, pqn"),
    ],
)
def test_what_cannot_apply_is_refused(algo, settings, message):
    with pytest.raises(ValueError, match=message):
        briskrl.train(algo, Counter, steps=8, **QUICK | settings)


class Whole(nn.Linear):
    def forward(self, obs):
        return {"q": super().forward(obs)}


@pytest.mark.parametrize("settings", [{"hidden": ()}, {"network": lambda *_: Whole(4, 2)}])
def test_pqn_with_no_layer_to_normalise_is_refused_with_a_remedy_that_works(settings):
    train = partial(briskrl.train, "pqn", "CartPole-v1", steps=1, num_envs=1, jit=False, **QUICK | settings)
    with pytest.raises(ValueError, match="pass layer_norm=False"):
        train()
    assert train(layer_norm=False).updates == 1


def test_init_takes_the_number_of_dropped_quantiles_with_the_critics():
    train = partial(briskrl.train, "tqc", "Pendulum-v1", steps=4, warmup_steps=2, jit=False, **QUICK)
    settings = train(init=train(quantiles=2, dropped_quantiles=0))._algo.settings
    assert (settings.quantiles, settings.dropped_quantiles) == (2, 0)
