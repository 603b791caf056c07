from functools import partial

import ale_py  # noqa: F401
import cv2
import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers as theirs
from reference import assert_replays, assert_same
from toys import Counter

from briskrl import Collector, EnvError
from briskrl.wrappers import ObserveInfo, RenameKeys, atari


def collect(env, wrappers, policy=None, **options):
    with Collector(env, policy, wrappers=wrappers, **{"workers": 1, "seed": 0} | options) as collector:
        return next(collector)


def test_a_frame_stack_ends_and_starts_with_its_own_episode():
    rollout = collect(Counter, [partial(theirs.FrameStackObservation, stack_size=3)], steps=3)
    assert rollout.next_obs[1, 0].tolist() == [0, 1, 2]
    assert rollout.obs[2, 0].tolist() == [100, 100, 100]


@pytest.mark.skipif(not hasattr(theirs, "RepeatAction"), reason="Gymnasium 1.2 lacks it")
def test_no_frame_skip_crosses_an_end():
    rollout = collect(
        [partial(Counter, 6), partial(Counter, 9)], [partial(theirs.RepeatAction, num_repeats=4)], steps=3
    )
    assert rollout.reward.T.tolist() == [[4, 2, 4], [4, 4, 1]]
    assert rollout.next_obs.T.tolist() == [[4, 6, 104], [4, 8, 9]]


def test_gymnasiums_wrappers_run_in_the_workers():
    wrappers = [
        partial(theirs.TimeLimit, max_episode_steps=3),
        partial(theirs.RescaleAction, min_action=np.float32(0), max_action=np.float32(1)),
        theirs.ClipAction,
        partial(theirs.ClipReward, min_reward=-1, max_reward=0),
        partial(theirs.TransformReward, func=lambda reward: 10 * reward),
        theirs.AddRenderObservation,
        partial(theirs.ResizeObservation, shape=(16, 16)),
        theirs.GrayscaleObservation,
    ]

    def make():
        env = gym.make("Pendulum-v1", render_mode="rgb_array")
        for wrapper in wrappers:
            env = wrapper(env)
        return env

    rollout = collect("Pendulum-v1", wrappers, steps=5, env_kwargs={"render_mode": "rgb_array"})
    assert (rollout.obs.shape, rollout.truncated.sum()) == ((5, 1, 16, 16), 1)
    assert_replays([rollout], [make], seed=0)


class Chatty(Counter):
    def reset(self, **options):
        return super().reset(**options)[0], {
            "goal": "start",
            "fuel": 0,
            "action_mask": np.array([1, 0]),
            "other": 1,
        }

    def step(self, action):
        info = {"goal": f"at {self.t}", "fuel": 0.5, "action_mask": np.array([0, 1]), "other": 2}
        return *super().step(action)[:4], info


def test_info_keys_move_into_the_observation_and_can_be_renamed_and_selected():
    wrappers = [
        ObserveInfo(["goal", "fuel", "action_mask"]),
        RenameKeys({"goal": "mission"}),
        partial(theirs.FilterObservation, filter_keys=["mission", "fuel", "action_mask"]),
    ]
    rollout = collect(Chatty, wrappers, steps=3)
    assert rollout.obs["mission"].ravel().tolist() == ["start", "at 0", "start"]
    assert rollout.next_obs["mission"].ravel().tolist() == ["at 0", "at 1", "at 0"]
    assert rollout.obs["fuel"].ravel().tolist() == [0, 0.5, 0]
    assert rollout.obs["action_mask"][:2, 0].tolist() == [[1, 0], [0, 1]]
    assert (set(rollout.obs), set(rollout.info)) == ({"mission", "fuel", "action_mask"}, {"other", "_other"})


def test_a_running_collector_takes_one_more_wrapper():
    with Collector("Taxi-v4", steps=2, num_envs=2, seed=0) as collector:
        masks = collector.reset_info["action_mask"]
        collector.wrap(ObserveInfo(["action_mask"]))
        assert next(collector).obs["action_mask"][0].tolist() == masks.tolist()


@pytest.mark.parametrize(
    ("wrappers", "message"),
    [
        ([ObserveInfo(["missing"])], r"needs info\['missing'\]"),
        ([ObserveInfo(["goal"]), RenameKeys({"gaol": "x"})], "Did you mean 'goal'"),
        ([ObserveInfo(["goal"]), RenameKeys({"goal": "obs"})], "one name"),
        ([atari], "needs an ale-py game"),
    ],
)
def test_a_wrapper_that_cannot_apply_says_why(wrappers, message):
    with pytest.raises(EnvError, match=message):
        collect(Chatty, wrappers, steps=1, workers=0)


