"""Every pass, in order."""

from __future__ import annotations

from collections.abc import Callable

from stridewise.ir.graph import Graph
from stridewise.ir.loops import Program
from stridewise.passes.dead_nodes import remove_dead_nodes
from stridewise.passes.fusion import fuse
from stridewise.passes.lowering import lower
from stridewise.passes.recompute import worth_recomputing
from stridewise.passes.reductions import reshape_reductions
from stridewise.passes.simplify import simplify
from stridewise.passes.views import map_views
from stridewise.passes.writes import drop_overwritten, write_in_place

GRAPH_PASSES: tuple[Callable[[Graph], Graph], ...] = (
    remove_dead_nodes,
    map_views,  # Before anything replaces a node: strides depend on their source's layout.
    simplify,
    reshape_reductions,  # After simplify: it goes by the layout that the data really has.
    remove_dead_nodes,
    drop_overwritten,
    write_in_place,  # Last: only now is it known who still reads an old value.
)


def optimise(graph: Graph, observe: Callable[[str, Graph], object] | None = None) -> Program:
    """Run the graph passes, turn the result into loops, and fuse those."""
    for graph_pass in GRAPH_PASSES:
        graph = graph_pass(graph)
        if observe is not None:
            observe(graph_pass.__name__, graph)
    program = fuse(lower(graph))
    recomputed = worth_recomputing(program)
    return fuse(lower(graph, recomputed)) if recomputed else program
