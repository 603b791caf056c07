import copy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from toys import Anything, Counter, Cue, Match, StayOrCashIn, Strict

import briskrl
from briskrl import algos, devices, losses, tree
from briskrl.spaces import OneHot
from briskrl.training.loop import Run

DISCRETE = ["dqn", "rainbow", "discrete_sac"]
ONLINE = [*DISCRETE, "ddpg", "td3", "sac", "redq", "tqc"]
ALL = [*ONLINE, "cql", "iql"]
TINY = {
    "workers": 0,
    "device": "cpu",
    "hidden": (16,),
    "batch_size": 32,
    "lr": 0.02,
    "lr_schedule": "constant",
}
OWN = {
    "dqn": {"target_every_updates": 5},
    "rainbow": {"target_every_updates": 5, "min_return": 0, "max_return": 10, "atoms": 11},
    "redq": {"critics": 4, "actor_every_updates": 2},
    "tqc": {"quantiles": 5, "dropped_quantiles": 1},
    "cql": {"penalty_actions": 2, "penalty_weight": 0.1},
}


def record(env, steps):
    buffer = briskrl.ReplayBuffer(steps)
    with briskrl.Collector(env, steps=steps, workers=0, seed=0) as collector:
        buffer.add(next(collector))
    return buffer


def tiny(algo, env, updates, warmup=100):
    """The settings of a run with that many updates."""
    settings = (
        TINY | OWN.get(algo, {}) | ({"alpha": 0.1} if "sac" in algo or algo in ("redq", "tqc", "cql") else {})
    )
    if algo not in ONLINE:
        return settings | {"steps": updates, "dataset": record(env, warmup)}
    rounds = {"update_every_steps": 4, "updates_per_round": 4, "buffer_size": 1000}
    return settings | rounds | {"steps": warmup + updates, "warmup_steps": warmup}


def train(algo, env, updates, warmup=100, **settings):
    return briskrl.train(
        algo, env, progress=False, eval_every_steps=0, **tiny(algo, env, updates, warmup) | settings
    )


def score(agent, env):
    return briskrl.evaluate(agent, env, 30, workers=0).mean


