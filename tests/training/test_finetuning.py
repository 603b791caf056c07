"""`init`, `freeze` and `critic_warmup_steps`."""

import copy
import shutil
import tomllib
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn
from toys import Anything

import briskrl
from briskrl import algos, tree
from briskrl.cli import main
from briskrl.training.train import _started

POLE, SWING = "CartPole-v1", "Pendulum-v1"
QUIET = {"workers": 0, "progress": False, "eval_every_steps": 0, "device": "cpu", "jit": False, "num_envs": 2}
pytestmark = pytest.mark.filterwarnings("ignore:The actor will not learn", "ignore:.*Casting input x")


@cache
def recorded(env):
    buffer = briskrl.ReplayBuffer(32)
    with briskrl.Collector(env, steps=32, workers=0, seed=0) as collector:
        buffer.add(next(collector))
    return buffer


def short(algo, env):
    """Settings for a few updates."""
    kind = algos.settings_class(algo).learns_from
    if kind == "rollouts":
        return QUIET | {"steps": 32, "rollout_steps": 8} | ({"epochs": 1} if algo == "ppo" else {})
    if kind == "dataset":
        return QUIET | {"steps": 4, "batch_size": 8, "dataset": recorded(env)}
    rounds = {"update_every_steps": 8, "updates_per_round": 1, "buffer_size": 200}
    return QUIET | rounds | {"steps": 32, "warmup_steps": 8, "batch_size": 8}


def train(algo, env, **options):
    return briskrl.train(algo, env, **short(algo, env) | options)


def trained(algo, env, **options):
    """An agent with sizes that no preset has, and weights so large that its actions vary."""
    agent = train(algo, env, **{"hidden": (7, 5), "activation": "elu", "normalize_obs": True} | options)
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weight in agent.policy.module.body.parameters():
            weight.copy_(torch.randn(weight.shape, generator=generator) / (2 if weight.ndim > 1 else 20))
    return agent


def start(algo, env, **options):
    """The run before its first round."""
    options = short(algo, env) | options
    del options["progress"]
    with _started(algo, env, None, **options) as session:
        return session.run


def actions(agent):
    space, state, found = copy.deepcopy(agent.observation_space), None, []
    space.seed(0)
    for _ in range(30):
        action, state = agent.step(space.sample(), state)
        found.append(np.hstack([np.ravel(leaf) for leaf in tree.leaves(action)]))
    return np.array(found)


def weights(module):
    return {name: x.clone() for name, x in module.state_dict().items() if isinstance(x, torch.Tensor)}


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


NESTED = spaces.Dict(arm=spaces.Box(-3, 1, (2,)), free=spaces.Box(-np.inf, np.inf), tool=spaces.Discrete(3))
PIXELS = partial(Anything, spaces.Box(0, 255, (1, 9, 9), np.uint8), spaces.Box(-1, 1, (2,)))


@pytest.mark.parametrize(
    ("env", "old", "options", "news", "critic_from"),
    [
        (POLE, "bc", {}, "ppo a2c dqn pqn discrete_sac bc", ""),
        (POLE, "ppo", {"recurrent": "lstm", "recurrent_size": 6}, "ppo reinforce dqn", "ppo reinforce"),
        (POLE, "dqn", {"layer_norm": True}, "dqn pqn ppo discrete_sac", "dqn pqn"),
        (POLE, "pqn", {}, "pqn dqn ppo", "pqn dqn"),
        (POLE, "dqn", {"dueling": True, "noisy": True}, "dqn", "dqn"),
        (POLE, "rainbow", {"atoms": 5}, "rainbow", "rainbow"),
        (SWING, "bc", {}, "ppo sac td3 iql", ""),
        (SWING, "iql", {}, "sac cql iql ppo", "sac cql iql"),
        (SWING, "sac", {"critic_hidden": (3,)}, "sac td3 redq tqc ppo bc", "sac td3"),
        (SWING, "tqc", {"quantiles": 3}, "tqc sac", "tqc"),
        (SWING, "td3", {"layer_norm": True, "critics": 3}, "sac ddpg", "sac"),
        (SWING, "ppo", {}, "ppo bc iql", "ppo"),
        (partial(Anything, NESTED, NESTED), "bc", {}, "ppo", ""),
        (PIXELS, "bc", {}, "sac", ""),
    ],
)
def test_the_first_actions_are_the_old_agents_and_the_report_says_what_is_fresh(
    env, old, options, news, critic_from
):
    agent = trained(old, env, **options)
    expected = actions(agent)
    assert len(np.unique(expected, axis=0)) > 1
    for new in news.split():
        run = start(new, env, init=agent, seed=1)
        np.testing.assert_allclose(actions(run.agent), expected, atol=1e-6)
        taken, fresh = run._init_report.split(". The actor is frozen")[0].split("Starting from scratch: ")
        assert ("the critic" in taken) == (new in critic_from.split())
        assert ("the critic" in fresh) == (new not in [*critic_from.split(), "bc"])
        if "the critic" in fresh:
            assert run.settings.critic_warmup_steps == (1000 if new in ("iql", "cql") else 5000)


