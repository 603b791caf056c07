"""Relabelled and mixed batches, against a plain list of episodes."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from itertools import count

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from streams import assert_same, buffer_of, column

from briskrl import ReplayBuffer, Rollout

pytestmark = pytest.mark.filterwarnings("error:A step's reward")

GAMMA = 0.5
FAR = -1000  # a goal that no step achieves


class Line:
    """Goals are places on a line. The reward reads the info, as an action's cost would."""

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -abs(achieved_goal - desired_goal)[..., 0] - info.get("cost", 0)


class EndingLine(Line):
    def compute_terminated(self, achieved_goal, desired_goal, info):
        return achieved_goal[..., 0] == desired_goal[..., 0]


class EndingAtEven(Line):
    """Reaching an odd goal is no end, so a transition can run past its new goal into the episode's own end."""

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return ((achieved_goal == desired_goal) & (desired_goal % 2 == 0))[..., 0]


class OneStepAtATime:
    """Given a batch, the reward has the right shape and wrong values, and the end is one answer for all."""

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -abs(achieved_goal - desired_goal).sum() - info["cost"]

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return np.array_equal(achieved_goal, desired_goal)


def observations(places, goals):
    places, goals = np.broadcast_arrays(np.array(places, np.int32)[..., None], np.int32(goals)[..., None])
    return {"observation": 2 * places, "achieved_goal": places.copy(), "desired_goal": goals.copy()}


def walk(places, **options):
    rewards = [FAR - place for place in places[1:]]
    return column(observations(places, FAR), rewards, **options)


@dataclass
class Step:
    id: int
    place: int
    after: int
    goal: int
    outcome: str
    episode: list

    @property
    def cost(self):
        return self.id % 4 / 4


def ends_under(env, step, goal):
    """A new goal can end a step, and can undo only an end that the real goal caused."""

    def reaches(goal):
        return type(env) is not Line and step.after == goal and (type(env) is EndingLine or goal % 2 == 0)

    return reaches(goal) or (step.outcome in ("crash", "success") and not reaches(step.goal))


def expected_rows(step, n_step, env):
    """The transition from `step`, for each goal that it or a later step of its episode achieved."""
    future = [other for other in step.episode if other.id >= step.id]
    for goal in (other.after for other in future):
        reward, discount = 0, 1
        for last in future[:n_step]:
            reward += discount * (-abs(last.after - goal) - last.cost)
            ends = ends_under(env, last, goal)
            discount *= 0 if ends else GAMMA
            if ends:
                break
        yield step.id, step.place, goal, step.id, reward, last.after, 2 * last.after, goal, discount, ends


def rows_of(batch):
    obs, after = ({key: x[:, 0] for key, x in each.items()} for each in (batch.obs, batch.next_obs))
    fields = [batch.index, obs["achieved_goal"], obs["desired_goal"], batch.action, batch.reward]
    fields += [after[key] for key in ("achieved_goal", "observation", "desired_goal")]
    return list(zip(*(x.tolist() for x in (*fields, batch.discount, batch.terminated)), strict=True))


class Streams:
    """Three environments, whose places repeat within an episode and never between two."""

    def __init__(self):
        self.steps, self.starts, self.counts = [], count(0, 100), [0] * 3
        self.episodes = [[] for _ in range(3)]
        self.places = [next(self.starts) for _ in range(3)]

    def step(self, i, move, outcome):
        place = self.places[i]
        goal = place + move if outcome == "success" else FAR
        step = Step(len(self.steps), place, place + move, goal, outcome, self.episodes[i])
        self.steps.append(step)
        step.episode.append(step)
        self.places[i] = step.after
        if outcome != "on":
            self.episodes[i], self.places[i] = [], next(self.starts)
        return step

    def rollout(self, columns, plan):
        grid = [[self.step(i, *row[i]) for i in columns] for row in plan]

        def of(read):
            return np.array([[read(step) for step in row] for row in grid])

        rollout = Rollout.from_arrays(
            obs=observations(of(lambda x: x.place), FAR),
            next_obs=observations(of(lambda x: x.after), of(lambda x: x.goal)),
            action=of(lambda x: x.id),
            reward=of(lambda x: -abs(x.after - x.goal) - x.cost),
            terminated=of(lambda x: x.outcome in ("crash", "success")),
            truncated=of(lambda x: x.outcome == "time"),
            info={"cost": of(lambda x: x.cost)},
        )
        start = np.array([self.counts[i] for i in columns])
        for i in columns:
            self.counts[i] += len(plan)
        return replace(rollout, stream_id=np.array(columns), start_step=start)


