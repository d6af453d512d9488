"""Rounding, and the anatomy of floating-point numbers: sign, exponent and special values."""

from __future__ import annotations

import math
from typing import NamedTuple

from stridewise.eager.core import dtypes
from stridewise.eager.core.declare import operator
from stridewise.eager.core.dtypes import Kind
from stridewise.eager.core.elementwise import (
    FLOATING,
    REAL,
    REAL_NUMERIC,
    Elementwise,
    Promotion,
    Ufunc,
)
from stridewise.eager.core.primitive import Primitive, Samplewise
from stridewise.eager.hints import Any, Callable, Operand, Tensor
from stridewise.eager.ops.aliasing.complex_numbers import complex
from stridewise.eager.ops.pointwise.arithmetic import flat
from stridewise.eager.ops.pointwise.comparison import where
from stridewise.eager.ops.pointwise.mathematics import instruction, unary
from stridewise.eager.ops.shared.promotion import float_dtype_of, upcast, widened
from stridewise.eager.ops.shared.validation import (
    require_floating,
    require_real,
    require_same_dtype,
)


def _rounding(name: str, *aliases: str) -> Callable[[Tensor], Tensor]:
    return instruction(name, flat, aliases=aliases, promotion=Promotion.SAME, accepts=REAL_NUMERIC)


floor = _rounding("floor")
ceil = _rounding("ceil")
trunc = _rounding("trunc", "fix")

ROUND = Elementwise(
    "round",
    "x",
    kernel=lambda xp, x: xp.round(x),
    accepts=REAL_NUMERIC,
    derivatives={"x": flat},
    lowers_to="round",
)


@operator(inplace=True)
def round(input: Tensor, *, decimals: int = 0) -> Tensor:
    """Round to the nearest, and halves to even."""
    if not decimals:
        return ROUND(input)
    require_floating("round with decimals", input)
    x, scale = upcast(input), 10.0 ** abs(decimals)
    return (ROUND(x * scale) / scale if decimals > 0 else ROUND(x / scale) * scale).to(input.dtype)


@operator(inplace=True)
def frac(input: Tensor) -> Tensor:
    """The fractional part, which has the input's sign."""
    require_floating("frac", input)
    return input - trunc(input.detach())


def _predicate(name: str, **parts: Any) -> Callable[[Tensor], Tensor]:
    return unary(name, Ufunc(name), None, forms={}, promotion=Promotion.TO_BOOL, **parts)


def _is_infinite(x: Tensor) -> Tensor:
    if x.dtype.is_complex:
        return _is_infinite(x.real) | _is_infinite(x.imag)
    return (x == math.inf) | (x == -math.inf)


isnan = _predicate("isnan", decomposition=lambda x: x != x)
isinf = _predicate("isinf", decomposition=_is_infinite)
isfinite = _predicate("isfinite", decomposition=lambda x: x * 0 == 0)

SIGNBIT = Elementwise(
    "signbit",
    "x",
    kernel=Ufunc("signbit"),
    promotion=Promotion.TO_BOOL,
    accepts=FLOATING,
    lowers_to="signbit",
)


@operator()
def signbit(input: Tensor) -> Tensor:
    """Whether the sign is set: unlike `input < 0`, true for -0."""
    return SIGNBIT(input) if input.dtype.kind >= Kind.FLOAT else input < 0


@operator()
def isposinf(input: Tensor) -> Tensor:
    require_real("isposinf", input)
    return upcast(input) == math.inf


@operator()
def isneginf(input: Tensor) -> Tensor:
    require_real("isneginf", input)
    return upcast(input) == -math.inf


def _replace_specials(x: Tensor, *, nan: float, posinf: float, neginf: float) -> Tensor:
    infinities_replaced = where(x == math.inf, posinf, where(x == -math.inf, neginf, x))
    return where(x != x, nan, infinities_replaced)


NAN_TO_NUM = Elementwise(
    "nan_to_num",
    "x",
    kernel=lambda xp, x, **replacements: xp.nan_to_num(x, **replacements),
    decomposition=_replace_specials,
    derivatives={"x": lambda grad, x: grad * isfinite(x)},
)


