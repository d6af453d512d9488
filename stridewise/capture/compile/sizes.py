"""One piece of machine code for many sizes.

When two graphs differ only in their numbers, those that differ become symbols, or polynomials of
symbols where the samples suggest one. A guess cannot give a wrong result: a later graph runs that
code only if the polynomials give every one of its numbers.
"""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from stridewise.codegen.launch import Binding
from stridewise.eager.core.dtypes import DType, cast_number
from stridewise.ir import symbolic
from stridewise.ir.fitting import Fit, Samples, add_resized, integers_of, sizes_of
from stridewise.ir.graph import Graph, Node
from stridewise.ir.index_maps import Shape
from stridewise.ir.ops import Attribute
from stridewise.ir.repeats import by_trips, nested, open_loop
from stridewise.ir.symbolic import Index, Symbol
from stridewise.passes.graph.products import built_in

SETTLED = (Attribute.DIMS, Attribute.INTEGER, Attribute.FLAG)  # These never become parameters.
LEAST_HINT = 32  # A size that changes is not expected to stay tiny.


def structure(graph: Graph) -> tuple[Any, ...]:
    """All that a graph is, apart from the numbers that can become parameters."""
    places = {node: at for at, node in enumerate(graph.nodes)}

    def skeleton(node: Node) -> tuple[Any, ...]:
        attrs = node.attrs
        # Sizes 0 and 1 and strides 0 and 1 decide how loops are built, so they are kept.
        shape = tuple([_capped(symbolic.hint(size)) for size in node.shape])
        strides = tuple([_capped(symbolic.hint(each)) for each in attrs.get("strides", ())])
        details = [attrs[name] for name, kind in node.operation.attrs.items() if kind in SETTLED]
        kind = _kind_of_call(node) if node.is_call else node.is_undefined
        if isinstance(offset := attrs.get("offset"), symbolic.Polynomial):
            details += [
                (trips, _capped(symbolic.hint(x))) for trips, x in by_trips(offset).items() if trips
            ]
        inputs = tuple([places[each] for each in node.inputs])
        return node.op, inputs, node.dtype, node.order, shape, strides, kind, *details

    results = [places[node] for node in (*graph.results(), *graph.writes)]
    return *map(skeleton, graph.nodes), *results, *[order for _, order in graph.outputs]


def _kind_of_call(call: Node) -> object:
    loop = open_loop(call)
    return (loop.wiring, structure(loop.body)) if loop else built_in(call)


def _integers(shape: Shape, attrs: dict[str, Any]) -> tuple[Index, ...]:
    """An offset that moves with each trip is where it starts, and how far it moves."""
    integers = integers_of(shape, attrs)
    if isinstance(attrs.get("offset"), symbolic.Polynomial):
        return *integers[:-1], *by_trips(integers[-1]).values()
    return integers


def _capped(number: int) -> int:
    return 2 if number >= 2 else -2 if number <= -2 else int(number)


def literals(graph: Graph) -> list[Node]:
    return [node for node in nested(graph.nodes) if node.is_constant]


class Match(NamedTuple):
    sizes: dict[Symbol, int]
    numbers: list[tuple[Any, DType]]

    def binding(self) -> Binding:
        return Binding(self.sizes, [np.array(cast_number(*each)) for each in self.numbers])


def with_symbols(
    model: Graph, fitted: Mapping[Node, tuple[Shape, dict[str, Any]]], varying: set[Node]
) -> Graph:
    """Each of the `varying` constants in it, or in a body in it, becomes one more input."""
    graph = Graph()
    copies = {x: graph.input(fitted[x][0], x.dtype, x.order) for x in model.inputs}
    given = {x: graph.input((), x.dtype) for x in literals(model) if x in varying}
    for node in [each for each in model.nodes if each not in copies]:
        graph.source, inputs = node.source, [copies[each] for each in node.inputs]
        op, (shape, attrs) = node.op, fitted[node]
        if node in given:
            op, inputs, attrs = "convert", [graph.view(given[node], shape, ())], {}
        elif loop := open_loop(node):
            inputs += [given[each] for each in literals(loop.body) if each in varying]
            loop = dataclasses.replace(loop, body=with_symbols(loop.body, fitted, varying))
            attrs = {"kernel": dataclasses.replace(attrs["kernel"], attrs={"loop": loop})}
        copies[node] = add_resized(graph, op, inputs, shape, node.dtype, node.order, attrs)
    graph.end_like(model, copies)
    return graph


