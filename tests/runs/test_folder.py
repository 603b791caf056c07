import importlib.metadata
import json
import shutil
import subprocess
import sys
import threading
from collections import OrderedDict, deque
from dataclasses import asdict
from fractions import Fraction
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from fixtures.make_runs import ONLY_FORMAT_1, RUNS, SUBCLASSES, actions, next_moves
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from stored import PPO, QUICK, Crash, checkpoints, crash_at, rows, tensors, weights
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toys import Counter

import briskrl
from briskrl import jsonable
from briskrl.runs import metrics
from briskrl.runs.record import Record, decode_space, encode_space
from briskrl.spaces import OneHot
from briskrl.training.loop import Run

pytestmark = pytest.mark.filterwarnings("ignore:The run goes on without its callback")
FIXTURES = Path(__file__).parent.parent / "fixtures"
SETTINGS = PPO | {"steps": 128, "checkpoint_every_steps": 32, "log_every_steps": 32}
resume = partial(briskrl.resume, progress=False)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    return folder, briskrl.train("ppo", "Pendulum-v1", run_dir=folder, **SETTINGS)


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "run")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_new_process_acts_the_same_with_no_environment(finished):
    folder, agent = finished
    script = f"import briskrl; print(briskrl.load({str(folder)!r}).act([0.6, 0.8, 5]).item())"
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    assert agent.policy.module.trunk.normalizer.parts[0].count == 128
    assert float(printed) == agent.act([0.6, 0.8, 5]).item()


def test_the_record_has_the_versions_and_two_checkpoints_are_kept(finished):
    record = json.loads((finished[0] / "run.json").read_text())
    assert (record["version"], record["versions"][0]["torch"]) == (2, importlib.metadata.version("torch"))
    assert [path.name for path in checkpoints(finished[0])] == ["000003-steps-96", "000004-steps-128"]


@pytest.mark.parametrize(("keep", "steps"), [(1, [224]), (4, [128, 160, 192, 224]), (9, range(96, 225, 32))])
def test_keep_checkpoints_may_change_on_a_resume(folder, keep, steps):
    resume(folder, 224, keep_checkpoints=keep)
    assert [int(path.name.split("-")[-1]) for path in checkpoints(folder)] == list(steps)


def test_a_kept_checkpoint_loads_by_its_steps_and_a_damaged_one_takes_no_place(tmp_path):
    seen = {}
    options = SETTINGS | {"callback": lambda run: seen.update({run.agent.steps: weights(run.agent)})}
    briskrl.train("ppo", "Pendulum-v1", run_dir=tmp_path, keep_checkpoints=3, **options)
    assert weights(briskrl.load(tmp_path, checkpoint=64)) == seen[64] != seen[128]
    with pytest.raises(FileNotFoundError, match=r"no checkpoint at step 32\. Choose from \[64, 96, 128\]"):
        briskrl.load(tmp_path, checkpoint=32)
    (checkpoints(tmp_path)[-1] / "state.json").write_text("{}")
    with pytest.raises(ValueError, match="damaged"):
        briskrl.load(tmp_path, checkpoint=128)
    with pytest.warns(UserWarning, match="damaged"):
        resume(tmp_path)
    assert [path.name for path in checkpoints(tmp_path)] == [
        "000002-steps-64",
        "000003-steps-96",
        "000005-steps-128",
    ]


def test_nothing_is_overwritten(folder, tmp_path):
    (tmp_path / "config.toml").write_text("lr = 1")
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="holds a run already"):
        briskrl.train("ppo", Counter, run_dir=folder, **SETTINGS)
    with pytest.raises(FileExistsError, match=r"config\.toml exists"):
        briskrl.train("ppo", Counter, run_dir=tmp_path, **SETTINGS)
    with pytest.raises(ValueError, match="Unknown environment"):
        briskrl.train("ppo", "Pendulm-v1", run_dir=tmp_path / "new", **SETTINGS)
    with pytest.raises(FileNotFoundError, match=r"is not a run.*Name one of the runs in it"):
        resume(tmp_path)
    assert contents(tmp_path) == before
    assert not (tmp_path / "new").exists()