@operator(inplace=True)
def nan_to_num(
    input: Tensor, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """Replace NaN and the infinities: by default with zero and the greatest finite numbers."""
    if input.dtype.is_complex:
        parts = (input.real, input.imag)
        return complex(*[nan_to_num(part, nan, posinf, neginf) for part in parts])
    if not input.dtype.is_floating_point:
        return input.clone()
    largest = dtypes.finfo(input.dtype).max
    values = {"nan": (nan, 0.0), "posinf": (posinf, largest), "neginf": (neginf, -largest)}
    numbers = {name: usual if x is None else float(x) for name, (x, usual) in values.items()}
    if any(x == 0 and math.copysign(1, x) < 0 for x in numbers.values()):
        return _replace_specials(input, **numbers)  # As an attribute, -0.0 would pass for 0.0.
    return NAN_TO_NUM(input, **numbers)


COPYSIGN = Elementwise(
    "copysign",
    "a, b",
    kernel=Ufunc("copysign"),
    promotion=Promotion.TO_FLOAT,
    accepts=REAL,
    derivatives={"a": lambda grad, a, out: grad * (a.sign() * out.sign()), "b": flat},
    lowers_to="copysign",
)


@operator(inplace=True, primitive=COPYSIGN)
def copysign(input: Tensor, other: Operand) -> Tensor:
    """The magnitude of `input` with the sign of `other`."""
    return COPYSIGN(input, other)


NEXTAFTER = Elementwise(
    "nextafter",
    "a, b",
    kernel=Ufunc("nextafter"),
    accepts=FLOATING,
    derivatives={"a": lambda grad, a, b: where(a != b, grad, 0), "b": flat},
    lowers_to="nextafter",
)
# An elementwise primitive would step in float32, and the step would be rounded away.
NEXT_HALF = Primitive(
    "next_half",
    "a, b",
    rule=NEXTAFTER.rule,
    kernel=NEXTAFTER.kernel,
    derivatives=NEXTAFTER.derivatives,
    batching="broadcasting",
)


@operator(inplace=True)
def nextafter(input: Tensor, other: Tensor) -> Tensor:
    """The neighbour of `input` in the direction of `other`."""
    dtype = NEXTAFTER.promoted((input._spec, other._spec))
    if dtype in dtypes.HALVES:
        return NEXT_HALF(input.to(dtype), other.to(dtype))
    return NEXTAFTER(input, other)


@operator(inplace=True)
def ldexp(input: Tensor, other: Tensor) -> Tensor:
    """`input * 2**other`."""
    dtype = float_dtype_of(input, other)
    x, exponent = widened(dtype, input, other)
    if other.dtype.kind >= Kind.FLOAT:
        return (x * 2**exponent).to(dtype)
    # The power may be out of range where the product is not. Three normal powers span every
    # float, and with the greatest last, only that step can round.
    limit, rest, steps = -dtypes.FLOAT_FORMATS[x.dtype.to_real()].least_exponent, exponent.real, []
    for _ in range(3):
        steps.append(rest.clamp(-limit, limit))
        rest = rest - steps[-1]
    for step in reversed(steps):
        x = x * step.exp2()
    return x.to(dtype)


class MantissaAndExponent(NamedTuple):
    mantissa: Tensor
    exponent: Tensor


FREXP = Samplewise(
    "frexp",
    rule=lambda x: (x.new(), x.new(dtype=dtypes.int32)),
    kernel=lambda xp, x: xp.frexp(x),
    derivative=lambda grad, out: ldexp(grad[0], -out[1]),
)


@operator()
def frexp(input: Tensor) -> MantissaAndExponent:
    """The inverse of `ldexp`, with a mantissa whose magnitude is in [0.5, 1)."""
    require_floating("frexp", input)
    mantissa, exponent = FREXP.several(upcast(input))
    return MantissaAndExponent(mantissa.to(input.dtype), exponent)


@operator(inplace=True)
def heaviside(input: Tensor, values: Tensor) -> Tensor:
    """0 where the input is negative, 1 where it is positive, and `values` where it is zero."""
    require_same_dtype("heaviside", input, values)
    return where(input == 0, values, (input > 0).to(input.dtype))
