"""PPO from the simulator to the new weights, beside Stable-Baselines3 with the same seeds and noise."""

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from torch import nn

import briskrl
from briskrl.algos.ppo import PPO
from briskrl.nn import seeded

STEPS, ROUNDS, GAMMA = 16, 3, 0.98


def cheetah():
    return gym.make("HalfCheetah-v5", max_episode_steps=11)


def hopper():
    """Within this limit, some episodes terminate and others are truncated."""
    return gym.make("Hopper-v5", max_episode_steps=14)


def ours(make_env, num_envs, **settings):
    env = make_env()
    common = {"lr": 1e-3, "lr_schedule": "constant", "gamma": GAMMA, "activation": "relu", "jit": False}
    algo = PPO(env.observation_space, env.action_space, PPO.Settings(**common | settings, device="cpu"))
    return algo, briskrl.Collector(make_env, algo.policy, steps=STEPS, num_envs=num_envs, workers=0, seed=5)


def their_envs(make_env, num_envs):
    envs = DummyVecEnv([make_env] * num_envs)
    envs.seed(5)
    return envs


def paired_weights(algo, peer):
    model, policy = algo.learner.model, peer.policy
    own = nn.ModuleList([model.actor.head, model.actor.body, model.critic]).parameters()
    nets = policy.mlp_extractor
    theirs = nn.ModuleList([nets.policy_net, policy.action_net, nets.value_net, policy.value_net])
    return list(zip(own, [policy.log_std, *theirs.parameters()], strict=True))


def assert_close(own, theirs, tolerance=2e-4):
    np.testing.assert_allclose(np.asarray(own), np.asarray(theirs), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("make_env", "num_envs"), [(cheetah, 1), (cheetah, 8), (hopper, 8)])
def test_the_same_noise_gives_the_same_steps_advantages_and_weights(make_env, num_envs, monkeypatch):
    """One minibatch holds the whole rollout, since Stable-Baselines3 standardises advantages in each minibatch."""
    same = {"max_grad_norm": 0.8}
    algo, collector = ours(
        make_env,
        num_envs,
        **same | {"epochs": 4, "clip": 0.1, "lam": 0.92, "entropy_weight": 0.01, "value_weight": 0.58},
        normalize_obs=False,
        normalize_returns=False,
    )
    with seeded(0):
        peer = sb3.PPO(
            "MlpPolicy",
            their_envs(make_env, num_envs),
            **same
            | {"n_epochs": 4, "clip_range": 0.1, "gae_lambda": 0.92, "ent_coef": 0.01, "vf_coef": 0.58},
            learning_rate=1e-3,
            gamma=GAMMA,
            n_steps=STEPS,
            batch_size=STEPS * num_envs,
            policy_kwargs={"activation_fn": nn.ReLU},
            device="cpu",
        )
    pairs = paired_weights(algo, peer)
    for own, theirs in pairs:
        assert_close(torch.linalg.norm(own.data), torch.linalg.norm(theirs.data))  # the same gains
        theirs.data.copy_(own)
    noise, seen = [], np.zeros(4, bool)
    monkeypatch.setattr(torch.distributions.normal, "_standard_normal", lambda *_, **__: noise.pop(0))

    with collector:
        for _ in range(ROUNDS):
            rollout = next(collector).to("cpu")
            (sample,), log_std = rollout.extras["sample"], pairs[0][0].data
            noise.extend((sample - rollout.extras["outputs"]) / log_std.exp())
            data = algo.prepare(rollout)
            metrics = algo.update(rollout)
            peer.learn(STEPS * num_envs, reset_num_timesteps=False)

            def theirs(name):
                """Its buffer has one environment's steps after another's."""
                return getattr(peer.rollout_buffer, name).reshape(num_envs, STEPS, -1).swapaxes(0, 1)

            assert_close(rollout.obs, theirs("observations"), 2e-3)
            assert_close(sample, theirs("actions"))
            for key, name in {"log_prob": "log_probs", "value": "values", "target": "returns"}.items():
                assert_close(data[key], theirs(name)[..., 0], 2e-3)
            for own, other in pairs:
                assert_close(own.data, other.data, 1e-4)
            ends = rollout.truncated.any(), rollout.terminated.any()
            seen |= [*ends, sample.abs().max() > 1, metrics["clip_fraction"] > 0]
    assert seen.tolist() == [True, make_env is hopper, True, True]


@pytest.mark.parametrize("num_envs", [1, 8])
def test_the_statistics_are_those_of_vec_normalize_at_the_end_of_each_rollout(num_envs):
    """`VecNormalize` updates them at every step, so its earlier steps are scaled by older statistics."""
    algo, collector = ours(cheetah, num_envs, epochs=1)
    envs = VecNormalize(their_envs(cheetah, num_envs), gamma=GAMMA)
    scale_rewards, scaled = algo.learner.scaled_rewards, []
    algo.learner.scaled_rewards = lambda *args: scaled.append(scale_rewards(*args)) or scaled[-1]
    obs = envs.reset()
    with collector:
        for _ in range(ROUNDS):
            rollout = next(collector).to("cpu")
            algo.update(rollout)
            for action in rollout.action.numpy():
                last_obs, (obs, reward, _, _) = obs, envs.step(action)
            assert_close(algo.learner.model.actor.trunk.normalizer(rollout.obs[-1]), last_obs, 5e-3)
            assert_close(scaled[-1][-1], reward, 1e-3)
