"""RLtools, which compiles a C++ training loop for each configuration and steps Gymnasium's environment from it."""

import hashlib
import tempfile

import gymnasium as gym

from benchmarks.tables import NotRun
from benchmarks.trainers.isolated import CACHE


def training(stack, workload):
    if not isinstance(workload.spaces()[1], gym.spaces.Box):
        raise NotRun("RLtools has no discrete actions")
    # RLtools keeps what it has compiled in the temporary folder, and loads it from there in later runs.
    CACHE.mkdir(exist_ok=True)
    tempfile.tempdir = str(CACHE)
    import rltools

    settings = workload.settings
    if workload.algo == "ppo":
        algorithm, options, steps = rltools.PPO, _ppo(settings), settings.num_envs * settings.rollout_steps
    else:
        algorithm, options, steps = rltools.SAC, _sac(settings), settings.num_envs
    options |= _shared(settings) | {"enable_evaluation": False, "force_blas": True}
    name = hashlib.sha256(repr((workload.env, options)).encode()).hexdigest()[:12]
    state = algorithm(lambda: _UnitActions(workload.make_env()), interface_name=name, **options).State(0)

    def work():
        before = _UnitActions.steps
        for _ in range(workload.turn_steps // steps):
            if state.step():
                raise RuntimeError("RLtools has reached its limit of steps.")
        return _UnitActions.steps - before

    return work


class _UnitActions(gym.Wrapper):
    """RLtools needs actions from -1 to 1. For symmetric bounds this costs less than Gymnasium's `RescaleAction`."""

    steps = 0  # of all instances

    def __init__(self, env):
        super().__init__(env)
        self.scale = env.action_space.high
        self.action_space = gym.spaces.Box(-1, 1, env.action_space.shape)

    def step(self, action):
        _UnitActions.steps += 1
        return self.env.step(action * self.scale)


def _shared(settings):
    (width,) = set(settings.hidden)
    network = {
        "HIDDEN_DIM": width,
        "NUM_LAYERS": len(settings.hidden) + 1,  # it counts the output layer
        "ACTIVATION_FUNCTION": {"relu": "RELU", "tanh": "FAST_TANH"}[settings.activation],
    }
    return {f"{part}_{name}": x for part in ("ACTOR", "CRITIC") for name, x in network.items()} | {
        "GAMMA": settings.gamma,
        "OPTIMIZER_ALPHA": settings.lr,
        "N_ENVIRONMENTS": settings.num_envs,
        "STEP_LIMIT": settings.steps,
    }


def _ppo(settings):
    return {
        "ON_POLICY_RUNNER_STEPS_PER_ENV": settings.rollout_steps,
        "N_EPOCHS": settings.epochs,
        "BATCH_SIZE": settings.minibatch_size,
        "LAMBDA": settings.lam,
        "EPSILON_CLIP": settings.clip,
        "ACTION_ENTROPY_COEFFICIENT": settings.entropy_weight,
    }


def _sac(settings):
    """It always has two critics."""
    return {
        "ACTOR_BATCH_SIZE": settings.batch_size,
        "CRITIC_BATCH_SIZE": settings.batch_size,
        "ACTOR_TRAINING_INTERVAL": settings.update_every_steps,
        "CRITIC_TRAINING_INTERVAL": settings.update_every_steps,
        "CRITIC_TARGET_UPDATE_INTERVAL": settings.update_every_steps,
        "CRITIC_POLYAK": 1 - settings.tau,
        "REPLAY_BUFFER_CAP": settings.buffer_size,
        "N_WARMUP_STEPS": max(settings.warmup_steps, settings.batch_size),  # it allows no fewer than a batch
        "N_WARMUP_STEPS_ACTOR": settings.warmup_steps,
        "N_WARMUP_STEPS_CRITIC": settings.warmup_steps,
    }
