import json
import os
import shutil
import subprocess
import sys
import time
from functools import partial

import av
import gymnasium as gym
import numpy as np
import pytest
from processes import KILLED_CODE, SIGKILL, descendants, in_own_terminal, press_ctrl_c, running
from stored import EXAMPLES, QUICK, checkpoints, rows, tensors
from toys import Counter

import briskrl
from briskrl.cli import main
from briskrl.runs.arguments import read_config
from briskrl.runs.plots import plot
from briskrl.runs.record import Record

SMALL = ["--workers", "0", "--hidden", "8", "--device", "cpu", "--quiet"]
PPO = [*SMALL, "--num-envs", "2", "--rollout-steps", "16", "--epochs", "1"]
CLEAN = """# Réglages
steps = 32
lr = 0.01
activation = 'relu'
normalize_obs = true

[env_kwargs]
max_episode_steps = 5
"""


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(folder, *flags, config=None):
    if config is not None:
        (file := folder.with_suffix(".toml")).write_bytes(
            config if isinstance(config, bytes) else config.encode()
        )
        flags = ["--config", str(file), *flags]
    return main(["train", "ppo", "CartPole-v1", "--run-dir", str(folder), *PPO, *flags])


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    folder = tmp_path_factory.mktemp("configs") / "clean"
    assert train(folder, config=CLEAN) == 0
    return folder


@pytest.mark.parametrize(
    "config",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("lr", "LR").replace("relu", "ReLU").replace("normalize_obs", "Normalize-Obs"),
        CLEAN.replace("32", '"3_2"').replace("0.01", '" 1e-2 "').replace("true", '"True"'),
        CLEAN.replace("32", "3.2e1").replace(
            "[env_kwargs]\nmax_episode_steps = 5", """env_kwargs = '{"max_episode_steps": 5}'"""
        ),
    ],
    ids=["notepad", "letter case", "quoted", "other forms"],
)
def test_a_config_as_people_save_it_gives_the_same_run(clean, tmp_path, config):
    assert train(tmp_path / "run", config=config) == 0
    assert tensors(tmp_path / "run") == tensors(clean)


def test_a_runs_config_repeats_it_and_flags_go_over_it(clean, tmp_path):
    again = ["train", "ppo", "CartPole-v1", "--config", str(clean / "config.toml"), "--quiet"]
    assert main(again) == main([*again, "--steps", "6_4"]) == 0
    assert tensors(tmp_path / "runs/ppo-CartPole-v1-1") == tensors(clean)
    assert briskrl.load("runs/ppo-CartPole-v1-2").steps == 64


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("gama = 0.9", "Unknown setting 'gama'. Did you mean 'gamma'?"),
        ("gamma = 1.5", "gamma must be a finite number from 0 to 1, not 1.5"),
        ("steps = 'many'", "steps must be a whole number"),
        ("lr = '0,01'", "lr must be a finite number"),
        ("activation = 'rellu'", "Unknown activation 'rellu'. Did you mean 'relu'?"),
        ("timeout_s = [1]", "timeout_s must be"),
        ("env_kwargs = 3", "env_kwargs must be a table"),
        ("network = 'os:abort'", "network is not a setting"),
        ("\nlr: 0.01", "line 2"),
        ("lr = 1\nLR = 2", "lr is set twice"),
        (CLEAN.encode("utf-16"), "Save it as UTF-8"),
        (CLEAN.encode("cp1252"), "Save it as UTF-8"),
    ],
)
def test_a_fault_in_a_config_is_named(tmp_path, capsys, config, message):
    assert train(tmp_path / "run", config=config) == 1
    err = capsys.readouterr().err
    assert message in err
    assert "run.toml" in err
    assert not (tmp_path / "run").exists()


