import copy
from functools import partial

import gymnasium as gym
import h5py
import numpy as np
import pytest
import torch
from streams import everything
from toys import Counter

import briskrl
from briskrl import algos, cli, tree
from briskrl.errors import EnvError
from briskrl.interop.d4rl import from_d4rl
from briskrl.interop.minari import to_minari
from briskrl.training.loop import Run

QUICK = {"workers": 0, "device": "cpu", "hidden": (8,), "batch_size": 8}


class Watcher(torch.nn.Module):
    """Always takes action 1, and keeps the batches that it is given."""

    Settings = algos.OffPolicySettings

    def __init__(self, *_, network):
        super().__init__()
        self.policy, self.batches = lambda obs: np.ones(len(obs), int), []

    def update(self, batch):
        self.batches.append(batch)


def finish(run):
    with run:
        while not run.finished:
            run.advance()
    return run


@pytest.mark.parametrize(("num_envs", "every", "per_round"), [(1, 1, 1), (3, 4, 1), (4, 1, 2), (2, 7, 20)])
def test_the_ratio_of_updates_to_steps_is_exact_after_every_round(num_envs, every, per_round):
    ratio = {"num_envs": num_envs, "update_every_steps": every, "updates_per_round": per_round}
    with Run(Watcher, Counter, steps=99, warmup_steps=10, **ratio, **QUICK) as run:
        while not run.finished:
            run.advance()
            assert len(run.algo.batches) == max(run.agent.steps - 10, 0) // every * per_round
    assert 99 <= run.agent.steps == len(run.feed.buffer) < 99 + every + num_envs
    assert {len(batch.reward) for batch in run.algo.batches} == {8}
    assert len({tuple(batch.index.tolist()) for batch in run.algo.batches}) == run.agent.updates


def test_actions_are_random_during_the_warm_up_and_the_policys_after_it():
    run = finish(Run(Watcher, partial(Counter, 100), steps=60, warmup_steps=40, **QUICK))
    [episode] = run.feed.buffer.episodes()
    assert 10 < episode.action[:40].sum() < 30
    assert episode.action[40:].all()


class Follower(Watcher):
    """Its action is the number of its updates so far, modulo 2."""

    def __init__(self, *_, network):
        super().__init__(network=network)
        self.policy = lambda obs: np.full(len(tree.leaves(obs)[0]), len(self.batches) % 2)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("num_envs", "every", "per_round"), [(1, 1, 1), (3, 1, 1), (2, 3, 1), (2, 2, 3)])
