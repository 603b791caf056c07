import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from toys import Anything

import briskrl
from briskrl import devices, tree
from briskrl.algos import BC, BCSettings
from briskrl.spaces import OneHot

ACTIONS = spaces.Dict(
    choice=spaces.Discrete(3, start=5),
    dials=spaces.MultiDiscrete([2, 3], start=[-1, 0]),
    lamps=spaces.MultiBinary(2),
    one=OneHot(3),
    pair=spaces.Tuple([spaces.Box(10, 20, (2,)), spaces.Box(-np.inf, np.inf, (1,))]),
)


def teacher(obs):
    choice, bit = obs[:, None], obs[:, None] % 2
    return {
        "choice": 7 - obs,
        "dials": np.hstack([bit - 1, choice]),
        "lamps": np.hstack([bit, 1 - bit]).astype(np.int8),
        "one": np.eye(3, dtype=ACTIONS["one"].dtype)[obs],
        "pair": (np.float32(np.hstack([12 + 3 * choice, 18 - choice])), np.float32(2 * choice - 1)),
    }


def env():
    return Anything(spaces.Discrete(3), ACTIONS)


@pytest.fixture(scope="module")
def dataset():
    buffer = briskrl.ReplayBuffer(30)
    with briskrl.Collector(env(), teacher, steps=30, seed=0) as collector:
        buffer.add(next(collector))
    return buffer


def test_the_compiled_step_clones_every_kind_of_action(dataset):
    options = {"hidden": (), "lr": 0.1, "batch_size": 16, "workers": 0, "eval_every_steps": 0, "jit": True}
    agent = briskrl.train("bc", env, steps=400, dataset=dataset, progress=False, **options)
    for obs in range(3):
        for got, wanted in zip(*map(tree.leaves, (agent.act(obs), teacher(np.array([obs])))), strict=True):
            np.testing.assert_allclose(got, wanted[0], atol=0.1)


def test_the_loss_is_the_negative_log_likelihood(dataset):
    algo = BC(spaces.Discrete(3), ACTIONS, BCSettings(hidden=(), device="cpu"))
    torch.nn.init.zeros_(algo.actor.body[0].weight)
    batch = dataset.sample(8, "cpu")
    # Every choice is uniform, and the three Gaussians are standard, in units of half of a bounded Box.
    bounded, free = devices.to_numpy(batch.action["pair"])
    squares = (((bounded - 15) / 5) ** 2).sum(1) + free[:, 0] ** 2
    expected = math.log(3 * 2 * 3 * 2 * 2 * 3) + 1.5 * math.log(2 * math.pi) + squares.mean() / 2
    assert algo.loss(batch)[0].item() == pytest.approx(expected, rel=1e-5)


def test_memory_is_refused():
    with pytest.raises(ValueError, match="bc does not support recurrent"):
        BC(spaces.Discrete(3), ACTIONS, BCSettings(recurrent="gru"))
