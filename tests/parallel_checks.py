"""What both back ends of `ParallelCollector` must do, and environments that actors load without torch."""

import dataclasses
import os
import time
from functools import partial

import gymnasium as gym
import numpy as np
from processes import SIGKILL
from reference import ODD_SPACES, Wanderer, assert_replays, assert_same
from toys import Counter

from briskrl import Collector, EnvError, ParallelCollector


class Slow(Counter):
    def step(self, action):
        time.sleep(0.1)
        return super().step(action)


class Camera(Counter):
    observation_space = gym.spaces.Box(0, 255, (500, 1000), np.uint8)

    def observe(self):
        return np.full((500, 1000), self.t, np.uint8)


class Gearbox(Exception):
    def __init__(self, gear, why):
        super().__init__(f"gear {gear} {why}")


class Faulty(Counter):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def step(self, action):
        self.fault()


class Unclosable(Counter):
    def close(self):
        jam()


def assert_an_error_in_close_is_raised(kind=ParallelCollector, **options):
    import pytest  # here, since every actor imports this file

    collector = kind([Counter, Unclosable], steps=1, **options)
    next(collector)
    with pytest.raises(EnvError, match="gear 2 is stuck") as caught:
        collector.close()
    assert caught.value.env_ids == (1,)
    collector.close()


def jam(*_):
    raise Gearbox(2, "is stuck")


def assert_like_collector(**options):
    def policy(obs):
        return (obs["numbers"][3] + 1).astype(np.int64)

    gym.register(
        "OnlyHere-v0", partial(Wanderer, ODD_SPACES, gym.spaces.Discrete(3)), disable_env_checker=True
    )
    shared = {"steps": 4, "num_envs": 5, "seed": 3}
    try:
        with (
            Collector("OnlyHere-v0", policy, workers=0, **shared) as one,
            ParallelCollector("OnlyHere-v0", policy, actors=2, **shared, **options) as many,
        ):
            assert_same(many.reset_info, one.reset_info, dtypes=True)
            pairs = [(next(many), next(one)) for _ in range(4)]
    finally:
        del gym.registry["OnlyHere-v0"]
    for ours, expected in pairs:
        for name in {field.name for field in dataclasses.fields(ours)} - {"stream_id", "episodes"}:
            assert_same(getattr(ours, name), getattr(expected, name), dtypes=True)
        assert_same(vars(ours.episodes), vars(expected.episodes))
    assert len({*pairs[0][0].stream_id, *pairs[-1][0].stream_id}) == 5


def assert_async_is_exact(**options):
    """The policy's action is its version, of which the weights hold many copies: a torn set would show."""
    make, weights = partial(Wanderer, ODD_SPACES, gym.spaces.Discrete(1000)), np.zeros(100_000)

    def policy(obs):
        return np.full(len(obs["text"]), weights.mean())

    rollouts = []
    with ParallelCollector(
        make, policy, steps=4, num_envs=3, actors=2, sync=False, seed=7, **options
    ) as many:
        for version in range(20):
            rollouts.append(next(many))
            assert version - 4 <= rollouts[-1].policy_version <= version
            weights += 1
            many.update_policy()
            if version == 9:
                assert many.get_attr("length") == (3, 3, 3)
    assert all((rollout.action == rollout.policy_version).all() for rollout in rollouts)
    for ids in [0], [1, 2]:
        own = [rollout for rollout in rollouts if rollout.env_ids.tolist() == ids]
        assert len(own) >= 4
        assert [rollout.start_step[0] for rollout in own] == list(range(0, 4 * len(own), 4))
        assert_replays(own, [make] * len(ids), 7 + ids[0])


def assert_lost_actor_is_replaced(**options):
    def ones(obs):
        return np.ones(len(obs), int)

    with ParallelCollector(Counter, ones, steps=2, num_envs=3, actors=2, seed=0, **options) as many:
        many.set_attr("length", 99)
        rollouts = [next(many)]
        while {i for rollout in rollouts for i in rollout.env_ids} != {0, 1, 2}:
            rollouts.append(next(many))
        os.kill(many.call(lambda env: os.getpid())[2], SIGKILL)
        for _ in range(8):
            many.update_policy()
            rollouts.append(next(many))
        assert (many.restarts, many.broken_episodes) == (1, 2)
        assert many.get_attr("length") == (99, 99, 99)
    streams = {}
    for rollout in rollouts:
        assert rollout.action.all() and np.array_equal(rollout.first, rollout.obs % 100 == 0)
        for column, key in enumerate(zip(rollout.env_ids, rollout.stream_id, strict=True)):
            streams.setdefault(key, []).extend(rollout.obs[:, column].tolist())
    assert sorted(i for i, _ in streams) == [0, 1, 1, 2, 2]
    assert all(seen == [t + t // 99 for t in range(len(seen))] for seen in streams.values())
