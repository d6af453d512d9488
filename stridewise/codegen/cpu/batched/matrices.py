"""Factorizations and substitutions of small matrices, with a matrix in each lane.

They are computed in double precision, as eager mode's small ones are. Those that are smaller
still are unrolled into elementwise code instead, by `capture/compile/small_matrices.py`.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence

from stridewise.codegen.cpu import operations
from stridewise.codegen.cpu.llvm import I64, Value, Variable
from stridewise.codegen.cpu.products.frame import Frame
from stridewise.codegen.cpu.target import Target
from stridewise.codegen.cpu.vector_math import FUNCTIONS
from stridewise.eager.core import dtypes
from stridewise.ir import symbolic
from stridewise.ir.loops import Call, Operand
from stridewise.ir.symbolic import Index, ceiling
from stridewise.passes.graph.batched import matrix_size

Entry = Callable[[Value, Value], Value]  # From a row and a column to a vector of entries.


class Matrices(Frame):
    """A task is a vector of problems. Spare lanes repeat the last one."""

    def __init__(self, target: Target, call: Call) -> None:
        super().__init__(target, call.buffers, call.symbols, dtypes.float64)
        self.call, self.size = call, matrix_size(call.kernel)
        batches = [each.shape[:-2][::-1] for each in call.operands]
        dims = range(max(map(len, batches)))
        sizes = [[x[dim] for x in batches if dim < len(x) and x[dim] != 1] for dim in dims]
        self.batch = [each[0] if each else 1 for each in reversed(sizes)]
        self.width = self.size + 1  # The last column says which row each was at first.
        self.entries = self.scratch(self.size * self.width, self.lanes)
        self.column = self.scratch(self.size, self.lanes)  # Of a right-hand side.
        self.info = Variable(self.zero)

    @property
    def grid(self) -> list[Index]:
        return [ceiling(symbolic.product(self.batch), self.lanes)]

    @property
    def work(self) -> Index:
        columns = self.call.operands[-1].shape[-1]
        return self.tasks * (columns + self.size) * (4 * self.lanes * self.size**2)

    def task(self, place: Sequence[Value]) -> None:
        self._first = place[0] * self.lanes
        self.info.set(self.zero)
        with self._each_lane(self.call.operands[0]) as (lane, element), self._rows() as i:  # noqa: SIM117
            with self._rows() as j:
                self._put(self.at(i, j), lane, self._read(self.call.operands[0], element(i, j)))
        self.compute()

    def compute(self) -> None:
        raise NotImplementedError

    def at(self, row: Value, column: Value | int) -> Value:
        return self.entries.at(row * self.width + column, 0)

    def get(self, row: Value, column: Value | int) -> Value:
        return self.at(row, column).load(self.zero.type)

    def _rows(self, start: Value | int = 0) -> contextlib.AbstractContextManager[Value]:
        return self.function.loop(start, self.size)

    def note_failure(self, fails: Value, row: Value) -> None:
        info, number = self.info.get(), (row + 1).cast("sitofp", self.element)
        self.info.set((fails & info.eq(0)).select(number, info))

    def eliminate(self) -> Value:
        """LU with partial pivoting, in place. Returns the sign of the permutation."""
        function, sign = self.function, Variable(self.zero.like(1))
        with self._rows() as i:
            self.at(i, self.size).store(i.cast("sitofp", self.element).splat(self.lanes))
        with self._rows() as k:
            sign.set(self._bring_up_pivot(k).select(-sign.get(), sign.get()))
            pivot = self.get(k, k)
            self.note_failure(pivot.eq(0), k)
            pivot = pivot.eq(0).select(1, pivot)
            with self._rows(k + 1) as i:
                factor = self.get(i, k) / pivot
                self.at(i, k).store(factor)
                with function.loop(k + 1, self.size) as j:
                    self.at(i, j).store(self.get(i, j) - factor * self.get(k, j))
        return sign.get()

    def _bring_up_pivot(self, k: Value) -> Value:
        """Returns the lanes in which two rows were exchanged."""
        largest, best = Variable(self.get(k, k).intrinsic("fabs")), Variable(k.splat(self.lanes))
        with self._rows(k + 1) as i:
            magnitude = self.get(i, k).intrinsic("fabs")
            is_larger = magnitude > largest.get()
            largest.set(is_larger.select(magnitude, largest.get()))
            best.set(is_larger.select(i, best.get()))
        with self._rows(k + 1) as i:
            is_chosen = best.get().eq(i)
            with self.function.when(is_chosen.any()), self.function.loop(0, self.width) as j:
                high, low = self.get(k, j), self.get(i, j)
                self.at(k, j).store(is_chosen.select(low, high))
                self.at(i, j).store(is_chosen.select(high, low))
        return best.get().ne(k)

    def substitute(self, entry: Entry, upper: bool, unit: bool = False) -> None:
        """Solve for the column, in place."""
        column, vector = self.column, self.zero.type
        with self._rows() as step:
            k = self.size - 1 - step if upper else step
            known = column.at(k, 0).load(vector)
            known = known if unit else known / entry(k, k)
            column.at(k, 0).store(known)
            with self.function.loop(0, k) if upper else self._rows(k + 1) as i:
                column.at(i, 0).store(column.at(i, 0).load(vector) - entry(i, k) * known)

    @contextlib.contextmanager
    def each_column(self, is_permuted: bool = False) -> Iterator[None]:
        """The body turns a column of the right-hand side into one of the solution."""
        b = self.call.operands[1]
        sources, result = self._starts(b), self._result(0)
        assert result is not None
        targets = self._starts(result)
        with self.function.loop(0, self.index(b.shape[-1])) as j:
            with self._each_lane(b, sources) as (lane, element), self._rows() as i:
                row = (
                    self._take(self.at(i, self.size), lane).cast("fptosi", I64)
                    if is_permuted
                    else i
                )
                self._put(self.column.at(i, 0), lane, self._read(b, element(row, j)))
            yield
            with self._each_lane(result, targets) as (lane, element), self._rows() as i:
                self._write(result, element(i, j), self._take(self.column.at(i, 0), lane))

    def give_numbers(self, position: int, numbers: Value) -> None:
        """A result that has one number for each matrix."""
        if result := self._result(position, (1, 1)):
            self.column.at(0, 0).store(numbers)
            with self._each_lane(result) as (lane, element):
                place = element(lane.like(0), lane.like(0))
                self._write(result, place, self._take(self.column.at(0, 0), lane))

    def give_lower_triangle(self) -> None:
        if result := self._result(0):
            with self._each_lane(result) as (lane, element), self._rows() as j, self._rows() as i:
                value = (i < j).select(0, self._take(self.at(i, j), lane))
                self._write(result, element(i, j), value)

    def _result(self, position: int, more: tuple[int, ...] = ()) -> Operand | None:
        """None if nothing uses it."""
        found = self.call.results.get(position)
        return found and Operand(found, (*found.shape, *more), found.dtype, (*found.strides, *more))

    def _starts(self, matrices: Operand) -> Value:
        """A table of where each lane's matrix starts."""
        starts, last = self.function.stack(I64, self.lanes), symbolic.product(self.batch) - 1
        with self.function.loop(0, self.lanes) as lane:
            place = self.digits((self._first + lane).at_most(self.index(last)), self.batch)
            start, layout = self.index(matrices.offset), [*zip(matrices.shape, matrices.strides)]
            for position, (size, stride) in zip(reversed(place), reversed(layout[:-2])):
                start = start if size == 1 else start + position * self.index(stride)
            starts.offset(lane, I64).store(start)
        return starts

    @contextlib.contextmanager
    def _each_lane(
        self, matrices: Operand, starts: Value | None = None
    ) -> Iterator[tuple[Value, Entry]]:
        """Yields a lane, and what gives the positions of its matrix's elements in the buffer."""
        starts = self._starts(matrices) if starts is None else starts
        down, right = map(self.index, matrices.strides[-2:])
        with self.function.loop(0, self.lanes) as lane:
            start = starts.offset(lane, I64).load(I64)
            yield lane, lambda i, j: start + i * down + j * right

    def _read(self, matrices: Operand, position: Value) -> Value:
        if matrices.buffer is None:
            return self.function.constant(
                self.element, dtypes.cast_number(matrices.value, matrices.dtype)
            )
        element = operations.memory_type(matrices.dtype)
        value = self.pointers[matrices.buffer].offset(position, element).load(element)
        return operations.convert(value, matrices.dtype, dtypes.float64)

    def _write(self, matrices: Operand, position: Value, value: Value) -> None:
        assert matrices.buffer is not None
        value = operations.convert(value, dtypes.float64, matrices.dtype)
        self.pointers[matrices.buffer].offset(position, value.type).store(value)

    def _put(self, vector: Value, lane: Value, value: Value) -> None:
        vector.offset(lane, self.element).store(value)

    def _take(self, vector: Value, lane: Value) -> Value:
        return vector.offset(lane, self.element).load(self.element)


