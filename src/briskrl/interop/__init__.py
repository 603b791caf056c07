"""Bridges to other libraries and their data. Each library is imported only when it is asked for.

Each `as_` function here takes over what `make_vec` returned, in any autoreset mode. Closing the result closes the pool.
"""

from typing import TYPE_CHECKING, Any

from gymnasium.vector import AutoresetMode

from briskrl import errors
from briskrl.envs.vector import VectorEnv

if TYPE_CHECKING:
    from briskrl.training.agent import Agent


def as_sb3(envs: VectorEnv) -> Any:
    """Turns the result of `make_vec` into a Stable-Baselines3 `VecEnv`. Closing that closes the environments."""
    errors.require("stable_baselines3", "bench")
    from briskrl.interop.sb3 import Sb3Pool

    return Sb3Pool(_take_over(envs, AutoresetMode.SAME_STEP))


def as_tianshou(envs: VectorEnv) -> Any:
    """Turns the result of `make_vec` into a Tianshou `BaseVectorEnv`. Closing that closes the environments."""
    errors.require("tianshou", "bench")
    from briskrl.interop.tianshou import TianshouPool

    return TianshouPool(_take_over(envs, AutoresetMode.DISABLED))


def as_torchrl(envs: VectorEnv) -> Any:
    """Turns the result of `make_vec` into a TorchRL `EnvBase`. Closing that closes the environments.

    Infos are left out. Use the wrapper `ObserveInfo` to move those that you need into the observation.
    """
    errors.require("torchrl", "bench")
    from briskrl.interop.torchrl import TorchRLPool

    return TorchRLPool(_take_over(envs, AutoresetMode.DISABLED))


def from_sb3(model: Any, vec_normalize: Any = None) -> "Agent":
    """Converts a model of Stable-Baselines3 into an `Agent` that gives the same actions.

    The agent has copies of the weights, on the CPU, and takes observations that are not normalised.

    Args:
        model: A PPO, A2C, DQN, SAC, TD3 or DDPG object. Load a saved model with Stable-Baselines3 first.
        vec_normalize: The `VecNormalize` whose statistics the agent should use. By default, it is the one around the
            model's environment, if there is one.
    """
    errors.require("stable_baselines3", "bench")
    from briskrl.interop.sb3_models import convert

    return convert(model, vec_normalize)


def _take_over(envs: VectorEnv, mode: AutoresetMode) -> VectorEnv:
    if not isinstance(envs, VectorEnv):
        raise TypeError(
            "This adapter takes a vector environment from briskrl.make_vec, with no vector wrapper around it, not "
            f"{envs!r}."
        )
    return VectorEnv(envs.hand_over(), mode, copy=True)
