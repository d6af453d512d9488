"""Counting the elements that fall into bins."""

from __future__ import annotations

import math
from typing import NamedTuple

from stridewise.eager.autograd.history import is_tracked
from stridewise.eager.capturing.symbols import as_index
from stridewise.eager.core import dtypes
from stridewise.eager.core.declare import operator
from stridewise.eager.core.dtypes import Kind
from stridewise.eager.core.primitive import Primitive
from stridewise.eager.hints import Any, Sequence, Tensor
from stridewise.eager.ops.copying.joins import stack
from stridewise.eager.ops.index.gathers import put
from stridewise.eager.ops.index.searching import searchsorted
from stridewise.eager.ops.pointwise.comparison import where
from stridewise.eager.ops.shared.promotion import upcast
from stridewise.eager.ops.shared.sizes import deciding_values, is_counted_first, is_evidently_below
from stridewise.eager.ops.shared.validation import (
    require,
    require_floating,
    require_same_dtype,
    unsupported_dtype,
)

MOST_BINS = 1 << 39  # More cannot be allocated.

Limits = tuple[float, ...] | None  # The least and the greatest.


def _count_bins(least: int, most: int, minlength: int) -> int:
    if least < 0:
        raise RuntimeError("bincount only supports 1-d non-negative integral inputs")
    if max(minlength, most) >= MOST_BINS:
        raise RuntimeError("bincount: can't allocate memory for so many bins")
    return max(minlength, most + 1)


def _bincount_kernel(xp: Any, x: Any, *weights: Any, minlength: int) -> Any:
    _count_bins(int(x.min(initial=0)), int(x.max(initial=0)), minlength)
    return xp.bincount(x, *weights, minlength=minlength)


BINCOUNT = Primitive("bincount", "x, *weights", rule=None, kernel=_bincount_kernel)


def _bincount(input: Tensor, *weights: Tensor, minlength: int) -> Tensor:
    """Compiled, it is a scatter. If `minlength` is known to be enough, no value is looked at."""
    if not is_counted_first(input) or any(map(is_tracked, weights)):
        return BINCOUNT(input, *weights, minlength=minlength)
    places, size = input.long(), _count_bins(0, -1, minlength)
    if not is_evidently_below(places, size):
        # Any values that `minlength` covers look the same, so a direct call serves them all.
        ends = stack([places.amin().clamp(max=0), places.amax().clamp(min=minlength - 1)])
        least, most = deciding_values(ends, "bincount")
        size = _count_bins(least, most, minlength)
        places = places.clamp(0, size - 1)  # It changes nothing, but spares a check.
    amounts = weights[0] if weights else places.new_ones(())
    return put(amounts.new_zeros(size), [places], amounts, True)


@operator(out=False)
def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """How often each of 0, 1, ... occurs, or the sum of its weights."""
    if input.dtype.kind is not Kind.INTEGER:
        raise unsupported_dtype("bincount", input.dtype)
    if input.ndim != 1 or minlength < 0:
        raise RuntimeError("bincount needs a vector of integers and a minlength of at least 0")
    if weights is None or not input.numel():
        return _bincount(input, minlength=as_index(minlength))
    if weights.shape != input.shape:
        raise RuntimeError("bincount: weights should be 1-d and have the same length as input")
    sums = _bincount(input, weights.double(), minlength=as_index(minlength))
    return sums.float() if weights.dtype is dtypes.float32 else sums


def _outer_edges(x: Tensor, limits: Limits, margin: float) -> tuple[Tensor, Tensor]:
    """For a vector, as vectors of one element. Edges that are equal move apart by the margin."""
    if limits or not x.numel():
        ends = list(limits or (0.0, 0.0))
        if not -math.inf < ends[0] <= ends[1] < math.inf:
            raise RuntimeError(f"the range {ends} of a histogram must be finite and ordered")
        low, high = (x.new_full((1,), end, dtype=dtypes.float64) for end in ends)
    else:
        low, high = (end.double() for end in x.detach().aminmax(dim=0, keepdim=True))
        require(low.isfinite() & high.isfinite(), "the range of a histogram must be finite")
    margins = (low == high).double() * margin
    return (low - margins).to(x.dtype), (high + margins).to(x.dtype)


def _histc_kernel(xp: Any, x: Any, low: Any, high: Any, *, bins: int) -> Any:
    rows = math.prod(x.shape[:-1])
    places = xp.minimum(((x - low) * bins / (high - low)).astype("int64"), bins - 1)
    places += bins * xp.arange(rows).reshape(low.shape)
    counts = xp.bincount(places[(x >= low) & (x <= high)], minlength=rows * bins)
    return counts.reshape(*x.shape[:-1], bins)


