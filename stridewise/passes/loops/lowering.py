"""Turn a graph into loops: one kernel for each stored node, with all else inlined.

A view leaves no trace but the index at which its source is asked for.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Collection

from stridewise.eager.capturing.source import SourceLine
from stridewise.ir import index_maps, loops, symbolic
from stridewise.ir.graph import Graph, Node
from stridewise.ir.index_maps import Position, Shape
from stridewise.ir.loops import (
    Buffer,
    Call,
    Expr,
    Kernel,
    Lookup,
    Operand,
    Phase,
    Program,
    Stage,
    StageKind,
)
from stridewise.ir.ops import Kind
from stridewise.ir.symbolic import Axis, Index
from stridewise.passes.graph.packed_factors import Source, flat_position, packed_factors
from stridewise.passes.loops.bufferization import choose_stored, strided_layout
from stridewise.passes.loops.decoding import decoded
from stridewise.passes.loops.dependence import may_collide, splitting
from stridewise.passes.loops.segments import segmented_stages


def lower(graph: Graph, recomputed: Collection[Node] = ()) -> Program:
    """`recomputed` holds shared nodes that each user is to compute for itself."""
    needed, shared = choose_stored(graph)
    lowering = Lowering(graph, shared)
    for node in graph.nodes:
        if node in needed or (node in shared and node not in recomputed):
            lowering.store(node)
    inputs = [lowering.buffers[node] for node in graph.inputs]
    outputs = [lowering.buffers[node] for node, _ in graph.outputs]
    return Program(inputs, outputs, lowering.steps, graph)


def _fresh_axes(shape: Shape) -> tuple[dict[int, Axis], Position]:
    axes = {dim: Axis(size) for dim, size in enumerate(shape) if size != 1}
    return axes, tuple([axes[dim].index if dim in axes else 0 for dim in range(len(shape))])


def _buffer(node: Node) -> Buffer:
    return Buffer(node.shape, node.dtype, node.strides, node)


def _number(constant: Node) -> object:
    number = 0 if constant.is_undefined else constant.number
    return float(number) if constant.dtype.is_floating_point else number  # One spelling of 0.


class Lowering:
    """Emits the stored nodes in order."""

    def __init__(self, graph: Graph, optional: set[Node]) -> None:
        self._optional = optional
        self.steps: list[Kernel | Call] = []
        self.buffers = {node: _buffer(node) for node in graph.inputs}
        self._results: dict[Node, list[Node]] = collections.defaultdict(list)
        for node in graph.nodes:
            if node.op == "result":
                self._results[node.inputs[0]].append(node)
        self._overwrites: collections.Counter[Buffer] = collections.Counter()
        self._gone: set[Node] = set()
        # These two belong to the stage that is being built.
        self._values: dict[tuple[Node, Position], Expr] = {}
        self._sources: dict[SourceLine | None, None] = {}

    def store(self, node: Node) -> None:
        if node.is_call:
            self._call(node)
        elif node.operation.is_in_place:
            self._overwrite(node)
        elif node.operation.kind is Kind.SEGMENTED:
            self.buffers[node] = _buffer(node)
            stages, sources = segmented_stages(node, self.buffers[node], self._value), self._sources
            for stage in stages:
                self._sources = sources
                self._emit(stage, node)
        elif node not in self.buffers:  # Inputs and the results of calls are there already.
            buffer = _buffer(node)
            if not node.is_undefined:
                self._emit(self._computation(node, buffer), node)
            self.buffers[node] = buffer

    def _computation(self, node: Node, buffer: Buffer) -> Stage:
        sources = node.inputs if node.operation.combiner else (node,)
        axes, position = _fresh_axes(index_maps.common_shape(sources[0].shape, sources[-1].shape))
        is_product = node.operation.kind is Kind.PRODUCT
        packed = packed_factors(node) if is_product else {}
        values = tuple(
            self._packed(x, packed[x], at) if x in packed else self._value(x, at)
            for x, at in [(x, index_maps.within(x.shape, position)) for x in sources]
        )
        value = (
            Expr("mul" if is_product else node.op, node.dtype, values) if values[1:] else values[0]
        )
        address = index_maps.address(position, buffer.strides)
        stage = Stage(buffer, address, value, tuple(axes.values()))
        if sources[0] is node:
            return stage
        if node.operation.kind is Kind.SCAN:
            along = (axes[node.attrs["dim"]],)
            return dataclasses.replace(stage, kind=StageKind.SCAN, op=node.op, reduced=along)
        reduced = tuple([axes[dim] for dim in node.attrs["dims"] if dim in axes])
        return dataclasses.replace(stage, kind=StageKind.REDUCE, op=node.op, reduced=reduced)

    def _packed(self, factor: Node, source: Source, position: Position) -> Expr:
        """The back end is told which element it is, and works out where that lies."""
        node, inside = source.node, index_maps.apply(source.position, factor.shape, position)
        starts = tuple([self._load(self._row_major(each), 0) for each in node.inputs])
        indices = inside if node.operation.is_in_panels else (flat_position(node, inside),)
        return Expr(node.op, factor.dtype, starts, indices, tuple(node.attrs.items()))

    def _row_major(self, node: Node) -> Node:
        assert node.order == index_maps.natural_order(node.shape), "a decoder's input has moved"
        assert node not in self._gone, "a decoder's input has been overwritten"
        return node

    def _load(self, node: Node, address: Index) -> Expr:
        buffer = self.buffers[node]
        return Expr("load", node.dtype, (), (address,), (buffer, self._overwrites[buffer]))

    def _overwrite(self, node: Node) -> None:
        buffer, stage = self.buffers[node.inputs[0]], self._in_place_stage(node)
        # A loop cannot read one element of a buffer while it writes another.
        if any(
            may_collide(read, stage.write) and (read != stage.write or stage.scatters)
            for read in stage.reads
        ):
            self._values = {}
            copies = [dataclasses.replace(x, op="convert", inputs=(x,)) for x in node.inputs[1:]]
            for copy in copies:
                self.store(copy)
            stage = self._in_place_stage(
                dataclasses.replace(node, inputs=(node.inputs[0], *copies))
            )
        self._emit(stage, node)
        self._overwrites[buffer] += 1
        self._gone.add(node.inputs[0])
        self.buffers[node] = buffer

    def _in_place_stage(self, node: Node) -> Stage:
        target, value, *indices = node.inputs
        axes, position = _fresh_axes(value.shape)
        shape = node.viewed
        viewed = self._picked(shape, indices, position) if indices else position
        buffer = self.buffers[target]
        return Stage(
            buffer,
            index_maps.address(index_maps.apply(node.attrs["map"], shape, viewed), buffer.strides),
            self._value(value, position),
            tuple(axes.values()),
            StageKind.SCATTER if indices else StageKind.MAP,
            node.operation.reduction if node.attrs.get("accumulate") else None,
        )

    def _emit(self, stage: Stage, node: Node) -> None:
        sources = tuple(sorted({line for line in (*self._sources, node.source) if line}))
        stage = dataclasses.replace(
            stage, sources=sources, node=node, is_optional=node in self._optional
        )
        while not stage.is_segmented and (mapping := splitting(stage.indices)):
            stage = stage.substituted(mapping)
        rows = tuple([axis for axis in stage.axes if axis not in stage.reduced])
        self.steps.append(Kernel(rows, (Phase(stage.reduced, (stage,)),), frozenset()))
        self._values, self._sources = {}, {}

    def _call(self, node: Node) -> None:
        results = {}
        for result in self._results[node]:
            self.buffers[result] = results[result.attrs["position"]] = _buffer(result)
        operands = tuple(map(self._operand, node.inputs))
        self.steps.append(Call(node.attrs["kernel"], operands, results, node.source))

    def _operand(self, node: Node) -> Operand:
        if node in self.buffers:
            return Operand(self.buffers[node], node.shape, node.dtype, node.strides)
        if node.is_constant:
            return Operand(None, node.shape, node.dtype, node.strides, value=_number(node))
        layout = strided_layout(node)
        assert layout is not None
        return Operand(self.buffers[node.inputs[0]], node.shape, node.dtype, *layout)

    def _value(self, node: Node, position: Position) -> Expr:
        """The expression for one element of a node."""
        key = (node, position)
        if key not in self._values:
            self._values[key] = self._expand(node, position)
        return self._values[key]

    def _expand(self, node: Node, position: Position) -> Expr:
        if node in self.buffers:
            return self._load(node, index_maps.address(position, self.buffers[node].strides))
        self._sources[node.source] = None
        if node.operation.kind is Kind.DECODE:
            return decoded(node, position, lambda x, at: self._load(self._row_major(x), at))
        match node.op:
            case "constant":
                return Expr("constant", node.dtype, detail=_number(node))
            case "iota":
                index = index_maps.apply([node.attrs["index"]], node.shape, position)
                return Expr("index", node.dtype, indices=index)
            case "view":
                inner = index_maps.apply(node.attrs["map"], node.shape, position)
                return self._value(node.inputs[0], inner)
            case "gather" | "take":
                source, *indices = node.inputs
                return self._value(source, self._picked(source.shape, indices, position))
            case "update":
                return self._updated(node, position)
        operands = tuple([self._value(each, position) for each in node.inputs])
        return operands[0] if node.is_copy else Expr(node.op, node.dtype, operands)

    def _picked(self, shape: Shape, indices: list[Node], position: Position) -> Position:
        rank = len(indices[0].shape)
        values = [self._value(index, position[:rank]) for index in indices]
        return (*map(Lookup.of, values, shape), *position[rank:])

    def _updated(self, node: Node, position: Position) -> Expr:
        target, value = node.inputs
        found = index_maps.invert(node.attrs["map"], value.shape, position)
        assert found is not None
        conditions = loops.undecided(map(symbolic.recombine, found[0]), {})
        if conditions is None:
            return self._value(target, position)
        inside = self._value(value, found[1])
        if not conditions:
            return inside
        return loops.guarded(conditions, inside, self._value(target, position))
