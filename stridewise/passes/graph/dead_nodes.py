"""Drop what no result depends on."""

from __future__ import annotations

from stridewise.ir.graph import Graph


def remove_dead_nodes(graph: Graph) -> Graph:
    """Errors are not lost with them: values were checked when the operations were recorded."""
    pruned = Graph()
    pruned.nodes = graph.behind(graph.results() + graph.inputs)
    pruned.inputs, pruned.outputs, pruned.writes = graph.inputs, graph.outputs, graph.writes
    return pruned
