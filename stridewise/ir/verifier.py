"""Check that a graph is well formed. Tests run this after every pass."""

from __future__ import annotations

from collections.abc import Sequence

from stridewise.eager.core import dtypes
from stridewise.eager.core.dtypes import DType
from stridewise.ir import index_maps, symbolic
from stridewise.ir.graph import EagerKernel, Graph, Node
from stridewise.ir.index_maps import IndexMap, Shape
from stridewise.ir.ops import OPERATIONS, Attribute, Kind, Operation
from stridewise.ir.printer import graph_text

ATTRIBUTE_TYPES: dict[Attribute, type | tuple[type, ...]] = {
    Attribute.NUMBER: (int, float, type(None)),
    Attribute.FLAG: bool,
    Attribute.INTEGER: int,
    Attribute.DIMS: tuple,
    Attribute.SIZE: (int, symbolic.Polynomial),
    Attribute.SIZES: tuple,
    Attribute.INDEX: (int, symbolic.Polynomial),
    Attribute.MAP: tuple,
    Attribute.KERNEL: EagerKernel,
}


class InvalidIR(Exception):
    """A graph or a program of loops breaks a rule of its IR."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise InvalidIR(problem)


def verify_graph(graph: Graph) -> None:
    for node in graph.nodes:  # First, since such a graph cannot even be printed.
        require(node.op in OPERATIONS, f"unknown operation `{node.op}`")
    defined: set[Node] = set()
    overwritten: set[Node] = set()
    for number, node in enumerate(graph.nodes):
        try:
            require(defined.issuperset(node.inputs), "an input is not defined before its use")
            require(overwritten.isdisjoint(node.inputs), "an input has been overwritten")
            _verify_node(node)
        except InvalidIR as error:
            raise InvalidIR(f"%{number}: {error}\n{graph_text(graph)}") from None
        defined.add(node)
        # Until `write_in_place` has run, a scatter's target can have later readers.
        if node.operation.is_in_place and node.operation.indices_from is None:
            overwritten.add(node.inputs[0])
    require((defined - overwritten).issuperset(graph.results()), "a result does not exist")
    for target, value in graph.writes.items():
        require(target in graph.inputs, "only inputs can be written")
        require(
            (target.shape, target.dtype) == (value.shape, value.dtype), "a write changes a type"
        )
        require(value.first_version is target, "an input's last value is no write to it")


def verify_signature(operation: Operation, inputs: Sequence[DType], result: DType) -> None:
    """The arity and the dtype rule, which hold in loops as they do in graphs."""
    surplus = len(inputs) - operation.arity
    require(surplus == 0 or (surplus > 0 and operation.is_variadic), "wrong number of inputs")
    if operation.kind in (Kind.OPAQUE, Kind.DECODE):
        return
    start, stop = operation.conditions, operation.indices_from or len(inputs)
    operands = set(inputs[start:stop])
    require(set(inputs[:start]) <= {dtypes.bool_}, "a condition must be bool")
    require(set(inputs[stop:]) <= {dtypes.int64}, "indices must be int64")
    require(len(operands) <= 1, "operands differ in dtype")
    require(operands.issubset(operation.takes), f"{operation.name} does not take this dtype")
    require(operation.gives_any or result is (operation.gives or inputs[start]), "wrong dtype")


def _verify_node(node: Node) -> None:
    operation = node.operation
    require(tuple(sorted(node.order)) == index_maps.natural_order(node.shape), "bad order")
    require(node.attrs.keys() == operation.attrs.keys(), "wrong attributes")
    for name, kind in operation.attrs.items():
        require(isinstance(node.attrs[name], ATTRIBUTE_TYPES[kind]), f"wrong type of {name}")
    verify_signature(operation, [each.dtype for each in node.inputs], node.dtype)
    match operation.kind:
        case Kind.ELEMENTWISE:
            require(all(x.shape == node.shape for x in node.inputs), "operands differ in shape")
        case Kind.REDUCTION | Kind.PRODUCT:
            _verify_reduction(node)
        case Kind.SCAN:
            require(all(x.shape == node.shape for x in node.inputs), "operands differ in shape")
            require(node.attrs["dim"] in node.order, "a scan needs a dimension to run along")
        case Kind.SEGMENTED:
            _verify_segments(node)
        case Kind.READ:
            _verify_indexing(node, node.shape)
        case Kind.WRITE:
            require(node.shape == node.inputs[0].shape, "a write changes the shape")
            _verify_indexing(node, node.inputs[1].shape)


def _verify_reduction(node: Node) -> None:
    require(all(len(x.shape) == len(node.shape) for x in node.inputs), "operands differ in rank")
    whole = index_maps.common_shape(node.inputs[0].shape, node.inputs[-1].shape)
    kept = tuple(1 if dim in node.attrs["dims"] else size for dim, size in enumerate(whole))
    require(node.shape == kept, "wrong shape of a reduction")


def _verify_segments(node: Node) -> None:
    factors, (starts, *runs) = node.factors, node.inputs[len(node.factors) :]
    require([len(x.shape) for x in runs] in ([], [1]), "wrong runs")
    require(all(len(x.shape) == len(node.shape) for x in factors), "operands differ in rank")
    whole = index_maps.common_shape(factors[0].shape, factors[-1].shape)
    kept = tuple(1 if dim in node.attrs["dims"] else size for dim, size in enumerate(whole))
    is_fit = len(starts.shape) == 1 and node.shape[1:] == kept[1:]
    # Nothing says how symbols are related.
    is_fit = is_fit and not (isinstance(gap := starts.shape[0] - node.shape[0], int) and gap != 1)
    require(is_fit, "wrong shape of a segmented reduction")


def _verify_indexing(node: Node, moved: Shape) -> None:
    """`moved` is the shape of what is read or written."""
    source, attrs = node.inputs[0], node.attrs
    if (first := node.operation.indices_from) is not None:
        indices = node.inputs[first:]
        rest = attrs.get("viewed", source.shape)[len(indices) :]
        require(all(each.shape + rest == moved for each in indices), "wrong shape")
    if "map" in attrs:
        _verify_map(attrs["map"], node.viewed, source.shape)
    elif "strides" in attrs:
        _verify_map((index_maps.strided(moved, **attrs),), moved, (source.numel,))


def _verify_map(index_map: IndexMap, shape: Shape, source: Shape) -> None:
    require(len(index_map) == len(source), "a map needs one index for each dimension")
    own = set(index_maps.dimension_axes(shape).values())
    for index, size in zip(index_map, source):
        require(symbolic.axes_of(index) <= own, "a map uses an axis of another shape")
        # Ranges are exact only without division, and nothing says how symbols are related.
        atoms = [*symbolic.atoms_of(index), *symbolic.atoms_of(symbolic.bounds(size - index)[0])]
        if all(isinstance(atom, symbolic.Axis) for atom in atoms) and 0 not in shape:
            require(symbolic.is_within(index, size), "a view leaves its source")
