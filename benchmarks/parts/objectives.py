"""Each algorithm's loss twice on the same plain networks and batch: from `briskrl.losses`, and TorchRL's module.

Each function returns `(ours, theirs)`. Both give a dict of scalar losses under TorchRL's names. A target network
starts equal to its original, so ours runs the original without gradient, which is the same work.
"""

import copy
import math
from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import torch
from tensordict import TensorDict
from tensordict.nn import AddStateIndependentNormalScale, TensorDictModule
from torch import nn
from torchrl import modules, objectives
from torchrl.data import Bounded

from benchmarks.trainers.with_torchrl import Critic, actor
from briskrl import losses
from briskrl.nn import ActionHead, SquashedGaussian, mlp

BATCH, OBS, ACTIONS, HIDDEN, GAMMA, ALPHA = 256, 17, 6, (64, 64), 0.99, 0.2
BOX, CHOICES = gym.spaces.Box(-1, 1, (ACTIONS,)), gym.spaces.Discrete(ACTIONS)
SOFT = {"loss_function": "l2", "alpha_init": ALPHA, "target_entropy": -ACTIONS}


def batch(discrete):
    obs, next_obs = torch.randn(2, BATCH, OBS)
    reward, advantage, target = torch.randn(3, BATCH)
    action = torch.randint(ACTIONS, (BATCH,)) if discrete else 1.8 * torch.rand(BATCH, ACTIONS) - 0.9
    terminated = torch.rand(BATCH) < 0.1
    return SimpleNamespace(
        obs=obs,
        action=action,
        reward=reward,
        next_obs=next_obs,
        terminated=terminated,
        discount=GAMMA * ~terminated,
        log_prob=0.2 * torch.randn(BATCH) - math.log(ACTIONS),
        advantage=advantage,
        target=target,
    )


def on(x, module):
    """TorchRL's loss `module` on the batch `x`."""
    ends = x.terminated[:, None]
    after = {"observation": x.next_obs, "reward": x.reward[:, None], "done": ends, "terminated": ends}
    fields = {"observation": x.obs, "action": x.action, "next": after, "action_log_prob": x.log_prob}
    data = TensorDict(
        fields | {"advantage": x.advantage[:, None], "value_target": x.target[:, None]}, [BATCH]
    )
    return lambda: {name: loss for name, loss in module(data).items() if name.startswith("loss")}


def network(outputs, inputs=OBS):
    return mlp(inputs, HIDDEN, outputs, "relu")


def operator(layers):
    return modules.ValueOperator(layers, ["observation", "action"][: 1 + isinstance(layers, Critic)])


class Critics:
    """`frozen` are copies that pass a gradient to the action and take none themselves, as TorchRL's do."""

    def __init__(self, count, make=lambda: Critic(network(1, OBS + ACTIONS))):
        self.learning = [make() for _ in range(count)]
        self.frozen = [copy.deepcopy(critic).requires_grad_(False) for critic in self.learning]

    def operators(self):
        return [operator(copy.deepcopy(critic)) for critic in self.learning]


def values(critics, *inputs):
    return torch.stack([critic(*inputs) for critic in critics]).squeeze(2)


def td_loss(q, x, next_value):
    """Summed over the critics."""
    target = losses.td_target(x.reward, x.discount, next_value)
    return losses.squared_error(q, target.expand_as(q)).mean() * len(q)


class Gaussian(nn.Module):
    """Outputs as TorchRL's `loc` and `scale`."""

    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    def forward(self, obs):
        mean, log_std = self.layers(obs).chunk(2, -1)
        return mean, log_std.clip(-20, 2).exp()


def squashed_policy():
    """A function from observations to actions and their log-probabilities, and TorchRL's actor."""
    layers, head = network(2 * ACTIONS), SquashedGaussian(BOX)

    def draw(obs, *count):
        return head.sample(layers(obs), torch.randn(*count, BATCH, ACTIONS))

    return draw, actor(
        Gaussian(layers), ["loc", "scale"], modules.TanhNormal, spec=Bounded(-1, 1, (ACTIONS,))
    )


def on_policy(clipped):
    x, policy, critic, head = batch(True), network(ACTIONS), network(1), ActionHead(CHOICES)
    sample = (x.action[:, None],)

    def ours():
        outputs = policy(x.obs)
        log_prob = head.log_prob(outputs, sample)
        if clipped:
            objective = losses.clipped_surrogate(log_prob - x.log_prob, x.advantage, 0.2)
        else:
            objective = losses.policy_gradient(log_prob, x.advantage)
        return {
            "loss_objective": objective.mean(),
            "loss_critic": 0.5 * losses.squared_error(critic(x.obs).squeeze(1), x.target).mean(),
            "loss_entropy": -0.01 * head.entropy(outputs).mean(),
        }

    kind = partial(objectives.ClipPPOLoss, log_explained_variance=False) if clipped else objectives.A2CLoss
    drawing = actor(policy, ["logits"], torch.distributions.Categorical, return_log_prob=True)
    options = {"entropy_coeff": 0.01, "critic_coeff": 0.5, "loss_critic_type": "l2", "functional": False}
    return ours, on(x, kind(drawing, operator(critic), **options))


