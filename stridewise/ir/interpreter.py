"""Run a graph on eager kernels. It is the oracle for every pass, and the compiler's safety net."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stridewise.eager.core.dtypes import DType, cast_number, castable
from stridewise.eager.core.primitive import PRIMITIVES, Primitive
from stridewise.eager.core.spec import Spec, make_spec
from stridewise.eager.ops.algebra import packed
from stridewise.eager.ops.sparse import kernels as sparse
from stridewise.eager.runtime import philox
from stridewise.eager.runtime.backends import HOST
from stridewise.eager.runtime.memory import Array
from stridewise.ir import index_maps
from stridewise.ir.graph import Graph, Node
from stridewise.ir.index_maps import Order, Shape
from stridewise.ir.repeats import Loop, Trip, loop_of
from stridewise.ir.symbolic import Index, Symbol, evaluate

Sizes = Mapping[Symbol, int]

UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "amax": np.maximum,
    "amin": np.minimum,
}


def interpret(graph: Graph, arrays: Sequence[Array], sizes: Sizes | None = None) -> list[Array]:
    """Return the graph's outputs, and write to its inputs."""
    interpreter = Interpreter(sizes or {})
    values: dict[Node, Any] = dict(zip(graph.inputs, arrays))
    uses = graph.uses()
    with np.errstate(all="ignore"):
        for node in graph.nodes:
            if node not in values:
                values[node] = interpreter.run(node, [values[each] for each in node.inputs])
            uses.subtract(node.inputs)
            for finished in {each for each in node.inputs if not uses[each]}:
                del values[finished]
    outputs = [interpreter.laid_out(values[node], node, order) for node, order in graph.outputs]
    written = {target: values[value].copy() for target, value in graph.writes.items()}
    for target, array in zip(graph.inputs, arrays):
        if target in written:
            array[...] = written[target]
    return outputs


def concrete_spec(shape: Shape, dtype: DType, strides: Sequence[Index], sizes: Sizes) -> Spec:
    return make_spec(
        [evaluate(size, sizes) for size in shape],
        dtype,
        strides=[evaluate(stride, sizes) for stride in strides],
    )


