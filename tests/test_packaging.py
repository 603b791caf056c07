"""briskrl as it is installed, away from the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_command_trains_after_an_install(source, tmp_path):
    pip, site = [sys.executable, "-m", "pip"], tmp_path / "site"
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", tmp_path, ROOT)
        (package,) = tmp_path.glob("briskrl-*.whl")
    elif (ROOT / ".git").exists():
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("not a git checkout")
    run(*pip, "install", "--no-deps", "--no-build-isolation", "--target", site, package)
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert run(sys.executable, "-c", "import briskrl; print(briskrl.__file__)", **options).startswith(
        str(site)
    )
    assert (site / "briskrl/py.typed").exists()
    output = run(site / "bin/briskrl", "train", "ppo", "CartPole-v1", "--steps", "512", **options)
    assert "mean return" in output
