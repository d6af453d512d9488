"""Softmax and its logarithm."""

from __future__ import annotations

from stridewise.eager.core.declare import function, operator
from stridewise.eager.core.layout import wrap_dim
from stridewise.eager.core.primitive import Primitive, Samplewise
from stridewise.eager.hints import Any, DType, Tensor
from stridewise.eager.ops.reduction.reductions import SUM
from stridewise.eager.ops.shared.promotion import upcast
from stridewise.eager.ops.shared.validation import require_floating


# Both subtract the row's maximum, so that exp cannot overflow.
def _softmax_kernel(xp: Any, x: Any, *, dim: int) -> Any:
    powers = x - x.max(dim, keepdims=True)
    xp.exp(powers, out=powers)
    powers /= SUM.kernel(xp, powers, dims=(dim,), keepdim=True)
    return powers


def _softmax(x: Tensor, *, dim: int) -> Tensor:
    powers = (x - x.amax(dim, keepdim=True)).exp()
    return powers * (1 / powers.sum(dim, keepdim=True))


def _log_softmax_kernel(xp: Any, x: Any, *, dim: int) -> Any:
    shifted = x - x.max(dim, keepdims=True)
    shifted -= xp.log(SUM.kernel(xp, xp.exp(shifted), dims=(dim,), keepdim=True))
    return shifted


def _log_softmax(x: Tensor, *, dim: int) -> Tensor:
    shifted = x - x.amax(dim, keepdim=True)
    return shifted - shifted.exp().sum(dim, keepdim=True).log()


def _softmax_derivative(grad: Tensor, out: Tensor, dim: int) -> Tensor:
    return out * (grad - (grad * out).sum(dim, keepdim=True))


def _log_softmax_derivative(grad: Tensor, out: Tensor, dim: int) -> Tensor:
    return grad - out.exp() * grad.sum(dim, keepdim=True)


SOFTMAX = Samplewise(
    "softmax",
    rule=lambda x, dim: x.new(),
    kernel=_softmax_kernel,
    decomposition=_softmax,
    derivative=_softmax_derivative,
)
LOG_SOFTMAX = Samplewise(
    "log_softmax",
    rule=lambda x, dim: x.new(),
    kernel=_log_softmax_kernel,
    decomposition=_log_softmax,
    derivative=_log_softmax_derivative,
)


def _normalise(primitive: Primitive, input: Tensor, dim: int, dtype: DType | None) -> Tensor:
    input, dim = input.to(dtype), wrap_dim(dim, input.ndim)
    require_floating(primitive.name, input)
    if not input.numel():
        return input.clone()
    if not input.ndim:
        return _normalise(primitive, input.view(1), 0, None).view(())
    result: Tensor = primitive(upcast(input), dim=dim)
    return result.to(input.dtype)


@operator()
def softmax(input: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    return _normalise(SOFTMAX, input, dim, dtype)


@operator()
def log_softmax(input: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    return _normalise(LOG_SOFTMAX, input, dim, dtype)


@function
def _softmax_backward_data(
    grad_output: Tensor, output: Tensor, dim: int, input_dtype: DType
) -> Tensor:
    """The gradient of `softmax`, for a `Function` that calls it."""
    return _softmax_derivative(upcast(grad_output), upcast(output), dim).to(input_dtype)


@function
def _log_softmax_backward_data(
    grad_output: Tensor, output: Tensor, dim: int, input_dtype: DType
) -> Tensor:
    return _log_softmax_derivative(upcast(grad_output), upcast(output), dim).to(input_dtype)
