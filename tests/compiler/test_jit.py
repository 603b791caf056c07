"""`briskrl.jit` gives the results and effects of plain torch, whatever a user's Python does."""

import argparse
import collections
import contextlib
import copy
import dataclasses
import functools
import gc
import itertools
import logging
import math
import os
import pickle
import random
import signal
import sys
import threading
import time
import types
import warnings
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import distributions, nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close

import briskrl
from briskrl.compiler import Attempt, purity, trial, versions

pytestmark = pytest.mark.filterwarnings("error:.*runs as plain torch")

X = torch.tensor([[1.0, -2.0, 3.0], [0.5, 0.25, -4.0]])
SCALE = 2.0


def is_native(step):
    return "native code for" in step.explain() and "lain torch" not in step.explain()


@contextlib.contextmanager
def one_warning(match=""):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield caught
    (warning,) = [x for x in caught if "runs as plain torch" in str(x.message)]
    assert match in str(warning.message)


def both_ways(case, calls=3):
    """Calls a case's function, makes its change, and calls it again: in plain torch, and then compiled."""
    histories = []
    for wrap in (lambda function: function, briskrl.jit):
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        with pytest.MonkeyPatch.context() as patch:
            function, change = case(patch)
            step = wrap(function)
            before = [step(X * (i + 1)) for i in range(calls)]
            change()
            histories.append((before, [step(X * (i + 1)) for i in range(calls)], torch.rand(())))
    assert_close(histories[1], histories[0], rtol=1e-4, atol=1e-5)
    with pytest.raises(AssertionError):  # Otherwise a stale step would pass.
        assert_close(histories[0][0], histories[0][1], rtol=1e-3, atol=1e-4)
    return step


def cases(group):
    """Runs a test on each function of a class."""
    found = {name: case for name, case in vars(group).items() if not name.startswith("_")}
    return pytest.mark.parametrize("case", found.values(), ids=found)


def setting(*target):
    return lambda: setattr(*target)


def inferring(module):
    return torch.no_grad()(lambda x: module(x))


def mlp():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3))


def descending(net, optimizer, loss=lambda y: (y - 1).square().mean()):
    def update(x):
        optimizer.zero_grad()
        loss(net(x)).backward()
        optimizer.step()
        return [weight.detach().clone() for weight in net.parameters()]

    return update


class Scaled(nn.Module):
    scale = 2.0

    def forward(self, x):
        return x * self.scale


@dataclasses.dataclass
class Config:
    scale: float = 2.0


