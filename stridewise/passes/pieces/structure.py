"""All that the passes and the back ends can see of a graph. Equal structures get equal code."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from stridewise.ir import printer
from stridewise.ir.graph import EagerKernel, Graph, Node
from stridewise.ir.index_maps import Order, shape_text
from stridewise.ir.repeats import Trip, nested
from stridewise.ir.symbolic import Symbol, symbols_in
from stridewise.passes.graph.products import built_in


class Excerpt(NamedTuple):
    """Some of a graph's nodes. Any node can be one of its inputs."""

    inputs: list[Node]
    nodes: list[Node]  # The others, in program order.
    outputs: list[tuple[Node, Order]]
    writes: dict[Node, Node]

    @classmethod
    def whole(cls, graph: Graph) -> Excerpt:
        computed = [node for node in graph.nodes if node.op != "input"]
        return cls(graph.inputs, computed, graph.outputs, graph.writes)

    def graph(self) -> Graph:
        """A graph of its own, with new nodes."""
        graph, copies = Graph(), dict[Node, Node]()
        for node in self.inputs:
            graph.source = node.source
            copies[node] = graph.input(node.shape, node.dtype, node.order)
        graph.include(self.nodes, copies)
        graph.outputs = [(copies[node], order) for node, order in self.outputs]
        graph.writes = {copies[old]: copies[new] for old, new in self.writes.items()}
        return graph


def kernels_in(nodes: Iterable[Node]) -> list[EagerKernel]:
    """In graphs of one structure, those at one position stand for each other."""
    return [node.attrs["kernel"] for node in nodes if node.is_call]


class Structures:
    """Numbers each kind of node as it is met, so that a structure is a tuple of integers."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._examples: list[Node] = []

    def of(self, excerpt: Excerpt) -> Hashable:
        inputs, nodes, outputs, writes = excerpt
        place = {node: at for at, node in enumerate([*inputs, *nodes])}.__getitem__
        return (
            tuple([self._number(_as_input(node), None) for node in inputs]),
            tuple(
                [(self._number(node, _details(node)), *map(place, node.inputs)) for node in nodes]
            ),
            tuple([(place(node), order) for node, order in outputs]),
            tuple([(place(old), place(new)) for old, new in writes.items()]),
        )

    def symbols(self) -> list[Symbol]:
        """Those of all the nodes that it has met, by name."""
        symbols = symbols_in(printer.all_indices(nested(self._examples)))
        return sorted([x for x in symbols if not isinstance(x, Trip)], key=lambda each: each.name)

    def digest(self, structure: Hashable) -> str | None:
        """The same in every process; None if names do not tell the symbols apart."""
        symbols = self.symbols()
        names = {each.name for each in symbols}
        if len(names) < len(symbols):
            return None
        ranges = [(each.name, each.hint, each.least, each.most) for each in symbols]
        kinds = [_text(node, names) for node in self._examples]
        return hashlib.sha256(repr((ranges, kinds, structure)).encode()).hexdigest()

    def _number(self, node: Node, details: Hashable) -> int:
        key = node.op, node.shape, node.dtype, node.order, details
        number = self._numbers.setdefault(key, len(self._numbers))
        if number == len(self._examples):
            self._examples.append(node)
        return number


def _as_input(node: Node) -> Node:
    return Node("input", (), node.shape, node.dtype, node.order, {}, None)


def _details(node: Node) -> Hashable:
    if node.is_call:
        return built_in(node)
    if node.is_constant:  # As text, which tells 0.0 from -0.0.
        return printer.attribute_text(node, "value", ())
    return tuple(node.attrs.items())


def _text(node: Node, symbols: set[str]) -> str:
    details: Iterable[object]
    if node.is_call:
        details = node.callee, *built_in(node)[1:]
    else:
        details = [printer.attribute_text(node, name, symbols) for name in node.attrs]
    return repr((node.op, shape_text(node.shape), node.dtype.name, node.order, *details))
