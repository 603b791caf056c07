import random
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import ODD_SPACES, Event, Wanderer, assert_replays, assert_same, pairs
from toys import Counter

import briskrl
from briskrl import Collector
from briskrl.collect.collector import Pauses
from briskrl.spaces import OneHot

FIELDS = [
    "obs",
    "action",
    "reward",
    "next_obs",
    "terminated",
    "truncated",
    "first",
    "valid",
    "info",
    "extras",
]


def collect(env, policy=None, rollouts=1, **options):
    with Collector(env, policy, **{"workers": 0, "seed": 0} | options) as collector:
        return [next(collector) for _ in range(rollouts)]


@pytest.mark.parametrize("end", ["terminated", "truncated", "both"])
def test_an_end_keeps_its_final_observation(end):
    (rollout,) = collect(partial(Counter, 2, end), steps=4)
    assert pairs(rollout) == [(0, 1), (1, 2), (100, 101), (101, 102)]
    assert rollout.first[:, 0].tolist() == [True, False, True, False]
    assert rollout.terminated[:, 0].tolist() == [False, end != "truncated"] * 2
    assert rollout.truncated[:, 0].tolist() == [False, end != "terminated"] * 2


@pytest.mark.parametrize("workers", [0, 2])
def test_one_end_leaves_the_neighbour_untouched(workers):
    (rollout,) = collect([partial(Counter, 2), partial(Counter, 5)], steps=4, workers=workers)
    assert pairs(rollout, 0) == [(0, 1), (1, 2), (100, 101), (101, 102)]
    assert pairs(rollout, 1) == [(0, 1), (1, 2), (2, 3), (3, 4)]


def test_an_episode_that_spans_rollouts_is_counted_once_and_whole():
    one, two, three = collect(partial(Counter, 5), steps=3, rollouts=3)
    assert pairs(two) == [(3, 4), (4, 5), (100, 101)]
    assert [r.episodes.returns.tolist() for r in (one, two, three)] == [[], [5], []]
    assert two.episodes.lengths.tolist() == [5]
    assert [r.start_step[0] for r in (one, two, three)] == [0, 3, 6]
    assert one.stream_id == three.stream_id != collect(Counter, steps=1)[0].stream_id


def test_a_nan_reward_stays_in_its_own_episode():
    rewards = iter([np.nan, 1, 1, 1])
    (rollout,) = collect(
        Counter, steps=4, wrappers=[lambda env: gym.wrappers.TransformReward(env, lambda _: next(rewards))]
    )
    np.testing.assert_array_equal(rollout.episodes.returns, [np.nan, 2])


def test_an_environment_that_reuses_its_array_and_changes_its_action_is_recorded_exactly():
    class Thrifty(Counter):
        action_space = spaces.Box(0, 9, (1,))
        out = np.zeros((), np.float32)

        def observe(self):
            self.out[...] = super().observe()
            return self.out

        def step(self, action):
            action[:] = 9
            return *super().step(action)[:4], {"out": self.out}

    def vandal(obs):
        obs[:] = -1
        return np.ones((1, 1))

    (rollout,) = collect(Thrifty, vandal, steps=4)
    assert pairs(rollout) == [(0, 1), (1, 2), (100, 101), (101, 102)]
    assert rollout.action.ravel().tolist() == [1] * 4
    assert rollout.info["out"].ravel().tolist() == [1, 2, 101, 102]


class Noisy:
    """Uses its state, its generator, and every kind of extra."""

    def initial_state(self, n):
        return np.zeros(n, int)

    def act(self, obs, state, *, first, deterministic, rng):
        age = np.where(first, 0, state + 1)
        extras = {"age": age, "mood": "keen", "notes": {"event": [Event("saw", [int(x)]) for x in age]}}
        return rng.integers(2, size=len(obs)), extras, age


