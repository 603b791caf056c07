"""Estimators of returns and advantages, for NumPy arrays or tensors whose first axis is time.

Inputs have the shape `[steps, ...]`, and are aligned on their leading axes. For example, flags of shape `[steps,
num_envs]` can go with values of shape `[steps, num_envs, k]`. `gamma` and `lam` are numbers, or arrays with one number
for each step.

`next_value[t]` is the value of `next_obs[t]`. A terminated step never bootstraps, whatever its `next_value` holds. A
truncated step and the last step always bootstrap.

If any input is a tensor, the results are tensors on its device, without a gradient. They have the precision of the
values, and at least float32.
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
    """Returns generalised advantage estimates (Schulman et al. 2016), and the value targets `value + advantage`.

        delta[t] = reward[t] + gamma * next_value[t] - value[t]
        advantage[t] = delta[t] + gamma * lam * advantage[t + 1]

    `next_value[t]` is left out where the step terminated, and `advantage[t + 1]` wherever the episode ended.
    """
    if getattr(value, "is_cuda", False) and _plain(
        gamma, lam, value, reward, next_value, terminated, truncated
    ):
        return _gae_on_device(reward, value, next_value, terminated, truncated, gamma, lam)
    like, (value, next_value, reward, terminated, truncated, gamma, lam) = _align(
        value=value,
        next_value=next_value,
        reward=reward,
        terminated=terminated,
        truncated=truncated,
        gamma=gamma,
        lam=lam,
    )
    advantage = _sum_errors(reward, value, next_value, terminated, terminated | truncated, gamma, gamma * lam)
    return _to(like, advantage), _to(like, value + advantage)


def td0(reward: Array, next_value: Array, terminated: Array, *, gamma: Array = 0.99) -> Array:
    """Returns the one-step targets `reward + gamma * next_value`, which are just `reward` where the step terminated."""
    like, arrays = _align(next_value=next_value, reward=reward, terminated=terminated, gamma=gamma)
    next_value, reward, terminated, gamma = arrays
    return _to(like, reward + gamma * np.where(terminated, 0, next_value))


def td1(
    reward: Array, next_value: Array, terminated: Array, truncated: Array, *, gamma: Array = 0.99
) -> Array:
    """Returns Monte Carlo targets, which bootstrap only at a truncation and at the last step."""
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
    """Returns the TD(lambda) targets `G[t] = reward[t] + gamma * ((1 - lam) * next_value[t] + lam * G[t + 1])`."""
    like, (next_value, reward, terminated, truncated, gamma, lam) = _align(
        next_value=next_value, reward=reward, terminated=terminated, truncated=truncated, gamma=gamma, lam=lam
    )
    stop = terminated | truncated
    stop[-1:] = True
    share = np.where(stop, 1, 1 - lam)
    final, zeros = terminated | (share == 0), np.zeros_like(reward)
    return _to(like, _sum_errors(reward, zeros, next_value, final, stop, gamma * share, gamma * lam))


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
    """Returns V-trace's advantages and value targets, for steps that an older policy took (Espeholt et al. 2018).

    `log_ratio` is each action's log-probability under the current policy, minus that under the policy that took it. Let
    `rho = min(ratio, max_rho)` and `c = lam * min(ratio, max_c)`. `delta` and the ends of episodes are as in `gae`.
    Then:

        target[t] - value[t] = rho[t] * delta[t] + gamma * c[t] * (target[t + 1] - value[t + 1])
        advantage[t] = rho[t] * (delta[t] + gamma * lam * (target[t + 1] - value[t + 1]))

    With `lam=1`, that is the paper's advantage. With ratios of 1, both results equal those of `gae` for any `lam`.
    """
    for name, limit in {"max_rho": max_rho, "max_c": max_c}.items():
        if not np.all(limit >= 0):
            raise ValueError(f"{name} must be at least 0, not {limit}.")
    like, (value, next_value, reward, terminated, truncated, log_ratio, gamma, lam) = _align(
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
    if np.any(lam != 1):
        next_target = lam * next_target + (1 - lam) * next_value
    advantage = rho * (reward + gamma * np.where(terminated, 0, next_target) - value)
    return _to(like, advantage), _to(like, target)


def return_to_go(reward: Array, terminated: Array, truncated: Array, *, gamma: Array = 0.99) -> Array:
    """Returns the discounted sum of rewards from each step to the end of its episode, without bootstrapping.

    An episode that has not ended is summed up to the last step.
    """
    like, arrays = _align(reward=reward, terminated=terminated, truncated=truncated, gamma=gamma)
    reward, terminated, truncated, gamma = arrays
    done, zeros = terminated | truncated, np.zeros_like(reward)
    return _to(like, _sum_errors(reward, zeros, zeros, done, done, gamma, gamma))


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
    stride = np.uint64(width)  # Unsigned, which spares the test for a negative index.
    for t in range(steps - 2, -1, -1):
        for i in range(stride):
            at = np.uint64(t) * stride + np.uint64(i)
            later = decays[at] * sums[at + stride]
            sums[at] += later if decays[at] != 0 else zero
    return sums


def _gae_on_device(
    reward: Array,
    value: Array,
    next_value: Array,
    terminated: Array,
    truncated: Array,
    gamma: float,
    lam: float,
) -> tuple[Array, Array]:
    """`gae` in log2(steps) passes (Hillis and Steele 1986). A trip to the host would have to wait for the GPU."""
    torch = sys.modules["torch"]
    dtype = torch.promote_types(value.dtype, torch.float32)
    reward, value, next_value = (x.detach().to(dtype) for x in (reward, value, next_value))
    sums = reward + torch.where(terminated.bool(), 0, gamma * next_value) - value
    # `reaches[t]` says that no episode ends within the `span` steps that `sums[t]` covers so far.
    reaches, span = ~(terminated.bool() | truncated.bool()), 1
    while span < len(sums) and (decay := (gamma * lam) ** span):
        sums[:-span] += torch.where(reaches[:-span], decay * sums[span:], 0)
        reaches[:-span] = reaches[:-span] & reaches[span:]
        span *= 2
    return sums, value + sums


def _plain(gamma: Array, lam: Array, like: Any, *others: Array) -> bool:
    """Whether the factors are valid numbers, and the rest tensors of one shape on one device."""
    numbers = all(isinstance(x, int | float) and 0 <= x <= 1 for x in (gamma, lam))
    return (
        numbers
        and like.ndim
        and all(type(x) is type(like) and (x.shape, x.device) == (like.shape, like.device) for x in others)
    )


def _align(**inputs: Array) -> tuple[Any, list[Array]]:
    """The first tensor, if any, and the inputs as NumPy arrays of one shape, with the first's precision."""
    torch, like, dtype, shapes = sys.modules.get("torch"), None, None, set()
    for name, data in inputs.items():
        if torch and type(data) is not float and isinstance(data, torch.Tensor):
            like = data if like is None else like
            data = (data.float() if data.dtype is torch.bfloat16 else data).numpy(force=True)
        if dtype is None:
            dtype = np.promote_types(np.asarray(data).dtype, np.float32)
        array = inputs[name] = np.asarray(data, bool if name in ("terminated", "truncated") else dtype)
        if name not in ("gamma", "lam"):
            shapes.add(array.shape)
        elif array.ndim:
            shapes.add(array.shape)
            if not (array.min(initial=0) >= 0 and array.max(initial=1) <= 1):
                at = np.argwhere(~((array >= 0) & (array <= 1)))[0].tolist()
                raise ValueError(f"{name} must be from 0 to 1, not {array[*at]} at {at}.")
        elif not 0 <= data <= 1:
            raise ValueError(f"{name} must be from 0 to 1, not {data}.")
    if () in shapes:
        raise ValueError(
            "Only gamma and lam may be single numbers. Pass the other arguments as arrays whose first axis is the "
            "steps."
        )
    return like, list(inputs.values()) if len(shapes) == 1 else _broadcast(inputs)


def _broadcast(inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
    """Unlike NumPy's rule, this lines shapes up on their leading axes."""
    widest = max(inputs, key=lambda name: (inputs[name].ndim, inputs[name].size))
    shape, arrays = inputs[widest].shape, []
    for name, array in inputs.items():
        leading = array.shape[:-1] if array.ndim > 1 and array.shape[-1] == 1 else array.shape
        if leading != shape[: len(leading)]:
            raise ValueError(
                f"{name} has shape {array.shape}, but {widest} has {shape}. "
                "Give them the same leading axes, with steps first."
            )
        arrays.append(np.broadcast_to(array.reshape(leading + (1,) * (len(shape) - len(leading))), shape))
    return arrays


def _to(like: Any, array: np.ndarray) -> Array:
    if like is None:
        return array
    if like.is_cpu:
        return sys.modules["torch"].from_numpy(array)
    from briskrl import devices

    return devices.to_torch(array, like.device)
