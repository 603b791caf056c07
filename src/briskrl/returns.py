"""Return and advantage estimators for time-major NumPy arrays or tensors.

Arrays are `[steps, ...]` and line up on their leading axes, so flags of `[steps, num_envs]` serve values of
`[steps, num_envs, k]`. `gamma` and `lam` are numbers, or arrays with one for each step. `next_value` is the
value of each step's true successor. A terminated step never bootstraps, whatever its `next_value` holds; a
truncated step and the last step always do. If any input is a tensor, the results are tensors on its device.
They carry no gradient, and have the precision of the values, or float32 if that is more.
"""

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
    error = _backup(reward, next_value, terminated, gamma) - value
    advantage = _accumulate(error, gamma * lam, terminated | truncated)
    return _to(device, advantage), _to(device, value + advantage)


def td0(reward: Array, next_value: Array, terminated: Array, *, gamma: Array = 0.99) -> Array:
    """One-step targets."""
    device, arrays = _align(next_value=next_value, reward=reward, terminated=terminated, gamma=gamma)
    next_value, reward, terminated, gamma = arrays
    return _to(device, _backup(reward, next_value, terminated, gamma))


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
    partial = _backup(reward, next_value, terminated | (share == 0), gamma * share)
    return _to(device, _accumulate(partial, gamma * lam, stop))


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
    error = rho * (_backup(reward, next_value, terminated, gamma) - value)
    target = value + _accumulate(error, gamma * lam * ratio.clip(max=max_c), done)
    next_target = np.where(done, next_value, np.concatenate([target[1:], next_value[-1:]]))
    advantage = rho * (_backup(reward, next_target, terminated, gamma) - value)
    return _to(device, advantage), _to(device, target)


def return_to_go(reward: Array, terminated: Array, truncated: Array, *, gamma: Array = 0.99) -> Array:
    """The discounted sum of the rewards up to the episode's end or the last step, with no bootstrap."""
    device, arrays = _align(reward=reward, terminated=terminated, truncated=truncated, gamma=gamma)
    reward, terminated, truncated, gamma = arrays
    return _to(device, _accumulate(reward.copy(), gamma, terminated | truncated))


def _backup(reward: Array, next_value: Array, terminated: Array, gamma: Array) -> np.ndarray:
    return reward + gamma * np.where(terminated, 0, next_value)


def _accumulate(terms: np.ndarray, decay: Array, stop: np.ndarray) -> np.ndarray:
    """Adds to each term the decayed sum of those that follow it, up to a stop. May overwrite `terms`."""
    terms = np.ascontiguousarray(terms)
    if terms.size:
        decay = np.ascontiguousarray(np.where(stop, 0, decay))
        _scan(terms.reshape(len(terms), -1), decay.reshape(len(terms), -1))
    return terms


@numba.njit(cache=True)
def _scan(terms: np.ndarray, decay: np.ndarray) -> None:
    for t in range(len(terms) - 2, -1, -1):
        for i in range(terms.shape[1]):
            # Selecting keeps one episode's NaN out of the one before.
            terms[t, i] += decay[t, i] * terms[t + 1, i] if decay[t, i] != 0 else decay[t, i]


def _align(**inputs: Array) -> tuple[Any, list[Array]]:
    """The inputs' device, if any, and the inputs as NumPy arrays of one shape, with the first's precision."""
    device, torch = None, sys.modules.get("torch")
    for name, data in inputs.items():
        if torch and isinstance(data, torch.Tensor):
            device = device or data.device
            data = (data.float() if data.dtype == torch.bfloat16 else data).numpy(force=True)
        inputs[name] = np.asarray(data)
    dtype = np.promote_types(next(iter(inputs.values())).dtype, np.float32)
    widest = max(inputs, key=lambda name: (inputs[name].ndim, inputs[name].size))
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
    from briskrl import devices

    return devices.to_torch(array, device)
