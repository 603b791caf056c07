"""A change that a callback makes half way through a run takes effect from the next step on, as with `jit=False`."""

import dataclasses
import types
import warnings

import numpy as np
import pytest
import torch
from stored import Crash, crash_at, tensors
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

import briskrl
from briskrl import algos

pytestmark = pytest.mark.filterwarnings("error:.*runs as plain torch")

STEPS, ROUND = 128, 32
SMALL = {"steps": STEPS, "num_envs": 2, "hidden": (8,), "lr": 0.01, "workers": 0, "eval_every_steps": 0}
SMALL |= {"progress": False, "device": "cpu", "lr_schedule": "constant"}
REPLAY = {"warmup_steps": 16, "batch_size": 16, "update_every_steps": ROUND, "updates_per_round": 2}
RUNS = {
    "ppo": ("Pendulum-v1", SMALL | {"rollout_steps": 16, "epochs": 1, "minibatch_size": 16}),
    "dqn": ("CartPole-v1", SMALL | REPLAY | {"target_every_updates": 1, "tau": 0.5}),
    "sac": ("Pendulum-v1", SMALL | REPLAY),
}
CLASSES = {"ppo": algos.PPO, "dqn": algos.DQN, "sac": algos.SAC}
LOSSES = {"ppo": "loss", "dqn": "loss", "sac": "critic_loss"}
each_algorithm = pytest.mark.parametrize("name", RUNS)
GAIN = 1.0


class Encoder(nn.Module):
    def __init__(self, obs_space, _=None):
        super().__init__()
        self.layers, self.scale = nn.Sequential(nn.Linear(obs_space.shape[0], 8), nn.Tanh()), 1.0

    def forward(self, obs):
        return self.layers(obs) * self.scale * GAIN


def encoder_of(algo):
    return algo.policy.module.trunk.encoder


def copied(module):
    return {key: x.clone() for key, x in module.state_dict().items() if x.is_floating_point()}


def probe(agent):
    """What the policy computes for a few observations, through the step that acts."""
    obs = np.linspace(-1, 1, 2 * agent.observation_space.shape[0], dtype=np.float32).reshape(2, -1)
    return agent.policy.act(obs, None, first=np.ones(2, bool), deterministic=True, rng=None)[0]


def train(name, change, jit, algo=None, network=Encoder, **settings):
    seen = types.SimpleNamespace(actions=[])

    def callback(run):
        seen.algo, seen.encoder = run.algo, encoder_of(run.algo)
        if run.agent.steps == STEPS // 2:
            assert run.agent.updates
            probe(run.agent)
            torch.manual_seed(0)
            change(run.algo)
            seen.half = copied(seen.encoder)
        if run.agent.steps >= STEPS // 2:
            seen.actions.append(probe(run.agent))

    env, options = RUNS[name]
    seen.agent = briskrl.train(
        algo or name, env, network=network, callback=callback, jit=jit, **options | settings
    )
    seen.end = copied(seen.encoder)
    seen.moved = {key for key, x in seen.end.items() if not torch.equal(x, seen.half[key])}
    return seen


def is_native(step):
    return "native code for" in step.explain() and "lain torch" not in step.explain()


def both_ways(name, change, *, native=True, before=lambda: None, **options):
    """The run with jit on, once it has been found to end as the plain one does."""
    runs = []
    for jit in (False, "auto"):
        before()
        runs.append(train(name, change, jit, **options))
    plain, compiled = runs
    assert_close(copied(compiled.algo), copied(plain.algo), rtol=1e-3, atol=2e-4)
    assert_close(compiled.actions, plain.actions, rtol=1e-3, atol=2e-4)
    if native:
        assert is_native(compiled.algo._compiled_step) and is_native(compiled.algo.policy.step)
    compiled.plain = plain
    return compiled


FIRST_LAYER = {"layers.0.weight", "layers.0.bias"}


