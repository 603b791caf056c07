import copy
from dataclasses import replace
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn
from toys import Anything, Counter, Cue, Match, StayOrCashIn, Strict

import briskrl
from briskrl import devices, losses, tree
from briskrl.algos import PPO, PPOSettings, onpolicy
from briskrl.spaces import OneHot

QUICK = {"workers": 0, "progress": False, "device": "cpu"}


def score(agent, env, episodes=30):
    return briskrl.evaluate(agent, env, episodes, workers=0).mean


def ppo_and_collector(env, steps, **settings):
    collector = briskrl.Collector(env, steps=steps, num_envs=3, workers=0, seed=0)
    ppo = PPO(collector.observation_space, collector.action_space, PPOSettings(device="cpu", **settings))
    collector.policy = ppo.policy
    return ppo, collector


@pytest.mark.parametrize(
    ("algo", "loss"),
    [("ppo", "clipped_surrogate"), ("a2c", "policy_gradient"), ("reinforce", "policy_gradient")],
)
def test_it_learns_and_with_the_sign_of_its_loss_flipped_it_does_not(algo, loss, monkeypatch):
    train = partial(briskrl.train, algo, Match, steps=1500, rollout_steps=16, **QUICK)
    assert score(train(), Match) == 1
    right = getattr(losses, loss)
    monkeypatch.setattr(losses, loss, lambda *args: -right(*args))
    assert score(train(), Match) == 0


@pytest.mark.parametrize("algo", ["ppo", "a2c", "reinforce"])
def test_a_task_that_only_bootstrapping_time_outs_solves(algo):
    def as_termination(env):
        env.step = lambda action, step=env.step: (*step(action)[:2], True, False, {})
        return env

    settings = {"steps": 2000, "rollout_steps": 2, "lr": 3e-3, "entropy_weight": 0.3, **QUICK}
    settings |= {"epochs": 1} if algo == "ppo" else {}
    assert briskrl.train(algo, StayOrCashIn, **settings).act(0) == 0
    assert briskrl.train(algo, StayOrCashIn, wrappers=[as_termination], **settings).act(0) == 1


@pytest.mark.parametrize(("end", "targets"), [("truncated", [2, 2, 51.5]), ("terminated", [1.5, 1, 51.5])])
def test_targets_use_the_value_of_the_true_next_observation(end, targets):
    class ValueIsObs(nn.Module):
        def __init__(self, *_):
            super().__init__()
            self.logits = nn.Parameter(torch.zeros(2))

        def forward(self, obs):
            return {"policy": self.logits.expand(len(obs), 2), "value": obs}

    settings = PPOSettings(gamma=0.5, lam=1, normalize_obs=False, normalize_returns=False, device="cpu")
    ppo = PPO(Counter.observation_space, Counter.action_space, settings, ValueIsObs)
    with briskrl.Collector(partial(Counter, 2, end), ppo.policy, steps=3, workers=0) as collector:
        assert ppo.prepare(next(collector).to("cpu"))["target"].flatten().tolist() == targets


@pytest.mark.parametrize("stale", [False, True])
def test_targets_from_images_use_the_present_network_on_the_true_next_observation(stale):
    def images():
        space = spaces.Box(0, 255, (2, 28, 28), np.uint8)
        return gym.wrappers.TransformObservation(
            Counter(3, "truncated"), lambda x: np.full(space.shape, x * 2 % 256, np.uint8), space
        )

    ppo, collector = ppo_and_collector(images, 5, gamma=0.5, lam=0, normalize_returns=False)
    with collector:
        rollout = next(collector).to("cpu")
    if stale:
        ppo.update(rollout)
    assert ppo.learner._features_hold(rollout) != stale
    expected = 1 + 0.5 * ppo.learner.model.value(rollout.next_obs.flatten(0, 1))[0]
    torch.testing.assert_close(ppo.prepare(rollout)["target"].flatten(), expected.detach())


def test_recurrent_targets_equal_those_of_a_plain_loop():
    settings = {"gamma": 0.5, "lam": 0, "normalize_obs": False, "normalize_returns": False}
    ppo, collector = ppo_and_collector(partial(Counter, 3, "truncated"), 5, recurrent="lstm", **settings)
    with collector:
        targets = ppo.prepare(next(collector).to("cpu"))["target"][:, 0]
    expected = []
    for episode in ([0.0, 1.0, 2.0, 3.0], [100.0, 101.0, 102.0]):
        state = torch.zeros(1, 128)
        for obs in episode:
            value, state = ppo.learner.model.value(torch.tensor([obs]), state)
            expected += [1 + 0.5 * value.item()] * (obs != episode[0])
    assert targets.tolist() == pytest.approx(expected)


