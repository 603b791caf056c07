"""Replay against cpprb, Tianshou and TorchRL; its cost as it grows; its memory on Atari.

Run: python benchmarks/replay.py [peers] [growth] [small] [atari]
"""

import itertools
import resource
import sys
import timeit
from dataclasses import replace
from functools import partial

import numpy as np
import psutil
import timing

from briskrl import ReplayBuffer, Rollout

ROWS, OBS, ACTIONS, BATCH, EPISODE = 1_000_000, 17, 6, 256, 1000
rng = np.random.default_rng(0)


def transitions(steps, envs):
    """`[steps, envs, ...]` arrays of episodes that are truncated after 1,000 steps."""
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


def filled(data, **options):
    buffer = ReplayBuffer(data["reward"].size, seed=0, **options)
    buffer.add(Rollout.from_arrays(**data))
    return buffer


def microseconds(contenders, seconds=0.03, repeats=31):
    def measure(run):
        run()
        return lambda: 1e6 / timing.rate(lambda: (run(), 1)[1], seconds)

    return timing.interleave({name: measure(run) for name, run in contenders.items()}, repeats)


def sample_and_update(buffer, batch=BATCH):
    priority = rng.random(batch) + 0.01
    return lambda: buffer.update_priorities(buffer.sample(batch).index, priority)


def adder(buffer, steps, envs):
    """Adds the next part of the same streams at every call."""
    rollout = Rollout.from_arrays(**transitions(steps, envs))

    def add():
        buffer.add(rollout)
        rollout.start_step += steps

    return add


def peers():
    import cpprb
    import tianshou.data as tianshou
    import torch
    from tensordict import TensorDict
    from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

    data = transitions(ROWS, 1)
    obs, act, rew, next_obs, terminated, truncated = (x[:, 0] for x in data.values())
    priority = rng.random(BATCH) + 0.01
    uniform, prioritized = filled(data), filled(data, sampler="prioritized")

    layout = {
        "obs": {"shape": OBS},
        "act": {"shape": ACTIONS},
        "rew": {},
        "next_obs": {"shape": OBS},
        "done": {},
    }
    cpp, cpp_prioritized = cpprb.ReplayBuffer(ROWS, layout), cpprb.PrioritizedReplayBuffer(ROWS, layout)
    for buffer in cpp, cpp_prioritized:
        buffer.add(obs=obs, act=act, rew=rew, next_obs=next_obs, done=terminated)

    tian = tianshou.ReplayBuffer.from_data(obs, act, rew, terminated, truncated, truncated, next_obs)
    tian_prioritized = tianshou.PrioritizedReplayBuffer(ROWS, alpha=0.6, beta=0.4)
    tian_prioritized.update(tian)

    rl = TensorDictReplayBuffer(storage=LazyTensorStorage(ROWS), batch_size=BATCH)
    columns = {"obs": obs, "act": act, "rew": rew, "next_obs": next_obs, "done": terminated}
    rl.extend(TensorDict({key: torch.from_numpy(x) for key, x in columns.items()}, [ROWS]))
    assert len(rl) == len(tian) == len(tian_prioritized) == cpp.get_stored_size() == len(uniform) == ROWS

    groups = {
        "Uniform sample": {
            "briskrl": lambda: uniform.sample(BATCH),
            "briskrl, as tensors": lambda: uniform.sample(BATCH, "cpu"),
            "cpprb": lambda: cpp.sample(BATCH),
            "Tianshou": lambda: tian.sample(BATCH),
            "TorchRL": rl.sample,
        },
        "Prioritized sample and update": {
            "briskrl": sample_and_update(prioritized),
            "cpprb": lambda: cpp_prioritized.update_priorities(
                cpp_prioritized.sample(BATCH)["indexes"], priority
            ),
            "Tianshou": lambda: tian_prioritized.update_weight(tian_prioritized.sample(BATCH)[1], priority),
        },
    }
    for title, contenders in groups.items():
        times = microseconds(contenders)
        rows = [(name, f"{time:.0f}", f"{time / times['briskrl']:.1f}") for name, time in times.items()]
        print(timing.table([title, "µs", "against briskrl"], rows), end="\n\n")
    print(timing.machine("numpy", "numba", "cpprb", "tianshou", "torchrl"))


