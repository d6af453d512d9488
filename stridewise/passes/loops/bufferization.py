"""Bufferization: choose the nodes that get a loop and a buffer. All others are inlined.

Storing too much costs little, since `fusion` puts loops together again and drops the buffers
between them. Storing too little repeats work, so doubts are resolved towards storing.
"""

from __future__ import annotations

import collections
import functools
import math

from stridewise.ir import index_maps
from stridewise.ir.graph import Graph, Node
from stridewise.ir.index_maps import Shape
from stridewise.ir.ops import Kind
from stridewise.ir.symbolic import Index, axes_of, coefficient, hint
from stridewise.passes.graph.packed_factors import is_widening, packed_factors
from stridewise.passes.graph.products import ATTENTION, IRREGULAR
from stridewise.passes.graph.reductions import TINY

LOAD = 2  # What reading a stored tensor costs; a broadcast one stays in the cache and costs 1.
CHEAP = 6  # An expression up to this cost is computed again rather than stored.
DEEPEST = 40  # Bounds the recursion of everything that walks an expression.


def choose_stored(graph: Graph) -> tuple[set[Node], set[Node]]:
    """The nodes that must be stored, and those that are stored only to save work."""
    needed = _must_be_stored(graph)
    costs, stored = _store_early(graph, needed), set(needed)
    _store_shared(graph, stored, costs)
    return needed, stored - needed


def also_stored(graph: Graph, needed: set[Node]) -> set[Node]:
    """These nodes, and all that would be stored beside them. It works on a captured graph too."""
    stored = set(needed)
    _store_shared(graph, stored, _store_early(graph, stored))
    return stored


@functools.lru_cache(maxsize=1024)
def typical_numel(shape: Shape) -> int:
    return math.prod(map(hint, shape))


def strided_layout(view: Node) -> tuple[tuple[Index, ...], Index] | None:
    """The strides and offset of a view in its source's memory, if it has any."""
    address = index_maps.address(view.attrs["map"], view.inputs[0].strides)
    return index_maps.as_strides(address, view.shape)


def is_packed_lookup(node: Node) -> bool:
    """Its loop goes a word at a time, which would leave the vectors of any other nearly empty."""
    return node.op == "gather" and node.inputs[0].is_packed


def read_by(product: Node) -> list[Node]:
    """What must be in memory for it. That leaves out packed factors, whose inputs always are."""
    packed = packed_factors(product)
    return [_memory_behind(factor) for factor in product.inputs if factor not in packed]


def looked_up_by(node: Node) -> list[Node]:
    """What must be in memory for a sparse operation: tables, their indices, and starts."""
    if node.operation.kind is not Kind.SEGMENTED and not node.operation.looks_up:
        return []
    table, index = node.inputs[0], node.inputs[len(node.factors)].origin
    while table.operation.is_view or is_widening(table):
        (table,) = table.inputs
    wanted = [table, index] if node.operation.looks_up else [index]
    return [each for each in wanted if each.inputs]


def _memory_behind(factor: Node) -> Node:
    """A product follows strides, and widens half types by itself."""
    position = index_maps.coordinates(factor.shape)
    while factor.operation.is_view or is_widening(factor):
        if factor.operation.is_view:
            position = index_maps.apply(factor.attrs["map"], factor.shape, position)
        address = index_maps.address(position, factor.inputs[0].strides)
        if any(coefficient(address, axis) is None for axis in axes_of(address)):
            break
        factor = factor.inputs[0]
    return factor


def _must_be_stored(graph: Graph) -> set[Node]:
    stored = set(graph.results()) | _around_gathered_rows(graph)
    for node in graph.nodes:
        operation = node.operation
        if operation.is_in_memory or is_packed_lookup(node):
            stored.add(node)
        if operation.kind is Kind.PRODUCT:
            stored.update(read_by(node))
        stored.update(looked_up_by(node))
        if operation.kind is Kind.DECODE:
            stored.update(node.inputs)
        if operation.is_in_place:
            stored.add(node.inputs[0])
        for operand in node.inputs if operation.kind is Kind.OPAQUE else ():
            if operand.operation.is_view and strided_layout(operand):
                stored.add(operand.inputs[0])
            elif not operand.is_constant or _reads_memory(node, operand):
                stored.add(operand)
    return stored


def _around_gathered_rows(graph: Graph) -> set[Node]:
    """Rows that are picked whole need only plain loads, unless a transposition is inlined."""
    stored, picks = set[Node](), dict[Node, frozenset[Node]]()
    for node in graph.nodes:
        kind = node.operation.kind
        if _picks_rows(node):
            source, picks[node] = node.inputs[0], frozenset([node])
            is_much = typical_numel(node.shape) * TINY >= typical_numel(source.shape)
            stored.update([source] * (is_much and _transposes(source)))
        elif len(picks.get(node.inputs[0], ()) if node.inputs else ()) > 1 and _transposes(node):
            (source,) = node.inputs  # Transposing once is quicker than gathering for each of them.
            stored.add(source.inputs[0] if source.operation.is_view else source)
        elif picks and (kind is Kind.ELEMENTWISE or node.operation.is_view):
            found = frozenset[Node]().union(*[picks.get(each, ()) for each in node.inputs])
            picks.update({node: frozenset(list(found)[:2])} if found else {})
    return stored


