"""Settings that are known to work, as data: by environment, and failing that by its spaces."""

from dataclasses import fields
from typing import Any

from gymnasium import spaces

from briskrl import algos, specs, tree
from briskrl.algos.settings import own_fields
from briskrl.envs.sources import is_atari
from briskrl.spaces import is_grid, is_image

_ATARI_REPLAY = {
    "frame_stack": 4,
    "batch_size": 32,
    "warmup_steps": 20_000,
    "update_every_steps": 4,
    "updates_per_round": 1,
    "lr_schedule": "constant",
}
# Small networks, and updates in bursts, learn a small task at a tenth of the cost of the papers' settings.
_PENDULUM = {
    "hidden": (64, 64),
    "batch_size": 128,
    "lr": 2e-3,
    "lr_schedule": "linear",
    "gamma": 0.98,
    "tau": 0.02,
}
_PENDULUM_REPLAY = _PENDULUM | {"update_every_steps": 50, "updates_per_round": 25}
_PENDULUM_OFFLINE = _PENDULUM | {"lr": 3e-3, "tau": 0.05, "reward_scale": 0.05}
_CLASSIC_DQN = {
    "num_envs": 4,
    "hidden": (64, 64),
    "batch_size": 128,
    "lr": 3e-3,
    "update_every_steps": 32,
    "target_every_updates": 50,
}
_MUJOCO_REPLAY = {"warmup_steps": 10_000}
# A step of these simulators costs far less than an update, so more steps and fewer updates reach a score sooner.
_FEW_UPDATES = {
    "num_envs": 8,
    "update_every_steps": 8,
    "updates_per_round": 2,
    "actor_every_updates": 2,
    "hidden": (128, 128),
    "lr": 2e-3,
    "lr_schedule": "linear",
    "tau": 0.02,
    "normalize_obs": True,
}

