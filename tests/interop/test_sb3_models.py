"""`from_sb3` against the real Stable-Baselines3."""

import copy
from functools import partial

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from torch import nn
from toys import Anything

import briskrl
from briskrl import devices, tree

VECTOR = spaces.Box(-2, 2, (3,))
FAR = spaces.Box(np.array([100, -3, 1e6]), np.array([300, -1, 1e6 + 1]), dtype=np.float64)
IMAGE, PLANES = spaces.Box(0, 255, (36, 44, 3), np.uint8), spaces.Box(0, 255, (2, 44, 36), np.uint8)
MIXED = spaces.Dict(
    [("z", VECTOR), ("camera", IMAGE), ("room", spaces.Discrete(3)), ("dials", spaces.MultiDiscrete([2, 3]))]
)
TORQUE, CHOICE = spaces.Box(np.float32([-3, 5]), np.float32([1, 6])), spaces.Discrete(4)
ACTIONS = {"PPO": TORQUE, "A2C": CHOICE, "DQN": CHOICE, "SAC": TORQUE, "TD3": TORQUE, "DDPG": TORQUE}


def make(name, obs_space=VECTOR, action_space=None, policy=None, normalize=None, **options):
    """A model whose weights and biases are all of a size that matters."""
    env = DummyVecEnv([partial(Anything, obs_space, action_space or ACTIONS[name])])
    if normalize is not None:
        env = VecNormalize(env, **normalize)
        env.seed(0)
        env.reset()
        for _ in range(20):
            env.step(np.array([env.action_space.sample()]))
    default = "CnnPolicy" if obs_space in (IMAGE, PLANES) else "MlpPolicy"
    policy = policy or ("MultiInputPolicy" if isinstance(obs_space, spaces.Dict) else default)
    options |= {} if name in ("PPO", "A2C") else {"buffer_size": 64}
    model = getattr(sb3, name)(policy, env, seed=0, device="cpu", **options)
    for weight in model.policy.parameters():
        nn.init.normal_(weight, std=weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.05)
    return model


def observations(space, n=32):
    (space := copy.deepcopy(space)).seed(1)
    batch = tree.map(lambda *rows: np.array(rows), *[space.sample() for _ in range(n)])
    # Stripes, since a network's outputs for noise are nearly all the same.
    stripes = np.random.default_rng(0).integers(0, 2, (n, 2, 1, 1), np.uint8)
    return tree.map(
        lambda x: x * np.resize(stripes.T, (x.shape[1], n)).T[..., None, None] if x.ndim == 4 else x, batch
    )


def seen_by(model, obs):
    return env.normalize_obs(obs) if (env := model.get_vec_normalize_env()) else obs


def assert_same_actions(agent, model, obs):
    expected, _ = model.predict(seen_by(model, obs), deterministic=True)
    assert len(np.unique(expected, axis=0)) > 1
    np.testing.assert_allclose(agent.act_batch(obs), expected, atol=1e-4, rtol=0)


@pytest.fixture(autouse=True)
def _plain_and_on_one_thread(monkeypatch):
    monkeypatch.setenv("BRISKRL_JIT", "0")
    with devices.threads(1):
        yield


CASES = {
    **{name: (name, VECTOR) for name in ACTIONS},
    **{f"{name} on images": (name, IMAGE) for name in ("PPO", "A2C", "DQN", "SAC", "TD3")},
    "channels first": ("PPO", PLANES),
    "images that are not scaled": ("PPO", IMAGE, None, None, None, {"normalize_images": False}),
    "a small image, flattened": ("PPO", spaces.Box(0, 255, (7, 5, 3), np.uint8)),
    "a grid, flattened": ("DQN", spaces.Box(0, 1, (10, 10, 4), bool)),
    "a dict": ("SAC", MIXED),
    "a category": ("DQN", spaces.Discrete(16)),
    "several choices": ("PPO", spaces.MultiBinary(5), spaces.MultiDiscrete([2, 4])),
    "switches": ("A2C", VECTOR, spaces.MultiBinary(3)),
    "wide bounds": ("PPO", VECTOR, spaces.Box(-1000, 100, (2, 2))),
    "VecNormalize": ("PPO", FAR, None, None, {"epsilon": 0.01}),
    "VecNormalize of a key": ("PPO", MIXED, None, None, {"norm_obs_keys": ["z"]}),
    "VecNormalize of rewards": ("TD3", VECTOR, None, None, {"norm_obs": False}),
    "other critics": ("TD3", VECTOR, None, None, None, {"net_arch": {"pi": [5], "qf": [6, 7]}}),
    "other layers": ("PPO", VECTOR, None, None, None, {"net_arch": [5, 6, 7], "activation_fn": nn.ELU}),
}


@pytest.mark.parametrize("case", CASES)
def test_it_gives_the_models_actions_also_after_saving(case, tmp_path):
    arguments = CASES[case]
    model = make(*arguments[:5], policy_kwargs=arguments[5] if len(arguments) > 5 else None)
    agent = briskrl.from_sb3(model)
    assert agent.observation_space == arguments[1]
    assert_same_actions(agent, model, obs := observations(arguments[1]))
    agent.save(tmp_path / "a.safetensors")
    assert_same_actions(briskrl.load(tmp_path / "a.safetensors"), model, obs)


def test_large_images_give_the_models_actions_also_on_hardware_with_bfloat16(monkeypatch, tmp_path):
    monkeypatch.setattr(devices, "has_bfloat16", lambda device: True)
    space = spaces.Box(0, 255, (2, 64, 64), np.uint8)
    agent = briskrl.from_sb3(model := make("PPO", space, policy="CnnPolicy"))
    agent.save(tmp_path / "a.safetensors")
    for each in (agent, briskrl.load(tmp_path / "a.safetensors")):
        assert_same_actions(each, model, observations(space, 8))