def test_critics_keep_their_values_in_the_new_units_of_reward_and_targets_are_their_copies():
    old = trained("cql", SWING, reward_scale=0.25, alpha=0.5, learn_alpha=False)
    run = start("sac", SWING, init=old)
    obs, action = torch.tensor([[0.6, 0.8, 1.0]]), torch.tensor([[0.3]])
    theirs, ours = old._algo.learner, run.algo.learner
    expected = 4 * theirs.q(theirs.features(obs), action)
    torch.testing.assert_close(ours.q(ours.features(obs), action), expected)
    torch.testing.assert_close(ours.target_q(obs, action), expected)
    assert run.algo.temperature.alpha.item() == pytest.approx(2)
    assert run.settings.critic_warmup_steps == 5000


def test_the_deviation_is_taken_unless_one_is_given_or_a_clones_is_too_small_to_explore_with():
    def log_std(algo, init, **options):
        return start(algo, env, init=init, **options).algo.policy.module.head.parts[0].log_std.tolist()

    env = partial(Anything, spaces.Box(-1, 1, (3,)), spaces.Box(-1, 1, (2,)))
    clone, own = trained("bc", env), trained("ppo", env)
    for agent in (clone, own):
        agent.policy.module.head.parts[0].log_std.data = torch.tensor([-3.0, -1.0])
    assert log_std("ppo", own) == log_std("iql", clone) == [-3, -1]
    assert log_std("ppo", clone) == [-2, -1]
    assert log_std("ppo", clone, log_std=-4) == [-4, -4]
    assert start("sac", env, init=clone).algo.policy.module.body(torch.ones(1, 3))[0, 2:].tolist() == [-3, -1]


def test_keywords_go_over_the_agent_and_the_agent_over_presets():
    old = trained("sac", SWING, critic_hidden=(3,), lr=0.5)
    settings = start("sac", SWING, init=old).settings
    assert (settings.hidden, settings.critic_hidden, settings.critic_warmup_steps) == ((7, 5), (3,), "auto")
    assert (settings.lr, settings.critic_lr) == (2e-4, 2e-3)  # The preset has 2e-3.
    run = start("sac", SWING, init=old, critic_hidden=(4,), alpha=0.25, lr=0.5)
    assert (run.settings.lr, run.settings.critic_lr) == (0.5, None)
    assert (run.settings.critic_hidden, run.settings.critic_warmup_steps) == ((4,), 5000)
    assert run.algo.temperature.alpha.item() == pytest.approx(0.25)
    assert start("sac", SWING, init=old, gamma=0.5).settings.critic_warmup_steps == 5000