def test_eval_prints_json_and_films_an_episode(clean, tmp_path, capsys):
    assert main(["eval", str(clean), "--episodes", "3", "--json", "--video", "film/one.mp4"]) == 0
    expected = {
        "steps": 32,
        "episodes": 3,
        "mean": 5,
        "interval": [5, 5],
        "success_rate": None,
        "returns": [5] * 3,
        "lengths": [5] * 3,
    }
    assert json.loads(capsys.readouterr().out) == expected
    with av.open("film/one.mp4") as video:
        frames = [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]
    assert np.shape(frames) == (6, 400, 600, 3)
    assert frames[0].min() < 30 < 225 < frames[0].max()
    assert main(["eval", str(clean), "--best"]) == 1
    assert "never evaluated" in capsys.readouterr().err


def test_plot_gives_seeds_one_line_and_a_band(clean, tmp_path, capsys):
    made = {"a": (0, 0.1, "10,1,1\n20,2,3"), "b": (1, 0.1, "10,1,3\n20,2,9\n30,4,4"), "c": (0, 0.2, "10,5,7")}
    for name, (seed, lr, lines) in made.items():
        folder = shutil.copytree(clean, tmp_path / "all" / name)
        record = json.loads((folder / "run.json").read_text())
        record["arguments"] |= {"seed": seed, "lr": lr, "env": "$x_{$"}
        (folder / "run.json").write_text(json.dumps(record))
        (folder / "metrics.csv").write_text(f"steps,seconds,return\n{lines}\n")
    figure = plot([tmp_path / "all"], "return", "steps")
    (axes,), (legend,) = figure.axes, figure.legends
    assert [line.get_xydata().tolist() for line in axes.lines] == [[[10, 2], [20, 6], [30, 3.5]], [[10, 7]]]
    (band,) = axes.collections
    assert set(map(tuple, band.get_paths()[0].vertices)) == {
        (10, 1),
        (10, 3),
        (20, 3),
        (20, 9),
        (30, 3),
        (30, 4),
    }
    assert [text.get_text() for text in legend.texts] == [
        "ppo on $x_{$, lr=0.1 (2 seeds, too few to trust the interval)",
        "ppo on $x_{$, lr=0.2",
    ]
    assert plot([tmp_path / "all/b"], "return", "seconds").axes[0].lines[0].get_xdata().tolist() == [1, 2, 4]
    assert main(["plot", "all"]) == 0
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert main(["plot", "all", "--metric", "retrun"]) == 1
    assert "Did you mean 'return'?" in capsys.readouterr().err


TINY = QUICK | {"steps": 2, "num_envs": 1, "rollout_steps": 2, "epochs": 1, "jit": False}


def test_plot_keeps_apart_runs_that_differ_in_a_partial_or_a_closure(tmp_path):
    def closure(length):
        return lambda: Counter(length)

    log = []
    for i, (env, seed) in enumerate(
        [
            (partial(Counter, 1), 0),
            (partial(Counter, 2), 0),
            (closure(1), 0),
            (closure(2), 0),
            (closure(2), 1),
        ]
    ):
        briskrl.train(
            "ppo", env, seed=seed, run_dir=tmp_path / str(i), callback=lambda run: log.append(1), **TINY
        )
    figure = plot([tmp_path], "return", "steps")
    assert [line.get_ydata().tolist() for line in figure.axes[0].lines] == [[1], [2], [1], [2]]
    labels = [text.get_text() for text in figure.legends[0].texts]
    assert labels[1].endswith("env=toys:Counter(2)")
    assert "length=2) (2 seeds" in labels[3]


def test_env_kwargs_go_over_those_of_a_file_and_of_a_run_key_by_key(tmp_path, capsys):
    def mean(*flags):
        capsys.readouterr()
        assert main(["eval", "run", "--json", "--episodes", "1", *flags]) == 0
        return json.loads(capsys.readouterr().out)["mean"]

    barto = '{"sutton_barto_reward": true}'  # 0 for each step, and -1 for a fall
    assert train(tmp_path / "run", "--env-kwargs", barto, config=CLEAN) == 0
    assert Record.read(tmp_path / "run").arguments["env_kwargs"] == {
        "max_episode_steps": 5,
        "sutton_barto_reward": True,
    }
    assert mean("--env-kwargs", '{"sutton_barto_reward": false}') == 5
    assert mean("--env-kwargs", '{"max_episode_steps": 3}') == 0
    assert mean("--env-kwargs", '{"max_episode_steps": 3}', "--env", "CartPole-v0") == 3
    assert mean("--env-kwargs", "{}") > 5


