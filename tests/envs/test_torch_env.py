"""`TorchEnv`: its steps, the rollouts that are compiled from it, and runs on it."""

import copy
import threading
from collections import namedtuple
from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from stored import Crash, crash_at, rows, tensors

import briskrl
from briskrl import Collector, EnvError, TorchCartPole, TorchPendulum, algos
from briskrl.cli import main

QUICK = {"progress": False, "hidden": (8,), "rollout_steps": 4, "epochs": 1}
FIELDS = (
    *("obs_rows", "final_obs", "action", "reward", "terminated", "truncated"),
    *("first", "valid", "info", "extras", "start_step"),
)


class Walk(briskrl.TorchEnv):
    """A noisy walk that ends 1 from the start. It writes into its arguments, and its state has several dtypes."""

    single_observation_space = gym.spaces.Dict(at=gym.spaces.Box(-9, 9, (1,)), n=gym.spaces.Discrete(9))
    single_action_space = gym.spaces.Discrete(2)
    max_episode_steps, stride = 5, 0.4

    def start(self, n, generator):
        at = torch.rand(n, 1, generator=generator, device=self.device).double() / 10
        return {"at": at, "more": (torch.zeros(n, dtype=torch.int32, device=self.device),)}

    def advance(self, state, action, generator):
        noise = torch.randn(len(action), generator=generator, device=self.device)
        state["at"] += (self.stride * action.mul_(2).sub_(1) + noise / 100)[:, None]
        state["more"][0].add_(1)
        return state, state["at"][:, 0], state["at"][:, 0].abs() > 1

    def observe(self, state):
        return {"at": state["at"], "n": state["more"][0]}

    def info(self, state):
        return {"is_success": state["at"][:, 0] > 1, "deep": {"n": state["more"][0]}}


class Stepped(gym.vector.VectorWrapper):
    """Makes a collector call `step`."""


def policy_for(env, algo="ppo", **settings):
    cls = algos.algorithm_class(algo)
    settings = cls.Settings(**{"hidden": (8,), "device": "cpu"} | settings)
    return cls(env.single_observation_space, env.single_action_space, settings).policy


def assert_same_rollouts(ours, theirs, **tolerance):
    for a, b in zip(ours, theirs, strict=True):
        torch.testing.assert_close(*([getattr(x, name) for name in FIELDS] for x in (a, b)), **tolerance)
        np.testing.assert_allclose(a.episodes.returns, b.episodes.returns, atol=1e-4)


def explained(collector):
    return [loop.args[0].explain() for loop in collector._tensors._compiled[1].values()]


@pytest.mark.parametrize(("cls", "name"), [(TorchCartPole, "CartPole-v1"), (TorchPendulum, "Pendulum-v1")])
def test_every_compiled_step_is_gymnasiums_from_the_same_state(cls, name):
    env, real = cls(3), gym.make(name)
    assert (env.single_observation_space, env.single_action_space) == (
        real.observation_space,
        real.action_space,
    )
    assert env.max_episode_steps == real.spec.max_episode_steps
    with Collector(env, policy_for(env, jit=True), steps=208, seed=0) as collector:
        rollout = next(collector).to(None)
    (how,) = explained(collector)
    assert "native code" in how and "aten" not in how.replace("aten.rand", "")
    assert rollout.done.sum() >= 3
    for cell in np.ndindex(208, 3):
        obs = rollout.obs[cell].astype(float)
        real.reset()
        real.unwrapped.state = obs if cls is TorchCartPole else np.array([np.arctan2(obs[1], obs[0]), obs[2]])
        obs, reward, terminated, *_ = real.step(rollout.action[cell])
        np.testing.assert_allclose([*rollout.next_obs[cell], rollout.reward[cell]], [*obs, reward], atol=2e-5)
        assert rollout.terminated[cell] == terminated


