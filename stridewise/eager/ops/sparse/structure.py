"""What follows from a sparse tensor's indices: checks, coordinates, and groups of entries.

The indices are *parts*: a matrix of coordinates, or the starts of rows and the entries' columns.
The *grid* is the shape that they index, batches included. It counts blocks, not elements.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from stridewise.eager.capturing.trust import trusted
from stridewise.eager.core import dtypes
from stridewise.eager.core.layout import contiguous_strides
from stridewise.eager.core.state import local
from stridewise.eager.hints import Sequence, Size, Tensor
from stridewise.eager.ops.copying.joins import cat, stack
from stridewise.eager.ops.index.gathers import unravel_index
from stridewise.eager.ops.index.searching import searchsorted
from stridewise.eager.ops.shared.validation import Range, require
from stridewise.eager.ops.sparse.caching import Parts

NARROW = 2**31  # Below this, what kernels read is int32, which saves them a third of their reads.
MANY_ROWS = 1 << 14  # With fewer, indices stay in the cache, so bands are not worth finding ahead.
LONGEST_RUN = 1 << 14


class Grouping(NamedTuple):
    """The entries, sorted into groups: by their rows, say. What is not needed is None."""

    starts: Tensor | None = None  # Where each group begins among the sorted entries, and the end.
    order: Tensor | None = None  # Which entry each of those is. None if they are stored so.
    others: Tensor | None = None  # In a matrix, the other coordinate of each of those.
    keys: Tensor | None = None  # The group of each entry, as they are stored.
    runs: Tensor | None = None  # For each group, how many from it on are known to be a band.
    is_checked: bool = True  # If not, NumPy shares `starts` and `others`, so kernels check them.


@trusted
def check_bounds(parts: Parts, grid: Size) -> bool:
    """Raise unless every index leads into the grid."""
    if len(parts) == 1:
        for dim, size in enumerate(grid):
            _require_below(parts[0][dim], size, f"dimension {dim}")
        return True
    starts, others = parts
    rule = "the compressed indices of a sparse tensor must"
    require(starts[..., 0] == 0, f"{rule} start at 0")
    require(starts[..., -1] == others.shape[-1], f"{rule} end at the number of entries")
    require(starts[..., 1:] >= starts[..., :-1], f"{rule} never decrease")
    _require_below(others, grid[-1], "the plain dimension")
    return True


def _require_below(indices: Tensor, size: int, where: str) -> None:
    message = f"a sparse tensor has the index {{}} in {where}, whose size is {size}"
    Range(0, size - 1, RuntimeError, message).enforce(indices)


@trusted
def check_order(parts: Parts, grid: Size) -> bool:
    """Raise unless the entries are sorted, and no two are in one place."""
    check_bounds(parts, grid)
    keys = flat_positions(coordinates(parts, grid), grid)
    subject = "a coalesced tensor" if len(parts) == 1 else "each compressed row or column"
    require(keys[1:] > keys[:-1], f"the indices of {subject} must be sorted and distinct")
    return True


@trusted
def coordinates(parts: Parts, grid: Size) -> Tensor:
    """A row for each dimension of the grid, and a column for each entry of every batch."""
    if len(parts) == 1:
        return parts[0]
    starts, others = _joined_starts(*parts), parts[1].reshape(-1).long()
    rows = _keys_of(starts, others.shape[0])
    outer = unravel_index(rows, [max(size, 1) for size in grid[:-1]]) if grid[2:] else [rows]
    return stack([*outer, others])


@trusted
def checked_coordinates(parts: Parts, grid: Size, dims: tuple[int, ...]) -> Tensor:
    """Those rows of the `coordinates`, in a new tensor."""
    check_bounds(parts, grid)
    stored = coordinates(parts, grid)
    return stack([stored[dim] for dim in dims])


@trusted
def compressed_parts(parts: Parts, grid: Size) -> Parts:
    """From coordinates that are sorted and distinct."""
    (indices,), batch, lines = parts, grid[:-2], grid[-2]
    batches = math.prod(batch)
    count, firsts = indices.shape[1] // max(batches, 1), indices._new_arange(batches)[:, None]
    keys = flat_positions(indices[:-1], grid[:-1])
    starts = searchsorted(keys, firsts * lines + indices._new_arange(lines + 1)) - firsts * count
    if batch:
        is_even = (starts[:, 0] == 0) & (starts[:, -1] == count)
        require(is_even, "Expect the same number of specified elements per batch")
    return starts.view(*batch, lines + 1), indices[-1].reshape(*batch, count).clone()


@trusted
def converted(parts: Parts, grid: Size, dtype: dtypes.DType) -> Parts:
    return tuple([part.to(dtype, copy=True) for part in parts])


def _joined_starts(starts: Tensor, others: Tensor) -> Tensor:
    """Those of one matrix, with the rows of every batch."""
    if starts.ndim == 1:
        return starts
    batches, count = math.prod(starts.shape[:-1]), others.shape[-1]
    offsets = starts._new_arange(batches + 1) * count
    firsts = starts.flatten(0, -2)[:, :-1] + offsets[:-1, None]
    return cat([firsts.reshape(-1), offsets[-1:]])


def _keys_of(starts: Tensor, count: int) -> Tensor:
    marks, inner = starts.new_zeros(count + 1, dtype=dtypes.int64), starts[1:-1]
    return marks.index_add(0, inner, marks.new_ones(()).expand(inner.shape))[:-1].cumsum(0)


@trusted
def flat_positions(indices: Tensor, grid: Sequence[int]) -> Tensor:
    """Where each entry would be in a contiguous tensor."""
    positions = indices.new_zeros(indices.shape[1])
    for dim, stride in enumerate(contiguous_strides(tuple(grid))):
        positions = positions + indices[dim] * stride
    return positions


def _narrowed(indices: Tensor, *limits: int) -> Tensor:
    return indices.to(dtypes.int32 if max(limits) < NARROW else dtypes.int64, copy=True)


def _can_look_at(indices: Tensor) -> bool:
    return local.state.recorder is None and local.state.level is None and not indices.is_meta


def _sorting_order(keys: Tensor) -> Tensor | None:
    """None if they are sorted, and seeing that breaks no graph."""
    is_sorted = _can_look_at(keys) and (keys[1:] >= keys[:-1]).all()
    return None if is_sorted else keys.argsort(stable=True)


def _matrix_sizes(grid: Size) -> list[int]:
    return [math.prod(grid[:-2]) * size for size in grid[-2:]]


@trusted
def matrix_keys(parts: Parts, grid: Size) -> tuple[Tensor, Tensor]:
    """Each entry's row and column in one matrix, along whose diagonal the batches lie."""
    check_bounds(parts, grid)
    indices, limit = coordinates(parts, grid), max(_matrix_sizes(grid))
    rows, columns = indices[-2], indices[-1]
    if grid[2:]:
        batch = flat_positions(indices[:-2], grid[:-2])
        rows, columns = batch * grid[-2] + rows, batch * grid[-1] + columns
    return _narrowed(rows, limit), _narrowed(columns, limit)


