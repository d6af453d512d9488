"""A sparse matrix times a vector, and its like: each row gives one number.

Rows are short and of any length, so a loop over each would mostly wait for its mispredicted end.
Instead, the terms of many rows are computed in one loop, with the lanes along the entries. Each
row then loads its own, and the lanes of a vector's worth of rows are combined together.
"""

from __future__ import annotations

from collections.abc import Callable

from stridewise.codegen.cpu import access
from stridewise.codegen.cpu.llvm import Value, Variable
from stridewise.codegen.cpu.products import tiles
from stridewise.codegen.cpu.segmented.rows import RowFrame
from stridewise.codegen.cpu.target import Target
from stridewise.ir.loops import Kernel

GROUP = 256  # Rows.
GROUP_TERMS = 6144  # A group with more has long rows, which each get a loop after all.


class AlongEntries(RowFrame):
    def __init__(self, target: Target, kernel: Kernel) -> None:
        super().__init__(target, kernel, kernel.rows[0])
        self._vector = self.reducer.identity.type

    def row(self, position: Value, first: Value, last: Value) -> None:
        total = self._long_row(first, last).folded(self.reducer.combine)
        with self.at({self.segments.own: position}):
            self.finish(total)

    def rows(self, first: Value, last: Value) -> None:
        function, totals = self.function, self.function.stack(self.element, GROUP)
        terms = function.stack(self.element, GROUP_TERMS + self.lanes)
        with function.loop(first, last, GROUP) as top:
            height = (last - top).at_most(GROUP)
            start = self.bounds(top)[0]
            count = self.bounds(top + height - 1)[1] - start
            for is_short in function.either(count.compare("ule", GROUP_TERMS)):
                if is_short:
                    self._compute_terms(terms, start, count)
                    self._totals(
                        totals, top, height, lambda x: self._short_row(x, terms, start, count)
                    )
                else:
                    self._totals(totals, top, height, lambda x: self._long_row(*self.bounds(x)))
            for at, mask in tiles.whole_and_rest(height, self.lanes):
                with self.at({self.segments.row: top + at}, vector=self.segments.row, mask=mask):
                    self.finish(totals.offset(at, self.element).load(self._vector))

    def _terms(self, entry: Value, mask: Value | None) -> Value:
        with self.at({self.segments.entry: entry}, vector=self.segments.entry, mask=mask):
            self.check_lookups()
            return self.code.value(self.segments.term).splat(self.lanes)

    def _compute_terms(self, terms: Value, start: Value, count: Value) -> None:
        for at, mask in tiles.whole_and_rest(count, self.lanes):
            terms.offset(at, self.element).store(self._terms(start + at, mask))

    def _totals(
        self, totals: Value, top: Value, height: Value, lanes_of: Callable[[Value], Value]
    ) -> None:
        """Combine the lanes of each row of a group."""
        function, lanes = self.function, self.lanes
        square = function.stack(self.element, lanes * lanes)
        with function.loop(0, height, lanes) as first:
            with function.loop(0, (height - first).at_most(lanes)) as row:
                square.offset(row * lanes, self.element).store(lanes_of(top + first + row))
            rows = [
                square.offset(at * lanes, self.element).load(self._vector) for at in range(lanes)
            ]
            totals.offset(first, self.element).store(self._combined(rows))

    def _combined(self, rows: list[Value]) -> Value:
        """Lane `i` combines row `i`. Two rows share each step, which halves the shuffles."""
        evens, odds = range(0, 2 * self.lanes, 2), range(1, 2 * self.lanes, 2)
        while len(rows) > 1:
            pairs = zip(rows[::2], rows[1::2])
            rows = [self.reducer.combine(a.shuffle(evens, b), a.shuffle(odds, b)) for a, b in pairs]
        return rows[0]

    def _short_row(self, row: Value, terms: Value, start: Value, count: Value) -> Value:
        first, last = self.raw_bounds(row)
        offset = (first - start).intrinsic("umin", count)
        length = (last - first).intrinsic("umin", count - offset)

        def part(at: Value | int) -> tuple[Value, Value]:
            vector = terms.offset(offset + at, self.element).load(self._vector)
            return vector, access.lanes_below(length - at, self.lanes)

        vector, mask = part(0)
        total = Variable(mask.select(vector, self.reducer.identity))
        with self.function.loop(self.lanes, length, self.lanes) as at:
            total.set(self.reducer.combine(total.get(), *part(at)))
        return total.get()

    def _long_row(self, first: Value, last: Value) -> Value:
        total, combine = Variable(self.reducer.identity), self.reducer.combine

        def take_total(entry: Value) -> None:
            assert self.segments.total is not None
            with self.at({self.segments.entry: entry}):
                value = self.code.value(self.segments.total).splat(self.lanes)
            total.set(combine(total.get(), value, access.lanes_below(entry.like(1), self.lanes)))

        for start, stop in self.stretches(first, last, take_total):
            with self.function.loop(start, stop, self.lanes) as entry:
                mask = access.lanes_below(stop - entry, self.lanes)
                total.set(combine(total.get(), self._terms(entry, mask), mask))
        return total.get()
