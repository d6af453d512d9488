"""The two microkernels, the innermost loops of all GEMMs, and the copies that feed them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from stridewise.codegen.cpu import access
from stridewise.codegen.cpu.access import Matrix
from stridewise.codegen.cpu.llvm import Value, Variable, fma


class Sums:
    """A tile of running sums, in registers."""

    def __init__(self, initial: Sequence[Sequence[Value]]) -> None:
        self.rows = [list(map(Variable, row)) for row in initial]

    def add(
        self,
        scalar: Callable[[int], Value],
        vectors: Sequence[Any],
        step: Callable[[Value, Any, Value], Value] = fma,
    ) -> None:
        """One outer product."""
        for row, totals in enumerate(self.rows):
            factor = scalar(row)
            for total, vector in zip(totals, vectors):
                total.set(step(factor, vector, total.get()))

    def values(self) -> list[list[Value]]:
        return [[total.get() for total in totals] for totals in self.rows]


def outer_products(
    zero: Value,
    shape: tuple[int, int],
    depth: Value,
    scalar: Callable[[int, Value], Value],
    vectors: Callable[[Value], Sequence[Value]],
) -> list[list[Value]]:
    """A tile of sums over `k`: `scalar(row, k)` times each of `vectors(k)`.

    Each vector that is loaded serves every row, and each scalar every vector.
    """
    sums = Sums([[zero] * shape[1]] * shape[0])
    with zero.function.loop(0, depth) as k:
        sums.add(lambda row: scalar(row, k), vectors(k))
    return sums.values()


def inner_products(
    zero: Value,
    shape: tuple[int, int],
    depth: Value,
    left: Callable[[int, Value, Value | None], Value],
    right: Callable[[int, Value, Value | None], Value],
) -> list[Value]:
    """A tile of sums with the lanes along `k`, for operands that are both contiguous that way.

    Returns a vector for each row, with a lane for each column.
    """
    rows, columns = shape
    sums = [[Variable(zero) for _ in range(columns)] for _ in range(rows)]
    for k, mask in access.whole_and_rest(depth, zero.type.lanes):
        loaded = [right(column, k, mask) for column in range(columns)]
        for row, totals in enumerate(sums):
            factor = left(row, k, mask)
            for total, vector in zip(totals, loaded):
                total.set(fma(factor, vector, total.get()))
    return [access.each_folded([total.get() for total in totals], operator.add) for totals in sums]


def copy_transposed(
    read: Callable[[Value, Value, Value | None], Value],
    target: Matrix,
    lanes: int,
    rows: Value,
    columns: Value,
    is_whole: bool = False,
) -> None:
    """Fill `target` from a source that is contiguous down its columns, square by square.

    `read(row, column, mask)` gives a vector from there downwards. The target must have room for
    whole squares; the last column is repeated to fill them.
    """
    with rows.function.loop(0, columns, lanes) as column:
        sources = [column + lane for lane in range(lanes)]
        if columns.number is None or columns.number % lanes:
            sources = [source.at_most(columns - 1) for source in sources]
        for row, mask in access.whole_and_rest(rows, lanes, is_whole):
            square = access.transposed([read(row, source, mask) for source in sources])
            for lane, vector in enumerate(square):
                target.at(row + lane, column).store(vector)
