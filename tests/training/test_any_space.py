"""Every algorithm, on any spaces that Gymnasium allows, gives only legal actions or refuses them by name."""

import os
import re
import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import HealthCheck, event, given, settings
from hypothesis import strategies as st

import briskrl
from briskrl import specs, tree
from briskrl.algos import ALGORITHMS
from briskrl.spaces import OneHot, bounds

EXAMPLES = int(os.environ.get("SPACE_EXAMPLES", "15"))  # for each algorithm
INTEGERS = [np.int64, np.int32, np.int16, np.int8, np.uint8, np.uint16, np.uint32, np.uint64]
FLOATS = [np.float32, np.float64, np.float16]
SHAPES = [(2,), (), (1,), (2, 3), (1, 1, 1, 1, 2)]
SIZES = [
    0,
    1,
    0.1,
    2,
    10,
    255,
    1e-50,
    1e-7,
    6e4,
    2**24 + 1,
    1e9,
    1e9 + 1,
    5e9,
    1e20,
    2**60 + 1,
    1e35,
    1.7e308,
    np.inf,
]
ENDS = st.sampled_from([sign * size for size in SIZES for sign in (1, -1)])


def mostly(usual, rare):
    return st.integers(0, 11).flatmap(lambda k: rare if k == 11 else usual)


def cast(number, dtype):
    """The nearest value of the dtype."""
    if dtype is np.bool_:
        return number > 0
    if dtype in INTEGERS:
        return int(min(max(number, np.iinfo(dtype).min), np.iinfo(dtype).max))
    most = float(np.finfo(np.float64 if dtype is np.longdouble else dtype).max)
    return number if abs(number) == np.inf else min(max(number, -most), most)


@st.composite
def boxes(draw, ranges=False):
    """With `ranges`, most have two bounds near each other."""
    dtype = draw(mostly(st.sampled_from([*FLOATS, *FLOATS, *INTEGERS, np.bool_]), st.just(np.longdouble)))
    shape = draw(mostly(st.sampled_from(SHAPES), st.sampled_from([(0,), (2, 0), (8, 9), (3, 8, 8), (3000,)])))
    near = st.tuples(ENDS, st.sampled_from([1, 0, 1e-3, 300])).map(lambda pair: (pair[0], sum(pair)))
    ends = mostly(near, st.tuples(ENDS, ENDS)) if ranges else st.tuples(ENDS, ENDS) | near
    pairs = draw(
        st.lists(ends.filter(lambda x: min(x) < np.inf and max(x) > -np.inf), min_size=1, max_size=2)
    )
    low, high = (
        np.resize(np.array([cast(end(x), dtype) for x in pairs], dtype), shape) for end in (min, max)
    )
    return spaces.Box(low, high, shape, dtype)


@st.composite
def categories(draw, shapes):
    dtype, shape = draw(st.sampled_from(INTEGERS)), draw(shapes)
    counts = draw(st.lists(mostly(st.sampled_from([2, 1, 5, 127]), st.just(10**12)), min_size=1, max_size=2))
    counts = [cast(n, dtype) for n in counts]
    start = min(cast(draw(ENDS), dtype), np.iinfo(dtype).max - max(counts))
    if shape is None:
        return spaces.Discrete(counts[0], start=start, dtype=dtype)
    nvec = np.resize(np.array(counts, dtype), shape)
    return spaces.MultiDiscrete(nvec, dtype, start=np.full(shape, start, dtype))


DISCRETE = categories(st.none()) | st.builds(OneHot, st.integers(1, 3))
LEAVES = mostly(
    st.one_of(
        boxes(),
        DISCRETE,
        boxes(),
        categories(mostly(st.sampled_from(SHAPES), st.just((0,)))),
        st.builds(spaces.MultiBinary, st.sampled_from([1, 3, (2, 2)])),
    ),
    st.sampled_from(
        [
            spaces.Box(0, 255, (9, 9), np.uint8),
            spaces.Box(0, 0, (8, 8, 1), np.uint8),
            spaces.Dict(),
            spaces.Tuple([]),
            spaces.Text(3),
            spaces.Sequence(spaces.Discrete(2)),
            spaces.OneOf([spaces.Discrete(2)]),
            spaces.Graph(spaces.Discrete(2), None),
        ]
    ),
)


def nested(parts):
    lists = st.lists(parts, min_size=1, max_size=2)
    return lists.map(spaces.Tuple) | lists.map(
        lambda x: spaces.Dict(dict(zip(["b", "a.x"], x, strict=False)))
    )


SPACES = st.recursive(LEAVES, nested, max_leaves=3)


def member(space, rng):
    """Gymnasium's own `sample` overflows for the widest bounds."""

    def one(leaf):
        if not leaf.numeric or isinstance(leaf.space, spaces.MultiBinary):
            return leaf.space.sample()
        low, high = bounds(leaf.space)
        if leaf.dtype.kind == "f":
            value = rng.normal(0, 3, leaf.shape).astype(leaf.dtype).clip(low, high)
            low, high = value, np.where(abs(high) < np.float64(1e12), high, value)
        return np.where(rng.random(leaf.shape) < 0.5, low, high).astype(leaf.dtype)

    return tree.map(one, specs.of(space))


