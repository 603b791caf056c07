"""What each pointwise operator computes. A formula takes the operator's arguments, in the order of its schema."""

import math
from functools import partial
from typing import Any

import torch

from briskrl.compiler import functions as f
from briskrl.compiler.llvm import Vector
from briskrl.compiler.loops import Formula


def _lerp(start: Vector, end: Vector, weight: Vector) -> Vector:
    # From the nearer end, so that a weight of 1 gives `end` exactly.
    return (abs(weight) < 0.5).select(start + weight * (end - start), end - (end - start) * (1 - weight))


def _elu_backward(
    g: Vector, alpha: Vector, scale: Vector, rate: Vector, is_result: Vector, x: Vector
) -> Vector:
    slope = is_result.differs(0).select(x + alpha * scale, alpha * scale * f.exp(x * rate))
    return (x <= 0).select(g * rate * slope, g * scale)


def _silu_backward(g: Vector, x: Vector) -> Vector:
    s = f.sigmoid(x)
    return g * s * (1 + x * (1 - s))


def _gelu_tanh(x: Vector) -> Vector:
    return f.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x)))


def _gelu_tanh_backward(g: Vector, x: Vector) -> Vector:
    t, inner_slope = _gelu_tanh(x), math.sqrt(2 / math.pi) * (1 + 3 * 0.044715 * (x * x))
    return g * (0.5 * (1 + t) + 0.5 * x * (1 - t * t) * inner_slope)


def _gelu_backward(g: Vector, x: Vector) -> Vector:
    cdf, density = f.normal(x)
    return g * (cdf + x * density)


def _huber(x: Vector, target: Vector, delta: Vector) -> Vector:
    error = abs(x - target)
    return (error < delta).select(0.5 * error * error, delta * (error - 0.5 * delta))


def _entropy_term(p: Vector) -> Vector:
    return (p < 0).select(-math.inf, p.equals(0).select(0, -p * f.log(p)))


def _as_bool(formula: Formula) -> Formula:
    return lambda *xs: formula(*(x.to(torch.bool) for x in xs))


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
    "clamp": lambda x, low, high: f.minimum(f.maximum(x, low), high),
    "clamp_max": f.minimum,
    "clamp_min": f.maximum,
    "cos": partial(f.from_c_library, "cos"),
    "div": lambda x, y: x / y,
    "elu": lambda x, alpha, scale, rate: (x > 0).select(x * scale, f.expm1(x * rate) * (alpha * scale)),
    "elu_backward": _elu_backward,
    "erf": f.erf,
    "exp": f.exp,
    "expm1": f.expm1,
    "floor": lambda x: x.intrinsic("floor"),
    "gelu none": lambda x: x * f.normal(x)[0],
    "gelu tanh": lambda x: 0.5 * x * (1 + _gelu_tanh(x)),
    "gelu_backward none": _gelu_backward,
    "gelu_backward tanh": _gelu_tanh_backward,
    "huber": _huber,
    "leaky_relu": lambda x, slope: (x > 0).select(x, x * slope),
    "leaky_relu_backward": lambda g, x, slope, _: (x > 0).select(g, g * slope),
    "lerp": _lerp,
    "log": f.log,
    "log1p": f.log1p,
    "logaddexp": f.logaddexp,
    "maximum": f.maximum,
    "minimum": f.minimum,
    "mul": lambda x, y: x * y,
    "neg": lambda x: -x,
    "pow": partial(f.from_c_library, "pow"),
    "pow -0.5": lambda x: 1 / f.sqrt(x),
    "pow -1": lambda x: 1 / x,
    "pow -2": lambda x: 1 / (x * x),
    "pow 0.5": f.sqrt,
    "pow 1": lambda x: x,
    "pow 2": lambda x: x * x,
    "pow 3": lambda x: x * x * x,
    "reciprocal": lambda x: 1 / x,
    "relu": lambda x: (x < 0).select(0, x),
    "round": lambda x: x.intrinsic("rint"),
    "rsqrt": lambda x: 1 / f.sqrt(x),
    "sgn": f.sign,
    "sigmoid": f.sigmoid,
    "sigmoid_backward": lambda g, y: g * (1 - y) * y,
    "sign": f.sign,
    "silu": lambda x: x / (1 + f.exp(-x)),
    "silu_backward": _silu_backward,
    "sin": partial(f.from_c_library, "sin"),
    "softplus": lambda x, beta, limit: (x * beta > limit).select(x, f.log1p(f.exp(x * beta)) / beta),
    "softplus_backward": lambda g, x, beta, limit: (x * beta > limit).select(g, g * f.sigmoid(x * beta)),
    "special_entr": _entropy_term,
    "sqrt": f.sqrt,
    "squared_error": lambda x, target: (x - target) * (x - target),
    "sub": lambda x, y: x - y,
    "sub scaled": lambda x, y, alpha: x - y * alpha,
    "tanh": f.tanh,
    "tanh_backward": lambda g, y: g * (1 - y * y),
    "threshold_backward": lambda g, x, threshold: (x <= threshold).select(0, g),
}

# Each of these gives booleans, and computes in the common dtype of its arguments.
PREDICATES: dict[str, Formula] = {
    "eq": lambda x, y: x.equals(y),
    "ge": lambda x, y: x >= y,
    "gt": lambda x, y: x > y,
    "isnan": lambda x: x.differs(x),
    "le": lambda x, y: x <= y,
    "logical_and": _as_bool(lambda x, y: x & y),
    "logical_not": _as_bool(lambda x: ~x),
    "logical_or": _as_bool(lambda x, y: x | y),
    "lt": lambda x, y: x < y,
    "ne": lambda x, y: x.differs(y),
}


def where(condition: Vector, x: Vector, y: Vector) -> Vector:
    return condition.select(x, y)


def adam_corrections(count: Vector, lr: Vector, log_beta1: Vector, log_beta2: Vector, scale: Vector) -> Any:
    """The numbers that are the same for every weight: the step's size, and two factors."""
    return lr / -f.expm1(count * log_beta1), 1 / f.sqrt(-f.expm1(count * log_beta2)), 1 / scale


def adam(weight: Vector, gradient: Vector, mean: Vector, square: Vector, *numbers: Vector) -> Any:
    """Kingma and Ba (2015). It returns new values for its first four arguments."""
    step, square_factor, gradient_factor, rate1, beta2, rate2, eps = numbers
    gradient = gradient * gradient_factor
    mean, square = mean + rate1 * (gradient - mean), square * beta2 + rate2 * gradient * gradient
    # A dead unit's moments would otherwise decay to subnormal numbers, which are very slow on some CPUs.
    mean, square = ((abs(x) < 1e-36).select(0, x) for x in (mean, square))
    return weight - step * mean / (f.sqrt(square) * square_factor + eps), gradient, mean, square
