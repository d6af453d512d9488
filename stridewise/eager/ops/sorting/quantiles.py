"""Medians, quantiles and modes."""

from __future__ import annotations

import math
from typing import overload

from stridewise.eager.autograd.history import is_tracked
from stridewise.eager.core import dtypes
from stridewise.eager.core.declare import operator
from stridewise.eager.core.layout import wrap_dim
from stridewise.eager.hints import Any, Callable, Tensor
from stridewise.eager.ops.index.gathers import at_least_vector
from stridewise.eager.ops.pointwise.comparison import where
from stridewise.eager.ops.reduction.extremes import ValuesAndIndices
from stridewise.eager.ops.reduction.reductions import positions_along, reduced_dims, reduced_shape
from stridewise.eager.ops.shared.validation import within
from stridewise.eager.ops.sorting.ordering import argsort, chosen, nonempty_length, ranked, sort


def _median_positions(input: Tensor, dim: int) -> Tensor:
    """The lower middle of each row, or its first NaN."""
    middle = (nonempty_length("median", input, dim) - 1) // 2
    return ranked(input, dim, middle, 1, finds_nan=input.dtype.is_floating_point)


def _nanmedian_positions(input: Tensor, dim: int) -> Tensor:
    last = nonempty_length("nanmedian", input, dim) - 1
    numbers = (input == input).sum(dim, keepdim=True)
    return argsort(input, dim).gather(dim, (numbers - 1).clamp(0, last) // 2)


def _median_of_all(input: Tensor, locate: Callable[[Tensor, int], Tensor]) -> Tensor:
    if not input.numel():
        return (input.sum().float() + math.nan).to(input.dtype)
    flat = input.reshape(-1)
    value = chosen(flat, 0, locate(flat, 0), keepdim=False).values
    if not is_tracked(input):
        return value
    # Equal elements share the gradient, as they do that of a maximum.
    ties = (flat == value) | (flat.isnan() & value.isnan())
    return where(ties, flat, -math.inf).max()


def _declare_median(name: str, locate: Callable[[Tensor, int], Tensor]) -> None:
    @overload
    def median(input: Tensor) -> Tensor: ...
    @overload
    def median(input: Tensor, dim: int, keepdim: bool = False) -> ValuesAndIndices: ...
    @operator(name=name)
    def median(
        input: Tensor, dim: int | None = None, keepdim: bool = False
    ) -> Tensor | ValuesAndIndices:
        """The middle element, or the lower of two. `nanmedian` leaves NaN out."""
        if dim is None:
            return _median_of_all(input, locate)
        return chosen(input, dim, locate(input, dim), keepdim)


_declare_median("median", _median_positions)
_declare_median("nanmedian", _nanmedian_positions)


@operator()
def mode(input: Tensor, dim: int = -1, keepdim: bool = False) -> ValuesAndIndices:
    """The most frequent element along a dimension, the least of several, at its last position."""
    size, dim = nonempty_length("mode", input, dim), wrap_dim(dim, input.ndim)
    values, order = sort(at_least_vector(input.detach()), dim)
    positions = positions_along(values, dim)
    previous = values.index_select(dim, (values._new_arange(size) - 1).clamp(min=0))
    run_starts = where(values != previous, positions, 0).cummax(dim).values
    found = order.gather(dim, (positions - run_starts).argmax(dim, keepdim=True))
    return chosen(input, dim, found if input.ndim else found.view(()), keepdim)


def _fractions(name: str, input: Tensor, q: Tensor | float) -> Tensor:
    if not isinstance(q, Tensor):
        if not 0 <= q <= 1:
            raise RuntimeError(f"{name}() q must be in the range [0, 1] but got {q}")
        return input.new_full((), q)
    if q.ndim > 1 or q.dtype is not input.dtype:
        raise RuntimeError(f"{name}() q must be a scalar or a vector with the input's dtype")
    return within(q, 0, 1, f"{name}() q values")


def _at_ranks(ascending: Tensor, ranks: Tensor, interpolation: str) -> Tensor:
    """The values at fractional positions in sorted rows."""

    def at(whole: Tensor) -> Tensor:
        return ascending.gather(-1, whole.long().clamp(0, ascending.shape[-1] - 1))  # No check.

    roundings: dict[str, Any] = {
        "lower": Tensor.floor,
        "higher": Tensor.ceil,
        "nearest": Tensor.round,
    }
    if interpolation in roundings:
        return at(roundings[interpolation](ranks))
    if interpolation not in ("linear", "midpoint"):
        raise RuntimeError(
            f"interpolation must be linear, lower, higher, midpoint or nearest, not {interpolation}"
        )
    below = ranks.detach().floor()
    return at(below).lerp(at(ranks.ceil()), 0.5 if interpolation == "midpoint" else ranks - below)


def _declare_quantile(name: str, skips_nan: bool) -> None:
    @operator(name=name)
    def quantile(
        input: Tensor,
        q: Tensor | float,
        dim: int | None = None,
        keepdim: bool = False,
        *,
        interpolation: str = "linear",
    ) -> Tensor:
        """The values that fractions `q` of the elements lie below. `nanquantile` leaves NaN out."""
        if not input.numel() or input.dtype not in (dtypes.float32, dtypes.float64):
            raise RuntimeError(f"{name}() input must be a non-empty float32 or float64 tensor")
        q, dims = _fractions(name, input, q), reduced_dims(input, dim)
        kept = [other for other in range(input.ndim) if other not in dims]
        rows = input.permute((*kept, *dims)).reshape(*reduced_shape(input.shape, dims, False), -1)
        ascending, last = sort(rows).values, rows.shape[-1] - 1
        if last > 1 / dtypes.finfo(input.dtype).eps * 2:
            raise RuntimeError(f"{name}() input is too large for {input.dtype.name} to count")
        if skips_nan:
            ranks = q * ((rows == rows).sum(-1, keepdim=True) - 1).clamp(min=0)
        else:  # NaN is sorted last, so a row that has one takes its last element.
            ranks = where(ascending[..., last:].isnan(), last, q * last)
        found = _at_ranks(ascending, ranks, interpolation).permute(-1, *range(len(kept)))
        return found.reshape((*q.shape, *reduced_shape(input.shape, dims, keepdim)))


_declare_quantile("quantile", skips_nan=False)
_declare_quantile("nanquantile", skips_nan=True)