def dqn():
    x, model = batch(True), network(ACTIONS)

    def ours():
        with torch.no_grad():
            target = losses.td_target(x.reward, x.discount, model(x.next_obs).amax(1))
        return {"loss": losses.huber_error(model(x.obs).gather(1, x.action[:, None])[:, 0], target).mean()}

    greedy = modules.QValueActor(model, in_keys=["observation"], action_space="categorical")
    return ours, on(x, objectives.DQNLoss(greedy, loss_function="smooth_l1", action_space="categorical"))


def rainbow():
    x, support, rows = batch(True), torch.linspace(-10, 10, 51), torch.arange(BATCH)
    model = nn.Sequential(network(len(support) * ACTIONS), nn.Unflatten(-1, (len(support), ACTIONS)))

    def ours():
        with torch.no_grad():
            best = (support @ model(x.next_obs).softmax(1)).argmax(1)
            next_probs = model(x.next_obs)[rows, :, best].softmax(1)
            target = losses.categorical_target(x.reward, x.discount, next_probs, support)
        return {"loss": losses.cross_entropy(model(x.obs)[rows, :, x.action], target).mean()}

    greedy = modules.DistributionalQValueActor(model, support, action_space="categorical")
    return ours, on(x, objectives.DistributionalDQNLoss(greedy, gamma=GAMMA))


def deterministic(twin):
    x, policy, critics = batch(False), nn.Sequential(network(ACTIONS), nn.Tanh()), Critics(1 + twin)

    def ours():
        with torch.no_grad():
            action = policy(x.next_obs)
            if twin:
                action = (action + (0.2 * torch.randn_like(action)).clamp(-0.5, 0.5)).clamp(-1, 1)
            next_value = values(critics.frozen, x.next_obs, action).amin(0)
        return {
            "loss_qvalue" if twin else "loss_value": td_loss(
                values(critics.learning, x.obs, x.action), x, next_value
            ),
            "loss_actor": losses.deterministic_policy_gradient(
                critics.frozen[0](x.obs, policy(x.obs))
            ).mean(),
        }

    acting = modules.Actor(policy, ["observation"])
    if twin:
        return ours, on(
            x, objectives.TD3Loss(acting, critics.operators(), bounds=(-1, 1), loss_function="l2")
        )
    return ours, on(x, objectives.DDPGLoss(acting, critics.operators()[0], delay_actor=True))


def soft_actor(x, draw, critics, combine):
    """A function that gives the losses of the policy and of its temperature."""
    log_alpha = torch.tensor(math.log(ALPHA), requires_grad=True)

    def both():
        action, log_prob = draw(x.obs)
        q = combine(values(critics.frozen, x.obs, action), 0)
        return {
            "loss_actor": losses.soft_policy_loss(q, log_prob, ALPHA).mean(),
            "loss_alpha": losses.temperature_loss(log_alpha, -log_prob.detach().mean(), -ACTIONS),
        }

    return both


def soft(count):
    """SAC with two critics, and REDQ with more."""
    x, (draw, drawing), critics = batch(False), squashed_policy(), Critics(count)
    actor_losses = soft_actor(x, draw, critics, torch.amin if count == 2 else torch.mean)

    def ours():
        with torch.no_grad():
            action, log_prob = draw(x.next_obs)
            chosen = [critics.frozen[i] for i in torch.randperm(count)[:2]]
            next_value = losses.soft_value(values(chosen, x.next_obs, action).amin(0), log_prob, ALPHA)
        loss = td_loss(values(critics.learning, x.obs, x.action), x, next_value)
        return {"loss_qvalue": loss if count == 2 else loss / count} | actor_losses()

    kind = objectives.SACLoss if count == 2 else objectives.REDQLoss
    return ours, on(x, kind(drawing, critics.operators(), num_qvalue_nets=count, **SOFT))


