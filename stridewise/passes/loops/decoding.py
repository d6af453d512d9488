"""One element of a packed tensor, for the loops that are not products. See `algebra.packed`."""

from __future__ import annotations

from collections.abc import Callable

from stridewise.eager.core import dtypes
from stridewise.eager.ops.algebra.packed import PANEL, WORD_BYTES
from stridewise.ir import symbolic
from stridewise.ir.graph import Node
from stridewise.ir.index_maps import Position
from stridewise.ir.loops import Expr
from stridewise.ir.symbolic import Index
from stridewise.passes.graph.packed_factors import flat_position

Load = Callable[[Node, Index], Expr]  # Of a stored node, at an address.


def decoded(node: Node, position: Position, load: Load) -> Expr:
    return {"unpack": _unpacked, "dequantize": _dequantized}[node.op](node, position, load)


def _dequantized(node: Node, position: Position, load: Load) -> Expr:
    (codes, scales, _), address = node.inputs, flat_position(node, position)
    return _scaled(load(codes, address), load(scales, address // node.attrs["group"]))


def _unpacked(node: Node, position: Position, load: Load) -> Expr:
    (row, depth), per_word, group = position, node.attrs["per_word"], node.attrs["group"]
    panel, lane = symbolic.divide(row, PANEL)

    def place(size: int) -> Index:
        """Among the words, or the scales, of which each covers so many elements."""
        return (panel * (node.shape[1] // size) + depth // size) * PANEL + lane

    if not group:
        return load(node.inputs[0], place(per_word) * per_word + depth % per_word)
    byte = load(node.inputs[0], place(per_word) * WORD_BYTES + depth % WORD_BYTES)
    bits = 8 * WORD_BYTES // per_word
    shift = Expr("index", dtypes.int64, indices=(depth % per_word // WORD_BYTES * bits,))
    code = _integer("bitwise_and", _integer("bitwise_right_shift", byte, shift), (1 << bits) - 1)
    return _scaled(_integer("sub", code, 1 << bits - 1), load(node.inputs[1], place(group)))


def _integer(op: str, a: Expr, b: Expr | int) -> Expr:
    b = Expr("constant", dtypes.int32, detail=b) if isinstance(b, int) else b
    return Expr(op, dtypes.int32, (_converted(a, dtypes.int32), _converted(b, dtypes.int32)))


def _scaled(*factors: Expr) -> Expr:
    return Expr("mul", dtypes.float32, tuple([_converted(x, dtypes.float32) for x in factors]))


def _converted(value: Expr, dtype: dtypes.DType) -> Expr:
    return value if value.dtype is dtype else Expr("convert", dtype, (value,))
