"""The graph IR: SSA values that are whole tensors, and operations with no effects. See `ops`."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

from stridewise.eager.capturing.source import SourceLine
from stridewise.eager.capturing.symbols import Symbolic
from stridewise.eager.core import dtypes
from stridewise.eager.core.dtypes import DType
from stridewise.eager.core.primitive import Primitive
from stridewise.eager.core.spec import OperandSpec, Spec, is_complex, make_spec
from stridewise.eager.core.state import local
from stridewise.eager.runtime.backends import HOST
from stridewise.eager.runtime.memory import Array
from stridewise.ir import index_maps, symbolic
from stridewise.ir.index_maps import IndexMap, Order, Shape
from stridewise.ir.ops import OPERATIONS, Kind, Operation
from stridewise.ir.symbolic import Index

IMPURE = {name for name, operation in OPERATIONS.items() if not operation.is_pure}


@dataclasses.dataclass(frozen=True, eq=False)
class EagerKernel:
    """What a `call` node runs. The graph has each complex number as a pair of reals."""

    primitive: Primitive
    specs: tuple[OperandSpec, ...]  # A Python number is given as a 0-d tensor, and has its type.
    attrs: dict[str, Any]
    results: tuple[Spec, ...]
    several: bool  # The primitive returns a tuple.

    @property
    def name(self) -> str:
        """What passes and back ends know it by. None may take pairs for plain reals."""
        has_pairs = any(map(is_complex, self.specs))
        return f"complex_{self.primitive.name}" if has_pairs else self.primitive.name

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        given = zip(map(from_pairs, arrays, self.specs), self.specs)
        operands = [x if type(spec) is Spec else x.item() for x, spec in given]
        result = self.results if self.several else self.results[0]
        computed = local.state.quietly(
            self.primitive.run, HOST, self.specs, operands, self.attrs, result
        )
        return list(map(as_pairs, computed)) if self.several else [as_pairs(computed)]


def from_pairs(array: Array, spec: OperandSpec) -> Array:
    """An operand as its kernel takes it."""
    if not is_complex(spec):
        return array
    array = array if array.strides[-1] == array.itemsize else array.copy(order="C")
    return array.view(f"c{2 * array.itemsize}")[..., 0]


def as_pairs(array: Array) -> Array:
    """A kernel's result as the graph takes it."""
    return array[..., None].view(f"f{array.itemsize // 2}") if array.dtype.kind == "c" else array


@dataclasses.dataclass(eq=False, slots=True, repr=False)
class Node:
    """An operation and the tensor that it yields."""

    op: str
    inputs: tuple[Node, ...]
    shape: Shape
    dtype: DType
    order: Order  # How the tensor lies in memory, if it is ever stored: as it does in eager mode.
    attrs: dict[str, Any]
    source: SourceLine | None

    @property
    def operation(self) -> Operation:
        return OPERATIONS[self.op]

    @property
    def viewed(self) -> Shape:
        """The shape whose axes the node's index map, index or strides go by."""
        is_write = self.operation.kind is Kind.WRITE
        return self.attrs.get("viewed", self.inputs[1].shape) if is_write else self.shape

    @property
    def numel(self) -> Index:
        return symbolic.product(self.shape)

    @property
    def strides(self) -> tuple[Index, ...]:
        return index_maps.dense_strides(self.shape, self.order)

    @property
    def is_constant(self) -> bool:
        return self.op == "constant"

    @property
    def number(self) -> Any:
        """The one value of all its elements, if it is a constant that has one."""
        return self.attrs.get("value")

    @property
    def is_undefined(self) -> bool:
        """Whether its elements may be anything, as those of `empty` are."""
        return self.attrs.get("value", 0) is None

    @property
    def is_copy(self) -> bool:
        """Whether it changes nothing but where its input's elements lie."""
        return self.op == "convert" and self.inputs[0].dtype is self.dtype

    @property
    def factors(self) -> tuple[Node, ...]:
        """Its inputs before those that are indices."""
        return self.inputs[: self.operation.indices_from]

    @property
    def first_version(self) -> Node:
        """What the writes that lead to it started from."""
        node = self
        while node.operation.kind is Kind.WRITE:
            node = node.inputs[0]
        return node

    @property
    def origin(self) -> Node:
        """Where its elements come from, behind any views and conversions."""
        node = self
        while node.operation.forwards:
            (node,) = node.inputs
        return node

    @property
    def is_packed(self) -> bool:
        """Whether its elements are a decoder's, which a copy would hide from a product."""
        return self.origin.operation.kind is Kind.DECODE

    @property
    def is_call(self) -> bool:
        """Whether it runs an eager kernel. The results of that are nodes of their own."""
        return self.op == "call"

    @property
    def call(self) -> Node | None:
        """The call that it is, or is a result of."""
        if self.operation.kind is not Kind.OPAQUE:
            return None
        return self.inputs[0] if self.op == "result" else self

    @property
    def callee(self) -> str | None:
        """For a call or one of its results, the name of the primitive."""
        call = self.call
        return call.attrs["kernel"].name if call else None


