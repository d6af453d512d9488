"""From arrays to nodes and back: reading, writing, casting and broadcasting."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from stridewise.capture.arrays.tracing import integers
from stridewise.capture.arrays.tracing.context import (
    NeedsConstant,
    Unsupported,
    block,
    call,
    tracer,
)
from stridewise.capture.arrays.tracing.scalars import dtype_for, types_of
from stridewise.capture.arrays.tracing.sources import real_dtype, whole_of
from stridewise.capture.arrays.tracing.values import (
    Array,
    Either,
    Integer,
    Number,
    is_constant,
)
from stridewise.eager.core import dtypes, layout
from stridewise.eager.core.dtypes import DType
from stridewise.ir import index_maps, symbolic
from stridewise.ir.graph import Node
from stridewise.ir.index_maps import Order, Shape
from stridewise.ir.ops import Kind
from stridewise.ir.symbolic import Index

Dtype = np.dtype[Any]


def parts(x: Array) -> list[Array]:
    """Views of its real and imaginary parts; or if it is real, itself."""
    if x.dtype.kind != "c":
        return [x]
    real = dataclasses.replace(
        x, dtype=np.dtype(real_dtype(x.dtype).numpy), is_view=True, recipe=None
    )
    return [dataclasses.replace(real, map=(*x.map, part)) for part in range(2)]


def node_of(x: Array) -> Node:
    """What a real array holds now."""
    return block().graph.view(block().read(x.memory), x.shape, x.map)


def contents(x: Array) -> Node:
    """With a last dimension for the pairs, if it is complex."""
    if x.dtype.kind != "c":
        return node_of(x)
    *position, part = index_maps.coordinates(shape := (*x.shape, 2))
    index_map = (*index_maps.apply(x.map, x.shape, tuple(position)), part)
    return block().graph.view(block().read(x.memory), shape, index_map)


def number_in(x: Array) -> Any:
    """Its one value, if that is known now."""
    return number_of(block().read(x.memory)) if x.dtype.kind != "c" else None


def number_of(node: Node) -> Any:
    """That of a constant, after any casts on the way here."""
    if not node.operation.forwards:
        return node.number
    (source,) = node.inputs
    if (number := number_of(source)) is None or source.dtype is node.dtype:
        return number
    return np.array(number, source.dtype.numpy).astype(node.dtype.numpy).item()


def from_node(node: Node, dtype: Dtype | None = None, is_scalar: bool = False) -> Array:
    """A new array."""
    if node.operation.is_borrowed:
        node = block().graph.like(node, "convert", [node])
    return whole_of(block().allocate(node), dtype or np.dtype(node.dtype.numpy), is_scalar)


def from_parts(nodes: Sequence[Node], order: Order | None = None, is_scalar: bool = False) -> Array:
    graph, first = block().graph, nodes[0]
    order = first.order if order is None else order
    if len(nodes) == 1:
        return from_node(_laid_out(first, order), is_scalar=is_scalar)
    pairs = graph.constant(None, (*first.shape, 2), first.dtype, (*order, len(first.shape)))
    for part, node in enumerate(nodes):
        position = (*index_maps.coordinates(first.shape), part)
        pairs = graph.like(pairs, "update", [pairs, _laid_out(node, order)], map=position)
    return from_node(pairs, np.dtype(f"c{2 * first.dtype.itemsize}"), is_scalar)


def _laid_out(node: Node, order: Order) -> Node:
    if node.order == order and not node.operation.is_borrowed:
        return node
    is_free = node.operation.kind is Kind.ELEMENTWISE or node.op == "constant"
    op, inputs, attrs = (node.op, node.inputs, node.attrs) if is_free else ("convert", (node,), {})
    return block().graph.add(op, inputs, node.shape, node.dtype, order, **attrs)


def planes(x: Array) -> list[Node]:
    """The nodes of its parts. Those that it was just made from are not read back from pairs."""
    pairs = block().read(x.memory)
    if x.dtype.kind == "c" and pairs.op == "update" == pairs.inputs[0].op:
        writes, whole = (pairs.inputs[0], pairs), index_maps.coordinates(pairs.shape[:-1])
        if all(
            (y.viewed, y.attrs["map"]) == (pairs.shape[:-1], (*whole, at))
            for at, y in enumerate(writes)
        ):
            return [block().graph.view(write.inputs[1], x.shape, x.map) for write in writes]
    return list(map(node_of, parts(x)))


def planes_as(x: Array, dtype: Dtype) -> list[Node]:
    graph, nodes, target = block().graph, planes(x), real_dtype(dtype)
    if len(nodes) == 2 and target is dtypes.bool_:
        return [graph.elementwise("bitwise_or", *[graph.convert(each, target) for each in nodes])]
    nodes = [graph.convert(each, target) for each in nodes]
    zeros = [graph.constant(0.0, x.shape, target)] if len(nodes) == 1 else []
    return nodes + zeros if dtype.kind == "c" else nodes[:1]


def copy_of(value: Any, dtype: Any, order: Order | None = None, is_scalar: bool = False) -> Array:
    return from_parts(planes_as(as_array(value), np.dtype(dtype)), order, is_scalar)


def cast(x: Array, dtype: Any) -> Array:
    """Perhaps the array itself."""
    return x if x.dtype == dtype else copy_of(x, dtype, is_scalar=x.is_scalar)


def computed_in(dtype: Dtype) -> Dtype:
    return np.dtype(np.float32) if dtype == np.float16 else dtype


def iota(shape: Shape, index: Index) -> Array:
    """`index` is in the coordinates of the shape."""
    return from_node(
        block().graph.add("iota", (), shape, dtypes.int64, index=index), is_scalar=not shape
    )


def positions(shape: Shape, dim: int) -> Array:
    return iota(shape, index_maps.coordinates(shape)[dim])


def as_array(value: Any, dtype: Any = None) -> Array:
    """As `np.asarray` would have it. A Python number must fit the dtype."""
    if isinstance(value, (Integer, Number, Either)):
        scalar = iota((), value.index) if isinstance(value, Integer) else value.scalar
        kind = (types_of(value) or ())[-1]
        return in_range(scalar, np.dtype(dtype or dtype_for(kind)), value)
    if isinstance(value, Array):
        return value if dtype is None else cast(value, dtype)
    if not is_constant(value):
        if type(value) not in (tuple, list):
            raise Unsupported(
                f"a {type(getattr(value, 'value', value)).__name__} is taken for an array"
            )
        array: Array = call(np.array, value, dtype)
        return array
    values = np.array(value, dtype)
    if values.ndim:
        if not values.size:
            raise Unsupported("an array is empty")
        return tracer().sources.table(values)
    numbers = [values.real.item(), values.imag.item()][: 1 + (values.dtype.kind == "c")]
    nodes = [block().graph.constant(each, (), real_dtype(values.dtype)) for each in numbers]
    return from_parts(nodes, is_scalar=True)


def in_range(scalar: Array, dtype: Dtype, value: Any = None) -> Array:
    """A number is cast as an array would be, where NumPy would not refuse it."""
    if dtype.kind in "iu" and not np.can_cast(scalar.dtype, dtype):
        limits = np.iinfo(dtype)
        low, high = (
            integers.interval(value.index) if isinstance(value, Integer) else (-np.inf, np.inf)
        )
        if low < limits.min or high > limits.max:
            wide = cast(scalar, np.float64)
            check((wide >= float(limits.min)) & (wide <= float(min(limits.max, 2**62))))
    return cast(scalar, dtype)


def held_exactly(value: Any, dtype: Dtype) -> Array:
    """A number in another dtype, which must not change it."""
    if is_constant(value):
        return as_array(np.array(value).astype(dtype)[()])
    scalar = value.scalar if isinstance(value, (Number, Either)) else as_array(value)
    held = copy_of(scalar, dtype, is_scalar=True)
    is_rounded = scalar.dtype.kind in "iu" and dtype.kind in "fc" and scalar.dtype.itemsize == 8
    if is_rounded or not np.can_cast(scalar.dtype, dtype):
        check((cast(held, scalar.dtype) == scalar) | (scalar != scalar))
    return held


def is_of_type(value: Any, kind: type) -> Any:
    if isinstance(value, Either) and kind in value.types:
        return value.is_second if kind is value.types[1] else ~value.is_second
    return types_of(value) == (kind,)


def check(condition: Any) -> None:
    """If it does not hold everywhere, NumPy takes the call."""
    node = node_of(as_array(condition))
    if not _is_surely_true(node):
        block().check(node)


def _is_surely_true(node: Node) -> bool:
    """A check costs a copy of what the routine writes, so one on constants is settled now."""
    if node.op == "ge" and (values := list(map(number_of, node.inputs))):
        return None not in values and values[0] >= values[1]
    return number_of(node) is True


def common_shape(*shapes: Shape) -> Shape:
    def common(first: Index, second: Index) -> Index:
        if 1 in (first, second):
            return second if first == 1 else first
        return integers.require_equal(first, second, "the shapes do not broadcast")

    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    return tuple([functools.reduce(common, sizes) for sizes in zip(*padded)])


def stretched(x: Array, shape: Shape) -> Array:
    """A view with a shape that it broadcasts to."""
    if x.shape == shape:
        return x
    if x.ndim > len(shape):
        raise Unsupported("the shapes do not broadcast")
    for size, wanted in zip(x.shape[::-1], shape[::-1]):
        if size != 1:
            integers.require_equal(size, wanted, "the shapes do not broadcast")
    return x.viewed(shape, index_maps.within(x.shape, index_maps.coordinates(shape)))


def broadcast(*arrays: Array) -> list[Array]:
    shape = common_shape(*[each.shape for each in arrays])
    return [stretched(each, shape) for each in arrays]


def instruction(op: str, *operands: Array) -> Array:
    """On real arrays whose dtypes it takes."""
    nodes = list(map(node_of, broadcast(*operands)))
    return from_node(block().graph.elementwise(op, *nodes), is_scalar=not nodes[0].shape)


def select(condition: Array, a: Array, b: Array) -> Array:
    """`where`, of two arrays with one dtype."""
    graph, wide = block().graph, computed_in(a.dtype)
    condition, a, b = broadcast(condition, a, b)
    pairs = zip(planes_as(a, wide), planes_as(b, wide))
    nodes = [
        graph.elementwise("where", node_of(condition), *pair, order=pair[0].order) for pair in pairs
    ]
    return cast(from_parts(nodes, is_scalar=not a.shape), a.dtype)


def constant_node(value: Any, shape: Shape, dtype: DType, order: Order | None = None) -> Node:
    return block().graph.constant(value, shape, dtype, order)


def value_for(target: Array, value: Any, shape: Shape) -> Array:
    """What an assignment to so many elements of an array stores."""
    kinds = [value.dtype] if isinstance(value, Array) else map(dtype_for, types_of(value) or ())
    if target.dtype.kind != "c" and any(each.kind == "c" for each in kinds):
        raise Unsupported("an imaginary part is discarded")
    if isinstance(value, np.generic) and target.dtype.kind in "iu":
        value = value.item()
    elif isinstance(value, Array) and not value.shape:
        value = in_range(value, target.dtype)
    array = as_array(value, target.dtype)
    while array.ndim > len(shape) > 0 and array.shape[0] == 1:
        array = array.viewed(array.shape[1:], (0, *index_maps.coordinates(array.shape[1:])))
    return stretched(array, shape)


def assign(target: Array, value: Any, may_broadcast: bool = True) -> None:
    """All of the value is read before any of the target is written."""
    require_writeable(target)
    if isinstance(value, Array) and value.is_same_view(target):
        return
    if not may_broadcast:
        stretched(target, value.shape)
    for part, node in zip(parts(target), planes(value_for(target, value, target.shape))):
        block().write(target.memory, "update", [node], map=part.map)


def require_writeable(target: Any) -> None:
    if not isinstance(target, Array) or not target.is_writeable:
        raise Unsupported("something that is read-only is written")
    # A slice of a dimension of size 1 is nowhere in the map, and a store must move along each axis.
    moving = {atom for index in target.map for atom in symbolic.atoms_of(index)}
    if not moving.issuperset(index_maps.dimension_axes(target.shape).values()):
        raise NeedsConstant("a slice is written that has one element or none")
    for array in [given.value for given in target.memory.givens]:
        steps = tuple([abs(stride) // array.itemsize for stride in array.strides])
        if not array.flags.writeable or layout.may_overlap_itself(array.shape, steps):
            raise Unsupported("an array that is read-only, or overlaps itself, is written")


def transposed(x: Array, dims: Sequence[int]) -> Array:
    shape = tuple([x.shape[dim] for dim in dims])
    at = dict(zip(dims, index_maps.coordinates(shape)))
    return x.viewed(shape, tuple([at[dim] for dim in range(x.ndim)]))


def reshaped(x: Array, shape: Shape, strides: Sequence[Index] | None = None) -> Array:
    """Its elements in row-major order, in another shape. To NumPy that may have to be a copy."""
    kept, at = [size for size in x.shape if size != 1], index_maps.coordinates(shape)
    if kept == [size for size in shape if size != 1]:
        moving = iter([index for index, size in zip(at, shape) if size != 1])
        return x.viewed(shape, tuple([0 if size == 1 else next(moving) for size in x.shape]))
    for size in (*kept, *shape) if len(kept) > 1 or len(shape) > 1 else ():
        integers.require(size - 1, "an empty array is reshaped")  # They become divisors.
    order = index_maps.natural_order(x.shape)
    position = index_maps.position_at(index_maps.row_major(shape), x.shape, order)
    dense = index_maps.row_major_strides(shape)
    return x.viewed(
        shape, position, strides=tuple(strides or [step * x.dtype.itemsize for step in dense])
    )


def flat(x: Array) -> Array:
    return reshaped(x, (integers.size_of(x.numel, x.numel),) if x.ndim != 1 else x.shape)


def fixed(x: Array) -> Array:
    """A view whose sizes are plain numbers."""
    shape = tuple(map(integers.constant, x.shape))
    if 0 in shape:
        raise Unsupported("an array is empty")
    return x.viewed(shape, index_maps.coordinates(shape), is_scalar=x.is_scalar)


def axis_of(axis: Any, rank: int) -> int:
    dim = integers.constant(integers.index_of(axis))
    if not -rank <= dim < rank:
        raise Unsupported("an axis is out of bounds")
    return dim % rank


def axes_of(axis: Any, rank: int) -> list[int]:
    """None stands for all."""
    if axis is None:
        return list(range(rank))
    dims = [axis_of(each, rank) for each in (axis if type(axis) in (tuple, list) else [axis])]
    if len(set(dims)) < len(dims):
        raise Unsupported("an axis is repeated")
    return dims


def shape_from(sizes: Any) -> Shape:
    """As a user gives it."""
    is_one = not isinstance(sizes, (tuple, list))
    if any(type(each) is bool for each in ([sizes] if is_one else sizes)):
        raise Unsupported("a size is a bool")
    indices = list(map(integers.index_of, [sizes] if is_one else sizes))
    for index in indices:
        integers.require(index, "a size is negative")
    shape = tuple(map(integers.size_of, indices))
    if symbolic.hint(symbolic.product(shape)) > 2**36:
        raise Unsupported("an array is too large")
    return shape
