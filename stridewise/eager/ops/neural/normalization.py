"""The two steps that layer, group, instance and batch normalization share.

Both save their input rather than what they compute, so a result can be changed in place.
"""

from __future__ import annotations

from stridewise.eager.core.elementwise import FLOATING, Elementwise
from stridewise.eager.core.primitive import Primitive
from stridewise.eager.hints import Any, Sequence, Tensor
from stridewise.eager.ops.reduction.reductions import SUM, count_along


def _variance_kernel(xp: Any, x: Any, mean: Any, *, dims: tuple[int, ...]) -> Any:
    squares = x - mean
    squares *= squares
    return SUM.kernel(xp, squares, dims=dims, keepdim=True) / count_along(x.shape, dims)


def _variance(x: Tensor, mean: Tensor, *, dims: tuple[int, ...]) -> Tensor:
    centred = x - mean
    return (centred * centred).mean(dims, keepdim=True)


def _variance_derivatives(
    grad: Tensor, x: Tensor, mean: Tensor, dims: tuple[int, ...]
) -> tuple[Tensor, None]:
    # The deviations sum to zero, and so does the mean's gradient.
    return (x - mean) * (grad * 2 / count_along(x.shape, dims)), None


# The biased variance over `dims`, given the mean over them.
VARIANCE_AROUND = Primitive(
    "variance_around",
    "x, mean",
    rule=lambda x, mean, dims: mean.new(),
    kernel=_variance_kernel,
    decomposition=_variance,
    derivatives={"x, mean": _variance_derivatives},
    batching="leading",
)


def _rescale_kernel(xp: Any, x: Any, mean: Any, bias: Any, *factors: Any) -> Any:
    result = x - mean
    for factor in factors:
        result *= factor
    result += bias
    return result


def _times(x: Tensor, factors: Sequence[Tensor]) -> Tensor:
    for factor in factors:
        x = x * factor
    return x


def _rescale_by_input(grad: Tensor, mean: Tensor, factors: list[Tensor]) -> tuple[Tensor, Tensor]:
    by_input = _times(grad, factors[::-1])
    return by_input, -by_input.sum_to_size(mean.shape)


def _rescale_by_factor(
    grad: Tensor, x: Tensor, mean: Tensor, factors: list[Tensor], position: int
) -> Tensor:
    return _times(grad, factors[:position:-1]) * _times(x - mean, factors[:position])


# `(x - mean) * factors... + bias`, where `x` has the result's shape.
RESCALE = Elementwise(
    "rescale",
    "x, mean, bias, *factors",
    kernel=_rescale_kernel,
    accepts=FLOATING,
    decomposition=lambda x, mean, bias, *factors: _times(x - mean, factors) + bias,
    derivatives={
        "x, mean": _rescale_by_input,
        "bias": lambda grad: grad,
        "factors": _rescale_by_factor,
    },
    batching="rescale",
)
