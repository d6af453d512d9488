"""What a kernel with an emitter of its own starts from: its arguments, and a loop over tasks."""

from __future__ import annotations

from collections.abc import Sequence

from stridewise.codegen.cpu import operations
from stridewise.codegen.cpu.access import Matrix
from stridewise.codegen.cpu.emitter import define_kernel
from stridewise.codegen.cpu.evaluator import Evaluator
from stridewise.codegen.cpu.llvm import Number, Value
from stridewise.codegen.cpu.schedule import Schedule
from stridewise.codegen.cpu.target import Target
from stridewise.eager.core.dtypes import DType
from stridewise.ir.loops import Buffer
from stridewise.ir.symbolic import Index, Symbol, product


class Frame:
    """A subclass says what its tasks are, and emits one."""

    def __init__(
        self, target: Target, buffers: Sequence[Buffer], symbols: Sequence[Symbol], dtype: DType
    ) -> None:
        self.buffers, self.symbols = buffers, symbols
        self.function, self.pointers, self.positions = define_kernel(target, buffers, symbols)
        self.element = operations.register_type(dtype)
        self.lanes = target.vector_bits // self.element.bits
        self.zero = self.function.constant(self.element.times(self.lanes), 0)
        self._indices = Evaluator(self.function, Schedule((), (), 1), {})

    @property
    def grid(self) -> Sequence[Index]:
        """There is a task for each point of this shape."""
        raise NotImplementedError

    @property
    def tasks(self) -> Index:
        return product(self.grid)

    @property
    def work(self) -> Index:
        """Roughly its instructions, times `lanes`."""
        raise NotImplementedError

    def task(self, place: Sequence[Value]) -> None:
        raise NotImplementedError

    def emit(self) -> str:
        _, begin, end = self.function.parameters
        with self.function.loop(begin, end) as number:
            self.task(self.digits(number, self.grid))
        return str(self.function.module)

    def index(self, index: Index) -> Value:
        with self._indices.inside(self.positions):
            return self._indices.index(index)

    def stride(self, stride: Index) -> Number:
        """A plain int if it is one, so that a load can tell that its lanes are neighbours."""
        return stride if isinstance(stride, int) else self.index(stride)

    def digits(self, number: Value, radices: Sequence[Index]) -> list[Value]:
        """The point of a shape that has this number, in row-major order."""
        digits = []
        for radix in reversed(radices[1:]):
            size = self.index(radix)
            number, digit = number // size, number % size
            digits.append(digit)
        return [number, *reversed(digits)][: len(radices)]

    def part(self, size: Index, start: Value, block: int) -> Value:
        """The length of the block that starts here: a constant, if it can be one."""
        if isinstance(size, int) and (size <= block or size % block == 0):
            return start.like(min(size, block))
        return (self.index(size) - start).at_most(block)

    def scratch(self, rows: int, columns: int) -> Matrix:
        return Matrix(self.function.stack(self.element, rows * columns), columns, 1, self.element)