class Interpreter:
    """Evaluates one node at a time, by the method named after it, or else by its primitive."""

    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes

    def run(self, node: Node, inputs: list[Any]) -> Any:
        if node.is_call:
            return self._call(node, inputs)
        if method := getattr(self, f"_{node.op}", None):
            result = method(node, *inputs)
        else:
            options = {**node.attrs, "keepdim": True} if "dims" in node.attrs else node.attrs
            result = lowered_to(node.op).kernel(np, *inputs, **options)
        array = np.asarray(result).astype(node.dtype.numpy, copy=False)
        return np.broadcast_to(array, self._shape(node.shape))

    def laid_out(self, value: Array, node: Node, order: Order) -> Array:
        strides = index_maps.dense_strides(node.shape, order)
        copy = HOST.allocate(concrete_spec(node.shape, node.dtype, strides, self.sizes))
        copy[...] = value
        return copy

    def _shape(self, shape: Shape) -> tuple[int, ...]:
        return tuple([evaluate(size, self.sizes) for size in shape])

    def positions(self, indices: Sequence[Index], shape: Shape) -> tuple[Array, ...]:
        """The values of indices at every position of a shape."""
        sizes = self._shape(shape)
        grid = np.indices(sizes, sparse=True)
        axes = {axis: grid[dim] for dim, axis in index_maps.dimension_axes(shape).items()}
        return tuple(
            np.broadcast_to(evaluate(each, {**self.sizes, **axes}), sizes) for each in indices
        )

    def _strided_positions(self, node: Node) -> tuple[Array, ...]:
        """Where in its source each element of a strided view lies."""
        source, shape = node.inputs[0], node.viewed
        (addresses,) = self.positions([index_maps.strided(shape, **node.attrs)], shape)
        sizes, strides = self._shape(source.shape), self._shape(source.strides)
        return tuple(addresses // (stride or 1) % size for size, stride in zip(sizes, strides))

    def _constant(self, node: Node) -> Array:
        return cast_number(0 if node.is_undefined else node.number, node.dtype)

    def _iota(self, node: Node) -> Array:
        return self.positions([node.attrs["index"]], node.shape)[0]

    def _convert(self, node: Node, source: Array) -> Array:
        return castable(np.asarray(source), node.dtype)

    def _philox(self, node: Node, seed: Array, positions: Array) -> Array:
        return philox.words_at(np, int(seed.flat[0]), positions)

    def _as_strided(self, node: Node, source: Array) -> Array:
        return source[self._strided_positions(node)]

    def _view(self, node: Node, source: Array) -> Array:
        return source[self.positions(node.attrs["map"], node.shape)]

    def _write(self, node: Node, target: Array, value: Array) -> Array:
        return _replaced(target, self._strided_positions(node), value)

    def _update(self, node: Node, target: Array, value: Array) -> Array:
        return _replaced(target, self.positions(node.attrs["map"], node.viewed), value)

    _store = _update

    def _dot(self, node: Node, a: Array, b: Array) -> Array:
        dims = list(range(a.ndim))
        kept = [dim for dim in dims if dim not in node.attrs["dims"]]
        return np.einsum(a, dims, b, dims, kept, optimize=True).reshape(self._shape(node.shape))

    def _unpack(self, node: Node, words: Array, *more: Array) -> Array:
        scales, rows = more[0] if node.attrs["group"] else None, self._shape(node.shape)[0]
        return packed.unpack_array(np, words, scales, rows=rows, per_word=node.attrs["per_word"])

    def _take(self, node: Node, source: Array, index: Array) -> Array:
        return source.take(index, 0, mode="clip")

    def _segment_sum(self, node: Node, terms: Array, starts: Array) -> Array:
        return sparse.reduce_segments(node.operation.of_segments, terms, starts)

    _segment_amax = _segment_amin = _segment_sum

    def _segment_dot(self, node: Node, a: Array, b: Array, starts: Array, *runs: Array) -> Array:
        return sparse.dot_segments(a, b, starts, node.attrs["dims"])

    def _gather(self, node: Node, source: Array, *indices: Array) -> Array:
        return source[indices]

    def _scatter(self, node: Node, target: Array, values: Array, *indices: Array) -> Array:
        copy = np.array(target).reshape(target.shape or 1)
        viewed = self.positions(node.attrs["map"] or (0,), node.attrs["viewed"])
        positions = tuple(each[indices] for each in viewed)
        if node.attrs["accumulate"]:
            UFUNCS[node.operation.reduction].at(copy, positions, values)
        else:
            copy[positions] = values
        return copy.reshape(target.shape)

    _scatter_prod = _scatter_amax = _scatter_amin = _scatter

    def _call(self, node: Node, operands: list[Array]) -> list[Array]:
        if loop := loop_of(node):
            return self._repeat(loop, operands)
        if node.callee == "matmul" and any(isinstance(each, Trip) for each in self.sizes):
            return [np.matmul(*operands)]  # Its kernel knows only the sizes of one trip.
        results: list[Array] = node.attrs["kernel"](operands)
        return results

    def _repeat(self, loop: Loop, operands: list[Array]) -> list[Array]:
        (carried, fed, invariant), (finals, kept) = loop.operands(operands), loop.results()
        values, results = list(map(np.array, carried)), dict[int, Array]()
        for trip in range(loop.count):
            given = [*values, *[each[trip] for each in fed], *invariant]
            outputs = interpret(loop.body, given, {**self.sizes, loop.trip: trip})
            values = [x if at is None else outputs[at] for x, at in zip(values, loop.carried)]
            results |= {at[trip]: output for at, output in zip(kept, outputs) if trip in at}
        results |= {position: values[at] for at, position in finals.items()}
        return [results[position] for position in sorted(results)]

    def _result(self, node: Node, results: list[Array]) -> Array:
        return results[node.attrs["position"]]


@functools.cache
def lowered_to(op: str) -> Primitive:
    (primitive,) = [each for each in PRIMITIVES.values() if each.lowers_to == op]
    return primitive


def _replaced(target: Array, positions: tuple[Array, ...], value: Array) -> Array:
    copy = np.array(target)
    copy[positions] = value if copy.ndim else value.reshape(())
    return copy
