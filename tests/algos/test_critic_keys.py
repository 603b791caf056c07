"""Keys of the observation that only the critics see."""

from functools import partial

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from stored import PPO, QUICK, Crash, crash_at, tensors
from torch import nn
from toys import Anything

import briskrl
from briskrl import algos
from briskrl.training.loop import Run

BOX, CHOICE = spaces.Box(-1, 1, (2,)), spaces.Discrete(3)
IMAGE = spaces.Box(0, 255, (1, 8, 8), np.uint8)
SPACE = spaces.Dict(friction=spaces.Box(5, 9, (1,)), joints=BOX, terrain=IMAGE)
SECRET = ("friction", "terrain")
OFF = QUICK | {"warmup_steps": 16, "update_every_steps": 16, "updates_per_round": 2, "batch_size": 8}
CASES = {
    "ppo": (BOX, PPO),
    "ppo recurrent": (BOX, PPO | {"recurrent": "lstm", "sequence_length": 4}),
    "sac": (BOX, OFF),
    "td3": (BOX, OFF),
    "discrete_sac": (CHOICE, OFF),
    "iql": (BOX, QUICK | {"steps": 2, "batch_size": 8}),
    "cql": (BOX, QUICK | {"steps": 2, "batch_size": 8}),
}


def arguments(case, space=SPACE, **more):
    (actions, settings), algo = CASES[case], case.split()[0]
    env = partial(Anything, space, actions)
    settings = {"steps": 64, "critic_keys": SECRET, "normalize_obs": True, "jit": False} | settings | more
    if algo in ("iql", "cql"):
        settings["dataset"] = briskrl.ReplayBuffer(16)
        with briskrl.Collector(env, steps=16, workers=0, seed=0) as collector:
            settings["dataset"].add(next(collector))
    return {"algo": algo, "env": env} | settings


def started(case, **more):
    return Run(**{name: x for name, x in arguments(case, **more).items() if name != "progress"})


def batch(friction=6.0, terrain=0, joints=0.5):
    return {
        "friction": torch.full((1, 1), friction),
        "joints": torch.full((1, 2), joints),
        "terrain": torch.full((1, 1, 8, 8), terrain, dtype=torch.uint8),
    }


@torch.no_grad()
def values(algo, obs):
    learner = algo.learner
    if isinstance(algo, algos.PPO):
        return [learner.model.value(obs, torch.zeros(1, 128) if learner.recurrent else None)[0]]
    action = [torch.zeros(1, 2)] * bool(learner.action_size)
    return [learner.q(learner.features(obs), *action), learner.target_q(obs, *action)]


def acted(agent, obs):
    """The action and the memory after two steps, and the parameters of the first action's distribution."""
    row = {key: x[0].numpy() for key, x in obs.items()}
    action, state = agent.step(row, agent.step(row)[1])
    actor = agent.policy.module
    features, _ = actor.trunk(obs, None if state is None else torch.zeros(1, 128))
    return str((action, state, actor.outputs(features, obs).tolist()))


@pytest.mark.parametrize("case", CASES)
def test_they_change_the_value_and_never_the_action(case):
    with started(case) as run:
        learner = run.algo.learner
        trunk = getattr(learner, "model", learner).critic_trunk
        before = [weight.clone() for weight in trunk.parameters()]
        while not run.finished:
            run.advance()
    for changed in (batch(friction=8.0), batch(terrain=200)):
        assert acted(run.agent, changed) == acted(run.agent, batch())
        assert not any(map(torch.equal, values(run.algo, changed), values(run.algo, batch())))
    assert acted(run.agent, batch(joints=-0.5)) != acted(run.agent, batch())
    assert acted(run.agent, {"joints": batch()["joints"]}) == acted(run.agent, batch())
    # Their encoder is trained, and standardises them.
    assert before and not any(map(torch.equal, before, trunk.parameters()))
    assert 6 < trunk.normalizer.parts[0].mean < 8


@pytest.mark.parametrize("case", ["sac", "td3"])
def test_no_loss_lets_the_actor_see_them(case):
    with started(case) as run:
        learner = run.algo.learner
    features = [learner.features(obs) for obs in (batch(), batch(8.0, 200))]
    assert not torch.equal(*features)
    for body in (learner.actor.body, getattr(run.algo, "target_body", learner.actor.body)):
        assert torch.equal(*map(body, features))