def test_the_value_function_and_the_deviation_come_along():
    model = make("PPO", FAR, normalize={}, policy_kwargs={"net_arch": {"pi": [5], "vf": [6, 7]}})
    learner, obs = briskrl.from_sb3(model)._algo.learner, observations(FAR)
    theirs = model.policy.predict_values(torch.tensor(seen_by(model, obs)))
    torch.testing.assert_close(learner.model.value(torch.tensor(obs))[0], theirs[:, 0])
    deviation = learner.model.actor.head.parts[0].log_std.exp() * torch.tensor([2, 0.5])  # half of each range
    torch.testing.assert_close(deviation, model.policy.log_std.exp())
    assert float(learner.returns.sums.scale) == pytest.approx(model.env.normalize_reward(np.array(0.1)) * 10)


@pytest.mark.parametrize("name", ["SAC", "TD3"])
def test_the_critics_come_along_in_the_units_of_the_rewards(name):
    model = make(name, normalize={}, policy_kwargs={"n_critics": 3, "net_arch": [8]})
    algo, obs, action = briskrl.from_sb3(model)._algo, observations(VECTOR), torch.rand(32, 2)
    unit = float(model.env.unnormalize_reward(1.0))
    theirs = torch.cat(model.critic(torch.tensor(seen_by(model, obs)), action), 1).T * unit
    torch.testing.assert_close(algo.learner.q(algo.learner.features(torch.tensor(obs)), action), theirs)
    torch.testing.assert_close(algo.learner.target_q(torch.tensor(obs), action), theirs)
    if name == "SAC":
        assert float(algo.temperature.alpha) == pytest.approx(model.log_ent_coef.exp().item() * unit)


def test_a_trained_model_from_its_files_is_evaluated_and_exported(tmp_path, monkeypatch):
    import gymnasium as gym
    import onnxruntime

    monkeypatch.delenv("BRISKRL_JIT")
    env = VecNormalize(DummyVecEnv([partial(gym.make, "Pendulum-v1")]))
    model = sb3.PPO("MlpPolicy", env, n_steps=64, n_epochs=1, seed=0, device="cpu").learn(64)
    model.save(tmp_path / "model.zip")
    env.save(tmp_path / "statistics.pkl")
    loaded = sb3.PPO.load(tmp_path / "model.zip", device="cpu")
    with pytest.warns(UserWarning, match="trained behind a VecNormalize"):
        briskrl.from_sb3(loaded)
    before = torch.get_rng_state()
    agent = briskrl.from_sb3(loaded, VecNormalize.load(tmp_path / "statistics.pkl", env.venv))
    assert torch.equal(before, torch.get_rng_state())
    assert agent.steps == 64
    assert_same_actions(agent, model, obs := observations(agent.observation_space))
    assert briskrl.evaluate(agent, "Pendulum-v1", 1, workers=0).lengths.tolist() == [200]
    briskrl.export(agent, tmp_path / "a.onnx")
    (action,) = onnxruntime.InferenceSession(tmp_path / "a.onnx").run(None, {"obs": obs})
    np.testing.assert_allclose(
        action, model.predict(env.normalize_obs(obs), deterministic=True)[0], atol=1e-4
    )


def test_without_an_environment_images_have_their_channels_last():
    model = make("DQN", IMAGE)
    model.env = None
    with pytest.warns(UserWarning, match="channels last"):
        assert briskrl.from_sb3(model).observation_space == IMAGE


class OwnExtractor(FlattenExtractor):
    pass


class OwnPolicy(ActorCriticPolicy):
    pass


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"use_sde": True}, "use_sde=True"),
        ({"policy": OwnPolicy}, "policy class OwnPolicy"),
        ({"policy_kwargs": {"features_extractor_class": OwnExtractor}}, "OwnExtractor"),
        ({"policy_kwargs": {"activation_fn": nn.GELU}}, "activation_fn GELU"),
        ({"obs_space": IMAGE, "policy": "MlpPolicy"}, "FlattenExtractor"),
        ({"obs_space": IMAGE, "policy_kwargs": {"features_extractor_kwargs": {"features_dim": 513}}}, "513"),
        (
            {"obs_space": spaces.Dict(action_mask=spaces.MultiBinary(4)), "action_space": CHOICE},
            "action_mask",
        ),
        ({"obs_space": spaces.Discrete(3, start=1)}, "does not start at 0"),
        ({"action_space": spaces.Box(0, 5, (1,), np.int32)}, "does not round"),
        ({"normalize": {"clip_obs": 5.0}}, "clip_obs=5"),
        (
            {"obs_space": spaces.Dict(a=VECTOR, b=VECTOR), "normalize": {"norm_obs_keys": ["a"]}},
            r'obs\["b"\]',
        ),
    ],
)
def test_what_it_cannot_convert_is_refused_by_name(options, named):
    with pytest.raises(ValueError, match=f"cannot convert .*{named}"):
        briskrl.from_sb3(make("PPO", **options))


def test_other_objects_are_refused():
    with pytest.raises(TypeError, match=r"not this str.*PPO\.load"):
        briskrl.from_sb3("model.zip")
    with pytest.raises(TypeError, match=r"not this str.*VecNormalize\.load"):
        briskrl.from_sb3(make("PPO"), "statistics.pkl")
    with pytest.raises(ValueError, match=r"VecNormalize of the shape \(5,\)"):
        briskrl.from_sb3(make("PPO"), make("PPO", spaces.Box(0, 1, (5,)), normalize={}).env)
