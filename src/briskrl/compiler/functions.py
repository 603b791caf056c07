"""Mathematical functions of vectors, within a few roundings of torch's, and with its NaNs and infinities."""

import math
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import llvmlite.binding as binding
import torch

from briskrl.compiler.llvm import NoLowering, Vector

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
    if not binding.address_of_symbol(name + "f" * (x.dtype == torch.float32)):
        raise NoLowering
    return x.intrinsic(name, *others)


def _float32(function: Callable[[Vector], Any]) -> Callable[[Vector], Any]:
    """The series below have only float32's precision."""

    @wraps(function)
    def checked(x: Vector) -> Any:
        if x.dtype != torch.float32:
            raise NoLowering
        return function(x)

    return checked


def _polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    """The constant term is the first."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.intrinsic("fmuladd", x, coefficient)
    return total


def _reduce_exponent(x: Vector) -> tuple[Vector, Vector]:
    """Integers k and small p for which exp(x) = 2**k * (1 + p)."""
    # Adding 1.5 * 2**23 rounds to a whole number, which is then the low bits of the sum.
    shifted = x.intrinsic("fmuladd", 1 / math.log(2), 1.5 * 2**23)
    k = shifted - 1.5 * 2**23
    r = k.intrinsic("fmuladd", -_LN2_LOW, k.intrinsic("fmuladd", -_LN2_HIGH, x))
    p = (r * r).intrinsic("fmuladd", _polynomial(r, [1 / math.factorial(n) for n in range(2, 8)]), r)
    return shifted.bits_as(torch.int32) - 0x4B400000, p


def _two_to(k: Vector) -> Vector:
    return ((k + 127) << 23).bits_as(torch.float32)


@_float32
def exp(x: Vector) -> Vector:
    k, p = _reduce_exponent(clamp(x, -104, 89))
    half = k >> 1  # Two factors, since 2**k alone may be too large or too small.
    return (1 + p) * _two_to(half) * _two_to(k - half)


def _expm1_up_to_88(x: Vector) -> Vector:
    k, p = _reduce_exponent(x)
    return p.intrinsic("fmuladd", scale := _two_to(k), scale - 1)


@_float32
def expm1(x: Vector) -> Vector:
    return (x > 80).select(exp(x), _expm1_up_to_88(clamp(x, -80, 80))).intrinsic("copysign", x)


@_float32
def tanh(x: Vector) -> Vector:
    e = _expm1_up_to_88(clamp(x + x, -20, 20))
    return (e / (e + 2)).intrinsic("copysign", x)


def sigmoid(x: Vector) -> Vector:
    return 1 / (1 + exp(-x))


@_float32
def log(x: Vector) -> Vector:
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


@_float32
def erf(x: Vector) -> Vector:
    taylor = [2 / math.sqrt(math.pi) * (-1) ** n / math.factorial(n) / (2 * n + 1) for n in range(6)]
    far = (1 - _scaled_erfc(abs(x)) * exp(-(x * x))).intrinsic("copysign", x)
    return (abs(x) < 0.5).select(x * _polynomial(x * x, taylor), far)


@_float32
def normal(x: Vector) -> tuple[Vector, Vector]:
    """The distribution function and the density of the standard normal distribution."""
    exponent = -0.5 * x * x
    k, p = _reduce_exponent(exponent)
    bell = (exponent < -80).select(0, (1 + p) * _two_to(k))
    tail = 0.5 * _scaled_erfc(abs(x) * math.sqrt(0.5)) * bell
    return (x < 0).select(tail, 1 - tail), bell * (1 / math.sqrt(2 * math.pi))
