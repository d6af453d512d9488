"""Normal distributions of vectors."""
# ruff: noqa: RUF012

from __future__ import annotations

import math

from stridewise import linalg
from stridewise.distributions import constraints
from stridewise.distributions.distribution import Distribution
from stridewise.distributions.utils import (
    Shape,
    _diagonal,
    _eye_like,
    _only_one,
    _standard_normal,
    lazy_property,
)
from stridewise.eager import functions
from stridewise.eager.hints import Tensor


def solve_lower(factor: Tensor, right: Tensor) -> Tensor:
    solution: Tensor = linalg.solve_triangular(factor, right, upper=False)
    return solution


def log_det_of_square(factor: Tensor) -> Tensor:
    """The log-determinant of the matrix that has this Cholesky factor."""
    return 2 * _diagonal(factor).log().sum(-1)


def _batch_mv(matrix: Tensor, vector: Tensor) -> Tensor:
    return (vector.unsqueeze(-2) @ matrix.mT).squeeze(-2)


def _batch_mahalanobis(factor: Tensor, x: Tensor) -> Tensor:
    """`|inverse(factor) x|^2`. Vectors that share a factor are the columns of one system."""
    batch = functions.broadcast_shapes(factor.shape[:-2], x.shape[:-1])
    own = (1,) * (len(batch) + 2 - factor.ndim) + tuple(factor.shape[:-2])
    shared = [dim for dim, size in enumerate(own) if size == 1]
    kept = [size for size in own if size != 1]
    last, size = list(range(-len(shared), 0)), x.shape[-1]
    counts = [batch[dim] for dim in shared]
    columns = x.expand(*batch, size).movedim(shared, last).reshape(*kept, size, math.prod(counts))
    squares = solve_lower(factor.reshape(*kept, size, size), columns).square().sum(-2)
    return squares.reshape((*kept, *counts)).movedim(last, shared)


class WithScaleMatrix(Distribution):
    """It has a positive-definite matrix, given as itself, its inverse or its Cholesky factor."""

    _unbatched = ("_unbroadcasted_scale_tril",)
    _unbroadcasted_scale_tril: Tensor
    _MATRICES = {
        "covariance_matrix": constraints.positive_definite,
        "precision_matrix": constraints.positive_definite,
        "scale_tril": constraints.lower_cholesky,
    }

    @staticmethod
    def _given_matrix(*options: Tensor | None) -> tuple[str, Tensor]:
        name, matrix = _only_one(**dict(zip(WithScaleMatrix._MATRICES, options)))
        if matrix.ndim < 2:
            raise ValueError(f"{name} must have at least two dimensions")
        return name, matrix

    def _factorise(self, name: str, matrix: Tensor) -> None:
        """Call it after validation, whose errors are the clearer ones."""
        if name == "covariance_matrix":
            matrix = linalg.cholesky(matrix)
        elif name == "precision_matrix":  # Reversed, its factor is the inverse of the transpose.
            inverse = linalg.cholesky(matrix.flip(-2, -1)).flip(-2, -1).mT
            matrix = solve_lower(inverse, _eye_like(matrix))
        self._unbroadcasted_scale_tril = matrix

    def _for_batch(self, matrix: Tensor) -> Tensor:
        return matrix.expand(*self.batch_shape, *matrix.shape[-2:])

    @lazy_property
    def scale_tril(self) -> Tensor:
        return self._for_batch(self._unbroadcasted_scale_tril)

    @lazy_property
    def covariance_matrix(self) -> Tensor:
        return self._for_batch(self._unbroadcasted_scale_tril @ self._unbroadcasted_scale_tril.mT)

    @lazy_property
    def precision_matrix(self) -> Tensor:
        return self._for_batch(functions.cholesky_inverse(self._unbroadcasted_scale_tril))


class Gaussian(Distribution):
    """What follows from a mean, a log-determinant and a way to measure distance."""

    support = constraints.real_vector
    has_rsample = True
    loc: Tensor

    @property
    def mean(self) -> Tensor:
        return self.loc

    mode = mean

    def _covariance_log_det(self) -> Tensor:
        """Of the covariance."""
        raise NotImplementedError

    def _mahalanobis(self, offset: Tensor) -> Tensor:
        """The squared length of a vector, in standard deviations."""
        raise NotImplementedError

    def _white_noise(self, sample_shape: Shape, size: int) -> Tensor:
        shape = (*sample_shape, *self.batch_shape, size)
        return _standard_normal(shape, self.loc.dtype, self.loc.device)

    def log_prob(self, value: Tensor) -> Tensor:
        distance = self._mahalanobis(self._checked(value) - self.loc)
        return -0.5 * (
            distance + self._covariance_log_det() + self.event_shape[0] * math.log(math.tau)
        )

    def entropy(self) -> Tensor:
        twice = self._covariance_log_det() + self.event_shape[0] * (1 + math.log(math.tau))
        return (twice / 2).expand(self.batch_shape)