@given(st.tuples(*(st.floats(-x, x, width=32) for x in (2.5, 3, 0.25, 3))), st.integers(0, 1))
def test_the_cart_pole_steps_as_gymnasiums_does_from_any_state(state, action):
    env, real = TorchCartPole(1), gym.make("CartPole-v1").unwrapped
    env.reset(), real.reset()
    env.state, real.state = torch.tensor([state]), np.array(state)
    _, reward, terminated, _, info = env.step(torch.tensor([action]))
    obs, *outcome = real.step(action)[:3]
    np.testing.assert_allclose(info["final_obs"][0], obs, atol=1e-5)
    on_the_edge = np.isclose(abs(obs[[0, 2]]), [2.4, real.theta_threshold_radians]).any()
    assert on_the_edge or [reward.item(), terminated.item()] == outcome


@given(st.floats(-80, 80, width=32), st.floats(-8, 8, width=32), st.floats(-3, 3, width=32))
def test_the_pendulum_steps_as_gymnasiums_does_from_any_state(angle, speed, torque):
    env, real = TorchPendulum(1), gym.make("Pendulum-v1").unwrapped
    env.reset(), real.reset()
    env.state = {"angle": torch.tensor([angle]), "speed": torch.tensor([speed])}
    real.state = np.array([angle, speed])
    obs, reward, *_ = env.step(torch.tensor([[torque]]))
    expected_obs, expected_reward, *_ = real.step(np.array([torque]))
    np.testing.assert_allclose([*obs[0], reward[0]], [*expected_obs, expected_reward], atol=1e-4)


def test_the_cart_pole_starts_as_gymnasiums_does():
    obs, _ = TorchCartPole(10_000).reset(seed=1)
    np.testing.assert_allclose(np.quantile(obs, [0, 0.25, 1], 0).T, [[-0.05, -0.025, 0.05]] * 4, atol=2e-3)


def test_the_pendulum_gives_the_steps_of_the_first_release_for_a_seed():
    env = TorchPendulum(2)
    env.reset(seed=3)
    env.age += 198
    env.speed = env.speed + 1
    for _ in range(3):
        obs, *_ = env.step(torch.ones(2, 1))
    released = [0.4713666, 1.2347881, 0.6168343, 2.4987147, 1.0, 1.0]
    np.testing.assert_allclose([*obs[:, 2], *env.angle, *env.age], released, atol=1e-6)


def test_ends_resets_and_final_observations_are_those_of_a_plain_loop():
    env, generator, moves = Walk(3), torch.Generator().manual_seed(7), np.random.default_rng(0)
    obs, _ = env.reset(seed=7)
    at, age, kinds = (torch.rand(3, generator=generator).double() / 10).tolist(), [0] * 3, set()
    for _ in range(30):
        assert obs["at"][:, 0].tolist() == pytest.approx(at) and obs["n"].tolist() == age
        action = moves.integers(2, size=3)
        obs, reward, terminated, truncated, info = env.step(action)
        noise, starts = torch.randn(3, generator=generator), torch.rand(3, generator=generator)
        for i in range(3):
            at[i], age[i] = at[i] + 0.4 * (2 * action[i] - 1) + noise[i].item() / 100, age[i] + 1
            assert [info["final_obs"]["at"][i].item(), reward[i].item()] == pytest.approx(
                [at[i]] * 2, abs=1e-6
            )
            ends = abs(at[i]) > 1, age[i] == 5
            assert (terminated[i], truncated[i]) == ends
            assert (info["is_success"][i], info["deep"]["n"][i]) == (at[i] > 1, age[i])
            kinds.add(ends)
            at[i] = reward[i].item()
            if any(ends):
                at[i], age[i] = starts[i].item() / 10, 0
    assert len(kinds) == 4


@pytest.mark.parametrize(
    ("steps", "jit", "settings"),
    [(19, False, {"recurrent": "gru"}), (1, False, {"algo": "dqn"}), (19, True, {"recurrent": "lstm"})],
)
def test_a_users_compiled_rollouts_are_those_of_calling_step(steps, jit, settings):
    def collect(env, jit):
        with Collector(env, policy_for(env, jit=jit, **settings), steps=steps, seed=0) as collector:
            rollouts = [next(collector), next(collector)]
            collector.deterministic, env.unwrapped.stride = True, 0.7
            return [*rollouts, next(collector)], explained(collector)

    (ours, how), (theirs, nothing) = collect(Walk(4), jit), collect(Stepped(Walk(4)), False)
    assert how and not nothing and all(("native code" in each) == jit for each in how)
    assert_same_rollouts(ours, theirs, **{} if jit else {"rtol": 0, "atol": 0})