def _picks_rows(node: Node) -> bool:
    if node.operation.kind is not Kind.READ or node.operation.indices_from is None:
        return False
    source, innermost = node.inputs[0], node.inputs[0].order[-1:]
    return any(dim >= len(node.inputs) - 1 and hint(source.shape[dim]) > TINY for dim in innermost)


def _transposes(node: Node) -> bool:
    return node.is_copy and node.order[-1:] != node.inputs[0].order[-1:]


def _reads_memory(call: Node, operand: Node) -> bool:
    """Whether a call's generated code needs even a constant to be in memory."""
    return call.callee in ATTENTION or (call.callee in IRREGULAR and operand is call.inputs[0])


def _store_early(graph: Graph, stored: set[Node]) -> dict[Node, int]:
    """Store what cannot wait for its users, and return what each node costs a user."""
    last_use = {used: at for at, node in enumerate(graph.nodes) for used in node.inputs}
    overwritten = {x.inputs[0]: at for at, x in enumerate(graph.nodes) if x.operation.is_in_place}
    costs: dict[Node, int] = {}
    depths: dict[Node, int] = {}
    deadlines: dict[Node, float] = {}  # When the first memory that a node reads is overwritten.

    def store(node: Node) -> None:
        stored.add(node)
        costs[node], depths[node], deadlines[node] = LOAD, 0, overwritten.get(node, math.inf)

    for node in graph.nodes:
        operation, repeats = node.operation, 1
        if operation.kind is Kind.READ:
            source = node.inputs[0]
            repeats = typical_numel(node.shape) // max(typical_numel(source.shape), 1)
            # A tiny broadcast is unrolled, and its copies then share the work.
            if repeats > TINY and costs[source] > CHEAP:
                store(source)
        cost = operation.cost + sum(costs[each] for each in set(node.inputs))
        costs[node] = min(cost - (repeats > 1 and cost == LOAD), 1000)
        depths[node] = 1 + max((depths[each] for each in node.inputs), default=0)
        deadlines[node] = min((deadlines[each] for each in node.inputs), default=math.inf)
        is_too_deep = depths[node] > DEEPEST and not operation.is_view
        if node in stored or is_too_deep or last_use.get(node, 0) > deadlines[node]:
            store(node)
    return costs


def _move(node: Node, position: int) -> object:
    """Equal for operands that are read at the same places, as a gather's indices all are."""
    if node.operation.kind is Kind.READ and position:
        return node.shape, index_maps.coordinates(node.shape)[: len(node.inputs[position].shape)]
    return (
        (node.shape, node.attrs["map"]) if node.operation.is_view and "map" in node.attrs else node
    )


def _store_shared(graph: Graph, stored: set[Node], costs: dict[Node, int]) -> None:
    """Store what is costly and would be computed more than once."""
    shared, smaller = _shared(graph, stored, costs)
    if smaller:
        stored |= smaller
        shared, _ = _shared(graph, stored, costs)
    stored |= shared


def _shared(graph: Graph, stored: set[Node], costs: dict[Node, int]) -> tuple[set[Node], set[Node]]:
    """What too many demands reach; and smaller nodes that could be stored instead of some.

    A demand is one way of reaching a node from a loop. Two paths that pass through equal
    views ask for the same elements, and so are one demand.
    """
    stored, smaller = set(stored), set[Node]()
    forks: dict[Node, Node] = {}  # The last node on the way to a loop that has several demands.
    demands: dict[Node, dict[object, int]] = collections.defaultdict(dict)  # With how many points.
    paths: dict[tuple[object, object], int] = {}
    for node in reversed(graph.nodes):
        own, numel, kind = demands.pop(node, {}), typical_numel(node.shape), node.operation.kind
        if len(own) > 1 and costs[node] > CHEAP and not node.operation.is_view:
            is_repeated, fork = sum(own.values()) > numel, forks.setdefault(node, node)
            if node not in stored and (is_repeated or len(own) > TINY):
                stored.add(node)
                if not is_repeated and typical_numel(fork.shape) < numel:
                    smaller.add(fork)
        if node in stored:
            reduces = kind in (Kind.REDUCTION, Kind.SEGMENTED)
            own = {node: typical_numel(node.inputs[0].shape) if reduces else numel}
        for position, source in enumerate(node.inputs):
            if source in stored:
                continue
            if node in forks and node not in stored:
                forks.setdefault(source, forks[node])
            is_part = kind is Kind.WRITE and position > 0
            moves = is_part or kind is Kind.READ
            part = typical_numel(source.shape) if is_part else 0
            move = _move(node, position) if moves and own else None
            for demand, points in own.items():
                path = paths.setdefault((demand, move), len(paths)) if moves else demand
                demands[source][path] = points * part // numel if is_part else points
    return stored, smaller
