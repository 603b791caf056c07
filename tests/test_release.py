"""What worked with the first release still does. Its stored runs are tested in `runs/test_folder.py`."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from fixtures import make_release

import briskrl
from briskrl.training import presets

FIXTURES = Path(__file__).parent / "fixtures"


def accepts(now, then):
    """Whether an argument takes the calls that it did. It may have gained a default, or a position."""
    (name, _, default), (old_name, optional, old_default) = now.partition("="), then.partition("=")
    return old_name in (name, name.partition("@")[0]) and (not optional or default == old_default)


def test_every_public_name_argument_default_and_flag_remains():
    api, faults = make_release.api(), []
    for name, *words in map(str.split, (FIXTURES / "release-api.txt").read_text().splitlines()):
        if name not in api:
            faults.append(f"{name} is gone")
            continue
        now = api[name]
        faults += [f"{name} lost {word}" for word in words if not any(accepts(new, word) for new in now)]
        required = [new for new in now if "=" not in new and new[0] not in "*-"]
        faults += [f"{name} needs {new}" for new in required if not any(accepts(new, old) for old in words)]
    assert faults == []


def test_the_tables_of_presets_are_where_its_manual_says():
    assert presets.PRESETS["ppo"]["CartPole"] and presets.SPACE_DEFAULTS["ppo"]["images"]


def test_a_buffer_that_it_saved_loads_whole():
    found = make_release.contents(briskrl.ReplayBuffer.load(make_release.BUFFER))
    with np.load(make_release.BUFFER.with_suffix(".npz")) as expected:
        assert found.keys() == expected.keys()
        for name, array in found.items():
            np.testing.assert_array_equal(array, expected[name], err_msg=name, strict=True)


@pytest.mark.parametrize(
    ("name", "steps", "labels"),
    [
        ("curriculum.py", 512, ["Trained"]),
        ("custom_environment.py", 256, ["Random", "Trained"]),
        ("custom_network.py", 256, ["Encoder", "WholeNetwork"]),
        ("new_algorithm.py", 400, ["Trained"]),
        ("offline.py", 8, ["Dataset", "Trained"]),
        ("training_loop.py", None, ["Trained"]),
    ],
)
def test_its_examples_run_unchanged(name, steps, labels, tmp_path, monkeypatch, capsys):
    """With fewer steps, since the tests of today's examples check that they learn."""
    train, agents = briskrl.train, []

    def briefly(*args, **options):
        agents.append(train(*args, **options | {"steps": steps, "workers": 0}))
        return agents[-1]

    monkeypatch.setattr(briskrl, "train", briefly)
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(FIXTURES / "release-examples" / name), run_name="__main__")
    assert re.findall(r"(\w+): mean return -?\d", capsys.readouterr().out) == labels
    assert all(agent.updates for agent in agents)
