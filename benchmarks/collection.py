"""Collection against the limit and the peers: `python benchmarks/collection.py [SECTION ...]`."""

import argparse
import warnings
from contextlib import ExitStack, closing
from functools import partial

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from timing import interleave, machine, rate, table

import briskrl
from briskrl.diagnostics.limit import STEPS, Limit
from briskrl.diagnostics.speed import collecting, drawn_actions, rollouts, stepping
from briskrl.envs.sources import factories

PONG, CHEETAH, HAND = "PongNoFrameskip-v4", "HalfCheetah-v4", "myoHandReachRandom-v0"
FIVE = ["CartPole-v1", "Pendulum-v1", CHEETAH, PONG, "ALE/Breakout-v5"]
N = 8


class Race(ExitStack):
    """Contenders that stay open until all have been measured."""

    def __init__(self, args):
        super().__init__()
        self.args, self.contenders = args, {}

    def own(self, thing):
        return self.enter_context(closing(thing))

    def add(self, name, work):
        work()
        self.contenders[name] = partial(rate, work, self.args.seconds)

    def limit(self, name, env, num_envs=N):
        limit = self.own(Limit(factories(env, num_envs)))
        limit.rate(0)
        self.contenders[name] = partial(limit.rate, self.args.seconds)

    def collector(self, name, env, drive=collecting, **options):
        options = {"steps": STEPS, "num_envs": N, "seed": 0, "copy": False} | options
        self.add(name, drive(self.own(briskrl.Collector(env, **options))))

    def gymnasium(self, name, peer, env):
        self.add(name, stepping(self.own(peer(factories(env, N), copy=False))))

    def run(self):
        """Each speed is paired with that of the last contender in the same round."""
        return interleave(self.contenders, self.args.repeats, against=list(self.contenders)[-1])


def share(speed, of):
    return f"{speed:,.0f} ({speed / of:.0%})"


def limit(args):
    rows = []
    for env in args.envs:
        with Race(args) as race:
            race.gymnasium("Async", AsyncVectorEnv, env)
            race.gymnasium("Sync", SyncVectorEnv, env)
            race.add("make_vec", stepping(race.own(briskrl.make_vec(env, N))))
            race.collector("copy=True", env, copy=True)
            race.collector("copy=False", env)
            race.limit("limit", env)
            speeds = race.run()
        best = speeds.pop("limit")
        rows.append([env, f"{best:,.0f}", *(share(speed, best) for speed in reversed(speeds.values()))])
    return table(["", "limit", "`Collector(copy=False)`", "`copy=True`", "`make_vec`", "Sync", "Async"], rows)


def torchrl_env(kind):
    from torchrl import envs

    make = partial(envs.GymEnv, PONG, categorical_action_encoding=True)
    return envs.SerialEnv(N, make) if kind == "Serial" else envs.ParallelEnv(N, make, mp_start_method="fork")


def torchrl_collecting(race, env):
    from torchrl.collectors import Collector

    collector = Collector(env, None, frames_per_batch=10 * N, total_frames=-1, return_same_td=True)
    race.callback(collector.shutdown)
    batches = iter(collector)
    return lambda: next(batches).numel()


def pong(args):
    with Race(args) as race:
        race.gymnasium("Gymnasium `AsyncVectorEnv`, bare stepping", AsyncVectorEnv, PONG)
        for kind in ("Parallel", "Serial"):
            race.add(f"TorchRL's collector over `{kind}Env`", torchrl_collecting(race, torchrl_env(kind)))
        race.collector("`Collector(steps=10, copy=True)`", PONG, rollouts, steps=10, copy=True)
        race.collector("`Collector(steps=128, copy=False)`", PONG, rollouts)
        speeds = race.run()
    gymnasium, *torchrl, _, _ = speeds.values()
    rows = [
        [name, f"{x:,.0f}", f"{x / gymnasium:.2f}x", f"{x / max(torchrl):.2f}x"] for name, x in speeds.items()
    ]
    return table(["Pong, `policy=None`", "steps/s", "to Async", "to TorchRL"], rows)


def foreign(args):
    import envpool

    makers = {
        "`AsyncVectorEnv`": lambda: AsyncVectorEnv(factories(CHEETAH, N)),
        "`SyncVectorEnv`": lambda: SyncVectorEnv(factories(CHEETAH, N)),
        "`SyncVectorEnv`, same-step": lambda: SyncVectorEnv(factories(CHEETAH, N), autoreset_mode="SameStep"),
        "EnvPool": lambda: envpool.make_gymnasium(CHEETAH, num_envs=N),
    }
    rows = []
    for name, make in makers.items():
        with Race(args) as race:
            envs = race.own(make())  # one for both: two EnvPools differ by where their threads land
            race.add("bare", stepping(envs))
            race.collector("collected", envs)
            bare, collected = race.run().values()
        rows.append([name, f"{bare:,.0f}", f"{collected:,.0f}", f"{bare / collected - 1:+.0%}"])
    return table(["HalfCheetah in", "bare", "under `Collector`", "cost"], rows)