def discrete_sac():
    x, policy, critics = batch(True), network(ACTIONS), Critics(2, partial(network, ACTIONS))
    log_alpha, taken = (
        torch.tensor(math.log(ALPHA), requires_grad=True),
        x.action[None, :, None].expand(2, -1, 1),
    )

    def ours():
        with torch.no_grad():
            next_q = values(critics.frozen, x.next_obs).amin(0)
            next_value = losses.discrete_soft_value(next_q, policy(x.next_obs).log_softmax(1), ALPHA)
        q, log_probs = values(critics.learning, x.obs), policy(x.obs).log_softmax(1)
        entropy = torch.special.entr(log_probs.detach().exp()).sum(1).mean()
        return {
            "loss_qvalue": td_loss(q.gather(2, taken).squeeze(2), x, next_value),
            "loss_actor": losses.discrete_soft_policy_loss(q.detach().amin(0), log_probs, ALPHA).mean(),
            "loss_alpha": losses.temperature_loss(log_alpha, entropy, -ACTIONS),
        }

    drawing = actor(policy, ["logits"], torch.distributions.Categorical)
    valuing = [
        TensorDictModule(copy.deepcopy(q), ["observation"], ["action_value"]) for q in critics.learning
    ]
    options = {"action_space": "categorical", "num_actions": ACTIONS}
    return ours, on(x, objectives.DiscreteSACLoss(drawing, valuing, **options, **SOFT))


def cql():
    x, (draw, drawing), critics, draws = batch(False), squashed_policy(), Critics(2), 10
    actor_losses = soft_actor(x, draw, critics, torch.amin)

    def ours():
        with torch.no_grad():
            (own, own_density), (later, later_density) = draw(x.obs, draws), draw(x.next_obs, draws)
            uniform_density = torch.full_like(own_density, -ACTIONS * math.log(2))
            log_density = torch.cat([own_density, later_density, uniform_density])
            actions = torch.cat([x.action[None], own, later, 2 * torch.rand_like(own) - 1])
            next_value = values(critics.frozen, x.next_obs, later[0]).amin(0)
        q = values(critics.learning, x.obs.repeat(len(actions), 1), actions.flatten(0, 1)).view(2, -1, BATCH)
        penalty = sum(losses.conservative_penalty(each[0], each[1:], log_density).mean() for each in q)
        return {"loss_qvalue": td_loss(q[:, 0], x, next_value), "loss_cql": penalty} | actor_losses()

    module = objectives.CQLLoss(drawing, critics.operators(), num_random=draws, **SOFT)
    module.actor_bc_loss = lambda data: (torch.zeros(()), {})  # a term that ours does not have
    return ours, on(x, module)


def iql():
    x, policy, value, critics, head = batch(False), network(ACTIONS), network(1), Critics(2), ActionHead(BOX)

    def ours():
        with torch.no_grad():
            next_value, q = value(x.next_obs).squeeze(1), values(critics.frozen, x.obs, x.action).amin(0)
        v, log_prob = value(x.obs).squeeze(1), head.log_prob(policy(x.obs), (x.action,))
        return {
            "loss_qvalue": td_loss(values(critics.learning, x.obs, x.action), x, next_value),
            "loss_value": losses.expectile_error(v, q, 0.7).mean(),
            "loss_actor": losses.advantage_weighted(log_prob, q - v.detach(), 3).mean(),
        }

    gaussian = nn.Sequential(policy, AddStateIndependentNormalScale(ACTIONS))
    drawing = actor(gaussian, ["loc", "scale"], modules.IndependentNormal)
    options = {"loss_function": "l2", "temperature": 3, "expectile": 0.7}
    return ours, on(x, objectives.IQLLoss(drawing, critics.operators(), operator(value), **options))


# With each, how far the two sides may differ: they draw their own noise, and REDQ its own critics.
PAIRS = {
    "PPO": (partial(on_policy, clipped=True), 1e-4),
    "A2C and REINFORCE": (partial(on_policy, clipped=False), 1e-4),
    "DQN": (dqn, 1e-4),
    "Rainbow": (rainbow, 1e-4),
    "DDPG": (partial(deterministic, twin=False), 1e-4),
    "TD3": (partial(deterministic, twin=True), 0.01),
    "SAC": (partial(soft, 2), 0.05),
    "REDQ": (partial(soft, 10), 0.2),
    "Discrete SAC": (discrete_sac, 0.01),
    "CQL": (cql, 0.05),
    "IQL": (iql, 1e-4),
}


def checked(name):
    """`(ours, theirs)`, once they have given the same losses."""
    make, tolerance = PAIRS[name]
    torch.manual_seed(0)
    ours, theirs = make()
    found, expected = ours(), theirs()
    if name == "REDQ":
        del found["loss_alpha"]  # TorchRL's has alpha in place of its logarithm
    torch.testing.assert_close(found, {key: expected[key] for key in found}, rtol=tolerance, atol=1e-5)
    return ours, theirs
