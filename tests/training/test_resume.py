import json
import os
import signal
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from stored import PPO, QUICK, Crash, checkpoints, crash_at, rows, tensors, weights
from toys import Counter

import briskrl

pytestmark = pytest.mark.filterwarnings("ignore:The run goes on without its callback")
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and POSIX signals")


@posix
def test_runs_killed_at_random_moments_end_as_unbroken_ones_do(tmp_path):
    command = [sys.executable, Path(__file__).with_name("killer.py"), tmp_path, "6", "0"]
    kills = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert {place for places in kills.values() for place in places} == {"checkpoint", "training"}
    for algo in ("ppo", "dqn", "sac"):
        assert len(kills[algo]) >= 3
        assert tensors(tmp_path / algo / "killed") == tensors(tmp_path / algo / "unbroken")
        assert rows(tmp_path / algo / "killed") == rows(tmp_path / algo / "unbroken")


def broken_and_unbroken(folder, algo, env, steps, *, again=(), callback=None, **settings):
    """Trains once straight, and once with a crash that loses the rounds since the checkpoint at half time."""
    settings = {"steps": steps, "checkpoint_every_steps": steps // 2, "log_every_steps": 1} | settings
    briskrl.train(algo, env, run_dir=folder / "a", callback=callback, **settings)
    with pytest.raises(Crash):
        briskrl.train(algo, env, run_dir=folder / "b", callback=crash_at(0.8 * steps, callback), **settings)
    assert checkpoints(folder / "b")[-1].name.endswith(f"-{steps // 2}")
    briskrl.resume(folder / "b", env=env, callback=callback, progress=False, **dict(again))
    return [(tensors(folder / name), rows(folder / name)) for name in "ab"]


@pytest.mark.filterwarnings("error:.*could not be put back")
@pytest.mark.parametrize(
    "env",
    [
        "Acrobot-v1",
        "Taxi-v4",
        "Blackjack-v1",
        "LunarLander-v3",
        "Hopper-v5",
        "Ant-v5",
        "BreakoutNoFrameskip-v4",
    ],
)
def test_real_environments_go_on_in_the_middle_of_their_episodes(tmp_path, env):
    own = {"network": lambda *_: Brightness()} if "Breakout" in env else {}
    unbroken, broken = broken_and_unbroken(tmp_path, "ppo", env, 384, again=own, **PPO | own)
    assert broken == unbroken


@pytest.mark.filterwarnings("error:.*could not be put back")
def test_pqn_goes_on_with_its_exploration_and_its_order_of_steps(tmp_path):
    settings = PPO | {"epsilon_share": 0.9}
    unbroken, broken = broken_and_unbroken(tmp_path, "pqn", "CartPole-v1", 384, **settings)
    assert broken == unbroken


class Brightness(torch.nn.Module):
    def forward(self, obs):
        return obs.float().mean(3).flatten(1) / 255


def stop_at(steps):
    return lambda run: run.agent.steps >= steps and run.stop()


@pytest.mark.filterwarnings("error:.*could not be put back")
def test_attributes_set_in_the_middle_of_an_episode_are_set_again_there(tmp_path):
    def heavier(run):
        run.user_state["g"] = run.user_state.get("g", 5) + 0.5
        run.envs.set_attr("g", [run.user_state["g"], 10.0])

    options = PPO | {"env_kwargs": {"max_episode_steps": 40}, "workers": 2, "callback": heavier}
    unbroken, broken = broken_and_unbroken(
        tmp_path, "ppo", "Pendulum-v1", 448, again={"workers": 0}, **options
    )
    assert broken == unbroken


class Saveable(Counter):
    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, self.np_random.normal(action), *rest

    def state_dict(self):
        return {"at": (self.episode, self.t)}

    def load_state_dict(self, state):
        self.episode, self.t = state["at"]


@pytest.mark.filterwarnings("error:.*could not be put back")
def test_the_wrappers_around_a_saveable_environment_keep_their_state(tmp_path):
    wrappers = [
        partial(gym.wrappers.TimeLimit, max_episode_steps=11),
        partial(gym.wrappers.FrameStackObservation, stack_size=3),
        gym.wrappers.NormalizeObservation,
        gym.wrappers.NormalizeReward,
    ]
    options = PPO | {"wrappers": wrappers, "again": {"wrappers": wrappers}}
    unbroken, broken = broken_and_unbroken(tmp_path, "ppo", partial(Saveable, 99), 256, **options)
    assert broken == unbroken


@pytest.mark.filterwarnings("error:.*start afresh")
def test_what_a_wrapper_never_changes_is_not_put_back(tmp_path, monkeypatch):
    def connected(env):
        env = gym.wrappers.TimeLimit(env, 99)
        env.port = int(os.environ["SIMULATOR_PORT"])
        return env

    seen = []
    monkeypatch.setenv("SIMULATOR_PORT", "1")
    briskrl.train("ppo", Saveable, steps=32, run_dir=tmp_path, wrappers=[connected], **PPO)
    monkeypatch.setenv("SIMULATOR_PORT", "2")
    look = lambda run: seen.extend(run.envs.get_attr("port"))  # noqa: E731
    briskrl.resume(tmp_path, 64, Saveable, callback=look, wrappers=[connected], progress=False)
    assert seen == [2, 2]


@pytest.mark.parametrize("algo", ["rainbow", "iql"])
def test_other_families_resume_exactly(tmp_path, algo):
    if algo == "iql":
        dataset = briskrl.ReplayBuffer(50)
        with briskrl.Collector("Pendulum-v1", steps=50, workers=0, seed=0) as collector:
            dataset.add(next(collector))
        env, options = "Pendulum-v1", {"dataset": dataset, "again": {"dataset": dataset}}
    else:
        env, options = "CartPole-v1", {"warmup_steps": 8, "update_every_steps": 4, "updates_per_round": 1}
    unbroken, broken = broken_and_unbroken(tmp_path, algo, env, 64, batch_size=4, **QUICK | options)
    assert broken == unbroken


gym.register("Counter-v0", Counter, kwargs={"length": 5})


@pytest.mark.parametrize(
    "env",
    [
        lambda: partial(Counter, 5),
        lambda: "Counter-v0",
        lambda: gym.vector.SyncVectorEnv([partial(Counter, 5)]),
    ],
    ids=["no state", "a rerun that differs", "vector"],
)
def test_episodes_that_cannot_go_on_are_cut_and_the_user_is_told(tmp_path, env):
    settings = QUICK | {"num_envs": 1, "update_every_steps": 1, "n_step": 3, "gamma": 1}
    briskrl.train("dqn", env(), steps=12, run_dir=tmp_path, **settings)
    runs = []
    with pytest.warns(UserWarning, match="start again and the unfinished ones count as truncated"):
        briskrl.resume(tmp_path, 15, env(), callback=runs.append, progress=False)
    whole, _, cut, fresh = runs[-1].feed.buffer.episodes()
    assert whole.next_obs[:, 0].tolist() == [1, 2, 3, 4, 5]
    assert cut.next_obs[:, 0].tolist() == [201, 202]
    assert not cut.terminated.any()
    assert (fresh.obs[:, 0] % 100).tolist() == [0, 1, 2]
    assert list(runs[-1].recent_returns) == [5, 5]


@pytest.mark.filterwarnings("error:.*could not be put back")
def test_rerunning_a_long_episode_is_not_a_time_out(tmp_path):
    class Slow(gym.Wrapper):
        def step(self, action):
            time.sleep(0.02)
            return super().step(action)

    settings = PPO | {"num_envs": 1, "workers": 1, "wrappers": [Slow], "timeout_s": 1}
    briskrl.train("ppo", "Pendulum-v1", steps=64, run_dir=tmp_path, **settings)
    assert briskrl.resume(tmp_path, wrappers=[Slow], progress=False).steps == 64


def test_a_run_with_no_checkpoint_yet_starts_from_the_beginning(tmp_path):
    with pytest.raises(Crash):
        briskrl.train("ppo", "CartPole-v1", steps=64, run_dir=tmp_path, callback=crash_at(0), **PPO)
    with pytest.raises(FileNotFoundError, match="no checkpoint yet"):
        briskrl.load(tmp_path)
    expected = briskrl.train("ppo", "CartPole-v1", steps=64, **PPO)
    assert weights(briskrl.resume(tmp_path, progress=False)) == weights(expected)


def test_a_new_total_is_remembered_and_other_changes_are_refused(tmp_path):
    briskrl.train("ppo", "CartPole-v1", steps=64, run_dir=tmp_path, **PPO)
    resume = partial(briskrl.resume, tmp_path, progress=False)
    assert resume(128, callback=stop_at(96)).steps == 96
    assert resume().steps == resume().steps == 128
    assert [row["steps"] for row in rows(tmp_path)] == [64, 96, 128]
    for change, message in [
        ({"steps": 100}, "new total, and it has taken 128"),
        ({"lr": 1}, "lr cannot change"),
        ({"wrkers": 1}, "Did you mean 'workers'"),
        ({"env": "Acrobot-v1"}, "trained with the observation_space Box.*but this environment has Box"),
        ({"network": lambda *_: torch.nn.Linear(4, 3)}, "checkpoint does not fit"),
    ]:
        with pytest.raises(ValueError, match=message):
            resume(**change)
    assert resume().steps == 128


@pytest.mark.parametrize(("number", "ending"), [("SIGINT", KeyboardInterrupt), ("SIGTERM", SystemExit)])
@pytest.mark.parametrize("place", ["env", "eval_env"])
def test_a_signal_leaves_a_checkpoint_and_the_handlers_as_they_were(tmp_path, number, ending, place):
    class Signalling(gym.Wrapper):
        left = 20

        def step(self, action):
            Signalling.left -= 1
            if Signalling.left == 0:
                signal.raise_signal(getattr(signal, number))
            return super().step(action)

    def count(run):
        run.user_state["calls"] = run.user_state.get("calls", 0) + 1
        calls.append(run.user_state["calls"])

    calls, handlers = [], [signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)]
    own = {"env": partial(gym.make, "Pendulum-v1"), "eval_env": "Pendulum-v1", "callback": count}
    settings = PPO | {"steps": 96, "eval_every_steps": 32, "eval_episodes": 1, "checkpoint_every_steps": 0}
    signalling = {place: lambda: Signalling(gym.make("Pendulum-v1"))}
    with pytest.raises(ending):
        briskrl.train("ppo", run_dir=tmp_path / "a", **own | signalling | settings)
    assert [signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)] == handlers
    assert [path.name for path in checkpoints(tmp_path / "a")] == ["000001-steps-32"]
    briskrl.resume(tmp_path / "a", progress=False, **own | signalling)
    assert calls == [1, 2, 3]
    briskrl.train("ppo", run_dir=tmp_path / "b", **own | settings)
    assert (tensors(tmp_path / "a"), rows(tmp_path / "a")) == (tensors(tmp_path / "b"), rows(tmp_path / "b"))


