"""One piece of machine code for many sizes.

When two graphs differ only in their numbers, those that differ become symbols, or polynomials of
symbols where the samples suggest one. A guess cannot give a wrong result: a later graph runs that
code only if the polynomials give every one of its numbers.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from stridewise.codegen.launch import Binding
from stridewise.eager.core.dtypes import DType, cast_number
from stridewise.ir import symbolic
from stridewise.ir.fitting import Fit, Samples, add_resized, integers_of, sizes_of
from stridewise.ir.graph import Graph, Node
from stridewise.ir.ops import Attribute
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
        strides = tuple(map(_capped, attrs.get("strides", ())))
        details = [attrs[name] for name, kind in node.operation.attrs.items() if kind in SETTLED]
        kind = built_in(node) if node.call is node else node.is_undefined
        inputs = tuple([places[each] for each in node.inputs])
        return node.op, inputs, node.dtype, node.order, shape, strides, kind, *details

    results = [places[node] for node in (*graph.results(), *graph.writes)]
    return *map(skeleton, graph.nodes), *results, *[order for _, order in graph.outputs]


def _capped(number: int) -> int:
    return 2 if number >= 2 else -2 if number <= -2 else int(number)


def literals(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op == "constant"]


class Match(NamedTuple):
    sizes: dict[Symbol, int]
    numbers: list[tuple[Any, DType]]

    def binding(self) -> Binding:
        return Binding(self.sizes, [np.array(cast_number(*each)) for each in self.numbers])


class Template:
    """A graph with symbols, fitted to graphs of one structure. The last is the most typical."""

    def __init__(self, graphs: Sequence[Graph], all_sizes_vary: bool = False) -> None:
        model, fit = graphs[-1], OpenFit(graphs, all_sizes_vary)
        self._symbols, self.graph = fit.symbols, Graph()
        self._integers = [x for node in model.nodes for x in integers_of(*fit.nodes[node])]
        # As text, which tells 0.0 from -0.0.
        texts = zip(*[[repr(node.number) for node in literals(graph)] for graph in graphs])
        self._constants = [each[0] if len(set(each)) == 1 else None for each in texts]
        copies = {x: self.graph.input(fit.nodes[x][0], x.dtype, x.order) for x in model.inputs}
        given = {x: self.graph.input((), x.dtype) for x in self._varying(literals(model))}
        for node in [each for each in model.nodes if each not in copies]:
            self.graph.source, inputs = node.source, [copies[each] for each in node.inputs]
            op, (shape, attrs) = node.op, fit.nodes[node]
            if node in given:
                op, inputs, attrs = "convert", [self.graph.view(given[node], shape, ())], {}
            copies[node] = add_resized(self.graph, op, inputs, shape, node.dtype, node.order, attrs)
        self.graph.outputs = [(copies[node], order) for node, order in model.outputs]
        self.graph.writes = {copies[old]: copies[new] for old, new in model.writes.items()}

    def match(self, graph: Graph) -> Match | None:
        """What makes this template into a graph of its structure; None if nothing does."""
        integers = [each for node in graph.nodes for each in integers_of(node.shape, node.attrs)]
        wanted: dict[tuple[Index, Any], None] = dict.fromkeys(zip(self._integers, integers))
        sizes = {symbol: value for index, value in wanted if (symbol := self._symbols.get(index))}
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
        twins = dict(zip(graphs[-1].nodes, zip(*[graph.nodes for graph in graphs])))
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

    def _unexplained(self, samples: Samples, is_size: bool = True) -> Index:
        """Only a whole size or offset can be read off a later graph."""
        typical = symbolic.next_power_of_two(max(*samples, LEAST_HINT))  # So the disk cache has it.
        # Far beyond its typical size, code deserves to be scheduled again. An offset is no size.
        least, most = (2, max(16 * typical, 4096)) if is_size else (0, 2**62)
        symbol = Symbol(f"s{len(self.symbols)}", typical, least, most)
        self.symbols[symbol.index] = symbol
        return symbol.index