@pytest.mark.parametrize("policy", [None, Noisy()], ids=["random", "stateful"])
def test_rollouts_are_bit_identical_for_any_workers(policy):
    run = partial(collect, "CartPole-v1", policy, rollouts=2, steps=40, num_envs=8, seed=7)
    expected = run(workers=0)
    assert_replays(expected, [partial(gym.make, "CartPole-v1")] * 8, seed=7)
    for workers in (1, 2, 3, "auto"):
        for ours, theirs in zip(run(workers=workers), expected, strict=True):
            for name in FIELDS:
                assert_same(getattr(ours, name), getattr(theirs, name), dtypes=True)


def test_a_policy_keeps_its_state_across_rollouts_and_records_any_extras():
    _, rollout = collect(partial(Counter, 5), Noisy(), rollouts=2, steps=3, num_envs=2)
    assert rollout.extras["age"][:, 1].tolist() == [3, 4, 0]
    assert rollout.extras["mood"].tolist() == [["keen"] * 2] * 3
    assert rollout.extras["notes"]["event"][1, 0] == Event("saw", [4])


LEAVES = st.sampled_from([*ODD_SPACES["numbers"], *list(ODD_SPACES.values())[:3], spaces.Text(4), OneHot(3)])
SPACES = st.recursive(
    LEAVES,
    lambda sub: (
        st.lists(sub, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from("abc"), sub, min_size=1).map(spaces.Dict)
    ),
    max_leaves=4,
)


@settings(max_examples=25)
@given(
    SPACES,
    SPACES,
    st.lists(st.integers(1, 6), min_size=1, max_size=4),
    st.integers(1, 7),
    st.sampled_from([0, 0, 1, 3, "auto"]),
)
def test_the_collector_equals_a_plain_loop(obs_space, action_space, lengths, steps, workers):
    makers = [partial(Wanderer, obs_space, action_space, length) for length in lengths]
    assert_replays(collect(makers, rollouts=3, steps=steps, workers=workers, seed=5), makers, seed=5)


def test_every_odd_space_crosses_workers_under_a_function_policy():
    make, seen = partial(Wanderer, ODD_SPACES, ODD_SPACES), []
    batched = gym.vector.utils.batch_space(ODD_SPACES, 3)

    def policy(obs):
        seen.append(obs["text"].tolist())
        return batched.sample()

    (rollout,) = collect(make, policy, steps=5, num_envs=3, workers=2)
    assert_replays([rollout], [make] * 3, seed=0)
    assert seen == rollout.obs["text"].tolist()


@pytest.mark.parametrize("workers", [0, 1])
def test_large_rollouts_are_the_callers_to_keep_even_as_mere_views(workers):
    make = partial(Wanderer, spaces.Box(0, 255, (600, 400), np.uint8), spaces.Discrete(2))
    expected = [r.obs.copy() for r in collect(make, rollouts=7, steps=4)]
    with Collector(make, steps=4, workers=workers, seed=0) as collector:
        kept = {k: torch.from_numpy(next(collector).obs[1:]) for k in range(7)}
        for _ in range(3):
            next(collector)
    for k, view in kept.items():
        np.testing.assert_array_equal(view, expected[k][1:])


def test_a_loop_that_drops_its_rollouts_takes_turns_with_two_blocks():
    make = partial(Wanderer, spaces.Box(0, 255, (600, 400), np.uint8), spaces.Discrete(2))
    with Collector(make, steps=4) as collector:
        addresses = {rollout.obs.ctypes.data for rollout, _ in zip(collector, range(6), strict=False)}
    assert len(addresses) <= 3


def test_without_copy_a_rollout_is_exact_until_the_next():
    with Collector(Counter, steps=2, copy=False) as collector:
        first = next(collector)
        assert pairs(first) == [(0, 1), (1, 2)]
        second = next(collector)
        assert pairs(second) == [(100, 101), (101, 102)]
        assert np.shares_memory(first.obs, second.obs)


