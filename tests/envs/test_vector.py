import time
from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from reference import ODD_SPACES, Wanderer, assert_same
from toys import Counter

from briskrl import EnvError, machine, make_vec
from briskrl.envs.sources import factories

MODES = ["NextStep", "SameStep", "Disabled"]
ENVS = [
    "CartPole-v1",
    "Pendulum-v1",
    "HalfCheetah-v4",
    "PongNoFrameskip-v4",
    "ALE/Breakout-v5",
    "Taxi-v4",
    "odd",
]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ENVS)
def test_it_equals_sync_vector_env_value_for_value(name, mode):
    env = partial(Wanderer, ODD_SPACES, ODD_SPACES, 99) if name == "odd" else name
    makers = [
        factories(env, wrappers=[partial(gym.wrappers.TimeLimit, max_episode_steps=n)])[0] for n in (3, 4)
    ]
    workers = "auto" if mode == "SameStep" or name in ("CartPole-v1", "odd") else 0
    with (
        closing(SyncVectorEnv(makers, autoreset_mode=mode)) as theirs,
        make_vec(makers, workers=workers, autoreset_mode=mode) as ours,
    ):
        assert isinstance(ours, gym.vector.VectorEnv)
        for attribute in (
            "observation_space",
            "action_space",
            "single_observation_space",
            "metadata",
            "num_envs",
        ):
            assert getattr(ours, attribute) == getattr(theirs, attribute)
        got, expected = [ours.reset(seed=3)], [theirs.reset(seed=3)]
        theirs.action_space.seed(0)
        for t in range(14):
            action = theirs.action_space.sample()
            got.append(ours.step(action))
            expected.append(theirs.step(action))
            mask = expected[-1][2] | expected[-1][3] if mode == "Disabled" else np.array([t == 6, t == 3])
            if mask.any():
                got.append(ours.reset(options={"reset_mask": mask}))
                expected.append(theirs.reset(options={"reset_mask": mask}))
    assert_same(got, expected, dtypes=True)


def test_it_lacks_sync_vector_envs_three_faults():
    class Awkward(Counter):
        def __init__(self, value):
            super().__init__(1)
            self.value, self.out = value, np.zeros((), np.float32)

        def observe(self):
            self.out[...] = super().observe()
            return self.out

        def step(self, action):
            return *super().step(action)[:4], {"x": self.value, "won": np.True_}

    with make_vec([partial(Awkward, 1), partial(Awkward, 0.5)], workers=0, autoreset_mode="SameStep") as envs:
        options = {"reset_mask": np.array([True, True])}
        envs.reset(options=options)
        obs, *_, info = envs.step([0, 0])
    assert "reset_mask" in options
    assert info["final_info"]["x"].tolist() == [1, 0.5]
    assert info["final_info"]["won"].dtype == object
    assert (info["final_obs"].tolist(), obs.tolist()) == ([1, 1], [100, 100])


@pytest.mark.parametrize("workers", [0, 2])
def test_a_reset_by_mask_leaves_the_others_state_statistics_and_stacks(workers):
    wrappers = [
        gym.wrappers.RecordEpisodeStatistics,
        partial(gym.wrappers.FrameStackObservation, stack_size=3),
    ]
    with make_vec(partial(Counter, 3), 2, workers=workers, wrappers=wrappers) as envs:
        envs.reset()
        envs.step([0, 0]), envs.step([0, 0])
        obs, _ = envs.reset(options={"reset_mask": np.array([True, False])})
        assert obs.tolist() == [[100, 100, 100], [0, 1, 2]]
        obs, _, terminated, _, info = envs.step([0, 0])
        assert (obs.tolist(), terminated.tolist()) == ([[100, 100, 101], [1, 2, 3]], [False, True])
        assert info["episode"]["r"][1] == 3


def test_after_a_reset_by_mask_at_an_end_the_next_step_is_real():
    with make_vec(partial(Counter, 2), 2, workers=0) as envs:
        envs.reset()
        envs.step([0, 0]), envs.step([0, 0])
        envs.reset(options={"reset_mask": np.array([True, False])})
        obs, reward, *_ = envs.step([0, 0])
    assert (obs.tolist(), reward.tolist()) == ([101, 100], [1, 0])


def test_a_step_that_needs_a_reset_or_has_bad_actions_is_refused_before_anything_moves():
    with make_vec([partial(Counter, 1), partial(Counter, 9)], workers=0, autoreset_mode="Disabled") as envs:
        with pytest.raises(gym.error.ResetNeeded):
            envs.step([0, 0])
        envs.reset()
        with pytest.raises(ValueError, match=r"actions with shape \(1,\), but its space says \(2,\)"):
            envs.step([0])
        envs.step([0, 0])
        with pytest.raises(gym.error.ResetNeeded, match=r"Environments \[0\]"):
            envs.step([0, 0])
        assert envs.get_attr("t") == (1, 1)
    with pytest.raises(RuntimeError, match="closed"):
        envs.step([0, 0])


def test_copy_false_gives_views():
    for copy in (True, False):
        with make_vec(Counter, copy=copy) as envs:
            obs, _ = envs.reset()
            envs.step([0])
            assert obs[0] == (0 if copy else 1)


