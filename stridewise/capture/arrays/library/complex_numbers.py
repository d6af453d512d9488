"""Ufuncs of complex numbers, by the formulas that tensors use."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from stridewise.capture.arrays.library import elements
from stridewise.capture.arrays.tracing.context import block
from stridewise.capture.arrays.tracing.values import Array
from stridewise.capture.compile.pairs.formulas import FORMULAS, Complex
from stridewise.capture.compile.translate import Translator
from stridewise.eager.core.dtypes import DType
from stridewise.eager.core.tensor import Tensor
from stridewise.ir.graph import Graph, Node

COMPOSITES: dict[str, Callable[..., Any]] = {
    "positive": lambda z: z,
    "square": lambda z: z * z,
    "reciprocal": lambda z: 1 / z,
    "isnan": lambda z: np.isnan(z.real) | np.isnan(z.imag),
    "isinf": lambda z: np.isinf(z.real) | np.isinf(z.imag),
    "isfinite": lambda z: np.isfinite(z.real) & np.isfinite(z.imag),
}


def evaluate(op: str, arrays: list[Array]) -> Array | None:
    op = {"conjugate": "conj"}.get(op, op)
    if op == "pow" and list(map(elements.number_of, elements.planes(arrays[1]))) == [2, 0]:
        op, arrays = "square", elements.broadcast(*arrays)[:1]
    if op in COMPOSITES:
        result: Array = COMPOSITES[op](*arrays)
        return result
    if op not in FORMULAS:
        return None
    nodes = [node for each in elements.broadcast(*arrays) for node in elements.planes(each)]
    formula, graph, model = _on_scalars(op, len(nodes), nodes[0].dtype), block().graph, nodes[0]
    copies = dict(zip(formula.inputs, nodes))
    for node in formula.nodes[len(nodes) :]:
        inputs = [copies[each] for each in node.inputs]
        copies[node] = _at_every_element(graph, node, inputs, model)
    return elements.from_parts(
        [copies[node] for node, _ in formula.outputs], is_scalar=not model.shape
    )


def _at_every_element(graph: Graph, node: Node, inputs: list[Node], model: Node) -> Node:
    if node.operation.is_view:
        return inputs[0]
    return graph.add(node.op, inputs, model.shape, node.dtype, model.order, **node.attrs)


@functools.cache
def _on_scalars(op: str, count: int, dtype: DType) -> Graph:
    """The graph of a formula, from the parts of its operands to those of its result."""

    def formula(*parts: Tensor) -> tuple[Tensor, ...]:
        result = FORMULAS[op](*map(Complex, parts[::2], parts[1::2]))
        return (result.real, result.imag) if isinstance(result, Complex) else (result,)

    graph = Graph()
    inputs = [graph.input((), dtype) for _ in range(count)]
    graph.outputs = [(node, ()) for node in Translator(graph, ()).traced(formula, inputs)]
    return graph
