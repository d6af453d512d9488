"""Looking up rows of a table whose gradient is sparse, and so costs only those rows."""

from __future__ import annotations

import operator

from stridewise.eager.autograd.history import is_tracked
from stridewise.eager.core.declare import method
from stridewise.eager.core.primitive import Primitive
from stridewise.eager.core.spec import Spec
from stridewise.eager.core.state import local
from stridewise.eager.hints import Any, Sequence, Tensor
from stridewise.eager.ops.copying.joins import stack
from stridewise.eager.ops.index.gathers import Bounds, broadcast_indices
from stridewise.eager.ops.index.searching import searchsorted
from stridewise.eager.ops.sparse.structure import flat_positions
from stridewise.eager.ops.sparse.tensor import coo


def _sparse_gradient(
    grad: Tensor, table_spec: Spec, indices: list[Tensor], padding: int | None
) -> Tensor:
    shape = [operator.index(size) for size in table_spec.shape]  # A pattern holds no symbols.
    places = stack([index.reshape(-1) for index in indices])
    values = grad.reshape(places.shape[1], *table_spec.shape[len(indices) :])
    if padding is None:
        return coo(places, values.clone(), shape, False)
    kept = (places[0] != padding).nonzero()[:, 0]
    return coo(places.index_select(1, kept), values[kept], shape, False)


# A copy of rows that were picked off the tape.
PICKED = Primitive(
    "sparse_lookup",
    "rows, table, *indices",
    rule=lambda rows, table, *indices, padding: rows.new(),
    kernel=lambda xp, rows, table, *indices, padding: rows,
    decomposition=lambda rows, table, *indices, padding: rows.clone(),
    derivatives={"table": _sparse_gradient},
    batching="loop",
)


def takes_sparse_gradient(table: Tensor) -> bool:
    """Only a leaf does. The derivatives of operators, and transforms, need dense ones."""
    return is_tracked(table) and table.is_leaf and local.state.level is None


@method
def _picked_from(
    input: Tensor, table: Tensor, indices: Sequence[Tensor], padding: int | None = None
) -> Tensor:
    """The input, which is `table[indices]`, with a history that gives a sparse gradient."""
    if not (takes_sparse_gradient(table) and table.ndim):
        return input
    widened = broadcast_indices(indices, Bounds.INDEX_ERROR)
    return PICKED(input.detach(), table, *widened, padding=padding)


def touched(gradient: Any) -> tuple[tuple[Tensor, ...], Tensor]:
    """An index of the rows that a COO gradient has, and the whole gradient of each.

    A row comes once for each of its duplicates. Unlike `coalesce`, that breaks no graph.
    """
    indices, values = gradient._pattern.coordinates(), gradient._entries
    grid, count = gradient._pattern.shape[: indices.shape[0]], values.shape[0]
    if count and not gradient._pattern.is_coalesced:
        positions = flat_positions(indices, grid)
        firsts = searchsorted(positions.sort().values, positions).clamp(0, count - 1)
        values = values.new_zeros(values.shape).index_add(0, firsts, values)[firsts]
    # They have been checked. Clamping proves it to the compiler.
    return tuple([indices[dim].clamp(0, size - 1) for dim, size in enumerate(grid)]), values
