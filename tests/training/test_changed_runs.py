"""Runs whose total, environment, metrics or folder a user changes."""

import json
import shutil
from fractions import Fraction
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from stored import PPO, QUICK, Crash, checkpoints, crash_at, rows
from torch import nn
from toys import Counter

import briskrl
from briskrl.runs import metrics

pytestmark = pytest.mark.filterwarnings(
    "ignore:The run goes on without its callback", "ignore:.*(could not be put back|start afresh)"
)
train = partial(briskrl.train, **PPO, jit=False)
resume = partial(briskrl.resume, progress=False)
REPLAY = QUICK | {
    "jit": False,
    "warmup_steps": 0,
    "batch_size": 2,
    "update_every_steps": 16,
    "updates_per_round": 1,
}


def watch(seen, name):
    return lambda run: seen.append(float(getattr(run.algo.policy.module.head, name)))


def test_epsilon_waits_for_the_schedule_of_a_higher_total(tmp_path, capsys):
    """Rounds of 16 steps. The first run's last update is at 3/4 of its total, as is the second's at step 96."""
    seen = []
    options = REPLAY | {"epsilon_share": 1, "epsilon_end": 0, "lr": 0.01, "lr_schedule": "linear"}
    briskrl.train(
        "dqn", "CartPole-v1", steps=64, run_dir=tmp_path, callback=watch(seen, "epsilon"), **options
    )
    with pytest.raises(Crash):  # after which the record no longer has the first total
        briskrl.resume(tmp_path, 128, callback=crash_at(0))
    assert "now spans the new total of steps, so lr goes from 0 to 0.005." in capsys.readouterr().err
    resume(tmp_path, callback=watch(seen, "epsilon"))
    assert seen == [1, 0.75, 0.5, 0.25, 0.25, 0.25, 0.25, 0.125]


def test_the_noise_of_td3_does_not_rise_either(tmp_path):
    seen, options = [], REPLAY | {"noise": 1, "noise_schedule": "linear"}
    briskrl.train("td3", "Pendulum-v1", steps=32, run_dir=tmp_path, **options)
    resume(tmp_path, 128, callback=watch(seen, "deviation"))
    assert seen == [0.5, 0.5, 0.5, 0.375, 0.25, 0.125]


def test_a_run_of_the_first_release_does_not_explore_more_on_a_higher_total(tmp_path):
    folder, seen = shutil.copytree(Path(__file__).parents[1] / "fixtures/run-v1-dqn", tmp_path / "run"), []
    epsilon = float(briskrl.load(folder).policy.module.head.epsilon)
    with pytest.raises(Crash):
        resume(folder, 32_000, callback=crash_at(0), jit=False)
    with pytest.raises(Crash):
        resume(folder, callback=crash_at(200, watch(seen, "epsilon")))
    assert set(seen) == {epsilon} and epsilon < 0.5


@pytest.mark.filterwarnings("ignore:This run will learn nothing")
def test_a_run_that_ended_within_its_warm_up_still_explores(tmp_path):
    seen, options = [], REPLAY | {"warmup_steps": 32, "epsilon_share": 1, "epsilon_end": 0}
    briskrl.train("dqn", "CartPole-v1", steps=32, run_dir=tmp_path, **options)
    resume(tmp_path, 128, callback=watch(seen, "epsilon"))
    assert seen[0] == 0.75


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"env": Counter, "env_kwargs": {"length": 9}}, {"env": Counter, "env_kwargs": {"length": 3}}),
        ({"env": partial(Counter, 9)}, {"env": partial(Counter, 3)}),
        ({"env": partial(Counter, 9)}, {"env": partial(Counter, 9), "eval_env": lambda: Counter(3)}),
    ],
    ids=["env_kwargs", "env", "eval_env"],
)
def test_on_another_environment_the_best_is_chosen_anew(tmp_path, first, second):
    train("ppo", steps=32, eval_every_steps=32, run_dir=tmp_path, **first)
    with pytest.warns(UserWarning, match="chosen anew.*best-until-32"), pytest.raises(Crash):
        resume(tmp_path, 64, callback=crash_at(0), **second)
    resume(tmp_path, 96, **second)
    assert [row["best_return"] for row in rows(tmp_path)] == [9, 3, 3]
    assert briskrl.load(tmp_path, best=True).steps == 64
    assert [path.name for path in (tmp_path / "best-until-32").iterdir()] == ["000001-steps-32"]


