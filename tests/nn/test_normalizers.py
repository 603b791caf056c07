from dataclasses import replace

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from briskrl import Rollout, jit
from briskrl.nn import ObsNormalizer, ReturnNormalizer


@given(st.lists(st.integers(1, 30), min_size=1, max_size=6))
def test_statistics_are_those_of_all_the_data_however_it_is_batched(sizes):
    data = np.random.default_rng(0).normal([5, -300], [0.5, 20], (sum(sizes) + 2, 2))
    normalizer = ObsNormalizer(spaces.Box(-np.inf, np.inf, (2,), np.float64))
    for batch in torch.from_numpy(data).split([*sizes, 2]):
        normalizer.update(batch)
    expected = (data - data.mean(0)) / data.std(0)
    np.testing.assert_allclose(normalizer(torch.from_numpy(data)), expected, atol=1e-4)


@pytest.mark.parametrize("compiled", [False, True])
def test_statistics_are_exact_for_a_clock_and_for_values_whose_squares_overflow(compiled):
    data = np.random.default_rng(0).normal([1.7e9, 0, 0], [30, 1e20, 1], (40, 3))
    data[20:, 2] *= 1e25  # only after the first batches
    normalizer = ObsNormalizer(spaces.Box(-np.inf, np.inf, (3,), np.float64))
    update = jit(normalizer.update, strict=True) if compiled else normalizer.update
    for batch in torch.from_numpy(data).split(10):
        update(batch)
    expected = (data - data.mean(0)) / data.std(0)
    np.testing.assert_allclose(normalizer(torch.from_numpy(data)), expected, atol=1e-5)


def test_images_and_categories_pass_through_and_outliers_are_clipped():
    space = spaces.Dict(
        x=spaces.Box(-1, 1, ()), n=spaces.Discrete(9), im=spaces.Box(0, 255, (8, 8), np.uint8)
    )
    normalizer = ObsNormalizer(space)
    obs = {"x": torch.tensor([1, 3, 1e6]), "n": torch.arange(3), "im": torch.ones(3, 8, 8, dtype=torch.uint8)}
    normalizer.update(obs, torch.tensor([True, True, False]))
    result = normalizer(obs)
    assert result["x"].tolist() == [-1, 1, 10]
    assert result["n"] is obs["n"]
    assert result["im"] is obs["im"]


def test_rewards_are_scaled_by_running_sums_that_cross_rollouts_but_not_episodes():
    zeros, ends = np.zeros((3, 1)), np.array([[False], [True], [False]])
    arrays = {"obs": zeros, "next_obs": zeros, "action": zeros, "terminated": ends, "truncated": ends}
    one = Rollout.from_arrays(reward=[[4], [2], [8]], **arrays)
    two = replace(one, first=np.array([[False], [False], [True]]))
    normalizer = ReturnNormalizer(gamma=0.5)
    normalizer(one.to("cpu"))
    restored = ReturnNormalizer(gamma=0.5)
    restored.load_state_dict(normalizer.state_dict())
    deviation = np.std([4, 4, 8, 8, 6, 8])
    assert restored(two.to("cpu"))[:, 0].tolist() == pytest.approx(np.array([4, 2, 8]) / deviation)
