"""The primitives behind the activation functions of `nn.functional`."""

from __future__ import annotations

import math

from stridewise.eager.core.elementwise import FLOATING, REAL_NUMERIC, Elementwise
from stridewise.eager.hints import Any, Tensor
from stridewise.eager.ops.pointwise.comparison import choose, where
from stridewise.eager.ops.pointwise.mathematics import special
from stridewise.eager.ops.shared.promotion import upcast

SQRT_HALF = math.sqrt(0.5)
# GELU's approximation, x (1 + tanh(u)) / 2, is x sigmoid(2u), and 2u is LINEAR x + CUBIC x^3.
LINEAR = math.sqrt(8 / math.pi)
CUBIC = 0.044715 * LINEAR

_erf = special("erf")


def _gelu_kernel(xp: Any, x: Any) -> Any:
    result = _erf(xp, x * SQRT_HALF)
    result += 1
    result *= 0.5
    result *= x
    return result


def _normal_distribution(x: Tensor) -> Tensor:
    return ((x * SQRT_HALF).erf() + 1) * 0.5


def _gelu_derivative(grad: Tensor, x: Tensor) -> Tensor:
    x = upcast(x)
    density = (x * x * -0.5).exp() * (1 / math.sqrt(2 * math.pi))
    return grad * (_normal_distribution(x) + x * density)


def _gated(xp: Any, x: Any, exponent: Any) -> Any:
    """`x / (1 + exp(exponent))`, in the exponent's memory."""
    result = xp.asarray(exponent)
    xp.exp(result, out=result)
    result += 1
    return xp.divide(x, result, out=result)


def _tanh_gelu_kernel(xp: Any, x: Any) -> Any:
    exponent = x * x
    exponent *= -CUBIC
    exponent -= LINEAR
    exponent *= x
    return _gated(xp, x, exponent)


def _tanh_gelu_derivative(grad: Tensor, x: Tensor) -> Tensor:
    x = upcast(x)
    square = x * x
    gate = ((square * CUBIC + LINEAR) * x).sigmoid()
    return grad * gate * (1 + (1 - gate) * x * (square * (3 * CUBIC) + LINEAR))


def _silu_derivative(grad: Tensor, x: Tensor) -> Tensor:
    x = upcast(x)
    gate = x.sigmoid()
    return grad * (gate * (1 + x * (1 - gate))).conj()


def _hardswish_derivative(grad: Tensor, x: Tensor) -> Tensor:
    x = upcast(x)
    return where(x <= -3, 0, where(x >= 3, grad, grad * (x / 3 + 0.5)))


def _softplus_kernel(xp: Any, x: Any) -> Any:
    result = xp.asarray(xp.abs(x))
    for step in (xp.negative, xp.exp, xp.log1p):
        step(result, out=result)
    result += xp.maximum(x, 0)
    return result


GELU = Elementwise(
    "gelu",
    "x",
    kernel=_gelu_kernel,
    accepts=FLOATING,
    decomposition=lambda x: _normal_distribution(x) * x,
    derivatives={"x": _gelu_derivative},
)
TANH_GELU = Elementwise(
    "tanh_gelu",
    "x",
    kernel=_tanh_gelu_kernel,
    accepts=FLOATING,
    decomposition=lambda x: x / (1 + ((x * x * -CUBIC - LINEAR) * x).exp()),
    derivatives={"x": _tanh_gelu_derivative},
)
SILU = Elementwise(
    "silu",
    "x",
    kernel=lambda xp, x: _gated(xp, x, -x),
    decomposition=lambda x: x / (1 + (-x).exp()),
    derivatives={"x": _silu_derivative},
)
# log(1 + exp(x)), in a form that cannot overflow.
SOFTPLUS = Elementwise(
    "softplus",
    "x",
    kernel=_softplus_kernel,
    accepts=FLOATING,
    decomposition=lambda x: x.relu() + (-x.abs()).exp().log1p(),
    derivatives={"x": lambda grad, x: grad * upcast(x).sigmoid()},
)
LEAKY_RELU = Elementwise(
    "leaky_relu",
    "x, slope",
    kernel=lambda xp, x, slope: choose(xp, x > 0, x, x * slope),
    accepts=FLOATING,
    decomposition=lambda x, slope: where(x > 0, x, x * slope),
    derivatives={
        "x": lambda grad, x, slope: where(x > 0, grad, grad * slope),
        "slope": lambda grad, x: where(x > 0, 0, grad * x),
    },
)
# The same values as `clamp`, but no gradient at the bounds themselves.
HARDTANH = Elementwise(
    "hardtanh",
    "x, low, high",
    kernel=lambda xp, x, low, high: xp.clip(x, low, high),
    accepts=REAL_NUMERIC,
    decomposition=lambda x, low, high: x.maximum(low).minimum(high),
    derivatives={"x": lambda grad, x, low, high: where((x <= low) | (x >= high), 0, grad)},
)
HARDSWISH = Elementwise(
    "hardswish",
    "x",
    kernel=lambda xp, x: x * (xp.clip(x, -3, 3) + 3) / 6,
    accepts=FLOATING,
    decomposition=lambda x: x * (HARDTANH(x, -3, 3) + 3) / 6,
    derivatives={"x": _hardswish_derivative},
)
