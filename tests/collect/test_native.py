"""A compiled policy runs inside the shards. The reference is the same policy, called by the caller at every step."""

import os
import signal
import sys
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from toys import Counter, FailsLate, MaskedParts

import briskrl
from briskrl import Collector, EnvError, nn
from briskrl.collect.native import NativePolicy
from briskrl.compiler import run_settings
from briskrl.envs.pool import Pool
from briskrl.envs.sources import factories

SHORT = partial(gym.make, "CartPole-v1", max_episode_steps=13)
OPTIONS = {"steps": 16, "num_envs": 5, "seed": 0}


@pytest.fixture
def in_shards(monkeypatch):
    """Has an entry for each rollout in which the shards ran the policy."""
    calls, end = [], NativePolicy.end
    monkeypatch.setattr(NativePolicy, "end", lambda self: calls.append(1) or end(self))
    return calls


def built_in(env, **trunk):
    obs_space, action_space = env().observation_space, env().action_space
    with nn.seeded(0):
        trunk = nn.Trunk(obs_space, action_space, normalize=True, recurrent_size=8, **trunk)
        network = nn.ActorCritic(trunk, nn.ActionHead(action_space), (8,), "tanh", env is MaskedParts)
    return nn.ActorPolicy(network.actor, jit=True)


def stepwise(collector, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("briskrl.collect.native.LEAST_STEPS", 10**9)
        return next(collector)


def assert_same(ours, theirs):
    names = "obs_rows", "final_obs", "action", "reward", "terminated", "truncated", "first", "info", "extras"
    ours, theirs = (briskrl.tree.flatten({name: getattr(x, name) for name in names}) for x in (ours, theirs))
    assert list(ours) == list(theirs)
    for path, x in ours.items():
        y = theirs[path]
        assert (x.dtype, x.shape, x.tobytes()) == (y.dtype, y.shape, y.tobytes()), path


@pytest.mark.parametrize(
    ("env", "trunk", "workers"),
    [
        (SHORT, {}, 0),
        (SHORT, {"recurrent": "lstm"}, 3),
        (partial(gym.make, "Pendulum-v1", max_episode_steps=7), {}, "auto"),
        (MaskedParts, {}, 2),
    ],
)
def test_the_shards_give_the_bits_that_the_caller_gives(
    in_shards, monkeypatch, no_leaks, env, trunk, workers
):
    policy = built_in(env, **trunk)
    with (
        Collector(env, policy, workers=workers, **OPTIONS) as ours,
        Collector(env, policy, workers=0, **OPTIONS) as plain,
    ):
        for turn in range(6):
            ours.deterministic = plain.deterministic = turn == 4
            if turn == 2:
                ours.reset(1, mask := [1, 0, 0, 1, 0]), plain.reset(1, mask)
            expected = stepwise(plain, monkeypatch)
            assert_same(stepwise(ours, monkeypatch) if turn == 3 else next(ours), expected)
            assert expected.done.any()
            with torch.no_grad():  # as an update does
                policy.module.body[-1].weight.add_(torch.linspace(0, 0.1, 8)).mul_(-2)
                policy.module.trunk.normalizer.update(
                    briskrl.tree.map(lambda x: x[0], expected.to("cpu").obs)
                )
        assert len(in_shards) == 5
        assert set(ours.call(lambda _: "torch" in sys.modules and os.getpid())) <= {False, os.getpid()}


class Linear(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor([[0.0, 0], [1, 0], [0, 9], [-1, 1]]))

    def forward(self, obs):
        return (obs @ self.weight).argmax(1)


class Marked(Linear):
    @briskrl.jit(strict=True)
    def forward(self, obs):
        return super().forward(obs)


def in_doubles(env):
    return gym.wrappers.DtypeObservation(env, np.float64)


@pytest.mark.parametrize(
    ("make", "wrappers"),
    [
        (lambda: briskrl.jit(Linear(), strict=True), [in_doubles]),
        (Marked, [in_doubles]),
        (
            lambda: briskrl.jit(lambda obs: (9 * obs[:, 2] + 2 * obs[:, 3] > obs[:, 1]).long(), strict=True),
            [],
        ),
    ],
)
def test_a_users_compiled_module_or_function_runs_in_the_shards(in_shards, make, wrappers):
    with Collector(SHORT, make(), workers=0, wrappers=wrappers, **OPTIONS) as collector:
        for rollout in next(collector), next(collector):
            obs = rollout.obs
            assert (rollout.action == (9 * obs[..., 2] + 2 * obs[..., 3] > obs[..., 1])).all()
    assert len(in_shards) == 1


class Ages:
    """Counts each episode's steps, and explores at a rate of each environment's own."""

    def __init__(self):
        self.generator, self.rates = torch.Generator().manual_seed(0), torch.tensor([0, 0.3, 0.5, 0.7, 1])

    def initial_state(self, n):
        return {"age": torch.zeros(n), "nothing": None}

    @briskrl.jit(strict=True)
    def act(self, obs, state, *, first, deterministic, rng):
        age = torch.where(first, 0, state["age"] + 1)
        action = (torch.rand(len(obs), generator=self.generator) < self.rates).long()
        extras = {
            "age": age,
            "noise": torch.randn(5, 3, generator=self.generator)[:, 1],
            "seen": (obs, first),
        }
        return action, extras, {"age": age, "nothing": None}


def test_a_users_policy_keeps_its_state_its_draws_and_its_place_in_the_batch(in_shards):
    generator, makers = torch.Generator().manual_seed(0), [partial(Counter, n) for n in (1, 2, 3, 7, 40)]
    with Collector(makers, policy := Ages(), steps=16, workers=2) as collector:
        for rollout in next(collector), next(collector), next(collector):
            assert (rollout.extras["age"] == rollout.obs % 100).all()
            np.testing.assert_equal(rollout.extras["seen"], (rollout.obs, rollout.first))
            for action, noise in zip(rollout.action, rollout.extras["noise"], strict=True):
                assert action.tolist() == (torch.rand(5, generator=generator) < policy.rates).tolist()
                assert noise.tolist() == torch.randn(5, 3, generator=generator)[:, 1].tolist()
    assert len(in_shards) == 2


def test_a_users_policy_is_recorded_once_for_all_collectors_and_says_how_it_runs(in_shards):
    policy = parity()
    for _ in range(2):
        with Collector(Counter, policy, steps=8) as collector:
            next(collector)
    assert len(in_shards) == 1 and "native code" in policy.explain()


def test_the_shards_get_a_policy_once_even_if_rollouts_are_stored_as_tensors(monkeypatch):
    calls, init = [], NativePolicy.__init__
    monkeypatch.setattr(NativePolicy, "__init__", lambda *args: calls.append(1) or init(*args))
    with Collector(Counter, parity(), steps=8, device="cpu", store_device="cpu") as collector:
        for rollout in next(collector), next(collector), next(collector):
            assert (rollout.action == rollout.obs % 2).all()
    assert len(calls) == 1


def counting(obs, calls=torch.zeros(())):  # noqa: B008
    return (calls.add_(1) % 2).long().expand(5)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda obs: (obs > obs.mean()).long(), lambda obs: obs > obs.mean(1, keepdims=True)),
        (lambda obs: (obs.roll(1, 0) % 2).long(), lambda obs: np.roll(obs, 1, 1) % 2),
        (lambda obs: (obs[:, None].cumsum(1)[:, 0] % 2).long(), lambda obs: obs % 2),
        (lambda obs: obs % 2, lambda obs: obs % 2),
        (counting, lambda obs: np.arange(1, 17)[:, None] % 2),
    ],
    ids=["compares rows", "moves rows", "needs torch", "has another dtype", "changes a tensor"],
)
def test_any_other_compiled_policy_is_called_by_the_caller(in_shards, function, expected):
    makers = [partial(Counter, n) for n in (1, 2, 3, 4, 5)]
    with Collector(makers, briskrl.jit(function, strict=True), steps=16, workers=0) as collector:
        for rollout in next(collector), next(collector):
            assert (rollout.action == expected(rollout.obs)).all()
    assert not in_shards


