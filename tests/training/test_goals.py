"""Hindsight, demonstrations and correlated noise in whole runs."""

from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from stored import QUICK, Crash, crash_at, rows, tensors, weights
from toys import Bits

import briskrl
from briskrl import algos
from briskrl.cli import main
from briskrl.training.loop import Run

pytestmark = pytest.mark.filterwarnings(
    "error:A step's reward", "ignore:The run goes on without its callback"
)

SHORT = QUICK | {"batch_size": 20, "warmup_steps": 32, "eval_every_steps": 0, "jit": False}
SHORT |= {"update_every_steps": 4, "updates_per_round": 1}


class Reach(gym.Env):
    """A point on a line, which pays `price` for each step that ends far from its goal. Its info holds text."""

    observation_space = gym.spaces.Dict(
        {key: gym.spaces.Box(-9, 9, (1,)) for key in ("observation", "achieved_goal", "desired_goal")}
    )
    action_space = gym.spaces.Box(-1, 1, (1,))
    price, closed = 1.0, False

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -self.price * (abs(achieved_goal - desired_goal)[..., 0] > 0.1) - info["effort"]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.t = np.zeros(1, np.float32), 0
        return self.observe(), {}

    def step(self, action):
        self.place, self.t = self.place + action, self.t + 1
        obs, info = self.observe(), {"effort": abs(float(action[0])), "mood": "calm"}
        return obs, self.compute_reward(self.place, obs["desired_goal"], info), False, self.t == 5, info

    def observe(self):
        return {"observation": self.place, "achieved_goal": self.place, "desired_goal": np.float32([8])}

    def state_dict(self):
        return {"place": self.place, "t": self.t}

    def load_state_dict(self, state):
        vars(self).update(state)

    def close(self):
        self.closed = True


def watching(algo):
    """A subclass of `algo`, and the list of the batches that it gets."""
    seen = []

    class Watching(algos.algorithm_class(algo)):
        def update(self, batch):
            seen.append(batch)
            return super().update(batch)

    return Watching, seen


def recorded(env, policy=None, steps=40, info_keys=None):
    buffer = briskrl.ReplayBuffer(steps, info_keys=info_keys)
    with briskrl.Collector(env, policy, steps=steps, workers=0, seed=9) as collector:
        buffer.add(next(collector))
    return buffer


def assert_relabelled(batch, price=1.0):
    goal, after = batch.obs["desired_goal"], batch.next_obs["achieved_goal"]
    assert (goal != 8).sum() == 16
    assert torch.allclose(batch.reward, (-price * ((after - goal).abs() > 0.1) - batch.action.abs())[:, 0])


@pytest.mark.parametrize("algo", ["ddpg", "td3", "sac", "redq", "tqc"])
def test_each_batch_of_continuous_actions_has_its_share_of_new_goals(algo):
    kind, seen = watching(algo)
    briskrl.train(kind, Reach, steps=64, hindsight=True, prioritized=algo == "td3", **SHORT)
    assert len(seen) == 8
    for batch in seen:
        assert_relabelled(batch)


@pytest.mark.parametrize("algo", ["dqn", "rainbow", "discrete_sac"])
def test_each_batch_of_discrete_actions_ends_where_its_new_goals_are_reached(algo):
    kind, seen = watching(algo)
    briskrl.train(kind, Bits, steps=64, hindsight=True, n_step=3, **SHORT)
    for batch in seen:
        reached = (batch.next_obs["achieved_goal"] == batch.obs["desired_goal"]).all(1)
        assert reached.any() and torch.equal(reached, batch.terminated)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda: Reach(), {}),
        (lambda: gym.vector.SyncVectorEnv([Reach] * 2), {}),
        (lambda: Reach, {"num_envs": 2, "actors": 1, "noise_correlation": 0.5}),
    ],
    ids=["instance", "vector", "actor"],
)
def test_rewards_follow_set_attr_wherever_the_environments_are(make, options):
    (kind, seen), env = watching("sac"), make()

    def raise_price(run):
        run.envs.set_attr("price", 3.0)

    # The first round's steps had the old price, and have left the buffer by the first update.
    settings = SHORT | {"buffer_size": 16, "warmup_steps": 96, "hindsight": True} | options
    briskrl.train(kind, env, steps=128, callback=raise_price, **settings)
    assert_relabelled(seen[-1], price=3.0)
    assert not env.closed


def test_dqn_learns_to_flip_bits_with_hindsight():
    env, settings = lambda: Bits(8), {"hidden": (64,), "gamma": 0.9, "n_step": 1, "lr": 5e-3, "jit": True}
    agent = briskrl.train("dqn", env, steps=10_000, hindsight=True, eval_every_steps=0, **QUICK | settings)
    assert briskrl.evaluate(agent, env, episodes=50, workers=0).success_rate >= 0.9


@pytest.mark.parametrize("prioritized", [False, True])
def test_each_batch_has_its_share_of_demonstrations(prioritized):
    kind, seen = watching("sac")
    dataset = recorded("Pendulum-v1", lambda obs: np.full((1, 1), 0.125, np.float32))
    settings = SHORT | {"dataset": dataset, "dataset_share": 0.25, "prioritized": prioritized}
    briskrl.train(kind, "Pendulum-v1", steps=64, **settings)
    assert [int((batch.action == 0.125).sum()) for batch in seen] == [5] * 8


