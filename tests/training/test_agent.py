"""Acting on batches, and agents as files."""

import copy
import errno
import json
import os
import pickle
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from fixtures import make_runs
from gymnasium import spaces
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from stored import PPO, QUICK
from toys import Anything

import briskrl
from briskrl import tree
from briskrl.cli import main

FIXTURES = Path(__file__).parents[1] / "fixtures"
STORED = FIXTURES / "agent-v1.safetensors"
NESTED = spaces.Dict(at=spaces.Box(100, 300, (2,)), room=spaces.Tuple([spaces.Discrete(3, start=-1)]))
MIXED = spaces.Dict(move=spaces.Box(2, 6, (2,)), use=spaces.MultiDiscrete([2, 4]))


@pytest.fixture(scope="module")
def agent():
    return briskrl.train("ppo", partial(Anything, NESTED, MIXED), steps=32, jit=False, critic_lr=0.1, **PPO)


def batch_of(space, n):
    (space := copy.deepcopy(space)).seed(0)
    rows = [space.sample() for _ in range(n)]
    return rows, tree.map(lambda *leaves: np.array(leaves), *rows)


def assert_same(first, second):
    tree.map(partial(np.testing.assert_allclose, atol=1e-6, strict=True), first, second)


@pytest.mark.parametrize("n", [1, 5, 1027])
def test_a_batch_gets_the_actions_of_its_rows(agent, n):
    rows, batch = batch_of(NESTED, n)
    actions = agent.act_batch(batch)
    assert len(actions["use"]) == n
    for i in range(n)[-5:]:
        assert_same(tree.map(lambda leaf, i=i: leaf[i], actions), agent.act(rows[i]))


def test_each_row_of_a_batch_draws_its_own_action(agent):
    batch = {"at": torch.full((8, 2), 200), "room": ([0] * 8,)}
    assert len(np.unique(agent.act_batch(batch, deterministic=False)["move"], axis=0)) > 4
    assert agent.act_batch(tree.map(lambda leaf: leaf[:0], batch))["move"].shape == (0, 2)


def test_batches_of_many_sizes_stay_compiled():
    agent = briskrl.load(FIXTURES / "run-v2-dqn")
    agent.policy.step.mode = True
    assert [len(agent.act_batch(np.zeros((n, 4)))) for n in range(64)] == list(range(64))


def test_what_is_no_batch_is_refused(agent):
    for obs in ({"at": [100, 100], "room": (0,)}, {"at": np.zeros((3, 2)), "room": ([0, 0],)}, 1, [{}]):
        with pytest.raises(ValueError, match="first axis is the batch"):
            agent.act_batch(obs)
    with pytest.raises(ValueError, match=r"recurrent.*agent\.step"):
        briskrl.load(FIXTURES / "run-v2-ppo-recurrent").act_batch(np.zeros((2, 3)))


@pytest.mark.parametrize("room", [-2, 2])
def test_a_category_outside_the_space_is_refused(agent, room):
    message = rf'got {room} in obs\["room"\]\[0\], which is outside its space, Discrete\(3, start=-1\)'
    with pytest.raises(ValueError, match=message):
        agent.act({"at": [100, 100], "room": (room,)})
    with pytest.raises(ValueError, match=message):
        agent.act_batch({"at": np.zeros((3, 2)), "room": ([-1, 1, room],)})


@pytest.mark.parametrize("run", sorted(FIXTURES.glob("run-v*")), ids=lambda path: path.name)
def test_a_file_keeps_the_actions_and_the_critics_of_a_run(run, tmp_path, monkeypatch):
    monkeypatch.setenv("BRISKRL_JIT", "0")
    algo = make_runs.SUBCLASSES.get(run.name.split("-", 2)[2])
    (agent := briskrl.load(run, algo=algo)).save(file := tmp_path / "new" / "agent.safetensors")
    again, expected = briskrl.load(file, algo=algo), json.loads((run / "expected.json").read_text())
    np.testing.assert_allclose(make_runs.actions(again, expected["obs"]), expected["actions"], 1e-5, 1e-5)
    torch.testing.assert_close(*(dict(x._algo.named_parameters()) for x in (agent, again)), rtol=0, atol=0)
    assert (again.steps, again.updates) == (agent.steps, agent.updates)
    assert not [name for name in safetensors.torch.load_file(file) if "optimizer" in name]


