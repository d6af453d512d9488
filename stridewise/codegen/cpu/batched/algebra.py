"""Factorizations and substitutions of small matrices, with a matrix in each lane.

Tiny real ones are unrolled into elementwise code instead, by `capture/compile/small_matrices.py`.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator

from stridewise.codegen.cpu.batched.entries import Entry, Running, Table
from stridewise.codegen.cpu.batched.matrices import Matrices
from stridewise.codegen.cpu.llvm import I64, Value, Variable
from stridewise.codegen.cpu.vector_math import FUNCTIONS


class Systems(Matrices):
    """The steps that the algorithms share."""

    def number(self, row: Value) -> Value:
        return row.cast("sitofp", self.element).splat(self.lanes)

    def note_failure(self, info: Variable, fails: Value, row: Value) -> None:
        info.set((fails & info.get().eq(0)).select(self.number(row + 1), info.get()))

    def eliminate(self) -> tuple[Table, Value, Value]:
        """LU with partial pivoting, in place. Returns the rows' order, its sign, and `info`."""
        a, order = self.a, Table(Entry(self.zero), self.size, 1)
        sign, info = Variable(self.zero.like(1)), Variable(self.zero)
        with self.rows() as i:
            order[i, 0] = Entry(self.number(i))
        with self.rows() as k:
            sign.set(self._bring_up_pivot(k, order).select(-sign.get(), sign.get()))
            is_zero = a[k, k].size().eq(0)
            self.note_failure(info, is_zero, k)
            pivot = self.nothing.like(1).where(is_zero, a[k, k])
            with self.rows(k + 1) as i:
                a[i, k] = factor = a[i, k] / pivot
                with self.rows(k + 1) as j:
                    a[i, j] -= factor * a[k, j]
        return order, sign.get(), info.get()

    def _bring_up_pivot(self, k: Value, order: Table) -> Value:
        """Returns the lanes in which two rows were exchanged."""
        largest, best = Variable(self.a[k, k].size()), Variable(k.splat(self.lanes))
        with self.rows(k + 1) as i:
            size = self.a[i, k].size()
            is_larger = size > largest.get()
            largest.set(is_larger.select(size, largest.get()))
            best.set(is_larger.select(i, best.get()))
        with self.rows(k + 1) as i:
            is_chosen = best.get().eq(i)
            with self.function.when(is_chosen.any()):
                for table in (self.a, order):
                    with self.function.loop(0, table.columns) as j:
                        high, low = table[k, j], table[i, j]
                        table[k, j] = low.where(is_chosen, high)
                        table[i, j] = high.where(is_chosen, low)
        return best.get().ne(k)

    def substitute(self, upper: bool, unit: bool = False, adjoint: bool = False) -> None:
        """Solve for the column, in place, with a triangle of `a` or of its adjoint."""
        a, column = self.a, self.column
        entry: Callable[[Value, Value], Entry]
        entry = (lambda i, j: a[j, i].conjugate()) if adjoint else (lambda i, j: a[i, j])
        with self.rows() as step:
            k = self.size - 1 - step if upper else step
            column[k, 0] = known = column[k, 0] if unit else column[k, 0] / entry(k, k)
            with self.function.loop(0, k) if upper else self.rows(k + 1) as i:
                column[i, 0] -= entry(i, k) * known

    @contextlib.contextmanager
    def each_column(self, order: Table | None = None) -> Iterator[None]:
        """The body turns a column of the right-hand side into one of the solution."""
        b, result = self.operands[1], self.result(0)
        assert result is not None
        sources, targets = self.starts(b), self.starts(result)
        with self.function.loop(0, self.index(b.memory.shape[-1])) as j:
            with self.each_lane(sources) as (lane, start), self.rows() as i:
                row = (
                    order.addresses(i, 0, lane)[0].load(self.element).cast("fptosi", I64)
                    if order
                    else i
                )
                self.read(b, start, row, j, self.column.addresses(i, 0, lane))
            yield
            self.give(result, targets, self.column, j)


class Solve(Systems):
    def compute(self) -> None:
        order, _, info = self.eliminate()
        self.give_numbers(1, Entry(info))
        if self.result(0):
            with self.each_column(order):
                self.substitute(upper=False, unit=True)
                self.substitute(upper=True)


