from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from streams import buffer_of, column, everything
from toys import Counter

from briskrl import Collector

ABSENT = object()
VALUES = [ABSENT, True, 3, 2**60 + 1, 0.1, np.float32(0.5), "text", None, np.arange(2), np.ones(3), {"a": 1}]
VALUES += [{"b": {"c": 0.5}}, {"a": "x"}]


def as_info(value):
    if isinstance(value, dict):
        return {key: as_info(sub) for key, sub in value.items() if sub is not ABSENT}
    return np.array([value])


def unbatch(info, row):
    if not isinstance(info, dict):
        return info[row]
    return {key: unbatch(info[key], row) for key in info if key[0] != "_" and info[f"_{key}"][row]}


def exactly(value):
    """Python's numbers compare without rounding, where NumPy's do not."""
    if isinstance(value, dict):
        return {key: exactly(sub) for key, sub in value.items()}
    return np.asarray(value).tolist()


@pytest.mark.parametrize("storage", ["array", "memmap", "list"])
@given(st.lists(st.sampled_from(VALUES), min_size=1, max_size=6))
def test_no_value_is_lost_as_a_key_comes_goes_and_changes_type(storage, values):
    infos = [{} if value is ABSENT else {"x": value} for value in values]
    rollouts = [column([0, 1], info=as_info(info)) for info in infos]
    batch = everything(buffer_of(*rollouts, capacity=4, storage=storage, info_keys=["x"]))
    assert [exactly(unbatch(batch.info, row)) for row in range(len(batch.obs))] == list(
        map(exactly, infos[-4:])
    )


def test_a_collectors_infos_keep_their_rows_and_masks():
    class Chatty(Counter):
        def step(self, action):
            *outcome, _ = super().step(action)
            return *outcome, {"unwanted": 1} | {1: {"score": 1}, 3: {"score": 1.5, "note": "hi"}}.get(
                self.t, {}
            )

    with Collector(lambda: Chatty(4), steps=1, workers=0) as collector:
        info = everything(buffer_of(*(next(collector) for _ in range(4)), info_keys=["score", "note"])).info
    assert [unbatch(info, row) for row in range(4)] == [{"score": 1}, {}, {"score": 1.5, "note": "hi"}, {}]


def test_info_and_extras_are_the_first_steps():
    rollout = replace(column(range(4), info={"t": [0, 1, 2]}), extras={"h": np.arange(3)[:, None]})
    batch = everything(buffer_of(rollout, n_step=3, info_keys=None, extras_keys=None))
    assert batch.info["t"].tolist() == batch.extras["h"].tolist() == [0, 1, 2]
