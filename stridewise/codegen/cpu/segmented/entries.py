"""A sparse matrix times a vector, and its like: each row gives one number.

Rows are short and of any length, so a loop over each would mostly wait for its mispredicted end.
Instead, the terms of many rows are computed in one loop, with the lanes along the entries. Each
row then loads its own, and the lanes of a vector's worth of rows are combined together.
"""

from __future__ import annotations

from typing import NamedTuple

from stridewise.codegen.cpu import access
from stridewise.codegen.cpu.irregular import compaction
from stridewise.codegen.cpu.llvm import I32, I64, Value, Variable
from stridewise.codegen.cpu.segmented.bands import suspected_bands
from stridewise.codegen.cpu.segmented.rows import RowFrame
from stridewise.codegen.cpu.target import Target
from stridewise.ir.loops import Kernel

GROUP = 256  # Rows.
GROUP_TERMS = 6144  # A group with more has long rows, which each get a loop after all.


class Group(NamedTuple):
    """Some rows, on the stack."""

    terms: Value
    offsets: Value  # Of each row among those.
    lengths: Value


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
        bands = suspected_bands(self)
        # After a band, another is likely soon. Where there is none, groups grow.
        next_top, most = Variable(first), Variable(first.like(self.lanes if bands else GROUP))
        with function.forever() as done:
            top, height = next_top.get(), Variable(first.like(0))
            function.require(top < last, done)
            for band in bands:
                band.rows(totals, top, (last - top).at_most(GROUP), height)
            for has_band in function.either(height.get() > 0):
                if not has_band:
                    height.set((last - top).at_most(most.get()))
                    self._any_rows(totals, top, height.get())
                most.set(top.like(self.lanes) if has_band else (most.get() * 2).at_most(GROUP))
            for at, mask in access.whole_and_rest(height.get(), self.lanes):
                with self.at({self.segments.row: top + at}, vector=self.segments.row, mask=mask):
                    self.finish(totals.offset(at, self.element).load(self._vector))
            next_top.set(top + height.get())

    def _any_rows(self, totals: Value, top: Value, height: Value) -> None:
        function, start = self.function, self.bounds(top)[0]
        count = self.bounds(top + height - 1)[1] - start
        for are_short in function.either(count.compare("ule", GROUP_TERMS)):
            if are_short:
                self._short_rows(totals, top, height, start, count)
                continue
            with function.loop(0, height) as row:
                total = self._long_row(*self.bounds(top + row)).folded(self.reducer.combine)
                totals.offset(row, self.element).store(total)

    def _short_rows(
        self, totals: Value, top: Value, height: Value, start: Value, count: Value
    ) -> None:
        function, lanes = self.function, self.lanes
        group = Group(
            function.stack(self.element, GROUP_TERMS + lanes),
            *[function.stack(I32, GROUP) for _ in range(2)],
        )
        longer = self._locate_rows(group, top, height, start, count)
        for at, mask in access.whole_and_rest(count, lanes):
            group.terms.offset(at, self.element).store(self._terms(start + at, mask))
        with function.loop(0, longer.count) as at:
            self._shorten(*self._place(group, longer.memory.item(at, I64)))
        with function.loop(0, height, lanes) as at:
            rows = []
            for lane in range(lanes):
                row, length = self._place(group, at + lane)
                is_own = function.vector(I32, range(lanes)) < length
                rows.append(is_own.select(row.load(self._vector), self.reducer.identity))
            total, zero = access.each_folded(rows, self.reducer.combine), self.reducer.identity
            totals.offset(at, self.element).store(self.reducer.combine(zero, total))  # Never -0.

    def _locate_rows(
        self, group: Group, top: Value, height: Value, start: Value, count: Value
    ) -> compaction.PositionList:
        """Fill in offsets and lengths. Returns the rows that one vector cannot hold."""
        function, lanes = self.function, self.lanes
        longer = compaction.PositionList(function.stack(I64, GROUP + compaction.GROUP))
        padded = [min(lane, lanes) for lane in range(max(lanes, compaction.GROUP))]
        with function.loop(0, height, lanes) as at:
            self.prefetch(self.segments.row, top + at, lanes)
            first, last = self.raw_bounds(top + at, access.lanes_below(height - at, lanes))
            offset = (first - start).intrinsic("umin", count)
            length = (last - first).intrinsic("umin", count - offset).cast("trunc", I32)
            group.offsets.offset(at, I32).store(offset.cast("trunc", I32))
            group.lengths.offset(at, I32).store(length)
            longer.extend(length.shuffle(padded, length.like(0)) > lanes, at)
        return longer

    def _place(self, group: Group, row: Value) -> tuple[Value, Value]:
        """The address of a row's terms, and their number."""
        offset, length = [each.item(row, I32) for each in group[1:]]
        return group.terms.offset(offset.cast("zext", I64), self.element), length

    def _shorten(self, row: Value, length: Value) -> None:
        """Combine a row's terms into its first vector."""
        total, stop = Variable(row.load(self._vector)), length.cast("zext", I64)
        with self.function.loop(self.lanes, stop, self.lanes) as at:
            vector = row.offset(at, self.element).load(self._vector)
            mask = access.lanes_below(stop - at, self.lanes)
            total.set(self.reducer.combine(total.get(), vector, mask))
        row.store(total.get())

    def _terms(self, entry: Value, mask: Value | None) -> Value:
        self.prefetch(self.segments.entry, entry, self.lanes)
        with self.at({self.segments.entry: entry}, vector=self.segments.entry, mask=mask):
            self.check_lookups()
            return self.code.value(self.segments.term).splat(self.lanes)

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
