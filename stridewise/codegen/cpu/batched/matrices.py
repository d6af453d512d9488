"""A task's matrices, one in each lane: how they come to the stack, and go back to memory.

They are computed in double precision, as eager mode's small ones are.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from stridewise.codegen.cpu import operations
from stridewise.codegen.cpu.batched.entries import Entry, Table
from stridewise.codegen.cpu.frame import Frame
from stridewise.codegen.cpu.llvm import I64, Value
from stridewise.codegen.cpu.target import Target
from stridewise.eager.core import dtypes
from stridewise.eager.core.spec import OperandSpec, is_complex
from stridewise.ir import symbolic
from stridewise.ir.loops import Call, Operand
from stridewise.ir.symbolic import Index, ceiling
from stridewise.passes.graph.batched import matrix_size


class Stack(NamedTuple):
    """An operand or a result, as a batch of matrices."""

    memory: Operand
    parts: tuple[Index, ...]  # Where each is, within a number.

    @classmethod
    def of(cls, memory: Operand, spec: OperandSpec, has_matrices: bool = True) -> Stack:
        shape, strides, parts = memory.shape, memory.strides, tuple[Index, ...]([0])
        if is_complex(spec):
            shape, strides, parts = shape[:-1], strides[:-1], (0, strides[-1])
        ones = () if has_matrices else (1, 1)
        return cls(memory._replace(shape=(*shape, *ones), strides=(*strides, *ones)), parts)


class Matrices(Frame):
    """A subclass computes its results from `a`, which holds the first operand."""

    def __init__(self, target: Target, call: Call) -> None:
        super().__init__(target, call.buffers, call.symbols, dtypes.float64)
        self.call, self.size = call, matrix_size(call.kernel)
        self.operands = list(map(Stack.of, call.operands, call.kernel.specs))
        batches = [each.memory.shape[:-2][::-1] for each in self.operands]
        dims = reversed(range(max(map(len, batches))))
        sizes = [[x[dim] for x in batches if dim < len(x) and x[dim] != 1] for dim in dims]
        self.batch = [each[0] if each else 1 for each in sizes]
        self.nothing = Entry(*[self.zero] * len(self.operands[0].parts))
        self.a, self.column = (Table(self.nothing, self.size, n) for n in (self.size, 1))

    @property
    def grid(self) -> list[Index]:
        return [ceiling(symbolic.product(self.batch), self.lanes)]

    @property
    def work(self) -> Index:
        columns = self.operands[-1].memory.shape[-1]
        return self.tasks * (columns + self.size) * (4 * self.lanes * self.size**2)

    def task(self, place: Sequence[Value]) -> None:
        self._first = place[0] * self.lanes
        self._count = self.part(symbolic.product(self.batch), self._first, self.lanes)
        with self.function.when(self._count < self.lanes):
            self.a.clear()  # Whatever spare lanes held might be slow to compute with.
            self.column.clear()
        given = self.operands[0]
        with (
            self.each_lane(self.starts(given)) as (lane, start),
            self.rows() as i,
            self.rows() as j,
        ):
            self.read(given, start, i, j, self.a.addresses(i, j, lane))
        self.compute()

    def compute(self) -> None:
        raise NotImplementedError

    def rows(self, start: Value | int = 0) -> contextlib.AbstractContextManager[Value]:
        return self.function.loop(start, self.size)

    def result(self, position: int, has_matrices: bool = True) -> Stack | None:
        """None if nothing uses it."""
        if (buffer := self.call.results.get(position)) is None:
            return None
        memory = Operand(buffer, buffer.shape, buffer.dtype, buffer.strides)
        return Stack.of(memory, self.call.kernel.results[position], has_matrices)

    def starts(self, stack: Stack) -> Value:
        """A table of where each lane's matrix starts in its buffer."""
        starts, memory = self.function.stack(I64, self.lanes), stack.memory
        with self.function.loop(0, self._count) as lane:
            place, start = self.digits(self._first + lane, self.batch), self.index(memory.offset)
            for at, size, stride in zip(place[::-1], memory.shape[-3::-1], memory.strides[-3::-1]):
                start = start if size == 1 else start + at * self.index(stride)
            starts.offset(lane, I64).store(start)
        return starts

    @contextlib.contextmanager
    def each_lane(self, starts: Value) -> Iterator[tuple[Value, Value]]:
        with self.function.loop(0, self._count) as lane:
            yield lane, starts.item(lane, I64)

    def read(self, stack: Stack, start: Value, i: Value, j: Value, targets: list[Value]) -> None:
        """Copy the parts of one number from memory."""
        dtype = stack.memory.dtype
        if stack.memory.buffer is None:
            numbers = [operations.constant(self.function, stack.memory.value, dtype)] * len(targets)
        else:
            element = operations.memory_type(dtype)
            numbers = [each.load(element) for each in self._addresses(stack, start, i, j)]
        for target, number in zip(targets, numbers):
            target.store(operations.convert(number, dtype, dtypes.float64))

    def give(
        self, stack: Stack, starts: Value, table: Table, first_column: Value | int = 0
    ) -> None:
        """Copy a table to some columns of a result."""
        loop = self.function.loop
        with self.each_lane(starts) as (lane, start), loop(0, table.columns) as j:  # noqa: SIM117
            with loop(0, table.rows) as i:
                targets = self._addresses(stack, start, i, j + first_column)
                for target, source in zip(targets, table.addresses(i, j, lane)):
                    number = source.load(self.element)
                    target.store(operations.convert(number, dtypes.float64, stack.memory.dtype))

    def give_numbers(self, position: int, numbers: Entry) -> None:
        """A result that has one number for each matrix."""
        if result := self.result(position, has_matrices=False):
            table = Table(numbers.like(0), 1, 1)
            table[self.index(0), 0] = numbers
            self.give(result, self.starts(result), table)

    def _addresses(self, stack: Stack, start: Value, i: Value, j: Value) -> list[Value]:
        buffer, (*_, down, right) = stack.memory.buffer, stack.memory.strides
        assert buffer is not None
        first = start + i * self.index(down) + j * self.index(right)
        element = operations.memory_type(buffer.dtype)
        return [self.pointers[buffer].offset(first + self.index(x), element) for x in stack.parts]