def _histc_decomposition(x: Tensor, low: Tensor, high: Tensor, bins: int) -> Tensor:
    is_inside, narrow = (x >= low) & (x <= high), dtypes.int32 if bins < 2**30 else dtypes.int64
    places = where(is_inside, (x - low) * bins / (high - low), 0).to(narrow).clamp(0, bins - 1)
    counts = x.new_zeros((*x.shape[:-1], bins), dtype=dtypes.int64)
    return counts.scatter_add(-1, places.long(), is_inside.long()).to(x.dtype)


# Each row of `x` has a histogram of its own.
HISTC = Primitive(
    "histc",
    "x, low, high",
    rule=lambda x, low, high, bins: x.new((*x.shape[:-1], bins)),
    kernel=_histc_kernel,
    decomposition=_histc_decomposition,
    batching="leading",
)


def _even_edges(x: Tensor, bins: int, limits: Limits) -> Tensor:
    low, high = _outer_edges(x, limits if limits or x.numel() else (0.0, 1.0), 0.5)
    # Each edge is measured from the nearer end, so that both ends are exact.
    places, step = x._new_arange(bins + 1), ((high - low) / bins).double()
    edges = where(places < (bins + 1) // 2, low + step * places, high - step * (bins - places))
    return edges.to(x.dtype)


def _check_bins(name: str, input: Tensor, bins: int) -> int:
    require_floating(name, input)
    if bins <= 0:
        raise RuntimeError(f"{name}(): bins must be > 0, but got {bins}")
    return as_index(bins)


@operator()
def histc(input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """Counts in equal bins from `min` to `max`; if those are equal, over the data's range."""
    limits = None if min == max else (float(min), float(max))
    bins, x = _check_bins("histc", input, bins), upcast(input.reshape(-1))
    return HISTC(x, *_outer_edges(x, limits, 1), bins=bins).to(input.dtype)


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
    edges = _edges("histogram", input, bins, range)
    if weight is not None and weight.shape != input.shape:
        raise RuntimeError("histogram(): weight must have the input's shape")
    return Histogram(_tally("histogram", [input], [edges], weight, density), edges)


class HistogramDD(NamedTuple):
    hist: Tensor
    bin_edges: tuple[Tensor, ...]


@operator(method=False, out=False)
def histogramdd(
    input: Tensor,
    bins: int | Sequence[int] | Sequence[Tensor],
    range: Sequence[float] | None = None,
    weight: Tensor | None = None,
    density: bool = False,
) -> HistogramDD:
    """`histogram` of points, whose coordinates lie along the last dimension."""
    if input.ndim < 2 or not input.size(-1):
        raise RuntimeError(f"histogramdd() needs points in rows, but got {list(input.shape)}")
    axes = input.unbind(-1)
    each_bins = [bins] * len(axes) if isinstance(bins, int) else bins
    if len(each_bins) != len(axes) or (range is not None and len(range) != 2 * len(axes)):
        raise RuntimeError(f"histogramdd(): bins and range must suit {len(axes)} coordinates")
    if weight is not None and weight.shape != axes[0].shape:
        raise RuntimeError("histogramdd(): weight must have one element for each point")
    edges = [
        _edges("histogramdd", x, each_bins[at], range and range[2 * at : 2 * at + 2])
        for at, x in enumerate(axes)
    ]
    return HistogramDD(_tally("histogramdd", axes, edges, weight, density), tuple(edges))


def _edges(name: str, x: Tensor, bins: Tensor | int, range: Sequence[float] | None) -> Tensor:
    if not isinstance(bins, Tensor):
        limits = None if range is None else tuple(map(float, range))
        return _even_edges(x.reshape(-1), _check_bins(name, x, bins), limits)
    if bins.ndim != 1 or bins.dtype is not x.dtype or range is not None:
        raise RuntimeError(f"{name}(): edges must be a vector of the input's dtype, with no range")
    _check_bins(name, x, len(bins) - 1)
    return bins.detach().clone()


def _tally(
    name: str, axes: Sequence[Tensor], edges: Sequence[Tensor], weight: Tensor | None, density: bool
) -> Tensor:
    first = axes[0]
    require_same_dtype(name, first, weight)
    # Two more bins, at the ends, take what is out of range.
    places = tuple(
        where(x == along[-1], len(along) - 1, searchsorted(along, x, right=True)).flatten()
        for x, along in zip(axes, edges)
    )
    amounts = first.new_ones(()) if weight is None else weight.detach().flatten()
    totals = first.new_zeros([len(along) + 1 for along in edges], dtype=dtypes.float64)
    hist = totals.index_put_(places, amounts.double(), accumulate=True)[(slice(1, -1),) * len(axes)]
    if density:
        hist = hist / hist.sum()
        for later, along in enumerate(reversed(edges)):
            hist = hist / along.diff().view(-1, *[1] * later)
    return hist.to(first.dtype, copy=True).contiguous()
