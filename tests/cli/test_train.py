import subprocess
import sys
from pathlib import Path

import pytest

from briskrl.cli import main

SIMULATOR = """
import torch
from toys import Counter

def make(length):
    return Counter(length)

def network(obs_space, action_space):
    print("my network")
    return torch.nn.Unflatten(0, (-1, 1))
"""


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_train_takes_files_and_flags_and_prints_the_evaluation(tmp_path, capsys):
    (file := tmp_path / "my sim.py").write_text(SIMULATOR)
    flags = [
        "--steps",
        "1e2",
        "--workers",
        "0",
        "--num_envs=2",
        "--rollout-steps",
        "25",
        "--hidden",
        "8",
        "8",
        "--normalize-obs",
        "false",
    ]
    flags += ["--network", f"{file}:network", "--env-kwargs", '{"length": 3}']
    assert main(["train", "ppo", f"{file}:make", *flags]) == 0
    out, err = capsys.readouterr()
    assert out.startswith(f"my network\nSaved in {Path('runs/ppo-make-1')}\nEvaluation: mean return 3.00 ")
    assert "\n100/100 steps" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("trian", "Did you mean 'train'?"),
        ("train pop CartPole-v1", "Did you mean 'ppo'?"),
        ("train ppo CartPol-v1", "Did you mean 'CartPole-v1'?"),
        ("train ppo CartPole-v1 --gama 0.9", "Did you mean '--gamma'?"),
        ("train ppo CartPole-v1 --lr nan", "lr must be a finite number"),
        ("train ppo CartPole-v1 --network nowhere.py:net", "There is no file"),
        ("train ppo CartPole-v1 --workers 0 --device gpu", "Unknown device 'gpu'"),
    ],
)
def test_a_mistake_is_one_line_and_a_failure(arguments, message, capsys):
    assert main(arguments.split()) == 1
    err = capsys.readouterr().err
    assert message in err
    assert err.count("\n") == 1
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [("--help", "train"), ("train ppo --help", "as file.py:name;"), ("resume --help", "--steps")],
)
def test_help_imports_nothing_heavy(arguments, shown):
    command = [sys.executable, "-X", "importtime", "-m", "briskrl", *arguments.split()]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert shown in " ".join(result.stdout.split())
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "briskrl.cli" in imported
    assert not imported & {"torch", "numba", "gymnasium", "numpy"}