class Changes:
    """Each gives a function that compiles, and a change that it must notice."""

    def attribute(_):
        module = Scaled()
        module.scale = 3.0
        return module, setting(module, "scale", 0.0)

    def attribute_that_hides_the_class_s(_):
        return (module := Scaled()), setting(module, "scale", 0.0)

    def attribute_that_takes_another_s_place(_):
        module = Scaled()
        module.other = None
        return module, lambda: (delattr(module, "other"), setattr(module, "scale", 0.0))

    def class_attribute(patch):
        return Scaled(), lambda: patch.setattr(Scaled, "scale", 0.0)

    def global_variable(patch):
        return lambda x: x * SCALE, lambda: patch.setitem(globals(), "SCALE", 0.0)

    def global_that_hides_a_builtin(patch):
        return lambda x: x * max(1, 2), lambda: patch.setitem(globals(), "max", min)

    def variable_of_a_module(_):
        config = types.ModuleType("config")
        config.scale = 2
        return lambda x: x * config.scale, setting(config, "scale", 0)

    def new_variable_of_a_module(_):
        config = types.ModuleType("config")
        return lambda x: x * getattr(config, "scale", 2), setting(config, "scale", 0)

    def new_attribute_of_a_tensor(_):
        weight = torch.ones(3)
        return lambda x: x * getattr(weight, "scale", 2), setting(weight, "scale", 0)

    def closure(_):
        scale = 2

        def change():
            nonlocal scale
            scale = 0

        return lambda x: x * scale, change

    def property_and_slots(_):
        class Doubled:
            __slots__ = ("half",)
            scale = property(lambda self: 2 * self.half)

        (holder := Doubled()).half = 1
        return lambda x: x * holder.scale, setting(holder, "half", 0)

    def nested_containers(_):
        table = {"scales": [1, (2, {"last": 3})]}
        return lambda x: x * table["scales"][1][1]["last"], lambda: table["scales"][1][1].update(last=0)

    def longer_list(_):
        scales = [1, 2]
        return lambda x: x * sum(scales), lambda: scales.append(5)

    def order_of_a_dict(_):
        table = {"a": 1, "b": 2}
        return lambda x: torch.stack([x * n for n in table.values()]), lambda: table.update(a=table.pop("a"))

    def order_of_named_layers(_):
        net = nn.Sequential(collections.OrderedDict(first=nn.Tanh(), second=Scaled()))
        return net, lambda: net.add_module("first", net._modules.pop("first"))

    def order_of_a_module_dict(_):
        parts = nn.ModuleDict({"a": nn.Tanh(), "b": Scaled()})
        return lambda x: [part(x) for part in parts.values()], lambda: parts.update({"a": parts.pop("a")})

    def member_of_a_set(_):
        flags = {"a"}
        return lambda x: x * ("b" in flags), lambda: flags.add("b")

    def user_dict(_):
        table = collections.UserDict(scale=2)
        return lambda x: x * table["scale"], lambda: table.update(scale=0)

    def chain_map(_):
        table = collections.ChainMap({}, {"scale": 2})
        return lambda x: x * table["scale"], lambda: table.update(scale=0)

    def dict_with_attributes(_):
        class Table(dict):
            __getattr__ = dict.__getitem__

        table = Table(scale=2)
        return lambda x: x * table.scale, lambda: table.update(scale=0)

    def environment_variable(patch):
        return lambda x: x * int(os.environ.get("SCALE", "2")), lambda: patch.setenv("SCALE", "0")

    def dataclass(_):
        config = Config()
        return lambda x: x * dataclasses.replace(config).scale, setting(config, "scale", 0.0)

    def namespace(_):
        args = argparse.Namespace(scale=2.0, log=sys.stderr)
        return lambda x: x * args.scale, setting(args, "scale", 0.0)

    def pattern(_):
        config = types.SimpleNamespace(gain=2)

        def function(x):
            match config:
                case object(gain=gain):
                    return x * gain

        return function, setting(config, "gain", 0)

    def context_manager(_):
        config = Config()

        @contextlib.contextmanager
        def scale():
            yield config.scale

        def function(x):
            with scale() as factor:
                return x * factor

        return function, setting(config, "scale", 0.0)

    def element_of_an_array(_):
        scales = np.ones(2)
        return lambda x: x * float(np.sqrt(scales[0])), lambda: scales.fill(4)

    def copied_state(_):
        net, target = mlp(), mlp()
        return inferring(lambda x: [target.load_state_dict(net.state_dict()), target(x)][1]), net[
            0
        ].bias.data.neg_

    def numpy_on_numbers(_):
        config = Config()
        return lambda x: x * np.prod(x.shape) * np.clip(config.scale, 0, 1), setting(config, "scale", 0.5)

    def swapped_method(_):
        return (module := Scaled()), setting(module, "forward", torch.neg)

    def patched_method(patch):
        return inferring(mlp()), lambda: patch.setattr(nn.Tanh, "forward", lambda _, x: x)

    def patched_call(patch):
        return Scaled(), lambda: patch.setattr(nn.Module, "__call__", lambda _, x: -x)

    def patched_function(patch):
        return lambda x: F.relu(x), lambda: patch.setattr(F, "relu", torch.neg)

    def patched_function_that_torch_calls(patch):
        return nn.ReLU(), lambda: patch.setattr(F, "relu", lambda x, inplace: -x)

    def patched_method_of_tensors(patch):
        return lambda x: x.relu(), lambda: patch.setattr(torch.Tensor, "relu", torch.Tensor.neg)

    def view_of_a_weight(_):
        weight = nn.Parameter(torch.ones(3))
        return inferring(lambda x: weight.expand_as(x)), setting(weight, "data", torch.zeros(3))

    def replaced_layer(_):
        return inferring(net := mlp()), setting(net, "0", nn.Linear(3, 4))

    def assigned_data(_):
        return inferring(net := mlp()), setting(net[0].weight, "data", torch.ones(4, 3))

    def data_changed_in_place(_):
        return inferring(net := mlp()), net[0].weight.data.zero_

    def other_dtype(_):
        net = mlp()
        return inferring(lambda x: net(x.to(net[0].weight.dtype))), net.double

    def dropout_turned_off(_):
        return (net := nn.Dropout(0.5)), net.eval

    def batch_norm_turned_off(_):
        net = nn.BatchNorm1d(3)
        return inferring(lambda x: (net(x), net.running_var.clone(), net.num_batches_tracked + 0)), net.eval

    def forward_hook(_):
        return (net := Scaled()), lambda: net.register_forward_hook(lambda _, __, y: -y)

    def removed_hook(_):
        return (net := Scaled()), net.register_forward_pre_hook(lambda _, x: -x[0]).remove

    def hook_for_all_modules(patch):
        hooks = nn.modules.module._global_forward_hooks
        return Scaled(), lambda: patch.setitem(hooks, -1, lambda _, __, y: -y)

    def gradient_hook(_):
        update = descending(net := mlp(), torch.optim.SGD(net.parameters(), 0.1))
        return update, lambda: net[0].weight.register_hook(torch.neg)

    def backward_hook(_):
        update = descending(net := mlp(), torch.optim.SGD(net.parameters(), 0.1))
        return update, lambda: net[2].register_full_backward_hook(lambda _, grads, __: (-grads[0],))

    def hook_after_accumulating(_):
        def negate(weight):
            weight.grad.neg_()

        update = descending(net := mlp(), torch.optim.SGD(net.parameters(), 0.1))
        return update, lambda: net[0].weight.register_post_accumulate_grad_hook(negate)

    def optimizer_s_hook(_):
        update = descending(net := mlp(), optimizer := torch.optim.SGD(net.parameters(), 0.1))
        return update, lambda: optimizer.register_step_pre_hook(lambda *_: net.zero_grad())

    def frozen_layer(_):
        update = descending(net := mlp(), torch.optim.Adam(net.parameters(), 0.1))
        return lambda x: (update(x), net[0].bias.grad is None), lambda: net[0].requires_grad_(False)

    def gradient_of_a_frozen_weight(_):
        weight = nn.Parameter(torch.ones(3), requires_grad=False)
        weight.grad, optimizer = torch.ones(3), torch.optim.SGD([weight], 0.1)
        return lambda x: optimizer.step() or weight + x, setting(weight, "grad", -torch.ones(3))

    def parametrisation(_):
        net = mlp()
        return inferring(net), lambda: parametrize.register_parametrization(net[0], "weight", Scaled())

    def weight_norm(_):
        net = parametrizations.weight_norm(nn.Linear(3, 3))
        return inferring(net), net.parametrizations.weight.original0.data.neg_

    def spectral_norm(_):
        return inferring(net := parametrizations.spectral_norm(nn.Linear(3, 3))), net.bias.data.neg_

    def autocast(_):
        def function(x):
            with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
                return net(x)

        return function, (net := nn.Linear(3, 3)).weight.data.neg_

    def reseeded_generator(_):
        generator = torch.Generator().manual_seed(0)
        return lambda x: x + torch.randn(3, generator=generator), lambda: generator.manual_seed(1)

    def custom_backward(_):
        class Reverse(torch.autograd.Function):
            scale = -1.0
            forward = staticmethod(lambda _, x: x.clone())
            backward = staticmethod(lambda _, grad: grad * Reverse.scale)

        net = mlp()
        update = descending(net, torch.optim.SGD(net.parameters(), 0.1), lambda y: Reverse.apply(y).sum())
        return update, setting(Reverse, "scale", 3.0)


