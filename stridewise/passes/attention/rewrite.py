"""Replace attention that is written by hand with FlashAttention, which never stores its scores."""

from __future__ import annotations

import math
from typing import Any

from stridewise.eager.core import dtypes
from stridewise.eager.core.primitive import Primitive
from stridewise.eager.ops.neural.attention import ATTENTION, ATTENTION_GRADIENTS
from stridewise.ir import index_maps, symbolic
from stridewise.ir.graph import EagerKernel, Graph, Node, rewrite, usual_specs
from stridewise.ir.index_maps import Shape
from stridewise.passes.attention.causality import on_either_side
from stridewise.passes.attention.patterns import Attention, find_attention, number_in, swapped
from stridewise.passes.graph.dead_nodes import remove_dead_nodes
from stridewise.passes.graph.simplify import broadcast, view
from stridewise.passes.matching import Match


def recognise_attention(graph: Graph) -> Graph:
    graph = remove_dead_nodes(graph)
    copies: dict[Node, Node] = {}
    replacements = [Replacement(pattern, copies) for pattern in find_attention(graph)]
    owners = {x: each for each in replacements if each.is_possible for x in each.pattern.products}
    if not owners:
        return graph

    def rule(new: Graph, node: Node, inputs: list[Node]) -> Node:
        if not copies:
            copies.update(zip(graph.inputs, new.inputs))
        copies[node] = (
            owners[node].product(new, node) if node in owners else new.rebuilt(node, inputs)
        )
        return copies[node]

    return remove_dead_nodes(rewrite(graph, rule))