def test_one_writer_at_a_time_and_any_number_of_readers(tmp_path):
    for run in briskrl.train_iter("ppo", "Pendulum-v1", run_dir=tmp_path, **SETTINGS):
        if run.agent.steps == 64:
            with pytest.raises(OSError, match="being written by another run"):
                resume(tmp_path)
            assert briskrl.load(tmp_path).steps == 32
            break
    assert briskrl.load(tmp_path).steps == 64
    assert resume(tmp_path).steps == 128


DAMAGE = {
    "emptied": lambda path: path.write_bytes(b""),
    "deleted": Path.unlink,
    "one digit": lambda path: path.write_bytes(path.read_bytes().replace(b"32", b"33", 1)),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("file", ["tensors.safetensors", "state.json", "manifest.json"])
def test_a_damaged_checkpoint_is_named_and_the_one_before_serves(finished, folder, file, damage):
    DAMAGE[damage](checkpoints(folder)[-1] / file)
    told = r"000004-steps-128 is damaged.*Using the one before it, 000003-steps-96"
    with pytest.warns(UserWarning, match=told):
        assert briskrl.load(folder).steps == 96
    with pytest.warns(UserWarning, match=told):
        resume(folder)
    assert (tensors(folder), rows(folder)) == (tensors(finished[0]), rows(finished[0]))
    assert [path.name for path in checkpoints(folder)] == ["000003-steps-96", "000005-steps-128"]


def test_a_damaged_buffer_counts_too(tmp_path):
    briskrl.train(
        "dqn",
        "CartPole-v1",
        steps=32,
        update_every_steps=16,
        checkpoint_every_steps=16,
        run_dir=tmp_path,
        **QUICK,
    )
    DAMAGE["emptied"](checkpoints(tmp_path)[-1] / "replay-0.zip")
    with pytest.warns(UserWarning, match="replay-0.zip is cut short.*000001-steps-16"):
        assert resume(tmp_path).steps == 32


def test_with_every_checkpoint_damaged_the_run_is_left_as_it_is(folder):
    for checkpoint in checkpoints(folder):
        DAMAGE["emptied"](checkpoint / "state.json")
    before = contents(folder)
    with pytest.raises(ValueError, match="No other is left"):
        resume(folder)
    assert contents(folder) == before


def test_a_run_whose_checkpoints_were_deleted_keeps_its_metrics(folder):
    shutil.rmtree(folder / "checkpoints")
    with pytest.raises(FileNotFoundError, match="would erase its metrics"):
        resume(folder)
    assert len(rows(folder)) == 4


@pytest.mark.parametrize("file", ["run.json", "checkpoints/000004-steps-128/manifest.json"])
def test_a_later_format_is_refused_and_not_taken_for_damage(folder, file):
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | {"version": 3}))
    with pytest.raises(ValueError, match=r"format version 3.*Upgrade"):
        briskrl.load(folder)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
def test_a_write_that_finds_no_room_leaves_the_last_checkpoint(finished, tmp_path):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill(run):
        if run.agent.steps == 96:
            resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limits[1]))

    try:
        with pytest.raises(OSError, match=r"Could not write .*steps-96: .*saved before is intact"):
            briskrl.train("ppo", "Pendulum-v1", run_dir=tmp_path, callback=fill, **SETTINGS)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir())[-1] == "000002-steps-64"
    resume(tmp_path)
    assert (tensors(tmp_path), rows(tmp_path)) == (tensors(finished[0]), rows(finished[0]))


class Spoiled(Counter):
    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, np.nan if self.t == 33 else reward, *rest