@pytest.mark.parametrize(
    "device",
    ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))],
)
def test_a_module_acts_with_its_live_weights_on_its_device(device):
    make = partial(Wanderer, spaces.Box(0, 1, (3,), np.float64), spaces.Box(-9, 9, (1,)))
    network = torch.nn.Linear(3, 1)
    with Collector(make, network, steps=4, num_envs=2, device=device, store_device=device) as collector:
        for bias in (1, 2):
            torch.nn.init.zeros_(network.weight), torch.nn.init.constant_(network.bias, bias)
            rollout = next(collector)
            assert rollout.action.device.type == rollout.next_obs.device.type == device
            assert rollout.action.flatten().tolist() == [bias] * 8
    assert rollout.info["nested"]["mode"][0, 0] == "calm"


def test_a_lazy_module_is_a_policy():
    network = torch.nn.Sequential(torch.nn.LazyLinear(1), torch.nn.Hardtanh(0.5, 0.5 + 1e-9))
    with briskrl.Collector("Pendulum-v1", network, steps=2, workers=1) as collector:
        assert next(collector).action.ravel().tolist() == [0.5, 0.5]


@pytest.mark.parametrize(("width", "workers", "threads"), [(64, 1, 1), (64, 0, 2), (1_000_000, 1, 2)])
def test_a_light_module_acts_on_one_thread_and_torch_is_left_as_it_was(width, workers, threads):
    network, seen = torch.nn.Linear(3, width), []

    def look(module, inputs, outputs):
        seen.append((torch.get_num_threads(), torch.is_grad_enabled()))
        return outputs[:, :2].argmax(1)

    network.register_forward_hook(look)
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        collect(
            partial(Wanderer, spaces.Box(0, 1, (3,)), spaces.Discrete(2)), network, steps=2, workers=workers
        )
        assert (torch.get_num_threads(), torch.is_grad_enabled()) == (2, True)
    finally:
        torch.set_num_threads(before)
    assert seen == [(threads, False)] * 2


def test_the_policy_can_be_assigned_and_episodes_go_on():
    with Collector(partial(Counter, 9), lambda obs: np.zeros(1, int), steps=2) as collector:
        assert next(collector).action.sum() == 0
        collector.policy = lambda obs: [1]
        rollout = next(collector)
    assert (rollout.action.sum(), pairs(rollout)) == (2, [(2, 3), (3, 4)])


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (0, r"shape \(\), but its space says \(2,\)"),
        (np.zeros((2, 1), int), r"shape \(2, 1\)"),
        ([0.5, 1], "float64 values"),
    ],
)
def test_a_wrong_action_is_refused_and_never_broadcast(action, message):
    with pytest.raises(ValueError, match="The policy returned action with " + message):
        collect(Counter, lambda obs: action, steps=1, num_envs=2)


def test_after_an_error_the_next_rollout_starts_new_streams():
    actions = iter([[0], [0], [0], "bad", [0], [0]])
    with Collector(partial(Counter, 9), lambda obs: next(actions), steps=2) as collector:
        before = next(collector)
        with pytest.raises(ValueError, match="policy returned"):
            next(collector)
        after = next(collector)
    assert pairs(after) == [(100, 101), (101, 102)]
    assert after.first[0] and after.stream_id != before.stream_id


class Moody(Counter):
    """Tells its step in the info, and raises at step `fails_at`."""

    fails_at = None

    def step(self, action):
        assert self.t != self.fails_at
        return *super().step(action)[:4], {"t": self.t}


@pytest.mark.parametrize("culprit", ["policy", 0, 1])
def test_an_error_between_two_rows_leaves_a_shared_pool_usable(culprit, monkeypatch):
    monkeypatch.setattr("briskrl.machine.usable_cores", lambda: 2)

    def policy(obs):
        assert culprit != "policy" or obs[0] != 2
        return [0, 0]

    with Collector(partial(Moody, 9), policy, steps=4, num_envs=2) as collector:
        collector.set_attr("fails_at", [2 if i == culprit else None for i in range(2)])
        with pytest.raises(AssertionError if culprit == "policy" else briskrl.EnvError):
            next(collector)
        collector.set_attr("fails_at", None)
        after = next(collector)
    assert pairs(after, 0) == pairs(after, 1) == [(100, 101), (101, 102), (102, 103), (103, 104)]
    assert after.info["t"].T.tolist() == [[1, 2, 3, 4]] * 2


