import copy
import random
import re
from dataclasses import asdict, dataclass
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from stored import rows
from torch import nn
from toys import Counter, Cue, Match

import briskrl
from briskrl import algos
from briskrl.errors import EnvError
from briskrl.training import presets
from briskrl.training.loop import Run

QUICK = {"workers": 0, "progress": False, "device": "cpu"}


def with_dropout(obs_space, action_space):
    return nn.Sequential(nn.Linear(obs_space.shape[0], 8), nn.Dropout(0.2))


def weights(env="Pendulum-v1", **options):
    agent = briskrl.train("ppo", env, steps=128, num_envs=4, rollout_steps=16, epochs=2, **QUICK | options)
    return torch.cat([weight.flatten() for weight in agent.policy.module.state_dict().values()])


def test_the_seed_alone_decides_the_weights():
    expected = weights(network=with_dropout)
    torch.rand(1)
    for workers in (0, 2, "auto"):
        assert torch.equal(weights(network=with_dropout, workers=workers), expected)
    assert not torch.equal(weights(network=with_dropout, seed=1), expected)


def test_the_callers_threads_and_random_state_are_left_alone():
    def state():
        return (
            torch.get_num_threads(),
            torch.get_rng_state().tolist(),
            np.random.get_state()[1].tolist(),
            random.getstate(),
        )

    before = state()
    weights(network=with_dropout, threads=before[0] + 1)
    assert state() == before


def test_state_dict_holds_all_that_learning_depends_on():
    options = {"network": with_dropout, "steps": 1000, "rollout_steps": 8, "workers": 0, "device": "cpu"}
    with Run("ppo", "Pendulum-v1", **options) as run, Run("ppo", "Pendulum-v1", **options) as other:
        run.advance()
        # The other's collector is brought to the same place, and then its learner is put back to scratch.
        scratch = copy.deepcopy(other.state_dict())
        other.advance()
        other.algo = type(other.algo)(
            other.envs.observation_space, other.envs.action_space, other.settings, with_dropout
        )
        other.envs.policy = other.algo.policy
        other.load_state_dict(scratch)
        other.load_state_dict(copy.deepcopy(run.state_dict()))
        run.advance()
        other.advance()
        torch.testing.assert_close(other.state_dict(), run.state_dict(), rtol=0, atol=0)


def test_a_users_class_goes_through_the_same_loop():
    seen = []

    class Constant:
        Settings = algos.OnPolicySettings

        def __init__(self, obs_space, action_space, settings, network=None):
            self.policy = self

        def initial_state(self, n):
            return None

        def act(self, obs, state, *, first, deterministic, rng):
            return np.ones(len(first), int), {}, None

        def update(self, rollout):
            seen.append((self.progress, rollout.action.sum()))
            return {"loss": 0}

    agent = briskrl.train(Constant, Counter, steps=4e1, num_envs=2, rollout_steps=5, **QUICK)
    assert seen == [(0, 10), (0.25, 10), (0.5, 10), (0.75, 10)]
    assert (agent.steps, agent.updates, agent.act(0.0)) == (40, 4, 1)


@pytest.mark.parametrize(
    ("env", "num_envs"),
    [(lambda: [Match] * 3, 3), (Match, 1), (lambda: gym.vector.SyncVectorEnv([Match] * 2), 2)],
    ids=["list", "instance", "vector"],
)
def test_environments_that_are_given_set_their_own_number(env, num_envs):
    assert briskrl.train("ppo", env(), steps=1, rollout_steps=4, progress=False).steps == 4 * num_envs


def test_filler_steps_are_not_counted():
    envs = gym.make_vec("CartPole-v1", 2, vectorization_mode="vector_entry_point", max_episode_steps=3)
    with Run("ppo", envs, rollout_steps=8) as run:
        run.advance()
    assert (run.agent.steps, run.episodes) == (12, 4)


class Spoiled(Counter):
    def __init__(self, what, length):
        super().__init__(length)
        self.what, self.count = what, 0

    def step(self, action):
        obs, reward, *rest = super().step(action)
        self.count += 1
        bad = self.what if self.count == 7 else None
        return obs * np.float32(np.nan if bad == "obs" else 1), np.inf if bad == "reward" else reward, *rest


@pytest.mark.parametrize("length", [7, 100], ids=["at an end", "midway"])
@pytest.mark.parametrize("what", ["obs", "reward"])
def test_a_nan_stops_training_before_it_is_learned_from(what, length):
    with Run("ppo", [Counter, Counter, partial(Spoiled, what, length)], rollout_steps=4, workers=0) as run:
        run.advance()
        with pytest.raises(EnvError, match=f"Environment 2 returned a NaN or infinite {what} at its step 7,"):
            run.advance()
        assert run.agent.updates == 1


def test_a_diverged_policy_is_not_blamed_on_the_environment():
    with Run("ppo", "Pendulum-v1", rollout_steps=4, workers=0, device="cpu") as run:
        run.algo.policy.module.body[-1].bias.data.fill_(np.nan)
        with pytest.raises(FloatingPointError, match="training has diverged"):
            run.advance()


def test_settings_go_over_the_preset_which_goes_over_the_spaces_defaults():
    with Run("ppo", "CartPole-v1", lam=0.5, workers=0) as run:
        assert (run.settings.lam, run.settings.gamma, run.settings.entropy_weight) == (0.5, 0.98, 0)
    with Run("ppo", Match, workers=0) as run:
        assert run.settings.entropy_weight == 0.01


def settings_of(algo, env, **options):
    with Run(algo, env, workers=0, **options) as run:
        return asdict(run.settings)


