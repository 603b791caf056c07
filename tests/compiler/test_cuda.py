"""With graphs on, a compiled function has the effects that plain torch has on a GPU, or else runs as plain torch."""

import pytest
import torch
from torch import nn

import briskrl
from briskrl.compiler import run_settings
from briskrl.nn import seeded

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
CALLS = 10  # A graph is recorded at the fifth.


@pytest.fixture(autouse=True)
def graphs():
    with run_settings("auto", True):
        yield


def full(value):
    return torch.full((2, 3), float(value), device="cuda")


def test_results_in_a_list_are_not_overwritten_by_later_calls():
    step = briskrl.jit(lambda x: [x + 1], strict=True)
    results = [step(full(i)) for i in range(CALLS)]
    assert [x[0][0, 0].item() for x in results] == list(range(1, CALLS + 1))
    assert "a CUDA graph" in step.explain()


def test_a_write_into_an_argument_reaches_the_caller():
    step, x = briskrl.jit(lambda x: x.add_(1).sum()), full(0)
    with pytest.warns(UserWarning, match="writes into a tensor that it is given"):
        for _ in range(CALLS):
            step(x)
    assert x[0, 0].item() == CALLS


def test_work_on_the_cpu_goes_on():
    count = torch.zeros(())
    counting, drawing = briskrl.jit(lambda x: x * count.add_(1)), briskrl.jit(lambda x: x * torch.rand(()))
    with pytest.warns(UserWarning, match="tensors on the CPU and on the GPU"):
        counts, draws = ([step(full(1))[0, 0].item() for _ in range(CALLS)] for step in (counting, drawing))
    assert counts == list(range(1, CALLS + 1)) and len(set(draws)) == CALLS


@pytest.mark.parametrize("every", [1, 3])
def test_gradients_reach_an_optimiser_outside_the_function(every):
    weight = nn.Parameter(torch.zeros(3, device="cuda"))
    optimizer, step = torch.optim.SGD([weight], 1), briskrl.jit(lambda x: (x * weight).sum().backward())
    for i in range(1, 3 * CALLS + 1):
        step(full(i))
        if i % every == 0:
            optimizer.step()
            optimizer.zero_grad()
    assert weight.tolist() == [-2 * sum(range(3 * CALLS + 1))] * 3
    assert every > 1 or "a CUDA graph" in step.explain()


@pytest.mark.parametrize("options", [{}, {"fused": True}, {"capturable": True}], ids=str)
@pytest.mark.filterwarnings("ignore:.*(runs as plain torch|capturable=True)")
def test_a_torch_optimiser_inside_the_function_ends_at_the_same_weights(options):
    def trained(wrap):
        with seeded(0):
            net = nn.Linear(3, 1).cuda()
        optimizer = torch.optim.Adam(net.parameters(), 0.1, **options)

        @wrap
        def step(x):
            optimizer.zero_grad()
            net(x).square().mean().backward()
            optimizer.step()

        for i in range(2 * CALLS):
            optimizer.param_groups[0]["lr"] = 0.1 if i < CALLS else 0.01
            step(full(i))
        return net.state_dict()

    torch.testing.assert_close(trained(briskrl.jit), trained(lambda function: function))


def test_large_tensors_get_a_graph_too():
    step, x = briskrl.jit(lambda x: (x + 1).sum()), torch.zeros(2**25, device="cuda")
    assert [step(x).item() for _ in range(CALLS)] == [2**25] * CALLS
    assert "a CUDA graph" in step.explain()


@pytest.mark.parametrize("cuda_graphs", [False, True])
@pytest.mark.parametrize("algo", ["ppo", "pqn"])
def test_a_torch_environment_is_learned_on_the_gpu(algo, cuda_graphs):
    kind, steps, least, settings = {
        "ppo": (briskrl.TorchCartPole, 60_000, 200, {"rollout_steps": 16, "epochs": 4, "lr": 3e-3}),
        "pqn": (briskrl.TorchCartPole, 150_000, 100, {}),
    }[algo]
    settings |= {"cuda_graphs": cuda_graphs, "jit": cuda_graphs or "auto", "progress": False}
    agent = briskrl.train(algo, kind(64, "cuda"), steps=steps, eval_every_steps=0, **settings)
    assert agent.updates and briskrl.evaluate(agent, kind(8, "cuda"), episodes=8).mean > least
