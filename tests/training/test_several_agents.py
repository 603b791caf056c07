"""Training, evaluating and storing several agents."""

import copy
import csv
import json
import pickle
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from crowds import Crowd, Queue, play
from gymnasium import spaces
from pettingzoo.classic.tictactoe import tictactoe

import briskrl
from briskrl import Collector, EnvError, tree
from briskrl.algos import PPO, PPOSettings
from briskrl.cli import main
from briskrl.nn import ReturnNormalizer
from briskrl.training.loop import Run

SMALL = {"num_envs": 2, "workers": 0, "hidden": (8,), "jit": False}
ON_POLICY = SMALL | {"rollout_steps": 16, "epochs": 1}
OFF_POLICY = SMALL | {"warmup_steps": 16, "batch_size": 8, "update_every_steps": 8, "updates_per_round": 1}
train = partial(briskrl.train, progress=False)
TIC_TAC_TOE = "pettingzoo.classic.tictactoe.tictactoe:env"


def discrete(kind):
    class Discrete(kind):
        def action_space(self, name):
            return spaces.Discrete(3)

    return Discrete


def weights(agent):
    return {name: x.clone() for name, x in agent._algo.state_dict().items() if isinstance(x, torch.Tensor)}


def assert_same_weights(a, b):
    torch.testing.assert_close(weights(a), weights(b), rtol=0, atol=0)


def ppo_and_rollouts(kind, **settings):
    """The scouts' untrained PPO, and a few rollouts of it."""
    options = {"steps": 6, "num_envs": 2, "workers": 0, "seed": 0}
    with Collector(partial(kind, churn=0.1, length=40), **options) as collector:
        own = collector.observation_space["scout"], collector.action_space["scout"]
        algo = PPO(*own, PPOSettings(hidden=(8,), jit=False, epochs=2, **settings))
        collector.policy = {"scout": algo.policy, "tower": None}
        return algo, [next(collector)["scout"] for _ in range(4)]


@pytest.mark.parametrize("kind", [Crowd, Queue])
def test_advantages_are_those_of_each_agent_s_own_transitions(kind):
    algo, rollouts = ppo_and_rollouts(
        kind, normalize_returns=False, normalize_advantages=False, gamma=0.9, lam=0.5
    )
    for rollout in (rollout.to("cpu") for rollout in rollouts):
        found = algo.prepare(rollout)["advantage"]
        for c in range(rollout.num_envs):
            later = 0.0
            for t in rollout.valid[:, c].nonzero()[:, 0].flip(0):
                now, after = (
                    algo.learner.model.value(x[t, c][None])[0].item() for x in (rollout.obs, rollout.next_obs)
                )
                delta = rollout.reward[t, c].item() + 0.9 * after * (not rollout.terminated[t, c]) - now
                later = delta + 0.45 * later * (not rollout.done[t, c])
                assert found[t, c].item() == pytest.approx(later, abs=1e-4)


@pytest.mark.parametrize("kind", [Crowd, Queue])
def test_the_scale_of_rewards_follows_each_agent_s_own_transitions(kind):
    _, rollouts = ppo_and_rollouts(kind)
    normalizer, running, sums = ReturnNormalizer(0.5), np.zeros(6), []
    for rollout in rollouts:
        if rollout.valid.any():
            normalizer(rollout.to("cpu"))
        for t, c in np.argwhere(rollout.valid):
            running[c] = rollout.reward[t, c] + 0.5 * running[c] * (not rollout.first[t, c])
            sums.append(running[c])
    assert (normalizer.sums.count, normalizer.sums.var.item()) == (
        len(sums),
        pytest.approx(np.var(sums), rel=1e-4),
    )


@pytest.mark.parametrize("kind", [Crowd, Queue])
def test_a_sequence_gives_the_outputs_that_the_agent_had_with_its_own_memory(kind):
    algo, rollouts = ppo_and_rollouts(kind, recurrent="gru", recurrent_size=4)
    for rollout in (rollout.to("cpu") for rollout in rollouts):
        rows = []
        for batch in algo.learner.minibatches(rollout, {}, 12, 4):
            outputs, _ = algo.learner.model(*batch["inputs"])
            torch.testing.assert_close(
                outputs, rollout.extras["outputs"].flatten(0, 1)[batch["rows"]], atol=1e-7, rtol=1e-4
            )
            rows += batch["rows"][batch["weight"] > 0].tolist()
        assert sorted(rows) == rollout.valid.flatten().nonzero()[:, 0].tolist()