def test_call_attributes_and_render_reach_every_environment():
    with make_vec("CartPole-v1", 3, workers=2, env_kwargs={"render_mode": "rgb_array"}) as envs:
        envs.reset(seed=5)
        envs.set_attr("gravity", [1.0, 2.0, 3.0])
        assert envs.get_attr("gravity") == (1.0, 2.0, 3.0)
        assert envs.call("has_wrapper_attr", "gravity") == (True,) * 3
        assert envs.np_random_seed == (5, 6, 7)
        assert [frame.shape for frame in envs.render()] == [(400, 600, 3)] * 3
        with pytest.raises(AttributeError, match="nothing"):
            envs.get_attr("nothing")
        with pytest.raises(ValueError, match="2 values for 3 environments"):
            envs.set_attr("gravity", [1, 2])
        with pytest.raises(TypeError, match="pickle"):
            envs.set_attr("gravity", [0, 0, (x for x in ())])
        assert envs.get_attr("gravity") == (1.0, 2.0, 3.0)


def test_a_stuck_group_does_not_stall_the_other(tmp_path):
    class Waits(Counter):
        def step(self, action):
            while not (tmp_path / "go").exists():
                time.sleep(0.01)
            return super().step(action)

    with make_vec([Waits, Waits, Counter, Counter], workers=2, autoreset_mode="SameStep") as envs:
        assert envs.groups == [slice(0, 2), slice(2, 4)]
        envs.reset()
        envs.send([0, 0], 0)
        for expected in (1, 100, 101):
            envs.send([0, 0], 1)
            group, obs, *_, info = envs.recv()
            assert (group, obs.tolist()) == (1, [expected] * 2)
            assert info.get("final_obs", np.array([])).tolist() == [2, 2] * (expected == 100)
        with pytest.raises(RuntimeError, match=r"recv\(0\)"):
            envs.step([0] * 4)
        (tmp_path / "go").touch()
        assert envs.recv()[1].tolist() == [1, 1]
        with pytest.raises(RuntimeError, match="no step was sent"):
            envs.recv()


@pytest.mark.parametrize(
    ("cores", "options", "sizes", "in_caller"),
    [(3, {}, [1, 2, 2], 1), (1, {}, [5], 5), (2, {"timeout_s": 60}, [2, 3], 0), (8, {"workers": 1}, [5], 0)],
)
def test_auto_takes_a_process_for_each_core(monkeypatch, cores, options, sizes, in_caller):
    monkeypatch.setattr(machine, "usable_cores", lambda: cores)
    built = []
    with make_vec(lambda: built.append(1) or Counter(), 5, **options) as envs:
        assert [group.stop - group.start for group in envs.groups] == sizes
    assert len(built) == in_caller


def test_a_cgroup_quota_limits_the_usable_cores(monkeypatch, tmp_path):
    (tmp_path / "job").mkdir()
    (tmp_path / "cpu.max").write_text("max 100000\n")
    (tmp_path / "job/cpu.max").write_text("150000 100000\n")
    (tmp_path / "membership").write_text("0::/job/step\n")
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")
    assert machine.usable_cores() == 1


def returning(obs, space):
    class Fixed(Counter):
        observation_space = space

        def observe(self):
            return obs

    return Fixed


def test_float64_is_cast_to_a_float32_space():
    with make_vec(returning(np.array([0.1]), spaces.Box(0, 1, (1,)))) as envs:
        assert_same(envs.reset()[0], np.array([[0.1]], np.float32), dtypes=True)


@pytest.mark.parametrize(
    ("obs", "message"),
    [
        (
            {"camera": np.zeros(3, np.uint8)},
            r'obs\["camera"\] with shape \(3,\), but its space says \(2, 3\)',
        ),
        (
            {"camera": np.full((2, 3), 0.5)},
            r'obs\["camera"\] with float64 values that its space.s uint8 cannot hold',
        ),
        ({"lidar": 0}, r'no obs\["camera"\]'),
    ],
)
def test_a_wrong_observation_names_its_leaf(obs, message):
    space = spaces.Dict(camera=spaces.Box(0, 255, (2, 3), np.uint8))
    with (
        make_vec(returning(obs, space)) as envs,
        pytest.raises(EnvError, match="Environment 0 returned " + message),
    ):
        envs.reset()


@pytest.mark.parametrize(
    "result", [(0, 1.0, False, {}), (0, np.ones(2), False, False, {}), (0, None, False, False, {})]
)
def test_a_step_of_the_wrong_form_is_named(result):
    class Odd(Counter):
        def step(self, action):
            return result

    with make_vec(Odd) as envs, pytest.raises(EnvError, match=r"(?s)not \(obs, float, .*briskrl check"):
        envs.reset()
        envs.step([0])


@pytest.mark.parametrize("workers", [0, 2])
def test_differing_spaces_are_refused_naming_both(workers):
    with pytest.raises(
        ValueError, match=r"Environment 1 has .*Discrete\(3\), but environment 0 has Discrete\(2\)"
    ):
        make_vec([returning(0, spaces.Discrete(2)), returning(0, spaces.Discrete(3))], workers=workers)
