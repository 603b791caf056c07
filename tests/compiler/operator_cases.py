"""A call of each operator that has a lowering.

A case is a function of the operator and of tensors, which it chooses by the names of its parameters. `x`, `y` and `z`
are alike. `mask` has their shape, and so has `index`, which picks along the last axis. `rows` picks along the first.
"""

import inspect
import math
from typing import NamedTuple

import torch
from compiler.comparing import LAYOUTS, WRITABLE, Spec

aten = torch.ops.aten

SINGLE = (torch.float32,)
FLOATS = (torch.float32, torch.float64)
WHOLE = (torch.int64, torch.int32, torch.uint8, torch.int16, torch.int8)
BITS = (*WHOLE, torch.bool)
NUMBERS = (*FLOATS, *WHOLE)
ALL = (*NUMBERS, torch.bool)


def find(name):
    """`aten` comes last, since it chooses an overload by trying to read each tensor as a number."""
    homes = [torch._C._VariableFunctions, torch._C.TensorBase, aten]
    return next((getattr(home, name) for home in homes if hasattr(home, name)), None)


class Case(NamedTuple):
    name: str
    call: object
    dtypes: tuple  # for which it runs as native code
    values: str = "special"
    tolerance: float = 1e-5

    @property
    def operator(self):
        return find(self.name.split()[0])

    def specs(self, shape, dtype, rng, values=None, writes=False):
        kinds = {
            "mask": Spec(shape, torch.bool),
            "index": Spec(shape, torch.int64, values=range(shape[-1] if shape else 1)),
            "rows": Spec(shape[:1], torch.int64, values=range(shape[0] if shape else 1)),
        }
        return [
            kinds.get(name, Spec(shape, dtype, values=values or self.values))._replace(
                layout=rng.choice(WRITABLE if writes and name == "x" else LAYOUTS)
            )
            for name in inspect.getfullargspec(self.call).args[1:]
        ]


CASES = []


def cases(names, call, dtypes, **options):
    CASES.extend(Case(name.strip(), call, dtypes, **options) for name in names.split(","))


def unary(op, x):
    return op(x)


def binary(op, x, y):
    return op(x, y)


cases("erf, exp, expm1, log, log1p, sigmoid, silu, softplus, special_entr, tanh, elu", unary, SINGLE)
cases("ceil, floor, round, cos, sin, sqrt, rsqrt, reciprocal", unary, FLOATS)
cases("abs, neg, relu, sgn, sign", unary, NUMBERS)
cases("isnan, logical_not, clone, zeros_like, ones_like, zero", unary, ALL)
cases("bitwise_not", unary, BITS)
cases("add, sub, rsub", binary, NUMBERS)
cases("mul, div, maximum, minimum, copy", binary, ALL)
cases("eq, ne, lt, le, gt, ge, logical_and, logical_or", binary, ALL)
cases("clamp_min, clamp_max", binary, NUMBERS)
cases("bitwise_and, bitwise_or, bitwise_xor", binary, BITS)
# Where the quotient overflows, torch's result depends on the tensor's length.
cases("remainder", binary, FLOATS, values="plain")
cases("remainder number", lambda op, x: op(x, -2.5), FLOATS)
cases("logaddexp", binary, SINGLE)
cases("sigmoid_backward, tanh_backward", binary, FLOATS, tolerance=1e-4)
cases("silu_backward", binary, SINGLE)
cases("add number, mul number, rsub number, lt number, eq number", lambda op, x: op(x, 3), NUMBERS)
cases("sub fraction, div fraction, ge fraction", lambda op, x: op(x, 2.5), NUMBERS)
cases("add huge, gt huge", lambda op, x: op(x, 2**62 + 1), (torch.int64,))
cases("add scaled, sub scaled, rsub scaled", lambda op, x, y: op(x, y, alpha=3), NUMBERS)
cases("add mixed, mul mixed, lt mixed", lambda op, x, index: op(x, index), ALL)
cases("addcmul, addcdiv", lambda op, x, y, z: op(x, y, z, value=0.5), FLOATS)
cases("lerp", lambda op, x, y, z: op(x, y, z), FLOATS)
cases("lerp number", lambda op, x, y: op(x, y, 0.25), FLOATS)
cases("clamp", lambda op, x, y, z: op(x, y, z), NUMBERS)
cases("clamp numbers, hardtanh", lambda op, x: op(x, 1, 3), NUMBERS)
cases("clamp low", lambda op, x: op(x, -0.5), FLOATS)
cases("clamp high", lambda op, x: op(x, None, 0.5), FLOATS)
cases("elu scaled", lambda op, x: op(x, 1.5, 0.7, 1.3), SINGLE)
cases("elu_backward", lambda op, x, y: op(x, 1.5, 0.7, 1.3, False, y), SINGLE, values="plain")
cases("elu_backward result", lambda op, x, y: op(x, 1.5, 0.7, 1.3, True, y), SINGLE, values="plain")
cases("gelu", unary, SINGLE, values="plain")
cases("gelu tanh", lambda op, x: op(x, approximate="tanh"), SINGLE)
cases("gelu_backward", binary, SINGLE, values="plain")
cases("gelu_backward tanh", lambda op, x, y: op(x, y, approximate="tanh"), SINGLE, values="plain")
cases("leaky_relu", lambda op, x: op(x, 0.2), FLOATS)
cases("leaky_relu_backward", lambda op, x, y: op(x, y, 0.2, False), FLOATS)
cases("softplus steep", lambda op, x: op(x, 2, 3), SINGLE)
cases("softplus_backward", lambda op, x, y: op(x, y, 2, 3), SINGLE)
cases("threshold_backward", lambda op, x, y: op(x, y, 0), FLOATS)
for power in (-2, -1, -0.5, 0.5):
    cases(f"pow {power}", lambda op, x, *, power=power: op(x, power), FLOATS)