def test_every_step_is_stored_and_was_taken_after_the_latest_update(num_envs, every, per_round, workers):
    ratio = {"num_envs": num_envs, "update_every_steps": every, "updates_per_round": per_round}
    options = QUICK | {"workers": min(workers, num_envs)}
    run = finish(Run(Follower, partial(Counter, 5), steps=150, warmup_steps=0, **ratio, **options))
    expected, updates = [], 0
    for t in range(run.agent.steps // num_envs):
        obs = t // 5 * 100 + t % 5
        expected += [(obs, updates % 2, obs + 1, t % 5 == 4)] * num_envs
        if (t + 1) % -(-every // num_envs) == 0:
            updates = (t + 1) * num_envs // every * per_round
    stored = everything(run.feed.buffer)
    assert list(zip(stored.obs, stored.action, stored.next_obs, stored.terminated, strict=True)) == expected
    assert (run.agent.updates, run.episodes) == (updates, len(expected) // num_envs // 5 * num_envs)


@pytest.mark.parametrize("mode", list(gym.vector.AutoresetMode))
def test_a_vector_environment_earns_updates_only_with_real_steps(mode):
    envs = gym.vector.SyncVectorEnv([partial(Counter, 3), partial(Counter, 5)], autoreset_mode=mode)
    run = finish(Run(Watcher, envs, steps=99, warmup_steps=10, update_every_steps=1, **QUICK))
    stored = everything(run.feed.buffer)
    assert len(stored.obs) == run.agent.steps == run.agent.updates + 10
    assert (stored.next_obs == stored.obs + 1).all()


@pytest.mark.parametrize("num_envs", [1, 3, 8])
def test_a_transition_waits_at_most_16_updates_to_be_drawn(num_envs):
    options = QUICK | {"batch_size": 2000, "num_envs": num_envs, "update_every_steps": 1}
    run = finish(Run(Watcher, Counter, steps=100, warmup_steps=0, updates_per_round=1, **options))
    for update, batch in enumerate(run.algo.batches):  # Update `k` is earned by transition `k`.
        assert update - 16 <= batch.index.max() < update + num_envs


class Clock(gym.Env):
    """Its observation is a dict, with the number of its steps so far."""

    observation_space = gym.spaces.Dict(t=gym.spaces.Box(0, 1e4, (1,)), odd=gym.spaces.Discrete(2))
    action_space, t = gym.spaces.Discrete(2), 0

    def reset(self, *, seed=None, options=None):
        return {"t": np.float32([self.t]), "odd": self.t % 2}, {}

    def step(self, action):
        self.t += 1
        return self.reset()[0], float(self.t), False, False, {}


@pytest.mark.parametrize(("every", "per_round"), [(1, 1), (3, 2), (50, 128)])
def test_long_rounds_keep_the_counts_and_use_every_drawn_row_once(every, per_round, monkeypatch):
    drawn, sample = [], briskrl.ReplayBuffer.sample
    monkeypatch.setattr(
        briskrl.ReplayBuffer, "sample", lambda *args, **kw: drawn.append(sample(*args, **kw)) or drawn[-1]
    )
    ratio, ends = {"num_envs": 1, "update_every_steps": every, "updates_per_round": per_round}, [0]
    with Run(Follower, Clock, steps=4500, warmup_steps=3900, **ratio, **QUICK) as run:
        while not run.finished:
            run.advance()
            ends.append(run.agent.steps)
            assert run.agent.updates == max(run.agent.steps - 3900, 0) // every * per_round
    assert ends[-1] == len(run.feed.buffer) == 4500
    assert 48 < max(np.diff(ends)) < 64 + every
    used = run.algo.batches
    assert torch.equal(torch.cat([x.index for x in used]), torch.cat([x.index for x in drawn]))
    for batch in used:
        assert batch.obs["t"][:, 0].tolist() == batch.index.tolist() == (batch.reward - 1).tolist()
        assert torch.equal(batch.next_obs["odd"], (batch.index + 1) % 2)


def test_with_many_environments_a_large_buffer_does_not_delay_evaluations_and_checkpoints():
    ratio, ends = {"num_envs": 16, "update_every_steps": 1, "updates_per_round": 1}, [0]
    with Run(Watcher, Counter, steps=5120, warmup_steps=4096, **ratio, **QUICK) as run:
        while not run.finished:
            run.advance()
            ends.append(run.agent.steps)
    assert set(np.diff(ends)) == {16 * 16}
    assert run.agent.updates == 1024


def test_a_run_resumes_exactly_on_either_side_of_its_first_long_round(tmp_path):
    own = {"warmup_steps": 4000, "update_every_steps": 1, "updates_per_round": 1, "num_envs": 1}
    train = partial(briskrl.train, "dqn", "CartPole-v1", steps=4300, progress=False, **own, **QUICK)
    expected = copy.deepcopy(train(eval_every_steps=0).policy.module.state_dict())

    def stop_at(steps):
        return lambda run: run.agent.steps >= steps and run.stop()

    stopped = train(run_dir=tmp_path, callback=stop_at(4080), eval_every_steps=0, log_every_steps=1)
    assert stopped.steps == 4080
    assert briskrl.resume(tmp_path, progress=False, callback=stop_at(4100)).steps == 4096 + 64
    resumed = briskrl.resume(tmp_path, progress=False, callback=lambda run: None)
    torch.testing.assert_close(resumed.policy.module.state_dict(), expected, rtol=0, atol=0)


class Spoiled(gym.Env):
    """Its 21st step gives a NaN observation. If it is `strict`, it raises at the step after."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (2,)), gym.spaces.Discrete(2)

    def __init__(self, strict):
        self.strict, self.count = strict, 0

    def reset(self, *, seed=None, options=None):
        return np.zeros(2, np.float32), {}

    def step(self, action):
        assert not (self.strict and self.count == 21)
        self.count += 1
        return np.full(2, np.nan if self.count == 21 else 0, np.float32), 0.0, False, False, {}


@pytest.mark.parametrize("strict", [False, True])
def test_a_nan_in_the_middle_of_a_round_is_named_and_never_learned_from(strict):
    ratio = {"warmup_steps": 0, "update_every_steps": 1, "updates_per_round": 1}
    run = Run(Watcher, partial(Spoiled, strict), steps=99, **ratio, **QUICK)
    with pytest.raises(EnvError, match="Environment 0 returned a NaN or infinite obs at its step 21,"):
        finish(run)
    assert all(batch.next_obs.isfinite().all() for batch in run.algo.batches)
    assert np.isfinite(everything(run.feed.buffer).next_obs).all()


def test_an_error_in_an_update_within_a_rollout_reaches_the_caller():
    class Fails(Watcher):
        def update(self, batch):
            super().update(batch)
            return {"loss": 1 / (20 - len(self.batches))}

    with pytest.raises(ZeroDivisionError):
        finish(Run(Fails, Counter, steps=99, warmup_steps=0, update_every_steps=1, **QUICK))


def test_batches_have_the_runs_discount_and_n_steps():
    settings = {"steps": 20, "warmup_steps": 15, "gamma": 0.5, "n_step": 2}
    for batch in finish(Run(Watcher, partial(Counter, 3, "truncated"), **settings, **QUICK)).algo.batches:
        two_steps = batch.next_obs - batch.obs == 2
        assert two_steps.any()
        assert torch.equal(batch.reward, torch.where(two_steps, 1.5, 1))
        assert torch.equal(batch.discount, torch.where(two_steps, 0.25, 0.5))


def test_priorities_reach_the_buffer_and_an_algorithm_without_them_is_told():
    class FavoursObs1(Watcher):
        def update(self, batch):
            super().update(batch)
            self.priority = (batch.obs % 100 == 1).float()

    settings = {"steps": 40, "warmup_steps": 0, "update_every_steps": 20, "updates_per_round": 30}
    run = finish(Run(FavoursObs1, Counter, prioritized=True, **settings, **QUICK))
    assert (run.algo.batches[-1].obs % 100 == 1).all()
    assert run.feed.buffer.beta == pytest.approx(0.7)
    with pytest.raises(ValueError, match=r"Watcher\.update to set `self\.priority`"):
        finish(Run(Watcher, Counter, prioritized=True, **settings, **QUICK))


def test_the_atari_preset_stores_each_frame_once(tmp_path):
    run = finish(Run("dqn", "PongNoFrameskip-v4", steps=64, warmup_steps=60, buffer_size=64, **QUICK))
    run.feed.buffer.save(tmp_path / "buffer")
    assert 64 < (tmp_path / "buffer").stat().st_size / 84**2 < 2 * 64


def recorded():
    buffer = briskrl.ReplayBuffer(30, gamma=0.1, n_step=3)
    with briskrl.Collector("Pendulum-v1", steps=30, workers=0, seed=0) as collector:
        buffer.add(next(collector))
    return buffer


def arrays():
    [episode] = recorded().episodes()
    names = {"observations": "obs", "next_observations": "next_obs", "actions": "action", "rewards": "reward"}
    return {key: getattr(episode, name)[:, 0] for key, name in (names | {"terminals": "terminated"}).items()}


def weights(dataset, algo="iql", **options):
    return finish(Run(algo, "Pendulum-v1", steps=3, dataset=dataset, **QUICK | options)).algo.state_dict()


@pytest.mark.filterwarnings("ignore::UserWarning:minari")
def test_every_form_of_a_dataset_gives_the_same_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    buffer, env = recorded(), gym.make("Pendulum-v1")
    buffer.save(tmp_path / "buffer")
    np.savez(tmp_path / "data.npz", **arrays())
    with h5py.File(tmp_path / "data.HDF5", "w") as file:
        file.update(arrays())
    to_minari(buffer, "swings-v0", env.observation_space, env.action_space)
    expected = weights(buffer)
    for dataset in (buffer, tmp_path / "buffer", tmp_path / "data.npz", f"{tmp_path}/data.HDF5", "swings-v0"):
        torch.testing.assert_close(weights(dataset), expected, rtol=0, atol=0)


@pytest.mark.parametrize("algo", ["cql", "iql"])
def test_reward_scale_equals_scaling_the_datasets_rewards(algo, tmp_path):
    np.savez(tmp_path / "whole.npz", **arrays())
    np.savez(tmp_path / "half.npz", **arrays() | {"rewards": arrays()["rewards"] / 2})
    scaled = weights(tmp_path / "whole.npz", algo, reward_scale=0.5)
    torch.testing.assert_close(scaled, weights(tmp_path / "half.npz", algo, reward_scale=1), rtol=0, atol=0)


def test_the_command_line_trains_offline(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", **arrays())
    cli.main(
        [
            "train",
            "cql",
            "Pendulum-v1",
            "--dataset",
            "data.npz",
            "--steps",
            "3",
            "--eval-episodes",
            "1",
            "--workers",
            "0",
            "--quiet",
        ]
    )
    assert "mean return" in capsys.readouterr().out
    assert briskrl.load(next((tmp_path / "runs").iterdir())).updates == 3


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (None, "Pass dataset="),
        ({}, "It got dict"),
        ("nowhere.npz", "not a file, nor a Minari id"),
        (briskrl.ReplayBuffer(3), "empty"),
        (__file__, "not a saved ReplayBuffer"),
    ],
)
def test_what_is_no_dataset_is_refused(dataset, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        weights(dataset)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rewards": np.r_[np.zeros(29), np.nan]}, "NaN or infinite rewards in row 29"),
        ({"rewards": np.r_[0, -1e25, np.zeros(28)]}, r"rewards = -1e\+25 in row 1, which is too large"),
        (
            {"actions": 80.0 * np.eye(30, 1, -7)},
            r"actions\[0\] = 80.0 in row 7, which is outside Box\(-2.0, 2.0",
        ),
        ({"terminals": np.r_[np.zeros(4), np.nan, np.zeros(25)]}, "terminals = nan in row 4"),
        ({"observations": 1e25 * np.eye(30, 3, -29)[:, ::-1]}, r"has observations\[2\] = 1e\+25 in row 29"),
        ({"next_observations": 1e9 * np.eye(30, 3, -29)}, r"next_observations\[0\] = 1000000000.0 in row 29"),
        ({"actions": np.zeros((30, 2))}, r"action with shape \(2,\), but its space says \(1,\)"),
    ],
)
def test_a_dataset_that_does_not_fit_is_refused(change, message, tmp_path):
    np.savez(tmp_path / "data.npz", **arrays() | change)
    with pytest.raises(ValueError, match=message):
        weights(tmp_path / "data.npz")


def test_a_bad_row_is_counted_as_in_the_file_and_refused_before_a_folder_is_made(tmp_path):
    data = arrays() | {"timeouts": np.arange(30) == 3}  # That step has no successor, and is left out.
    del data["next_observations"]
    data["actions"][[5, 9], 0] = 2.001, 2.5  # The first may be a matter of rounding.
    np.savez(tmp_path / "data.npz", **data)
    with pytest.raises(ValueError, match=r"actions\[0\] = 2.5 in row 9,"):
        briskrl.train("iql", "Pendulum-v1", steps=1, dataset=tmp_path / "data.npz", run_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.filterwarnings("ignore::UserWarning:minari")
def test_a_bad_step_of_a_buffer_or_a_minari_dataset_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    data, env = arrays() | {"terminals": np.arange(30) == 3}, gym.make("Pendulum-v1")
    data["actions"][9] = -80
    to_minari(buffer := from_d4rl(data), "wild-v0", env.observation_space, env.action_space)
    for dataset in (buffer, "wild-v0"):
        with pytest.raises(ValueError, match=r"actions?\[0\] = -80.0 in row 9 \(step 5 of episode 1\)"):
            weights(dataset, n_step=3)


@pytest.mark.parametrize("name", ["data.npz", "data.h5"])
def test_a_damaged_file_is_named(name, tmp_path):
    (tmp_path / name).write_bytes(b"PK\x03\x04 cut short")
    with pytest.raises(ValueError, match=f"{name} is cut short"):
        weights(tmp_path / name)


@pytest.mark.parametrize(
    ("algo", "stop_at"),
    [
        ("dqn", 16),
        ("td3", 16),
        *[(algo, 48) for algo in ("dqn", "rainbow", "discrete_sac", "td3", "redq", "tqc", "cql")],
    ],
)
def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(algo, stop_at, tmp_path):
    env = "CartPole-v1" if algo in ("dqn", "rainbow", "discrete_sac") else "Pendulum-v1"
    own = {"warmup_steps": 23, "update_every_steps": 4, "updates_per_round": 1, "buffer_size": 40}
    own |= {"recurrent": "gru", "sequence_length": 3, "target_every_updates": 4} if algo == "dqn" else {}
    again = {"dataset": recorded()} if algo == "cql" else {}
    train = partial(
        briskrl.train, algo, env, steps=70, progress=False, eval_every_steps=0, **again or own, **QUICK
    )
    expected = copy.deepcopy(train().policy.module.state_dict())
    stopped = train(
        run_dir=tmp_path, callback=lambda run: run.agent.steps >= stop_at and run.stop(), log_every_steps=1
    )
    assert stopped.steps < 70
    resumed = briskrl.resume(tmp_path, progress=False, callback=lambda run: None, **again)
    torch.testing.assert_close(resumed.policy.module.state_dict(), expected, rtol=0, atol=0)
