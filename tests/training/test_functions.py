"""A user's functions in a run: schedules, and several callbacks."""

import json
import math
from functools import partial
from operator import attrgetter

import pytest
from stored import PPO, QUICK, Crash, crash_at, tensors, weights

import briskrl
from briskrl.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:The run goes on without its callback")
OPTIONS = {"steps": 128, "checkpoint_every_steps": 32, "jit": False}
OFF = QUICK | {"num_envs": 1, "warmup_steps": 0, "update_every_steps": 32, "batch_size": 8}
OWN_FILE = """
import pathlib

LOG = pathlib.Path(__file__).with_name("log")
LOG.touch()

def half(progress):
    return 0.5

def lr(run):
    LOG.write_text(LOG.read_text() + f"{run.algo.learner.optimizer.parts[1].lr:.2f} ")

def steps(run):
    LOG.write_text(LOG.read_text() + f"{run.agent.steps} ")
"""
train = partial(briskrl.train, "ppo", "CartPole-v1", **PPO | OPTIONS)


def rising(progress):
    return progress + 0.5


@pytest.mark.parametrize(
    ("algo", "settings", "read", "expected"),
    [
        ("ppo", {"lr": 0.2, "lr_schedule": rising}, "learner.optimizer.lr", [0.1, 0.15, 0.2, 0.25]),
        ("ppo", {"clip": 0.4, "clip_schedule": rising}, "clip", [0.2, 0.3, 0.4, 0.5]),
        (
            "td3",
            {"noise": 0.4, "noise_schedule": rising},
            "policy.module.head.deviation",
            [0.2, 0.3, 0.4, 0.5],
        ),
        (
            "dqn",
            {"epsilon_end": 0.2, "epsilon_share": 0.5, "epsilon_schedule": lambda x: (1 - x) ** 2},
            "policy.module.head.epsilon",
            [1, 0.4, 0.2, 0.2],
        ),
    ],
)
def test_a_schedule_may_be_a_function_of_progress(algo, settings, read, expected):
    env, options = "Pendulum-v1" if algo == "td3" else "CartPole-v1", PPO if algo == "ppo" else OFF
    rounds = briskrl.train_iter(algo, env, **options | OPTIONS | settings)
    assert [attrgetter(read)(run.algo).item() for run in rounds] == pytest.approx(expected)


@pytest.mark.parametrize("factor", [-1, math.nan, math.inf, None])
def test_a_schedule_must_give_a_factor(factor, tmp_path):
    with pytest.raises(ValueError, match=f"gave {factor} at the progress 0. It must give a finite factor"):
        train(lr_schedule=lambda _: factor, run_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_function_in_place_of_the_value_is_pointed_to_the_schedule():
    with pytest.raises(ValueError, match="function as lr_schedule"):
        train(lr=rising)


def test_a_resume_needs_the_schedule_again_and_load_does_not(tmp_path):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    settings = {"lr_schedule": rising, "critic_lr": 0.01, "weight_decay": 0.1, "layer_norm": True}
    agent = train(run_dir=whole, **settings)
    with pytest.raises(Crash):
        train(run_dir=broken, callback=crash_at(64), **settings)
    with pytest.raises(
        ValueError, match=r"^Pass lr_schedule= again.* --lr-schedule.* lr_schedule was .*rising"
    ):
        briskrl.resume(broken)
    briskrl.resume(broken, lr_schedule=rising, progress=False)
    assert tensors(broken) == tensors(whole)
    assert weights(briskrl.load(broken)) == weights(agent)


def test_callbacks_run_in_their_order_also_in_the_round_that_one_of_them_stops():
    seen = []
    callbacks = [lambda run: seen.append(run.agent.steps), lambda run: len(seen) == 3 and run.stop()]
    train(callback=[*callbacks, lambda run: seen.append(type(run.algo).__name__)])
    assert seen == [32, "PPO", 64, "PPO"]
    with pytest.raises(TypeError, match="or a list of them"):
        train(callback=[print, 3])


def test_the_command_line_takes_them_and_no_file_makes_it_import_a_schedule(tmp_path, capsys):
    (file := tmp_path / "mine.py").write_text(OWN_FILE)
    folder, log, spec = tmp_path / "run", tmp_path / "log", f"{file}:half"
    flags = "--workers 0 --num-envs 2 --rollout-steps 16 --epochs 1 --steps 32 --jit false --quiet"
    flags += " --critic-hidden 4 4 --critic-lr 0.5 --layer-norm --target-kl 1 --weight-decay 0.1"
    command = ["train", "ppo", "CartPole-v1", *flags.split(), "--run-dir", str(folder)]
    (config := tmp_path / "my.toml").write_text(f"lr_schedule = {json.dumps(spec)}")
    assert main([*command, "--config", str(config)]) == 1
    assert "cannot name code" in capsys.readouterr().err and not log.exists()

    code = ["--lr-schedule", spec, "--callback", f"{file}:steps", "--callback", f"{file}:lr"]
    assert main([*command, *code]) == 0
    assert main(["resume", str(folder), "--steps", "64", *code]) == 0
    assert log.read_text() == "32 0.25 64 0.25 "
    assert "critic_hidden = [4, 4]" in (folder / "config.toml").read_text()

    (other := tmp_path / "other.py").write_text(OWN_FILE)
    stored = json.loads((folder / "run.json").read_text())
    stored["arguments"]["clip_schedule"] = f"{other}:half"
    (folder / "run.json").write_text(json.dumps(stored))
    log.unlink()
    with pytest.raises(ValueError, match="names code as its clip_schedule"):
        briskrl.resume(folder, lr_schedule=rising)
    briskrl.load(folder)
    assert not log.exists()