@each_algorithm
def test_a_frozen_encoder_stops_moving(name):
    assert not both_ways(name, lambda algo: encoder_of(algo).requires_grad_(False)).moved


@each_algorithm
def test_a_thawed_encoder_starts_to_move(name):
    def thaw(algo):
        encoder_of(algo).requires_grad_(True)

    run = both_ways(name, thaw, network=lambda *spaces: Encoder(*spaces).requires_grad_(False))
    assert run.moved == FIRST_LAYER


def replace_layer(algo):
    layers = encoder_of(algo).layers
    layers[0] = nn.Linear(layers[0].in_features, 8)


def assign_weights(algo):
    encoder = encoder_of(algo)
    encoder.load_state_dict({key: -x for key, x in encoder.state_dict().items()}, assign=True)


NEW_WEIGHTS = {
    "replaced": (replace_layer, FIRST_LAYER),
    "added": (
        lambda algo: encoder_of(algo).layers.append(nn.Linear(8, 8)),
        FIRST_LAYER | {"layers.2.weight", "layers.2.bias"},
    ),
    "assigned": (assign_weights, FIRST_LAYER),
}


@each_algorithm
@pytest.mark.parametrize("how", NEW_WEIGHTS)
def test_new_weights_act_and_are_trained(name, how):
    change, trained = NEW_WEIGHTS[how]
    assert both_ways(name, change).moved == trained


@each_algorithm
def test_a_pruned_layer_acts_and_is_trained_where_it_is_not_masked(name):
    def change(algo):
        prune.l1_unstructured(encoder_of(algo).layers[0], "weight", 0.5)

    with pytest.warns(UserWarning, match="runs as plain torch.*weight"):
        run = both_ways(name, change, native=False)
    assert run.moved == {"layers.0.weight_orig", "layers.0.bias"}
    layer = run.encoder.layers[0]
    probe(run.agent)
    assert torch.equal(layer.weight, layer.weight_orig * layer.weight_mask)


def silence_by_hook(algo):
    encoder_of(algo).register_forward_hook(lambda _, __, features: 0 * features)


SILENCES = {
    "hook": silence_by_hook,
    "attribute": lambda algo: setattr(encoder_of(algo), "scale", 0.0),
    "global": lambda _: globals().update(GAIN=0.0),
}


@each_algorithm
@pytest.mark.parametrize("how", SILENCES)
def test_an_encoder_whose_output_becomes_zero_leaves_the_policy_blind(name, how, monkeypatch):
    run = both_ways(name, SILENCES[how], before=lambda: monkeypatch.setitem(globals(), "GAIN", 1.0))
    run.agent.observation_space.seed(0)
    actions = [run.agent.act(run.agent.observation_space.sample()) for _ in range(20)]
    assert len(np.unique(actions)) == 1


def optimizers_of(algo):
    return [part for part in algo.modules() if isinstance(part, briskrl.nn.Adam)]


@each_algorithm
def test_an_assigned_limit_on_the_gradient_s_norm_takes_effect(name):
    def clip(algo):
        for optimizer in optimizers_of(algo):
            optimizer.max_grad_norm = 1e-20
            optimizer.mean.zero_()

    run = both_ways(name, clip)
    assert_close(run.end, run.half, rtol=0, atol=1e-7)


@each_algorithm
def test_replaced_settings_take_effect(name):
    other = {"ppo": {"value_weight": 0.0, "clip": 0.01}, "dqn": {"tau": 1.0}, "sac": {"tau": 1.0}}[name]

    def change(algo):
        algo.settings = dataclasses.replace(algo.settings, lr=1e-20, **other)

    run = both_ways(name, change)
    assert not run.moved
    for target in (part for part in run.algo.modules() if isinstance(part, briskrl.nn.Target)):
        assert_close(copied(target.module.trunk.encoder), run.end)


