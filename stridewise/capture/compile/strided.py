"""Reading and writing nodes by strides, as tensors see their memory.

Complex numbers lie in memory as pairs, but are computed in two *planes*: all the real parts, and
all the imaginary ones. A node that only interleaves two planes is looked through, so pairs are
made just for what has to be in memory.
"""

from __future__ import annotations

from collections.abc import Sequence

from stridewise.eager.capturing.symbols import is_evidently
from stridewise.eager.core.layout import Shape
from stridewise.ir import index_maps
from stridewise.ir.graph import Graph, Node
from stridewise.ir.index_maps import Order
from stridewise.ir.ops import OPERATIONS
from stridewise.ir.symbolic import hint


def strided(graph: Graph, source: Node, shape: Shape, strides: Sequence[int], offset: int) -> Node:
    """A view of a node's memory."""
    strides = _used(shape, strides)
    if is_evidently((offset, *strides, *shape), (0, *source.strides, *source.shape)):
        return source
    if (planes := planes_of(source)) and _are_even(strides) and _has_parity(offset):
        return strided(graph, planes[offset % 2], shape, _halved(strides), offset // 2)
    order = index_maps.order_of(shape, [abs(stride) for stride in strides])
    attrs = {"strides": strides, "offset": offset}
    return graph.add("as_strided", [source], shape, source.dtype, order, unique=False, **attrs)


def written(graph: Graph, target: Node, value: Node, strides: Sequence[int], offset: int) -> Node:
    """A node with a view of it replaced."""
    strides = _used(_sizes(value.shape), strides)
    if (planes := planes_of(target)) and _are_even(strides) and _has_parity(offset):
        part = offset % 2
        planes[part] = written(graph, planes[part], value, _halved(strides), offset // 2)
        return interleaved(graph, planes, target.order[:-1])
    return graph.like(target, "write", [target, value], strides=strides, offset=offset)


def interleaved(graph: Graph, planes: Sequence[Node], order: Order) -> Node:
    """The pairs of two planes. The order is that of the complex numbers."""
    shape, dtype = planes[0].shape, planes[0].dtype
    if (source := _source_of_both(*planes)) and source.order == (*order, len(shape)):
        return source
    pairs = graph.constant(None, (*shape, 2), dtype, (*order, len(shape)))
    strides = pairs.strides[:-1]
    for part, plane in enumerate(planes):
        if plane.order != order:
            plane = graph.add("convert", [plane], shape, dtype, order)
        pairs = graph.like(pairs, "write", [pairs, plane], strides=strides, offset=part)
    return pairs


def _source_of_both(real: Node, imag: Node) -> Node | None:
    """The pairs that two planes are the whole of, if there are any."""
    if not (real.operation.is_view and imag.operation.is_view and real.inputs == imag.inputs):
        return None
    (source,) = real.inputs
    found = [((*x.shape, 2), (*x.attrs["strides"], 1), x.attrs["offset"]) for x in (real, imag)]
    whole = [(source.shape, source.strides, part) for part in range(2)]
    return source if is_evidently(tuple(found), tuple(whole)) else None


def planes_of(node: Node) -> list[Node] | None:
    """What `interleaved` was given, if that made the node."""
    writes = *node.inputs[:1], node
    if not all(each.operation is OPERATIONS["write"] for each in writes):
        return None
    if not (writes[0].inputs[0].is_undefined and node.order[-1:] == (len(node.shape) - 1,)):
        return None
    for part, write in enumerate(writes):
        plane = write.inputs[1]
        found = (*plane.shape, 2), plane.order, write.attrs["strides"], write.attrs["offset"]
        if not is_evidently(found, (node.shape, node.order[:-1], node.strides[:-1], part)):
            return None
    return [write.inputs[1] for write in writes]


def split(graph: Graph, pairs: Node) -> list[Node]:
    """The two planes of any node whose last dimension has a size of 2."""
    if not pairs.numel:
        return [graph.constant(None, pairs.shape[:-1], pairs.dtype)] * 2
    source, strides, offset = pairs, pairs.strides, 0
    if pairs.operation.is_view:
        source, strides, offset = pairs.inputs[0], pairs.attrs["strides"], pairs.attrs["offset"]
    *steps, between = _sizes(strides)
    shape = _sizes(pairs.shape[:-1])
    return [strided(graph, source, shape, steps, start) for start in (offset, offset + between)]


def _sizes(indices: index_maps.Shape) -> Shape:
    return tuple(map(hint, indices))


def _used(shape: Shape, strides: Sequence[int]) -> tuple[int, ...]:
    return tuple([0 if size == 1 else stride for size, stride in zip(shape, strides)])


def _are_even(strides: Sequence[int]) -> bool:
    return all(stride % 2 == 0 for stride in strides)


def _has_parity(offset: int) -> bool:
    """In the body of a loop, an offset may be odd in every other trip."""
    return isinstance(offset % 2, int)


def _halved(strides: Sequence[int]) -> list[int]:
    return [stride // 2 for stride in strides]
