import json
import warnings
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode
from toys import Counter

import briskrl
from briskrl.cli import main
from briskrl.runs import metrics


def test_short_episodes_are_not_favoured():
    result = briskrl.evaluate(None, [partial(Counter, 1), partial(Counter, 9)], episodes=10, workers=0)
    assert result.mean == 5
    assert sorted(result.lengths) == [1] * 5 + [9] * 5


@pytest.mark.parametrize("episodes", [1, 7, 23])
def test_exactly_the_episodes_asked_for_are_played_whole(episodes):
    assert (
        briskrl.evaluate(None, partial(Counter, 50), episodes, workers=0).returns.tolist() == [50] * episodes
    )


def test_the_result_is_that_of_a_plain_loop_over_agent_step():
    agent = briskrl.train("ppo", "CartPole-v1", steps=1, recurrent="lstm", workers=0, progress=False)
    expected = []
    for seed in (5, 6, 7):
        env = gym.make("CartPole-v1")
        obs, state, steps, done = env.reset(seed=seed)[0], None, 0, False
        while not done:
            action, state = agent.step(obs, state)
            obs, _, terminated, truncated, _ = env.step(action)
            steps, done = steps + 1, terminated or truncated
        expected.append(steps)
    assert sorted(briskrl.evaluate(agent, "CartPole-v1", 3, seed=5, workers=0).returns) == sorted(expected)


def test_an_endless_episode_is_an_error_and_not_a_hang():
    with pytest.raises(ValueError, match=r"has not ended after 100 steps.*TimeLimit"):
        briskrl.evaluate(None, partial(Counter, -1), 2, workers=0, max_episode_steps=100)


def test_with_jit_off_a_users_marked_policy_is_plain_in_evaluations_too():
    step = briskrl.jit(lambda x: (x > 0).long())

    class Marked(torch.nn.Module):
        Settings = briskrl.algos.OnPolicySettings

        def __init__(self, *_, network):
            super().__init__()
            self.policy = lambda obs: step(torch.tensor(obs)).numpy()

        def update(self, rollout):
            return {}

    settings = {"steps": 8, "num_envs": 1, "rollout_steps": 8, "eval_every_steps": 8, "workers": 0}
    *_, run = briskrl.train_iter(Marked, Counter, jit=False, progress=False, **settings)
    assert run.metrics["test_return"] == 2
    assert "with jit off" in step.explain()


class Reporting(Counter):
    """Episodes of three steps. Every fourth succeeds, and the steps before its last say the opposite."""

    def __init__(self, key="is_success", kind=bool, only_if_true=False):
        super().__init__(3)
        self.key, self.kind, self.only_if_true = key, kind, only_if_true

    def step(self, action):
        *outcome, _ = super().step(action)
        success = (self.episode % 4 == 3) == (self.t == 3)
        return *outcome, {self.key: self.kind(success)} if success or not self.only_if_true else {}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 0.25),
        ({"key": "success", "kind": np.float32}, 0.25),
        ({"kind": lambda x: np.array([x])}, 0.25),
        ({"kind": np.array}, 0.25),
        ({"only_if_true": True}, 0.25),
        ({"kind": lambda _: False}, 0),
        ({"key": "other"}, None),
        ({"kind": str}, None),
        ({"kind": lambda x: {"grasp": x}}, None),
        ({"kind": lambda x: np.array([x, x])}, None),
    ],
)
def test_the_success_rate_is_that_of_the_last_steps(options, expected):
    result = briskrl.evaluate(None, [partial(Reporting, **options)] * 2, episodes=8, workers=0)
    assert result.success_rate == expected
    assert ("success rate" in str(result)) == (expected is not None)


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_the_success_rate_of_gymnasiums_vector_environments(mode):
    envs = gym.vector.SyncVectorEnv([Reporting] * 2, autoreset_mode=mode)
    assert briskrl.evaluate(None, envs, episodes=8).success_rate == 0.25


@pytest.mark.parametrize(("algo", "settings"), [("ppo", {"rollout_steps": 6}), ("dqn", {"warmup_steps": 32})])
def test_a_run_logs_success_rates_and_keeps_them_across_a_resume(algo, settings, tmp_path, capsys):
    options = {"num_envs": 1, "workers": 0, "jit": False, "eval_every_steps": 48, "eval_episodes": 8}
    env = f"{__file__}:Reporting"
    briskrl.train(algo, env, steps=48, run_dir=tmp_path, progress=False, **options, **settings)
    row = metrics.read(tmp_path)[-1]
    assert (row["episodes"], row["success_rate"], row["test_success_rate"]) == ("16", "0.25", "0.25")

    def after_one_round(run):
        run.stop()
        assert run.metrics["success_rate"] == run.episodes // 4 / run.episodes != 0.25

    with warnings.catch_warnings(action="ignore"):  # that the episode starts again
        briskrl.resume(tmp_path, 96, env, callback=after_one_round, progress=False)
    assert main(["eval", str(tmp_path), "--env", env, "--episodes", "40", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["success_rate"] == 0.25
