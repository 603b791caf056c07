import json
import re
import subprocess
import sys
import threading
import time
import zipfile
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from streams import assert_same, buffer_of, column, everything

from briskrl import ReplayBuffer, specs

FIXTURES = Path(__file__).parents[1] / "fixtures"


def train(buffer, steps):
    for t in steps:
        for stream in 1, 2:
            end = "truncated" if t % (4 + stream) == 0 else None
            buffer.add(column([100 * stream + t, 100 * stream + t + 1], end=end, stream=stream, start=t))
        batch = buffer.sample(2)
        buffer.update_priorities(batch.index, batch.obs / 7)
        buffer.beta = t / 100
        yield batch


@pytest.mark.parametrize("prefetch", [False, True])
@pytest.mark.parametrize("sampler", ["uniform", "without_replacement", "prioritized"])
def test_a_loaded_buffer_goes_on_bit_for_bit(tmp_path, sampler, prefetch):
    whole, stopped = (buffer_of(capacity=11, n_step=3, sampler=sampler, prefetch=prefetch) for _ in range(2))
    expected = list(train(whole, range(40)))
    list(train(stopped, range(14)))
    stopped.save(tmp_path / "buffer")
    for a, b in zip(expected[14:], train(ReplayBuffer.load(tmp_path / "buffer"), range(14, 40)), strict=True):
        assert_same(a, b)


def test_a_file_holds_only_what_is_filled_and_loads_into_a_memmap(tmp_path):
    buffer = buffer_of(column(np.arange(4000).reshape(4, -1)), capacity=50_000, sampler="prioritized")
    buffer.save(path := tmp_path / "new" / "buffer")
    assert path.stat().st_size < 4000 * 8 + 4000
    assert_same(everything(ReplayBuffer.load(path, memmap_path=tmp_path / "disk")), everything(buffer))
    assert (tmp_path / "disk").is_dir()


def test_a_save_waits_for_a_program_that_has_the_old_file_open_for_a_moment(tmp_path):
    """Windows replaces no file that is open, and a virus scanner opens each new one."""
    buffer_of(column(range(3))).save(path := tmp_path / "buffer")
    with path.open("rb") as scanner:
        threading.Timer(0.5, scanner.close).start()
        buffer_of(column(range(6))).save(path)
    assert len(ReplayBuffer.load(path)) == 5


def notes(*values):
    return buffer_of(column(range(len(values) + 1), info={"x": specs.objects(values)}), info_keys="x")


def test_plain_values_need_no_pickle(tmp_path):
    values = ["é\n\ud800", None, 2**70, float("inf"), b"\xff", (1, [2]), {3: {"tuple": 4}}, np.float16(2)]
    values += [np.arange(3, dtype=np.int8), np.array([None, "a"]), np.str_("b"), np.empty((0, 2))]
    notes(*values).save(tmp_path / "buffer")
    assert list(map(repr, everything(ReplayBuffer.load(tmp_path / "buffer")).info["x"])) == list(
        map(repr, values)
    )


def test_other_values_need_an_opt_in_on_both_sides(tmp_path):
    notes("old").save(path := tmp_path / "buffer")
    with pytest.raises(ValueError, match=r"Fraction.*allow_pickle=True"):
        notes(Fraction(1, 3)).save(path)
    assert list(tmp_path.iterdir()) == [path] and ReplayBuffer.load(path).sample(1).info["x"] == ["old"]
    notes(Fraction(1, 3)).save(path, allow_pickle=True)
    with pytest.raises(ValueError, match=r"buffer holds pickles.*allow_pickle=True"):
        ReplayBuffer.load(path)
    assert ReplayBuffer.load(path, allow_pickle=True).sample(1).info["x"] == [Fraction(1, 3)]


