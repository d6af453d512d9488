"""Elementary functions."""

from __future__ import annotations

import math
from collections.abc import Mapping

from stridewise.eager.core import dtypes
from stridewise.eager.core.declare import method, operator
from stridewise.eager.core.elementwise import (
    FLOATING,
    NUMERIC,
    REAL,
    REAL_NUMERIC,
    Elementwise,
    Promotion,
    Ufunc,
)
from stridewise.eager.hints import Any, Callable, Operand, Sequence, Tensor
from stridewise.eager.ops.pointwise.arithmetic import conjugate, flat, pow
from stridewise.eager.ops.pointwise.comparison import where
from stridewise.eager.ops.shared.promotion import dtype_of, float_dtype_of, upcast
from stridewise.eager.ops.shared.validation import refuse_numbers, require_real
from stridewise.eager.runtime.late_imports import scipy_module

LN2, LN10 = math.log(2), math.log(10)


def unary(
    name: str,
    kernel: Callable[..., Any],
    derivative: Callable[..., Tensor] | None,
    *,
    aliases: Sequence[str] = (),
    forms: Mapping[str, Any] = {"inplace": True},
    promotion: Promotion = Promotion.TO_FLOAT,
    **parts: Any,
) -> Callable[[Tensor], Tensor]:
    """Declare a primitive of one operand `x`. `forms` are fields of its `Declaration`."""
    derivatives = derivative and {"x": derivative}
    primitive = Elementwise(
        name, "x", kernel=kernel, derivatives=derivatives, promotion=promotion, **parts
    )

    @operator(name=name, aliases=aliases, primitive=primitive, **forms)
    def apply(input: Tensor) -> Tensor:
        return primitive(input)

    return apply


def instruction(
    name: str, derivative: Callable[..., Tensor], ufunc: str | None = None, **parts: Any
) -> Callable[[Tensor], Tensor]:
    """Declare a function that both NumPy and the compiler's back ends have."""
    return unary(name, Ufunc(ufunc or name), derivative, lowers_to=name, **parts)


def special(name: str) -> Callable[..., Any]:
    """A kernel from `scipy.special`, which is loaded on first use."""

    def kernel(xp: Any, *arrays: Any) -> Any:
        return getattr(scipy_module("special"), name)(*arrays)

    return kernel


def _inverse(name: str, derivative: Callable[..., Tensor]) -> Callable[[Tensor], Tensor]:
    """`asin` is also called `arcsin`, as it is in NumPy."""
    alias = f"arc{name[1:]}"
    return instruction(name, derivative, alias, aliases=[alias])


class _Rectifier(Ufunc):
    """The maximum with zero. As a `Ufunc`, it works in place."""

    def __call__(self, xp: Any, *arrays: Any, **options: Any) -> Any:
        return super().__call__(xp, *arrays, 0, **options)


def _sigmoid_kernel(xp: Any, x: Any) -> Any:
    result = xp.negative(x, out=xp.empty_like(x))
    xp.exp(result, out=result)
    result += 1
    return xp.divide(1, result, out=result)


exp = instruction("exp", lambda grad, out: grad * conjugate(out))
exp2 = instruction("exp2", lambda grad, out: grad * conjugate(out) * LN2)
expm1 = instruction("expm1", lambda grad, out: grad * conjugate(out + 1))
log = instruction("log", lambda grad, x: grad / conjugate(x))
log2 = instruction("log2", lambda grad, x: grad / conjugate(x * LN2))
log10 = instruction("log10", lambda grad, x: grad / conjugate(x * LN10))
log1p = instruction("log1p", lambda grad, x: grad / conjugate(x + 1))

sin = instruction("sin", lambda grad, x: grad * conjugate(x.cos()))
cos = instruction("cos", lambda grad, x: grad * -conjugate(x.sin()))
tan = instruction("tan", lambda grad, out: grad * conjugate(1 + out * out))
sinh = instruction("sinh", lambda grad, x: grad * conjugate(x.cosh()))
cosh = instruction("cosh", lambda grad, x: grad * conjugate(x.sinh()))
tanh = instruction("tanh", lambda grad, out: grad * conjugate(1 - out * out))

