"""What each pointwise operator computes, within a few roundings of torch's, and with its NaNs and infinities.

A formula in the tables takes the operator's arguments, in the order of its schema.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import llvmlite.binding as binding
import torch

from briskrl.compiler.llvm import Vector, needs
from briskrl.compiler.loops import Formula

_LN2_HIGH = 355 / 512  # Few bits, so that its product with an exponent is exact.
_LN2_LOW = math.log(2) - _LN2_HIGH


def maximum(a: Vector, b: Any) -> Vector:
    return ((a > b) | a.differs(a)).select(a, b)


def minimum(a: Vector, b: Any) -> Vector:
    return ((a < b) | a.differs(a)).select(a, b)


def clamp(x: Vector, low: float, high: float) -> Vector:
    """For limits that are not NaN."""
    x = (x < low).select(low, x)
    return (x > high).select(high, x)


def sign(x: Vector) -> Vector:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def sqrt(x: Vector) -> Vector:
    return x.intrinsic("sqrt")


def from_c_library(name: str, x: Vector, *others: Vector) -> Vector:
    """One call of the C library for each lane."""
    needs(binding.address_of_symbol(name + "f" * (x.dtype == torch.float32)))
    return x.intrinsic(name, *others)


def _remainder(x: Vector, y: Vector) -> Vector:
    """With the sign of `y`, as Python's `%` has. LLVM calls the C library's `fmod` for each lane."""
    needs(x.dtype.is_floating_point and binding.address_of_symbol("fmod" + "f" * (x.dtype == torch.float32)))
    rest = x.derive(f"frem {x}, {y.name}")
    return (rest.differs(0) & ((rest < 0) ^ (y < 0))).select(rest + y, rest)


def _polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    """The constant term is the first."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.intrinsic("fmuladd", x, coefficient)
    return total


def _reduce_exponent(x: Vector) -> tuple[Vector, Vector]:
    """Integers k and small p for which exp(x) = 2**k * (1 + p)."""
    needs(x.dtype == torch.float32)  # The series in this module have only float32's precision.
    # Adding 1.5 * 2**23 rounds to a whole number, which is then the low bits of the sum.
    shifted = x.intrinsic("fmuladd", 1 / math.log(2), 1.5 * 2**23)
    k = shifted - 1.5 * 2**23
    r = k.intrinsic("fmuladd", -_LN2_LOW, k.intrinsic("fmuladd", -_LN2_HIGH, x))
    p = (r * r).intrinsic("fmuladd", _polynomial(r, [1 / math.factorial(n) for n in range(2, 8)]), r)
    return shifted.bits_as(torch.int32) - 0x4B400000, p


def _two_to(k: Vector) -> Vector:
    return ((k + 127) << 23).bits_as(torch.float32)


def exp(x: Vector) -> Vector:
    k, p = _reduce_exponent(clamp(x, -104, 89))
    half = k >> 1  # Two factors, since 2**k alone may be too large or too small.
    return (1 + p) * _two_to(half) * _two_to(k - half)


def _expm1_up_to_88(x: Vector) -> Vector:
    k, p = _reduce_exponent(x)
    return p.intrinsic("fmuladd", scale := _two_to(k), scale - 1)


def expm1(x: Vector) -> Vector:
    return (x > 80).select(exp(x), _expm1_up_to_88(clamp(x, -80, 80))).intrinsic("copysign", x)


def tanh(x: Vector) -> Vector:
    """By the addition theorem for x = k * ln(2) / 2 + r. The first term's tanh is (2**k - 1) / (2**k + 1)."""
    needs(x.dtype == torch.float32)
    x, rounding = clamp(x, -10, 10), 1.5 * 2**23 + 127  # The sum's low bits are then the exponent of 2**k.
    shifted = x.intrinsic("fmuladd", 2 / math.log(2), rounding)
    r = (shifted - rounding).intrinsic("fmuladd", -math.log(2) / 2, x)
    t = r * _polynomial(r * r, [1, -0.33331272, 0.13110609])  # tanh(r), fitted for |r| <= ln(2) / 4
    power = (shifted.bits_as(torch.int32) << 23).bits_as(torch.float32)
    above, below = -(1 - power), power + 1  # For k = 0 the first is -0, which keeps the sign of a zero.
    return t.intrinsic("fmuladd", below, above) / t.intrinsic("fmuladd", above, below)


def sigmoid(x: Vector) -> Vector:
    return 1 / (1 + exp(-x))


