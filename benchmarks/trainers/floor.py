"""A workload's matrix products with nothing around them, as bare `torch.mm` into outputs that exist."""

import functools
from itertools import pairwise

import torch


class Layers:
    """Each method lists products of one MLP, as `(left, right, out)` in the layouts that autograd gives them."""

    def __init__(self, *widths):
        self.weights = [torch.randn(outputs, inputs) for inputs, outputs in pairwise(widths)]

    def forward(self, rows):
        return [(_rows(rows, w.shape[1]), w.T, _rows(rows, len(w), "out")) for w in self.weights]

    def to_inputs(self, rows):
        return [(_rows(rows, len(w)), w, _rows(rows, w.shape[1], "out")) for w in self.weights]

    def train(self, rows):
        to_weights = [
            (_rows(rows, len(w)).T, _rows(rows, w.shape[1]), _rows(*w.shape, "out")) for w in self.weights
        ]
        return self.forward(rows) + self.to_inputs(rows)[1:] + to_weights


@functools.cache
def _rows(rows, width, use="in"):
    """Shared between products, so that the floor misses the cache no more than it must."""
    return torch.randn(rows, width)


def products(workload):
    """Those of one turn."""
    settings, (inputs, actions) = workload.settings, workload.sizes()
    if workload.algo == "ppo":
        actor, critic = (Layers(inputs, *settings.hidden, outputs) for outputs in (actions, 1))
        rows, size = settings.num_envs * settings.rollout_steps, settings.minibatch_size
        acting = actor.forward(settings.num_envs) * settings.rollout_steps
        learning = (actor.train(size) + critic.train(size)) * (settings.epochs * rows // size)
        return (acting + critic.forward(rows + settings.num_envs) + learning) * (workload.turn_steps // rows)
    size = settings.batch_size
    if workload.algo == "dqn":
        model, target = (Layers(inputs, *settings.hidden, actions) for _ in range(2))
        return (model.forward(1) + target.forward(size) + model.train(size)) * workload.turn_steps
    actor = Layers(inputs, *settings.hidden, 2 * actions)
    step = actor.forward(1) + actor.forward(size) + actor.train(size)
    for _ in range(settings.critics):
        critic, target = (Layers(inputs + actions, *settings.hidden, 1) for _ in range(2))
        step += target.forward(size) + critic.train(size) + critic.forward(size) + critic.to_inputs(size)
    return step * workload.turn_steps


def training(stack, workload, simulator=False):
    """With `simulator`, one environment then takes the turn's steps, with actions that were drawn beforehand."""
    operands, env = products(workload), workload.make_env()
    actions = [env.action_space.sample() for _ in range(workload.turn_steps * simulator)]
    env.reset(seed=0)

    def work():
        for left, right, out in operands:
            torch.mm(left, right, out=out)
        for action in actions:
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()
        return workload.turn_steps

    return work
