"""GAE against TorchRL and Tianshou on 512 steps of 32 environments. Run: python benchmarks/returns.py"""

import numpy as np
import timing
import torch
from tianshou.algorithm.algorithm_base import _gae
from torchrl.objectives.value import functional as torchrl

from briskrl.returns import gae

STEPS, ENVS, GAMMA, LAM = 512, 32, 0.99, 0.95


def main():
    rng = np.random.default_rng(0)
    reward, value, next_value = rng.normal(size=(3, STEPS, ENVS)).astype(np.float32)
    terminated, truncated = rng.random((2, STEPS, ENVS)) < 0.005
    arrays = reward, value, next_value, terminated, truncated
    tensors = [torch.from_numpy(x) for x in arrays]

    # Each peer gets the data in its own layout, prepared outside the timing.
    r, v, after, term, trunc = (x.T[..., None].contiguous() for x in tensors)
    for_torchrl = GAMMA, LAM, v, after, r, term | trunc, term
    ends = terminated | truncated
    ends[-1] = True
    flat_r, flat_v, flat_after, alive, ends = (
        x.T.ravel() for x in (reward, value, next_value, ~terminated, ends)
    )

    def tianshou():
        """What `compute_episodic_return` does, less its look-ups in the buffer."""
        advantage = _gae(flat_v, flat_after * alive, flat_r, ends, GAMMA, LAM)
        return advantage, advantage + flat_v

    contenders = {
        "briskrl, NumPy": lambda: gae(*arrays, gamma=GAMMA, lam=LAM),
        "briskrl, tensors": lambda: gae(*tensors, gamma=GAMMA, lam=LAM),
        "Tianshou": tianshou,
        "TorchRL, loop": lambda: torchrl.generalized_advantage_estimate(*for_torchrl),
        "TorchRL, vectorised": lambda: torchrl.vec_generalized_advantage_estimate(*for_torchrl),
    }
    expected = gae(*arrays, gamma=GAMMA, lam=LAM)[0]
    for name, run in contenders.items():
        advantage = np.asarray(run()[0])
        advantage = advantage if "briskrl" in name else advantage.reshape(ENVS, STEPS).T
        np.testing.assert_allclose(advantage, expected, atol=1e-4, err_msg=name)

    def microseconds(run):
        return lambda: 1e6 / timing.rate(lambda: bool(run()), 0.05)

    times = timing.interleave({name: microseconds(run) for name, run in contenders.items()}, 21)
    rows = [(name, f"{time:,.0f}", f"{time / times['briskrl, tensors']:.1f}") for name, time in times.items()]
    print(timing.table(["GAE", "µs", "against briskrl on tensors"], rows))
    print(
        timing.machine("numpy", "numba", "torch", "torchrl", "tianshou"), f"{torch.get_num_threads()} threads"
    )


if __name__ == "__main__":
    main()