def log(x: Vector) -> Vector:
    needs(x.dtype == torch.float32)
    subnormal = x < 2.0**-126
    root_half = 0x3F3504F3  # the bits of sqrt(1/2), so that x = 2**k * m with m around 1
    bits = subnormal.select(x * 2.0**24, x).bits_as(torch.int32) - root_half
    k = (bits >> 23).to(torch.float32) - subnormal.select(x.like(24), 0)
    m = ((bits & 0x7FFFFF) + root_half).bits_as(torch.float32)
    s = (m - 1) / (m + 1)  # log(m) = 2 * atanh(s)
    result = k * _LN2_HIGH + (s * _polynomial(s * s, [2 / n for n in (1, 3, 5, 7, 9)]) + k * _LN2_LOW)
    special = x.equals(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(result, special)


def log1p(x: Vector) -> Vector:
    rounded = 1 + x  # The quotient makes up for this rounding.
    return (rounded.equals(1) | x.equals(math.inf)).select(x, log(rounded) * (x / (rounded - 1)))


def logaddexp(a: Vector, b: Vector) -> Vector:
    both_infinite = a.equals(b) & abs(a).equals(math.inf)
    return both_infinite.select(a, maximum(a, b) + log1p(exp(-abs(a - b))))


def _scaled_erfc(size: Vector) -> Vector:
    """erfc(size) * exp(size**2), by Abramowitz and Stegun's formula 7.1.26. erfc's error is below 1.5e-7."""
    t = 1 / size.intrinsic("fmuladd", 0.3275911, 1)
    return t * _polynomial(t, [0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429])


def erf(x: Vector) -> Vector:
    taylor = [2 / math.sqrt(math.pi) * (-1) ** n / math.factorial(n) / (2 * n + 1) for n in range(6)]
    far = (1 - _scaled_erfc(abs(x)) * exp(-(x * x))).intrinsic("copysign", x)
    return (abs(x) < 0.5).select(x * _polynomial(x * x, taylor), far)


def normal(x: Vector) -> tuple[Vector, Vector]:
    """The distribution function and the density of the standard normal distribution."""
    exponent = -0.5 * x * x
    k, p = _reduce_exponent(exponent)
    bell = (exponent < -80).select(0, (1 + p) * _two_to(k))
    tail = 0.5 * _scaled_erfc(abs(x) * math.sqrt(0.5)) * bell
    return (x < 0).select(tail, 1 - tail), bell * (1 / math.sqrt(2 * math.pi))


def _lerp(start: Vector, end: Vector, weight: Vector) -> Vector:
    # From the nearer end, so that a weight of 1 gives `end` exactly.
    return (abs(weight) < 0.5).select(start + weight * (end - start), end - (end - start) * (1 - weight))


def _elu_backward(
    g: Vector, alpha: Vector, scale: Vector, rate: Vector, is_result: Vector, x: Vector
) -> Vector:
    slope = is_result.differs(0).select(x + alpha * scale, alpha * scale * exp(x * rate))
    return (x <= 0).select(g * rate * slope, g * scale)


def _silu_backward(g: Vector, x: Vector) -> Vector:
    s = sigmoid(x)
    return g * s * (1 + x * (1 - s))


def _gelu_tanh(x: Vector) -> Vector:
    return tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x)))


def _gelu_tanh_backward(g: Vector, x: Vector) -> Vector:
    t, inner_slope = _gelu_tanh(x), math.sqrt(2 / math.pi) * (1 + 3 * 0.044715 * (x * x))
    return g * (0.5 * (1 + t) + 0.5 * x * (1 - t * t) * inner_slope)


def _gelu_backward(g: Vector, x: Vector) -> Vector:
    cdf, density = normal(x)
    return g * (cdf + x * density)


def _huber(x: Vector, target: Vector, delta: Vector) -> Vector:
    error = abs(x - target)
    return (error < delta).select(0.5 * error * error, delta * (error - 0.5 * delta))


def _entropy_term(p: Vector) -> Vector:
    return (p < 0).select(-math.inf, p.equals(0).select(0, -p * log(p)))