asin = _inverse("asin", lambda grad, x: grad * conjugate((1 - x * x).rsqrt()))
acos = _inverse("acos", lambda grad, x: grad * -conjugate((1 - x * x).rsqrt()))
atan = _inverse("atan", lambda grad, x: grad / conjugate(1 + x * x))
asinh = _inverse("asinh", lambda grad, x: grad * conjugate((1 + x * x).rsqrt()))
atanh = _inverse("atanh", lambda grad, x: grad / conjugate(1 - x * x))


def _acosh_derivative(grad: Tensor, x: Tensor) -> Tensor:
    if x.dtype.is_complex:  # One root of the product would be on the wrong branch left of zero.
        return grad * ((x + 1).rsqrt() * (x - 1).rsqrt()).conj()
    return grad * (x * x - 1).rsqrt()


acosh = _inverse("acosh", _acosh_derivative)

sqrt = instruction("sqrt", lambda grad, out: grad / conjugate(2 * out))
rsqrt = unary(
    "rsqrt",
    lambda xp, x: 1 / xp.sqrt(x),
    lambda grad, out: grad * conjugate(-0.5 * out * out * out),
    decomposition=lambda x: 1 / x.sqrt(),
)
sigmoid = unary(
    "sigmoid",
    _sigmoid_kernel,
    lambda grad, out: grad * conjugate((1 - out) * out),
    decomposition=lambda x: 1 / (1 + (-x).exp()),
)
relu = unary(
    "relu",
    _Rectifier("maximum"),
    lambda grad, out: where(out <= 0, 0, grad),
    promotion=Promotion.SAME,
    accepts=REAL_NUMERIC,
    decomposition=lambda x: x.maximum(x.new_zeros(())),
)
abs = instruction(
    "abs",
    lambda grad, x: grad * x.sgn(),
    "absolute",
    aliases=["absolute"],
    forms={"inplace": True, "symbol": "abs"},
    promotion=Promotion.TO_REAL,
    accepts=NUMERIC,
)
# Unlike NumPy's, this sign of NaN is 0.
sign = unary(
    "sign",
    lambda xp, x: (x > 0).view("int8") - (x < 0).view("int8"),
    flat,
    promotion=Promotion.SAME,
    accepts=REAL,
    decomposition=lambda x: where(x < 0, -1, (x > 0).to(x.dtype)).to(x.dtype),
)


@operator(inplace=True)
def deg2rad(input: Tensor) -> Tensor:
    require_real("deg2rad", input)
    return input * (math.pi / 180)


@operator(inplace=True)
def rad2deg(input: Tensor) -> Tensor:
    require_real("rad2deg", input)
    return input * (180 / math.pi)


