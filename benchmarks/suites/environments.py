"""Collecting, against the limit and every peer."""

from functools import partial

import gymnasium as gym

import briskrl
from benchmarks import steppers
from benchmarks.steppers import BREAKOUT, CARTPOLE, CHEETAH, HAND, PENDULUM, PONG, Case, limit, own
from benchmarks.tables import NotRun, Row, Table, Turn, bound, cuda, ours, peer
from benchmarks.timing import rate
from briskrl.diagnostics.limit import STEPS
from briskrl.diagnostics.speed import collecting, rollouts, stepping

SIX = [CARTPOLE, PENDULUM, CHEETAH, HAND, BREAKOUT, PONG]
HEADLINES = {CARTPOLE: "CartPole", CHEETAH: "HalfCheetah", PONG: "Pong"}
CPP = (
    "EnvPool does not run Gymnasium's environment. It runs its own rewrite in C++ on threads, so it can even pass the "
    "limit. If EnvPool has your environment, you can pass its vector environment to `Collector`."
)


def collector(case, name="`Collector`", **options):
    return ours(name, partial(steppers.collector, case, **options))


def against_all(case):
    contenders = [collector(case), limit(case), *steppers.every_peer(case)]
    usual = case.env in HEADLINES
    headline = f"Collecting {HEADLINES[case.env]}" if usual else ""
    repeats = 9 if usual else 5
    return Row(
        case.name, contenders, quick=usual, headline=headline, repeats=repeats, myosuite=case.env == HAND
    )


def at_size(case):
    dear = case.env in (HAND, BREAKOUT, PONG)
    # A turn is at least one rollout, which takes seconds with 64 dear environments.
    repeats = {1: 5, 4: 5, 8: 9}.get(case.num_envs, 3) if dear else 9
    contenders = [collector(case), limit(case), *steppers.gymnasiums(case)]
    quick = case.num_envs == 8 or (case.env == CARTPOLE and case.num_envs in (1, 64))
    return Row(case.name, contenders, quick=quick, repeats=repeats, myosuite=case.env == HAND)


def layouts(case):
    contenders = [
        collector(case),
        limit(case),
        collector(case, "`copy=True`", copy=True),
        collector(case, "`steps=10`", steps=10),
        collector(case, "`workers=0`", workers=0),
        collector(case, "`workers=8`", workers=8),
        ours("`make_vec`", partial(steppers.make_vec, case)),
    ]
    return Row(case.name, contenders, quick=case.env == CHEETAH)


class Remarks(gym.Wrapper):
    """A short string in every info, and a new one each time: the hardest case."""

    count = 0

    def step(self, action):
        *outcome, _ = self.env.step(action)
        self.count += 1
        return *outcome, {"remark": f"step{self.count}"}


def described(env):
    space = gym.spaces.Dict(state=env.observation_space, text=gym.spaces.Text(8))
    return gym.wrappers.TransformObservation(
        env, lambda obs: {"state": obs, "text": "up" if obs[0] > 0 else "down"}, space
    )


def with_data(name, case, *more, quick=False):
    return Row(name, [collector(case), limit(case), *steppers.gymnasiums(case), *more], quick=quick)


TRANSFORMS = (
    gym.wrappers.NormalizeObservation,
    partial(gym.wrappers.ClipReward, min_reward=-1, max_reward=1),
    partial(gym.wrappers.FrameStackObservation, stack_size=4),
)
PREPROCESSED = Case(PONG, wrappers=(briskrl.wrappers.atari,))


def legacy_envs(kind):
    import gym as legacy

    steppers.forking()
    makers = [partial(legacy.make, CHEETAH, disable_env_checker=True)] * 8
    return getattr(legacy.vector, f"{kind}VectorEnv")(makers)


def gymnasium_envs(kind, **options):
    return steppers.gymnasium_envs(kind, Case(CHEETAH).factories(), **options)


def foreign(name, make, quick=False):
    shared = {}  # one instance for both: two EnvPools differ by where their threads land

    def collected(stack):
        shared["envs"] = own(stack, make())
        shared["collector"] = steppers.open_collector(shared["envs"], stack)
        return collecting(shared["collector"])

    def bare(stack):
        if "collector" not in shared:
            raise NotRun("the environments could not be collected from")
        return stepping(shared["envs"], shared["collector"].action_space)

    return Row(name, [ours("under `Collector`", collected), bound("bare stepping", bare)], quick=quick)