# Each of these computes in the dtype of its result.
ARITHMETIC: dict[str, Formula] = {
    "abs": abs,
    "add": lambda x, y: x + y,
    "add scaled": lambda x, y, alpha: x + y * alpha,
    "addcdiv": lambda x, a, b, value: x + value * a / b,
    "addcmul": lambda x, a, b, value: x + value * a * b,
    "bitwise_and": lambda x, y: x & y,
    "bitwise_not": lambda x: ~x,
    "bitwise_or": lambda x, y: x | y,
    "bitwise_xor": lambda x, y: x ^ y,
    "ceil": lambda x: x.intrinsic("ceil"),
    "clamp": lambda x, low, high: minimum(maximum(x, low), high),
    "clamp_max": minimum,
    "clamp_min": maximum,
    "cos": partial(from_c_library, "cos"),
    "div": lambda x, y: x / y,
    "elu": lambda x, alpha, scale, rate: (x > 0).select(x * scale, expm1(x * rate) * (alpha * scale)),
    "elu_backward": _elu_backward,
    "erf": erf,
    "exp": exp,
    "expm1": expm1,
    "floor": lambda x: x.intrinsic("floor"),
    "gelu none": lambda x: x * normal(x)[0],
    "gelu tanh": lambda x: 0.5 * x * (1 + _gelu_tanh(x)),
    "gelu_backward none": _gelu_backward,
    "gelu_backward tanh": _gelu_tanh_backward,
    "huber": _huber,
    "leaky_relu": lambda x, slope: (x > 0).select(x, x * slope),
    "leaky_relu_backward": lambda g, x, slope, _: (x > 0).select(g, g * slope),
    "lerp": _lerp,
    "log": log,
    "log1p": log1p,
    "logaddexp": logaddexp,
    "maximum": maximum,
    "minimum": minimum,
    "mul": lambda x, y: x * y,
    "neg": lambda x: -x,
    "pow": partial(from_c_library, "pow"),
    "pow -0.5": lambda x: 1 / sqrt(x),
    "pow -1": lambda x: 1 / x,
    "pow -2": lambda x: 1 / (x * x),
    "pow 0.5": sqrt,
    "pow 1": lambda x: x,
    "pow 2": lambda x: x * x,
    "pow 3": lambda x: x * x * x,
    "reciprocal": lambda x: 1 / x,
    "relu": lambda x: (x < 0).select(0, x),
    "remainder": _remainder,
    "round": lambda x: x.intrinsic("rint"),
    "rsqrt": lambda x: 1 / sqrt(x),
    "sgn": sign,
    "sigmoid": sigmoid,
    "sigmoid_backward": lambda g, y: g * (1 - y) * y,
    "sign": sign,
    "silu": lambda x: x / (1 + exp(-x)),
    "silu_backward": _silu_backward,
    "sin": partial(from_c_library, "sin"),
    "softplus": lambda x, beta, limit: (x * beta > limit).select(x, log1p(exp(x * beta)) / beta),
    "softplus_backward": lambda g, x, beta, limit: (x * beta > limit).select(g, g * sigmoid(x * beta)),
    "special_entr": _entropy_term,
    "sqrt": sqrt,
    "squared_error": lambda x, target: (x - target) * (x - target),
    "sub": lambda x, y: x - y,
    "sub scaled": lambda x, y, alpha: x - y * alpha,
    "tanh": tanh,
    "tanh_backward": lambda g, y: g * (1 - y * y),
    "threshold_backward": lambda g, x, threshold: (x <= threshold).select(0, g),
}

# Each of these gives booleans, and computes in the common dtype of its arguments, or if logical in booleans.
PREDICATES: dict[str, Formula] = {
    "eq": lambda x, y: x.equals(y),
    "ge": lambda x, y: x >= y,
    "gt": lambda x, y: x > y,
    "isnan": lambda x: x.differs(x),
    "le": lambda x, y: x <= y,
    "logical_and": lambda x, y: x & y,
    "logical_not": lambda x: ~x,
    "logical_or": lambda x, y: x | y,
    "lt": lambda x, y: x < y,
    "ne": lambda x, y: x.differs(y),
}


def adam_corrections(count: Vector, lr: Vector, log_beta1: Vector, log_beta2: Vector, scale: Vector) -> Any:
    """The numbers that are the same for every weight: the step's size, and two factors."""
    return lr / -expm1(count * log_beta1), 1 / sqrt(-expm1(count * log_beta2)), 1 / scale


def adam(weight: Vector, gradient: Vector, mean: Vector, square: Vector, *numbers: Vector) -> Any:
    """Kingma and Ba (2015). It returns new values for its first four arguments."""
    step, square_factor, gradient_factor, rate1, beta2, rate2, eps = numbers
    gradient = gradient * gradient_factor
    mean, square = mean + rate1 * (gradient - mean), square * beta2 + rate2 * gradient * gradient
    # A dead unit's moments would otherwise decay to subnormal numbers, which are very slow on some CPUs.
    mean, square = ((abs(x) < 1e-36).select(0, x) for x in (mean, square))
    return weight - step * mean / (sqrt(square) * square_factor + eps), gradient, mean, square