def test_a_clone_leaves_keys_to_the_critic_of_the_run_that_follows():
    box = spaces.Box(-1, 1, (2,))
    env, reordered = (
        partial(Anything, spaces.Dict([(key, box) for key in keys]), box) for keys in ("xk", "kx")
    )
    clone, obs = trained("bc", env, critic_keys="k"), {"x": np.float32([0.3, -0.5])}
    run = start("ppo", env, init=clone)
    assert run.settings.critic_keys == ("k",)
    np.testing.assert_allclose(run.agent.act(obs), clone.act(obs), atol=1e-6)
    seeing = trained("bc", env)
    with pytest.raises(ValueError, match="with those keys in critic_keys"):
        start("ppo", env, init=seeing, critic_keys="k")
    with pytest.raises(ValueError, match="keys are in another order"):
        start("ppo", reordered, init=seeing)


def test_an_actor_goes_on_with_keys_that_only_its_new_critic_sees():
    seen = spaces.Dict(x=spaces.Box(-1, 1, (2,)))
    env, wider = (
        partial(Anything, x, seen["x"]) for x in (seen, spaces.Dict(seen.spaces | {"k": seen["x"]}))
    )
    old = trained("sac", env)
    run = start("sac", wider, init=old, critic_keys=("k",))
    obs = {"x": np.float32([0.3, -0.5])}
    np.testing.assert_allclose(run.agent.act(obs), old.act(obs), atol=1e-6)
    assert "Starting from scratch: the critic" in run._init_report
    with pytest.raises(ValueError, match=r"observes Dict\('x'.* observes Dict\('k'.*critic_keys"):
        start("sac", wider, init=old)
    again = train("sac", wider, init=old, critic_keys=("k",))
    assert "the critic" in start("sac", wider, init=again)._init_report.split("Starting from scratch")[0]


class Encoder(nn.Module):
    def __init__(self, obs_space, action_space, activation=torch.tanh):
        super().__init__()
        self.activation = activation
        self.backbone = nn.Sequential(nn.Linear(obs_space.shape[0], 6), nn.BatchNorm1d(6))
        self.backbone_top = nn.Linear(6, 6)

    def forward(self, obs):
        return self.backbone_top(self.activation(self.backbone(obs)))


class Whole(nn.Linear):
    def __init__(self, obs_space, action_space):
        super().__init__(4, 3)

    def forward(self, obs):
        outputs = super().forward(obs)
        return {"policy": outputs[:, :2], "value": outputs[:, 2]}


def wider_torque(env):
    return gym.wrappers.RescaleAction(env, np.float32(-3), np.float32(3))


