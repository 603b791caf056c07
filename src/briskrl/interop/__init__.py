"""Bridges to other libraries and their data. Each library is imported only when it is asked for.

Each function here takes over what `make_vec` returned, in any autoreset mode. Closing the result closes the pool.
"""

from typing import Any

from gymnasium.vector import AutoresetMode

from briskrl import errors
from briskrl.envs.vector import VectorEnv


def as_sb3(envs: VectorEnv) -> Any:
    """The pool as a Stable-Baselines3 `VecEnv`."""
    errors.require("stable_baselines3", "bench")
    from briskrl.interop.sb3 import Sb3Pool

    return Sb3Pool(_take_over(envs, AutoresetMode.SAME_STEP))


def as_tianshou(envs: VectorEnv) -> Any:
    """The pool as a Tianshou `BaseVectorEnv`."""
    errors.require("tianshou", "bench")
    from briskrl.interop.tianshou import TianshouPool

    return TianshouPool(_take_over(envs, AutoresetMode.DISABLED))


def as_torchrl(envs: VectorEnv) -> Any:
    """The pool as a TorchRL `EnvBase`. Infos are left out: `ObserveInfo` brings in those that you need."""
    errors.require("torchrl", "bench")
    from briskrl.interop.torchrl import TorchRLPool

    return TorchRLPool(_take_over(envs, AutoresetMode.DISABLED))


def _take_over(envs: VectorEnv, mode: AutoresetMode) -> VectorEnv:
    if not isinstance(envs, VectorEnv):
        raise TypeError(f"This takes what briskrl.make_vec returns, with no vector wrapper, not {envs!r}.")
    return VectorEnv(envs.hand_over(), mode, copy=True)
