"""Products. All come to one batched matrix product, or to a sum that fuses with its operands."""

from __future__ import annotations

import collections
import operator
import string
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from stridewise.capture.arrays.library import callbacks, elements, views
from stridewise.capture.arrays.library.elements import as_array, cast, computed_in, reshaped
from stridewise.capture.arrays.library.reductions import reduced
from stridewise.capture.arrays.library.table import computes, translates
from stridewise.capture.arrays.tracing import integers
from stridewise.capture.arrays.tracing.context import Unsupported, block
from stridewise.capture.arrays.tracing.values import Array
from stridewise.eager.ops.algebra.products import MATMUL
from stridewise.ir import index_maps, symbolic
from stridewise.ir.graph import EagerKernel, Node, usual_specs

Labels = Sequence[Hashable]  # One for each dimension, as in `einsum`.
MISMATCH = "the sizes of a product's factors do not match"


def _matrix_product(a: Array, b: Array) -> Array:
    """Of two batches of one shape, with one dtype."""
    graph, shape = block().graph, (*a.shape[:-1], b.shape[-1])

    def product(x: Node, y: Node) -> Node:
        model = graph.constant(None, shape, x.dtype)
        kernel = EagerKernel(MATMUL, usual_specs([x, y]), {}, usual_specs([model]), False)
        return graph.like(
            model, "result", [graph.add("call", [x, y], (), x.dtype, kernel=kernel)], position=0
        )

    (p, *q), (r, *s) = elements.planes(a), elements.planes(b)
    if not q:
        return elements.from_node(product(p, r))
    real = graph.elementwise("sub", product(p, r), product(q[0], s[0]))
    return elements.from_parts([real, graph.elementwise("add", product(p, s[0]), product(q[0], r))])


def _arranged(x: Array, labels: Labels, wanted: Labels) -> Array:
    """With the wanted dimensions, of size 1 where it has none. Repeated labels make a diagonal."""
    sizes: dict[Hashable, Any] = {}
    for label, size in zip(labels, x.shape, strict=True):
        sizes[label] = integers.require_equal(sizes.get(label, size), size, MISMATCH)
    shape = tuple([sizes.get(label, 1) for label in wanted])
    at = dict(zip(wanted, index_maps.coordinates(shape)))
    return x.viewed(shape, tuple([at[label] for label in labels]))


def contract(a: Array, left: Labels, b: Array, right: Labels, kept: Labels) -> Array:
    """The sum of the products over all the labels that are not kept."""
    summed = [x for x in dict.fromkeys([*left, *right]) if x not in kept]
    everything = [*kept, *summed]
    a, b = _arranged(a, left, everything), _arranged(b, right, everything)
    shape = dict(zip(everything, elements.common_shape(a.shape, b.shape)))
    has = [{x for x, size in zip(everything, each.shape) if size != 1} for each in (a, b)]
    rows, columns = ([x for x in kept if x in one - other] for one, other in (has, has[::-1]))
    depth = symbolic.product([shape[x] for x in summed])
    is_deep = all(x in has[0] & has[1] or shape[x] == 1 for x in summed) and depth != 1
    if rows and columns and is_deep:
        integers.require(depth - 1, "a product has nothing to sum")
    if a.dtype.kind not in "fc" or not (
        is_deep and (rows or columns) and integers.proves(depth - 1)
    ):
        return reduced("sum", a * b, range(len(kept), len(everything)))
    batch = [x for x in kept if x not in rows + columns]

    def factor(x: Array, first: list[Hashable], second: list[Hashable]) -> Array:
        order = batch + first + second
        x = elements.transposed(
            x, [everything.index(y) for y in order + [y for y in everything if y not in order]]
        )
        x = elements.stretched(reshaped(x, x.shape[: len(order)]), tuple([shape[y] for y in order]))
        sides = [symbolic.product([shape[y] for y in each]) for each in (first, second)]
        return reshaped(x, (*x.shape[: len(batch)], *sides))

    product = _matrix_product(factor(a, rows, summed), factor(b, summed, columns))
    order = batch + rows + columns
    return _arranged(reshaped(product, tuple([shape[x] for x in order])), order, kept)


def _factors(model: Any, *operands: Any) -> list[Array]:
    return [cast(cast(as_array(each), model.dtype), computed_in(model.dtype)) for each in operands]