class Replacement:
    """Builds the calls for one pattern, each when its first result is wanted."""

    def __init__(self, pattern: Attention, copies: dict[Node, Node]) -> None:
        self.pattern, self._copies, self._shape = pattern, copies, pattern.weights.shape
        self._attrs: dict[str, Any] = {"scale": 1.0, "causal": False, "fill": -math.inf}
        self._masks: list[tuple[Node, bool]] = []  # With whether it must be negated.
        self._factors: list[tuple[str, Node]] = []  # Scales that are tensors, for the query.
        self._forward: list[Node] = []
        self._backward: list[Node] = []
        self.is_possible = all(map(self._take_in, pattern.steps))

    def _take_in(self, step: Match) -> bool:
        """The call scales, then applies masks with one value to fill in, then hides the future."""
        named, (op,) = step.named, step.pattern.ops
        if "scale" in named:
            return self._scale(op, named["scale"])
        if "fill" in named:
            mask = named.get("hides") or named["shows"]
            return self._choose(mask, "hides" in named, number_in(named["fill"]))
        if "bias" in named and on_either_side(named["bias"]) == (0, -math.inf):
            self._attrs["causal"] = True
        elif "bias" in named:
            self._masks.append((named["bias"], False))
        return True

    def _scale(self, op: str, scale: Node) -> bool:
        attrs, number = self._attrs, number_in(scale)
        if number is None:
            self._factors.append((op, scale.inputs[0]))
            return not (self._masks or attrs["causal"])  # It could be negative.
        attrs["scale"] *= number if op == "mul" else 1 / number
        hides_only = all(mask.dtype is dtypes.bool_ for mask, _ in self._masks)
        return hides_only and attrs["fill"] == -math.inf

    def _choose(self, mask: Node, hides: bool, number: float | None) -> bool:
        attrs = self._attrs
        if on_either_side(mask) == (not hides, hides) and number == -math.inf:
            attrs["causal"] = True
            return True
        is_first = not any(each.dtype is dtypes.bool_ for each, _ in self._masks)
        self._masks.append((mask, hides))
        fill, attrs["fill"] = attrs["fill"], number
        return number == -math.inf == fill or (not attrs["causal"] and (is_first or fill == number))

    def product(self, graph: Graph, old: Node) -> Node:
        role, is_transposed = self.pattern.products[old]
        self._forward = self._forward or self._attend(graph)
        if role == "result":
            node = self._forward[0]
        else:
            self._backward = self._backward or self._differentiate(graph)
            node = self._backward[("by_query", "by_key", "by_value").index(role)]
            node = self._scaled(graph, node) if role == "by_query" else node
        return _transposed(graph, node) if is_transposed else node

    def _scaled(self, graph: Graph, node: Node) -> Node:
        for op, scalar in self._factors:
            factor = view(graph, self._copies[scalar], node.shape, (0,) * len(scalar.shape))
            node = graph.elementwise(op, node, factor)
        return node

    def _attend(self, graph: Graph) -> list[Node]:
        query, key, value, *masks = self._operands(graph)
        rows = self._shape[:-1]
        shapes = [(*rows, value.shape[-1]), (*rows, 1), (*rows, 1)]
        result, peaks, totals = self._call(graph, ATTENTION, [query, key, value, *masks], shapes)
        # By hand, a query that sees no key gets NaN, and so do the gradients.
        is_blind = graph.elementwise("eq", totals, graph.constant(0.0, totals.shape, totals.dtype))
        return [_nan_where(graph, is_blind, result), peaks, _nan_where(graph, is_blind, totals)]

    def _differentiate(self, graph: Graph) -> list[Node]:
        assert self.pattern.grad is not None
        query, key, value, *masks = self._operands(graph)
        (result, peaks, totals), grad = self._forward, self._matrix(graph, *self.pattern.grad)
        terms = graph.elementwise("mul", result, grad)
        means = graph.reduce("sum", terms, [len(self._shape) - 1])
        operands = [query, key, value, grad, peaks, totals, means, *masks]
        return self._call(graph, ATTENTION_GRADIENTS, operands, [x.shape for x in operands[:3]])

    def _operands(self, graph: Graph) -> list[Node]:
        pattern = self.pattern
        assert pattern.value is not None
        given = (pattern.query, False), (pattern.columns, True), pattern.value
        masks = [
            _negated(graph, self._copies[mask]) if is_negated else self._copies[mask]
            for mask, is_negated in self._masks
        ]
        query, key, value = (self._matrix(graph, *each) for each in given)
        return [self._scaled(graph, query), key, value, *masks]

    def _matrix(self, graph: Graph, old: Node, is_transposed: bool) -> Node:
        node = _transposed(graph, self._copies[old]) if is_transposed else self._copies[old]
        return broadcast(graph, node, (*self._shape[:-2], *node.shape[-2:]))

    def _call(
        self, graph: Graph, primitive: Primitive, operands: list[Node], shapes: list[Shape]
    ) -> list[Node]:
        dtype = operands[0].dtype
        # With no specs for its results, it can run only as generated code.
        kernel = EagerKernel(primitive, usual_specs(operands), self._attrs, (), several=True)
        call = graph.add("call", operands, (), dtype, kernel=kernel)
        return [graph.add("result", [call], x, dtype, position=at) for at, x in enumerate(shapes)]


def _transposed(graph: Graph, node: Node) -> Node:
    shape = swapped(node.shape)
    return view(graph, node, shape, swapped(index_maps.coordinates(shape)))


def _nan_where(graph: Graph, condition: Node, node: Node) -> Node:
    nan = graph.constant(math.nan, node.shape, node.dtype)
    condition = broadcast(graph, condition, node.shape)
    return graph.elementwise("where", condition, nan, node, order=node.order)


def _negated(graph: Graph, mask: Node) -> Node:
    """Negate a mask before it is broadcast, since the result is stored."""
    at = index_maps.coordinates(mask.shape)
    index_map = mask.attrs["map"] if mask.operation.is_view else at
    used = {axis for index in index_map for axis in symbolic.axes_of(index)}
    shape = tuple([size if used & symbolic.axes_of(i) else 1 for size, i in zip(mask.shape, at)])
    compact = view(graph, mask, shape, index_maps.coordinates(shape))
    return broadcast(graph, graph.elementwise("bitwise_not", compact), mask.shape)