class Saved(Counter):
    """Its state includes the argument of its constructor."""

    def state_dict(self):
        return {"length": self.length, "episode": self.episode, "t": self.t}

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize("eval_env", [None, Counter])
def test_another_environment_gets_none_of_the_old_ones_state(tmp_path, eval_env):
    def shorten(run):
        run.envs.set_attr("length", 7)

    train(
        "ppo",
        Saved,
        steps=32,
        env_kwargs={"length": 9},
        eval_env=eval_env,
        callback=shorten,
        run_dir=tmp_path,
    )
    with pytest.warns(UserWarning, match=r"start afresh.*\['length'\].*set_attr"), pytest.raises(Crash):
        resume(tmp_path, 64, Saved, env_kwargs={"length": 3}, eval_env=eval_env, callback=crash_at(0))
    resume(tmp_path, env=Saved, eval_env=eval_env)  # The record no longer has the first length.
    assert rows(tmp_path)[-1]["return"] == 3


def test_another_environment_keeps_the_statistics_of_a_normalising_wrapper(tmp_path):
    def count(run):
        counts.append(int(run.envs.get_attr("return_rms")[0].count))

    counts, options = [], {"wrappers": [gym.wrappers.NormalizeReward], "callback": count}
    train("ppo", "Pendulum-v1", steps=32, run_dir=tmp_path, **options)
    with pytest.warns(UserWarning, match="start afresh"):
        resume(tmp_path, 64, env_kwargs={"g": 3.0}, **options)
    assert counts == [16, 32]


def test_the_same_environment_under_another_spelling_keeps_its_best(tmp_path):
    train(
        "ppo",
        Counter,
        steps=32,
        eval_every_steps=32,
        run_dir=tmp_path,
        env_kwargs={"length": 9, "end": "both"},
    )
    resume(tmp_path, 64, "toys:Counter", env_kwargs={"end": "both", "length": 9}, wrappers=[])
    resume(tmp_path, 96, f"{Path(__file__).parents[1] / 'toys.py'}:Counter")
    assert briskrl.load(tmp_path, best=True).steps == 32


def test_only_what_the_run_wrote_is_deleted_or_read(tmp_path):
    train("ppo", Counter, steps=32, run_dir=tmp_path, checkpoint_every_steps=32)
    (first,) = checkpoints(tmp_path)
    copies = [
        shutil.copytree(first, first.with_name(name))
        for name in (f"{first.name}.keep", "000099-steps-32 copy")
    ]
    (first / "notes.txt").write_text("mine")
    resume(tmp_path, 128, Counter)
    assert [len(list(copy.iterdir())) for copy in copies] == [3, 3]
    assert [path.name for path in first.iterdir()] == ["notes.txt"]
    assert not list(first.parent.glob("000002-*"))
    shutil.copytree(copies[0], first.with_name("000999-steps-32.old"))
    assert briskrl.load(tmp_path).steps == 128


@pytest.mark.parametrize("replaced", [False, True])
def test_a_run_whose_record_is_gone_stops_and_writes_nothing_more(tmp_path, replaced):
    def delete(run):
        if run.agent.steps == 64:
            (tmp_path / "a/run.json").unlink()
            if replaced:
                shutil.copy(tmp_path / "b/run.json", tmp_path / "a")

    train("ppo", Counter, steps=96, run_dir=tmp_path / "b", callback=lambda run: None)
    with pytest.raises(FileNotFoundError, match="was deleted, moved or replaced"):
        train("ppo", Counter, steps=96, run_dir=tmp_path / "a", callback=delete)
    assert [path.name for path in checkpoints(tmp_path / "a")] == ["000001-steps-32"]


def test_an_evaluation_does_not_make_a_deleted_folder_again(tmp_path):
    def delete(run):
        if run.agent.steps == 64:
            shutil.rmtree(tmp_path / "run", ignore_errors=True)  # Windows keeps the lock.

    with pytest.raises(FileNotFoundError, match="was deleted"):
        train("ppo", Counter, steps=96, eval_every_steps=96, run_dir=tmp_path / "run", callback=delete)
    assert {path.name for path in tmp_path.rglob("*")} <= {"run", "lock"}


def test_deleted_metrics_begin_again_with_their_header(tmp_path):
    def delete(run):
        if run.agent.steps == 64:
            (tmp_path / "metrics.csv").unlink()

    train("ppo", Counter, steps=64, log_every_steps=32, run_dir=tmp_path, callback=delete)
    assert [row["steps"] for row in rows(tmp_path)] == [64]