# By algorithm, then by an id without its version or by a family of `_FAMILIES`.
PRESETS: dict[str, dict[str, dict[str, Any]]] = {
    "ppo": {
        "CartPole": {
            "rollout_steps": 32,
            "epochs": 20,
            "gamma": 0.98,
            "lam": 0.8,
            "clip_schedule": "linear",
            "entropy_weight": 0.0,
            "normalize_obs": False,
            "normalize_returns": False,
        },
        "Acrobot": {"epochs": 4},
        "Taxi": {"epochs": 4, "lr": 2e-3},
        "Pendulum": {"gamma": 0.97, "lam": 0.9},
        "box2d": {
            "num_envs": 16,
            "rollout_steps": 256,
            "epochs": 4,
            "gamma": 0.999,
            "lam": 0.98,
            "entropy_weight": 0.01,
        },
        # The simulator takes most of the time, so frequent updates that save steps also save time.
        "LunarLander": {
            "num_envs": 8,
            "rollout_steps": 64,
            "minibatch_size": 128,
            "epochs": 10,
            "lr": 7e-4,
            "activation": "relu",
            "layer_norm": True,
            "gamma": 0.998,
            "lam": 0.95,
        },
        # Rewards come at every step, and one agent's effect on them soon drowns in the others' exploration.
        "mpe": {"gamma": 0.85, "lam": 0.9, "hidden": (128, 128), "epochs": 6, "entropy_weight": 0.02},
        "mujoco": {"rollout_steps": 256, "minibatch_size": 128, "lr": 5e-4},
        "HalfCheetah": {
            "num_envs": 16,
            "rollout_steps": 128,
            "minibatch_size": 256,
            "epochs": 8,
            "lr": 4e-4,
            "hidden": (128, 128),
            "activation": "elu",
            "layer_norm": True,
            "gamma": 0.98,
            "lam": 0.8,
            "log_std": -1.5,
            "entropy_weight": 0.003,
        },
        "atari": {
            "epochs": 4,
            "lr": 2.5e-4,
            "clip": 0.1,
            "clip_schedule": "linear",
            "entropy_weight": 0.01,
            "normalize_returns": False,
        },
    },
    "a2c": {
        "atari": {
            "num_envs": 16,
            "rollout_steps": 5,
            "lam": 1.0,
            "entropy_weight": 0.01,
            "normalize_returns": False,
        },
    },
    "dqn": {
        "CartPole": _CLASSIC_DQN | {"n_step": 16, "gamma": 0.995, "epsilon_share": 0.1},
        "Acrobot": _CLASSIC_DQN | {"n_step": 5},
        "Taxi": _CLASSIC_DQN
        | {"hidden": (64,), "batch_size": 64, "gamma": 0.95, "n_step": 1, "epsilon_share": 0.5},
        "box2d": {"hidden": (256, 256), "batch_size": 128, "lr": 6e-4},
        "atari": _ATARI_REPLAY | {"epsilon_share": 0.1, "epsilon_end": 0.01},
    },
    "rainbow": {
        "CartPole": {
            "hidden": (64, 64),
            "lr": 3e-3,
            "min_return": 0,
            "updates_per_round": 2,
            "target_every_updates": 50,
        },
        "box2d": {"min_return": -200, "max_return": 200, "atoms": 101},
        "atari": _ATARI_REPLAY
        | {"lr": 6.25e-5, "min_return": -10, "max_return": 10, "target_every_updates": 2000},
    },
    "discrete_sac": {
        "CartPole": {
            "hidden": (64, 64),
            "lr": 2e-3,
            "lr_schedule": "linear",
            "num_envs": 4,
            "n_step": 16,
            "gamma": 0.995,
            "batch_size": 128,
            "updates_per_round": 2,
        },
        "atari": _ATARI_REPLAY,
    },
    "ddpg": {"Pendulum": _PENDULUM_REPLAY | {"updates_per_round": 15}, "mujoco": _MUJOCO_REPLAY},
    "td3": {"Pendulum": _PENDULUM_REPLAY | {"updates_per_round": 20, "tau": 0.04}, "mujoco": _MUJOCO_REPLAY},
    "sac": {
        "Pendulum": _PENDULUM_REPLAY,
        # Independent noise never rocks the car up the hill, and the agent then learns to stand still.
        "MountainCarContinuous": {
            "hidden": (64, 64),
            "batch_size": 128,
            "lr": 1e-3,
            "n_step": 3,
            "normalize_obs": True,
            "noise_correlation": 0.95,
        },
        "LunarLanderContinuous": _FEW_UPDATES | {"gamma": 0.995, "n_step": 5, "warmup_steps": 5000},
        "mujoco": _MUJOCO_REPLAY,
        # On these two, one critic learns faster than the lower of two does, and at half of the cost.
        "HalfCheetah": _FEW_UPDATES
        | {"critics": 1, "activation": "silu", "gamma": 0.98, "target_entropy": -0.5},
        "Hopper": _FEW_UPDATES
        | {"critics": 1, "lr": 1e-3, "gamma": 0.995, "n_step": 5, "alpha": 0.2, "learn_alpha": False},
    },
    "tqc": {"Pendulum": _PENDULUM_REPLAY, "mujoco": _MUJOCO_REPLAY},
    "redq": {
        "Pendulum": _PENDULUM
        | {"batch_size": 64, "warmup_steps": 500, "updates_per_round": 3, "actor_every_updates": 3},
        "mujoco": {"warmup_steps": 5000},
    },
    "cql": {"Pendulum": _PENDULUM_OFFLINE | {"penalty_actions": 2, "penalty_weight": 0.02, "alpha": 0.02}},
    "iql": {"Pendulum": _PENDULUM_OFFLINE | {"batch_size": 256, "expectile": 0.8, "beta": 40}},
    "bc": {name: {"hidden": (64, 64), "lr": 3e-3} for name in ("CartPole", "Acrobot", "Pendulum")},
}

# What takes the place of `PRESETS` for a run with `init`, where one that learns fast from scratch harms a good policy.
FINE_TUNING: dict[str, dict[str, dict[str, Any]]] = {
    "ppo": {"CartPole": {"gamma": 0.98, "entropy_weight": 0.0}}
}

