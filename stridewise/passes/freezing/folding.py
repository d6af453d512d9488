"""Fold what follows a convolution for each channel, as batch norm does, into its filters.

`(conv(x, w) - mean) * scale + bias` becomes `conv(x, w * scale) + (bias - mean * scale)`, which
changes only the rounding inside a product.
"""

from __future__ import annotations

from collections.abc import Container
from typing import NamedTuple

from stridewise.eager.core import dtypes
from stridewise.ir.graph import Graph, Node

CHANNELS = 1  # The dimension of an image.
AFFINE = {"add": False, "sub": False, "mul": True}  # With whether each scales the filters too.


class Fold(NamedTuple):
    """The new filters and bias are in no graph, but follow from the nodes of the old one."""

    call: Node
    steps: list[Node]  # Those that it makes needless, in order.
    filters: Node
    bias: Node


def find_folds(graph: Graph, fixed: Container[Node]) -> list[Fold]:
    """Nothing else may use a value on the way."""
    uses = graph.uses()
    runs: dict[Node, list[Node]] = {}  # By their last nodes.
    for node in graph.nodes:
        if node.callee == "convolution" and node.call is not node:
            filters = node.inputs[0].inputs[1]
            if filters in fixed and filters.origin.dtype is node.dtype is dtypes.float32:
                runs[node] = [node]
        elif node.op in AFFINE and (earlier := node.inputs[0]) in runs:
            is_alone = uses[earlier] == 1 and node.order == earlier.order
            if is_alone and _is_per_channel(node.inputs[1], fixed):
                runs[node] = [*runs.pop(earlier), node]
    return [_folded(*run) for run in runs.values() if any(AFFINE.get(x.op) for x in run)]


def along(graph: Graph, vector: Node, model: Node, dim: int) -> Node:
    """A vector, repeated in all other dimensions of a model's shape."""
    strides = tuple([int(each == dim) for each in range(len(model.shape))])
    return graph.like(model, "as_strided", [vector], strides=strides, offset=0)


def _is_per_channel(operand: Node, fixed: Container[Node]) -> bool:
    if not operand.operation.is_view or (source := operand.inputs[0]) not in fixed:
        return False
    numbers = [*operand.attrs["strides"], operand.attrs["offset"]]
    is_spread = all(type(x) is int and x == (at == CHANNELS) for at, x in enumerate(numbers))
    return is_spread and source.numel == operand.shape[CHANNELS]


def _folded(result: Node, *steps: Node) -> Fold:
    graph, (call,) = Graph(), result.inputs
    filters = call.inputs[1]
    bias = graph.constant(0.0, filters.shape[:1], filters.dtype)
    for step in steps:
        vector = along(graph, step.inputs[1].inputs[0], bias, 0)
        bias = graph.elementwise(step.op, bias, vector)
        if AFFINE[step.op]:
            filters = graph.elementwise(step.op, filters, along(graph, vector, filters, 0))
    return Fold(call, list(steps), filters, bias)