class Judge(gym.Env):
    def __init__(self, observations, actions):
        self.observation_space, self.action_space = observations, actions

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return member(self.observation_space, self.np_random), {}

    def step(self, action):
        assert self.action_space.contains(action), f"the illegal action {action!r}"
        assert all(np.isfinite(x).all() for x in tree.leaves(action) if isinstance(x, np.ndarray))
        self.t += 1
        return member(self.observation_space, self.np_random), self.np_random.normal(), False, self.t == 3, {}


def reasons(algo, observations, actions):
    """What a refusal of these spaces may say, worked out from the spaces alone."""
    for root, space in {"obs": observations, "action": actions}.items():
        leaves = tree.leaves(specs.of(space))
        if not any(leaf.nbytes for leaf in leaves):
            yield "space .* is empty"
        for leaf in leaves:
            name = re.escape(tree.name(root, leaf.path))
            if not leaf.numeric:
                yield f"{name} is a {type(leaf.space).__name__}"
            elif leaf.dtype.type is np.longdouble:
                yield f"{name} is a Box of long doubles"
            elif not leaf.nbytes:
                yield from [f"{name} is an empty"] * (root == "action")
            else:
                yield from numeric_reasons(algo, root, name, leaf)
    discrete = isinstance(actions, spaces.Discrete | OneHot)
    if (algo in TAKE_DISCRETE and not discrete) or (
        algo in TAKE_BOXES and not isinstance(actions, spaces.Box)
    ):
        yield "needs an action space that is .* For these actions, use"


def numeric_reasons(algo, root, name, leaf):
    low, high = (bound.astype(np.float64) for bound in bounds(leaf.space))
    nearest = abs(np.clip(0, low, high)).max()
    if not isinstance(leaf.space, spaces.Box):
        yield from [f"units for {name}.* of memory"] * bool((high - low).max() > 1e6)
    elif root == "obs":
        furthest = nearest if leaf.dtype.kind == "f" else np.maximum(abs(low), abs(high)).max()
        yield from [f"{name}.* too large to learn from"] * bool(furthest >= 1e19)
    else:
        yield from ["lies beyond"] * bool(leaf.dtype.kind != "f" and nearest >= 2**53)
        yield from ["a Box with finite bounds"] * bool(
            algo in TAKE_BOXES and (high / 2 - low / 2).max() >= 5e8
        )


TAKE_DISCRETE, OFFLINE = ("pqn", "dqn", "rainbow", "discrete_sac"), ("bc", "cql", "iql")
TAKE_BOXES = ("ddpg", "td3", "sac", "redq", "tqc", "cql", "iql")


def options(algo, observations, actions):
    if algo in OFFLINE:
        rng, buffer = np.random.default_rng(0), briskrl.ReplayBuffer(6)

        def policy(obs):
            def batch(leaf, value):
                return value[None] if leaf.numeric else specs.objects([value])

            return tree.map(batch, specs.of(actions), member(actions, rng))

        with briskrl.Collector(Judge(observations, actions), policy, steps=6, seed=0) as collector:
            buffer.add(next(collector))
        return {"steps": 2, "batch_size": 4, "dataset": buffer}
    if algo in (*TAKE_DISCRETE, *TAKE_BOXES) and algo != "pqn":
        return {
            "steps": 12,
            "warmup_steps": 4,
            "update_every_steps": 4,
            "updates_per_round": 1,
            "batch_size": 4,
        }
    return {"steps": 16, "rollout_steps": 4} | ({"epochs": 1} if algo in ("ppo", "pqn") else {})


@pytest.mark.parametrize("algo", ALGORITHMS)
@settings(max_examples=EXAMPLES, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_actions_are_legal_or_the_spaces_are_refused_by_name(algo, data):
    suited = DISCRETE if algo in TAKE_DISCRETE else boxes(ranges=True) if algo in TAKE_BOXES else SPACES
    with warnings.catch_warnings(action="ignore"):  # Gymnasium's own, of bounds that it casts
        observations, actions = data.draw(SPACES), data.draw(mostly(suited, SPACES))
    # One example in about a hundred compiles its steps, which takes seconds.
    jit = "auto" if EXAMPLES > 100 and data.draw(st.integers(0, 99)) == 77 else False
    common = {"num_envs": 2, "workers": 0, "hidden": (4,), "jit": jit, "progress": False, "device": "cpu"}

    def env():
        return Judge(observations, actions)

    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            warnings.simplefilter("error", RuntimeWarning)
            agent = briskrl.train(algo, env, **common, **options(algo, observations, actions))
            assert agent.updates
            for deterministic in (True, False):
                briskrl.evaluate(agent, env, 1, deterministic=deterministic, workers=0)
    except (ValueError, MemoryError, briskrl.EnvError) as error:
        if not any(re.search(x, str(error), re.DOTALL) for x in reasons(algo, observations, actions)):
            raise
        event("refused")
