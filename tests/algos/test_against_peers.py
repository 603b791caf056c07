"""The same weights and batch give the same losses as the peers', and the same weights after some updates."""

from dataclasses import replace

import gymnasium as gym
import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl import modules, objectives

import briskrl
from briskrl import algos
from briskrl.nn import seeded

N = 32
SHARED = {"hidden": (8, 8), "lr": 0.01, "lr_schedule": "constant", "device": "cpu"}


@pytest.fixture(autouse=True)
def own_generator():
    with seeded(0):
        yield


def batch_of(env):
    buffer = briskrl.ReplayBuffer(N, seed=0)
    with briskrl.Collector(env, steps=N, workers=0, seed=0) as collector:
        buffer.add(next(collector))
    batch, ends = buffer.sample(N, "cpu"), torch.arange(N) % 3 == 0
    return replace(batch, terminated=ends, discount=0.99 * ~ends)


def ours_and_theirs(name, env_id, ours, theirs):
    env, batch = gym.make(env_id), batch_of(env_id)
    algo = algos.algorithm_class(name)(
        env.observation_space, env.action_space, algos.settings_class(name)(**SHARED | ours)
    )
    peer = getattr(sb3, name.upper())(
        "MlpPolicy",
        env,
        learning_rate=0.01,
        buffer_size=1,
        policy_kwargs={"net_arch": [8, 8]},
        device="cpu",
        **theirs,
    )
    peer.set_logger(Logger(None, []))
    action = batch.action[:, None] if name == "dqn" else batch.action / 2
    samples = ReplayBufferSamples(
        batch.obs, action, batch.next_obs, batch.terminated[:, None] * 1.0, batch.reward[:, None]
    )
    peer.replay_buffer.sample = lambda *_, **__: samples
    return algo, peer, batch


def layers(ours, theirs):
    return list(zip(ours.parameters(), theirs.parameters(), strict=True))


def members(ensemble, critic):
    pairs = []
    for i, network in enumerate(critic.q_networks):
        for ours, theirs in zip(ensemble.layers, network[::2], strict=True):
            pairs += [(ours.weight[i].T, theirs.weight), (ours.bias[i, 0], theirs.bias)]
    return pairs


def compare(algo, peer, batch, pairs, key, scale=1):
    for ours, theirs in pairs:
        theirs.data.copy_(ours)
    for _ in range(4):
        loss = algo.update(batch)["critic_loss"]
        with seeded(1):
            peer.train(gradient_steps=1, batch_size=N)
        assert scale * loss.item() == pytest.approx(peer.logger.name_to_value[key], rel=1e-4)
    for ours, theirs in pairs:
        torch.testing.assert_close(ours.data, theirs.data, atol=1e-4, rtol=0)


def test_dqn_follows_stable_baselines3():
    dqn, peer, batch = ours_and_theirs("dqn", "CartPole-v1", {"double": False}, {})
    pairs = layers(dqn.model, peer.q_net) + layers(dqn.target, peer.q_net_target)
    compare(dqn, peer, batch, pairs, "train/loss")


@pytest.mark.parametrize("name", ["td3", "ddpg"])
def test_td3_and_ddpg_follow_stable_baselines3(name):
    algo, peer, batch = ours_and_theirs(name, "Pendulum-v1", {"tau": 0.3}, {"tau": 0.3})
    learner = algo.learner
    learner.noise = lambda n: torch.randn(n, 1, generator=torch.Generator().manual_seed(1))
    pairs = layers(learner.actor.body, peer.actor) + layers(algo.target_body, peer.actor_target)
    pairs += members(learner.critics, peer.critic) + members(
        learner.target.module.critics, peer.critic_target
    )
    compare(algo, peer, batch, pairs, "train/critic_loss", scale=algo.settings.critics)


