import re
import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def scores(capsys):
    def run(name):
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        printed = re.findall(r"(\w+): mean return (-?[\d,.]*\d)", capsys.readouterr().out)
        return {label: float(score.replace(",", "")) for label, score in printed}

    return run