def test_a_hook_an_override_or_turning_jit_off_takes_effect_at_once(in_shards):
    policy, seen = built_in(SHORT), []
    policy.step.mode = "auto"
    with Collector(SHORT, policy, workers=0, **OPTIONS) as collector:
        next(collector)
        seconds = dict(collector.seconds)
        next(collector)
        assert all(collector.seconds[part] > seconds[part] for part in ("env", "policy"))
        with run_settings(False, False):
            next(collector)
        hook = policy.module.body.register_forward_hook(lambda *_: seen.append(1))
        with pytest.warns(UserWarning, match="plain torch"):
            next(collector), next(collector)
        hook.remove()
        assert (len(seen), len(in_shards)) == (32, 1)
        next(collector)
        before = len(in_shards)
        next(collector)
        policy.act = lambda obs, state, **_: (np.ones(5, int), {}, None)
        collector.policy = None
        collector.policy = policy
        assert next(collector).action.all() and len(in_shards) == before + 1


def test_a_wrapper_that_passes_attributes_on_to_a_compiled_policy_is_still_called(in_shards):
    class Wrapper:
        def __getattr__(self, name):
            return getattr(policy, name)

        def initial_state(self, n):
            return None

        def act(self, *args, **kwargs):
            action, extras, state = policy.act(*args, **kwargs)
            return np.ones_like(action), extras, state

    policy = built_in(SHORT)
    with Collector(SHORT, Wrapper(), workers=0, **OPTIONS) as collector:
        assert next(collector).action.all() and next(collector).action.all()
    assert not in_shards


