import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from briskrl import returns

NO, YES = False, True


@pytest.mark.parametrize(
    ("terminated", "truncated", "expected"),
    [(NO, YES, [4, 6, 1]), (YES, NO, [1.5, 1, 1]), (YES, YES, [1.5, 1, 1])],
)
def test_only_truncation_bootstraps_from_the_final_observation(terminated, truncated, expected):
    ends = [NO, terminated, NO], [NO, truncated, NO]
    assert returns.gae([1, 1, 1], [0, 0, 0], [0, 10, 0], *ends, gamma=0.5, lam=1)[1].tolist() == expected
    assert returns.td1([1, 1, 1], [0, 10, 0], *ends, gamma=0.5).tolist() == expected


def test_the_end_of_a_rollout_bootstraps():
    _, target = returns.gae([1, 1], [0, 0], [0, 4], [NO, NO], [NO, NO], gamma=0.5, lam=1)
    assert target.tolist() == [2.5, 3]


def estimates(reward, value, next_value, terminated, truncated, log_ratio, gamma, lam):
    ends = terminated, truncated
    advantage, target = returns.gae(reward, value, next_value, *ends, gamma=gamma, lam=lam)
    vtrace = returns.vtrace(reward, value, next_value, *ends, log_ratio=log_ratio, gamma=gamma, max_rho=1.5)
    return {
        "gae": advantage,
        "gae target": target,
        "td0": returns.td0(reward, next_value, terminated, gamma=gamma),
        "td1": returns.td1(reward, next_value, *ends, gamma=gamma),
        "td_lambda": returns.td_lambda(reward, next_value, *ends, gamma=gamma, lam=lam),
        "vtrace": vtrace[0],
        "vtrace target": vtrace[1],
        "return_to_go": returns.return_to_go(reward, *ends, gamma=gamma),
    }


def by_definition(reward, value, next_value, terminated, truncated, log_ratio, gamma, lam):
    """The same estimates at the first step of one column, as forward sums."""
    steps = next((t + 1 for t in range(len(reward)) if terminated[t] or truncated[t]), len(reward))
    discount = np.cumprod([1, *gamma])
    after = np.where(terminated, 0, next_value)
    error = reward + gamma * after - value
    n_step = [discount[: t + 1] @ reward[: t + 1] + discount[t + 1] * after[t] for t in range(steps)]
    rho, c = np.exp(log_ratio).clip(max=1.5), np.exp(log_ratio).clip(max=1)

    def vtrace_target(s):
        terms = [np.prod(gamma[s:t] * c[s:t]) * rho[t] * error[t] for t in range(s, steps)]
        return value[s] + sum(terms)

    advantage = sum(discount[t] * lam**t * error[t] for t in range(steps))
    return {
        "gae": advantage,
        "gae target": advantage + value[0],
        "td0": n_step[0],
        "td1": n_step[-1],
        "td_lambda": sum((1 - lam) * lam**t * n_step[t] for t in range(steps - 1))
        + lam ** (steps - 1) * n_step[-1],
        "vtrace": rho[0] * (reward[0] + gamma[0] * (vtrace_target(1) if steps > 1 else after[0]) - value[0]),
        "vtrace target": vtrace_target(0),
        "return_to_go": discount[:steps] @ reward[:steps],
    }


def random_inputs(shape, seed=0):
    rng = np.random.default_rng(seed)
    reward, value, next_value, log_ratio = rng.normal(size=(4, *shape))
    terminated, truncated = rng.random((2, *shape)) < 0.15
    return reward, value, next_value, terminated, truncated, log_ratio


@given(st.integers(1, 8), st.integers(0, 1000), st.sampled_from([0, 0.7, 1]))
def test_estimators_equal_their_definitions_with_a_gamma_for_each_step(steps, seed, lam):
    inputs = (*random_inputs((steps, 2), seed), np.random.default_rng(seed).random((steps, 2)))
    before = [x.copy() for x in inputs]
    results = estimates(*inputs, lam)
    for t, i in np.ndindex(steps, 2):
        expected = by_definition(*[x[t:, i] for x in inputs], lam)
        assert {name: result[t, i] for name, result in results.items()} == pytest.approx(expected)
    np.testing.assert_equal(inputs, tuple(before))


def test_vtrace_cuts_both_its_advantage_and_its_target_by_lambda():
    # The ratios are 1/2 and 1. The last error is 4, and the first is 1 + 0.5 * 2 = 2.
    steps = [1, 6], [0, 2], [2, 0], [False, True], [False, False]
    advantage, target = returns.vtrace(*steps, log_ratio=np.log([0.5, 1]), gamma=0.5, lam=0.5)
    assert advantage.tolist() == [0.5 * (2 + 0.25 * 4), 4] and target.tolist() == [1.5, 6]


@pytest.mark.parametrize("lam", [0, 0.7, np.linspace(0, 1, 20)])
def test_on_policy_vtrace_is_gae(lam):
    *steps, log_ratio = random_inputs((20, 3))
    steps[1][1:] = np.where((steps[3] | steps[4])[:-1], steps[1][1:], steps[2][:-1])
    np.testing.assert_allclose(
        returns.vtrace(*steps, log_ratio=0 * log_ratio, lam=lam), returns.gae(*steps, lam=lam)
    )