def test_a_changed_attribute_and_changed_weights_take_effect_at_the_next_rollout():
    policy = policy_for(env := Walk(2), jit=True)
    collector = Collector(env, policy, steps=2, seed=0, info_keys=["deep"])
    for env.stride, action in [(0.1, 1), (0.2, 0), (0.3, 1), (0.4, 0)]:
        policy.module.body[-1].bias.data.copy_(99 * torch.eye(2)[action])
        rollout = next(collector)
        moves = rollout.next_obs["at"] - rollout.obs["at"]
        np.testing.assert_allclose(moves, env.stride * (2 * action - 1), atol=0.04)
    assert rollout.info.keys() == {"deep", "_deep"}


def test_an_environment_with_side_effects_runs_as_plain_torch_or_is_an_error():
    seen = []

    class Logged(Walk):
        def advance(self, state, action, generator):
            seen.append(action.tolist())
            return super().advance(state, action, generator)

    with pytest.warns(UserWarning, match="The rollout runs as plain torch.*seen.append"):
        collector = Collector(env := Logged(2), policy_for(env), steps=3)
        taken = [next(collector).action.tolist() for _ in range(4)]
    assert seen == [row for rollout in taken for row in rollout]
    with pytest.raises(RuntimeError, match="The rollout cannot be compiled"):
        next(Collector(env, policy_for(env, jit=True), steps=3))


def test_a_replaced_step_or_act_is_called():
    class Paid(TorchPendulum):
        def step(self, actions):
            obs, reward, *rest = super().step(actions)
            return obs, torch.ones_like(reward), *rest

    class Still(briskrl.nn.ActorPolicy):
        def act(self, *args, **options):
            action, *rest = super().act(*args, **options)
            return 0 * action, *rest

    policy = policy_for(env := Paid(2), jit=False)
    assert next(Collector(env, policy, steps=3)).reward.eq(1).all()
    assert next(Collector(TorchPendulum(2), Still(policy.module, jit=False), steps=3)).action.eq(0).all()


def test_the_act_of_a_wrapper_is_called_even_if_it_passes_attributes_on():
    class Still:
        def __getattr__(self, name):
            return getattr(policy, name)

        def initial_state(self, n):
            return None

        def act(self, *args, **options):
            action, *rest = policy.act(*args, **options)
            return 0 * action, *rest

    def actions(policy):
        return next(Collector(TorchPendulum(2), policy, steps=3, seed=0)).action

    policy, other = (policy_for(TorchPendulum(2), jit=False, seed=seed) for seed in (0, 1))
    other.module.body[-1].bias.data.fill_(9)
    assert actions(Still()).eq(0).all()
    policy.act = other.act
    assert actions(policy).equal(actions(other))


def with_extras(env, jit, **extras):
    def act(obs, state, first, rng):
        first.logical_not_()
        return torch.ones_like(obs["n"]), extras, state

    policy = policy_for(env, jit=jit)
    policy.module.act = act
    return policy


@pytest.mark.parametrize("jit", [False, True])
def test_a_compiled_rollout_gives_each_environment_a_lone_extra_and_keeps_first_from_the_actor(jit):
    policy = with_extras(env := Walk(2), jit, tensor=torch.tensor(0.5), number=3)
    rollout = next(Collector(env, policy, steps=2))
    assert (rollout.extras["tensor"].tolist(), rollout.extras["number"].tolist()) == (
        [[0.5, 0.5]] * 2,
        [[3, 3]] * 2,
    )
    assert rollout.first.tolist() == [[True, True], [False, False]]


@pytest.mark.parametrize("wrap", [Stepped, lambda env: env])
def test_extras_without_a_row_for_each_environment_are_refused(wrap):
    policy = with_extras(env := Walk(2), False, std=torch.ones(3))
    with pytest.raises(ValueError, match="extras hold an array of length 3, but there are 2 environments"):
        next(Collector(wrap(env), policy, steps=2))


