"""A scheduled GEMM as an LLVM function, which is called like any other kernel.

for each block of the depth:
    pack that part of the right factor into panels
    for each tile's worth of rows:
        for each panel:  add a tile to the sums, with the microkernel
        after the last block:  run the epilogue on these rows
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from stridewise.codegen.cpu import access
from stridewise.codegen.cpu.access import Matrix
from stridewise.codegen.cpu.emitter import run_stage
from stridewise.codegen.cpu.evaluator import Evaluator
from stridewise.codegen.cpu.frame import Frame
from stridewise.codegen.cpu.llvm import Value
from stridewise.codegen.cpu.products import tiles
from stridewise.codegen.cpu.products.factors import Block, Left, Right, Rows
from stridewise.codegen.cpu.products.panels import Panels
from stridewise.codegen.cpu.products.schedule import ProductSchedule, Style
from stridewise.codegen.cpu.target import Target
from stridewise.ir import symbolic
from stridewise.ir.loops import iterations
from stridewise.ir.symbolic import Index

DEEP = 256  # From this depth on, storing a tile's sums one by one costs next to nothing.


class ProductEmitter(Frame):
    """Rows and columns count from the corner of the task's block."""

    def __init__(self, target: Target, schedule: ProductSchedule) -> None:
        epilogue = schedule.epilogue
        super().__init__(target, epilogue.buffers, epilogue.symbols, schedule.product.buffer.dtype)
        self.schedule, self.code = schedule, Evaluator(self.function, epilogue, self.pointers)
        self.depth = self.index(schedule.sizes[2])
        self.is_one_block = symbolic.greatest(schedule.sizes[2]) <= schedule.block[2]

    @property
    def grid(self) -> list[Index]:
        """How many tasks there are along each batch axis, the rows, and the columns."""
        blocks = map(symbolic.ceiling, self.schedule.sizes[:2], self.schedule.block)
        return [*[axis.extent for axis in self.schedule.batch], *blocks]

    @property
    def work(self) -> Index:
        """As for any kernel: a multiply-add comes with about one more instruction."""
        rows, columns, depth = self.schedule.sizes
        return 2 * iterations(self.schedule.batch) * (rows + 4) * columns * depth

    def task(self, place: Sequence[Value]) -> None:
        schedule, (*batch, down, across) = self.schedule, place
        self.positions.update(zip(schedule.batch, batch))
        reader = Panels if schedule.style is Style.PANELS else Right
        self.left, self.right = Left(self, schedule, 0, down), reader(self, schedule, 1, across)
        if schedule.style is Style.DOTS:
            self._dots()
        else:
            self._blocks()

    def _blocks(self) -> None:
        function, schedule, left, right = self.function, self.schedule, self.left, self.right
        (height, width), (most_rows, most_columns, most_depth) = schedule.tile, schedule.block
        sums = self.scratch(height if self.is_one_block else most_rows, most_columns)
        with function.loop(0, self.depth, most_depth) as k:
            block, following = Block(k, self.part(schedule.sizes[2], k, most_depth)), k + most_depth
            right.prepare(block)
            for row, rows in left.tiles(block):
                own = sums if self.is_one_block else sums.from_(row, 0)
                for fitted in self._fitted(rows, left.count - row):
                    with function.loop(0, right.count, width) as column:
                        for tile in right.products(fitted, column, row // height, block):
                            self._add_tile(own.from_(0, column), tile, block)
                with function.when(following >= self.depth):
                    count = (left.count - row).at_most(height)
                    self.epilogue(own, left.first + row, count, right.first, right.count)

    def _fitted(self, rows: Rows, count: Value) -> Iterator[Rows]:
        """Yields in a branch for each height that a tile may have, with `count` rows left."""
        if not self.schedule.has_short_tiles:
            yield rows
            return
        for is_tall in self.function.either(count > rows.height // 2):
            yield rows if is_tall else rows._replace(height=rows.height // 2)

    def _add_tile(self, sums: Matrix, tile: list[list[Value]], block: Block) -> None:
        """Each block is summed from zero, which keeps the error of a long sum small."""
        for is_first in [True] if self.is_one_block else self.function.either(block.start.eq(0)):
            for row, vectors in enumerate(tile):
                for at, vector in enumerate(vectors):
                    place = sums.at(row, at * self.lanes)
                    place.store(vector if is_first else place.load(vector.type) + vector)

    def _dots(self) -> None:
        left, right, sums = self.left, self.right, self.scratch(*self.schedule.block[:2])
        rows_in_all, _, depth = self.schedule.sizes
        is_one_pass = symbolic.greatest(rows_in_all) <= left.tile
        is_paced = self.schedule.prefetches and not is_one_pass
        # Memory is quickest with a long stream for each of a tile's columns.
        is_spread = is_one_pass or (is_paced and symbolic.hint(depth) >= DEEP)
        spacing = (right.count + (right.tile - 1)) // right.tile
        end, step = (spacing, 1) if is_spread else (right.count, right.tile)
        next_tile = self.index(step * (right.factor.side.stride or 0))
        # Each tile of rows fetches a share of the next columns, so memory never rests.
        if is_paced:
            share = self.depth.like(1 << 16) // ((left.count + (left.tile - 1)) // left.tile)

        def of_row(at: int, k: Value, mask: Value | None) -> Value:
            return left.vector(left.at(rows[at], k), mask)

        def of_column(at: int, k: Value, mask: Value | None) -> Value:
            ahead = (row // left.tile * self.depth + k) * share >> 16 if is_paced else k
            right.at(columns[at], ahead).offset(next_tile, right.element).prefetch()
            return right.vector(right.at(columns[at], k), mask)

        with self.function.loop(0, end, step) as first:
            places = [first + (spacing * at if is_spread else at) for at in range(right.tile)]
            columns = [right.line(place.at_most(right.count - 1)) for place in places]
            with self.function.loop(0, left.count, left.tile) as row:
                rows = left.lines_of_tile(row)
                tile = tiles.inner_products(
                    self.zero, self.schedule.tile, self.depth, of_row, of_column
                )
                for at, vector in enumerate(tile):
                    if is_spread and right.tile > 1:
                        for lane, place in enumerate(places):
                            sums.at(row + at, place).store(vector.lane(lane))
                    else:
                        sums.at(row + at, first).store(vector)
        self.epilogue(sums, left.first, left.count, right.first, right.count)

    def epilogue(self, sums: Matrix, top: Value, height: Value, left: Value, width: Value) -> None:
        """Run the other stages on a finished part of the result, which `sums` holds."""
        schedule, code, lanes = self.schedule, self.code, self.lanes
        extents, is_whole = [axis.extent for axis in schedule.rows], schedule.sizes[1] % lanes == 0
        with self.function.loop(0, height) as row:
            place = dict(zip(schedule.rows, self.digits(top + row, extents)))
            with code.inside({**self.positions, **place}), code.about_to_nest():
                for column, mask in access.whole_and_rest(width, lanes, is_whole):
                    at = {schedule.columns: left + column}
                    with code.inside(at, vector=schedule.columns, mask=mask):
                        total = sums.at(row, column).load(self.zero.type)
                        code.store(schedule.product.write, total)
                        for later in schedule.next_rows():
                            code.pointer(later).prefetch()
                        for stage in schedule.epilogue.phases[1].stages:
                            run_stage(code, stage)
