"""FlashAttention's backward pass, which recomputes the weights from the saved peaks and totals."""

from __future__ import annotations

from collections.abc import Sequence

from stridewise.codegen.cpu import access
from stridewise.codegen.cpu.access import Matrix
from stridewise.codegen.cpu.llvm import Value
from stridewise.codegen.cpu.products.attention.blocks import QueryBlock
from stridewise.codegen.cpu.products.attention.scores import (
    KEYS,
    Scores,
    inverse_of,
    visible_scores,
    weight_of,
)
from stridewise.ir.symbolic import Index, rounded_up

QUERY, KEY, VALUE, GRAD, PEAKS, TOTALS, MEANS, MASKS = range(8)


class Backward(QueryBlock):
    """A task is a whole head, since every query adds to the gradient of every key and value."""

    @property
    def grid(self) -> list[Index]:
        return self.batch

    def task(self, place: Sequence[Value]) -> None:
        self.place = place
        for position, length in ((KEY, self.key_width), (VALUE, self.value_width)):
            if gradient := self.result(position):
                for key, at, mask in self.along_rows(self.index(self.keys), length):
                    access.store(gradient.at(key, at), self.zero, 1, mask, False)
        with self.function.loop(0, self.index(self.queries), self.width) as top:
            self.start_block(top)
            self._block()

    def _block(self) -> None:
        query, grad, scale = self.operand(QUERY), self.operand(GRAD), self.attrs["scale"]
        queries = self.columns_of(query, self.key_width, scale)
        query_rows = self._rows_of(query, self.key_width, scale)
        grads = self.columns_of(grad, self.value_width)
        grad_rows = self._rows_of(grad, self.value_width)
        self.peaks, totals, self.means = map(self._statistic, (PEAKS, TOTALS, MEANS))
        self.inverses, by_queries = list(map(inverse_of, totals)), self.zeros(self.key_width)
        with visible_scores(self, queries, MASKS) as scores:
            by_scores = self._gradient_of(scores, grads)
            self._add_to_result(VALUE, scores, scores.matrix, grad_rows, self.value_width)
            self._add_to_result(KEY, scores, by_scores, query_rows, self.key_width)
            if QUERY in self.call.results:
                keys = self.operand(KEY).from_(scores.first, 0).transposed()
                rows, sink = self.index(self.key_width), self.adding_to(by_queries)
                self.multiply(keys, by_scores, rows, self.width, scores.count, sink)
        if result := self.result(QUERY):
            self.scale(by_queries, self.key_width, [self.zero.like(scale)] * len(self.offsets))
            self.write_columns(by_queries, result, self.key_width)

    def _gradient_of(self, scores: Scores, grads: Matrix) -> Matrix:
        """On the way, the scores themselves become weights."""
        gradient = self.scratch(KEYS, self.width)
        values = self.operand(VALUE).from_(scores.first, 0)
        depth, sink = self.index(self.value_width), self.storing_in(gradient)
        self.multiply(values, grads, scores.count, self.width, depth, sink)
        for key, number, offset in self.across_queries(scores.count):
            weight = weight_of(scores.masked(key, offset) - self.peaks[number])
            weight = weight * self.inverses[number]
            scores.matrix.at(key, offset).store(weight)
            slope = weight * (self.get(gradient, key, offset) - self.means[number])
            gradient.at(key, offset).store(scores.unless_replaced(slope, key, offset))
        return gradient

    def _add_to_result(
        self, position: int, scores: Scores, left: Matrix, right: Matrix, length: int
    ) -> None:
        """Add a product, summed over queries, to these keys' rows of a gradient."""
        if not (result := self.result(position)):
            return
        target = result.from_(scores.first, 0)

        def add(row: Value, column: Value, vector: Value) -> None:
            mask = access.lanes_below(length - column, self.lanes) if length % self.lanes else None
            total = target.vector(row, column, self.lanes, mask) + vector
            access.store(target.at(row, column), total, 1, mask, False)

        self.multiply(left, right, scores.count, rounded_up(length, self.lanes), self.count, add)

    def _rows_of(self, source: Matrix, length: int, factor: float = 1) -> Matrix:
        """This block's rows of an operand, padded to whole vectors."""
        target = self.scratch(self.width, rounded_up(length, self.lanes))
        for row, at, mask in self.along_rows(self.count, length):
            target.at(row, at).store(self.of_query(source, row, at, mask) * factor)
        return target

    def _statistic(self, position: int) -> list[Value]:
        row = self.operand(position).from_(self.top, 0).transposed()
        masks = [access.lanes_below(self.count - offset, self.lanes) for offset in self.offsets]
        return [row.vector(0, at, self.lanes, mask) for at, mask in zip(self.offsets, masks)]
