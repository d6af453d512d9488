"""The running results of reductions."""

from __future__ import annotations

import functools

from stridewise.codegen.cpu import operations
from stridewise.codegen.cpu.llvm import F32, F64, I64, Function, Value, Variable
from stridewise.eager.core import dtypes
from stridewise.ir.loops import Stage
from stridewise.ir.ops import OPERATIONS

BLOCK = 64  # A float32 sum moves into float64 after so many steps, so its error stays bounded.


class Reducer:
    """What one stage's reduction starts from, and how it combines values."""

    def __init__(self, function: Function, stage: Stage, lanes: int) -> None:
        assert stage.reduction is not None
        reduction = OPERATIONS[stage.reduction]
        self.op, self.dtype = reduction.combiner, stage.buffer.dtype
        identity = reduction.identity(self.dtype)
        self.identity = operations.constant(function, identity, self.dtype).splat(lanes)

    def combine(self, a: Value, b: Value, mask: Value | None = None) -> Value:
        # An extreme tests its first operand for NaN, and that test need not wait for the total.
        combined = operations.apply(self.op, self.dtype, b, a)
        return combined if mask is None else mask.select(combined, a)


class InRegisters(Reducer):
    """One vector for each copy of an unrolled loop, so that their additions overlap."""

    def __init__(
        self, function: Function, stage: Stage, lanes: int, copies: int, is_long: bool
    ) -> None:
        super().__init__(function, stage, lanes)
        self._partials = [Variable(self.identity) for _ in range(copies)]
        self._wide: Variable | None = None
        if is_long and self.op == "add" and self.dtype is dtypes.float32:
            self._wide = Variable(function.constant(F64.times(lanes), 0))
            self._steps = Variable(function.constant(I64, 0))

    def add(self, value: Value, mask: Value | None, copy: int) -> None:
        if self._wide is not None and copy == 0:
            steps = self._steps.get() + 1
            self._steps.set(steps)
            with value.function.when((steps & (BLOCK - 1)).eq(0), rarely=True):
                self._wide.set(self._wide.get() + self._combined().cast("fpext", F64))
                for partial in self._partials:
                    partial.set(self.identity)
        self._partials[copy].set(self.combine(self._partials[copy].get(), value, mask))

    def result(self, over_lanes: bool) -> Value:
        total = self._combined()
        if self._wide is not None:
            total = (self._wide.get() + total.cast("fpext", F64)).cast("fptrunc", F32)
        return total.folded(self.combine) if over_lanes else total

    def _combined(self) -> Value:
        return functools.reduce(self.combine, [partial.get() for partial in self._partials])


class InStrip(Reducer):
    def __init__(self, function: Function, stage: Stage, lanes: int, length: int) -> None:
        super().__init__(function, stage, lanes)
        self.totals = Strip(self.identity, length)

    def add(self, value: Value, row: Value) -> None:
        self.totals.set(row, self.combine(self.totals.get(row), value))


class Strip:
    """One element for each row of a strip, on the stack."""

    def __init__(self, initial: Value, length: int) -> None:
        function, self._type = initial.function, initial.type
        self._memory = function.stack(self._type, length // self._type.lanes)
        with function.loop(0, length, self._type.lanes) as row:
            self.set(row, initial)

    def get(self, row: Value) -> Value:
        return row.function.emit(self._type, f"load {self._type}, {self._slot(row)}")

    def set(self, row: Value, value: Value) -> None:
        row.function.do(f"store {value}, {self._slot(row)}")

    def _slot(self, row: Value) -> Value:
        number = row.binary("udiv exact", self._type.lanes)
        return row.function.emit(
            self._memory.type, f"getelementptr {self._type}, {self._memory}, {number}"
        )