@cases(Changes)
def test_a_change_between_calls_takes_effect_in_native_code(case):
    assert is_native(both_ways(case))


def nothing():
    pass


class Unfit:
    """Each gives a function that native code could not follow, and perhaps a change."""

    def counter(_):
        def function(x):
            config.scale += 1
            return x * config.scale

        config = Config()
        return function, nothing

    def global_counter(patch):
        def function(x):
            global SCALE
            SCALE += 1
            return x * SCALE

        patch.setitem(globals(), "SCALE", 0)
        return function, nothing

    def iterator(_):
        count = itertools.count()
        return lambda x: x * next(count), nothing

    def deque(_):
        seen = collections.deque(maxlen=5)
        return lambda x: seen.append(x) or sum(seen), nothing

    def kept_tensor(_):
        def function(x):
            state.sum = x if state.sum is None else state.sum + x
            return state.sum

        state = types.SimpleNamespace(sum=None)
        return function, nothing

    def numpy_s_global_draws(_):
        return lambda x: x * np.random.rand(), nothing

    def numpy_s_generator(_):
        rng = np.random.default_rng(0)
        return lambda x: x + torch.as_tensor(rng.normal(size=3)), nothing

    def python_s_draws(_):
        return lambda x: x * random.uniform(0, 1), nothing

    def default_argument(_):
        return lambda x, draw=random.random: x * draw(), nothing

    def function_that_only_torch_calls(_):
        layer, outputs = nn.Identity(), iter(torch.arange(6.0))
        layer.forward = functools.partial(next, outputs)
        return nn.Sequential(layer), nothing

    def reseeding(_):
        config = Config()
        return lambda x: torch.randn(3, generator=torch.manual_seed(config.scale)), setting(
            config, "scale", 0
        )

    def branch_on_a_value(_):
        limit = torch.tensor(100.0)
        return lambda x: x if x.sum().item() < limit else -x, limit.neg_

    def values_as_a_list(_):
        scales = torch.ones(2)
        return lambda x: x * scales.tolist()[0], scales.neg_

    def values_as_an_array(_):
        scales = torch.ones(2)
        return lambda x: x * float(np.exp(scales)[0]), scales.neg_

    def values_in_a_new_tensor(_):
        scale = torch.ones(())
        return lambda x: torch.tensor([x.sum(), scale]), scale.neg_

    def value_as_a_size(_):
        size = torch.tensor(1)
        return lambda x: x[:size], lambda: size.fill_(2)

    def mask(_):
        limit = torch.zeros(())
        return lambda x: x[x > limit], lambda: limit.fill_(-3)

    def shared_array(_):
        scales = np.ones(3, np.float32)
        return lambda x: x * torch.from_numpy(scales), lambda: scales.fill(0)

    def computed_name_with_a_default(_):
        config, name = types.SimpleNamespace(gain="2"), "gain"
        return lambda x: x * int(getattr(config, name, "1")), setting(config, "gain", "0")

    def computed_name_of_an_item(_):
        configs, name = {"first": types.SimpleNamespace(gain=2)}, "gain"
        return lambda x: x * getattr(configs["first"], name), setting(configs["first"], "gain", 0)

    def getattr_under_another_name(_):
        read = functools.partial(getattr, config := types.SimpleNamespace(gain=2))
        return lambda x: x * read("gain"), setting(config, "gain", 0)

    def pruned_layer(_):
        prune.l1_unstructured(layer := nn.Linear(3, 3), "weight", 0.5)
        return inferring(layer), layer.weight_orig.data.neg_

    def new_data_at_each_call(_):
        def function(x):
            weight.data = weight.data + x
            return weight.detach().clone()

        weight = nn.Parameter(torch.ones(2, 3))
        return function, nothing

    def new_data_for_a_gradient(patch):
        def function(x):
            weight.grad.data = x * 1
            return weight.grad + 0

        def change():
            assert torch.equal(weight.grad, 3 * X)
            X.neg_()

        (weight := torch.ones(2, 3, requires_grad=True)).grad = torch.zeros(2, 3)
        patch.setitem(globals(), "X", X.clone())
        return function, change

    def shrinking_list(_):
        scales = list(range(6))
        return lambda x: x * scales.pop(), nothing

    def values_in_an_old_fashioned_tensor(_):
        scale = torch.ones(())
        return lambda x: torch.Tensor([x.sum(), scale]), scale.neg_

    def array_as_an_operand(_):
        scales = np.ones(3, np.float32)
        return lambda x: x * scales, lambda: scales.fill(0)

    def cached_function(_):
        double = functools.cache(lambda n: 2 * n)
        return lambda x: x * double((config.scale,))[0], setting(config := Config(), "scale", 0.0)

    def scheduler_inside(_):
        update = descending(net := mlp(), optimizer := torch.optim.SGD(net.parameters(), 0.1))
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
        return lambda x: (update(x), scheduler.step()), nothing

    def error_that_is_caught_later(_):
        index = torch.tensor([0])
        return functools.partial(row_or_zeros, index), lambda: index.fill_(9)

    def error_that_is_caught_at_first(_):
        index = torch.tensor([9])
        return functools.partial(row_or_zeros, index), lambda: index.fill_(0)

    def error_that_is_suppressed(_):
        def function(x):
            with contextlib.suppress(IndexError):
                x = x[index]
            return x

        index = torch.tensor([0])
        return function, lambda: index.fill_(9)

    def graph_from_outside(_):
        def function(x):
            (doubled * x).sum().backward(retain_graph=True)
            return totals[0] + 0

        weight, totals = torch.ones(3, requires_grad=True), torch.zeros(1, 3)
        doubled, weight.grad = weight + weight, totals[0]
        return function, setting(weight, "grad", None)


