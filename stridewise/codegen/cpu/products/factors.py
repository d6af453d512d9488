"""Reading a GEMM's factors: where they are, or from copies that are packed on the stack."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from stridewise.codegen.cpu import access, operations
from stridewise.codegen.cpu.access import LINE_BYTES, Matrix
from stridewise.codegen.cpu.frame import Frame
from stridewise.codegen.cpu.llvm import I64, Value
from stridewise.codegen.cpu.products import tiles
from stridewise.codegen.cpu.products.schedule import Factor, ProductSchedule, Style, Walk
from stridewise.ir.symbolic import Index, next_power_of_two, rounded_up

MOST_LISTED = 8192  # Offsets in a table of constants.
PACKED_ROWS = 48  # Of the left factor at a time, at least.

Tile = list[list[Value]]  # For each row, its vectors.
Vectors = Callable[[Value], Sequence[Value]]  # From a depth in the block, a tile's worth.


class Block(NamedTuple):
    """A part of the depth."""

    start: Value
    length: Value


class Rows(NamedTuple):
    """A tile's rows of the left factor."""

    address: Callable[[int, Value], Value]  # From a row of the tile, and a depth in the block.
    load: Callable[[Value], Value]
    height: int

    def scalar(self, row: int, k: Value) -> Value:
        return self.load(self.address(row, k))


class Reader:
    """A task's *lines* of a factor: rows of the left one, or columns of the right one."""

    def __init__(self, frame: Frame, schedule: ProductSchedule, side: int, block: Value) -> None:
        self.frame, self.schedule, self.function = frame, schedule, frame.function
        self.factor: Factor = (schedule.left, schedule.right)[side]
        self.element = operations.memory_type(self.factor.buffer.dtype)
        self.first = block * schedule.block[side]
        self.count = frame.part(schedule.sizes[side], self.first, schedule.block[side])
        self.tile = schedule.tile[side]  # How many lines a tile has.
        self.has_whole_tiles = schedule.sizes[side] % self.tile == 0
        buffer = frame.pointers[self.factor.buffer]
        self._start = buffer.offset(frame.index(self.factor.start), self.element)

    def line(self, position: Value) -> Value:
        """Its address."""
        return self._start.offset(
            self._offset(self.factor.side, self.first + position), self.element
        )

    def lines_of_tile(self, first: Value) -> list[Value]:
        """Past the edge, a tile computes the last line again, and nothing reads that."""
        places = [first + at for at in range(self.tile)]
        return [self.line(x if self.has_whole_tiles else x.at_most(self.count - 1)) for x in places]

    def at(self, line: Value, k: Value) -> Value:
        return line.offset(self._offset(self.factor.depth, k), self.element)

    def steps_in(self, block: Block) -> Callable[[Value, Value], Value]:
        """`at` for the innermost loop, with depths that count from the start of a block."""
        walk, function = self.factor.depth, self.function
        if walk.stride is not None:
            return lambda line, k: self.at(self.at(line, block.start), k)
        # The way from a pixel to each of its taps takes divisions, and is the same for all.
        if (offsets := walk.offsets(MOST_LISTED)) is not None:
            name = f"steps{len(offsets)}.{type(self).__name__}"
            table = function.module.table(function, name, I64, offsets).offset(block.start, I64)
        else:
            table = function.stack(I64, self.schedule.block[2])
            with function.loop(0, block.length) as k:
                table.offset(k, I64).store(self._offset(walk, block.start + k))
        return lambda line, k: line.offset(table.item(k, I64), self.element)

    def scalar(self, address: Value) -> Value:
        return self._widened(address.load(self.element))

    def vector(self, address: Value, mask: Value | None, stride: Index | None = 1) -> Value:
        assert stride is not None
        type, step = self.element.times(self.frame.lanes), self.frame.stride(stride)
        return self._widened(access.load_strided(address, type, step, mask))

    def pack(self, target: Matrix, first: Value, count: Value, block: Block) -> None:
        """Copy a block of `count` lines, so that each becomes a column of the target."""
        function, lanes, width = self.function, self.frame.lanes, target.row
        assert isinstance(width, int)

        def along_line(k: Value, line: Value, mask: Value | None) -> Value:
            return self.vector(self.at(self.line(first + line), block.start + k), mask)

        if self.factor.depth.stride == 1 and self.factor.side.stride != 1:
            # What is left over on the stack could be subnormal, and slow every tile down.
            with (
                function.when(count <= width - lanes),
                function.loop(0, block.length * width, lanes) as position,
            ):
                target.at(0, position).store(self.frame.zero)
            is_whole = self.schedule.sizes[2] % lanes == 0
            tiles.copy_transposed(along_line, target, lanes, block.length, count, is_whole)
            return
        starts = {at: self.line(first + at) for at in range(0, width, lanes)}
        for masks in self.masks(count, width, is_whole=count.number == width):
            with function.loop(0, block.length) as k:
                for (at, start), mask in zip(starts.items(), masks):
                    source = self.at(start, block.start + k)
                    target.at(k, at).store(self.vector(source, mask, self.factor.side.stride))

    def masks(self, count: Value, width: int, is_whole: bool) -> Iterator[list[Value | None]]:
        """Yields in the branch with `width` lines left, and then in the one with fewer."""
        lanes = self.frame.lanes
        for is_full in [True] if is_whole else self.function.either(count >= width):
            offsets = range(0, width, lanes)
            yield [None if is_full else access.lanes_below(count - at, lanes) for at in offsets]

    def _offset(self, walk: Walk, position: Value) -> Value:
        extents, strides = zip(*walk.steps)
        digits = self.frame.digits(position, extents)
        first, *others = [digit * self.frame.index(step) for digit, step in zip(digits, strides)]
        return sum(others, first)

    def _widened(self, value: Value) -> Value:
        wide = self.schedule.product.buffer.dtype
        return operations.convert(value, self.factor.buffer.dtype, wide)