def test_ppo_learns_cartpole_and_a_continuous_action():
    assert score(briskrl.train("ppo", "CartPole-v1", steps=10_000, **QUICK), "CartPole-v1", 10) > 150

    def aim():
        return gym.wrappers.TransformAction(Match(), lambda x: np.floor(x[0] - 10), spaces.Box(10, 13, (1,)))

    assert score(briskrl.train("ppo", aim, steps=3000, rollout_steps=32, **QUICK), aim) == 1


@pytest.mark.parametrize("recurrent", ["lstm", "gru"])
def test_memory_recalls_a_cue(recurrent):
    env = partial(Cue, 2)
    settings = {"rollout_steps": 32, "sequence_length": 8, "recurrent_size": 16, "lr": 3e-3}
    assert score(briskrl.train("ppo", env, steps=3000, recurrent=recurrent, **settings, **QUICK), env) == 1


@pytest.mark.parametrize("recurrent", [None, "lstm", "gru"])
def test_before_the_first_update_recomputed_log_probabilities_equal_the_stored_ones(recurrent):
    ppo, collector = ppo_and_collector(
        "CartPole-v1", 37, recurrent=recurrent, sequence_length=8, normalize_obs=bool(recurrent)
    )
    with collector, torch.no_grad():
        ppo.policy.module.body[-1].weight *= 300
        next(collector)
        rollout = next(collector).to("cpu")
    assert rollout.first.any()
    seen = []
    for batch in map(onpolicy.gathered, ppo.learner.minibatches(rollout, ppo.prepare(rollout), 40, 8)):
        outputs, _ = ppo.learner.model(*batch["inputs"])
        torch.testing.assert_close(
            ppo.policy.module.head.log_prob(outputs, batch["sample"]), batch["log_prob"]
        )
        seen += batch["log_prob"][batch["weight"] != 0].tolist()
    assert len(seen) == 37 * 3
    assert np.std(seen) > 0.01


@pytest.mark.parametrize("recurrent", [None, "gru"])
def test_filler_rows_reach_no_loss_and_no_statistic(recurrent):
    ppo, collector = ppo_and_collector(
        partial(Counter, 2, "truncated"), 9, recurrent=recurrent, sequence_length=4
    )
    with collector:
        rollout = next(collector)
    # Each episode's second step is made the last real one, and the one after it a filler.
    filler = np.zeros((9, 3), bool)
    filler[2] = True
    first = rollout.first.copy()
    first[3] = True
    clean = replace(rollout, valid=~filler, first=first)
    spoiled = copy.deepcopy(clean)
    for leaf in (spoiled.obs, spoiled.reward, spoiled.extras["outputs"]):
        leaf[filler] = 1e4
    other = copy.deepcopy(ppo.state_dict())
    ppo.update(clean)
    expected = copy.deepcopy(ppo.state_dict())
    ppo.load_state_dict(other)
    ppo.update(spoiled)
    torch.testing.assert_close(ppo.state_dict(), expected, rtol=0, atol=0)
    assert ppo.policy.module.trunk.normalizer.parts[0].count == 24


NESTED = spaces.Dict(
    arm=spaces.Tuple([spaces.Box(-1, 1, (2,), np.float64), spaces.Discrete(3, start=2)]),
    grid=spaces.MultiDiscrete([[2, 3], [4, 5]]),
    keys=spaces.MultiBinary(3),
    tool=OneHot(3),
    gear=spaces.Box(0, 5, (1,), np.int64),
    depth=spaces.Box(0, 9000, (2, 2), np.uint16),
    lamps=spaces.Box(0, 1, (2,), bool),
)
IMAGES = spaces.Dict(
    camera=spaces.Box(0, 255, (36, 40, 3), np.uint8), map=spaces.Box(0, 1, (2, 8, 8), np.uint8)
)


@pytest.mark.filterwarnings("ignore:.*Casting input x")
@pytest.mark.parametrize("recurrent", [None, "lstm"])
@pytest.mark.parametrize(
    ("observations", "actions"),
    [(NESTED, NESTED), (IMAGES, OneHot(2)), (spaces.Box(0, 1, ()), spaces.Box(0, 1, ()))],
    ids=["nested", "images", "scalars"],
)
def test_every_numeric_space_goes_through_ppo(observations, actions, recurrent):
    env = partial(Anything, observations, actions)
    agent = briskrl.train(
        "ppo", env, steps=32, num_envs=2, rollout_steps=8, epochs=1, recurrent=recurrent, **QUICK
    )
    obs, _ = env().reset(seed=0)
    action, _ = agent.step(obs)
    assert actions.contains(action)
    batch = devices.to_torch(tree.map(lambda leaf: np.asarray(leaf)[None], obs))
    state = torch.zeros(1, 128) if recurrent else None
    with torch.no_grad():
        in_torch, _ = agent.policy.module(batch, state)
    tree.map(lambda a, b: np.testing.assert_allclose(a, b[0], atol=1e-6), action, in_torch)


