from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from reference import ODD_SPACES, Wanderer, assert_replays, assert_same, pairs
from toys import Counter

import briskrl
from briskrl import Collector

MODES = ["NextStep", "SameStep", "Disabled"]
MAKERS = [partial(Wanderer, ODD_SPACES["numbers"], ODD_SPACES["numbers"], length) for length in (2, 5)]


def collect(envs, rollouts=3, steps=4, seed=0, **options):
    with Collector(envs, steps=steps, seed=seed, **options) as collector:
        return [next(collector) for _ in range(rollouts)]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", ["sync", "async", "async by pipe", "wrapped", "ours"])
def test_gymnasium_vector_environments_give_what_their_members_give(kind, mode):
    make = {
        "async": AsyncVectorEnv,
        "async by pipe": partial(AsyncVectorEnv, shared_memory=False),
        "ours": briskrl.make_vec,
    }.get(kind, SyncVectorEnv)
    with closing(make(MAKERS, autoreset_mode=mode)) as envs:
        # Gymnasium 1.2 closes the environments when their wrapper is dropped.
        given = gym.vector.VectorWrapper(envs) if kind == "wrapped" else envs
        rollouts = collect(given)
        assert not envs.closed and envs.reset(seed=0)
    assert_replays(rollouts, MAKERS, seed=0)
    has_fillers = mode == "NextStep" and kind in ("async by pipe", "wrapped")
    assert sum(r.valid[:, 0].sum() for r in rollouts) == (8 if has_fillers else 12)
    assert rollouts[2].start_step[0] == (6 if has_fillers else 8)
    assert np.concatenate([r.episodes.lengths[r.episodes.env_ids == 1] for r in rollouts]).tolist() == [5, 5]


@pytest.mark.parametrize("mode", MODES)
def test_objects_and_chosen_info_keys_come_through_a_foreign_environment(mode):
    makers = [partial(Wanderer, ODD_SPACES, ODD_SPACES)] * 2
    assert_replays(collect(SyncVectorEnv(makers, autoreset_mode=mode)), makers, seed=0)
    assert set(collect(SyncVectorEnv(makers, autoreset_mode=mode), info_keys=["roll"])[0].info) == {
        "roll",
        "_roll",
    }


def assert_equals_own_stepping(make, final_key=None, **reset):
    """Steps a second copy by hand, with the same actions, by its library's convention."""
    with closing(make()) as envs:
        (rollout,) = collect(envs, rollouts=1, steps=45)
    assert rollout.done.any(axis=0).all()
    with closing(make()) as envs:
        obs, filler = envs.reset(**reset)[0].copy(), np.zeros(envs.num_envs, bool)
        for t in range(45):
            after, reward, terminated, truncated, info = envs.step(rollout.action[t])
            done, successor = terminated | truncated, after.copy()
            for i in np.flatnonzero(done) if final_key else ():
                successor[i] = info[final_key][i]
            assert_same(rollout.valid[t], ~filler)
            got = [
                x[t]
                for x in (
                    rollout.obs,
                    rollout.next_obs,
                    rollout.reward,
                    rollout.terminated,
                    rollout.truncated,
                )
            ]
            assert_same(
                [x[~filler] for x in got],
                [x[~filler] for x in (obs, successor, reward, terminated, truncated)],
            )
            obs, filler = after.copy(), done & (final_key is None)
    return rollout


def test_native_cartpole():
    rollout = assert_equals_own_stepping(lambda: gym.make_vec("CartPole-v1", 3, max_episode_steps=15), seed=0)
    assert_same(rollout.first[1:], ~rollout.valid[:-1])


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_ale_vector_env(mode):
    from ale_py.vector_env import AtariVectorEnv

    def make():
        envs = AtariVectorEnv("breakout", 2, autoreset_mode=mode, max_num_frames_per_episode=100)
        AtariVectorEnv(
            "breakout", 1, autoreset_mode="NextStep" if mode == "SameStep" else "SameStep"
        )  # shares metadata
        return envs

    assert_equals_own_stepping(make, "final_obs" if mode == "SameStep" else None, seed=0)


@pytest.mark.parametrize("name", ["CartPole-v1", "HalfCheetah-v4"])
def test_envpool(name):
    envpool = pytest.importorskip("envpool")
    rollout = assert_equals_own_stepping(
        lambda: envpool.make_gymnasium(name, num_envs=3, seed=1, max_episode_steps=15)
    )
    assert rollout.info["elapsed_step"][:3, 0].tolist() == [1, 2, 3]
    with pytest.raises(ValueError, match="without batch_size"):
        Collector(envpool.make_gymnasium(name, num_envs=3, batch_size=2), steps=1)


