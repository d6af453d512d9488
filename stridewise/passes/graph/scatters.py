"""Give threads a copy each of a small target that many updates collide in, as a histogram's do.

The number of copies follows from shapes alone, so no result depends on the number of threads.
"""

from __future__ import annotations

import dataclasses

from stridewise.eager.core import dtypes
from stridewise.ir import index_maps, symbolic
from stridewise.ir.graph import Graph, Node, rewrite
from stridewise.ir.ops import OPERATIONS, SCATTERS
from stridewise.ir.symbolic import hint
from stridewise.passes.graph.reductions import in_pieces
from stridewise.passes.graph.simplify import view

MOST_COPIES = 16
LEAST_UPDATES = 1 << 14  # For one copy.
# Each of its elements is filled and combined in vectors, which must cost little beside its updates.
SCALARS_PER_ELEMENT, VECTORS_PER_ELEMENT = 2, 16
WIDE = 16  # Slices from this size on are updated in vectors.


def has_crowded_scatters(graph: Graph) -> bool:
    return any(node.operation.reduction and _copies(node) > 1 for node in graph.nodes)


def privatise_scatters(graph: Graph) -> Graph:
    return rewrite(graph, dict.fromkeys(SCATTERS, _privatised))


def _copies(scatter: Node) -> int:
    _, values, *indices = scatter.inputs
    # A position among the indices makes rows that threads can share as they are.
    has_rows = any("index" in index.origin.attrs for index in indices[:-1])
    if not scatter.attrs["accumulate"] or has_rows or scatter.dtype in dtypes.HALVES:
        return 1
    is_wide = hint(values.numel) >= WIDE * hint(indices[0].numel) or _are_broadcast(indices)
    per_element = VECTORS_PER_ELEMENT if is_wide else SCALARS_PER_ELEMENT
    least = max(LEAST_UPDATES, per_element * hint(symbolic.product(scatter.viewed)))
    longest = max(map(hint, indices[0].shape), default=1)
    count = min(hint(values.numel) // least, longest // 16, MOST_COPIES)
    return 1 << max(count.bit_length() - 1, 0)


def _are_broadcast(indices: list[Node]) -> bool:
    """As those of `scatter_add` are, where it stands for `index_add`."""
    return all(hint(each.numel) >= WIDE * hint(each.origin.numel) for each in indices)


def _privatised(graph: Graph, node: Node, inputs: list[Node]) -> Node | None:
    if (count := _copies(dataclasses.replace(node, inputs=tuple(inputs)))) == 1:
        return None
    (target, values, *indices), shape = inputs, node.viewed
    operation = OPERATIONS[node.operation.reduction]
    # Unlike 0.0, this leaves an element that is -0.0 as it is.
    is_float_sum = operation.combiner == "add" and node.dtype.is_floating_point
    identity = -0.0 if is_float_sum else operation.identity(node.dtype)
    dim = next(dim for dim, size in enumerate(indices[0].shape) if hint(size) >= 16 * count)
    length = symbolic.ceiling(values.shape[dim], count)
    values = in_pieces(graph, values, dim, count, length, identity)
    indices = [in_pieces(graph, index, dim, count, length, 0) for index in indices]
    pieces = indices[0].shape
    piece = graph.add("iota", (), pieces, dtypes.int64, index=index_maps.coordinates(pieces)[dim])
    blank = graph.constant(identity, (count, *shape), node.dtype)
    copies = graph.scatter(blank, [values, piece, *indices], blank.order, True, node.op)
    total = view(graph, target, shape, node.attrs["map"])
    for number in range(count):
        copy = view(graph, copies, shape, (number, *index_maps.coordinates(shape)))
        total = graph.elementwise(operation.combiner, total, copy)
    return graph.like(node, "update", [target, total], map=node.attrs["map"])
