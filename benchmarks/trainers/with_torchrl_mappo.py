"""TorchRL's MAPPO, as in its multi-agent tutorial, with the networks and the sizes of ours."""

import torch
from tensordict.nn import TensorDictModule
from torchrl import envs, modules, objectives

from benchmarks.steppers import forking
from benchmarks.trainers.with_torchrl import _batches, _update
from briskrl.nn import mlp


class Critic(torch.nn.Module):
    """A value for each agent, from its observation and the state."""

    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    def forward(self, obs, state):
        return self.layers(torch.cat([obs, state.unsqueeze(-2).expand(*obs.shape[:-1], -1)], -1))


def training(stack, factory, settings, kind):
    """`kind` is "Serial" or "Parallel"."""
    sample, group = factory(), "agent"
    name = sample.possible_agents[0]
    inputs, actions = sample.observation_space(name).shape[0], sample.action_space(name).n
    forking()
    env = getattr(envs, f"{kind}Env")(
        settings.num_envs,
        lambda: envs.PettingZooWrapper(
            factory(), return_state=True, categorical_actions=True, use_mask=False
        ),
        **{"mp_start_method": "fork"} if kind == "Parallel" else {},
    )
    obs, logits, action = ((group, key) for key in ("observation", "logits", "action"))
    policy = modules.ProbabilisticActor(
        TensorDictModule(mlp(inputs, settings.hidden, actions, settings.activation), [obs], [logits]),
        in_keys={"logits": logits},
        out_keys=[action],
        distribution_class=torch.distributions.Categorical,
        return_log_prob=True,
    )
    layers = mlp(inputs + sample.state_space.shape[0], settings.hidden, 1, settings.activation)
    critic = TensorDictModule(Critic(layers), [obs, "state"], [(group, "state_value")])
    loss = objectives.ClipPPOLoss(
        policy,
        critic,
        clip_epsilon=settings.clip,
        entropy_coeff=settings.entropy_weight,
        critic_coeff=settings.value_weight,
        loss_critic_type="l2",
        log_explained_variance=False,
        functional=False,
    )
    outcomes = {key: (group, key) for key in ("reward", "done", "terminated")}
    loss.set_keys(
        action=action, value=(group, "state_value"), sample_log_prob=(group, "action_log_prob"), **outcomes
    )
    estimate = objectives.value.GAE(
        gamma=settings.gamma, lmbda=settings.lam, value_network=critic, average_gae=True
    )
    estimate.set_keys(value=(group, "state_value"), **outcomes)
    frames = settings.num_envs * settings.rollout_steps
    batches, update = _batches(stack, env, policy, frames), _update(settings, loss)
    # As many gradient steps as ours, whose minibatches count the agents' transitions.
    minibatches = frames * len(sample.possible_agents) // settings.minibatch_size

    def work():
        with torch.no_grad():
            batch = estimate(next(batches).copy())
        rows = batch.select(
            obs, action, (group, "action_log_prob"), "state", "advantage", "value_target"
        ).reshape(-1)
        for _ in range(settings.epochs):
            for chosen in torch.randperm(len(rows)).tensor_split(minibatches):
                update(rows[chosen])
        return len(rows)

    return work
