"""A program is a list of instructions. Each takes some of the tensors so far, and adds its result to them."""

import math

import pytest
import torch
import torch.nn.functional as F
from compiler.comparing import WRITABLE, Spec, assert_same, draw, memory, threads
from hypothesis import given, settings
from hypothesis import strategies as st

import briskrl
from briskrl import nn


def axis(x, n):
    return n % x.ndim


def fit(y, x):
    """`y`, or some of its numbers, in a shape that broadcasts to that of `x`."""
    if y.ndim <= x.ndim and all(a in (1, b) for a, b in zip(y.shape[::-1], x.shape[::-1], strict=False)):
        return y
    return y.flatten().repeat(math.ceil(x.numel() / y.numel()))[: x.numel()].view(x.shape)


def matrix(x):
    return x.reshape(-1, x.shape[-1])


def mixed(x, y):
    return torch.tanh(x + 0.5 * fit(y, x))


VIEWS = [
    lambda x, y, n: x.transpose(0, axis(x, n)),
    lambda x, y, n: x[len(x) // 2 :],
    lambda x, y, n: x[..., ::2],
    lambda x, y, n: x.select(axis(x, n), -1),
    lambda x, y, n: x.unsqueeze(axis(x, n)) if x.ndim < 4 else x.squeeze(),
    lambda x, y, n: x.flatten(),
    lambda x, y, n: x.contiguous(),
    lambda x, y, n: x.chunk(2, -1)[-1],
    lambda x, y, n: x.detach(),
    lambda x, y, n: matrix(x).diagonal(),
]
# All are continuous and keep numbers small, so that a rounding error stays one.
VALUES = [
    lambda x, y, n: x + fit(y, x),
    lambda x, y, n: x * fit(y, x).sigmoid(),
    lambda x, y, n: x / (1 + fit(y, x).square()),
    lambda x, y, n: F.silu(x) - n / 4,
    lambda x, y, n: x.clone(),
    lambda x, y, n: x.double().sin().float(),
    lambda x, y, n: x.lerp(fit(y, x), 0.3),
    lambda x, y, n: (
        torch.cat([x, mixed(x, y)], axis(x, n))[:40, ..., :40] if x.ndim > 1 else torch.stack([x, -x])
    ),
    lambda x, y, n: x.sum(axis(x, n), keepdim=n > 3) / x.shape[axis(x, n)],
    lambda x, y, n: x.mean(),
    lambda x, y, n: x.expand(2, *x.shape).sum(0) / 2,
    lambda x, y, n: x.softmax(axis(x, n)),
    lambda x, y, n: x.logsumexp(axis(x, n)),
    lambda x, y, n: x.var(axis(x, n), correction=0).tanh(),
    lambda x, y, n: F.layer_norm(x, x.shape[-1:], eps=0.5),
    lambda x, y, n: x.cumsum(axis(x, n)).tanh(),
    lambda x, y, n: x.flip(0).roll(n, -1),
    lambda x, y, n: (matrix(x)[:, :40].T @ matrix(mixed(x, y))[:, :40] / x.numel()).tanh(),
    lambda x, y, n: F.linear(x, matrix(mixed(x, y))[:9]).tanh(),
    lambda x, y, n: x[torch.arange(n + 1) * 3 % len(x)],
    lambda x, y, n: x + torch.randn_like(x),
    lambda x, y, n: F.dropout(x, 0.25),
    lambda x, y, n: x[torch.randint(len(x), (n + 1,))],
    lambda x, y, n: x.index_select(0, torch.randperm(len(x))),
]
WRITES = [
    lambda x, y, n: x.add_(mixed(x, y)),
    lambda x, y, n: x.mul_(0.5),
    lambda x, y, n: x.tanh_().mul_(x),
    lambda x, y, n: x.copy_(fit(y, x).clone()),
    lambda x, y, n: x[-1:].fill_(n / 4),
    lambda x, y, n: x.clamp_(-1, 0.5),
    lambda x, y, n: x.uniform_(),
    lambda x, y, n: torch.sub(mixed(x, y), x, out=x),
    lambda x, y, n: x.index_add_(0, torch.randint(len(x), (len(x),)), mixed(x, y) / 4),
    lambda x, y, n: x.index_put_((torch.randperm(len(x)),), mixed(x, y)),
    lambda x, y, n: x.masked_fill_(torch.rand(x.shape) < 0.3, 0.25),
]

numbers = st.integers(0, 7)
shapes = st.lists(st.sampled_from([1, 2, 3, 7, 17]), min_size=1, max_size=2).map(tuple)
specs = st.lists(
    st.builds(Spec, shapes, st.just(torch.float32), st.sampled_from(WRITABLE), st.just("plain")),
    min_size=4,
    max_size=4,
)


def programs(*kinds):
    instruction = st.tuples(st.one_of([st.sampled_from(kind) for kind in kinds]), numbers, numbers, numbers)
    return st.lists(instruction, min_size=4, max_size=12)


def execute(program, tensors):
    tensors = list(tensors)
    for instruction, first, second, n in program:
        x, y = tensors[-1 - first % len(tensors)], tensors[-1 - second % len(tensors)]
        tensors.append(torch.atleast_1d(instruction(x, y, n)))
    return tensors


def strictly(function):
    return briskrl.jit(function, strict=True)


def plainly(function):
    return function


@pytest.fixture(autouse=True)
def one_thread_and_own_random_numbers():
    with threads(1), torch.random.fork_rng(devices=[]):
        yield


# What each call passes as its second argument: a tensor of its own, the first argument, or one from outside.
aliases = st.lists(st.sampled_from(["fresh", "argument", "outside"]), min_size=4, max_size=4)


@settings(max_examples=100)
@given(programs(VIEWS, VALUES, WRITES), specs, aliases, st.sets(numbers, max_size=3))
def test_results_and_writes_are_those_of_plain_torch(program, specs, aliases, returned):
    def history(wrap):
        torch.manual_seed(0)
        outside, seen = draw(specs[:2], 100), []

        @wrap
        def step(*arguments):
            tensors = execute(program, [*outside, *arguments])
            return [tensors[-1 - i] for i in sorted(returned)]

        for call, alias in enumerate(aliases):
            first, fresh, third = draw([specs[0], specs[0], specs[2]], call)
            arguments = first, {"fresh": fresh, "argument": first, "outside": outside[0]}[alias], third
            results = step(*arguments)
            seen.append([x.clone() for x in (*results, *map(memory, (*arguments, *outside)))])
        return seen, torch.get_rng_state()

    assert_same(history(strictly), history(plainly), tolerance=1e-4)


# A large `eps`, since Adam would otherwise turn the rounding error of a gradient of 0 into a whole step.
OPTIMIZERS = [
    lambda weights: nn.Adam(weights, lr=0.05, eps=0.1),
    lambda weights: nn.Adam(weights, lr=0.05, eps=0.1, max_grad_norm=0.05),
    lambda weights: torch.optim.Adam(weights, lr=0.05, eps=0.1, fused=True),
    lambda weights: torch.optim.SGD(weights, lr=0.1, momentum=0.5, weight_decay=0.1),
    lambda weights: torch.optim.SGD(weights, lr=0.1, momentum=0.5, nesterov=True, foreach=True),
]


@settings(max_examples=40)
@given(programs(VIEWS, VALUES, VALUES), specs, st.sampled_from(OPTIMIZERS), st.booleans(), st.booleans())
def test_training_follows_plain_torch(program, specs, make_optimizer, drops_gradients, writes_a_part):
    def history(wrap):
        torch.manual_seed(0)
        weights = [torch.nn.Parameter(x.contiguous().clone()) for x in draw(specs[:3], 100)]
        targets, optimizer, seen = [x.detach().clone() for x in weights], make_optimizer(weights), []

        def step(x):
            *_, before, last = tensors = execute(program, [targets[0], x, *weights])
            if writes_a_part:
                (last := last.clone())[..., ::2].mul_(0.5)
            loss = mixed(last, before).square().mean() + sum(x.sin().mean() for x in tensors[2::2])
            if isinstance(optimizer, nn.Adam):
                optimizer.minimize(loss)
            else:
                optimizer.zero_grad(set_to_none=drops_gradients)
                loss.backward()
                optimizer.step()
            with torch.no_grad():
                for target, weight in zip(targets, weights, strict=True):
                    target.lerp_(weight, 0.25)
            return loss.detach()

        step(*draw(specs[3:], 10))  # It makes the optimiser's state.
        step = wrap(step)
        for call in range(4):
            loss = step(*draw(specs[3:], call))
            gradients = [None if x.grad is None else x.grad.clone() for x in weights]
            seen.append([loss, gradients, [x.detach().clone() for x in (*weights, *targets)]])
        return seen, torch.get_rng_state()

    assert_same(history(strictly), history(plainly), tolerance=1e-4)
