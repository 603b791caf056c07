"""Random play takes only the actions that a mask allows."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import briskrl
from briskrl.diagnostics.checks import check
from briskrl.spaces import OneHot

# Each has five choices in all. The last two columns are the actions that the masks 11011 and 00110 allow.
ACTIONS = [
    (spaces.Discrete(5, start=-1), [-1, 0, 2, 3], [1, 2]),
    (OneHot(5), np.eye(5)[[0, 1, 3, 4]].tolist(), np.eye(5)[[2, 3]].tolist()),
    (spaces.MultiDiscrete([3, 2], start=[1, 0]), [[1, 0], [1, 1], [2, 0], [2, 1]], [[3, 0]]),
]


class Turns(gym.Env):
    """Episodes of two steps. The first has the mask 11011, and the second 00110. It observes its last action."""

    def __init__(self, case, where):
        (self.action_space, *self.allowed), self.where = ACTIONS[case], where
        mask = {"action_mask": spaces.MultiBinary(5)} if where == "obs" else {}
        self.observation_space = spaces.Dict({"last": spaces.Box(-9, 9, self.action_space.shape)} | mask)

    def shown(self, action):
        mask = {"action_mask": np.array([[1, 1, 0, 1, 1], [0, 0, 1, 1, 0], [0] * 5][self.t], np.int8)}
        obs = {"last": np.array(action, np.float32)}
        return (obs | mask, {}) if self.where == "obs" else (obs, mask)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.shown(np.zeros(self.action_space.shape))

    def step(self, action):
        assert action.tolist() in self.allowed[self.t] and action in self.action_space, "a forbidden action"
        self.t += 1
        obs, info = self.shown(action)
        return obs, 1.0, self.t == 2, False, info


@pytest.mark.parametrize("where", ["obs", "info"])
@pytest.mark.parametrize("case", range(3))
def test_every_allowed_action_is_equally_likely_and_is_the_one_recorded(case, where):
    env = partial(Turns, case, where)
    with briskrl.Collector(env, steps=400, num_envs=4, workers=0, seed=0) as collector:
        rollout = next(collector)
        assert collector.policy is None
    np.testing.assert_array_equal(rollout.action, rollout.next_obs["last"])
    for t, allowed in enumerate(ACTIONS[case][1:]):
        taken = [action for row in rollout.action[t::2].tolist() for action in row]
        assert [taken.count(x) / 800 for x in allowed] == pytest.approx(
            [1 / len(allowed)] * len(allowed), abs=0.06
        )
    assert briskrl.evaluate(None, env, 20, workers=0).mean == 2
    assert check(env, 50, 10).findings == {}


@pytest.mark.parametrize("where", ["obs", "info"])
def test_the_draws_are_the_same_for_any_workers_and_leave_a_policy_its_own_actions(where):
    def actions(workers):
        with briskrl.Collector(
            partial(Turns, 0, where), steps=3, num_envs=2, workers=workers, seed=0
        ) as collector:
            taken = [next(collector).action]
            collector.policy = lambda obs: np.array([2, 2])
            taken.append(next(collector).action)
            collector.policy = None
            return [*taken, next(collector).action]

    here = actions(0)
    np.testing.assert_array_equal(here, actions(1))
    assert (here[1] == 2).all()


def test_a_mask_in_the_info_of_another_librarys_vector_environment_is_not_passed_over_in_silence():
    collector = briskrl.Collector(gym.make_vec("Taxi-v4", 2), steps=2)
    with collector, pytest.warns(UserWarning, match=r"ignore the action_mask.*ObserveInfo"):
        next(collector)