def test_a_policy_may_call_the_environments_between_two_rows(monkeypatch):
    monkeypatch.setattr("briskrl.machine.usable_cores", lambda: 2)

    def policy(obs):
        return np.array(collector.get_attr("t")) % 2 if obs[0] % 3 else [0, 0]

    with Collector(partial(Moody, 9), policy, steps=6, num_envs=2) as collector:
        rollout = next(collector)
    assert rollout.action.T.tolist() == [[0, 1, 0, 0, 0, 1]] * 2
    assert rollout.info["t"].T.tolist() == rollout.next_obs.T.tolist() == [[1, 2, 3, 4, 5, 6]] * 2


def test_a_state_dict_continues_the_streams_and_a_reset_by_mask_starts_new_ones():
    envs = [Counter(5), Counter(5)]
    with Collector([lambda: envs[0], lambda: envs[1]], Noisy(), steps=3, workers=0, seed=1) as collector:
        collector.set_attr("level", [1, 2])
        next(collector)
        state, inner = collector.state_dict(), [dict(vars(env)) for env in envs]
        expected = next(collector)
    with Collector([partial(Counter, 5)] * 2, Noisy(), steps=3, workers=0) as collector:
        collector.call(lambda env: vars(env).update(inner[0]))
        collector.load_state_dict(state)
        rollout = next(collector)
        assert collector.get_attr("level") == (1, 2)
        collector.reset(mask=[False, True])
        last = next(collector)
    for name in [*FIELDS, "stream_id", "start_step"]:
        assert_same(getattr(rollout, name), getattr(expected, name))
    assert rollout.episodes.returns.tolist() == [5, 5]
    assert (last.obs[0].tolist(), last.start_step.tolist()) == ([101, 200], [6, 0])


def test_a_large_observation_that_a_policy_keeps_as_its_state_is_not_written_over():
    class Differences:
        def initial_state(self, n):
            return np.zeros((n, 20_000), np.float32)

        def act(self, obs, state, *, first, deterministic, rng):
            return [0], {"change": (obs - state)[:, 0]}, obs

    space = spaces.Box(0, np.inf, (20_000,))
    wide = [lambda env: gym.wrappers.TransformObservation(env, lambda x: np.full(20_000, x), space)]
    rollouts = collect(partial(Counter, 9), Differences(), rollouts=4, steps=1, wrappers=wide)
    assert [rollout.extras["change"].item() for rollout in rollouts] == [0, 1, 1, 1]


def test_an_object_action_is_recorded_as_it_was_though_the_policy_reuses_it():
    action = np.zeros(1, np.int64)
    make = partial(Wanderer, spaces.Discrete(2), spaces.Sequence(spaces.Discrete(9), stack=True))
    (rollout,) = collect(make, lambda obs: [np.add(action, 1, out=action)], steps=3)
    assert [x.item() for x in rollout.action[:, 0]] == [1, 2, 3]


def test_a_pool_that_its_owner_has_reset_meanwhile_starts_new_streams():
    with briskrl.make_vec(partial(Counter, 9)) as envs, Collector(envs, steps=2) as collector:
        before = next(collector)
        envs.reset()
        after = next(collector)
    assert pairs(after) == [(200, 201), (201, 202)]
    assert after.first[0] and after.stream_id != before.stream_id


def test_global_state_is_left_alone():
    def state():
        return (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            torch.get_rng_state().tolist(),
            torch.get_num_threads(),
        )

    before = state()
    collect("Pendulum-v1", steps=5, num_envs=2, workers="auto", seed=None)
    assert state() == before


def test_a_rollout_that_cannot_fit_says_what_it_needs():
    make = partial(Wanderer, spaces.Box(0, 255, (1000, 1000), np.uint8), spaces.Discrete(2))
    with pytest.raises(MemoryError, match=r"1,000,000 steps x 2 environments needs 2,000\.\d GB"):
        Collector(make, steps=10**6, num_envs=2, copy=False, workers=0)


