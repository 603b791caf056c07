"""What needs a CUDA device, or is made for one."""

from functools import partial
from time import perf_counter

import briskrl
from benchmarks.rounds import open_run, rounds
from benchmarks.steppers import PENDULUM, PONG
from benchmarks.tables import Row, Table, bound, cuda, ours, peer
from benchmarks.trainers import isolated
from benchmarks.trainers.entry import training
from benchmarks.trainers.workloads import ATARI_DQN, ATARI_PPO, TITLES, WORKLOADS
from briskrl.machine import usable_cores

PENDULUMS = {"steps": 4_000_000, "rollout_steps": 25, "minibatch_size": 1024, "epochs": 1}
PENDULUMS |= {"lr": 5e-3, "gamma": 0.95, "hidden": (32, 32)}
EVERY_STEP = {"workers": 0, "warmup_steps": 256, "update_every_steps": 16, "updates_per_round": 16}


def on_cuda(algo, env, stack, learning=True, **settings):
    device = cuda()
    return rounds(open_run(stack, algo, env() if callable(env) else env, device=device, **settings), learning)


def graphs(name, algo, env, **settings):
    build = partial(on_cuda, algo, env, **settings)
    contenders = [
        ours("`cuda_graphs=True`", partial(build, cuda_graphs=True)),
        bound("eager", partial(build, cuda_graphs=False)),
    ]
    return Row(name, contenders)


def overlap(each):
    num_envs = each * max(usable_cores() - 1, 1)
    build = partial(on_cuda, "ppo", PONG, learning=False, num_envs=num_envs, rollout_steps=16)
    contenders = [
        ours("both", partial(build, cuda_graphs=True, overlap=True)),
        ours("`cuda_graphs`", partial(build, cuda_graphs=True, overlap=False)),
        ours("`overlap`", partial(build, cuda_graphs=False, overlap=True)),
        bound("plain", partial(build, cuda_graphs=False, overlap=False)),
    ]
    return Row(f"{each} environments to a worker", contenders, quick=False)


def against_peers(name, workload):
    ours_with = partial(training, "with_briskrl", workload, device="cuda")
    contenders = [ours("`cuda_graphs=True`", ours_with(cuda_graphs=True)), ours("no graphs", ours_with())]
    is_atari = workload.env == PONG
    for processes in [False, True][: 1 + (is_atari and workload.settings.num_envs > 1)]:
        build = training("with_sb3", workload, 1, device="cuda", fused=True, processes=processes)
        contenders.append(peer("Stable-Baselines3 tuned", build, "subprocesses" * processes))
    if is_atari:
        contenders.insert(1, ours("graphs and float32", ours_with(cuda_graphs=True, precision="float32")))
    else:
        contenders.append(peer("rejax", isolated.training("with_rejax", workload, usable_cores(), "cuda")))
    return Row(name, contenders)


def pendulums(device, quick):
    figures = {}
    for seed in range(3):
        start, env = perf_counter(), briskrl.TorchPendulum(4096, device())
        options = {"seed": seed, "progress": False, "eval_every_steps": 0, "cuda_graphs": True}
        agent = briskrl.train("ppo", env, **options | PENDULUMS)
        figures[f"seed {seed}"] = f"{perf_counter() - start:.0f} s"
        figures[f"seed {seed}"] += f", {briskrl.evaluate(agent, PENDULUM, workers=0).mean:.0f}"
    return figures


TABLES = [
    Table(
        "cuda-training",
        "Training on CUDA against the peers",
        "The workloads are those of the CPU's tables, with every library's networks on the GPU.",
        [
            *(against_peers(TITLES[name], WORKLOADS[name]) for name in "PTS"),
            against_peers("PPO, Pong", ATARI_PPO),
            against_peers("DQN, Pong", ATARI_DQN),
        ],
        repeats=5,
        patience_s=120,
    ),
    Table(
        "graphs",
        "Training on CUDA",
        "",
        [
            graphs(
                "PPO, 4,096 torch Pendulums", "ppo", lambda: briskrl.TorchPendulum(4096, "cuda"), **PENDULUMS
            ),
            graphs("PPO, Pong, 8 x 128", "ppo", PONG),
            graphs("SAC, Pendulum, 256x256, an update a step", "sac", PENDULUM, **EVERY_STEP),
            graphs("DQN, Pong, batch 32, an update a step", "dqn", PONG, buffer_size=10_000, **EVERY_STEP),
        ],
        seconds=0.3,
        repeats=11,
    ),
    Table("overlap", "Collecting Pong on CUDA", "", [overlap(4), overlap(16)], seconds=0.3, repeats=11),
    Table(
        "pendulums",
        "PPO on 4,096 torch Pendulums",
        "The time for 4M steps, and then the return on Gymnasium's Pendulum-v1.",
        [
            Row("CPU", measure=partial(pendulums, lambda: "cpu")),
            Row("CUDA", measure=partial(pendulums, cuda)),
        ],
        patience_s=900,
        default=False,
    ),
]