class Template:
    """A graph with symbols, fitted to graphs of one structure. The last is the most typical."""

    def __init__(self, graphs: Sequence[Graph], all_sizes_vary: bool = False) -> None:
        model, fit = graphs[-1], OpenFit(graphs, all_sizes_vary)
        self._symbols, fitted = fit.symbols, fit.nodes
        self._integers = [x for node in nested(model.nodes) for x in _integers(*fitted[node])]
        # As text, which tells 0.0 from -0.0.
        texts = zip(*[[repr(node.number) for node in literals(graph)] for graph in graphs])
        self._constants = [each[0] if len(set(each)) == 1 else None for each in texts]
        self.graph = with_symbols(model, fitted, set(self._varying(literals(model))))

    def match(self, graph: Graph) -> Match | None:
        """What makes this template into a graph of its structure; None if nothing does."""
        integers = [x for node in nested(graph.nodes) for x in _integers(node.shape, node.attrs)]
        wanted: dict[tuple[Index, Any], None] = dict.fromkeys(zip(self._integers, integers))
        sizes = {symbol: value for index, value in wanted if (symbol := self._symbols.get(index))}
        if len(sizes) < len(self._symbols):  # The step of a backward loop shows its symbol negated.
            sizes |= {x: -value for index, value in wanted if (x := self._symbols.get(-index))}
        if not all(symbol.least <= value <= symbol.most for symbol, value in sizes.items()):
            return None
        if any(symbolic.evaluate(index, sizes) != value for index, value in wanted):
            return None
        numbers = literals(graph)
        if any(fixed and fixed != repr(x.number) for fixed, x in zip(self._constants, numbers)):
            return None
        return Match(sizes, [(x.number, x.dtype) for x in self._varying(numbers)])

    def bind(self, graph: Graph) -> Binding | None:
        return (match := self.match(graph)) and match.binding()

    def _varying(self, numbers: list[Node]) -> list[Node]:
        return [node for node, fixed in zip(numbers, self._constants) if fixed is None]


class OpenFit(Fit):
    """The shape and attributes of each node. A doubtful relation gets a new symbol instead."""

    has_many_samples = False

    def __init__(self, graphs: Sequence[Graph], all_sizes_vary: bool) -> None:
        super().__init__()
        self.symbols: dict[Index, Symbol] = {}
        twins = {nodes[-1]: nodes for nodes in zip(*[nested(graph.nodes) for graph in graphs])}
        given = {each for node in graphs[-1].inputs for each in sizes_of(twins[node])}
        # Smaller sizes first, since larger ones may be their products.
        for samples in sorted({each for nodes in twins.values() for each in sizes_of(nodes)}):
            is_forced = all_sizes_vary and len(graphs) == 1 and samples in given
            if is_forced and self._product(samples) is None:
                self._learn(samples, self._unexplained(samples), is_factor=True)
            self._known[samples] = self.size(samples)  # What is a constant now must stay one.
        self.nodes = {
            node: self.node(nodes, twins[node.inputs[0]] if node.inputs else ())
            for node, nodes in twins.items()
        }

    def _offset(self, samples: Samples, dense: list[tuple[Samples, Index]]) -> Index:
        if not isinstance(samples[-1], symbolic.Polynomial):
            return super()._offset(samples, dense)
        starts, *moves = zip(*[by_trips(each).values() for each in samples])
        trips = [
            symbolic.product([x.index for x in each]) for each in by_trips(samples[-1]) if each
        ]
        return super()._offset(starts, dense) + symbolic.total(
            map(operator.mul, trips, map(self._stride, moves))
        )

    def _unexplained(self, samples: Samples, is_size: bool = True) -> Index:
        """Only a whole size or offset can be read off a later graph."""
        typical = symbolic.next_power_of_two(max(*samples, LEAST_HINT))  # So the disk cache has it.
        # Far beyond its typical size, code deserves to be scheduled again. An offset is no size.
        least, most = (2, max(16 * typical, 4096)) if is_size else (0, 2**62)
        symbol = Symbol(f"s{len(self.symbols)}", typical, least, most)
        self.symbols[symbol.index] = symbol
        return symbol.index