class MultivariateNormal(Gaussian, WithScaleMatrix):
    arg_constraints = {"loc": constraints.real_vector, **WithScaleMatrix._MATRICES}
    _batched = tuple(arg_constraints)

    def __init__(
        self,
        loc: Tensor,
        covariance_matrix: Tensor | None = None,
        precision_matrix: Tensor | None = None,
        scale_tril: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        if loc.ndim < 1:
            raise ValueError("loc must have at least one dimension")
        name, matrix = self._given_matrix(covariance_matrix, precision_matrix, scale_tril)
        batch = functions.broadcast_shapes(matrix.shape[:-2], loc.shape[:-1])
        self.loc = loc.expand(*batch, -1)
        setattr(self, name, matrix.expand(*batch, -1, -1))
        super().__init__(batch, loc.shape[-1:], validate_args)
        self._factorise(name, matrix)

    @property
    def variance(self) -> Tensor:
        return self._unbroadcasted_scale_tril.square().sum(-1).expand(self._extended_shape())

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        noise = self._white_noise(sample_shape, self.event_shape[0])
        return self.loc + _batch_mv(self._unbroadcasted_scale_tril, noise)

    def _covariance_log_det(self) -> Tensor:
        return log_det_of_square(self._unbroadcasted_scale_tril)

    def _mahalanobis(self, offset: Tensor) -> Tensor:
        return _batch_mahalanobis(self._unbroadcasted_scale_tril, offset)


class LowRankMultivariateNormal(Gaussian):
    """Its covariance is `W W' + D`, for a `cov_factor` W of few columns and a diagonal D.

    By Woodbury's identity, only the small capacitance matrix `I + W' inverse(D) W` is factorised.
    """

    arg_constraints = {
        "loc": constraints.real_vector,
        "cov_factor": constraints.independent(constraints.real, 2),
        "cov_diag": constraints.independent(constraints.positive, 1),
    }
    _batched = tuple(arg_constraints)
    _unbatched = ("_unbroadcasted_cov_factor", "_unbroadcasted_cov_diag", "_capacitance_tril")

    def __init__(
        self, loc: Tensor, cov_factor: Tensor, cov_diag: Tensor, validate_args: bool | None = None
    ) -> None:
        event = loc.shape[-1:]
        shapes = ", ".join([str(tuple(each.shape)) for each in (loc, cov_factor, cov_diag)])
        misfit = f"loc, cov_factor and cov_diag have shapes that do not fit: {shapes}"
        if not event or cov_factor.shape[-2:-1] != event or cov_diag.shape[-1:] != event:
            raise ValueError(misfit)
        try:
            batch = functions.broadcast_shapes(
                loc.shape[:-1], cov_factor.shape[:-2], cov_diag.shape[:-1]
            )
        except RuntimeError as error:
            raise ValueError(misfit) from error
        self.loc, self.cov_diag = loc.expand(*batch, -1), cov_diag.expand(*batch, -1)
        self.cov_factor = cov_factor.expand(*batch, -1, -1)
        super().__init__(batch, event, validate_args)
        self._unbroadcasted_cov_factor, self._unbroadcasted_cov_diag = cov_factor, cov_diag
        inner = (cov_factor.mT / cov_diag.unsqueeze(-2)) @ cov_factor
        self._capacitance_tril: Tensor = linalg.cholesky(inner + _eye_like(inner))

    def _for_batch(self, matrix: Tensor) -> Tensor:
        return matrix.expand(*self.batch_shape, -1, -1)

    def _correction(self) -> Tensor:
        """The matrix A for which the precision is `inverse(D) - A' A`."""
        scaled = self._unbroadcasted_cov_factor.mT / self._unbroadcasted_cov_diag.unsqueeze(-2)
        return solve_lower(self._capacitance_tril, scaled)

    @property
    def variance(self) -> Tensor:
        return self._unbroadcasted_cov_factor.square().sum(-1) + self.cov_diag

    @lazy_property
    def scale_tril(self) -> Tensor:
        # With D taken out, no eigenvalue is below 1, so the factorisation cannot fail.
        root = self._unbroadcasted_cov_diag.sqrt().unsqueeze(-1)
        scaled = self._unbroadcasted_cov_factor / root
        inner = scaled @ scaled.mT
        return self._for_batch(root * linalg.cholesky(inner + _eye_like(inner)))

    @lazy_property
    def covariance_matrix(self) -> Tensor:
        factor = self._unbroadcasted_cov_factor
        return self._for_batch(factor @ factor.mT + self._unbroadcasted_cov_diag.diag_embed())

    @lazy_property
    def precision_matrix(self) -> Tensor:
        diagonal, correction = (1 / self._unbroadcasted_cov_diag).diag_embed(), self._correction()
        return self._for_batch(diagonal - correction.mT @ correction)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        size, rank = self.cov_factor.shape[-2:]
        common = _batch_mv(self._unbroadcasted_cov_factor, self._white_noise(sample_shape, rank))
        own = self._unbroadcasted_cov_diag.sqrt() * self._white_noise(sample_shape, size)
        return self.loc + common + own

    def _covariance_log_det(self) -> Tensor:
        diagonal = self._unbroadcasted_cov_diag.log().sum(-1)
        return log_det_of_square(self._capacitance_tril) + diagonal

    def _mahalanobis(self, offset: Tensor) -> Tensor:
        plain = (offset.square() / self._unbroadcasted_cov_diag).sum(-1)
        return plain - _batch_mv(self._correction(), offset).square().sum(-1)
