import ctypes
import itertools
import math
import mmap
import random
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from compiler.comparing import (
    LAYOUTS,
    PROCESSORS,
    SPECIAL,
    WRITABLE,
    Spec,
    assert_same,
    compare,
    draw,
    is_native,
    processor,
    threads,
)
from compiler.operator_cases import ALL, CASES, aten, find

import briskrl
from briskrl.compiler import loops, lowerings
from briskrl.compiler.formulas import ARITHMETIC, PREDICATES
from briskrl.compiler.recording import tensors_in

pytestmark = pytest.mark.filterwarnings("ignore:.*degrees of freedom")

SEED = 0
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


@pytest.fixture(autouse=True)
def one_thread():
    with threads(1):
        yield


@pytest.fixture(params=PROCESSORS)
def each_processor(request):
    with processor(request.param):
        yield request.param


def choices(*purpose):
    return random.Random(repr((SEED, purpose)))


def some_shape(rng):
    return (*rng.choice([(2,), (7,), (17,), (3, 1), (2, 7)]), rng.choice([1, 2, 7, 16, 17, 64, 67]))


def calling(call, operator):
    return lambda *tensors: call(operator, *tensors)


def torch_accepts(function, specs):
    try:
        function(*draw(specs, 0))
    except (RuntimeError, IndexError, TypeError, ValueError):
        return False
    return True


# Every operator


@each_case
def test_native_code_gives_what_torch_does(case, each_processor):
    rng = choices(case.name, each_processor)
    dtypes = (
        [case.dtypes[0], rng.choice(case.dtypes)] if each_processor == "host" else [rng.choice(case.dtypes)]
    )
    for dtype in dtypes:
        step = compare(
            calling(case.call, case.operator), case.specs(some_shape(rng), dtype, rng), case.tolerance
        )
        assert is_native(step), step.explain()


def test_every_lowering_and_formula_has_a_case():
    looked_up = set()

    class Table(dict):
        def get(self, key, default=None):
            looked_up.add(key)
            return super().get(key, default)

    lowerings._find.cache_clear()
    with (
        mock.patch.object(lowerings, "LOWERINGS", Table(lowerings.LOWERINGS)),
        mock.patch.object(loops, "elementwise", wraps=loops.elementwise) as elementwise,
    ):
        for case in CASES:
            tensors = draw(case.specs((2, 2), case.dtypes[0], choices()), 0)
            step = briskrl.jit(calling(case.call, case.operator), strict=True)
            step(*tensors)
            assert is_native(step), case.name
    # The forms with `out=` have a test of their own.
    assert set(lowerings.LOWERINGS) - looked_up == {"mm.out", "bmm.out"}
    written = {call.args[1] for call in elementwise.call_args_list}
    assert [name for name, formula in (ARITHMETIC | PREDICATES).items() if formula not in written] == []


@each_case
def test_other_dtypes_and_empty_or_single_tensors_give_what_torch_does(case):
    rng, function = choices(case.name, "rare"), calling(case.call, case.operator)
    kinds = [(shape, case.dtypes[0]) for shape in [(0, 7), (7, 0), (1, 1), (1,), ()]]
    kinds += [((3, 2), dtype) for dtype in (*ALL, torch.float16, torch.bfloat16) if dtype not in case.dtypes]
    if (
        case.name == "smooth_l1_loss_backward"
    ):  # Given integers, torch 2.16 itself dies of a division by zero.
        kinds = [(shape, dtype) for shape, dtype in kinds if dtype.is_floating_point]
    tried = [specs for kind in kinds if torch_accepts(function, specs := case.specs(*kind, rng, "plain"))]
    assert tried
    for specs in tried:
        compare(function, specs, case.tolerance, calls=2)


def in_place_forms():
    for case in CASES:
        if operator := find(f"{case.name.split()[0]}_"):
            rng, function = choices(case.name, "in place"), calling(case.call, operator)
            specs = case.specs(some_shape(rng), case.dtypes[0], rng, writes=True)
            if torch_accepts(function, specs):
                yield pytest.param(case, function, specs, id=case.name)


@pytest.mark.parametrize(("case", "function", "specs"), list(in_place_forms()))
def test_in_place_forms_write_their_own_elements_only(case, function, specs):
    assert is_native(compare(function, specs, case.tolerance))