def bare_take(data):
    """The least that a sampler can do: draw rows, and take them from arrays that hold each value once."""
    obs, action, reward, terminated = (
        data[key][:, 0].copy() for key in ("obs", "action", "reward", "terminated")
    )

    def take():
        rows = (rng.random(BATCH) * (len(obs) - 1)).astype(np.int64)
        return (
            obs.take(rows, 0),
            obs.take(rows + 1, 0),
            action.take(rows, 0),
            reward.take(rows),
            terminated.take(rows),
        )

    return take


def fifty_calls(run):
    return timeit.timeit(run, number=50) / 50 * 1e6


def growth():
    sizes, contenders = (ROWS // 10, ROWS), {}
    for rows in sizes:
        data = transitions(rows, 1)
        uniform, prioritized = filled(data), filled(data, sampler="prioritized")
        contenders |= {
            ("bare `take`", rows): bare_take(data),
            ("uniform `sample`", rows): lambda buffer=uniform: buffer.sample(BATCH),
            ("prioritized `sample`", rows): lambda buffer=prioritized: buffer.sample(BATCH),
        }
    times = microseconds(contenders)

    # Buffers of a million rows, while their fill passes each size. The larger one begins to overwrite.
    adds = {}
    for sampler, rows in itertools.product(("uniform", "prioritized"), sizes):
        buffer = ReplayBuffer(ROWS, sampler=sampler)
        buffer.add(Rollout.from_arrays(**transitions(rows - 25_000, 1)))
        adds[f"{sampler} `add` of 32", rows] = partial(fifty_calls, adder(buffer, 1, 32))
    times |= timing.interleave(adds, 31)

    names = dict.fromkeys(name for name, _ in times)
    pairs = {name: [times[name, rows] for rows in sizes] for name in names}
    rows = [(name, f"{few:.1f}", f"{many:.1f}", f"{many / few:.2f}") for name, (few, many) in pairs.items()]
    print(timing.table(["", "µs at 100,000 rows", "µs at 1,000,000", "growth"], rows))


def small():
    """The fixed cost of the calls that an off-policy loop makes at every step."""
    rows = []
    for sampler in "uniform", "prioritized":
        buffer = filled(transitions(10_000, 1), sampler=sampler)
        calls = {
            "add": adder(buffer, 1, 1),
            "sample": lambda buffer=buffer: buffer.sample(64),
            "tensors": lambda buffer=buffer: buffer.sample(64, "cpu"),
        }
        rows.append([sampler, *(f"{time:.0f}" for time in microseconds(calls).values())])
    print(timing.table(["µs", "`add` of one step", "`sample(64)`", '`sample(64, "cpu")`'], rows))


def atari():
    """Real Breakout frames under a random policy. 1,024 steps are added again and again as new streams."""
    import ale_py
    import gymnasium as gym

    gym.register_envs(ale_py)
    env = gym.wrappers.AtariPreprocessing(gym.make("BreakoutNoFrameskip-v4"))
    env = gym.wrappers.FrameStackObservation(env, 4)
    env.action_space.seed(0)
    (obs, _), rollouts = env.reset(seed=0), []
    for _ in range(2):
        steps = []
        for _ in range(512):
            action = env.action_space.sample()
            next_obs, reward, terminated, truncated, _ = env.step(action)
            steps.append((obs, action, reward, next_obs, terminated, truncated))
            obs = env.reset()[0] if terminated or truncated else next_obs
        names = "obs", "action", "reward", "next_obs", "terminated", "truncated"
        columns = (np.array(x)[:, None] for x in zip(*steps, strict=True))
        rollouts.append(Rollout.from_arrays(**dict(zip(names, columns, strict=True))))

    options = {"frame_stack": 4, "sampler": "prioritized", "n_step": 3}
    ReplayBuffer(8, **options).add(rollouts[0])  # Loads Numba, which is not the buffer's memory.
    before = psutil.Process().memory_info().rss
    buffer, ends = ReplayBuffer(ROWS, **options), 0
    for lap in range(1100):
        for i, rollout in enumerate(rollouts):
            buffer.add(replace(rollout, stream_id=np.array([lap]), start_step=np.array([512 * i])))
            ends += rollout.done.sum()
    assert buffer.sample(32).obs.shape == (32, 4, 84, 84)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"{len(buffer):,} Atari steps, {1100 * 1024 / ends:.0f} to an episode")
    print(
        f"The buffer peaked at {(peak - before) / 1e9:.2f} GB, and the whole process at {peak / 1e9:.2f} GB"
    )


if __name__ == "__main__":
    # Atari comes first, so that the peak of memory is its own.
    for section in atari, peers, growth, small:
        if section.__name__ in sys.argv[1:] or not sys.argv[1:]:
            section()
            print()