class Remarks(gym.Wrapper):
    """A short string in every info, and a new one each time: the hardest case."""

    count = 0

    def step(self, action):
        *outcome, _ = self.env.step(action)
        self.count += 1
        return *outcome, {"remark": f"step {self.count} of {id(self)}"}


def strings(args):
    def make():
        return Remarks(gym.make("Pendulum-v1"))

    with Race(args) as race:
        race.gymnasium("`SyncVectorEnv`", SyncVectorEnv, make)
        race.collector("`Collector`", make)
        speeds = race.run()
    return table(
        ["Pendulum, a new string in every info", "steps/s"], [[k, f"{x:,.0f}"] for k, x in speeds.items()]
    )


def scale(args):
    with Race(args) as race:
        race.gymnasium("Async", AsyncVectorEnv, CHEETAH)
        race.collector("crowded", CHEETAH, workers=8)
        for n in (8, 64):
            race.collector(n, CHEETAH, num_envs=n)
            race.limit(f"limit {n}", CHEETAH, n)
        speeds = race.run()
    rows = [
        [f"{n} environments (share of the limit)", share(speeds[n], speeds[f"limit {n}"])] for n in (8, 64)
    ]
    rows.append(["8 environments, `workers=8` (share of Async)", share(speeds["crowded"], speeds["Async"])])
    return table(["HalfCheetah", "steps/s"], rows)


def sb3_collecting(envs):
    actions = drawn_actions(envs.action_space, N)
    envs.reset()
    return lambda: len(envs.step(next(actions))[1])


def tianshou_collecting(envs):
    from tianshou.algorithm.algorithm_base import RandomActionPolicy
    from tianshou.data import Collector, VectorReplayBuffer

    buffer = VectorReplayBuffer(32 * N, N, ignore_obs_next=True)
    collector = Collector(
        RandomActionPolicy(envs.action_space[0]), envs, buffer, raise_on_nan_in_buffer=False
    )
    collector.reset()
    return lambda: collector.collect(n_step=16 * N, random=True).n_collected_steps


def frameworks(args):
    from stable_baselines3.common import vec_env
    from tianshou import env as tianshou

    makers = factories(PONG, N)
    own = {
        "Stable-Baselines3, stepping its `VecEnv`": (
            briskrl.as_sb3,
            lambda race, envs: sb3_collecting(race.own(envs)),
            [partial(vec_env.SubprocVecEnv, makers, "fork"), partial(vec_env.DummyVecEnv, makers)],
        ),
        "Tianshou's collector": (
            briskrl.as_tianshou,
            lambda race, envs: tianshou_collecting(race.own(envs)),
            [partial(tianshou.ShmemVectorEnv, makers), partial(tianshou.DummyVectorEnv, makers)],
        ),
        "TorchRL's collector": (
            briskrl.as_torchrl,
            torchrl_collecting,
            [partial(torchrl_env, "Parallel"), partial(torchrl_env, "Serial")],
        ),
    }
    rows = []
    for name, (adapt, drive, (in_processes, in_one)) in own.items():
        with Race(args) as race:
            race.add("processes", drive(race, in_processes()))
            race.add("one", drive(race, in_one()))
            race.add("ours", drive(race, adapt(briskrl.make_vec(PONG, N))))
            *theirs, ours = race.run().values()
        rows.append([name, *(f"{x:,.0f}" for x in (*theirs, ours)), f"{ours / max(theirs):.2f}x"])
    return table(
        ["Pong, random actions", "its own, in processes", "its own, in one", "our pool", "gain"], rows
    )


SECTIONS = {section.__name__: section for section in (limit, pong, foreign, strings, scale, frameworks)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)} (default: all)")
    parser.add_argument("--envs", nargs="+", default=FIVE, help=f"for `limit`; {HAND} needs MyoSuite")
    parser.add_argument("--seconds", type=float, default=0.15, help="of each turn")
    parser.add_argument("--repeats", type=int, default=15)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    for section in args.sections or SECTIONS:
        print(SECTIONS[section](args), end="\n\n", flush=True)
    print(machine("gymnasium", "numpy"))
