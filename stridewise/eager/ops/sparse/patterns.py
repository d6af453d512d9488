"""Where a sparse tensor's entries are. Direct calls watch this code, and trust `structure`."""

from __future__ import annotations

from typing import NamedTuple

from stridewise.eager.capturing import effects
from stridewise.eager.hints import Any, Layout, Sequence, Size, Tensor
from stridewise.eager.ops.sparse import caching, structure
from stridewise.eager.ops.sparse.caching import Parts, derived
from stridewise.eager.ops.sparse.structure import Grouping

COO = Layout.sparse_coo
BY_ROWS, BY_COLUMNS = (Layout.sparse_csr, Layout.sparse_bsr), (Layout.sparse_csc, Layout.sparse_bsc)
BLOCKED = Layout.sparse_bsr, Layout.sparse_bsc
TRANSPOSES = {COO: COO, **dict(zip(BY_ROWS + BY_COLUMNS, BY_COLUMNS + BY_ROWS))}


class Pattern(NamedTuple):
    """All of a sparse tensor but its values. Tensors share patterns, which never change.

    A transpose has the same parts and grid, so it finds what has been worked out from them.
    """

    layout: Layout
    shape: Size
    parts: Parts
    grid: Size
    block: tuple[int, ...] = ()
    is_transposed: bool = False  # The tensor has the grid's last two dimensions in reverse.
    is_coalesced: bool = True

    @property
    def rank(self) -> int:
        """How many dimensions are not dense."""
        return len(self.grid)

    @property
    def batch(self) -> tuple[int, ...]:
        """The leading dimensions of the parts and the values."""
        return () if self.layout is COO else tuple(self.grid[:-2])

    @property
    def dims(self) -> tuple[int, ...]:
        """The grid's dimension for each of the tensor's."""
        dims = tuple(range(self.rank))
        return swapped(dims, self.rank) if self.is_transposed else dims

    def changed(self, shape: Sequence[int] | None = None, parts: Parts | None = None) -> Pattern:
        """With other dense sizes, or with copies of the parts."""
        size = self.shape if shape is None else Size(shape)
        return Pattern(self.layout, size, parts or self.parts, *self[3:])

    def transposed(self) -> Pattern:
        """With the last two sparse dimensions exchanged."""
        layout, shape = TRANSPOSES[self.layout], Size(swapped(self.shape, self.rank))
        flags = not self.is_transposed, layout is not COO
        return Pattern(layout, shape, self.parts, self.grid, self.block[::-1], *flags)

    def is_evidently(self, other: Pattern) -> bool:
        """Whether the two have their entries in the same places, because they share indices."""
        if self.layout is not other.layout or self.is_transposed != other.is_transposed:
            return False
        is_alike = self.shape == other.shape and self.block == other.block
        return is_alike and self.parts[0] is other.parts[0] and self.parts[-1] is other.parts[-1]

    def check(self) -> None:
        derived(structure.check_bounds, self.parts, self.grid)

    def coordinates(self) -> Tensor:
        """Those of each entry, checked: a row for each dimension that is not dense."""
        if self.layout is not COO or self.is_transposed:
            return derived(structure.checked_coordinates, self.parts, self.grid, self.dims)
        self.check()
        return self.parts[0]

    def merged(self, dims: Sequence[int]) -> tuple[Tensor, Grouping]:
        """The distinct coordinates along some dimensions, and the entries that have each."""
        stored = tuple([self.dims[dim] for dim in dims])
        return derived(structure.merged, self.parts, self.grid, stored)

    def keys(self) -> tuple[Tensor, Tensor]:
        """The row and the column of each entry, with any batches along a diagonal."""
        first, second = derived(structure.matrix_keys, self.parts, self.grid)
        return (second, first) if self.is_transposed else (first, second)

    def grouping(self, axis: int) -> Grouping:
        """The entries by those rows, or with an `axis` of 1, by those columns."""
        stored = 1 - axis if self.is_transposed else axis
        is_as_stored = self.layout is not COO and stored == 0 and not (self.batch or self.block)
        if is_as_stored and self._is_shared_with_numpy():
            return Grouping(self.parts[0], None, self.parts[1], is_checked=False)
        return derived(structure.matrix_grouping, self.parts, self.grid, stored)

    def _is_shared_with_numpy(self) -> bool:
        is_settled = caching.are_settled(self.parts)
        return is_settled and effects.guarded(_is_shared_and_was_valid, self.grid, *self.parts)


def _is_shared_and_was_valid(grid: Size, *parts: Tensor) -> bool:
    """Such indices are read where they are, which is cheaper than to learn if they changed."""
    if caching.is_watched(parts) or not parts[0].is_cpu:
        return False
    return bool(caching.looked_up(structure.check_bounds, grid, (), False, *parts))


def swapped(items: Sequence[Any], end: int) -> tuple[Any, ...]:
    """With the two items before `end` exchanged."""
    return *items[: end - 2], items[end - 1], items[end - 2], *items[end:]


def coo_pattern(indices: Tensor, shape: Sequence[int], is_coalesced: bool) -> Pattern:
    rank, size = int(indices.shape[0]), Size(shape)
    is_coalesced = is_coalesced or indices.shape[1] < 2
    return Pattern(COO, size, (indices,), size[:rank], (), False, is_coalesced)


def compressed_pattern(
    layout: Layout, shape: Sequence[int], starts: Tensor, others: Tensor, block: Sequence[int]
) -> Pattern:
    rank, is_transposed = int(starts.ndim) + 1, layout in BY_COLUMNS
    height, width = block or (1, 1)
    grid = *shape[: rank - 2], shape[rank - 2] // height, shape[rank - 1] // width
    stored = Size(swapped(grid, rank) if is_transposed else grid)
    return Pattern(layout, Size(shape), (starts, others), stored, tuple(block), is_transposed)
