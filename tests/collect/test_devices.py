"""Torch environments, overlap, and the way of observations to a device."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode
from hypothesis import given
from hypothesis import strategies as st
from parallel_checks import Faulty, jam
from reference import ODD_SPACES, Wanderer, assert_replays, assert_same
from torch.utils._python_dispatch import TorchDispatchMode
from toys import Counter, Match

import briskrl
from briskrl import Collector, EnvError, TorchPendulum, devices, returns
from briskrl.collect.blocks import Uploads
from briskrl.training.loop import Run

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=cuda)])


def test_mps_is_used_only_when_it_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert (devices.resolve("auto").type, devices.resolve("mps").type) == ("cpu", "mps")


@on_each_device
def test_every_transition_of_the_torch_pendulum_is_one_of_gymnasium(device):
    with Collector(TorchPendulum(3, device), lambda obs: obs[:, 2:], steps=130, seed=0) as collector:
        rollouts = [next(collector), next(collector)]
    assert rollouts[0].obs.device.type == rollouts[0].done.device.type == device
    real = gym.make("Pendulum-v1").unwrapped
    names = ("obs", "action", "reward", "next_obs", "truncated", "terminated", "first")
    data = {name: np.concatenate([getattr(x.to(None), name) for x in rollouts]) for name in names}
    for cell in np.ndindex(260, 3):
        cos, sin, speed = data["obs"][cell]
        real.state = np.array([np.arctan2(sin, cos), speed])
        obs, reward, *_ = real.step(data["action"][cell])
        np.testing.assert_allclose([*data["next_obs"][cell], data["reward"][cell]], [*obs, reward], atol=1e-4)
    assert np.flatnonzero(data["truncated"].any(1)).tolist() == [199] and not data["terminated"].any()
    assert np.flatnonzero(data["first"].all(1)).tolist() == [0, 200]
    assert np.flatnonzero((data["next_obs"][:-1] != data["obs"][1:]).any((1, 2))).tolist() == [199]
    np.testing.assert_allclose(rollouts[1].episodes.returns, data["reward"][:200].sum(0), rtol=1e-5)
    assert rollouts[1].start_step.tolist() == [130] * 3


def test_the_torch_pendulum_starts_as_gymnasiums_does():
    obs, again = (TorchPendulum(10_000).reset(seed=1)[0] for _ in range(2))
    starts = torch.stack([obs[:, 1].atan2(obs[:, 0]) / np.pi, obs[:, 2]])
    assert torch.equal(obs, again)
    np.testing.assert_allclose(np.quantile(starts, [0, 0.25, 1], axis=1).T, [[-1, -0.5, 1]] * 2, atol=0.03)


class Counters(gym.vector.VectorEnv):
    """`Counter(2)` beside `Counter(3)`, in tensors that it writes into again. `spoil` changes what a step gives."""

    num_envs = 2
    single_observation_space = gym.spaces.Dict(n=Counter.observation_space)
    single_action_space = Counter.action_space

    def __init__(self, spoil=lambda *outcome: outcome, mode=AutoresetMode.SAME_STEP):
        self.metadata, self.spoil = {"torch": True, "autoreset_mode": mode}, spoil

    def reset(self, *, seed=None, options=None):
        self.n = torch.zeros(2, dtype=torch.float64)
        return {"n": self.n}, {}

    def step(self, action):
        self.n += 1
        action.fill_(9)
        over = self.n % 100 == torch.tensor([2, 3])
        info = {"n": self.n} | (
            {"final_obs": {"n": self.n.clone()}, "won": 1.5, "_won": over} if over.any() else {}
        )
        self.n[over] = self.n[over] // 100 * 100 + 100
        return self.spoil({"n": self.n}, torch.ones(2), over, torch.zeros(2), info)


@pytest.mark.parametrize("policy", [None, lambda obs: obs["n"].zero_().long()])
def test_a_torch_environment_gives_true_successors_and_infos(policy):
    rollout = next(Collector(Counters(), policy, steps=4))
    assert rollout.obs["n"].T.tolist() == [[0, 1, 100, 101], [0, 1, 2, 100]]
    assert rollout.next_obs["n"].T.tolist() == [[1, 2, 101, 102], [1, 2, 3, 101]]
    assert rollout.obs["n"].dtype == torch.float32 and rollout.action.max() <= 1
    assert rollout.info.keys() == {"n", "_n", "won", "_won"} and rollout.info["n"][0].tolist() == [1, 1]
    assert (
        torch.equal(rollout.info["_won"], rollout.done)
        and rollout.info["won"][rollout.done].tolist() == [1.5] * 3
    )
    assert rollout.episodes.lengths.tolist() == [2, 3, 2]


@pytest.mark.parametrize(
    ("env", "policy", "error", "message"),
    [
        (Counters(mode=AutoresetMode.NEXT_STEP), None, ValueError, "resets in the same step"),
        (Counters(lambda *x: (*x[:4], {})), None, EnvError, "episode with no info"),
        (
            Counters(lambda obs, *x: ({"n": obs["n"][:1]}, *x)),
            None,
            EnvError,
            r'obs\["n"\] with shape \(1,\)',
        ),
        (Counters(lambda obs, r, *x: (obs, r[:, None], *x)), None, EnvError, r"reward with shape \(2, 1\)"),
        (Counters(lambda *x: (*x[:4], x[4] | {"say": "hi"})), None, TypeError, "only tensors and numbers"),
        (Counters(), lambda obs: obs["n"], ValueError, "policy returned action with torch.float32"),
    ],
)
def test_a_torch_environment_that_would_give_wrong_data_is_refused(env, policy, error, message):
    with pytest.raises(error, match=message):
        next(Collector(env, policy, steps=4))


def test_a_collector_goes_on_from_its_state_in_a_torch_environment_that_was_put_back():
    env, twin = Counters(), Counters()
    first, second = Collector(env, steps=4), Collector(twin, steps=3)
    next(first)
    twin.n = env.n.clone()
    second.load_state_dict(first.state_dict())
    rollout = next(second)
    assert rollout.obs["n"].T.tolist() == [[200, 201, 300], [101, 102, 200]]
    assert rollout.first[0].tolist() == [True, False] and rollout.episodes.lengths.tolist() == [2, 3]


def test_a_subclass_of_the_collector_gives_tensors_too():
    class Own(Collector):
        pass

    assert torch.equal(next(Own(Counters(), steps=2)).obs["n"], torch.tensor([[0.0, 0], [1, 1]]))


def test_a_run_on_a_torch_environment_is_evaluated_saved_and_resumed(tmp_path):
    settings = {"rollout_steps": 4, "epochs": 1, "info_keys": ["won"], "eval_episodes": 2, "progress": False}
    briskrl.train("ppo", Counters(), steps=16, run_dir=tmp_path, eval_env=Counters(), **settings)
    with pytest.warns(UserWarning, match="start again"):
        agent = briskrl.resume(tmp_path, 32, env=Counters(), eval_env=Counters(), progress=False)
    assert agent.updates == 4 and briskrl.evaluate(agent, Counters(), 4).mean == 2.5


class Crossings(TorchDispatchMode):
    """The dtype and size of each copy between the host and a GPU."""

    def __init__(self):
        super().__init__()
        self.up, self.down = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if operator.overloadpacket in (torch.ops.aten._to_copy, torch.ops.aten.copy_):
            source = args[-1 if operator.overloadpacket is torch.ops.aten._to_copy else 1]
            if isinstance(source, torch.Tensor) and source.is_cuda != result.is_cuda:
                (self.down if source.is_cuda else self.up).append(source)
        return result


@on_each_device
def test_ppo_on_a_torch_environment_learns_from_data_that_stays_on_its_device(device):
    settings = {"steps": 10**6, "rollout_steps": 8, "epochs": 1, "minibatch_size": 64}
    with Run("ppo", TorchPendulum(16, device), **settings) as run, Crossings() as crossings:
        before = run.algo.policy.module.body[0].weight.clone()
        run.advance()
    assert run.device.type == device and not torch.equal(before, run.algo.policy.module.body[0].weight)
    assert not [x for x in crossings.up if x.is_floating_point() and x.numel() > 1]
    assert [x.shape for x in crossings.down] == [(8, 16)] * 2 * (
        device == "cuda"
    )  # for the episodes' statistics


@given(st.integers(1, 40), st.sampled_from([0, 0.5, 1]), st.integers(0, 99))
def test_the_device_scan_equals_the_hosts(steps, lam, seed):
    check_scan(partial(returns._gae_on_device, gamma=0.9, lam=lam), steps, lam, seed, "cpu")


@cuda
def test_cuda_gae_equals_the_hosts():
    check_scan(partial(returns.gae, gamma=0.9, lam=0.5), 37, 0.5, 0, "cuda")


def check_scan(scan, steps, lam, seed, device):
    rng = np.random.default_rng(seed)
    data = [*rng.normal(size=(3, steps, 4)), *(rng.random((2, steps, 4)) < 0.1)]
    data[2][data[3]] = data[0][-1, 0] = np.nan
    results = scan(*(torch.from_numpy(x).to(device) for x in data))
    np.testing.assert_allclose(torch.stack(results).cpu(), returns.gae(*data, gamma=0.9, lam=lam), atol=1e-12)


class Noise(Counter):
    observation_space = gym.spaces.Dict(
        image=gym.spaces.Box(0, 255, (4, 64, 64), np.uint8), word=gym.spaces.Text(3)
    )

    def observe(self):
        return {"image": self.np_random.integers(256, size=(4, 64, 64), dtype=np.uint8), "word": str(self.t)}


class Scribbler(torch.nn.Module):
    def forward(self, obs):
        action = obs["image"][:, 0, 0, 0] % 2
        obs["image"].zero_()
        return action


@on_each_device
def test_images_stored_where_the_policy_acts_cross_once_as_bytes(device, monkeypatch):
    if device == "cpu":  # so that it takes the way of a GPU
        monkeypatch.setattr(
            "briskrl.collect.collector.uploads_for", lambda block, *_: Uploads(block, torch.device("cpu"))
        )
    options = {"steps": 5, "num_envs": 6, "workers": 0, "seed": 0, "device": device, "store_device": device}
    with Collector(Noise, Scribbler(), **options) as collector, Crossings() as crossings:
        rollouts = [next(collector), next(collector)]
    assert rollouts[0].obs["image"].device.type == device
    assert_replays([rollout.to(None) for rollout in rollouts], [Noise] * 6, 0)
    if device == "cuda":
        images = [x for x in crossings.up if x.shape[-2:] == (64, 64)]
        assert all(x.dtype == torch.uint8 and x.is_pinned() for x in images)
        assert sum(map(len, images)) == sum(6 * 6 + len(x.final_obs["image"]) for x in rollouts)


class Tally:
    """Acts by the steps of the episode so far, and records how many rows it was given."""

    def initial_state(self, n):
        return {"count": np.zeros(n, int)}

    def act(self, obs, state, *, first, deterministic, rng):
        count = np.where(first, 0, state["count"]) + obs["numbers"][3] + 1
        return count % 3, {"count": count, "rows": len(first)}, {"count": count}


def test_overlap_gives_the_same_rollouts_from_half_batches():
    make, options = (
        partial(Wanderer, ODD_SPACES, gym.spaces.Discrete(3)),
        {"steps": 4, "num_envs": 5, "seed": 0},
    )
    with (
        Collector(make, Tally(), workers=0, **options) as plain,
        Collector(make, Tally(), workers=2, overlap=True, **options) as overlapped,
    ):
        for _ in range(3):
            ours, expected = next(overlapped), next(plain)
            for name in ("obs", "next_obs", "action", "reward", "first", "info"):
                assert_same(getattr(ours, name), getattr(expected, name))
            assert_same(
                ours.extras, {"count": expected.extras["count"], "rows": np.tile([2, 2, 3, 3, 3], (4, 1))}
            )


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_overlap_outlasts_an_error_of_the_policy_while_one_group_steps_but_not_ctrl_c(error):
    calls = []

    def policy(obs):
        calls.append(obs)
        if len(calls) == 2:
            raise error
        return [0]

    with Collector(partial(Counter, 9), policy, steps=2, num_envs=2, workers=2, overlap=True) as collector:
        with pytest.raises(error):
            next(collector)
        if error is KeyboardInterrupt:
            with pytest.raises(RuntimeError, match="closed"):
                next(collector)
        else:
            assert collector.get_attr("t") == (1, 0)
            assert next(collector).obs.T.tolist() == [[100, 101]] * 2


def test_overlap_goes_on_after_an_error_in_one_group():
    with Collector([partial(Faulty, jam), Counter], lambda obs: [0], steps=2, overlap=True) as collector:
        with pytest.raises(EnvError, match="Environment 0 raised Gearbox"):
            next(collector)
        collector.call(lambda env: setattr(env, "fault", None))
        assert collector.get_attr("length") == (2, 2)
    with pytest.raises(ValueError, match="overlap needs"):
        Collector(Counter, steps=1, num_envs=2, workers=0, overlap=True)


@cuda
@pytest.mark.parametrize(
    "layout",
    [
        {"act_device": "cpu"},
        {"device": "cpu", "act_device": "cuda"},
        {"overlap": True, "cuda_graphs": True, "workers": 2},
        {"actors": 2, "sync": False, "cuda_graphs": True},
        {"actors": 1, "act_device": "cuda"},
    ],
    ids=str,
)
def test_cuda_layouts_learn(layout):
    settings = {"device": "cuda", "workers": 0, "rollout_steps": 16, "lr": 0.01, "epochs": 4} | layout
    with Run("ppo", Match, steps=2500, **settings) as run:
        while not run.finished:
            run.advance()
    assert run.metrics["return"] > 0.9 and briskrl.evaluate(run.agent, Match, 30, workers=0).mean == 1