# By algorithm, then by what the spaces hold. The environments exist by then, so their number and the length
# of a rollout cannot be set here.
SPACE_DEFAULTS: dict[str, dict[str, dict[str, Any]]] = {
    "ppo": {
        "discrete actions": {"entropy_weight": 0.01},
        "grids": {
            "hidden": (64,),
            "activation": "relu",
            "lr": 2.5e-3,
            "epochs": 4,
            # Until the first reward, advantages are noise. Scaled up, they can settle a policy that never finds one.
            "normalize_advantages": False,
        },
        "images": {"lr": 2.5e-4, "epochs": 4},
        "self-play": {
            # A policy that settles early meets few positions, and then loses to moves that it has never seen.
            "entropy_weight": 0.15,
            # With that much exploration, the end of a game says little about an early move.
            "gamma": 0.95,
            "lam": 0.7,
            "hidden": (128, 128),
            "activation": "relu",
            "epochs": 4,
            "eval_episodes": 100,
        },
        "only images": {"hidden": ()},
    },
    "a2c": {
        "discrete actions": {"entropy_weight": 0.01},
        "images": {"lr": 7e-4},
        "only images": {"hidden": ()},
    },
    "reinforce": {
        "images": {"lr": 7e-4},
        "only images": {"hidden": ()},
    },
    "pqn": {"images": {"lr": 2.5e-4, "epochs": 2, "lam": 0.65}},
    "dqn": {
        "discrete observations": {
            # A return of several steps blames an action for the exploring ones that follow it. In a table, that
            # bias outweighs the gain in speed.
            "n_step": 1,
            "hidden": (64,),
            "lr": 3e-3,
            "target_every_updates": 50,
            "epsilon_share": 0.5,
        },
        "grids": {"hidden": (64,), "updates_per_round": 2},
        "images": {"lr": 1e-4, "target_every_updates": 250},
        "only images": {"hidden": ()},
    },
    "rainbow": {"images": {"lr": 1e-4, "target_every_updates": 250}, "only images": {"hidden": ()}},
    "discrete_sac": {"images": {"lr": 3e-4, "tau": 0.005}, "only images": {"hidden": ()}},
    "bc": {"images": {"lr": 3e-4}, "only images": {"hidden": ()}},
    **{
        algo: {"grids": {"buffer_size": 100_000}, "images": {"lr": 1e-4, "buffer_size": 100_000}}
        for algo in ("ddpg", "td3", "sac", "redq", "tqc")
    },
}

_FAMILIES = {
    "box2d": ("BipedalWalker", "BipedalWalkerHardcore", "LunarLander", "LunarLanderContinuous"),
    "mujoco": (
        "Ant",
        "HalfCheetah",
        "Hopper",
        "Humanoid",
        "HumanoidStandup",
        "Pusher",
        "Reacher",
        "Walker2d",
    ),
}
_MPE = ("simple_spread", "simple_speaker_listener")


def for_env(algo: str | type, env: Any, fine_tuning: bool = False) -> dict[str, Any]:
    """The preset of the environment's family, under its own."""
    if not isinstance(env, str):
        return {}
    name, versioned, _ = env.rpartition(":")[2].partition("-v")
    if ":" in env and not versioned:  # a factory, whatever its name
        return {}
    family = (
        "atari" if is_atari(env) else next((key for key, names in _FAMILIES.items() if name in names), "")
    )
    tuning = _chosen(FINE_TUNING, algo, [family, name]) if fine_tuning else {}
    return tuning or _chosen(PRESETS, algo, [family, name])


def for_agents(algo: str | type, metadata: dict[str, Any]) -> dict[str, Any]:
    """That of a PettingZoo environment. It has no id, so it is known by its metadata, once it exists."""
    return _chosen(PRESETS, algo, ["mpe"] * (str(metadata.get("name")).rpartition("_v")[0] in _MPE))


def for_spaces(
    algo: str | type,
    obs_space: spaces.Space[Any],
    action_space: spaces.Space[Any],
    self_play: bool = False,
    own_network: bool = False,
) -> dict[str, Any]:
    actions = [leaf.space for leaf in tree.leaves(specs.of(action_space))]
    parts = {leaf.path: leaf.space for leaf in tree.leaves(specs.of(obs_space))}
    # The defaults for grids are those that suit their default encoder.
    grids = [is_grid(space) and not own_network for space in parts.values()]
    images = [is_image(space) and not grid for space, grid in zip(parts.values(), grids, strict=True)]
    seen = [space for path, space in parts.items() if path[-1:] != ("action_mask",)]
    holds = {
        "discrete actions": not any(isinstance(space, spaces.Box) for space in actions),
        "discrete observations": bool(seen) and all(isinstance(space, spaces.Discrete) for space in seen),
        "grids": any(grids) and not any(images) and not self_play,
        "images": any(images),
        "only images": all(images),
        "self-play": self_play,
    }
    return _chosen(SPACE_DEFAULTS, algo, [kind for kind in holds if holds[kind]])


def _chosen(table: dict[str, dict[str, dict[str, Any]]], algo: str | type, keys: list[str]) -> dict[str, Any]:
    """The entries `keys`, later over earlier, of the built-in algorithm that `algo` is or derives from.

    A user's class gets no value for a field that its `Settings` lacks, or declares itself.
    """
    entries = table.get(algos.builtin_name(algo) or "", {})
    settings_class: Any = algos.settings_class(algo)
    names = {field.name for field in fields(settings_class)} - own_fields(settings_class)
    return {name: value for key in keys for name, value in entries.get(key, {}).items() if name in names}
