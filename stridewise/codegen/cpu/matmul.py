"""Matrix products: `C[m, n] = sum(A[m, k] * B[k, n])`, for each matrix of a batch.

Sizes and strides are arguments, so a few kernels serve every product. Each element is summed in
the same order however the work is divided.
"""

from __future__ import annotations

import enum
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from stridewise.codegen.cpu import access
from stridewise.codegen.cpu.emitter import KERNEL
from stridewise.codegen.cpu.llvm import I64, POINTER, VOID, Module, Type, Value, Variable
from stridewise.codegen.cpu.target import Target

DEPTH = 256  # Of a packed block, so that a panel of it stays close to the core.
PACKED_ROWS = 48  # Of A at a time: a multiple of every tile's rows, and of every vector's lanes.
MOST_PANELS = 4  # Of B, for one task.
STREAMS = 8  # The rows of B that a skinny product reads side by side.


class Walk(enum.Enum):
    """Which way an operand is contiguous."""

    ROWS = enum.auto()
    COLUMNS = enum.auto()
    NEITHER = enum.auto()


class Form(NamedTuple):
    """All that is built into a kernel."""

    element: Type
    a: Walk
    b: Walk
    rows: int  # Of C in a tile of registers.
    vectors: int  # The tile's width; 0 for a skinny product, which packs nothing.


class Arguments(NamedTuple):
    a: Value
    b: Value
    c: Value
    batch: Value  # For each matrix, the offsets of its A and of its B.
    m: Value
    n: Value
    k: Value
    a_row: Value
    a_column: Value
    b_row: Value
    b_column: Value
    task_rows: Value
    task_columns: Value


class Matrix(NamedTuple):
    start: Value
    row: Value | int
    column: Value | int
    element: Type

    def at(self, row: Value | int, column: Value | int) -> Value:
        return self.start.offset(row * self.row + column * self.column, self.element)

    def from_(self, row: Value | int, column: Value | int) -> Matrix:
        return self._replace(start=self.at(row, column))

    def transposed(self) -> Matrix:
        return self._replace(row=self.column, column=self.row)


def emit_product(form: Form, target: Target) -> str:
    module = Module(target)
    ProductEmitter(module, form).kernel()
    return str(module)


