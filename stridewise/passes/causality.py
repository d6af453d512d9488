"""Prove that a mask made from positions is causal, however it was written."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from stridewise.eager import dtypes
from stridewise.ir import index_maps, symbolic
from stridewise.ir.graph import Graph, Node
from stridewise.ir.index_maps import Position
from stridewise.ir.ops import Kind
from stridewise.ir.symbolic import Axis, Polynomial
from stridewise.passes.simplify import folded

DEEPEST = 16
ARITHMETIC: dict[str, Callable[..., Any]] = {
    "convert": lambda a: a,
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
}
# For each comparison of integers, what is not negative just where it holds.
EXCESSES: dict[str, Callable[..., Any]] = {
    "ge": lambda a, b: a - b,
    "gt": lambda a, b: a - b - 1,
    "le": lambda a, b: b - a,
    "lt": lambda a, b: b - a - 1,
}


def on_either_side(mask: Node) -> tuple[Any, Any]:
    """A matrix's one value up to its diagonal, and its one value beyond; None if not proved."""
    *outer, row, _ = index_maps.coordinates(mask.shape)
    distance = Axis(2**30).index
    return _value(mask, (*outer, row, row - distance), 0), _value(
        mask, (*outer, row, row + 1 + distance), 0
    )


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
        return _of_indices(node, operands)
    constant = functools.partial(Graph().constant, shape=())
    return folded(node, [constant(x, dtype=each.dtype) for x, each in zip(operands, node.inputs)])


def _of_indices(node: Node, operands: list[Any]) -> Any:
    if node.op in ARITHMETIC and node.dtype in (dtypes.int32, dtypes.int64):
        index = ARITHMETIC[node.op](*operands)
        # Positions are small, so only a huge constant could make them wrap.
        return index if max(map(abs, symbolic.terms_of(index).values())) < 2**16 else None
    if node.op not in EXCESSES:
        return None
    excess = EXCESSES[node.op](*operands)
    if symbolic.is_nonnegative(excess):
        return True
    return False if symbolic.is_nonnegative(-1 - excess) else None
