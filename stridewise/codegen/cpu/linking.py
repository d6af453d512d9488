"""The code of a graph, from that of its pieces. Equal pieces are compiled once."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping

from stridewise.codegen.cpu import jit
from stridewise.codegen.cpu.executable import Code, Executable
from stridewise.codegen.cpu.invocations import Invocation
from stridewise.ir.graph import EagerKernel, Graph
from stridewise.ir.loops import Buffer, Call, Kernel, Program
from stridewise.passes.pieces.cutting import Cut, cut
from stridewise.passes.pieces.stitching import stitched
from stridewise.passes.pieces.structure import kernels_in
from stridewise.passes.pipeline import CPU_PASSES, optimise

Steps = dict[Kernel | Call, Invocation]


@dataclasses.dataclass(frozen=True, eq=False)
class Stub(Kernel):
    """Stands for a step of which only the machine code and the name are kept."""

    name: str = ""

    @classmethod
    def named(cls, name: str) -> Stub:
        return cls((), (), frozenset(), name)


class Linked(Code):
    """Code without its loops. They are made again for whoever asks."""

    def __init__(
        self, graph: Graph, inputs: list[Buffer], outputs: list[Buffer], steps: Steps
    ) -> None:
        super().__init__(inputs, outputs, steps)
        self._graph = graph

    @functools.cached_property
    def program(self) -> Program:
        with jit.LOCK:
            return loops_of(self._graph)


def loops_of(graph: Graph) -> Program:
    """What runs for a graph, whether it is compiled whole or in pieces."""
    pieces = cut(graph)
    return stitched(graph, pieces, CPU_PASSES) if pieces else optimise(graph, CPU_PASSES)


def compile_graph(graph: Graph) -> Code:
    pieces = cut(graph)
    return _link(graph, pieces) if pieces else Executable(optimise(graph, CPU_PASSES))


def _link(graph: Graph, cut: Cut) -> Linked:
    values = [Buffer(node.shape, node.dtype, node.strides) for node in graph.inputs]
    compiled: dict[int, tuple[Executable, list[EagerKernel], list[str]]] = {}
    steps: Steps = {}
    for piece in cut.pieces:
        own = kernels_in(piece.excerpt.nodes)
        if piece.kind not in compiled:
            code = Executable(optimise(piece.excerpt.graph(), CPU_PASSES))
            compiled[piece.kind] = code, own, [step.name for step in code.steps]
        code, kernels, names = compiled[piece.kind]
        buffers = _Copies(zip(code.placement.inputs, [values[at] for at in piece.takes]))
        own_kernels = dict(zip(kernels, own))
        for name, (step, (machine, taken, starts)) in zip(names, code.steps.items()):
            invocation = Invocation(machine, [buffers[each] for each in taken], starts)
            steps[Stub.named(name) if machine else _call(step, buffers, own_kernels)] = invocation
        values += [buffers[each] for each in code.placement.returned]
    return Linked(graph, values[: len(graph.inputs)], [values[at] for at in cut.returns], steps)


def _call(
    step: Kernel | Call, buffers: Mapping[Buffer, Buffer], kernels: dict[EagerKernel, EagerKernel]
) -> Call:
    assert isinstance(step, Call)
    moved = step.with_buffers({each: buffers[each] for each in step.buffers})
    return dataclasses.replace(moved, kernel=kernels[step.kernel])


class _Copies(dict[Buffer, Buffer]):
    """Each use of a piece has buffers of its own."""

    def __missing__(self, buffer: Buffer) -> Buffer:
        self[buffer] = copy = Buffer(buffer.shape, buffer.dtype, buffer.strides)
        vars(copy).update(numel=buffer.numel, nbytes=buffer.nbytes)  # Products of symbols are slow.
        return copy
