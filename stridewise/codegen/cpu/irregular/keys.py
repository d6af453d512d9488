"""What the kernels of `ranked` share: its operands, and integers that sort as their values do."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from stridewise.codegen.cpu import operations
from stridewise.codegen.cpu.frame import Frame
from stridewise.codegen.cpu.llvm import I32, I64, Value
from stridewise.codegen.cpu.target import Target
from stridewise.eager.core import dtypes
from stridewise.ir import symbolic
from stridewise.ir.loops import Buffer, Call
from stridewise.ir.symbolic import Index, hint

GREATEST = 2**63 - 1
NAN_KEYS = {32: 0x7F800001, 64: 0x7FF0000000000001}  # Just above infinity.


class Dimension(NamedTuple):
    """Its size, and its strides in the operand and in the result."""

    size: Index
    reads: Index
    writes: Index


def dimensions_of(call: Call) -> tuple[list[Dimension], Dimension]:
    """Those of the rows, merged where memory allows, and the one that is sorted."""
    source, dim = call.operands[0], call.kernel.attrs["dim"]
    others = list(map(Dimension, source.shape, source.strides, call.results[0].strides))
    along, batch = others.pop(dim), list[Dimension]()
    for size, reads, writes in [each for each in others if each.size != 1]:
        is_continued = batch and batch[-1][1:] == (size * reads, size * writes)
        batch.append(Dimension(size * batch.pop().size if is_continued else size, reads, writes))
    return batch, along


class Ranking(Frame):
    """For each row, the positions of the `count` elements from rank `start` on."""

    def __init__(self, target: Target, call: Call, workspace: Sequence[Buffer] = ()) -> None:
        super().__init__(target, [*call.buffers, *workspace], call.symbols, dtypes.int64)
        self.buffers, self.workspace_bytes = (
            call.buffers,
            symbolic.total(x.nbytes for x in workspace),
        )
        (self.source, self._start), self.result = call.operands, call.results[0]
        self.batch, self.along = dimensions_of(call)
        self.count = self.result.shape[call.kernel.attrs["dim"]]
        self._is_descending = call.kernel.attrs["descending"]
        self.finds_nan = call.kernel.attrs["finds_nan"] and self.source.dtype.is_floating_point
        self.stored = operations.memory_type(self.source.dtype)
        self.key_type = I64 if self.source.dtype.itemsize == 8 else I32

    @property
    def work(self) -> Index:
        depth = min(hint(self.along.size), 2 * hint(self.count)).bit_length()
        return symbolic.product(self.source.shape) * 8 * depth

    def start(self) -> Value:
        """It is data, so it is clamped as an index is."""
        last = self.along.size - self.count
        if self._start.buffer is not None:
            start = self.pointers[self._start.buffer].offset(self.index(self._start.offset), I64)
            return start.load(I64).intrinsic("umin", self.index(last))
        start = self.index(int(self._start.value))
        is_valid = self._start.value >= 0 and symbolic.is_nonnegative(last - self._start.value)
        return start if is_valid or start.number == 0 else start.intrinsic("umin", self.index(last))

    def row_at(self, place: Sequence[Value]) -> tuple[Value, Value]:
        """Where a row starts in the operand, and in the result."""
        assert self.source.buffer is not None
        read, written = self.index(self.source.offset), self.index(0)
        for at, dimension in zip(place, self.batch):
            read = read + at * self.index(dimension.reads)
            written = written + at * self.index(dimension.writes)
        source = self.pointers[self.source.buffer].offset(read, self.stored)
        return source, self.pointers[self.result].offset(written, I64)

    def keys(self, values: Value) -> Value:
        """Signed integers, least first. NaN is above every number, and the two zeros are equal."""
        dtype, type = self.source.dtype, self.key_type
        if dtype.is_floating_point:
            values = operations.convert(values, dtype, dtypes.computed_in(dtype))
            bits = values.intrinsic("fabs").cast("bitcast", type)
            magnitude = bits.at_most(NAN_KEYS[type.bits])
            keys = (values < 0).select(-magnitude, magnitude)
        elif values.type.bits < type.bits:
            keys = values.cast("sext" if dtype.is_signed else "zext", type)
        else:
            keys = values if dtype.is_signed else values ^ (1 << type.bits - 1)
        return ~keys if self._is_descending else keys


def widened(keys: Value) -> Value:
    return keys if keys.type.bits == 64 else keys.cast("sext", I64)