def writing(call, operator, keyword, count):
    def function(*tensors):
        out = {keyword: tensors[0] if count == 1 else tensors[:count]}
        return call(lambda *args, **options: operator(*args, **options, **out), *tensors[count:])

    return function


def out_forms():
    # These resize the tensor that they are given.
    for case in (case for case in CASES if "loss" not in case.name and case.name != "empty"):
        rng = choices(case.name, "out")
        specs = case.specs(some_shape(rng), case.dtypes[0], rng)
        results = tensors_in(case.call(case.operator, *draw(specs, 0)))
        # These of torch's own kernels take the tensor that they write to be dense.
        layouts = ["offset"] if "softmax" in case.name or "gelu" in case.name else WRITABLE
        specs = [Spec(x.shape, x.dtype, rng.choice(layouts)) for x in results] + specs
        function = writing(
            case.call, case.operator, "grad_input" if "backward" in case.name else "out", len(results)
        )
        if torch_accepts(function, specs):
            yield pytest.param(case, function, specs, id=case.name)


@pytest.mark.parametrize(("case", "function", "specs"), list(out_forms()))
def test_out_forms_write_their_own_elements_only(case, function, specs):
    step = compare(function, specs, case.tolerance)
    assert is_native(step) or case.name not in ("add", "tanh", "sum 0", "cat", "mm", "bmm", "logsumexp")


def gradients(call, operator):
    def function(*tensors):
        tensors = [x.detach().requires_grad_(x.is_floating_point()) for x in tensors]
        loss = sum(
            (y * y.detach().clamp(-1, 2)).sum()
            for y in tensors_in(call(operator, *tensors))
            if y.requires_grad
        )
        return torch.autograd.grad(loss, [x for x in tensors if x.requires_grad], allow_unused=True)

    return function


def backward_passes():
    for case in CASES:
        rng, function = choices(case.name, "backward"), gradients(case.call, case.operator)
        specs = case.specs(
            (7, 17), torch.float32, rng, "positive" if case.name.startswith(("pow", "log")) else "plain"
        )
        if torch_accepts(function, specs):
            yield pytest.param(case, function, specs, id=case.name)


@pytest.mark.parametrize(("case", "function", "specs"), list(backward_passes()))
def test_gradients_are_torchs(case, function, specs):
    compare(function, specs, 10 * case.tolerance, calls=2)


# Accuracy


def floats(step=4099):
    """Every `step`th float32, of both signs and from the subnormal numbers to the NaNs, and the special ones."""
    bits = torch.arange(-(2**31), 2**31, step).int()
    return torch.cat([bits.view(torch.float32), torch.tensor(SPECIAL), torch.linspace(-110, 110, 20001)])


# The error that is allowed: in roundings of the result, and beyond that as a number.
ACCURACY = {
    "exp": (torch.exp, 2, 2e-45),
    "expm1": (torch.expm1, 3, 2e-45),
    "log": (torch.log, 3, 0),
    "log1p": (torch.log1p, 4, 0),
    "tanh": (torch.tanh, 4, 0),
    "erf": (torch.erf, 10, 2e-45),
    "sigmoid": (torch.sigmoid, 3, 1e-38),
    "silu": (F.silu, 3, 1e-36),
    "softplus": (F.softplus, 4, 2e-45),
    "elu": (F.elu, 3, 2e-45),
    "gelu": (F.gelu, 3, 5e-7),
    "sqrt": (torch.sqrt, 1, 0),
    "sin": (torch.sin, 1, 0),
    "cos": (torch.cos, 1, 0),
    "round": (torch.round, 0, 0),
    "floor": (torch.floor, 0, 0),
    "ceil": (torch.ceil, 0, 0),
}


@pytest.mark.parametrize("name", ACCURACY)
def test_functions_are_accurate_over_their_whole_range(name, each_processor):
    (function, roundings, slack), x = ACCURACY[name], floats(40_009)
    step = briskrl.jit(lambda x: function(x), strict=True)
    step(torch.ones_like(x))
    # Torch 2.6 computes its ELU as exp(x) - 1, which is not exact near 0.
    reference = (lambda x: torch.where(x > 0, x, x.expm1())) if name == "elu" else function
    ours, exact = step(x), reference(x.double()).float()
    assert is_native(step)
    torch.testing.assert_close(ours, exact, rtol=roundings * 2**-23, atol=slack, equal_nan=True)
    zeros = (x == 0) & (exact == 0)
    assert torch.equal(ours[zeros].signbit(), exact[zeros].signbit())


