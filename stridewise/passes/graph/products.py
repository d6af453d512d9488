"""Turn calls of matmul into `dot` nodes: GEMMs, which fuse with what follows them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from stridewise.eager.core import dtypes
from stridewise.eager.core.spec import Spec
from stridewise.ir import index_maps, printer, symbolic
from stridewise.ir.graph import EagerKernel, Graph, Node, rewrite
from stridewise.ir.index_maps import Order, Position, Shape
from stridewise.ir.repeats import loop_of
from stridewise.ir.symbolic import Quotient, hint
from stridewise.passes.graph.batched import fixed_in_code, is_batched
from stridewise.passes.graph.reductions import TINY
from stridewise.passes.graph.simplify import broadcast, view

CONVOLUTIONS = ("convolution", "convolution_input_gradient", "convolution_weight_gradient")
ATTENTION = ("attention", "attention_gradients")
IRREGULAR = ("ranked", "true_positions")  # Like attention, these stay calls, with generated code.
NARROW = 8  # So few columns would leave most of a vector empty.
FEW_RESULTS = 128 * 128  # They make too few tiles for many threads.
LEAST_PART, MOST_PARTS = 2048, 16  # Of a sum that is split for that reason.
MOST_UNROLLED = 49  # Terms of a sum that is no matrix product, such as a depthwise filter's.


def has_products(graph: Graph) -> bool:
    return any(map(is_generated, graph.nodes))


def is_generated(node: Node) -> bool:
    """Whether a node is a call that becomes a `dot`, or the result of one."""
    call = node.call
    if call is None or call.callee not in ("matmul", *CONVOLUTIONS):
        return False
    return call.dtype.is_floating_point and all(each.numel != 0 for each in call.inputs)


def built_in(call: Node) -> tuple[object, ...]:
    """What generated code takes from a call's eager kernel. Graphs that share code share this."""
    kernel = call.attrs["kernel"]
    if loop := loop_of(call):
        return kernel.primitive, loop.wiring, printer.graph_text(loop.body)
    if call.callee in CONVOLUTIONS:
        return kernel.primitive, kernel.attrs["geometry"], filter_shape(call)
    if call.callee in ATTENTION:
        return kernel.primitive, repr(kernel.attrs), head_widths(kernel)
    if is_batched(kernel):
        return kernel.primitive, *fixed_in_code(kernel)
    if call.callee == "ranked":
        return kernel.primitive, *[kernel.attrs[x] for x in ("dim", "descending", "finds_nan")]
    return (kernel.primitive,)


def filter_shape(call: Node) -> tuple[int, ...]:
    kernel = call.attrs["kernel"]
    weight = kernel.results[0] if call.callee == "convolution_weight_gradient" else kernel.specs[1]
    return tuple(weight.shape[2:])


def head_widths(kernel: EagerKernel) -> tuple[int, ...]:
    """Of the keys and of the values."""
    return tuple([spec.shape[-1] for spec in kernel.specs[1:3] if isinstance(spec, Spec)])


def expand_matmuls(graph: Graph) -> Graph:
    def rule(new: Graph, node: Node, inputs: list[Node]) -> Node | None:
        if node.callee == "matmul" and is_generated(node):
            a, b = inputs[0].inputs
            return new.convert(_matmul(new, a, b, node.shape), node.dtype)
        return None

    return rewrite(graph, {"result": rule})


def _matmul(graph: Graph, a: Node, b: Node, shape: Shape) -> Node:
    """The product's dimensions are the result's, and then the one that is summed."""
    if grouped := _in_groups(graph, a, b, shape):
        return grouped
    *batch, rows, columns = shape
    depth, rank, dtype = a.shape[-1], len(shape), dtypes.computed_in(a.dtype)
    order = tuple(range(rank))
    is_narrow = isinstance(columns, int) and 1 < columns <= NARROW < hint(rows)
    if is_narrow and hint(depth) > NARROW and not b.is_packed:
        if a.order[-1] == len(a.shape) - 2:  # Vectors had better run down the columns.
            order = (*order[:-2], rank - 1, rank - 2)
        else:  # Or along the sum, for which the small operand must lie that way too.
            b = laid_out(graph, b, (*range(len(b.shape) - 2), len(b.shape) - 1, len(b.shape) - 2))
    left, right = (*batch, rows, 1, depth), (*batch, 1, columns, depth)
    *at, row, _, k = index_maps.coordinates(left)
    a = view(graph, graph.convert(a, dtype), left, index_maps.within(a.shape, (*at, row, k)))
    *at, _, column, k = index_maps.coordinates(right)
    b = view(graph, graph.convert(b, dtype), right, index_maps.within(b.shape, (*at, k, column)))
    product = sum_of_products(graph, a, b, [rank], order)
    return view(graph, product, shape, (*index_maps.coordinates(shape), 0))