def in_framework(name, adapt):
    case, drive = Case(PONG), steppers.FRAMEWORKS[name][0]
    pool = ours("our pool", partial(drive, lambda: adapt(briskrl.make_vec(case.factories()))))
    theirs = [peer("its own", one.build, one.variant) for one in steppers.framework(name, case)]
    return Row(name, [pool, *theirs], quick=False)


def mlp(device):
    from torch import nn

    class Greedy(nn.Sequential):
        def forward(self, obs):
            return super().forward(obs).argmax(-1)

    return Greedy(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 2)).to(device)


def ppo_policy(device, env=CARTPOLE):
    # With a preset's smaller deviation, HalfCheetah itself takes longer to simulate than in the limit.
    options = {"hidden": (64, 64), "activation": "tanh", "layer_norm": False, "normalize_obs": True}
    options |= {"log_std": 0.0} if env != CARTPOLE else {}
    options |= {"num_envs": 8, "rollout_steps": 32, "workers": 0, "eval_every_steps": 0}
    return briskrl.train("ppo", env, steps=1, seed=0, device=device, progress=False, **options).policy


def acting(case):
    def driven(make_policy, stack):
        return rollouts(steppers.open_collector(case.factories(), stack, policy=make_policy()))

    contenders = [
        ours("PPO's policy", partial(driven, partial(ppo_policy, "cpu", case.env))),
        limit(case),
        collector(case, "a random function"),
        ours("`policy=None`", partial(driven, lambda: None)),
        peer("EnvPool", partial(steppers.envpool, case)),
    ]
    return Row(case.name, contenders)


def with_policy(name, make, device=lambda: "cpu"):
    def vector_steps(stack, drive=rollouts, policy=None):
        work = drive(steppers.open_collector(CARTPOLE, stack, policy=policy, num_envs=8))
        return lambda: work() / 8

    def forward(stack):
        import torch

        network, obs = mlp(device()), torch.ones(8, 4, device=device())

        @torch.inference_mode()
        def work():
            for _ in range(STEPS):
                network(obs).cpu()
            return STEPS

        return work

    def plus_forward(drive, stack):
        parts = forward(stack), vector_steps(stack, drive)
        return Turn(lambda seconds: sum(1e6 / rate(part, seconds) for part in parts))

    def costs(us, startup_s):
        return {
            f"Cost against {name}": f"{us['with the policy'] / us[f'{name} + forward']:.2f}x"
            for name in random
        }

    random = {"a function": collecting, "`None`": rollouts}
    contenders = [
        ours("with the policy", lambda stack: vector_steps(stack, policy=make(device()))),
        *(bound(f"{name} + forward", partial(plus_forward, drive)) for name, drive in random.items()),
        bound("forward alone", forward),
    ]
    return Row(name, contenders, derive=costs)


