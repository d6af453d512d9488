"""Stream compaction: listing the positions at which a condition holds, with no branch on it."""

from __future__ import annotations

from collections.abc import Sequence

from stridewise.codegen.cpu import access
from stridewise.codegen.cpu.frame import Frame
from stridewise.codegen.cpu.llvm import I8, I64, Value, Variable
from stridewise.codegen.cpu.target import Target
from stridewise.eager.core import dtypes
from stridewise.ir.loops import Call
from stridewise.ir.symbolic import Index

GROUP = 8  # So many conditions make a byte, which is looked up.
SKIPPED = 32  # So many that all fail cost one test.

# For each byte, the places of its ones, a byte each.
_PLACES = [
    int.from_bytes(bytes(bit for bit in range(GROUP) if byte >> bit & 1), "little")
    for byte in range(1 << GROUP)
]


class PositionList:
    """int64 positions in memory. With no `capacity`, it needs room for a `GROUP` past its end."""

    def __init__(self, memory: Value, capacity: Value | None = None) -> None:
        self.memory, self._capacity, function = memory, capacity, memory.function
        self._places = function.module.table(function, "places_of_ones", I64, _PLACES)
        self._count = Variable(function.constant(I64, 0))

    @property
    def count(self) -> Value:
        return self._count.get()

    def extend(self, chosen: Value, first: Value) -> None:
        """Add `first + lane` for each lane of a condition that holds."""
        for lane in range(0, chosen.type.lanes, GROUP):
            byte = chosen.shuffle(range(lane, lane + GROUP)).reinterpreted(I8).cast("zext", I64)
            places = self._places.offset(byte, I64).load(I8.times(GROUP)).cast("zext", I64)
            self._append(places + (first + lane), byte.intrinsic("ctpop"))

    def _append(self, positions: Value, count: Value) -> None:
        end = self.memory.offset(self.count, I64)
        if self._capacity is None:
            end.store(positions)
        else:
            room = self._capacity - self.count
            for fits in end.function.either(room >= GROUP):
                mask = None if fits else access.lanes_below(room, GROUP)
                access.store(end, positions, 1, mask, False)
            count = count.at_most(room)
        self._count.set(self.count + count)


class TruePositions(Frame):
    """`true_positions`, in `eager/ops/index/masks.py`."""

    workspace_bytes: Index = 0

    def __init__(self, target: Target, call: Call) -> None:
        super().__init__(target, call.buffers, call.symbols, dtypes.int64)
        (self.mask,), self.result = call.operands, call.results[0]

    @property
    def grid(self) -> Sequence[Index]:
        return ()

    @property
    def work(self) -> Index:
        return self.mask.shape[0]

    def task(self, place: Sequence[Value]) -> None:
        function, (buffer, (length,), _, (step,), offset, _) = self.function, self.mask
        assert buffer is not None
        found = PositionList(self.pointers[self.result], size := self.index(self.result.numel))
        stride = self.stride(step)
        for at, mask in access.whole_and_rest(self.index(length), SKIPPED):
            start = self.pointers[buffer].offset(self.index(offset) + at * stride)
            chosen = access.load_strided(start, I8.times(SKIPPED), stride, mask).ne(0)
            with function.when(chosen.any()):
                found.extend(chosen, at)
        with function.loop(found.count, size) as at:
            found.memory.offset(at, I64).store(at.like(0))