@each_algorithm
def test_a_swapped_loss_takes_effect(name):
    def swap(algo):
        original = getattr(algo, LOSSES[name])

        def pull_up(*args):
            loss, *rest = original(*args)
            return 0 * loss - encoder_of(algo).layers[0].bias.sum(), *rest

        setattr(algo, LOSSES[name], pull_up)
        for optimizer in optimizers_of(algo):
            optimizer.mean.zero_()

    run = both_ways(name, swap)
    assert run.moved == {"layers.0.bias"} and (run.end["layers.0.bias"] > run.half["layers.0.bias"]).all()


def reading_progress(name):
    original = getattr(CLASSES[name], LOSSES[name])

    class Annealed(CLASSES[name]):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.register_buffer("seen", torch.zeros(()))

    def loss(self, *args):
        self.seen.fill_(self.progress)
        value, *rest = original(self, *args)
        return value * (1 - self.progress / 3), *rest

    setattr(Annealed, LOSSES[name], loss)
    return Annealed


@each_algorithm
def test_a_loss_sees_the_progress_of_each_round(name):
    seen, (env, options) = [], RUNS[name]
    for run in briskrl.train_iter(reading_progress(name), env, jit=True, **options):
        seen.append(float(run.algo.seen))
    assert seen == [0, 0.25, 0.5, 0.75] and is_native(run.algo._compiled_step)


def with_dropout_and_statistics(*spaces):
    encoder = Encoder(*spaces)
    encoder.layers.extend([nn.BatchNorm1d(8), nn.Dropout(0.5)])
    return encoder


@each_algorithm
def test_targets_stay_in_eval_mode_and_follow_after_train_and_a_cast(name):
    run = both_ways(name, lambda algo: algo.double().float().train(), network=with_dropout_and_statistics)
    assert {"layers.0.weight", "layers.2.running_mean"} <= run.moved
    assert np.array_equal(probe(run.agent), probe(run.agent))
    for target in (part for part in run.algo.modules() if isinstance(part, briskrl.nn.Target)):
        assert not any(part.training for part in target.modules())
        assert torch.equal(
            target.module.trunk.encoder.layers[2].running_mean, run.end["layers.2.running_mean"]
        )


class Talkative(Encoder):
    """It has its side effect only once `effect` names one."""

    effect, calls, sizes = None, 0, None

    def forward(self, obs):
        if self.effect == "count":
            self.calls += 1
        elif self.effect == "append":
            self.sizes.append(len(obs))
        elif self.effect == "print":
            print("rows:", len(obs))
        return super().forward(obs)


@pytest.mark.parametrize(("name", "effect"), [("ppo", "count"), ("dqn", "append"), ("sac", "print")])
def test_a_forward_with_a_side_effect_runs_at_every_step(name, effect, capsys):
    def start(algo):
        encoder_of(algo).effect, encoder_of(algo).sizes = effect, []
        print("start")

    with pytest.warns(UserWarning, match="runs as plain torch") as caught:
        run = both_ways(name, start, native=False, network=Talkative)
    assert len([x for x in caught if "runs as plain torch" in str(x.message)]) == 2  # acting and learning
    _, plain, compiled = capsys.readouterr().out.split("start\n")
    assert (compiled, run.encoder.calls, run.encoder.sizes) == (
        plain,
        run.plain.encoder.calls,
        run.plain.encoder.sizes,
    )
    assert max(compiled.count("rows"), run.encoder.calls, len(run.encoder.sizes)) > STEPS // 4


class Lookup(Encoder):
    def __init__(self, *spaces):
        super().__init__(*spaces)
        self.table, self.rows = nn.Embedding(3, 8), torch.tensor([[0], [0]])

    def forward(self, obs):
        row = self.rows[int(torch.is_grad_enabled())]
        return super().forward(obs) + self.table(row)


@each_algorithm
@pytest.mark.parametrize("learning", [0, 1])
def test_an_index_past_the_end_is_an_error(name, learning):
    with pytest.raises(IndexError):
        train(name, lambda algo: encoder_of(algo).rows[learning].fill_(3), True, network=Lookup)


