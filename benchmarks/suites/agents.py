"""PettingZoo environments: collecting against the limit, and MAPPO against TorchRL's and the simulator's own time."""

from functools import partial

from benchmarks import steppers
from benchmarks.rounds import open_run, rounds
from benchmarks.steppers import Case, limit, own
from benchmarks.tables import Row, Table, Turn, bound, ours, peer
from briskrl.algos import PPOSettings
from briskrl.diagnostics.limit import Limit
from briskrl.envs.sources import resolve
from briskrl.training import presets

SPREAD = Case("mpe2.simple_spread_v4:parallel_env")
CONNECT_FOUR = Case("pettingzoo.classic.connect_four.connect_four:env")
SETTINGS = presets.PRESETS["ppo"]["mpe"] | {"device": "cpu"}


def collecting(name, case):
    return Row(name, [ours("`Collector`", partial(steppers.collector, case)), limit(case)])


def with_state():
    """Builds a copy whose every step and reset also computes `state()`, as those of MAPPO must."""
    env = resolve(SPREAD.env)()
    step, reset = env.step, env.reset
    env.step = lambda actions: (step(actions), env.state())[0]
    env.reset = lambda **options: (reset(**options), env.state())[0]
    return env


def simulator(stack):
    processes = own(stack, Limit(Case(with_state).factories()))
    processes.rate(0)
    return Turn(processes.rate)


def briskrl_mappo(stack):
    return rounds(open_run(stack, "ppo", SPREAD.env, **SETTINGS))


def torchrl_mappo(kind, stack):
    from benchmarks.trainers import with_torchrl_mappo

    return with_torchrl_mappo.training(stack, resolve(SPREAD.env), PPOSettings(**SETTINGS), kind)


TABLES = [
    Table(
        "agents-collecting",
        "Collecting from PettingZoo",
        """Each row has eight copies of the environment, with a plain function as the policy. The limit steps the
PettingZoo environments directly, and writes each agent's observation once. A step of Connect Four is one move.""",
        [
            collecting("`simple_spread_v4`, parallel", SPREAD),
            collecting("Connect Four, turn-based", CONNECT_FOUR),
        ],
        seconds=0.5,
        repeats=9,
    ),
    Table(
        "agents-training",
        "MAPPO",
        """PPO trains three agents that share a policy, with its preset for `simple_spread_v4`: rollouts of 8
environments x 128 steps, 6 epochs of 12 minibatches, and 128x128 networks. The critic also sees `state()`. The
simulator's column is the limit, with a call of `state()` at each step.""",
        [
            Row(
                "`simple_spread_v4`",
                [
                    ours("briskrl", briskrl_mappo),
                    bound("the simulator", simulator),
                    *(
                        peer("TorchRL", partial(torchrl_mappo, kind), f"`{kind}Env`")
                        for kind in ("Serial", "Parallel")
                    ),
                ],
            )
        ],
        seconds=0.5,
        repeats=7,
    ),
]