def row_or_zeros(index, x):
    try:
        return x[index]
    except IndexError:
        return torch.zeros(1, 3)


@cases(Unfit)
def test_what_cannot_be_followed_runs_as_plain_torch_with_one_warning(case):
    with one_warning():
        both_ways(case)


class Effects:
    """Each gives a function, and another that counts how often the first has had its effect."""

    def appending(_):
        seen = []
        return lambda x: seen.append(1), lambda: len(seen)

    def printing(capsys):
        return lambda x: print("called"), lambda: capsys.readouterr().out.count("called")

    def printing_by_default(capsys):
        return lambda x, say=print: say("called"), lambda: capsys.readouterr().out.count("called")

    def logging(capsys):
        logger = logging.Logger("own")
        logger.addHandler(logging.StreamHandler(sys.stdout))
        return lambda x: logger.warning("called"), lambda: capsys.readouterr().out.count("called")

    def clock(_):
        times = {}
        return lambda x: times.update({time.perf_counter_ns(): 0}), lambda: len(times)

    def counting_in_a_user_list(_):
        seen = collections.UserList()
        return lambda x: seen.append(1), lambda: len(seen)

    def counting_in_an_array(_):
        count = np.zeros(1)
        return lambda x: count.fill(count[0] + 1), lambda: count[0]

    def counting_on_the_function(_):
        def function(x):
            function.calls = getattr(function, "calls", 0) + 1

        return function, lambda: function.calls

    def counting_on_a_python_module(_):
        def function(x):
            holder.calls = getattr(holder, "calls", 0) + 1

        holder = types.ModuleType("holder")
        return function, lambda: holder.calls

    def hook(_):
        (net := Scaled()).register_forward_hook(lambda *_: seen.append(1))
        seen = []
        return net, lambda: len(seen)

    def gradient_hook(_):
        (weight := torch.ones(3, requires_grad=True)).register_hook((seen := []).append)
        return lambda x: (weight * x).sum().backward(), lambda: len(seen)


@cases(Effects)
def test_a_side_effect_happens_once_at_each_call(case, capsys):
    function, count = case(capsys)
    total = torch.zeros(())
    step = briskrl.jit(lambda x: (total.add_(1), function(x)))
    with one_warning():
        for _ in range(5):
            step(X)
    assert count() == total == 5


def test_an_object_that_is_passed_in_is_used_at_each_call():
    step, count = briskrl.jit(lambda x, numbers: x * next(numbers)), itertools.count()
    with one_warning():
        assert [step(torch.ones(()), count) for _ in range(4)] == [0, 1, 2, 3]


def test_a_silent_logger_compiles_until_it_is_turned_on(caplog):
    logger = logging.getLogger("a user's")
    logger.debug("This fills the logger's cache of levels.")
    step = briskrl.jit(lambda x: logger.debug("called") or x + 1)
    step(X)
    assert is_native(step)
    with caplog.at_level(logging.DEBUG, logger.name), one_warning():
        for _ in range(4):
            step(X)
    assert caplog.messages == ["called"] * 4


def test_a_cache_that_is_filled_at_the_first_call_does_not_prevent_compiling():
    cache = {}

    @briskrl.jit
    def step(x):
        if "ones" not in cache:
            cache["ones"] = torch.ones(3)
        return x + cache["ones"]

    assert all(torch.equal(step(X), X + 1) for _ in range(3))
    assert is_native(step)


class Sequence(nn.Module):
    def __init__(self, core):
        super().__init__()
        self.core = core

    def forward(self, x):
        y = self.core(torch.stack([x, -x]))
        return y[0] if isinstance(y, tuple) else y


