"""Dropping elements, or whole channels, at random."""

from __future__ import annotations

import warnings

from stridewise.eager.core.declare import namespaced
from stridewise.eager.core.dtypes import Kind
from stridewise.eager.hints import Sequence, Tensor
from stridewise.eager.ops.creation.random import bits_reach
from stridewise.eager.ops.shared.promotion import upcast
from stridewise.nn.functional.activations import SELU_ALPHA, SELU_SCALE
from stridewise.nn.functional.arguments import apply, require_spatial

__all__ = [
    "alpha_dropout", "dropout", "dropout1d", "dropout2d", "dropout3d", "feature_alpha_dropout",
]  # fmt: skip


def _drop(
    input: Tensor,
    shape: Sequence[int],
    p: float,
    training: bool,
    inplace: bool,
    alpha: bool = False,
) -> Tensor:
    """Drop by a mask of the given shape. `alpha` drops to SELU's limit instead of to zero."""
    if not 0 <= p <= 1:
        raise ValueError(f"dropout probability has to be between 0 and 1, but got {p}")
    if not (training and p and input._spec.numel):
        return input
    if p == 1:
        return apply(lambda x: x * x.new_zeros(()), input, inplace)
    if input.dtype.kind < Kind.FLOAT:
        raise RuntimeError(f"dropout needs a floating-point input, but got {input.dtype.name}")
    kept = bits_reach(round(p * 2**32), input._spec.new(shape), None)

    def formula(x: Tensor) -> Tensor:
        if not alpha:
            return x * kept * (1 / (1 - p))
        limit, x = -SELU_ALPHA * SELU_SCALE, upcast(x)
        # The affine map that restores zero mean and unit variance.
        scale: float = ((1 - p) * (1 + p * limit * limit)) ** -0.5
        return (((x - limit) * kept + limit * (1 - p)) * scale).to(input.dtype)

    return apply(formula, input, inplace)


def _channels(input: Tensor, leading: int = 2) -> tuple[int, ...]:
    """The shape of a mask that is constant over all but the leading dimensions."""
    return (*input.shape[:leading], *[1] * (input.ndim - leading))


def _warn_of_rank(name: str, input: Tensor, rank: int) -> None:
    if input.ndim - rank not in (1, 2):
        message = f"{name} expects {rank + 1} or {rank + 2} dimensions, but got {input.ndim}"
        warnings.warn(message, stacklevel=4)


@namespaced
def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Zero each element with probability `p`, and scale the others to keep the mean."""
    return _drop(input, input.shape, p, training, inplace)


@namespaced
def dropout1d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """Dropout of whole channels of sequences."""
    require_spatial("dropout1d", input, 1)
    return _drop(input, _channels(input, input.ndim - 1), p, training, inplace)


@namespaced
def dropout2d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """Dropout of whole channels of images. The first dimension is always the batch."""
    _warn_of_rank("dropout2d", input, 2)
    return _drop(input, _channels(input), p, training, inplace)


@namespaced
def dropout3d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """Dropout of whole channels of volumes."""
    _warn_of_rank("dropout3d", input, 3)
    return _drop(input, _channels(input, 2 if input.ndim == 5 else 1), p, training, inplace)


@namespaced
def alpha_dropout(
    input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False
) -> Tensor:
    """The dropout for SELU, which keeps the mean and the variance."""
    return _drop(input, input.shape, p, training, inplace, alpha=True)


@namespaced
def feature_alpha_dropout(
    input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False
) -> Tensor:
    """Alpha dropout of whole channels."""
    return _drop(input, _channels(input), p, training, inplace, alpha=True)
