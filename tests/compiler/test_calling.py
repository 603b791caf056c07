"""The quick way into a compiled step, which is taken from the third call, notices whatever the slow way does."""

import gc
import os
import signal
import sys
import threading
import weakref
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close

import briskrl
from briskrl import devices

pytestmark = pytest.mark.filterwarnings("ignore:.*runs as plain torch")


def grid():
    return torch.arange(12.0).view(3, 4)


def warmed(function, *args):
    step = briskrl.jit(function)
    for _ in range(4):
        step(*args)
    return step


def weigh(table, flag, text):
    first, *rest = table.values()
    return (first * 2 if flag else first + 5) + len(text) + len(rest), dict(table)


@pytest.mark.parametrize(
    "change",
    [
        {"table": {"a": grid().double(), "b": grid()}},
        {"table": {"a": grid()[:2], "b": grid()}},
        {"table": {"a": grid().view(4, 3).T, "b": grid()}},
        {"table": {"a": grid().requires_grad_(), "b": grid()}},
        {"table": {"a": nn.Parameter(grid()), "b": grid()}},
        {"table": {"a": 3.0, "b": grid()}},
        {"table": {"a": torch.zeros(0, 4), "b": grid()[3:]}},
        {"table": {"b": grid() + 1, "a": grid()}},
        {"table": {"a": grid(), "c": grid()}},
        {"table": OrderedDict(a=grid())},
        {"flag": False},
        {"flag": None},
        {"flag": 0},
        {"text": "longer"},
    ],
)
def test_a_change_of_an_argument_is_noticed(change):
    first = {"table": {"a": grid(), "b": grid()}, "flag": True, "text": "x"}
    step = warmed(weigh, *first.values())
    for arguments in [first | change] * 3 + [first]:
        result, expected = step(*arguments.values()), weigh(*arguments.values())
        assert_close(result, expected)
        assert torch.as_tensor(result[0]).requires_grad == torch.as_tensor(expected[0]).requires_grad


def test_a_change_of_an_array_is_noticed():
    step, first = briskrl.jit(lambda x: x + x, strict=True), grid().numpy()
    others = first.astype(float), first[:1], np.asfortranarray(first), first[::-1], first[:0]
    for other in others:
        for array in [first] * 4 + [other]:
            np.testing.assert_array_equal(step.on_arrays(array), array + array, strict=True)


def triple_grad(weight):
    weight.grad.mul_(3)


class Adding(nn.Parameter):
    def __mul__(self, other):
        return self + other


CHANGES = {
    "frozen": lambda m: m.w.requires_grad_(False),
    "data": lambda m: setattr(m.w, "data", m.w.data * 2),
    "transposed": lambda m: m.w.transpose_(-1, -2),
    "set": lambda m: m.w.set_(torch.ones_like(m.w)),
    "storage": lambda m: (m.w.untyped_storage().resize_(4000), m.w.add_(1)),
    "shared": lambda m: m.share_memory().w.add_(1),
    "swapped": lambda m: torch.utils.swap_tensors(m.w, nn.Parameter(torch.ones_like(m.w))),
    "double": lambda m: m.double(),
    "there and back": lambda m: m.double().float().w.add_(1),
    "hook": lambda m: m.w.register_hook(lambda grad: grad * 3),
    "later hook": lambda m: m.w.register_post_accumulate_grad_hook(triple_grad),
    "class": lambda m: setattr(m.w, "__class__", Adding),
}


@pytest.mark.parametrize(
    ("change", "shape"), [*((name, (3, 3)) for name in CHANGES), ("transposed", (1, 1, 1, 1, 3, 3))]
)
def test_a_change_of_an_outside_tensor_is_noticed(change, shape):
    def results(wrap):
        module, x = nn.Module(), torch.arange(3.0)
        module.w, module.b = nn.Parameter(torch.arange(9.0).view(shape).clone()), nn.Parameter(torch.ones(3))

        def gradients(x):
            module.w.grad = module.b.grad = None
            (module.w * x * module.b).square().sum().backward()
            return module.w.grad, module.b.grad

        step = wrap(gradients)
        for _ in range(4):
            step(x)
        with torch.no_grad():
            CHANGES[change](module)
        return [step(x) for _ in range(3)]

    assert_close(results(briskrl.jit), results(lambda function: function))


