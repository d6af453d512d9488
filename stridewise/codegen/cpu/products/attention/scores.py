"""The scores of a block of queries, a block of keys at a time, with their masks."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Iterator

from stridewise.codegen.cpu import access
from stridewise.codegen.cpu.access import Matrix
from stridewise.codegen.cpu.llvm import Value, Variable
from stridewise.codegen.cpu.products import tiles
from stridewise.codegen.cpu.products.attention.blocks import QueryBlock
from stridewise.codegen.cpu.vector_math import FUNCTIONS
from stridewise.eager.core import dtypes

KEYS = 64  # In a block.
LEAST_EXPONENT = {32: -87.0, 64: -708.0}  # Below it a weight is subnormal, and slow to multiply.


@dataclasses.dataclass
class Scores:
    """Of `count` keys from `first` on. Each matrix has a row for each key."""

    block: QueryBlock
    first: Value
    count: Value
    matrix: Matrix
    masks: list[tuple[Matrix, bool]]  # With whether it is of bools, here 0.0 and 1.0.

    def masked(self, key: Value, offset: int) -> Value:
        block = self.block
        score = block.get(self.matrix, key, offset)
        for matrix, is_bool in self.masks:
            mask = block.get(matrix, key, offset)
            score = mask.ne(0).select(score, block.attrs["fill"]) if is_bool else score + mask
        if block.attrs["causal"]:
            earlier_queries = (self.first + key - block.top - offset).at_least(0)
            score = access.lanes_below(earlier_queries, block.lanes).select(-math.inf, score)
        return score

    def unless_replaced(self, gradient: Value, key: Value, offset: int) -> Value:
        """A score that a mask has replaced gets no gradient."""
        for matrix in (matrix for matrix, is_bool in self.masks if is_bool):
            gradient = self.block.get(matrix, key, offset).ne(0).select(gradient, 0)
        return gradient


@contextlib.contextmanager
def visible_scores(block: QueryBlock, queries: Matrix, first_mask: int) -> Iterator[Scores]:
    """Yields inside a loop over blocks of keys, which skips those that no query sees."""
    function, end = block.function, block.index(block.keys)
    ends = [block.keys]
    if block.attrs["causal"]:
        end, ends = end.at_most(block.top + block.count), [*ends, block.queries, block.width]
    is_even = all(each % KEYS == 0 for each in ends)
    with function.loop(0, end, KEYS) as first:
        count = first.like(KEYS) if is_even else (end - first).at_most(KEYS)
        scores = Scores(block, first, count, block.scratch(KEYS, block.width), [])
        is_seen = count > 0
        for position in range(first_mask, len(block.call.operands)):
            shows_some = _add_mask(scores, position)
            is_seen = is_seen & shows_some if block.attrs["fill"] == -math.inf else is_seen
        with function.when(is_seen):
            keys, sink = block.operand(1).from_(first, 0), block.storing_in(scores.matrix)
            block.multiply(keys, queries, count, block.width, block.index(block.key_width), sink)
            yield scores


def _add_mask(scores: Scores, position: int) -> Value:
    """Copy in a mask's part of the block. Returns whether it leaves any score finite."""
    block, zero = scores.block, scores.block.zero
    source = block.operand(position).from_(0, scores.first)
    is_bool = block.call.operands[position].dtype is dtypes.bool_
    shown = Variable(zero.ne(zero))

    def read(key: Value, query: Value, mask: Value | None) -> Value:
        return as_numbers(block.of_query(source, query, key, mask), mask)

    def as_numbers(vector: Value, mask: Value | None) -> Value:
        shows = vector.ne(0 if is_bool else -math.inf)
        shown.set(shown.get() | (shows if mask is None else shows & mask))
        return shows.select(zero.like(1), 0) if is_bool else vector

    target = block.scratch(KEYS, block.width)
    if block.call.operands[position].strides[-2] == 0:  # As for padding: the same for each query.
        with block.function.loop(0, scores.count) as key:
            numbers = as_numbers(source.at(0, key).load(source.element).splat(block.lanes), None)
            for offset in block.offsets:
                target.at(key, offset).store(numbers)
    else:
        tiles.copy_transposed(read, target, block.lanes, scores.count, block.index(block.width))
    scores.masks.append((target, is_bool))
    return shown.get().any()


def weight_of(exponent: Value) -> Value:
    is_tiny = exponent < LEAST_EXPONENT[exponent.type.bits]
    return is_tiny.select(0, FUNCTIONS["exp"](is_tiny.select(0, exponent)))


def inverse_of(total: Value) -> Value:
    """A query that sees no key has weights of zero, which any finite number leaves so."""
    return 1 / total.eq(0).select(1, total)
