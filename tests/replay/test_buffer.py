import os
import subprocess
import sys
import threading
import tracemalloc
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch
from streams import assert_same, buffer_of, column, everything
from toys import Counter

from briskrl import Collector, ReplayBuffer, tree
from briskrl.replay.batch import split


@pytest.mark.parametrize(
    ("end", "targets"), [("truncated", [4, 6]), ("terminated", [2, 2]), ("both", [2, 2])]
)
def test_n_step_targets_stop_at_an_end(end, targets):
    ended = column([0, 1, 8], [1, 2], end=end, stream=1)
    batch = everything(buffer_of(ended, column([100, 101], stream=1, start=2), n_step=3, gamma=0.5))
    assert (batch.reward + batch.discount * batch.next_obs).tolist()[:2] == targets


def test_nothing_reads_across_the_write_position():
    batch = everything(buffer_of(column(range(7), range(1, 7)), capacity=4, n_step=3, gamma=0.5))
    assert batch.reward.tolist() == [6.25, 8, 8, 6]
    assert batch.discount.tolist() == [0.125, 0.125, 0.25, 0.5]
    assert batch.next_obs.tolist() == [5, 6, 6, 6]


@pytest.mark.parametrize(("stream", "start", "reached"), [(1, 2, 3), (2, 2, 2), (1, 3, 2), (1, 0, 2)])
def test_only_a_rollout_that_continues_its_stream_is_joined_to_it(stream, start, reached):
    parts = (
        column([0, 1, 2], stream=1),
        column([50, 51], stream=9),
        column([2, 3], stream=stream, start=start),
    )
    assert everything(buffer_of(*parts, n_step=3)).next_obs.tolist() == [reached, reached, 51, 3]


def test_a_step_that_is_not_valid_is_left_out_and_never_bridged():
    skipped = replace(column([1, 2], stream=1, start=1), valid=np.zeros((1, 1), bool))
    batch = everything(
        buffer_of(column([0, 1], stream=1), skipped, column([2, 3], stream=1, start=1), n_step=2)
    )
    assert (batch.obs.tolist(), batch.next_obs.tolist()) == ([0, 2], [1, 3])


def test_a_stream_stays_open_while_hundreds_of_others_come_and_go():
    others = [column([0, 0]) for _ in range(300)]
    parts = column([0, 1], stream=1), *others, column([1, 2], stream=1, start=1)
    assert everything(buffer_of(*parts, capacity=400, n_step=2)).next_obs[0] == 2


def test_stacked_frames_end_in_the_true_final_stack():
    def make():
        return gym.wrappers.FrameStackObservation(Counter(2, "truncated"), 3)

    with Collector(make, steps=3, workers=0, copy=False) as collector:
        batch = everything(buffer_of(next(collector), frame_stack=3))
    assert batch.obs.tolist() == [[0, 0, 0], [0, 0, 1], [100, 100, 100]]
    assert batch.next_obs.tolist() == [[0, 0, 1], [0, 1, 2], [100, 100, 101]]


def test_a_real_collectors_transitions_come_back_exactly():
    buffer, seen = ReplayBuffer(150, frame_stack=4), []
    stack = [lambda env: gym.wrappers.FrameStackObservation(env, 4)]
    with Collector(
        "CartPole-v1", steps=7, num_envs=3, workers=0, seed=0, copy=False, wrappers=stack
    ) as collector:
        for _ in range(20):
            buffer.add(rollout := next(collector))
            seen.append(
                [x.copy() for x in (rollout.obs, rollout.action, rollout.next_obs, rollout.terminated)]
            )
    batch = everything(buffer)
    assert batch.terminated.any()
    stored = batch.obs, batch.action, batch.next_obs, batch.terminated
    for ours, parts in zip(stored, zip(*seen, strict=True), strict=True):
        np.testing.assert_array_equal(ours, np.concatenate(parts).reshape(-1, *ours.shape[1:])[-150:])


def test_ten_thousand_atari_steps_take_about_71_megabytes():
    frames = np.random.default_rng(0).integers(256, size=(201, 84, 84), dtype=np.uint8)
    stacks = frames[(np.arange(201)[:, None] + np.arange(-3, 1)).clip(0)]
    episode = column(stacks, end="truncated")
    buffer_of(episode, capacity=200, frame_stack=4)  # Compiling is not to be counted.
    tracemalloc.start()
    buffer = buffer_of(*[episode] * 120, capacity=10_000, frame_stack=4)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert 70.5e6 < held < 74e6
    batch = buffer.sample(64)
    np.testing.assert_array_equal(batch.next_obs, stacks[batch.action + 1])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux caps a process's data")
