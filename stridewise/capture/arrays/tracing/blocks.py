"""Writing a routine. Each path gathers operations in a graph, until control flow needs them run."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

from stridewise.capture.arrays.tracing.values import Memory
from stridewise.eager.capturing.source import SourceLine
from stridewise.eager.core import dtypes
from stridewise.ir import index_maps, routines
from stridewise.ir.graph import Graph, Node
from stridewise.ir.loops import Buffer, Expr
from stridewise.ir.routines import Jump, Label, Run, Step
from stridewise.ir.symbolic import Index, Symbol


class Writer:
    """The steps of all paths, in the order in which they were traced."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.limits: dict[Symbol, Index] = {}
        self.end = Label()  # A path that jumps here without taking an exit has failed.
        self.owner: Block | None = None  # The path that the last step falls through to.
        self.source: SourceLine | None = None
        self.is_in_loop = self.has_loops = False
        self.has_writes = False  # Or checks, in any graph so far.
        self.has_written = False  # To the caller's arrays, in a graph that has ended.
        self.may_fail_late = False  # After the caller's arrays may have changed.
        self.symbols = 0

    def note_check(self) -> None:
        self.may_fail_late |= self.is_in_loop or self.has_written


class Block:
    """One path's part of the routine."""

    def __init__(self, writer: Writer, known: dict[Any, Any] | None = None) -> None:
        self.writer, self._label = writer, Label()
        self.known = dict(known or {})  # The symbols that it has set, and what it has checked.
        self._start_graph()

    def _start_graph(self) -> None:
        self._graph, self._checks = Graph(), list[Node]()
        self._buffers: list[Buffer] = []  # Of the graph's inputs.
        # Weak, so that what the function has dropped by the time the graph ends is never stored.
        self._inputs: weakref.WeakKeyDictionary[Memory, Node] = weakref.WeakKeyDictionary()
        self._values: weakref.WeakKeyDictionary[Memory, Node] = weakref.WeakKeyDictionary()

    @property
    def graph(self) -> Graph:
        self._graph.source = self.writer.source
        return self._graph

    def read(self, memory: Memory) -> Node:
        if memory not in self._values:
            node = self.graph.input(memory.shape, memory.dtype, memory.order)
            self._inputs[memory] = self._values[memory] = node
            self._buffers.append(memory.buffer)
        return self._values[memory]

    def allocate(self, node: Node) -> Memory:
        memory = Memory(node.shape, node.dtype, node.order, self.writer.is_in_loop)
        self._values[memory] = node
        return memory

    def write(self, memory: Memory, op: str, operands: Sequence[Node], **attrs: Any) -> None:
        old = self.read(memory)
        memory.is_written = self.writer.has_writes = True
        self._values[memory] = self.graph.like(old, op, [old, *operands], **attrs)

    def overwrite(self, memory: Memory, node: Node) -> None:
        self.write(memory, "update", [node], map=index_maps.coordinates(memory.shape))

    def check(self, condition: Node) -> None:
        """Fail unless it holds everywhere. Kernels are safe meanwhile, whatever the values are."""
        if condition.shape:
            least = self.graph.reduce("amin", condition, range(len(condition.shape)))
            condition = self.graph.view(least, (), (0,) * len(least.shape))
        self._checks.append(condition)
        self.writer.has_writes = True

    def flush(self) -> None:
        graph, outputs = self._graph, list[Buffer]()
        for memory, node in list(self._values.items()):
            if memory not in self._inputs:
                graph.outputs.append((node, memory.order))
                outputs.append(memory.buffer)
            elif node is not self._inputs[memory]:
                graph.writes[self._inputs[memory]] = node
                self.writer.has_written |= any(each.givens for each in memory.partners)
        has_failed = self._failure(graph, outputs)
        if graph.results():
            self.emit(Run(graph, self._buffers, outputs))
        if has_failed or any(node.callee not in (None, "matmul") for node in graph.nodes):
            self.writer.note_check()
        if has_failed:
            self.emit(Jump(self.writer.end, has_failed))
        self._start_graph()

    def _failure(self, graph: Graph, outputs: list[Buffer]) -> Expr | None:
        if not self._checks:
            return None
        holds, *others = dict.fromkeys(self._checks)
        for other in others:
            holds = graph.elementwise("bitwise_and", holds, other)
        graph.outputs.append((graph.elementwise("bitwise_not", holds), ()))
        outputs.append(Buffer((), dtypes.bool_, ()))
        return routines.scalar_in(outputs[-1])

    def emit(self, step: Step) -> None:
        """It runs before the graph that is being gathered."""
        writer = self.writer
        if writer.owner is not self:
            if writer.owner is not None:
                writer.owner._label = Label()
                writer.steps.append(Jump(writer.owner._label))
            writer.steps.append(self._label)
            writer.owner = self
        writer.steps.append(step)

    def fail_if(self, condition: Expr) -> None:
        self.writer.note_check()
        self.emit(Jump(self.writer.end, condition))

    def fork(self, condition: Expr) -> Block:
        """The path on which a condition holds. This one goes on where it does not."""
        self.flush()
        other = Block(self.writer, self.known)
        self.emit(Jump(other._label, condition))
        return other

    def leave(self, target: Label) -> None:
        self.flush()
        self.emit(Jump(target))
        self.writer.owner = None

    def join(self, other: Block) -> None:
        """The other path goes on as this one."""
        self.flush()
        self.leave(meeting := Label())
        other.leave(meeting)
        self._label = meeting
        self.known = {key: x for key, x in self.known.items() if other.known.get(key) is x}