for power in (1, 2, 3):
    cases(f"pow {power}", lambda op, x, *, power=power: op(x, power), NUMBERS)
cases("pow", lambda op, x, y: op(x[:2, ..., :9], y[:2, ..., :9]), FLOATS)
cases("where", lambda op, mask, x, y: op(mask, x, y), ALL)
cases("masked_fill", lambda op, x, mask: op(x, mask, 1), ALL)
cases("masked_fill infinity", lambda op, x, mask: op(x, mask, -math.inf), FLOATS)

for reduction in range(3):
    cases(f"mse_loss {reduction}", lambda op, x, y, *, how=reduction: op(x, y, how), FLOATS)
    cases(
        f"huber_loss {reduction}, smooth_l1_loss {reduction}",
        lambda op, x, y, *, how=reduction: op(x, y, how, 0.7),
        FLOATS,
    )
cases("mse_loss_backward", lambda op, x, y, z: op(z, x, y, 1), FLOATS)
cases("huber_loss_backward, smooth_l1_loss_backward", lambda op, x, y, z: op(z, x, y, 1, 0.7), FLOATS)

cases("_to_copy floats", lambda op, x: [op(x, dtype=dtype) for dtype in (*FLOATS, torch.bool)], ALL)
cases("_to_copy integers", lambda op, x: [op(x, dtype=dtype) for dtype in WHOLE], ALL, values="plain")
cases("_to_copy wrapping", lambda op, x: [op(x, dtype=dtype) for dtype in WHOLE], WHOLE)
cases("fill, full_like", lambda op, x: op(x, 1), ALL)
cases("scalar_tensor", lambda op, x: op(2.5, dtype=x.dtype), ALL)
cases("full", lambda op, x: op(x.shape, 2.5, dtype=x.dtype), ALL)
cases("new_full", lambda op, x: op(x, [3, 5], 2), ALL)
cases("zeros, ones", lambda op, x: op(x.shape, dtype=x.dtype), ALL)
cases("new_zeros, new_ones", lambda op, x: op(x, [17]), ALL)
cases("empty", lambda op, x: op(x.shape, dtype=x.dtype).copy_(x), ALL)
cases("empty_like", lambda op, x: op(x).copy_(x), ALL)
cases("empty_strided", lambda op, x: op([3, 5], [1, 3], dtype=x.dtype).fill_(1), ALL)
cases("new_empty", lambda op, x: op(x, x.shape).copy_(x), ALL)
cases("new_empty_strided", lambda op, x: op(x, [3, 5], [1, 3]).fill_(1), ALL)
cases("arange", lambda op, x: [op(7, dtype=x.dtype), op(1, 40, 3, dtype=x.dtype)], NUMBERS)
cases("cat, stack", lambda op, x, y: op([x, y, x], -1), ALL)
cases("cat mixed", lambda op, x, mask: op([x, mask, x[:0]]), ALL)
cases("repeat", lambda op, x: op(x, [2, *[1] * (x.ndim - 1), 3]), FLOATS)
cases("roll", lambda op, x: op(x, [3], [-1]), FLOATS)
cases("slice_backward", lambda op, x: op(x, [2 * len(x) + 1, *x.shape[1:]], 0, 1, 2**62, 2), FLOATS)
cases("select_backward", lambda op, x: op(x, [*x.shape, 3], -1, -2), FLOATS)

for dim in (0, -1):
    cases(f"sum {dim}, amax {dim}, amin {dim}", lambda op, x, *, dim=dim: op(x, [dim]), ALL, tolerance=1e-4)
    cases(f"mean {dim}, var {dim}, std {dim}", lambda op, x, *, dim=dim: op(x, [dim], keepdim=True), FLOATS)
    cases(f"argmax {dim}, argmin {dim}", lambda op, x, *, dim=dim: op(x, dim), NUMBERS)
    cases(f"max {dim}, min {dim}", lambda op, x, *, dim=dim: op(x, dim), ALL)
    cases(f"any {dim}, all {dim}", lambda op, x, *, dim=dim: op(x, dim), (torch.bool, *FLOATS, torch.int64))
    cases(f"_softmax {dim}, _log_softmax {dim}", lambda op, x, *, dim=dim: op(x, dim, False), SINGLE)
