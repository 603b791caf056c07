"""Every storage and sampler against a plain list of transitions."""

import tempfile
from dataclasses import dataclass
from itertools import count, pairwise
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from streams import assert_same, everything

from briskrl import ReplayBuffer, Rollout

GAMMA = 0.5
OUTCOMES = ["on"] * 6 + ["terminated", "truncated", "both", "truncated, then filler", "unshifted"]


@dataclass
class Step:
    id: int
    obs: list
    next_obs: list
    terminated: bool
    truncated: bool
    tag: float | None
    next: "Step | None" = None
    priority: float = 1.0


class Stream:
    """An environment under a stack of three frames, where no two frames are equal."""

    def __init__(self, numbers):
        self.numbers, self.id, self.steps, self.filler = numbers, next(numbers), 0, False
        self.reset()

    def reset(self):
        self.obs, self.last = [next(self.numbers)] * 3, None


def observations(stacks, shape):
    stacks = np.array(stacks, np.int32).reshape(*shape, 3)
    return {"pixels": stacks[..., None].repeat(2, -1), "rest": (stacks[..., -1].astype(str).astype(object),)}


class Machine(RuleBasedStateMachine):
    def __init__(self, storage, sampler):
        super().__init__()
        self.kinds = {"storage": storage, "sampler": sampler}
        self.prioritized = sampler == "prioritized"
        self.numbers, self.ids, self.steps = count(1), count(), []
        self.streams = [Stream(self.numbers) for _ in range(3)]

    @initialize(
        capacity=st.integers(1, 24),
        n_step=st.integers(1, 4),
        frame_stack=st.sampled_from([1, 3]),
    )
    def build(self, capacity, n_step, frame_stack):
        self.n_step = n_step
        options = {"n_step": n_step, "gamma": GAMMA, "frame_stack": frame_stack, "alpha": 1, "beta": 1}
        self.buffer = ReplayBuffer(
            capacity, **self.kinds, **options, info_keys=["tag"], extras_keys=["h"], seed=0
        )

    def step(self, stream, outcome, tag):
        if stream.filler:
            stream.filler = False
            stream.reset()
            return None
        kept = [next(self.numbers), stream.obs[2]] if outcome == "unshifted" else stream.obs[1:]
        ends = outcome in ("terminated", "both"), outcome == "both" or outcome.startswith("truncated")
        step = Step(next(self.ids), stream.obs, [*kept, next(self.numbers)], *ends, tag)
        if stream.last:
            stream.last.next = step
        stream.obs, stream.last, stream.steps = step.next_obs, step, stream.steps + 1
        stream.filler = outcome.endswith("filler")
        if any(ends) and not stream.filler:
            stream.reset()
        return step

    @rule(
        columns=st.lists(st.integers(0, 2), min_size=1, unique=True),
        outcomes=st.lists(
            st.lists(st.sampled_from(OUTCOMES), min_size=3, max_size=3), min_size=1, max_size=5
        ),
        tag=st.sampled_from([None, 7, 2.5]),
    )
    def add(self, columns, outcomes, tag):
        streams = [self.streams[i] for i in columns]
        shape, starts = (len(outcomes), len(streams)), [stream.steps for stream in streams]
        rows, cells = [], []
        for row in outcomes:
            rows += [stream.obs for stream in streams]
            cells += [self.step(stream, outcome, tag) for stream, outcome in zip(streams, row, strict=False)]
        new = [step for step in cells if step]
        finals = [step.next_obs for step in new if step.terminated or step.truncated]

        def grid(name):
            return np.reshape([getattr(step, name) if step else False for step in cells], shape)

        ids = grid("id").astype(np.int64)
        self.buffer.add(
            Rollout(
                obs_rows=observations(rows + [stream.obs for stream in streams], (shape[0] + 1, shape[1])),
                final_obs=observations(finals, (len(finals),)),
                action=(ids, -ids),
                reward=ids + 1.0,
                terminated=grid("terminated"),
                truncated=grid("truncated"),
                first=None,
                valid=np.reshape([step is not None for step in cells], shape),
                info={} if tag is None else {"tag": np.full(shape, tag), "_tag": np.ones(shape, bool)},
                extras={"h": ids * 2, "unwanted": ids},
                env_ids=np.array(columns),
                stream_id=np.array([stream.id for stream in streams]),
                start_step=np.array(starts),
                episodes=None,
            )
        )
        self.steps = (self.steps + new)[-self.buffer.capacity :]
        largest = max((step.priority for step in self.steps[: -len(new) or None]), default=0)
        for step in new:
            step.priority = largest or 1.0

    @rule(i=st.integers(0, 2), how=st.sampled_from(["new id", "gap"]))
    def break_stream(self, i, how):
        stream = self.streams[i]
        stream.last = None
        if how == "gap":
            stream.steps += 1
        else:
            stream.id = next(self.numbers)

    def check(self, batch, at, id):
        step = last = self.steps[id - self.steps[0].id]
        assert step.id == id
        reward, k = step.id + 1.0, 1
        while k < self.n_step and last.next:
            last = last.next
            reward, k = reward + GAMMA**k * (last.id + 1), k + 1
        for obs, stack in (batch.obs, step.obs), (batch.next_obs, last.next_obs):
            assert obs["pixels"][at].tolist() == [[frame, frame] for frame in stack]
            assert obs["rest"][0][at] == str(stack[-1])
        assert (batch.action[0][at], batch.action[1][at], batch.extras["h"][at]) == (id, -id, 2 * id)
        assert (batch.reward[at], batch.terminated[at]) == (reward, last.terminated)
        assert batch.discount[at] == (0 if last.terminated else GAMMA**k)
        assert (batch.info["tag"][at] if batch.info and batch.info["_tag"][at] else None) == step.tag
        return step

    def drawable(self):
        return any(step.priority or not self.prioritized for step in self.steps)

    @invariant()
    def holds_the_list(self):
        assert len(self.buffer) == len(self.steps)
        if self.steps:
            batch = everything(self.buffer)
            assert batch.index.tolist() == [step.id for step in self.steps]
            for at, step in enumerate(self.steps):
                self.check(batch, at, step.id)

    @precondition(drawable)
    @rule(size=st.integers(1, 24))
    def sample(self, size):
        batch = self.buffer.sample(min(size, len(self.steps)))
        steps = [self.check(batch, at, id) for at, id in enumerate(batch.index)]
        priority = np.array([step.priority if self.prioritized else 1 for step in steps])
        assert priority.min() > 0
        np.testing.assert_allclose(batch.weight, priority.min() / priority)
        if self.kinds["sampler"] == "without_replacement":
            assert len(set(batch.index)) == len(batch.index)

    @precondition(drawable)
    @rule(length=st.integers(1, 5))
    def sample_sequences(self, length):
        batch = self.buffer.sample(min(4, len(self.steps)), sequence=length, pad=True)
        for j, index in enumerate(batch.index.T):
            ids = index[index >= 0]
            steps = [self.check(batch, (t, j), ids[min(t, len(ids) - 1)]) for t in range(length)][: len(ids)]
            assert all(before.next is after for before, after in pairwise(steps))
            assert (batch.weight[:, j] > 0).tolist() == [t < len(ids) for t in range(length)]
            if len(ids) < length:
                assert steps[-1].next is None and not any(step.next is steps[0] for step in self.steps)

    @precondition(lambda self: self.steps)
    @rule(updates=st.dictionaries(st.integers(0, 30), st.sampled_from([0, 0.25, 3, 1e9]), min_size=1))
    def update_priorities(self, updates):
        updates = {max(0, self.steps[-1].id - age): priority for age, priority in updates.items()}
        self.buffer.update_priorities(list(updates), list(updates.values()))
        for step in self.steps:
            step.priority = updates.get(step.id, step.priority)

    @rule()
    def save_and_load(self):
        with tempfile.TemporaryDirectory() as folder:
            self.buffer.save(Path(folder, "buffer"))
            old, self.buffer = self.buffer, ReplayBuffer.load(Path(folder, "buffer"))
        if self.drawable():
            assert_same(old.sample(len(old)), self.buffer.sample(len(old)))

    @rule()
    def episodes(self):
        followers = {step.next.id for step in self.steps if step.next}
        firsts = [step for step in self.steps if step.id not in followers]
        for step, rollout in zip(firsts, self.buffer.episodes(), strict=True):
            for t in range(rollout.steps):
                assert rollout.next_obs["pixels"][t, 0, :, 0].tolist() == step.next_obs
                assert (rollout.reward[t, 0], rollout.extras["h"][t, 0]) == (step.id + 1, 2 * step.id)
                assert (rollout.terminated[t, 0], rollout.truncated[t, 0]) == (
                    step.terminated,
                    step.truncated,
                )
                step = step.next
            assert step is None


@pytest.mark.parametrize("sampler", ["uniform", "without_replacement", "prioritized"])
@pytest.mark.parametrize("storage", ["array", "memmap", "list"])
def test_a_buffer_equals_a_list(storage, sampler):
    run_state_machine_as_test(
        lambda: Machine(storage, sampler), settings=settings(max_examples=12, stateful_step_count=40)
    )