def test_a_change_of_torchs_modes_is_noticed():
    def function(x):
        return x @ x.T + torch.is_grad_enabled() + 2 * torch.is_inference_mode_enabled()

    step = warmed(function, x := grid())
    for mode in (torch.no_grad(), torch.inference_mode(), torch.autocast("cpu"), nullcontext()):
        with mode:
            assert_close(step(x), function(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_forward_differentiation_keeps_its_tangents():
    step = warmed(lambda x: x * 2, grid())
    with forward_ad.dual_level():
        assert_close(forward_ad.unpack_dual(step(forward_ad.make_dual(grid(), grid()))).tangent, grid() * 2)


def test_one_tensor_may_be_given_twice():
    step, x = briskrl.jit(lambda a, b: a - 2 * b, strict=True), grid()
    for _ in range(40):
        assert_close(step(x, x), -x)
    assert_close(step(x, x[0]), x - 2 * x[0])


def test_the_keys_of_a_dict_are_followed():
    class Key:
        scale = 1

    step = warmed(lambda table: [x * key.scale for key, x in table.items()], table := {Key(): grid()})
    Key.scale = 3
    assert_close(step(table), [grid() * 3])
    step = warmed(lambda table: [x + key for key, x in table.items()], {torch.ones(4): grid()})
    assert_close(step({torch.zeros(4): grid()}), [grid()])


@pytest.mark.parametrize(
    "view", [lambda x: x.as_strided([2], [1], 1), lambda x: x.detach().as_strided_([2], [1], 1)]
)
def test_an_absolute_offset_counts_from_the_start_of_a_slices_memory(view):
    step = warmed(lambda x: view(x) + 0, torch.arange(12.0)[2:6])
    assert step(torch.arange(12.0)[5:9]).tolist() == [1, 2]


def test_a_view_past_the_end_of_an_argument_raises_torchs_error():
    step = warmed(lambda x: x.as_strided([8], [1]) + 0, torch.arange(12.0)[:4])
    with pytest.raises(RuntimeError, match="out of bounds"):
        step(torch.ones(4))


def test_an_empty_argument_grows_as_out():
    out = torch.empty(0)
    briskrl.jit(lambda x, out: torch.add(x, 1, out=out))(grid(), out)
    assert_close(out, grid() + 1)


def test_a_returned_outside_tensor_can_still_be_resized():
    outside = torch.ones(3)
    step = warmed(lambda: outside)
    outside.resize_(20).fill_(2)
    assert step().tolist() == [2] * 20


def test_a_result_may_have_a_dtype_that_numpy_lacks():
    assert_close(warmed(lambda x: x.to(torch.float8_e4m3fn), grid())(grid()).float(), grid())


def test_nothing_outlives_its_use():
    holder = SimpleNamespace(weight=torch.ones(4))
    step = warmed(lambda x: x * holder.weight, x := grid())
    blocks = sys.getallocatedblocks()
    for _ in range(2000):
        step(x)
    assert sys.getallocatedblocks() < blocks + 200
    argument, weight = weakref.ref(x), weakref.ref(holder.weight)
    del x
    gc.collect()
    assert argument() is None
    holder.weight = torch.zeros(4)
    assert not step(grid()).any()
    del step
    gc.collect()
    assert weight() is None


def test_two_threads_each_get_their_own_results():
    weight = torch.eye(256) * 2

    def agrees(value):
        x = torch.full((256, 256), value)
        with devices.threads(2):
            return all(torch.equal(step(x), x * 2) for _ in range(50))

    step = briskrl.jit(lambda x: x @ weight, strict=True)
    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(agrees, [1.0, 3.0]))


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_can_call_a_step_that_another_thread_was_in():
    step, inside, forked = warmed(lambda x: x * 2, x := grid()), threading.Event(), threading.Event()

    def stay_inside():
        with step._lock:
            inside.set()
            forked.wait()

    (thread := threading.Thread(target=stay_inside)).start()
    inside.wait()
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(20)
            os._exit(int(not torch.equal(step(x), x * 2)))
        finally:
            os._exit(2)
    forked.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0


def test_a_refusal_without_a_users_line_reads_as_a_sentence():
    assert "because it returns a tensor that needs a gradient" in warmed(nn.Linear(4, 2), grid()).explain()


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int64], ids=str)
def test_a_slice_may_be_viewed_as_another_dtype(dtype):
    def function(x):
        return x.view(dtype)[1:] + 0, x.view(dtype)[1:], x.view(dtype).cumsum(0), x.view(dtype).add_(1) + 0

    step = briskrl.jit(function, strict=True)
    for start in (2, 2, 2, 2, 6):
        ours, theirs = (f(torch.arange(24.0)[start : start + 4]) for f in (step, function))
        assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.skipif(
    not hasattr(torch._C._autograd, "_top_saved_tensors_default_hooks"), reason="an older torch"
)
def test_hooks_for_saved_tensors_take_effect_around_a_warm_step():
    weight = nn.Parameter(torch.ones(3))
    step = briskrl.jit(lambda x: torch.autograd.grad((weight * x).sum(), weight)[0])
    for _ in range(4):
        assert step(torch.ones(3)).tolist() == [1, 1, 1]
    with torch.autograd.graph.saved_tensors_hooks(lambda x: 2 * x, lambda x: x):
        assert step(torch.ones(3)).tolist() == [2, 2, 2]


def test_the_methods_that_tensordict_wraps_in_every_tensor_still_compile():
    import tensordict  # noqa: F401

    step = briskrl.jit(lambda x: x.split(2)[1].expand(3, 2) + 1, strict=True)
    for _ in range(2):
        assert step(torch.arange(4.0)).tolist() == [[3, 4]] * 3
