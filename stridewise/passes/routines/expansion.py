"""The routine that a call of `repeat` stands for.

Nothing is copied from one trip to the next. An input that the body writes stays where it is, and
any other is pointed at the memory that holds its value for this trip.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from stridewise.ir import index_maps, routines
from stridewise.ir.graph import Graph, Node
from stridewise.ir.index_maps import Order
from stridewise.ir.loops import Buffer, Call, Operand
from stridewise.ir.repeats import loop_in
from stridewise.ir.routines import Jump, Label, Let, Pick, Point, Routine, Run, Step
from stridewise.passes.freezing.rewrite import freeze


def expand(call: Call) -> Routine:
    return _Expansion(call).routine()


def _buffer(node: Node, order: Order | None = None) -> Buffer:
    order = node.order if order is None else order
    return Buffer(node.shape, node.dtype, index_maps.dense_strides(node.shape, order))


class _Expansion:
    def __init__(self, call: Call) -> None:
        loop = loop_in(call.kernel)
        assert loop is not None
        self._call, self._loop, self._trip = call, loop, loop.trip.index
        # What comes before the loop, and before and after the body in each trip.
        self._before, self._head, self._tail = list[Step](), list[Step](), list[Step]()

    def routine(self) -> Routine:
        loop, (written, kept) = self._loop, self._loop.results()
        carried, fed, invariant = loop.operands(self._call.operands)
        outputs = [self._output(_buffer(*each), at) for each, at in zip(loop.body.outputs, kept)]
        nodes, inputs = iter(loop.body.inputs), list[Buffer]()
        for at, (operand, output, node) in enumerate(zip(carried, loop.carried, nodes)):
            if output is None:
                inputs.append(self._call.results.get(written[at]) or _buffer(node))
                self._copy(operand, inputs[-1], node.order)
            else:
                inputs.append(self._carried(operand, node, outputs[output]))
        inputs += map(self._fed, fed, nodes)
        inputs += map(self._dense, invariant, nodes)
        body = self._hoisted(loop.body, inputs, len(inputs) - len(invariant))
        top = Label()
        steps = [
            *self._before,
            Let(loop.trip, routines.integer(0)),
            top,
            *self._head,
            Run(body, inputs, outputs),
            *self._tail,
            Let(loop.trip, routines.integer(self._trip + 1)),
            Jump(top, routines.is_less(self._trip, loop.count)),
        ]
        return Routine(list(dict.fromkeys(self._call.buffers)), steps, {loop.trip: loop.count - 1})

    def _output(self, alias: Buffer, positions: dict[int, int]) -> Buffer:
        """It goes to a result in the trips that keep it, and else to two spares in turn."""
        results = self._call.results
        choices = tuple([results.get(positions.get(at, -1)) for at in range(self._loop.count)])
        if None in choices:
            spares = dataclasses.replace(alias), dataclasses.replace(alias)
            self._head.append(Point(alias, spares[0]))
            self._tail += routines.exchange(*spares)
        if any(choices):
            self._head.append(Pick(alias, choices, self._trip))
        return alias

    def _carried(self, first: Operand, node: Node, output: Buffer) -> Buffer:
        alias = _buffer(node)
        self._before.append(Point(alias, self._dense(first, node)))
        self._tail.append(Point(alias, output))
        return alias

    def _fed(self, operands: Sequence[Operand], node: Node) -> Buffer:
        alias, choices = _buffer(node), [self._dense(each, node) for each in operands]
        self._head.append(Pick(alias, tuple(choices), self._trip))
        return alias

    def _dense(self, operand: Operand, node: Node) -> Buffer:
        """An operand's buffer, or a copy if the passes have not left it as the body expects."""
        strides = index_maps.dense_strides(operand.shape, node.order)
        if operand.buffer and (operand.strides, operand.offset) == (strides, 0):
            return operand.buffer
        copy = Buffer(operand.shape, operand.dtype, strides)
        self._copy(operand, copy, node.order)
        return copy

    def _copy(self, operand: Operand, target: Buffer, order: Order) -> None:
        if target.numel == 0:
            return
        graph, (source, shape, dtype, strides, offset, number) = Graph(), operand
        if source is None:
            value = graph.constant(number, shape, dtype, order)
        else:
            whole = graph.input((source.numel,), dtype)
            value = graph.add("as_strided", [whole], shape, dtype, strides=strides, offset=offset)
        graph.outputs = [(value, order)]
        self._before.append(Run(graph, [source] if source else [], [target]))

    def _hoisted(self, body: Graph, inputs: list[Buffer], first: int) -> Graph:
        """The inputs from `first` on are to the body what weights are to a model. `inputs` grows.

        So what follows from them alone is computed once, and a matrix is packed for its products.
        """
        frozen, preparations = freeze(body, body.inputs[first:], uses_winograd=False)
        if not preparations:
            return body
        graph = Graph()
        given = [graph.input(node.shape, node.dtype, node.order) for node in body.inputs[first:]]
        prepared = frozen.inputs[len(body.inputs) :]
        for each, node in zip(preparations, prepared):
            copies = dict(zip(each.graph.inputs, [given[at - first] for at in each.takes]))
            graph.include(each.graph.nodes, copies)
            value = each.form.arranged(graph, copies[each.graph.outputs[0][0]])
            graph.outputs.append((value, node.order))
        outputs = list(map(_buffer, prepared))
        self._before.append(Run(graph, inputs[first:], outputs))
        inputs += outputs
        return frozen
