"""A block of queries: its part of each operand, and arithmetic on its matrices."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from stridewise.codegen.cpu import access, operations
from stridewise.codegen.cpu.access import Matrix
from stridewise.codegen.cpu.frame import Frame
from stridewise.codegen.cpu.llvm import Number, Value
from stridewise.codegen.cpu.products import tiles
from stridewise.codegen.cpu.target import Target
from stridewise.ir import symbolic
from stridewise.ir.loops import Buffer, Call
from stridewise.ir.symbolic import Index, hint, rounded_up
from stridewise.passes.graph.products import head_widths

# Is given a row, a column, and the vector of a product that starts there.
Sink = Callable[[Value, Value, Value], None]


class QueryBlock(Frame):
    """`count` queries from `top` on, in `width` lanes, of the head at `place`."""

    def __init__(self, target: Target, call: Call) -> None:
        query, key = call.operands[:2]
        super().__init__(target, call.buffers, call.symbols, query.dtype)
        self.call, self.attrs = call, call.kernel.attrs
        *self.batch, self.queries, _ = query.shape
        self.keys, (self.key_width, self.value_width) = key.shape[-2], head_widths(call.kernel)
        self.most_vectors = target.registers // 8  # In a row of a tile.
        widths = range(self.lanes, self.lanes * self.most_vectors + 1, self.lanes)
        self.width = min(widths, key=self._cost)
        self.offsets = range(0, self.width, self.lanes)
        self.place: Sequence[Value] = ()

    def _cost(self, width: int) -> float:
        """Lanes past the last query are wasted, and if it is causal, so is half of the diagonal."""
        padded = rounded_up(hint(self.queries), width)
        keys = padded + width if self.attrs["causal"] else hint(self.keys)
        return padded * keys * (1 + self.lanes / width / 4)

    @property
    def work(self) -> Index:
        scores = symbolic.product([*self.batch, self.queries, self.keys])
        return scores * (self.key_width + self.value_width + 16) * len(self.call.results)

    def start_block(self, top: Value) -> None:
        self.top, self.count = top, self.part(self.queries, top, self.width)

    def operand(self, position: int) -> Matrix:
        operand = self.call.operands[position]
        assert operand.buffer is not None
        return self._of_head(operand.buffer, operand.strides, operand.offset)

    def result(self, position: int) -> Matrix | None:
        """None if nothing uses it."""
        buffer = self.call.results.get(position)
        return self._of_head(buffer, buffer.strides, 0) if buffer else None

    def _of_head(self, buffer: Buffer, strides: Sequence[Index], offset: Index) -> Matrix:
        element, start = operations.memory_type(buffer.dtype), self.index(offset)
        for position, stride in zip(self.place, strides):
            start = start + position * self.index(stride)
        row, column = map(self.stride, strides[-2:])
        return Matrix(self.pointers[buffer].offset(start, element), row, column, element)

    def of_query(self, source: Matrix, query: Value, at: Value, mask: Value | None) -> Value:
        """A vector of a query's row. Lanes past the last query repeat it, so they stay harmless."""
        return source.vector(self.top + query.at_most(self.count - 1), at, self.lanes, mask)

    def columns_of(self, source: Matrix, length: int, factor: float = 1) -> Matrix:
        """This block's rows of an operand, as columns on the stack."""

        def read(at: Value, query: Value, mask: Value | None) -> Value:
            return self.of_query(source, query, at, mask) * factor

        target = self.scratch(rounded_up(length, self.lanes), self.width)
        tiles.copy_transposed(read, target, self.lanes, self.index(length), self.index(self.width))
        return target

    def write_columns(self, source: Matrix, target: Matrix, length: int) -> None:
        """The way back: columns on the stack become this block's rows of a result."""

        def read(query: Value, at: Value, mask: Value | None) -> Value:
            return self.get(source, at, query)

        rows = self.scratch(self.width, rounded_up(length, self.lanes))
        tiles.copy_transposed(read, rows, self.lanes, self.index(self.width), self.index(length))
        for row, at, mask in self.along_rows(self.count, length):
            access.store(target.at(self.top + row, at), self.get(rows, row, at), 1, mask, False)

    def multiply(
        self, left: Matrix, right: Matrix, rows: Value, columns: int, depth: Value, sink: Sink
    ) -> None:
        """`left @ right`, where `right` is on the stack and has whole vectors of columns."""
        function, lanes = self.function, self.lanes
        vectors = max(n for n in range(1, self.most_vectors + 1) if columns % (n * lanes) == 0)
        height = 8 if vectors < self.most_vectors else 4  # Heads come in powers of two.
        is_whole = rows.number is not None and rows.number % height == 0
        with (
            function.loop(0, columns, vectors * lanes) as column,
            function.loop(0, rows, height) as row,
        ):
            places = [row + at for at in range(height)]
            lines = [left.from_(x if is_whole else x.at_most(rows - 1), 0) for x in places]
            panel = right.from_(0, column)
            tile = tiles.outer_products(
                self.zero,
                (height, vectors),
                depth,
                lambda at, k: lines[at].at(0, k).load(self.element),
                lambda k: [self.get(panel, k, at * lanes) for at in range(vectors)],
            )
            done = function.label("done")
            for place, sums in zip(places, tile):
                if not is_whole:
                    function.require(place < rows, done)
                for at, vector in enumerate(sums):
                    sink(place, column + at * lanes, vector)
            function.jump(done, done)

    def get(self, matrix: Matrix, row: Number, column: Number) -> Value:
        return matrix.at(row, column).load(self.zero.type)

    def storing_in(self, matrix: Matrix) -> Sink:
        return lambda row, column, vector: matrix.at(row, column).store(vector)

    def adding_to(self, matrix: Matrix) -> Sink:
        store = self.storing_in(matrix)
        return lambda row, at, vector: store(row, at, self.get(matrix, row, at) + vector)

    def zeros(self, rows: int) -> Matrix:
        matrix = self.scratch(rows, self.width)
        for row, _, offset in self.across_queries(rows):
            matrix.at(row, offset).store(self.zero)
        return matrix

    def scale(self, matrix: Matrix, rows: int, factors: Sequence[Value]) -> None:
        for row, number, offset in self.across_queries(rows):
            matrix.at(row, offset).store(self.get(matrix, row, offset) * factors[number])

    def across_queries(self, rows: Value | int) -> Iterator[tuple[Value, int, int]]:
        """Yields inside a loop over rows: the row, and each vector's number and offset."""
        with self.function.loop(0, rows) as row:
            for number, offset in enumerate(self.offsets):
                yield row, number, offset

    def along_rows(self, rows: Value, length: int) -> Iterator[tuple[Value, Value, Value | None]]:
        """Yields inside loops over rows and their vectors: the row, the column, and a mask."""
        with self.function.loop(0, rows) as row:
            for at, mask in access.whole_and_rest(self.index(length), self.lanes):
                yield row, at, mask