@pytest.mark.parametrize("shape", [(5000,), (100_000,), (3_000_000,), (8000, 16), (100_000, 16)])
def test_long_sums_keep_their_digits(shape):
    x = torch.rand(shape, generator=torch.Generator().manual_seed(0)) + 1000
    torch.testing.assert_close(
        briskrl.jit(lambda x: x.sum(0))(x), x.double().sum(0).float(), rtol=1e-5, atol=0
    )


def test_a_variance_survives_a_distant_mean():
    x = 1e6 + torch.tensor([-1.0, 0.0, 1.0]).repeat(20)
    assert briskrl.jit(lambda x: x.var(correction=0), strict=True)(x).item() == pytest.approx(2 / 3)


def test_the_norm_of_one_number_neither_overflows_nor_underflows():
    x = torch.tensor([[-(2.0**100)], [2.0**-100]])
    assert briskrl.jit(lambda x: x.norm(dim=1), strict=True)(x).tolist() == [2.0**100, 2.0**-100]


def test_floats_beyond_an_integer_dtype_become_what_they_do_in_torch():
    x = torch.tensor([math.nan, math.inf, -math.inf, 3e9, -3e9] * 4)
    assert torch.equal(briskrl.jit(lambda x: x.int(), strict=True)(x), x.int())


def test_operands_that_a_lowering_does_not_expect_go_to_torch():
    compare(lambda x: torch.arange(6, out=x), [Spec((2, 3))])
    compare(lambda x: x + torch.arange(False, True, True), [Spec((2, 3))])


def test_integers_never_pass_through_floats():
    step = briskrl.jit(
        lambda x: (x + 1, x.sum(), x.argmax(), x == 2**60, x.clamp(max=2**60 + 1)), strict=True
    )
    plus, total, largest, equal, clamped = step(torch.tensor([2**60, 2**60 + 2, 2**60 + 1]))
    assert is_native(step)
    assert (plus - 2**60).tolist() == [1, 3, 2] and (clamped - 2**60).tolist() == [0, 1, 1]
    assert (total.item(), largest.item(), equal.tolist()) == (3 * 2**60 + 3, 1, [True, False, False])


MIXED = {
    "a number beyond the dtype": lambda x, y: (x + 300, x * -1, x < 300, x == -1, x >= 2**40, x - 2**33),
    "extreme fractions": lambda x, y: (x * 1e-50, x / 1e50, x > 1e50, x == 0.1, x + math.inf, x < math.nan),
    "two dtypes": lambda x, y: (x * y, x / y, x <= y, torch.maximum(x, y), torch.where(x > 0, x, y)),
    "a tensor without axes": lambda x, y: (x * y[0], x[0] * y, x[0] * y[0], x == y[0], x.clamp(min=y[0])),
    "casts": lambda x, y: (torch.cat([x, y]), x.sum(dtype=torch.float64), x.exp(), x.clone().copy_(y != 0)),
}


@pytest.mark.parametrize("name", MIXED)
def test_dtypes_are_promoted_as_in_torch(name):
    for pair in itertools.permutations(
        [torch.float32, torch.float64, torch.int64, torch.int32, torch.uint8], 2
    ):
        compare(MIXED[name], [Spec((3,), dtype) for dtype in pair], calls=2)


def test_writing_a_wider_dtype_in_place_rounds_once():
    def function(x, y):
        return x.sub_(y)

    assert (
        briskrl.jit(function)(torch.ones(5), torch.full((5,), 1 - 2**-40, dtype=torch.float64))[0] == 2**-40
    )


@pytest.mark.parametrize(
    "name",
    [
        name
        for case in CASES
        if "softmax" in (name := case.name)
        or name.startswith(("var", "std", "repeat", "roll", "native", "mv", "logsum"))
    ],
)
def test_decompositions_hold_in_inference_mode(name):
    (case,) = (case for case in CASES if case.name == name)
    with torch.inference_mode():
        specs = case.specs((7, 17), torch.float32, choices(name), "plain")
        assert is_native(compare(calling(case.call, case.operator), specs, case.tolerance))


def test_a_step_that_was_compiled_in_inference_mode_runs_outside_it():
    step, x = briskrl.jit(lambda x: (x + 1).cumsum(0), strict=True), torch.ones(3)
    with torch.inference_mode():
        step(x)
    with torch.no_grad():
        assert step(x).tolist() == [2, 4, 6]


