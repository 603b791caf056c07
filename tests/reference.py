"""Plain loops and comparisons that the fast paths must equal."""

import copy
import dataclasses

import gymnasium as gym
import numpy as np
from gymnasium import spaces


@dataclasses.dataclass
class Event:
    name: str
    counts: list


class Wanderer(gym.Env):
    """Observations are random members of any space. The info is irregular, and echoes the action."""

    def __init__(self, observation_space, action_space, length=3):
        self.observation_space, self.action_space = copy.deepcopy((observation_space, action_space))
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.t = 0
        return self.observation_space.sample(), {"fresh": True}

    def step(self, action):
        assert self.action_space.contains(action)
        self.t += 1
        roll = int(self.np_random.integers(6))
        info = {"echo": [action], "roll": roll, "nested": {"t": np.float32(self.t), "mode": "calm"}}
        info |= [
            {},
            {"rare": 1.5},
            {"event": Event("hit", [self.t])},
            {"none": None},
            {"row": np.ones(50)},
            {},
        ][roll]
        over = self.t == self.length
        return (
            self.observation_space.sample(),
            self.np_random.normal(),
            over and roll < 4,
            over and roll > 1,
            info,
        )


def member(space, batch, index):
    """One environment's value out of a batch of a space's values."""
    if isinstance(space, spaces.Dict):
        return {key: member(sub, batch[key], index) for key, sub in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(member(sub, part, index) for sub, part in zip(space, batch, strict=True))
    return np.asarray(batch[index]) if isinstance(space, spaces.Box) else batch[index]


def own_info(info, index):
    keys = [key for key in info if f"_{key}" in info and info[f"_{key}"][index]]
    return {k: own_info(info[k], index) if isinstance(info[k], dict) else info[k][index] for k in keys}


def assert_same(a, b, dtypes=False):
    if isinstance(a, dict):
        assert a.keys() == b.keys()
        for key in a:
            assert_same(a[key], b[key], dtypes)
    elif isinstance(a, tuple | list) or (isinstance(a, np.ndarray) and a.dtype == object):
        assert not dtypes or type(a) is type(b)
        for x, y in zip(a, b, strict=True):
            assert_same(x, y, dtypes and not isinstance(x, np.generic))
    elif isinstance(a, np.ndarray | np.generic):
        np.testing.assert_array_equal(a, b, strict=dtypes)
        assert np.shape(a) == np.shape(b)
    else:
        assert a == b


def assert_replays(rollouts, makers, seed):
    """The valid transitions of each column are what its environment gives alone, under the same actions."""
    for i, make in enumerate(makers):
        env = make()
        obs, first = env.reset(seed=seed + i)[0], True
        for rollout in rollouts:
            for t in np.flatnonzero(rollout.valid[:, i]):
                assert_same(member(env.observation_space, rollout.obs, (t, i)), obs)
                assert rollout.first[t, i] == first
                obs, *outcome, info = env.step(member(env.action_space, rollout.action, (t, i)))
                assert_same(member(env.observation_space, rollout.next_obs, (t, i)), obs)
                assert [rollout.reward[t, i], rollout.terminated[t, i], rollout.truncated[t, i]] == outcome
                assert_same(own_info(rollout.info, (t, i)), info)
                if first := outcome[1] or outcome[2]:
                    obs = env.reset()[0]


def pairs(rollout, column=0):
    valid = rollout.valid[:, column]
    return list(
        zip(rollout.obs[valid, column].tolist(), rollout.next_obs[valid, column].tolist(), strict=True)
    )


ODD_SPACES = spaces.Dict(
    text=spaces.Text(5),
    sequence=spaces.Sequence(spaces.Discrete(3)),
    graph=spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(2)),
    either=spaces.OneOf([spaces.Discrete(2), spaces.Box(0, 1, (2,))]),
    numbers=spaces.Tuple(
        [
            spaces.MultiDiscrete([[2, 3], [4, 5]]),
            spaces.MultiBinary(3),
            spaces.Box(0, 1, ()),
            spaces.Discrete(3, start=-1),
        ]
    ),
)