def test_a_last_minibatch_of_another_size():
    def change(algo):
        algo.settings = dataclasses.replace(algo.settings, minibatch_size=7)

    explanation = both_ways("ppo", change).algo._compiled_step.explain()
    assert ", [7]" in explanation and ", [6]" in explanation


class OwnOptimizer(nn.Module):
    """Q-learning as a user writes it, with torch's optimiser and a scheduler. Nothing in it is marked."""

    Settings = algos.DQN.Settings

    def __init__(self, obs_space, action_space, settings, network=None):
        super().__init__()
        self.progress = 0.0
        trunk, head = (
            briskrl.nn.Trunk(obs_space, action_space, network),
            briskrl.nn.EpsilonGreedy(action_space, 0.3),
        )
        self.actor = briskrl.nn.Actor(trunk, nn.Linear(trunk.size, head.size), head)
        self.policy = briskrl.nn.ActorPolicy(self.actor)
        self.optimizer = torch.optim.Adam(self.actor.parameters(), settings.lr)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)

    def update(self, batch):
        q, next_q = (self.actor.body(self.actor.trunk(obs)[0]) for obs in (batch.obs, batch.next_obs))
        target = batch.reward + batch.discount * next_q.detach().amax(1)
        loss = nn.functional.mse_loss(q.gather(1, batch.action[:, None])[:, 0], target)
        self.optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.actor.parameters(), 1.0)
        self.optimizer.step()
        return {"loss": loss.detach()}

    def get_extra_state(self):
        states = self.optimizer.state_dict()["state"]
        return list(states.values()), self.optimizer.param_groups[0]["lr"]

    def set_extra_state(self, state):
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": dict(enumerate(state[0]))})
        self.optimizer.param_groups[0]["lr"] = state[1]


def new_numbers(run):
    encoder_of(run.algo).scale = 1 / (1 + run.agent.steps / 300)
    if isinstance(run.algo, OwnOptimizer) and run.agent.updates:
        run.algo.scheduler.step()


class Stored(Encoder):
    def get_extra_state(self):
        return torch.tensor(self.scale, dtype=torch.float64)

    def set_extra_state(self, state):
        self.scale = float(state)


class Counting(Stored):
    """It runs as plain torch. The first call after each start runs under watch, and must round the same."""

    calls = 0

    def __init__(self, *spaces):
        super().__init__(*spaces)
        self.core = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)

    def forward(self, obs):
        self.calls += 1
        return self.core(super().forward(obs).view(-1, 2, 4)).flatten(1)


@pytest.mark.filterwarnings("ignore:The run goes on without its callback")
@pytest.mark.parametrize(
    ("name", "algo", "network"),
    [
        *((name, reading_progress(name), Stored) for name in RUNS),
        ("dqn", OwnOptimizer, Stored),
        ("ppo", "ppo", Counting),
    ],
    ids=[*RUNS, "torch's optimiser", "side effects"],
)
def test_resuming_evaluating_and_workers_leave_the_weights_the_same(tmp_path, name, algo, network):
    env, options = RUNS[name]
    own = {"network": network, "jit": "auto" if network is Counting else True}
    options = options | own | {"steps": 2 * STEPS, "checkpoint_every_steps": STEPS}
    other = {"eval_every_steps": STEPS, "eval_episodes": 1, "workers": 2 * (name == "ppo")}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*runs as plain torch")
        briskrl.train(algo, env, run_dir=tmp_path / "a", callback=new_numbers, **options)
        with pytest.raises(Crash):
            crash = crash_at(STEPS + 2 * ROUND, new_numbers)
            briskrl.train(algo, env, run_dir=tmp_path / "b", callback=crash, **options | other)
        again = own | ({} if isinstance(algo, str) else {"algo": algo})
        briskrl.resume(
            tmp_path / "b", callback=new_numbers, progress=False, workers=0, eval_every_steps=0, **again
        )
    assert tensors(tmp_path / "b") == tensors(tmp_path / "a")
