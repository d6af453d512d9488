"""Reducing runs of neighbouring elements."""

from __future__ import annotations

import math

from stridewise.eager.core.declare import operator
from stridewise.eager.core.layout import with_size, wrap_dim
from stridewise.eager.hints import Tensor
from stridewise.eager.ops.copying.rearranging import constant_pad_nd
from stridewise.eager.ops.index.searching import searchsorted
from stridewise.eager.ops.pointwise.comparison import where
from stridewise.eager.ops.shared.promotion import upcast
from stridewise.eager.ops.shared.validation import require, require_floating, require_indices

# What `scatter_reduce` calls each, and its identity.
REDUCTIONS = {
    "sum": ("sum", 0),
    "mean": ("sum", 0),
    "prod": ("prod", 1),
    "max": ("amax", -math.inf),
    "min": ("amin", math.inf),
}


def _borders(lengths: Tensor | None, offsets: Tensor | None, size: int, unsafe: bool) -> Tensor:
    if offsets is not None:
        require_indices("segment_reduce", offsets)
        return offsets.long()
    if lengths is None:
        raise RuntimeError("segment_reduce() needs lengths or offsets")
    require_indices("segment_reduce", lengths)
    if not unsafe:
        require(lengths >= 0, "segment_reduce(): lengths must not be negative")
        require(lengths.sum(-1) == size, f"segment_reduce(): lengths must add up to {size}")
    return constant_pad_nd(lengths.cumsum(-1), [1, 0])


@operator(method=False, aliases=["_segment_reduce"])
def segment_reduce(
    data: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    indices: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: float | None = None,
) -> Tensor:
    """The "sum", "mean", "prod", "max" or "min" of each run along `axis`."""
    require_floating("segment_reduce", data)
    if reduce not in REDUCTIONS or indices is not None:
        raise RuntimeError(f"segment_reduce() takes one of {list(REDUCTIONS)}, and no indices")
    axis, (how, identity) = wrap_dim(axis, data.ndim), REDUCTIONS[reduce]
    borders = _borders(lengths, offsets, data.size(axis), unsafe)
    if borders.ndim != axis + 1 or borders.shape[:-1] != data.shape[:axis]:
        raise RuntimeError("segment_reduce(): axis must be the last dimension of the segments")
    trailing = (..., *[None] * (data.ndim - 1 - axis))
    positions = data._new_arange(data.size(axis)).expand(data.shape[: axis + 1])
    # Two more segments, at the ends, take what lies in none.
    segments = searchsorted(borders, positions, right=True)[trailing].expand(data.shape)
    x, count = upcast(data), borders.size(-1) - 1
    starts = x.new_full(
        with_size(x.shape, axis, count + 2), identity if initial is None else initial
    )
    result = starts.scatter_reduce(axis, segments, x, how).narrow(axis, 1, count)
    if reduce == "mean":
        sizes = borders.diff()[trailing]
        result = result / sizes.clamp(min=1)
        result = where(sizes > 0, result, math.nan) if initial is None else result
    return result.to(data.dtype).contiguous()
