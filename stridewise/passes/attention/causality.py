"""Prove that a mask made from positions is causal, however it was written."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from stridewise.eager.core import dtypes
from stridewise.ir import index_maps, symbolic
from stridewise.ir.graph import Graph, Node
from stridewise.ir.index_maps import Position
from stridewise.ir.ops import Kind
from stridewise.ir.symbolic import Axis, Index, Polynomial
from stridewise.passes.graph.simplify import folded

DEEPEST = 16


def on_either_side(mask: Node) -> tuple[Any, Any]:
    """A matrix's one value up to its diagonal, and its one value beyond; None if not proved."""
    *outer, row, _ = index_maps.coordinates(mask.shape)
    distance = Axis(2**30).index
    before, beyond = (*outer, row, row - distance), (*outer, row, row + 1 + distance)
    return _value(mask, before, 0), _value(mask, beyond, 0)


def _value(node: Node, position: Position, depth: int) -> Any:
    """A number, an index, or None."""
    if node.op == "iota":
        return index_maps.apply([node.attrs["index"]], node.shape, position)[0]
    if depth <= DEEPEST and node.operation.is_view:
        inner = index_maps.apply(node.attrs["map"], node.shape, position)
        return _value(node.inputs[0], inner, depth + 1)
    if depth > DEEPEST or node.operation.kind is not Kind.ELEMENTWISE:
        return node.number
    operands = []
    for each in node.inputs:
        if (operand := _value(each, position, depth + 1)) is None:
            return None
        operands.append(operand)
    if any(isinstance(each, Polynomial) for each in operands):
        rule = OF_INDICES.get(node.op)
        return rule(node, *operands) if rule else None
    constant = functools.partial(Graph().constant, shape=())
    return folded(node, [constant(x, dtype=each.dtype) for x, each in zip(operands, node.inputs)])


def _exactly(node: Node, index: Index) -> Index | None:
    """Positions are small, so only a narrow dtype or a huge constant could make them wrap."""
    if node.dtype not in (dtypes.int32, dtypes.int64):
        return None
    return index if max(map(abs, symbolic.terms_of(index).values())) < 2**16 else None


def _is_nonnegative(index: Index) -> bool | None:
    if symbolic.is_nonnegative(index):
        return True
    return False if symbolic.is_nonnegative(-1 - index) else None


OF_INDICES: dict[str, Callable[..., Any]] = {
    "convert": _exactly,
    "add": lambda node, a, b: _exactly(node, a + b),
    "sub": lambda node, a, b: _exactly(node, a - b),
    "ge": lambda node, a, b: _is_nonnegative(a - b),
    "gt": lambda node, a, b: _is_nonnegative(a - b - 1),
    "le": lambda node, a, b: _is_nonnegative(b - a),
    "lt": lambda node, a, b: _is_nonnegative(b - a - 1),
}