def test_a_collector_resumes_with_the_same_bits(in_shards):
    makers = [partial(Counter, n) for n in (3, 5, 7)]
    make = partial(Collector, makers, steps=8, seed=0, workers=0)
    with (
        make(built_in(Counter, recurrent="gru")) as first,
        make(built_in(Counter, recurrent="gru")) as second,
    ):
        next(first), next(first)
        for env, (episode, t) in zip(
            second.call(lambda x: x), first.call(lambda x: (x.episode, x.t)), strict=True
        ):
            env.episode, env.t = episode, t
        second.load_state_dict(first.state_dict())
        for _ in range(2):
            assert_same(next(first), next(second))
    assert len(in_shards) == 4


def test_environments_that_move_between_processes_take_the_policy_along(in_shards, monkeypatch):
    monkeypatch.setattr("briskrl.machine.usable_cores", lambda: 2)
    monkeypatch.setattr("briskrl.envs.placement.LoadMonitor.look", lambda _: None)
    policy, pool = built_in(SHORT), Pool(factories(SHORT, 5, {}, ()))
    with (
        Collector(pool, policy, steps=16, seed=0) as ours,
        Collector(SHORT, policy, workers=0, **OPTIONS) as plain,
    ):
        for gather in False, True, False:
            pool.load.gather, pool.load.due = gather, 0
            expected = stepwise(plain, monkeypatch)
            assert_same(next(ours), expected)
            assert bool(pool.parked) == gather
    pool.close()
    assert len(in_shards) == 3


def parity():
    return briskrl.jit(lambda obs: (obs % 2).long(), strict=True)


def test_an_error_in_an_environment_or_in_the_policy_leaves_the_workers_usable(in_shards):
    table = torch.arange(40) % 2
    policy = briskrl.jit(lambda obs: table[(obs % 100).long()], strict=True)
    with Collector([FailsLate, partial(FailsLate, lambda: 1 / 0)], policy, steps=16, workers=1) as collector:
        next(collector)
        with pytest.raises(EnvError, match="Environment 1 raised ZeroDivisionError"):
            next(collector)
        for rollout in next(collector), next(collector):
            assert (rollout.action == rollout.obs % 2).all()
        with pytest.raises(IndexError, match="The policy used an index"):
            next(collector)
        assert next(collector).first[0].all()
    assert len(in_shards) == 3


def test_a_crashed_worker_is_named_or_replaced(in_shards, no_leaks):
    makers = [FailsLate, partial(FailsLate, partial(os._exit, 3))]
    with Collector(makers, parity(), steps=16, workers=1) as collector:
        next(collector)
        with pytest.raises(EnvError, match="exited with code 3 inside environment 1"):
            next(collector)
    with Collector(makers, parity(), steps=16, workers=1, restarts=1) as collector:
        next(collector), next(collector)
        assert (collector.restarts, collector.broken_episodes, len(in_shards)) == (1, 2, 0)
        collector.set_attr("fault", None)
        rollout = next(collector)
    assert in_shards and (rollout.action == rollout.obs % 2).all()


def test_ctrl_c_within_a_rollout_ends_the_workers(monkeypatch, no_leaks):
    monkeypatch.setattr("briskrl.machine.usable_cores", lambda: 2)
    makers = [partial(FailsLate, partial(signal.raise_signal, signal.SIGINT)), FailsLate]
    with Collector(makers, parity(), steps=16) as collector:
        next(collector)
        with pytest.raises(KeyboardInterrupt):
            next(collector)
        with pytest.raises(RuntimeError, match="closed"):
            next(collector)