@pytest.mark.parametrize("dtype", [torch.int32, torch.uint8, torch.float64])
def test_an_argument_may_be_viewed_as_another_dtype(dtype):
    def function(x):
        return x[2:].view(dtype), x[2:].view(dtype).flip(0), x[2:].view(dtype).clone()

    step = briskrl.jit(function, strict=True)
    for start in (0, 2, 4):
        x = torch.arange(12.0)[start : start + 8]
        assert_same(step(x), function(x), tolerance=0)


# Overlapping memory

OVERLAPS = {
    "itself": lambda x: x.mul_(x),
    "shift left": lambda x: x[:, :-1].copy_(x[:, 1:]),
    "shift right": lambda x: x[:, 1:].add_(x[:, :-1]),
    "shift down": lambda x: x[1:, ::2].add_(x[:-1, ::2]),
    "its first column": lambda x: x.sub_(x[:, :1]),
    "its transpose": lambda x: x[:9, :9].add_(x[:9, :9].T),
    "another column": lambda x: x[:, 0].add_(x[:, 1]),
    "other columns": lambda x: x[:, 11:22].mul_(x[:, :11]),
    "another row": lambda x: x[0].add_(x[1]),
    "windows": lambda x: x.unfold(1, 8, 1).add_(1),
    "expanded": lambda x: x[0].expand(3, -1).fill_(2),
    "sum into a row": lambda x: torch.sum(x[:, ::2], 0, out=x[1, ::2]),
    "one twice in a list": lambda x: torch._foreach_mul_([x, x], 2.0),
    "a list and its reverse": lambda x: torch._foreach_add_([x[0], x[1]], [x[1], x[0]]),
}


@pytest.mark.parametrize("name", OVERLAPS)
def test_overlapping_writes_give_what_torch_does(name):
    compare(OVERLAPS[name], [Spec((17, 34))])


@pytest.mark.parametrize("name", ["itself", "another row", "other columns"])
def test_harmless_sharing_of_memory_stays_native(name):
    assert is_native(compare(OVERLAPS[name], [Spec((17, 34))]))


def test_arguments_that_overlap_raise_torchs_error():
    x = torch.arange(40.0)
    with pytest.raises(RuntimeError, match="refer to a single memory location"):
        briskrl.jit(lambda a, b: a.add_(b))(x[1:], x[:-1])


# Indices

INDEXING = {
    "gather": lambda x, i: x.gather(0, i[:, None].expand(-1, 5)),
    "embedding": lambda x, i: F.embedding(i, x),
    "index": lambda x, i: x[i],
    "index of columns": lambda x, i: x[:, i],
    "two indices": lambda x, i: x[i, i],
    "index_select": lambda x, i: x.index_select(1, i),
    "scatter": lambda x, i: x.scatter_(0, i[:, None], 9.0),
    "scatter_add": lambda x, i: x.scatter_add_(1, i[None], x[:1] + 1),
    "index_add": lambda x, i: x.index_add_(0, i, x[:3] + 1),
    "index_put": lambda x, i: x.index_put_((i,), x.new_ones(())),
    "index_put adding": lambda x, i: x.index_put_((i,), x[0] + 1, accumulate=True),
    "nll_loss": lambda x, i: F.nll_loss(x[:3], i.long()),
    "an unused result": lambda x, i: (x[i], x + 1)[1],
    "a float as an index": lambda x, i: x[(i / (i != 5)).long()],
}


def outcome(function, *tensors):
    try:
        return function(*tensors)
    except (IndexError, RuntimeError) as error:
        return type(error), str(error)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32], ids=str)
