"""Rematerialization: choose what the forward pass keeps. The backward pass recomputes the rest.

The tape says which values the backward pass will ask for. Any set of nodes that cuts them off
from what cannot be recomputed will do, so the cheapest is a minimum cut, with bytes as capacity.
"""

from __future__ import annotations

from collections.abc import Sequence

from stridewise.ir.graph import Graph, Node
from stridewise.ir.ops import Kind
from stridewise.ir.symbolic import hint
from stridewise.passes.attention.patterns import find_weights
from stridewise.passes.graph.reductions import TINY

SOURCE, SINK = -1, -2
NEVER = 1 << 60
LONG = 4  # With so many times more keys than a head is wide, scores are dearer kept than redone.
COSTLIEST = 100  # Random numbers and calls to the C library are not worth doing twice.


def nbytes(node: Node) -> int:
    return hint(node.numel) * node.dtype.itemsize


def choose_kept(graph: Graph, wanted: Sequence[Node], free: set[Node]) -> list[Node]:
    """The nodes to keep, from which `wanted` follow. Those in `free` are in memory anyway."""
    import networkx

    scores = _scores_of_long_attention(graph)
    costly = {node for node in graph.nodes if not _can_recompute(node)} - scores
    nodes = graph.behind(wanted, costly | free)
    number = {node: 2 * at for at, node in enumerate(nodes)}
    flow = networkx.DiGraph()
    flow.add_nodes_from((SOURCE, SINK))
    for node, entry in number.items():
        # A node is an edge from its entry to its exit. Cutting that edge means keeping the node.
        # The extra byte makes fewer tensors win a tie, and a view lose to its source.
        price = NEVER if node in scores else nbytes(node) + 1 + node.operation.is_view
        flow.add_edge(entry, entry + 1, capacity=0 if node in free else price)
        if node in free or node in costly:
            flow.add_edge(SOURCE, entry)
        else:
            flow.add_edges_from((number[each] + 1, entry) for each in node.inputs)
    flow.add_edges_from((number[node] + 1, SINK) for node in wanted)
    _, (forward, _) = networkx.minimum_cut(flow, SOURCE, SINK)
    cut = {node for node, entry in number.items() if entry in forward and entry + 1 not in forward}
    return [node for node in graph.behind(wanted, cut) if node in cut]


def recipe(graph: Graph, kept: Sequence[Node], wanted: Sequence[Node]) -> Graph:
    """The graph from the kept nodes to the wanted ones."""
    result = Graph()
    copies = {node: result.input(node.shape, node.dtype, node.order) for node in kept}
    result.include(graph.behind(wanted, set(kept)), copies)
    result.outputs = [(copies[node], node.order) for node in wanted]
    return result


def _scores_of_long_attention(graph: Graph) -> set[Node]:
    """Recomputed from queries and keys, they show the backward pass that it is attention's."""
    return {
        node
        for found in find_weights(graph)
        if hint(found.weights.shape[-1]) >= LONG * hint(found.query.shape[-1])
        for node in found.inside
    }


def _can_recompute(node: Node) -> bool:
    if node.operation.kind is Kind.REDUCTION:  # Its result is small, and computing it reads much.
        return hint(node.inputs[0].numel) <= TINY * hint(node.numel)
    return not node.operation.is_in_memory and node.operation.cost <= COSTLIEST