def test_a_truncated_damaged_or_foreign_file_is_refused_by_name(tmp_path):
    buffer_of(column([0x1234567, 1, 2])).save(path := tmp_path / "buffer.npz")
    whole = path.read_bytes()
    np.savez(path, x=np.ones(3))
    flipped = whole.replace((0x1234567).to_bytes(8, "little"), bytes(8))
    for data in path.read_bytes(), b"", b"text", flipped, whole[:-1], whole[: len(whole) // 2]:
        path.write_bytes(data)
        with pytest.raises(ValueError, match=re.escape(f"{path} is cut short, damaged, or not a saved")):
            ReplayBuffer.load(path)


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    with zipfile.ZipFile(tmp_path / "buffer", "w") as archive:
        archive.writestr("buffer.json", json.dumps({"format": "briskrl.ReplayBuffer", "version": 999}))
    with pytest.raises(ValueError, match=r"format version 999.*Upgrade"):
        ReplayBuffer.load(tmp_path / "buffer")


def test_a_kill_during_save_leaves_the_previous_save_whole(tmp_path):
    (old := buffer_of(column(range(5)))).save(path := tmp_path / "buffer")
    code = """
import sys, time, numpy as np, briskrl
class Slow:
    def __reduce__(self):
        time.sleep(60)
obs, ones = np.zeros((1, 1, 100_000)), np.ones((1, 1))
buffer = briskrl.ReplayBuffer(1, info_keys=None)
steps = dict(action=ones, reward=ones, terminated=ones, truncated=ones, info={"x": np.array([[Slow()]])})
buffer.add(briskrl.Rollout.from_arrays(obs=obs, next_obs=obs, **steps))
buffer.save(sys.argv[1], allow_pickle=True)
"""
    with subprocess.Popen([sys.executable, "-c", code, path]) as child:
        while sum(file.stat().st_size for file in tmp_path.iterdir()) < 800_000:
            assert child.poll() is None
            time.sleep(0.02)
        child.kill()
    assert_same(everything(ReplayBuffer.load(path)), everything(old))
    old.save(path)
    assert list(tmp_path.iterdir()) == [path]


def part(frames, start, end=None, info=None):
    """A piece of the stream that the fixtures hold."""
    obs = {
        "pixels": np.array([frames[:-1], frames[1:]], np.uint8).T,
        "name": (np.array(frames[1:]).astype(str),),
    }
    rollout = column(
        obs, np.arange(start, start + len(frames) - 2), end=end, stream=7, start=start, info=info
    )
    return replace(rollout, extras={"h": rollout.reward / 2})


@pytest.mark.parametrize(
    ("sampler", "drawn_before_saving"), [("prioritized", [4, 4]), ("without_replacement", [2, 4])]
)
def test_format_1_still_loads_whole(sampler, drawn_before_saving):
    """Never rewrite these files: they stand for those that users have. A new format adds its own."""
    buffer = ReplayBuffer.load(FIXTURES / f"replay-v1-{sampler}.zip")
    assert buffer.sample(2).index.tolist() == drawn_before_saving
    for batch in (buffer.sample(4) for _ in range(9)):
        priority = batch.index if sampler == "prioritized" else np.ones(4)
        assert batch.weight == pytest.approx(priority.min() / priority)
    batch = everything(buffer)
    assert batch.index.tolist() == batch.action.tolist() == [1, 2, 3, 4]
    assert batch.obs["pixels"].tolist() == [[0, 1], [10, 10], [20, 20], [20, 21]]
    assert batch.next_obs["pixels"].tolist() == [[1, 2], [10, 11], [21, 22], [21, 22]]
    assert batch.next_obs["name"][0].tolist() == ["2", "11", "22", "22"]
    assert (batch.reward.tolist(), batch.discount.tolist()) == ([1, 2, 5, 4], [0.5, 0, 0.25, 0.5])
    assert (batch.info["note"].tolist(), batch.info["_note"].tolist()) == (
        [None, "é", None, None],
        [0, 1, 0, 0],
    )
    assert batch.extras["h"].tolist() == [0.5, 1, 1.5, 2]
    buffer.add(part([21, 22, 23], 5))
    assert everything(buffer).reward.tolist() == [2, 5, 6.5, 5]
