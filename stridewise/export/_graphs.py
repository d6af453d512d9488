"""Between the stored vocabulary and the compiler's IR. When the IR changes, this file follows."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from stridewise.capture.compile.translate import order_of, spec_of
from stridewise.eager.core import dtypes
from stridewise.eager.core.primitive import PRIMITIVES
from stridewise.eager.ops.neural.convolution import Geometry
from stridewise.export._contents import Case, Operation
from stridewise.export._vocabulary import CALLS, CONVOLUTIONS, FORMS
from stridewise.ir import index_maps, symbolic
from stridewise.ir.fitting import add_resized
from stridewise.ir.graph import EagerKernel, Graph, Node
from stridewise.ir.symbolic import Index

Resolver = Callable[[Index], Index]  # From a stored size to a number, or to other symbols.
# These attributes are not stored, since the shape tells them.
POSITION_COUNTS = {"ranked": "count", "true_positions": "size"}


def operation_of(node: Node, places: dict[Node, int]) -> Operation:
    """A node as it is captured, other than an input. A call is stored as its first result."""
    op, inputs, attrs = node.op, node.inputs, node.attrs
    if op == "result":
        kernel, inputs = inputs[0].attrs["kernel"], inputs[0].inputs
        op, attrs = kernel.primitive.name, kernel.attrs
        if op in CONVOLUTIONS:
            attrs = dataclasses.asdict(attrs["geometry"])
    attrs = {name: attrs[name] for name in FORMS[op].attrs}
    used = tuple([places[each] for each in inputs])
    return Operation(op, used, node.shape, node.dtype, node.order, attrs, node.source)


class Stage(NamedTuple):
    """A graph, and the inputs and weights that it takes. Its outputs are contiguous."""

    graph: Graph
    takes: list[Operation]
    gives: list[int]  # Which of the wanted values its outputs are: all that have elements.


def checking_stage(case: Case, resolve: Resolver) -> Stage:
    """For each check, whether it failed and its culprit. This runs first, and writes nothing."""
    wanted = [at for check in case.checks for at in (check.failed, check.culprit)]
    return _stage(case, wanted, [], resolve)


def main_stage(case: Case, resolve: Resolver) -> Stage:
    return _stage(case, case.outputs, case.writes, resolve)


def _stage(
    case: Case, wanted: Sequence[int], writes: Sequence[tuple[int, int]], resolve: Resolver
) -> Stage:
    graph, operations, nodes = Graph(), case.operations, dict[int, Node]()
    gives = [number for number, at in enumerate(wanted) if operations[at].numel != 0]
    needed = case.behind([*[wanted[number] for number in gives], *[at for _, at in writes]])
    takes = [at for at in needed if operations[at].is_given]
    for at in dict.fromkeys([*takes, *needed]):
        operation = operations[at]
        graph.source = operation.source
        nodes[at] = _add(graph, operation, [nodes[each] for each in operation.inputs], resolve)
    outputs = [nodes[wanted[number]] for number in gives]
    graph.outputs = [(node, index_maps.natural_order(node.shape)) for node in outputs]
    graph.writes = {nodes[target]: nodes[value] for target, value in writes}
    return Stage(graph, [operations[at] for at in takes], gives)


def _add(graph: Graph, operation: Operation, inputs: list[Node], resolve: Resolver) -> Node:
    op, _, _, dtype, order, attrs, _ = operation
    shape = tuple(map(resolve, operation.shape))
    if operation.is_given:
        return graph.input(shape, dtype, order)
    if op == "constant":  # Capture shares no numbers either, so that equal ones may yet differ.
        return graph.add(op, (), shape, dtype, order, unique=True, **attrs)
    if op == "size":
        node = _filled_with_size(graph, resolve(attrs["size"]), shape)
    elif op in CALLS:
        node = _call(graph, operation, inputs, shape)
    else:
        if "strides" in attrs:
            strides = tuple(map(resolve, attrs["strides"]))
            attrs = {"strides": strides, "offset": resolve(attrs["offset"])}
        attrs = {**attrs, "tile": 0} if op == "unpack" else attrs
        node = add_resized(graph, op, inputs, shape, dtype, order, attrs)
    is_as_stored = (node.dtype, node.order) == (dtype, order)
    return node if is_as_stored else graph.add("convert", [node], shape, dtype, order)


def _filled_with_size(graph: Graph, size: Index, shape: tuple[Index, ...]) -> Node:
    if isinstance(size, int):
        return graph.add("constant", (), shape, dtypes.int64, unique=True, value=size)
    return graph.add("iota", (), shape, dtypes.int64, index=size)


def _call(graph: Graph, operation: Operation, inputs: list[Node], shape: tuple[Index, ...]) -> Node:
    """The result has the layout that today's rule gives it, which need not be the stored one."""
    primitive, specs = PRIMITIVES[operation.op], tuple(map(spec_of, inputs))
    attrs: dict[str, Any] = operation.attrs
    if operation.op in CONVOLUTIONS:
        attrs = {"geometry": Geometry(**attrs)}
        if operation.op != "convolution":
            attrs["shape"] = tuple(map(symbolic.hint, shape))
    elif count := POSITION_COUNTS.get(operation.op):
        attrs = {**attrs, count: symbolic.hint(shape[attrs.get("dim", 0)])}
    inferred = primitive.infer(specs, attrs)
    several = isinstance(inferred, tuple)
    spec, *others = inferred if several else (inferred,)
    kernel = EagerKernel(primitive, specs, attrs, (spec, *others), several)
    call = graph.add("call", inputs, (), spec.dtype, kernel=kernel)
    return graph.add("result", [call], shape, spec.dtype, order_of(spec), position=0)
