"""Rows that repeat each other one column further on, as most of a stencil's do.

A vector's worth of them needs no gather: with the lanes along the rows, each diagonal reads
neighbouring elements. Kernels are told of such rows by data, or look for them as they go, so they
still serve any pattern.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator

from stridewise.codegen.cpu import access, operations
from stridewise.codegen.cpu.llvm import I64, Value, Variable
from stridewise.codegen.cpu.segmented.rows import RowFrame
from stridewise.eager.core import dtypes
from stridewise.ir import symbolic
from stridewise.ir.loops import Expr, Lookup
from stridewise.ir.symbolic import Index, hint

MOST_DIAGONALS = 13  # The shuffles grow with their square.
USUAL_DIAGONALS = 3, 5, 7, 9
LEAST_ROWS = 2048  # With fewer, too many are near an edge to repay the longer code.
MOST_MISSING = 0.06  # The share of entries that the rows near edges may lack.


class Band:
    """The code for one number of diagonals."""

    def __init__(self, frame: RowFrame, diagonals: int, loads: list[Expr], column: Lookup) -> None:
        self.frame, self.diagonals, self.loads, self.column = frame, diagonals, loads, column
        segments = frame.segments
        self.row, self.entry = segments.row, segments.entry
        self.streams = [load for load in loads if not any(load.lookups())]
        # What the graph promises is about its last factor, which may have been stored instead.
        self.is_foretold = (
            bool(segments.run.axes) and column in segments.term.operands[-1].lookups()
        )

    def rows(self, totals: Value, top: Value, most: Value, height: Variable) -> None:
        """Store the totals of rows, and count them in `height`, for as long as they are a band."""
        frame, function, lanes = self.frame, self.frame.function, self.frame.lanes
        with function.forever() as done:
            at = height.get()
            function.require(at + lanes <= most, done)
            measure = self._foretold if self.is_foretold else self._found
            start, count = measure(top + at, most - at, done)
            picked = [load for load in self.loads if load not in self.streams]
            tables = {load: self._diagonals(load, start, count, done) for load in picked}
            with function.loop(0, count, lanes) as shift:
                total = self._totals(start + shift * self.diagonals, tables, shift)
                totals.offset(at + shift, frame.element).store(total)
            height.set(at + count)

    def _foretold(self, top: Value, most: Value, otherwise: str) -> tuple[Value, Value]:
        """The first entry of a band, and its rows. With none, it goes to a label."""
        frame, (start, last) = self.frame, self.frame.bounds(top)
        with frame.at({self.row: top}):
            count = frame.code.value(frame.segments.run).intrinsic("umin", most) & -frame.lanes
        end = start + count * self.diagonals
        is_band = (last - start).eq(self.diagonals) & (count > 0) & (end <= frame.count)
        frame.function.require(is_band, otherwise)
        # Indices are next read where it ends.
        frame.prefetch(self.row, top + count, 3 * frame.lanes, ahead=0)
        frame.prefetch(self.entry, end, 3 * frame.lanes * self.diagonals, ahead=0)
        return start, count

    def _found(self, top: Value, most: Value, otherwise: str) -> tuple[Value, Value]:
        """The same from the indices themselves, for one vector's worth of rows."""
        frame, start = self.frame, self.frame.bounds(top)[0]
        self._require_lengths(top, start, otherwise)
        indices = [x.access for x in frame.stage.loads if x not in self.streams]
        frame.prefetch(self.row, top, frame.lanes)
        frame.prefetch(self.entry, start, self.diagonals * frame.lanes, indices)
        self._require_shifts(start, otherwise)
        return start, top.like(frame.lanes)

    def _require_lengths(self, top: Value, start: Value, otherwise: str) -> None:
        frame, row, span = self.frame, self.row, self.diagonals * self.frame.lanes
        with frame.at({row: top}, vector=row):
            lasts = frame.code.value(frame.segments.last)
        steps = frame.function.vector(I64, range(self.diagonals, span + 1, self.diagonals))
        is_inside = start + span <= frame.count
        frame.function.require(is_inside & ~lasts.ne(start + steps).any(), otherwise)

    def _require_shifts(self, start: Value, otherwise: str) -> None:
        """Each entry must lie one column after the same entry of the row before."""
        frame, lanes = self.frame, self.frame.lanes

        def columns(at: int) -> Value:
            with frame.at({self.entry: start + at}, vector=self.entry):
                return frame.code.value(self.column.narrow)

        last = self.diagonals * (lanes - 1) - lanes
        places = [*range(0, last, lanes), last]
        errors = [(columns(at + self.diagonals) - columns(at)) ^ 1 for at in places]
        frame.function.require(~functools.reduce(operator.or_, errors).ne(0).any(), otherwise)

    def _diagonals(self, load: Expr, start: Value, count: Value, otherwise: str) -> list[Value]:
        """Where in a table each diagonal begins. All its `count` elements must lie inside."""
        frame, code, pointers = self.frame, self.frame.code, []
        room = (frame.index(self.column.size) - count + 1).at_least(0)
        for diagonal in range(self.diagonals):
            with frame.at({self.entry: start + diagonal}):
                first = code.scope.known[self.column.index, False] = code.value(self.column.value)
                frame.function.require(first.compare("ult", room), otherwise)
                pointers.append(code.pointer(load.access))
        return pointers

    def _totals(self, start: Value, tables: dict[Expr, list[Value]], shift: Value) -> Value:
        frame, count, operands = self.frame, self.diagonals, {}
        frame.prefetch(self.entry, start, count * frame.lanes, [x.access for x in self.streams])
        for load in self.loads:
            type = operations.memory_type(load.dtype).times(frame.lanes)
            if load in tables:
                vectors = [each.item(shift, type) for each in tables[load]]
            else:
                with frame.at({self.entry: start}):
                    pointer = frame.code.pointer(load.access)
                vectors = access.load_fields(pointer, type, count, count - 1, None)
            operands[load.access] = vectors
        total = frame.reducer.identity
        for diagonal in range(count):
            with frame.at({self.entry: start}, vector=self.entry):
                frame.code.scope.known.update({x: each[diagonal] for x, each in operands.items()})
                total = frame.reducer.combine(total, frame.code.value(frame.segments.term))
        return total