@pytest.mark.parametrize("name", ["PongNoFrameskip-v4", "ALE/Pong-v5"])
def test_an_atari_step_is_four_frames_whatever_the_id_skips_itself(name):
    rollout = collect(name, [atari], steps=4)
    assert (rollout.obs.shape, rollout.obs.dtype) == ((4, 1, 4, 84, 84), np.uint8)
    assert np.diff(rollout.info["episode_frame_number"][:, 0]).tolist() == [4, 4, 4]


def test_an_atari_step_before_the_first_reset_is_refused():
    with pytest.raises(gym.error.ResetNeeded):
        atari(gym.make("PongNoFrameskip-v4")).step(0)


def test_a_game_that_an_outer_wrapper_ends_is_reported_from_a_foreign_environment_too():
    def make():
        return theirs.TimeLimit(atari(gym.make("ALE/Breakout-v5")), 10)

    assert collect(make, [], steps=25, workers=0).episodes.lengths.tolist() == [10, 10]
    envs = gym.vector.SyncVectorEnv([lambda: atari(gym.make("BreakoutNoFrameskip-v4"))])
    rollout = collect(envs, [], lambda obs: [0], steps=130, workers=0)
    assert (len(rollout.episodes), rollout.terminated.sum()) == (1, 5)


class Screens(gym.Wrapper):
    """Keeps every raw frame and reward of the game."""

    def __init__(self, env):
        super().__init__(env)
        self.screens, self.scores = [], [0]

    def step(self, action):
        result = super().step(action)
        self.screens = [*self.screens[-1:], self.unwrapped.ale.getScreenGrayscale()]
        self.scores[-1] += result[1]
        self.scores += [0] * (result[2] or result[3])
        return result


def test_an_atari_frame_pools_the_last_two_and_the_final_one_is_fresh():
    raw = Screens(gym.make("BreakoutNoFrameskip-v4", max_num_frames_per_episode=81))
    env = atari(raw)
    env.reset(seed=0)
    shrink = partial(cv2.resize, dsize=(84, 84), interpolation=cv2.INTER_AREA)
    while not (result := env.step(2))[3]:
        np.testing.assert_array_equal(result[0][-1], shrink(np.maximum(*raw.screens)))
    assert any(np.array_equal(result[0][-1], shrink(x)) for x in (raw.screens[-1], np.maximum(*raw.screens)))
    assert not np.array_equal(result[0][-1], result[0][-2])


@pytest.mark.parametrize("name", ["SpaceInvadersNoFrameskip-v4", "ALE/Breakout-v5"])
def test_a_bare_game_gives_the_same_steps_without_drawing_an_rgb_screen(name):
    bare, watched = atari(gym.make(name)), atari(raw := Screens(gym.make(name)))
    assert_same(bare.reset(seed=0), watched.reset(seed=0))
    drawn, draw, ends = [], bare.unwrapped._get_obs, 0
    bare.unwrapped._get_obs = lambda: drawn.append(1) or draw()
    for action in np.random.default_rng(0).integers(4, size=250):
        assert_same(result := bare.step(action), watched.step(action), dtypes=True)
        if result[2]:
            ends += 1
            assert_same(bare.reset(), watched.reset())
        else:
            whole = cv2.resize(np.maximum(*raw.screens), (84, 84), interpolation=cv2.INTER_AREA)
            np.testing.assert_array_equal(result[0][-1], whole)
    assert len(drawn) < ends  # only a new game draws one


@pytest.mark.parametrize("training", [True, False])
def test_atari_returns_are_whole_games_with_true_scores(training):
    raw = Screens(gym.make("SpaceInvadersNoFrameskip-v4"))
    rollout = collect(raw, [partial(atari, training=training)], steps=1100, workers=0, info_keys=())
    assert rollout.episodes.returns.tolist() == raw.scores[:-1] != []
    game = slice(rollout.episodes.lengths[0])
    assert rollout.terminated[game].sum() == (3 if training else 1)
    assert (rollout.reward.max() == 1) if training else (rollout.reward[game].sum() == raw.scores[0])
    assert rollout.info == {}
