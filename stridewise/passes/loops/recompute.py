"""Rematerialization in loops: values that are quicker to compute twice than to store and load.

Whether a shared value stays in registers is known only after fusion. One that did not, and is
too large for the cache, costs a write and a read, in which time a core can do a great deal.
"""

from __future__ import annotations

import collections

from stridewise.ir.graph import Node
from stridewise.ir.loops import Buffer, Kernel, Program, Stage
from stridewise.ir.symbolic import hint
from stridewise.passes.loops.lowering import lower

LARGE_BYTES = 1 << 20
COSTLIEST = 64  # In instructions for each element.


def rematerialize(program: Program) -> Program:
    """Lower the graph again, with each such value inlined into its readers."""
    return lower(program.graph, worth_recomputing(program))


def worth_recomputing(program: Program) -> set[Node]:
    kernels = [step for step in program.steps if isinstance(step, Kernel)]
    readers: dict[Buffer, list[Stage]] = collections.defaultdict(list)
    for stage in (stage for kernel in kernels for stage in kernel.stages):
        for read in stage.reads:
            readers[read.buffer].append(stage)
    # For each candidate: its cost, the large buffers it is computed from, and the nodes between.
    recipes: dict[Buffer, tuple[int, set[Buffer], set[Node]]] = {}
    chosen: set[Node] = set()
    for kernel in kernels:
        for stage in kernel.stages:
            if not (stage.is_optional and stage.node and _is_large(stage.buffer)):
                continue
            cost, sources, nodes = stage.cost, set[Buffer](), {stage.node}
            for buffer in {read.buffer for read in stage.reads if _is_large(read.buffer)}:
                more = recipes.get(buffer, (0, {buffer}, set()))
                cost, sources, nodes = cost + more[0], sources | more[1], nodes | more[2]
            users = readers[stage.buffer]
            is_read_once_by_each = len(set(users)) == len(users)  # Unlike the input of a stencil.
            if cost > COSTLIEST or len(sources) > 2 or not is_read_once_by_each:
                continue
            elsewhere = set(users).difference(kernel.stages)
            if len(sources) * len(elsewhere) <= 1 + len(elsewhere):
                recipes[stage.buffer] = cost, sources, nodes
                chosen |= nodes if elsewhere else set()
    return chosen


def _is_large(buffer: Buffer) -> bool:
    return hint(buffer.nbytes) >= LARGE_BYTES
