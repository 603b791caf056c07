"""Return and advantage estimators for time-major NumPy arrays or tensors.

Arrays are `[steps, ...]` and line up on their leading axes, so flags of `[steps, num_envs]` serve values of
`[steps, num_envs, k]`. `gamma` and `lam` are numbers, or arrays with one for each step. `next_value` is the
value of each step's true successor. A terminated step never bootstraps, whatever its `next_value` holds; a
truncated step and the last step always do. If any input is a tensor, the results are tensors on its device.
They carry no gradient, and have the precision of the values, or float32 if that is more.
"""

import math
import sys
from typing import Any, TypeAlias

import numba
import numpy as np

__all__ = ["gae", "return_to_go", "td0", "td1", "td_lambda", "vtrace"]

Array: TypeAlias = Any


def gae(
    reward: Array,
    value: Array,
    next_value: Array,
    terminated: Array,
    truncated: Array,
    *,
    gamma: Array = 0.99,
    lam: Array = 0.95,
) -> tuple[Array, Array]:
    """Generalised advantage estimates (Schulman et al. 2016), and the value targets `value + advantage`."""
    device, (value, next_value, reward, terminated, truncated, gamma, lam) = _align(
        value=value,
        next_value=next_value,
        reward=reward,
        terminated=terminated,
        truncated=truncated,
        gamma=gamma,
        lam=lam,
    )
    advantage = _sum_errors(reward, value, next_value, terminated, terminated | truncated, gamma, gamma * lam)
    return _to(device, advantage), _to(device, value + advantage)


def td0(reward: Array, next_value: Array, terminated: Array, *, gamma: Array = 0.99) -> Array:
    """One-step targets."""
    device, arrays = _align(next_value=next_value, reward=reward, terminated=terminated, gamma=gamma)
    next_value, reward, terminated, gamma = arrays
    return _to(device, reward + gamma * np.where(terminated, 0, next_value))


def td1(
    reward: Array, next_value: Array, terminated: Array, truncated: Array, *, gamma: Array = 0.99
) -> Array:
    """Monte Carlo targets, which bootstrap only at a truncation and at the last step."""
    return td_lambda(reward, next_value, terminated, truncated, gamma=gamma, lam=1.0)


def td_lambda(
    reward: Array,
    next_value: Array,
    terminated: Array,
    truncated: Array,
    *,
    gamma: Array = 0.99,
    lam: Array = 0.95,
) -> Array:
    """The targets `G[t] = reward[t] + gamma * ((1 - lam) * next_value[t] + lam * G[t + 1])`."""
    device, (next_value, reward, terminated, truncated, gamma, lam) = _align(
        next_value=next_value, reward=reward, terminated=terminated, truncated=truncated, gamma=gamma, lam=lam
    )
    stop = terminated | truncated
    stop[-1:] = True
    share = np.where(stop, 1, 1 - lam)
    final, zeros = terminated | (share == 0), np.zeros_like(reward)
    return _to(device, _sum_errors(reward, zeros, next_value, final, stop, gamma * share, gamma * lam))


def vtrace(
    reward: Array,
    value: Array,
    next_value: Array,
    terminated: Array,
    truncated: Array,
    *,
    log_ratio: Array,
    gamma: Array = 0.99,
    lam: Array = 1.0,
    max_rho: float = 1.0,
    max_c: float = 1.0,
) -> tuple[Array, Array]:
    """Off-policy advantages and value targets (Espeholt et al. 2018).

    `log_ratio` is each action's log-probability under the learner, less that under the policy that took it.
    """
    device, (value, next_value, reward, terminated, truncated, log_ratio, gamma, lam) = _align(
        value=value,
        next_value=next_value,
        reward=reward,
        terminated=terminated,
        truncated=truncated,
        log_ratio=log_ratio,
        gamma=gamma,
        lam=lam,
    )
    with np.errstate(over="ignore"):
        ratio = np.exp(log_ratio)
    rho, done = ratio.clip(max=max_rho), terminated | truncated
    decay = gamma * lam * ratio.clip(max=max_c)
    target = value + _sum_errors(rho * reward, rho * value, next_value, terminated, done, rho * gamma, decay)
    next_target = np.where(done, next_value, np.concatenate([target[1:], next_value[-1:]]))
    advantage = rho * (td0(reward, next_target, terminated, gamma=gamma) - value)
    return _to(device, advantage), _to(device, target)