@pytest.mark.parametrize("kind", [Crowd, Queue])
@pytest.mark.parametrize("recurrent", [None, "lstm"])
def test_what_stands_in_an_absent_agent_s_rows_changes_no_weight(kind, recurrent):
    algo, rollouts = ppo_and_rollouts(kind, recurrent=recurrent, recurrent_size=4)
    other = copy.deepcopy(algo)
    for rollout in rollouts:
        spoiled, absent = copy.deepcopy(rollout), ~rollout.valid
        assert absent.any()
        for array in tree.leaves((spoiled.obs, spoiled.action, spoiled.extras)):
            array[absent] = 1
        algo.update(rollout)
        other.update(spoiled)
    torch.testing.assert_close(algo.state_dict(), other.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("algo", "env", "settings"),
    [
        ("ppo", partial(Crowd, masks="info"), ON_POLICY | {"recurrent": "gru", "policies": "separate"}),
        ("a2c", partial(Queue, masks="obs"), SMALL),
        ("ppo", TIC_TAC_TOE, ON_POLICY | {"opponents": 3, "recurrent": "gru", "jit": True}),
        (
            "dqn",
            discrete(Queue),
            OFF_POLICY | {"recurrent": "gru", "sequence_length": 3, "prioritized": True},
        ),
        ("discrete_sac", discrete(Crowd), OFF_POLICY),
        (
            "sac",
            "mpe2.simple_spread_v4:parallel_env",
            OFF_POLICY | {"env_kwargs": {"continuous_actions": True}},
        ),
        ("dqn", TIC_TAC_TOE, OFF_POLICY),
        (  # Its generator belongs to a simulator inside it.
            "ppo",
            "pettingzoo.sisl.pursuit.pursuit:parallel_env",
            ON_POLICY | {"env_kwargs": {"max_cycles": 6, "n_pursuers": 2, "n_evaders": 2}},
        ),
    ],
)
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_resumed_run_is_the_run_that_was_never_stopped(algo, env, settings, tmp_path):
    settings = settings | {"steps": 128, "eval_every_steps": 64, "eval_episodes": 2, "log_every_steps": 32}
    whole = train(algo, env, run_dir=tmp_path / "whole", **settings)
    train(
        algo,
        env,
        run_dir=tmp_path / "cut",
        callback=lambda run: run.agent.steps < 64 or run.stop(),
        **settings,
    )
    resumed = briskrl.resume(tmp_path / "cut", env=env, callback=lambda run: None, progress=False)
    assert whole.steps == 128 and whole.updates > 2
    assert_same_weights(whole, resumed)
    assert_same_weights(whole, briskrl.load(tmp_path / "cut"))
    rows = [
        list(csv.DictReader((tmp_path / x / "metrics.csv").read_text().splitlines()))
        for x in ("whole", "cut")
    ]
    assert [row | {"seconds": 0} for row in rows[0]] == [row | {"seconds": 0} for row in rows[1]]


def test_an_environment_with_a_state_dict_resumes_from_it(tmp_path):
    class Saving(Crowd):
        def state_dict(self):
            return {name: getattr(self, name) for name in ("t", "drift", "agents", "resets")}

        def load_state_dict(self, state):
            vars(self).update(state)

        def begin(self, seed):
            super().begin(seed)
            self.resets = self.drift = getattr(self, "resets", 0) + 1  # which no repeated episode would give

    whole = train("ppo", Saving, steps=96, **ON_POLICY)
    train("ppo", Saving, steps=96, run_dir=tmp_path, callback=lambda run: run.stop(), **ON_POLICY)
    assert_same_weights(
        whole, briskrl.resume(tmp_path, env=Saving, callback=lambda run: None, progress=False)
    )