STEP = st.tuples(st.sampled_from([1, 2, -1]), st.sampled_from(["on"] * 7 + ["crash", "success", "time"]))
ROLLOUT = st.tuples(
    st.lists(st.integers(0, 2), min_size=1, unique=True),
    st.lists(st.tuples(STEP, STEP, STEP), min_size=1, max_size=4),
    st.booleans(),
)


@settings(max_examples=100)
@given(
    st.lists(ROLLOUT, min_size=1, max_size=8),
    st.integers(1, 16),
    st.integers(1, 4),
    st.sampled_from([Line(), EndingLine(), EndingAtEven()]),
    st.sampled_from(["array", "array", "list"]),
)
def test_relabelled_rows_are_all_those_of_a_plain_loop_and_no_others(
    rollouts, capacity, n_step, env, storage
):
    buffer = ReplayBuffer(capacity, n_step=n_step, gamma=GAMMA, info_keys=None, storage=storage, seed=0)
    streams = Streams()
    for number, (columns, plan, samples) in enumerate(rollouts, 1):
        buffer.add(streams.rollout(columns, plan))
        if samples or number == len(rollouts):
            # The rarest row has a chance of 1 in len(buffer) ** 2, so it is expected 16 times.
            batch = buffer.sample(16 * len(buffer) ** 2, hindsight=env, hindsight_share=1)
            stored = streams.steps[-capacity:]
            assert set(rows_of(batch)) == {row for x in stored for row in expected_rows(x, n_step, env)}


@pytest.mark.parametrize(("real_goal", "terminated"), [(2, False), (FAR, True)], ids=["success", "crash"])
def test_a_new_goal_undoes_the_end_of_a_success_but_not_of_a_crash(real_goal, terminated):
    rewards = [-abs(place - real_goal) for place in (1, 2)]
    buffer = buffer_of(column(observations([0, 1, 2], real_goal), rewards, end="terminated"), n_step=2)
    batch = buffer.sample(50, hindsight=EndingAtEven(), hindsight_share=1)
    assert set(batch.terminated[batch.obs["desired_goal"][:, 0] == 1]) == {terminated}


def test_functions_that_take_one_step_at_a_time_give_the_same_batches():
    plan = [[(1, "on")] * 3, [(2, "on"), (1, "crash"), (1, "success")], [(-1, "on")] * 3]
    one, other = (buffer_of(Streams().rollout([0, 1, 2], plan), n_step=2, info_keys=None) for _ in range(2))
    plain, batched = OneStepAtATime(), EndingLine()
    for size in (1, 1, 1, 1, 1, 2, 50):
        assert_same(one.sample(size, hindsight=plain), other.sample(size, hindsight=batched))


def test_each_later_step_is_as_likely_to_give_the_goal():
    # Another stream's steps lie between those of the episode, unevenly.
    parts = [walk([0, 1], stream=0), walk(range(50, 57), stream=1), walk([1, 2, 3, 4], stream=0, start=1)]
    batch = buffer_of(*parts).sample(40_000, hindsight=Line(), hindsight_share=1)
    goals = batch.obs["desired_goal"][batch.index == 0, 0]
    assert np.bincount(goals) / len(goals) == pytest.approx([0, 0.25, 0.25, 0.25, 0.25], abs=0.025)


@pytest.mark.parametrize(("share", "relabelled"), [(0, 0), (0.25, 5), (0.8, 16), (1, 20)])
def test_the_share_is_exact_and_the_other_rows_and_the_buffer_are_untouched(share, relabelled):
    buffer = buffer_of(walk(range(9)))
    batch = buffer.sample(20, hindsight=Line(), hindsight_share=share)
    kept = batch.obs["desired_goal"][:, 0] == FAR
    assert (~kept).sum() == relabelled
    assert (batch.reward[kept] == FAR - batch.index[kept] - 1).all()
    assert (buffer.sample(100).next_obs["desired_goal"] == FAR).all()


@pytest.mark.parametrize("sampler", ["uniform", "prioritized", "without_replacement"])
def test_a_loaded_buffer_goes_on_with_the_same_goals(sampler, tmp_path):
    env, buffer = Line(), buffer_of(walk(range(8), stream=0), capacity=10, sampler=sampler)
    buffer.sample(5, hindsight=env)
    buffer.add(walk(range(7, 13), stream=0, start=7))
    buffer.save(tmp_path / "buffer.zip")
    loaded = ReplayBuffer.load(tmp_path / "buffer.zip")
    assert_same(loaded.sample(10, hindsight=env), buffer.sample(10, hindsight=env))


