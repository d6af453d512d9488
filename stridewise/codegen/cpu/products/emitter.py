"""A scheduled product as an LLVM function, which is called like any other kernel.

for each block of the depth:
    pack that part of the right factor into panels
    for each tile's worth of rows:
        for each panel:  add a tile to the sums
        after the last block:  run the epilogue on these rows
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from stridewise.codegen.cpu import access, operations
from stridewise.codegen.cpu.emitter import run_stage
from stridewise.codegen.cpu.evaluator import Evaluator
from stridewise.codegen.cpu.llvm import I64, Module, Value
from stridewise.codegen.cpu.products import tiles
from stridewise.codegen.cpu.products.frame import Frame
from stridewise.codegen.cpu.products.schedule import (
    Factor,
    ProductSchedule,
    Style,
    Walk,
)
from stridewise.codegen.cpu.products.tiles import LINE_BYTES, Matrix, rounded_up
from stridewise.codegen.cpu.target import Target
from stridewise.ir import symbolic
from stridewise.ir.symbolic import Index

PF = 2
PACKED_ROWS = 48  # Of the left factor at a time, at least.


def emit_product(plan: ProductSchedule, target: Target) -> str:
    return ProductEmitter(Module(target), plan).emit()


class Reader:
    """Reads one factor, in the product's dtype."""

    def __init__(self, emitter: ProductEmitter, factor: Factor, first: Value) -> None:
        """Positions along its side count from `first`."""
        self.factor, self._emitter = factor, emitter
        self.element = operations.memory_type(factor.buffer.dtype)
        buffer = emitter.pointers[factor.buffer]
        self._start, self._first = buffer.offset(emitter.index(factor.start), self.element), first

    def line(self, position: Value) -> Value:
        """The address of a row of the left factor, or a column of the right one."""
        offset = self._emitter.offset(self.factor.side, self._first + position)
        return self._start.offset(offset, self.element)

    def at(self, line: Value, k: Value) -> Value:
        return line.offset(self._emitter.offset(self.factor.depth, k), self.element)

    def scalar(self, address: Value) -> Value:
        return self._widened(address.load(self.element))

    def vector(self, address: Value, mask: Value | None, stride: Index | None = 1) -> Value:
        assert stride is not None
        step = stride if isinstance(stride, int) else self._emitter.index(stride)
        type = self.element.times(self._emitter.lanes)
        return self._widened(tiles.load(address, type, step, mask))

    def _widened(self, value: Value) -> Value:
        dtype = self._emitter.plan.product.buffer.dtype
        return operations.convert(value, self.factor.buffer.dtype, dtype)


