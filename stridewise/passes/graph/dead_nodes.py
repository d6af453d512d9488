"""Drop what no result depends on."""

from __future__ import annotations

from stridewise.ir.graph import Graph


def remove_dead_nodes(graph: Graph) -> Graph:
    """Errors are not lost with them: values were checked when the operations were recorded."""
    live = {*graph.results(), *graph.inputs}
    for node in reversed(graph.nodes):
        if node in live:
            live.update(node.inputs)
    pruned = Graph()
    pruned.nodes = [node for node in graph.nodes if node in live]
    pruned.inputs, pruned.outputs, pruned.writes = graph.inputs, graph.outputs, graph.writes
    return pruned
