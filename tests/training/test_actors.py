"""Training with actors. Each takes seconds to start, as it loads torch."""

import numpy as np
import pytest
import torch
from toys import Counter, Match

import briskrl
from briskrl import algos, devices
from briskrl.envs import transport
from briskrl.training.loop import Run

PPO = {"num_envs": 8, "rollout_steps": 16, "lr": 0.01, "epochs": 4, "device": "cpu", "eval_every_steps": 0}
QUIET = {"progress": False}


def test_ppo_learns_with_actors_and_resumes_with_or_without_them(tmp_path):
    versions = []

    def note(run):
        versions.append(run.envs.update_policy())

    agent = briskrl.train("ppo", Match, steps=2048, actors=2, sync=False, run_dir=tmp_path, **PPO, **QUIET)
    assert (agent.steps, agent.updates) == (2048, 16)
    assert briskrl.evaluate(agent, Match, 30, workers=0).mean == 1
    with pytest.warns(UserWarning, match="start again.*in actor processes"):
        agent = briskrl.resume(tmp_path, 2304, env=Match, callback=note, actors=1, sync=True, **QUIET)
    assert agent.updates == 18 and np.diff(versions).tolist() == [2]
    with pytest.warns(UserWarning, match="in actor processes"):
        agent = briskrl.resume(
            tmp_path, 2432, env=Match, callback=lambda run: None, actors=0, workers=0, **QUIET
        )
    assert briskrl.evaluate(agent, Match, 30, workers=0).mean == 1


def test_asynchronous_off_policy_training_keeps_its_ratio_of_updates_to_steps():
    settings = {
        "num_envs": 2,
        "warmup_steps": 100,
        "update_every_steps": 5,
        "updates_per_round": 2,
        "hidden": (16,),
    }
    with Run("dqn", Match, steps=600, actors=2, sync=False, lr=0.02, device="cpu", **settings) as run:
        while not run.finished:
            run.advance()
            assert run.agent.updates == max(run.agent.steps - 100, 0) // 5 * 2
    assert len(run.feed.buffer) == run.agent.steps == 608
    assert run.metrics["return"] > 0.8


@pytest.mark.parametrize("algo", sorted(set(algos.ALGORITHMS) - {"bc", "cql", "iql"}))
def test_the_policy_that_actors_get_acts_as_the_learners(algo):
    env = "Pendulum-v1" if algo in ("ddpg", "td3", "sac", "redq", "tqc") else "CartPole-v1"
    with Run(algo, env, num_envs=4, workers=0, hidden=(8,), device="cpu") as run:
        obs, policy = run.collect().obs[0], run.algo.policy
    copy = transport.unpack(transport.pack(policy, devices.reduce_tensor))
    options = {"first": np.ones(4, bool), "deterministic": False}
    ours, theirs = (x.act(obs, None, rng=np.random.default_rng(0), **options)[0] for x in (copy, policy))
    assert np.array_equal(ours, theirs)


@pytest.mark.parametrize("recurrent", [None, "gru"])
def test_asynchronous_ppo_weighs_old_rollouts_by_vtrace(recurrent):
    """Action 1 had the probability 1/2 and now has 1/4, and every value is 0."""
    settings = {"normalize_returns": False, "normalize_advantages": False, "gamma": 0.5, "lam": 1.0}
    settings = algos.PPO.Settings(actors=1, sync=False, device="cpu", recurrent=recurrent, **settings)
    ppo = algos.PPO(Counter.observation_space, Counter.action_space, settings)
    model = ppo.learner.model
    for layer in (model.actor.body[-1], model.critic[-1]):
        layer.weight.data.zero_()
    rollout = next(briskrl.Collector(Counter(2), ppo.policy, steps=2)).to("cpu")
    rollout.extras["sample"][0].fill_(1)
    model.actor.body[-1].bias.data[0] = np.log(3)
    data = {name: x.flatten() for name, x in ppo.prepare(rollout).items()}
    # The last step is 1/2 * 1, and the first 1/2 * (1 + 1/2 * that).
    torch.testing.assert_close(data["target"], torch.tensor([0.625, 0.5]))
    torch.testing.assert_close(data["advantage"], torch.tensor([0.625, 0.5]))
    torch.testing.assert_close(data["log_prob"].exp(), torch.tensor([0.25, 0.25]))


def test_a_copy_on_the_acting_device_follows_the_learner():
    weights = []
    for act_device in (None, "cpu:0"):  # another device, as far as torch can tell
        with Run("ppo", Match, steps=512, workers=0, act_device=act_device, **PPO) as run:
            while not run.finished:
                run.advance()
        weights.append(run.algo.policy.module.state_dict())
    assert run.envs.policy.module is not run.algo.policy.module
    torch.testing.assert_close(*weights, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sync": False}, "sync=False applies only to actor processes"),
        ({"backend": "ray"}, "backend='ray' applies only to actor processes"),
        ({"actors": 2, "overlap": True}, "actors cannot be used with overlap"),
        ({"actors": 9}, "9 actors need at least as many environments"),
    ],
)
def test_settings_that_do_not_fit_together_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        briskrl.train("ppo", Match, steps=10, **settings)
