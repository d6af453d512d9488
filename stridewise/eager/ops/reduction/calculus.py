"""Differences and integrals of sampled functions."""

from __future__ import annotations

from stridewise.eager.core import dtypes
from stridewise.eager.core.declare import operator
from stridewise.eager.core.layout import wrap_dim, wrap_dims
from stridewise.eager.hints import Dims, Operand, Sequence, Tensor
from stridewise.eager.ops.copying.joins import cat


def neighbours(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """All but the last element along a dimension, and all but the first."""
    size = x.size(dim)
    pairs = max(size - 1, 0)
    return x.narrow(dim, 0, pairs), x.narrow(dim, size - pairs, pairs)


@operator()
def diff(
    input: Tensor,
    n: int = 1,
    dim: int = -1,
    prepend: Tensor | None = None,
    append: Tensor | None = None,
) -> Tensor:
    """The differences of neighbours along a dimension, taken `n` times."""
    if not input.ndim or n < 0:
        raise RuntimeError("diff() needs at least one dimension, and an order of at least 0")
    dim = wrap_dim(dim, input.ndim)
    if not n:
        return input.clone()
    parts = [part for part in (prepend, input, append) if part is not None]
    result = cat(parts, dim) if len(parts) > 1 else input
    for _ in range(min(n, max(result.shape[dim], 1))):
        earlier, later = neighbours(result, dim)
        result = later ^ earlier if result.dtype is dtypes.bool_ else later - earlier
    return result


def _along(vector: Tensor, samples: Tensor, dim: int) -> Tensor:
    """The coordinates of the samples along a dimension, shaped to broadcast with them."""
    if vector.shape != (samples.size(dim),):
        raise RuntimeError(
            f"there must be one coordinate for each of the {samples.size(dim)} samples, but the "
            f"coordinates have shape {list(vector.shape)}"
        )
    return vector.view([len(vector) if other == dim else 1 for other in range(samples.ndim)])


def _doubled_areas(y: Tensor, x: Tensor | None, dx: Operand | None, dim: int) -> Tensor:
    if x is not None and dx is not None:
        raise TypeError("give either the coordinates `x` or their spacing `dx`, not both")
    if y.dtype is dtypes.bool_ or (x is not None and x.dtype is dtypes.bool_):
        raise RuntimeError("the trapezoid rule does not take bool tensors")
    left, right = neighbours(y, dim)
    if x is None:
        return left + right if dx is None else (left + right) * dx
    x = _along(x, y, dim) if x.ndim == 1 else x[(None,) * (y.ndim - x.ndim)]
    return (left + right) * diff(x, dim=dim)


@operator(method=False, out=False, aliases=["trapz"])
def trapezoid(
    y: Tensor, x: Tensor | None = None, *, dx: Operand | None = None, dim: int = -1
) -> Tensor:
    """The integral by the trapezoid rule, with samples at `x` or `dx` apart: by default 1."""
    dim = wrap_dim(dim, y.ndim)
    if not y.size(dim):
        return y.sum(dim, dtype=y.dtype)
    return _doubled_areas(y, x, dx, dim).sum(dim) / 2


@operator(method=False, out=False)
def cumulative_trapezoid(
    y: Tensor, x: Tensor | None = None, *, dx: Operand | None = None, dim: int = -1
) -> Tensor:
    """The integral by the trapezoid rule up to each sample but the first."""
    dim = wrap_dim(dim, y.ndim)
    return _doubled_areas(y, x, dx, dim).cumsum(dim) / 2


def _slopes(f: Tensor, spacing: Operand, dim: int, edge_order: int) -> Tensor:
    """The slope of the parabola through each sample and its neighbours, in Newton's form."""
    if f.shape[dim] <= edge_order:
        raise RuntimeError(f"gradient() needs at least {edge_order + 1} samples in a dimension")
    if isinstance(spacing, Tensor) and spacing.ndim:
        steps = diff(_along(spacing, f, dim), dim=dim)
    else:
        steps = neighbours(_along(f.new_ones(f.shape[dim]), f, dim), dim)[0] * spacing
    secants = diff(f, dim=dim) / steps
    secant_before, secant_after = neighbours(secants, dim)
    before, after = neighbours(steps, dim)
    inner = (secant_before * after + secant_after * before) / (before + after)
    first, last = secants.narrow(dim, 0, 1), secants.narrow(dim, -1, 1)
    if edge_order == 2:  # A parabola's secant is the mean of its slopes at the two ends.
        first, last = 2 * first - inner.narrow(dim, 0, 1), 2 * last - inner.narrow(dim, -1, 1)
    return cat([first, inner, last], dim)


@operator(method=False, out=False)
def gradient(
    input: Tensor,
    *,
    spacing: Operand | Sequence[Operand] | None = None,
    dim: Dims | None = None,
    edge_order: int = 1,
) -> tuple[Tensor, ...]:
    """Estimate the partial derivatives from samples that are `spacing` apart, or lie there."""
    dims = range(input.ndim) if dim is None else wrap_dims(dim, input.ndim)
    if not isinstance(spacing, Sequence):
        spacing = [1 if spacing is None else spacing] * len(dims)
    if len(spacing) != len(dims):
        raise RuntimeError(f"gradient() got {len(spacing)} spacings for {len(dims)} dimensions")
    if edge_order not in (1, 2) or input.dtype in (dtypes.uint8, *dtypes.WIDE_UNSIGNED):
        raise RuntimeError("gradient() needs signed samples, and an edge_order of 1 or 2")
    return tuple(_slopes(input, step, dim, edge_order) for step, dim in zip(spacing, dims))
