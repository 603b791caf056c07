"""A setting that is far too large, or has another library's name, is refused at once and leaves nothing behind."""

import dataclasses
import re
import subprocess
import sys
from pathlib import Path

import pytest
from stored import QUICK

import briskrl
from briskrl import algos
from briskrl.algos.fields import describe
from briskrl.cli import main


@pytest.fixture
def one_gigabyte(monkeypatch):
    monkeypatch.setattr("briskrl.machine.free_memory", lambda: 10**9)


@pytest.mark.usefixtures("one_gigabyte")
@pytest.mark.parametrize(
    ("algo", "settings", "message"),
    [
        ("ppo", {"num_envs": 1e7}, "num_envs is 10,000,000, but its limit is 100,000"),
        ("dqn", {"n_step": 1e9}, "n_step is 1,000,000,000, but its limit is 1,000,000"),
        ("ppo", {"hidden": (1e6, 1e6)}, "hidden is 1,000,000, but its limit is 65,536"),
        ("ppo", {"hidden": (8,) * 5000}, "The length of hidden is 5,000, but its limit is 4,096"),
        (
            "ppo",
            {"hidden": (20_000, 20_000)},
            r"hidden=\(20000, 20000\) needs 4.8 GB of memory, but 1.0 GB is free",
        ),
        (
            "ppo",
            {"recurrent": "gru", "recurrent_size": 1e6},
            "recurrent_size is 1,000,000, but its limit is 16,384",
        ),
        ("ppo", {"recurrent": "gru", "recurrent_size": 1e4}, "recurrent_size=10,000 needs 3.6 GB"),
        ("dqn", {"batch_size": 1e9}, "batch_size is 1,000,000,000, but its limit is 100,000,000"),
        # Two observations of 16 bytes, an action of 8, and 8 outputs of 4.
        ("dqn", {"batch_size": 1e8}, "batch_size=100,000,000 needs 7.2 GB.*well below 13,888,888"),
        ("dqn", {"recurrent": "gru", "sequence_length": 1e9}, "sequence_length=1,000,000,000 needs"),
        (
            "dqn",
            {"buffer_size": 1e12},
            "buffer_size=1,000,000,000,000 needs 40,000.0 GB.*well below 25,000,000",
        ),
        ("ppo", {"lr": 1e39}, "lr must be a finite number from 0 to 1,000,000"),
        ("ppo", {"clip": 1e39}, r"clip must be a finite number from 0 to 1e\+38"),
        ("rainbow", {"min_return": -1e39}, r"min_return must be a finite number from -1e\+38"),
        # Nearly all of it is 100,000 outputs of 4 bytes for each of two actions.
        ("rainbow", {"atoms": 1e5, "batch_size": 5000}, "batch_size=5,000 and atoms=100,000 needs 4.0 GB"),
        ("ppo", {"rollout_steps": 1e7}, "A rollout of 10,000,000 steps"),
        ("ppo", {"num_envs": 1000, "workers": 1000}, "workers=1,000 needs 20.0 GB"),
        ("ppo", {"num_envs": 1000, "actors": 1000}, "actors=1,000 needs 20.0 GB"),
        ("ppo", {"threads": 1e6}, "threads is 1,000,000, but its limit is 1,024"),
    ],
)
def test_a_huge_setting_is_refused_before_anything_is_written(algo, settings, message, tmp_path):
    with pytest.raises((ValueError, MemoryError), match=message):
        briskrl.train(algo, "CartPole-v1", steps=64, run_dir=tmp_path / "run", **QUICK | settings)
    assert not list(tmp_path.iterdir())


def test_the_manual_states_every_limit_on_a_count():
    table = (Path(__file__).parents[2] / "docs/limits.md").read_text(encoding="utf-8")
    for cls in map(algos.settings_class, algos.ALGORITHMS):
        for name in (field.name for field in dataclasses.fields(cls)):
            if 1000 < (most := describe(cls, name).get("most", 0)) < 2**62:
                assert re.search(rf"^\|.*`{name}`.*\|.* {most:,}\b", table, re.MULTILINE), name


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces this limit")
def test_a_cap_on_the_address_space_counts_as_the_end_of_memory():
    code = (
        "import psutil, resource; from briskrl import machine;"
        "resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 10**8, -1));"
        "print(machine.free_memory())"
    )
    assert int(subprocess.check_output([sys.executable, "-c", code])) == pytest.approx(10**8, rel=0.05)


def test_a_run_that_is_refused_in_its_first_round_can_start_again_in_its_folder(tmp_path):
    options = QUICK | {"steps": 64, "warmup_steps": 32, "run_dir": tmp_path, "eval_every_steps": 0}
    with pytest.raises(ValueError, match="frame_stack is 3"):
        briskrl.train("dqn", "CartPole-v1", frame_stack=3, **options)
    briskrl.train("dqn", "CartPole-v1", **options)
    assert briskrl.load(tmp_path).steps == 64
    with pytest.raises(FileExistsError, match="holds a run"):
        briskrl.train("dqn", "CartPole-v1", **options)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("hidden = " + "[" * 5000 + "]" * 5000, "nested deeper than the limit of 100"),
        ("env_kwargs = " + "{a = " * 5000 + "1" + "}" * 5000, "nested deeper than the limit of 100"),
        ("env_kwargs" + ".a" * 400_000 + " = 1", "nested deeper than the limit of 100"),
        ("env_kwargs" + ".a" * 101 + " = 1", "nested deeper than the limit of 100"),
        ("env_kwargs = '" + '{"a":' * 50_000 + "1" + "}" * 50_000 + "'", "nested too deeply"),
        ("#" * 2**21, "over the limit of 1,048,576 bytes"),
    ],
    ids=["lists", "tables", "many keys", "keys", "JSON", "size"],
)
def test_a_huge_config_is_refused(text, message, tmp_path, capsys):
    (file := tmp_path / "config.toml").write_text(text)
    assert (
        main(["train", "ppo", "CartPole-v1", "--config", str(file), "--run-dir", str(tmp_path / "run")]) == 1
    )
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("algo", "theirs", "ours"),
    [
        ("ppo", "n_steps", "rollout_steps"),
        ("dqn", "n_steps", "n_step"),
        ("sac", "gradient_steps", "updates_per_round"),
        ("ppo", "ent_coef", "entropy_weight"),
        ("sac", "ent_coef", "alpha"),
        ("dqn", "learning_starts", "warmup_steps"),
        ("ppo", "net_arch", "hidden"),
        ("ppo", "batch_size", "minibatch_size"),
    ],
)
def test_another_librarys_name_is_answered_with_ours(algo, theirs, ours, capsys):
    with pytest.raises(ValueError, match=f"Unknown setting '{theirs}'. Here it is called '{ours}'"):
        briskrl.train(algo, "CartPole-v1", steps=1, **{theirs: 1})
    assert main(["train", algo, "CartPole-v1", f"--{theirs}", "1"]) == 1
    assert f"Here it is called '--{ours.replace('_', '-')}'" in capsys.readouterr().err


def test_widths_for_each_network_are_refused():
    with pytest.raises(ValueError, match=r"hidden must be one list.*critic_hidden"):
        algos.PPOSettings(hidden={"pi": [64], "vf": [32]})