def test_a_programs_own_handler_runs_after_the_checkpoint_and_decides(tmp_path):
    seen = []
    before = signal.signal(signal.SIGTERM, lambda *_: seen.append(briskrl.load(tmp_path).steps))
    try:
        terminate = lambda run: run.agent.steps == 64 and signal.raise_signal(signal.SIGTERM)  # noqa: E731
        agent = briskrl.train("ppo", Counter, steps=128, run_dir=tmp_path, callback=terminate, **PPO)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert (seen, agent.steps) == ([64], 128)


@posix
def test_workers_outlast_a_sigterm_to_every_process_of_the_job(tmp_path):
    def terminate(run):
        if run.agent.steps == 64:
            for pid in {*run.envs.call(lambda _: os.getpid()), os.getpid()}:
                os.kill(pid, signal.SIGTERM)

    with pytest.raises(SystemExit, match="143"):
        briskrl.train("ppo", Counter, steps=128, run_dir=tmp_path, callback=terminate, **PPO | {"workers": 1})
    assert briskrl.load(tmp_path).steps == 64


def test_a_run_in_another_thread_sets_no_handler(tmp_path):
    thread = threading.Thread(
        target=partial(briskrl.train, "ppo", Counter, steps=32, run_dir=tmp_path, **PPO)
    )
    thread.start()
    thread.join()
    assert briskrl.load(tmp_path).steps == 32


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_a_cuda_run_resumes_and_loads_on_either_device(tmp_path, algo):
    settings = (PPO if algo == "ppo" else QUICK | {"warmup_steps": 8}) | {"device": "cuda"}
    briskrl.train(algo, "Pendulum-v1", steps=32, run_dir=tmp_path, **settings)
    briskrl.resume(tmp_path, 200, device="cpu", progress=False)
    agent = briskrl.resume(tmp_path, 400, device="cuda", progress=False)
    obs = np.array([0.6, 0.8, 1], np.float32)
    np.testing.assert_allclose(briskrl.load(tmp_path, device="cpu").act(obs), agent.act(obs), atol=1e-4)
    briskrl.export(agent, tmp_path / "policy.onnx")
