"""Runs a function with and without `jit` on equal tensors, and compares the results and all of the memory."""

import math
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple
from unittest import mock

import llvmlite.binding as binding
import pytest
import torch

import briskrl
from briskrl.compiler import llvm
from briskrl.compiler.recording import map_tensors, tensors_in

LAYOUTS = ("dense", "transposed", "sliced", "offset", "broadcast")
WRITABLE = LAYOUTS[:-1]
SPECIAL = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-40, -1e-40, 1.0, -1.0]
PROCESSORS = ("host", "avx2", "sse2")


class Spec(NamedTuple):
    """A kind of tensor. Its `values` are "plain", "special", "positive", or a range of distinct indices per row."""

    shape: tuple
    dtype: torch.dtype = torch.float32
    layout: str = "dense"
    values: object = "plain"

    def draw(self, generator):
        shape = tuple(self.shape)
        if self.layout == "broadcast" and shape:
            return self._replace(shape=(1, *shape[1:]), layout="offset").draw(generator).expand(shape)
        values = self._numbers(shape, generator)
        # What lies between and around the elements is compared too, which shows a stray write.
        memory = torch.full((2 ** len(shape) * math.prod(n + 1 for n in shape) + 3,), 7).to(self.dtype)
        if self.layout == "transposed":
            place = memory[: values.numel()].view(shape[::-1]).permute(tuple(range(len(shape)))[::-1])
        elif self.layout == "sliced":
            place = memory[3:].view([2 * n + 2 for n in shape])[tuple(slice(1, 2 * n + 1, 2) for n in shape)]
        else:
            place = memory[3 * (self.layout == "offset") :][: values.numel()].view(shape)
        return place.copy_(values)

    def _numbers(self, shape, generator):
        def integers(low, high):
            return torch.randint(low, high, shape, generator=generator)

        if isinstance(self.values, range):
            if not shape or shape[-1] > len(self.values):
                return integers(self.values.start, max(self.values.stop, 1))
            order = torch.rand(*shape[:-1], len(self.values), generator=generator).argsort()
            return order[..., : shape[-1]] + self.values.start
        if self.dtype == torch.bool:
            return integers(0, 2)
        if not self.dtype.is_floating_point:
            small, limits = integers(-4, 5), torch.iinfo(self.dtype)
            if self.values != "special":
                return small.abs() + 1 if self.values == "positive" or not self.dtype.is_signed else small
            # Neighbours near the limits, which a float could not tell apart.
            return small + torch.tensor([0, limits.min + 4, limits.max - 4])[integers(0, 3)]
        values = 2 * torch.randn(shape, generator=generator, dtype=torch.float64)
        if self.values == "special":
            share = integers(0, 3 if generator.initial_seed() % 2 else 30) == 0
            return torch.tensor(SPECIAL, dtype=torch.float64)[integers(0, len(SPECIAL))].where(share, values)
        return values.abs() + 0.1 if self.values == "positive" else values


def draw(specs, seed):
    generator = torch.Generator().manual_seed(seed)
    return [spec.draw(generator) for spec in specs]


def memory(tensor):
    return tensor.new_empty(0).set_(tensor.untyped_storage())


def assert_same(actual, expected, tolerance=1e-5):
    """Integers must be equal. Floats may differ by `tolerance` in float32, and by far less in float64."""
    assert map_tensors(lambda _: 0, actual) == map_tensors(lambda _: 0, expected)
    for ours, torchs in zip(tensors_in(actual), tensors_in(expected), strict=True):
        allowed = {torch.float32: tolerance, torch.float64: tolerance * 1e-7}.get(torchs.dtype, 0)
        torch.testing.assert_close(ours, torchs, rtol=allowed, atol=allowed, equal_nan=True)


def compare(function, specs, tolerance=1e-5, calls=3):
    """Returns the step. Only a call after the first shows that nothing is left over from the recording."""
    step = briskrl.jit(function, strict=True)
    for seed in range(calls):
        ours, torchs = draw(specs, seed), draw(specs, seed)
        expected = function(*torchs)
        try:
            assert_same(step(*ours), expected, tolerance)
            assert_same(list(map(memory, ours)), list(map(memory, torchs)), tolerance)
        except AssertionError as error:
            error.add_note(f"Call {seed} with {specs}. {step.explain()}")
            raise
    assert len(step.explain().splitlines()) == 1
    return step


def is_native(step):
    return "native code" in step.explain() and "torch" not in step.explain()


@cache
def _processor(name):
    if name == "host":
        return llvm.host()
    if not binding.get_process_triple().startswith("x86_64"):
        pytest.skip("The host is not an x86.")
    if name == "sse2":
        return llvm.Processor("x86-64", "")
    features = binding.get_host_cpu_features()
    if not features.get("avx512f"):
        pytest.skip("The host has no AVX-512 to turn off.")
    return llvm.Processor("haswell", "+avx,+avx2,+fma")


@contextmanager
def processor(name):
    with mock.patch.object(llvm, "_host", mock.Mock(return_value=_processor(name))):
        yield


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