class Left(Reader):
    def tiles(self, block: Block) -> Iterator[tuple[Value, Rows]]:
        """Yields inside a loop over tiles: the first row, and how to read the tile's rows."""
        return self._packed(block) if self.schedule.packs_left else self._in_place(block)

    def _in_place(self, block: Block) -> Iterator[tuple[Value, Rows]]:
        within = self.steps_in(block)
        with self.function.loop(0, self.count, self.tile) as row:
            lines = self.lines_of_tile(row)
            yield row, Rows(lambda at, k: within(lines[at], k), self.scalar, self.tile)

    def _packed(self, block: Block) -> Iterator[tuple[Value, Rows]]:
        group = rounded_up(PACKED_ROWS, self.tile)
        packed = self.frame.scratch(self.schedule.block[2], rounded_up(group, self.frame.lanes))
        with self.function.loop(0, self.count, group) as first:
            count = (self.count - first).at_most(group)
            self.pack(packed, first, count, block)
            with self.function.loop(0, count, self.tile) as row:
                part = packed.from_(0, row)
                yield (
                    first + row,
                    Rows(lambda at, k: part.at(k, at), lambda x: x.load(part.element), self.tile),
                )


class Right(Reader):
    def prepare(self, block: Block) -> None:
        """Pack a block into panels, each as wide as a tile, if the schedule says so."""
        if self.schedule.style is Style.IN_PLACE:
            self._within = self.steps_in(block)
        else:
            _, columns, depth = self.schedule.block
            self._panels = self.frame.scratch(columns // self.tile * depth, self.tile)
            with self.function.loop(0, self.count, self.tile) as column:
                count = (self.count - column).at_most(self.tile)
                count = count.like(self.tile) if self.has_whole_tiles else count
                self.pack(self._panel(column), column, count, block)

    def products(self, rows: Rows, column: Value, share: Value, block: Block) -> Iterator[Tile]:
        """Yields a tile's sums over a block: twice, if the last tile needs masks.

        `share` counts the tiles that use these columns.
        """
        shape = rows.height, self.tile // self.frame.lanes
        for vectors in self._vectors(column, share, block):
            yield tiles.outer_products(self.frame.zero, shape, block.length, rows.scalar, vectors)

    def _vectors(self, column: Value, share: Value, block: Block) -> Iterator[Vectors]:
        offsets = range(0, self.tile, self.frame.lanes)
        if self.schedule.style is Style.PACKED:
            panel, fetch = self._panel(column), self._fetcher(column, share, block)

            def packed(k: Value) -> list[Value]:
                for address in fetch(k):
                    address.prefetch(level=2)
                return [panel.at(k, at).load(self.frame.zero.type) for at in offsets]

            yield packed
            return
        start = self.line(column)

        def in_place(k: Value) -> list[Value]:
            places = [self._within(start, k).offset(at, self.element) for at in offsets]
            return list(map(self.vector, places, masks))

        for masks in self.masks(self.count - column, self.tile, self.has_whole_tiles):  # noqa: B007
            yield in_place

    def _fetcher(self, column: Value, share: Value, block: Block) -> Vectors:
        """What to ask of memory at each depth, so that the next packing finds it in the cache.

        The tiles that use a panel each fetch a share of the next, a line at a time.
        """
        (rows, columns, depth), side = self.schedule.block, self.factor.side.stride
        step, per_line = self.factor.depth.stride, LINE_BYTES * 8 // self.element.bits
        if not self.schedule.prefetches or side is None or step is None or 1 not in (side, step):
            return lambda k: ()
        shares, following = rows // self.schedule.tile[0], block.start + depth
        is_last = following >= self.frame.index(self.schedule.sizes[2])
        column, start = is_last.select(column + columns, column), is_last.select(0, following)
        if side == 1:  # A share is some cache lines of each row.
            count = -(-self.tile // (per_line * shares))
            width = count * per_line
            first = column + (share * width).at_most(max(self.tile - width, 0))
            lines = [self.at(self.line(first + at * per_line), start) for at in range(count)]
            return lambda k: [self.at(line, k) for line in lines]
        # A share is some columns, which take turns.
        count = next_power_of_two(-(-self.tile // shares))
        turns = min(count, per_line)
        first = column + (share * count).at_most(max(self.tile - count, 0))
        lines = [self.at(self.line(first + at), start) for at in range(0, count, turns)]
        return lambda k: [
            line.offset((k & (turns - 1)) * self.frame.index(side) + (k & -per_line), self.element)
            for line in lines
        ]

    def _panel(self, column: Value) -> Matrix:
        return self._panels.from_(column // self.tile * self.schedule.block[2], 0)
