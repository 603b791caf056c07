"""Actions and observations far from the usual size are learned from, or are named in an error or a warning."""

import collections
import itertools
import math
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stored import PPO, tensors
from toys import Anything

import briskrl
from briskrl.spaces import OneHot

QUICK = {
    "workers": 0,
    "progress": False,
    "device": "cpu",
    "hidden": (16,),
    "jit": False,
    "eval_every_steps": 0,
}
ON = QUICK | {"steps": 1536, "rollout_steps": 16, "epochs": 4, "lr": 2e-2}
OFF = QUICK | {"steps": 400, "warmup_steps": 100, "batch_size": 64, "lr": 1e-2, "lr_schedule": "linear"}
SETTINGS = {
    "ppo": ON,
    "sac": OFF | {"alpha": 0.01},
    "dqn": OFF | {"update_every_steps": 4, "updates_per_round": 1},
}


class Aim(gym.Env):
    """One step, which costs the distance from the action to `best`, in units of `unit`."""

    observation_space = spaces.Discrete(1)

    def __init__(self, space, best, unit):
        self.action_space, self.best, self.unit = space, best, unit

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        assert action in self.action_space
        return 0, -abs(action.item() - self.best) / self.unit, True, False, {}


@pytest.mark.parametrize(
    ("algo", "space", "best", "unit"),
    [
        ("ppo", spaces.Box(10, np.inf, (1,)), 12, 4),
        ("ppo", spaces.Box(-np.inf, -1e9, (1,)), -1.3e9, 4e8),
        ("ppo", spaces.Box(1e9, 5e9, (1,)), 4e9, 2e9),
        ("sac", spaces.Box(1e9, 5e9, (1,)), 4e9, 2e9),
        ("sac", spaces.Box(1.7e9, 1.7e9 + 2, (1,), np.float64), 1.7e9 + 1.5, 1),
    ],
    ids=str,
)
def test_the_best_action_is_found_far_from_zero(algo, space, best, unit):
    options = {"steps": 4096, "lr": 1e-2} if algo == "ppo" else {}
    agent = briskrl.train(algo, partial(Aim, space, best, unit), **SETTINGS[algo] | options)
    assert agent.act(0).item() == pytest.approx(best, abs=unit / 8, rel=0)


def test_finite_bounds_that_count_as_none_are_not_passed_over_in_silence():
    env = partial(Aim, spaces.Box(-1e10, 1e10, (1,)), 0, 1)
    with pytest.warns(UserWarning, match=r"count as infinite.*RescaleAction"):
        assert abs(briskrl.train("ppo", env, steps=32, jit=False, **PPO).act(0)) < 1
    with pytest.raises(ValueError, match=r"finite bounds.*count as infinite"):
        briskrl.train("sac", env, **OFF)


class Sign(gym.Env):
    """Element 1 is `centre` plus or minus about `size`, and the action that names the sign pays 1.

    With `odd`, one observation in 40 has that value there instead.
    """

    action_space = spaces.Discrete(2)

    def __init__(self, centre, size, dtype, odd=None):
        self.centre, self.size, self.odd, self.count = centre, size, odd, itertools.count(1)
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,), dtype)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.right = int(self.np_random.integers(2))
        value = self.centre + (2 * self.right - 1) * self.size * self.np_random.uniform(0.5, 1)
        value = self.odd if self.odd and next(self.count) % 40 == 0 else value
        self.obs = np.array([1, value], self.observation_space.dtype)
        return self.obs, {}

    def step(self, action):
        return self.obs, float(action == self.right), True, False, {}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("algo", "numbers"),
    [
        ("ppo", (1.7e9, 30, np.float64)),
        ("ppo", (1.7e12, 30, np.int64)),
        ("ppo", (0, 1e20, np.float64)),
        ("ppo", (0, 1e20, np.float32)),
        ("dqn", (1.7e9, 30, np.float64)),
        ("dqn", (0, 1e20, np.float64)),
    ],
    ids=str,
)
def test_the_sign_of_a_huge_observation_is_learned_and_stored(algo, numbers, tmp_path):
    env = partial(Sign, *numbers)
    briskrl.train(algo, env, run_dir=tmp_path, **SETTINGS[algo] | ({"steps": 640} if algo == "ppo" else {}))
    assert briskrl.evaluate(briskrl.load(tmp_path), env, 200, workers=0).mean > 0.95


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_an_element_that_stands_for_nothing_by_the_largest_number_is_named(algo, dtype):
    with pytest.raises(briskrl.EnvError, match=r"Environment 0 returned obs\[1\] = \S+e\+30?8, .*flag"):
        briskrl.train(algo, partial(Sign, 0, 1, dtype, np.finfo(dtype).max), **SETTINGS[algo])