@pytest.mark.parametrize("kind", ["SyncVectorEnv", "AsyncVectorEnv"])
def test_legacy_gym_vector_environments(kind):
    old = pytest.importorskip("gym")
    makers = [lambda: old.make("Pendulum-v1", disable_env_checker=True, max_episode_steps=15)] * 2
    assert_equals_own_stepping(lambda: getattr(old.vector, kind)(makers), "final_observation", seed=0)


def test_a_legacy_gym_vector_environment_keeps_the_info_of_a_last_step():
    old = pytest.importorskip("gym")

    class Tells(old.Wrapper):
        def step(self, action):
            return *self.env.step(action)[:4], {"t": self.env._elapsed_steps}

    envs = old.vector.SyncVectorEnv(
        [lambda: Tells(old.make("CartPole-v1", disable_env_checker=True, max_episode_steps=3))]
    )
    assert collect(envs)[0].info["t"].ravel().tolist() == [1, 2, 3, 1]


def test_a_single_legacy_gym_environment_as_an_instance_or_from_a_factory():
    old = pytest.importorskip("gym")

    def make():
        return old.make("Pendulum-v1", disable_env_checker=True, max_episode_steps=3)

    for rollouts in (collect(make()), collect(make, workers=1)):
        assert_replays(rollouts, [make], seed=0)
    with Collector(make, steps=1) as collector:
        collector.set_attr("g", 3.0)
        assert collector.call(lambda env: env.legacy.unwrapped.g) == collector.get_attr("g") == (3.0,)
        assert isinstance(collector.action_space, gym.spaces.Box)


def test_myosuite():
    pytest.importorskip("myosuite", reason="MyoSuite needs gymnasium<1.3, and so an environment of its own")
    make = partial(gym.make, "myoHandReachRandom-v0")
    rollouts = collect("myoHandReachRandom-v0", rollouts=2, steps=60, num_envs=2, workers=2)
    assert any(rollout.done.any() for rollout in rollouts)
    # The Gymnasium that MyoSuite needs closes a vector environment as soon as it is dropped.
    assert next(Collector(briskrl.make_vec(Counter), steps=2)).reward.sum() == 2
    assert_replays(rollouts, [make] * 2, seed=0)


def test_training_counts_no_filler_step():
    envs = gym.vector.VectorWrapper(SyncVectorEnv([Counter] * 2))
    agent = briskrl.train("ppo", envs, steps=1, rollout_steps=6, progress=False)
    assert agent.steps == 8


def test_conventions_that_cannot_be_exact_are_refused_with_the_reason():
    def refused(envs, message, **options):
        with pytest.raises((ValueError, TypeError), match=message):
            collect(envs, steps=60, **options)

    native = partial(gym.make_vec, "CartPole-v1", 3)
    for mode, message in [
        (None, "does not say how"),
        (AutoresetMode.SAME_STEP, "final_obs"),
        (AutoresetMode.DISABLED, "honour reset_mask"),
    ]:
        envs = native()
        envs.metadata = {"autoreset_mode": mode}
        refused(envs, message)
    refused(native(), "Wrap its environments when you create it", wrappers=[gym.wrappers.ClipAction])
    refused(native(), "num_envs cannot apply", num_envs=2)
    refused(native(), "timeout_s cannot apply", timeout_s=1)
    refused(gym.wrappers.vector.DictInfoToList(native()), "Leave out the DictInfoToList")

    class Tenfold(gym.vector.VectorWrapper):
        def step(self, actions):
            obs, *rest = self.env.step(actions)
            return 10 * obs, *rest

    refused(Tenfold(SyncVectorEnv([Counter], autoreset_mode="SameStep")), "but not its final observations")

    class Thrifty(Counter):
        out = np.zeros((), np.float32)

        def observe(self):
            self.out[...] = super().observe()
            return self.out

    refused(SyncVectorEnv([Thrifty], autoreset_mode="SameStep"), "overwrote its final observation")
    assert pairs(collect(SyncVectorEnv([Thrifty]))[0]) == [(0, 1), (1, 2), (100, 101), (101, 102)]
    from stable_baselines3.common.vec_env import DummyVecEnv

    refused(DummyVecEnv([Counter]), "Pass the factories")
