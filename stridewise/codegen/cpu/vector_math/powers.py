"""Raising to a power, with C's special cases."""

from __future__ import annotations

import math
from collections.abc import Callable

from stridewise.codegen.cpu.llvm import F32, F64, Value, fma
from stridewise.codegen.cpu.vector_math import avx512, libm
from stridewise.codegen.cpu.vector_math.exponentials import exp2
from stridewise.codegen.cpu.vector_math.logarithms import log2


def power(base: Value, exponent: Value) -> Value:
    if exponent.number in _WHOLE_POWERS:
        return _WHOLE_POWERS[exponent.number](base)
    if exponent.number in _HALF_POWERS:
        # Unlike a square root, these powers ignore the sign of a zero or an infinity.
        unsigned = base.eq(-math.inf).select(math.inf, base + 0)
        return _HALF_POWERS[exponent.number](unsigned)
    if base.type.bits == 64:
        return libm.each_lane("pow", base, exponent)
    return _with_sign(_power_of_magnitude(base.intrinsic("fabs"), exponent), base, exponent)


def _power_of_magnitude(base: Value, exponent: Value) -> Value:
    # The exponential magnifies the error of the logarithm, so both work in double precision.
    logarithm = avx512.in_whole_registers(log2, base.cast("fpext", F64))
    result = avx512.in_whole_registers(exp2, logarithm * exponent.cast("fpext", F64))
    return (base.eq(1) | exponent.eq(0)).select(1, result.cast("fptrunc", F32))


def _with_sign(magnitude: Value, base: Value, exponent: Value) -> Value:
    is_fraction, is_not_even = (
        each.intrinsic("trunc").ne(each) for each in (exponent, exponent * 0.5)
    )
    signed = (is_not_even & ~is_fraction).select(magnitude.intrinsic("copysign", base), magnitude)
    return (is_fraction & (base < 0) & (base > -math.inf)).select(math.nan, signed)


def _square(x: Value) -> Value:
    return x * x


def _times_root(x: Value) -> Value:
    return x * x.intrinsic("sqrt")


def _inverse_root_cubed(x: Value) -> Value:
    if x.type.bits == 32 and avx512.is_available(x):
        return avx512.in_whole_registers(_refined_inverse_root_cubed, x)
    return _times_root(1 / x)


def _refined_inverse_root_cubed(x: Value) -> Value:
    """One step of Newton's method from an estimate, which spares a division and a root."""
    root = avx512.rough_rsqrt(x)
    square = root * root
    correction = fma(fma(x, -square, 1), 1.5, 1)
    # Where the result is zero or infinite, the correction may be NaN or infinite.
    return square * (correction > 0.5).select(correction, 0.5) * root


# The constant exponents for which a few roundings stay within 4 ulp.
_WHOLE_POWERS: dict[float | None, Callable[[Value], Value]] = {
    -2: lambda x: _square(1 / x),
    -1: lambda x: 1 / x,
    0: lambda x: x.like(1),
    1: lambda x: x,
    2: _square,
    3: lambda x: _square(x) * x,
    4: lambda x: _square(_square(x)),
}
_HALF_POWERS: dict[float | None, Callable[[Value], Value]] = {
    -1.5: _inverse_root_cubed,
    -0.5: lambda x: 1 / x.intrinsic("sqrt"),
    0.5: lambda x: x.intrinsic("sqrt"),
    1.5: _times_root,
    2.5: lambda x: x * _times_root(x),
}
