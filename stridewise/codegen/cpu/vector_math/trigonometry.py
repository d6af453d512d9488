"""Sine, cosine and tangent. Each writes its argument as `n * pi / 2 + r` with `|r| <= pi / 4`."""

from __future__ import annotations

import math
from collections.abc import Callable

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
    return _periodic("sin", x, lambda: _shifted_sine(x, quarter_turns=0))


def cos(x: Value) -> Value:
    return _periodic("cos", x, lambda: _shifted_sine(x, quarter_turns=1))


def tan(x: Value) -> Value:
    """For floats only."""
    return _periodic("tan", x, lambda: _tangent(x))


def _periodic(name: str, x: Value, inline: Callable[[], Value]) -> Value:
    """The inline code where `_reduce` is accurate, and the C library elsewhere."""
    if not x.function.module.target.has_fma:  # The remainder needs exact products.
        return libm.each_lane(name, x)
    result = Variable(inline())
    is_huge = x.intrinsic("fabs") > by_precision(x, 2**17, 2**40)
    with x.function.when(is_huge.any(), rarely=True):
        result.set(is_huge.select(libm.each_lane(name, x), result.get()))
    return result.get()


def _reduce(x: Value) -> tuple[Value, Value]:
    """`r`, and an integer whose low bits are those of `n`."""
    n, quadrant = nearest(x, 2 / math.pi)
    return remainder(x, n, fitted("half_pi", x)), quadrant


def _tangent(x: Value) -> Value:
    """The series of `r / tan(r)` is short, and one division turns it into either quadrant's."""
    r, quadrant = _reduce(x)
    c = polynomial(r * r, fitted("x_cot", x))
    is_even = (quadrant & 1).eq(0)
    return is_even.select(r, -c) / is_even.select(c, r)


def _shifted_sine(x: Value, quarter_turns: int) -> Value:
    """`sin(x + quarter_turns * pi / 2)`. A sine and a cosine of one value share most of this."""
    r, quadrant = _reduce(x)
    square = r * r
    sine, cosine = r * polynomial(square, fitted("sin", x)), polynomial(square, fitted("cos", x))
    quadrant += quarter_turns
    sign = (quadrant & 2) << (x.type.bits - 2)
    return from_bits(bits_of((quadrant & 1).eq(0).select(sine, cosine)) ^ sign)