def test_a_memmap_larger_than_the_memory_cap_fills_and_samples(tmp_path):
    code = """
import resource, sys, numpy as np, psutil
from briskrl import ReplayBuffer, Rollout
def fill(capacity, **options):
    buffer, no = ReplayBuffer(capacity, **options), np.zeros((50, 1), bool)
    for start in range(0, capacity, 50):
        ids = np.arange(start, start + 51, dtype=np.int32)[:, None]
        obs = ids[..., None].repeat(10_000, 2)
        steps = dict(action=ids[:-1], reward=ids[:-1], terminated=no, truncated=no)
        buffer.add(Rollout.from_arrays(obs=obs[:-1], next_obs=obs[1:], **steps))
    batch = buffer.sample(64)
    assert len(buffer) == capacity and (batch.next_obs == batch.action[:, None] + 1).all()
fill(50)
cap = psutil.Process().memory_info().data + 60_000_000
resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
fill(cap // 40_000 // 50 * 50 + 500, storage="memmap", path=sys.argv[1])
try:
    fill(10_000)
except MemoryError as error:
    print(error)
"""
    env = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # Each thread's buffer would raise the cap.
    done = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True, env=env)
    assert done.returncode == 0, done.stderr
    assert "another 400.0 MB" in done.stdout and "memmap" in done.stdout
    assert not list(tmp_path.iterdir())


def test_sequences_from_a_wrapped_buffer_are_consecutive_steps_of_one_episode():
    buffer = ReplayBuffer(90, seed=0)
    with Collector([lambda: Counter(3), lambda: Counter(7, "truncated")], steps=5, workers=0) as collector:
        for _ in range(23):
            buffer.add(next(collector))
    batch = buffer.sample(200, sequence=4)
    assert batch.obs.shape == batch.index.shape == batch.weight.shape == (4, 200)
    assert (np.diff(batch.obs, axis=0) == 1).all() and (batch.next_obs == batch.obs + 1).all()
    assert (batch.index % 2 == 1).all() and set(batch.obs[0] % 100) == {0, 1, 2, 3}


def test_short_episodes_are_padded_only_on_request():
    buffer = buffer_of(column([0, 1, 2], end="terminated"))
    with pytest.raises(ValueError, match=r"no stored episode with 3 steps.*pad=True"):
        buffer.sample(64, sequence=3)
    batch = buffer.sample(1, sequence=3, pad=True)
    assert [x[:, 0].tolist() for x in (batch.obs, batch.index, batch.weight)] == [
        [0, 1, 1],
        [0, 1, -1],
        [1, 1, 0],
    ]


def test_sequences_show_an_episodes_start_as_often_as_its_end():
    starts = buffer_of(column(range(10), end="terminated")).sample(2000, sequence=8).obs[0]
    assert starts.mean() == pytest.approx(0.5, abs=0.05)


def check_device(device, prefetch):
    obs = {"x": np.arange(9.0), "text": np.array(list("abcdefghi"), object)}
    arrays, tensors = (buffer_of(column(obs), sampler="prioritized", prefetch=prefetch) for _ in range(2))
    for _ in range(3):
        expected, batch = arrays.sample(4), tensors.sample(4, device)
        assert batch.obs.pop("text").tolist() == expected.obs.pop("text").tolist()
        del batch.next_obs["text"], expected.next_obs["text"]
        assert {leaf.device.type for leaf in tree.leaves(vars(batch))} == {device}
        assert batch.reward.dtype == batch.discount.dtype == batch.weight.dtype == torch.float32
        tree.map(lambda a, b: np.testing.assert_allclose(a.cpu(), b, 1e-6), vars(batch), vars(expected))
        arrays.update_priorities(expected.index, expected.obs["x"] + 1)
        tensors.update_priorities(batch.index, (batch.obs["x"] + 1).float().requires_grad_())


@pytest.mark.parametrize("prefetch", [False, True])
def test_batches_as_tensors(prefetch):
    check_device("cpu", prefetch)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("prefetch", [False, True])
def test_batches_on_cuda(prefetch):
    check_device("cuda", prefetch)


@pytest.mark.parametrize("device", [None, "cpu"])
def test_the_parts_of_a_split_batch_are_its_consecutive_rows(device):
    obs = {"x": (np.arange(18.0).reshape(9, 2), np.arange(9)), "text": np.array(list("abcdefghi"), object)}
    whole = buffer_of(column(obs)).sample(6, device)
    expected = [tree.map(lambda leaf, i=i: leaf[i : i + 2].tolist(), vars(whole)) for i in (0, 2, 4)]
    assert [tree.map(lambda leaf: leaf.tolist(), vars(part)) for part in split(whole, 3)] == expected


def test_a_rollout_of_tensors_is_stored_like_one_of_arrays():
    rollout = column([0.5, 1.5, 2.5], end="truncated")
    assert_same(everything(buffer_of(rollout.to("cpu"))), everything(buffer_of(rollout)))


def test_a_prefetched_batch_is_the_one_that_the_previous_call_could_have_drawn():
    threads = threading.active_count()
    plain, ahead = (buffer_of(column(range(9)), capacity=8, prefetch=on) for on in (False, True))
    assert_same(plain.sample(4), ahead.sample(4))
    for start in range(10, 200, 10):
        expected = plain.sample(4)
        for buffer in plain, ahead:
            buffer.add(column(range(start, start + 9)))
        assert_same(expected, ahead.sample(4))
    assert ahead.sample(7).obs.shape == (7,)
    assert threading.active_count() <= threads + 1


