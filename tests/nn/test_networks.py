import pickle

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from briskrl.nn import (
    ActionHead,
    ActorCritic,
    ActorPolicy,
    Adam,
    RecurrentCore,
    Trunk,
    choose_device,
    encoder,
    seeded,
)

VECTOR, TWO = spaces.Box(-1, 1, (4,)), spaces.Discrete(2)


def test_categories_are_one_hot_and_parts_are_side_by_side():
    space = spaces.Tuple(
        [
            spaces.Discrete(3, start=5),
            spaces.MultiDiscrete([2, 3]),
            spaces.MultiBinary(2),
            spaces.Box(0, 9, ()),
        ]
    )
    obs = torch.tensor([7]), torch.tensor([[1, 0]]), torch.tensor([[0, 1]]), torch.tensor([2.5])
    assert encoder(space)(obs).tolist() == [[0, 0, 1, 0, 1, 1, 0, 0, 0, 1, 2.5]]


@pytest.mark.parametrize("shape", [(3, 40, 50), (3, 28, 30), (3, 8, 9), (2, 3, 40, 50)])
def test_an_image_gives_the_same_features_channels_first_or_last(shape):
    images = torch.from_numpy(np.random.default_rng(0).integers(0, 256, (2, *shape), np.uint8))
    features = []
    for batch in (images, images.movedim(-3, -1)):
        with seeded(0):
            features.append(encoder(spaces.Box(0, 255, tuple(batch.shape[1:]), np.uint8))(batch))
    torch.testing.assert_close(*features)
    assert features[0].shape in [(2, 512), (2, 128)]


@pytest.mark.parametrize(
    "space",
    [spaces.Text(3), spaces.Sequence(TWO), spaces.Graph(VECTOR, None), spaces.OneOf([TWO, VECTOR])],
    ids=str,
)
def test_a_space_with_no_default_network_is_refused_with_the_remedy(space):
    with pytest.raises(ValueError, match=rf'obs\["odd"\] is a {type(space).__name__}.*network='):
        encoder(spaces.Dict(odd=space, x=VECTOR))


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_memory_is_cleared_at_each_start_for_that_environment_alone(kind):
    with seeded(0):
        core, x = RecurrentCore(kind, 3, 5), torch.randn(4, 2, 3)
    first = torch.tensor([[False, False], [False, False], [True, False], [False, False]])
    state = torch.ones(2, core.state_size)
    outputs = core(x.flatten(0, 1), state, first)[0].view(4, 2, 5)
    afresh, _ = core(x[2:, 0], 0 * state[:1], torch.zeros(2, 1, dtype=bool))
    unbroken, _ = core(x[:, 1], state[:1], torch.zeros(4, 1, dtype=bool))
    torch.testing.assert_close(outputs[2:, 0], afresh)
    torch.testing.assert_close(outputs[:, 1], unbroken)


def model(network=None, actions=VECTOR):
    with seeded(0):
        return ActorCritic(Trunk(VECTOR, actions, network, normalize=True), ActionHead(actions), (8,), "tanh")


def act(policy, obs):
    return policy.act(obs, None, first=np.ones(len(obs), bool), deterministic=True, rng=None)[0]


def test_the_policy_acts_as_the_torch_forward_does_however_the_weights_change():
    actor = model().actor
    policy, obs = ActorPolicy(actor), np.random.default_rng(0).standard_normal((5, 4), np.float32)
    seen = [act(policy, obs)]

    def check():
        seen.append(act(policy, obs))
        np.testing.assert_allclose(seen[-1], policy.module(torch.from_numpy(obs))[0].detach(), atol=1e-6)
        assert not np.allclose(seen[-1], seen[-2])

    Adam(actor.parameters(), 0.01).minimize(actor(torch.from_numpy(obs))[0].sum())
    check()
    actor.trunk.normalizer.update(torch.from_numpy(obs))
    check()
    policy = pickle.loads(pickle.dumps(policy))
    policy.module.load_state_dict(model().actor.state_dict())
    check()


def test_a_users_network_acts_in_eval_mode_and_learns_in_training_mode():
    actor = model(lambda *_: nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout())).actor
    policy, obs = ActorPolicy(actor), np.ones((1, 4), np.float32)
    assert (act(policy, obs) == act(policy, obs)).all()
    assert all(part.training for part in actor.modules())
    assert actor.trunk.encoder[1].num_batches_tracked == 0


class Whole(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.value = value

    def forward(self, obs):
        return {"policy": obs[:, :2], "value": self.value(obs)}


@pytest.mark.parametrize("value", [lambda obs: obs[:, 3], lambda obs: obs[:, 3:]])
def test_a_whole_network_may_give_values_flat_or_as_a_column(value):
    outputs, values = model(lambda *_: Whole(value), TWO)(torch.arange(8.0).view(2, 4))
    assert (outputs.tolist(), values.tolist()) == ([[0, 1], [4, 5]], [3, 7])


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (lambda *_: Whole(lambda obs: obs), r'"value" of shape \[batch, 1\], but the network gave \[3, 4\]'),
        (lambda *_: nn.Flatten(0), r"returned shape \[12\] for a batch of 3"),
        (nn.Linear(4, 4), "makes a torch module from the spaces"),
    ],
)
def test_a_network_that_breaks_the_contract_is_refused(network, message):
    with pytest.raises(ValueError, match=message):
        model(network, TWO)


def test_auto_keeps_small_networks_on_the_cpu_and_moves_the_rest(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    chosen = [choose_device("auto", net).type for net in (model(), nn.Conv2d(1, 1, 1), nn.Linear(800, 800))]
    assert chosen == ["cpu", "cuda", "cuda"]


def test_a_hook_on_a_convolution_keeps_its_output_from_before_the_activation():
    with seeded(0):
        module, kept = encoder(spaces.Box(0, 255, (3, 28, 28), np.uint8)), []
    module.layers[0].register_forward_hook(lambda _, __, output: kept.append(output))
    module(torch.full((1, 3, 28, 28), 200, dtype=torch.uint8))
    assert kept[0].min() < 0
