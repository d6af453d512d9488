"""The inverse trigonometric functions and the hypotenuse. `asin` and `acos` are for floats only.

Each angle is found near zero, where a polynomial serves, and is then reflected into place.
"""

from __future__ import annotations

import math

from stridewise.codegen.cpu.llvm import Value, fma
from stridewise.codegen.cpu.vector_math.floats import bits_of, by_precision, fitted, odd_polynomial


def atan(x: Value) -> Value:
    magnitude = x.intrinsic("fabs")
    is_steep = magnitude > 1
    slope = is_steep.select(1 / magnitude, magnitude)
    return _first_quadrant(slope, is_steep).intrinsic("copysign", x)


def atan2(y: Value, x: Value) -> Value:
    rise, run = y.intrinsic("fabs"), x.intrinsic("fabs")
    is_steep = rise > run
    slope = is_steep.select(run, rise) / is_steep.select(rise, run)
    # Two zeros lie on the axis and two infinities on the diagonal, though their quotient is NaN.
    slope = rise.eq(run).select(run.eq(0).select(run, 1), slope)
    angle = _first_quadrant(slope, is_steep)
    return (bits_of(x) < 0).select(math.pi - angle, angle).intrinsic("copysign", y)


def asin(x: Value) -> Value:
    angle, is_steep = _small_arcsine(x.intrinsic("fabs"))
    return is_steep.select(fma(angle, -2, math.pi / 2), angle).intrinsic("copysign", x)


def acos(x: Value) -> Value:
    angle, is_steep = _small_arcsine(x.intrinsic("fabs"))
    signed = angle.intrinsic("copysign", x)
    nearest_end = (x < 0).select(x.like(math.pi), 0)
    return is_steep.select(fma(signed, 2, nearest_end), math.pi / 2 - signed)


def hypot(x: Value, y: Value) -> Value:
    a, b = x.intrinsic("fabs"), y.intrinsic("fabs")
    # A power of two brings the longer side to where its square neither overflows nor underflows.
    limit, factor = by_precision(x, 2.0**50, 2.0**450), by_precision(x, 2.0**90, 2.0**700)
    longer = (a > b).select(a, b)
    is_huge, is_tiny = longer > limit, longer < 1 / limit
    scale = is_huge.select(1 / factor, is_tiny.select(longer.like(factor), 1))
    back = is_huge.select(factor, is_tiny.select(longer.like(1 / factor), 1))
    u, v = a * scale, b * scale
    length = fma(u, u, v * v).intrinsic("sqrt") * back
    return (a.eq(math.inf) | b.eq(math.inf)).select(math.inf, length)  # Even beside NaN.


def _first_quadrant(slope: Value, is_steep: Value) -> Value:
    """The angle of a line whose slope, from 0 to 1, is against the y axis if it is steep."""
    angle = odd_polynomial(slope, slope * slope, fitted("atan", slope))
    return is_steep.select(math.pi / 2 - angle, angle)


def _small_arcsine(x: Value) -> tuple[Value, Value]:
    """`asin(x)` up to 1/2 and `acos(x) / 2` beyond, and whether `x` is beyond."""
    is_steep = x > 0.5
    square = is_steep.select(fma(x, -0.5, 0.5), x * x)
    sine = is_steep.select(square.intrinsic("sqrt"), x)
    return odd_polynomial(sine, square, fitted("asin", x)), is_steep
