"""Give a captured graph new inputs, for what it would otherwise make of its weights on each call.

A size that changes must never decide what is frozen. So only views of a whole weight count, and
all the numbers in a frozen node are plain ones.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from stridewise.eager.core import dtypes
from stridewise.eager.ops.algebra.packed import PANEL
from stridewise.ir import index_maps, winograd
from stridewise.ir.graph import Graph, Node
from stridewise.ir.index_maps import Order
from stridewise.ir.ops import Kind
from stridewise.ir.symbolic import hint
from stridewise.passes.freezing.folding import CHANNELS, Fold, along, find_folds
from stridewise.passes.freezing.preparations import (
    Form,
    Narrowed,
    Panels,
    Plain,
    Preparation,
    WinogradPanels,
    stored_dtype,
)
from stridewise.passes.graph.convolutions import is_tiling
from stridewise.passes.graph.dead_nodes import remove_dead_nodes
from stridewise.passes.graph.packed_factors import is_widening
from stridewise.passes.graph.products import is_generated

MOST_PARTS = 4  # A weight may be several side by side, as those of queries, keys and values are.
LEAST_COLUMNS, LEAST_DEPTH = 12, 9  # Of a matrix that is worth packing.
# Elements of a matrix that is worth narrowing, and of all such: fewer would stay in the caches.
LEAST_NARROWED, LEAST_NARROWED_IN_ALL = 1 << 14, 1 << 22
WINOGRAD_CHANNELS = range(16, 1025)  # With fewer the transforms cost more than they save.
# By the tile's side: the least side of a result, and its fewest pixels in a batch. Transformed
# filters are larger, and each must be used a dozen times to pay for being read from memory.
WINOGRAD_SIZES = {4: (7, 160), 2: (4, 96)}


class Frozen(NamedTuple):
    graph: Graph  # Its inputs are the old ones, and then what the preparations make.
    preparations: list[Preparation]


def freeze(
    graph: Graph,
    weights: Collection[Node],
    uses_winograd: bool,
    seems_narrow: Callable[[Node], bool] = lambda weight: False,
) -> Frozen:
    """`seems_narrow` guesses whether a float32 weight holds only bfloat16 numbers."""
    freezer = _Freezer(graph, weights, uses_winograd)
    freezer.choose_narrowed(graph, seems_narrow)
    if not freezer.may_prepare(graph):
        return Frozen(graph, [])
    for node in graph.nodes[len(graph.inputs) :]:
        freezer.add(node)
    new, copies = freezer.new, freezer.copies
    new.end_like(graph, copies)
    new.nodes = list(dict.fromkeys([*new.inputs, *new.nodes]))  # The new inputs come first too.
    return Frozen(remove_dead_nodes(new), freezer.preparations)


class _Freezer:
    def __init__(self, graph: Graph, weights: Collection[Node], uses_winograd: bool) -> None:
        self.new, self.preparations = Graph(), list[Preparation]()
        self.copies = {x: self._copy(x, ()) for x in graph.inputs}
        self.new.inputs = list(self.copies.values())
        self._positions = {node: at for at, node in enumerate(graph.inputs)}
        # Weights, and what has been made of them so far.
        self._fixed = {x for x in weights if x not in graph.writes and _has_plain_numbers(x)}
        self._shapes = {node.shape for node in self._fixed}
        self._spread: set[Node] = set()  # Constants, and broadcasts of what is fixed.
        self._computed: set[Node] = set()  # Those of both kinds that took any arithmetic.
        self._prepared: dict[tuple[Node, Form], Node] = {}
        self._uses_winograd = uses_winograd
        self._narrowed: set[Node] = set()  # The products that read a narrow copy.
        self._frozen = {*filter(self._joins_frozen, graph.nodes[len(graph.inputs) :])}
        folds = find_folds(graph, self._fixed)
        self._folds = {node: fold for fold in folds for node in (fold.call, *fold.steps)}
        for new in (self._fixed, self._computed):
            new.update(fold.filters for fold in folds)

    def choose_narrowed(self, graph: Graph, seems_narrow: Callable[[Node], bool]) -> None:
        """A product with one row takes as long as reading its matrix, so half the bytes pay."""
        given = self._fixed - self._computed
        products = [
            x
            for x in graph.nodes
            if x.is_call and x.callee == "matmul" and x.inputs[1] in given and _is_streamed(x)
        ]
        if _count_weights(products) >= LEAST_NARROWED_IN_ALL:
            products = [x for x in products if seems_narrow(_origin(x.inputs[1]))]
        if _count_weights(products) >= LEAST_NARROWED_IN_ALL:
            self._narrowed = set(products)

    def may_prepare(self, graph: Graph) -> bool:
        """If not, the graph need not be copied."""
        products = (x for x in graph.nodes if x.is_call and is_generated(x))
        is_known = bool(self._computed or self._narrowed)
        return is_known or any(self._is_packable(x, x.inputs[1]) for x in products)

    def _is_packable(self, call: Node, weight: Node) -> bool:
        """One row uses each weight once, and reads it where it is as fast as memory allows."""
        if not (weight in self._fixed or self._is_part(weight)):
            return False
        return call.callee != "matmul" or (len(weight.shape) == 2 and call.inputs[0].shape[-2] != 1)

    def add(self, node: Node) -> None:
        self.new.source, fold = node.source, self._folds.get(node)
        if fold and node is not fold.call:
            self.copies[node] = self._after_folding(node, fold)
            return
        if node in self._frozen:
            inputs = [self.copies[each] for each in node.inputs]
        elif node.is_call and is_generated(node):
            weight = fold.filters if fold else node.inputs[1]
            factor = self._factor(node, weight) or self._operand(weight)
            inputs = [self._operand(node.inputs[0]), factor]
        else:
            inputs = list(map(self._operand, node.inputs))
        self.copies[node] = self._copy(node, inputs)

    def _after_folding(self, step: Node, fold: Fold) -> Node:
        """Only the last step is left, to add the new bias."""
        product = self.copies[step.inputs[0]]
        if step is not fold.steps[-1]:
            return product
        bias = self._input(fold.bias, Plain(fold.bias.order))
        return self.new.like(step, "add", [product, along(self.new, bias, step, CHANNELS)])

    def _copy(self, node: Node, inputs: Any) -> Node:
        """Nodes that the translation has kept apart stay so."""
        self.new.source = node.source
        return self.new.add(
            node.op, inputs, node.shape, node.dtype, node.order, unique=True, **node.attrs
        )

    def _joins_frozen(self, node: Node) -> bool:
        """Whether it follows from weights and constants alone. If so, it is noted among them."""
        operation, fixed, spread = node.operation, self._fixed, self._spread
        if not (all(x in fixed or x in spread for x in node.inputs) and _has_plain_numbers(node)):
            return False
        if operation.is_view:
            source = node.inputs[0]
            is_whole = source in fixed and node.numel == source.numel and 0 not in _steps(node)
            if not (is_whole or (node.shape in self._shapes and 0 in _steps(node))):
                return False
            (fixed if is_whole else spread).add(node)
        elif node.number is not None or node.is_undefined or _is_pure(node):
            (spread if fixed.isdisjoint(node.inputs) else fixed).add(node)
        else:
            return False
        if node in fixed and (not operation.forwards or not self._computed.isdisjoint(node.inputs)):
            self._computed.add(node)
        return True

    def _operand(self, node: Node) -> Node:
        """A frozen value is given to the graph, unless it is as cheap to read from its weight."""
        if node not in self._computed:
            return self.copies[node]
        if node.operation.is_view:
            return self._copy(node, [self._operand(node.inputs[0])])
        return self._input(node, Plain(node.order))

    def _input(self, value: Node, form: Form) -> Node:
        if (value, form) not in self._prepared:
            shape, order = form.layout(_sizes(value))
            self._prepared[value, form] = self.new.input(shape, stored_dtype(value, form), order)
            self.preparations.append(Preparation.of(value, form, self._positions))
        return self._prepared[value, form]

    def _factor(self, call: Node, weight: Node) -> Node | None:
        """The second operand of a product, in the form that the product reads fastest."""
        if call in self._narrowed:
            return self.new.convert(self._input(weight, Narrowed(weight.order)), weight.dtype)
        if not self._is_packable(call, weight):
            return None
        rule = {
            "matmul": self._matrix,
            "convolution": self._filters,
            "convolution_input_gradient": self._transposed_filters,
        }.get(call.callee or "")
        factor = rule(call, _unwidened(weight)) if rule else None
        return factor and self.new.convert(factor, weight.dtype)

    def _is_part(self, node: Node) -> bool:
        """Whether it is one of a few equal parts of what is fixed."""
        node = _unwidened(node)
        while node.operation.is_view and _has_plain_numbers(node) and 0 not in _steps(node):
            if (source := _unwidened(node.inputs[0])) in self._fixed:
                parts, rest = divmod(hint(source.numel), hint(node.numel))
                return parts <= MOST_PARTS and not rest
            node = source
        return False

    def _matrix(self, call: Node, weight: Node) -> Node | None:
        return self._in_panels(weight, (1,), (0,))

    def _filters(self, call: Node, weight: Node) -> Node | None:
        kernel = call.attrs["kernel"]
        groups, taps = kernel.attrs["geometry"].groups, range(2, len(weight.shape))
        if weight.shape[:2] == (groups, 1):
            return self._in_order(weight, (*taps, 0))
        if groups > 1 and weight.shape[0] // groups % PANEL:
            return None
        tile = _winograd_tile(kernel, weight) if self._uses_winograd else 0
        return self._in_panels(weight, (0,), (*taps, 1), tile)

    def _transposed_filters(self, call: Node, weight: Node) -> Node | None:
        kernel, taps = call.attrs["kernel"], range(2, len(weight.shape))
        images = call.inputs[0].shape, kernel.results[0].shape
        if weight.shape[1] % PANEL == 0 and is_tiling(
            kernel.attrs["geometry"], _sizes(weight)[2:], *images
        ):
            return self._in_panels(weight, (*taps, 1), (0,))
        return None if weight.shape[1] == 1 else self._in_order(weight, (0, *taps, 1))

    def _in_order(self, weight: Node, dims: tuple[int, ...]) -> Node | None:
        order = tuple([dim for dim in dims if weight.shape[dim] != 1])
        return None if order == weight.order else self._input(weight, Plain(order))

    def _in_panels(self, weight: Node, kept: Order, summed: Order, tile: int = 0) -> Node | None:
        sizes, order = _sizes(weight), (*kept, *summed)
        rows, depth = (math.prod(sizes[dim] for dim in dims) for dims in (kept, summed))
        if rows < LEAST_COLUMNS or depth < LEAST_DEPTH:
            return None
        per_word = 2 if weight.dtype is dtypes.bfloat16 and sizes[summed[-1]] % 2 == 0 else 1
        inputs = [self._input(weight, Panels(order, rows, per_word))]
        inputs += [self._input(weight, WinogradPanels(tile))] if tile else []
        attrs: dict[str, Any] = {"per_word": per_word, "group": 0, "tile": tile}
        matrix = self.new.add("unpack", inputs, (rows, depth), weight.dtype, **attrs)
        strides = index_maps.dense_strides(weight.shape, order)
        strides = tuple([0 if size == 1 else step for size, step in zip(weight.shape, strides)])
        layout = weight.shape, weight.dtype, index_maps.order_of(weight.shape, strides)
        return self.new.add("as_strided", [matrix], *layout, strides=strides, offset=0)


def _is_streamed(product: Node) -> bool:
    """Whether it multiplies one row by a large float32 matrix."""
    row, matrix = product.inputs
    is_large = len(matrix.order) == len(matrix.shape) == 2 and hint(matrix.numel) >= LEAST_NARROWED
    is_single = is_large and matrix.dtype is _origin(matrix).dtype is dtypes.float32
    return is_single and is_generated(product) and row.shape[-2] == 1


def _count_weights(products: list[Node]) -> int:
    return sum(hint(matrix.numel) for matrix in {each.inputs[1] for each in products})


def _origin(weight: Node) -> Node:
    """The input that it only rearranges."""
    while weight.inputs:
        weight = weight.inputs[0]
    return weight


def _winograd_tile(kernel: Any, weight: Node) -> int:
    """The side of the tiles, or 0 if the convolution is better done directly."""
    geometry, (outputs, inputs, *taps) = kernel.attrs["geometry"], _sizes(weight)
    is_dense = {*geometry.stride, *geometry.dilation, geometry.groups} == {1}
    has_channels = inputs in WINOGRAD_CHANNELS and outputs >= WINOGRAD_CHANNELS.start
    is_three_by_three = taps == [winograd.TAPS] * 2
    if not (is_dense and has_channels and is_three_by_three and weight.dtype is dtypes.float32):
        return 0
    batch, _, height, width = kernel.results[0].shape
    for tile, (side, pixels) in WINOGRAD_SIZES.items():
        if height >= side and width >= side and batch * height * width >= pixels:
            return tile
    return 0


def _unwidened(node: Node) -> Node:
    """A weight in its own half type, which products widen by themselves."""
    if node.operation.is_view and is_widening(wide := node.inputs[0]):
        narrow = wide.inputs[0]
        if narrow.order == wide.order and not narrow.operation.is_view:
            return Node(
                node.op, (narrow,), node.shape, narrow.dtype, node.order, node.attrs, node.source
            )
    return node.inputs[0] if is_widening(node) else node


def _is_pure(node: Node) -> bool:
    """Whether it gives the same each time, and cannot fail."""
    operation = node.operation
    if operation.kind is Kind.OPAQUE:
        return node.callee == "matmul"
    is_plain = operation.kind in (Kind.ELEMENTWISE, Kind.REDUCTION, Kind.WRITE)
    return is_plain and not operation.is_random and operation.indices_from is None


def _sizes(node: Node) -> tuple[int, ...]:
    return tuple(map(hint, node.shape))


def _steps(view: Node) -> list[Any]:
    return [step for size, step in zip(view.shape, view.attrs["strides"]) if size != 1]


def _has_plain_numbers(node: Node) -> bool:
    attrs = node.attrs
    numbers = (*node.shape, *attrs.get("strides", ()), attrs.get("offset"), node.number)
    return all(type(each) in (int, float, bool, type(None)) for each in numbers)