def log_probs(y):
    normal = distributions.Normal(y, y.exp())
    squashed = distributions.TransformedDistribution(normal, distributions.TanhTransform(cache_size=1))
    choice = distributions.Categorical(logits=y)
    parts = [
        choice.log_prob(choice.sample()) + choice.entropy(),
        squashed.log_prob(squashed.rsample()),
        distributions.Independent(normal, 1).log_prob(normal.sample()),
        distributions.kl_divergence(normal, distributions.Normal(0.0, 1.0)),
        distributions.Bernoulli(logits=y).entropy(),
        distributions.Beta(y.exp(), 2.0).log_prob(torch.tensor(0.3)),
        F.one_hot(y.argmax(1), 3) * y,
    ]
    return sum(part.mean() for part in parts)


NETWORKS = {
    "layer norm": lambda: nn.Sequential(nn.Linear(3, 8), nn.LayerNorm(8), nn.GELU(), nn.Dropout(0.2)),
    "convolution": lambda: nn.Sequential(
        nn.Unflatten(1, (1, 1, 3)), nn.Conv2d(1, 2, 3, padding=1), nn.BatchNorm2d(2), nn.MaxPool2d((1, 2))
    ),
    "gru": lambda: Sequence(nn.GRU(3, 4)),
    "lstm": lambda: Sequence(nn.LSTM(3, 4, batch_first=True)),
    "transformer": lambda: Sequence(nn.TransformerEncoderLayer(3, 1, 8, batch_first=True)),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_torch_s_layers_compile_for_learning_and_for_acting(name):
    def case(_):
        net = NETWORKS[name]()
        update, act = descending(net, torch.optim.SGD(net.parameters(), 0.1)), inferring(net)
        return lambda x: update(x) if net.training else [act(x)], net.eval

    assert is_native(both_ways(case, calls=2))


def test_distributions_compile_and_still_check_their_arguments(monkeypatch):
    monkeypatch.setattr(distributions.Distribution, "_validate_args", True)  # Importing TorchRL turns it off.

    def case(_):
        return descending(net := mlp(), torch.optim.SGD(net.parameters(), 0.01), log_probs), nothing

    step = both_ways(case, calls=2)
    assert is_native(step)
    with pytest.raises(ValueError, match="constraint"):
        step(X * math.nan)


OPTIMIZERS = {
    "adam": torch.optim.Adam,
    "adamw": functools.partial(torch.optim.AdamW, amsgrad=True),
    "rmsprop": torch.optim.RMSprop,
    "momentum": functools.partial(torch.optim.SGD, momentum=0.9, weight_decay=0.1),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_torch_s_optimizers_follow_a_scheduler_without_a_recording_for_each_rate(name):
    if torch.__version__ < "2.7" and name in ("rmsprop", "momentum"):
        pytest.skip("with torch 2.6, these run as plain torch under a scheduler")

    def train(wrap):
        torch.manual_seed(0)
        optimizer = OPTIMIZERS[name]((net := mlp()).parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
        step = wrap(descending(net, optimizer))
        for _ in range(50):  # which is more recordings than a strict step may make
            step(X)
            scheduler.step()
        return optimizer.state_dict()["state"], [(x.detach(), x.grad) for x in net.parameters()]

    assert_close(train(briskrl.jit(strict=True)), train(lambda update: update), rtol=1e-3, atol=1e-5)


def test_an_update_in_the_style_of_cleanrl_compiles():
    def case(_):
        args = argparse.Namespace(clip=0.2, tau=0.1, max_grad_norm=0.5)
        actor, critic, target = mlp(), mlp(), mlp()
        weights = [*actor.parameters(), *critic.parameters()]
        optimizer, action = torch.optim.Adam(weights, 0.01, eps=1e-5), torch.tensor([0, 2])

        def update(obs):
            with torch.no_grad():
                returns = 1 + 0.99 * target(obs).max(dim=1)[0]
            probs = distributions.Categorical(logits=actor(obs))
            ratio = (probs.log_prob(action) + np.log(3)).exp()
            advantage = (returns - returns.mean()) / (returns.std() + 1e-8)
            clipped = torch.clamp(ratio, 1 - args.clip, 1 + args.clip)
            loss = torch.max(-advantage * ratio, -advantage * clipped).mean() - 0.01 * probs.entropy().mean()
            loss += F.mse_loss(critic(obs).gather(1, action[:, None]).view(-1), returns)
            optimizer.zero_grad()
            loss.backward()
            norm = nn.utils.clip_grad_norm_(weights, args.max_grad_norm)
            optimizer.step()
            for own, slow in zip(critic.parameters(), target.parameters(), strict=True):
                slow.data.copy_(args.tau * own.data + (1 - args.tau) * slow.data)
            return {"loss": loss.detach(), "norm": norm}

        return update, setting(args, "clip", 0.01)

    assert is_native(both_ways(case))


def test_gradients_accumulate_over_calls():
    weight = torch.ones(3, requires_grad=True)
    step = briskrl.jit(lambda x: (weight * x).sum().backward(), strict=True)
    for calls in (3, 2):
        weight.grad = None
        for _ in range(calls):
            step(X)
        assert torch.equal(weight.grad, calls * X.sum(0))


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))

    @briskrl.jit(strict=True)
    def add(self, x):
        """Adds to the total."""
        return self.total.add_(x.sum())


def test_a_method_is_compiled_for_each_instance_and_each_copy():
    first, other = Counter(), Counter()
    assert first.add(torch.ones(2)) == 2
    copies = [copy.deepcopy(first), pickle.loads(pickle.dumps(first))]
    assert [counter.add(torch.ones(2)) for counter in (other, *copies, first)] == [2, 4, 4, 4]
    assert all(is_native(counter.add) for counter in (other, *copies, first))
    assert (first.add.__name__, first.add.__doc__) == ("add", "Adds to the total.")


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_the_copy_of_a_compiled_module_uses_its_own_tensors(duplicate):
    step = briskrl.jit(nn.Linear(3, 1, bias=False).requires_grad_(False), strict=True)
    before, other = step(X), duplicate(step)
    other.function.weight.neg_()
    assert torch.equal(other(X), -before) and torch.equal(step(X), before)


@briskrl.jit
def doubled(x):
    return 2 * x


def test_a_decorated_function_can_be_pickled():
    assert torch.equal(pickle.loads(pickle.dumps(doubled))(X), 2 * X)


def test_only_a_callable_can_be_compiled():
    with pytest.raises(TypeError, match="a function, a method or a module"):
        briskrl.jit(True)


def test_results_are_fresh_and_keep_their_nesting():
    Pair, state = collections.namedtuple("Pair", "same kept"), torch.zeros(2)
    step = briskrl.jit(lambda x: {"pair": Pair(x, state), "rest": [x + 1, None, 3, "text"]}, strict=True)
    first = step(x := torch.ones(2))
    step(torch.zeros(2))
    first["pair"].same.fill_(5), first["pair"].kept.fill_(5)
    assert (x.tolist(), state.tolist(), first["rest"][0].tolist()) == ([1, 1], [0, 0], [2, 2])
    assert first["rest"][1:] == [None, 3, "text"]


def test_a_result_that_needs_a_gradient_has_one():
    weight = torch.ones(3, requires_grad=True)
    step = briskrl.jit(lambda x: (weight * x).sum())
    with one_warning("returns a tensor that needs a gradient"):
        step(X).backward(), step(X).backward()
    assert torch.equal(weight.grad, 2 * X.sum(0))
    with torch.no_grad():
        assert step(X) == X.sum()
    assert "native code" in step.explain()


def test_an_argument_that_needs_a_gradient_gets_one():
    x = torch.ones(2, requires_grad=True)
    with one_warning("Pass it detached"):
        briskrl.jit(lambda x: 3 * x)(x).sum().backward()
    assert x.grad.tolist() == [3, 3]


def test_an_argument_is_written_into():
    step, x = briskrl.jit(lambda x: x[1:].add_(1), strict=True), torch.zeros(3)
    step(x), step(x)
    assert x.tolist() == [0, 2, 2]


@pytest.mark.parametrize(
    "change",
    [lambda x: x.unsqueeze_(0), lambda x: x.requires_grad_().sum().backward(), lambda x: x.set_(X + 1)],
)
def test_other_changes_to_an_argument_reach_the_caller(change):
    step, expected = briskrl.jit(lambda x: [change(x), None][1]), torch.zeros(2)
    change(expected)
    with one_warning():
        for _ in range(4):
            step(x := torch.zeros(2))
            assert_close((x, x.requires_grad, x.grad), (expected, expected.requires_grad, expected.grad))


def test_a_container_that_is_passed_in_is_changed_with_the_caller_s_own_values():
    step = briskrl.jit(lambda batch: batch.update(twice=2 * batch["x"]))
    with one_warning():
        for _ in range(2):
            step(batch := {"x": X, "rest": (rest := [])})
            assert torch.equal(batch["twice"], 2 * X) and batch["x"] is X and batch["rest"] is rest


def test_flags_choose_a_path_and_numbers_become_inputs():
    step = briskrl.jit(lambda x, n, flip=False: (-x if flip else x) * (n + 1 if n < 50 else 0), strict=True)
    for n in range(60):
        assert step(torch.ones(()), n, flip=n % 2 == 1) == (-1) ** n * (n + 1) * (n < 50)
    assert step(torch.ones(()), 0.5) == 1.5


def gradient(x, n):
    x = x.detach().requires_grad_()
    y = (x.clamp(-n, n) * n + x / n + n / x).lerp(x.sin(), n).add(x, alpha=n)
    return torch.autograd.grad(y.square().sum(), x)


ATTENTION = nn.TransformerEncoderLayer(10, 2, 8, batch_first=True).eval().requires_grad_(False)
USES_OF_A_NUMBER = {
    "gradient": gradient,
    "attention": lambda x, n: ATTENTION(x.view(10, 10, 10) * n),
    "arithmetic": lambda x, n: (x * n + n) / n - (n - x) + n / x,
    "scaled sum": lambda x, n: x.add(x.flip(0), alpha=n).sub(x, alpha=n),
    "scaled product": lambda x, n: x.addcmul(x, x.flip(0), value=n).addcdiv(x.flip(0), x, value=n),
    "lerp": lambda x, n: x.lerp(x.flip(0), n),
    "choice": lambda x, n: torch.where(x > n, x.clamp(-n, 2 * n), n),
    "float64": lambda x, n: x.double() * n,
    "bfloat16": lambda x, n: x.bfloat16() * n,
    "promotion": lambda x, n: (x[0].double() * n, torch.lerp(x, x.flip(0), n), (x > 0) * n),
    "power": lambda x, n: x.abs() ** n * math.exp(n),
}


@pytest.mark.parametrize("name", USES_OF_A_NUMBER)
def test_a_number_rounds_the_same_whether_or_not_it_has_changed_before(name):
    function, x = USES_OF_A_NUMBER[name], torch.randn(1000, generator=torch.Generator().manual_seed(0))
    used, fresh = briskrl.jit(function, strict=True), briskrl.jit(function, strict=True)
    used(x, 0.1), used(x, 0.2)
    assert_close(used(x, 0.37), fresh(x, 0.37), rtol=0, atol=0)
    assert_close(used(x, 0.37), function(x, 0.37), rtol=1e-4, atol=1e-5)


def test_numbers_in_lists_and_read_only_dicts_become_inputs():
    class ReadOnly(dict):
        __setitem__ = None

    scales, shifts = [0.0], ReadOnly(last=0.0)
    step = briskrl.jit(lambda x: x * scales[0] + shifts["last"], strict=True)
    for n in map(float, range(40)):
        scales[0] = n
        shifts.update(last=n)
        assert step(torch.ones(())) == 2 * n


def test_another_thread_reads_and_writes_a_number_while_it_is_being_recorded(monkeypatch):
    algo, seen, note = types.SimpleNamespace(progress=0.5), [], trial.Recording.note

    def meddle():
        seen.append(f"{algo.progress:.2f}")
        algo.progress = 0.75

    def paused(self, *args):
        if self.must_undo and not seen:
            (thread := threading.Thread(target=meddle)).start()
            thread.join()
        note(self, *args)

    monkeypatch.setattr(trial.Recording, "note", paused)
    step = briskrl.jit(lambda x: x * algo.progress)
    with one_warning("changes progress"):
        step(X)
    assert seen == ["0.50"] and algo.progress == 0.75 and torch.equal(step(X), 0.75 * X)


def test_a_number_that_cannot_be_an_input_ends_in_plain_torch():
    config = Config()
    step = briskrl.jit(lambda x: x * math.sqrt(config.scale))
    with one_warning("depends on scale, which keeps changing"):
        for n in range(40):
            config.scale = n * n
            assert step(torch.ones(())) == n


def test_a_number_that_is_worked_out_from_the_progress_and_stored_stays_a_float():
    algo, rates = types.SimpleNamespace(progress=0.0), [{"lr": 1.0}, 1.0]

    @briskrl.jit
    def step(x):
        rates[0]["lr"] = rates[1] = 1 - algo.progress
        return x * rates[1]

    with one_warning("changes rates"):
        for algo.progress in (0.0, 0.25, 0.5):
            assert step(torch.ones(())) == 1 - algo.progress
            assert type(rates[0]["lr"]) is type(rates[1]) is float and rates[1] == 1 - algo.progress


def test_a_step_near_the_limit_of_size_is_whole(monkeypatch):
    algo = types.SimpleNamespace(progress=0.5)
    monkeypatch.setattr(trial, "_MOST_BYTES", 2 * X.nbytes)
    step = briskrl.jit(lambda x: x * algo.progress + 1)
    assert torch.equal(step(X), X / 2 + 1) and is_native(step)


def test_a_step_over_the_limit_of_size_runs_plain_without_a_warning(monkeypatch):
    monkeypatch.setattr(trial, "_MOST_BYTES", 1)
    total = torch.zeros(3)
    step = briskrl.jit(lambda x: total.add_(x.sum(0)))
    assert torch.equal(step(X), X.sum(0)) and "so large" in step.explain()


def test_a_step_follows_the_modes_that_it_is_called_in():
    weight = torch.ones(3, 3)
    step = briskrl.jit(lambda: (weight @ weight).cumprod(0) * torch.is_inference_mode_enabled())
    for mode in (torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu"), torch.inference_mode):
        with mode():
            assert_close(step(), step.function())
    assert is_native(step)


def noisy(x):
    print("called")
    return x + 1


def test_the_warning_names_the_line_and_the_remedy_and_points_at_the_caller():
    line = f'{__file__}:{noisy.__code__.co_firstlineno + 1} (`print("called")`)'
    step = briskrl.jit(noisy)
    with one_warning(line) as caught:
        step(X), step(X[0]), step(X[1, :2]), step(X.T), step(X.double())
    assert caught[0].filename == __file__ and "outside the compiled function" in str(caught[0].message)
    assert step.explain().count(line) == 1


def test_strict_raises_at_every_call():
    step = briskrl.jit(noisy, strict=True)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"noisy cannot be compiled, because .*print"):
            step(X)


def test_an_unmarked_function_is_told_to_mark_its_gradient_step():
    with one_warning("@briskrl.jit"):
        Attempt(noisy)(X)


def test_explain_says_what_runs_where_without_repeating_itself():
    step = briskrl.jit(lambda x, flag: torch.linalg.matrix_exp(x[:, :2] + 1))
    assert "not been called" in step.explain()
    step(X, True), step(X, False)
    (line,) = step.explain().splitlines()
    assert "[2, 3]" in line and "native code for 1 " in line and "matrix_exp" in line


def test_the_environment_variable_turns_it_off(monkeypatch, capsys):
    monkeypatch.setenv("BRISKRL_JIT", "0")
    step = briskrl.jit(noisy, strict=True)
    assert torch.equal(step(X), X + 1) and capsys.readouterr().out == "called\n"
    assert "turned off" in step.explain()


def test_an_unknown_python_runs_plain(monkeypatch):
    monkeypatch.setattr(purity, "NEWEST_PYTHON", (3, 10))
    with one_warning("version of Python"):
        assert torch.equal(briskrl.jit(lambda x: x + 1)(X), X + 1)


def test_an_error_in_the_compiler_ends_in_plain_torch(monkeypatch):
    monkeypatch.setattr(versions, "Program", lambda *_: 1 / 0)
    total = torch.zeros(())
    with one_warning("ZeroDivisionError"):
        assert briskrl.jit(lambda x: total.add_(x))(torch.ones(())) == 1


def test_an_object_that_resists_inspection_runs_plain():
    class Shy:
        __class__ = property(lambda _: 1 / 0)
        scale = 2

    shy = Shy()
    with one_warning("ZeroDivisionError"):
        assert torch.equal(briskrl.jit(lambda x: x * shy.scale)(X), 2 * X)


def test_errors_leave_the_effects_before_them_and_do_not_use_up_recordings():
    total, tracer = torch.zeros(()), sys.gettrace()
    step = briskrl.jit(lambda index: X[index] * 1 if total.add_(1) is total else None, strict=True)
    for _ in range(40):
        with pytest.raises(IndexError):
            step(torch.tensor([2]))
    assert sys.gettrace() is tracer and gc.isenabled()
    assert torch.equal(step(torch.tensor([1])), X[1:])
    with pytest.raises(IndexError):
        step(torch.tensor([2]))
    assert total == 42


@pytest.mark.parametrize("recordings_before", [0, 1])
def test_ctrl_c_while_recording_leaves_everything_usable(monkeypatch, recordings_before):
    algo, total = types.SimpleNamespace(progress=0.5), torch.zeros(())
    step = briskrl.jit(lambda x: total.add_(1) * x * algo.progress, strict=True)
    note, products = trial.Recording.note, itertools.count()

    def interrupted(self, operator, *rest):
        if operator is torch.ops.aten.mul.Tensor and next(products) == 2 * recordings_before:
            signal.raise_signal(signal.SIGINT)
        note(self, operator, *rest)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trial.Recording, "note", interrupted)
        step(X)
    assert type(algo.progress) is float and total == 1 - recordings_before
    assert torch.equal(step(X), total * X / 2) and total == 2 - recordings_before