class SolveTriangular(Systems):
    def compute(self) -> None:
        with self.each_column():
            self.substitute(**self.call.kernel.attrs)


class CholeskySolve(Systems):
    def compute(self) -> None:
        with self.each_column():
            self.substitute(upper=False)
            self.substitute(upper=True, adjoint=True)


class Cholesky(Systems):
    def compute(self) -> None:
        """As in LAPACK, the columns from one that fails on are left as they were."""
        a, info = self.a, Variable(self.zero)
        with self.rows() as j:
            square = self._rest(j, j).where(info.get().eq(0), a[j, j]).parts[0]
            self.note_failure(info, ~(square > 0), j)
            goes_on, root = info.get().eq(0), square.intrinsic("sqrt")
            a[j, j] = self.nothing.like(goes_on.select(root, square))
            with self.rows(j + 1) as i:
                a[i, j], a[j, i] = (
                    (self._rest(i, j) / Entry(root)).where(goes_on, a[i, j]),
                    self.nothing,
                )
        if result := self.result(0):
            self.give(result, self.starts(result), a)
        self.give_numbers(1, Entry(info.get()))

    def _rest(self, i: Value, j: Value) -> Entry:
        """What the earlier columns leave of an entry."""
        rest = Running(self.a[i, j])
        with self.function.loop(0, j) as k:
            rest.set(rest.get() - self.a[i, k] * self.a[j, k].conjugate())
        return rest.get()


class Determinant(Systems):
    """`slogdet`, and `det` by way of it: the product of so many pivots might overflow midway."""

    def compute(self) -> None:
        _, parity, info = self.eliminate()
        sign, total = Running(self.nothing.like(parity)), Variable(self.zero)
        with self.rows() as k:
            pivot = self.a[k, k]
            sign.set(sign.get() * self._direction(pivot))
            total.set(total.get() + FUNCTIONS["log"](pivot.modulus()))
        signs = sign.get().where(info.eq(0), self.nothing)
        logarithms = info.eq(0).select(total.get(), -math.inf)
        if self.call.kernel.primitive.name == "det":
            self.give_numbers(0, signs * Entry(FUNCTIONS["exp"](logarithms)))
        else:
            self.give_numbers(0, signs)
            self.give_numbers(1, Entry(logarithms))

    def _direction(self, pivot: Entry) -> Entry:
        if len(pivot.parts) == 2:
            return pivot / Entry(pivot.modulus())
        return pivot.like(-1).where(pivot.parts[0] < 0, pivot.like(1))


class Adjugate(Systems):
    """The determinant times the inverse, with no division by a pivot, so for any matrix."""

    def compute(self) -> None:
        result, spoiled = self.result(0), Variable(self.zero)
        assert result is not None
        with self.rows() as i, self.rows() as j:  # One entry that is not finite makes all NaN.
            spoiled.set(spoiled.get() + self.a[i, j].size() * 0)
        (order, sign, _), targets = self.eliminate(), self.starts(result)
        with self.rows() as j:
            with self.rows() as i:
                is_one = order[i, 0].parts[0].eq(self.number(j))
                self.column[i, 0] = self.nothing.like(is_one.select(sign, 0) + spoiled.get())
            self.substitute(upper=False, unit=True)
            self._times_adjugate_of_upper()
            self.give(result, targets, self.column, j)

    def _times_adjugate_of_upper(self) -> None:
        """Back substitution, in which all other rows are multiplied where one would be divided."""
        a, column = self.a, self.column
        with self.rows() as step:
            k = self.size - 1 - step
            with self.function.loop(0, k) as i:
                column[i, 0] = column[i, 0] * a[k, k] - a[i, k] * column[k, 0]
            with self.rows(k + 1) as i:
                column[i, 0] *= a[k, k]


# By the name of the primitive.
EMITTERS: dict[str, type[Systems]] = {
    "solve": Solve,
    "solve_triangular": SolveTriangular,
    "cholesky": Cholesky,
    "cholesky_solve": CholeskySolve,
    "det": Determinant,
    "slogdet": Determinant,
    "adjugate": Adjugate,
}
