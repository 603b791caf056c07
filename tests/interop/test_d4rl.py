import numpy as np
import pytest
from streams import everything

from briskrl.interop.d4rl import from_d4rl

# Three episodes: one terminates, one times out, and the data stops in the last.
DATA = {
    "observations": np.array([0, 1, 10, 11, 12, 20, 21], np.float32),
    "actions": np.arange(7),
    "rewards": np.ones((7, 1), np.float32),
    "terminals": np.array([0, 1, 0, 0, 0, 0, 0], np.float32),
    "timeouts": np.array([0, 0, 0, 0, 1, 0, 0], bool),
    "infos/qpos": np.arange(7) * 2,
}


def test_steps_with_no_known_successor_are_left_out():
    batch = everything(from_d4rl(DATA, n_step=2, gamma=0.5, info_keys=["qpos"]))
    assert batch.obs.tolist() == [0, 1, 10, 11, 20]
    assert batch.next_obs.tolist() == [1, 1, 12, 12, 21]
    assert batch.discount.tolist() == [0, 0, 0.25, 0.5, 0.5]
    assert batch.info["qpos"].tolist() == [0, 2, 4, 6, 10]


@pytest.mark.parametrize("form", ["dict", "npz", "hdf5"])
@pytest.mark.parametrize("left_out", ["timeouts", None])
def test_next_observations_keep_every_step_and_show_the_boundaries(tmp_path, form, left_out):
    data = {key: x for key, x in DATA.items() if key != left_out} | {
        "next_observations": DATA["observations"] + 1
    }
    if form == "npz":
        np.savez(tmp_path / "data.npz", **data)
        data = np.load(tmp_path / "data.npz")
    elif form == "hdf5":
        arrays, data = data, pytest.importorskip("h5py").File(tmp_path / "data.hdf5", "w")
        data.update(arrays)
    batch = everything(from_d4rl(data, n_step=2, gamma=0.5, info_keys=None))
    assert batch.next_obs.tolist() == [2, 2, 12, 13, 13, 22, 22]
    assert batch.discount.tolist() == [0, 0, 0.25, 0.25, 0.5, 0.25, 0.5]
    assert batch.info["qpos"].tolist() == DATA["infos/qpos"].tolist()


def test_a_long_episode_stays_in_one_piece():
    steps, no = np.arange(5000), np.zeros(5000, bool)
    data = {"observations": {"x": steps}, "actions": steps, "rewards": steps, "terminals": no, "timeouts": no}
    [episode] = from_d4rl(data).episodes()
    assert episode.next_obs["x"][:, 0].tolist() == list(range(1, 5000))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({key: x for key, x in DATA.items() if key != "timeouts"}, "lacks next_observations or timeouts"),
        (DATA | {"actions": np.arange(6)}, r"actions has shape \(6,\), but there are 7 rewards"),
        (DATA | {"rewards": np.ones((7, 2))}, "one number for each step"),
        (DATA | {"next_observations": np.ones((7, 2))}, "differ in their keys or shapes"),
        ({key: x[:0] for key, x in DATA.items()}, "no step"),
    ],
)
def test_bad_data_is_refused_by_name(data, message):
    with pytest.raises(ValueError, match=message):
        from_d4rl(data)


@pytest.mark.parametrize("column", ["terminals", "timeouts"])
@pytest.mark.parametrize("blank", [np.nan, None, "", "False", 0.5])
def test_a_flag_that_is_neither_true_nor_false_is_refused_by_its_row(column, blank):
    values = np.array([0, True, blank, 0, 0, 0, 0], float if isinstance(blank, float) else object)
    with pytest.raises(ValueError, match=f"{column} = {blank!r} in row 2"):
        from_d4rl(DATA | {column: values})
