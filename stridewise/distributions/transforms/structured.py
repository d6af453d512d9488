"""Transforms of whole vectors and matrices."""

from __future__ import annotations

import math
from typing import Any

from stridewise import linalg
from stridewise.distributions import constraints
from stridewise.distributions.transforms.base import Parameterless, Transform
from stridewise.distributions.transforms.elementwise import TanhTransform, inside_unit_interval
from stridewise.distributions.utils import (
    Shape,
    _diagonal,
    _eye_like,
    _triangle_size,
    tril_matrix_to_vec,
    vec_to_tril_matrix,
)
from stridewise.eager import functions
from stridewise.eager.core.dtypes import finfo
from stridewise.eager.hints import Size, Tensor
from stridewise.nn.functional import logsigmoid, pad

_real_matrix = constraints.independent(constraints.real, 2)


def _split(shape: Shape, event_dim: int) -> tuple[Size, Size]:
    """The shapes of the batch and of an event."""
    cut = len(shape) - event_dim
    if cut < 0:
        raise ValueError(f"expected at least {event_dim} dimensions, but the shape is {shape}")
    return Size(shape[:cut]), Size(shape[cut:])


def _pieces(fractions: Tensor) -> Tensor:
    """Break each fraction in turn off what is left of a stick of length 1. The rest comes last."""
    return pad(fractions, (0, 1), value=1) * pad((1 - fractions).cumprod(-1), (1, 0), value=1)


class ReshapeTransform(Transform):
    bijective = True

    def __init__(self, in_shape: Shape, out_shape: Shape, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.in_shape, self.out_shape = Size(in_shape), Size(out_shape)
        if math.prod(in_shape) != math.prod(out_shape):
            raise ValueError(f"shapes {in_shape} and {out_shape} differ in their count of elements")

    @constraints.dependent_property
    def domain(self) -> Any:
        return constraints.independent(constraints.real, len(self.in_shape))

    @constraints.dependent_property
    def codomain(self) -> Any:
        return constraints.independent(constraints.real, len(self.out_shape))

    def _call(self, x: Tensor) -> Tensor:
        return x.reshape(_split(x.shape, len(self.in_shape))[0] + self.out_shape)

    def _inverse(self, y: Tensor) -> Tensor:
        return y.reshape(_split(y.shape, len(self.out_shape))[0] + self.in_shape)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return x.new_zeros(_split(x.shape, len(self.in_shape))[0])

    def forward_shape(self, shape: Shape) -> Shape:
        return self._replaced(shape, self.in_shape, self.out_shape)

    def inverse_shape(self, shape: Shape) -> Shape:
        return self._replaced(shape, self.out_shape, self.in_shape)

    @staticmethod
    def _replaced(shape: Shape, old: Size, new: Size) -> Shape:
        batch, event = _split(shape, len(old))
        if event != old:
            raise ValueError(f"expected a shape that ends in {old}, not {shape}")
        return batch + new


class SoftmaxTransform(Parameterless):
    """Onto the simplex. It is not one-to-one, but treats all coordinates alike."""

    domain = constraints.real_vector
    codomain = constraints.simplex

    def _call(self, x: Tensor) -> Tensor:
        return x.softmax(-1)

    def _inverse(self, y: Tensor) -> Tensor:
        return y.log()

    def forward_shape(self, shape: Shape) -> Shape:
        batch, event = _split(shape, 1)
        return batch + event

    inverse_shape = forward_shape


class StickBreakingTransform(Parameterless):
    """One-to-one from `n` numbers onto the simplex of `n + 1`. Zeros go to its centre."""

    domain = constraints.real_vector
    codomain = constraints.simplex
    bijective = True

    @staticmethod
    def _shift(x: Tensor) -> Tensor:
        return functions.arange(x.shape[-1], 0, -1, dtype=x.dtype, device=x.device).log()

    def _call(self, x: Tensor) -> Tensor:
        return _pieces(inside_unit_interval((x - self._shift(x)).sigmoid()))

    def _inverse(self, y: Tensor) -> Tensor:
        taken = y[..., :-1]
        left = (1 - taken.cumsum(-1)).clamp(min=finfo(y.dtype).tiny)
        return taken.log() - left.log() + self._shift(taken)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return (logsigmoid(self._shift(x) - x) + y[..., :-1].log()).sum(-1)

    def forward_shape(self, shape: Shape) -> Shape:
        batch, (size,) = _split(shape, 1)
        return Size((*batch, size + 1))

    def inverse_shape(self, shape: Shape) -> Shape:
        batch, (size,) = _split(shape, 1)
        return Size((*batch, size - 1))


class CorrCholeskyTransform(Transform):
    """One-to-one from `n (n - 1) / 2` numbers onto the Cholesky factors of correlation matrices.

    Their tanh are partial correlations, whose squares break up the unit length of each row.
    """

    domain = constraints.real_vector
    codomain = constraints.corr_cholesky
    bijective = True

    @staticmethod
    def _left(y: Tensor) -> Tensor:
        """For each element below the diagonal, its row's squared length from there on."""
        return tril_matrix_to_vec(1 - pad(y.square().cumsum(-1), (1, -1)), -1)

    def _call(self, x: Tensor) -> Tensor:
        limit = 1 - finfo(x.dtype).eps
        partial = vec_to_tril_matrix(x.tanh().clamp(-limit, limit), -1)
        lengths = (1 - partial.square()).sqrt().cumprod(-1)
        return (partial + _eye_like(partial)) * pad(lengths[..., :-1], (1, 0), value=1)

    def _inverse(self, y: Tensor) -> Tensor:
        return (tril_matrix_to_vec(y, -1) / self._left(y).sqrt()).atanh()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor, intermediates: object = None) -> Tensor:
        return (self._left(y).log() / 2 + TanhTransform().log_abs_det_jacobian(x, y)).sum(-1)

    def forward_shape(self, shape: Shape) -> Shape:
        batch, (count,) = _split(shape, 1)
        size = _triangle_size(count, -1)
        return Size((*batch, size, size))

    def inverse_shape(self, shape: Shape) -> Shape:
        batch, (rows, columns) = _split(shape, 2)
        if rows != columns:
            raise ValueError(f"expected square matrices, but the shape is {shape}")
        return Size((*batch, rows * (rows - 1) // 2))


class LowerCholeskyTransform(Parameterless):
    """Keeps what is below the diagonal, and takes the exponential of what is on it."""

    domain = _real_matrix
    codomain = constraints.lower_cholesky

    def _call(self, x: Tensor) -> Tensor:
        return x.tril(-1) + _diagonal(x).exp().diag_embed()

    def _inverse(self, y: Tensor) -> Tensor:
        return y.tril(-1) + _diagonal(y).log().diag_embed()


class PositiveDefiniteTransform(Parameterless):
    domain = _real_matrix
    codomain = constraints.positive_definite

    def _call(self, x: Tensor) -> Tensor:
        factor = LowerCholeskyTransform()(x)
        return factor @ factor.mT

    def _inverse(self, y: Tensor) -> Tensor:
        return LowerCholeskyTransform().inv(linalg.cholesky(y))