@pytest.mark.parametrize(
    ("env", "old", "old_options", "new", "options", "message"),
    [
        (
            SWING,
            "sac",
            {},
            "sac",
            {"activation": "relu"},
            "activation='elu', and the run has activation='relu'",
        ),
        (
            SWING,
            "sac",
            {},
            "td3",
            {"layer_norm": True},
            "TD3 cannot .*SAC.*layer_norm=False.*layer_norm=True",
        ),
        (SWING, "sac", {}, "sac", {"hidden": (7,)}, r"hidden=\(7, 5\).*hidden=\(7,\)"),
        (SWING, "sac", {}, "sac", {"normalize_obs": False}, "normalize_obs=True.*normalize_obs=False"),
        (
            SWING,
            "ppo",
            {"recurrent": "gru"},
            "sac",
            {},
            "recurrent='gru', and the run has recurrent=None. To",
        ),
        (SWING, "ppo", {}, "sac", {}, "agent's actions are clipped, and the run's pass through tanh"),
        (SWING, "sac", {}, "sac", {"wrappers": [wider_torque]}, r"space is Box\(-2.* is Box\(-3"),
        (POLE, "bc", {}, "rainbow", {}, "agent has no noisy, and the run has noisy=True"),
        (POLE, "bc", {}, "dqn", {"dueling": False}, "DQN without dueling.*critic_warmup_steps=0"),
        (POLE, "bc", {}, "ppo", {"freeze": "critic"}, "critic that can learn"),
        (POLE, "bc", {"network": Whole}, "ppo", {"network": Whole}, "returns a dict.*critic_warmup_steps=0"),
        (
            POLE,
            "ppo",
            {"network": Encoder},
            "ppo",
            {},
            r"backbone.* shape \[6, 4\] .* is missing in the run's",
        ),
        (
            *(POLE, "ppo", {"network": Encoder}),
            *("ppo", {"network": partial(Encoder, activation=torch.relu)}, "give different outputs"),
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:The built-in algorithm does not read")
def test_what_cannot_fit_is_refused_before_anything_is_written(
    env, old, old_options, new, options, message, tmp_path
):
    agent = trained(old, env, **old_options)
    with pytest.raises(ValueError, match=message):
        train(new, env, init=agent, run_dir=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_init_must_be_an_agent_of_an_algorithm(tmp_path):
    agent = trained("ppo", POLE)
    with pytest.raises(TypeError, match="not this dict"):
        train("ppo", POLE, init={})
    with pytest.raises(ValueError, match="made by hand"):
        train("ppo", POLE, init=briskrl.Agent(agent.policy, agent.observation_space, agent.action_space))
    with pytest.raises(FileNotFoundError, match="is not a run"):
        train("ppo", POLE, init=tmp_path)


def test_a_folder_and_a_file_give_the_agent_and_its_network_must_be_the_same(tmp_path):
    agent = train("sac", SWING, network=Encoder, hidden=(7,), run_dir=tmp_path / "run")
    agent.save(tmp_path / "agent.safetensors")
    expected = start("sac", SWING, init=agent, network=Encoder).algo.state_dict()
    for path in (tmp_path / "run", str(tmp_path / "agent.safetensors")):
        assert same(start("sac", SWING, init=path, network=Encoder).algo.state_dict(), expected)
        with pytest.raises(ValueError, match=r"network .*:Encoder, and this run has the default.*--network"):
            start("sac", SWING, init=path)
    with pytest.raises(ValueError, match="this run has another"):
        start("sac", SWING, init=tmp_path / "run", network=partial(Encoder, activation=torch.relu))


def test_a_wrong_folder_for_init_or_for_the_new_run_gets_advice(tmp_path):
    train("a2c", POLE, run_dir=tmp_path, eval_every_steps=16, eval_episodes=1)
    with pytest.raises(FileNotFoundError, match=r"inside the run .*best=True.*export .* --best"):
        train("a2c", POLE, init=tmp_path / "best")
    with pytest.raises(FileExistsError, match=r"Fine-tuning .* needs a new folder"):
        train("a2c", POLE, init=tmp_path, run_dir=tmp_path)


def test_a_run_of_the_first_format_goes_on_under_its_own_rules(tmp_path):
    folder = Path(__file__).parents[1] / "fixtures/run-v1-ppo-far"
    old = briskrl.load(folder)
    env = partial(Anything, old.observation_space, old.action_space)
    train("ppo", env, init=folder, freeze="actor", run_dir=tmp_path / "run")
    np.testing.assert_allclose(actions(briskrl.load(tmp_path / "run")), actions(old), rtol=1e-6)


@pytest.mark.parametrize("name", ["PPO", "SAC"])
def test_a_model_of_stable_baselines3_is_a_start(name):
    sb3 = pytest.importorskip("stable_baselines3")
    model = getattr(sb3, name)("MlpPolicy", SWING, policy_kwargs={"net_arch": [7]}, seed=0, device="cpu")
    run = start(name.lower(), SWING, init=briskrl.from_sb3(model))
    obs = np.float32([0.6, 0.8, 1])
    np.testing.assert_allclose(run.agent.act(obs), model.predict(obs, deterministic=True)[0], atol=1e-5)
    assert "the critic" in run._init_report.split("Starting from scratch")[0]


def test_the_warm_up_acts_with_the_given_policy():
    old = trained("td3", SWING)
    options = short("td3", SWING) | {"noise": 0, "warmup_steps": 16}
    for run in briskrl.train_iter("td3", SWING, init=old, freeze="actor", **options):
        batch = run.feed.buffer.sample(64)
    np.testing.assert_allclose(batch.action, old.act_batch(batch.obs), atol=1e-5)
    for steps, warmup_steps in {2000: 1000, 30_000: 3000, 10**6: 5000}.items():
        with _started("td3", SWING, None, init=old, steps=steps, workers=0) as session:
            assert session.run.settings.warmup_steps == warmup_steps
    assert start("dqn", POLE, init=trained("dqn", POLE)).algo.model.head.epsilon.item() == pytest.approx(0.05)


@pytest.mark.parametrize(
    ("algo", "env", "options"),
    [
        ("ppo", POLE, {"jit": True}),
        ("sac", SWING, {"jit": True}),
        ("dqn", POLE, {"jit": True}),
        ("a2c", POLE, {"network": Encoder, "critic_lr": 0.01, "weight_decay": 0.1}),
        ("discrete_sac", POLE, {"network": Encoder, "optimizer": "AdamW"}),
        ("td3", SWING, {}),
        ("iql", SWING, {}),
    ],
)
def test_a_fresh_critic_learns_before_the_actor_moves(algo, env, options):
    clone = trained("bc", env, network=options.get("network"))
    options = short(algo, env) | options | {"steps": 96, "critic_warmup_steps": 32, "lr_schedule": "constant"}
    end, seen = 32 + options.get("warmup_steps", 0), []
    fresh = start(algo, env, init=clone, **options).algo
    before = weights(fresh.policy.module), weights(fresh)
    for run in briskrl.train_iter(algo, env, init=clone, **options):
        seen.append((run.agent.steps, weights(run.algo.policy.module), weights(run.algo)))
    critic = {"ppo": "model.critic.", "a2c": "model.critic.", "dqn": "streams.1"}.get(
        algo, "learner.critics."
    )
    first = next(i for i, (steps, *_) in enumerate(seen) if steps >= end)

    def changed(old, new):
        return [name for name in old if not torch.equal(old[name], new[name]) and critic not in name]

    assert changed(before[0], seen[first][1]) == []
    assert any(not torch.equal(x, seen[first][2][name]) for name, x in before[1].items() if critic in name)
    assert all(torch.equal(x, seen[first][2][name]) for name, x in before[1].items() if "alpha" in name)
    moved = changed(before[0], seen[first + 1][1])
    assert {name for name in before[0] if name.endswith(("weight", "count", "running_mean"))} - set(
        moved
    ) == {name for name in before[0] if critic in name and name.endswith("weight")}


def test_a_run_that_ends_within_the_warm_up_says_so():
    with pytest.warns(UserWarning, match="frozen until step .* only 32 steps.*With init"):
        train("ppo", POLE, init=trained("bc", POLE))


@pytest.mark.parametrize(
    ("algo", "freeze", "still", "options"),
    [
        ("ppo", "encoder", ["trunk."], {"weight_decay": 0.5, "jit": "auto"}),
        ("ppo", "backbone", ["backbone."], {"optimizer": "AdamW", "weight_decay": 0.5}),
        ("a2c", "back", ["backbone"], {}),
        ("sac", "actor", ["actor.", "temperature."], {"weight_decay": 0.5}),
        ("td3", "critic backbone_top.bias", ["critics.", "backbone_top.bias"], {"weight_decay": 0.5}),
    ],
)
def test_frozen_parts_and_no_others_stand_still_across_a_resume(algo, freeze, still, options, tmp_path):
    old = train(algo, SWING, network=Encoder, hidden=(7,), normalize_obs=True)
    options = options | {"init": old, "freeze": freeze, "network": Encoder, "lr_schedule": "constant"}
    before = weights(start(algo, SWING, **options).algo)
    train(algo, SWING, **options, run_dir=tmp_path)
    after = weights(briskrl.resume(tmp_path, 64, network=Encoder, progress=False)._algo)
    for name in before:
        if name.endswith(("weight", "bias", "running_mean", ".0.mean", "log_alpha")) and "target" not in name:
            assert torch.equal(before[name], after[name]) == any(part in name for part in still), name


@pytest.mark.parametrize(
    ("algo", "options", "message"),
    [
        ("ppo", {"freeze": "encoder"}, "has no encoder with weights"),
        ("ppo", {"freeze": "bakbone", "network": Encoder}, "Did you mean 'backbone'"),
        ("ppo", {"freeze": ("actor", "critic")}, "nothing left to train"),
        ("dqn", {"freeze": "critic"}, "has no critic"),
        ("bc", {"critic_warmup_steps": 1}, "needs a critic"),
    ],
)
def test_what_cannot_be_frozen_is_refused(algo, options, message):
    with pytest.raises(ValueError, match=message):
        train(algo, POLE, **options)


class Stop(Exception):
    pass


@pytest.mark.parametrize(("algo", "stop", "jit"), [("sac", 0, False), ("sac", 32, False), ("ppo", 80, True)])
def test_a_resume_is_exact_and_does_not_read_init(algo, stop, jit, tmp_path):
    def interrupt(run):
        if run.agent.steps > stop:
            raise Stop

    train("bc", SWING, hidden=(7,), run_dir=tmp_path / "clone")
    options = {
        "init": tmp_path / "clone",
        "steps": 128,
        "critic_warmup_steps": 48,
        "checkpoint_every_steps": 1,
        "jit": jit,
    }
    whole = train(algo, SWING, **options)
    with pytest.raises(Stop):
        train(algo, SWING, **options, run_dir=tmp_path / "run", callback=interrupt)
    shutil.rmtree(tmp_path / "clone")
    resumed = briskrl.resume(tmp_path / "run", callback=lambda run: None, progress=False)
    assert same(weights(resumed._algo), weights(whole._algo))
    with pytest.raises(ValueError, match="init cannot change"):
        briskrl.resume(tmp_path / "run", callback=print, init=whole)
    shutil.rmtree(tmp_path / "run/checkpoints")
    with pytest.raises(FileNotFoundError, match="took from init are lost"):
        briskrl.resume(tmp_path / "run", callback=print)


class Predicting(algos.PPO):
    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.predictor, self.inputs = nn.Linear(4, 4), nn.BatchNorm1d(4, affine=False)
        self.register_buffer("bonus", torch.tensor(float(self.settings.seed)))


def test_what_a_subclass_adds_is_taken_or_reported():
    old = trained(Predicting, POLE)
    old._algo.inputs.running_mean.fill_(3)
    run = start(Predicting, POLE, init=old, seed=1)
    assert (run.algo.inputs.running_mean.tolist(), run.algo.bonus) == ([3] * 4, 1)
    assert "`predictor`, `inputs`. Starting from scratch: `bonus`" in run._init_report
    assert same(weights(run.algo.predictor), weights(old._algo.predictor))
    assert (
        "Starting from scratch: `bonus`, `predictor`"
        in start(Predicting, POLE, init=trained("ppo", POLE))._init_report
    )


def test_an_actor_stands_still_beside_a_subclasss_layer_that_its_loss_does_not_use():
    class Mine(algos.DiscreteSAC):
        def __init__(self, *args, **options):
            super().__init__(*args, **options)
            self.unused = nn.Linear(1, 1)

    clone = trained("bc", POLE)
    np.testing.assert_array_equal(actions(train(Mine, POLE, init=clone)), actions(clone))


def test_a_users_own_settings_of_these_names_keep_their_meaning(tmp_path):
    class Mine(algos.A2C):
        @dataclass(frozen=True, kw_only=True)
        class Settings(algos.A2CSettings):
            init: str = "orthogonal"
            freeze: bool = False

    agent = train(Mine, POLE, init="xavier", freeze=True)
    agent.save(file := tmp_path / "agent.safetensors")
    assert agent._algo.settings.init == briskrl.load(file, algo=Mine)._algo.settings.init == "xavier"


def test_the_command_line(tmp_path, capsys):
    old = train("bc", POLE, hidden=(7,), run_dir=tmp_path / "clone")
    flags = (
        "--steps 32 --rollout-steps 2 --workers 0 --jit false --eval-every-steps 0 --critic-warmup-steps 16"
    )
    paths = ["--init", str(tmp_path / "clone"), "--run-dir", str(tmp_path / "run")]
    assert not main(["train", "a2c", POLE, *flags.split(), "--freeze", "actor", *paths])
    assert (
        f"Taken from {tmp_path / 'clone'} (BC after 4 steps): the actor, the statistics of observations. "
        "Starting from scratch: the critic, the optimisers. The actor's lr is 0.0001. The actor is frozen for 16"
    ) in capsys.readouterr().err
    assert same(weights(briskrl.load(tmp_path / "run").policy.module), weights(old.policy.module))
    config = tomllib.loads((tmp_path / "run/config.toml").read_text())
    assert (config["init"], config["freeze"]) == (str(tmp_path / "clone"), ["actor"])


def test_a_runs_config_file_gives_the_same_run_with_the_agents_deviation(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    clone = train("bc", SWING, hidden=(7,))
    nn.init.constant_(clone.policy.module.head.parts[0].log_std, -1.3)
    clone.save("clone.safetensors")
    first = train("a2c", SWING, init="clone.safetensors", run_dir="first")
    assert tomllib.loads(Path("first/config.toml").read_text())["log_std"] == pytest.approx(-1.3)
    monkeypatch.setattr("briskrl.cli.runs.conclude", lambda *_: 0)  # which would play 100 episodes
    assert not main(["train", "a2c", SWING, "--config", "first/config.toml", "--run-dir", "again"])
    assert same(weights(briskrl.load("again").policy.module), weights(first.policy.module))


def scores_while_tuning(algo, env, old, every_steps, **options):
    """The old agent's score, and then the new one's at intervals. It checks that the actor has changed."""
    scores = [briskrl.evaluate(old, env, 5, workers=0).mean]
    for run in briskrl.train_iter(algo, env, init=old, **PRESETS, **options):
        if run.agent.steps >= every_steps * (len(scores) - 1):
            scores.append(briskrl.evaluate(run.agent, env, 5, workers=0).mean)
    before, after = (weights(agent.policy.module.body) for agent in (old, run.agent))
    assert not any(torch.equal(before[name], after[name]) for name in before)
    return scores


PRESETS = {"workers": 0, "progress": False, "eval_every_steps": 0, "device": "cpu"}


def test_sac_goes_on_with_another_seed_and_learning_rate_and_does_not_fall():
    old = briskrl.train("sac", SWING, steps=12_000, **PRESETS)
    first, *later = scores_while_tuning("sac", SWING, old, 500, steps=3000, seed=1, lr=1e-3)
    assert first > -300
    assert min(later) > first - 50


def test_a_cloned_controller_stays_good_under_ppo():
    def controller(obs):
        return (obs @ [0.1, 0.5, 10, 2] > 0).astype(int)

    buffer = briskrl.ReplayBuffer(5000)
    with briskrl.Collector(POLE, controller, steps=500, num_envs=10, workers=0, seed=0) as collector:
        buffer.add(next(collector))
    clone = briskrl.train("bc", POLE, steps=1000, dataset=buffer, **PRESETS)
    assert min(scores_while_tuning("ppo", POLE, clone, 4000, steps=20_000)) > 400


def test_statistics_can_be_frozen_while_the_encoder_learns():
    settings = short("ppo", SWING) | {"network": lambda *_: nn.Sequential(nn.Linear(3, 4))}
    first = briskrl.train("ppo", SWING, **settings)
    old, new = (
        agent.policy.module.trunk
        for agent in (first, briskrl.train("ppo", SWING, init=first, freeze=("statistics",), **settings))
    )
    assert torch.equal(old.normalizer(torch.ones(1, 3)), new.normalizer(torch.ones(1, 3)))
    assert not torch.equal(old.encoder[0].weight, new.encoder[0].weight)
    with pytest.raises(ValueError, match="no observation statistics to keep"):
        briskrl.train("ppo", SWING, freeze=("statistics",), **settings)