def test_all_three_resume_exactly_with_the_compiled_step(tmp_path):
    recorded(Reach).save(tmp_path / "demos.zip")
    settings = SHORT | {"hindsight": True, "dataset": tmp_path / "demos.zip", "noise_correlation": 0.9}
    settings |= {"steps": 256, "checkpoint_every_steps": 128, "buffer_size": 50, "n_step": 2, "jit": True}
    briskrl.train("sac", Reach, run_dir=tmp_path / "a", **settings)
    with pytest.raises(Crash):
        briskrl.train("sac", Reach, run_dir=tmp_path / "b", callback=crash_at(200), **settings)
    briskrl.resume(tmp_path / "b", env=Reach, progress=False)
    assert (tensors(tmp_path / "a"), rows(tmp_path / "a")) == (tensors(tmp_path / "b"), rows(tmp_path / "b"))


def test_the_command_line_gives_the_same_run(tmp_path):
    env, demos = f"{Path(__file__)}:Reach", tmp_path / "demos.zip"
    recorded(Reach).save(demos)
    settings = {"steps": 64, "hidden": 8, "warmup_steps": 48, "workers": 0, "jit": False, "dataset": demos}
    settings |= {
        "hindsight_share": 0.5,
        "dataset_share": 0.1,
        "noise_correlation": 0.9,
        "eval_every_steps": 0,
    }
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    assert main(["train", "td3", env, "--hindsight", *flags, "--run-dir", str(tmp_path / "run")]) == 0
    agent = briskrl.train("td3", env, hindsight=True, progress=False, **settings)
    assert weights(briskrl.load(tmp_path / "run")) == weights(agent)


@pytest.mark.filterwarnings("error:config.toml cannot hold")
def test_a_run_without_a_dataset_can_be_repeated_from_its_config(tmp_path):
    agent = briskrl.train("dqn", "CartPole-v1", steps=48, run_dir=tmp_path / "a", **SHORT)
    flags = [f"--config={tmp_path / 'a/config.toml'}", f"--run-dir={tmp_path / 'b'}"]
    assert main(["train", "dqn", "CartPole-v1", *flags]) == 0
    assert weights(briskrl.load(tmp_path / "b")) == weights(agent)


def test_a_key_of_info_that_a_wrapper_has_taken_is_named():
    class Moving(Reach):
        def reset(self, **options):
            return super().reset(**options)[0], {"effort": 0.0}

    wrappers = [briskrl.wrappers.ObserveInfo(["effort"])]
    with pytest.raises(ValueError, match=r"needs the key 'effort'.*ObserveInfo"):
        briskrl.train("sac", Moving, steps=48, hindsight=True, wrappers=wrappers, **SHORT)


def test_a_users_fields_of_these_names_keep_their_own_meaning():
    @dataclass(frozen=True, kw_only=True)
    class Own(algos.SACSettings):
        hindsight: int = 3
        dataset: str = "mine"
        noise_correlation: float = -2.0

    kind = type("Mine", (algos.SAC,), {"Settings": Own})
    assert briskrl.train(kind, "Pendulum-v1", steps=48, **SHORT).updates == 4


class NoReward(Bits):
    compute_reward = property()


@pytest.mark.parametrize(
    ("algo", "env", "settings", "message"),
    [
        ("dqn", "CartPole-v1", {"hindsight": True}, "needs a Dict observation"),
        ("dqn", NoReward, {"hindsight": True}, "needs an environment with compute_reward"),
        ("dqn", Bits, {"hindsight": True, "recurrent": "gru"}, "hindsight cannot be used with recurrent"),
        ("dqn", Bits, {"hindsight_share": 0.5}, "hindsight_share has no effect without hindsight"),
        ("dqn", Bits, {"dataset_share": 0.1}, "dataset_share has no effect without dataset"),
        ("dqn", Bits, {"dataset": "missing.zip"}, "is not a file"),
        ("dqn", Bits, {"noise_correlation": 0.5}, "Unknown setting 'noise_correlation'"),
        ("ppo", Bits, {"hindsight": True}, "Unknown setting 'hindsight'"),
        ("sac", Reach, {"noise_correlation": 2}, "noise_correlation must be a finite number from 0 to 1"),
        ("sac", Reach, {"dataset": lambda: recorded("Pendulum-v1")}, "The dataset has no obs"),
        ("sac", Reach, {"hindsight": True, "dataset": lambda: recorded(Reach, info_keys=())}, "key 'effort'"),
    ],
)
def test_what_cannot_apply_is_refused_before_a_folder_is_made(algo, env, settings, message, tmp_path):
    settings = {name: value() if callable(value) else value for name, value in settings.items()}
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        briskrl.train(algo, env, steps=64, run_dir=tmp_path / "run", **QUICK, **settings)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("algo", "jit"), [("td3", True), ("sac", False)])
def test_correlated_noise_keeps_its_deviation_and_starts_anew_in_each_episode(algo, jit):
    settings = {"workers": 0, "hidden": (8,), "num_envs": 200, "noise_correlation": 0.8, "jit": jit}
    with Run(algo, Reach, **settings) as run, torch.no_grad():
        for weight in run.algo.policy.module.body.parameters():
            weight.zero_()  # The mean is then 0, and SAC's deviation 1.
        action = run.envs.take(100).action.reshape(20, 5, 200)
        assert run.agent.act(Reach().reset()[0], deterministic=True) == 0
    noise = np.arctanh(action) if algo == "sac" else action / 0.1
    assert noise.std((0, 2)) == pytest.approx([1] * 5, abs=0.04)
    assert [(noise[:, 0] * noise[:, t]).mean() for t in (1, 2, 4)] == pytest.approx(
        [0.8, 0.64, 0.41], abs=0.06
    )
    assert (noise[:-1, 4] * noise[1:, 0]).mean() == pytest.approx(0, abs=0.06)
