"""TorchRL's collector, replay buffer and loss modules in plain loops, with fused Adam.

`compiled` runs each whole update under `torch.compile`, as its own reference implementations do.
"""

import gymnasium as gym
import torch
from tensordict.nn import AddStateIndependentNormalScale, NormalParamExtractor, TensorDictModule
from tensordict.nn import TensorDictSequential as Sequential
from torch import nn
from torchrl import envs, logger, modules, objectives
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.objectives.value import GAE

from briskrl.nn import mlp

logger.setLevel("WARNING")


def training(stack, workload, device="cpu", compiled=False):
    settings = workload.settings
    on_policy = workload.algo == "ppo"
    env = _env(workload, settings.num_envs)
    policy, loss, after_step = {"ppo": _ppo, "dqn": _dqn, "sac": _sac}[workload.algo](workload, env, device)
    frames = settings.num_envs * (settings.rollout_steps if on_policy else 1)
    batches, update = _batches(stack, env, policy, frames, device), _update(settings, loss)
    update = torch.compile(update) if compiled else update
    learn = (_on_policy if on_policy else _off_policy)(settings, update, after_step, device)
    test_env = _env(workload, settings.eval_episodes) if settings.eval_every_steps else None

    def work():
        steps = 0
        while steps < workload.turn_steps:
            learn(batch := next(batches))
            steps += batch.numel()
        if test_env is not None:
            with torch.no_grad(), envs.set_exploration_type(envs.ExplorationType.DETERMINISTIC):
                test_env.rollout(10_000, policy, auto_cast_to_device=device != "cpu")["next", "reward"].sum()
        return steps

    return work


def _env(workload, count):
    """Around Gymnasium's vector environment, which is faster than its own `SerialEnv`."""
    if count == 1:
        return envs.GymWrapper(workload.make_env(), categorical_action_encoding=True)
    vector = gym.vector.SyncVectorEnv([workload.make_env] * count, autoreset_mode="SameStep")
    return envs.GymWrapper(vector, categorical_action_encoding=True)


def _batches(stack, env, policy, frames, device="cpu"):
    collector = Collector(
        env,
        policy,
        frames_per_batch=frames,
        policy_device=None if device == "cpu" else device,
        return_same_td=True,
        track_traj_ids=False,
        trust_policy=True,
        auto_register_policy_transforms=False,
    )
    stack.callback(collector.shutdown)
    return iter(collector)


def _update(settings, loss):
    weights = list(loss.parameters())
    optimizer = torch.optim.Adam(weights, settings.lr, fused=True)

    def update(batch):
        optimizer.zero_grad()
        sum(value for name, value in loss(batch).items() if name.startswith("loss")).backward()
        if settings.max_grad_norm:
            nn.utils.clip_grad_norm_(weights, settings.max_grad_norm, foreach=True)
        optimizer.step()

    return update


def _on_policy(settings, update, estimate, device):
    def learn(batch):
        with torch.no_grad():
            batch = estimate(batch.to(device).copy())
        rows = batch.select("observation", "action", "action_log_prob", "advantage", "value_target").reshape(
            -1
        )
        for _ in range(settings.epochs):
            for chosen in torch.randperm(len(rows)).split(settings.minibatch_size):
                update(rows[chosen])

    return learn


def _off_policy(settings, update, target, device):
    storage = LazyTensorStorage(settings.buffer_size, device=device)
    buffer = ReplayBuffer(storage=storage, batch_size=settings.batch_size)
    after = [("next", key) for key in ("observation", "reward", "done", "terminated")]

    def learn(batch):
        buffer.extend(batch.select("observation", "action", *after))
        if len(buffer) > settings.warmup_steps:
            update(buffer.sample())
            target.step()

    return learn


def _mlp(workload, inputs, outputs, device):
    return mlp(inputs, workload.settings.hidden, outputs, workload.settings.activation).to(device)


class Critic(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    def forward(self, obs, action):
        return self.layers(torch.cat([obs, action], -1))


def actor(layers, names, distribution, **options):
    """A policy that draws from `distribution`, whose parameters, called `names`, `layers` give."""
    module = TensorDictModule(layers, ["observation"], names)
    return modules.ProbabilisticActor(module, names, distribution_class=distribution, **options)


def _ppo(workload, env, device):
    settings, (inputs, actions) = workload.settings, workload.sizes()
    layers = _mlp(workload, inputs, actions, device)
    if workload.spaces()[1].shape:
        layers = nn.Sequential(layers, AddStateIndependentNormalScale(actions).to(device))
        policy = actor(layers, ["loc", "scale"], modules.IndependentNormal, return_log_prob=True)
    else:
        policy = actor(layers, ["logits"], torch.distributions.Categorical, return_log_prob=True)
    critic = modules.ValueOperator(_mlp(workload, inputs, 1, device), ["observation"])
    loss = objectives.ClipPPOLoss(
        policy,
        critic,
        clip_epsilon=settings.clip,
        entropy_bonus=False,
        critic_coeff=settings.value_weight,
        loss_critic_type="l2",
        log_explained_variance=False,
        functional=False,
    )
    estimate = GAE(
        gamma=settings.gamma, lmbda=settings.lam, value_network=critic, average_gae=True, device=device
    )
    return policy, loss, estimate


def _dqn(workload, env, device):
    settings, spec = workload.settings, env.action_spec.to(device)
    values = modules.QValueActor(
        _mlp(workload, *workload.sizes(), device), in_keys=["observation"], spec=spec
    )
    epsilon = settings.epsilon_end
    explore = modules.EGreedyModule(spec, eps_init=epsilon, eps_end=epsilon, device=device)
    loss = objectives.DQNLoss(values, loss_function="smooth_l1", action_space="categorical")
    loss.make_value_estimator(gamma=settings.gamma, device=device)
    target = objectives.HardUpdate(loss, value_network_update_interval=settings.target_every_updates)
    return Sequential(values, explore), loss, target


def _sac(workload, env, device):
    settings, spec, (inputs, actions) = workload.settings, env.action_spec.to(device), workload.sizes()
    layers = nn.Sequential(_mlp(workload, inputs, 2 * actions, device), NormalParamExtractor())
    bounds = {"low": spec.space.low, "high": spec.space.high}
    policy = actor(layers, ["loc", "scale"], modules.TanhNormal, distribution_kwargs=bounds)
    critic = modules.ValueOperator(
        Critic(_mlp(workload, inputs + actions, 1, device)), ["observation", "action"]
    )
    loss = objectives.SACLoss(policy, critic, loss_function="l2", target_entropy=-actions)
    loss.make_value_estimator(gamma=settings.gamma, device=device)
    return policy, loss, objectives.SoftUpdate(loss, tau=settings.tau)