class Aim(gym.Env):
    """Episodes of one step, which pays most, 1, for the action 11 if shown 0 and 13 if shown 1."""

    observation_space = spaces.Discrete(2)
    action_space = spaces.Box(10, 14, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown = int(self.np_random.integers(2))
        return self.shown, {}

    def step(self, action):
        return self.shown, 1 - abs(action[0] - 11 - 2 * self.shown), True, False, {}


@pytest.mark.parametrize(
    ("algo", "flipped"),
    [
        ("dqn", "huber_error"),
        ("rainbow", "cross_entropy"),
        ("discrete_sac", "discrete_soft_policy_loss"),
        ("ddpg", "deterministic_policy_gradient"),
        ("td3", "deterministic_policy_gradient"),
        ("sac", "soft_policy_loss"),
        ("redq", "soft_policy_loss"),
        ("tqc", "soft_policy_loss"),
        ("cql", "soft_policy_loss"),
        ("iql", "advantage_weighted"),
    ],
)
def test_it_learns_and_with_the_sign_of_its_loss_flipped_it_does_not(algo, flipped, monkeypatch):
    env = Match if algo in DISCRETE else Aim
    updates = 60 if algo in DISCRETE else 200
    assert score(train(algo, env, updates), env) > 0.7
    right = getattr(losses, flipped)
    monkeypatch.setattr(losses, flipped, lambda *args: -right(*args))
    # Rainbow's priorities are its losses, and the buffer refuses negative ones.
    uniform = {"prioritized": False} if algo == "rainbow" else {}
    assert score(train(algo, env, updates, **uniform), env) < 0.5


@pytest.mark.parametrize("algo", ONLINE)
@pytest.mark.parametrize("time_out", ["truncates", "terminates"])
def test_a_task_that_only_bootstrapping_time_outs_solves(algo, time_out):
    def make():
        env = StayOrCashIn()
        if time_out == "terminates":
            env.step = lambda action, step=env.step: (*step(action)[:2], True, False, {})
        if algo in DISCRETE:
            return env
        # The action sets the odds of cashing in, since a threshold would leave the actor no slope to climb.
        # Small rewards let the critic find the slope before the actor is stuck where tanh is flat.
        env, rng = gym.wrappers.TransformReward(env, lambda reward: reward / 10), np.random.default_rng(0)
        return gym.wrappers.TransformAction(
            env, lambda x: int(x[0] > rng.uniform(-1, 1)), spaces.Box(-1, 1, (1,))
        )

    cashes_in = train(algo, make, 120, gamma=0.9, tau=1.0, lr=0.01 if algo in DISCRETE else 0.005).act(0) > 0
    assert cashes_in == (time_out == "terminates")


@pytest.mark.parametrize("recurrent", ["lstm", "gru"])
def test_recurrent_dqn_recalls_a_cue(recurrent):
    env = partial(Cue, 2)
    settings = {"recurrent": recurrent, "recurrent_size": 8, "sequence_length": 4, "prioritized": True}
    assert score(train("dqn", env, 100, **settings), env) == 1


class QIsObs(nn.Module):
    """Every action is worth the observation."""

    def __init__(self, *_):
        super().__init__()
        self.zero = nn.Parameter(torch.zeros(2))

    def forward(self, obs):
        return {"q": obs[:, None] + self.zero}


@pytest.mark.parametrize(("end", "errors"), [("truncated", [2, 1.25, 0.5]), ("terminated", [2, 0.5, 1])])
def test_dqn_errors_use_n_steps_and_the_true_final_observation(end, errors):
    settings = algos.DQNSettings(gamma=0.5, n_step=2, prioritized=True, device="cpu")
    dqn = algos.DQN(Counter.observation_space, Counter.action_space, settings, QIsObs)
    buffer = briskrl.ReplayBuffer(3, n_step=2, gamma=0.5)
    with briskrl.Collector(partial(Counter, 3, end), steps=3, workers=0) as collector:
        buffer.add(next(collector))
    batch = next(buffer.epoch(3, "cpu"))
    dqn.update(batch)
    assert dqn.priority[batch.obs.argsort()].tolist() == errors


@pytest.mark.parametrize("n_step", [1, 3])
@pytest.mark.parametrize(("length", "end"), [(3, "truncated"), (3, "terminated"), (7, "truncated")])
def test_recurrent_errors_equal_those_of_the_policy_run_through_each_episode(n_step, length, end):
    def make():
        return gym.wrappers.TransformObservation(Counter(length, end), np.sin, spaces.Box(-1, 1, ()))

    memory = {"recurrent": "lstm", "recurrent_size": 4, "hidden": (8,), "device": "cpu"}
    settings = algos.DQNSettings(n_step=n_step, gamma=0.5, prioritized=True, **memory)
    dqn = algos.DQN(make().observation_space, Counter.action_space, settings)
    buffer = briskrl.ReplayBuffer(99, gamma=0.5, extras_keys=["state"], seed=0)
    with briskrl.Collector(make, dqn.policy, steps=2 * length, workers=0, seed=0) as collector:
        buffer.add(next(collector))
    batch = buffer.sample(12, "cpu", sequence=5, pad=True)
    q = []
    for start in (0, 100):
        state = torch.zeros(1, 8)
        for t in range(length + 1):
            obs = torch.tensor([float(start + t)]).sin()
            features, state = dqn.model.trunk(obs, state)
            q.append(dqn.model.outputs(features, obs)[0].tolist())
    dqn.update(batch)
    for row, column in (batch.index >= 0).nonzero().tolist():
        episode, t = divmod(int(batch.index[row, column]), length)
        k, here = min(n_step, length - t, 5 - row), episode * (length + 1) + t
        ends = end == "terminated" and t + k == length
        target = 2 - 2 * 0.5**k + (0 if ends else 0.5**k * max(q[here + k]))
        expected = abs(q[here][batch.action[row, column]] - target)
        assert dqn.priority[row, column].item() == pytest.approx(expected, abs=1e-5)


class ThreeOf2000(gym.Env):
    """One state, in which 3 actions are allowed and pay nothing. With `dead_end`, none is allowed at the end."""

    observation_space = spaces.Dict(action_mask=spaces.MultiBinary(2000))
    action_space = spaces.Discrete(2000)
    mask = np.isin(np.arange(2000), [7, 1000, 1999]).astype(np.int8)

    def __init__(self, dead_end=False):
        self.dead_end, self.taken = dead_end, set()

    def reset(self, *, seed=None, options=None):
        return {"action_mask": self.mask}, {}

    def step(self, action):
        self.taken.add(int(action))
        return {"action_mask": self.mask * (not self.dead_end)}, 0.0, False, True, {}


@pytest.mark.parametrize("algo", DISCRETE)
@pytest.mark.parametrize("dead_end", [False, True])
def test_only_allowed_actions_are_taken(algo, dead_end):
    env = ThreeOf2000(dead_end)
    with Run(algo, env, **tiny(algo, env, 8, warmup=40) | {"batch_size": 4, "hidden": (2,)}) as run:
        while not run.finished:
            run.advance()
    assert env.taken == {7, 1000, 1999}
    assert run.metrics["critic_loss"] < 100


@pytest.mark.parametrize("double", [False, True])
def test_only_allowed_actions_are_in_the_targets_maximum(double):
    class QIsAction(nn.Module):
        def __init__(self, *_):
            super().__init__()
            self.q = nn.Parameter(-torch.arange(2000.0))

        def forward(self, obs):
            return {"q": self.q.expand(len(obs["action_mask"]), -1)}

    settings = algos.DQNSettings(double=double, prioritized=True, device="cpu")
    dqn = algos.DQN(ThreeOf2000.observation_space, ThreeOf2000.action_space, settings, QIsAction)
    buffer = briskrl.ReplayBuffer(1, gamma=0.5)
    with briskrl.Collector(ThreeOf2000, lambda obs: np.array([1000]), steps=1, workers=0) as collector:
        buffer.add(next(collector))
    dqn.update(buffer.sample(1, "cpu"))
    assert dqn.priority.tolist() == [1000 - 0.5 * 7]


@pytest.mark.parametrize(("algo", "recurrent"), [("dqn", None), ("rainbow", "gru"), ("discrete_sac", None)])
def test_a_mask_in_info_is_obeyed_in_training_and_evaluation(algo, recurrent):
    agent = train(algo, "Taxi-v4", 12, wrappers=[Strict], recurrent=recurrent, sequence_length=2)
    assert briskrl.evaluate(agent, "Taxi-v4", 1, wrappers=[Strict], workers=0).returns.min() >= -200


NESTED = spaces.Dict(
    arm=spaces.Tuple([spaces.Box(-1, 1, (2,), np.float64), spaces.Discrete(3, start=2)]),
    camera=spaces.Box(0, 255, (2, 28, 28), np.uint8),
)
BOX = spaces.Box(np.array([[0.1, -5], [3, 3]]), np.array([[0.2, 7], [4, 4]]), dtype=np.float64)


@pytest.mark.parametrize(
    ("algo", "actions", "settings"),
    [
        ("dqn", spaces.Discrete(3, start=-1), {"dueling": True, "noisy": True, "recurrent": "lstm"}),
        ("rainbow", OneHot(3), {}),
        ("discrete_sac", OneHot(3), {"prioritized": True}),
        ("td3", spaces.Box(0, 1, ()), {"prioritized": True}),
        *[(algo, BOX, {}) for algo in ("ddpg", "sac", "redq", "tqc", "cql", "iql")],
    ],
)
@pytest.mark.filterwarnings("ignore:.*Casting input x")
def test_images_and_nested_observations_train_the_encoder_and_act_alike_in_plain_torch(
    algo, actions, settings
):
    env = partial(Anything, NESTED, actions)
    settings = (
        tiny(algo, env, 4, warmup=8) | settings | {"frame_stack": 2, "normalize_obs": True, "batch_size": 4}
    )
    with Run(algo, env, **settings) as run:
        module = run.agent.policy.module
        before = copy.deepcopy(module.state_dict())
        while not run.finished:
            run.advance()
    unchanged = [name for name, x in module.state_dict().items() if torch.equal(x, before[name])]
    assert set(unchanged) <= {"head.deviation", "head.epsilon", "trunk.normalizer.parts.0.unit"}
    obs, _ = env().reset(seed=0)
    action, _ = run.agent.step(obs)
    assert actions.contains(action)
    batch = devices.to_torch(tree.map(lambda leaf: np.asarray(leaf)[None], obs))
    with torch.no_grad():
        in_torch, _ = module(batch, torch.zeros(1, 128) if run.settings.recurrent else None)
    np.testing.assert_allclose(action, in_torch[0], atol=1e-6)


def test_rainbow_acts_alike_on_arrays_and_tensors_and_explores_by_its_noise():
    env = gym.make("CartPole-v1")
    rainbow = algos.Rainbow(env.observation_space, env.action_space, algos.RainbowSettings(epsilon_start=0))
    obs = np.random.default_rng(0).normal(size=(200, 4)).astype(np.float32)

    def act(convert, deterministic):
        options = {"first": convert(np.ones(200, bool)), "rng": np.random.default_rng(0)}
        return rainbow.policy.act(convert(obs), None, deterministic=deterministic, **options)[0].tolist()

    assert (
        act(np.asarray, True) == act(torch.tensor, True) != act(np.asarray, False) == act(torch.tensor, False)
    )


@pytest.mark.parametrize("algo", ["dqn", "sac"])
def test_text_reaches_a_users_encoder(algo):
    class Letters(nn.Module):
        def forward(self, obs):
            return torch.tensor([[float(word == known) for known in "abc"] for word in obs])

    def env():
        inner = Match() if algo == "dqn" else Aim()
        return gym.wrappers.TransformObservation(inner, lambda n: "abc"[n], spaces.Text(1, charset="abc"))

    assert score(train(algo, env, 160, network=lambda *_: Letters()), env) > 0.7


@pytest.mark.parametrize(
    ("algo", "actions", "advice"),
    [
        ("dqn", spaces.Box(-1, 1), "DQN needs .* Discrete.* use ddpg, td3, sac, redq, tqc, ppo"),
        ("cql", spaces.Discrete(2), "CQL needs .* use bc"),
        ("discrete_sac", spaces.MultiDiscrete([2, 2]), "use ppo, a2c or reinforce"),
        ("sac", spaces.Discrete(2), "SAC needs .* Box.* use dqn, rainbow, pqn, discrete_sac, ppo"),
        ("td3", spaces.Box(0, np.inf), "finite bounds.* use ppo"),
        ("iql", spaces.Box(np.finfo("f").min, np.finfo("f").max), "finite bounds.* use bc"),
    ],
)
def test_an_action_space_that_it_cannot_handle_names_the_algorithms_that_can(algo, actions, advice):
    with pytest.raises(ValueError, match=advice):
        algos.algorithm_class(algo)(spaces.Discrete(2), actions, algos.settings_class(algo)())


@pytest.mark.parametrize(
    ("algo", "settings", "message"),
    [
        ("discrete_sac", {"recurrent": "gru"}, "Leave recurrent out, or use dqn"),
        ("discrete_sac", {"network": QIsObs}, "not a dict"),
        ("dqn", {"network": QIsObs, "noisy": True}, "noisy=False"),
        ("dqn", {"network": QIsObs, "dueling": True}, '"advantage"'),
        ("rainbow", {"min_return": 50}, "below max_return"),
    ],
)
def test_settings_that_do_not_go_together_are_refused(algo, settings, message):
    with pytest.raises(ValueError, match=message):
        train(algo, Counter, 4, **settings)


class Recorded(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(function.__name__.partition(".")[0])
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(("algo", "recurrent"), [*[(algo, None) for algo in ALL], ("rainbow", "lstm")])
def test_an_update_runs_the_same_kernels_on_any_data_in_place_and_reads_no_value(algo, recurrent):
    env = "Taxi-v4" if algo in DISCRETE else "Pendulum-v1"
    extra = {
        "recurrent": recurrent,
        "sequence_length": 3,
        "normalize_obs": True,
        "max_grad_norm": 1,
        "jit": False,
    }
    extra |= {"target_every_updates": 2} if algo in ("dqn", "rainbow") else {}
    with Run(algo, env, **tiny(algo, env, 4, warmup=8) | extra) as run:
        while not run.finished:
            run.advance()

    def addresses():
        return [x.data_ptr() for x in (*run.algo.parameters(), *run.algo.buffers())]

    before, kernels, callers = addresses(), [], torch.get_rng_state()
    for _ in range(2):
        batch = run.feed.buffer.sample(4, "cpu", recurrent and 3, pad=True)
        with Recorded() as recorded:
            run.algo.update(batch)
            run.algo.update(batch)
        kernels.append(recorded.names)
    assert kernels[0] == kernels[1]
    assert "_fused_adam_" in kernels[0]
    assert not {"_local_scalar_dense", "nonzero", "masked_select", "is_nonzero", "equal"} & set(kernels[0])
    assert addresses() == before
    assert torch.equal(callers, torch.get_rng_state())


@pytest.mark.parametrize("algo", ["dqn", "sac"])
def test_a_compiled_loss_is_one_graph_with_the_same_result(algo, monkeypatch):
    """SAC's is several, since torch.compile leaves a draw from a generator to Python."""
    graphs = []

    def keep(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(
        "briskrl.algos.algorithm._compile", partial(torch.compile, backend=keep, fullgraph=algo != "sac")
    )
    env = Match if algo in DISCRETE else Aim
    eager, compiled = (
        train(algo, env, 4, 8, jit=False, compile=on).policy.module.state_dict() for on in (False, True)
    )
    assert graphs
    torch.testing.assert_close(compiled, eager)


def test_the_exploration_and_learning_rate_schedules_follow_progress():
    settings = algos.DQNSettings(lr=0.4, epsilon_end=0.2, epsilon_share=0.5, device="cpu")
    dqn, seen = algos.DQN(Match.observation_space, Match.action_space, settings), []
    for dqn.progress in (0.25, 0.75):
        dqn.update(record(Match, 4).sample(4, "cpu"))
        seen += [dqn.model.head.epsilon.item(), dqn.optimizer.lr.item()]
    assert seen == pytest.approx([0.6, 0.3, 0.2, 0.1])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("algo", ALL)
def test_cuda_learns_with_updates_that_never_wait_and_loads_on_the_cpu(algo):
    env = Match if algo in DISCRETE else Aim
    with Run(algo, env, **tiny(algo, env, 200) | {"device": "cuda"}) as run:
        while not run.finished:
            run.advance()
    assert score(run.agent, env) > 0.7
    batch = run.feed.buffer.sample(8, "cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(5):
            run.algo.update(batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with Run(algo, env, **tiny(algo, env, 4)) as on_cpu:
        on_cpu.algo.load_state_dict(run.algo.state_dict())
    assert score(on_cpu.agent, env) == pytest.approx(score(run.agent, env), abs=1e-3)
    pixels = partial(Anything, NESTED, OneHot(2) if algo in DISCRETE else BOX)
    recurrent = "lstm" if algo == "dqn" else None
    assert score(train(algo, pixels, 8, device="cuda", recurrent=recurrent), pixels) == 3
