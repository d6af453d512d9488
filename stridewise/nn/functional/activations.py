"""Activation functions."""

from __future__ import annotations

from stridewise.eager.capturing import effects
from stridewise.eager.core import dtypes
from stridewise.eager.core.declare import namespaced, operator
from stridewise.eager.core.layout import wrap_dim
from stridewise.eager.hints import Any, Callable, DType, Generator, Tensor
from stridewise.eager.ops.creation.random import unit_uniform
from stridewise.eager.ops.neural.activations import (
    GELU,
    HARDSWISH,
    HARDTANH,
    LEAKY_RELU,
    SILU,
    SOFTPLUS,
    TANH_GELU,
)
from stridewise.eager.ops.pointwise.comparison import where
from stridewise.eager.ops.reduction.reductions import positions_along
from stridewise.eager.ops.shared.promotion import upcast
from stridewise.eager.ops.shared.validation import require_floating, require_same_dtype
from stridewise.nn.functional.arguments import apply, apply_in_float, per_channel, rounded

__all__ = [
    "celu", "celu_", "elu", "elu_", "gelu", "glu", "gumbel_softmax", "hardshrink", "hardsigmoid",
    "hardswish", "hardtanh", "hardtanh_", "leaky_relu", "leaky_relu_", "log_softmax", "logsigmoid",
    "mish", "prelu", "relu", "relu6", "relu_", "rrelu", "rrelu_", "selu", "selu_", "sigmoid",
    "silu", "softmax", "softmin", "softplus", "softshrink", "softsign", "tanh", "tanhshrink",
    "threshold", "threshold_",
]  # fmt: skip

# The constants with which SELU maps zero mean and unit variance to themselves.
SELU_ALPHA = 1.6732632423543772
SELU_SCALE = 1.0507009873554805
SOFTPLUS_ROUNDS_TO_X = 18  # From here on in float32, where its slope rounds to 1 too.


@namespaced
def relu(input: Tensor, inplace: bool = False) -> Tensor:
    return input.relu_() if inplace else input.relu()


@namespaced
def tanh(input: Tensor) -> Tensor:
    return input.tanh()


@namespaced
def sigmoid(input: Tensor) -> Tensor:
    return input.sigmoid()


@namespaced
def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """`x` times the normal distribution function of `x`, or with "tanh" an approximation of it."""
    if approximate not in ("none", "tanh"):
        raise RuntimeError(f"approximate must be 'none' or 'tanh', not {approximate!r}")
    return GELU(input) if approximate == "none" else TANH_GELU(input)


@namespaced
def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """`x * sigmoid(x)`."""
    if not input.dtype.is_complex:
        require_floating("silu", input)
    return apply(SILU, input, inplace)


@namespaced
def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """`x * tanh(softplus(x))`."""
    return apply_in_float("mish", lambda x: x * SOFTPLUS(x).tanh(), input, inplace)


@namespaced
def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """`log(1 + exp(beta * x)) / beta`, and `x` itself where `beta * x` exceeds the threshold."""

    def formula(x: Tensor) -> Tensor:
        if beta == 1:
            same_anyway = x.dtype is dtypes.float32 and threshold >= SOFTPLUS_ROUNDS_TO_X
            return SOFTPLUS(x) if same_anyway else where(x > threshold, x, SOFTPLUS(x))
        scaled = x * beta
        return where(scaled > threshold, x, SOFTPLUS(scaled) / beta)

    return apply_in_float("softplus", formula, input)


@namespaced
def logsigmoid(input: Tensor) -> Tensor:
    return apply_in_float("logsigmoid", lambda x: -SOFTPLUS(-x), input.contiguous())


@namespaced
def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    require_floating("leaky_relu", input)
    return apply(lambda x: LEAKY_RELU(x, negative_slope), input, inplace)


@operator(function=False, out=False)
def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """A leaky ReLU with a learned slope: one for all, or one for each channel."""
    require_same_dtype("prelu", input, weight)
    channels = input.shape[1] if input.ndim > 1 else 1
    if weight.ndim > 1 or weight.numel() not in (1, channels):
        raise RuntimeError(f"prelu: expected 1 or {channels} slopes, but got {list(weight.shape)}")
    return LEAKY_RELU(input, per_channel(weight, input.ndim) if input.ndim else weight.view(()))


@namespaced
def rrelu(
    input: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    inplace: bool = False,
    *,
    generator: Generator | None = None,
) -> Tensor:
    """A leaky ReLU whose slopes are random in training, and their mean otherwise."""
    if lower > upper:
        raise RuntimeError(f"rrelu: the lower bound {lower} exceeds the upper bound {upper}")

    def formula(x: Tensor) -> Tensor:
        share = unit_uniform(x._spec, generator) if training else 0.5
        return LEAKY_RELU(x.contiguous(), lower + (upper - lower) * share)

    return apply_in_float("rrelu", formula, input, inplace)


def _exponential(x: Tensor, alpha: float, width: float = 1) -> Tensor:
    # Without the clamp, an overflow in the branch that is not taken makes the gradient NaN.
    negative = x.clamp(max=0)
    return where(x > 0, x, (negative if width == 1 else negative / width).expm1() * alpha)


@namespaced
def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    return apply_in_float("elu", lambda x: _exponential(x, alpha), input, inplace)


@namespaced
def celu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """`x` where it is positive, and `alpha * (exp(x / alpha) - 1)` elsewhere."""
    if not alpha:
        raise RuntimeError("ZeroDivisionError: alpha cannot be 0 for celu")
    return apply_in_float("celu", lambda x: _exponential(x, alpha, alpha), input, inplace)


