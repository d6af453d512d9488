"""Distributions of covariance and correlation matrices."""
# ruff: noqa: RUF012

from __future__ import annotations

import math
import warnings

from stridewise import linalg
from stridewise.distributions import constraints
from stridewise.distributions.distribution import Distribution, ExponentialFamily
from stridewise.distributions.multivariate_normal import WithScaleMatrix, log_det_of_square
from stridewise.distributions.utils import (
    Parameter,
    Shape,
    _diagonal,
    _standard_normal,
    broadcast_all,
)
from stridewise.eager import functions
from stridewise.eager.core.dtypes import finfo
from stridewise.eager.hints import Tensor
from stridewise.eager.ops.creation.distributions import _standard_gamma


def _steps(count: int, like: Tensor) -> Tensor:
    return functions.arange(count, dtype=like.dtype, device=like.device)


def _bartlett_factor(df: Tensor, shape: Shape) -> Tensor:
    """Normal numbers below the diagonal. On it, chi-distributed ones with these `df`."""
    diagonal = (2 * _standard_gamma((df / 2).expand(shape[:-1]))).sqrt()
    below = _standard_normal(shape, df.dtype, df.device).tril(-1)
    return below + diagonal.clamp(min=finfo(df.dtype).eps).diag_embed()


class Wishart(WithScaleMatrix, ExponentialFamily):
    """The sum of the outer products of `df` normal vectors."""

    support = constraints.positive_definite
    has_rsample = True
    _mean_carrier_measure = 0
    _batched = ("df", *WithScaleMatrix._MATRICES)

    def __init__(
        self,
        df: Parameter,
        covariance_matrix: Tensor | None = None,
        precision_matrix: Tensor | None = None,
        scale_tril: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        if sum([x is not None for x in (covariance_matrix, precision_matrix, scale_tril)]) != 1:
            raise AssertionError(f"exactly one of {' and '.join(self._MATRICES)} must be given")
        name, matrix = self._given_matrix(covariance_matrix, precision_matrix, scale_tril)
        df = df if isinstance(df, Tensor) else matrix.new_full((), df)
        batch = functions.broadcast_shapes(matrix.shape[:-2], df.shape)
        self.df = df.expand(batch)
        setattr(self, name, matrix.expand(*batch, -1, -1))
        super().__init__(batch, matrix.shape[-2:], validate_args)
        if not self._validate_args:  # With too few, there is no density at all.
            self._enforce(
                {"parameter df to satisfy the constraint": (df, self.arg_constraints["df"])}
            )
        self._factorise(name, matrix)

    @property
    def arg_constraints(self) -> dict[str, constraints.Constraint]:
        return {**self._MATRICES, "df": constraints.greater_than(self._size - 1)}

    @property
    def _size(self) -> int:
        return self.event_shape[-1]

    @property
    def mean(self) -> Tensor:
        return self.df[..., None, None] * self.covariance_matrix

    @property
    def mode(self) -> Tensor:
        excess = self.df - self._size - 1
        return (
            functions.where(excess > 0, excess, math.nan)[..., None, None] * self.covariance_matrix
        )

    @property
    def variance(self) -> Tensor:
        diagonal = _diagonal(self.covariance_matrix)
        products = diagonal.unsqueeze(-1) * diagonal.unsqueeze(-2)
        return self.df[..., None, None] * (self.covariance_matrix.square() + products)

    def _draw(self, sample_shape: Shape) -> Tensor:
        scale = self._unbroadcasted_scale_tril
        df = self.df.to(scale.dtype).unsqueeze(-1) - _steps(self._size, scale)
        factor = scale @ _bartlett_factor(df, self._extended_shape(sample_shape))
        return factor @ factor.mT

    def rsample(self, sample_shape: Shape = (), max_try_correction: int | None = None) -> Tensor:
        """A matrix that rounding has made singular is drawn again, by default up to 10 times."""
        draws = self._draw(sample_shape)
        tries = 10 if max_try_correction is None else max_try_correction
        for _ in range(tries):
            is_sound = self.support.check(draws)
            if is_sound.all():
                return draws
            draws = functions.where(is_sound[..., None, None], draws, self._draw(sample_shape))
        if tries and not self.support.check(draws).all():
            warnings.warn("Wishart drew a singular matrix: df is too low", stacklevel=2)
        return draws

    def _log_constant(self) -> Tensor:
        log_det = log_det_of_square(self._unbroadcasted_scale_tril) + self._size * math.log(2)
        return self.df / 2 * log_det + (self.df / 2).mvlgamma(self._size)

    def log_prob(self, value: Tensor) -> Tensor:
        log_det: Tensor = linalg.slogdet(self._checked(value)).logabsdet
        trace = _diagonal(functions.cholesky_solve(value, self._unbroadcasted_scale_tril)).sum(-1)
        return ((self.df - self._size - 1) * log_det - trace) / 2 - self._log_constant()

    def entropy(self) -> Tensor:
        scale, size = self._unbroadcasted_scale_tril, self._size
        halves = (self.df.unsqueeze(-1) - _steps(size, scale)) / 2
        mean_log_det = halves.digamma().sum(-1) + size * math.log(2) + log_det_of_square(scale)
        return self._log_constant() - ((self.df - size - 1) * mean_log_det - self.df * size) / 2

    @property
    def _natural_params(self) -> tuple[Tensor, ...]:
        return -self.precision_matrix / 2, (self.df - self._size - 1) / 2

    def _log_normalizer(self, *natural: Tensor) -> Tensor:
        matrix, power = natural
        half_df = power + (self._size + 1) / 2
        log_det: Tensor = linalg.slogdet(-matrix).logabsdet
        return half_df.mvlgamma(self._size) - half_df * log_det


class LKJCholesky(Distribution):
    """Cholesky factors of correlation matrices, whose density is `det ** (concentration - 1)`."""

    arg_constraints = {"concentration": constraints.positive}
    support = constraints.corr_cholesky
    _batched = ("concentration",)
    _unbatched = ("dim",)

    def __init__(
        self, dim: int, concentration: Parameter = 1.0, validate_args: bool | None = None
    ) -> None:
        if dim < 2:
            raise ValueError(f"dim must be at least 2, not {dim}")
        self.dim = dim
        (self.concentration,) = broadcast_all(concentration)
        super().__init__(self.concentration.shape, (dim, dim), validate_args)

    def _row_df(self) -> Tensor:
        """It is the correlation of a Wishart matrix. These are the `df` of that one's factor."""
        concentration = self.concentration.unsqueeze(-1)
        return 2 * concentration + (self.dim - 1 - _steps(self.dim, concentration))

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        factor = _bartlett_factor(self._row_df().detach(), self._extended_shape(sample_shape))
        return factor / factor.square().sum(-1, keepdim=True).sqrt()

    def log_prob(self, value: Tensor) -> Tensor:
        # Each row is a point on a half sphere, and independent of the others.
        df, free = self._row_df()[..., 1:], _steps(self.dim, self.concentration)[1:]
        log_area = free / 2 * math.log(math.pi) + (df / 2).lgamma() - ((df + free) / 2).lgamma()
        return ((df - 2) * _diagonal(self._checked(value))[..., 1:].log() - log_area).sum(-1)
