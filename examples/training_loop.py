"""The loop inside `briskrl.train`, written by hand."""

import briskrl
from briskrl.algos import PPO, PPOSettings

settings = PPOSettings(steps=12_000, rollout_steps=64)

with briskrl.Collector(
    "CartPole-v1", steps=settings.rollout_steps, num_envs=settings.num_envs, seed=0
) as collector:
    ppo = PPO(collector.observation_space, collector.action_space, settings)
    collector.policy = ppo.policy
    steps = 0
    while steps < settings.steps:
        rollout = next(collector)
        ppo.progress = steps / settings.steps  # the learning rate's schedule follows it
        metrics = ppo.update(rollout)
        steps += rollout.valid.sum()
        print(
            f"{steps} steps, {len(rollout.episodes)} episodes ended, value loss {metrics['value_loss']:.3f}"
        )

print("Trained:", briskrl.evaluate(ppo.policy, "CartPole-v1", episodes=10))