class Bonus(gym.Env):
    """Episodes of one step, which pays the `bonus` that it showed, whatever the action."""

    observation_space = spaces.Dict(bonus=spaces.Discrete(2), joints=spaces.Discrete(1))
    action_space = BOX

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = {"bonus": int(self.np_random.integers(2)), "joints": 0}
        return self.obs, {}

    def step(self, action):
        return self.obs, float(self.obs["bonus"]), True, False, {}

    def state_dict(self):
        return self.obs

    def load_state_dict(self, state):
        self.obs = state


@pytest.mark.parametrize(
    ("case", "settings"),
    [("ppo", {"epochs": 8, "normalize_returns": False}), ("sac", {"updates_per_round": 8})],
)
def test_the_critic_learns_a_value_that_only_they_tell(case, settings):
    settings = settings | {"critic_keys": ["bonus"], "steps": 256, "lr": 0.03, "env": Bonus}
    with started(case, **settings) as run:
        while not run.finished:
            run.advance()
    for bonus in (0, 1):
        value = values(run.algo, {"bonus": torch.tensor([bonus]), "joints": torch.tensor([0])})[0]
        assert value.mean().item() == pytest.approx(bonus, abs=0.15)


@pytest.mark.parametrize("case", ["ppo", "sac"])
def test_a_network_of_ones_own_sees_only_the_actors_keys(case):
    seen = set()

    class Mine(nn.Linear):
        def __init__(self, obs_space, action_space):
            super().__init__(2, 4)
            seen.add(tuple(obs_space))

        def forward(self, obs):
            seen.add(tuple(obs))
            return super().forward(obs["joints"])

    briskrl.train(**arguments(case, network=Mine))
    assert seen == {("joints",)}


@pytest.mark.filterwarnings("ignore:The run goes on without its callback")
@pytest.mark.parametrize("case", ["ppo recurrent", "td3"])
def test_a_run_resumes_and_its_agent_plays_where_the_keys_are_missing(case, tmp_path):
    given = arguments(case, env=Bonus, critic_keys="bonus", steps=96, checkpoint_every_steps=32)
    briskrl.train(**given, run_dir=tmp_path / "whole")
    with pytest.raises(Crash):
        briskrl.train(**given, run_dir=tmp_path / "broken", callback=crash_at(64))
    briskrl.resume(tmp_path / "broken", env=Bonus, progress=False)
    assert tensors(tmp_path / "broken") == tensors(tmp_path / "whole")

    briskrl.load(tmp_path / "broken").save(tmp_path / "agent.safetensors")
    agent = briskrl.load(tmp_path / "agent.safetensors")
    robot = partial(Anything, spaces.Dict(joints=spaces.Discrete(1)), BOX)
    assert briskrl.evaluate(agent, robot, 1, workers=0).returns.tolist() == [3]
    with pytest.raises(ValueError, match="trained with the observation_space"):
        briskrl.evaluate(agent, partial(Anything, spaces.Dict(bonus=spaces.Discrete(2)), BOX), 1, workers=0)


def test_the_onnx_file_has_no_input_for_them(tmp_path):
    agent = briskrl.train(**arguments("sac"))
    briskrl.export(agent, tmp_path / "policy.onnx")
    session, joints = onnxruntime.InferenceSession(tmp_path / "policy.onnx"), np.float32([0.3, -0.7])
    assert [each.name for each in session.get_inputs()] == ["obs.joints"]
    (action,) = session.run(None, {"obs.joints": joints[None]})
    np.testing.assert_allclose(action[0], agent.act({"joints": joints}), atol=1e-5)
    np.testing.assert_allclose(action, agent.act_batch({"joints": joints[None]}), atol=1e-5)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"critic_keys": "frictoin"}, "Did you mean 'friction'"),
        ({"critic_keys": list(SPACE)}, "needs at least one key"),
        ({"space": BOX}, "needs a Dict observation.*ObserveInfo"),
        (
            {
                "space": spaces.Dict(joints=BOX, action_mask=spaces.MultiBinary(3)),
                "critic_keys": "action_mask",
            },
            "needs action_mask",
        ),
        (
            {"space": spaces.Dict(joints=BOX, note=spaces.Text(3)), "critic_keys": "note"},
            "is a Text, and critic_keys go through the default encoder",
        ),
        ({"algo": "dqn"}, "Unknown setting 'critic_keys'"),
    ],
)
def test_keys_that_cannot_apply_are_refused_before_anything_is_written(more, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        briskrl.train(**arguments("discrete_sac", **more), run_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()
