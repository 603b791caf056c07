import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import distributions

from briskrl import devices, jit, tree
from briskrl.nn import ActionHead, masked
from briskrl.nn.heads import has_mask
from briskrl.spaces import OneHot

SPACES = [
    spaces.Discrete(3, start=-1),
    spaces.MultiDiscrete([[2, 3], [4, 5]], start=[[0, 1], [2, 3]]),
    spaces.MultiDiscrete([200, 200], dtype=np.uint8),
    spaces.MultiBinary((2, 3)),
    OneHot(4),
    spaces.Box(-2, 3, ()),
    spaces.Box(-0.1, 0.1, (2, 2), np.float64),
    spaces.Box(0, np.inf, (2,)),
    spaces.Box(np.finfo(np.float32).min, np.finfo(np.float32).max, (2,)),
    spaces.Box(-3, 7, (2,), np.int32),
    spaces.Box(0.1, 0.1, (2,), np.float64),
    spaces.Box(2**40, 2**40 + 3, (2,), np.int64),
    spaces.Dict(arm=spaces.Box(-1, 1, (2,)), rest=spaces.Tuple([spaces.Discrete(3), OneHot(2)])),
]


@pytest.mark.parametrize("space", SPACES, ids=str)
def test_actions_are_members_of_the_space_compiled_and_plain_alike(space):
    head = ActionHead(space)
    outputs = 3 * np.random.default_rng(0).standard_normal((50, head.size), np.float32)
    with torch.no_grad():
        action, in_torch = (
            devices.to_numpy(call(torch.from_numpy(outputs), np.random.default_rng(1))[0])
            for call in (jit(head, strict=True), head)
        )
    tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6, strict=True), action, in_torch)
    for row in range(50):
        assert space.contains(tree.map(lambda leaf: leaf[row, ...], action))  # noqa: B023


def test_choices_are_drawn_as_often_as_their_probabilities():
    head = ActionHead(spaces.MultiDiscrete([2, 3]))
    outputs = torch.tensor([0.25, 0.75, 0.1, 0.3, 0.6]).log().expand(20_000, 5)
    action, _ = head(outputs, np.random.default_rng(0))
    assert action[:, 0].bincount() / 20_000 == pytest.approx([0.25, 0.75], abs=0.01)
    assert action[:, 1].bincount() / 20_000 == pytest.approx([0.1, 0.3, 0.6], abs=0.01)
    assert head(outputs[:1])[0].tolist() == [[1, 2]]


def test_a_box_is_scaled_to_its_bounds_and_its_sample_is_kept_unclipped():
    head = ActionHead(spaces.Box(10, 20, (1,)), log_std=math.log(0.5))
    assert head(torch.tensor([[-1.0], [0.5], [7.0]]))[0].tolist() == [[10], [17.5], [20]]
    action, extras = head(torch.ones(20_000, 1), np.random.default_rng(0))
    assert action.max() == 20
    assert [x.item() for x in torch.std_mean(extras["sample"][0])] == pytest.approx([0.5, 1], abs=0.01)


def test_log_prob_and_entropy_equal_those_of_torch_distributions():
    space = spaces.Tuple([spaces.Box(-1, 1, (2,)), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(1)])
    head = ActionHead(space, log_std=-0.3)
    outputs = torch.from_numpy(np.random.default_rng(0).standard_normal((6, 9), np.float32))
    box, choices, bits = sample = head(outputs, np.random.default_rng(1))[1]["sample"]
    parts = [
        (distributions.Independent(distributions.Normal(outputs[:, :2], math.exp(-0.3)), 1), box),
        (distributions.Categorical(logits=outputs[:, 2:4]), choices[:, 0]),
        (distributions.Categorical(logits=outputs[:, 4:7]), choices[:, 1]),
        (distributions.Categorical(logits=outputs[:, 7:]), bits[:, 0]),
    ]
    torch.testing.assert_close(head.log_prob(outputs, sample), sum(d.log_prob(x) for d, x in parts))
    torch.testing.assert_close(head.entropy(outputs), sum(d.entropy() for d, _ in parts))


def test_of_2000_actions_only_the_3_allowed_are_drawn():
    head = ActionHead(spaces.Discrete(2000))
    mask = torch.zeros(300, 2000, dtype=torch.int8)
    mask[:, [5, 700, 1999]] = 1
    logits = (-1000.0 * mask).requires_grad_()
    outputs = masked(logits, mask)
    assert set(head(outputs, np.random.default_rng(0))[0].tolist()) == {5, 700, 1999}
    entropy = head.entropy(outputs)
    assert entropy.tolist() == pytest.approx([math.log(3)] * 300)
    assert torch.autograd.grad(entropy.sum(), logits)[0].isfinite().all()


@pytest.mark.parametrize("actions", [spaces.Discrete(4), spaces.Box(-1, 1, (3,))])
def test_a_mask_that_does_not_fit_the_actions_is_refused(actions):
    with pytest.raises(ValueError, match="cannot mask"):
        has_mask(spaces.Dict(action_mask=spaces.MultiBinary(3)), actions)


def test_an_action_that_is_not_numeric_is_refused_by_name():
    with pytest.raises(ValueError, match=r'action\["say"\] is a Text.*TransformAction'):
        ActionHead(spaces.Dict(say=spaces.Text(5)))
