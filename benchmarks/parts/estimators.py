"""Each library's return estimators on the same steps. Each gets them in its own layout, outside the timing."""

import functools
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch

from briskrl import returns

STEPS, GAMMA, LAM = 512, 0.99, 0.95


@functools.cache
def steps(envs):
    """`[steps, envs]` arrays, with an episode's end at about every hundredth step."""
    rng = np.random.default_rng(0)
    reward, value, next_value, log_ratio = rng.normal(size=(4, STEPS, envs)).astype(np.float32)
    terminated, truncated = rng.random((2, STEPS, envs)) < 0.005
    return {
        "reward": reward,
        "value": value,
        "next_value": next_value,
        "log_ratio": 0.1 * log_ratio,
        "terminated": terminated,
        "truncated": truncated,
    }


def _laid_out(envs, layout):
    return SimpleNamespace(**{name: layout(x) for name, x in steps(envs).items()})


def briskrl(name, envs, tensors=False):
    x = _laid_out(envs, torch.from_numpy if tensors else np.asarray)
    ends, values = (x.terminated, x.truncated), (x.reward, x.value, x.next_value)
    return {
        "gae": partial(returns.gae, *values, *ends, gamma=GAMMA, lam=LAM),
        "td0": partial(returns.td0, x.reward, x.next_value, x.terminated, gamma=GAMMA),
        "td1": partial(returns.td1, x.reward, x.next_value, *ends, gamma=GAMMA),
        "td_lambda": partial(returns.td_lambda, x.reward, x.next_value, *ends, gamma=GAMMA, lam=LAM),
        "vtrace": partial(returns.vtrace, *values, *ends, log_ratio=x.log_ratio, gamma=GAMMA),
        "return_to_go": partial(returns.return_to_go, x.reward, *ends, gamma=GAMMA),
    }[name]


def torchrl(name, envs, vectorised=False):
    from torchrl.objectives.value import functional

    x = _laid_out(envs, lambda x: torch.from_numpy(x).T[..., None].contiguous())
    done = x.terminated | x.truncated
    rest = x.next_value, x.reward, done, x.terminated
    function, *arguments = {
        "gae": ("generalized_advantage_estimate", GAMMA, LAM, x.value, *rest),
        "td0": ("td0_return_estimate", GAMMA, x.next_value, x.reward, x.terminated),
        "td1": ("td1_return_estimate", GAMMA, *rest),
        "td_lambda": ("td_lambda_return_estimate", GAMMA, LAM, *rest),
        "vtrace": (
            "vtrace_advantage_estimate",
            GAMMA,
            x.log_ratio,
            torch.zeros_like(x.value),
            x.value,
            *rest,
        ),
        "return_to_go": ("reward2go", x.reward, done, GAMMA),
    }[name]
    return partial(getattr(functional, "vec_" * vectorised + function), *arguments)


def tianshou(name, envs):
    """What `compute_episodic_return` does, less its look-ups in a buffer. Its one scan serves all but V-trace."""
    from tianshou.algorithm.algorithm_base import _gae

    x = _laid_out(envs, lambda x: x.T.ravel())
    alive, ends, zeros = ~x.terminated, x.terminated | x.truncated, np.zeros_like(x.value)
    ends[STEPS - 1 :: STEPS] = True

    def gae(value, lam):
        advantage = _gae(value, x.next_value * alive, x.reward, ends, GAMMA, lam)
        return advantage, advantage + value

    before = np.roll(x.next_value, 1)
    return {
        "gae": partial(gae, x.value, LAM),
        "td0": lambda: gae(before, 0.0)[1],
        "td1": lambda: gae(before, 1.0)[1],
        "td_lambda": lambda: gae(before, LAM)[1],
        "return_to_go": partial(_gae, zeros, zeros, x.reward, ends, GAMMA, 1.0),
    }[name]


def check(estimate, name, envs):
    """That a peer's first result is briskrl's."""
    expected, found = (x[0] if isinstance(x, tuple) else x for x in (briskrl(name, envs)(), estimate()))
    np.testing.assert_allclose(np.asarray(found).reshape(envs, STEPS).T, expected, atol=1e-3)
