from functools import partial

import gymnasium as gym
import pytest
import torch
from toys import Counter

import briskrl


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