TABLES = [
    Table(
        "peers",
        "Against every peer",
        "Gymnasium, Stable-Baselines3 and EnvPool only step, and store nothing. Tianshou and TorchRL run their "
        "collectors, 16 steps at a time, with their checks off; TorchRL also over Gymnasium's two vector "
        "environments, without infos. EnvPool steps in its synchronous mode, with "
        "Atari's screens and frame skips set to Gymnasium's.",
        [against_all(Case(env)) for env in SIX],
        seconds=0.06,
        reasons={("*", "EnvPool"): CPP},
    ),
    Table(
        "acting",
        "With PPO's policy",
        "PPO's policy normalises each observation, passes it through two layers of 64 tanh units, draws an action "
        "and records what the update needs. It has `log_std=0`, with which HalfCheetah takes as long to simulate as "
        "with the limit's uniform actions. The random function is called at every step. With `policy=None`, the "
        "actions of a whole rollout are drawn beforehand. The limit and EnvPool only step, and run no policy.",
        [acting(Case(env)) for env in (CARTPOLE, PENDULUM, CHEETAH)],
        seconds=0.1,
        repeats=21,
        reasons={("*", "EnvPool"): CPP},
        whole=True,
    ),
    Table(
        "sizes",
        "From 1 to 64 environments",
        "Each row names the environment and the number of copies. Actions are random.",
        [at_size(Case(env, n)) for env in SIX for n in (1, 4, 8, 16, 32, 64)],
        seconds=0.05,
    ),
    Table(
        "layouts",
        "The collector's options",
        """Each column differs from the default `Collector` in one option. The `copy=True` column drops each rollout
when the next one arrives. A loop that keeps more than two rollouts also pays for a copy of the observations.""",
        [layouts(Case(env)) for env in (CARTPOLE, CHEETAH, PONG)],
        seconds=0.06,
        repeats=7,
    ),
    Table(
        "data",
        "Transforms, pixels and text",
        """Each row has eight environments. The three transforms are Gymnasium's `NormalizeObservation`,
`ClipReward` and `FrameStackObservation`. The limit runs the same wrappers.""",
        [
            with_data("HalfCheetah, three transforms", Case(CHEETAH, wrappers=TRANSFORMS), quick=True),
            with_data("Pong, RAM for pixels", Case(PONG, kwargs={"obs_type": "ram"})),
            with_data(
                "Pong, `wrappers.atari`",
                PREPROCESSED,
                peer("EnvPool", partial(steppers.envpool, PREPROCESSED)),
            ),
            with_data(
                "Pendulum, a new string in every info", Case(PENDULUM, wrappers=(Remarks,)), quick=True
            ),
            with_data("Pendulum, text in the observation", Case(PENDULUM, wrappers=(described,))),
        ],
        seconds=0.06,
        repeats=7,
        reasons={
            ("*", "EnvPool"): CPP,
            (
                "*text in the observation",
                "Gymnasium",
            ): "Text cannot be kept in shared memory, so it is sent through a pipe at every step. "
            "With a simulator this cheap, that takes as much time as the second core saves.",
        },
    ),
    Table(
        "policy",
        "With a network as the policy",
        "The time of one step of 8 CartPoles under a 64x64 MLP, against a random policy's step plus a bare forward "
        "pass of such a network in torch. The random policy is a function that is called at every step, or `None`, "
        "with which the processes do not wait for each other within a rollout.",
        [
            with_policy("`torch.nn.Module`", mlp),
            with_policy("PPO's policy", ppo_policy),
            with_policy("PPO's policy on CUDA", ppo_policy, cuda),
        ],
        unit="µs",
        seconds=0.04,
        repeats=21,
    ),
    Table(
        "foreign",
        "Other libraries' vector environments under `Collector`",
        """`Collector` drives eight HalfCheetahs in another library's vector environment. Bare stepping calls `step`
on the same object, and stores nothing.""",
        [
            foreign("Gymnasium `AsyncVectorEnv`", partial(gymnasium_envs, "Async"), quick=True),
            foreign("Gymnasium `SyncVectorEnv`", partial(gymnasium_envs, "Sync"), quick=True),
            foreign("The same, same-step resets", partial(gymnasium_envs, "Sync", autoreset_mode="SameStep")),
            foreign("gym 0.26 `AsyncVectorEnv`", partial(legacy_envs, "Async")),
            foreign("gym 0.26 `SyncVectorEnv`", partial(legacy_envs, "Sync"), quick=True),
            foreign("EnvPool", partial(steppers.envpool_envs, Case(CHEETAH)), quick=True),
        ],
        seconds=0.06,
        repeats=9,
    ),
    Table(
        "frameworks",
        "briskrl's vector environment inside other libraries",
        """Each library steps eight Pongs with random actions, first in its own vector environment and then in
briskrl's, through `as_sb3`, `as_tianshou` or `as_torchrl`.""",
        [
            in_framework("Stable-Baselines3", lambda envs: briskrl.as_sb3(envs)),
            in_framework("Tianshou", lambda envs: briskrl.as_tianshou(envs)),
            in_framework("TorchRL", lambda envs: briskrl.as_torchrl(envs)),
        ],
        repeats=7,
        default=False,
    ),
]