@pytest.mark.parametrize("kind", [Crowd, Queue])
def test_an_evaluation_equals_a_plain_loop_over_agent_step(kind, tmp_path):
    factory = partial(kind, masks="info", churn=0.3)
    trained = train("ppo", factory, steps=32, recurrent="gru", **ON_POLICY)
    trained.save(tmp_path / "team.safetensors")
    agent, states = briskrl.load(tmp_path / "team.safetensors"), {}

    def choose(name, obs, first):
        actions, after = agent.step({name: obs}, states | ({name: None} if first else {}))
        states.update(after)
        return actions[name]

    _, episodes = play(agent.wrap(factory()), choose, 200, seed=3)
    result = briskrl.evaluate(trained, factory(), episodes=6, seed=3)
    assert result.lengths.tolist() == [length for length, _ in episodes[:6]]
    for name, returns in result.agent_returns.items():
        np.testing.assert_allclose(returns, [own.get(name, np.nan) for _, own in episodes[:6]], rtol=1e-4)
    np.testing.assert_allclose(
        result.returns, [np.mean(list(own.values())) for _, own in episodes[:6]], rtol=1e-4
    )


def test_groups_share_a_policy_and_only_critics_see_the_state():
    seen = []

    def network(obs_space, action_space):
        seen.append(obs_space)
        return briskrl.nn.encoder(obs_space)

    policies = {"scout_0": "left", "scout_1": "left", "scout_2": "right", "tower": "top"}
    with Run("ppo", Crowd, steps=32, policies=policies, network=network, **ON_POLICY) as run:
        run.advance()
        assert seen == [Crowd().observation_space(name) for name in ("scout_0", "tower", "scout_2")]
        model, obs = run.algo["left"].learner.model, torch.ones(2, 3)
        outputs, values = model({"agent_obs": obs, "env_state": torch.tensor([[0.0, 0], [3, 1]])})
        assert torch.equal(*outputs) and not torch.equal(*values)
        assert {"return/scout_2", "return/tower", "policy_loss/left", "policy_loss/top"} <= run.metrics.keys()
        assert not torch.equal(model.critic[0].weight, run.algo["right"].learner.model.critic[0].weight)
        run.algo.settings = replace(run.algo.settings, clip=0.05)
        assert run.algo["top"].settings.clip == 0.05
    for agent in (run.agent, pickle.loads(pickle.dumps(run.agent))):
        actions = agent.act({"scout_1": np.ones(3), "tower": {"view": np.ones(3), "level": 2}})
        assert actions["scout_1"] == outputs[0].argmax() and actions["tower"].shape == (2,)
    with pytest.raises(ValueError, match=r"For 'scout_0': The agent got obs with shape \(2,\)"):
        run.agent.act({"scout_0": np.ones(2)})
    with Run("ppo", Crowd, central_critic=False, **ON_POLICY) as run:
        assert run.envs.observation_space["scout"] == seen[0]


def test_an_algorithm_of_your_own_gets_the_state_only_on_request():
    class Own:
        Settings, policy = PPOSettings, None

        def __init__(self, obs_space, action_space, settings, network=None):
            self.obs_space = obs_space

    with Run(Own, Crowd, **ON_POLICY) as run:
        assert run.algo["scout"].obs_space == Crowd().observation_space("scout_0")
    with Run(Own, Crowd, central_critic=True, **ON_POLICY) as run:
        assert run.algo["scout"].obs_space["env_state"] == Crowd().state_space


def test_earlier_versions_take_a_seat_in_half_of_the_games_and_are_not_learned_from():
    with Run("ppo", tictactoe.env, steps=128, opponents=4, **ON_POLICY) as run:
        actor = run.algo["player"].policy.module
        first = copy.deepcopy(actor.state_dict())
        while not run.finished:
            run.advance()
        versions = run.state_dict()["opponents"]["versions"]
        assert len(versions) == 4
        torch.testing.assert_close(versions[0]["player"], first)
        # From now on the opponent takes the highest free square, and the learner the lowest.
        for module, sign in [(run._opponents._playing["player"], 1), (actor, -1)]:
            module.body[-1].bias.data = sign * 100 * torch.arange(9.0)
        run.envs.take(20)
        rollouts = run.envs.take(700)
    rollout = rollouts["player"]
    assert (rollout.action == rollout.obs["action_mask"].argmax(2))[rollout.valid].all()
    # A game against itself lasts seven moves. Against the opponent, the first player wins in five or six.
    against_itself = rollouts.episodes.lengths == 7
    assert 0.4 < against_itself.mean() < 0.6
    assert len(rollout.episodes) == 2 * against_itself.sum() + (~against_itself).sum()
    assert not rollouts.episodes.returns[against_itself].any()
    assert set(rollouts.episodes.returns[~against_itself]) == {-1, 1}


