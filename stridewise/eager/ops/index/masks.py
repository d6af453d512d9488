"""Finding and moving the elements that a mask chooses."""

from __future__ import annotations

from typing import overload

from stridewise.eager.core import dtypes
from stridewise.eager.core.declare import operator
from stridewise.eager.core.primitive import Primitive
from stridewise.eager.hints import Any, Literal, Tensor
from stridewise.eager.ops.aliasing.reshaping import broadcast_tensors
from stridewise.eager.ops.copying.joins import cat, stack
from stridewise.eager.ops.index.gathers import pick, unravelled
from stridewise.eager.ops.pointwise.comparison import where
from stridewise.eager.ops.shared.sizes import deciding_size, is_counted_first
from stridewise.eager.ops.shared.validation import require, require_same_dtype


def _nonzero_kernel(xp: Any, x: Any) -> Any:
    """The coordinates of the elements, a row for each dimension."""
    flat = xp.flatnonzero(x if x.dtype == bool else x != 0)
    if x.ndim < 2:
        return flat[None][: x.ndim]
    rows = xp.empty((x.ndim, len(flat)), "int64")
    for dim in range(x.ndim - 1, 0, -1):
        outer = flat // max(x.shape[dim], 1)
        xp.subtract(flat, outer * x.shape[dim], out=rows[dim])
        flat = outer
    rows[0] = flat
    return rows


NONZERO = Primitive("nonzero", "x", rule=None, kernel=_nonzero_kernel)


def _true_positions_kernel(xp: Any, mask: Any, *, size: int) -> Any:
    found, positions = xp.flatnonzero(mask)[:size], xp.zeros(size, "int64")
    positions[: len(found)] = found
    return positions


# The first `size` positions at which a boolean vector holds. If they are too few, zeros follow.
TRUE_POSITIONS = Primitive(
    "true_positions",
    "mask",
    rule=lambda mask, size: mask.new((size,), dtypes.int64),
    kernel=_true_positions_kernel,
    bounds=lambda mask, size: (0, mask.shape[0] - 1),
    batching="loop",
)


def _flat_mask(input: Tensor) -> Tensor:
    return (input if input.dtype is dtypes.bool_ else input != 0).reshape(-1)


def _counted_coordinates(input: Tensor) -> list[Tensor]:
    mask = _flat_mask(input)
    count = deciding_size(mask.sum(), "nonzero")
    return unravelled(TRUE_POSITIONS(mask, size=count), input.shape)


@overload
def nonzero(input: Tensor, *, as_tuple: Literal[False] = False) -> Tensor: ...
@overload
def nonzero(input: Tensor, *, as_tuple: Literal[True]) -> tuple[Tensor, ...]: ...
@operator()
def nonzero(input: Tensor, *, as_tuple: bool = False) -> Any:
    """The coordinates of the elements that are not zero: a row each, or a vector a dimension."""
    if input.ndim and is_counted_first(input):
        coordinates = _counted_coordinates(input)
        return tuple(coordinates) if as_tuple else stack(coordinates).t()
    if as_tuple:
        return NONZERO(input if input.ndim else input.view(1)).unbind()
    return NONZERO(input).t()


@operator(out=False)
def argwhere(input: Tensor) -> Tensor:
    return nonzero(input)


@operator()
def nonzero_static(input: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    """As `nonzero`, cut or filled to `size` rows, so that no shape depends on values."""
    if size < 0:
        raise RuntimeError("nonzero_static: 'size' must be a non-negative integer")
    if not (input.ndim and input.numel()):
        return input.new_full((size, input.ndim), fill_value, dtype=dtypes.int64)
    mask = _flat_mask(input)
    found = stack(unravelled(TRUE_POSITIONS(mask, size=size), input.shape), 1)
    return where((input._new_arange(size) < mask.sum()).unsqueeze(1), found, fill_value)


def _broadcast_with_mask(name: str, input: Tensor, mask: Tensor) -> tuple[Tensor, ...]:
    if mask.dtype is not dtypes.bool_:
        raise RuntimeError(f"{name}() needs a bool mask, but got {mask.dtype.name}")
    return broadcast_tensors(input, mask)


@operator()
def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    """The elements where the mask holds, as a vector."""
    input, mask = _broadcast_with_mask("masked_select", input, mask)
    return input[mask] if input.ndim else input.view(1)[mask.view(1)]


@operator(inplace=True, out=False)
def masked_scatter(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """Replace the elements where the mask holds with the first ones of `source`, in order."""
    input, mask = _broadcast_with_mask("masked_scatter", input, mask)
    require_same_dtype("masked_scatter", input, source)
    require(mask.sum() <= source.numel(), "the mask chooses more elements than the source has")
    if not source.numel():  # It is still an operand, so that what led to it gets a gradient.
        return cat([input.reshape(-1), source.reshape(-1)]).view(input.shape)
    ranks = (mask.reshape(-1).cumsum(0) - 1).clamp(min=0).view(mask.shape)
    return where(mask, pick(source.reshape(-1), [ranks]), input).contiguous()
