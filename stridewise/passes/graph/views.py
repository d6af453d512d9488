"""Turn strides into index maps.

The runtime describes a view by strides into flat memory. To compute a viewed element without
storing its source, a kernel needs the source's position, one index for each dimension.
"""

from __future__ import annotations

from stridewise.ir import index_maps
from stridewise.ir.graph import Graph, Node, rewrite
from stridewise.ir.index_maps import IndexMap


def map_views(graph: Graph) -> Graph:
    return rewrite(graph, {"as_strided": _as_view, "write": _as_update})


def _as_view(graph: Graph, node: Node, inputs: list[Node]) -> Node:
    return graph.view(inputs[0], node.shape, _index_map(node))


def _as_update(graph: Graph, node: Node, inputs: list[Node]) -> Node:
    return graph.like(node, "update", inputs, map=_index_map(node))


def _index_map(node: Node) -> IndexMap:
    source, flat = node.inputs[0], index_maps.strided(node.viewed, **node.attrs)
    return index_maps.position_at(flat, source.shape, source.order)
