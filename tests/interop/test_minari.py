import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from streams import assert_same, buffer_of, column, everything
from toys import Anything

from briskrl import Collector, ReplayBuffer
from briskrl.interop.minari import from_minari, to_minari

minari = pytest.importorskip("minari")
pytestmark = pytest.mark.filterwarnings("ignore:.*None:UserWarning")
NUMBER, CHOICE = spaces.Box(0, 999, (), np.float32), spaces.Discrete(9)


@pytest.fixture(autouse=True)
def datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))


def create(**changes):
    episode = {
        "observations": np.array([0.0, 1, 2]),
        "actions": np.array([3, 4]),
        "rewards": [1.0, 2.0],
        "terminations": [False, False],
        "truncations": [False, False],
    }
    episodes = [minari.data_collector.EpisodeBuffer(**episode | changes)] * 2
    minari.create_dataset_from_buffers("toy/hand-v0", episodes, observation_space=NUMBER, action_space=CHOICE)


def test_unflagged_episodes_are_kept_apart_and_infos_belong_to_their_steps():
    create(infos={"t": np.arange(3), "deep": {"word": ["reset", "é", "b"]}, "goal": np.zeros(7)})
    buffer, *found = from_minari("toy/hand-v0", n_step=3, gamma=0.5, info_keys=None)
    batch = everything(buffer)
    assert found == [NUMBER, CHOICE] and batch.obs.dtype == np.float32
    assert (batch.reward.tolist(), batch.discount.tolist()) == ([2, 2] * 2, [0.25, 0.5] * 2)
    assert (batch.info["t"].tolist(), batch.info["deep"]["word"].tolist()) == ([1, 2] * 2, ["é", "b"] * 2)


def test_a_missing_final_observation_or_dataset_is_refused():
    create(observations=np.array([0.0, 1]))
    with pytest.raises(ValueError, match=r"Episode 0 of 'toy/hand-v0' has observations with shape \(2,\)"):
        from_minari("toy/hand-v0")
    with pytest.raises(FileNotFoundError, match="minari download toy/other-v0"):
        from_minari("toy/other-v0")


def test_exported_episodes_replay_in_the_environment():
    with Collector("CartPole-v1", steps=25, num_envs=2, workers=0, seed=0) as collector:
        buffer = buffer_of(next(collector), next(collector))
    env = gym.make("CartPole-v1")
    to_minari(buffer, "toy/pole-v0", env.observation_space, env.action_space, env=env)
    dataset = minari.load_dataset("toy/pole-v0")
    assert dataset.total_steps == 100 and dataset.recover_environment().spec.id == "CartPole-v1"
    assert sum(episode.truncations.sum() for episode in dataset) == 2
    for episode in dataset:
        env.reset()
        env.unwrapped.state = episode.observations[0]
        steps = [env.step(action) for action in episode.actions]
        np.testing.assert_allclose([step[0] for step in steps], episode.observations[1:], atol=1e-4)
        assert [step[2] for step in steps] == episode.terminations.tolist()


def test_pixels_text_and_infos_survive_a_round_trip():
    space = spaces.Dict(pixels=spaces.Box(0, 255, (32, 32, 3), np.uint8), rest=spaces.Tuple([spaces.Text(4)]))
    pixels = np.random.default_rng(0).integers(256, size=(3, 32, 32, 3), dtype=np.uint8)
    obs = {"pixels": pixels, "rest": (np.array(["a", "bb", "ccc"]),)}
    info = {"word": ["é", "b"], "pos": np.ones((2, 3))}
    buffer = buffer_of(*(column(obs, end=end, info=info) for end in ("both", "truncated")), info_keys=None)
    loaded, *_ = from_minari(to_minari(buffer, "toy/pixels-v0", space, CHOICE), info_keys=None)
    assert_same(everything(loaded), everything(buffer))
    assert [episode.truncated[-1, 0] for episode in loaded.episodes()] == [True, True]


def test_a_failed_export_leaves_nothing_and_spoils_nothing():
    odd = buffer_of(column([0.0, 1], info={"x": np.array([{1}])}), info_keys="x")
    with pytest.raises(ValueError, match=r'info\["x"\].*info_keys'):
        to_minari(odd, "toy/odd-v0", NUMBER, CHOICE)
    with pytest.raises(ValueError, match="The buffer has obs with shape"):
        to_minari(buffer_of(column(np.ones((2, 2)))), "toy/odd-v0", NUMBER, CHOICE)
    create()
    with pytest.raises(FileExistsError, match="another id"):
        to_minari(odd, "toy/hand-v0", NUMBER, CHOICE)
    assert list(minari.list_local_datasets()) == ["toy/hand-v0"]


@pytest.mark.parametrize("key", ["arm/pos", "."])
def test_a_key_that_hdf5_reads_as_a_path_is_refused_before_anything_is_written(key, tmp_path):
    space = spaces.Dict({key: NUMBER})
    with Collector(Anything(space, CHOICE), steps=3, seed=0) as collector:
        (buffer := ReplayBuffer(3)).add(next(collector))
    with pytest.raises(ValueError, match=rf'obs\["{key}"\].*RenameKeys'):
        to_minari(buffer, "arm-v0", space, CHOICE)
    assert not list(tmp_path.iterdir())


def test_such_a_key_in_a_dataset_from_elsewhere_is_named():
    rows = {"rewards": [1.0], "terminations": [True], "truncations": [False], "actions": np.array([3])}
    episode = minari.data_collector.EpisodeBuffer(observations={"arm/pos": np.zeros(2)}, **rows)
    space = spaces.Dict({"arm/pos": NUMBER})
    minari.create_dataset_from_buffers("arm-v0", [episode], observation_space=space, action_space=CHOICE)
    with pytest.raises(ValueError, match=r'cannot give back obs\["arm/pos"\]'):
        from_minari("arm-v0")
