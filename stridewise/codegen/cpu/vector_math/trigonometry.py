"""Sine and cosine. Each writes its argument as `n * pi / 2 + r` with `|r| <= pi / 4`."""

from __future__ import annotations

import math

from stridewise.codegen.cpu.llvm import Value, Variable
from stridewise.codegen.cpu.vector_math import libm
from stridewise.codegen.cpu.vector_math.floats import (
    bits_of,
    by_precision,
    fitted,
    from_bits,
    nearest,
    polynomial,
    remainder,
)


def sin(x: Value) -> Value:
    return _wave("sin", x, quarter_turns=0)


def cos(x: Value) -> Value:
    return _wave("cos", x, quarter_turns=1)


def _wave(name: str, x: Value, quarter_turns: int) -> Value:
    if not x.function.module.target.has_fma:  # The remainder needs exact products.
        return libm.each_lane(name, x)
    result = Variable(_shifted_sine(x, quarter_turns))
    is_huge = x.intrinsic("fabs") > by_precision(x, 2**17, 2**40)
    with x.function.when(is_huge.any(), rarely=True):
        result.set(is_huge.select(libm.each_lane(name, x), result.get()))
    return result.get()


def _shifted_sine(x: Value, quarter_turns: int) -> Value:
    """`sin(x + quarter_turns * pi / 2)`. A sine and a cosine of one value share most of this."""
    n, quadrant = nearest(x, 2 / math.pi)
    r = remainder(x, n, fitted("half_pi", x))
    square = r * r
    sine, cosine = r * polynomial(square, fitted("sin", x)), polynomial(square, fitted("cos", x))
    quadrant += quarter_turns
    sign = (quadrant & 2) << (x.type.bits - 2)
    return from_bits(bits_of((quadrant & 1).eq(0).select(sine, cosine)) ^ sign)
