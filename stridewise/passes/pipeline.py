"""Each target's passes in order, from a recorded graph down to fused loops, and their runner."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from stridewise.ir.graph import Graph
from stridewise.ir.loop_verifier import verify_loops
from stridewise.ir.loops import Program
from stridewise.ir.verifier import verify_graph
from stridewise.passes.attention.rewrite import recognise_attention
from stridewise.passes.graph.convolutions import expand_convolutions
from stridewise.passes.graph.dead_nodes import remove_dead_nodes
from stridewise.passes.graph.products import expand_matmuls, has_products
from stridewise.passes.graph.reductions import (
    has_reductions,
    reshape_reductions,
    split_among_blocks,
)
from stridewise.passes.graph.scatters import has_crowded_scatters, privatise_scatters
from stridewise.passes.graph.simplify import simplify
from stridewise.passes.graph.views import map_views
from stridewise.passes.graph.writes import drop_overwritten, read_back, stored_twice, write_in_place
from stridewise.passes.loops.fusion import fuse
from stridewise.passes.loops.lowering import lower
from stridewise.passes.loops.recompute import rematerialize, worth_recomputing

IR = Graph | Program
Pass = Callable[[Any], IR]  # Up to `lower` it is given a graph, and from there on loops.
Observer = Callable[[str, IR], object]  # Is given each pass's name and result.


class When(NamedTuple):
    """Passes that are skipped if they would have nothing to do."""

    applies: Callable[[Any], object]
    passes: Sequence[Pass]


Pipeline = Sequence[Pass | When]

CANONICALISE = (
    remove_dead_nodes,
    map_views,  # Before anything replaces a node: strides depend on their source's layout.
    simplify,
)
COMMON_PASSES: Pipeline = (
    *CANONICALISE,
    reshape_reductions,  # After simplify: it goes by the layout that the data really has.
    remove_dead_nodes,
    drop_overwritten,
    write_in_place,  # Late: only now is it known who still reads an old value.
    When(stored_twice, [read_back]),
    lower,
    fuse,
    When(worth_recomputing, [rematerialize, fuse]),  # Only fused loops show what goes to memory.
)
CPU_PASSES: Pipeline = (
    When(
        has_products,  # The CPU generates its GEMMs. CUDA leaves them to a library.
        [
            *CANONICALISE,
            recognise_attention,  # Before its products become loops.
            expand_convolutions,
            expand_matmuls,  # After convolutions: they change the layouts that it goes by.
        ],
    ),
    When(has_crowded_scatters, [*CANONICALISE, privatise_scatters]),
    *COMMON_PASSES,
)
CUDA_PASSES: Pipeline = (
    When(has_products, [*CANONICALISE, recognise_attention]),
    When(has_reductions, [*CANONICALISE, split_among_blocks]),
    *COMMON_PASSES,
)

verifies_each_pass = False  # It is slow, so only the tests turn it on.


def optimise(graph: Graph, passes: Pipeline, observe: Observer | None = None) -> Program:
    """The fused loops that one target's passes make of a graph."""
    program = run_passes(graph, passes, observe)
    assert isinstance(program, Program)
    return program


def run_passes(ir: IR, passes: Pipeline, observe: Observer | None = None) -> IR:
    for step in passes:
        if isinstance(step, When):
            ir = run_passes(ir, step.passes, observe) if step.applies(ir) else ir
            continue
        ir = step(ir)
        if observe is not None:
            observe(step.__name__, ir)
        if verifies_each_pass and isinstance(ir, Graph):
            verify_graph(ir)
        elif verifies_each_pass and isinstance(ir, Program):
            verify_loops(ir)
    return ir
