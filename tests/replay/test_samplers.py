import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from streams import assert_same, buffer_of, column

from briskrl.replay.samplers import SumTree


def prioritized(priorities, **options):
    options = {"capacity": len(priorities), "alpha": 1, "beta": 1} | options
    buffer = buffer_of(column(range(len(priorities) + 1)), sampler="prioritized", **options)
    buffer.update_priorities(range(len(priorities)), priorities)
    return buffer


def frequencies(buffer):
    return (np.unique(buffer.sample(40_000).index, return_counts=True)[1] / 40_000).tolist()


def test_uniform_draws_are_uniform():
    assert frequencies(buffer_of(column(range(8)), capacity=4)) == pytest.approx([0.25] * 4, abs=0.01)


@pytest.mark.parametrize(("priorities", "alpha"), [([1, 3], 1), ([1, 9], 0.5)])
def test_draws_follow_priorities_and_weights_undo_them(priorities, alpha):
    buffer = prioritized(priorities, alpha=alpha)
    assert frequencies(buffer) == pytest.approx([0.25, 0.75], abs=0.01)
    for buffer.beta in 1, 0.5:
        batch = buffer.sample(100)
        assert dict(zip(batch.index, batch.weight, strict=True)) == pytest.approx({0: 1, 1: 3**-buffer.beta})


@pytest.mark.parametrize("alpha", [0, 0.6])
def test_a_priority_of_zero_is_never_drawn(alpha):
    buffer = prioritized([0, 2, 0], alpha=alpha, capacity=100)
    assert set(buffer.sample(1000).index) == {1}
    buffer.update_priorities([1], [0])
    with pytest.raises(ValueError, match="Every transition has priority 0"):
        buffer.sample(1)


def test_new_rows_inherit_a_huge_priority_only_while_its_row_lives():
    buffer = prioritized([1, 1e12, 2])
    buffer.add(column([0, 1]))
    assert frequencies(buffer) == pytest.approx([0.5, 0.5], abs=0.01)
    buffer.update_priorities([3], [1])
    buffer.add(column([0, 1]))
    assert frequencies(buffer) == pytest.approx([0.4, 0.2, 0.4], abs=0.01)


def test_an_update_for_an_overwritten_row_is_ignored():
    buffer = prioritized([1, 1])
    buffer.add(column([0, 1]))
    buffer.update_priorities([0, 1, -1], [1e9, 3, 1e9])
    assert frequencies(buffer) == pytest.approx([0.75, 0.25], abs=0.01)


def test_one_priority_serves_a_whole_sequence():
    buffer = prioritized([1, 1, 1, 1])
    buffer.update_priorities([[0, 2], [1, 3]], [1, 4])
    assert frequencies(buffer) == pytest.approx([0.1, 0.1, 0.4, 0.4], abs=0.01)


@pytest.mark.parametrize(
    ("index", "priority", "message"),
    [
        ([0, 1], [5, -1], "A priority is -1.0"),
        ([0, 1], [5, np.nan], "A priority is nan"),
        ([0, 1], [5, np.inf], "A priority is inf"),
        ([0, 1], [1e308, 1e308], "A priority is 1e"),
        ([0, 1], [[5], [5]], r"priority has shape \(2, 1\)"),
        ([0.0, 1.0], [5, 5], "index is float64"),
        ([0, 2], [5, 5], "has had the index 2"),
    ],
)
def test_a_bad_update_changes_nothing(index, priority, message):
    buffer, twin = prioritized([1, 3]), prioritized([1, 3])
    with pytest.raises(ValueError, match=message):
        buffer.update_priorities(index, priority)
    assert_same(buffer.sample(50), twin.sample(50))


def test_sums_do_not_drift_over_millions_of_updates():
    rng, tree, plain = np.random.default_rng(0), SumTree(1000), np.zeros(1000)
    for _ in range(2000):
        slots, masses = rng.permutation(700), 10 ** rng.uniform(-12, 12, 700) * (rng.random(700) < 0.5)
        for half in slice(350), slice(350, None), slice(None):
            tree.set(slots[half], masses[half])
        plain[slots] = masses
    assert (tree.total, tree.largest) == (pytest.approx(math.fsum(plain), rel=1e-14), plain.max())
    assert plain[tree.find(rng.random(100_000))].all()
    tree.set(np.arange(700), (np.arange(700) == 5) * 1e-30)
    assert tree.total == tree.largest == 1e-30


@given(st.lists(st.integers(0, 3), min_size=1, max_size=80).filter(any))
def test_the_tree_finds_what_a_running_sum_does(masses):
    tree, total = SumTree(len(masses)), sum(masses)
    tree.set(np.arange(len(masses)), np.array(masses, float))
    slots = np.repeat(np.arange(len(masses)), masses)
    assert tree.find((np.arange(total) + 0.5) / total).tolist() == slots.tolist()
    assert tree.find(np.array([0.0, 1.0])).tolist() == [slots[0], slots[-1]]


def test_without_replacement_finishes_an_epoch_before_it_repeats():
    buffer = buffer_of(column(range(11)), sampler="without_replacement")
    batches = [buffer.sample(4).index.tolist() for _ in range(25)]
    assert all(len(set(batch)) == 4 for batch in batches)
    epochs = np.reshape(batches, (10, 10))
    assert (np.sort(epochs) == np.arange(10)).all() and len(np.unique(epochs, axis=0)) == 10
    with pytest.raises(ValueError, match="Cannot draw 11 transitions without replacement from 10"):
        buffer.sample(11)


def test_an_epoch_skips_what_is_overwritten_meanwhile():
    buffer = buffer_of(column(range(11)), capacity=10, sampler="without_replacement")
    assert [len(batch.index) for batch in buffer.epoch(4)] == [4, 4, 2]
    epoch = buffer.epoch(2)
    seen = set(next(epoch).obs)
    buffer.add(column(range(100, 106)))
    assert sorted(obs for batch in epoch for obs in batch.obs) == sorted({5, 6, 7, 8, 9} - seen)
