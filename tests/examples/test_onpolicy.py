import re
import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def scores(capsys):
    def run(name):
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        printed = re.findall(r"(\w+): mean return (-?[\d.]+)", capsys.readouterr().out)
        return {label: float(score) for label, score in printed}

    return run


def test_custom_environment(scores):
    result = scores("custom_environment.py")
    assert result["Random"] < -200
    assert result["Trained"] > -60


def test_custom_network(scores):
    result = scores("custom_network.py")
    assert min(result["Encoder"], result["WholeNetwork"]) > 80


def test_training_loop(scores):
    assert scores("training_loop.py")["Trained"] > 100
