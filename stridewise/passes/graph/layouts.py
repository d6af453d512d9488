"""Let a layout that suits one operation spread to those that follow it.

Views are index maps by now, so they mean the same however their source lies. Only what leaves
the graph, or goes to an eager kernel, needs the layout that it has in eager mode.
"""

from __future__ import annotations

from stridewise.ir.graph import Graph, Node
from stridewise.ir.index_maps import Order
from stridewise.ir.ops import Kind
from stridewise.ir.symbolic import hint
from stridewise.passes.graph.products import is_generated
from stridewise.passes.graph.simplify import simplify_view


class Layouts:
    """Goes along with one rewrite of a graph."""

    def __init__(self, graph: Graph) -> None:
        self._fixed = graph.versions_of_inputs()
        self._moved: set[Node] = set()  # The new nodes whose layout is worth following.

    def moved(self, node: Node) -> Node:
        self._moved.add(node)
        return node

    def following(self, graph: Graph, node: Node, inputs: list[Node]) -> Node | None:
        """A node in the layout of its moved inputs; None if it keeps its own."""
        leaders = [each for each in inputs if each in self._moved]
        if not leaders or node in self._fixed:
            return None
        operation = node.operation
        if operation.is_view:
            follower = simplify_view(graph, node, inputs)
            is_broadcast = hint(follower.numel) > 4 * hint(inputs[0].numel)
            return follower if is_broadcast else self.moved(follower)
        if operation.kind is Kind.OPAQUE and not is_generated(node):
            pairs = zip(node.inputs, inputs)
            restored = [graph.like(old, "convert", [x]) if x in leaders else x for old, x in pairs]
            return graph.rebuilt(node, restored)
        can_follow = operation.kind in (Kind.ELEMENTWISE, Kind.WRITE) and not operation.is_in_place
        if can_follow and (order := _order(node, leaders[0])):
            return self.moved(
                graph.add(node.op, inputs, node.shape, node.dtype, order, **node.attrs)
            )
        return None


def _order(node: Node, leader: Node) -> Order | None:
    """The leader's order, if the node has the same dimensions."""
    is_alike = len(leader.shape) == len(node.shape) and set(leader.order) == set(node.order)
    return leader.order if is_alike else None
