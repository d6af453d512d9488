"""Turn strides into index maps.

The runtime describes a view by strides into flat memory. To compute a viewed element without
storing its source, a kernel needs the source's position, one index for each dimension.
"""

from __future__ import annotations

from stridewise.ir import index_maps
from stridewise.ir.graph import Graph, Node, rewrite
from stridewise.ir.index_maps import IndexMap, Shape


def map_views(graph: Graph) -> Graph:
    return rewrite(graph, _map_view)


def _map_view(graph: Graph, node: Node, inputs: list[Node]) -> Node | None:
    if node.op == "as_strided":
        return graph.view(inputs[0], node.shape, _index_map(node, node.shape))
    if node.op == "write":
        return graph.like(node, "update", inputs, map=_index_map(node, inputs[1].shape))
    return None


def _index_map(node: Node, shape: Shape) -> IndexMap:
    source = node.inputs[0]
    flat = index_maps.address(index_maps.coordinates(shape), node.attrs["strides"])
    return index_maps.position_at(flat + node.attrs["offset"], source.shape, source.order)