def _atan2_derivatives(grad: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    squared_radius = x * x + y * y
    scale = grad / where(squared_radius == 0, math.inf, squared_radius)
    return scale * x, scale * -y


ATAN2 = Elementwise(
    "atan2",
    "y, x",
    kernel=Ufunc("arctan2"),
    promotion=Promotion.TO_FLOAT,
    accepts=REAL,
    derivatives={"y, x": _atan2_derivatives},
    lowers_to="atan2",
)
HYPOT = Elementwise(
    "hypot",
    "a, b",
    kernel=Ufunc("hypot"),
    accepts=FLOATING,
    derivatives={
        "a": lambda grad, a, out: grad * (a / out),
        "b": lambda grad, b, out: grad * (b / out),
    },
    lowers_to="hypot",
)


@operator(inplace=True, aliases=["arctan2"], primitive=ATAN2)
def atan2(input: Tensor, other: Tensor) -> Tensor:
    """The angle of the point whose y is `input` and whose x is `other`."""
    refuse_numbers("atan2", input, other)
    return ATAN2(input, other)


@operator(inplace=True, primitive=HYPOT)
def hypot(input: Tensor, other: Tensor) -> Tensor:
    """`sqrt(input**2 + other**2)`, without overflow in the squares."""
    refuse_numbers("hypot", input, other)
    return HYPOT(input, other)


def _log_of_sum(name: str, log_base: float) -> Callable[[Tensor, Tensor], Tensor]:
    def decomposition(a: Tensor, b: Tensor) -> Tensor:
        gap = where(a == b, 0, (a - b).abs())  # Equal infinities have no difference.
        return a.maximum(b) + (gap * -log_base).exp().log1p() / log_base

    primitive = Elementwise(
        name,
        "a, b",
        kernel=Ufunc(name),
        accepts=FLOATING,
        decomposition=decomposition,
        derivatives={
            "a": lambda grad, a, b: grad * ((a - b) * log_base).sigmoid(),
            "b": lambda grad, a, b: grad * ((b - a) * log_base).sigmoid(),
        },
    )

    @operator(name=name)
    def add_powers(input: Tensor, other: Tensor) -> Tensor:
        """The logarithm of the sum of two powers, given their exponents."""
        refuse_numbers(name, input, other)
        return primitive(input, other)

    return add_powers


logaddexp = _log_of_sum("logaddexp", 1.0)
logaddexp2 = _log_of_sum("logaddexp2", LN2)


def scaled_logarithm(name: str, logarithm: str, shift: int) -> Elementwise:
    """`x * log(shift + y)`, which is 0 wherever x is, unless y is NaN."""

    def kernel(xp: Any, x: Any, y: Any) -> Any:
        return xp.where((x == 0) & (y == y), 0, x * getattr(xp, logarithm)(y))

    def decomposition(x: Tensor, y: Tensor) -> Tensor:
        return where((x == 0) & (y == y), 0, x * getattr(y, logarithm)())

    def by_x(grad: Tensor, x: Tensor, y: Tensor | float) -> Tensor:
        return where((x == 0) & (y <= -shift), 0, primitive(grad, y))

    primitive: Elementwise = Elementwise(
        name,
        "x, y",
        kernel=kernel,
        promotion=Promotion.TO_FLOAT,
        accepts=REAL,
        decomposition=decomposition,
        derivatives={"x": by_x, "y": lambda grad, x, y: grad * x / (y + shift if shift else y)},
    )
    return primitive


XLOGY = scaled_logarithm("xlogy", "log", 0)


@operator(inplace=True)
def xlogy(input: Operand, other: Operand) -> Tensor:
    """`input * log(other)`, and 0 where `input` is 0."""
    return XLOGY(input, other)


LOGIT = Elementwise(
    "logit",
    "p",
    kernel=lambda xp, p: xp.log(p / (1 - p)),
    decomposition=lambda p: (p / (1 - p)).log(),
    derivatives={"p": lambda grad, p: where((p >= 0) & (p <= 1), grad / (p * (1 - p)), math.nan)},
)


@operator(inplace=True)
def logit(input: Tensor, eps: float | None = None) -> Tensor:
    """The inverse of `sigmoid`. With `eps`, the input is first kept that far from 0 and 1."""
    require_real("logit", input)
    dtype = float_dtype_of(input)
    p = upcast(input, dtype)
    if eps is not None and eps >= 0:
        p = where(p < eps, eps, where(p > 1 - eps, 1 - eps, p))
    return LOGIT(p).to(dtype)


@operator(inplace=True)
def sinc(input: Tensor) -> Tensor:
    """`sin(pi * input) / (pi * input)`, and 1 at 0."""
    dtype = float_dtype_of(input)
    angle = upcast(input, dtype) * math.pi
    is_zero = angle == 0
    safe = where(is_zero, 1, angle)
    # The start of the series gives the first derivatives their right values at zero.
    near = where(is_zero, angle, 0)
    return where(is_zero, 1 - near * near / 6, safe.sin() / safe).to(dtype)


@operator()
def float_power(input: Operand, exponent: Operand) -> Tensor:
    """`pow`, computed in double precision."""
    dtype = dtypes.promote_types(dtype_of(input, exponent), dtypes.float64)
    base, power = (
        each.to(dtype) if isinstance(each, Tensor) else each for each in (input, exponent)
    )
    return pow(base, power)


@method
def float_power_(input: Tensor, exponent: Operand) -> Tensor:
    if dtypes.promote_types(dtype_of(input, exponent), dtypes.float64) is not input.dtype:
        raise RuntimeError(f"float_power_ gives double precision, which {input.dtype} cannot hold")
    return input.pow_(exponent.to(input.dtype) if isinstance(exponent, Tensor) else exponent)
