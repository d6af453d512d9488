"""Local rewrites that leave every bit of every value as it was.

There is no algebra here that floats do not obey: `x * 0` and `x - x` stay, and nothing is
contracted into a fused multiply-add.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from stridewise.eager.core import dtypes
from stridewise.ir import index_maps, symbolic
from stridewise.ir.graph import Graph, Node, rewrite
from stridewise.ir.index_maps import IndexMap, Shape
from stridewise.ir.interpreter import Interpreter
from stridewise.ir.ops import INSTRUCTIONS
from stridewise.ir.symbolic import Index


def simplify(graph: Graph) -> Graph:
    written = graph.versions_of_inputs()

    def update(new: Graph, node: Node, inputs: list[Node]) -> Node:
        return _update(new, node, inputs[0], inputs[1], is_input=node in written)

    rules = {**dict.fromkeys(INSTRUCTIONS, _elementwise), "view": simplify_view, "update": update}
    return rewrite(graph, rules)


def simplify_view(graph: Graph, node: Node, inputs: list[Node]) -> Node:
    return view(graph, inputs[0], node.shape, node.attrs["map"])


def view(graph: Graph, source: Node, shape: Shape, index_map: IndexMap) -> Node:
    """Add a view, looking through whatever its source merely passes on."""
    if shape == source.shape and index_map == index_maps.coordinates(shape):
        return source
    rule = VIEWS_OF.get(source.op)
    found = rule(graph, source, shape, index_map) if rule else None
    return found or graph.view(source, shape, index_map)


def broadcast(graph: Graph, node: Node, shape: Shape) -> Node:
    return view(graph, node, shape, index_maps.within(node.shape, index_maps.coordinates(shape)))


def _of_constant(graph: Graph, source: Node, shape: Shape, index_map: IndexMap) -> Node:
    return graph.constant(source.number, shape, source.dtype)


def _of_iota(graph: Graph, source: Node, shape: Shape, index_map: IndexMap) -> Node:
    (index,) = index_maps.apply([source.attrs["index"]], source.shape, index_map)
    return graph.add("iota", (), shape, source.dtype, index=index)


def _of_view(graph: Graph, source: Node, shape: Shape, index_map: IndexMap) -> Node:
    composed = index_maps.apply(source.attrs["map"], source.shape, index_map)
    return view(graph, source.inputs[0], shape, composed)


def _of_update(graph: Graph, source: Node, shape: Shape, index_map: IndexMap) -> Node | None:
    """Read back what was just written."""
    value = source.inputs[1]
    if (source.attrs["map"], value.shape) == (index_map, shape):
        return value
    found = index_maps.invert(source.attrs["map"], value.shape, index_map)
    return None if found is None or found[0] else view(graph, value, shape, found[1])


VIEWS_OF = {"constant": _of_constant, "iota": _of_iota, "view": _of_view, "update": _of_update}


def _update(graph: Graph, node: Node, target: Node, value: Node, is_input: bool) -> Node:
    index_map = node.attrs["map"]
    if value.operation.reduction and _scatters_into(value, target, index_map):
        attrs = {**value.attrs, "map": index_map}
        return graph.like(node, value.op, [target, *value.inputs[1:]], **attrs)
    found = index_maps.invert(index_map, value.shape, index_maps.coordinates(node.shape))
    if found is not None and not found[0] and not is_input:  # Nothing is left of the target.
        return _snapshot(graph, view(graph, value, node.shape, found[1]), node)
    return graph.like(node, "update", [target, _snapshot(graph, value, value)], map=index_map)


def _snapshot(graph: Graph, value: Node, layout: Node) -> Node:
    """A value that later views cannot look through, to memory that may be overwritten by then."""
    if value.operation.is_computed and value.order == layout.order:
        return value
    return graph.like(layout, "convert", [value])


def _scatters_into(scatter: Node, target: Node, index_map: IndexMap) -> bool:
    """Whether a scatter works on a copy of just this view of the target."""
    source, identity = scatter.inputs[0], index_maps.coordinates(scatter.shape)
    if (scatter.attrs["map"], scatter.attrs["viewed"]) != (identity, scatter.shape):
        return False
    if source is target:
        return index_map == identity
    is_of_target = source.operation.is_view and source.inputs[0] is target
    return is_of_target and source.attrs["map"] == index_map


def _elementwise(graph: Graph, node: Node, inputs: list[Node]) -> Node | None:
    if all(each.number is not None for each in inputs):
        return graph.constant(folded(node, inputs), node.shape, node.dtype, node.order)
    rule = ALGEBRA.get(node.op)
    return rule(graph, node, *inputs) if rule else None


def folded(node: Node, inputs: list[Node]) -> object:
    scalar = Node(node.op, (), (), node.dtype, (), {}, None)
    operands = [np.asarray(dtypes.cast_number(x.number, x.dtype)) for x in inputs]
    with np.errstate(all="ignore"):
        return Interpreter({}).run(scalar, operands).item()


def _by_reciprocal(graph: Graph, node: Node, dividend: Node, divisor: Node) -> Node | None:
    """Multiply instead, where the reciprocal is exact."""
    if divisor.number is None:
        return None
    mantissa, exponent = math.frexp(divisor.number)
    if abs(mantissa) != 0.5 or abs(exponent) >= 100:
        return None
    factor = graph.constant(1 / divisor.number, node.shape, node.dtype)
    return graph.like(node, "mul", [dividend, factor])


def _chosen(graph: Graph, node: Node, condition: Node, *sides: Node) -> Node | None:
    if condition.number is None:
        return None
    side = sides[not condition.number]
    if side.number is not None:
        return graph.constant(side.number, node.shape, node.dtype, node.order)
    return _snapshot(graph, side, node)


def _as_index(combine: Callable[..., Any], graph: Graph, node: Node, *inputs: Node) -> Node | None:
    """Keep `2 * arange(n) + 1` an index, so that gathering with it becomes a plain load."""
    a, b = (each.attrs.get("index", each.number) for each in inputs)
    if node.dtype is not dtypes.int64 or a is None or b is None or (index := combine(a, b)) is None:
        return None
    can_wrap = any(abs(symbolic.hint(end)) >= 2**62 for end in symbolic.bounds(index))
    return None if can_wrap else graph.like(node, "iota", (), index=index)


def _linear_product(a: Index, b: Index) -> Index | None:
    return None if symbolic.axes_of(a) and symbolic.axes_of(b) else a * b


ALGEBRA: dict[str, Callable[..., Node | None]] = {
    "add": functools.partial(_as_index, operator.add),
    "sub": functools.partial(_as_index, operator.sub),
    "mul": functools.partial(_as_index, _linear_product),
    "div": _by_reciprocal,
    "where": _chosen,
}