def test_sac_follows_stable_baselines3(monkeypatch):
    sac, peer, batch = ours_and_theirs("sac", "Pendulum-v1", {"tau": 0.3}, {"tau": 0.3})
    learner, noise = sac.learner, torch.randn(N, 1) / 2
    learner.noise = lambda *_: noise
    monkeypatch.setattr(torch.distributions.normal, "_standard_normal", lambda *_, **__: noise)
    last = learner.actor.body[-1]
    pairs = [
        *layers(learner.actor.body[:-1], peer.actor.latent_pi),
        (sac.temperature.log_alpha[None], peer.log_ent_coef),
    ]
    for row, theirs in enumerate([peer.actor.mu, peer.actor.log_std]):
        pairs += [(last.weight[row, None], theirs.weight), (last.bias[row, None], theirs.bias)]
    pairs += members(learner.critics, peer.critic) + members(
        learner.target.module.critics, peer.critic_target
    )
    compare(sac, peer, batch, pairs, "train/critic_loss")


def tensordict(batch, action):
    ends = batch.terminated[:, None]
    after = {"observation": batch.next_obs, "reward": batch.reward[:, None], "done": ends, "terminated": ends}
    return TensorDict({"observation": batch.obs, "action": action, "next": after}, [N])


class Function(nn.Module):
    """One of our networks as a constant, for TorchRL, which wants parameters of its own."""

    def __init__(self, function):
        super().__init__()
        self.function, self.unused = function, nn.Parameter(torch.zeros(1))

    def forward(self, *inputs):
        return self.function(*inputs)


def module(function, inputs, *outputs):
    return TensorDictModule(Function(function), ["observation", *inputs], list(outputs))


def ours(name, env_id, **settings):
    env = gym.make(env_id)
    settings = algos.settings_class(name)(**SHARED | settings)
    return algos.algorithm_class(name)(env.observation_space, env.action_space, settings), batch_of(env_id)


def test_rainbows_loss_is_torchrls():
    rainbow, batch = ours("rainbow", "CartPole-v1", noisy=False, min_return=-2, max_return=3, atoms=7)
    logits = Function(lambda obs: rainbow.model.scores(obs, None).mT)
    actor = modules.DistributionalQValueActor(logits, rainbow.support(), action_space="categorical")
    peer = objectives.DistributionalDQNLoss(actor, gamma=0.99, delay_value=False)
    expected = peer(tensordict(batch, batch.action))["loss"]
    torch.testing.assert_close(rainbow.update(batch)["critic_loss"], expected.detach())


def test_discrete_sacs_losses_are_torchrls():
    sac, batch = ours("discrete_sac", "CartPole-v1", critics=1, alpha=0.3)
    logits = module(lambda obs: sac.learner.actor.body(obs), [], "logits")
    actor = modules.ProbabilisticActor(logits, ["logits"], distribution_class=modules.OneHotCategorical)
    critic = module(lambda obs: sac.learner.critics(obs)[0], [], "action_value")
    options = {
        "num_actions": 2,
        "num_qvalue_nets": 1,
        "alpha_init": 0.3,
        "loss_function": "l2",
        "delay_qvalue": False,
    }
    peer = objectives.DiscreteSACLoss(actor, critic, action_space="one_hot", **options)
    expected = peer(tensordict(batch, nn.functional.one_hot(batch.action)))
    torch.testing.assert_close(sac.critic_loss(batch)[0], expected["loss_qvalue"])
    torch.testing.assert_close(sac.actor_loss(batch)[0], expected["loss_actor"])


def test_iqls_losses_are_torchrls():
    iql, batch = ours("iql", "Pendulum-v1", critics=1)
    gaussian = module(lambda obs: (iql.learner.actor.body(obs).tanh(), torch.ones(N, 1)), [], "loc", "scale")
    actor = modules.ProbabilisticActor(
        gaussian, ["loc", "scale"], distribution_class=modules.IndependentNormal
    )
    critic = module(lambda obs, action: iql.learner.critics(obs, action)[0], ["action"], "state_action_value")
    value = module(lambda obs: iql.value(obs), [], "state_value")
    peer = objectives.IQLLoss(
        actor, critic, value, num_qvalue_nets=1, loss_function="l2", temperature=3, expectile=0.7
    )
    objectives.SoftUpdate(peer, tau=0.5)
    expected = peer(tensordict(batch, batch.action / 2))
    torch.testing.assert_close(iql.critic_loss(batch)[0], expected["loss_qvalue"])
    torch.testing.assert_close(iql.value_loss(batch)[0], expected["loss_value"])
    torch.testing.assert_close(iql.actor_loss(batch)[0], expected["loss_actor"])
