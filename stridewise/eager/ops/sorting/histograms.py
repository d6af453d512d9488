"""Counting the elements that fall into bins."""

from __future__ import annotations

import math
from operator import index as as_index
from typing import NamedTuple

from stridewise.eager.core import dtypes
from stridewise.eager.core.declare import operator
from stridewise.eager.core.dtypes import Kind
from stridewise.eager.core.primitive import Primitive, Samplewise
from stridewise.eager.hints import Any, Sequence, Tensor
from stridewise.eager.ops.index.searching import searchsorted
from stridewise.eager.ops.pointwise.comparison import where
from stridewise.eager.ops.reduction.reductions import without_halves
from stridewise.eager.ops.shared.validation import require_floating, unsupported_dtype

MOST_BINS = 1 << 39  # More cannot be allocated.

Limits = tuple[float, float] | None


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


def _outer_edges(xp: Any, x: Any, limits: Limits, margin: float) -> tuple[Any, Any]:
    """For each row of `x`, as a column. Edges that are equal move apart by the margin."""
    if limits or not x.size:
        low, high = (xp.full((*x.shape[:-1], 1), limit) for limit in limits or (0.0, 0.0))
    else:
        low, high = (xp.asarray(f(-1, keepdims=True), "float64") for f in (x.min, x.max))
    is_bad = ~(xp.isfinite(low) & xp.isfinite(high) & (low <= high))
    if is_bad.any():
        ends = [float(low[is_bad][0]), float(high[is_bad][0])]
        raise RuntimeError(f"the range {ends} of a histogram must be finite and ordered")
    margins = margin * (low == high)
    return (low - margins).astype(x.dtype), (high + margins).astype(x.dtype)


def _histc_kernel(xp: Any, x: Any, *, bins: int, limits: Limits) -> Any:
    x, rows = without_halves(x), math.prod(x.shape[:-1])
    low, high = _outer_edges(xp, x, limits, 1)
    places = xp.minimum(((x - low) * bins / (high - low)).astype("int64"), bins - 1)
    places += bins * xp.arange(rows).reshape(low.shape)
    counts = xp.bincount(places[(x >= low) & (x <= high)], minlength=rows * bins)
    return counts.reshape(*x.shape[:-1], bins)


def _edges_kernel(xp: Any, x: Any, *, bins: int, limits: Limits) -> Any:
    low, high = _outer_edges(xp, x, limits if limits or x.size else (0.0, 1.0), 0.5)
    # Each edge is measured from the nearer end, so that both ends are exact.
    places, step = xp.arange(bins + 1.0), ((high - low) / bins).astype("float64")
    return xp.where(places < (bins + 1) // 2, low + step * places, high - step * (bins - places))


# Each row of `x` has a histogram of its own.
HISTC = Samplewise(
    "histc",
    rule=lambda x, bins, limits: x.new((*x.shape[:-1], bins)),
    kernel=_histc_kernel,
    may_fail=True,
)
BIN_EDGES = Samplewise(
    "bin_edges",
    rule=lambda x, bins, limits: x.new((*x.shape[:-1], bins + 1)),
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
    return HISTC(input.reshape(-1), bins=_check_bins("histc", input, bins), limits=limits)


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
        count = _check_bins("histogram", input, bins)
        edges = BIN_EDGES(input.reshape(-1), bins=count, limits=limits)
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