@pytest.mark.parametrize(("env", "entropy_weight"), [("CartPole-v1", 0), (Match, 0.01)])
def test_a_class_gets_the_presets_of_the_algorithm_that_it_is_or_derives_from(env, entropy_weight):
    class Derived(algos.PPO):
        pass

    by_name = settings_of("ppo", env)
    assert by_name["entropy_weight"] == entropy_weight and by_name != asdict(algos.PPOSettings(workers=0))
    assert settings_of(algos.PPO, env) == settings_of(Derived, env) == by_name


def test_a_class_gets_the_presets_of_its_nearest_built_in_base():
    class Derived(algos.Rainbow):
        pass

    assert presets.for_env(Derived, "CartPole-v1") == presets.PRESETS["rainbow"]["CartPole"]


def test_a_field_that_a_users_settings_declare_goes_over_presets_and_under_keywords():
    class Derived(algos.PPO):
        @dataclass(frozen=True, kw_only=True)
        class Settings(algos.PPOSettings):
            gamma: float = 0.99  # the built-in default, but now asked for
            entropy_weight: float = 0.5
            lam: float = 0.1

    settings = settings_of(Derived, "CartPole-v1", lam=0.2)
    assert [settings[name] for name in ("gamma", "entropy_weight", "lam", "epochs")] == [0.99, 0.5, 0.2, 20]


def test_a_preset_is_left_out_where_the_settings_lack_its_field():
    class Derived(algos.PPO):
        Settings = algos.OnPolicySettings

    assert presets.PRESETS["ppo"]["Taxi"] == {"epochs": 4, "lr": 2e-3}
    assert presets.for_env(Derived, "Taxi-v4") == {"lr": 2e-3}


@pytest.mark.filterwarnings("ignore:The update of Jittery")
def test_a_users_field_called_jit_keeps_its_own_meaning(tmp_path):
    class Jittery(algos.PPO):
        @dataclass(frozen=True, kw_only=True)
        class Settings(algos.PPOSettings):
            jit: bool = True

        def policy_loss(self, log_prob, batch):
            # The built-in setting would make it an error that this cannot be compiled.
            return super().policy_loss(log_prob, batch) * (1 + 0 * log_prob.detach().numpy().sum())

    options = {"steps": 16, "num_envs": 2, "rollout_steps": 4, "epochs": 4, "eval_every_steps": 8}
    *_, run = briskrl.train_iter(Jittery, Match, run_dir=tmp_path, **options, **QUICK)
    assert run.settings.jit is True
    assert run.agent.policy.step.mode == briskrl.load(tmp_path, algo=Jittery).policy.step.mode == "auto"
    with pytest.raises(ValueError, match="jit cannot change"):
        briskrl.resume(tmp_path, env=Match, algo=Jittery, jit=False)


def test_a_metric_keeps_its_latest_value_in_callbacks_rows_and_resumes(tmp_path):
    class Sometimes(algos.PPO):
        def update(self, rollout):
            metrics = super().update(rollout)
            return (
                metrics | {"rare": torch.tensor(self.progress)} if self.progress in (0.25, 0.5) else metrics
            )

    seen = []
    own = {
        "algo": Sometimes,
        "env": "CartPole-v1",
        "callback": lambda run: seen.append(run.metrics.get("rare")),
    }
    options = {"steps": 32, "num_envs": 2, "rollout_steps": 4, "epochs": 1, "log_every_steps": 8}
    briskrl.train(**own, run_dir=tmp_path, **options, **QUICK)
    briskrl.resume(tmp_path, 40, **own, progress=False)
    assert seen == [row.get("rare") for row in rows(tmp_path)] == [None, 0.25, 0.5, 0.5, 0.5]


def test_every_preset_is_valid():
    for table in (presets.PRESETS, presets.SPACE_DEFAULTS):
        for algo, entries in table.items():
            for values in entries.values():
                settings = algos.settings_class(algo).of(**values)
                assert {name: getattr(settings, name) for name in values} == values


def test_atari_ids_get_the_standard_preprocessing_and_the_published_settings():
    with Run("ppo", "PongNoFrameskip-v4", steps=8, num_envs=2, rollout_steps=4, workers=0) as run:
        run.advance()
    assert (run.settings.clip, run.settings.lr, run.settings.hidden) == (0.1, 2.5e-4, ())
    obs, _ = run.agent.wrap(gym.make("PongNoFrameskip-v4")).reset(seed=0)
    assert obs.shape == (4, 84, 84)
    assert run.agent.act(obs) in range(6)


def test_progress_is_plain_lines_off_a_terminal(capsys):
    briskrl.train("ppo", Counter, steps=64, rollout_steps=8, workers=0)
    out, err = capsys.readouterr()
    assert out == ""
    assert re.fullmatch(
        r"64/64 steps, [\d,]+ steps/s on cpu, 0:00:00 left \| recent return 2.00 \| "
        r"time: environment \d+%, policy \d+%, learning \d+%\n",
        err,
    )


def test_an_agent_says_what_it_needs():
    agent = briskrl.train("ppo", Cue, steps=1, rollout_steps=2, recurrent="gru", **QUICK)
    with pytest.raises(ValueError, match=r"agent\.step"):
        agent.act(np.zeros(2))
    with pytest.raises(ValueError, match=r"obs with shape \(5, 2\).*not a batch"):
        agent.step(np.zeros((5, 2)))
    with pytest.raises(ValueError, match="was trained with the observation_space"):
        briskrl.evaluate(agent, "CartPole-v1", workers=0)