def test_numbers_assigned_to_the_metrics_are_logged_and_stay_across_a_resume(tmp_path):
    def assign(run):
        history.append(shown := run.metrics)
        if run.metrics["steps"] == 64:
            shown.update(mine=torch.tensor(1.5), steps=-1, note="text")
            assert run.metrics["mine"] == 1.5

    history = []
    with pytest.warns(UserWarning, match=r"\['note'\] is not a number"):
        train("ppo", Counter, steps=96, log_every_steps=32, run_dir=tmp_path, callback=assign)
    resume(tmp_path, 128, Counter)
    logged = [(row["steps"], row.get("mine"), row.get("user/steps")) for row in rows(tmp_path)]
    assert logged == [(32, None, None), (64, 1.5, -1), (96, 1.5, -1), (128, 1.5, -1)]
    assert [json.loads(json.dumps(each))["steps"] for each in history] == [32, 64, 96]


def test_a_metric_with_a_name_that_is_taken_is_kept_apart(tmp_path):
    class Timed(briskrl.algos.PPO):
        def update(self, rollout):
            return {"seconds": -5, "return": -6, "test_return": -7}

    train(Timed, Counter, steps=32, run_dir=tmp_path)
    (row,) = metrics.read(tmp_path)
    assert [float(row[name]) for name in ("user/seconds", "user/return", "user/test_return", "return")] == [
        -5,
        -6,
        -7,
        2,
    ]
    assert float(row["seconds"]) >= 0 and "test_return" not in row


def test_line_ends_in_an_info_key_stay_in_its_one_column(tmp_path):
    class Reporting(Counter):
        def step(self, action):
            return *super().step(action)[:4], {"a": {"b\rc": 1, "b\r\nc": 2, "b\nc": 3}}

    train("ppo", Reporting, steps=32, info_keys=["a"], run_dir=tmp_path)
    resume(tmp_path, 64, Reporting)
    infos = [{name: x for name, x in row.items() if name.startswith("info/")} for row in rows(tmp_path)]
    assert infos == [{"info/a/b\rc": 1, "info/a/b\r\nc": 2, "info/a/b\nc": 3}] * 2


@pytest.mark.parametrize(("value", "allow_pickle"), [(Fraction(1, 3), False), (lambda: 0, True)])
def test_set_attr_refuses_at_once_what_a_checkpoint_could_not_hold(tmp_path, value, allow_pickle):
    def change(run):
        with pytest.raises(ValueError, match=r"set_attr\('length'\)"):
            run.envs.set_attr("length", [3, value])
        assert run.envs.get_attr("length") == (2, 2)
        run.envs.set_attr("weight", torch.ones(2))

    train("ppo", Counter, steps=32, run_dir=tmp_path, callback=change, allow_pickle=allow_pickle)
    assert briskrl.load(tmp_path).steps == 32


def test_a_new_key_of_user_state_is_checked_in_its_own_round(tmp_path):
    def remember(run):
        seen.append(run.agent.steps)
        run.user_state.update({"share": Fraction(1, 3)} if run.agent.steps == 64 else {})

    seen = []
    with pytest.raises(ValueError, match="user_state holds a Fraction"):
        train("ppo", Counter, steps=320, run_dir=tmp_path, callback=remember, checkpoint_every_steps=0)
    assert seen == [32, 64]


def test_the_module_of_a_finished_agent_acts_as_the_agent_does(tmp_path):
    def network(*_):
        return nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.5))

    obs = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)
    trained = train("ppo", "Pendulum-v1", steps=32, network=network, run_dir=tmp_path)
    for run in briskrl.train_iter("ppo", "Pendulum-v1", steps=64, network=network, jit=False, **PPO):
        left_early = run.agent
        break
    for agent in trained, left_early, briskrl.load(tmp_path, network), resume(tmp_path, 64, network=network):
        expected = [agent.act(row) for row in obs]
        np.testing.assert_allclose(
            agent.policy.module(torch.from_numpy(obs))[0].detach(), expected, atol=1e-6
        )
        np.testing.assert_array_equal([agent.act(row) for row in obs], expected)


class Whole(nn.Linear):
    def __init__(self, *spaces, extra=()):
        super().__init__(3, 1)
        self.names = ["policy", "value", *extra]

    def forward(self, obs):
        return dict.fromkeys(self.names, super().forward(obs))


def test_outputs_of_a_whole_network_that_nothing_reads_are_not_silently_ignored(tmp_path):
    with_log_std = partial(Whole, extra=["log_std"])
    with pytest.raises(ValueError, match=r"does not read \['log_std'\].*Leave that output out"):
        train("ppo", "Pendulum-v1", steps=32, network=with_log_std, run_dir=tmp_path)
    with pytest.warns(UserWarning, match=r"does not read \['reward'\]"):
        train("ppo", "Pendulum-v1", steps=32, network=partial(Whole, extra=["reward"]), run_dir=tmp_path)
    assert briskrl.load(tmp_path, with_log_std).steps == 32
    with pytest.warns(UserWarning, match="log_std"):
        assert resume(tmp_path, 64, network=with_log_std).steps == 64