@pytest.mark.parametrize("action", [1, [1], [1, 0, 1]])
def test_step_refuses_actions_without_a_row_for_each_environment(action):
    (env := TorchCartPole(2)).reset()
    with pytest.raises(ValueError, match="a row for each of the 2 environments"):
        env.step(action)


def outcome(change):
    return {"advance": lambda self, *args: change(*Walk.advance(self, *args))}


@pytest.mark.parametrize(
    ("members", "error", "message"),
    [
        ({"start": lambda *_: torch.zeros(3)}, EnvError, r"start returned shape \(3,\).* each of the 2"),
        (outcome(lambda s, r, t: (s, r)), EnvError, "three things"),
        (outcome(lambda s, r, t: (s, r, False)), EnvError, "advance returned a bool"),
        (outcome(lambda s, r, t: (s, r, t[:, None])), EnvError, r"terminated as one tensor of shape \(2,\)"),
        (outcome(lambda s, r, t: (s | {"at": s["at"].repeat(1, 2)}, r, t)), EnvError, "shapes of start's"),
        (outcome(lambda s, r, t: (s, r * torch.nan, t)), EnvError, "NaN or infinite reward"),
        ({"observe": lambda _, s: {"at": s["at"]}}, EnvError, r'no obs\["n"\]'),
        ({"advance": lambda self, *_: self.state}, AttributeError, "only the state that they are given"),
        (outcome(lambda s, r, t: (s, t, r)), EnvError, "swapped"),
        ({"info": lambda _, s: s["at"]}, EnvError, "info must return a dict of tensors, not a Tensor"),
        ({"start": lambda *_: namedtuple("State", "at")(torch.zeros(2))}, EnvError, "Return a dict"),
        ({"max_episode_steps": 0}, ValueError, "max_episode_steps"),
    ],
)
def test_an_environment_that_would_give_wrong_data_is_refused(members, error, message):
    with pytest.raises(error, match=message):
        briskrl.train("ppo", type("Faulty", (Walk,), members)(2), steps=8, jit=False, **QUICK)


@pytest.mark.filterwarnings("error:.*start again", "ignore:The run goes on without its callback")
@pytest.mark.parametrize(
    ("algo", "env", "settings"),
    [
        ("ppo", partial(Walk, 2), QUICK | {"recurrent": "gru", "jit": True}),
        ("ppo", lambda: TorchCartPole, QUICK | {"num_envs": 2, "jit": False}),
        (
            "sac",
            partial(TorchPendulum, 2),
            {"warmup_steps": 8, "update_every_steps": 8, "batch_size": 4, "hidden": (8,), "jit": False},
        ),
    ],
)
def test_a_resumed_run_is_the_unbroken_one(algo, env, settings, tmp_path):
    settings = settings | {"steps": 64, "checkpoint_every_steps": 32, "log_every_steps": 1, "progress": False}
    briskrl.train(algo, env(), run_dir=tmp_path / "a", **settings)
    with pytest.raises(Crash):
        briskrl.train(algo, env(), run_dir=tmp_path / "b", callback=crash_at(48), **settings)
    briskrl.resume(tmp_path / "b", env=env(), progress=False)
    assert (tensors(tmp_path / "a"), rows(tmp_path / "a")) == (tensors(tmp_path / "b"), rows(tmp_path / "b"))


@pytest.mark.filterwarnings("ignore:The run")
def test_a_class_whose_state_has_changed_does_not_take_the_stored_one(tmp_path, monkeypatch):
    briskrl.train("ppo", Walk(2), steps=8, run_dir=tmp_path, jit=False, **QUICK)
    monkeypatch.setattr(Walk, "start", lambda *args, old=Walk.start: old(*args) | {"new": torch.zeros(2)})
    with pytest.warns(UserWarning, match="saved state is missing, has other shapes"):
        briskrl.resume(tmp_path, 16, env=Walk(2), progress=False)