@pytest.mark.filterwarnings("ignore:The run goes on with another")
def test_a_resume_takes_env_kwargs_too(tmp_path):
    kwargs = {"max_episode_steps": 5, "sutton_barto_reward": True}
    briskrl.train("ppo", "CartPole-v1", env_kwargs=kwargs, run_dir="run", **TINY)
    assert main(["resume", "run", "--steps", "4", "--env-kwargs", '{"max_episode_steps": 2}']) == 0
    assert Record.read(tmp_path / "run").arguments["env_kwargs"] == kwargs | {"max_episode_steps": 2}


def takes_anything(**kwargs):
    return Counter()


@pytest.mark.filterwarnings("error:config.toml")
def test_a_runs_config_gives_back_any_text_and_null(tmp_path):
    env_kwargs = {"é\x7f": ["".join(map(chr, range(160))), "\U0001f600", None, 1e-300, {"a": 2**70}]}
    briskrl.train("ppo", takes_anything, env_kwargs=env_kwargs, run_dir="first", **TINY)
    (tmp_path / "sim.py").write_text("import toys\nmake = lambda **kwargs: toys.Counter()")
    assert main(["train", "ppo", "sim.py:make", "--config", "first/config.toml", "--run-dir", "again"]) == 0
    assert Record.read(tmp_path / "again").settings == Record.read(tmp_path / "first").settings
    assert Record.read(tmp_path / "again").settings["env_kwargs"] == env_kwargs


@pytest.mark.parametrize(
    "value", [{1: 2}, np.float32(0.1), np.ones(2), (1, 2), b"a", "\udc80", print, {(1, 2): 3}], ids=ascii
)
def test_what_a_config_cannot_hold_gives_a_warning_when_it_is_written(tmp_path, value):
    with pytest.warns(UserWarning, match="config.toml cannot hold env_kwargs exactly"):
        briskrl.train("ppo", takes_anything, env_kwargs={"x": value}, run_dir="run", **TINY)
    assert read_config(tmp_path / "run/config.toml")["steps"] == 2


def test_eval_and_export_say_what_to_pass(clean, tmp_path, capsys):
    shutil.copytree(clean, "many/seed-0")
    assert main(["eval", "many"]) == 1
    assert f"such as {os.path.join('many', 'seed-0')}" in capsys.readouterr().err

    gym.register("Elsewhere-v0", Counter)
    briskrl.train("ppo", "Elsewhere-v0", run_dir="run", **TINY)
    del gym.registry["Elsewhere-v0"]
    for command in ("eval", "resume"):
        assert main([command, "run"]) == 1
        assert (
            "package:Elsewhere-v0 or file.py:Elsewhere-v0.\n"
            "A run stores only its environment's id. Give the environment with --env"
            in capsys.readouterr().err
        )
    (tmp_path / "theirs.py").write_text(
        "import gymnasium, toys\ngymnasium.register('Elsewhere-v0', toys.Counter)"
    )
    assert main(["eval", "run", "--env", "theirs:Elsewhere-v0", "--episodes", "1"]) == 0
    del gym.registry["Elsewhere-v0"]

    with pytest.raises(TypeError, match="takes an agent, not this ActorPolicy"):
        briskrl.export(briskrl.load(clean).policy, "policy.onnx")


KILLER = """
import os, sys
sys.path.append({examples!r})
from curriculum import curriculum

def callback(run):
    curriculum(run)
    if run.agent.steps == 224:
        os.kill(os.getpid(), {kill:d})
"""
DOCKING = str(EXAMPLES / "curriculum.py")
OWN = {
    "a simulator, a network and a curriculum": (
        {"env": f"{DOCKING}:Docking", "network": f"{DOCKING}:network", "callback": f"{DOCKING}:curriculum"},
        [*PPO, "--info-keys", "distance"],
    ),
    "an algorithm": (
        {
            "algo": f"{EXAMPLES / 'new_algorithm.py'}:SoftQ",
            "env": "CartPole-v1",
            "callback": f"{DOCKING}:curriculum",
        },
        [*SMALL, "--warmup-steps", "32", "--updates-per-round", "1"],
    ),
}