def _over(a: Array, first: Sequence[int], b: Array, second: Sequence[int]) -> Array:
    """`tensordot`."""
    for mine, theirs in zip(first, second, strict=True):
        integers.require_equal(a.shape[mine], b.shape[theirs], MISMATCH)
    left, pairs = list(range(a.ndim)), dict(zip(second, first))
    right = [pairs.get(dim, a.ndim + dim) for dim in range(b.ndim)]
    return contract(a, left, b, right, [x for x in left + right if x not in first])


@computes(np.matmul, operator.matmul)
def _matmul(model: Any, a: Any, b: Any) -> Array:
    a, b = _factors(model, a, b)
    integers.require_equal(a.shape[-1], b.shape[-min(b.ndim, 2)], MISMATCH)
    left = [*range(2 - a.ndim, 0), *"ik"[-a.ndim :]]
    right = [*range(2 - b.ndim, 0), *"kj"[: b.ndim]]
    kept = [*range(2 - max(a.ndim, b.ndim), 0), *"i"[: a.ndim - 1], *"j"[: b.ndim - 1]]
    return contract(a, left, b, right, kept)


@computes(np.dot, "dot")
def _dot(model: Any, a: Any, b: Any) -> Any:
    a, b = _factors(model, a, b)
    return _over(a, [a.ndim - 1], b, [max(b.ndim - 2, 0)]) if a.ndim and b.ndim else a * b


@computes(np.inner)
def _inner(model: Any, a: Any, b: Any) -> Any:
    a, b = _factors(model, a, b)
    return _over(a, [a.ndim - 1], b, [b.ndim - 1]) if a.ndim and b.ndim else a * b


@computes(np.vdot)
def _vdot(model: Any, a: Any, b: Any) -> Array:
    a, b = map(elements.flat, _factors(model, a, b))
    return _over(np.conj(a) if a.dtype.kind == "c" else a, [0], b, [0])


@computes(np.outer)
def _outer(model: Any, a: Any, b: Any) -> Any:
    return np.multiply.outer(*map(elements.flat, _factors(model, a, b)))


@translates(np.cross, is_pure=True)
def _cross(a: Any, b: Any, **axes: Any) -> Any:
    a, b = as_array(a), as_array(b)
    if axes or not a.shape[-1:] == b.shape[-1:] == (3,):
        return callbacks.called(np.cross, a, b, **axes)
    a, b = (cast(each, np.promote_types(a.dtype, b.dtype)) for each in (a, b))
    pairs = (1, 2), (2, 0), (0, 1)
    parts = [
        a[..., i, None] * b[..., j, None] - a[..., j, None] * b[..., i, None] for i, j in pairs
    ]
    return views.row_major_copy(as_array(np.concatenate(parts, -1)))


@computes(np.tensordot)
def _tensordot(model: Any, a: Any, b: Any, axes: Any = 2) -> Array:
    a, b = _factors(model, a, b)
    first, second = ([*range(-axes, 0)], [*range(axes)]) if isinstance(axes, int) else axes
    return _over(a, elements.axes_of(first, a.ndim), b, elements.axes_of(second, b.ndim))


def _labels(term: str, rank: int) -> list[Hashable]:
    """An ellipsis stands for negative numbers, so that it broadcasts from the right."""
    before, dots, after = term.partition("...")
    return [*before, *range(len(before + after) - rank if dots else 0, 0), *after]


@computes(np.einsum)
def _einsum(model: Any, equation: str, *operands: Any, optimize: Any = False) -> Array:
    terms, arrow, output = equation.replace(" ", "").partition("->")
    arrays = _factors(model, *operands)
    labelled = [_labels(term, x.ndim) for term, x in zip(terms.split(","), arrays)]
    counts = collections.Counter(x for each in labelled for x in each)
    once = "".join(x for x in string.ascii_uppercase + string.ascii_lowercase if counts[x] == 1)
    kept = _labels(output if arrow else f"...{once}", model.ndim)
    if len(arrays) == 1:
        if counts.keys() <= {*kept}:
            raise Unsupported("this `einsum` is a view")
        arrays, labelled = [*arrays, as_array(1, arrays[0].dtype)], [*labelled, []]
    total, labels = arrays[0], labelled[0]
    for at in range(1, len(arrays)):
        later = {*kept, *[x for each in labelled[at + 1 :] for x in each]}
        both = [x for x in dict.fromkeys(labels + labelled[at]) if x in later]
        wanted = kept if at == len(arrays) - 1 else both
        total, labels = contract(total, labels, arrays[at], labelled[at], wanted), wanted
    return total