def test_an_opponent_swaps_seats():
    def lowest(obs):
        return obs["action_mask"].argmax(1)

    # Whoever moves first wins on the seventh move.
    result = briskrl.evaluate(lowest, tictactoe.env, episodes=20, workers=0, opponent=lowest)
    assert sorted(result.seats) == ["player_1"] * 10 + ["player_2"] * 10
    assert result.returns.tolist() == [1 if seat == "player_1" else -1 for seat in result.seats]
    assert result.agent_returns["player_1"].tolist() == [1] * 20
    assert result.agent_means == {"player_1": 1, "player_2": -1}
    assert len(set(briskrl.evaluate(lowest, tictactoe.env, 20, workers=0, opponent="random").lengths)) > 2


def test_an_opponent_with_a_policy_for_each_seat_plays_each_with_its_own():
    opponent = train("ppo", tictactoe.env, steps=32, policies="separate", **ON_POLICY)
    for name, sign in [("player_1", -1), ("player_2", 1)]:  # the lowest free square, and the highest
        opponent[name].policy.module.body[-1].bias.data = sign * 100 * torch.arange(9.0)

    def lowest(obs):
        return obs["action_mask"].argmax(1)

    # Against the highest squares, 0, 1 and 2 win on the fifth move. If both take the lowest, it is the seventh.
    result = briskrl.evaluate(lowest, tictactoe.env, 2, workers=0, opponent=opponent)
    assert dict(zip(result.seats, result.lengths, strict=True)) == {"player_1": 5, "player_2": 7}
    with pytest.raises(ValueError, match="has separate policies for"):
        briskrl.evaluate({"player": lowest}, tictactoe.env, 2, workers=0, opponent=opponent)


def test_self_play_learns_to_beat_random_moves():
    agent = train("ppo", tictactoe.env, steps=8_000, workers=0, eval_every_steps=0, lr=5e-3)
    assert (
        briskrl.evaluate(agent, tictactoe.env, 200, workers=0, opponent="random").mean > 0.5
    )  # 0 before it learns


def test_a_simultaneous_game_whose_state_is_no_method_is_played_without_a_central_critic():
    from pettingzoo.classic.rps import rps

    agent = train("ppo", rps.parallel_env, steps=32, **ON_POLICY)
    assert agent["player"].critic_keys == ()
    result = briskrl.evaluate(agent, rps.parallel_env, episodes=4, workers=0, opponent="random")
    assert result.returns.any() and not sum(result.agent_returns.values()).any()


def test_a_nan_is_reported_with_its_agent():
    class Spoiled(Crowd):
        def outcome(self, names):
            rewards, *ends = super().outcome(names)
            return rewards | ({"scout_2": np.nan} if self.t == 3 else {}), *ends

    with pytest.raises(EnvError, match=r"Environment 0 .* reward for agent 'scout_2' at its step 3"):
        train("ppo", partial(Spoiled, churn=0), steps=32, **ON_POLICY)


