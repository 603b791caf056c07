"""rejax, which compiles gymnax's environment, acting and the updates into one JAX program."""

import math

import jax
import jax.numpy as jnp
import rejax

TURNS_PER_CALL = 4  # so that the cost of entering the program is negligible
# It draws a random number for every slot of the buffer at each update. A tenth of the workloads' size favours it.
BUFFER_SIZE = 10_000


def training(stack, workload):
    settings, steps = workload.settings, TURNS_PER_CALL * workload.turn_steps
    algorithm, options = {"ppo": _ppo, "dqn": _dqn, "sac": _sac}[workload.algo](settings)
    algo = algorithm.create(
        env=workload.env,
        num_envs=settings.num_envs,
        learning_rate=settings.lr,
        gamma=settings.gamma,
        max_grad_norm=settings.max_grad_norm or math.inf,
        total_timesteps=steps,
        eval_freq=steps,
        skip_initial_evaluation=True,
        **options,
    ).replace(eval_callback=lambda *_: ())
    # The copies share no memory, which lets a call reuse its input, and have fixed types, so it compiles once.
    state = jax.tree.map(lambda x: jnp.array(x, x.dtype), jax.jit(algo.init_state)(jax.random.PRNGKey(0)))
    train = jax.jit(lambda state: algo.train(train_state=state)[0], donate_argnums=0).lower(state).compile()

    def work():
        nonlocal state
        before = int(state.global_step)
        state = jax.block_until_ready(train(state))
        return int(state.global_step) - before

    return work


def _ppo(settings):
    return rejax.PPO, {
        "agent_kwargs": {"activation": settings.activation, "hidden_layer_sizes": settings.hidden},
        "num_steps": settings.rollout_steps,
        "num_epochs": settings.epochs,
        "num_minibatches": settings.num_envs * settings.rollout_steps // settings.minibatch_size,
        "gae_lambda": settings.lam,
        "clip_eps": settings.clip,
        "ent_coef": settings.entropy_weight,
        "vf_coef": settings.value_weight,
    }


def _replay(settings):
    return {
        "agent_kwargs": {"activation": settings.activation},
        "buffer_size": BUFFER_SIZE,
        "fill_buffer": settings.warmup_steps,
        "batch_size": settings.batch_size,
        "num_epochs": settings.updates_per_round,
    }


def _dqn(settings):
    """Its network is always 64x64."""
    return rejax.DQN, _replay(settings) | {
        "ddqn": settings.double,
        "target_update_freq": settings.target_every_updates,
        "polyak": 0.0,
        "eps_start": settings.epsilon_end,
        "eps_end": settings.epsilon_end,
    }


def _sac(settings):
    return rejax.SAC, _replay(settings) | {
        "hidden_layer_sizes": settings.hidden,
        "num_critics": settings.critics,
        "target_update_freq": 1,
        "polyak": 1 - settings.tau,
    }