def test_text_reaches_a_users_network():
    class Letters(nn.Module):
        def forward(self, obs):
            return torch.tensor([[float(word == known) for known in ("a", "b", "c")] for word in obs])

    def env():
        return gym.wrappers.TransformObservation(Match(), lambda n: "abc"[n], spaces.Text(1, charset="abc"))

    agent = briskrl.train("ppo", env, steps=1000, rollout_steps=16, network=lambda *_: Letters(), **QUICK)
    assert [agent.act(word) for word in "abc"] == [0, 1, 2]


@pytest.mark.parametrize("algo", ["ppo", "a2c", "reinforce"])
def test_a_mask_in_info_is_obeyed_in_training_and_evaluation(algo):
    agent = briskrl.train(algo, "Taxi-v4", steps=2000, wrappers=[Strict], **QUICK)
    assert briskrl.evaluate(agent, "Taxi-v4", 2, wrappers=[Strict], workers=0).returns.min() >= -200
    obs, _ = agent.wrap(gym.make("Taxi-v4")).reset(seed=0)
    assert all(obs["action_mask"][agent.act(obs, deterministic=False)] for _ in range(50))


def test_a_copy_learns_as_the_original_does():
    ppo, collector = ppo_and_collector("CartPole-v1", 8)
    other = copy.deepcopy(ppo)
    with collector:
        rollout = next(collector)
    ppo.update(rollout)
    other.update(rollout)
    torch.testing.assert_close(other.state_dict(), ppo.state_dict())


def test_batch_norm_sees_only_minibatches():
    layer = nn.BatchNorm1d(2)
    briskrl.train(
        "ppo", Cue, steps=12, num_envs=1, rollout_steps=12, epochs=3, network=lambda *_: layer, **QUICK
    )
    assert layer.num_batches_tracked == 3


def test_a_compiled_loss_gives_the_same_weights(monkeypatch):
    traced, real = [], torch.compile

    # Tracing is what can break here. Generating code is torch's business, and takes most of a minute.
    def trace(function):
        traced.append(function)
        return real(function, backend="aot_eager", fullgraph=True)

    monkeypatch.setattr("briskrl.algos.algorithm._compile", trace)
    settings = {
        "steps": 128,
        "rollout_steps": 8,
        "epochs": 2,
        "clip_schedule": "linear",
        "jit": False,
        **QUICK,
    }
    eager, compiled = (briskrl.train("ppo", "Pendulum-v1", compile=on, **settings) for on in (False, True))
    assert traced
    torch.testing.assert_close(compiled.policy.module.state_dict(), eager.policy.module.state_dict())


def test_schedules_follow_progress():
    ppo, collector = ppo_and_collector(Match, 4, lr=0.4, clip=0.2, clip_schedule="linear")
    ppo.progress = 0.75
    with collector:
        ppo.update(next(collector))
    assert [ppo.learner.optimizer.lr.item(), ppo.clip.item()] == pytest.approx([0.1, 0.05])


def test_a_rollout_of_another_policy_is_refused():
    ppo, collector = ppo_and_collector(Match, 4)
    collector.policy = None
    with collector, pytest.raises(ValueError, match="collected with its own"):
        ppo.update(next(collector))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("recurrent", [None, "lstm"])
def test_cuda_learns_and_takes_every_space(recurrent):
    settings = QUICK | {"device": "cuda", "recurrent": recurrent, "rollout_steps": 16}
    callers = torch.cuda.get_rng_state()
    agent = briskrl.train("ppo", Match, steps=2000, **settings)
    assert next(agent.policy.module.parameters()).is_cuda
    assert score(agent, Match) == 1
    env = partial(Anything, spaces.Tuple([NESTED, IMAGES]), NESTED)
    assert score(briskrl.train("ppo", env, steps=256, **settings), env) == 3
    assert torch.equal(callers, torch.cuda.get_rng_state())


def test_a_subclass_may_count_in_an_attribute_named_step():
    class Counting(PPO):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.step = 0

        def update(self, rollout):
            self.step += 1
            return super().update(rollout)

    *_, run = briskrl.train_iter(Counting, Match, steps=16, num_envs=2, rollout_steps=4, epochs=1, **QUICK)
    assert run.algo.step == 2
