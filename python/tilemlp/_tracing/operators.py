"""PyTorch's pointwise operators in the formula language, with PyTorch's slopes at their kinks.

A rule is named as its ATen operator, and takes that operator's arguments.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from tilemlp._tracing.expression import Expression, Untraceable, Value, call, substitute


class Comparison(NamedTuple):
    """Whether `subject` is above `bound`, or else below it."""

    subject: Expression
    bound: float
    above: bool
    or_equal: bool


def _compare(above: bool, or_equal: bool, subject: Value, bound: Value) -> Comparison:
    if not isinstance(subject, Expression) or isinstance(bound, Expression):
        raise Untraceable("it branches on something other than a comparison with a constant")
    return Comparison(subject, bound, above, or_equal)


def _where(condition: Comparison | float, if_true: Value, if_false: Value) -> Value:
    """Each branch is held still on the other's side of the bound, and the two are added.

    That is right only if the branches meet at the bound, which the numerical check sees to.
    """
    if not isinstance(condition, Comparison):
        return if_true if condition else if_false
    x, bound, above, or_equal = condition
    upper, lower = (if_true, if_false) if above else (if_false, if_true)
    if above == or_equal:  # the bound itself takes the upper branch, and so that one's slope
        high, low = call("max", x, bound), bound - call("relu", bound - x)
    else:
        high, low = bound + call("relu", x - bound), call("min", x, bound)
    return substitute(upper, x, high) + (substitute(lower, x, low) - substitute(lower, x, bound))


def _mul(a: Value | Comparison, b: Value | Comparison) -> Value:
    if isinstance(a, Comparison):
        a, b = b, a
    if isinstance(a, Comparison):
        raise Untraceable("it branches on two comparisons at once")
    return _where(b, a, 0.0) if isinstance(b, Comparison) else a * b


def _div(a: Value, b: Value, rounding_mode: str | None = None) -> Value:
    if rounding_mode:
        raise Untraceable("it rounds a quotient")
    return a / b


@torch.inference_mode(False)
@torch.enable_grad()
def _slope_of_clamp_at_its_bound() -> float:
    """1 in PyTorch 2.11, and 0 in 2.16. The node is called, so that autograd starts no thread."""
    x = torch.zeros((), device="cpu", requires_grad=True)
    backward: Any = x.clamp_min(0).grad_fn
    return float(backward(torch.ones_like(x)))


_IS_CLAMP_FLAT_AT_BOUND = _slope_of_clamp_at_its_bound() == 0


def _clamp(x: Value, min: Value | None = None, max: Value | None = None) -> Value:
    """The slope at a bound matters only at 0, where padding and fresh weights put x."""
    if min is not None:
        x = call("relu", x) if min == 0 and _IS_CLAMP_FLAT_AT_BOUND else call("max", x, min)
    if max is not None:
        is_flat = max == 0 and _IS_CLAMP_FLAT_AT_BOUND
        x = call("relu", x * -1) * -1 if is_flat else call("min", x, max)
    return x


def _hardtanh(x: Value, min_val: float = -1.0, max_val: float = 1.0) -> Value:
    return call("min", call("relu", x) if min_val == 0 else call("max", x, min_val), max_val)


def _maximum(a: Value, b: Value) -> Value:
    """At a tie the slope is a half. That matters at 0, where padding and fresh weights put x."""
    return (a + b + call("abs", a - b)) * 0.5 if 0 in (a, b) else call("max", a, b)


def _minimum(a: Value, b: Value) -> Value:
    return (a + b - call("abs", a - b)) * 0.5 if 0 in (a, b) else call("min", a, b)


def _expm1(x: Value) -> Value:
    """`exp(x) - 1` would cancel near 0."""
    return call("tanh", x * 0.5) * (call("exp", x) + 1)


def _elu(x: Value, alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0) -> Value:
    return (call("relu", x) + _expm1(call("min", x, 0) * input_scale) * alpha) * scale


def _hardsigmoid(x: Value) -> Value:
    return _clamp(x + 3, 0, 6) / 6


def _softplus(x: Value, beta: float = 1.0, threshold: float = 20.0) -> Value:
    return call("softplus", x * beta) / beta


_SAME_NAME = ("exp", "log", "sqrt", "abs", "tanh", "erf", "sigmoid", "relu", "silu", "mish")

RULES: dict[str, Callable[..., Any]] = {
    **{name: partial(call, name) for name in _SAME_NAME},
    "add": lambda a, b, alpha=1: a + b * alpha,
    "sub": lambda a, b, alpha=1: a - b * alpha,
    "rsub": lambda a, b, alpha=1: b - a * alpha,
    "mul": _mul,
    "div": _div,
    "pow": partial(call, "^"),
    "neg": lambda x: x * -1,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / call("sqrt", x),
    "addcmul": lambda x, a, b, value=1: x + a * b * value,
    "addcdiv": lambda x, a, b, value=1: x + a / b * value,
    "lerp": lambda a, b, weight: a + (b - a) * weight,
    "exp2": lambda x: call("exp", x * math.log(2)),
    "expm1": _expm1,
    "log1p": lambda x: call("log", x + 1),
    "log2": lambda x: call("log", x) / math.log(2),
    "erfc": lambda x: 1 - call("erf", x),
    "clamp": _clamp,
    "clamp_min": lambda x, min: _clamp(x, min=min),
    "clamp_max": lambda x, max: _clamp(x, max=max),
    "maximum": _maximum,
    "minimum": _minimum,
    "gt": partial(_compare, True, False),
    "ge": partial(_compare, True, True),
    "lt": partial(_compare, False, False),
    "le": partial(_compare, False, True),
    "where": _where,
    "masked_fill": lambda x, mask, value: _where(mask, value, x),
    "gelu": lambda x, approximate="none": call("gelu_tanh" if approximate == "tanh" else "gelu", x),
    "leaky_relu": lambda x, slope=0.01: call("relu", x) + call("min", x, 0) * slope,
    "elu": _elu,
    "celu": lambda x, alpha=1.0: _elu(x, alpha, input_scale=1 / alpha),
    "hardtanh": _hardtanh,
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda x: x * _hardsigmoid(x),
    "softplus": _softplus,
    "softshrink": lambda x, limit=0.5: x - _clamp(x, -limit, limit),
    "threshold": lambda x, bound, value: _where(_compare(True, False, x, bound), x, value),
    "log_sigmoid_forward": lambda x: _softplus(x * -1) * -1,
}
