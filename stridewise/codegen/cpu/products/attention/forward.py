"""FlashAttention's forward pass, with its online softmax.

Weights are relative to the highest score so far. When a block of keys raises that peak, what was
summed before is scaled down to match.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from stridewise.codegen.cpu import access
from stridewise.codegen.cpu.llvm import Value, Variable
from stridewise.codegen.cpu.products.attention.blocks import QueryBlock
from stridewise.codegen.cpu.products.attention.scores import (
    Scores,
    inverse_of,
    visible_scores,
    weight_of,
)
from stridewise.ir.symbolic import Index, ceiling

QUERY, KEY, VALUE, MASKS = range(4)


class Forward(QueryBlock):
    """A task is one block of queries."""

    @property
    def grid(self) -> list[Index]:
        return [*self.batch, ceiling(self.queries, self.width)]

    def task(self, place: Sequence[Value]) -> None:
        *self.place, block = place
        self.start_block(block * self.width)
        queries = self.columns_of(self.operand(QUERY), self.key_width, self.attrs["scale"])
        self.peaks = [Variable(self.zero.like(-math.inf)) for _ in self.offsets]
        self.totals = [Variable(self.zero) for _ in self.offsets]
        mixed, length = self.zeros(self.value_width), self.value_width
        with visible_scores(self, queries, MASKS) as scores:
            self.scale(mixed, length, self._turn_into_weights(scores))
            values = self.operand(VALUE).from_(scores.first, 0).transposed()
            rows, sink = self.index(length), self.adding_to(mixed)
            self.multiply(values, scores.matrix, rows, self.width, scores.count, sink)
        if result := self.result(0):
            self.scale(mixed, length, [inverse_of(total.get()) for total in self.totals])
            self.write_columns(mixed, result, length)
        self._write_statistic(1, self._shifts())
        self._write_statistic(2, [total.get() for total in self.totals])

    def _turn_into_weights(self, scores: Scores) -> list[Value]:
        """Returns what earlier weights must be multiplied by."""
        before = [peak.get() for peak in self.peaks]
        for key, number, offset in self.across_queries(scores.count):
            score, peak = scores.masked(key, offset), self.peaks[number].get()
            scores.matrix.at(key, offset).store(score)
            self.peaks[number].set((score > peak).select(score, peak))
        shifts, sums = self._shifts(), [Variable(self.zero) for _ in self.offsets]
        for key, number, offset in self.across_queries(scores.count):
            weight = weight_of(self.get(scores.matrix, key, offset) - shifts[number])
            scores.matrix.at(key, offset).store(weight)
            sums[number].set(sums[number].get() + weight)
        decays = [weight_of(peak - shift) for peak, shift in zip(before, shifts)]
        for total, decay, more in zip(self.totals, decays, sums):
            total.set(total.get() * decay + more.get())
        return decays

    def _shifts(self) -> list[Value]:
        """The peaks, but zero for a query that has seen no key yet, as `-inf - -inf` is NaN."""
        peaks = [peak.get() for peak in self.peaks]
        return [peak.eq(-math.inf).select(0, peak) for peak in peaks]

    def _write_statistic(self, position: int, vectors: Sequence[Value]) -> None:
        if column := self.result(position):
            for offset, vector in zip(self.offsets, vectors):
                mask = access.lanes_below(self.count - offset, self.lanes)
                access.store(column.at(self.top + offset, 0), vector, 1, mask, False)
