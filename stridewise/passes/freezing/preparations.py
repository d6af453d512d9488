"""What is made of weights ahead of time. NumPy does it, so that nothing more is compiled."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from stridewise.eager.core import dtypes
from stridewise.eager.ops.algebra.packed import PANEL
from stridewise.eager.runtime.memory import Array, new_block
from stridewise.ir import index_maps, printer, winograd
from stridewise.ir.graph import Graph, Node
from stridewise.ir.index_maps import Order
from stridewise.ir.interpreter import Interpreter, concrete_spec
from stridewise.ir.symbolic import hint
from stridewise.passes.pieces.structure import Excerpt

Sizes = tuple[int, ...]

CACHED_WORDS = 1 << 16  # So many stay in the caches from one pass over them to the next.


class Form(Protocol):
    """How a value is stored. Equal forms store it alike."""

    def layout(self, shape: Sizes) -> tuple[Sizes, Order]:
        """The shape and order of what a value of this shape becomes."""

    def fill(self, target: Array, value: Array) -> None:
        """Store the value."""

    def arranged(self, graph: Graph, value: Node) -> Node:
        """What `fill` would store, as a node. A rolled loop prepares its factors so."""


@dataclasses.dataclass(frozen=True)
class Plain:
    order: Order

    def layout(self, shape: Sizes) -> tuple[Sizes, Order]:
        return shape, self.order

    def fill(self, target: Array, value: Array) -> None:
        target[...] = value

    def arranged(self, graph: Graph, value: Node) -> Node:
        return value


class Inexact(Exception):
    """A value has digits that its form would lose."""


@dataclasses.dataclass(frozen=True)
class Narrowed(Plain):
    """A float32 matrix as bfloat16, which is exact if it was loaded from that."""

    def fill(self, target: Array, value: Array) -> None:
        words = value.transpose(self.order).reshape(-1).view(np.uint32)
        halves = target.transpose(self.order).reshape(-1).view(np.uint16)
        for start in range(0, len(words), CACHED_WORDS):
            part = words[start : start + CACHED_WORDS]
            if not are_narrow(part):
                raise Inexact
            halves[start : start + CACHED_WORDS] = part >> 16


def are_narrow(words: Array) -> bool:
    """Whether the float32 numbers with these bits are all bfloat16 numbers."""
    return not np.bitwise_or.reduce(words) & 0xFFFF


def stored_dtype(value: Node, form: Form) -> dtypes.DType:
    return dtypes.bfloat16 if isinstance(form, Narrowed) else value.dtype


@dataclasses.dataclass(frozen=True)
class Panels:
    """For `unpack`. The value's dimensions are put in `order`, and the first become `rows`."""

    order: Order
    rows: int
    per_word: int

    def layout(self, shape: Sizes) -> tuple[Sizes, Order]:
        steps = math.prod(shape) // self.rows // self.per_word
        return _row_major(-(-self.rows // PANEL), steps, PANEL, self.per_word)

    def fill(self, target: Array, value: Array) -> None:
        # As integers, which NumPy moves faster than bfloat16, and whole words at a time.
        rows, word = value.transpose(self.order), f"u{value.itemsize * self.per_word}"
        rows = rows if len(rows) == self.rows else rows.reshape(self.rows, -1)
        for at, panel in enumerate(target.view(word)[..., 0]):
            part = rows[at * PANEL : (at + 1) * PANEL].view(f"u{value.itemsize}")
            panel[:, : len(part)] = np.ascontiguousarray(part).reshape(len(part), -1).view(word).T
            panel[:, len(part) :] = 0

    def arranged(self, graph: Graph, value: Node) -> Node:
        permuted = tuple([value.shape[dim] for dim in self.order])
        at = dict(zip(self.order, index_maps.coordinates(permuted)))
        rows = graph.view(value, permuted, tuple([at[dim] for dim in sorted(at)]))
        matrix = graph.reshape(rows, (self.rows, value.numel // self.rows))
        shape, _ = self.layout(tuple(map(hint, value.shape)))
        zeros = graph.constant(0.0, (shape[0] * PANEL, matrix.shape[1]), value.dtype)
        whole = graph.like(
            zeros, "update", [zeros, matrix], map=index_maps.coordinates(matrix.shape)
        )
        panel, step, row, part = index_maps.coordinates(shape)
        return graph.view(whole, shape, (panel * PANEL + row, step * self.per_word + part))


@dataclasses.dataclass(frozen=True)
class WinogradPanels:
    """3x3 filters as panels of one matrix for each point of a transformed tile, side by side."""

    tile: int

    def layout(self, shape: Sizes) -> tuple[Sizes, Order]:
        return _row_major(-(-shape[0] // PANEL), (self.tile + 2) ** 2 * shape[1], PANEL, 1)

    def fill(self, target: Array, value: Array) -> None:
        transform = np.kron(*[winograd.transforms(self.tile).filters] * 2)
        for at, panel in enumerate(target[..., 0]):
            part = value[at * PANEL : (at + 1) * PANEL].transpose(2, 3, 1, 0)
            taps = part.astype(np.float64, order="C").reshape(winograd.TAPS**2, -1)
            panel[:, : part.shape[-1]] = (transform @ taps).reshape(len(panel), -1)
            panel[:, part.shape[-1] :] = 0

    def arranged(self, graph: Graph, value: Node) -> Node:
        raise NotImplementedError("only NumPy transforms filters")


def _row_major(*shape: int) -> tuple[Sizes, Order]:
    return shape, index_maps.natural_order(shape)


class Preparation(NamedTuple):
    """One more input of a graph, which follows from some of the others."""

    graph: Graph  # From those to the value, which is its last node.
    takes: tuple[int, ...]  # Their positions.
    form: Form
    key: object  # Equal for those that make the same of the same weights, in any graph.

    @classmethod
    def of(cls, value: Node, form: Form, positions: dict[Node, int]) -> Preparation:
        nodes = list(_behind(value, {}))
        inputs = [node for node in nodes if node in positions]
        computed = [node for node in nodes if node not in positions]
        graph = Excerpt(inputs, computed, [(value, value.order)], {}).graph()
        takes = tuple([positions[node] for node in inputs])
        return cls(graph, takes, form, (printer.graph_text(graph), form))

    @property
    def outline(self) -> Hashable:
        """What it does, and to weights of what shapes, whatever its `constants` are."""
        steps = [(node.op, node.dtype) for node in self.graph.nodes]
        return *[node.shape for node in self.graph.inputs], *steps

    @property
    def constants(self) -> Hashable:
        computed = self.graph.nodes[len(self.takes) :]
        return tuple([(node.shape, repr(node.number)) for node in computed if not node.inputs])

    def __call__(self, weights: Sequence[Array]) -> Array:
        """Each weight's bytes must be in its input's layout, whatever the array's shape."""
        interpreter = _StridedInterpreter({})
        values = {
            x: _viewed(array, x.shape, x.strides) for x, array in zip(self.graph.inputs, weights)
        }
        with np.errstate(all="ignore"):
            for node in self.graph.nodes[len(values) :]:
                values[node] = interpreter.run(node, [values[each] for each in node.inputs])
            ((result, _),) = self.graph.outputs
            layout = self.form.layout(values[result].shape)
            target = _allocate(*layout, stored_dtype(result, self.form))
            self.form.fill(target, values[result])
        return target


def _behind(node: Node, found: dict[Node, None]) -> dict[Node, None]:
    """A node and all that it depends on, in an order that owes nothing to the graph around them."""
    pending = [node]
    while pending:
        if missing := [each for each in pending[-1].inputs if each not in found]:
            pending += reversed(missing)
        else:
            found[pending.pop()] = None
    return found


def _allocate(shape: Sizes, order: Order, dtype: dtypes.DType) -> Array:
    """Not from the cache of blocks, which would keep the memory after the weights have gone."""
    spec = concrete_spec(shape, dtype, index_maps.dense_strides(shape, order), {})
    block, offset = new_block(spec.span * dtype.itemsize)
    return np.ndarray(shape, dtype.numpy, block, offset, spec.byte_strides)


def _viewed(dense: Array, shape: Sequence[Any], strides: Sequence[Any], offset: int = 0) -> Array:
    steps = [stride * dense.itemsize for stride in strides]
    return np.ndarray(
        shape, dense.dtype, dense.ravel("K").view("u1"), offset * dense.itemsize, steps
    )


class _StridedInterpreter(Interpreter):
    """Views copy nothing, since a weight may be huge."""

    def _as_strided(self, node: Node, source: Array) -> Array:
        (model,) = node.inputs
        steps = zip(source.shape, source.strides, model.strides)
        if any(size > 1 and step != stride * source.itemsize for size, step, stride in steps):
            source = self.laid_out(source, model, model.order)
        return _viewed(source, node.shape, **node.attrs)