@namespaced
def selu(input: Tensor, inplace: bool = False) -> Tensor:
    """The scaled ELU of self-normalizing networks."""
    return apply_in_float(
        "selu", lambda x: _exponential(x, SELU_ALPHA) * SELU_SCALE, input, inplace
    )


def _in_dtype_of(input: Tensor, number: float) -> float:
    """A number that does not promote an integer tensor."""
    return number if input.dtype.is_floating_point else int(number)


@namespaced
def hardtanh(
    input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Tensor:
    if min_val > max_val:
        raise ValueError("min_val cannot be greater than max_val")
    if input.dtype is dtypes.bool_ or (not input.dtype.is_signed and min_val < 0):
        raise RuntimeError(f"hardtanh from {min_val} is not supported for {input.dtype.name}")
    low, high = _in_dtype_of(input, min_val), _in_dtype_of(input, max_val)
    return apply(lambda x: HARDTANH(x, low, high), input, inplace)


@namespaced
def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    return hardtanh(input, 0, 6, inplace)


@namespaced
def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    return apply_in_float("hardsigmoid", lambda x: (HARDTANH(x, -3, 3) + 3) / 6, input, inplace)


@namespaced
def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    require_floating("hardswish", input)
    return apply(HARDSWISH, input, inplace)


@namespaced
def threshold(input: Tensor, threshold: float, value: float, inplace: bool = False) -> Tensor:
    """`x` where it exceeds the threshold, and `value` elsewhere."""
    limit, fill = _in_dtype_of(input, threshold), _in_dtype_of(input, value)
    return apply(lambda x: where(upcast(x) <= limit, fill, x), input, inplace)


@operator(function=False)
def hardshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    """Zero within `lambd` of zero, and `x` elsewhere."""
    require_floating("hardshrink", input)
    return where(input.abs() <= lambd, 0, input)


@namespaced
def softshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    """`x`, moved towards zero by up to `lambd`."""
    if lambd < 0:
        raise RuntimeError(f"lambda must be greater or equal to 0, but found to be {lambd}")
    return apply_in_float("softshrink", lambda x: x - x.clamp(-lambd, lambd), input)


@namespaced
def softsign(input: Tensor) -> Tensor:
    x = upcast(input)
    return rounded(x / (x.abs() + 1), input.dtype)


@namespaced
def tanhshrink(input: Tensor) -> Tensor:
    x = upcast(input)
    return rounded(x - x.tanh(), input.dtype)


@namespaced
def glu(input: Tensor, dim: int = -1) -> Tensor:
    """The first half of a dimension, times the sigmoid of the second."""
    if not input.ndim:
        raise RuntimeError("glu does not support 0-dimensional tensors")
    half, odd = divmod(input.shape[wrap_dim(dim, input.ndim)], 2)
    if odd:
        raise RuntimeError(f"glu halves dimension {dim}, but its size is {2 * half + 1}")
    return apply_in_float(
        "glu", lambda x: x.narrow(dim, 0, half) * x.narrow(dim, half, half).sigmoid(), input
    )


def _softmax_dim(name: str, input: Tensor, dim: int | None, stacklevel: int) -> int:
    if dim is not None:
        return dim
    message = f"Implicit dimension choice for {name} is deprecated; pass dim= as an argument"
    effects.warn(message, stacklevel=stacklevel + 1)
    return 0 if input.ndim in (0, 1, 3) else 1


@namespaced
def softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: DType | None = None
) -> Tensor:
    return input.softmax(_softmax_dim("softmax", input, dim, _stacklevel), dtype)


@namespaced
def softmin(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: DType | None = None
) -> Tensor:
    return (-input).softmax(_softmax_dim("softmin", input, dim, _stacklevel), dtype)


@namespaced
def log_softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: DType | None = None
) -> Tensor:
    return input.log_softmax(_softmax_dim("log_softmax", input, dim, _stacklevel), dtype)


@namespaced
def gumbel_softmax(
    logits: Tensor, tau: float = 1, hard: bool = False, eps: float = 1e-10, dim: int = -1
) -> Tensor:
    """A differentiable sample of a category. With `hard` it is one-hot, with the soft gradient."""
    if eps != 1e-10:
        effects.warn("`eps` is deprecated and has no effect", stacklevel=3)

    def formula(x: Tensor) -> Tensor:
        uniform = unit_uniform(x._spec, None).clamp(min=dtypes.finfo(x.dtype).tiny)
        soft = ((x - (-uniform.log()).log()) / tau).softmax(dim)
        if not hard:
            return soft
        labels = positions_along(x, wrap_dim(dim, x.ndim))
        return (labels == soft.argmax(dim, keepdim=True)) + (soft - soft.detach())

    return apply_in_float("gumbel_softmax", formula, logits)


def _in_place(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def in_place(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return function(input, *args, **kwargs, inplace=True)

    in_place.__name__ = in_place.__qualname__ = f"{function.__name__}_"
    in_place.__doc__ = f"`{function.__name__}`, in place."
    return in_place


celu_ = _in_place(celu)
elu_ = _in_place(elu)
hardtanh_ = _in_place(hardtanh)
leaky_relu_ = _in_place(leaky_relu)
relu_ = _in_place(relu)
rrelu_ = _in_place(rrelu)
selu_ = _in_place(selu)
threshold_ = _in_place(threshold)
