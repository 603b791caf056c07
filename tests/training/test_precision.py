"""The setting `precision`: which layers compute in bfloat16, and that everything else stays float32."""

import json
import pickle
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from toys import Anything

import briskrl
from briskrl import devices
from briskrl.nn import Trunk

pytestmark = pytest.mark.filterwarnings("ignore:.*no instructions for bfloat16")
LARGE, SMALL = (gym.spaces.Box(0, 255, (1, side, side), np.uint8) for side in (64, 40))
ACTIONS = gym.spaces.Discrete(3)
QUICK = {"steps": 8, "num_envs": 1, "workers": 0, "progress": False, "eval_every_steps": 0, "device": "cpu"}
PPO = QUICK | {"rollout_steps": 4, "epochs": 1}
DQN = QUICK | {"warmup_steps": 4, "batch_size": 2, "update_every_steps": 4, "updates_per_round": 1}


@pytest.fixture
def hardware(monkeypatch):
    """Says whether the CPU has bfloat16. Where it has not, torch emulates it."""
    return lambda present: monkeypatch.setattr(devices, "has_bfloat16", lambda device: present)


def own_network(obs_space, action_space):
    class Own(torch.nn.Conv2d):
        def forward(self, x):
            return super().forward(x / 255).flatten(1)

    return Own(1, 128, obs_space.shape[1:])


def dtypes(trunk, space):
    """Those of the first convolution's output and of the features."""
    seen, first = [], next(x for x in trunk.modules() if isinstance(x, torch.nn.Conv2d))
    with first.register_forward_hook(lambda module, args, output: seen.append(output.dtype)):
        features, _ = trunk(torch.ones(2, *space.shape, dtype=torch.uint8))
    return seen[0], features.dtype


@pytest.mark.parametrize(
    ("precision", "space", "network", "present", "expected"),
    [
        ("auto", LARGE, None, True, torch.bfloat16),
        ("auto", LARGE, None, False, torch.float32),
        ("auto", SMALL, None, True, torch.float32),
        ("auto", gym.spaces.Box(0, 255, (1, 32, 32), np.uint8), None, True, torch.float32),
        ("auto", LARGE, own_network, True, torch.float32),
        ("bfloat16", LARGE, own_network, False, torch.bfloat16),
        ("float32", LARGE, None, True, torch.float32),
    ],
)
def test_only_the_encoder_computes_in_bfloat16(hardware, precision, space, network, present, expected):
    hardware(present)
    trunk = Trunk(space, ACTIONS, network, precision=precision)
    assert dtypes(trunk, space) == (expected, torch.float32)
    assert not torch.is_autocast_enabled("cpu")


def test_features_in_bfloat16_have_two_digits_of_those_in_float32():
    exact, rough = (Trunk(LARGE, ACTIONS, precision=name) for name in ("float32", "bfloat16"))
    rough.load_state_dict(exact.state_dict())
    obs = torch.randint(256, (4, *LARGE.shape), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    error = (rough(obs)[0] - exact(obs)[0]).norm() / exact(obs)[0].norm()
    assert 0 < error < 4 * 2**-7  # Each of four layers rounds to 8 bits.


def test_a_copy_on_another_machine_follows_that_machines_hardware(hardware):
    hardware(True)
    sent = pickle.dumps(Trunk(LARGE, ACTIONS, precision="auto"))
    hardware(False)
    assert dtypes(pickle.loads(sent), LARGE)[0] == torch.float32


@pytest.mark.parametrize(("algo", "settings"), [("ppo", PPO), ("dqn", DQN)])
def test_a_run_keeps_its_precision_and_an_older_one_stays_float32(hardware, tmp_path, algo, settings):
    hardware(True)
    agent = briskrl.train(algo, partial(Anything, LARGE, ACTIONS), run_dir=tmp_path, **settings)
    assert agent.updates and {x.dtype for x in agent.policy.module.parameters()} == {torch.float32}
    assert dtypes(briskrl.load(tmp_path).policy.module.trunk, LARGE)[0] == torch.bfloat16
    record = json.loads((tmp_path / "run.json").read_text())
    record["rules"]["precision"] = "float32"
    del record["arguments"]["precision"]
    (tmp_path / "run.json").write_text(json.dumps(record))
    assert dtypes(briskrl.load(tmp_path).policy.module.trunk, LARGE)[0] == torch.float32


@pytest.mark.parametrize(
    ("before", "given", "expected"),
    [
        ("float32", {}, torch.float32),
        ("float32", {"precision": "auto"}, torch.bfloat16),
        ("auto", {"precision": "float32"}, torch.float32),
    ],
)
def test_init_keeps_the_agents_precision_and_accepts_another(hardware, before, given, expected):
    hardware(True)
    train = partial(briskrl.train, "ppo", partial(Anything, LARGE, ACTIONS), jit=False, **PPO)
    agent = train(precision=before)
    own = dtypes(agent.policy.module.trunk, LARGE)
    assert dtypes(train(init=agent, **given).policy.module.trunk, LARGE)[0] == expected
    assert dtypes(agent.policy.module.trunk, LARGE) == own


def test_an_encoder_that_a_user_puts_in_place_of_the_built_in_one_stays_float32(hardware):
    hardware(True)
    trunk = Trunk(LARGE, ACTIONS, precision="auto")
    trunk.encoder = own_network(LARGE, ACTIONS)
    assert dtypes(trunk, LARGE)[0] == torch.float32
    trunk.encoder = torch.nn.Flatten()  # It has no weights that would tell its device.
    assert trunk.cpu()(torch.ones(2, *LARGE.shape))[0].shape == (2, 64 * 64)


def test_an_export_is_float32(hardware, tmp_path):
    onnx = pytest.importorskip("onnx")
    hardware(True)
    agent = briskrl.train("ppo", partial(Anything, LARGE, ACTIONS), **PPO)
    briskrl.export(agent, tmp_path / "policy.onnx")
    graph = onnx.load(tmp_path / "policy.onnx").graph
    kinds = {x.type.tensor_type.elem_type for x in graph.value_info}
    assert onnx.TensorProto.FLOAT in kinds and onnx.TensorProto.BFLOAT16 not in kinds
    assert dtypes(agent.policy.module.trunk, LARGE)[0] == torch.bfloat16


def test_bfloat16_is_refused_with_no_encoder_and_warns_with_no_hardware(hardware):
    with pytest.raises(ValueError, match="encoder has no weights"):
        briskrl.train("ppo", "CartPole-v1", precision="bfloat16", **PPO)
    hardware(False)
    with pytest.warns(UserWarning, match="no instructions for bfloat16"):
        briskrl.train("ppo", partial(Anything, SMALL, ACTIONS), precision="bfloat16", **PPO)


def test_bytes_that_go_straight_to_bfloat16_give_what_autocast_makes_of_floats():
    encoder = Trunk(LARGE, ACTIONS).encoder
    images = (torch.arange(2 * 64 * 64) % 256).to(torch.uint8).view(2, *LARGE.shape)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(encoder(images), encoder(images.float()))