def number_key(number: Any) -> object:
    """0.0 and -0.0 are equal but not the same, and NaN is the same but not equal."""
    return id(number) if isinstance(number, Symbolic) else repr(number)


def is_same_number(a: Any, b: Any) -> bool:
    """Equality, except that zeros of different signs differ and NaN is itself."""
    if a == b:
        return bool(a) or math.copysign(1, a) == math.copysign(1, b)
    return bool(a != a and b != b)


def usual_specs(inputs: Sequence[Node]) -> tuple[Spec, ...]:
    """What an eager kernel is taken to have been recorded with, if nothing says otherwise."""
    return tuple(make_spec(tuple(map(symbolic.hint, x.shape)), x.dtype) for x in inputs)


class Graph:
    """Nodes in program order, with CSE by hash-consing: adding a node again returns the old one."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.inputs: list[Node] = []
        self.outputs: list[tuple[Node, Order]] = []  # Each with the layout that it must have.
        self.writes: dict[Node, Node] = {}  # Inputs, and the values that they must end up with.
        self.source: SourceLine | None = None  # The user's line, for the nodes that are added next.
        self._known: dict[tuple[Any, ...], Node] = {}

    def add(
        self,
        op: str,
        inputs: Sequence[Node],
        shape: Shape,
        dtype: DType,
        order: Order | None = None,
        *,
        unique: bool = False,
        **attrs: Any,
    ) -> Node:
        order = index_maps.natural_order(shape) if order is None else order
        node = Node(op, tuple(inputs), shape, dtype, order, attrs, self.source)
        if not unique and op not in IMPURE:
            details = number_key(attrs["value"]) if op == "constant" else tuple(attrs.items())
            known = self._known.setdefault((op, node.inputs, shape, dtype, order, details), node)
            if known is not node:
                return known
        self.nodes.append(node)
        return node

    def like(self, model: Node, op: str, inputs: Sequence[Node], **attrs: Any) -> Node:
        """A node with the shape, dtype and layout of another."""
        return self.add(op, inputs, model.shape, model.dtype, model.order, **attrs)

    def rebuilt(self, node: Node, inputs: Sequence[Node]) -> Node:
        """The same operation on other inputs."""
        return self.like(node, node.op, inputs, **node.attrs)

    def include(self, nodes: Iterable[Node], copies: dict[Node, Node]) -> None:
        """Copy in another graph's nodes, except those that `copies` has already. It is updated."""
        for node in nodes:
            if node not in copies:
                self.source = node.source
                copies[node] = self.rebuilt(node, [copies[each] for each in node.inputs])

    def input(self, shape: Shape, dtype: DType, order: Order | None = None) -> Node:
        self.inputs.append(self.add("input", (), shape, dtype, order))
        return self.inputs[-1]

    def constant(self, value: Any, shape: Shape, dtype: DType, order: Order | None = None) -> Node:
        return self.add("constant", (), shape, dtype, order, value=value)

    def view(self, source: Node, shape: Shape, index_map: IndexMap) -> Node:
        if shape == source.shape and index_map == index_maps.coordinates(shape):
            return source
        layout = index_maps.as_strides(index_maps.address(index_map, source.strides), shape)
        order = index_maps.order_of(shape, layout[0]) if layout else None
        return self.add("view", [source], shape, source.dtype, order, map=index_map)

    def iota(self, shape: Shape) -> Node:
        """Each element's position in row-major order."""
        return self.add("iota", (), shape, dtypes.int64, index=index_maps.row_major(shape))

    def scatter(
        self,
        target: Node,
        operands: Sequence[Node],
        order: Order,
        accumulate: bool,
        op: str = "scatter",
    ) -> Node:
        shape = target.shape
        attrs: dict[str, Any] = {
            "map": index_maps.coordinates(shape),
            "viewed": shape,
            "accumulate": accumulate,
        }
        return self.add(op, [target, *operands], shape, target.dtype, order, **attrs)

    def reshape(self, source: Node, shape: Shape) -> Node:
        flat = index_maps.row_major(shape)
        order = index_maps.natural_order(source.shape)
        return self.view(source, shape, index_maps.position_at(flat, source.shape, order))

    def convert(self, source: Node, dtype: DType) -> Node:
        if source.dtype is dtype:
            return source
        return self.add("convert", [source], source.shape, dtype, source.order)

    def elementwise(self, op: str, *operands: Node, order: Order | None = None) -> Node:
        dtype = OPERATIONS[op].gives or operands[-1].dtype
        order = operands[0].order if order is None else order
        return self.add(op, operands, operands[0].shape, dtype, order)

    def reduce(self, op: str, source: Node, dims: Sequence[int]) -> Node:
        shape = tuple(1 if dim in dims else size for dim, size in enumerate(source.shape))
        return self.add(op, [source], shape, source.dtype, dims=tuple(dims))

    def dot(self, a: Node, b: Node, dims: Sequence[int], order: Order) -> Node:
        """`order` may name dimensions that the result does not have."""
        whole = index_maps.common_shape(a.shape, b.shape)
        shape = tuple(1 if dim in dims else size for dim, size in enumerate(whole))
        order = tuple([dim for dim in order if shape[dim] != 1])
        return self.add("dot", [a, b], shape, a.dtype, order, dims=tuple(dims))

    def results(self) -> list[Node]:
        """The nodes whose values leave the graph."""
        return [node for node, _ in self.outputs] + list(self.writes.values())

    def uses(self) -> collections.Counter[Node]:
        """How often each node is an input of another, or leaves the graph."""
        return collections.Counter(self.results() + [x for node in self.nodes for x in node.inputs])

    def end_like(self, model: Graph, copies: Mapping[Node, Node]) -> None:
        """Give it the outputs and the writes of the graph whose nodes it has copies of."""
        self.outputs = [(copies[node], order) for node, order in model.outputs]
        self.writes = {copies[old]: copies[new] for old, new in model.writes.items()}

    def behind(self, wanted: Iterable[Node], limits: Container[Node] = ()) -> list[Node]:
        """These nodes and those that they depend on, going no further back than the limits."""
        reached = set(wanted)
        for node in reversed(self.nodes):
            if node in reached and node not in limits:
                reached.update(node.inputs)
        return [node for node in self.nodes if node in reached]

    def overwrite(self, target: Node, value: Node) -> Node:
        """The value as a later version of the target, which is what an input must end up with."""
        if value.first_version is target.first_version:
            return value
        return self.like(target, "write", [target, value], strides=target.strides, offset=0)

    def versions_of_inputs(self) -> set[Node]:
        """The written inputs, and each write on the way to their final values."""
        versions = set(self.writes.values())
        for node in reversed(self.nodes):
            if node in versions:
                versions.update(node.inputs[:1])
        return versions


# Given the new graph, an old node and its inputs' replacements: its own replacement, None to
# keep it as it is.
Rule = Callable[[Graph, Node, list[Node]], Node | None]


def rewrite(graph: Graph, rules: Rule | Mapping[str, Rule]) -> Graph:
    """A new graph, built from the old one's nodes by a rule, or by one for each operation."""
    new, replaced = Graph(), dict[Node, Node]()
    for node in graph.inputs:
        new.source = node.source
        replaced[node] = new.input(node.shape, node.dtype, node.order)
    for node in graph.nodes:
        if node not in replaced:
            new.source, inputs = node.source, [replaced[each] for each in node.inputs]
            rule = rules if callable(rules) else rules.get(node.op)
            replacement = rule(new, node, inputs) if rule else None
            replaced[node] = replacement or new.rebuilt(node, inputs)
    new.end_like(graph, replaced)
    return new
