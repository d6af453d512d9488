"""Rows that repeat each other one column further on, as most of a stencil's do.

A vector's worth of them needs no gather: with the lanes along the rows, each diagonal reads
neighbouring elements. Kernels look for such rows as they go, so they still serve any pattern.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator

from stridewise.codegen.cpu import access, operations
from stridewise.codegen.cpu.llvm import I64, Value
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
        self.entry = frame.segments.entry

    def totals(self, top: Value, otherwise: str) -> Value:
        """Those of a vector's worth of rows. If they are no band, it goes to a label."""
        frame, start = self.frame, self.frame.bounds(top)[0]
        self._require_lengths(top, start, otherwise)
        frame.prefetch(frame.segments.row, top, frame.lanes)
        frame.prefetch(self.entry, start, self.diagonals * frame.lanes)
        self._require_shifts(start, otherwise)
        operands = {load.access: self._along_rows(load, start, otherwise) for load in self.loads}
        terms = []
        for diagonal in range(self.diagonals):
            with frame.at({self.entry: start}, vector=self.entry):
                frame.code.scope.known.update({x: each[diagonal] for x, each in operands.items()})
                terms.append(frame.code.value(frame.segments.term))
        return functools.reduce(frame.reducer.combine, terms, frame.reducer.identity)

    def _require_lengths(self, top: Value, start: Value, otherwise: str) -> None:
        frame, row, span = self.frame, self.frame.segments.row, self.diagonals * self.frame.lanes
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

    def _along_rows(self, load: Expr, start: Value, otherwise: str) -> list[Value]:
        """A vector for each diagonal."""
        frame, code, count = self.frame, self.frame.code, self.diagonals
        type = operations.memory_type(load.dtype).times(frame.lanes)
        if not any(load.lookups()):
            with frame.at({self.entry: start}):
                return access.load_fields(code.pointer(load.access), type, count, count - 1, None)
        vectors, room = [], (frame.index(self.column.size) - (frame.lanes - 1)).intrinsic("smax", 0)
        for diagonal in range(count):
            with frame.at({self.entry: start + diagonal}):
                first = code.scope.known[self.column.index, False] = code.value(self.column.value)
                frame.function.require(first.compare("ult", room), otherwise)
                vectors.append(code.pointer(load.access).load(type))
        return vectors


def suspected_bands(frame: RowFrame) -> list[Band]:
    segments, entry = frame.segments, frame.segments.entry
    loads = list(dict.fromkeys(_indexed(segments.term, entry)))
    columns = {lookup for load in loads for lookup in load.lookups()}
    if len(columns) != 1 or not set(loads) <= set(frame.stage.loads):
        return []
    (column,) = columns
    for load in loads:
        step = column if any(load.lookups()) else entry
        if load.dtype is dtypes.bool_ or entry in symbolic.axes_of(
            load.access.address - step.index
        ):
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
