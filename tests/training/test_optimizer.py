"""How a run records, resumes and loads the setting `optimizer`."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import pytest
import torch
from stored import PPO, QUICK, Crash, crash_at, tensors, weights

import briskrl
from briskrl import algos
from briskrl.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:The run goes on without its callback")
OPTIONS = {"steps": 96, "checkpoint_every_steps": 32, "jit": False}
SAC = QUICK | {"warmup_steps": 16, "update_every_steps": 16, "updates_per_round": 2, "batch_size": 8}
FLAGS = [
    "--workers",
    "0",
    "--hidden",
    "8",
    "--num-envs",
    "2",
    "--rollout-steps",
    "16",
    "--steps",
    "32",
    "--quiet",
]
OWN_FILE = """
import pathlib, torch

pathlib.Path(__file__).with_name("imported").touch()

def make(parameters, lr):
    return torch.optim.RMSprop(parameters, lr=lr, alpha=0.5)
"""
resume = partial(briskrl.resume, progress=False)


def two_groups(parameters, lr):
    first, *rest = parameters
    return torch.optim.NAdam([{"params": [first], "lr": lr / 2}, {"params": rest}], lr=lr)


def train(folder, algo="ppo", **options):
    settings = (SAC if algo == "sac" else PPO) | OPTIONS | options
    return briskrl.train(algo, "Pendulum-v1", run_dir=folder, **settings)


def record(folder):
    return json.loads((folder / "run.json").read_text())


@pytest.fixture
def own_file(tmp_path):
    (file := tmp_path / "mine.py").write_text(OWN_FILE)
    return file


@pytest.mark.parametrize("algo", ["ppo", "sac"])
@pytest.mark.parametrize(("optimizer", "again"), [(torch.optim.AdamW, False), (two_groups, True)])
def test_a_resumed_run_ends_as_an_unbroken_one_and_loads_without_it(algo, optimizer, again, tmp_path):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    agent = train(whole, algo, optimizer=optimizer)
    with pytest.raises(Crash):
        train(broken, algo, optimizer=optimizer, callback=crash_at(64))
    resume(broken, **{"optimizer": optimizer} if again else {})
    assert tensors(broken) == tensors(whole)
    assert any(name.endswith("exp_avg_sq") for name in tensors(whole))
    assert weights(briskrl.load(broken)) == weights(agent)


def test_a_class_of_torch_is_recorded_by_its_name_and_cannot_change(tmp_path):
    train(tmp_path, optimizer=torch.optim.AdamW)
    assert (record(tmp_path)["arguments"]["optimizer"], record(tmp_path)["own"]) == ("AdamW", {})
    assert 'optimizer = "AdamW"' in (tmp_path / "config.toml").read_text()
    for same in (torch.optim.AdamW, "adamw"):
        assert resume(tmp_path, optimizer=same).steps == 96
    for other in (torch.optim.Adam, two_groups, None):
        with pytest.raises(ValueError, match="optimizer cannot change"):
            resume(tmp_path, optimizer=other)


def test_a_class_of_ones_own_is_not_taken_for_the_one_in_torch(tmp_path):
    class AdamW(torch.optim.AdamW):
        pass

    train(tmp_path, optimizer=AdamW)
    with pytest.raises(ValueError, match=r"^Pass optimizer= again.* --optimizer.* optimizer was .*AdamW"):
        resume(tmp_path)
    with pytest.raises(ValueError, match="trained with AdamW, not NAdam"):
        resume(tmp_path, optimizer=two_groups)


def test_a_stored_run_never_has_its_optimizer_imported(tmp_path, own_file):
    folder = tmp_path / "run"
    train(folder, optimizer="sgd")
    stored = record(folder)
    stored["arguments"]["optimizer"] = f"{own_file}:make"
    (folder / "run.json").write_text(json.dumps(stored))
    with pytest.raises(ValueError, match="names code as its optimizer"):
        resume(folder)
    with pytest.raises(ValueError, match="Unknown optimizer"):
        briskrl.load(folder)
    assert not (tmp_path / "imported").exists()


def test_fields_of_ones_own_keep_their_values_and_load_needs_no_function(tmp_path):
    class Mine(algos.PPO):
        @dataclass(frozen=True, kw_only=True)
        class Settings(algos.PPOSettings):
            optimizer: Any = "slow:steady"
            bonus_schedule: Callable[[float], float] | None = None

    seen = []
    own = {"algo": Mine, "callback": lambda run: seen.append(run.settings.optimizer)}
    train(tmp_path / "text", **own, steps=32, optimizer="fast:loose", bonus_schedule=abs)
    with pytest.raises(ValueError, match="Pass bonus_schedule= again"):
        resume(tmp_path / "text", **own)
    agent = resume(tmp_path / "text", 64, **own, bonus_schedule=abs)
    train(tmp_path / "class", **own, steps=32, optimizer=torch.optim.SGD)
    assert seen == ["fast:loose", "fast:loose", torch.optim.SGD]
    assert weights(briskrl.load(tmp_path / "text", algo=Mine)) == weights(agent)


def test_the_command_line_takes_a_name_and_so_does_a_config_file(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    assert main(["train", "ppo", "CartPole-v1", *FLAGS, "--run-dir", str(first), "--optimizer", "adamw"]) == 0
    config = ["--config", str(first / "config.toml")]
    assert main(["train", "ppo", "CartPole-v1", *config, "--run-dir", str(second)]) == 0
    assert tensors(second) == tensors(first)
    assert any(name.endswith("exp_avg_sq") for name in tensors(second))


def test_the_command_line_takes_a_function_and_a_config_file_does_not(tmp_path, own_file, capsys):
    folder, spec = tmp_path / "run", f"{own_file}:make"
    command = ["train", "ppo", "CartPole-v1", *FLAGS, "--run-dir", str(folder)]
    (config := tmp_path / "my.toml").write_text(f"optimizer = {json.dumps(spec)}")
    assert main([*command, "--config", str(config)]) == 1
    assert "cannot name code" in capsys.readouterr().err and not (tmp_path / "imported").exists()

    assert main([*command, "--optimizer", spec]) == 0
    assert any(name.endswith("square_avg") for name in tensors(folder))
    assert main(["resume", str(folder), "--steps", "64"]) == 1
    assert f"optimizer was {spec}." in capsys.readouterr().err
    assert main(["resume", str(folder), "--steps", "64", "--optimizer", spec]) == 0
    assert briskrl.load(folder).steps == 64