@trusted
def matrix_grouping(parts: Parts, grid: Size, axis: int) -> Grouping:
    """The entries by their rows in that matrix, or with an `axis` of 1, by their columns."""
    sizes = _matrix_sizes(grid)
    if len(parts) == 2 and axis == 0 and not grid[2:]:
        check_bounds(parts, grid)
        starts, others, order = *parts, None
    else:
        both = matrix_keys(parts, grid)
        keys, others = both[axis], both[1 - axis]
        if (order := _sorting_order(keys)) is not None:
            keys, others = keys[order], others[order]
        starts = searchsorted(keys, keys._new_arange(sizes[axis] + 1))
    limits = *sizes, others.shape[0]
    order = None if order is None else _narrowed(order, *limits)
    starts, others = _narrowed(starts, *limits), _narrowed(others, *limits)
    runs = _runs(starts, others) if sizes[axis] >= MANY_ROWS and _can_look_at(starts) else None
    return Grouping(starts, order, others, runs=runs)


def _runs(starts: Tensor, others: Tensor) -> Tensor:
    """In a *band*, each row has the columns of the one before, plus one.

    A kernel that is told so reads only the first row's. Only rows of the usual length count.
    """
    rows, count = starts.shape[0] - 1, others.shape[0]
    length = -(-count // rows)
    is_usual = starts.diff() == length
    if not length or is_usual.sum() < rows // 2:
        return starts.new_zeros(rows, dtype=dtypes.int16)
    breaks = (others[length:] - others[:-length] != 1).cumsum(0, dtype=starts.dtype)
    before = cat([breaks.new_zeros(1), breaks])[starts[:-1].clamp(max=count - length)]
    goes_on = is_usual[:-1] & is_usual[1:] & (before.diff() == 0)
    numbers = starts._new_arange(rows)
    ends = numbers.masked_fill(cat([goes_on, goes_on.new_zeros(1)]), rows)
    lasts = ends.flip(0).cummin(0).values.flip(0)
    return (lasts - numbers + 1).clamp(max=LONGEST_RUN).to(dtypes.int16)


@trusted
def united(coordinates: Parts, grid: Size) -> tuple[Tensor, Grouping]:
    """What `merged` gives for the entries of several tensors, one after the other."""
    return merged((cat(coordinates, 1),), grid, tuple(range(len(grid))))


@trusted
def merged(parts: Parts, grid: Size, dims: tuple[int, ...]) -> tuple[Tensor, Grouping]:
    """The distinct coordinates along some dimensions, sorted, and the entries that have each."""
    check_bounds(parts, grid)
    whole = coordinates(parts, grid)
    indices, count = stack([whole[dim] for dim in dims]) if dims else whole[:0], whole.shape[1]
    positions = flat_positions(indices, [grid[dim] for dim in dims])
    if (order := _sorting_order(positions)) is not None:
        positions = positions[order]
    is_first = cat([positions[:1] == positions[:1], positions[1:] != positions[:-1]])
    firsts, keys = is_first.nonzero()[:, 0], is_first.cumsum(0) - 1
    distinct = indices.index_select(1, firsts if order is None else order[firsts])
    if order is not None:
        keys, order = keys.index_copy(0, order, keys), _narrowed(order, count)
    starts = _narrowed(cat([firsts, firsts.new_full((1,), count)]), count)
    return distinct, Grouping(starts, order, keys=_narrowed(keys, count))