def return_to_go(reward: Array, terminated: Array, truncated: Array, *, gamma: Array = 0.99) -> Array:
    """The discounted sum of the rewards up to the episode's end or the last step, with no bootstrap."""
    device, arrays = _align(reward=reward, terminated=terminated, truncated=truncated, gamma=gamma)
    reward, terminated, truncated, gamma = arrays
    done, zeros = terminated | truncated, np.zeros_like(reward)
    return _to(device, _sum_errors(reward, zeros, zeros, done, done, gamma, gamma))


def _sum_errors(
    reward: Array, value: Array, next_value: Array, final: Array, stop: Array, gamma: Array, decay: Array
) -> np.ndarray:
    """`sums[t] = reward[t] + gamma * next_value[t] - value[t] + decay * sums[t + 1]`.

    `next_value[t]` is left out where `final`, and `sums[t + 1]` where `stop`. They are never multiplied by a
    mask, which would let a NaN through.
    """
    flat = [x.ravel() for x in (reward, value, next_value, final, stop, gamma, decay)]
    return _scan(len(reward), math.prod(reward.shape[1:]), *flat).reshape(reward.shape)


@numba.njit(cache=True)
def _scan(
    steps: int,
    width: int,
    reward: Array,
    value: Array,
    next_value: Array,
    final: Array,
    stop: Array,
    gamma: Array,
    decay: Array,
) -> np.ndarray:
    sums, decays, zero = np.empty_like(reward), np.empty_like(reward), reward.dtype.type(0)
    # Flat loops come first, because they compile to vector instructions however narrow the batch is.
    for j in range(len(sums)):
        later = (gamma[j] if len(gamma) > 1 else gamma[0]) * next_value[j]
        sums[j] = reward[j] + (zero if final[j] else later) - value[j]
    for j in range(len(sums)):
        share = decay[j] if len(decay) > 1 else decay[0]
        decays[j] = zero if stop[j] else share
    rows, row_decays, carried = (
        sums.reshape(steps, width),
        decays.reshape(steps, width),
        np.zeros(width, sums.dtype),
    )
    for t in range(steps - 1, -1, -1):
        for i in range(width):
            now, later = rows[t, i], row_decays[t, i] * carried[i]
            carried[i] = rows[t, i] = now + later if row_decays[t, i] != 0 else now
    return sums


def _align(**inputs: Array) -> tuple[Any, list[Array]]:
    """The inputs' device, if any, and the inputs as NumPy arrays of one shape, with the first's precision."""
    device, torch, widest = None, sys.modules.get("torch"), next(iter(inputs))
    for name, data in inputs.items():
        if torch and isinstance(data, torch.Tensor):
            device = device or data.device
            data = (data.float() if data.dtype is torch.bfloat16 else data).numpy(force=True)
        array = inputs[name] = np.asarray(data)
        if (array.ndim, array.size) > (inputs[widest].ndim, inputs[widest].size):
            widest = name
    dtype = np.promote_types(next(iter(inputs.values())).dtype, np.float32)
    shape, arrays = inputs[widest].shape, []
    if not shape:
        raise ValueError("The inputs are single numbers. Give them a leading axis of steps.")
    for name, array in inputs.items():
        array = array.astype(bool if name in ("terminated", "truncated") else dtype, copy=False)
        if name in ("gamma", "lam") and not array.ndim:
            if not 0 <= float(array) <= 1:
                raise ValueError(f"{name} must be from 0 to 1, not {array}.")
        elif array.shape != shape:
            leading = array.shape[:-1] if array.ndim > 1 and array.shape[-1] == 1 else array.shape
            if not leading or leading != shape[: len(leading)]:
                raise ValueError(
                    f"{name} has shape {array.shape}, but {widest} has {shape}. "
                    "Give them the same leading axes, with steps first."
                )
            array = np.broadcast_to(array.reshape(leading + (1,) * (len(shape) - len(leading))), shape)
        arrays.append(array)
    return device, arrays


def _to(device: Any, array: np.ndarray) -> Array:
    if device is None:
        return array
    if device.type == "cpu":
        return sys.modules["torch"].from_numpy(array)
    from briskrl import devices

    return devices.to_torch(array, device)