@pytest.mark.parametrize(("env", "message"), [(Spoiled, "Environment 0 .* step 33,"), (Counter, "diverged")])
def test_a_nan_leaves_the_last_good_checkpoint(tmp_path, env, message):
    def diverge(run):
        if run.agent.steps == 96:
            next(run.agent.policy.module.parameters()).data.fill_(np.nan)

    with pytest.raises((briskrl.EnvError, FloatingPointError), match=message):
        briskrl.train("ppo", partial(env, 99), run_dir=tmp_path, callback=diverge, **SETTINGS)
    assert [path.name for path in checkpoints(tmp_path)] == ["000001-steps-32", "000002-steps-64"]
    assert all(weight.isfinite().all() for weight in briskrl.load(tmp_path).policy.module.parameters())


def test_metrics_and_events_have_each_step_once_after_a_crash(tmp_path):
    settings = SETTINGS | {"steps": 192, "checkpoint_every_steps": 96}
    with pytest.raises(Crash):
        briskrl.train("ppo", "Pendulum-v1", run_dir=tmp_path, callback=crash_at(192), **settings)
    with (tmp_path / "metrics.csv").open("a") as file:
        file.write("1")  # the start of "192,", where a kill fell
    resume(tmp_path)
    assert [row["steps"] for row in rows(tmp_path)] == [32, 64, 96, 128, 160, 192]
    events = EventAccumulator(str(tmp_path)).Reload().Scalars("value_loss")
    assert [(event.step, event.value) for event in events] == [
        (row["steps"], row["value_loss"]) for row in rows(tmp_path)
    ]


def test_a_run_resumes_while_a_reader_has_its_metrics_open(folder):
    with (folder / "metrics.csv").open():
        assert resume(folder, 192).steps == 192
        assert [row["steps"] for row in rows(folder)] == [32, 64, 96, 128, 160, 192]
    assert [path.name for path in folder.glob("metrics*")] == ["metrics.csv"]


@pytest.mark.skipif(sys.platform != "win32", reason="only Windows locks files against writers")
@pytest.mark.parametrize(("locked_at", "freed_at"), [(128, 192), (160, 192), (128, None)])
def test_no_row_is_lost_while_a_spreadsheet_has_the_metrics_locked(folder, locked_at, freed_at):
    import _winapi

    def spreadsheet(steps):
        if steps == locked_at:  # It shares the file with readers alone.
            path, reading = str(folder / "metrics.csv"), _winapi.GENERIC_READ
            held.append(_winapi.CreateFile(path, reading, 1, 0, _winapi.OPEN_EXISTING, 0, 0))
        if steps == freed_at:
            _winapi.CloseHandle(held.pop())

    held = []
    spreadsheet(128)
    with pytest.warns(UserWarning, match="has locked .*metrics.csv.*metrics-latest.csv"):
        resume(folder, 224, callback=lambda run: spreadsheet(run.agent.steps))
    if freed_at is None:
        assert (len(rows(folder)), len(metrics.read(folder))) == (4, 7)
        spreadsheet(None)
        resume(folder)
    assert [row["steps"] for row in rows(folder)] == [32, 64, 96, 128, 160, 192, 224]
    assert [path.name for path in folder.glob("metrics*")] == ["metrics.csv"]


def test_a_kill_while_the_metrics_are_copied_into_place_loses_none(folder):
    shutil.copy(folder / "metrics.csv", folder / "metrics-latest.csv")
    (folder / "metrics.csv").write_text("ste")
    resume(folder, 160)
    assert [row["steps"] for row in rows(folder)] == [32, 64, 96, 128, 160]


def test_a_resume_waits_for_a_program_that_has_the_record_open_for_a_moment(folder):
    reader = (folder / "run.json").open()
    threading.Timer(1, reader.close).start()
    assert resume(folder, 160).steps == 160