def test_the_stored_file_gives_the_actions_that_it_did():
    expected = json.loads((FIXTURES / "run-v2-ppo-recurrent/expected.json").read_text())
    actions = make_runs.actions(briskrl.load(STORED), expected["obs"])
    np.testing.assert_allclose(actions, expected["actions"], atol=1e-5)


def test_an_agent_without_a_folder_and_its_copy_are_saved(agent, tmp_path):
    other, (_, batch) = copy.deepcopy(agent), batch_of(NESTED, 4)
    with torch.no_grad():
        other.policy.module.body[-1].bias += 0.1
    for each in (agent, other):
        each.save(tmp_path / "a.safetensors")
        assert_same(briskrl.load(tmp_path / "a.safetensors").act_batch(batch), each.act_batch(batch))
    assert (agent.act_batch(batch)["move"] != other.act_batch(batch)["move"]).all()
    for each in (pickle.loads(pickle.dumps(agent)), briskrl.Agent(agent.policy, NESTED, MIXED)):
        assert_same(each.act_batch(batch), agent.act_batch(batch))
        with pytest.raises(ValueError, match="made by hand or unpickled"):
            each.save(tmp_path / "b.safetensors")


def test_a_file_holds_neither_code_nor_a_dataset(tmp_path):
    def network(obs_space, action_space):
        return torch.nn.Linear(3, 4)

    make_runs.swings().save(dataset := tmp_path / "secret.zip")
    options = QUICK | {
        "network": network,
        "dataset": dataset,
        "optimizer": lambda x, lr: torch.optim.Adam(x, lr),
    }
    agent = briskrl.train("iql", "Pendulum-v1", steps=1, jit=False, **options)
    agent.save(file := tmp_path / "a.safetensors")
    assert b"secret" not in file.read_bytes()
    with pytest.raises(ValueError, match="Pass network= again"):
        briskrl.load(file)
    assert briskrl.load(file, network).act([1, 0, 2]) == agent.act([1, 0, 2])


def test_a_failed_write_leaves_the_file_as_it_was(agent, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    (file := tmp_path / "a.safetensors").write_bytes(STORED.read_bytes())
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"Could not write .*No space left.*save again"):
        agent.save(file)
    with pytest.raises(ValueError, match=r"does not end in \.safetensors"):
        agent.save(tmp_path / "a.zip")
    assert list(tmp_path.iterdir()) == [file]
    assert file.read_bytes() == STORED.read_bytes()


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, STORED.stat().st_size - 1), st.booleans())
def test_a_file_that_is_cut_or_changed_anywhere_is_refused(tmp_path, place, cut):
    data = bytearray(STORED.read_bytes())
    data[place] ^= 4
    (file := tmp_path / "a.safetensors").write_bytes(data[:place] if cut else data)
    with pytest.raises(
        ValueError, match=r"a\.safetensors (is damaged|is cut short|holds tensors|has format)"
    ):
        briskrl.load(file)


def test_foreign_and_newer_files_are_refused(tmp_path):
    safetensors.torch.save_file({"weight": torch.zeros(1)}, foreign := tmp_path / "foreign.safetensors")
    newer = tmp_path / "newer.safetensors"
    newer.write_bytes(STORED.read_bytes().replace(b'"briskrl_version":"1"', b'"briskrl_version":"2"'))
    torch.save({}, zipped := tmp_path / "model.zip")
    for file, message in {
        foreign: "no briskrl agent",
        newer: "version 2.*Upgrade",
        zipped: "from_sb3",
    }.items():
        with pytest.raises(ValueError, match=message):
            briskrl.load(file)
    with pytest.raises(FileNotFoundError, match=r"There is no .*absent"):
        briskrl.load(tmp_path / "absent.safetensors")
    with pytest.raises(ValueError, match="holds one agent"):
        briskrl.load(STORED, best=True)
    with pytest.raises(FileNotFoundError, match="init="):
        briskrl.resume(STORED)


def test_the_command_line_writes_a_file_and_evaluates_it_as_it_does_the_run(tmp_path, capsys):
    run, file = str(FIXTURES / "run-v2-dqn"), str(tmp_path / "agent.safetensors")
    assert main(["export", run, file]) == 0
    capsys.readouterr()
    assert main(["eval", run, "--episodes", "3", "--json"]) == 0
    expected = capsys.readouterr().out
    assert main(["eval", file, "--episodes", "3", "--json", "--video"]) == 0
    assert capsys.readouterr().out == expected
    assert (tmp_path / "agent.mp4").stat().st_size
