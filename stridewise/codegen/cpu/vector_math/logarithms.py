"""Logarithms. Each writes its argument as `2**e * m` with `m` near 1."""

from __future__ import annotations

import math
from collections.abc import Callable

from stridewise.codegen.cpu.llvm import Value, fma
from stridewise.codegen.cpu.vector_math import avx512
from stridewise.codegen.cpu.vector_math.exponentials import LN2, LOG2_E
from stridewise.codegen.cpu.vector_math.floats import (
    bits_of,
    exponent_bias,
    fitted,
    fraction_bits,
    from_bits,
    nearest,
    polynomial,
    rounder,
)


def log(x: Value) -> Value:
    e, log_m = _split(x)
    return fma(e, LN2, log_m)


def log2(x: Value) -> Value:
    e, log_m = _split(x)
    return fma(log_m, LOG2_E, e)


def log10(x: Value) -> Value:
    e, log_m = _split(x)
    # The product with the high part is exact, so that a power of ten gives a whole number.
    high, low = fitted("log10_of_2", x)
    return fma(e, high, fma(log_m, math.log10(math.e), e * low))


def log1p(x: Value) -> Value:
    return _log1p(x, log)


def precise_log1p(x: Value) -> Value:
    """For an `x` that has errors of its own: the table for doubles leaves no room for them."""
    return _log1p(x, log if x.type.bits == 32 else _log_without_table)


def _log_without_table(x: Value) -> Value:
    e, log_m = _split_portably(x)
    return fma(e, LN2, log_m)


def _log1p(x: Value, logarithm: Callable[[Value], Value]) -> Value:
    rounded = x + 1
    excess = (rounded - 1 - x) / rounded
    # The excess is NaN at -1 and at infinity, where any finite number serves.
    return (logarithm(rounded) - (excess < 1).select(excess, 1)).intrinsic("copysign", x)


def _split(x: Value) -> tuple[Value, Value]:
    """`e` and `log(m)`. For a special `x`, their sum is its special logarithm."""
    if avx512.is_available(x):
        m = avx512.mantissa(x)
        return avx512.exponent(x) - avx512.exponent(m), _log_by_table(m)
    return _split_portably(x)


def _split_portably(x: Value) -> tuple[Value, Value]:
    e, m = _exponent_and_mantissa(x)
    e = (x < math.inf).select(e, x)
    e = x.eq(0).select(-math.inf, (x < 0).select(math.nan, e))
    return e, _log_by_series(m)


def _exponent_and_mantissa(x: Value) -> tuple[Value, Value]:
    """For a positive, finite `x`. The mantissa is between the square roots of 1/2 and 2."""
    width, bias = fraction_bits(x), exponent_bias(x)
    is_subnormal = x < 2.0 ** (1 - bias)
    bits = bits_of(is_subnormal.select(x * 2.0**width, x))
    lowest = bits_of(x.like(math.sqrt(0.5)))
    carried = bits + (bits_of(x.like(1)) - lowest)
    m = from_bits((carried & ((1 << width) - 1)) + lowest)
    # Undoing a rounding converts the exponent: before AVX-512, x86 cannot convert 64-bit lanes.
    shifted = from_bits(carried.binary("lshr", width) | bits_of(x.like(rounder(x))))
    shift = rounder(x) + bias
    return shifted - is_subnormal.select(x.like(shift + width), shift), m


def _log_by_series(m: Value) -> Value:
    """`2 * atanh(s)` with `s = f / (f + 2)`, arranged so that the exact `f` is the main term."""
    f = m - 1
    s = f / (m + 1)
    square = s * s
    return fma(s, fma(square, polynomial(square, fitted("atanh", m)), -f), f)


def _log_by_table(m: Value) -> Value:
    """`log(c) + log1p(m / c - 1)` for the nearest `c` of a table, which holds 1 itself."""
    _, index = nearest(m, avx512.table_size(m) * 5 // 4)
    r = fma(m, avx512.look_up(fitted("reciprocals", m), index, m), -1)
    log_c = avx512.look_up(fitted("logarithms", m), index, m)
    return fma(r, polynomial(r, fitted("short_log1p", m)), log_c)
