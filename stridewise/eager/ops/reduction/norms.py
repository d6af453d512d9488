"""Norms of vectors and matrices."""

from __future__ import annotations

import math

from stridewise.eager.autograd.history import is_differentiated, is_tracked
from stridewise.eager.core import dtypes
from stridewise.eager.core.declare import namespaced, operator
from stridewise.eager.core.layout import wrap_dim, wrap_dims
from stridewise.eager.hints import Dims, DType, Sequence, Tensor
from stridewise.eager.ops.algebra.matrices import require_matrices
from stridewise.eager.ops.algebra.spectra import svdvals
from stridewise.eager.ops.pointwise.comparison import where
from stridewise.eager.ops.reduction.reductions import (
    AMAX,
    AMIN,
    Axes,
    count_along,
    reduce_with_nan_ties,
    reduced_dims,
)
from stridewise.eager.ops.shared.promotion import upcast
from stridewise.eager.ops.shared.validation import require_inexact


def flat_power(input: Tensor, exponent: float) -> Tensor:
    """A power of magnitudes, with no derivative at zero, where a root's slope would be infinite."""

    def power(base: Tensor) -> Tensor:
        return base.sqrt() if exponent == 0.5 else base**exponent

    if not is_tracked(input):
        return power(input)
    is_zero = input == 0
    if is_differentiated(input, by_tape=False):  # A tangent meets the slope after the input does.
        return where(is_zero, power(input.detach()), power(where(is_zero, 1, input)))
    return power(where(is_zero, 0, input))


def squared_magnitude(input: Tensor) -> Tensor:
    if input.dtype.is_complex:
        return squared_magnitude(input.real) + squared_magnitude(input.imag)
    return input * input


def _norm(x: Tensor, order: float, dims: Axes, keepdim: bool) -> Tensor:
    if order == 2:
        return flat_power(squared_magnitude(x).sum(dims, keepdim), 0.5)
    magnitude = x.abs()
    if order == 1:
        return magnitude.sum(dims, keepdim)
    if order == 0:
        return where(x != 0, 1, magnitude).sum(dims, keepdim)
    if math.isinf(order):
        return reduce_with_nan_ties(AMAX if order > 0 else AMIN, magnitude, dims, keepdim)
    powers = magnitude**order if order > 1 else flat_power(magnitude, order)
    return flat_power(powers.sum(dims, keepdim), 1 / order)


@namespaced
def vector_norm(
    x: Tensor,
    ord: float = 2,
    dim: Dims | None = None,
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    """`sum(abs(x)**ord) ** (1 / ord)`, or its limit. The gradient at zero is zero."""
    require_inexact("vector_norm", x.dtype)
    dtype, dims = dtypes.resolve(dtype, x.dtype), reduced_dims(x, dim)
    if dtype.kind is not x.dtype.kind or dtypes.promote_types(x.dtype, dtype) is not dtype:
        raise RuntimeError(f"vector_norm(): dtype {dtype.name} cannot stand for {x.dtype.name}")
    if (ord < 0 or ord == math.inf) and not count_along(x.shape, dims):
        raise RuntimeError(f"vector_norm(): the norm of order {ord} of no elements is undefined")
    return _norm(upcast(x, dtype), ord, dims, keepdim).to(dtype.to_real())


@namespaced
def matrix_norm(
    input: Tensor,
    ord: float | str = "fro",
    dim: Sequence[int] = (-2, -1),
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    """Of order "fro", "nuc", 1, 2 or infinity. A negative order takes the least instead."""
    require_matrices("matrix_norm", input)
    dims = wrap_dims(dim, input.ndim)
    if len(dims) != 2 or ord not in ("fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf):
        raise RuntimeError(f"matrix_norm() has no order {ord!r} over dimensions {list(dims)}")
    if ord == "fro":
        return vector_norm(input, 2, dims, keepdim, dtype=dtype)
    matrices = input.movedim(dims, (-2, -1))
    if ord in ("nuc", 2, -2):
        sizes = svdvals(matrices.to(dtype or input.dtype))
    else:
        sizes = vector_norm(matrices, 1, -2 if ord in (1, -1) else -1, dtype=dtype)
    if isinstance(ord, str) or (ord > 0 and not sizes.shape[-1]):
        norms = sizes.sum(-1)
    else:
        norms = sizes.amax(-1) if ord > 0 else sizes.amin(-1)
    return norms[..., None, None].movedim((-2, -1), dims) if keepdim else norms


@operator()
def norm(
    input: Tensor,
    p: float | str | None = "fro",
    dim: Dims | None = None,
    keepdim: bool = False,
    dtype: DType | None = None,
) -> Tensor:
    """The vector norm of order `p`; "fro" is order 2, and "nuc" sums a matrix's singular values."""
    if p == "nuc":
        return matrix_norm(input, p, reduced_dims(input, dim), keepdim, dtype=dtype)
    if isinstance(p, str) and p != "fro":
        raise RuntimeError(f"norm(): the order must be a number, 'fro' or 'nuc', not {p!r}")
    order = 2 if p is None or isinstance(p, str) else p
    return vector_norm(input, order, dim, keepdim, dtype=dtype)


@operator(out=False)
def dist(input: Tensor, other: Tensor, p: float = 2) -> Tensor:
    """The norm of order `p` of the difference."""
    return vector_norm(input - other, p)


@operator(inplace=True)
def renorm(input: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    """Scale down each slice along `dim` whose norm is above `maxnorm`."""
    if p <= 0 or maxnorm < 0:
        raise RuntimeError(f"renorm() needs p > 0 and maxnorm >= 0, but got {p} and {maxnorm}")
    if input.ndim < 2:
        raise RuntimeError(f"renorm() needs at least 2 dimensions, but got {input.ndim}")
    x, dim = upcast(input), wrap_dim(dim, input.ndim)
    norms = vector_norm(x, p, [other for other in range(x.ndim) if other != dim], keepdim=True)
    return (x * where(norms > maxnorm, maxnorm / (norms + 1e-7), 1)).to(input.dtype)


@operator(method=False)
def frobenius_norm(input: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    """`norm` with "fro"."""
    return norm(input, "fro", dim, keepdim)


@operator(method=False)
def nuclear_norm(input: Tensor, dim: Dims | None = None, keepdim: bool = False) -> Tensor:
    """`norm` with "nuc"."""
    if isinstance(dim, bool):  # Without `dim`, `keepdim` comes second.
        return norm(input, "nuc", None, dim)
    return norm(input, "nuc", dim, keepdim)


@operator(method=False)
def norm_except_dim(v: Tensor, pow: int = 2, dim: int = 0) -> Tensor:
    """The norm of each slice along `dim`, ready to broadcast. With -1, that of the whole."""
    if dim == -1:
        return vector_norm(v, pow)
    kept = wrap_dim(dim, v.ndim)
    others = [each for each in range(v.ndim + 1) if each != kept]
    return vector_norm(v.unsqueeze(-1), pow, others, keepdim=True).squeeze(-1)