@pytest.mark.parametrize(
    ("numbers", "options", "message"),
    [
        ((0, 1, np.float32, 1e10), {}, r"reaches 1e\+10, but also has values a million times smaller"),
        ((1e15, 3, np.float64), {}, "changes only past its 13th digit"),
        ((1.7e9, 30, np.float64), {"normalize_obs": False}, "Pass normalize_obs=True"),
    ],
)
def test_an_element_that_a_network_cannot_resolve_gets_one_warning(numbers, options, message):
    with pytest.warns(UserWarning, match=rf"obs\[1\] .*{message}") as caught:
        briskrl.train("ppo", partial(Sign, *numbers), **ON | options | {"steps": 768, "epochs": 1})
    assert len(caught) == 1


def narrow(env):
    bound = np.float32([9, 1e-9])
    space = spaces.Box(-bound, bound)
    return gym.wrappers.TransformObservation(env, lambda obs: obs[[1, 1]] * bound, space)


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
@pytest.mark.parametrize(
    ("size", "wrappers", "message"),
    [
        (1e-9, [], r"obs varies by only (1\.\d|2)e-09.*TransformObservation"),
        (1, [narrow], r"obs\[1\] varies by only 2e-09"),
        (1, [partial(gym.wrappers.TransformReward, func=lambda x: x / 1e9)], "reward varies by only 1e-09"),
    ],
    ids=["obs", "element", "reward"],
)
def test_values_too_small_to_learn_from_get_one_warning(algo, size, wrappers, message):
    options = SETTINGS[algo] | {"steps": 128, "wrappers": wrappers}
    with pytest.warns(UserWarning, match=message) as caught:
        briskrl.train(algo, partial(Sign, 0, size, np.float32), **options)
    assert len(caught) == 1


def test_a_network_of_ones_own_may_deal_with_such_an_element_itself():
    env, options = partial(Sign, 0, 1, np.float32, 3e38), ON | {"steps": 640, "normalize_obs": False}
    with pytest.warns(UserWarning, match=r"obs\[1\] reaches 3e\+38"):
        agent = briskrl.train("ppo", env, network=lambda *_: torch.nn.Hardtanh(), **options)
    assert briskrl.evaluate(agent, env, 200, workers=0).mean > 0.95


BOX, THREE = spaces.Box(-1, 1, (2,)), spaces.Discrete(3)
FIVES, THREES = spaces.MultiDiscrete([5, 5]), spaces.MultiDiscrete([3, 3])