def test_a_method_that_a_base_class_only_declares_is_not_called():
    class Declared(Line):
        @abstractmethod
        def compute_terminated(self, achieved_goal, desired_goal, info):
            raise NotImplementedError

    assert not buffer_of(walk(range(3))).sample(8, hindsight=Declared()).terminated.any()


def test_a_reward_that_compute_reward_does_not_explain_gets_a_warning():
    buffer = buffer_of(column(observations([0, 1], 4), [-8]))
    with pytest.warns(UserWarning, match="reward was -8, but compute_reward gives -3"):
        buffer.sample(4, hindsight=Line())


class Singular(Line):
    def compute_reward(self, achieved_goal, desired_goal, info):
        reward = super().compute_reward(achieved_goal, desired_goal, info)
        return np.where(reward == 0, np.inf, reward)


@pytest.mark.parametrize(
    ("rollout", "options", "message"),
    [
        (walk([0, 1]), {"hindsight": True}, "needs an environment with compute_reward"),
        (walk([0, 1]), {"hindsight": Singular()}, "NaN or infinite reward"),
        (walk([0, 1]), {"hindsight_share": 2}, "hindsight_share must be a number from 0 to 1"),
        (walk([0, 1]), {"sequence": 1}, "sequence cannot be used with hindsight"),
        (column([0, 1]), {}, 'under each of "achieved_goal" and "desired_goal"'),
        (column({"achieved_goal": [0.5, 1], "desired_goal": [0, 1]}), {}, "Give the two the same space"),
        (walk([0, 1]), {"dataset": buffer_of(column([0, 1])), "hindsight": None}, "dataset does not fit"),
        (walk([0, 1]), {"dataset": ReplayBuffer(1)}, "dataset is an empty buffer"),
    ],
)
def test_what_cannot_be_sampled_is_refused(rollout, options, message):
    with pytest.raises(ValueError, match=message):
        buffer_of(rollout).sample(4, **{"hindsight": Line()} | options)


@given(st.integers(1, 40), st.sampled_from([0, 0.1, 0.25, 0.5, 0.9, 1]))
def test_a_dataset_has_its_share_of_the_rows_with_the_buffers_own_n_step(size, share):
    buffer = buffer_of(column(np.arange(9, dtype=np.float32)), n_step=2, gamma=GAMMA)
    dataset = buffer_of(column([100.0, 101.0, 102.0], [4, 8], end="terminated"))
    batch = buffer.sample(size, dataset=dataset, dataset_share=share)
    rows = list(zip(batch.obs, batch.reward, batch.next_obs, batch.discount, batch.index, strict=True))
    theirs = [row for row in rows if row[0] >= 100]
    assert (len(rows), batch.obs.dtype) == (size, np.float32)
    assert abs(len(theirs) - size * share) <= 0.5
    assert set(theirs) <= {(100, 8, 102, 0, -1), (101, 8, 102, 0, -1)}
    assert set(rows) - set(theirs) <= {(i, 1.5, i + 2, 0.25, i) for i in range(7)} | {(7, 1, 8, 0.5, 7)}


def test_a_datasets_rows_have_the_mean_weight_and_change_no_priority():
    buffer = buffer_of(column([0, 1, 2]), sampler="prioritized", alpha=1, beta=1)
    buffer.update_priorities([0, 1], [1, 4])
    batch = buffer.sample(64, dataset=buffer_of(column([100, 101])))
    theirs = batch.obs == 100
    assert set(batch.weight[~theirs]) == {1, 0.25}
    assert batch.weight[theirs] == pytest.approx(batch.weight[~theirs].mean())
    buffer.update_priorities(batch.index, np.where(theirs, 1e9, 1))
    assert set(buffer.sample(64).weight) == {1}


def test_a_datasets_rows_get_goals_from_its_own_episodes():
    batch = buffer_of(walk([0, 1, 2])).sample(200, hindsight=Line(), dataset=buffer_of(walk([50, 51, 52])))
    pairs = set(zip(batch.obs["achieved_goal"][:, 0], batch.obs["desired_goal"][:, 0], strict=True))
    relabelled = {(0, 1), (0, 2), (1, 2), (50, 51), (50, 52), (51, 52)}
    assert pairs == relabelled | {(place, FAR) for place in (0, 1, 50, 51)}
