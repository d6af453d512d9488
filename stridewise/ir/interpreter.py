"""Run a graph on eager kernels. It is the oracle for every pass, and the compiler's safety net."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stridewise.eager import philox
from stridewise.eager.backends import HOST
from stridewise.eager.dtypes import DType, cast_number
from stridewise.eager.memory import Array
from stridewise.eager.primitive import PRIMITIVES, Primitive
from stridewise.eager.spec import Spec, make_spec
from stridewise.ir import index_maps
from stridewise.ir.graph import ELEMENTWISE, REDUCTIONS, Graph, Node
from stridewise.ir.index_maps import Order, Shape
from stridewise.ir.symbolic import Index, Symbol, evaluate

Sizes = Mapping[Symbol, int]


def interpret(graph: Graph, arrays: Sequence[Array], sizes: Sizes | None = None) -> list[Array]:
    """Return the graph's outputs, and write to its inputs."""
    interpreter = Interpreter(sizes or {})
    values: dict[Node, Any] = dict(zip(graph.inputs, arrays))
    uses = collections.Counter(graph.results() + [x for node in graph.nodes for x in node.inputs])
    with np.errstate(all="ignore"):
        for node in graph.nodes:
            if node.op != "input":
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


def run_call(attrs: dict[str, Any], arrays: Sequence[Array], results: Sequence[Spec]) -> list[Array]:
    """Run the eager kernel of a `call` node."""
    primitive: Primitive = attrs["primitive"]
    specs = attrs["specs"]
    operands = [array if isinstance(spec, Spec) else array.item() for array, spec in zip(arrays, specs)]
    several = attrs["several"]
    computed = primitive.run_quietly(
        HOST, specs, operands, dict(attrs["options"]), tuple(results) if several else results[0]
    )
    return list(computed) if several else [computed]


class Interpreter:
    """Evaluates one node at a time."""

    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes

    def run(self, node: Node, inputs: list[Any]) -> Any:
        if node.op == "call":
            layouts = node.attrs["results"]
            return run_call(node.attrs, inputs, [concrete_spec(*each, self.sizes) for each in layouts])
        if node.op in REDUCTIONS:
            result = PRIMITIVES[node.op].kernel(np, *inputs, dims=node.attrs["dims"], keepdim=True)
        elif node.op in ELEMENTWISE and node.op not in ("convert", "philox"):
            result = PRIMITIVES[node.op].kernel(np, *inputs)
        else:
            result = getattr(self, f"_{node.op}")(node, *inputs)
        array = np.asarray(result).astype(node.dtype.numpy, copy=False)
        return np.broadcast_to(array, self._shape(node.shape))

    def laid_out(self, value: Array, node: Node, order: Order) -> Array:
        strides = index_maps.dense_strides(node.shape, order)
        copy = HOST.allocate(concrete_spec(node.shape, node.dtype, strides, self.sizes))
        copy[...] = value
        return copy

    def _shape(self, shape: Shape) -> tuple[int, ...]:
        return tuple([evaluate(size, self.sizes) for size in shape])

    def _positions(self, indices: Sequence[Index], shape: Shape) -> tuple[Array, ...]:
        """The values of indices at every position of a shape."""
        sizes = self._shape(shape)
        grid = np.indices(sizes, sparse=True)
        axes = {axis: grid[dim] for dim, axis in index_maps.dimension_axes(shape).items()}
        return tuple(np.broadcast_to(evaluate(each, {**self.sizes, **axes}), sizes) for each in indices)

    def _strided(self, node: Node, shape: Shape, source: Array) -> tuple[Array, Array]:
        """A copy of the source in its own layout, and the node's view of that."""
        copy = self.laid_out(source, node.inputs[0], node.inputs[0].order)
        spec = concrete_spec(shape, node.dtype, node.attrs["strides"], self.sizes)
        offset = evaluate(node.attrs["offset"], self.sizes)
        return copy, HOST.view(copy.ravel("K").view("uint8"), spec, offset)

    def _constant(self, node: Node) -> Array:
        value = node.attrs["value"]
        return cast_number(0 if value is None else value, node.dtype)

    def _iota(self, node: Node) -> Array:
        return self._positions([node.attrs["index"]], node.shape)[0]

    def _convert(self, node: Node, source: Array) -> Array:
        return source

    def _philox(self, node: Node, seed: Array, positions: Array) -> Array:
        return philox.words_at(np, int(seed.flat[0]), positions)

    def _as_strided(self, node: Node, source: Array) -> Array:
        return self._strided(node, node.shape, source)[1]

    def _write(self, node: Node, target: Array, value: Array) -> Array:
        copy, view = self._strided(node, node.inputs[1].shape, target)
        view[...] = value
        return copy

    def _view(self, node: Node, source: Array) -> Array:
        return source[self._positions(node.attrs["map"], node.shape)]

    def _update(self, node: Node, target: Array, value: Array) -> Array:
        copy = np.array(target)
        copy[self._positions(node.attrs["map"], node.inputs[1].shape)] = (
            value if copy.ndim else value.reshape(())
        )
        return copy

    _store = _update

    def _gather(self, node: Node, source: Array, *indices: Array) -> Array:
        return source[indices]

    def _scatter(self, node: Node, target: Array, values: Array, *indices: Array) -> Array:
        copy = np.array(target).reshape(target.shape or 1)
        viewed = self._positions(node.attrs["map"] or (0,), node.attrs["viewed"])
        positions = tuple(each[indices] for each in viewed)
        if node.attrs["accumulate"]:
            np.add.at(copy, positions, values)
        else:
            copy[positions] = values
        return copy.reshape(target.shape)

    def _result(self, node: Node, results: list[Array]) -> Array:
        return results[node.attrs["position"]]
