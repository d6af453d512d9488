"""The exponential, and the functions that are built on it.

Each writes its argument as `n * log(2) + r` with a small `r`, so that `exp(x) = 2**n * exp(r)`.
"""

from __future__ import annotations

import math

from stridewise.codegen.cpu.llvm import Value, fma
from stridewise.codegen.cpu.vector_math import avx512
from stridewise.codegen.cpu.vector_math.floats import (
    at_least,
    at_most,
    bits_of,
    by_precision,
    exponent_bias,
    fitted,
    nearest,
    polynomial,
    power_of_two,
    remainder,
    rounder,
)

LN2, LOG2_E = math.log(2), math.log2(math.e)


def exp(x: Value) -> Value:
    x, vanishes = _bounded(x, by_precision(x, 105, 750))
    n, index = nearest(x, LOG2_E, _steps(x))
    return _assemble(n, index, remainder(x, n, fitted("ln2", x)), vanishes)


def exp2(x: Value) -> Value:
    x, vanishes = _bounded(x, by_precision(x, 152, 1080))
    n, index = nearest(x, 1, _steps(x))
    return _assemble(n, index, (x - n) * LN2, vanishes)


def expm1(x: Value) -> Value:
    x = at_most(at_least(x, -40), by_precision(x, 89, 710))
    n, _ = nearest(x, LOG2_E)
    r = remainder(x, n, fitted("ln2", x))
    # 2**n * (expm1(r) + 1 - 2**-n) neither overflows early nor cancels when n is 0.
    offset = _scale(x.like(1), -n) - 1
    return _scale(fma(r, polynomial(r, fitted("expm1", x)), -offset), n)


def tanh(x: Value) -> Value:
    """With `|x| = n * log(2) / 2 + r`, `c = r / tanh(r)` and `m = (2**n - 1) / 2`, the addition
    theorem gives `(m * (c + r) + r) / (m * (c + r) + c)`.

    The series of `c` is even and converges fast, and the quotient cannot exceed 1.
    """
    magnitude = at_most(x.intrinsic("fabs"), by_precision(x, 10, 20))
    n, halved_exponent = nearest(magnitude, 2 * LOG2_E, bias=exponent_bias(x) - 1)
    r = fma(n, -LN2 / 2, magnitude)
    c = polynomial(r * r, fitted("x_coth", x))
    m, both = power_of_two(halved_exponent) - 0.5, c + r
    return (fma(m, both, r) / fma(m, both, c)).intrinsic("copysign", x)


def erf(x: Value) -> Value:
    magnitude = x.intrinsic("fabs")
    if x.type.bits == 32 and avx512.is_available(x):
        return _piecewise_erf(magnitude).intrinsic("copysign", x)
    near = x * polynomial(x * x, fitted("erf", x))
    beyond_one = at_most(magnitude, by_precision(x, 4, 6)) - 1
    far = 1 - _moderate_exp(polynomial(beyond_one, fitted("log_erfc", x)))
    return (magnitude < 1).select(near, far.intrinsic("copysign", x))


def _moderate_exp(x: Value) -> Value:
    """For results that are known to be normal numbers, which need no bounds and one scaling."""
    if avx512.is_available(x):
        return exp(x)
    n, biased_exponent = nearest(x, LOG2_E, bias=exponent_bias(x))
    r = remainder(x, n, fitted("ln2", x))
    return polynomial(r, fitted("exp", r)) * power_of_two(biased_exponent)


def _piecewise_erf(magnitude: Value) -> Value:
    """A quartic around each multiple of 1/8. The last piece reaches 1."""
    x = at_most(magnitude, 31 / 8)
    centre, index = nearest(x, 1, steps=8)
    terms = [avx512.look_up(fitted(f"erf_pieces_{power}", x), index, x) for power in range(5)]
    return polynomial(x - centre, terms)


def _steps(x: Value) -> int:
    """With a table of fractional powers of two, `n` moves in finer steps and `r` is smaller."""
    return avx512.table_size(x) if avx512.is_available(x) else 1


def _bounded(x: Value, limit: float) -> tuple[Value, Value | None]:
    """An argument that is safe to reduce, and any lanes whose result is to be made zero."""
    if not avx512.is_available(x):
        return at_most(at_least(x, -limit), limit), None
    # A huge `x` leaves nonsense in `r`. But the short polynomial is positive everywhere, so the
    # scaling of AVX-512 still overflows to the right infinity.
    return x, x < -limit


def _assemble(n: Value, index: Value, r: Value, vanishes: Value | None) -> Value:
    """`2**n * exp(r)`."""
    if vanishes is None:
        return _scale(polynomial(r, fitted("exp", r)), n)
    power = avx512.look_up(fitted("powers_of_two", r), index, r)
    mantissa = fma(power * r, polynomial(r, fitted("short_expm1", r)), power)
    # To underflow takes Intel's processors a hundred cycles, and every masked score would.
    return _scale(vanishes.select(r.like(0), mantissa), n)


def _scale(x: Value, n: Value) -> Value:
    """`x * 2**n`, where `2**n` itself may be out of range."""
    if avx512.is_available(x):
        return avx512.scale(x, n)
    both = bits_of(n + (rounder(n) + 2 * exponent_bias(n)))
    half = both.binary("lshr", 1)
    return x * power_of_two(half) * power_of_two(both - half)
