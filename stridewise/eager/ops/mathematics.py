"""Elementary functions of one operand."""

from __future__ import annotations

import math

from stridewise.eager.declare import operator
from stridewise.eager.elementwise import (
    NUMERIC,
    REAL,
    REAL_NUMERIC,
    Elementwise,
    Promotion,
    Ufunc,
)
from stridewise.eager.hints import Any, Callable, Sequence, Tensor
from stridewise.eager.ops.arithmetic import conjugate, flat
from stridewise.eager.ops.comparison import maximum, where


def unary(
    name: str,
    kernel: Callable[..., Any],
    derivative: Callable[..., Tensor] | None,
    *,
    aliases: Sequence[str] = (),
    symbol: str | None = None,
    promotion: Promotion = Promotion.TO_FLOAT,
    **parts: Any,
) -> Callable[[Tensor], Tensor]:
    """Declare a primitive of one operand `x`, and all its forms."""
    derivatives = derivative and {"x": derivative}
    primitive = Elementwise(
        name, "x", kernel=kernel, derivatives=derivatives, promotion=promotion, **parts
    )

    @operator(name=name, inplace=True, aliases=aliases, symbol=symbol, primitive=primitive)
    def apply(input: Tensor) -> Tensor:
        return primitive(input)

    return apply


def special(name: str) -> Callable[..., Any]:
    """A kernel from SciPy, which is slow to import and so is loaded on first use."""

    def kernel(xp: Any, *arrays: Any) -> Any:
        import scipy.special

        return getattr(scipy.special, name)(*arrays)

    return kernel


exp = unary("exp", Ufunc("exp"), lambda grad, out: grad * conjugate(out))
log = unary("log", Ufunc("log"), lambda grad, x: grad / conjugate(x))
sin = unary("sin", Ufunc("sin"), lambda grad, x: grad * conjugate(x.cos()))
cos = unary("cos", Ufunc("cos"), lambda grad, x: grad * -conjugate(x.sin()))
tanh = unary("tanh", Ufunc("tanh"), lambda grad, out: grad * conjugate(1 - out * out))
sqrt = unary("sqrt", Ufunc("sqrt"), lambda grad, out: grad / conjugate(2 * out))
erf = unary(
    "erf",
    special("erf"),
    lambda grad, x: grad * (2 / math.sqrt(math.pi)) * (-x * x).exp(),
    accepts=REAL,
)
rsqrt = unary(
    "rsqrt",
    lambda xp, x: 1 / xp.sqrt(x),
    lambda grad, out: grad * conjugate(-0.5 * out * out * out),
    decomposition=lambda x: 1 / x.sqrt(),
)
sigmoid = unary(
    "sigmoid",
    lambda xp, x: 1 / (1 + xp.exp(-x)),
    lambda grad, out: grad * conjugate((1 - out) * out),
    decomposition=lambda x: 1 / (1 + (-x).exp()),
)
relu = unary(
    "relu",
    lambda xp, x: xp.maximum(x, 0),
    lambda grad, out: where(out <= 0, 0, grad),
    promotion=Promotion.SAME,
    accepts=REAL_NUMERIC,
    decomposition=lambda x: maximum(x, x.new_zeros(())),
)
abs = unary(
    "abs",
    Ufunc("absolute"),
    lambda grad, x: grad * x.sgn(),
    aliases=["absolute"],
    symbol="abs",
    promotion=Promotion.TO_REAL,
    accepts=NUMERIC,
)


def _rounding(name: str, *aliases: str) -> Callable[[Tensor], Tensor]:
    return unary(
        name, Ufunc(name), flat, aliases=aliases, promotion=Promotion.SAME, accepts=REAL_NUMERIC
    )


floor = _rounding("floor")
ceil = _rounding("ceil")
trunc = _rounding("trunc", "fix")

ROUND = Elementwise(
    "round", "x", kernel=lambda xp, x: xp.round(x), accepts=REAL_NUMERIC, derivatives={"x": flat}
)


@operator(inplace=True)
def round(input: Tensor, *, decimals: int = 0) -> Tensor:
    """Round to the nearest, and halves to even."""
    if not decimals:
        return ROUND(input)
    scale = 10.0 ** math.fabs(decimals)
    return ROUND(input * scale) / scale if decimals > 0 else ROUND(input / scale) * scale