def test_a_rollout_becomes_a_tensordict():
    (rollout,) = collect([partial(Counter, 2, "truncated"), partial(Counter, 5)], Noisy(), steps=3)
    data = rollout.to_tensordict()
    assert (data.batch_size, data.names) == ((2, 3), [None, "time"])
    assert data["observation"].tolist() == [[0, 1, 100], [0, 1, 2]]
    assert data["next", "observation"].tolist() == [[1, 2, 101], [1, 2, 3]]
    assert (
        data["next", "truncated"][0].tolist()
        == data["next", "done"][0].tolist()
        == [[False], [True], [False]]
    )
    assert data[0, 1]["notes", "event"] == Event("saw", [1])


def test_from_arrays_keeps_true_successors_and_refuses_an_unmarked_jump():
    arrays = {
        "obs": [[0], [1], [100]],
        "next_obs": [[1], [2], [101]],
        "action": [[0]] * 3,
        "reward": [[1]] * 3,
    }
    rollout = briskrl.Rollout.from_arrays(**arrays, terminated=[[0], [1], [0]], truncated=[[0]] * 3)
    assert pairs(rollout) == [(0, 1), (1, 2), (100, 101)]
    assert rollout.episodes.returns.tolist() == [2]
    with pytest.raises(ValueError, match=r"set truncated\[1, 0\]"):
        briskrl.Rollout.from_arrays(**arrays, terminated=[[0]] * 3, truncated=[[0]] * 3)
    with pytest.raises(ValueError, match=r"terminated has shape \(3,\)"):
        briskrl.Rollout.from_arrays(**arrays, terminated=[0] * 3, truncated=[[0]] * 3)


@pytest.mark.parametrize("workers", [0, 2])
def test_rollouts_with_pauses_and_of_any_length_hold_the_steps_of_single_ones(workers):
    def open_collector():
        return Collector(
            "CartPole-v1", lambda obs: np.full(3, weights[0]), steps=1, num_envs=3, workers=workers, seed=0
        )

    def learn(t=None):
        weights[0] = rng.integers(2)

    def joined(rollouts):
        names = ("obs", "action", "reward", "next_obs", "terminated", "first", "valid")
        return {name: np.concatenate([getattr(x, name) for x in rollouts]).tolist() for name in names}

    results = []
    for lengths in ([1] * 60, [16, 1, 7, 16, 20]):
        weights, rng, rollouts = [0], np.random.default_rng(0), []
        with open_collector() as collector:
            for steps in lengths:
                rollouts.append(collector.take(steps, Pauses(learn, print)) if steps > 1 else next(collector))
                learn()
        assert rollouts[-1].start_step.tolist() == [60 - lengths[-1]] * 3
        results.append((joined(rollouts), np.concatenate([x.episodes.lengths for x in rollouts]).tolist()))
    assert results[0] == results[1]
    assert results[0][1]


def test_the_time_of_a_pause_is_neither_the_environments_nor_the_policys(monkeypatch):
    clock = [0]
    monkeypatch.setattr("briskrl.collect.collector.perf_counter", lambda: clock[0])
    with Collector("CartPole-v1", steps=1, workers=0) as collector:
        collector.take(4, Pauses(lambda t: clock.__setitem__(0, t), print))
    assert (clock, collector.seconds) == ([3], {"env": 0, "policy": 0})


@pytest.mark.parametrize(
    ("second", "dtype"), [(np.float32([3]), np.float32), (np.int64([3]), float), (np.ones((1, 2)), object)]
)
def test_extras_that_change_their_dtype_or_shape_lose_nothing(second, dtype):
    values = [np.float32([0.5]), second]

    class Changing:
        def initial_state(self, n):
            return 0

        def act(self, obs, state, **_):
            return np.zeros(1, int), {"pair": (values[state], {"t": state})}, state + 1

    with Collector(Counter, Changing(), steps=2, workers=0) as collector:
        stacked, rest = next(collector).extras["pair"]
    assert (stacked.dtype, rest["t"].tolist()) == (dtype, [[0], [1]])
    for row, value in zip(stacked, values, strict=True):
        np.testing.assert_array_equal(row[0], value[0])
