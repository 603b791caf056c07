"""Stable-Baselines3. `fused` gives it torch's fused Adam, which is not its default."""

from contextlib import closing

import gymnasium as gym
import torch
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback, StopTrainingOnRewardThreshold
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack

from benchmarks.trainers.workloads import PONG


def training(stack, workload, device="cpu", fused=False, processes=False):
    settings = workload.settings
    envs = stack.enter_context(closing(_envs(workload, settings.num_envs, 0, processes)))
    model = _model(workload, envs, 0, device, fused)
    test_envs = _envs(workload, settings.eval_episodes, 1000) if settings.eval_every_steps else None

    def work():
        before = model.num_timesteps
        model.learn(workload.turn_steps, reset_num_timesteps=False, log_interval=None)
        if test_envs:
            evaluate_policy(model, test_envs, settings.eval_episodes)
        return model.num_timesteps - before

    return work


def to_target(workload, seed, score):
    """The steps until an evaluation reaches `score`, or the whole run's."""
    settings = workload.settings
    model = _model(workload, _envs(workload, settings.num_envs, seed), seed, "cpu", fused=True)
    evaluating = EvalCallback(
        _envs(workload, settings.eval_episodes, seed + 1000),
        StopTrainingOnRewardThreshold(score),
        n_eval_episodes=settings.eval_episodes,
        eval_freq=settings.eval_every_steps // settings.num_envs,
        verbose=0,
    )
    return model.learn(settings.steps, evaluating, log_interval=None).num_timesteps


def until(goal, seed, judge):
    torch.distributions.Distribution.set_default_validate_args(False)
    algorithm, adam = {"ppo": (PPO, {"eps": 1e-5}), "sac": (SAC, {})}[goal.algo]
    options = {"policy_kwargs": {"optimizer_kwargs": adam | {"fused": True}}, "device": "cpu"}
    learn(algorithm, goal, seed, Judging(judge), **options)


def learn(algorithm, goal, seed, callback, **options):
    """With the Zoo's settings, and with the environments in this process, as the Zoo has them."""
    zoo = dict(goal.zoo)
    envs = make_vec_env(goal.env, zoo.pop("n_envs"), seed=seed)
    model = algorithm("MlpPolicy", envs, seed=seed, **zoo, **options)
    model.set_logger(Logger(None, []))
    model.learn(goal.steps, callback, log_interval=None)


class Judging(BaseCallback):
    """Evaluates straight after an update, once `wait(model)` has returned."""

    def __init__(self, judge, wait=lambda model: None):
        super().__init__()
        self.judge, self.wait, self.ended = judge, wait, False

    def _on_rollout_start(self):
        model = self.model
        if self.judge.is_due(model.num_timesteps):
            self.wait(model)
            steps = model.num_timesteps
            self.ended = self.judge.ends(steps, lambda obs: model.predict(obs, deterministic=True)[0])

    def _on_step(self):
        return not self.ended


def _envs(workload, count, seed, processes=False):
    options = {"seed": seed, "vec_env_cls": SubprocVecEnv if processes else DummyVecEnv}
    if workload.env == PONG:
        import ale_py  # only here, since SBX shares this module in an environment without it

        gym.register_envs(ale_py)
        options["vec_env_kwargs"] = {"start_method": "fork"} if processes else None
        return VecFrameStack(make_atari_env(PONG, count, **options), 4)
    return make_vec_env(workload.make_env, count, **options)


def _model(workload, envs, seed, device, fused):
    settings = workload.settings
    algorithm, options = configuration(workload)
    adam = {"eps": 1e-5} if algorithm is PPO else {}
    model = algorithm(
        "CnnPolicy" if workload.env == PONG else "MlpPolicy",
        envs,
        learning_rate=_scheduled(settings.lr, settings.lr_schedule),
        gamma=settings.gamma,
        policy_kwargs={
            "net_arch": list(settings.hidden),
            "optimizer_kwargs": adam | {"fused": fused or None},
        },
        seed=seed,
        device=device,
        **options,
    )
    model.set_logger(Logger(None, []))
    return model


def configuration(workload):
    """The algorithm's class, and the options that are particular to it."""
    return {"ppo": _ppo, "dqn": _dqn, "sac": _sac}[workload.algo](workload.settings)


def _scheduled(value, schedule):
    return LinearSchedule(value, 0, 1) if schedule == "linear" else value


def _ppo(settings):
    return PPO, {
        "n_steps": settings.rollout_steps,
        "n_epochs": settings.epochs,
        "batch_size": settings.minibatch_size,
        "gae_lambda": settings.lam,
        "clip_range": _scheduled(settings.clip, settings.clip_schedule),
        "ent_coef": settings.entropy_weight,
        "vf_coef": settings.value_weight,
        "max_grad_norm": settings.max_grad_norm,
    }


def _replay(settings):
    return {
        "buffer_size": settings.buffer_size,
        "learning_starts": settings.warmup_steps,
        "batch_size": settings.batch_size,
        "train_freq": settings.update_every_steps,
        "gradient_steps": settings.updates_per_round,
    }


def _dqn(settings):
    return DQN, _replay(settings) | {
        "target_update_interval": settings.target_every_updates * settings.update_every_steps,
        "exploration_fraction": 1e-9,
        "exploration_final_eps": settings.epsilon_end,
        "max_grad_norm": settings.max_grad_norm,
    }


def _sac(settings):
    return SAC, _replay(settings) | {"tau": settings.tau}
