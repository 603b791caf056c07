"""A new off-policy algorithm from briskrl's parts: soft Q-learning (Haarnoja et al. 2017).

It also runs as `briskrl train examples/new_algorithm.py:SoftQ CartPole-v1 --temperature 0.1`.
"""

from dataclasses import dataclass

import briskrl
from briskrl import losses, nn
from briskrl.algos import Algorithm, OffPolicySettings


@dataclass(frozen=True, kw_only=True)
class SoftQSettings(OffPolicySettings):
    hidden: tuple[int, ...] = (64, 64)
    lr: float = 3e-3
    tau: float = 0.02
    n_step: int = 8
    batch_size: int = 64
    warmup_steps: int = 300
    update_every_steps: int = 16
    updates_per_round: int = 4
    temperature: float = 0.03


def q_values(actor, obs):
    features, _ = actor.trunk(obs)
    return actor.outputs(features, obs)  # An action that a mask forbids gets a very low value.


class SoftQ(Algorithm):
    """Q-learning whose target takes a soft maximum of the next values."""

    Settings = SoftQSettings

    def __init__(self, obs_space, action_space, settings, network=None):
        super().__init__(settings)
        with nn.seeded(settings.seed):
            trunk = nn.Trunk(obs_space, action_space, network, normalize=settings.normalize_obs)
            head = nn.EpsilonGreedy(action_space)
            body = trunk.branch("q", head.size, settings.hidden, settings.activation)
        self.actor = nn.Actor(trunk, body, head, nn.has_mask(obs_space, action_space))
        self.device = nn.choose_device(settings.device, self.actor)
        # It follows the settings `optimizer`, `lr`, `lr_schedule` and `max_grad_norm`.
        self.optimizer = self.make_optimizer(self.actor.parameters)
        self.target = nn.Target(self.actor)
        self.policy = nn.ActorPolicy(self.actor)

    def update(self, batch):
        settings = self.settings
        self.actor.trunk.normalizer.update(batch.obs)
        q = q_values(self.actor, batch.obs).gather(1, batch.action[:, None]).squeeze(1)
        next_q = q_values(self.target.module, batch.next_obs)
        next_value = settings.temperature * (next_q / settings.temperature).logsumexp(1)
        target = losses.td_target(batch.reward, batch.discount, next_value)
        loss = losses.squared_error(q, target).mean()

        self.optimizer.minimize(loss)
        self.target.update(settings.tau)
        self.actor.head.epsilon.fill_(max(1 - 3 * self.exploration_progress(), 0.05))
        return {"loss": loss.detach()}


if __name__ == "__main__":
    agent = briskrl.train(SoftQ, "CartPole-v1", steps=6000)
    print("Trained:", briskrl.evaluate(agent, "CartPole-v1", episodes=10))