def suspected_bands(frame: RowFrame) -> list[Band]:
    segments, entry = frame.segments, frame.segments.entry
    loads = list(dict.fromkeys(_indexed(segments.term, entry)))
    columns = {lookup for load in loads for lookup in load.lookups()}
    if len(columns) != 1 or not set(loads) <= set(frame.stage.loads):
        return []
    (column,) = columns
    for load in loads:
        step = column if any(load.lookups()) else entry
        rest = load.access.address - step.index
        if load.dtype is dtypes.bool_ or entry in symbolic.axes_of(rest):
            return []
    counts = _likely_diagonals(segments.row.extent, entry.extent) if entry in column.axes else []
    return [Band(frame, count, loads, column) for count in counts]


def _likely_diagonals(rows: Index, entries: Index) -> list[int]:
    """The mean length of a row tells. With symbols, it may be off by a factor of two."""
    if hint(rows) < LEAST_ROWS:
        return []
    mean = hint(entries) / hint(rows)
    if not (isinstance(rows, int) and isinstance(entries, int)):
        return [count for count in USUAL_DIAGONALS if mean / 2 < count < mean * 2]
    count = math.ceil(mean)
    return [count] if 1 < count <= MOST_DIAGONALS and mean >= (1 - MOST_MISSING) * count else []


def _indexed(expr: Expr, entry: symbolic.Axis) -> Iterator[Expr]:
    """The outermost parts of an expression that have an index which varies with the entry."""
    if any(entry in symbolic.axes_of(index) for index in expr.indices):
        yield expr
    else:
        for operand in expr.operands:
            yield from _indexed(operand, entry)