@pytest.mark.parametrize("kind", OWN)
def test_users_own_code_trains_is_killed_resumes_and_exports(tmp_path, capsys, kind):
    def flags(*names):
        return [word for name in names if name in own for word in (f"--{name}", own[name])]

    own, settings = OWN[kind]
    (tmp_path / "killer.py").write_text(KILLER.format(examples=str(EXAMPLES), kill=SIGKILL))
    start = ["train", own.get("algo", "ppo"), own["env"], *flags("network"), *settings, "--steps", "320"]
    start += ["--checkpoint-every-steps", "160", "--log-every-steps", "32"]
    assert main([*start, "--run-dir", "unbroken", *flags("callback")]) == 0
    killed = [sys.executable, "-m", "briskrl", *start, "--run-dir", "run", "--callback", "killer.py:callback"]
    assert subprocess.run(killed).returncode == KILLED_CODE
    assert main(["resume", "run", *flags("callback")]) == 1
    assert "stores only the names of your own code" in capsys.readouterr().err

    assert main(["resume", "run", *flags(*own)]) == 0
    assert "from step 160" in capsys.readouterr().err
    assert (tensors(tmp_path / "run"), rows(tmp_path / "run")) == (
        tensors(tmp_path / "unbroken"),
        rows(tmp_path / "unbroken"),
    )
    if "network" in own:
        distances = [row["info/distance"] for row in rows(tmp_path / "run")]
        assert distances[1] < distances[5] < 1

    onnxruntime = pytest.importorskip("onnxruntime")
    assert main(["export", "run", "policy.onnx", *flags("algo", "network")]) == 0
    agent = briskrl.load("run", own.get("network"), algo=own.get("algo"))
    obs = np.random.default_rng(0).normal(size=(20, *agent.observation_space.shape)).astype(np.float32)
    (actions,) = onnxruntime.InferenceSession("policy.onnx").run(None, {"obs": obs})
    np.testing.assert_allclose(actions, [agent.act(row) for row in obs], rtol=0, atol=1e-5)


def test_seeds_give_the_runs_that_each_seed_gives_alone(clean, tmp_path, capfd):
    assert train(tmp_path / "many", "--seeds", "0", "1", config=CLEAN) == 0
    assert tensors(tmp_path / "many/seed-0") == tensors(clean) != tensors(tmp_path / "many/seed-1")
    out = capfd.readouterr().out
    assert "seed 1: Evaluation: mean return 5.00" in out
    assert "Over 2 of 2 seeds: mean return 5.00" in out


def test_ctrl_c_saves_the_running_seeds_and_leaves_no_process(tmp_path):
    command = [sys.executable, "-m", "briskrl", "train", "ppo", "CartPole-v1", *PPO, "--workers", "1"]
    command += ["--steps", "1e9", "--eval-every-steps", "0", "--run-dir", "many", "--seeds", "0", "1"]
    with in_own_terminal(command) as parent:
        while not checkpoints(tmp_path / "many/seed-0"):
            assert parent.poll() is None
            time.sleep(0.05)
        family = descendants(parent.pid)
        press_ctrl_c(parent.pid)
        assert parent.wait(60) == 130
    assert len(family) >= 2
    assert running(family) == []
    assert len(checkpoints(tmp_path / "many/seed-0")) == 2


def test_eval_takes_its_own_number_of_workers(clean, monkeypatch):
    given, evaluate = [], briskrl.evaluate
    monkeypatch.setattr(briskrl, "evaluate", lambda *a, **k: given.append(k["workers"]) or evaluate(*a, **k))
    for flags in [], ["--workers", "1"]:
        assert main(["eval", str(clean), "--episodes", "1", *flags]) == 0
    assert given == [0, 1]