class ProductEmitter(Frame):
    """Rows and columns count from the corner of the task's block."""

    def __init__(self, module: Module, plan: ProductSchedule) -> None:
        super().__init__(module, plan.buffers, plan.symbols, plan.product.buffer.dtype)
        self.plan, self.code = plan, Evaluator(self.function, plan.epilogue, self.pointers)
        self.depth = self.index(plan.sizes[2])
        self.is_one_block = symbolic.greatest(plan.sizes[2]) <= plan.block[2]

    @property
    def grid(self) -> list[Index]:
        return self.plan.grid

    def task(self, place: Sequence[Value]) -> None:
        plan, (*batch, down, across) = self.plan, place
        self.positions.update(zip(plan.batch, batch))
        self.top, self.corner = down * plan.block[0], across * plan.block[1]
        self.rows = self.part(plan.sizes[0], self.top, plan.block[0])
        self.columns = self.part(plan.sizes[1], self.corner, plan.block[1])
        self.left = Reader(self, plan.left, self.top)
        self.right = Reader(self, plan.right, self.corner)
        if plan.style is Style.DOTS:
            self._dots()
        else:
            self._blocks()

    def offset(self, walk: Walk, position: Value) -> Value:
        extents, strides = zip(*walk.steps)
        digits = self.digits(position, extents)
        first, *others = [digit * self.index(stride) for digit, stride in zip(digits, strides)]
        return sum(others, first)

    def _clamped(self, dim: int, position: Value) -> Value:
        """Past the edge, a tile computes the last row or column again, and nothing reads that."""
        is_whole = self.plan.sizes[dim] % self.plan.tile[dim] == 0
        return position if is_whole else position.at_most((self.rows, self.columns)[dim] - 1)

    def _dots(self) -> None:
        function, (height, width), left, right = (
            self.function,
            self.plan.tile,
            self.left,
            self.right,
        )
        sums = self.scratch(*self.plan.block[:2])
        ahead = self.index(width * (self.plan.right.side.stride or 0))
        with function.loop(0, self.columns, width) as column:
            columns = [right.line(self._clamped(1, column + at)) for at in range(width)]

            def of_right(at: int, k: Value, mask: Value | None) -> Value:
                address = right.at(columns[at], k)
                address.offset(ahead, right.element).prefetch()
                return right.vector(address, mask)

            with function.loop(0, self.rows, height) as row:
                rows = [left.line(self._clamped(0, row + at)) for at in range(height)]
                tile = tiles.inner_products(
                    self.zero,
                    self.plan.tile,
                    self.depth,
                    lambda at, k, mask: left.vector(left.at(rows[at], k), mask),
                    of_right,
                )
                for at, vector in enumerate(tile):
                    sums.at(row + at, column).store(vector)
        self._epilogue(sums, self.rows.like(0), self.rows)

    def _blocks(self) -> None:
        function, plan = self.function, self.plan
        (height, width), (most_rows, most_columns, most_depth) = plan.tile, plan.block
        sums = self.scratch(height if self.is_one_block else most_rows, most_columns)
        with function.loop(0, self.depth, most_depth) as k:
            self.k, self.count = k, self.part(plan.sizes[2], k, most_depth)
            panels = self._pack_right() if plan.style is Style.PACKED else None
            for row, scalar in self._rows_of_left():
                own = sums if self.is_one_block else sums.from_(row, 0)
                with function.loop(0, self.columns, width) as column:
                    if panels is not None:
                        self._prefetch_right(row, column)
                    for vectors in self._columns_of_right(panels, column):
                        shape = height, width // self.lanes
                        tile = tiles.outer_products(self.zero, shape, self.count, scalar, vectors)
                        self._add_tile(own.from_(0, column), tile)
                with function.when(k + most_depth >= self.depth):
                    self._epilogue(own, row, (self.rows - row).at_most(height))

    def _add_tile(self, sums: Matrix, tile: list[list[Value]]) -> None:
        """Each block is summed from zero, which keeps the error of a long sum small."""
        for is_first in [True] if self.is_one_block else self.function.either(self.k.eq(0)):
            for row, vectors in enumerate(tile):
                for at, vector in enumerate(vectors):
                    place = sums.at(row, at * self.lanes)
                    place.store(vector if is_first else place.load(vector.type) + vector)

    def _rows_of_left(self) -> Iterator[tuple[Value, Any]]:
        """Yields inside a loop over tiles: the first row, and a function that reads a scalar."""
        function, left, height = self.function, self.left, self.plan.tile[0]
        if self.plan.packs_left:
            group = rounded_up(PACKED_ROWS, height)
            packed = self.scratch(self.plan.block[2], rounded_up(group, self.lanes))
            with function.loop(0, self.rows, group) as first:
                count = (self.rows - first).at_most(group)
                self._pack(left, packed, first, count)
                with function.loop(0, count, height) as row:
                    part = packed.from_(0, row)
                    yield first + row, lambda at, k: part.at(k, at).load(self.element)
            return
        table = None
        if left.factor.depth.stride is None:  # Its offsets take divisions, so they are looked up.
            table = function.stack(I64, self.plan.block[2])
            with function.loop(0, self.count) as k:
                table.offset(k, I64).store(self.offset(left.factor.depth, self.k + k))
        with function.loop(0, self.rows, height) as row:
            lines = [left.line(self._clamped(0, row + at)) for at in range(height)]
            lines = lines if table is not None else [left.at(line, self.k) for line in lines]

            def scalar(at: int, k: Value) -> Value:
                if table is None:
                    return left.scalar(left.at(lines[at], k))
                return left.scalar(lines[at].offset(table.offset(k, I64).load(I64), left.element))

            yield row, scalar

    def _columns_of_right(self, panels: Matrix | None, column: Value) -> Iterator[Any]:
        """Yields a function that reads a tile's vectors: twice, if the last tile needs masks."""
        right, width = self.right, self.plan.tile[1]
        offsets = range(0, width, self.lanes)
        if panels is not None:
            panel = self._panel(panels, column)
            yield lambda k: [panel.at(k, at).load(self.zero.type) for at in offsets]
            return
        start = right.at(right.line(column), self.k)
        for masks in self._masks(self.columns - column, width, self.plan.sizes[1] % width == 0):
            yield lambda k, masks=masks: [
                right.vector(right.at(start, k).offset(at, right.element), mask)
                for at, mask in zip(offsets, masks)
            ]

    def _masks(self, count: Value, width: int, is_whole: bool) -> Iterator[list[Value | None]]:
        """Yields in the branch with `width` elements left, and then in the one with fewer."""
        offsets = range(0, width, self.lanes)
        for is_full in [True] if is_whole else self.function.either(count >= width):
            yield [
                None if is_full else access.lanes_below(count - at, self.lanes) for at in offsets
            ]

    def _panel(self, panels: Matrix, column: Value) -> Matrix:
        return panels.from_(column // self.plan.tile[1] * self.plan.block[2], 0)

    def _pack_right(self) -> Matrix:
        width, (_, columns, depth) = self.plan.tile[1], self.plan.block
        panels = self.scratch(columns // width * depth, width)
        with self.function.loop(0, self.columns, width) as column:
            count = (self.columns - column).at_most(width)
            if self.plan.sizes[1] % width == 0:
                count = column.like(width)
            self._pack(self.right, self._panel(panels, column), column, count)
        return panels

    def _pack(self, source: Reader, target: Matrix, first: Value, count: Value) -> None:
        """Copy the present block of `count` lines, so that each becomes a column of the target."""
        function, factor, width = self.function, source.factor, target.row
        assert isinstance(width, int)
        if factor.depth.stride == 1 and factor.side.stride != 1:
            # Leftovers on the stack could be subnormal, and slow every tile down.
            with function.when(count <= width - self.lanes):
                self._clear(target, width)

            def read(k: Value, line: Value, mask: Value | None) -> Value:
                return source.vector(source.at(source.line(first + line), self.k + k), mask)

            is_whole = self.plan.sizes[2] % self.lanes == 0
            tiles.copy_transposed(read, target, self.lanes, self.count, count, is_whole)
            return
        starts = [source.line(first + at) for at in range(0, width, self.lanes)]
        for masks in self._masks(count, width, count.number == width):
            with function.loop(0, self.count) as k:
                for at, (start, mask) in enumerate(zip(starts, masks)):
                    vector = source.vector(source.at(start, self.k + k), mask, factor.side.stride)
                    target.at(k, at * self.lanes).store(vector)

    def _clear(self, matrix: Matrix, width: int) -> None:
        with self.function.loop(0, self.plan.block[2] * width, self.lanes) as at:
            matrix.at(0, at).store(self.zero)

    def _prefetch_right(self, row: Value, column: Value) -> None:
        """Each tile fetches its share of the next block, so that packing finds it in the cache."""
        plan, right, function = self.plan, self.right, self.function
        (height, width), (rows, _, depth) = plan.tile, plan.block
        if (
            not PF
            or self.is_one_block
            or 1 not in (right.factor.side.stride, right.factor.depth.stride)
        ):
            return
        is_along_depth = right.factor.side.stride != 1
        runs, length = (width, depth) if is_along_depth else (depth, width)
        share = -(-runs // (rows // height))
        first = row // height * share
        with function.loop(first, (first + share).at_most(runs)) as run:
            line, k = (column + run, run.like(0)) if is_along_depth else (column, run)
            start = right.at(right.line(line), self.k + k + depth)
            for at in range(0, length * right.element.bits // 8, LINE_BYTES):
                start.offset(at).prefetch(PF)

    def _epilogue(self, sums: Matrix, first: Value, count: Value) -> None:
        """Run the other stages on finished rows, of which `sums` starts with the first."""
        plan, code, function = self.plan, self.code, self.function
        extents = [axis.extent for axis in plan.rows]
        with function.loop(0, count) as row:
            place = dict(zip(plan.rows, self.digits(self.top + first + row, extents)))
            with code.inside({**self.positions, **place}), code.about_to_nest():
                is_whole = plan.sizes[1] % self.lanes == 0
                for column, mask in tiles.whole_and_rest(self.columns, self.lanes, is_whole):
                    at = {plan.columns: self.corner + column}
                    with code.inside(at, vector=plan.columns, mask=mask):
                        code.store(plan.product.write, sums.at(row, column).load(self.zero.type))
                        for stage in plan.epilogue.phases[1].stages:
                            run_stage(code, stage)