class ProductEmitter:
    """A task is a block of C."""

    def __init__(self, module: Module, form: Form) -> None:
        self.form, self.lanes = form, module.target.vector_bits // form.element.bits
        self.vector, self.has_fma = form.element.times(self.lanes), module.target.has_fma
        self.function = module.define(KERNEL, VOID, arguments=POINTER, begin=I64, end=I64)
        types = [POINTER] * 4 + [I64] * (len(Arguments._fields) - 4)
        slots = (self.function.parameters[0].offset(at, I64) for at in itertools.count())
        self.given = Arguments(*[slot.load(type) for type, slot in zip(types, slots)])
        self.zero = self.function.constant(self.vector, 0)

    def kernel(self) -> None:
        given, form, (_, begin, end) = self.given, self.form, self.function.parameters
        down, across = _ceiling(given.m, given.task_rows), _ceiling(given.n, given.task_columns)
        with self.function.loop(begin, end) as task:
            block = task.binary("udiv", across)
            column = task.binary("urem", across) * given.task_columns
            which, row = block.binary("udiv", down), block.binary("urem", down) * given.task_rows
            a_start, b_start = (given.batch.offset(which * 2 + at, I64).load(I64) for at in (0, 1))
            a = self._matrix(given.a, a_start, given.a_row, given.a_column, form.a).from_(row, 0)
            b = self._matrix(given.b, b_start, given.b_row, given.b_column, form.b).from_(0, column)
            c = Matrix(given.c, given.n, 1, form.element).from_(which * given.m + row, column)
            rows = (given.m - row).intrinsic("smin", given.task_rows)
            columns = (given.n - column).intrinsic("smin", given.task_columns)
            if form.vectors:
                self._blocked(a, b, c, rows, columns)
            elif form.b is Walk.ROWS:
                self._sums_of_rows(a, b, c, columns)
            else:
                self._dot_products(a, b, c, columns)

    def _matrix(self, start: Value, offset: Value, row: Value, column: Value, walk: Walk) -> Matrix:
        element = self.form.element
        strides = (1 if walk is Walk.COLUMNS else row), (1 if walk is Walk.ROWS else column)
        return Matrix(start.offset(offset, element), *strides, element)

    def _blocked(self, a: Matrix, b: Matrix, c: Matrix, rows: Value, columns: Value) -> None:
        function, form, width = self.function, self.form, self.form.vectors * self.lanes
        panels = self._scratch(MOST_PANELS * DEPTH, width)

        def panel(column: Value) -> Matrix:
            return panels.from_(column.binary("udiv", width) * DEPTH, 0)

        # Whichever way B lies, each piece that is packed goes on where the last one ended.
        slab = DEPTH if form.b is Walk.COLUMNS else STREAMS
        with function.loop(0, self.given.k, DEPTH) as k:
            depth = (self.given.k - k).intrinsic("smin", DEPTH)
            with function.loop(0, depth, slab) as top, function.loop(0, columns, width) as column:
                source, target = b.from_(k + top, column), panel(column).from_(top, 0)
                count = (depth - top).intrinsic("smin", slab)
                self._pack(source, form.b, target, count, columns - column, width)
            with function.loop(0, rows, PACKED_ROWS) as first:
                count = (rows - first).intrinsic("smin", PACKED_ROWS)
                block = self._block_of_a(a.from_(first, k), count, depth)
                with (
                    function.loop(0, columns, width) as column,
                    function.loop(0, count, form.rows) as row,
                ):
                    operands = block.from_(row, 0), panel(column), c.from_(first + row, column)
                    self._tile(*operands, count - row, columns - column, depth, adds=k > 0)

    def _block_of_a(self, a: Matrix, rows: Value, depth: Value) -> Matrix:
        """Rows that are contiguous are read where they are. Others are copied, column by column."""
        if self.form.a is Walk.ROWS:
            return a
        packed = self._scratch(DEPTH, PACKED_ROWS)
        walk = Walk.ROWS if self.form.a is Walk.COLUMNS else Walk.NEITHER
        self._pack(a.transposed(), walk, packed, depth, rows, PACKED_ROWS)
        return packed.transposed()

    def _scratch(self, rows: int, columns: int) -> Matrix:
        element = self.form.element
        return Matrix(self.function.stack(element, rows * columns), columns, 1, element)

    def _pack(
        self,
        source: Matrix,
        walk: Walk,
        target: Matrix,
        rows: Value,
        columns: Value,
        width: int,
    ) -> None:
        """Copy `width` columns into rows of whole vectors. Those past `columns` hold any number."""
        function, lanes = self.function, self.lanes
        if walk is Walk.COLUMNS:
            with function.loop(0, width, lanes) as column, function.loop(0, rows, lanes) as row:
                starts = [
                    source.at(row, (column + at).intrinsic("smin", columns - 1))
                    for at in range(lanes)
                ]
                square = access.transposed(access.load_rows(starts, self.vector, rows - row))
                for at, vector in enumerate(square):
                    target.at(row + at, column).store(vector)
            return
        masks = {at: self._lanes_below(columns - at) for at in range(0, width, lanes)}
        with function.loop(0, rows) as row:
            for at, mask in masks.items():
                if walk is Walk.ROWS:
                    source.at(row + STREAMS, at).prefetch()
                    vector = access.load(source.at(row, at), self.vector, 1, mask)
                else:
                    each = function.vector(I64, range(at, at + lanes))
                    vector = access.gather(source.at(row, each), self.vector, mask)
                target.at(row, at).store(vector)

    def _tile(
        self,
        a: Matrix,
        panel: Matrix,
        c: Matrix,
        rows: Value,
        columns: Value,
        depth: Value,
        adds: Value,
    ) -> None:
        """The heart of it: each vector of B that is loaded serves every row of the tile."""
        function, offsets = self.function, range(0, self.form.vectors * self.lanes, self.lanes)
        # Past the last row, that row is computed again, and not stored.
        starts = [a.from_((rows - 1).intrinsic("smin", row), 0) for row in range(self.form.rows)]
        sums = [[Variable(self.zero) for _ in offsets] for _ in starts]
        for at, offset in itertools.product(range(self.form.rows), offsets):
            c.at(at, offset).prefetch()
        with function.loop(0, depth) as k:
            vectors = [panel.at(k, offset).load(self.vector) for offset in offsets]
            for start, row in zip(starts, sums):
                factor = start.at(0, k).load(self.form.element).splat(self.lanes)
                for total, vector in zip(row, vectors):
                    total.set(self._multiply_add(factor, vector, total.get()))
        masks = [self._lanes_below(columns - offset) for offset in offsets]
        for at, row in enumerate(sums):
            with function.when(rows > at):
                for total, offset, mask in zip(row, offsets, masks):
                    earlier = access.load(c.at(at, offset), self.vector, 1, mask & adds)
                    access.store(c.at(at, offset), earlier + total.get(), 1, mask, False)

    def _sums_of_rows(self, a: Matrix, b: Matrix, c: Matrix, columns: Value) -> None:
        """A few rows of C, each a weighted sum of the rows of B, which is read once."""
        function, depth = self.function, self.given.k
        whole = depth - depth.binary("urem", STREAMS)
        for start, stop, step in ((0, whole, STREAMS), (whole, depth, 1)):
            with function.loop(start, stop, step) as k:
                factors = [
                    [a.at(row, k + at).load(self.form.element) for at in range(step)]
                    for row in range(self.form.rows)
                ]
                for column, mask in self._vectors(columns):
                    vectors = [
                        access.load(b.at(k + at, column), self.vector, 1, mask)
                        for at in range(step)
                    ]
                    adds = (k > 0).splat(self.lanes) if mask is None else mask & (k > 0)
                    for row, weights in enumerate(factors):
                        total = self.zero
                        for weight, vector in zip(weights, vectors):
                            total = self._multiply_add(weight, vector, total)
                        earlier = access.load(c.at(row, column), self.vector, 1, adds)
                        access.store(c.at(row, column), earlier + total, 1, mask, False)

    def _dot_products(self, a: Matrix, b: Matrix, c: Matrix, columns: Value) -> None:
        """A few rows of C, when both operands are contiguous along the sum."""
        function, together = self.function, STREAMS // 2
        apart = _ceiling(columns, columns.like(together))  # So that each is one long stream.
        with function.loop(0, apart) as first:
            places = [(first + apart * at).intrinsic("smin", columns - 1) for at in range(together)]
            sums = [[Variable(self.zero) for _ in places] for _ in range(self.form.rows)]
            for k, mask in self._vectors(self.given.k):
                vectors = [access.load(b.at(k, place), self.vector, 1, mask) for place in places]
                for at, row in enumerate(sums):
                    factor = access.load(a.at(at, k), self.vector, 1, mask)
                    for total, vector in zip(row, vectors):
                        total.set(self._multiply_add(factor, vector, total.get()))
            for at, row in enumerate(sums):
                for place, total in zip(places, row):
                    c.at(at, place).store(total.get().folded(Value.__add__))

    def _vectors(self, count: Value) -> Iterator[tuple[Value, Value | None]]:
        """Yields inside a loop over whole vectors, and then for the masked one that may be left."""
        whole = count & -self.lanes
        with self.function.loop(0, whole, self.lanes) as position:
            yield position, None
        with self.function.when(whole < count):
            yield whole, self._lanes_below(count - whole)

    def _multiply_add(self, a: Value, b: Value, c: Value) -> Value:
        return b.intrinsic("fma", a, c) if self.has_fma else a * b + c

    def _lanes_below(self, count: Value) -> Value:
        return access.lanes_below(count, self.lanes)


def _ceiling(count: Value, size: Value) -> Value:
    return (count + size - 1).binary("udiv", size)
