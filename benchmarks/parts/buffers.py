"""Each library's replay buffer behind the same three calls, on transitions of 17 observations and 6 actions.

`add(steps)` gives a function that stores those steps. `sample()` draws a batch, and with priorities also sets them.
`epoch()` iterates once over everything, shuffled.
"""

import functools
import tempfile

import numpy as np

from benchmarks.tables import NotRun
from briskrl import ReplayBuffer, Rollout

OBS, ACTIONS, BATCH, EPISODE = 17, 6, 256, 1000
ALPHA, BETA = 0.6, 0.4


@functools.lru_cache(4)
def transitions(steps, envs=1):
    """`[steps, envs, ...]` arrays of episodes that are truncated after 1,000 steps."""
    rng = np.random.default_rng(0)
    obs = rng.random((steps + 1, envs, OBS), np.float32)
    truncated = np.zeros((steps, envs), bool)
    truncated[EPISODE - 1 :: EPISODE] = True
    return {
        "obs": obs[:-1],
        "action": rng.random((steps, envs, ACTIONS), np.float32),
        "reward": rng.random((steps, envs), np.float32),
        "next_obs": obs[1:],
        "terminated": np.zeros_like(truncated),
        "truncated": truncated,
    }


def _rows(data):
    return {name: x.reshape(-1, *x.shape[2:]) for name, x in data.items()}


def _priorities(sampler, batch):
    return np.random.default_rng(0).random(batch) + 0.01 if sampler == "prioritized" else None


class Briskrl:
    def __init__(self, stack, capacity, storage, sampler, batch=BATCH, device=None):
        self.buffer = ReplayBuffer(capacity, storage=storage, sampler=sampler, alpha=ALPHA, beta=BETA, seed=0)
        self.batch, self.device, self.priority = batch, device, _priorities(sampler, batch)

    def adder(self, data):
        rollout = Rollout.from_arrays(**data)

        def add():
            self.buffer.add(rollout)
            rollout.start_step += rollout.steps  # the same streams go on

        return add

    def fill(self, data):
        self.adder(data)()

    def sample(self):
        batch = self.buffer.sample(self.batch, self.device)
        if self.priority is not None:
            self.buffer.update_priorities(batch.index, self.priority)
        return batch.obs

    def epoch(self):
        return (batch.obs for batch in self.buffer.epoch(self.batch, self.device))


class Cpprb:
    def __init__(self, stack, capacity, storage, sampler, batch=BATCH):
        import cpprb

        if storage == "list" or sampler == "without_replacement":
            raise NotRun("it has no such storage or sampler")
        shapes = {"obs": OBS, "action": ACTIONS, "reward": 1, "next_obs": OBS, "terminated": 1}
        self.layout = {name: {"shape": shape} for name, shape in shapes.items()}
        options = {"alpha": ALPHA} if sampler == "prioritized" else {}
        kind = cpprb.PrioritizedReplayBuffer if options else cpprb.ReplayBuffer
        if storage == "memmap":
            options["mmap_prefix"] = stack.enter_context(tempfile.TemporaryDirectory()) + "/buffer"
        self.buffer = kind(capacity, self.layout, **options)
        self.batch, self.priority = batch, _priorities(sampler, batch)

    def adder(self, data):
        return functools.partial(self.buffer.add, **{name: _rows(data)[name] for name in self.layout})

    def fill(self, data):
        self.adder(data)()

    def sample(self):
        if self.priority is None:
            return self.buffer.sample(self.batch)["obs"]
        batch = self.buffer.sample(self.batch, BETA)
        self.buffer.update_priorities(batch["indexes"], self.priority)
        return batch["obs"]

    def epoch(self):
        """It shuffles a copy of the whole buffer."""
        everything = self.buffer.get_all_transitions(shuffle=True)
        for start in range(0, self.buffer.get_stored_size(), self.batch):
            yield {name: x[start : start + self.batch] for name, x in everything.items()}["obs"]


class Tianshou:
    def __init__(self, stack, capacity, storage, sampler, batch=BATCH):
        import tianshou.data

        if storage != "array" or sampler == "without_replacement":
            raise NotRun("it has no such storage or sampler")
        self.library, self.capacity = tianshou.data, capacity
        self.batch, self.priority = batch, _priorities(sampler, batch)

    def _make(self, kind, *sizes):
        if self.priority is None:
            return getattr(self.library, kind)(*sizes)
        return getattr(self.library, f"Prioritized{kind}")(*sizes, alpha=ALPHA, beta=BETA)

    def _batch(self, data):
        names = "obs", "act", "rew", "obs_next", "terminated", "truncated"
        return self.library.Batch(dict(zip(names, _rows(data).values(), strict=True)))

    def adder(self, data):
        batch = self._batch(data)
        if len(batch) == 1:
            return functools.partial(self._make("ReplayBuffer", self.capacity).add, batch[0])
        return functools.partial(self._make("VectorReplayBuffer", self.capacity, len(batch)).add, batch)

    def fill(self, data):
        x = self._batch(data)
        self.buffer = self._make("ReplayBuffer", self.capacity)
        self.buffer.update(
            self.library.ReplayBuffer.from_data(
                x.obs, x.act, x.rew, x.terminated, x.truncated, x.truncated, x.obs_next
            )
        )

    def sample(self):
        batch, index = self.buffer.sample(self.batch)
        if self.priority is not None:
            self.buffer.update_weight(index, self.priority)
        return batch.obs

    def epoch(self):
        order = np.random.default_rng(0).permutation(len(self.buffer))
        return (self.buffer[order[i : i + self.batch]].obs for i in range(0, len(order), self.batch))


class TorchRL:
    def __init__(self, stack, capacity, storage, sampler, batch=BATCH):
        import torch
        from torchrl import data, logger

        logger.setLevel("WARNING")
        options = (
            {"scratch_dir": stack.enter_context(tempfile.TemporaryDirectory())} if storage == "memmap" else {}
        )
        kind = {"array": data.LazyTensorStorage, "memmap": data.LazyMemmapStorage, "list": data.ListStorage}[
            storage
        ]
        self.priority = None
        if sampler == "prioritized":
            self.priority = torch.from_numpy(_priorities(sampler, batch)).float()
            try:
                draws = data.PrioritizedSampler(capacity, ALPHA, BETA)
            except RuntimeError as error:
                raise NotRun("its compiled sum tree does not load with this torch") from error
        else:
            draws = data.RandomSampler() if sampler == "uniform" else data.SamplerWithoutReplacement()
        self.in_list = storage == "list"
        self.buffer = data.ReplayBuffer(
            storage=kind(capacity, **options),
            sampler=draws,
            batch_size=batch,
            collate_fn=torch.utils.data.default_collate if self.in_list else None,
        )

    def adder(self, data):
        import torch
        from tensordict import TensorDict

        columns = {name: torch.from_numpy(x) for name, x in _rows(data).items() if name != "truncated"}
        if self.in_list:  # where plain dicts are faster than its TensorDicts
            return lambda: self.buffer.extend(
                [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
            )
        return functools.partial(self.buffer.extend, TensorDict(columns, [data["reward"].size]))

    def fill(self, data):
        self.adder(data)()

    def sample(self):
        if self.priority is None:
            return self.buffer.sample()["obs"]
        batch, info = self.buffer.sample(return_info=True)
        self.buffer.update_priority(info["index"], self.priority)
        return batch["obs"]

    def epoch(self):
        return (batch["obs"] for batch in self.buffer)
