"""Each library stepping the same environments with the same actions, which are drawn beforehand.

The functions that end in `stack` are the `build` of a contender, once `partial` has given them the rest.
"""

import multiprocessing
from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial

import gymnasium as gym

import briskrl
from benchmarks.tables import Turn, bound, peer
from briskrl.diagnostics.limit import STEPS, Limit
from briskrl.diagnostics.speed import collecting, drawn_actions, stepping
from briskrl.envs.sources import factories

CARTPOLE, PENDULUM, CHEETAH = "CartPole-v1", "Pendulum-v1", "HalfCheetah-v4"
HAND, BREAKOUT, PONG = "myoHandReachRandom-v0", "ALE/Breakout-v5", "PongNoFrameskip-v4"
PEER_STEPS = 16  # of each environment, between looks at the clock

_RAW = {"stack_num": 1, "gray_scale": False, "img_height": 210, "img_width": 160}
_RAW |= {"noop_max": 1, "use_fire_reset": False}
_ENVPOOL = {
    PONG: ("Pong-v5", _RAW | {"frame_skip": 1}),
    BREAKOUT: ("Breakout-v5", _RAW | {"frame_skip": 4, "repeat_action_probability": 0.25}),
}
_built = defaultdict(list)


@dataclass(frozen=True)
class Case:
    env: str
    num_envs: int = 8
    wrappers: tuple = ()
    kwargs: dict = field(default_factory=dict)
    fresh: bool = False

    @property
    def name(self):
        return f"{self.env} x {self.num_envs}"

    def factories(self):
        return factories(self.env, self.num_envs, self.kwargs, self.wrappers)

    def for_peers(self):
        """Unless `fresh`, the peers share instances that are built once, as an Atari game is slow to load."""
        if self.fresh:
            return self.factories()
        envs = _built[repr((self.env, self.wrappers, self.kwargs))]
        envs += [make() for make in self.factories()[len(envs) :]]
        return [partial(envs.__getitem__, i) for i in range(self.num_envs)]


def own(stack, thing):
    return stack.enter_context(closing(thing))


def forking():
    """The peers start soonest by fork. TorchRL, once imported, would make everyone spawn."""
    if "fork" in multiprocessing.get_all_start_methods():
        multiprocessing.set_start_method("fork", force=True)


def limit(case):
    def build(stack):
        processes = own(stack, Limit(case.factories()))
        processes.rate(0)
        return Turn(processes.rate)

    return bound("the limit", build)


def open_collector(env, stack, **options):
    return own(stack, briskrl.Collector(env, **{"steps": STEPS, "seed": 0, "copy": False} | options))


def collector(case, stack, **options):
    return collecting(open_collector(case.factories(), stack, **options))


def make_vec(case, stack, **options):
    return stepping(own(stack, briskrl.make_vec(case.factories(), **options)))


def gymnasium_envs(kind, makers, **options):
    forking()
    return getattr(gym.vector, f"{kind}VectorEnv")(makers, **options)


def gymnasium(kind, case, stack):
    return stepping(own(stack, gymnasium_envs(kind, case.for_peers(), copy=False)))


def envpool_envs(case):
    import envpool

    name, options = _ENVPOOL.get(case.env, (case.env, {}))
    if case.wrappers == (briskrl.wrappers.atari,):
        options = {"episodic_life": True, "reward_clip": True}
    return envpool.make_gymnasium(name, num_envs=case.num_envs, **options)


def envpool(case, stack):
    return stepping(own(stack, envpool_envs(case)))


def sb3_envs(kind, case):
    from stable_baselines3.common import vec_env

    forking()
    if kind == "Dummy":
        return vec_env.DummyVecEnv(case.for_peers())
    return vec_env.SubprocVecEnv(case.for_peers(), multiprocessing.get_start_method())


def sb3(make_envs, stack):
    envs = own(stack, make_envs())
    actions = drawn_actions(envs.action_space, envs.num_envs)
    envs.reset()
    return lambda: sum(len(envs.step(next(actions))[1]) for _ in range(PEER_STEPS))


