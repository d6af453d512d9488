"""Variances and covariances, and sums that leave out NaN."""

from __future__ import annotations

import math

from stridewise.eager.capturing import effects
from stridewise.eager.core import dtypes
from stridewise.eager.core.declare import operator
from stridewise.eager.core.dtypes import Kind
from stridewise.eager.hints import Callable, Dims, DType, Tensor
from stridewise.eager.ops.aliasing.complex_numbers import complex
from stridewise.eager.ops.pointwise.comparison import where
from stridewise.eager.ops.reduction.norms import flat_power, squared_magnitude
from stridewise.eager.ops.reduction.reductions import count_along, reduced_dims
from stridewise.eager.ops.shared.promotion import upcast
from stridewise.eager.ops.shared.validation import require_inexact, within


def _variance_and_mean(
    name: str,
    input: Tensor,
    dim: Dims | None,
    unbiased: bool | None,
    keepdim: bool,
    correction: float | None,
) -> tuple[Tensor, Tensor]:
    """Both in the dtype that they are computed in, and the mean with its dimensions kept."""
    require_inexact(name, input.dtype)
    if isinstance(dim, bool):  # As in `var(input, False)`.
        dim, unbiased = None, dim
    if unbiased is not None and correction is not None:
        raise TypeError(f"{name}() takes either `unbiased` or `correction`, not both")
    if correction is None:
        correction = 1 if unbiased is None else int(unbiased)
    x, dims = upcast(input), reduced_dims(input, dim)
    freedom = count_along(x.shape, dims) - correction
    if freedom <= 0:
        effects.warn(f"{name}(): degrees of freedom is <= 0", stacklevel=4)
    # Two passes: the mean of the squares would cancel where the spread is small beside the mean.
    mean = x.mean(dims, keepdim=True)
    return squared_magnitude(x - mean).sum(dims, keepdim) / max(freedom, 0), mean


def _declare_spread(name: str, from_variance: Callable[[Tensor], Tensor]) -> None:
    """`var` and `var_mean`, or `std` and `std_mean`."""

    @operator(name=name)
    def spread(
        input: Tensor,
        dim: Dims | None = None,
        unbiased: bool | None = None,
        keepdim: bool = False,
        *,
        correction: float | None = None,
    ) -> Tensor:
        """The spread about the mean, with `correction` fewer degrees of freedom: by default 1."""
        variance, _ = _variance_and_mean(name, input, dim, unbiased, keepdim, correction)
        return from_variance(variance).to(input.dtype.to_real())

    @operator(name=f"{name}_mean", method=False)
    def spread_and_mean(
        input: Tensor,
        dim: Dims | None = None,
        unbiased: bool | None = None,
        keepdim: bool = False,
        *,
        correction: float | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The spread about the mean, and the mean."""
        variance, mean = _variance_and_mean(name, input, dim, unbiased, keepdim, correction)
        dtype = input.dtype
        return from_variance(variance).to(dtype.to_real()), mean.view(variance.shape).to(dtype)


_declare_spread("var", lambda variance: variance)
_declare_spread("std", lambda variance: flat_power(variance, 0.5))


@operator()
def nansum(
    input: Tensor, dim: Dims | None = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """The sum of the elements that are not NaN."""
    numbers = where(input.isnan(), 0, input) if input.dtype.kind >= Kind.FLOAT else input
    return numbers.sum(dim, keepdim, dtype=dtype)


@operator()
def nanmean(
    input: Tensor, dim: Dims | None = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """The mean of the elements that are not NaN."""
    require_inexact("nanmean", input.dtype)
    require_inexact("nanmean", dtype or input.dtype)
    return nansum(input, dim, keepdim, dtype=dtype) / (input == input).sum(dim, keepdim)


def _check_weights(name: str, weights: Tensor | None, kind: Kind, observations: int) -> None:
    if weights is None:
        return
    if weights.ndim > 1 or weights.numel() != observations:
        raise RuntimeError(f"cov(): {name} must be a vector of {observations}, one to a column")
    if weights.dtype.kind is not kind:
        raise RuntimeError(
            f"cov(): {name} must be of {kind.name.lower()} type, not {weights.dtype}"
        )


@operator(out=False)
def cov(
    input: Tensor,
    *,
    correction: int = 1,
    fweights: Tensor | None = None,
    aweights: Tensor | None = None,
) -> Tensor:
    """The covariance matrix of variables in rows, observed in columns.

    `fweights` say how often each observation was made, and `aweights` how much it matters.
    """
    if input.ndim > 2 or input.dtype is dtypes.bool_:
        raise RuntimeError(f"cov() needs a matrix of numbers, not {input.dtype} {input.shape}")
    rows = input if input.ndim == 2 else input.view(1, input.numel())
    _check_weights("fweights", fweights, Kind.INTEGER, rows.shape[1])
    _check_weights("aweights", aweights, Kind.FLOAT, rows.shape[1])
    weights = rows.new_ones(rows.shape[1], dtype=dtypes.int64)
    for given in (fweights, aweights):
        if given is not None:
            weights = weights * within(given, 0, math.inf, "cov(): weights")
    total = weights.sum()
    centred = rows - (rows * weights).sum(1, keepdim=True) / total
    lost = correction if aweights is None else correction * (weights * aweights).sum() / total
    return (centred @ (centred * weights).mH / (total - lost).clamp(min=0)).squeeze()


@operator(out=False)
def corrcoef(input: Tensor) -> Tensor:
    """Pearson's correlation matrix of variables in rows, observed in columns."""
    covariance = cov(input)
    if not covariance.ndim:
        return covariance / covariance
    deviations = covariance.diagonal().real.sqrt()
    ratios = covariance / deviations[:, None] / deviations
    # Rounding can leave a ratio just beyond 1.
    if ratios.dtype.is_complex:
        return complex(ratios.real.clamp(-1, 1), ratios.imag.clamp(-1, 1))
    return ratios.clamp(-1, 1)
