"""Tianshou's collector and algorithms in a bare loop, which spares it its trainer's bookkeeping. Adam is fused."""

import torch
from tianshou.algorithm import DQN, PPO, SAC
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.modelfree.reinforce import DiscreteActorPolicy, ProbabilisticActorPolicy
from tianshou.algorithm.modelfree.sac import AutoAlpha, SACPolicy
from tianshou.algorithm.optim import TorchOptimizerFactory
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv
from tianshou.utils.net.common import Net
from tianshou.utils.net.continuous import ContinuousActorProbabilistic, ContinuousCritic
from tianshou.utils.net.discrete import DiscreteActor, DiscreteCritic
from tianshou.utils.torch_utils import policy_within_training_step
from torch.distributions import Independent, Normal


def training(stack, workload, device="cpu"):
    settings = workload.settings
    algorithm = {"ppo": _ppo, "dqn": _dqn, "sac": _sac}[workload.algo](workload, device)
    do_round = (_on_policy if workload.algo == "ppo" else _off_policy)(workload, algorithm)
    tester = (
        _collector(workload, algorithm, settings.eval_episodes, 10_000) if settings.eval_every_steps else None
    )

    def work():
        steps = 0
        with policy_within_training_step(algorithm.policy):
            while steps < workload.turn_steps:
                steps += do_round()
        if tester:
            tester.collect(n_episode=settings.eval_episodes, reset_before_collect=True)
        return steps

    return work


def _collector(workload, algorithm, count, size):
    envs = DummyVectorEnv([workload.make_env] * count)
    collector = Collector(algorithm, envs, VectorReplayBuffer(size, count), exploration_noise=True)
    collector.reset()
    return collector


def _on_policy(workload, algorithm):
    settings = workload.settings
    steps = settings.num_envs * settings.rollout_steps
    collector = _collector(workload, algorithm, settings.num_envs, steps)

    def do_round():
        collector.collect(n_step=steps)
        algorithm.update(collector.buffer, settings.minibatch_size, settings.epochs)
        collector.reset_buffer(keep_statistics=True)
        return steps

    return do_round


def _off_policy(workload, algorithm):
    settings = workload.settings
    collector = _collector(workload, algorithm, 1, settings.buffer_size)

    def do_round():
        collector.collect(n_step=1)
        if len(collector.buffer) > settings.warmup_steps:
            algorithm.update(collector.buffer, settings.batch_size)
        return 1

    return do_round


def _net(workload, **options):
    activation = torch.nn.Tanh if workload.settings.activation == "tanh" else torch.nn.ReLU
    return Net(
        state_shape=workload.sizes()[0],
        hidden_sizes=workload.settings.hidden,
        activation=activation,
        **options,
    )


def _adam(settings):
    return TorchOptimizerFactory(torch.optim.Adam, lr=settings.lr, fused=True)


def _ppo(workload, device):
    settings, space, actions = workload.settings, workload.spaces()[1], workload.sizes()[1]
    if space.shape:
        actor = ContinuousActorProbabilistic(
            preprocess_net=_net(workload), action_shape=actions, unbounded=True
        )
        policy = ProbabilisticActorPolicy(
            actor=actor,
            dist_fn=lambda outputs: Independent(Normal(*outputs), 1),
            deterministic_eval=True,
            action_space=space,
            action_scaling=False,
        )
    else:
        actor = DiscreteActor(preprocess_net=_net(workload), action_shape=actions, softmax_output=False)
        policy = DiscreteActorPolicy(actor=actor, deterministic_eval=True, action_space=space)
    return PPO(
        policy=policy.to(device),
        critic=DiscreteCritic(preprocess_net=_net(workload)).to(device),
        optim=_adam(settings),
        eps_clip=settings.clip,
        vf_coef=settings.value_weight,
        ent_coef=settings.entropy_weight,
        max_grad_norm=settings.max_grad_norm,
        gae_lambda=settings.lam,
        gamma=settings.gamma,
        max_batchsize=settings.num_envs * settings.rollout_steps,
    )


def _dqn(workload, device):
    settings = workload.settings
    policy = DiscreteQLearningPolicy(
        model=_net(workload, action_shape=workload.sizes()[1]).to(device),
        action_space=workload.spaces()[1],
        eps_training=settings.epsilon_end,
    )
    algorithm = DQN(
        policy=policy,
        optim=_adam(settings),
        gamma=settings.gamma,
        target_update_freq=settings.target_every_updates,
        is_double=False,
        huber_loss_delta=1.0,
    )
    # Its DQN takes no argument for clipping.
    algorithm.optim = DQN.Optimizer(
        _adam(settings).create_instances(policy)[0], policy, settings.max_grad_norm
    )
    return algorithm


def _sac(workload, device):
    settings, actions = workload.settings, workload.sizes()[1]
    actor = ContinuousActorProbabilistic(
        preprocess_net=_net(workload), action_shape=actions, unbounded=True, conditioned_sigma=True
    )
    critic, critic2 = (
        ContinuousCritic(preprocess_net=_net(workload, action_shape=actions, concat=True)).to(device)
        for _ in range(2)
    )
    return SAC(
        policy=SACPolicy(actor=actor.to(device), action_space=workload.spaces()[1]),
        policy_optim=_adam(settings),
        critic=critic,
        critic2=critic2,
        critic_optim=_adam(settings),
        tau=settings.tau,
        gamma=settings.gamma,
        alpha=AutoAlpha(-actions, 0.0, _adam(settings)).to(device),
    )