def tianshou_envs(kind, case):
    from tianshou import env

    forking()
    return getattr(env, f"{kind}VectorEnv")(case.for_peers())


def tianshou(make_envs, stack):
    from tianshou.algorithm.algorithm_base import Policy
    from tianshou.data import Batch, Collector, VectorReplayBuffer

    envs = own(stack, make_envs())
    space, n = envs.action_space[0], len(envs)
    actions = drawn_actions(space, n)

    class Drawn(Policy):
        def forward(self, batch, state=None):
            return Batch(act=next(actions))

    buffer = VectorReplayBuffer(2 * PEER_STEPS * n, n, ignore_obs_next=True)
    policy = Drawn(action_space=space, action_scaling=False, action_bound_method=None)
    driver = Collector(policy, envs, buffer, raise_on_nan_in_buffer=False)
    driver.reset()
    random = isinstance(space, gym.spaces.Discrete)  # its own draws are then faster than any policy
    return lambda: driver.collect(n_step=PEER_STEPS * n, random=random).n_collected_steps


class WithoutInfo(gym.Wrapper):
    """TorchRL reads all the infos of a vector environment, which costs it time, and fails on some."""

    def reset(self, **options):
        return self.env.reset(**options)[0], {}

    def step(self, action):
        return *self.env.step(action)[:4], {}


def torchrl_wrapped(make):
    from torchrl.envs import GymWrapper

    return GymWrapper(make(), categorical_action_encoding=True)


def torchrl_envs(kind, case):
    """Its own two kinds, or its wrapper around one of Gymnasium's."""
    forking()
    from torchrl import envs

    if kind.startswith("over "):
        makers = [lambda make=make: WithoutInfo(make()) for make in case.for_peers()]
        vector = partial(gymnasium_envs, kind.removeprefix("over "), makers, autoreset_mode="SameStep")
        return torchrl_wrapped(vector)
    makers = [partial(torchrl_wrapped, make) for make in case.for_peers()]
    if kind == "Serial":
        return makers[0]() if case.num_envs == 1 else envs.SerialEnv(case.num_envs, makers)
    method = multiprocessing.get_start_method()
    return envs.ParallelEnv(case.num_envs, makers, mp_start_method=method, shutdown_timeout=0.3)


class TorchRLDrawn:
    def __init__(self, env):
        self.actions, self.calls = list(env.action_spec.rand((STEPS,))), 0

    def __call__(self, tensordict):
        self.calls += 1
        return tensordict.set("action", self.actions[self.calls % STEPS])


def torchrl(make_envs, stack):
    env = make_envs()
    from torchrl.collectors import Collector

    fastest = {"return_same_td": True, "trust_policy": True, "track_traj_ids": False}
    frames = PEER_STEPS * env.batch_size.numel()
    driver = Collector(env, TorchRLDrawn(env), frames_per_batch=frames, **fastest)
    stack.callback(driver.shutdown)
    batches = iter(driver)
    return lambda: next(batches).numel()


# What drives a library's vector environments, what makes them, and their kinds.
FRAMEWORKS = {
    "Stable-Baselines3": (sb3, sb3_envs, ("Dummy", "Subproc")),
    "Tianshou": (tianshou, tianshou_envs, ("Dummy", "Shmem")),
    "TorchRL": (torchrl, torchrl_envs, ("Serial", "Parallel", "over Sync", "over Async")),
}


def gymnasiums(case):
    return [peer("Gymnasium", partial(gymnasium, kind, case), kind) for kind in ("Sync", "Async")]


def framework(name, case):
    drive, make, kinds = FRAMEWORKS[name]
    return [peer(name, partial(drive, partial(make, kind, case)), kind) for kind in kinds]


def every_peer(case):
    """EnvPool is built last, as a fork must not copy a process that has its threads."""
    frameworks = [contender for name in FRAMEWORKS for contender in framework(name, case)]
    return [*gymnasiums(case), *frameworks, peer("EnvPool", partial(envpool, case))]
