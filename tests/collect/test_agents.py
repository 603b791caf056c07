"""Rollouts of PettingZoo environments, against PettingZoo's own loops."""

import zlib
from functools import partial

import numpy as np
import pytest
from crowds import Crowd, Queue, play
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from mpe2 import simple_speaker_listener_v4, simple_spread_v4
from pettingzoo.classic.tictactoe import tictactoe

import briskrl
from briskrl import Collector, EnvError, ReplayBuffer, tree
from briskrl.envs.infos import unbatch
from briskrl.envs.multi_agent import MasksObserved


def row(data, *index):
    return tree.map(lambda leaf: leaf[index], data)


def decide(space, obs, moves):
    """An allowed action that depends on the observation, and on the number of the agent's earlier moves."""
    leaves = sorted(tree.flatten(obs).items())
    key = zlib.crc32(b"".join(np.asarray(x, np.float64).tobytes() for _, x in leaves)) + int(moves)
    if isinstance(space, spaces.Box):
        return np.full(space.shape, key % 7 / 8, np.float32)
    allowed = (
        np.flatnonzero(obs["action_mask"])
        if isinstance(obs, dict) and "action_mask" in obs
        else range(space.n)
    )
    return allowed[key % len(allowed)]


class Counting:
    """Its state, which it changes in place, is the number of moves in the agent's episode."""

    def __init__(self, space):
        self.space = space

    def initial_state(self, n):
        return np.zeros(n, int)

    def act(self, obs, state, *, first, deterministic, rng):
        state[first] = 0
        actions = np.array([decide(self.space, row(obs, i), moves) for i, moves in enumerate(state)])
        extras = {"moves": state.copy()}
        state += 1
        return actions, extras, state


def reference(env, steps, seed):
    moves = {}

    def choose(name, obs, first):
        moves[name] = 0 if first else moves[name] + 1
        return decide(env.action_space(name), obs, moves[name])

    return play(env, choose, steps, seed)


def collected(factory, steps, rounds, num_envs=2, **options):
    with Collector(factory, steps=steps, num_envs=num_envs, seed=5, **options) as collector:
        collector.policy = {name: Counting(space) for name, space in collector.action_space.items()}
        return [next(collector) for _ in range(rounds)]


def check_against_a_loop(factory, steps, rounds, wrap=lambda env: env, **options):
    results = collected(factory, steps, rounds, **options)
    for i in range(2):
        env = wrap(factory())
        expected, episodes = reference(env, steps * rounds, 5 + i)
        found = {}
        for number, rollouts in enumerate(results):
            for rollout in rollouts.values():
                assert not (rollout.done | rollout.first | (rollout.reward != 0))[~rollout.valid].any()
                for t, c in np.argwhere(rollout.valid & (rollout.env_ids == i)):
                    own = found.setdefault(rollout.agents[c], [])
                    assert rollout.start_step[c] + rollout.valid[:t, c].sum() == len(own)
                    wanted = expected[rollout.agents[c]][len(own)]
                    own.append(rollout.extras["moves"][t, c])
                    for name in ("obs", "action", "reward", "next_obs", "terminated", "truncated", "first"):
                        np.testing.assert_equal(row(getattr(rollout, name), t, c), wanted[name], name)
                    np.testing.assert_equal(unbatch(rollout.info, [(t, c)])[0], wanted["info"])
                    assert own[-1] == (0 if wanted["first"] else own[-2] + 1)
                    assert wanted["t"] // steps == number
                    if rollout.padding is None:
                        assert wanted["t"] % steps == t
                    else:
                        assert rollout.valid[:, c].tolist() == [k >= rollout.padding[c] for k in range(steps)]
        assert {name: len(x) for name, x in found.items()} == {name: len(x) for name, x in expected.items()}
        ended = [(x, k) for x in results for k in np.flatnonzero(x.episodes.env_ids == i)]
        for (rollouts, k), (length, returns) in zip(ended, episodes, strict=True):
            assert rollouts.episodes.lengths[k] == length
            assert rollouts.episodes.returns[k] == pytest.approx(np.mean(list(returns.values())))
            took_part = {name: x[k] for name, x in rollouts.agent_returns.items() if not np.isnan(x[k])}
            assert took_part == pytest.approx(returns)


REAL = {
    "spread": partial(simple_spread_v4.parallel_env, max_cycles=5),
    "spread in turns": partial(simple_spread_v4.env, max_cycles=3, continuous_actions=True),
    "speaker and listener": partial(simple_speaker_listener_v4.parallel_env, max_cycles=5),
    "tic-tac-toe": tictactoe.env,
}


@pytest.mark.parametrize("name", REAL)
def test_real_environments_give_what_a_plain_loop_does(name):
    check_against_a_loop(REAL[name], 7, 4, workers=0)