def test_ctrl_c_at_any_line_of_add_stores_all_of_the_rollout_or_none():
    def build():
        return buffer_of(
            column(range(4), stream=1), capacity=4, sampler="prioritized", info_keys="x", n_step=2
        )

    def interrupt(frame, event, _):
        if event == "line" and frame.f_code.co_name != "add" and next(countdown, None) is None:
            raise KeyboardInterrupt
        return interrupt if "briskrl" in frame.f_code.co_filename else None

    def contents(buffer):
        buffer.add(column([50, 51]))
        batch = everything(buffer)
        return [x.tolist() for x in (batch.obs, batch.action, batch.next_obs, batch.reward)]

    rollout, whole, tracer = column([3, 4, 5], stream=1, start=3, info={"x": [1, 2]}), build(), sys.gettrace()
    whole.add(rollout)
    outcomes, seen = [contents(build()), contents(whole)], []
    for lines in range(0, 10_000, 2):
        buffer, countdown = build(), iter(range(lines))
        try:
            sys.settrace(interrupt)
            buffer.add(rollout)
            break
        except KeyboardInterrupt:
            seen.append(outcomes.index(contents(buffer)))
        finally:
            sys.settrace(tracer)
    assert set(seen) == {0, 1}


def test_threads_may_add_and_sample_at_once():
    buffer = buffer_of(column(range(9)), capacity=16)
    adder = threading.Thread(target=lambda: [buffer.add(column(range(i, i + 9))) for i in range(500)])
    adder.start()
    batches = [buffer.sample(16) for _ in range(500)]
    adder.join()
    assert all((batch.next_obs == batch.obs + 1).all() for batch in batches)


@pytest.mark.parametrize(
    ("storage", "error"), [("array", MemoryError), ("list", MemoryError), ("memmap", OSError)]
)
def test_a_capacity_that_cannot_fit_says_what_it_needs(storage, error):
    buffer = ReplayBuffer(10**12, storage=storage)
    with pytest.raises(error, match=r"needs 1,060,000\.0 GB.*memmap"):
        buffer.add(column(np.zeros((2, 1000), np.uint8)))
    assert len(buffer) == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"obs_rows": np.zeros((3, 1, 2), int)},
            r"obs as int64 of shape \(2,\), but the buffer holds int64 of shape \(\)",
        ),
        ({"obs_rows": {"x": np.zeros((3, 1), int)}}, r'has obs\["x"\], but the buffer holds obs'),
        ({"action": np.zeros((2, 1))}, "action as float64"),
        ({"action": np.zeros((1, 1), int)}, r"action has shape \(1, 1\)"),
        ({"extras": {}}, "extras_keys names 'h'"),
        ({"info": {"new": np.zeros((2, 1)), "short": np.zeros(2)}}, r'info\["short"\] has shape'),
        ({"terminated": np.ones((2, 1), bool)}, r"must begin with \(2,\)"),
        ({"valid": np.ones((1, 1), bool)}, "valid is bool of shape"),
        ({"start_step": np.zeros(2, int)}, "start_step is int64 of shape"),
        ({"reward": np.ones((2, 1, 3))}, "reward is float64 of shape"),
    ],
)
def test_a_refused_rollout_leaves_the_buffer_as_it_was(change, message):
    first, second = (
        replace(column(range(start, start + 3), stream=1, start=start), extras={"h": np.ones((2, 1))})
        for start in (0, 2)
    )
    buffer, twin = (buffer_of(first, capacity=3, n_step=2, extras_keys="h", info_keys=None) for _ in range(2))
    with pytest.raises(ValueError, match=message):
        buffer.add(replace(second, **change))
    assert_same(everything(buffer), everything(twin))
    buffer.add(second)
    assert everything(buffer).next_obs.tolist() == [3, 4, 4]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ReplayBuffer(0), "capacity must be"),
        (lambda: ReplayBuffer(9, storage="mmap"), "Did you mean 'memmap'"),
        (lambda: ReplayBuffer(9, sampler="prioritised"), "Did you mean 'prioritized'"),
        (lambda: ReplayBuffer(9, gamma=np.nan), "gamma must be"),
        (lambda: ReplayBuffer(9, path="here"), 'storage="memmap"'),
        (lambda: ReplayBuffer(9).sample(1), "empty"),
        (lambda: next(ReplayBuffer(9).epoch(1)), "empty"),
        (lambda: buffer_of(column([0, 1])).sample(0), "batch_size must be"),
        (lambda: buffer_of(column([0, 1])).sample(1, "gpu"), "Unknown device"),
        (lambda: buffer_of(column(np.zeros((2, 8, 8, 4))), frame_stack=4), r"obs is \(8, 8, 4\)"),
    ],
)
def test_bad_arguments_are_refused_by_name(call, message):
    with pytest.raises(ValueError, match=message):
        call()