@pytest.mark.parametrize("name", INDEXING)
def test_any_index_gives_torchs_result_or_error(name, dtype):
    function, limits = INDEXING[name], torch.iinfo(dtype)
    step, errors = briskrl.jit(function, strict=True), 0
    for last in (2, 4, 5, 6, -1, -5, -6, -100, limits.max, limits.min, limits.max // 2 + 2, 3):
        ours, torchs = torch.arange(225.0).view(15, 15), torch.arange(225.0).view(15, 15)
        index = torch.tensor([1, 3, last], dtype=dtype)
        actual, expected = (
            outcome(step, ours[5:10, 5:10], index),
            outcome(function, torchs[5:10, 5:10], index),
        )
        assert_same(actual, expected)
        if isinstance(expected, tuple):
            errors += 1
            ours[5:10, 5:10] = torchs[5:10, 5:10]  # How far a failed write has come is not defined.
        assert torch.equal(ours, torchs)
    assert errors >= 6
    always_refused = errors == 12 and dtype == torch.int32  # as by torch 2.6's gather and scatter
    assert is_native(step) or name in ("two indices", "nll_loss") or always_refused


@pytest.mark.skipif(sys.platform == "win32", reason="It needs mprotect.")
def test_kernels_stay_inside_tensors_that_border_on_forbidden_pages(each_processor):
    def fenced(x, at_end):
        pages = mmap.mmap(-1, 6 * mmap.PAGESIZE)
        whole = torch.frombuffer(pages, dtype=torch.uint8).view(6, -1)
        for page in (whole[0], whole[-1]):
            assert (
                ctypes.CDLL(None).mprotect(ctypes.c_void_p(page.data_ptr()), ctypes.c_size_t(len(page)), 0)
                == 0
            )
        start = 5 * mmap.PAGESIZE - x.nbytes if at_end else mmap.PAGESIZE
        return torch.frombuffer(pages, dtype=x.dtype, count=x.numel(), offset=start).view(x.shape).copy_(x)

    def function(x, y, mask):
        sums = x.sum(0), x.sum(1), x.argmax(0), mask.any(1), x.T + y.T.contiguous()
        return sums, x @ y.T, x.T @ y, F.linear(x[:, -7:], y.T[:, -7:], y[-1]), x.mul_(mask).clone()

    step = briskrl.jit(function, strict=True)
    for at_end in (True, False):
        tensors = draw([Spec((9, 19)), Spec((9, 19)), Spec((9, 19), torch.bool)], 0)
        actual = step(*(fenced(x, at_end) for x in tensors))
        assert_same(actual, function(*tensors), 1e-4)
    assert is_native(step)


# Matrix products


def whole_numbers(rng, *shape):
    """Their products are exact in any order."""
    return Spec(shape, layout=rng.choice(LAYOUTS), values=range(-3, 4))


@pytest.mark.parametrize(
    "sizes",
    [(1, 1, 1), (1, 17, 130), (7, 1, 17), (17, 7, 1), (13, 33, 67), (64, 64, 3), (50, 131, 77)],
    ids=str,
)
def test_products_of_odd_sizes_are_exact_in_every_layout(sizes, each_processor):
    (rows, terms, columns), rng = sizes, choices(sizes, each_processor)

    def function(left, right, bias, out):
        return left @ right, torch.addmm(bias, left, right), out.addmm_(left, right)

    pairs = [*itertools.product(["dense", "transposed"], repeat=2), rng.choices(LAYOUTS[2:], k=2)]
    for first, second in pairs:
        specs = [
            whole_numbers(rng, rows, terms)._replace(layout=first),
            whole_numbers(rng, terms, columns)._replace(layout=second),
            whole_numbers(rng, *rng.choice([(columns,), (rows, 1), (rows, columns), ()])),
            whole_numbers(rng, rows, columns)._replace(layout=rng.choice(WRITABLE)),
        ]
        assert is_native(compare(function, specs, tolerance=0, calls=2))


@pytest.mark.parametrize("sizes", [(7, 5, 17), (40, 9, 1), (13, 33, 67)], ids=str)
def test_a_function_of_a_product_is_exact_whatever_else_uses_that(sizes, each_processor):
    (rows, terms, columns), rng, aten = sizes, choices(sizes, each_processor), torch.ops.aten

    def function(left, right, y):
        kept, early, doubled, changed = (left @ right for _ in range(4))
        results = [(left @ right).relu(), torch.addmm(y, left, right).relu_(), kept.relu(), kept]
        results += [aten.tanh_backward(left @ right, y), aten.tanh_backward(y, left @ right)]
        results += [aten.threshold_backward(left @ right, y, limit) for limit in (0, 1)]
        results += [aten.tanh_backward(early, y + 1), aten.tanh_backward(doubled, doubled)]
        results += [(left @ right)[1:].relu(), (left @ right).T.relu()]
        return *results, aten.threshold_backward(changed, y.neg_(), 0)

    shapes = [(rows, terms), (terms, columns), (rows, columns)]
    specs = [whole_numbers(rng, *shape)._replace(layout="dense") for shape in shapes]
    assert is_native(compare(function, specs, tolerance=0, calls=2))


def test_batches_of_products_are_exact(each_processor):
    rng = choices("batches", each_processor)
    for count, rows, terms, columns in [(2, 7, 17, 5), (3, 30, 100, 90), (5, 9, 8, 1)]:
        specs = [
            whole_numbers(rng, count, *shape) for shape in [(1, columns), (rows, terms), (terms, columns)]
        ]
        assert is_native(compare(lambda *tensors: torch.baddbmm(*tensors), specs, tolerance=0, calls=2))


@pytest.mark.parametrize("sizes", [(0, 3, 4), (3, 0, 4), (3, 4, 0), (20, 3000, 20)], ids=str)
def test_empty_and_long_products_give_what_torch_does(sizes):
    specs = [whole_numbers(choices(sizes), *shape) for shape in (sizes[2:], sizes[:2], sizes[1:])]
    compare(
        lambda *tensors: (torch.addmm(*tensors), torch.addmm(*tensors, beta=0, alpha=2)), specs, tolerance=0
    )


# Threads


def large_work(x, y):
    sums = [(x.sum(dim), x.amax(dim), x.argmax(dim), (y > 2).any(dim)) for dim in (0, -1)]
    return sums, (x * y).tanh(), x + y[0], x.mT @ y, x[:64] @ y[:64].mT, y.mul_(2)


@pytest.mark.parametrize(
    "shape",
    [(256, 64), (600, 16), (1100, 8), (2100, 4), (300, 32), (3, 3001), (131, 67), (2, 70, 64)],
    ids=str,
)
def test_any_number_of_threads_gives_the_same_bits(shape, each_processor, monkeypatch):
    monkeypatch.setattr("briskrl.compiler.threads._LEAST_ELEMENTS", 1)
    monkeypatch.setattr("briskrl.compiler.threads._ELEMENTS_A_THREAD", 1)

    def function(x, y):
        return large_work(x, y) if shape[-1] < 100 else (x.sum(-1), x.sum(0), x * y[0], x.flatten().exp())

    specs = [Spec(shape), Spec(shape, layout=choices(shape, each_processor).choice(WRITABLE))]
    step, results = compare(function, specs, tolerance=1e-3, calls=1), []
    assert is_native(step)
    for count in (1, 2, 3):
        with threads(count):
            step(*draw(specs, 0))
            results.append(step(*draw(specs, 1)))
    assert_same(results[1:], results[:1] * 2, tolerance=0)


# Adam


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"eps": 0.0},
        {"eps": 1e-20},
        {"betas": (0.0, 0.9)},
        {"weight_decay": 0.1},
        {"amsgrad": True},
        {"maximize": True},
    ],
    ids=str,
)
def test_fused_adam_follows_torchs_with_any_options(options):
    def train(wrap):
        weight = torch.ones(18, requires_grad=True)
        optimizer = torch.optim.Adam([weight], lr=0.1, fused=True, **options)
        weight.grad = torch.full((18,), 1e-18)
        optimizer.step()

        def update(gradient):
            weight.grad.copy_(gradient)
            optimizer.step()

        update = wrap(update)
        for i in range(5):
            update(torch.logspace(-18, 3, 18) * (i - 1.5))
        return weight.detach()

    assert_same(train(lambda update: briskrl.jit(update, strict=True)), train(lambda update: update))


def test_the_functional_form_of_fused_adam_leaves_its_arguments_alone():
    options = {"beta1": 0.9, "beta2": 0.999, "weight_decay": 0.0, "amsgrad": False, "maximize": False}

    def function(*tensors):
        weight, gradient, mean, square, count = ([x] for x in tensors)
        return aten._fused_adam.default(
            weight, gradient, mean, square, [], count, lr=0.1, eps=1e-8, **options
        )

    compare(function, [Spec((17,), values="positive")] * 4 + [Spec((), values="positive")])


def test_the_remainder_of_special_values_is_that_of_single_numbers():
    values = torch.tensor([0.0, 1.0, -2.5, 5.0, 1e-40, 3e38, torch.inf, -torch.inf, torch.nan])
    expected = torch.stack([x % y for x in values for y in values]).view(9, 9)
    found = briskrl.jit(torch.remainder, strict=True)(values[:, None], values)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
