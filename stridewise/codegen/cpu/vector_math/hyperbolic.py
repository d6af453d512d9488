"""The hyperbolic sine and cosine, and the inverse hyperbolic functions."""

from __future__ import annotations

import math

from stridewise.codegen.cpu.llvm import Value, fma
from stridewise.codegen.cpu.vector_math.exponentials import LN2, LOG2_E
from stridewise.codegen.cpu.vector_math.floats import (
    at_most,
    by_precision,
    exponent_bias,
    fitted,
    nearest,
    odd_polynomial,
    polynomial,
    power_of_two,
    remainder,
)
from stridewise.codegen.cpu.vector_math.logarithms import precise_log1p

_TINY = 2.0**-30  # Below this, `sinh(x)` rounds to `x`.
_HUGE = 2.0**60  # Above this, adding 1 changes nothing and squaring may overflow.


def sinh(x: Value) -> Value:
    r, rising, falling = _reduce(x)
    result = _shifted(rising - falling, rising + falling, r).intrinsic("copysign", x)
    return (x.intrinsic("fabs") < _TINY).select(x, result)  # Half a subnormal would lose a bit.


def cosh(x: Value) -> Value:
    r, rising, falling = _reduce(x)
    return _shifted(rising + falling, rising - falling, r)


def asinh(x: Value) -> Value:
    magnitude, square = x.intrinsic("fabs"), x * x
    excess = magnitude + square / ((square + 1).intrinsic("sqrt") + 1)
    return _area(magnitude, excess).intrinsic("copysign", x)


def acosh(x: Value) -> Value:
    t = (x < 1).select(math.nan, x - 1)
    return _area(x, t + fma(t, t, t + t).intrinsic("sqrt"))


def atanh(x: Value) -> Value:
    """`log1p(2 * x / (1 - x)) / 2`, arranged so that the exact `2 * x` is the main term."""
    magnitude = at_most(x.intrinsic("fabs"), 2)  # The terms would cancel for a huge one.
    twice = magnitude + magnitude
    excess = fma(twice, magnitude / (1 - magnitude), twice)
    return (precise_log1p(excess) * 0.5).intrinsic("copysign", x)


def _reduce(x: Value) -> tuple[Value, Value, Value]:
    """With `|x| = n * log(2) + r`, gives `r`, `2**n / 4` and `2**-n / 4`.

    Quarters stay finite for as long as the result does, which `exp(x)` does not.
    """
    magnitude = at_most(x.intrinsic("fabs"), by_precision(x, 89.5, 710.6))
    bias = exponent_bias(x) - 2
    n, rising = nearest(magnitude, LOG2_E, bias=bias)
    _, falling = nearest(at_most(n, 64), -1, bias=bias)
    return remainder(magnitude, n, fitted("ln2", x)), power_of_two(rising), power_of_two(falling)


def _shifted(half_value: Value, half_slope: Value, r: Value) -> Value:
    """The addition theorem: `value * cosh(r) + slope * sinh(r)`."""
    square = r * r
    sinh_r = odd_polynomial(r, square, fitted("sinh", r))
    cosh_r_minus_one = square * polynomial(square, fitted("cosh", r)[1:])
    return (half_value + fma(half_slope, sinh_r, half_value * cosh_r_minus_one)) * 2


def _area(x: Value, excess: Value) -> Value:
    """`log1p(excess)`, or its limit `log(2 * x)` where `x` is huge."""
    is_huge = x > _HUGE
    return precise_log1p(is_huge.select(x, excess)) + is_huge.select(x.like(LN2), 0)
