import signal
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from stored import PPO, QUICK, rows, weights
from toys import Counter

import briskrl
from briskrl.training.evaluation import Evaluation

pytestmark = pytest.mark.filterwarnings("ignore:.*could not be put back")
REPLAY = QUICK | {"num_envs": 2, "warmup_steps": 16, "batch_size": 4, "update_every_steps": 8}


@pytest.mark.parametrize(
    ("algo", "env", "settings"),
    [("ppo", "Pendulum-v1", PPO), ("rainbow", "CartPole-v1", REPLAY), ("sac", "Pendulum-v1", REPLAY)],
)
def test_watching_a_run_does_not_change_its_weights(tmp_path, algo, env, settings):
    def train(**more):
        return weights(
            briskrl.train(algo, env, steps=64, env_kwargs={"max_episode_steps": 9}, **settings | more)
        )

    plain = train(eval_every_steps=0)
    assert train(eval_every_steps=32, eval_episodes=3, run_dir=tmp_path, workers=1) == plain
    assert ["test_return" in row for row in rows(tmp_path)] == [True, True]
    assert train(seed=1) != plain


def test_periodic_evaluation_does_not_favour_short_episodes(capsys):
    eval_env = [partial(Counter, 1), partial(Counter, 9)]
    briskrl.train("ppo", Counter, steps=32, eval_env=eval_env, **PPO | {"progress": True})
    assert "recent return 2.00, test return 5.00, best 5.00" in capsys.readouterr().err


def scripted(folder, lengths, **settings):
    """A run whose evaluations, one a round, give these returns."""
    eval_env = Counter(lengths[0])

    def change(run):
        eval_env.length = lengths[run.agent.steps // 32 % len(lengths)]

    settings = PPO | {"steps": 32 * len(lengths), "eval_every_steps": 32, "eval_episodes": 1} | settings
    return briskrl.train("ppo", Counter, run_dir=folder, eval_env=eval_env, callback=change, **settings)


def test_the_best_checkpoint_is_that_of_the_best_evaluation(tmp_path):
    scripted(tmp_path, [3, 8, 8, 5])
    assert [(row["test_return"], row["best_return"]) for row in rows(tmp_path)] == [
        (3, 3),
        (8, 8),
        (8, 8),
        (5, 8),
    ]
    assert (briskrl.load(tmp_path, best=True).steps, briskrl.load(tmp_path).steps) == (64, 128)
    briskrl.resume(tmp_path, 160, Counter, callback=id, eval_env=Counter(7), progress=False)
    assert briskrl.load(tmp_path, best=True).steps == 64


def test_a_run_stops_at_its_target_and_stays_stopped(tmp_path):
    assert scripted(tmp_path, [3, 6, 9, 9], target_return=6).steps == 64
    resume = partial(briskrl.resume, tmp_path, env=Counter, callback=id, eval_env=Counter(7), progress=False)
    assert resume().steps == 64
    assert resume(target_return=None).steps == 128


def test_evaluation_that_cannot_happen_says_so():
    train = partial(briskrl.train, "ppo", steps=32, eval_every_steps=16, **PPO | {"num_envs": 1})
    with pytest.warns(UserWarning, match="Evaluation is off.*eval_env="):
        train(Counter())
    with pytest.warns(UserWarning, match="Evaluation is off: an episode has not ended"):
        assert train(partial(Counter, -1)).steps == 32
    with pytest.raises(ValueError, match="target_return needs evaluation"):
        train(Counter, eval_every_steps=0, target_return=1)
    with pytest.raises(ValueError, match="same object as the training environment"):
        train(env := Counter(), eval_env=env)
    with pytest.raises(ValueError, match="observation_space"):
        train(Counter, eval_env="CartPole-v1")


class Reporting(Counter):
    def step(self, action):
        *outcome, _ = super().step(action)
        info = {
            "t": self.t,
            "Costs": {"fuel": 2.0 * self.t, "unit": "l"},
            "maybe": None if self.t == 1 else 7,
        }
        return *outcome, info | ({"success": self.episode % 4 == 0} if self.t == 4 else {})


def test_numbers_from_info_join_the_metrics(tmp_path):
    keys = ["t", "Costs", "success", "maybe", "typo"]
    with pytest.warns(UserWarning, match=r"No step reported the info_keys \['typo'\]"):
        briskrl.train("ppo", partial(Reporting, 4), steps=32, info_keys=keys, run_dir=tmp_path, **PPO)
    assert {name: value for name, value in rows(tmp_path)[0].items() if "/" in name} == {
        "info/t": 2.5,
        "final/t": 4,
        "info/Costs/fuel": 5,
        "final/Costs/fuel": 8,
        "info/success": 0.25,
        "final/success": 0.25,
        "info/maybe": 7,
        "final/maybe": 7,
    }


def test_a_metric_cannot_be_a_spreadsheets_formula(tmp_path):
    class Named(briskrl.algos.PPO):
        def update(self, rollout):
            return {"=1+1": 3, "steps": -1}

    briskrl.train(Named, Counter, steps=32, run_dir=tmp_path, **PPO)
    assert (rows(tmp_path)[0]["'=1+1"], rows(tmp_path)[0]["steps"]) == (3, 32)


def test_the_iterator_gives_each_round_and_ends_as_train_does(tmp_path):
    settings, seen = PPO | {"steps": 96, "eval_every_steps": 64, "eval_episodes": 1}, []
    handler = signal.getsignal(signal.SIGTERM)
    for run in briskrl.train_iter("ppo", "CartPole-v1", run_dir=tmp_path, **settings):
        seen.append((run.metrics["steps"], run.evaluation is not None))
        assert signal.getsignal(signal.SIGTERM) is handler
    assert seen == [(32, False), (64, True), (96, True)]
    assert weights(briskrl.load(tmp_path)) == weights(briskrl.train("ppo", "CartPole-v1", **settings))


def test_leaving_the_iterator_closes_the_environments():
    closed = []

    class Closing(gym.Wrapper):
        def close(self):
            closed.append(self)

    for _ in briskrl.train_iter("ppo", Counter, steps=1e6, wrappers=[Closing], eval_episodes=1, **PPO):
        break
    assert len(closed) == 3


@pytest.mark.parametrize(
    ("n", "student"), [(2, 12.706), (3, 4.303), (10, 2.262), (101, 1.984), (100_001, 1.960)]
)
def test_the_interval_is_students(n, student):
    returns = np.arange(n, dtype=float)
    low, high = Evaluation(returns, returns).interval
    assert (low + high) / 2 == pytest.approx((n - 1) / 2)
    assert (high - low) / 2 / np.sqrt((n + 1) / 12) == pytest.approx(student, abs=1e-3)
