"""Attention a block of queries and keys at a time, so that the scores never leave the cache.

Vectors run across queries, and every matrix on the stack has a column for each. So a softmax
combines whole vectors, never lanes, and keys and values are read as scalars, just where they are.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from stridewise.codegen.cpu import access, operations
from stridewise.codegen.cpu.llvm import Module, Value, Variable
from stridewise.codegen.cpu.products import tiles
from stridewise.codegen.cpu.products.frame import Frame
from stridewise.codegen.cpu.products.tiles import Matrix, rounded_up
from stridewise.codegen.cpu.target import Target
from stridewise.codegen.cpu.vector_math import FUNCTIONS
from stridewise.eager import dtypes
from stridewise.ir import symbolic
from stridewise.ir.loops import Buffer, Call
from stridewise.ir.symbolic import Index, hint

KEYS = 64  # In a block.
MOST_TILE_ROWS = 8
LEAST_EXPONENT = {32: -87.0, 64: -708.0}  # Below it a weight is subnormal, and slow to multiply.


class Mask(NamedTuple):
    matrix: Matrix  # A row for each key.
    is_bool: bool


class Attention(Frame):
    """What the forward and the backward pass share: a block of queries, and its scores."""

    first_mask = 3  # Among the call's operands.

    def __init__(self, module: Module, call: Call) -> None:
        query, key = call.operands[:2]
        super().__init__(module, call.buffers, call.symbols, query.dtype)
        self.call, self.attrs = call, call.kernel.attrs
        *self.batch, self.queries, _ = query.shape
        self.keys = key.shape[-2]
        # Sizes may be symbols here, but a head's are the same in all graphs that share code.
        self.key_width, self.value_width = (spec.shape[-1] for spec in call.kernel.specs[1:3])  # type: ignore[union-attr]
        self.width = _block_width(
            hint(self.queries), self.attrs["causal"], module.target, self.lanes
        )
        self.offsets = range(0, self.width, self.lanes)
        self.place: Sequence[Value] = ()  # In the batch.

    @property
    def work(self) -> Index:
        scores = symbolic.product([*self.batch, self.queries, self.keys])
        return scores * (self.key_width + self.value_width + 16) * len(self.call.results)

    def operand(self, position: int) -> Matrix:
        operand = self.call.operands[position]
        assert operand.buffer is not None
        return self._matrix(operand.buffer, operand.strides, operand.offset)

    def result(self, position: int) -> Matrix | None:
        buffer = self.call.results.get(position)
        return self._matrix(buffer, buffer.strides, 0) if buffer else None

    def _matrix(self, buffer: Buffer, strides: Sequence[Index], offset: Index) -> Matrix:
        element, start = operations.memory_type(buffer.dtype), self.index(offset)
        for position, stride in zip(self.place, strides):
            start = start + position * self.index(stride)
        row, column = (each if isinstance(each, int) else self.index(each) for each in strides[-2:])
        return Matrix(self.pointers[buffer].offset(start, element), row, column, element)

    def start_block(self, top: Value) -> None:
        self.top, self.count = top, self.part(self.queries, top, self.width)

    def transposed(self, source: Matrix, width: int, factor: float = 1) -> Matrix:
        """This block's rows of a matrix, as columns."""
        target, source = (
            self.scratch(rounded_up(width, self.lanes), self.width),
            source.from_(self.top, 0),
        )

        def read(at: Value, query: Value, mask: Value | None) -> Value:
            return source.vector(query.at_most(self.count - 1), at, self.lanes, mask) * factor

        tiles.copy_transposed(read, target, self.lanes, self.index(width), self.index(self.width))
        return target

    def write_transposed(self, source: Matrix, target: Matrix, width: int) -> None:
        """The way back: columns on the stack become this block's rows of a result."""
        rows = self.scratch(self.width, rounded_up(width, self.lanes))

        def read(query: Value, at: Value, mask: Value | None) -> Value:
            return source.at(at, query).load(self.zero.type)

        tiles.copy_transposed(read, rows, self.lanes, self.index(self.width), self.index(width))
        with self.function.loop(0, self.count) as row:
            for at, mask in tiles.whole_and_rest(self.index(width), self.lanes):
                vector = rows.at(row, at).load(self.zero.type)
                access.store(target.at(self.top + row, at), vector, 1, mask, False)

    def multiply(
        self,
        left: Matrix,
        right: Matrix,
        sizes: tuple[Value, int, Value],
        finish: Callable[[Value, Value, Value], None],
    ) -> None:
        """Hand each vector of a product to `finish`, with its row and column."""
        (rows, columns, depth), function, lanes = sizes, self.function, self.lanes
        registers = function.module.target.registers
        vectors = max(n for n in range(1, registers // 8 + 1) if columns % (n * lanes) == 0)
        height = min(MOST_TILE_ROWS, registers * 3 // 4 // vectors)
        if registers == 32 and height == 6:
            height = 4  # Heads and blocks come in powers of two.
        is_whole = rows.number is not None and rows.number % height == 0
        with (
            function.loop(0, columns, vectors * lanes) as column,
            function.loop(0, rows, height) as row,
        ):
            places = [
                row + at if is_whole else (row + at).at_most(rows - 1) for at in range(height)
            ]
            lines, panel = [left.from_(place, 0) for place in places], right.from_(0, column)
            tile = tiles.outer_products(
                self.zero,
                (height, vectors),
                depth,
                lambda at, k: lines[at].at(0, k).load(self.element),
                lambda k: [panel.at(k, at * lanes).load(self.zero.type) for at in range(vectors)],
            )
            for at, sums in enumerate(tile):
                with (
                    contextlib.nullcontext()
                    if is_whole or not at
                    else function.when(row + at < rows)
                ):
                    for position, vector in enumerate(sums):
                        finish(row + at, column + position * lanes, vector)

    @contextlib.contextmanager
    def each_block_of_scores(self, queries: Matrix) -> Iterator[tuple[Value, Value, Matrix]]:
        """Yields the first key, the number of keys and the raw scores, unless all are hidden."""
        function, end = self.function, self.index(self.keys)
        if self.attrs["causal"]:
            end = end.at_most(self.top + self.count)
        with function.loop(0, end, KEYS) as first:
            is_even = self.keys % KEYS == 0 and not (self.attrs["causal"] and self.width % KEYS)
            is_even &= not self.attrs["causal"] or self.queries % self.width == 0
            count = first.like(KEYS) if is_even else (end - first).at_most(KEYS)
            is_seen = Variable(first.eq(first))
            positions = range(self.first_mask, len(self.call.operands))
            self.masks = [self._mask(position, first, count, is_seen) for position in positions]
            with function.when(is_seen.get()):
                scores, keys = self.scratch(KEYS, self.width), self.operand(1).from_(first, 0)
                sizes = count, self.width, self.index(self.key_width)
                self.multiply(keys, queries, sizes, lambda *at: scores.at(*at[:2]).store(at[2]))
                yield first, count, scores

    def _mask(self, position: int, first: Value, count: Value, is_seen: Variable) -> Mask:
        source, target = (
            self.operand(position).from_(self.top, first),
            self.scratch(KEYS, self.width),
        )
        is_bool = self.call.operands[position].dtype is dtypes.bool_
        hidden, most = 0.0 if is_bool else -math.inf, Variable(self.zero.ne(self.zero))

        def read(key: Value, query: Value, mask: Value | None) -> Value:
            vector = source.vector(query.at_most(self.count - 1), key, self.lanes, mask)
            vector = vector.ne(0).select(self.zero.like(1), 0) if is_bool else vector
            most.set(most.get() | (vector.ne(hidden) if mask is None else vector.ne(hidden) & mask))
            return vector

        tiles.copy_transposed(read, target, self.lanes, count, self.index(self.width))
        if self.attrs["fill"] == -math.inf:
            is_seen.set(is_seen.get() & most.get().any())
        return Mask(target, is_bool)

    def masked(self, scores: Matrix, first: Value, key: Value, offset: int) -> Value:
        score = scores.at(key, offset).load(self.zero.type)
        for matrix, is_bool in self.masks:
            mask = matrix.at(key, offset).load(score.type)
            score = mask.ne(0).select(score, self.attrs["fill"]) if is_bool else score + mask
        if self.attrs["causal"]:
            ahead = (first + key - self.top - offset).intrinsic("smax", 0)
            score = access.lanes_below(ahead, self.lanes).select(-math.inf, score)
        return score

    def weight(self, exponent: Value) -> Value:
        is_tiny = exponent < LEAST_EXPONENT[self.element.bits]
        return is_tiny.select(0, FUNCTIONS["exp"](is_tiny.select(0, exponent)))

    def inverse(self, total: Value) -> Value:
        """A query that sees no key has weights of zero, which any finite number leaves so."""
        return 1 / total.eq(0).select(1, total)

    def each_vector(self, rows: Value | int) -> Iterator[tuple[Value, int, int]]:
        """Yields inside a loop over rows: the row, and each vector's number and offset."""
        with self.function.loop(0, rows) as row:
            for number, offset in enumerate(self.offsets):
                yield row, number, offset

    def zeros(self, rows: int) -> Matrix:
        matrix = self.scratch(rows, self.width)
        for row, _, offset in self.each_vector(rows):
            matrix.at(row, offset).store(self.zero)
        return matrix

    def scale(self, matrix: Matrix, rows: int, factors: Sequence[Value]) -> None:
        for row, number, offset in self.each_vector(rows):
            place = matrix.at(row, offset)
            place.store(place.load(self.zero.type) * factors[number])

    def add_to(self, matrix: Matrix, row: Value, column: Value, vector: Value) -> None:
        place = matrix.at(row, column)
        place.store(place.load(vector.type) + vector)


class Forward(Attention):
    """A task is a block of queries. Each block of keys may raise the peak that its weights are
    relative to, and then what was summed before is scaled down to match."""

    @property
    def grid(self) -> list[Index]:
        return [*self.batch, (self.queries + self.width - 1) // self.width]

    def task(self, place: Sequence[Value]) -> None:
        *self.place, block = place
        self.start_block(block * self.width)
        queries = self.transposed(self.operand(0), self.key_width, self.attrs["scale"])
        mixed = self.zeros(self.value_width)
        peaks = [Variable(self.zero.like(-math.inf)) for _ in self.offsets]
        totals = [Variable(self.zero) for _ in self.offsets]
        with self.each_block_of_scores(queries) as (first, count, scores):
            old = [peak.get() for peak in peaks]
            for key, number, offset in self.each_vector(count):
                score, highest = self.masked(scores, first, key, offset), peaks[number].get()
                scores.at(key, offset).store(score)
                peaks[number].set((score > highest).select(score, highest))
            shifts = [_finite(peak.get()) for peak in peaks]
            decays = [self.weight(before - shift) for before, shift in zip(old, shifts)]
            sums = [Variable(self.zero) for _ in self.offsets]
            for key, number, offset in self.each_vector(count):
                weight = self.weight(scores.at(key, offset).load(self.zero.type) - shifts[number])
                scores.at(key, offset).store(weight)
                sums[number].set(sums[number].get() + weight)
            for total, decay, more in zip(totals, decays, sums):
                total.set(total.get() * decay + more.get())
            self.scale(mixed, self.value_width, decays)
            values = self.operand(2).from_(first, 0).transposed()
            sizes = self.index(self.value_width), self.width, count
            self.multiply(values, scores, sizes, functools.partial(self.add_to, mixed))
        if result := self.result(0):
            self.scale(mixed, self.value_width, [self.inverse(total.get()) for total in totals])
            self.write_transposed(mixed, result, self.value_width)
        for offset, peak, total in zip(self.offsets, peaks, totals):
            mask = access.lanes_below(self.count - offset, self.lanes)
            for position, vector in ((1, _finite(peak.get())), (2, total.get())):
                if statistic := self.result(position):
                    access.store(statistic.at(self.top + offset, 0), vector, 1, mask, False)


class Backward(Attention):
    """A task is a whole head, since every query adds to the gradient of every key and value."""

    first_mask = 7

    @property
    def grid(self) -> list[Index]:
        return self.batch

    def task(self, place: Sequence[Value]) -> None:
        self.place, function = place, self.function
        by_query, by_key, by_value = map(self.result, range(3))
        for result, width in ((by_key, self.key_width), (by_value, self.value_width)):
            if result:
                with function.loop(0, self.index(self.keys)) as key:
                    for at, mask in tiles.whole_and_rest(self.index(width), self.lanes):
                        access.store(result.at(key, at), self.zero, 1, mask, False)
        with function.loop(0, self.index(self.queries), self.width) as top:
            self.start_block(top)
            self._block(by_query, by_key, by_value)

    def _block(
        self, by_query: Matrix | None, by_key: Matrix | None, by_value: Matrix | None
    ) -> None:
        scale, query, grad = self.attrs["scale"], self.operand(0), self.operand(3)
        queries, query_rows = (
            f(query, self.key_width, scale) for f in (self.transposed, self._rows)
        )
        grads, grad_rows = (f(grad, self.value_width) for f in (self.transposed, self._rows))
        peaks, totals, means = map(self._statistic, (4, 5, 6))
        inverses, summed = [self.inverse(total) for total in totals], self.zeros(self.key_width)
        with self.each_block_of_scores(queries) as (first, count, weights):
            by_scores, values = self.scratch(KEYS, self.width), self.operand(2).from_(first, 0)
            sizes = count, self.width, self.index(self.value_width)
            self.multiply(values, grads, sizes, lambda *at: by_scores.at(*at[:2]).store(at[2]))
            for key, number, offset in self.each_vector(count):
                exponent = self.masked(weights, first, key, offset) - peaks[number]
                weight, place = self.weight(exponent) * inverses[number], by_scores.at(key, offset)
                weights.at(key, offset).store(weight)
                slope = weight * (place.load(weight.type) - means[number])
                for mask in self.masks:
                    if mask.is_bool:
                        slope = mask.matrix.at(key, offset).load(slope.type).ne(0).select(slope, 0)
                place.store(slope)
            if by_value:
                self._accumulate(
                    by_value.from_(first, 0), weights, grad_rows, count, self.value_width
                )
            if by_key:
                self._accumulate(
                    by_key.from_(first, 0), by_scores, query_rows, count, self.key_width
                )
            if by_query:
                keys = self.operand(1).from_(first, 0).transposed()
                sizes = self.index(self.key_width), self.width, count
                self.multiply(keys, by_scores, sizes, functools.partial(self.add_to, summed))
        if by_query:
            self.scale(summed, self.key_width, [self.zero.like(scale)] * len(self.offsets))
            self.write_transposed(summed, by_query, self.key_width)

    def _rows(self, source: Matrix, width: int, factor: float = 1) -> Matrix:
        """This block's rows of a matrix, padded to whole vectors."""
        target = self.scratch(self.width, rounded_up(width, self.lanes))
        with self.function.loop(0, self.count) as row:
            for at, mask in tiles.whole_and_rest(self.index(width), self.lanes):
                target.at(row, at).store(
                    source.vector(self.top + row, at, self.lanes, mask) * factor
                )
        return target

    def _statistic(self, position: int) -> list[Value]:
        row = self.operand(position).from_(self.top, 0).transposed()
        masks = [access.lanes_below(self.count - offset, self.lanes) for offset in self.offsets]
        return [row.vector(0, at, self.lanes, mask) for at, mask in zip(self.offsets, masks)]

    def _accumulate(
        self, target: Matrix, left: Matrix, right: Matrix, keys: Value, width: int
    ) -> None:
        def finish(row: Value, column: Value, vector: Value) -> None:
            mask = access.lanes_below(width - column, self.lanes) if width % self.lanes else None
            total = target.vector(row, column, self.lanes, mask) + vector
            access.store(target.at(row, column), total, 1, mask, False)

        self.multiply(left, right, (keys, rounded_up(width, self.lanes), self.count), finish)


EMITTERS: dict[str, type[Forward | Backward]] = {
    "attention": Forward,
    "attention_gradients": Backward,
}


def _finite(peak: Value) -> Value:
    """Zero for a query that has seen no key yet, since `-inf - -inf` is NaN."""
    return peak.eq(-math.inf).select(0, peak)


def _block_width(queries: int, causal: bool, target: Target, lanes: int) -> int:
    """A causal block computes about half its width in vain, as any does past the last query."""

    def cost(width: int) -> float:
        padded = rounded_up(queries, width)
        return padded * (padded + width if causal else queries) * (1 + lanes / width / 4)

    return min(range(lanes, lanes * target.registers // 8 + 1, lanes), key=cost)
