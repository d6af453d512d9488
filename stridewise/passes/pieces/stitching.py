"""The loops of a graph's pieces as one program, for those who read or verify them."""

from __future__ import annotations

from stridewise.ir.graph import Graph, Node
from stridewise.ir.loops import Buffer, Call, Kernel, Program
from stridewise.passes.pieces.cutting import Cut
from stridewise.passes.pipeline import Pipeline, optimise


def stitched(graph: Graph, cut: Cut, passes: Pipeline) -> Program:
    """Every piece goes through the passes, so that each step has nodes and lines of its own."""
    buffers = [Buffer(node.shape, node.dtype, node.strides, node) for node in graph.inputs]
    held = list(graph.inputs)  # The node that each of those holds by now.
    steps: list[Kernel | Call] = []
    for piece in cut.pieces:
        program = optimise(piece.excerpt.graph(), passes)
        mapping = {own: buffers[at] for own, at in zip(program.inputs, piece.takes)}
        steps += [step.with_buffers(mapping) for step in program.steps]
        for node, at in zip(program.graph.inputs, piece.takes):
            _make_a_view(node, held[at])
            held[at] = program.graph.writes.get(node, held[at])
        buffers += program.outputs
        held += [node for node, _ in program.graph.outputs]
    return Program(buffers[: len(graph.inputs)], [buffers[at] for at in cut.returns], steps, graph)


def _make_a_view(node: Node, source: Node) -> None:
    """Turn a piece's input into the bytes of a node from before it."""
    node.op, node.inputs = "as_strided", (source,)
    node.attrs = {"strides": node.strides, "offset": 0}
