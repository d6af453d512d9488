"""One piece of machine code for many sizes.

Python computes real integers, so every trace is concrete. When two graphs differ only in their
numbers, those that differ become symbols, or polynomials of symbols where the samples suggest
one. A guess cannot give a wrong result: a later graph runs that code only if the polynomials
give every one of its numbers.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from stridewise.codegen.launch import Binding
from stridewise.eager.dtypes import cast_number
from stridewise.ir import index_maps, symbolic
from stridewise.ir.graph import Graph, Node
from stridewise.ir.symbolic import Index, Symbol
from stridewise.passes.products import built_in

Samples = tuple[int, ...]  # One number of a graph, in each of several graphs.

LEAST_HINT = 32  # A size that changes is not expected to stay tiny.
MOST_FACTORS = 4


def structure(graph: Graph) -> tuple[Any, ...]:
    """All that a graph is, apart from the numbers that can become parameters."""
    places = {node: at for at, node in enumerate(graph.nodes)}

    def skeleton(node: Node) -> tuple[Any, ...]:
        attrs = node.attrs
        # Sizes 0 and 1 and strides 0 and 1 decide how loops are built, so they are kept.
        shape = tuple([min(symbolic.hint(size), 2) for size in node.shape])
        strides = tuple([max(-2, min(stride, 2)) for stride in attrs.get("strides", ())])
        details = [attrs.get(name) for name in ("dims", "position", "accumulate")]
        kind = built_in(node) if node.op == "call" else attrs.get("value", 0) is None
        inputs = tuple([places[each] for each in node.inputs])
        return node.op, inputs, node.dtype, node.order, shape, strides, kind, *details

    results = [places[node] for node in (*graph.results(), *graph.writes)]
    return *map(skeleton, graph.nodes), *results, *[order for _, order in graph.outputs]


def integers(graph: Graph) -> list[int]:
    return [each for node in graph.nodes for each in _integers_of(node)]


def constants(graph: Graph) -> list[str]:
    """As text, which tells 0.0 from -0.0."""
    return [repr(node.attrs["value"]) for node in graph.nodes if node.op == "constant"]


def _integers_of(node: Node) -> tuple[Any, ...]:
    if "strides" in node.attrs:
        return *node.shape, *node.attrs["strides"], node.attrs["offset"]
    return node.shape


class Template:
    """A graph with symbols, fitted to graphs of one structure. The last is the most typical."""

    def __init__(self, graphs: Sequence[Graph], all_sizes_vary: bool = False) -> None:
        self._fit = Fit(graphs, all_sizes_vary)
        self._constants = [
            each[0] if len(set(each)) == 1 else None for each in zip(*map(constants, graphs))
        ]
        self.graph = Graph()
        model = graphs[-1]
        copies = {
            node: self.graph.input(self._fit.shapes[node], node.dtype, node.order)
            for node in model.inputs
        }
        literals = [node for node in model.nodes if node.op == "constant"]
        given = {
            n: self.graph.input((), n.dtype)
            for n, fixed in zip(literals, self._constants)
            if fixed is None
        }
        self._integers: list[Index] = []
        for node in model.nodes:
            self.graph.source = node.source
            self._integers += self._fit.integers[node]
            if node.op != "input":
                copies[node] = self._copy(
                    node, [copies[each] for each in node.inputs], given.get(node)
                )
        self.graph.outputs = [(copies[node], order) for node, order in model.outputs]
        self.graph.writes = {copies[old]: copies[new] for old, new in model.writes.items()}

    def bind(self, graph: Graph) -> Binding | None:
        """What makes this template into a graph of its structure; None if nothing does."""
        wanted = set(zip(self._integers, integers(graph)))
        sizes = {
            symbol: value for index, value in wanted if (symbol := self._fit.symbols.get(index))
        }
        if not all(symbol.least <= value <= symbol.most for symbol, value in sizes.items()):
            return None
        if any(symbolic.evaluate(index, sizes) != value for index, value in wanted):
            return None
        if any(fixed not in (None, text) for fixed, text in zip(self._constants, constants(graph))):
            return None
        literals = [node for node in graph.nodes if node.op == "constant"]
        given = [node for node, fixed in zip(literals, self._constants) if fixed is None]
        return Binding(
            sizes, [np.array(cast_number(node.attrs["value"], node.dtype)) for node in given]
        )

    def _copy(self, node: Node, inputs: list[Node], given: Node | None) -> Node:
        graph, shape, attrs = self.graph, self._fit.shapes[node], node.attrs
        if given is not None:
            return graph.add(
                "convert", [graph.view(given, shape, ())], shape, node.dtype, node.order
            )
        if node.op == "iota":
            return graph.iota(shape)
        if node.op == "scatter":
            return graph.scatter(inputs[0], inputs[1:], node.order, attrs["accumulate"])
        if "strides" in attrs:
            *strides, offset = self._fit.integers[node][len(shape) :]
            attrs = {"strides": tuple(strides), "offset": offset}
        return graph.add(
            node.op, inputs, shape, node.dtype, node.order, unique=node.op == "call", **attrs
        )


class Fit:
    """An expression for each integer of a graph. A doubtful relation gets a new symbol instead."""

    def __init__(self, graphs: Sequence[Graph], all_sizes_vary: bool) -> None:
        self.symbols: dict[Index, Symbol] = {}
        self.shapes: dict[Node, tuple[Index, ...]] = {}
        self.integers: dict[Node, tuple[Index, ...]] = {}
        self._known: dict[Samples, Index] = {}
        self._factors: dict[Samples, Index] = {}  # The sizes that are not products of others.
        twins = list(zip(*[graph.nodes for graph in graphs]))
        given = {each for nodes in twins if nodes[0].op == "input" for each in _sizes(nodes)}
        # Smaller sizes first, since larger ones may be their products.
        for samples in sorted({each for nodes in twins for each in _sizes(nodes)}):
            is_forced = all_sizes_vary and samples in given and samples[0] > 1
            self._size(samples, is_forced)
        for nodes in twins:
            node = nodes[-1]
            self.integers[node] = self.shapes[node] = tuple(map(self._size, _sizes(nodes)))
            if "strides" in node.attrs:
                for samples, stride in self._dense_strides([each.inputs[0] for each in nodes]):
                    self._known.setdefault(samples, stride)
                strides = map(self._stride, zip(*[each.attrs["strides"] for each in nodes]))
                self.integers[node] += (*strides, self._offset(nodes))

    def _dense_strides(self, nodes: Sequence[Node]) -> Iterator[tuple[Samples, Index]]:
        """Outermost first. They need no guessing, however many sizes they are a product of."""
        strides = index_maps.dense_strides(self.shapes[nodes[-1]], nodes[-1].order)
        samples = list(zip(*[map(symbolic.hint, node.strides) for node in nodes]))
        return ((samples[dim], strides[dim]) for dim in nodes[-1].order)

    def _size(self, samples: Samples, is_forced: bool = False) -> Index:
        if samples not in self._known:
            index = self._as_product(samples, is_forced)
            if index is None:
                index = self._as_sum(samples) or self._new_symbol(samples, least=2)
                self._factors[samples] = index
            self._known[samples] = index
        return self._known[samples]

    def _stride(self, samples: Samples) -> Index:
        if samples[0] < 0:
            return -self._stride(tuple([-each for each in samples]))
        index = self._known.get(samples, self._as_product(samples))
        return self._size(samples) if index is None else index

    def _offset(self, nodes: Sequence[Node]) -> Index:
        """Fit the position at which a view starts, dimension by dimension."""
        sources = [node.inputs[0] for node in nodes]
        rests = [node.attrs["offset"] for node in nodes]
        offset: Index = 0
        for steps, stride in self._dense_strides(sources):
            position, rests = zip(*map(divmod, rests, steps))  # type: ignore[assignment]
            start = self._known.get(position) or self._as_sum(position)
            if len(set(position)) == 1:
                start = position[0]
            if start is None:  # Only the whole offset can be read off a later graph.
                return self._new_symbol(tuple([node.attrs["offset"] for node in nodes]), least=0)
            offset = offset + start * stride
        return offset

    def _as_product(self, samples: Samples, is_forced: bool = False) -> Index | None:
        """A whole multiple of a product of sizes; with a single sample, the product itself."""
        if len(samples) > 1 and len(set(samples)) == 1:
            return samples[0]
        for count in range(1, MOST_FACTORS + 1):
            for factors in itertools.combinations_with_replacement(list(self._factors)[:12], count):
                products = [int(np.prod(each, dtype=object)) for each in zip(*factors)]
                ratios = {divmod(value, product) for value, product in zip(samples, products)}
                (ratio, rest), *others = ratios
                if not (rest or others) and (ratio == 1 or len(samples) > 1):
                    return symbolic.product([self._factors[each] for each in factors]) * ratio
        return samples[0] if len(samples) == 1 and not is_forced else None

    def _as_sum(self, samples: Samples) -> Index | None:
        """Another size plus a constant, or the sum of two."""
        for index, other in self._summands() if len(samples) > 1 else ():
            differences = {value - each for value, each in zip(samples, other)}
            if len(differences) == 1:
                return index + differences.pop()
        return None

    def _summands(self) -> Iterator[tuple[Index, Sequence[int]]]:
        factors = list(self._factors.items())[:12]
        yield from ((index, samples) for samples, index in factors)
        for (left, a), (right, b) in itertools.combinations(factors, 2):
            yield a + b, [x + y for x, y in zip(left, right)]

    def _new_symbol(self, samples: Samples, least: int) -> Index:
        typical = max(*samples, LEAST_HINT)
        # Far beyond its typical size, code deserves to be scheduled again. An offset is no size.
        most = max(16 * typical, 4096) if least else 2**62
        symbol = Symbol(f"s{len(self.symbols)}", typical, least, most)
        self.symbols[symbol.index] = symbol
        return symbol.index


def _sizes(nodes: Sequence[Node]) -> list[Samples]:
    return list(zip(*[tuple(map(symbolic.hint, node.shape)) for node in nodes]))
