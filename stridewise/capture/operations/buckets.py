"""One piece of code for all the sizes near a graph's, chosen from that graph alone.

`compile` learns which sizes vary from the graphs that it has seen. Here that would let earlier
operations decide the order of a later one's sums. So each size that is not tiny becomes a symbol
from the start, which ranges over the sizes up to the next power of two.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from stridewise.capture.compile import sizes
from stridewise.capture.compile.sizes import Match
from stridewise.ir import index_maps, symbolic
from stridewise.ir.fitting import integers_of
from stridewise.ir.graph import Graph, Node
from stridewise.ir.index_maps import Shape
from stridewise.ir.symbolic import Index, Symbol, hint

TINY = 8  # Loops up to this length are unrolled.
WIDEST_MARGIN = 16  # Of padding, or of a window.
ROUND_BITS = 3  # A round size has no more significant ones, as 224 and 768 have.
MOST_FACTORS = 3
# The passes fold these away, or look for them. Any other number is an input.
BUILT_IN = frozenset({None, -0.5, 0.5, -math.inf, math.inf, *range(-TINY, TINY + 1)})


class Tie(NamedTuple):
    """`whole = step * part + margin`, where a view's dimension runs along its source's.

    With unrelated symbols for the two, the passes could not tell that it stays inside.
    """

    whole: int
    step: int
    part: int
    margin: int


class Bucket(sizes.Template):
    """The graphs that share code with one. `given` has the sizes of the operation's operands."""

    def __init__(self, graph: Graph, given: Collection[int]) -> None:
        self._model, self._given = graph, given
        self._ties = [tie for node in graph.nodes if "strides" in node.attrs for tie in _ties(node)]
        # Products and windows gain from knowing their edges, and a network's sizes are round.
        self._keeps_round = bool(self._ties) or any(node.is_call for node in graph.nodes)
        self._values: dict[Symbol, int] = {}
        self._known: dict[int, Index] = {}
        for size in sorted({*given, *[hint(size) for node in graph.nodes for size in node.shape]}):
            self._size(size)
        self._nodes = {node: self._resized(node) for node in graph.nodes}
        self._symbols = {symbol.index: symbol for symbol in self._values}
        self._integers = [each for parts in self._nodes.values() for each in integers_of(*parts)]
        numbers = sizes.literals(graph)
        self._constants = [repr(x.number) if x.number in BUILT_IN else None for x in numbers]
        self._structure = sizes.structure(graph)
        self.key = self._structure, *self._integers, *self._constants
        self.own_match = Match(self._values, [(x.number, x.dtype) for x in self._varying(numbers)])

    def with_symbols(self) -> Graph:
        varying = set(self._varying(sizes.literals(self._model)))
        return sizes.with_symbols(self._model, self._nodes, varying)

    def match(self, graph: Graph) -> Match | None:
        """It does not take sizes that have come to be equal or round: those get other code."""
        is_readable = self._symbols.keys() <= set(self._integers)
        if not is_readable or sizes.structure(graph) != self._structure:
            return None
        if (match := super().match(graph)) is None:
            return None
        values = [symbolic.evaluate(each, match.sizes) for each in self._known.values()]
        pairs = list(itertools.combinations(values, 2))
        for symbol, size in match.sizes.items() if self._keeps_round else ():
            step = symbol.most >> (ROUND_BITS + 2)
            pairs += [(size, x) for x in range(step, symbol.most + 1, step) if is_round(x)]
        return match if all(a != b for a, b in pairs) else None

    def _size(self, size: int) -> Index:
        """Equal sizes get one expression, so shapes stay equal."""
        if size not in self._known:
            is_derived = size > TINY and size not in self._given
            self._learn(size, (is_derived and self._product(size)) or self._free(size))
        return self._known[size]

    def _learn(self, size: int, expression: Index) -> None:
        if size in self._known:
            return
        self._known[size] = expression
        for whole, step, part, margin in self._ties:
            if part == size:
                self._learn(whole, expression * step + margin)
            elif whole == size and step == 1:
                self._learn(part, expression - margin)

    def _free(self, size: int) -> Index:
        if size <= TINY or (self._keeps_round and is_round(size)):
            return size
        symbol = symbol_for(len(self._values), size)
        self._values[symbol] = size
        return symbol.index

    def _product(self, size: int) -> Index | None:
        divisors = sorted(each for each in self._known if each > 1 and not size % each)
        for count in range(2, MOST_FACTORS + 1):
            for factors in itertools.combinations_with_replacement(divisors, count):
                if math.prod(factors) == size:
                    return symbolic.product([self._known[each] for each in factors])
        return None

    def _shape(self, node: Node) -> Shape:
        return tuple([self._known[hint(size)] for size in node.shape])

    def _resized(self, node: Node) -> tuple[Shape, dict[str, Any]]:
        if "strides" not in node.attrs:
            return self._shape(node), node.attrs
        source = node.inputs[0]
        steps = index_maps.dense_strides(self._shape(source), source.order)

        def distance(elements: int) -> Index:
            counts = _counts(abs(elements), source)
            total = sum([self._size(count) * steps[dim] for dim, count in counts.items()])
            return total if elements >= 0 else -total

        strides = tuple(map(distance, node.attrs["strides"]))
        return self._shape(node), {"strides": strides, "offset": distance(node.attrs["offset"])}


def is_round(size: int) -> bool:
    return size // (size & -size) < 1 << ROUND_BITS


def symbol_for(number: int, size: int) -> Symbol:
    return _symbol(number, symbolic.next_power_of_two(max(size, sizes.LEAST_HINT)))


@functools.cache
def _symbol(number: int, typical: int) -> Symbol:
    """They are shared, so that the sizes of graphs in one bucket are equal."""
    below = typical // 2 if typical > sizes.LEAST_HINT else TINY
    return Symbol(f"s{number}", typical, below + 1, typical)


def _counts(elements: int, source: Node) -> dict[int, int]:
    """A stride or an offset, as so many steps along some of its source's dimensions."""
    counts, strides = {}, source.strides
    for dim in source.order if elements else ():
        count, elements = divmod(elements, hint(strides[dim]))
        if count:
            counts[dim] = count
    return counts


def _ties(view: Node) -> Iterator[Tie]:
    source = view.inputs[0]
    along: dict[int, list[tuple[int, int]]] = {}
    for size, stride in zip(map(hint, view.viewed), view.attrs["strides"]):
        for dim, step in _counts(abs(stride), source).items() if size > TINY else ():
            along.setdefault(dim, []).append((step, size))
    for dim, ((step, part), *others) in along.items():
        whole = hint(source.shape[dim])
        if others or whole <= part or step > WIDEST_MARGIN:
            continue
        if abs(margin := whole - step * part) <= WIDEST_MARGIN:
            yield Tie(whole, step, part, margin)
        elif not whole % part and whole // part <= TINY:
            yield Tie(whole, whole // part, part, 0)
