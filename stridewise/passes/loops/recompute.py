"""Rematerialization in loops: values that are quicker to compute twice than to store and load.

Whether a shared value stays in registers is known only after fusion. One that did not, and is
too large for the cache, costs a write and a read, in which time a core can do a great deal.
"""

from __future__ import annotations

import collections
from collections.abc import Mapping
from typing import Generic, NamedTuple, TypeVar

from stridewise.ir.graph import Node
from stridewise.ir.loops import Buffer, Kernel, Program, Stage
from stridewise.ir.symbolic import hint
from stridewise.passes.loops.lowering import lower

LARGE_BYTES = 1 << 20
COSTLIEST = 64  # In instructions for each element.

Stored = TypeVar("Stored", Buffer, Node)


class Recipe(NamedTuple, Generic[Stored]):
    """How a value follows from the large ones that stay in memory."""

    cost: int
    sources: set[Stored]
    nodes: set[Node]  # The value, and those between.

    def pays(self, readers: int) -> bool:
        """Whether so many other kernels had better follow it than read the value."""
        count = len(self.sources)
        return self.cost <= COSTLIEST and count <= 2 and count * readers <= 1 + readers


def recipe_for(
    node: Node, cost: int, large: set[Stored], recipes: Mapping[Stored, Recipe[Stored]]
) -> Recipe[Stored]:
    """It takes in the recipes of those among its large operands that have one."""
    sources, nodes = set[Stored](), {node}
    for operand in large:
        more = recipes.get(operand) or Recipe(0, {operand}, set())
        cost, sources, nodes = cost + more.cost, sources | more.sources, nodes | more.nodes
    return Recipe(cost, sources, nodes)


def rematerialize(program: Program) -> Program:
    """Lower the graph again, with each such value inlined into its readers."""
    return lower(program.graph, worth_recomputing(program))


def worth_recomputing(program: Program) -> set[Node]:
    kernels = [step for step in program.steps if isinstance(step, Kernel)]
    readers: dict[Buffer, list[Stage]] = collections.defaultdict(list)
    for stage in (stage for kernel in kernels for stage in kernel.stages):
        for read in stage.reads:
            readers[read.buffer].append(stage)
    recipes: dict[Buffer, Recipe[Buffer]] = {}
    chosen: set[Node] = set()
    for kernel in kernels:
        for stage in kernel.stages:
            if not (stage.is_optional and stage.node and _is_large(stage.buffer)):
                continue
            large = {read.buffer for read in stage.reads if _is_large(read.buffer)}
            recipe, users = (
                recipe_for(stage.node, stage.cost, large, recipes),
                readers[stage.buffer],
            )
            is_read_once_by_each = len(set(users)) == len(users)  # Unlike the input of a stencil.
            elsewhere = set(users).difference(kernel.stages)
            # Its readers would need the product in memory instead, and nothing would be saved.
            is_epilogue = (
                kernel.product and kernel.product.buffer in recipe.sources & kernel.private
            )
            if is_read_once_by_each and not is_epilogue and recipe.pays(len(elsewhere)):
                recipes[stage.buffer] = recipe
                chosen |= recipe.nodes if elsewhere else set()
    return chosen


def _is_large(buffer: Buffer) -> bool:
    return hint(buffer.nbytes) >= LARGE_BYTES
