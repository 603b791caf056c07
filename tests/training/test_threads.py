"""Torch's global generator and thread count, which a run shares with its caller and with other threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from stored import PPO, weights
from toys import Counter

import briskrl
from briskrl import devices
from briskrl.compiler import calling
from briskrl.nn import randomness


def with_dropout(obs_space, action_space):
    return torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Dropout(0.2))


@pytest.mark.parametrize("jit", [False, "auto"])
def test_runs_in_two_threads_give_what_each_gives_alone(jit):
    def train(seed, together=None):
        options = PPO | {
            "network": with_dropout,
            "jit": jit,
            "callback": together and (lambda run: together.wait(60)),
        }
        return weights(briskrl.train("ppo", "Pendulum-v1", steps=128, seed=seed, **options))

    before, together = torch.get_rng_state(), threading.Barrier(2)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(train, [0, 0], [together] * 2)) == [train(0)] * 2
    assert torch.equal(torch.get_rng_state(), before)


def test_threads_that_compile_at_once_get_the_definition_that_is_kept(monkeypatch):
    """Native functions hold only its address, so another would be freed under them."""
    host, together = calling.host, threading.Barrier(2)

    def host_once_both_ask():
        together.wait(30)
        return host()

    monkeypatch.setattr(calling, "_DEFINITIONS", {})
    monkeypatch.setattr(calling, "host", host_once_both_ask)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(calling._definition, [True, True])
    assert first is second is calling._definition(True)


def test_a_thread_that_waits_for_another_in_its_turn_does_not_hang(monkeypatch):
    def draw():
        with briskrl.nn.seeded(1):
            return torch.rand(())

    expected = draw()
    monkeypatch.setattr(randomness, "_PATIENCE_S", 0.05)
    monkeypatch.setattr(randomness, "_turns", randomness._Turns())
    with (
        pytest.warns(UserWarning, match="each run in a process of its own"),
        briskrl.nn.seeded(0),
        ThreadPoolExecutor(1) as pool,
    ):
        assert pool.submit(draw).result(30) == expected


def test_evaluation_has_the_runs_threads_and_leaves_the_callers_generator_alone():
    class Watching(Counter):
        def step(self, action):
            seen.add(torch.get_num_threads())
            torch.rand(())
            return super().step(action)

    seen, threads, before = set(), torch.get_num_threads() + 1, torch.get_rng_state()
    briskrl.train("ppo", Counter, steps=32, eval_env=Watching, threads=threads, jit=False, **PPO)
    assert seen == {threads}
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("available", "settings", "acting"),
    [(2, {}, 1), (3, {}, 3), (2, {"num_envs": 1}, 2), (2, {"threads": 2}, 2)],
)
def test_convolutions_act_on_one_of_two_threads_and_learn_on_all(available, settings, acting):
    class Watching(torch.nn.Conv1d):
        def forward(self, x):
            seen.append((len(x), torch.get_num_threads()))
            return super().forward(x.float().view(len(x), 1, -1)).flatten(1)

    seen, settings = [], {"num_envs": 2, "rollout_steps": 8, "eval_every_steps": 0} | settings
    options = {"network": lambda *_: Watching(1, 2, 1), "jit": False, "device": "cpu", "workers": 0}
    with devices.threads(available):
        briskrl.train("ppo", Counter, steps=8, epochs=1, progress=False, **options | settings)
        assert torch.get_num_threads() == available
    assert seen[1:9] == [(settings["num_envs"], acting)] * 8  # The first call only finds the features' size.
    assert seen[-1] == (8 * settings["num_envs"], available)