@pytest.mark.parametrize(
    ("factory", "workers"), [(REAL["spread"], 2), (tictactoe.env, "auto"), (Crowd, "auto"), (Queue, 1)]
)
def test_workers_change_nothing(factory, workers, no_leaks):
    check_against_a_loop(factory, 7, 4, workers=workers)


@settings(max_examples=30)
@given(
    kind=st.sampled_from([Crowd, Queue]),
    scouts=st.integers(1, 4),
    churn=st.sampled_from([0.0, 0.1, 0.4]),
    masks=st.sampled_from([None, "obs", "info"]),
    steps=st.sampled_from([1, 2, 5, 16]),
    policies=st.sampled_from(["shared", "separate", "alternate"]),
)
def test_agents_that_come_and_go_give_what_a_plain_loop_does(kind, scouts, churn, masks, steps, policies):
    factory = partial(kind, scouts, churn, masks)
    names = factory().possible_agents
    if policies == "alternate":
        policies = {name: name if name == "tower" else f"side {int(name[-1]) % 2}" for name in names}
    if masks == "info" and not any(masked_at_reset(factory(), seed) for seed in (5, 6)):
        return
    wrap = partial(MasksObserved, names=names * (masks == "info"))
    check_against_a_loop(factory, steps, 32 // steps, wrap, workers=0, policies=policies)


def masked_at_reset(env, seed):
    env.reset(seed=seed)
    return env.agents != ["tower"]


def test_the_loser_s_last_transition_has_the_reward_of_the_opponent_s_move():
    def lowest(obs):
        return obs["action_mask"].argmax(1)

    # The first player takes squares 0, 2, 4 and 6, which wins on the seventh move.
    with Collector(tictactoe.env, lowest, steps=6, workers=0) as collector:
        before, after = next(collector)["player"], collector.take(1)["player"]
    assert before.agents == ("player_1", "player_2")
    assert before.valid.sum(0).tolist() == [3, 2] and not before.reward.any() and not before.done.any()
    assert after.action.tolist() == [[6, 5]] and after.reward.tolist() == [[1, -1]]
    assert after.terminated.all() and not after.truncated.any()
    assert after.episodes.returns.tolist() == [1, -1] and after.episodes.lengths.tolist() == [4, 3]


@pytest.mark.parametrize("kind", [Crowd, Queue])
@pytest.mark.parametrize("steps", [1, 5])
def test_a_buffer_holds_only_real_transitions_and_follows_them_across_rollouts(kind, steps):
    buffer = ReplayBuffer(1000, n_step=3, gamma=0.5)
    for rollouts in collected(kind, steps, 60 // steps, num_envs=1, workers=0):
        buffer.add(rollouts["scout"])
    expected = []
    for name, own in reference(kind(), 60, 5)[0].items():
        for k, start in enumerate(own if name != "tower" else ()):
            reward, discount = 0.0, 1.0
            for step in own[k : k + 3]:
                reward, discount = reward + discount * step["reward"], discount / 2
                if step["terminated"] or step["truncated"]:
                    break
            expected.append([*start["obs"], *step["next_obs"], reward, discount * (not step["terminated"])])
    (batch,) = buffer.epoch(1000)
    found = np.column_stack([batch.obs, batch.next_obs, batch.reward, batch.discount])
    np.testing.assert_allclose(sorted(found.tolist()), sorted(expected), rtol=1e-6)


@pytest.mark.parametrize("kind", [Crowd, Queue])
@pytest.mark.parametrize("masks", ["obs", "info"])
def test_random_actions_follow_the_masks(kind, masks):
    with Collector(partial(kind, masks=masks), steps=64, num_envs=2, workers=0, seed=0) as collector:
        scouts = next(collector)["scout"]
    allowed = np.take_along_axis(scouts.obs["action_mask"], scouts.action[..., None], 2)[scouts.valid]
    assert allowed.all() and set(scouts.action[scouts.valid]) == {0, 1, 2}


@pytest.mark.parametrize("kind", [Crowd, Queue])
def test_the_state_joins_each_observation_and_each_successor(kind):
    with Collector(kind, steps=30, num_envs=2, workers=0, seed=0, central_critic=True) as collector:
        rollouts = next(collector)
    for rollout, key in [(rollouts["scout"], "agent_obs"), (rollouts["tower"], "view")]:
        for obs in (rollout.obs, rollout.next_obs):
            np.testing.assert_array_equal(obs["env_state"][rollout.valid], obs[key][rollout.valid][:, :2])


def test_a_rollout_has_only_the_extras_that_all_its_moves_have():
    with Collector(tictactoe.env, steps=3, workers=0, seed=0) as collector:
        next(collector)
        collector.policy = Counting(collector.action_space["player"])
        assert [list(next(collector)["player"].extras) for _ in range(2)] == [[], ["moves"]]


def test_an_instance_is_used_as_it_is_and_stays_open():
    env = Crowd()
    env.close = pytest.fail
    with Collector(env, steps=4, seed=0, info_keys=["t"], store_device="cpu") as collector:
        collector.set_attr("length", 2)
        assert collector.groups == {"scout": ("scout_0", "scout_1", "scout_2"), "tower": ("tower",)}
        rollouts = next(collector)
    assert rollouts.episodes.lengths.max() == env.length == 2
    assert list(rollouts["scout"].info) == ["t", "_t"] and rollouts["scout"].reward.device.type == "cpu"


def test_attributes_reach_the_environment_behind_its_wrappers():
    with Collector(simple_spread_v4.parallel_env, steps=4, seed=0, workers=0) as collector:
        collector.set_attr("max_cycles", 2)
        assert collector.get_attr("max_cycles") == (2,)
        assert next(collector).episodes.lengths.tolist() == [2, 2]


class Broken(Crowd):
    def __init__(self, spoil):
        super().__init__(churn=0)
        self.spoil = spoil

    def step(self, actions):
        result = super().step(actions)
        if self.t == 3:
            self.spoil(self, *result)
        return result


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (
            lambda env, obs, *_: obs.update(scout_1=np.zeros(4)),
            r"obs with shape \(4,\), but its space says \(3,\),",
        ),
        (lambda env, obs, *_: obs.pop("scout_1"), "no observation"),
        (lambda env, obs, rewards, *_: rewards.pop("scout_1"), "no reward"),
        (
            lambda env, obs, rewards, *_: rewards.update(scout_1=None),
            "the reward None, which is not a number,",
        ),
        (lambda env, *_: env.agents.remove("scout_1"), "neither terminated nor truncated"),
        (lambda env, obs, rewards, ends, *_: ends.update(scout_1=True), "an end"),
        (lambda env, *result: result[-1].update(scout_1={"action_mask": np.ones(3)}), "an action_mask"),
    ],
)
def test_a_fault_is_reported_with_its_agent_and_step(spoil, words):
    message = f"Environment 0 returned {words} for agent 'scout_1' at step 3 of an episode"
    with (
        Collector(partial(Broken, spoil), steps=8, workers=0) as collector,
        pytest.raises(EnvError, match=message),
    ):
        next(collector)