cases("sum, max, min", unary, ALL, tolerance=1e-3)
cases("sum ends", lambda op, x: op(x, list({0, x.ndim - 1}), True), NUMBERS, tolerance=1e-3)
cases("sum widened", lambda op, x: op(x, dtype=torch.float64), SINGLE)
cases("mean, var, linalg_vector_norm", unary, FLOATS)
cases("norm", lambda op, x: op(x, 2, [-1]), FLOATS)
cases("var_mean", lambda op, x: op(x, [0], correction=0), FLOATS, values="plain")
cases("logsumexp", lambda op, x: op(x, [-1]), SINGLE)
cases(
    "_softmax_backward_data, _log_softmax_backward_data",
    lambda op, x, y: op(x, -y.abs(), -1, x.dtype),
    SINGLE,
    tolerance=1e-3,
)
cases("native_layer_norm", lambda op, x: op(x, x.shape[-1:], None, None, 0.1)[0], FLOATS)
cases(
    "native_layer_norm affine",
    lambda op, x, y, z: op(x, x.shape[1:], y[0], z[0], 0.1),
    FLOATS,
    values="plain",
    tolerance=1e-4,
)


def layer_norm_backward(op, x, y, z):
    _, mean, scale = aten.native_layer_norm(x, x.shape[1:], z[0], z[0], 0.1)
    return op(y, x, x.shape[1:], mean, scale, z[0], z[0], [True] * 3)


cases("native_layer_norm_backward", layer_norm_backward, FLOATS, values="plain", tolerance=1e-4)


def matrix(x):
    return x.reshape(-1, x.shape[-1])


PRODUCT = {"dtypes": SINGLE, "tolerance": 1e-3}
cases("mm", lambda op, x, y: op(matrix(x), matrix(y).T), **PRODUCT)
cases("bmm", lambda op, x, y: op(matrix(x)[None].mT, matrix(y)[None]), **PRODUCT)
cases(
    "addmm",
    lambda op, x, y, z: op(matrix(x), matrix(y), matrix(z).T @ matrix(z)),
    SINGLE,
    values="plain",
    tolerance=1e-2,
)
cases("baddbmm", lambda op, x, y: op(matrix(x)[0], matrix(x)[None].mT, matrix(y)[None]), **PRODUCT)
cases("mv", lambda op, x, y: op(matrix(x), matrix(y)[0]), **PRODUCT)
cases("dot", lambda op, x, y: op(matrix(x)[0], matrix(y)[0]), FLOATS, tolerance=1e-4)

cases("gather", lambda op, x, index: op(x, -1, index[..., :5]), ALL)
cases("index_select", lambda op, x, rows: op(x, 0, rows), ALL)
cases("index", lambda op, x, index: op(x, [None] * (x.ndim - 1) + [matrix(index)[:2, :3] - 1]), ALL)
cases("embedding", lambda op, x, index: op(matrix(x).T, index[..., :2]), FLOATS)
cases(
    "embedding_dense_backward",
    lambda op, x, rows: op(
        x[..., None], rows.view(-1, *[1] * (x.ndim - 1)).expand(x.shape), len(x), -1, False
    ),
    FLOATS,
    tolerance=1e-4,
)
cases("scatter", lambda op, x, index, y: op(x, -1, index[..., :5], y), ALL)
cases("scatter number", lambda op, x, index: op(x, -1, index[..., :5], 1), ALL)
cases("scatter_add", lambda op, x, index, y: op(x, -1, index.clamp(max=3), y), NUMBERS, tolerance=1e-4)
cases("index_add", lambda op, x, rows, y: op(x, 0, rows.clamp(max=3), y), NUMBERS, tolerance=1e-4)
cases("index_put, _index_put_impl", lambda op, x, rows, y: op(x, [rows - len(x)], y), ALL)
cases("index_put adding", lambda op, x, rows, y: op(x, [rows.clamp(max=3)], y, True), NUMBERS, tolerance=1e-4)

cases(
    "_foreach_sqrt, _foreach_neg, _foreach_zero, _foreach_norm",
    lambda op, x: op([x[:1], x[-1]][: len(x)]),
    FLOATS,
)
cases("_foreach_add, _foreach_sub, _foreach_copy", lambda op, x, y: op([x], [y]), NUMBERS)
cases("_foreach_mul, _foreach_div", lambda op, x: op([x[1:], x[0]], [2.0, 0.5]), FLOATS)
cases("_foreach_lerp", lambda op, x, y: op([x[1:], x[0]], [y[1:], y[0]], 0.75), FLOATS)
cases("_foreach_addcmul, _foreach_addcdiv", lambda op, x, y, z: op([x], [y], [z], 0.5), FLOATS)


def adam(_, x, y, z):
    weight, gradient, mean, square = (each.flatten().clone() for each in (x, y, z, z * z))
    options = {"beta1": 0.9, "beta2": 0.999, "weight_decay": 0.0, "amsgrad": False, "maximize": False}
    count, scale = x.new_full((), 3), x.new_full((), 1.5)
    aten._fused_adam_(
        [weight], [gradient], [mean], [square], [], [count], lr=0.1, eps=1e-8, grad_scale=scale, **options
    )
    return weight, gradient, mean, square


cases("_fused_adam", adam, SINGLE, values="plain")
