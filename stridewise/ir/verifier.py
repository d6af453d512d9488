"""Check that a graph is well formed. Tests run this after every pass."""

from __future__ import annotations

from stridewise.eager import dtypes
from stridewise.ir import index_maps, symbolic
from stridewise.ir.graph import COMPARISONS, ELEMENTWISE, IN_PLACE, REDUCTIONS, Graph, Node
from stridewise.ir.index_maps import IndexMap, Shape
from stridewise.ir.printer import graph_text


class InvalidGraph(Exception):
    """A graph breaks a rule of the IR."""


def verify(graph: Graph) -> None:
    defined: set[Node] = set()
    overwritten: set[Node] = set()
    for number, node in enumerate(graph.nodes):
        try:
            _require(defined.issuperset(node.inputs), "an input is not defined before its use")
            _require(overwritten.isdisjoint(node.inputs), "an input has been overwritten")
            _require(tuple(sorted(node.order)) == index_maps.natural_order(node.shape), "bad order")
            _verify_node(node)
        except InvalidGraph as error:
            raise InvalidGraph(f"%{number}: {error}\n{graph_text(graph)}") from None
        defined.add(node)
        if node.op == "store":
            overwritten.add(node.inputs[0])
    _require((defined - overwritten).issuperset(graph.results()), "a result does not exist")
    for target, value in graph.writes.items():
        _require(target in graph.inputs, "only inputs can be written")
        _require(
            (target.shape, target.dtype) == (value.shape, value.dtype), "a write changes a type"
        )


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise InvalidGraph(problem)


def _verify_node(node: Node) -> None:
    if node.op in ELEMENTWISE:
        _verify_elementwise(node)
    elif node.op in REDUCTIONS:
        (source,) = node.inputs
        kept = tuple(1 if dim in node.attrs["dims"] else n for dim, n in enumerate(source.shape))
        _require((node.shape, node.dtype) == (kept, source.dtype), "wrong type of a reduction")
    elif node.op == "dot":
        a, b = node.inputs
        _require(len(a.shape) == len(b.shape) == len(node.shape), "operands differ in rank")
        _require(a.dtype is b.dtype is node.dtype, "operands differ in dtype")
        _require(node.dtype in (dtypes.float32, dtypes.float64), "wrong dtype")
    elif node.op in ("as_strided", "write", "view", "update", "gather", *IN_PLACE):
        _verify_indexing(node)
    else:
        _require(node.op in ("input", "constant", "iota", "call", "result"), "unknown operation")


def _verify_elementwise(node: Node) -> None:
    _require(all(each.shape == node.shape for each in node.inputs), "operands differ in shape")
    operands = node.inputs[1:] if node.op == "where" else node.inputs
    _require(len({each.dtype for each in operands}) == 1, "operands differ in dtype")
    if node.op != "convert":
        expected = dtypes.bool_ if node.op in (*COMPARISONS, "signbit") else operands[0].dtype
        _require(node.dtype is expected, "wrong dtype")
        _require(operands[0].dtype not in dtypes.HALVES, "half types are only stored and converted")


def _verify_indexing(node: Node) -> None:
    source = node.inputs[0]
    _require(node.dtype is source.dtype, "indexing changes the dtype")
    if node.op == "gather":
        _verify_indices(source.shape, node.inputs[1:], node.shape)
        return
    shape = node.shape
    if node.op not in ("as_strided", "view"):
        shape = node.inputs[1].shape
        _require(node.shape == source.shape, "a write changes the shape")
        _require(node.inputs[1].dtype is node.dtype, "the written value has another dtype")
    if node.op == "scatter":
        _verify_indices(node.attrs["viewed"], node.inputs[2:], shape)
        shape = node.attrs["viewed"]
    if "map" in node.attrs:
        _verify_map(node.attrs["map"], shape, source.shape)
    else:
        flat = index_maps.address(index_maps.coordinates(shape), node.attrs["strides"])
        _verify_map((flat + node.attrs["offset"],), shape, (source.numel,))


def _verify_indices(source: Shape, indices: tuple[Node, ...], picked: Shape) -> None:
    _require(all(each.dtype is dtypes.int64 for each in indices), "indices must be int64")
    _require(all(each.shape + source[len(indices) :] == picked for each in indices), "wrong shape")


def _verify_map(index_map: IndexMap, shape: Shape, source: Shape) -> None:
    _require(len(index_map) == len(source), "a map needs one index for each dimension")
    own = set(index_maps.dimension_axes(shape).values())
    for index, size in zip(index_map, source):
        _require(symbolic.axes_of(index) <= own, "a map uses an axis of another shape")
        # Ranges are exact only without division, and nothing says how symbols are related.
        atoms = [*symbolic.atoms_of(index), *symbolic.atoms_of(symbolic.bounds(size - index)[0])]
        if all(isinstance(atom, symbolic.Axis) for atom in atoms) and 0 not in shape:
            _require(symbolic.is_within(index, size), "a view leaves its source")
