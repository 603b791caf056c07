"""SBX: the loops of Stable-Baselines3, with the networks and updates in JAX."""

from contextlib import closing

import jax
import sbx
from flax import linen
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger

from benchmarks.trainers import with_sb3


def training(stack, workload):
    settings = workload.settings
    envs = stack.enter_context(closing(make_vec_env(workload.make_env, settings.num_envs, seed=0)))
    algorithm, options = with_sb3.configuration(workload)
    if workload.algo == "dqn":
        del options["max_grad_norm"]  # its DQN cannot clip gradients
    model = getattr(sbx, algorithm.__name__)(
        "MlpPolicy",
        envs,
        learning_rate=settings.lr,
        gamma=settings.gamma,
        policy_kwargs={
            "net_arch": list(settings.hidden),
            "activation_fn": getattr(linen, settings.activation),
        },
        seed=0,
        **options,
    )
    model.set_logger(Logger(None, []))

    def work():
        before = model.num_timesteps
        model.learn(workload.turn_steps, reset_num_timesteps=False, log_interval=None)
        jax.block_until_ready(model.policy.vf_state if workload.algo == "ppo" else model.policy.qf_state)
        return model.num_timesteps - before

    return work


def until(goal, seed, judge):
    # JAX returns before an update has ended, and the rest of it must not pass for evaluation.
    judging = with_sb3.Judging(judge, wait=lambda model: jax.block_until_ready(model.policy.actor_state))
    with_sb3.learn(getattr(sbx, goal.algo.upper()), goal, seed, judging)