def test_a_nan_stays_out_of_terminated_steps_and_earlier_episodes():
    reward, value, next_value, terminated, truncated, log_ratio = random_inputs((20, 3))
    next_value[terminated] = np.nan
    truncated[-2], reward[-1] = True, np.nan
    for name, result in estimates(
        reward, value, next_value, terminated, truncated, log_ratio, 0.9, 0.8
    ).items():
        assert np.isfinite(result[:-1]).all(), name


def test_flags_and_gamma_serve_trailing_dimensions():
    reward, value, next_value, terminated, truncated, log_ratio = random_inputs((3, 3, 3))
    shared = terminated[..., 0], truncated[..., :1], log_ratio[..., 0], np.linspace(0.5, 1, 3), 0.8
    together = estimates(reward, value, next_value, *shared)
    for k in range(3):
        apart = estimates(reward[..., k:][..., :1], value[..., k], next_value[..., k], *shared)
        for name in together:
            np.testing.assert_allclose(together[name][..., k].ravel(), apart[name].ravel(), err_msg=name)


def check_tensors(device):
    inputs = random_inputs((6, 2))
    tensors = [torch.tensor(x, dtype=torch.float32, device=device, requires_grad=True) for x in inputs]
    expected = estimates(*inputs, 0.9, 0.8)
    for name, result in estimates(*tensors, 0.9, 0.8).items():
        assert (result.device.type, result.dtype, result.requires_grad) == (device, torch.float32, False)
        np.testing.assert_allclose(result.cpu(), expected[name], atol=1e-5)


def test_tensors_give_tensors():
    check_tensors("cpu")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_cuda_tensors_give_cuda_tensors():
    check_tensors("cuda")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_rollouts_arrays_mix_with_a_networks_values(dtype):
    value = torch.tensor([0, 4], dtype=dtype)
    _, target = returns.gae(np.ones(2), value * 0, value, np.zeros(2, bool), [NO, NO], gamma=0.5, lam=1)
    assert (target.tolist(), target.dtype) == ([2.5, 3], torch.float32)


def test_estimators_agree_with_torchrl():
    pytest.importorskip("torchrl", minversion="0.15")  # The V-trace of 0.12 differs from that of 0.15.
    peer = pytest.importorskip("torchrl.objectives.value.functional")
    inputs = [torch.tensor(x) for x in random_inputs((64, 8))]
    inputs = [x.float() if x.is_floating_point() else x for x in inputs]
    ours = estimates(*inputs, 0.9, 0.8)
    reward, value, after, terminated, truncated, log_ratio = (x.T[..., None].contiguous() for x in inputs)
    assert (terminated & ~truncated).any() and (truncated & ~terminated).any()
    ends = {"done": terminated | truncated, "terminated": terminated}
    gae = peer.generalized_advantage_estimate(0.9, 0.8, value, after, reward, **ends)
    vtrace = peer.vtrace_advantage_estimate(
        0.9, log_ratio, 0 * log_ratio, value, after, reward, rho_thresh=1.5, **ends
    )
    theirs = {
        "gae": gae[0],
        "gae target": gae[1],
        "td0": peer.td0_return_estimate(0.9, after, reward, terminated),
        "td1": peer.td1_return_estimate(0.9, after, reward, **ends),
        "td_lambda": peer.td_lambda_return_estimate(0.9, 0.8, after, reward, **ends),
        "vtrace": vtrace[0],
        "vtrace target": vtrace[1],
        "return_to_go": peer.reward2go(reward, ends["done"], 0.9),
    }
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name][..., 0].T, rtol=0, atol=1e-5, err_msg=name)


def test_bad_inputs_are_refused_by_name():
    zeros = np.zeros((4, 2))
    with pytest.raises(ValueError, match=r"value has shape \(4, 2\), but next_value has \(5, 2\)"):
        returns.gae(zeros, zeros, np.zeros((5, 2)), zeros, zeros)
    with pytest.raises(ValueError, match=r"terminated has shape \(2,\)"):
        returns.td0(zeros, zeros, zeros[0])
    with pytest.raises(ValueError, match="gamma must be from 0 to 1, not nan"):
        returns.td0(zeros, zeros, zeros, gamma=np.nan)
    with pytest.raises(ValueError, match=r"gamma must be from 0 to 1, not -1.0 at \[2\]"):
        returns.gae(zeros, zeros, zeros, zeros, zeros, gamma=[1, 0, -1, 0.5])
    with pytest.raises(ValueError, match=r"lam must be from 0 to 1, not nan at \[0, 0\]"):
        returns.td_lambda(zeros, zeros, zeros, zeros, lam=zeros + np.nan)
    with pytest.raises(ValueError, match="max_c must be at least 0, not -1"):
        returns.vtrace(zeros, zeros, zeros, zeros, zeros, log_ratio=zeros, max_c=-1)
    with pytest.raises(ValueError, match="first axis is the steps"):
        returns.td0(1, 1, NO)


def test_numpy_users_never_load_torch():
    code = "import briskrl, sys; briskrl.returns.td0([1], [1], [0]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