@pytest.mark.parametrize(
    ("trained", "given", "plays", "resumes"),
    [
        ((BOX, FIVES), (BOX, THREES), False, False),
        ((BOX, THREES), (BOX, FIVES), True, False),
        ((BOX, spaces.Box(0, 10, (2,))), (BOX, BOX), False, False),
        ((BOX, BOX), (BOX, spaces.Box(-2, 2, (2,), np.float64)), True, False),
        ((BOX, BOX), (BOX, spaces.Box(-1, 1, (2,), np.int64)), False, False),
        ((BOX, THREE), (BOX, spaces.Discrete(3, start=1)), False, False),
        ((BOX, spaces.MultiBinary(3)), (BOX, OneHot(3)), False, False),
        ((THREES, THREE), (FIVES, THREE), False, False),
        ((FIVES, THREE), (THREES, THREE), True, False),
        ((spaces.Dict(x=THREE), THREE), (spaces.Dict(x=spaces.Discrete(3, start=-1)), THREE), False, False),
        ((BOX, THREE), (spaces.Box(-5, 9, (2,)), THREE), True, True),
    ],
    ids=str,
)
def test_other_spaces_are_refused_if_an_action_could_be_illegal_or_a_category_unknown(
    trained, given, plays, resumes, tmp_path
):
    agent = briskrl.train("ppo", partial(Anything, *trained), steps=32, run_dir=tmp_path, jit=False, **PPO)
    env, (old, new) = (
        partial(Anything, *given),
        next(x for x in zip(trained, given, strict=True) if repr(x[0]) != repr(x[1])),
    )

    def refusal(call):
        try:
            call()
        except ValueError as error:
            assert f"{old}, but this environment has {new}" in str(error)
            return True
        return False

    assert refusal(lambda: briskrl.evaluate(agent, env, 2, workers=0)) != plays
    if resumes:
        with pytest.warns(UserWarning, match="start afresh"):
            assert briskrl.resume(tmp_path, 64, env, progress=False).steps == 64
    else:
        assert refusal(lambda: briskrl.resume(tmp_path, 64, env, progress=False))


Pair = collections.namedtuple("Pair", "x y")


class ArrayLike:
    def __init__(self, values):
        self.values = values

    def __array__(self, dtype=None, copy=None):
        return np.array(self.values, dtype)


def series(values, index=None):
    return pytest.importorskip("pandas").Series(values, index)


NUMBER = spaces.Box(-9, 9, ())
FORMS = {
    "namedtuple for a Box": (BOX, lambda x: Pair(*x)),
    "namedtuple for a Tuple": (spaces.Tuple([NUMBER, NUMBER]), lambda x: Pair(*x)),
    "OrderedDict": (spaces.Dict(x=NUMBER, y=NUMBER), lambda x: collections.OrderedDict(y=x[1], x=x[0])),
    "Series for a Box": (BOX, series),
    "Series for a Dict": (spaces.Dict(x=NUMBER, y=NUMBER), lambda x: series(x, ["x", "y"])),
    "tensor": (BOX, torch.tensor),
    "__array__": (BOX, ArrayLike),
}


@pytest.mark.filterwarnings("error:.*could not be put back")
@pytest.mark.parametrize("form", FORMS)
def test_observations_in_any_container_resume_exactly(form, tmp_path):
    space, contain = FORMS[form]
    wrappers = [lambda env: gym.wrappers.TransformObservation(env, lambda x: contain(x[:2]), space)]
    options = PPO | {"wrappers": wrappers, "jit": False, "lr_schedule": "constant", "eval_every_steps": 0}
    briskrl.train("ppo", "Pendulum-v1", steps=64, run_dir=tmp_path / "whole", **options)
    briskrl.train("ppo", "Pendulum-v1", steps=32, run_dir=tmp_path / "halves", **options)
    briskrl.resume(tmp_path / "halves", 64, wrappers=wrappers, progress=False)
    assert tensors(tmp_path / "halves") == tensors(tmp_path / "whole")


def test_iql_squashes_its_mean_and_clips_its_log_deviation():
    head = briskrl.algos.IQL(
        BOX, spaces.Box(0, 4, (2,)), briskrl.algos.IQLSettings(hidden=())
    ).policy.module.head
    outputs = torch.tensor([[0.5, 0.0]]).atanh()
    with torch.no_grad():
        head.parts[0].log_std.copy_(torch.tensor([-30.0, 30.0]))
        assert head(outputs)[0][0].tolist() == pytest.approx([3, 2])
        log_prob = head.log_prob(outputs, (torch.tensor([[0.5, 0.0]]),))
    assert log_prob.item() == pytest.approx(5 - 2 - math.log(2 * math.pi))