def test_code_named_in_a_run_is_asked_for_and_never_imported(folder, tmp_path):
    (code := tmp_path / "code.py").write_text("raise SystemExit('imported')")
    stored = (folder / "run.json").read_text()
    for name in ("algo", "env", "eval_env", "network", "wrappers"):
        record = json.loads(stored)
        record["arguments"][name] = [f"{code}:mine"] if name == "wrappers" else f"{code}:mine"
        (folder / "run.json").write_text(json.dumps(record))
        with pytest.raises(ValueError, match=rf"Pass {name}=.*{name} was .*code.py:mine"):
            resume(folder)


def network(obs_space, action_space):
    return torch.nn.Linear(3, 5)


def test_load_asks_for_a_network_by_its_name(tmp_path):
    agent = briskrl.train("ppo", "Pendulum-v1", steps=1, network=network, run_dir=tmp_path, **PPO)
    with pytest.raises(ValueError, match=r"network was .*test_folder:network"):
        briskrl.load(tmp_path)
    before = torch.get_rng_state()
    assert weights(briskrl.load(tmp_path, network)) == weights(agent)
    assert torch.equal(torch.get_rng_state(), before)


def test_pickles_are_written_and_read_only_when_asked_for(tmp_path):
    def remember(run):
        seen.append(run.user_state.setdefault("share", Fraction(1, len(seen) + 3)))

    seen, train = [], partial(briskrl.train, "ppo", "Pendulum-v1", steps=32, callback=remember, **PPO)
    train(run_dir=tmp_path / "a", allow_pickle=True)
    with pytest.raises(ValueError, match="holds pickles"):
        resume(tmp_path / "a")
    assert briskrl.load(tmp_path / "a").steps == 32
    resume(tmp_path / "a", 64, callback=remember, allow_pickle=True)
    assert seen == [Fraction(1, 3)] * 2
    with pytest.raises(ValueError, match=r"user_state holds a Fraction.*allow_pickle"):
        train(run_dir=tmp_path / "b")


LEAVES = st.none() | st.integers() | st.floats() | st.text() | st.binary() | arrays.arrays("f4", (2, 1))
VALUES = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.lists(inner, max_size=2).map(lambda items: deque(items, 4))
        | st.dictionaries(st.integers() | st.text(), inner, max_size=3)
    ),
    max_leaves=6,
)


@given(VALUES)
def test_plain_values_come_back_with_their_types(value):
    assert repr(jsonable.decode(json.loads(json.dumps(jsonable.encode(value))))) == repr(value)


def test_user_state_may_hold_tensors_and_generators(tmp_path):
    def use(run):
        rng = run.user_state.setdefault("rng", np.random.default_rng(5))
        run.user_state.setdefault("drawn", OrderedDict(all=[]))["all"].append(torch.tensor(rng.random()))
        states.append(run.user_state)

    states = []
    briskrl.train("ppo", "Pendulum-v1", steps=64, run_dir=tmp_path, callback=use, **PPO)
    resume(tmp_path, 96, callback=use)
    assert states[-1]["drawn"]["all"] == list(torch.tensor(np.random.default_rng(5).random(3)).float())


def test_every_kind_of_space_is_stored_without_pickle():
    class Mine(gym.Space):
        pass

    def through_json(space):
        text = json.dumps(jsonable.encode(space, encode_space))
        return jsonable.decode(json.loads(text), {"space": decode_space})

    box = spaces.Box(np.float32([-np.inf, 0]), np.float32([1, np.inf]))
    kinds = [
        box,
        spaces.Box(0, 255, (9, 9, 3), np.uint8),
        spaces.Box(0, 1, (), np.float64),
        spaces.Box(0, 1, (2,), bool),
    ]
    kinds += [
        spaces.Discrete(3, start=-1),
        spaces.MultiDiscrete([[2, 3]], start=[[1, 0]]),
        spaces.MultiBinary((2, 2)),
    ]
    kinds += [
        OneHot(3),
        spaces.Text(5, charset="ab"),
        spaces.Sequence(box),
        spaces.Graph(box, None),
        spaces.OneOf([box]),
    ]
    space = spaces.Dict([("z", spaces.Tuple(kinds)), ("a", box)])
    assert through_json(space) == space
    assert repr(through_json(space)) == repr(space)
    with pytest.raises(ValueError, match=r"Mine.*Pass spaces="):
        through_json(Mine())