@pytest.mark.parametrize(
    ("algo", "env", "settings", "words"),
    [
        ("ppo", "CartPole-v1", {"policies": "separate"}, "policies is for the agents"),
        ("ppo", "CartPole-v1", {"central_critic": True}, "central_critic is for the agents"),
        ("ppo", Crowd, {"opponents": 5}, "opponents is for a turn-based"),
        ("ppo", Crowd, {"policies": "{nonsense"}, 'policies must be "shared"'),
        ("ppo", tictactoe.env, {"central_critic": True}, r"no state\(\)"),
        ("dqn", discrete(Crowd), {"central_critic": True}, "needs an algorithm with a separate critic"),
        ("dqn", Crowd, {}, "DQN needs an action space"),
        ("dqn", discrete(Crowd), {"hindsight": True}, "do not support PettingZoo"),
        ("iql", Crowd, {"dataset": "data.npz"}, "does not support PettingZoo"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused_before_anything_is_written(
    algo, env, settings, words, tmp_path
):
    with pytest.raises(ValueError, match=words):
        train(algo, env, steps=32, workers=0, run_dir=tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


def test_an_agent_is_refused_where_it_cannot_play():
    team, alone = (train("ppo", env, steps=32, **ON_POLICY) for env in (Crowd, "CartPole-v1"))
    for agent, env, options, words in [
        (team, "CartPole-v1", {}, "needs a PettingZoo environment"),
        (team, partial(Crowd, masks="obs"), {}, "trained with the observation_space"),
        (team, Crowd, {"opponent": "random"}, "of two agents"),
        ({"nobody": None}, Crowd, {}, r"each group of agents.*\['nobody'\].*opponent="),
        (None, partial(Crowd, churn=0, length=10**6), {"max_episode_steps": 1}, "truncate all its agents"),
        (alone, Crowd, {}, "trained in a single-agent environment"),
    ]:
        with pytest.raises((ValueError, EnvError), match=words):
            briskrl.evaluate(agent, env, 1, workers=0, **options)
    for agent, env in [(team, "CartPole-v1"), (alone, Crowd)]:
        with pytest.raises(ValueError, match="init does not support"):
            train("ppo", env, steps=32, init=agent, **ON_POLICY)


def test_each_policy_is_exported_without_the_state(tmp_path):
    import onnxruntime

    agent = train("ppo", Crowd, steps=32, **ON_POLICY)
    briskrl.export(agent, tmp_path / "policy.onnx")
    view = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32) * 9
    level = np.arange(5) % 4 + 1
    expected = agent.act_batch({"scout_0": view, "tower": {"view": view, "level": level}})
    for name, inputs in {"scout_0": {"obs": view}, "tower": {"obs.view": view, "obs.level": level}}.items():
        session = onnxruntime.InferenceSession(tmp_path / f"policy-{agent.policies[name]}.onnx")
        np.testing.assert_allclose(session.run(None, inputs)[0], expected[name], atol=1e-6)


def test_the_command_line_trains_evaluates_films_and_plots_a_game(tmp_path, capsys):
    import av

    def briskrl_command(*words):
        assert not main(list(map(str, words)))
        return capsys.readouterr().out

    run, seats = tmp_path / "run", '{"player_1": "x", "player_2": "o"}'
    small = ["--steps", 64, "--rollout-steps", 8, "--workers", 0, "--jit", "false", "--eval-every-steps", 64]
    out = briskrl_command("train", "ppo", TIC_TAC_TOE, "--run-dir", run, "--policies", seats, *small)
    assert "Evaluation against random moves" in out and "player_2" in out
    briskrl_command(
        "train", "ppo", TIC_TAC_TOE, "--run-dir", tmp_path / "again", "--config", run / "config.toml"
    )
    assert_same_weights(briskrl.load(run), briskrl.load(tmp_path / "again"))
    filmed = ["--video", "--env-kwargs", '{"render_mode": "rgb_array", "screen_height": 64}']
    out = briskrl_command(
        "eval", run, "--env", TIC_TAC_TOE, "--json", "--episodes", 2, "--opponent", run, *filmed
    )
    report = json.loads(out)
    assert report["mean"] == 0 and list(report["agent_means"]) == ["player_1", "player_2"]
    with av.open(str(run / "episode.mp4")) as video:
        assert len(list(video.decode(video=0))) == report["lengths"][0] + 1
    briskrl_command("plot", run, "--metric", "test_return/player_2", "--out", tmp_path / "plot.svg")
    assert (tmp_path / "plot.svg").exists()


def test_check_and_bench_take_several_agents(tmp_path, capsys):
    (tmp_path / "wrong.py").write_text(
        "from crowds import Crowd\n"
        "class Wrong(Crowd):\n"
        "    def observe(self, name):\n"
        "        obs = super().observe(name)\n"
        "        return obs | {'level': 9} if name == 'tower' and self.t == 2 else obs\n"
    )
    assert (
        main(["check", f"{tmp_path / 'wrong.py'}:Wrong", "--steps", "50", "--env-kwargs", '{"churn": 0}'])
        == 1
    )
    assert "step 2, for agent 'tower', returned obs[\"level\"] = 9" in capsys.readouterr().out
    masked = ["--env-kwargs", '{"masks": "info", "churn": 0.1}']
    for env in ("crowds:Crowd", "crowds:Queue"):
        assert not main(["check", env, "--steps", "100", *masked])
        capsys.readouterr()
        assert not main(["bench", env, "--num-envs", "1", "--seconds", "0.001", "--json", *masked])
        assert list(json.loads(capsys.readouterr().out)["steps_per_s"]) == ["limit", "briskrl Collector"]
