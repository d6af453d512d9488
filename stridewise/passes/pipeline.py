"""Every pass, in order."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from stridewise.ir.graph import REDUCTIONS, Graph
from stridewise.ir.loops import Program
from stridewise.passes.attention import recognise_attention
from stridewise.passes.convolutions import expand_convolutions
from stridewise.passes.dead_nodes import remove_dead_nodes
from stridewise.passes.fusion import fuse
from stridewise.passes.lowering import lower
from stridewise.passes.products import expand_matmuls, is_generated
from stridewise.passes.recompute import worth_recomputing
from stridewise.passes.reductions import reshape_reductions, split_among_blocks
from stridewise.passes.simplify import simplify
from stridewise.passes.views import map_views
from stridewise.passes.writes import drop_overwritten, write_in_place

Pass = Callable[[Graph], Graph]
Observer = Callable[[str, Graph], object]  # Is given each pass's name and result.

PRODUCT_PASSES: tuple[Pass, ...] = (
    remove_dead_nodes,
    map_views,
    simplify,
    recognise_attention,  # Before its products become loops.
    expand_convolutions,
    expand_matmuls,  # After convolutions: they change the layouts that it goes by.
)
GPU_PASSES: tuple[Pass, ...] = (remove_dead_nodes, map_views, simplify, split_among_blocks)
GRAPH_PASSES: tuple[Pass, ...] = (
    remove_dead_nodes,
    map_views,  # Before anything replaces a node: strides depend on their source's layout.
    simplify,
    reshape_reductions,  # After simplify: it goes by the layout that the data really has.
    remove_dead_nodes,
    drop_overwritten,
    write_in_place,  # Last: only now is it known who still reads an old value.
)


def expand_products(graph: Graph, observe: Observer | None = None) -> Graph:
    """The step before `optimise` for a back end that generates products, and calls no library."""
    return _run(PRODUCT_PASSES, graph, observe) if any(map(is_generated, graph.nodes)) else graph


def split_for_gpu(graph: Graph, observe: Observer | None = None) -> Graph:
    """The step before `optimise` for a GPU, which has work for many more rows at once."""
    has_reductions = any(node.op in REDUCTIONS for node in graph.nodes)
    return _run(GPU_PASSES, graph, observe) if has_reductions else graph


def optimise(graph: Graph, observe: Observer | None = None) -> Program:
    """Run the graph passes, turn the result into loops, and fuse those."""
    graph = _run(GRAPH_PASSES, graph, observe)
    program = fuse(lower(graph))
    recomputed = worth_recomputing(program)
    return fuse(lower(graph, recomputed)) if recomputed else program


def _run(passes: Sequence[Pass], graph: Graph, observe: Observer | None) -> Graph:
    for graph_pass in passes:
        graph = graph_pass(graph)
        if observe is not None:
            observe(graph_pass.__name__, graph)
    return graph
