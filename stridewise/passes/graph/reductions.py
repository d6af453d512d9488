"""Give reductions a shape that runs well: unroll the tiny ones, and split the long ones.

How a reduction is split depends only on shapes, so no result depends on the number of threads.
"""

from __future__ import annotations

import functools

from stridewise.eager.core.dtypes import Number
from stridewise.ir import index_maps, symbolic
from stridewise.ir.graph import Graph, Node, rewrite
from stridewise.ir.ops import OPERATIONS, Kind, of_kind
from stridewise.ir.symbolic import Index, hint
from stridewise.passes.graph.simplify import simplify_view, view

TINY = 4  # A dimension up to this size is unrolled, not looped over.
FEW_ROWS = 8  # With fewer results than this, the threads must share each one.
FEW_ROWS_ON_A_GPU = 256  # There a row is one block's work, and a hundred or two run at once.
ROW_BLOCK = 8192  # A split along memory gives pieces of about so many elements.
COLUMN_BLOCK = 128  # A split across memory gives pieces of about so many rows.


def has_reductions(graph: Graph) -> bool:
    return any(node.operation.kind is Kind.REDUCTION for node in graph.nodes)


def reshape_reductions(graph: Graph, few_rows: int = FEW_ROWS) -> Graph:
    def reshape(new: Graph, node: Node, inputs: list[Node]) -> Node:
        return _reduce(new, node.op, inputs[0], node.attrs["dims"], few_rows)

    rules = dict.fromkeys(of_kind(Kind.REDUCTION), reshape)
    return rewrite(graph, {**rules, "view": simplify_view})


def split_among_blocks(graph: Graph) -> Graph:
    """For a GPU, which has work for many more rows at once."""
    return reshape_reductions(graph, FEW_ROWS_ON_A_GPU)


def _reduce(graph: Graph, op: str, source: Node, dims: tuple[int, ...], few_rows: int) -> Node:
    dims = tuple(dim for dim in source.order if dim in dims)  # Outermost first.
    length = symbolic.product([source.shape[dim] for dim in dims])
    if isinstance(length, int) and length <= TINY:
        return _unrolled(graph, op, source, dims)
    block = _block_length(source, dims, hint(length), few_rows)
    if block is None:
        return graph.reduce(op, source, sorted(dims))
    # Cut the outermost dimensions off, and into the first one that does not fit a block.
    inner, cut = 1, len(dims) - 1
    while inner * hint(source.shape[dims[cut]]) <= block:
        inner, cut = inner * hint(source.shape[dims[cut]]), cut - 1
    dim = dims[cut]
    pieces = _in_pieces_of(graph, op, source, dim, block // inner)
    within = [dim + 1] + [each + (each > dim) for each in dims[cut + 1 :]]
    partial = graph.reduce(op, pieces, sorted(within))
    merged = graph.reshape(partial, partial.shape[: dim + 1] + partial.shape[dim + 2 :])
    return _reduce(graph, op, merged, dims, few_rows)


def _block_length(source: Node, dims: tuple[int, ...], length: int, few_rows: int) -> int | None:
    """How many elements each partial result should combine; None to leave the reduction whole."""
    looped = [dim for dim in source.order if hint(source.shape[dim]) > TINY]
    if looped and looped[-1] not in dims:
        return COLUMN_BLOCK if length > 2 * COLUMN_BLOCK else None
    rows = hint(source.numel) // length
    return ROW_BLOCK if rows < few_rows and length > 8 * ROW_BLOCK else None


def _unrolled(graph: Graph, op: str, source: Node, dims: tuple[int, ...]) -> Node:
    combine = functools.partial(graph.elementwise, OPERATIONS[op].combiner)
    for dim in dims:
        shape = (*source.shape[:dim], 1, *source.shape[dim + 1 :])
        at = index_maps.coordinates(shape)
        slices = [
            view(graph, source, shape, (*at[:dim], position, *at[dim + 1 :]))
            for position in range(hint(source.shape[dim]))
        ]
        source = functools.reduce(combine, slices)
    if op == "sum" and source.dtype.is_floating_point:  # A sum starts from 0.0, so is never -0.0.
        return graph.elementwise("add", source, graph.constant(0.0, source.shape, source.dtype))
    return graph.add("convert", [source], source.shape, source.dtype)


def _in_pieces_of(graph: Graph, op: str, source: Node, dim: int, about: int) -> Node:
    """View a dimension as (pieces, length), padding it if no good length divides it."""
    size = source.shape[dim]
    divisors = (n for n in range(about, about // 2, -1) if isinstance(size, int) and size % n == 0)
    length = next(divisors, about)
    identity = OPERATIONS[op].identity(source.dtype)
    return in_pieces(graph, source, dim, symbolic.ceiling(size, length), length, identity)


def in_pieces(
    graph: Graph, source: Node, dim: int, count: Index, length: Index, fill: Number
) -> Node:
    """View a dimension as (count, length). What that has beyond its end is `fill`."""
    if count * length != source.shape[dim]:
        shape = (*source.shape[:dim], count * length, *source.shape[dim + 1 :])
        padding = graph.constant(fill, shape, source.dtype, source.order)
        source = graph.like(
            padding, "update", [padding, source], map=index_maps.coordinates(source.shape)
        )
    shape = (*source.shape[:dim], count, length, *source.shape[dim + 1 :])
    at = index_maps.coordinates(shape)
    return graph.view(source, shape, (*at[:dim], at[dim] * length + at[dim + 1], *at[dim + 2 :]))