@pytest.mark.parametrize("with_rows", [False, True])
def test_evaluation_plays_a_copy_and_leaves_training_as_it_was(with_rows):
    class Counted(Walk):
        def observe(self, state):
            sizes.add(len(state["at"]))
            return super().observe(state)

    def train(every):
        env = Counted(6)
        env.masses = torch.ones(6 if with_rows else 1)
        options = {"eval_every_steps": every, "eval_episodes": 3, "jit": False} | QUICK
        agent = briskrl.train(
            "ppo", env, steps=48, callback=lambda run: seen.append(run.evaluation), **options
        )
        return copy.deepcopy(agent.policy.module.state_dict())

    sizes, seen = set(), []
    torch.testing.assert_close(train(24), train(0), rtol=0, atol=0)
    assert [len(x.returns) for x in seen[:2]] == [3, 3] and seen[0].success_rate is not None
    assert sizes == ({6} if with_rows else {6, 3})


@pytest.mark.parametrize(
    "held",
    [SimpleNamespace(masses=torch.ones(6)), [np.ones((2, 6))], torch.nn.Embedding(6, 2), [0.5] * 6, 6],
    ids=lambda held: type(held).__name__,
)
def test_a_copy_keeps_its_size_if_anything_in_it_is_made_for_that(held):
    (env := Walk(6)).observation_space.sample()
    assert env._copies(3).observation_space["at"].shape == (3, 1)
    env.held = held
    assert env._copies(3).num_envs == 6


def test_evaluating_on_the_environment_that_is_being_trained_on_is_refused():
    def evaluate(run):
        briskrl.evaluate(run.agent, env, episodes=2)

    with pytest.raises(RuntimeError, match="Something else has reset Walk"):
        briskrl.train(
            "ppo", env := Walk(2), steps=32, callback=evaluate, log_every_steps=8, jit=False, **QUICK
        )
    with Collector(env, None, steps=2) as collector:
        env.reset(), collector.reset()
        assert next(collector).first[0].all()


def test_evaluation_is_off_for_an_environment_that_cannot_be_copied():
    (env := Walk(2)).lock = threading.Lock()
    with pytest.warns(UserWarning, match="Evaluation is off: Walk cannot be copied"):
        briskrl.train("ppo", env, steps=8, eval_every_steps=8, jit=False, **QUICK)


def test_the_command_line_takes_the_class(tmp_path, capsys):
    flags = "--steps 16 --num-envs 2 --rollout-steps 4 --epochs 1 --eval-every-steps 8 --jit false --quiet"
    main(["train", "ppo", "briskrl:TorchCartPole", "--run-dir", str(tmp_path), *flags.split()])
    assert "mean return" in capsys.readouterr().out and "test_return" in rows(tmp_path)[-1]
    with pytest.raises(TypeError, match="TorchCartPole is a TorchEnv"):
        briskrl.train("ppo", TorchCartPole, steps=8, actors=1)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_rollouts_from_cuda_graphs_are_the_plain_ones():
    def collect(graphs):
        module = policy_for(env := Walk(4, "cuda"), device="cuda").module
        with Collector(env, briskrl.nn.ActorPolicy(module, graphs), steps=6, seed=0) as collector:
            return [next(collector) for _ in range(8)], explained(collector)

    (ours, how), (theirs, _) = collect(True), collect(False)
    assert "a CUDA graph" in how[0]
    assert_same_rollouts(ours, theirs)


@pytest.mark.parametrize(
    "change",
    [
        lambda env: env.step(torch.ones(2, 1)),
        lambda env: env.state["speed"].add_(1),
        lambda env: setattr(env, "angle", env.angle + 1),
    ],
)
def test_a_collector_never_goes_on_from_an_observation_that_no_longer_holds(change):
    with Collector(env := briskrl.TorchPendulum(2), None, steps=2) as collector:
        env.state = {"angle": torch.zeros(2), "speed": torch.ones(2)}
        assert next(collector).obs[0].tolist() == [[1, 0, 1]] * 2
        env.angle = env.angle + 2 * torch.pi  # which looks the same
        next(collector)
        change(env)
        with pytest.raises(RuntimeError, match="changed the observation of TorchPendulum"):
            next(collector)