def test_threads_share_a_step():
    step, results = briskrl.jit(lambda x, n: (x * n).sum(), strict=True), {}

    def work(n):
        results[n] = {float(step(torch.ones(10_000), n)) for _ in range(200)}

    threads = [threading.Thread(target=work, args=(n,)) for n in (1, 2, 3)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert results == {1: {10_000}, 2: {20_000}, 3: {30_000}}


def test_a_step_inside_another_becomes_part_of_it():
    counter, config = Counter(), Config()
    inner = briskrl.jit(lambda x: x * config.scale)
    outer = briskrl.jit(lambda x: counter.add(inner(x)), strict=True)
    assert [outer(torch.ones(1)) for config.scale in (1.0, 1.0, 5.0)] == [1, 2, 7]
    assert "inside another compiled function" in inner.explain()


def test_a_step_inside_a_function_that_cannot_be_compiled_is_compiled_by_itself():
    counter, seen = Counter(), []
    outer = Attempt(lambda x: seen.append(counter.add(x)))
    outer(torch.ones(1)), outer(torch.ones(1))
    assert seen == [1, 2] and is_native(counter.add)


def test_recordings_keep_neither_arguments_nor_old_weights_for_ever():
    net = nn.Sequential(nn.Identity())
    step, weights = briskrl.jit(inferring(net), strict=True), []
    for _ in range(36):
        net[0] = nn.Linear(3, 1)
        weights.append(weakref.ref(net[0].weight))
        argument = weakref.ref(x := X.clone())
        for _ in range(100):
            step(x)
        del x
    gc.collect()
    assert argument() is None and weights[0]() is None
    del step, net
    gc.collect()
    assert not any(weight() is not None for weight in weights)


def test_draws_that_share_a_generator_keep_their_order():
    def noisy(x):
        y = x.sin() + torch.randn(2, 3) * torch.rand(20).sum()
        return F.dropout(y, 0.5) + torch.randn(2, 3) + torch.rand(2, 3, dtype=torch.float64)

    results, step = [], briskrl.jit(noisy, strict=True)
    for function in (noisy, step):
        torch.manual_seed(0)
        results.append([*(function(X) for _ in range(3)), torch.rand(())])
    assert_close(*results, rtol=1e-5, atol=1e-5)


def test_a_strict_error_names_a_function_once_and_always_has_a_remedy():
    def noisy(x):
        print(end="")
        return x + 1

    with pytest.raises(RuntimeError, match="uses print, whose effects cannot be compiled"):
        briskrl.jit(noisy, strict=True)(torch.ones(1))
    with pytest.raises(RuntimeError, match=r"not numeric.*leave out jit=True"):
        briskrl.jit(lambda x, words: x + 1, strict=True)(torch.ones(1), np.array(["a"], object))


def test_a_new_attribute_is_named_with_its_line_after_one_call():
    class Remembering(torch.nn.Module):
        def forward(self, x):
            self.last = x.norm()
            return x + 1

    step = briskrl.jit(Remembering())
    step(torch.ones(3))
    assert "(`self.last = x.norm()`) changes last." in step.explain()
