"""Counting the elements that fall into bins."""

from __future__ import annotations

import math
from operator import index as as_index
from typing import NamedTuple

from stridewise.eager import dtypes
from stridewise.eager.declare import operator
from stridewise.eager.dtypes import Kind
from stridewise.eager.hints import Any, Sequence, Tensor
from stridewise.eager.ops.comparison import where
from stridewise.eager.ops.reductions import without_halves
from stridewise.eager.ops.searching import searchsorted
from stridewise.eager.ops.validation import require_floating, unsupported_dtype
from stridewise.eager.primitive import Primitive

MOST_BINS = 1 << 39  # More cannot be allocated.


def _bincount_kernel(xp: Any, x: Any, *weights: Any, minlength: int) -> Any:
    if x.size and x.min() < 0:
        raise RuntimeError("bincount only supports 1-d non-negative integral inputs")
    if max(minlength, int(x.max(initial=0))) >= MOST_BINS:
        raise RuntimeError("bincount: can't allocate memory for so many bins")
    return xp.bincount(x, *weights, minlength=minlength)


BINCOUNT = Primitive("bincount", "x, *weights", rule=None, kernel=_bincount_kernel)


@operator(out=False)
def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """How often each of 0, 1, ... occurs, or the sum of its weights."""
    if input.dtype.kind is not Kind.INTEGER:
        raise unsupported_dtype("bincount", input.dtype)
    if input.ndim != 1 or minlength < 0:
        raise RuntimeError("bincount needs a vector of integers and a minlength of at least 0")
    if weights is None or not input.numel():
        return BINCOUNT(input, minlength=as_index(minlength))
    if weights.shape != input.shape:
        raise RuntimeError("bincount: weights should be 1-d and have the same length as input")
    sums = BINCOUNT(input, weights.double(), minlength=as_index(minlength))
    return sums.float() if weights.dtype is dtypes.float32 else sums


def _outer_edges(x: Any, limits: tuple[float, float] | None) -> tuple[float, float]:
    low, high = limits or ((float(x.min()), float(x.max())) if x.size else (0.0, 0.0))
    if not (math.isfinite(low) and math.isfinite(high) and low <= high):
        raise RuntimeError(f"the range [{low}, {high}] of a histogram must be finite and ordered")
    return low, high


def _histc_kernel(xp: Any, x: Any, *, bins: int, limits: tuple[float, float] | None) -> Any:
    x = without_halves(x).ravel()
    low, high = _outer_edges(x, limits)
    low, high = map(x.dtype.type, (low - 1, high + 1) if low == high else (low, high))
    inside = x[(x >= low) & (x <= high)]
    places = ((inside - low) * bins / (high - low)).astype("int64")
    return xp.bincount(xp.minimum(places, bins - 1), minlength=bins)


def _edges_kernel(xp: Any, x: Any, *, bins: int, limits: tuple[float, float] | None) -> Any:
    low, high = _outer_edges(x, limits) if limits or x.size else (0.0, 1.0)
    low, high = map(x.dtype.type, (low - 0.5, high + 0.5) if low == high else (low, high))
    # Each edge is measured from the nearer end, so that both ends are exact.
    places, step = xp.arange(bins + 1.0), float((high - low) / bins)
    return xp.where(places < (bins + 1) // 2, low + step * places, high - step * (bins - places))


HISTC = Primitive(
    "histc", "x", rule=lambda x, bins, limits: x.new((bins,)), kernel=_histc_kernel, may_fail=True
)
BIN_EDGES = Primitive(
    "bin_edges",
    "x",
    rule=lambda x, bins, limits: x.new((bins + 1,)),
    kernel=_edges_kernel,
    may_fail=True,
)


def _check_bins(name: str, input: Tensor, bins: int) -> int:
    require_floating(name, input)
    if bins <= 0:
        raise RuntimeError(f"{name}(): bins must be > 0, but got {bins}")
    return as_index(bins)


@operator()
def histc(input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """Counts in equal bins from `min` to `max`; if those are equal, over the data's range."""
    limits = None if min == max else (float(min), float(max))
    return HISTC(input, bins=_check_bins("histc", input, bins), limits=limits)


class Histogram(NamedTuple):
    hist: Tensor
    bin_edges: Tensor


@operator()
def histogram(
    input: Tensor,
    bins: Tensor | int = 100,
    *,
    range: Sequence[float] | None = None,
    weight: Tensor | None = None,
    density: bool = False,
) -> Histogram:
    """Counts in a number of equal bins, or between given edges. The last bin includes its end."""
    if not isinstance(bins, Tensor):
        limits = None if range is None else tuple(map(float, range))
        edges = BIN_EDGES(input, bins=_check_bins("histogram", input, bins), limits=limits)
    elif bins.ndim != 1 or bins.dtype is not input.dtype or range is not None:
        raise RuntimeError(
            "histogram(): edges must be a vector of the input's dtype, with no range"
        )
    else:
        _check_bins("histogram", input, len(bins) - 1)
        edges = bins.detach().clone()
    if weight is not None and (weight.shape, weight.dtype) != (input.shape, input.dtype):
        raise RuntimeError("histogram(): weight must have the input's shape and dtype")
    # Two more bins, at the ends, take what is out of range.
    places = where(input == edges[-1], len(edges) - 1, searchsorted(edges, input, right=True))
    amounts = input.new_ones(()) if weight is None else weight.detach().flatten()
    totals = input.new_zeros(len(edges) + 1, dtype=dtypes.float64)
    hist = totals.index_put_((places.flatten(),), amounts.double(), accumulate=True)[1:-1]
    hist = hist / hist.sum() / edges.diff() if density else hist
    return Histogram(hist.to(input.dtype, copy=True), edges)
