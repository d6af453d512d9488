"""Differentiating one stretch of the tape by itself: the nodes of one compiled call."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from stridewise.eager.autograd.formulas import PrimitiveBackward
from stridewise.eager.autograd.nodes import Edge, Leaf, Node
from stridewise.eager.autograd.regions import CopyBackwards, CopySlices, RegionBackward
from stridewise.eager.autograd.saved import PackedTensor
from stridewise.eager.autograd.sums import GradientSum
from stridewise.eager.core.tensor import Tensor


def is_formula(node: Node) -> bool:
    """Whether differentiating the node runs nothing but our own tensor operations."""
    if isinstance(node, PrimitiveBackward):
        return PackedTensor not in map(type, (*(node.operands or {}).values(), *node.results))
    return isinstance(node, (RegionBackward, CopyBackwards, CopySlices))


def nodes_in_scope(edges: Iterable[Edge], scope: object) -> list[Node]:
    """The nodes with this scope that the edges lead to, newest first."""
    found: set[Node] = set()
    waiting = [node for node, _ in edges]
    while waiting:
        node = waiting.pop()
        if node.scope is scope and node not in found and not isinstance(node, Leaf):
            found.add(node)
            waiting += [edge[0] for edge in node.edges if edge]
    return sorted(found, key=lambda node: -node.tick)


def pieces(nodes: Sequence[Node], ends: set[Node]) -> list[list[Node]]:
    """Divide nodes, given newest first, by which of the ends depend on them.

    So each end is the last of a piece. Pieces, and the nodes in them, come oldest first.
    """
    bits = {end: 1 << at for at, end in enumerate(filter(ends.__contains__, nodes[::-1]))}
    dependants = {node: bits.get(node, 0) for node in nodes}
    found: dict[int, list[Node]] = {}
    for node in nodes:
        found.setdefault(dependants[node], []).append(node)
        for edge in node.edges:
            if edge and edge[0] in dependants:
                dependants[edge[0]] |= dependants[node]
    # By the oldest end that needs each, so that the ends keep their order, as hooks can tell.
    in_order = sorted(found, key=lambda key: (key & -key, -key.bit_count()))
    return [found[key][::-1] for key in in_order]


def differentiate(
    nodes: Sequence[Node], seeds: Iterable[tuple[Edge, Tensor]], wanted: Callable[[Edge], bool]
) -> dict[Edge, Tensor | None]:
    """The gradients that leave the nodes by the wanted edges. No hook runs; nothing is freed."""
    useful: set[Node] = set()
    inside = set(nodes)

    def is_useful(edge: Edge | None) -> bool:
        return edge is not None and (edge[0] in useful if edge[0] in inside else wanted(edge))

    for node in reversed(nodes):
        if any(map(is_useful, node.edges)):
            useful.add(node)
    sums: dict[Edge, GradientSum] = {}

    def sum_at(edge: Edge) -> GradientSum:
        return sums.setdefault(edge, GradientSum(edge[0].result_specs[edge[1]]))

    for edge, gradient in seeds:
        sum_at(edge).add(gradient)
    for node in nodes:
        incoming = [sum_at((node, at)) for at in range(len(node.result_specs))]
        for at in range(len(incoming)):
            del sums[node, at]
        if node in useful:
            node.propagate(
                incoming, [sum_at(e) if e and is_useful(e) else None for e in node.edges]
            )
    return {edge: total.value for edge, total in sums.items()}