class Solve(Matrices):
    def compute(self) -> None:
        self.eliminate()
        self.give_numbers(1, self.info.get())
        if 0 in self.call.results:
            with self.each_column(is_permuted=True):
                self.substitute(self.get, upper=False, unit=True)
                self.substitute(self.get, upper=True)


class SolveTriangular(Matrices):
    def compute(self) -> None:
        with self.each_column():
            self.substitute(self.get, **self.call.kernel.attrs)


class CholeskySolve(Matrices):
    def compute(self) -> None:
        with self.each_column():
            self.substitute(self.get, upper=False)
            self.substitute(lambda i, j: self.get(j, i), upper=True)


class Cholesky(Matrices):
    def compute(self) -> None:
        """As in LAPACK, the columns from one that fails on are left as they were."""
        with self._rows() as j:
            square = self.info.get().eq(0).select(self._rest(j, j), self.get(j, j))
            self.note_failure(~(square > 0), j)
            goes_on, root = self.info.get().eq(0), square.intrinsic("sqrt")
            self.at(j, j).store(goes_on.select(root, square))
            with self._rows(j + 1) as i:
                self.at(i, j).store(goes_on.select(self._rest(i, j) / root, self.get(i, j)))
        self.give_lower_triangle()
        self.give_numbers(1, self.info.get())

    def _rest(self, i: Value, j: Value) -> Value:
        """What the earlier columns leave of an entry."""
        rest = Variable(self.get(i, j))
        with self.function.loop(0, j) as k:
            rest.set(rest.get() - self.get(i, k) * self.get(j, k))
        return rest.get()


class Determinant(Matrices):
    """`slogdet`, and `det` by way of it: the product of so many pivots might overflow midway."""

    def compute(self) -> None:
        sign, total = Variable(self.eliminate()), Variable(self.zero)
        with self._rows() as k:
            pivot = self.get(k, k)
            sign.set((pivot < 0).select(-sign.get(), sign.get()))
            total.set(total.get() + FUNCTIONS["log"](pivot.intrinsic("fabs")))
        is_singular = self.info.get().ne(0)
        signs = is_singular.select(0, sign.get())
        logarithms = is_singular.select(-math.inf, total.get())
        if self.call.name == "det":
            self.give_numbers(0, signs * FUNCTIONS["exp"](logarithms))
        else:
            self.give_numbers(0, signs)
            self.give_numbers(1, logarithms)


# By the name of the primitive.
EMITTERS: dict[str, type[Matrices]] = {
    "solve": Solve,
    "solve_triangular": SolveTriangular,
    "cholesky": Cholesky,
    "cholesky_solve": CholeskySolve,
    "det": Determinant,
    "slogdet": Determinant,
}