def _in_groups(graph: Graph, a: Node, b: Node, shape: Shape) -> Node | None:
    """The product without a copy, if `b` repeats each matrix, as heads of keys are repeated.

    A batch dimension is split into groups and their members, along which `b` is a broadcast.
    """
    copy = b.inputs[0] if b.operation.is_view else b
    if not (copy.is_copy and copy.inputs[0].operation.is_view):
        return None
    (repeated,), at = copy.inputs, index_maps.coordinates(b.shape)
    inside = b.attrs["map"] if b is not copy else at
    source = repeated.inputs[0]
    address = index_maps.address(
        index_maps.apply(repeated.attrs["map"], repeated.shape, inside), source.strides
    )
    divisions = {atom for atom in symbolic.atoms_of(address) if atom.parts() and atom.axes}
    if len(divisions) != 1 or not isinstance(group := divisions.pop(), Quotient):
        return None
    members, dim = group.divisor, at.index(group.dividend) - len(at) if group.dividend in at else 0
    if dim >= -2 or shape[dim] % members != 0 or shape[dim] // members == 1:
        return None

    def split(node: Node, source: Node, position: Position) -> Node:
        if len(node.shape) < -dim:
            return node
        halves = (1, 1) if node.shape[dim] == 1 else (shape[dim] // members, members)
        finer = (*node.shape[:dim], *halves, *node.shape[dim + 1 :])
        at = index_maps.coordinates(finer)
        merged = (*at[: dim - 1], at[dim - 1] * members + at[dim], *at[dim + 1 :])
        return view(graph, source, finer, index_maps.apply(position, node.shape, merged))

    a, b = split(a, a, index_maps.coordinates(a.shape)), split(b, repeated, inside)
    finer = (*shape[:dim], shape[dim] // members, members, *shape[dim + 1 :])
    return graph.reshape(_matmul(graph, a, b, finer), shape)


def laid_out(graph: Graph, node: Node, dims: Sequence[int]) -> Node:
    """A node that, once stored, has its dimensions in this order."""
    order = tuple([dim for dim in dims if node.shape[dim] != 1])
    if node.order == order and not node.operation.is_view:
        return node
    return graph.add("convert", [node], node.shape, node.dtype, order)


def sum_of_products(graph: Graph, a: Node, b: Node, dims: Sequence[int], order: Order) -> Node:
    """A `dot`, if each loaded element can be used many times. Otherwise ordinary loops."""
    shape = index_maps.common_shape(a.shape, b.shape)
    dims = [dim for dim in dims if shape[dim] != 1]
    kept = [dim for dim in order if dim not in dims and shape[dim] != 1]
    length = symbolic.product([shape[dim] for dim in dims])
    is_short = isinstance(length, int) and length <= TINY
    if kept and 1 in (a.shape[kept[-1]], b.shape[kept[-1]]) and not is_short:
        return _in_parts(graph, a, b, dims, order) or graph.dot(a, b, dims, order)
    if isinstance(length, int) and length <= MOST_UNROLLED:
        if kept and not is_short and a.order[-1] == b.order[-1] == kept[-1]:
            return graph.dot(a, b, dims, order)  # A depthwise filter.
        return _unrolled(graph, a, b, dims, tuple(kept))
    a, b = broadcast(graph, a, shape), broadcast(graph, b, shape)
    is_along_rows = not kept or a.order[-1] in dims
    order = (*kept, *dims) if is_along_rows else (*dims, *kept)
    return graph.reduce("sum", graph.elementwise("mul", a, b, order=order), dims)


def _in_parts(graph: Graph, a: Node, b: Node, dims: Sequence[int], order: Order) -> Node | None:
    """A long sum with a small result, as several that threads can share."""
    shape = index_maps.common_shape(a.shape, b.shape)
    depth, results = (
        math.prod(hint(size) for dim, size in enumerate(shape) if (dim in dims) == is_summed)
        for is_summed in (True, False)
    )
    fixed = [dim for dim in dims if isinstance(shape[dim], int) and a.shape[dim] == b.shape[dim]]
    count = min(depth // LEAST_PART, MOST_PARTS)
    if results > FEW_RESULTS or count < 2 or not fixed or a.is_packed or b.is_packed:
        return None
    dim = next(
        (x for x in fixed if hint(shape[x]) >= count), max(fixed, key=lambda x: hint(shape[x]))
    )
    count = min(count, size := hint(shape[dim]))

    def summed(parts: int, length: int, start: int) -> Node:
        def part_of(factor: Node) -> Node:
            finer = (parts, *factor.shape[:dim], length, *factor.shape[dim + 1 :])
            part, *at = index_maps.coordinates(finer)
            at[dim] += start + part * length
            return view(graph, factor, finer, tuple(at))

        partial = graph.dot(
            part_of(a), part_of(b), [x + 1 for x in dims], (0, *[x + 1 for x in order])
        )
        total = graph.reduce("sum", partial, [0]) if parts > 1 else partial
        return view(graph, total, total.shape[1:], (0, *index_maps.coordinates(total.shape[1:])))

    count = next((n for n in range(count, count // 2, -1) if size % n == 0), count)
    length, rest = divmod(size, count)
    total = summed(count, length, 0)
    return graph.elementwise("add", total, summed(1, rest, size - rest)) if rest else total


def _unrolled(graph: Graph, a: Node, b: Node, dims: Sequence[int], order: Order) -> Node:
    whole = index_maps.common_shape(a.shape, b.shape)
    shape = tuple([1 if dim in dims else size for dim, size in enumerate(whole)])
    total = graph.constant(0.0, shape, a.dtype, order)
    for term in itertools.product(*[range(hint(whole[dim])) for dim in dims]):
        fixed = dict(zip(dims, term))
        at = tuple([fixed.get(dim, free) for dim, free in enumerate(index_maps.coordinates(shape))])
        factors = [view(graph, each, shape, index_maps.within(each.shape, at)) for each in (a, b)]
        total = graph.elementwise("add", total, graph.elementwise("mul", *factors, order=order))
    return total
