"""The encoder and the defaults that grids and tables get from their spaces."""

import json
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from fixtures.make_runs import grids, grids_at
from gymnasium import spaces
from stored import PPO, QUICK
from torch import nn
from toys import Anything

import briskrl
from briskrl.cli import main
from briskrl.nn import Trunk, encoder, seeded
from briskrl.spaces import is_grid
from briskrl.training import presets

STORED = Path(__file__).parents[1] / "fixtures/agent-v1-grids.safetensors"
DOOR_KEY = "minigrid:MiniGrid-DoorKey-5x5-v0"
VIEW, TWO = spaces.Box(0, 255, (9, 9, 3), np.uint8), spaces.Discrete(2)


@pytest.fixture(autouse=True)
def _plain(monkeypatch):
    monkeypatch.setenv("BRISKRL_JIT", "0")


@pytest.mark.parametrize(
    ("space", "grid"),
    [
        (VIEW, True),
        (spaces.Box(0, 9, (8, 27), np.uint8), True),
        (spaces.Box(0, 1, (4, 10, 10, 6), bool), True),
        (spaces.MultiBinary((8, 8, 111)), True),
        (spaces.Box(0, 255, (7, 7, 20), np.uint8), False),
        (spaces.Box(0, 255, (28, 28), np.uint8), False),
        (spaces.Box(0, 1, (9, 9, 3)), False),
        (spaces.MultiBinary(100), False),
    ],
    ids=str,
)
def test_a_grid_has_8_to_27_bytes_or_booleans_a_side(space, grid):
    assert is_grid(space) == grid


@pytest.mark.parametrize(
    ("shape", "to_channels_first"),
    [
        ((10, 10, 10), lambda x: x.permute(0, 3, 1, 2)),
        ((8, 9, 2), lambda x: x.permute(0, 3, 1, 2)),
        ((3, 8, 9), lambda x: x),
        ((12, 8, 8), lambda x: x),
        ((119, 8, 8), lambda x: x),
        ((9, 8), lambda x: x[:, None]),
        ((4, 8, 8, 2), lambda x: x.permute(0, 1, 4, 2, 3).flatten(1, 2)),
    ],
)
def test_the_encoder_of_a_grid_is_a_convolution_and_a_layer(shape, to_channels_first):
    with seeded(0):
        module, obs = encoder(spaces.Box(0, 1, shape, bool), grids=True), torch.rand(3, *shape) < 0.3
        nn.init.normal_(module.filters.bias)
    kernels = module.filters.weight.view(16, 3, 3, -1).permute(0, 3, 1, 2)
    maps = nn.functional.conv2d(to_channels_first(obs).float(), kernels, module.filters.bias).relu()
    expected = module.dense(maps.permute(0, 2, 3, 1).flatten(1)).relu()
    torch.testing.assert_close(module(obs), expected)


def test_bytes_are_standardised_or_else_give_their_logarithms():
    obs = torch.tensor([1, 5], dtype=torch.uint8).view(2, 1, 1, 1).expand(2, 9, 9, 3)
    for normalize, values in {True: [-1.0, 1.0], False: np.log([2, 6]).tolist()}.items():
        trunk = Trunk(VIEW, TWO, normalize=normalize)
        trunk.normalizer.update(obs)
        expected = trunk.encoder(torch.tensor(values).view(2, 1, 1, 1).expand(obs.shape))
        torch.testing.assert_close(trunk(obs)[0], expected)


def test_a_users_network_gets_a_small_image_as_bytes_and_with_the_defaults_for_images():
    class Bytes(nn.Module):
        def forward(self, x):
            assert x.dtype == torch.uint8
            return x.flatten(1) / 255

    options = {"steps": 1, "network": lambda *_: Bytes()} | PPO
    (run,) = briskrl.train_iter("ppo", partial(Anything, VIEW, TWO), **options)
    assert run.settings.lr == presets.SPACE_DEFAULTS["ppo"]["images"]["lr"]


@pytest.mark.parametrize(
    ("algo", "space", "kind"),
    [
        ("ppo", spaces.Dict(view=VIEW, direction=TWO), "grids"),
        ("ppo", spaces.Dict(view=VIEW, camera=spaces.Box(0, 255, (64, 64, 3), np.uint8)), "images"),
        ("dqn", spaces.Tuple([TWO, TWO]), "discrete observations"),
        ("dqn", spaces.Dict(obs=TWO, action_mask=spaces.MultiBinary(2)), "discrete observations"),
        ("dqn", spaces.Dict(cell=TWO, speed=spaces.Box(0, 1)), None),
    ],
)
def test_the_parts_of_an_observation_choose_the_defaults(algo, space, kind):
    assert presets.for_spaces(algo, space, spaces.Box(0, 1)) == presets.SPACE_DEFAULTS[algo].get(kind, {})


def test_a_stored_agent_keeps_its_older_encoders_also_through_init_and_a_resume(tmp_path):
    def actions(agent):
        return [agent.act(grids_at(x)) for x in range(8)]

    expected = json.loads(STORED.with_suffix(".json").read_text())
    np.testing.assert_allclose(actions(briskrl.load(STORED)), expected, rtol=0, atol=1e-6)
    options = {"init": STORED, "freeze": ("encoder",), "run_dir": tmp_path, "lr": 0.0}
    briskrl.train("ppo", grids, steps=32, **options, **PPO)
    briskrl.resume(tmp_path, 64, grids, progress=False)
    np.testing.assert_allclose(actions(briskrl.load(tmp_path)), expected, rtol=0, atol=1e-6)


def test_minigrids_mission_is_refused_with_a_remedy_that_works(tmp_path, capsys):
    import minigrid  # noqa: F401

    command = ["train", "ppo", DOOR_KEY, "--run-dir", str(tmp_path), "--steps=8", "--workers=0", "--quiet"]
    command += ["--rollout-steps=2", "--env-kwargs", '{"agent_view_size": 9, "max_steps": 2}']
    assert main(command) == 1
    remedy = capsys.readouterr().err.partition("on the command line ")[2].partition(". ")[0]
    assert not main(command + remedy.split())
    assert briskrl.load(tmp_path).observation_space == VIEW


def test_another_text_is_refused_with_the_keys_to_keep():
    with pytest.raises(ValueError, match=r"FilterObservation\(env, \['view'\]\)"):
        encoder(spaces.Dict(view=VIEW, mission=spaces.Text(5)))


def test_minatar_trains_by_its_id_with_stacked_frames_in_the_replay_buffer():
    import minatar  # noqa: F401

    stacked = partial(gym.wrappers.FrameStackObservation, stack_size=2)
    options = {"wrappers": [stacked], "frame_stack": 2, "warmup_steps": 16, "batch_size": 4}
    agent = briskrl.train("dqn", "MinAtar/Breakout-v1", steps=48, **options, **QUICK)
    assert agent.updates
    assert agent.policy.module.trunk.encoder.channels == 2 * 4


def test_a_program_that_counts_on_flattened_booleans_still_gets_them():
    obs = torch.rand(2, 10, 10, 4) < 0.3
    assert torch.equal(encoder(spaces.Box(0, 1, (10, 10, 4), bool))(obs), obs.flatten(1).float())
