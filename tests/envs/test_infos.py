import threading
from multiprocessing.connection import Connection

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from reference import Event, Wanderer, assert_same, own_info
from toys import Counter

from briskrl import Collector, EnvError


class Teller(Counter):
    def __init__(self, tell):
        super().__init__(10**9)
        self.tell = tell

    def step(self, action):
        return *super().step(action)[:4], self.tell(self.t - 1)


def infos_of(*scripts, **options):
    makers = [lambda script=script: Teller(script.__getitem__) for script in scripts]
    with Collector(makers, steps=len(scripts[0]), **{"workers": 0} | options) as collector:
        return next(collector).info


@pytest.mark.parametrize("workers", [0, 2])
def test_keys_that_come_go_and_widen_lose_nothing(workers):
    info = infos_of([{"x": 1}, {}, {"x": 2.5, "y": "a"}], [{}, {"x": 3}, {"y": None}], workers=workers)
    assert info["x"].tolist() == [[1, 0], [0, 3], [2.5, 0]]
    assert info["_x"].tolist() == [[True, False], [False, True], [True, False]]
    assert (info["y"][2].tolist(), info["_y"].sum()) == (["a", None], 2)


VALUES = st.recursive(
    st.booleans()
    | st.integers(-(2**70), 2**70)
    | st.floats(allow_nan=False)
    | st.sampled_from(
        [None, np.float32(0.1), np.uint64(2**64 - 1), np.int8(-1), np.True_, 2**53 + 1, (1, "a"), b"\0"]
    )
    | st.text(max_size=2)
    | st.builds(np.arange, st.sampled_from([0, 1, 2, 40]), dtype=st.sampled_from([np.int16, np.float64]))
    | st.builds(Event, st.just("e"), st.lists(st.integers(), max_size=2)),
    lambda sub: st.dictionaries(st.sampled_from(["a", 1]), sub),
    max_leaves=3,
)


@given(st.lists(st.dictionaries(st.sampled_from("ab"), VALUES), min_size=6, max_size=6))
def test_any_infos_come_back_in_their_own_cell(cells):
    info = infos_of(cells[:3], cells[3:])
    for index, expected in enumerate(cells):
        assert_same(own_info(info, (index % 3, index // 3)), expected)


def test_an_int_too_large_for_a_float_is_not_rounded_beside_one():
    assert infos_of([{"x": 2**53 + 1}, {"x": 0.5}])["x"].ravel().tolist() == [2**53 + 1, 0.5]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_mutable_value_is_recorded_as_it_was_at_its_step(workers):
    seen = []

    def tell(t):
        seen.append(t)
        return {"seen": seen}

    with Collector(lambda: Teller(tell), steps=3, workers=workers) as collector:
        assert next(collector).info["seen"][:, 0].tolist() == [[0], [0, 1], [0, 1, 2]]


@pytest.fixture
def received(monkeypatch):
    """The sizes of the messages that this process takes from workers."""
    sizes, original = [], Connection.recv_bytes

    def counting(self):
        data = original(self)
        sizes.append(len(data))
        return data

    monkeypatch.setattr(Connection, "recv_bytes", counting)
    return sizes


def test_numbers_never_use_the_pipe_and_a_constant_crosses_once(received):
    def tell(t):
        return {
            "t": t,
            "xy": np.full(2, t),
            "text": "x" * 5000,
            "event": Event("y" * 5000, []),
            "skipped": str(t),
        }

    keys = ["t", "xy", "text", "event"]
    with Collector(
        lambda: Teller(tell), lambda obs: [0, 0], steps=20, num_envs=2, workers=1, info_keys=keys
    ) as collector:
        received.clear()
        next(collector)
        assert 10_000 < sum(received) < 12_000
        received.clear()
        info = next(collector).info
        assert received == []
    assert (info["t"][-1, 1], info["text"][-1, 1], "skipped" in info) == (39, "x" * 5000, False)


def test_endless_new_values_do_not_pile_up():
    with Collector(
        lambda: Teller(lambda t: {"text": f"{t:>100000}", "n": t}), steps=30, workers=1
    ) as collector:
        for k in range(8):
            assert [int(text) for text in next(collector).info["text"][:, 0]] == list(
                range(30 * k, 30 * k + 30)
            )
        assert len(collector._source.tables[0]) < 100


def test_a_value_that_cannot_be_pickled_is_named_in_a_worker_and_kept_in_the_caller():
    def make():
        return Teller(lambda t: {"lock": threading.Lock(), "t": t})

    with Collector(make, steps=1, workers=0) as collector:
        assert not next(collector).info["lock"][0, 0].locked()
    with (
        Collector(make, steps=1, workers=1) as collector,
        pytest.raises(EnvError, match=r'info\["lock"\].*info_keys'),
    ):
        next(collector)


def test_nesting_past_32_levels_is_refused():
    def nest(leaf, wrap, depth):
        return leaf if depth == 0 else wrap({"k": nest(leaf, wrap, depth - 1)})

    assert "k" in infos_of([nest(1, dict, 32)])
    loop = {}
    loop["k"] = loop
    for info in (nest(1, dict, 33), loop):
        with pytest.raises(EnvError, match="deeper than 32"):
            infos_of([info])
    with pytest.raises(ValueError, match="deeper than 32"):
        Collector(lambda: Wanderer(nest(spaces.Discrete(2), spaces.Dict, 33), spaces.Discrete(2)), steps=1)