def test_a_turn_based_agent_that_vanishes_is_reported():
    class Vanishing(Queue):
        def select(self):
            self.agents = self.possible_agents[:1] if self.t < 2 else ["tower"]
            super().select()

    with Collector(partial(Vanishing, churn=0), steps=8, workers=0) as collector:  # noqa: SIM117
        with pytest.raises(EnvError, match="no last turn for agent 'scout_0' at step 2 of an episode"):
            next(collector)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"policies": "each"}, 'policies must be "shared"'),
        ({"policies": {"scout_0": "a"}}, "no group for .'tower'"),
        ({"policies": {"scuot_0": "a"}}, "Did you mean 'scout_0'"),
        ({"policies": dict.fromkeys(Crowd().possible_agents, "a")}, "scout_0 and tower cannot share"),
        ({"policy": {"scout": None}}, r"the groups of agents are \['scout', 'tower'\]"),
        ({"central_critic": "no"}, "must be True, False"),
        ({"restarts": 1, "workers": 1}, "restarts cannot be used with a PettingZoo"),
    ],
)
def test_wrong_options_are_refused(options, words, no_leaks):
    with pytest.raises(ValueError, match=words):
        Collector(Crowd, steps=1, **{"workers": 0} | options)


def test_what_has_no_place_for_several_agents_says_so():
    with pytest.raises(ValueError, match="policies is for the agents of a PettingZoo"):
        Collector("CartPole-v1", steps=1, policies="separate")
    with pytest.raises(TypeError, match="use Collector or train"):
        briskrl.make_vec(Crowd)
    with pytest.raises(TypeError, match="parallel_env or module"):
        Collector(simple_spread_v4, steps=1)
    with pytest.raises(Exception, match="actors cannot be used with a PettingZoo"):
        briskrl.ParallelCollector(Crowd, steps=1, actors=1)


def test_supersuit_s_wrappers_work_and_its_vector_environment_is_told_what_to_pass():
    import supersuit

    stacked = partial(supersuit.frame_stack_v1, stack_size=2)
    with Collector(REAL["spread"], steps=2, workers=0, wrappers=[stacked]) as collector:
        assert next(collector)["agent"].obs.shape == (2, 3, 36)
    vector = supersuit.pettingzoo_env_to_vec_env_v1(REAL["spread"]())
    for env in (vector, lambda: vector, supersuit.concat_vec_envs_v1(vector, 2)):
        with pytest.raises(
            (TypeError, EnvError), match="Pass a factory of the PettingZoo environment itself"
        ):
            Collector(env, steps=1, workers=0)
