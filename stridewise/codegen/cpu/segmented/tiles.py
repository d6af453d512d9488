"""A sparse matrix times a dense one, and its like: each row gives a slice of the result.

A tile of that slice stays in registers while the row's entries pass. With blocks the tile has
several rows, and each step is an outer product: the microkernel of any GEMM.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from stridewise.codegen.cpu import access
from stridewise.codegen.cpu.access import LINE_BYTES
from stridewise.codegen.cpu.llvm import Value
from stridewise.codegen.cpu.products.tiles import Sums
from stridewise.codegen.cpu.segmented.rows import UNCACHED_BYTES, RowFrame
from stridewise.codegen.cpu.target import Target
from stridewise.ir import loops, symbolic
from stridewise.ir.loops import Expr, Kernel
from stridewise.ir.symbolic import Axis, Index, ceiling, hint

MOST_VECTORS = MOST_ROWS = 8  # In a tile.
PANEL = 64  # With blocks, a task has so many columns of the dense factor.
AHEAD = 12  # Entries. The processor cannot guess which rows of the dense factor they name.


class Piece(NamedTuple):
    """A tile's part of one axis."""

    start: Value
    size: int  # In vectors, or in rows.
    stop: Value | None = None  # Of the axis, if that is inside the last vector.


class InTiles(RowFrame):
    """The lanes go `across`. With blocks, a tile's rows go `down`."""

    def __init__(self, target: Target, kernel: Kernel) -> None:
        stage = kernel.stages[0]
        inner = kernel.rows[1:]
        self.across = next(x for x in inner if symbolic.coefficient(stage.address, x) == 1)
        super().__init__(target, kernel, self.across)
        self.depth = [x for x in stage.reduced if x not in (self.segments.row, self.segments.entry)]
        self.outer = [axis for axis in inner if axis is not self.across]
        self.factors = self._factors()
        self.down = self.outer.pop() if self.factors and self.outer else None
        vectors = ceiling(hint(self.across.extent), self.lanes)
        self.width = min(
            hint(vectors), MOST_VECTORS if self.down is None else target.registers // 8
        )
        self.height = min((target.registers - 2) // self.width - 1, MOST_ROWS) if self.down else 1
        # The dense factor's columns are the axis along which a block does not vary.
        blocks = self.segments.term.operands[:1] if self.factors else ()
        self.panels = [axis for axis in inner for block in blocks if axis not in block.axes][:1]
        self._spans: dict[Axis, tuple[Value, Value]] = {}

    def _factors(self) -> tuple[Expr, ...]:
        """If a step is an outer product: the factor that gives scalars, and the one for vectors."""
        term = self.segments.term
        if not (self.depth and term.op == "mul" and term.dtype.is_floating_point):
            return ()
        scalars, vectors = sorted(term.operands, key=lambda factor: self.across in factor.axes)
        is_outer = self.across not in scalars.axes and vectors.axes.isdisjoint(self.outer[-1:])
        return (scalars, vectors) if is_outer else ()

    @property
    def terms_per_entry(self) -> int:
        axes = [*self.outer, *self.depth, *filter(None, (self.across, self.down))]
        return max(
            loops.points(axes) // loops.points(self.panels) * PANEL ** len(self.panels) // 2, 1
        )

    @property
    def grid(self) -> list[Index]:
        return [*[ceiling(axis.extent, PANEL) for axis in self.panels], *super().grid]

    def task(self, place: Sequence[Value]) -> None:
        for axis, panel in zip(self.panels, place):
            self._spans[axis] = panel * PANEL, self.part(axis.extent, panel * PANEL, PANEL)
        super().task(place)

    def row(self, position: Value, first: Value, last: Value) -> None:
        with self.at({self.segments.own: position}), self._loops(self.outer):
            for down in self._pieces(self.down, 1, self.height):
                for across in self._pieces(self.across, self.lanes, self.width):
                    with self.at({self.down: down.start} if self.down else {}):
                        sums = self._tile(down, across, first, last)
                    self._finish_tile(sums, down, across)

    @contextlib.contextmanager
    def _loops(self, axes: Sequence[Axis]) -> Iterator[None]:
        with contextlib.ExitStack() as nest:
            for axis in axes:
                position = nest.enter_context(self.function.loop(0, self.index(axis.extent)))
                nest.enter_context(self.at({axis: position}))
            yield

    def _pieces(self, axis: Axis | None, unit: int, most: int) -> Iterator[Piece]:
        """Yields inside a loop over whole tiles, and then for what is left."""
        if axis is None:
            yield Piece(self.index(0), 1)
            return
        first, length = self._spans.get(axis) or (self.index(0), self.index(axis.extent))
        size, known, stop = unit * most, length.number, first + length
        whole = length // size * size if known is None else length.like(known // size * size)
        if whole.number != 0:
            with self.function.loop(0, whole, size) as at:
                yield Piece(first + at, most)
        if known is None:
            with self.function.loop(whole, length, unit) as at:
                yield Piece(first + at, 1, stop if unit > 1 else None)
        elif rest := int(known) % size:
            yield Piece(first + whole, -(-rest // unit), stop if rest % unit else None)

    def _vectors(self, expr: Expr, across: Piece) -> list[Value]:
        vectors = []
        for number in range(across.size):
            position, mask = across.start + number * self.lanes, None
            if across.stop is not None and number == across.size - 1:
                mask = access.lanes_below(across.stop - position, self.lanes)
            with self.at({self.across: position}, vector=self.across, mask=mask):
                vectors.append(self.code.value(expr).splat(self.lanes))
        return vectors

    def _tile(self, down: Piece, across: Piece, first: Value, last: Value) -> Sums:
        sums, segments = Sums([[self.reducer.identity] * across.size] * down.size), self.segments

        def take(expr: Expr) -> None:
            for total, vector in zip(sums.rows[0], self._vectors(expr, across)):
                total.set(self.reducer.combine(total.get(), vector))

        def take_total(entry: Value) -> None:
            assert segments.total is not None
            with self.at({segments.entry: entry}):
                take(segments.total)

        for start, stop in self.stretches(first, last, take_total):
            with self.function.loop(start, stop) as entry:
                self._prefetch(entry, down, across)
                with self.at({segments.entry: entry}), self._loops(self.depth):
                    with self.at({}):
                        self.check_lookups()
                    self._outer_product(sums, across) if self.factors else take(segments.term)
        return sums

    def _in_row(self, expr: Expr, row: int) -> Expr:
        return expr.substituted({self.down: self.down.index + row}) if self.down and row else expr

    def _outer_product(self, sums: Sums, across: Piece) -> None:
        scalars, vectors = self.factors[0], self._vectors(self.factors[1], across)
        sums.add(lambda row: self.code.value(self._in_row(scalars, row)), vectors)

    def _prefetch(self, entry: Value, down: Piece, across: Piece) -> None:
        """The part of the dense factor that a later entry will need for this tile."""
        later = (entry + (1 if self.depth else AHEAD)).at_most(self.count - 1)
        place = {self.segments.entry: later, self.across: across.start}
        with self.at({**place, **dict.fromkeys(self.depth, later.like(0))}):
            for load in self.stage.loads:
                if any(load.lookups()) and hint(load.access.buffer.nbytes) >= UNCACHED_BYTES:
                    self._prefetch_lines(load, down, across)

    def _prefetch_lines(self, load: Expr, down: Piece, across: Piece) -> None:
        address, size = load.access.address, load.dtype.itemsize
        if not self.depth and symbolic.coefficient(address, self.across) == 1:
            rows, length = 1, across.size * self.lanes
        elif self.depth and symbolic.coefficient(address, self.depth[-1]) == 1:
            rows, length = down.size if self.down in load.axes else 1, hint(self.depth[-1].extent)
        else:
            return
        for row in range(rows):
            start = self.code.pointer(self._in_row(load, row).access)
            for byte in range(0, min(length * size, MOST_VECTORS * LINE_BYTES), LINE_BYTES):
                start.offset(byte).prefetch()

    def _finish_tile(self, sums: Sums, down: Piece, across: Piece) -> None:
        """By way of the stack, so that there is one copy of the epilogue."""
        lanes, function = self.lanes, self.function
        tile = self.scratch(down.size, across.size * lanes)
        for number, vectors in enumerate(sums.values()):
            for at, vector in enumerate(vectors):
                tile.at(number, at * lanes).store(vector)
        with (
            function.loop(0, down.size) as row,
            self.at({self.down: down.start + row} if self.down else {}),
            function.loop(0, across.size * lanes, lanes) as column,
        ):
            position = across.start + column
            mask = (
                None if across.stop is None else access.lanes_below(across.stop - position, lanes)
            )
            with self.at({self.across: position}, vector=self.across, mask=mask):
                self.finish(tile.at(row, column).load(self.reducer.identity.type))