STORED = [(1, name) for name in RUNS] + [(2, name) for name in RUNS if name not in ONLY_FORMAT_1]


def stored_run(version, name, tmp_path):
    """A copy of the run, what its own version gave, and what a resume must be given again."""
    folder, env = shutil.copytree(FIXTURES / f"run-v{version}-{name}", tmp_path / "run"), RUNS[name][0]
    own = {"env": env} if callable(env) else {"algo": SUBCLASSES[name]} if name in SUBCLASSES else {}
    if "dataset" in RUNS[name][1]:
        own["dataset"] = RUNS[name][1]["dataset"]()
    return folder, json.loads((folder / "expected.json").read_text()), own


# Their factories were a script's, and are now imported. That is no other environment.
@pytest.mark.filterwarnings("error:The run goes on with another")
@pytest.mark.parametrize(("version", "name"), STORED)
def test_runs_of_every_format_load_and_resume(version, name, tmp_path):
    folder, expected, own = stored_run(version, name, tmp_path)
    assert json.loads((folder / "run.json").read_text())["version"] == version
    agent = briskrl.load(folder, algo=own.get("algo"))
    np.testing.assert_allclose(actions(agent, expected["obs"]), expected["actions"], rtol=0, atol=1e-5)
    before, resumed = rows(folder), resume(folder, 96, **own)
    assert resumed.steps == 96 and resumed.updates > agent.updates
    assert rows(folder)[: len(before)] == before
    loaded = briskrl.load(folder, algo=own.get("algo"))
    assert weights(loaded) == weights(resumed) != weights(agent)
    assert actions(loaded, expected["obs"]) == actions(resumed, expected["obs"])
    assert Record.read(folder).rules == Record.read(FIXTURES / f"run-v{version}-{name}").rules


@pytest.mark.parametrize(("name", "extra_trains"), [("ppo-subclass", True), ("sac-subclass", False)])
def test_a_subclass_run_of_the_first_release_keeps_its_settings_and_its_parts(name, extra_trains, tmp_path):
    folder, _, own = stored_run(1, name, tmp_path)
    stored, before, seen = Record.read(folder).settings, tensors(folder), []
    assert stored["gamma"] == 0.99  # and the preset has 0.98
    resume(folder, 96, callback=lambda run: seen.append(asdict(run.settings)), **own)
    assert (stored | {"steps": 96}).items() <= seen[-1].items()
    # Only the override of `policy_loss` reaches `extra`.
    assert (tensors(folder)["algo.extra.weight"] != before["algo.extra.weight"]) == extra_trains


# The two oldest runs were stored without their moves.
@pytest.mark.parametrize(("version", "name"), [x for x in STORED if x not in [(1, "ppo"), (1, "dqn")]])
def test_the_optimisers_of_a_stored_run_go_on_as_they_did_in_its_own_version(
    version, name, tmp_path, monkeypatch
):
    folder, expected, own = stored_run(version, name, tmp_path)
    moves = {}

    def advance(run):
        moves.update(next_moves(run.algo))
        raise Crash

    monkeypatch.setattr(Run, "advance", advance)
    with pytest.raises(Crash):
        resume(folder, 96, **own)
    torch.testing.assert_close(moves, expected["moves"], atol=1e-5, rtol=1e-4)


def test_a_run_built_by_a_rule_that_this_version_lacks_is_refused(folder):
    record = json.loads((folder / "run.json").read_text())
    record["rules"]["precision"] = "float8"
    (folder / "run.json").write_text(json.dumps(record))
    with pytest.raises(ValueError, match=r"precision='float8'.*Upgrade"):
        briskrl.load(folder)
